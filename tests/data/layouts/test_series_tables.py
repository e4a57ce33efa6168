"""Series in tables with a row per time point."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from openpyxl import Workbook

from foveal.data.layouts.series import has_series, read_series, series_columns
from foveal.errors import ConfigError, DatasetError

NAN = np.nan
LONG = "id,time,x,y,label\n10,1,5.5,6,walk\n2,0.5,3,,run\n10,0,7,8,walk\n2,0,1,2,run\n"
ONE_HOT = LONG.replace("walk", "0,1").replace("run", "1,0").replace("label", "run,walk")
GUESS = {"id": "id", "time": "time", "target": "label"}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "a.csv").write_text(text, encoding="utf-8")
        return read_series(tmp_path / "a.csv", **options)

    return read


def check_long(data):
    run, walk = data.splits["train"]
    assert (data.meta.channels, data.meta.parts) == (["x", "y"], ["run", "walk"])
    assert (run.name, run.label, walk.name, walk.label) == ("2", "run", "10", "walk")
    assert run.input.values.dtype == np.float32
    assert run.input.times.dtype == np.float64
    assert_array_equal(run.input.times, [0, 0.5])
    assert_array_equal(run.input.values, [[1, 2], [3, NAN]])
    assert_array_equal(walk.input.values, [[7, 8], [5.5, 6]])
    assert_array_equal(walk.target, [1, 1])


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        LONG.replace(",", ";").replace(".", ","),
        ONE_HOT + "Total,,,,2,2\n",
        ONE_HOT.replace("\n10,0,", "\nid,time,x,y,run,walk\n10,0,"),
        "id,time,x,y,a,b,label\n10,1,5.5,6,0,1,walk\n2,0.5,3,,1,0,run\n10,0,7,8,0,1,walk\n2,0,1,2,1,0,run\n",
        "Trial of 3 May\n\n" + LONG.replace("label\n", "label\n,s,g,g,\n"),
    ],
)
def test_columns_are_guessed_and_rows_sorted(read, text):
    data = read(text)
    check_long(data)
    assert data.meta.columns == {**GUESS, "features": ["x", "y"], "group": None}
    assert any("--series.id 'id'" in note for note in data.notes)
    assert series_columns(data.source) == GUESS
    assert not has_series(data.source)


def test_workbook(tmp_path):
    book = Workbook()
    book.active.append(["About these data"])
    sheet = book.create_sheet("Readings")
    for line in LONG.split():
        sheet.append([float(cell) if cell[:1].isdigit() else cell for cell in line.split(",")])
    book.save(tmp_path / "a.xlsx")
    check_long(read_series(tmp_path / "a.xlsx"))
    assert series_columns(tmp_path / "a.xlsx") == GUESS


def test_tidy_form(read):
    wide = [line.split(",") for line in LONG.split()[1:]]
    rows = [f"{id},{t},{name},{v},{label}\n" for id, t, x, y, label in wide for name, v in (("y", y), ("x", x))]
    data = read("id,time,sensor,value,label\n" + "".join(rows))
    check_long(data)
    later = read("time,sensor,value\n0,y,1\n0,z,2\n", **data.meta.columns, labelled=False)
    assert_array_equal(later.splits["train"][0].input.values, [[NAN, 1]])


def test_columns_read_another_file_alike(read):
    columns = read(LONG).meta.columns
    (item,) = read("Y,extra,time,X\n2,9,0,1\n4,9,1,3\n", **columns, labelled=False).splits["train"]
    assert (item.name, item.label) == ("a.csv", "")
    assert_array_equal(item.input.values, [[1, 2], [3, 4]])
    assert_array_equal(item.target, [-1, -1])
    with pytest.raises(DatasetError, match=r"--series\.id"):
        read("who,time,x,y\na,0,1,2\nb,0,3,4\n", **columns, labelled=False)
    with pytest.raises(DatasetError, match="no column named 'y'"):
        read("time,x\n0,1\n", **columns, labelled=False)


def test_labels_of_time_points(read):
    data = read("id,t,x,label\na,0,1,10\na,1,2,\na,2,3,2.0\nb,0,4,2\nc,0,4,\n")
    first, second = data.splits["train"]
    assert (data.meta.parts, first.label, second.label) == (["2", "10"], "", "")
    assert_array_equal(first.target, [1, -1, 0])
    assert "no labels: c" in data.notes[-2]
    assert "changes within 1 of 2 series" in data.notes[-1]


def test_repeated_times_are_averaged(read):
    data = read("id,t,x,y,label\na,0,1,,u\na,0,3,5,u\na,1,1,1,u\na,1,1,1,v\na,2,0,0,v\n")
    (item,) = data.splits["train"]
    assert_array_equal(item.input.values, [[2, 5], [1, 1], [0, 0]])
    assert_array_equal(item.target, [0, -1, 1])
    assert any("mean" in note for note in data.notes)


def test_only_measurements_become_channels(read):
    data = read(
        ",subject,trial,Time (s),x,remark,activity,activity_id,split\n"
        "0,1,1,0,5,ok,sit,3,train\n1,1,1,1,6,ok,sit,3,train\n2,2,1,0,7,ok,run,4,Test\n"
    )
    assert data.meta.channels == ["x"]
    assert data.meta.columns["group"] == "subject"
    found = {split: [(item.name, item.group) for item in items] for split, items in data.splits.items()}
    assert found == {"train": [("1/1", "1")], "test": [("2/1", "2")]}
    assert any("'remark'" in note for note in data.notes)


def test_dates(read):
    text = "id,date,x,label\na,01/02/1970,1,u\na,02/01/1970,2,u\n"
    with pytest.raises(DatasetError, match=r"--table\.day-first"):
        read(text)
    (item,) = read(text, day_first=True).splits["train"]
    assert_array_equal(item.input.times, [86400, 31 * 86400])
    assert_array_equal(item.input.values[:, 0], [2, 1])


def test_day_and_time_in_two_columns(read):
    (item,) = read("id,date,time,x,label\na,1970-01-02,0:00:01,1,u\na,1970-01-01,23:59,2,u\n").splits["train"]
    assert_array_equal(item.input.times, [86340, 86401])


def test_no_id_and_no_time(read):
    data = read("x,label\n3,u\n1,v\n", id="none", time="none")
    (item,) = read_series(data.source, **data.meta.columns).splits["train"]
    assert item.input.times is None
    assert_array_equal(item.input.values[:, 0], [3, 1])


def test_folder_of_splits(tmp_path):
    (tmp_path / "train.csv").write_text(LONG)
    (tmp_path / "valid.csv").write_text("label,y,x,time,id\njump,2,1,0,2\njump,4,3,1,2\n")
    (tmp_path / "test.csv").write_text("id,time,x,y\n1,0,1,1\n")
    data = read_series(tmp_path)
    assert series_columns(tmp_path) == GUESS
    assert not has_series(tmp_path)
    assert list(data.splits) == ["train", "val"]
    assert "test.csv" in data.notes[-1]
    assert data.meta.parts == ["jump", "run", "walk"]
    assert_array_equal(data.splits["val"][0].input.values, [[1, 2], [3, 4]])
    assert_array_equal(data.splits["train"][1].target, [2, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("id,time,x,label\n", "no rows"),
        (LONG.replace("id,", "who,"), "Its columns are 'who', 'time'.*--series.id"),
        (LONG.replace("time,", "when,"), "--series.time"),
        (LONG.replace("y,", "class,"), "'class' or 'label'.*--target"),
        (LONG.replace("y,", "x,"), "more than one column"),
        (LONG + ",3,1,1,run\n", "line 6 has no 'id'"),
        (LONG + "2,,1,1,run\n", "line 6 has no time"),
        (LONG + "2,3,1 kg,1,run\n", "column 'x': '1 kg'"),
        (LONG.replace("run", "0.25"), "not a class"),
        ("id,time,x,label,split\na,0,1,u,train\na,1,1,u,later\n", "line 3.*not a split"),
        ("id,time,x,label\na,0,1,u\nb,1,1,u\n", "one time point"),
        ("id,time,x,label\na,0,1,u\na,0,1,v\n", "more than once"),
        ("id,time,x,label\na,0,low,u\na,1,high,u\n", "--features"),
    ],
)
def test_bad_table_names_the_cause(read, text, message):
    with pytest.raises(DatasetError, match=message):
        read(text)


@pytest.mark.parametrize("options", [{"target": "label", "features": ["x", "Label"]}, {"id": "time", "time": "time"}])
def test_a_column_has_one_role(read, options):
    with pytest.raises(ConfigError, match="both name"):
        read(LONG, **options)


@pytest.mark.parametrize(
    "text",
    ["id,date,x,label\n1,2024-01-01,1,u\n2,2024-01-02,1,u\n", LONG.replace("run", "0.25"), "image,label\na.jpg,u\n"],
)
def test_other_tables_are_not_taken_for_series(tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    assert series_columns(tmp_path / "a.csv") is None
