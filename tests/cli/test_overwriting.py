"""`--overwrite` replaces what foveal wrote, and never an input, a label or a model's own file."""

import json
import os
import shlex
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from command_line import call, workplace
from PIL import Image

import foveal

FIND = "find a.png --model runs/detect_bixt --example a.png"


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(workplace(tmp_path))
    return lambda line, status=0: call(capsys, *shlex.split(line), status=status)


def everything(root="."):
    return {path: path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


def assert_refused(cli, *lines):
    before = everything()
    for line in lines:
        for words in (line, f"{line} --overwrite"):
            assert "--overwrite" not in cli(words, 2).err, words
            assert everything() == before, words


def test_masks_and_point_labels_are_kept(cli):
    shutil.copytree("masks/test/masks", "nested/test/images")
    shutil.copytree("masks/test/images", "source/test/images")
    Path("tiffs").mkdir()
    Image.open("a.png").save("tiffs/a.tif")
    Path("labelled").mkdir()
    Path("labelled/0.ply").write_text("ply")
    assert_refused(
        cli,
        "predict runs/segment masks/train/images --out masks/train/masks",
        "predict runs/segment masks/test/images --out masks/test/masks.csv",
        "predict runs/segment a.png --out masks/test/masks",  # It would pass for ground truth there.
        "predict runs/segment a.png --out tiffs",
        "predict runs/segment source --out nested",
        "predict runs/complete masks/test/images --out masks/test/masks",
        "predict runs/parts parts/test --out labelled",
    )


def test_lists_tables_annotations_and_models_files_are_kept(cli):
    Path("labels.csv").write_text("input,label,score\na.png,red,1\n")
    Path("boxes.coco.json").write_text('{"images": [], "annotations": []}')
    Path("lra").mkdir()
    Path("lra/basic_test.tsv").write_text("Source\tTarget\n1\t1\n")
    Path("theirs.pt2").write_text("a model")
    assert_refused(
        cli,
        "predict runs/bixt a.png --out labels.csv",
        "predict runs/regress sites.csv --out table.csv",
        "predict runs/text --text a --out texts.csv",
        "predict runs/segment a.png --out captions.csv",
        "predict runs/bixt a.png --out vit/preprocessor_config.json",
        "predict runs/bixt a.png --out runs/text/splits.json",
        f"{FIND} --out boxes.coco.json",
        "listops lra --train 1 --val 0 --test 0",
        "export runs/bixt --out theirs.pt2",
        *(f"export runs/bixt --format folder --out {out}" for out in ("runs/bixt", "runs/text", "runs/saved", "vit")),
    )


def test_a_model_replaces_only_a_model_of_foveals(cli):
    for place in ("photos", "runs/saved"):
        Path(place, "splits.json").write_text(json.dumps({"train": ["red/0.png"]}))
    assert_refused(cli, *(f"train photos --model bixt --out {out}" for out in ("vit", "photos", "runs/saved")))
    with pytest.raises(foveal.FovealError, match=r"model\.safetensors would be lost"):
        foveal.save(foveal.load("runs/bixt").model, "vit", overwrite=True)
    Path("mine/digits").mkdir(parents=True)
    assert "Choose another --out" in cli("demo --out mine", 2).err


@pytest.mark.parametrize(
    ("line", "result"),
    [
        ("predict runs/bixt a.png --out new/a.csv", "a.csv"),
        ("predict runs/segment a.png --out new/a.jsonl", "a/a.png"),
        ("predict runs/complete torn.png --out new", "torn.png"),
        ("predict runs/parts ONE --out new", "*.ply"),
        (f"{FIND} --out new/a.coco.json", "a.coco.json"),
        ("listops new --train 1 --val 0 --test 0 --min-length 3 --max-length 50", "basic_train.tsv"),
    ],
)
def test_a_result_is_replaced_until_someone_corrects_it(cli, line, result):
    line = line.replace("ONE", next(Path("parts/test").rglob("*.xyz")).as_posix())
    cli(line)
    Path("new/notes.txt").write_text("mine")
    first = everything("new")
    assert "--overwrite" in cli(line, 2).err
    cli(f"{line} --overwrite")
    assert everything("new").keys() == first.keys()
    (path,) = Path("new").glob(result)
    path.write_bytes(path.read_bytes() + b"\n")
    assert_refused(cli, line)


def test_a_prediction_that_was_taken_into_a_data_set_is_ground_truth(cli):
    cli("predict runs/segment a.png --out new")
    Path("accepted").mkdir()
    shutil.copy("new/a.png", "accepted")
    assert_refused(cli, "predict runs/segment a.png --out accepted")


def test_so_is_one_that_was_trained_on_where_it_lies(cli):
    shutil.copytree("masks/train/images", "own/images")
    cli("predict runs/segment own/images --out own/masks")
    cli("train own --init runs/segment --epochs 1 --out student")
    assert_refused(cli, "predict student own/images --out own/masks")
    for _ in range(2):
        cli("predict student own/images --out new --overwrite")


def test_so_is_a_list_that_was_trained_on(cli):
    line = "predict runs/regress table.csv --out answers.csv"
    cli(line)
    cli("train answers.csv --target mean --coords x,y --epochs 1 --table.trees 1 --arch.embed-dim 8 --batch-size 2")
    assert_refused(cli, line)


@pytest.mark.parametrize("line", ["explain runs/bixt a.png --layer 0 --out new", f"{FIND} --draw new"])
def test_a_picture_takes_another_name_than_a_users(cli, line):
    for _ in range(2):
        cli(f"{line} --overwrite")
    (path,) = Path("new").iterdir()
    Image.open(path).verify()
    Image.fromarray(255 - np.asarray(Image.open(path))).save(path)
    mine = path.read_bytes()
    for _ in range(2):
        cli(f"{line} --overwrite")
    assert (path.read_bytes(), len(os.listdir("new"))) == (mine, 2)


@pytest.mark.parametrize("renames", range(4))
def test_results_can_be_replaced_after_a_kill(cli, monkeypatch, renames):
    line, replace, done = "predict runs/segment a.png --out new.csv --overwrite", os.replace, count()

    def dying(old, new):
        if next(done) >= renames:
            raise KeyboardInterrupt
        replace(old, new)

    cli(line)
    shutil.copy(next(Path("masks/test/images").iterdir()), "a.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", dying)
        cli(line, 130)
    cli(line)
