"""Lists, names and folders as other systems and spreadsheets leave them, and the limits of the image readers."""

import gzip
import json
import os
import sys

import numpy as np
import pytest
from box_files import DOG, DOG_ROW, NAMES, build, coco, only_boxes, xml
from tiny_shards import write_shard

import foveal
from foveal.data.io.files import holds_images, list_folder
from foveal.data.layouts import image_lists
from foveal.data.layouts.boxes import has_boxes, read_boxes, scenes
from foveal.data.layouts.captions import has_captions, read_captions
from foveal.data.layouts.labels import read_labelled_images
from foveal.data.layouts.masks import has_masks, read_masked_images
from foveal.data.layouts.masks.class_lists import read_class_list
from foveal.data.layouts.shards import archive, is_shards
from foveal.data.layouts.shards.sidecars import indexed_count
from foveal.data.layouts.unlabelled import list_images
from foveal.data.layouts.unlabelled.idx import idx_sets, read_idx
from foveal.errors import DatasetError

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege, and there are no named pipes")


def found(data):
    """The content of each sample's file, which is the same on every file system, with its split and label."""
    return [(split, s.input.read_text("utf-8"), s.label) for split, samples in data.splits.items() for s in samples]


@pytest.mark.parametrize("read", [read_labelled_images, read_captions])
@pytest.mark.parametrize(
    "path",
    [
        r"D:\My Photos\pets\cats\é.jpg",
        r"\\server\share\cats\é.jpg",
        "/home/someone/pets/cats/e\u0301.jpg",
        r".\CATS\É.JPG",
        r"dogs\..\Cats\é.jpg",
        r"cats\é",
    ],
)
def test_paths_from_another_system(tmp_path, read, path):
    column = "label" if read is read_labelled_images else "caption"
    build(tmp_path, {"cats/é.jpg": "cat", "dogs/é.jpg": "dog", "é.jpg": "top", "a.csv": f"path,{column}\n{path},x"})
    assert found(read(tmp_path / "a.csv")) == [("train", "cat", "x")]


def test_a_windows_path_with_spaces_and_no_label(tmp_path):
    build(tmp_path, {"a/1.jpg": "1", "b/2.jpg": "2", "l.txt": "C:\\My Pets\\a\\1.jpg\nC:\\My Pets\\b\\2.jpg"})
    assert found(read_labelled_images(tmp_path / "l.txt")) == [("train", "1", "a"), ("train", "2", "b")]


def test_a_missing_image_is_not_replaced_by_a_namesake(tmp_path):
    build(tmp_path, {"1.jpg": "", "a/2.png": "", "labels.csv": "a/1.jpg,x\na/2.jpg,y"})
    assert not any(sample.input.exists() for sample in read_labelled_images(tmp_path).splits["train"])


def test_an_id_that_fits_two_images_is_refused(tmp_path):
    build(tmp_path, {"1.jpg": "", "1.png": "", "labels.csv": "id,label\n1,x"})
    with pytest.raises(DatasetError, match=r"1 could be any of .*1\.jpg, .*1\.png"):
        read_labelled_images(tmp_path)


def test_numbers_as_spreadsheets_write_them(tmp_path):
    rows = "id;label;is_valid\n42;3,0;0.0\n7.0;3.00E+00;no\n0;1.20E+01;1.0\n"
    build(tmp_path, {"train.csv": rows, "images/0042.jpg": "a", "images/0007.jpg": "b", "images/0000.jpg": "c"})
    assert found(read_labelled_images(tmp_path)) == [("train", "a", "3"), ("train", "b", "3"), ("val", "c", "12")]
    build(tmp_path, {"sizes.json": '{"x\\\\a.tar": 12.0}'})
    assert indexed_count([str(tmp_path / "a.tar")]) == 12


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "name,remarks\nsky,blue\nroad,\nlabel,"),
        ("classes.csv", "Our classes;\n;\nremarks;Class\nblue;sky\n;road\n;label"),
        ("classes.csv", ",name\n0,sky\n1,road\n2,label"),
        ("classes.csv", "name\nsky\nroad\nlabel"),
        ("classes.csv", "sky\nroad\nlabel"),
        ("classes.csv", "sky,road,label"),
        ("labelmap.txt", "sky:0.0,0.0,0.0::\nroad:128.0,0.0,0.0::\nlabel:0.0,128.0,0.0::"),
        ("classes.csv", "0,sky\n1,road\n2,label"),
        ("id2label.json", '{"1": "road", "10": "label", "0": "sky"}'),
    ],
)
def test_a_header_or_remark_is_no_class(tmp_path, name, text):
    entries = read_class_list(build(tmp_path, {name: text}) / name).entries
    assert [entry.name for entry in entries] == ["sky", "road", "label"]


def test_numbers_beside_class_names_are_not_passed_over(tmp_path):
    with pytest.raises(DatasetError, match="the column 'code' has numbers"):
        read_class_list(build(tmp_path, {"classes.csv": "code,name\n5,sky\n9,road"}) / "classes.csv")


@pytest.mark.parametrize("line", ["a/x/1", r"D:\data\images\a\x\1.JPG", '"a/x/1.jpg";cat', "a/x/1.jpg\tmasks/1.png"])
def test_a_list_of_a_split_tells_namesakes_apart(tmp_path, line):
    names = [f"{kind}/{top}/x/1.png" for kind in ("images", "masks") for top in "ab"]
    splits = read_masked_images(build(tmp_path, dict.fromkeys(names, "") | {"val.txt": line})).splits
    assert {split: [x.input.parts[-3] for x in pairs] for split, pairs in splits.items()} == {
        "train": ["b"],
        "val": ["a"],
    }


@pytest.mark.parametrize("row", ['"1"\t"0.3"\t"0.3"\t"0.4"\t"0.4"', "1.000e+00 3.0e-01 3.0e-01 4.0e-01 4.0e-01"])
def test_yolo_rows_from_a_spreadsheet_or_numpy_are_recognised(tmp_path, row):
    build(tmp_path, {"a.jpg": None, "a.txt": row, "classes.txt": NAMES})
    assert has_boxes(tmp_path)
    assert only_boxes(tmp_path) == [DOG]


def test_lvis_names_its_images_by_address(tmp_path):
    data = json.loads(coco())
    data["images"] = [{"id": 0, "coco_url": "http://example.org/val2017/a.jpg", "neg_category_ids": []}]
    build(tmp_path, {"lvis_v1_train.json": json.dumps(data), "val2017/a.jpg": None, "train2017/b.jpg": None})
    assert only_boxes(tmp_path) == [DOG]
    assert "does not box every class" in read_boxes(tmp_path).notes[0]


@pytest.mark.parametrize("files", [[".lock"], ["resume.safetensors", "a.jsonl"], ["config.json", "model.safetensors"]])
def test_model_folders_among_the_data_change_nothing(tmp_path, files):
    layouts = [
        (read_labelled_images, {"pets/cat/1.jpg": "", "pets/dog/1.jpg": ""}),
        (read_captions, {"pets/a.jpg": "", "pets/captions.csv": "image,caption\na.jpg,A dog"}),
        (read_boxes, {"pets/a.jpg": None, "pets/a.xml": xml()}),
        (read_masked_images, {"segmentation/images/1.jpg": "", "segmentation/masks/1.png": ""}),
        (list_images, {"1.jpg": ""}),
    ]
    for index, (read, data) in enumerate(layouts):
        before = read(root := build(tmp_path / str(index), data))
        build(root, {f"{run}/{name}": "" for run in ("runs/a", "val") for name in [*files, "explain/1.png"]})
        assert read(root) == before


@posix_only
def test_linked_class_folders_hold_images(tmp_path):
    build(tmp_path, {"store/cat/1.jpg": "", "data/.keep": ""})
    (tmp_path / "data/cat").symlink_to(tmp_path / "store/cat")
    assert holds_images(tmp_path / "data")


@posix_only
def test_a_maze_of_links_is_refused(tmp_path):
    folders = [tmp_path / "labels" / str(index) for index in range(5)]
    for folder in folders:
        folder.mkdir(parents=True)
        for other in folders:
            (folder / other.name).symlink_to(other)
    assert not any(test(tmp_path) for test in (holds_images, has_boxes, has_captions, has_masks, is_shards))
    for read in (list_folder, read_boxes, read_masked_images):
        with pytest.raises(DatasetError, match="in over 32 ways"):
            read(tmp_path)


@posix_only
@pytest.mark.parametrize("name", ["a.txt", "classes.txt", "a.jpg", "a.xml"])
def test_a_named_pipe_is_not_waited_for(tmp_path, name):
    labels = {"b.xml": xml()} if name == "a.xml" else {"a.txt": DOG_ROW, "b.txt": DOG_ROW}
    build(tmp_path, {"a.jpg": None, "b.jpg": None, **labels})
    (tmp_path / name).unlink(missing_ok=True)
    os.mkfifo(tmp_path / name)
    with pytest.raises(DatasetError, match=f"{name}.*not a file"):
        read_boxes(tmp_path)


def test_folders_without_end_are_refused(tmp_path):
    tmp_path.joinpath(*"a" * 65).mkdir(parents=True)
    with pytest.raises(DatasetError, match="limit of 64 levels"):
        list_folder(tmp_path)


def test_too_many_boxes_rows_or_images_are_refused(tmp_path, monkeypatch):
    for module, name in ((scenes, "MAX_BOXES"), (image_lists, "MAX_LIST_ROWS")):
        monkeypatch.setattr(module, name, 2)
    data = json.loads(coco())
    data["annotations"] *= 3
    header = bytes([0, 0, 8, 3]) + np.array([10**9, 1, 1], ">u4").tobytes()
    for read, name, content, message in [
        (read_boxes, "a.json", json.dumps(data), "a.jpg is over the limit"),
        (read_boxes, "a.txt", DOG_ROW * 3, "a.jpg is over the limit"),
        (read_labelled_images, "labels.csv", "a.jpg,x\n" * 3, "limit of 2 rows"),
        (read_captions, "captions.csv", "image,caption\n" + "a.jpg,x\n" * 3, "limit of 2 rows"),
        (lambda root: read_idx(root, idx_sets(root)), "train-images-idx3-ubyte", header, "5,000,000 images"),
    ]:
        with pytest.raises(DatasetError, match=message):
            read(build(tmp_path / name[-3:] / name[0], {"a.jpg": None, name: content}))


def test_a_long_run_of_zeros_in_a_shard_is_damage(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "_MAX_PADDING", 2**16)
    write_shard(path := tmp_path / "a.tar.gz", range(2))
    path.write_bytes(path.read_bytes() + gzip.compress(bytes(2**17)) + path.read_bytes())
    assert "zeros between its files" in list(archive.read_shard(str(path)))[-1].fault


def test_a_message_names_a_bounded_number_of_files(tmp_path):
    build(tmp_path, {"labels.csv": "".join(f"{index}.jpg,x\n" for index in range(250))})
    with pytest.raises(DatasetError, match=r"(?s)250 of 250 images.*199\.jpg.*\n  and 50 more"):
        foveal.train(tmp_path, out=tmp_path / "run", task="classify")
