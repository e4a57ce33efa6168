import os
import sys

import pytest

from foveal.data.layouts.masks import has_masks, read_masked_images
from foveal.errors import DatasetError


def touch(root, *names):
    """Empty files are enough, since a layout is read without decoding."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def found(root):
    return {
        split: [tuple(path.relative_to(root).as_posix() for path in (pair.input, pair.target)) for pair in pairs]
        for split, pairs in read_masked_images(root).splits.items()
    }


def stems(data):
    return {split: [pair.input.stem for pair in pairs] for split, pairs in data.splits.items()}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}/1.jpg", "masks/{}/1.png"),
        ("{}/images/1.jpg", "{}/labels/1.png"),
        ("{}/1.jpg", "{}annot/1.png"),
        ("{}/1.png", "{}_labels/1_L.png"),
        ("{}_images/1.jpg", "{}_masks/1_mask.gif"),
        ("img_dir/{}/1.jpg", "ann_dir/{}/1.png"),
        ("Images/{}/A.JPG", "Ground Truth/{}/a.PNG"),
        ("images/{}2017/1.jpg", "annotations/{}2017/1.png"),
        ("images/{}/img_1.tif", "gt/{}/mask_1.npy"),
        ("{}/leaf_images/1.jpg", "{}/leaf_masks/1.jpg"),
        ("{}/images/img/1.jpg", "{}/masks/img/1.png"),
        ("segmentation/{}/1.jpg", "segmentation/{}annot/1.png"),
        ("leftImg8bit/{}/ulm/u_1_leftImg8bit.png", "gtFine/{}/ulm/u_1_gtFine_labelIds.png"),
        ("{}/1_jpg.rf.ab.jpg", "{}/1_jpg.rf.ab_mask.png"),
        ("{}/1_sat.jpg", "{}/1_mask.png"),
        ("{}/1.png", "{}/1_gt.png"),
    ],
)
@pytest.mark.parametrize("names", [("train", "val", "test"), ("training", "validation", "testing")])
def test_each_split_keeps_its_own_masks(tmp_path, image, mask, names):
    pairs = [(image.format(name), mask.format(name)) for name in names]
    touch(tmp_path, *(name for pair in pairs for name in pair), ".hidden/1.png", "__MACOSX/masks/._1.png")
    assert has_masks(tmp_path)
    assert found(tmp_path) == {"train": [pairs[0]], "val": [pairs[1]], "test": [pairs[2]]}
    assert read_masked_images(tmp_path).notes == []


def test_data_with_no_splits_is_all_train(tmp_path):
    touch(tmp_path, "images/1.jpg", "images/1_l.jpg", "masks/1.png", "masks/1_l.png")
    assert found(tmp_path) == {"train": [("images/1.jpg", "masks/1.png"), ("images/1_l.jpg", "masks/1_l.png")]}


def test_splits_may_share_one_folder_of_masks(tmp_path):
    touch(tmp_path, "images/train/1.jpg", "images/val/2.jpg", "masks/1.png", "masks/2.png")
    assert stems(read_masked_images(tmp_path)) == {"train": ["1"], "val": ["2"]}


def voc(root, **lists):
    for stem in ("a", "b", "c d", "e"):
        touch(root, f"JPEGImages/{stem}.jpg", f"SegmentationClass/{stem}.png", f"SegmentationObject/{stem}.png")
    for name, text in lists.items():
        (touch(root, path := f"ImageSets/Segmentation/{name}.txt") / path).write_bytes(text.encode("utf-16"))


@pytest.mark.parametrize(
    ("lists", "expected", "note"),
    [
        ({"train": "a\r\nc d \r\n\r\n", "val": "b\ne"}, {"train": ["a", "c d"], "val": ["b", "e"]}, ""),
        ({"trainval": "a\nb\ne", "val": "b"}, {"train": ["a", "e"], "val": ["b"]}, "no split list names: c d"),
        (
            {"train": "a\nb\nc d\ne", "val": "JPEGImages/b.jpg x/b.png"},
            {"train": ["a", "c d", "e"], "val": ["b"]},
            "Left out of",
        ),
        ({"train": "a\nb\nc d\ne", "test": "z"}, {"train": ["a", "b", "c d", "e"]}, "no image and mask: z"),
        ({"default": "a"}, {"train": ["a", "b", "c d", "e"]}, ""),
    ],
)
def test_voc_lists_give_the_splits(tmp_path, lists, expected, note):
    voc(tmp_path / "VOCdevkit" / "VOC2012", **lists)
    data = read_masked_images(tmp_path)
    assert stems(data) == expected
    assert {pair.target.parent.name for pair in data.splits["train"]} == {"SegmentationClass"}
    assert len(data.notes) == bool(note)
    assert note in "".join(data.notes)


def test_lists_that_name_nothing_are_refused(tmp_path):
    voc(tmp_path, train="x\ny")
    with pytest.raises(DatasetError, match=r"No line of .*train\.txt"):
        read_masked_images(tmp_path)


def test_cityscapes_training_ids_are_preferred(tmp_path):
    kinds = ("color", "instanceIds", "labelIds", "labelTrainIds")
    touch(tmp_path, "leftImg8bit/train/u/1_leftImg8bit.png", *(f"gtFine/train/u/1_gtFine_{k}.png" for k in kinds))
    assert found(tmp_path)["train"][0][1].endswith("labelTrainIds.png")


def test_whatever_is_left_out_is_noted(tmp_path):
    touch(tmp_path, *(f"images/{name}.jpg" for name in ("train/1", "train/2", "test/3")))
    touch(tmp_path, "masks/train/1.png", "masks/train/9.png", "masks_color/train/1.png")
    assert found(tmp_path) == {"train": [("images/train/1.jpg", "masks/train/1.png")]}
    notes = "\n".join(read_masked_images(tmp_path).notes).replace(os.sep, "/")
    for words in ("the test split", "no mask: images/train/2.jpg", "no image: masks/train/9.png", "masks_color/"):
        assert words in notes


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "has no images"),
        (["images/1.jpg"], "has no masks"),
        (["images/1.jpg", "masks/2.png"], r"images such as .*1\.jpg and masks such as .*2\.png"),
        (["images/1.jpg", "images/1.png", "masks/1.png"], r"any of .*1\.jpg, .*1\.png"),
        (["train/1.jpg", "val/1.jpg", "valannot/1.png"], "No training image has a mask"),
    ],
)
def test_layouts_with_no_single_meaning_are_refused(tmp_path, names, message):
    with pytest.raises(DatasetError, match=message):
        read_masked_images(touch(tmp_path, *names))


@pytest.mark.parametrize(
    "names",
    [
        ["train/cat/1.png", "train/dog/1.png"],
        ["mask/1.png", "no_mask/1.png"],
        ["with_mask/1.png", "without_mask/1.png"],
        ["face/1.png", "face_mask/1.png"],
        ["photo/1.jpg", "label/1.jpg"],
        ["cat/1.png", "cat/1_l.png", "cat/2.png", "dog/3.png"],
        ["images/1.jpg", "labels/1.txt", "classes.txt"],
        ["JPEGImages/1.jpg", "Annotations/1.xml"],
        ["train2017/1.jpg", "annotations/instances_train2017.json", "annotations/panoptic_train2017/1.png"],
        ["images/1.jpg", "train.csv"],
        ["chair/train/1.npy", "table/train/1.npy"],
    ],
)
def test_other_data_has_no_masks(tmp_path, names):
    assert not has_masks(touch(tmp_path, *names))


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege")
def test_odd_paths_have_no_masks(tmp_path):
    (touch(tmp_path, "images/1.jpg") / "images" / "loop").symlink_to(tmp_path)
    assert not any(map(has_masks, [tmp_path, tmp_path / "gone", tmp_path / "images" / "1.jpg", "a\0b"]))


@pytest.mark.parametrize(("images", "masks"), [(".", "."), ("images", "masks")])
def test_a_mask_with_only_some_of_the_objects_is_not_trained_on(tmp_path, images, masks):
    touch(tmp_path, f"{images}/1.png", f"{masks}/1_mask.png", f"{masks}/1_mask_1.png")
    with pytest.raises(DatasetError, match="Merge them"):
        read_masked_images(tmp_path)
    data = read_masked_images(touch(tmp_path, f"{images}/2.png", f"{masks}/2_mask.png"), unmasked="background")
    assert stems(data) == {"train": ["2"]}
    assert "a mask for each object" in data.notes[0]
