"""What the readers of tables, series, texts and clouds share: splits, labels, limits and their registries."""

import gc
import json

import numpy as np
import pytest
from openpyxl import Workbook

import foveal
from foveal.data import items
from foveal.data.io.tables import grid, read_table, workbook
from foveal.data.io.tables import read as formats
from foveal.data.io.tables.grid import Grid
from foveal.data.layouts.clouds import has_clouds, load_cloud, read_clouds
from foveal.data.layouts.series import read_series, series_columns
from foveal.data.layouts.texts import has_texts, read_texts
from foveal.errors import DatasetError
from foveal.text import for_terminal, normalise

POINTS = "0.5 1 2\n3 4.5 6\n7 8 9.5\n"
TS = "@classLabel true a b\n@data\n1,2:a\n3,4:b\n"


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        return path

    return write


def book(path, rows):
    sheet = (whole := Workbook()).active
    for row in rows:
        sheet.append(row)
    whole.save(path)
    return path


def labels(data):
    return {split: [item.label for item in members] for split, members in data.splits.items()}


@pytest.mark.parametrize(("read", "suffix", "text"), [(read_texts, "txt", "Words"), (read_clouds, "xyz", POINTS)])
def test_texts_and_clouds_read_their_folders_alike(tmp_path, write, read, suffix, text):
    for folder in ("vehicles/bus", "vehicles/train", "split/train/a", "split/dev/b", "inner/a/train", "inner/b/eval"):
        write(f"{folder}/1.{suffix}", text)
    assert labels(read(tmp_path / "vehicles")) == {"train": ["bus", "train"]}
    assert labels(read(tmp_path / "split")) == labels(read(tmp_path / "inner")) == {"train": ["a"], "val": ["b"]}


def test_model_folders_among_texts_are_passed_over(tmp_path, write):
    for name in ("reviews/a/1.txt", "reviews/b/1.txt"):
        write(name, "Some words")
    for run in "xyz":
        for name in ("config.json", "model.safetensors", "1.ply"):
            write(f"runs/{run}/{name}", "")
    assert has_texts(tmp_path)
    assert not has_clouds(tmp_path)
    assert labels(read_texts(tmp_path)) == {"train": ["a", "b"]}


def test_a_split_of_series_is_found_among_many_files(tmp_path, write, monkeypatch):
    monkeypatch.setattr("foveal.data.layouts.series.files._MAX_ENTRIES", 0)
    for split in ("TRAIN", "dev", "TEST"):
        write(f"A_{split}.ts", TS)
    assert list(read_series(tmp_path).splits) == ["train", "val", "test"]


def test_an_id_of_a_thousand_is_not_that_of_one(write):
    path = write("a.csv", "id,time,x,label\n" + "".join(f'"{n}",{t},5,a\n' for n in ("1", "1,000") for t in (0, 1)))
    assert [item.name for item in read_series(path).splits["train"]] == ["1", "1,000"]


def test_a_title_of_usual_words_is_no_header(write):
    path = write("a.csv", "Time series of subject activity\nid,time,x,label\n1,0,5,a\n1,1,6,a\n")
    assert series_columns(path) == {"id": "id", "time": "time", "target": "label"}


def test_a_typed_point_beside_decimal_commas_is_ambiguous(tmp_path):
    with pytest.raises(DatasetError, match="could be 1022 or the decimal"):
        read_table(book(tmp_path / "a.xlsx", [["a", "b"], ["1.022", "0,5"]]), ["a"]).numbers("a")
    with pytest.raises(DatasetError, match="could be 1022 or the decimal"):
        read_table({"a": ["1.022"], "b": ["0,5"]}, ["a"]).numbers("a")
    stored = book(tmp_path / "a.xlsx", [["a", "b"], [1.022, "0,5"], [1.5, "2"]])
    assert read_table(stored, ["a"]).numbers("a").tolist() == [1.022, 1.5]


def test_a_table_keeps_long_cells_and_inner_quotes(write):
    table = read_table(write("a.csv", f'a,b\n"Stop" sign,{"x" * 200_000}\n'), ["a", "b"])
    assert next(table.batches()) == [['"Stop" sign', "x" * 200_000]]
    assert gc.isenabled()


@pytest.mark.parametrize("indent", [None, 2])
def test_texts_come_from_a_json_list(write, indent):
    path = write("a.json", json.dumps([{"text": "Fine", "label": 1.0}, {"text": "Dull", "label": 0}], indent=indent))
    assert has_texts(path)
    assert [(item.name, item.label) for item in read_texts(path).splits["train"]] == [
        ("a.json:1", "1"),
        ("a.json:2", "0"),
    ]


def test_labels_of_texts_have_one_spelling_for_a_whole_number(write):
    assert labels(read_texts(write("a.csv", "text;label\na;9.0E+00\nb;9\nc;1,0\n"))) == {"train": ["9", "9", "1,0"]}


def test_symbols_past_the_length_are_counted(write):
    data = read_texts(write("a.csv", "text,label\na b  c d e,x\nb a,y\n"), unit="symbols", length=2)
    assert data.meta.channels == ["a", "b"]
    assert "Cut 1 of 2 texts to the first 2 symbols. The longest has 5." in data.notes[-1]


def test_a_gap_as_r_writes_it_is_a_missing_point(write):
    values = load_cloud(write("a.csv", '"x","y","z"\nNA,1,2\n3,4,5\n')).values
    np.testing.assert_array_equal(values, [[np.nan] * 3, [3, 4, 5]])


@pytest.mark.parametrize("line", ["Air plane\t02691156", "Air plane;2691156", '"Air plane","02691156"'])
def test_categories_survive_a_spreadsheet(tmp_path, write, line):
    write("02691156/a.xyz", POINTS), write("02773838/b.xyz", POINTS), write("synsetoffset2category.txt", line)
    assert labels(data := read_clouds(tmp_path)) == {"train": ["Air plane", "02773838"]}
    assert "a folder for 02773838" in data.notes[0]


def test_line_breaks_in_texts_are_no_rows(write, monkeypatch):
    monkeypatch.setattr(grid, "MAX_ROWS", 2)
    assert len(read_texts(write("a.csv", 'text,label\n"a\nb\nc\nd",x\ne,y\n')).splits["train"]) == 2
    with pytest.raises(DatasetError, match="over the limit of 2 rows"):
        read_texts(write("a.csv", "text,label\ra,x\rb,y\rc,x\r"))


def test_a_workbook_cannot_multiply_one_text(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "_unpacked", lambda *_: {})  # As if the text were stored once.
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 10_000)
    with pytest.raises(DatasetError, match="unpacks to over the limit"):
        read_table(book(tmp_path / "a.xlsx", [["a"], *[["x" * 4000]] * 3]), ["a"])


@pytest.mark.parametrize(
    ("read", "name", "text", "limit"),
    [
        (read_series, "a.ts", TS + "1," * 2**23 + "1:a", "16,777,216 characters"),
        (read_series, "a.ts", "@data\n" + "1:" * 20_000 + "a", "16,384 channels"),
        (read_series, "a.ts", "@timeStamps true\n@data\n(1e200,1):a", r"1e\+100"),
        (read_texts, "a.csv", "text,label\n" + "".join(f"a,{n}\n" for n in range(10_001)), "10,000 classes"),
        (read_clouds, "a.xyz", "1 " * 2**21 + "1", "4,194,304 characters"),
        (read_clouds, "a.xyz", ("1 " * 33 + "\n") * 20, "32 columns"),
        (read_clouds, "a.xyz", POINTS + "1e200 0 0", r"1e\+100"),
    ],
    ids=range(7),
)
def test_limits(write, read, name, text, limit):
    with pytest.raises(DatasetError, match=f"{name}.* over the limit of {limit}"):
        read(write(name, text))


def test_time_points_have_fewer_classes_than_series(write, monkeypatch):
    monkeypatch.setattr(items, "MAX_PARTS", 2)
    data = write("a.csv", "id,time,x,label\n1,0,5,a\n1,1,6,b\n1,2,7,c\n")
    with pytest.raises(DatasetError, match="over the limit of 2 classes"):
        foveal.train(data, out=data.with_name("run"), task="segment")


def test_one_entry_adds_a_format_for_measurements_series_and_texts(write, monkeypatch):
    def read(path, wanted, top):
        rows = json.loads(path.read_bytes()[4:])
        return Grid(path.name, enumerate(rows, 1))

    monkeypatch.setattr(formats, "FORMATS", (formats.Format((".rows",), b"ROWS", read),))
    rows = [["id", "time", "x", "text", "label"], ["1", "0", "5", "Fine", "a"], ["1", "1", "6", "Dull", "a"]]
    path = write("a.rows", "ROWS" + json.dumps(rows))
    assert read_table(path, ["x"]).numbers("x").tolist() == [5, 6]
    assert read_series(path).splits["train"][0].input.values.tolist() == [[5], [6]]
    assert labels(read_texts(path)) == {"train": ["a", "a"]}


def test_marks_that_steer_a_terminal_are_spelt_out():
    assert for_terminal("a\x1b\u202eb\u2028\u200d\n") == "a\\x1b\\u202eb\\u2028\u200d\n"


def test_a_long_text_is_composed_whole_and_a_run_of_accents_in_pieces():
    assert normalise("e\u0301te\u0301" * 1001 + "x") == "été" * 1001 + "x"
    # Sorted whole, every accent below would come before every one above.
    assert "\u0301\u0316" in normalise("x" + "\u0301\u0316" * 3000)
