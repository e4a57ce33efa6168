import json
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from foveal.data.layouts.clouds import find_clouds, has_clouds, read_clouds
from foveal.errors import DatasetError

POINTS = np.random.default_rng(0).normal(size=(6, 3)).round(3)
UP = np.tile([0, 0, 1], (6, 1))


def rows(*columns, between=" "):
    return "".join(between.join(f"{value:g}" for value in row) + "\n" for row in np.column_stack(columns))


XYZ = rows(POINTS)


@pytest.fixture
def make(tmp_path):
    def make(files):
        for name, content in (files if isinstance(files, dict) else dict.fromkeys(files.split(), XYZ)).items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            np.save(path, content) if isinstance(content, np.ndarray) else path.write_text(content, encoding="utf-8")
        return tmp_path

    return make


def summary(data):
    return {split: [f"{item.label}:{Path(item.name).stem}" for item in items] for split, items in data.splits.items()}


def named_labels(data, split="train"):
    return [[data.meta.parts[at] if at >= 0 else None for at in item.target] for item in data.splits[split]]


DIVIDED = {"train": ["a:1", "b:3"], "test": ["a:2"]}


@pytest.mark.parametrize(
    ("files", "layout", "expected"),
    [
        ("a/train/1.xyz a/test/2.xyz b/train/3.xyz", "class/split folders", DIVIDED),
        ("zip/Train/a/1.xyz zip/testing/a/2.xyz zip/Train/b/3.xyz", "split/class folders", DIVIDED),
        ("a/1.xyz a/._1.xyz b/deep/2.XYZ __MACOSX/a/1.xyz loose.xyz", "class folders", {"train": ["a:1", "b:2"]}),
        ("points/1.xyz train/2.xyz", "class folders", {"train": ["points:1", "train:2"]}),
        ("car/test/1.xyz train/test/2.xyz", "class/split folders", {"test": ["car:1", "train:2"]}),
        ("train/1.xyz valid/2.xyz", "split folders", {"train": [":1"], "val": [":2"]}),
        ("1.xyz 2.txt", "a folder of clouds", {"train": [":1", ":2"]}),
    ],
)
def test_folders_give_classes_and_splits(make, files, layout, expected):
    data = read_clouds(make(files))
    assert (data.layout, summary(data), data.meta.parts) == (layout, expected, [])


def test_resampled_modelnet_takes_its_longest_lists(make):
    root = make(
        dict.fromkeys(["a/1.txt", "a/2.txt", "b/3.txt", "b/4.txt"], rows(POINTS, UP, between=","))
        | {"modelnet40_train.txt": "1\r\n3\r\n", "modelnet40_test.txt": "2\n", "modelnet10_train.txt": "2\n"}
        | {"modelnet40_shape_names.txt": "a\nb\n", "filelist.txt": "a/1.txt\n"}
    )
    data = read_clouds(root)
    assert has_clouds(root)
    assert [path.name for path in find_clouds(root)] == ["1.txt", "2.txt", "3.txt", "4.txt"]
    assert (summary(data), data.splits["test"][0].input.values.shape) == (DIVIDED, (6, 6))
    assert any("1 file in no split list" in note for note in data.notes)


SHAPENET = {
    "synsetoffset2category.txt": "Airplane\t026\nBag\t027\n",
    "train_test_split/shuffled_train_file_list.json": json.dumps(["shape_data/026/x", "shape_data/027/x"]),
    "train_test_split/shuffled_test_file_list.json": json.dumps(["shape_data/026/y"]),
}


def test_shapenetpart_with_normals_has_global_parts(make):
    ids = {"026/x": [2, 3], "026/y": [2, 2], "027/x": [10, 11]}
    root = make(SHAPENET | {f"{name}.txt": rows(POINTS, UP, pair * 3) for name, pair in ids.items()})
    data = read_clouds(root)
    assert has_clouds(root)
    assert summary(data) == {"train": ["Airplane:x", "Bag:x"], "test": ["Airplane:y"]}
    assert (data.meta.parts, named_labels(data)) == (["2", "3", "10", "11"], [["2", "3"] * 3, ["10", "11"] * 3])


def test_shapenetpart_with_label_files_numbers_parts_within_a_category(make):
    files = dict(SHAPENET)
    for folder, stem in [("026", "x"), ("026", "y"), ("027", "x")]:
        files |= {f"{folder}/points/{stem}.pts": XYZ, f"{folder}/points_label/{stem}.seg": "1\n2\n" * 3}
        files[f"{folder}/seg_img/{stem}.png"] = ""
    data = read_clouds(root := make(files))
    assert has_clouds(root)
    assert data.meta.parts == ["Airplane/1", "Airplane/2", "Bag/1", "Bag/2"]
    assert [item.target.tolist() for item in data.splits["train"]] == [[0, 1] * 3, [2, 3] * 3]


@pytest.mark.parametrize(
    ("cloud", "sidecar"),
    [
        ("a.xyz", "a.seg"),
        ("scans/a.xyz", "scans/labels/a.txt"),
        ("scans/a.xyz", "labels/a.txt"),
        ("points/train/a.txt", "labels/train/a.txt"),
        ("train/points/a.xyz", "train/labels/a.npy"),
    ],
)
@pytest.mark.parametrize("names", ["seat\nleg\n", "1 leg\n0: seat\n"])
def test_labels_beside_a_cloud_take_their_names_from_parts_txt(make, cloud, sidecar, names):
    ids = np.array([0, 1, -1] * 2)
    data = read_clouds(make({cloud: XYZ, sidecar: ids if sidecar.endswith("npy") else rows(ids), "parts.txt": names}))
    assert (data.meta.parts, named_labels(data)) == (["seat", "leg"], [["seat", "leg", None] * 2])
    assert summary(data) == {"train": [":a"]}


def test_names_count_from_one_if_the_labels_do(make):
    data = read_clouds(make({"a.xyz": rows(POINTS, [1, 2] * 3), "parts.txt": "seat\nleg\n"}))
    assert named_labels(data) == [["seat", "leg"] * 3]


def test_points_may_have_up_to_a_thousand_parts(make):
    def cloud(parts):
        return {"a.xyz": rows(np.tile(POINTS, (200, 1))), "a.seg": rows(np.arange(1200) % parts)}

    assert len(read_clouds(make(cloud(1000))).meta.parts) == 1000
    with pytest.raises(DatasetError, match="limit of 1,000 different labels"):
        read_clouds(make(cloud(1001)))


def test_an_intensity_is_not_a_label(make):
    data = read_clouds(make({"a.xyz": rows(np.tile(POINTS, (20, 1)), np.arange(120))}))
    assert (data.meta.parts, data.splits["train"][0].target) == ([], None)
    assert "120 values" in data.notes[0]


def test_normals_are_kept_only_if_every_cloud_has_them(make):
    data = read_clouds(make({"a.xyz": XYZ, "b.xyz": rows(POINTS, UP)}))
    assert [item.input.values.shape for item in data.splits["train"]] == [(6, 3), (6, 3)]
    assert "a.xyz" in data.notes[0]


def test_one_error_names_every_unreadable_file_unless_they_are_skipped(make):
    root = make({"a/1.txt": XYZ, "a/2.txt": "", "a/README.txt": "Chairs.", "b/3.ply": "?", "b/4.txt": XYZ})
    with pytest.raises(DatasetError, match=r"(?s)2 of 4 files.*2\.txt.*3\.ply.*--skip-unreadable"):
        read_clouds(root)
    steps = []
    console = SimpleNamespace(counting=lambda _, total: nullcontext(lambda: steps.append(total)))
    data = read_clouds(root, skip_unreadable=True, console=console)
    assert (summary(data), data.skipped) == ({"train": ["a:1", "b:4"]}, 2)
    assert steps == [4] * 4


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"a.xyz": XYZ, "a.seg": "1\n2\n"}, "2 labels, but .* 6 points"),
        ({"a.xyz": XYZ, "a.seg": "1\n2.5\n" * 3}, "point 2 has the label 2.5"),
        ({"a.xyz": XYZ, "a.seg": "0\n5\n" * 3, "parts.txt": "seat\n"}, "no name for the labels 5"),
        ({"a.xyz": XYZ, "train.txt": "a\n", "test.txt": "a\n"}, "also listed"),
        ({"a.xyz": XYZ, "train.json": "{"}, "Correct the JSON"),
        ({"a.h5": ""}, r"Convert its \.h5"),
    ],
)
def test_data_at_odds_with_itself_is_refused(make, files, cause):
    with pytest.raises(DatasetError, match=cause):
        read_clouds(make(files))


YOLO = "0 0.5 0.5 0.2 0.1\n" * 6


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a/1.txt": XYZ}, True),
        ({"a/1.npy": POINTS}, True),
        ({"a/1.obj": "", "a/1.png": "", "a/2.png": ""}, True),
        ({"a/1.csv": "x,y,z,nx,ny,nz\n" + rows(POINTS, UP, between=",")}, True),
        ({"images/1.jpg": "", "labels/1.txt": YOLO}, False),
        ({"1.txt": YOLO}, False),
        ({"1.jpg": "", "1.txt": "3 dogs and 2 cats"}, False),
        ({"1.jpg": "", "1.pts": "version: 1\nn_points: 68\n"}, False),
        ({"masks/1.npy": np.zeros((8, 3), np.uint8), "masks/2.npy": np.zeros((32, 32))}, False),
        ({"A_TRAIN.txt": rows([1, 2] * 3, POINTS), "A_TEST.ts": "@data"}, False),
        ({"walk/1.csv": "x,y,z\n" + rows(POINTS, between=",")}, False),
        ({"walk/1.txt": rows(np.arange(6) / 50, POINTS)}, False),
        ({}, False),
    ],
)
def test_clouds_are_told_from_other_data(make, files, expected):
    assert has_clouds(make(files)) is expected


def test_looking_for_clouds_never_raises(tmp_path):
    assert not has_clouds(tmp_path / "absent")
    assert not has_clouds("nul\0")
