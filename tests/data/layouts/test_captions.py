import csv
import io
import json
import random

import pytest

from foveal.data.io import text
from foveal.data.layouts.captions import clean, formats, has_captions, read_captions, read_texts
from foveal.errors import DatasetError

LIST = "image,caption\na.jpg,A dog runs\n"


def write(root, files):
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return root


def rows(root, name=""):
    splits = read_captions(root / name).splits
    return [
        (split, s.input.relative_to(root).as_posix(), s.label) for split, samples in splits.items() for s in samples
    ]


def coco(images, annotations):
    return json.dumps(
        {
            "images": [{"id": key, "file_name": name} for key, name in images],
            "annotations": [{"image_id": key, "caption": caption} for key, caption in annotations],
        }
    )


@pytest.mark.parametrize(
    "contents",
    [
        'image,caption\nx/a.jpg,"A café, at 1,000 m"\nb.png,"""Stop"" sign"\n',
        'image,caption\nx/a.jpg,A café, at 1,000 m\nb.png,"Stop" sign',
        'image,caption,,\r\nx\\a.jpg,A café, at 1,000 m\r\n,,,\r\nb.png,"Stop" sign,,\r\n'.encode("cp1252"),
        'Text\tFile Name\nA cafe\u0301,  at 1,000 m\tx/a.jpg\n"Stop" sign\tb.png\n'.encode("utf-16"),
        '\ufeffsep=;\nTitle;Pets\n\nimg;Caption\nx/a.jpg;"A café,\nat 1,000 m"\n# b\nimg;Caption\nb.png;"Stop" sign',
        'image_name| comment_number| comment\nx/a.jpg| 0| A café, at 1,000 m\nb.png| 0| "Stop" sign\n',
        ',id,picture,caption_1,caption_2\n0,7,x/a.jpg,,"A café, at 1,000 m"\n1,8,b.png,"Stop" sign\n',
        'image_id;caption\nx/a.jpg;A café, at 1,000 m\nb.png;"Stop" sign\nb.png; "Stop"  sign\n',
        'x/a.jpg#0\tA café, at 1,000 m\n\nb.png#12\t"Stop" sign\n',
        'Our captions\n\nx/a.jpg#0\tA café, at 1,000 m\nb.png#0\t"Stop" sign\n',
        'x/a.jpg#0,"A café, at 1,000 m"\nb.png#0 "Stop" sign\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, contents):
    write(tmp_path, {"captions.txt": contents, "Images/x/a.jpg": "", "Images/b.png": "", "README.txt": "Photos."})
    expected = [("train", "Images/x/a.jpg", "A café, at 1,000 m"), ("train", "Images/b.png", '"Stop" sign')]
    for name in ("", "captions.txt"):
        assert has_captions(tmp_path / name)
        assert rows(tmp_path, name) == expected


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_any_text_survives_a_csv_writer(tmp_path, delimiter):
    pieces = [*',;|"\n\t #\\', "é", "犬", "<script>", "=SUM(A1)", "NA", "dog"]
    generator = random.Random(0)
    texts = ["".join(generator.choices(pieces, k=generator.randint(1, 8))) for _ in range(300)]
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows(
        [("caption", "image"), *((text, f"{index}.jpg") for index, text in enumerate(texts))]
    )
    write(tmp_path, {"a.csv": out.getvalue()})
    assert rows(tmp_path) == [("train", f"{i}.jpg", clean(text)) for i, text in enumerate(texts) if text.strip()]


def test_notes_say_what_was_skipped_or_guessed(tmp_path):
    write(tmp_path, {"a.csv": "title,image,caption\nT,a.jpg,A dog, wet\nT,b.jpg, \nT,c.jpg,Cat\nT,c.jpg,Cat\n"})
    notes = " ".join(read_captions(tmp_path).notes)
    for words in ("not title", "outside quotes: a.jpg", "1 empty caption in a.csv: b.jpg", "1 repeat"):
        assert words in notes


def test_splits_come_from_a_column_or_else_the_name(tmp_path):
    write(tmp_path, {"train.csv": LIST, "val_captions.csv": LIST, "test.csv": "image\nc.jpg\n", "all.csv": LIST})
    assert [split for split, *_ in rows(tmp_path)] == ["train", "val"]
    assert "not all.csv" in (notes := " ".join(read_captions(tmp_path).notes))
    assert "Left out test.csv" in notes
    assert rows(tmp_path, "val_captions.csv")[0][0] == "val"
    write(tmp_path, {"test.csv": "image,split,caption\na.jpg,Valid,A dog, wet\nb.jpg,train,Cat\n"})
    assert rows(tmp_path, "test.csv") == [("train", "b.jpg", "Cat"), ("val", "a.jpg", "A dog, wet")]


def test_extensions_can_be_left_off(tmp_path):
    write(tmp_path, {"data/a.csv": "id,text\n7,A dog runs\n", "data/images/7.png": ""})
    assert has_captions(tmp_path)
    assert rows(tmp_path) == [("train", "data/images/7.png", "A dog runs")]


@pytest.mark.parametrize("images", ["", "images/"])
def test_coco_from_its_root_its_annotations_or_one_file(tmp_path, images, monkeypatch):
    train = coco([(0, "a.jpg"), ("x", "b.jpg"), (10**30, "c.jpg")], [("0", " A\ndog"), ("x", "Cat"), (0.0, None)])
    files = {
        "captions_train2017": train,
        "captions_val2017": coco([(5, "a.jpg")], [(5, "Bus")]),
        "instances_val2017": "{",
    }
    write(tmp_path, {f"annotations/{name}.json": text for name, text in files.items()})
    write(tmp_path, {f"{images}{name}.jpg": "" for name in ("train2017/a", "train2017/b", "val2017/a")})
    val = [("val", f"{images}val2017/a.jpg", "Bus")]
    both = [("train", f"{images}train2017/a.jpg", "A dog"), ("train", f"{images}train2017/b.jpg", "Cat"), *val]
    for name, expected in {"": both, "annotations": both, "annotations/captions_val2017.json": val}.items():
        assert has_captions(tmp_path / name)
        assert rows(tmp_path, name) == expected
    assert "1 image in captions_train2017.json with no captions: c.jpg" in read_captions(tmp_path).notes[0]
    monkeypatch.chdir(tmp_path / "annotations")
    assert read_captions("captions_val2017.json").splits["val"][0].input.exists()


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"cat/a.jpg": "", "dog/b.jpg": "", "captions.csv": LIST},
        {"train/cat/a.jpg": "", "train/dog/b.jpg": "", "val/cat/c.jpg": "", "captions.csv": LIST},
        {"labels.csv": "path,label\na.jpg,cat\n", "captions.csv": LIST},
        {"labels.csv": "id,breed\na,cat\n", "test.csv": LIST},
        {"train.csv": "image,caption,label\na.jpg,A dog runs,dog\n"},
        {"train.csv": "image,title\n" + "".join(f"{i}.jpg,{'ab'[i % 2]}\n" for i in range(8))},
        {"train.csv": "Title,My pets\nid,path,label\n1,a.jpg,cat\n2,b.jpg,dog\n"},
        {"train.csv": "a.jpg,caption\nb.jpg,text\n"},
        {"train.json": '{"caption/a.jpg": 0, "b.jpg": "caption"}'},
        {"train800.txt": "images/a.jpg 0\nimages/b.jpg 1\n"},
        {"soil.csv": "id,x,y,zinc,comment\n1,0,0,3,taken after heavy rain\n"},
        {"soil.csv": "id,comment\n1,taken after heavy rain\n", "figures/1.png": ""},
        {"captions.csv": b"\x00\x81\x00\x00\xff"},
    ],
)
def test_classes_and_other_data_are_not_captions(tmp_path, files):
    write(tmp_path, files)
    assert not has_captions(tmp_path)
    assert len(files) != 1 or not has_captions(tmp_path / next(iter(files)))


@pytest.mark.parametrize("source", ["/no/such/place", "a\0b", "x" * 5000, None], ids=range(4))
def test_has_captions_never_raises(source):
    assert not has_captions(source)


def test_a_text_file_for_each_image_is_not_opened(tmp_path, monkeypatch):
    write(tmp_path, {f"train_{index}.txt": "" for index in range(100)} | {"captions.csv": LIST})
    opened = []
    monkeypatch.setattr(formats, "read_head", lambda file, size: opened.append(file.name) or file.read_text())
    assert has_captions(tmp_path)
    assert opened == ["captions.csv"]


def test_labels_stand_in_only_for_missing_captions(tmp_path):
    write(tmp_path, {"labels.csv": "path,label\na.jpg,tabby cat\n"})
    assert rows(tmp_path) == rows(tmp_path, "labels.csv") == [("train", "a.jpg", "tabby cat")]
    write(tmp_path, {"labels.csv": "path,label,text\na.jpg,cat,A cat\n"})
    assert rows(tmp_path) == [("train", "a.jpg", "A cat")]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", LIST + 'b.jpg,"A cat\nc.jpg,Bus\n', "left open"),
        ("a.csv", LIST + 'b.jpg,"A cat\nc.jpg,Size 12"\n', "left open"),
        ("a.csv", LIST + "on the grass\n", "has no path of an image"),
        ("a.csv", LIST + 'b.jpg,"A cat","Another"\n', "has more cells"),
        ("a.csv", "image,caption,by\na.jpg,Dog,\nb.jpg,A cat, wet,\n", "has more cells"),
        ("a.csv", "image,by,caption\na.jpg,Lee, J,A dog\n", "has more cells"),
        ("a.csv", "image,caption,split\na.jpg,A dog,dev\n", "'dev' is not a split"),
        ("a.csv", LIST + "https://example.com/b.jpg,Cat\n", "is a web address"),
        ("a.csv", LIST + "b.jpg," + "x" * 10_001, "limit of 10,000"),
        ("a.csv", "image,caption\n", "Found no captions"),
        ("a.csv", "", "Found no captions"),
        ("a.txt", "a.jpg#0\tDog\nCat\n", "'Cat' is not like"),
        ("a.txt", "a.jpg#0\tDog\tchecked\n", "checked.* is not like"),
        ("a.json", coco([(1, "a.jpg")], [(2, "Dog")]), "no image has the id '2'"),
        ("a.json", coco([(1, "a.jpg"), ("1", "b.jpg")], [(1, "Dog")]), "the same id"),
        ("a.json", coco([(1, "a.jpg")], [(1, ["Dog"])]), "one text or number"),
        ("a.json", coco([(1, "a.jpg")], [(1, "Dog")])[:-3], "line 1 column"),
        ("a.json", '{"images": [], "annotations": [{"caption": "a", "caption": "b"}]}', "has 'caption' twice"),
        ("a.json", '{"annotations": [{"caption": ' + "[" * 500_000, "nested too deeply"),
        ("a.json", '{"images": [], "annotations": [{"bbox": []}]}', "Found no captions"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, contents, message):
    write(tmp_path, {name: contents})
    with pytest.raises(DatasetError, match=message) as error:
        read_captions(tmp_path / name)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": LIST, "b.csv": LIST}, "several caption files"),
        ({"train.csv": LIST, "val.csv": "b.jpg,A cat\n"}, "val.csv is named for a split, but has no captions"),
        ({"cat/a.jpg": "", "dog/b.jpg": ""}, "has no caption file"),
    ],
)
def test_folders_with_no_single_meaning(tmp_path, files, message):
    with pytest.raises(DatasetError, match=message):
        read_captions(write(tmp_path, files))


def test_texts_are_cleaned_and_kept_in_order(tmp_path, monkeypatch):
    write(tmp_path, {"a.txt": 'b,  "c"\r\n\r\n# cafe\u0301\r\n b, "c"'.encode("utf-16"), "blank.txt": " \n"})
    assert read_texts(tmp_path / "a.txt") == ['b, "c"', "# café"]
    with pytest.raises(DatasetError, match="has no texts"):
        read_texts(tmp_path / "blank.txt")
    monkeypatch.setattr(text, "MAX_LINES", 2)
    with pytest.raises(DatasetError, match="limit of 2 lines"):
        read_texts(tmp_path / "a.txt")


def test_a_cell_that_pandas_wrote_as_a_list_gives_each_caption(tmp_path):
    cells = {"a.jpg": str(["A dog's toy, red", 'A "pup"']), "b.jpg": "['tis] a cat", "c.jpg": '["Café one", "Two"]'}
    text = io.StringIO()
    csv.writer(text).writerows([("image", "captions"), *cells.items()])
    write(tmp_path, {"list.csv": text.getvalue(), **dict.fromkeys(cells, "")})
    wanted = ['A "pup"', "A dog's toy, red", "Café one", "Two", "['tis] a cat"]
    assert sorted(caption for _, _, caption in rows(tmp_path, "list.csv")) == wanted
