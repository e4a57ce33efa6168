import csv

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.data.io import text
from foveal.data.layouts.labels import read_labelled_images
from foveal.errors import DatasetError


def write(root, files):
    for name, contents in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(contents.encode())


def rows(root, name=""):
    splits = read_labelled_images(root / name).splits
    return [
        (split, s.input.relative_to(root).as_posix(), s.label) for split, samples in splits.items() for s in samples
    ]


@pytest.mark.parametrize(
    "contents",
    [
        "x/a 1.jpg,tabby cat\nb.png,dog",
        "tabby cat\tx\\a 1.jpg\r\ndog\tb.png\r\n",
        "x/a 1.jpg tabby cat\nb.png   dog\n",
        "# path label\nx/a 1.jpg tabby cat\n# c.png dog\nb.png dog\n",
        "path label width\nx/a 1.jpg tabby cat 3\nb.png dog 4\n",
        '"tabby cat" x/a 1.jpg\ndog b.png\n',
        "sep=;\nMy images;;\n;;\nWidth;CLASS;File Name\n1,5;tabby\u00a0cat;x/a 1.jpg\n\n2;dog;b.png\n",
        ",file,species\n0,x/a 1.jpg,tabby cat\n1,b.png,dog\n",
        "Datei;Klasse\nx/a 1.jpg;tabby cat\nb.png;dog\n",
        "path, label\nx/a 1.jpg, tabby cat\npath, label\nb.png, dog\n",
    ],
)
def test_lists_as_people_write_them(tmp_path, contents):
    write(tmp_path, {"list.txt": contents})
    assert rows(tmp_path, "list.txt") == [("train", "x/a 1.jpg", "tabby cat"), ("train", "b.png", "dog")]


@pytest.mark.parametrize(
    "contents",
    [
        "a.jpg,0,Train\nb.jpg,1,valid",
        "split,label,path\ntrain,0.0,a.jpg\nval,1.0,b.jpg",
        "a.jpg 0 train\nb.jpg 1 val",
        "train a.jpg 0\nval b.jpg 1",
    ],
)
def test_a_split_column(tmp_path, contents):
    write(tmp_path, {"labels.csv": contents})
    assert rows(tmp_path) == [("train", "a.jpg", "0"), ("val", "b.jpg", "1")]


@pytest.mark.parametrize("header", [[], [("path", "label")]])
def test_a_list_may_be_a_workbook(tmp_path, header):
    book = openpyxl.Workbook()
    for row in [*header, ("a.jpg", 7), ("b.jpg", 8)]:
        book.active.append(row)
    book.save(tmp_path / "list.xlsx")
    write(tmp_path, {"images/train/a.jpg": "", "images/train/b.jpg": ""})
    assert rows(tmp_path, "list.xlsx") == [("train", "images/train/a.jpg", "7"), ("train", "images/train/b.jpg", "8")]


@pytest.mark.parametrize("mark", ", ")
def test_with_no_header_the_separator_sets_the_paths_apart(tmp_path, mark):
    write(tmp_path, {"list.txt": f"a.jpg{mark}tench; Tinca\nb.jpg{mark}carp; koi"})
    assert rows(tmp_path, "list.txt") == [("train", "a.jpg", "tench; Tinca"), ("train", "b.jpg", "carp; koi")]


def test_a_label_can_be_named_like_a_split(tmp_path):
    write(tmp_path, {"labels.csv": "a.jpg,train\nb.jpg,car"})
    assert rows(tmp_path) == [("train", "a.jpg", "train"), ("train", "b.jpg", "car")]


def test_a_list_per_split_with_images_beside_it(tmp_path):
    write(tmp_path / "zip", {"train.csv": "a.jpg,x\ngone.jpg,y", "Val.txt": "b.jpg x", "test.csv": "path\nc.jpg"})
    write(tmp_path / "zip/images", {"a.jpg": "", "b.jpg": "", "c.jpg": ""})
    assert rows(tmp_path) == [
        ("train", "zip/images/a.jpg", "x"),
        ("train", "zip/images/gone.jpg", "y"),
        ("val", "zip/images/b.jpg", "x"),
    ]
    assert "Left out 1 test image in test.csv with no labels." in read_labelled_images(tmp_path).notes


def test_a_file_is_found_however_its_accents_are_spelled(tmp_path):
    write(tmp_path, {"labels.csv": "e\u0301.jpg,x\n\u00fc.jpg,y", "\u00e9.jpg": "", "u\u0308.jpg": ""})
    assert [(tmp_path / path).is_file() for _, path, _ in rows(tmp_path)] == [True, True]


def test_names_without_extensions(tmp_path):
    write(tmp_path, {"train.csv": "id,label\n1,0\n2,1", "train/1.png": "", "train/2.jpg": ""})
    assert rows(tmp_path) == [("train", "train/1.png", "0"), ("train", "train/2.jpg", "1")]


def test_paths_alone_are_labelled_by_their_folders(tmp_path):
    write(tmp_path, {"test.txt": "a/1 1.jpg\nb/1.jpg"})
    assert rows(tmp_path) == [("test", "a/1 1.jpg", "a"), ("test", "b/1.jpg", "b")]


def test_files_with_no_labelled_images_leave_folders_in_charge(tmp_path):
    write(tmp_path, {"labels.txt": "a\nb", "test.csv": "1.jpg", "train/a/1.jpg": "", "test/1.jpg": ""})
    assert rows(tmp_path) == [("train", "train/a/1.jpg", "a")]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("path,label\n\na.jpg,x\nb.jpg,", "b.jpg has no label"),
        ("path,label,split\na.jpg,x,trian", "'trian' is not a split"),
        ("a.jpg,x\nTotal,1", "'Total, 1' has no path"),
        ("file,colour,shape\na.jpg,red,round", "the label could be any of colour, shape"),
        ("path,label\na.jpg,nuts, salted", "has more cells"),
        ('path,label\na.jpg,"x\nb.jpg,y', "left open"),
        ("path,label\n", "names no image files"),
    ],
)
def test_errors_name_the_file_and_cause(tmp_path, contents, message):
    write(tmp_path, {"list.csv": contents})
    with pytest.raises(DatasetError, match=f"list.csv.*{message}"):
        rows(tmp_path, "list.csv")


WORDS = st.text("ab é,;'\"猫", min_size=1, max_size=6).map(lambda word: "x" + " ".join(word.split()))


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4), st.sampled_from(",;\t"), st.booleans())
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, pairs, delimiter, label_first):
    root, order = tmp_path_factory.mktemp("list"), -1 if label_first else 1
    pairs = [(f"{name}.jpg", label) for name, label in pairs]
    with open(root / "labels.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(row[::order] for row in [("path", "label"), *pairs])
    assert rows(root) == [("train", *pair) for pair in pairs]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_text_encodings(tmp_path, encoding):
    (tmp_path / "a").write_bytes("café €\r\nb\r".encode(encoding))
    assert text.read_text(tmp_path / "a") == "café €\nb\n"


def test_missing_binary_and_huge_text_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 300)
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "huge").write_bytes(b"a" * 301)
    for name, cause in [("missing", "Check the path"), ("binary", "not text"), ("huge", "over the limit")]:
        with pytest.raises(DatasetError, match=f"{name}.*{cause}"):
            text.read_text(tmp_path / name)


def test_the_lists_that_pandas_and_fastai_write(tmp_path):
    write(
        tmp_path,
        {"a.csv": ",path\n0,x/1.jpg\n1,y/1.jpg\n", "b.csv": "fname,label,is_valid\n1.jpg,x,False\n2.jpg,y,True\n"},
    )
    assert rows(tmp_path, "a.csv") == [("train", "x/1.jpg", "x"), ("train", "y/1.jpg", "y")]
    assert rows(tmp_path, "b.csv") == [("train", "1.jpg", "x"), ("val", "2.jpg", "y")]


def test_fgvc_lists_share_one_numbering_though_a_split_lacks_a_class(tmp_path):
    (tmp_path / "Images" / "a").mkdir(parents=True)
    for name in "123":
        (tmp_path / "Images" / "a" / f"{name}.jpg").touch()
    (tmp_path / "train.json").write_text('{"a/1.jpg": 1, "a\\\\2.jpg": 10.0}', encoding="utf-16")
    (tmp_path / "test.json").write_text('{\r\n "a/3.jpg": "10"\r\n}', encoding="utf-8-sig")
    (tmp_path / "labels.json").write_text('{"1": "terrier", "10": "beagle"}')
    expected = [("train", "1", "1"), ("train", "2", "10"), ("test", "3", "10")]
    assert rows(tmp_path) == [(split, f"Images/a/{name}.jpg", label) for split, name, label in expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a.jpg": 1,\n"b.jpg" 2}', "Expecting ':'"),
        ('{"a.jpg": 1, "b.jpg": [2, [3]]}', "the label of b.jpg is no number, name or list"),
        ('{"a.jpg": 1, "b.jpg": null}', "b.jpg has no label"),
        ('{"images": [], "annotations": []}', "names no image files"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=range(5),
)
def test_a_bad_json_list_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "train.json").write_text(text)
    with pytest.raises(DatasetError, match=f"train.json.*{message}"):
        read_labelled_images(tmp_path / "train.json")
