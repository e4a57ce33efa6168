import json
import random

import pytest
from box_files import DOG, DOG_ROW, NAMES, build, coco, photo, xml

from foveal.data.dataset import Record
from foveal.data.layouts.boxes import Box, Scene, has_boxes, read_boxes
from foveal.errors import DatasetError

YAML = "names: [cat, dog]\n"


def each(files):
    """Files for a training image a and a validation image b."""
    return {
        name.format(split=split, stem=stem): content(stem) if callable(content) else content
        for split, stem in (("train", "a"), ("val", "b"))
        for name, content in files.items()
    }


def coco_of(stem):
    return coco(f"{stem}.jpg")


VOC = each({"JPEGImages/{stem}.jpg": None, "Annotations/{stem}.xml": xml(), "ImageSets/Main/{split}.txt": str})
YOLO = each({"images/{split}/{stem}.jpg": None, "labels/{split}/{stem}.txt": DOG_ROW})
ROBOFLOW = each({"{split}/images/{stem}.jpg": None, "{split}/labels/{stem}.txt": DOG_ROW})
FLAT_YOLO = each({"images/{stem}.jpg": None, "labels/{stem}.txt": DOG_ROW})
COCO = each(
    {
        "{split}2017/{stem}.jpg": None,
        "annotations/instances_{split}2017.json": coco_of,
        "annotations/person_keypoints_{split}2017.json": coco_of,
        "annotations/captions_{split}2017.json": "{",
    }
)

SPLIT_LAYOUTS = {
    "coco": (COCO, ""),
    "coco's annotations": (COCO, "annotations"),
    "coco under images": (each({"images/{split}/{stem}.jpg": None, "annotations/{split}.json": coco_of}), ""),
    "coco with shared images": (each({"images/{stem}.jpg": None, "birds_{split}.json": coco_of}), ""),
    "roboflow coco": (each({"{split}/{stem}.jpg": None, "{split}/_annotations.coco.json": coco_of}), ""),
    "fiftyone coco": (each({"{split}/data/{stem}.jpg": None, "{split}/labels.json": coco_of}), ""),
    "voc": (VOC, ""),
    "voc's annotations": (VOC, "Annotations"),
    "voc with trainval": (
        {k.replace("train.txt", "trainval.txt"): "a\nb" if v == "a" else v for k, v in VOC.items()},
        "",
    ),
    "voc unzipped": ({f"birds/{name}": content for name, content in VOC.items()}, ""),
    "voc with untidy lists": (VOC | {"ImageSets/Main/train.txt": "\ufeff JPEGImages\\A.JPG \r\n\r\na  1\r\n"}, ""),
    "roboflow voc": (each({"{split}/{stem}.jpg": None, "{split}/{stem}.xml": xml()}), ""),
    "voc in split folders": (each({"images/{split}/{stem}.jpg": None, "annotations/{split}/{stem}.xml": xml()}), ""),
    "voc under splits": (each({"{split}/images/{stem}.jpg": None, "{split}/annotations/{stem}.xml": xml()}), ""),
    "yolo": (YOLO | {"classes.txt": NAMES}, ""),
    "yolo's labels": (YOLO | {"data.yaml": YAML}, "labels"),
    "yolo with names alone": (YOLO | {"data.yaml": YAML}, "data.yaml"),
    "yolo under splits": (ROBOFLOW | {"obj.names": NAMES}, ""),
    "ultralytics": (
        YOLO | {"pets.yaml": "path: ../datasets/pets\ntrain: images/train\nval: [images/val]\ntest:\nnames:\n  1: dog"},
        "",
    ),
    "roboflow yolo": (
        ROBOFLOW | {"data.yaml": YAML + "train: ../train/images\nval: ../val/images\ntest: ../test/images"},
        "data.yaml",
    ),
    "yolo from windows": (
        YOLO | {"dataset.yaml": YAML + "train: C:\\Users\\me\\Images\\train\\\nval: images\\val\ndownload: exit 1"},
        "",
    ),
    "yolo with lists": (
        FLAT_YOLO
        | each({"{split}.txt": "./images/{}.jpg".format, "data.yaml": YAML + "train: train.txt\nval: val.txt"}),
        "",
    ),
    "darknet": (
        each({"obj/{stem}.jpg": None, "obj/{stem}.txt": DOG_ROW, "{split}.txt": "data/obj/{}.jpg".format})
        | {"obj.names": NAMES},
        "",
    ),
}

PLAIN_LAYOUTS = {
    "coco file": ({"images/a.jpg": None, "result.json": coco()}, "result.json"),
    "coco from windows": ({"images/A.JPG": None, "x.JSON": coco("C:\\photos\\a.jpg").encode("utf-16")}, ""),
    "coco from cvat": ({"images/default/a.jpg": None, "annotations/instances_default.json": coco()}, ""),
    "coco with subfolders": ({"images/x/a.jpg": None, "images/y/a.jpg": "", "x.json": coco("x/a.jpg")}, ""),
    "voc with no lists": ({"JPEGImages/a.png": None, "Annotations/a.XML": xml(filename="a.jpg")}, ""),
    "labelimg": ({"a.jpg": None, "other.jpg": None, "a.xml": xml(filename="other.jpg")}, ""),
    "voc named by filename": ({"a.jpg": None, "1.xml": xml(filename="C:\\x\\a.jpg")}, ""),
    "voc with a sibling": ({"birds/a.jpg": None, "drawn/a.xml": xml()}, "drawn"),
    "voc with subfolders": ({"images/x/a.jpg": None, "images/y/a.jpg": "", "annotations/x/a.xml": xml()}, ""),
    "yolo beside": ({"A.JPG": None, "a.TXT": DOG_ROW, "classes.txt": NAMES, "README.txt": "Dogs."}, ""),
    "one split's labels": (YOLO | {"obj.names": NAMES}, "labels/train"),
}


def summary(source):
    return {
        split: [(scene.path.stem.lower(), [box[:2] for box in scene.boxes]) for scene in (x.target for x in own)]
        for split, own in read_boxes(source).splits.items()
    }


@pytest.mark.parametrize(("files", "source"), SPLIT_LAYOUTS.values(), ids=SPLIT_LAYOUTS)
def test_layouts_with_splits(tmp_path, files, source):
    source = build(tmp_path, files) / source
    assert has_boxes(source)
    assert list(summary(source).items()) == [("train", [("a", [DOG])]), ("val", [("b", [DOG])])]


@pytest.mark.parametrize(("files", "source"), PLAIN_LAYOUTS.values(), ids=PLAIN_LAYOUTS)
def test_layouts_without_splits(tmp_path, monkeypatch, files, source):
    monkeypatch.chdir(build(tmp_path, files))
    assert has_boxes(source or ".")
    assert summary(source or ".") == {"train": [("a", [DOG])]}


@pytest.mark.parametrize(
    "files",
    [
        {"cat/a.jpg": None, "dog/b.jpg": None, "classes.txt": NAMES},
        {"train/cat/a.jpg": None, "train/cat/a.xml": xml(), "train/dog/b.jpg": None, "train/dog/b.xml": xml()},
        {"images/a.jpg": None, "train.txt": "a.jpg 1\n", "labels.json": '[{"image": "a.jpg", "bbox": [1, 2, 3, 4]}]'},
        {"a.jpg": None, "a.txt": "A dog.", "c.json": '{"images": [], "annotations": [{"caption": "A \\"bbox\\": ["}]}'},
        {"table.csv": "1,2,3,4,5\n", "labels/cloud.txt": "1 0.2 0.3 0.4 0.5 0.6\n", "run.yaml": "epochs: 3"},
        {"one/a.json": coco(), "one/images/a.jpg": None, "two/a.json": coco(), "two/images/a.jpg": None},
    ],
)
def test_other_data_has_no_boxes(tmp_path, files):
    build(tmp_path, files)
    assert not any(map(has_boxes, [tmp_path, tmp_path / "absent", "\0", *(p for p in tmp_path.glob("*.*"))]))
    with pytest.raises(DatasetError):
        read_boxes(tmp_path)


def test_the_years_of_a_devkit_are_merged(tmp_path):
    files = {f"VOCdevkit/VOC{year}/{name}": content for year in (2007, 2012) for name, content in VOC.items()}
    files |= {f"VOCdevkit/VOC{year}/ImageSets/Main/test.txt": "c" for year in (2007, 2012)}
    files |= {"VOCdevkit/VOC2007/JPEGImages/c.jpg": None, "VOCdevkit/VOC2007/Annotations/c.xml": xml()}
    data = read_boxes(build(tmp_path, files) / "VOCdevkit")
    assert {split: len(scenes) for split, scenes in data.splits.items()} == {"train": 2, "val": 2, "test": 1}
    assert data.notes == ["Left out 1 name in test.txt with no XML file: c (line 1)."]


def test_a_missing_image_is_not_taken_from_another_split(tmp_path):
    files = {"train/a.jpg": None, "val/b.jpg": None, "train.json": coco(), "val.json": coco()}
    with pytest.raises(DatasetError, match=r"val.a\.jpg.*no such file"):
        read_boxes(build(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "name"),
    [(COCO, "val2017/b.jpg"), (VOC, "JPEGImages/b.jpg"), (YOLO, "images/val/b.jpg"), (FLAT_YOLO, "images/b.jpg")],
)
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("no")])
def test_unreadable_images_are_listed_or_skipped(tmp_path, files, name, damage):
    damage(build(tmp_path, files) / name)
    with pytest.raises(DatasetError, match=r"(?s)1 of 2 images.*b\.jpg.*--skip-unreadable"):
        read_boxes(tmp_path)
    data = read_boxes(tmp_path, skip_unreadable=True)
    assert (data.skipped, list(data.splits)) == (1, ["train"])


def test_yolo_backgrounds_and_numbers_as_names(tmp_path):
    files = FLAT_YOLO | {"labels/b.txt": "", "images/c.jpg": None}
    assert summary(build(tmp_path, files)) == {"train": [("a", [("1", DOG[1])]), ("b", []), ("c", [])]}
    background, numbers = read_boxes(tmp_path).notes
    assert "c.jpg" in background
    assert "named by number" in numbers


@pytest.mark.parametrize(
    ("files", "splits", "note"),
    [
        (FLAT_YOLO | {"data.yaml": YAML + "train: images\nval: images"}, {"train": 2}, "Left out of val"),
        (VOC | {"ImageSets/Main/train.txt": "a\nb"}, {"train": 1, "val": 1}, "also in val: b.jpg"),
        (YOLO | {"images/test/c.jpg": None}, {"train": 1, "val": 1}, "no label files"),
        (VOC | {"Annotations/c.xml": xml()}, {"train": 1, "val": 1}, "no split list names"),
        ({"a.jpg": None, "a.xml": xml(), "b.jpg": None}, {"train": 1}, "1 image with no XML file: b.jpg"),
    ],
)
def test_what_is_left_out_is_noted(tmp_path, files, splits, note):
    data = read_boxes(build(tmp_path, files))
    assert {split: len(scenes) for split, scenes in data.splits.items()} == splits
    assert note in " ".join(data.notes)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.jpg": None, "one.json": coco(), "two.json": coco()}, "several COCO files"),
        ({"a.jpg": None, "a.xml": xml(), "copy.xml": xml(filename="a.jpg")}, "already described"),
        ({"a.jpg": None, "a.png": None, "a.xml": xml()}, "any of a.jpg, a.png"),
        (COCO | {"annotations/instances_val2017.json": '{"ima'}, "instances_val2017.json: Unterminated"),
    ],
)
def test_what_has_no_single_meaning_is_refused(tmp_path, files, message):
    with pytest.raises(DatasetError, match=message):
        read_boxes(build(tmp_path, files))


@pytest.mark.parametrize("seed", range(5))
def test_three_formats_give_the_same_scenes(tmp_path, seed):
    rng = random.Random(seed)
    names = ["007", "no", "café crème", "犬", "=1+1"]
    scenes, images, annotations = [], [], []
    files = {"obj.names": "\n".join(names)}
    for index in range(8):
        width, height = rng.randint(20, 300), rng.randint(20, 300)
        boxes, rows = [], ""
        for _ in range(rng.randint(index == 0, 5)):
            (x1, x2), (y1, y2) = (sorted(v / 100 for v in rng.sample(range(100 * s + 1), 2)) for s in (width, height))
            label = rng.randrange(len(names))
            boxes.append((names[label], (x1, y1, x2, y2)))
            shares = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
            rows += f"{label} {' '.join(f'{share:.6f}' for share in shares)}\n"
            annotations.append(
                {"image_id": str(7 * index), "category_id": 3 * label, "bbox": [x1, y1, x2 - x1, y2 - y1]}
            )
        photo(path := tmp_path / "images" / f"{index}.png", (width, height))
        scenes.append(Scene(path, width, height, tuple(sorted(Box(*box) for box in boxes))))
        images.append({"id": 7 * index, "file_name": path.name, "width": width, "height": height})
        files |= {f"xml/{index}.xml": xml(boxes, (width, height)), f"labels/{index}.txt": rows}
    rng.shuffle(images)
    rng.shuffle(annotations)
    categories = [{"id": 3 * label, "name": name} for label, name in enumerate(names)]
    build(
        tmp_path,
        files | {"a.json": json.dumps({"annotations": annotations, "images": images, "categories": categories})},
    )
    for source in ("a.json", "xml", "labels"):
        data = read_boxes(tmp_path / source)
        assert (data.splits, data.notes) == ({"train": [Record(x.path, target=x) for x in scenes]}, [])
    data = read_boxes(tmp_path)
    assert data.layout == "COCO annotations"
    assert [note.rpartition("give ")[2] for note in data.notes] == [f"{tmp_path / name}." for name in ("xml", "labels")]
