import json
import os
import sys

import pytest

from foveal.data.layouts.labels import read_labelled_images
from foveal.errors import DatasetError


def read(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).mkdir() if name.endswith("/") else (root / name).touch()
    return read_labelled_images(root)


def labels(data):
    return {split: " ".join(sample.label for sample in samples) for split, samples in data.splits.items()}


@pytest.mark.parametrize(
    ("names", "layout", "expected"),
    [
        ("a/1.jpg a/x/2.jpg b/x/y/1.png", "class", {"train": "a a b"}),
        ("a/1.jpg", "class", {"train": "a"}),
        ("zip/zip/a/1.jpg zip/zip/b/1.jpg __MACOSX/zip/._a", "class", {"train": "a b"}),
        ("car/1.jpg train/1.jpg", "class", {"train": "car train"}),
        ("car/red/1.jpg train/steam/1.jpg", "class", {"train": "car train"}),
        ("invalid/1.jpg valid/1.jpg", "class", {"train": "invalid valid"}),
        ("pets/cat/1.jpg rides/bus/1.jpg rides/train/1.jpg", "class", {"train": "pets rides rides"}),
        (
            "Training/a/1.jpg Training/b/1.jpg VALID/a/1.jpg testing/b/1.jpg",
            "split/class",
            {"train": "a b", "val": "a", "test": "b"},
        ),
        ("test/a/1.jpg", "split/class", {"test": "a"}),
        ("zip/train/a/1.jpg zip/test/a/1.jpg", "split/class", {"train": "a", "test": "a"}),
        ("train/train/a/1.jpg train/train/b/1.jpg test/test/1.jpg", "split/class", {"train": "a b"}),
        ("train/valid/1.jpg train/invalid/1.jpg", "split/class", {"train": "invalid valid"}),
        ("a/train/1.jpg a/val/1.jpg train/train/1.jpg", "class/split", {"train": "a train", "val": "a"}),
        ("a/test/1.jpg", "class/split", {"test": "a"}),
    ],
)
def test_layouts(tmp_path, names, layout, expected):
    data = read(tmp_path, names)
    assert (data.layout, labels(data)) == (f"{layout} folders", expected)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("notes.txt", "no images"),
        ("1.jpg 2.jpg", "2 images but no class folders"),
        ("train/1.jpg test/1.jpg", "no class folders"),
        ("train/a/1.jpg val/a/1.jpg valid/a/1.jpg", "two folders for one split: train/, val/, valid/"),
        ("train/a/1.jpg test/a/1.jpg extra/a/1.jpg", r"beside other folders \(extra/\)"),
        ("train/a/1.jpg train/b/1.jpg unlabelled/1.jpg", "beside other folders"),
        ("a/1.jpg b/1.jpg test/a/1.jpg", "beside other folders"),
        ("a/train/1.jpg a/test/1.jpg b/1.jpg", "in no split"),
    ],
)
def test_ambiguous_layouts_are_refused(tmp_path, names, cause):
    with pytest.raises(DatasetError, match=cause):
        read(tmp_path, names)


def test_whatever_is_left_out_is_noted(tmp_path):
    data = read(tmp_path, "train/a/1.jpg train/a/.DS_Store train/b/ test/1.jpg test/2.jpg cover.png LICENSE labels.txt")
    assert labels(data) == {"train": "a"}
    for words in ["3 hidden or non-image files", "1 folder with no images", "3 images in no class"]:
        assert words in " ".join(data.notes)


def test_accents_are_spelled_one_way(tmp_path):
    assert read(tmp_path, "train/cafe\u0301/1.jpg test/caf\u00e9/1.jpg test/猫/1.jpg").classes == ["caf\u00e9", "猫"]


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse such names.")
def test_undecodable_names_can_be_written_out(tmp_path):
    data = read(tmp_path, os.fsdecode(b"caf\xe9/1.jpg b/1.jpg \xff.txt"))
    assert data.classes == ["b", r"caf\xe9"]
    json.dumps(data.notes, ensure_ascii=False).encode()


def test_the_current_folder_can_be_the_data(tmp_path, monkeypatch):
    read(tmp_path, "a/1.jpg b/1.jpg")
    monkeypatch.chdir(tmp_path)
    assert read_labelled_images(".").classes == ["a", "b"]


@pytest.mark.parametrize(
    "names", ["seg_train/a/1.jpg seg_test/a/1.jpg seg_pred/1.jpg", "TrainSet/a/1.jpg TEST-2/b/1.jpg"]
)
def test_splits_by_another_name_are_not_taken_for_classes(tmp_path, names):
    with pytest.raises(DatasetError, match="look like splits"):
        read(tmp_path, names)


def test_classes_with_the_same_subfolders_get_a_note(tmp_path):
    data = read(tmp_path, "may/cat/1.jpg may/dog/1.jpg june/cat/1.jpg june/dog/1.jpg")
    assert "The classes are june/, may/, though each holds the folders cat, dog." in data.notes[0]
