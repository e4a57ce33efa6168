"""Each ordinary mistake gives one message with its cause or cure, status 2, no result and no new file."""

import errno
import os
import re
import shlex
import shutil

import huggingface_hub
import pytest
import torch
from command_line import call, workplace
from huggingface_hub.errors import LocalEntryNotFoundError

import foveal
from foveal.cli import flags

FIND = "find a.png --model runs/detect_bixt --example"
WORDS = """
trian photos | Did you mean train
Train photos | Did you mean train
test runs/bixt photos | Did you mean eval
photos | foveal train photos
--epochs 3 train photos | The command comes first
train | also needs DATA
train '' | it is empty
train my photos | quotes
train photos runs/new | after --out
train photos/train photos/test masks | not several
train photos epochs=3 | --epochs 3
train photos --resume true | takes no value
train photos --overwrite=true | takes no value
train --data photos | DATA takes no flag
train photos --epoch 3 | Did you mean --epochs
train photos -epochs 3 | two hyphens: --epochs
train photos —epochs 3 | two hyphens: --epochs
train photos --flip | Did you mean --augment.flip
train photos --depth 3 | start with --arch.
train photos --epochs | give it a value
train photos --optim a.pdf | no flag named '--optim'
train photos --print_config | no flag named
train --help optm | Did you mean optim
train photos --out --resume | give it a value
train photos --json | does not apply to train
train 'photos" --epochs 3' | A backslash before a quote
eval runs/bixt | also needs DATA
eval --model runs/bixt photos | MODEL takes no flag
eval runs/bixt photos --epochs 3 | It is a flag of train
predict runs/bixt | give the files or folders
predict runs/text | or --text
predict runs/bixt photos/*.jpg | No file matches
explain runs/bixt | one INPUT
explain runs/bixt a.png torn.png | one INPUT
explain runs/text --text a --text b | one --text or pair
find a.png | also needs --example
find a.png --exmaple a.png | Did you mean --example
import a.pdf bixt | also needs --out
compare | also needs RUN
models bixt | Too many arguments
"""
SETTINGS = """
train photos --epochs 1 --minutes 1 | not both
train photos --resume --overwrite | not both
train photos --lr 0,001 | lr must be a number; got '0,001'
train photos --lr -1e-3 | lr must be above 0
train photos --epochs 2.5 | a whole number
train photos --image-size 8x8x3 | a pair of numbers
train photos --task classification | one of classify
train photos --input.kind photos | one of images
train photos --model bixtt | Did you mean bixt
train photos --model bixt_lra | reads text
train photos --arch.dept 1 | Did you mean depth
train photos --arch.depth 0 | depth must be
train photos --config absent.yaml | bixt_imagenet
train photos --config bixt_imagnet | Did you mean bixt_imagenet
train photos --config runs/bixt/config.json | --init
train photos --config photos | a folder
train photos --config a.pdf | a.pdf
train photos --device gpu | Use --device
train photos --device cuda:99 | no device
train photos --device cpu --precision fp16 | needs a GPU
train photos --trackers tensorbored | Did you mean tensorboard
train photos --cloud.points 9 | a setting for point clouds
train clouds --out new --image-size 9 | this run is on point clouds
train texts.csv --task detect --input.kind text | Leave out --task
train table.csv --target zinc --coords x,y --augment.flip | a setting for images
train photos --init absent | absent does not exist
train photos --init runs/text | runs/text
train photos --init nobody/nothing | the hub did not give
train photos --model linear --backbone nobody/nothing | the network
"""
DATA = """
train photos/* | not a pattern
train https://data.invalid/a.zip | Download the data
train absent | absent does not exist
train photo/train | Did you mean photos
train ~nobody-at-all/photos | does not exist
train empty | empty is empty
train a.zip | Unpack
train a.tar | unpack
train zipped | only archives
train a.pdf | a document
train a.png | a single image
train runs/bixt --out new | --init runs
train photos/train/red | no class folders
train photos --target zinc | is a folder
train table.csv | --target
train table.csv --target zinc | --coords
train table.csv --target zink --coords x,y | Did you mean 'zinc'
train photos --task segment | no masks
train photos --task detect | no boxes
train photos --task match | no caption
eval runs/bixt masks | seems to hold images with masks
eval runs/bixt clouds | seems to hold point clouds
eval runs/segment scenes | seems to hold images with boxes
eval runs/detect_bixt photos | no boxes
eval runs/clouds photos | seems to hold images
eval runs/series clouds | seems to hold point clouds
eval runs/text waves | seems to hold series
eval runs/regress photos | seems to hold images
eval runs/regress texts.csv | no column named
eval runs/complete empty | no images
eval runs/bixt photos --split tset | Did you mean test
predict runs/bixt absent.png | absent.png does not exist
predict runs/bixt ~$a.png | does not exist
predict runs/bixt a.pdf | Cannot read a.pdf
predict runs/bixt empty | no images
predict runs/segment clouds --out new | seems to hold point clouds
predict runs/clouds a.png | seems to hold images
predict runs/series a.png | seems to hold images
predict runs/text 'is it good?' | --text
predict runs/regress 1,2 | name each column
predict runs/regress x=1 | no column named
predict runs/regress sites.csv --context absent | absent
predict runs/match a.png --text-encoder bert | --query
predict runs/detect_bixt a.png | foveal find
predict runs/query a.png | tensors
explain runs/bixt photos | not a file
explain runs/complete a.png | foveal predict
demo absent | does not exist
import absent.pth bixt --out new | not a file
import a.pdf bixt --out new | not a checkpoint
import bixt a.pdf --out new | The file comes first
"""
MODELS = """
eval photos runs/bixt | Put the model first
predict a.png runs/bixt | Put the model first
predict runs/bixtt a.png | Did you mean runs
predict runs a.png | Give one of them
predict runs/bixt/model.safetensors a.png | Give its folder
predict photos a.png | no config.json
predict nobody/nothing a.png | the hub did not give
predict runs/prompts a.png --backbone empty | no config.json
export runs | Give one of them
compare photos | no config.json
compare runs/bixt runs/regress | different tasks
find runs/detect_bixt a.png --example a.png | --model runs/detect_bixt
find a.png --example a.png --model runs/bixt | needs a detector
find a.png --example a.png --backbone nobody/nothing | the network
bench --model bixtt | Did you mean bixt
"""
FLAGS = f"""
predict runs/bixt a.png --top-k 0 | at least 1
predict runs/bixt a.png --image-size -1 | image_size
predict runs/bixt a.png --image-size 99999 | at most
predict runs/bixt a.png --device cuda:99 | no device
predict runs/bixt a.png --context sites.csv | --context does not apply
predict runs/bixt a.png --series.id id | --series.id does not apply
predict runs/text texts.csv --image-size 9 | Leave out --image-size
predict runs/regress sites.csv --top-k 2 | --top-k does not apply
predict runs/parts parts --top-k 2 | --top-k is for one label
predict runs/complete a.png --share 1 | below 1
predict runs/match a.png --text-encoder bert --text a --query b | one or the other
eval runs/bixt photos --detect.draws 2 | --detect.draws does not apply
eval runs/detect_bixt scenes --detect.draws 0 | at least 1
explain runs/bixt a.png --layer 99 | no layer 99
explain runs/bixt --text a | --text does not apply
explain runs/text texts.csv --row 0 | from 1
export runs/bixt --format tflite | onnx or pt2
export runs/bixt --device cuda | Leave out --device
listops new --train -1 | 0 or more
bench --batch-size 0 | at least 1
{FIND} a.png --threshold 50 | from 0 to 1
{FIND} a.png --tile -1 | 0 for no tiles
{FIND} a.png:1,2,3 | four numbers
{FIND} a.png:9,9,2,2 | corners
{FIND} milk= | names no file
{FIND} absent.png | absent.png
"""
PLACES = f"""
train photos --out a.png | is a file
train photos --out a.png/new | another --out
train photos --out runs/bixt | --overwrite
demo --out runs/bixt | another --out
predict runs/bixt a.png --out new | .csv
predict runs/bixt a.png --out new.csv --json | .jsonl
predict runs/bixt a.png --out sites.csv | would be lost
predict runs/bixt a.png --out folder.csv --overwrite | is a folder
predict runs/bixt a.png --out a.png/new.csv | not a folder
predict runs/bixt a.png --out {"x" * 300}.csv | Check the path
predict runs/regress sites.csv --out sites.csv --overwrite | also an input
predict runs/text texts.csv --out ./texts.csv --overwrite | also an input
predict runs/segment a.png --out new.png | must be a folder
predict runs/segment a.png --out clouds | not an empty folder
predict runs/segment photos --out photos/new | mixed up
predict runs/complete a.png --out . --overwrite | mixed up
explain runs/bixt a.png --out a.png | not a folder
export runs/bixt --out a.png/new.pt2 | not a folder
listops a.png | another folder
{FIND} a.png --draw a.png | another --draw
{FIND} a.png --out new.xml | .csv
find photos --example a.png --draw photos/new | among the images
"""
TABLES = WORDS, SETTINGS, DATA, MODELS, FLAGS, PLACES
MISTAKES = [line.split(" | ") for table in TABLES for line in table.strip().split("\n")]
REQUIRED = {"train": "d", "eval": "m d", "predict": "m i", "find": "i --example e", "explain": "m i"}
REQUIRED |= {"import": "c n --out o", "export": "m", "demo": "", "listops": "d", "bench": ""}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = workplace(tmp_path_factory.mktemp("mistakes"))
    for name in ("empty", "zipped", "folder.csv"):
        (root / name).mkdir()
    (root / "a.pdf").write_bytes(b"%PDF-1.4\n\0\xff\xfe")
    for kind in ("zip", "tar"):
        shutil.make_archive(root / "a", kind, root / "photos")
    shutil.copy(root / "a.zip", root / "zipped")
    return root


@pytest.fixture(autouse=True)
def _there_and_offline(root, monkeypatch):
    def unreachable(*_, **__):
        raise LocalEntryNotFoundError("The connection failed.")

    monkeypatch.chdir(root)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unreachable)


def everything():
    return {(folder, *sorted(names)) for folder, _, names in os.walk(".")}


@pytest.mark.parametrize(("line", "words"), MISTAKES, ids=[line[:70] for line, _ in MISTAKES])
def test_a_mistake(capsys, line, words):
    before = everything()
    printed = call(capsys, *shlex.split(line), status=2)
    assert words in printed.err.partition("Error: ")[2]
    assert (printed.out, printed.err.count("Error:"), everything()) == ("", 1, before)


@pytest.mark.parametrize("command", REQUIRED)
def test_every_flag_refuses_a_value_of_the_wrong_kind(capsys, monkeypatch, command):
    numbers = ["", "many", "nan", "inf", "1e999", "1,5,", *["-1", "1e30"] * (command == "train")]
    for action in flags.build(command)._actions:
        if action.option_strings and action.metavar:
            has_choices = command == "train" and "REGEX" not in action.metavar and re.search(r"\||SIZE", action.metavar)
            if action.metavar in ("N", "X") or has_choices:
                wrong = numbers
            else:
                wrong = [] if action.metavar == "TEXT" or "..." in action.metavar else [""]
            for value in wrong:
                flag = action.option_strings[0]
                error = call(capsys, command, *REQUIRED[command].split(), f"{flag}={value}", status=2).err
                assert flag[2:] in error.replace("_", "-"), error


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (MemoryError(), "ran out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"), "out of memory"),
        (torch.OutOfMemoryError("CUDA out of memory."), "The GPU ran out of memory"),
        (PermissionError(errno.EACCES, "Permission denied", "secret"), "Cannot use secret: Permission denied"),
        (OSError(errno.ENOSPC, "No space left on device"), "No space left on device. Check the disk"),
    ],
)
def test_what_the_system_refuses_is_said_in_words(capsys, monkeypatch, fault, words):
    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(f"{foveal.load.__module__}.load", fail)
    assert foveal.load is fail
    assert words in call(capsys, "predict", "runs/bixt", "a.png", status=2).err


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(capsys, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # Permissions do not bind root.
    assert "permissions" in call(capsys, "predict", "runs/bixt", "a.png", "--out", "new/a.csv", status=2).err
