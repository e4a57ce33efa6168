"""The archives' forms of series: .ts, UCR text and the Human Activity file, alone and in folders."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from foveal.data.layouts.series import has_series, read_series, series_columns
from foveal.errors import ConfigError, DatasetError

NAN = np.nan
HEADER = "# A comment\n@problemName Tiny\n@classLabel true Up down\n@data\n"
STAMPED = "@timeStamps true\n" + HEADER
TINY = HEADER + "1,2,3:4,5,6:Up\n3,2:6,5:down\n"
ACTIVITY = """\
A01,010-000-024-033,633790226051280329,27.05.2009 14:03:25:127,1,2,3,walking
A01,010-000-024-033,633790226051320329,27.05.2009 14:03:25:131,3,4,5,walking
A01,020-000-032-221,633790226051550329,27.05.2009 14:03:25:154,7,8,9,lying down
B02,020-000-033-111,633790226051820913,27.05.2009 14:03:25:183,1,1,1,standing up from sitting on the ground
"""


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def series(path, text, **options):
    return read_series(write(path, text), **options).splits["train"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_ts_gives_time_by_channel(tmp_path, encoding):
    path = write(
        tmp_path / "Tiny.TS", TINY.replace("@classLabel true", "@CLASSLABEL\tTrue").replace("\n", " \r\n"), encoding
    )
    data = read_series(path)
    first, second = data.splits["train"]
    assert has_series(path)
    assert series_columns(path) is None
    assert (data.meta.channels, data.notes) == (["0", "1"], [])
    assert (first.name, first.label, first.input.times, second.label) == ("Tiny.TS#1", "Up", None, "down")
    assert first.input.values.dtype == np.float32
    assert_array_equal(first.input.values, [[1, 4], [2, 5], [3, 6]])
    assert_array_equal(second.input.values, [[3, 6], [2, 5]])


def test_gaps_and_short_channels_are_nan(tmp_path):
    (item,) = series(tmp_path / "a.ts", HEADER + "1, ?,3,NaN:NaN,5:?:up\n")
    assert_array_equal(item.input.values, [[1, NAN, NAN], [NAN, 5, NAN], [3, NAN, NAN]])
    assert item.label == "Up"


def test_channels_at_different_times_are_merged(tmp_path):
    data = read_series(write(tmp_path / "a.ts", STAMPED + "(5,1),(0,2),(0,4):(2.5,7),(5,?):Up\n"))
    (item,) = data.splits["train"]
    assert_array_equal(item.input.times, [0, 2.5, 5])
    assert_array_equal(item.input.values, [[3, NAN], [NAN, 7], [1, NAN]])
    assert "mean" in data.notes[0]


def test_dates_become_seconds(tmp_path):
    (item,) = series(tmp_path / "a.ts", STAMPED + "(1970-01-01 01:01:00+01:00,1):(1970-01-02T00:00:00Z,-2):Up\n")
    assert_array_equal(item.input.times, [60, 86400])
    assert_array_equal(item.input.values, [[1, NAN], [NAN, -2]])


@pytest.mark.parametrize(
    "text",
    [
        "@classLabel false\n@data\n1,2:3,4\n",
        "@targetLabel true\n@data\n1,2:3,4:0.5\n",
        HEADER + "1,2:3,4:?\n",
        HEADER + "1,2:3,4\n",
    ],
)
def test_labels_may_be_absent_for_prediction_only(tmp_path, text):
    (item,) = series(tmp_path / "a.ts", text, labelled=False)
    assert item.label == ""
    assert_array_equal(item.input.values, [[1, 3], [2, 4]])
    with pytest.raises(DatasetError, match=r"no label|can only be classified"):
        read_series(tmp_path / "a.ts")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line @data"),
        ("export const a = 1;\n", "no line @data"),
        (HEADER, "no series"),
        (TINY + "1,2:Up\n", "line 7: it has 1 channel, but the file has 2"),
        (TINY + TINY, "line 8: it has no label"),
        (HEADER + "1,x:Up\n", "line 5: 'x' is not a finite number"),
        (HEADER + "1,inf:Up\n", "not a finite number"),
        (HEADER + "1,1e60:Up\n", "too large"),
        (HEADER + "?,?:Up\n", "no values"),
        (HEADER + "1,2:left\n", "'left' is not among"),
        (HEADER + "(0,1):Up\n", "@timeStamps true"),
        (STAMPED + "1,2:Up\n", "no time"),
        (STAMPED + "(1),(2,3):Up\n", "no time"),
        (STAMPED + ":Up\n", "no values"),
        ("@equalLength true\n" + TINY, "line 7: it has 2 time points"),
        ("@relation a\n@data\n", "ARFF"),
    ],
)
def test_bad_ts_names_the_cause(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        series(tmp_path / "a.ts", text)


def test_size_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr("foveal.data.layouts.series.values.MAX_VALUES", 9)
    with pytest.raises(DatasetError, match="limit of 9 values"):
        series(tmp_path / "a.ts", TINY)


def test_features_pick_and_order_channels(tmp_path):
    data = read_series(write(tmp_path / "a.ts", TINY), features=["1", "0"])
    assert_array_equal(read_series(data.source, **data.meta.columns).splits["train"][1].input.values, [[6, 3], [5, 2]])
    with pytest.raises(DatasetError, match="no channel named x"):
        read_series(data.source, features=["x"])
    with pytest.raises(ConfigError, match="--features"):
        read_series(data.source, features=[])


@pytest.mark.parametrize(("gap", "mark"), [*((gap, ".") for gap in ("\t", ",", ", ", "  ")), (";", ","), (" ", ",")])
def test_ucr_text(tmp_path, gap, mark):
    text = "1.0000000e+00 0.5 NaN 2 NaN\n-1 1.5 2 3 4\n".replace(".", mark).replace(" ", gap)
    first, second = series(tmp_path / "A_TRAIN.txt", text)
    assert has_series(tmp_path / "A_TRAIN.txt")
    assert (first.label, second.label) == ("1", "-1")
    assert_array_equal(first.input.values, [[0.5], [NAN], [2]])
    assert_array_equal(second.input.values[:, 0], [1.5, 2, 3, 4])


def test_ucr_text_with_no_labels(tmp_path):
    (item,) = series(tmp_path / "a.tsv", "0.5\t1\t2\n", labelled=False)
    assert_array_equal(item.input.values[:, 0], [0.5, 1, 2])
    with pytest.raises(DatasetError, match="not a class"):
        read_series(tmp_path / "a.tsv")


@pytest.mark.parametrize("text", [ACTIVITY, "Recorded in May\n\n" + ACTIVITY.replace(",", ";")])
def test_human_activity(tmp_path, text):
    data = read_series(write(tmp_path / "ConfLongDemo_JSI.txt", text).parent)
    first, second = data.splits["train"]
    assert has_series(tmp_path)
    assert (len(data.meta.channels), len(data.meta.parts)) == (12, 7)
    assert (first.name, first.group, first.label, second.group) == ("A01", "A", "", "B")
    assert_array_equal(first.input.times, [0, 0.03])
    assert_array_equal(first.input.values, [[2, 3, 4] + [NAN] * 9, [NAN] * 9 + [7, 8, 9]])
    assert [data.meta.parts[index] for index in (*first.target, *second.target)] == ["walking", "lying", "standing up"]
    with pytest.raises(DatasetError, match="'running' is not a known activity"):
        series(tmp_path / "a.txt", ACTIVITY.replace("walking", "running"))


def test_folder_gives_splits_and_prefers_ts(tmp_path):
    for name in ("A_TRAIN.ts", "A_VAL.ts", "a_test.ts"):
        write(tmp_path / name, TINY)
    for name in ("A_TRAIN.tsv", "._A_TEST.ts", "A.txt"):
        write(tmp_path / name, "1\t2\t3\n")
    data = read_series(tmp_path)
    assert has_series(tmp_path)
    assert {split: items[0].name for split, items in data.splits.items()} == {
        "train": "A_TRAIN.ts#1",
        "val": "A_VAL.ts#1",
        "test": "a_test.ts#1",
    }


def test_train_file_alone_points_to_its_folder(tmp_path):
    write(tmp_path / "A_TEST.ts", TINY)
    data = read_series(write(tmp_path / "A_TRAIN.ts", TINY))
    assert list(data.splits) == ["train"]
    assert "add A_TEST.ts as the test split" in data.notes[0]


@pytest.mark.parametrize("names", [("A_TRAIN.ts", "B_TRAIN.ts"), ("A/A_TRAIN.ts", "B/B_TRAIN.ts")])
def test_several_data_sets_need_a_choice(tmp_path, names):
    for name in names:
        write(tmp_path / name, TINY)
    assert has_series(tmp_path)
    with pytest.raises(DatasetError, match="Pick one"):
        read_series(tmp_path)


@pytest.mark.parametrize(("text", "message"), [(HEADER + "1,2:Up\n", "has 1 channel"), ("", "no line @data")])
def test_a_split_that_does_not_fit_is_reported(tmp_path, text, message):
    write(tmp_path / "A_TRAIN.ts", TINY)
    write(tmp_path / "A_TEST.ts", text)
    with pytest.raises(DatasetError, match=message):
        read_series(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("app.ts", "@Component({})\nclass App {}\n"),
        ("basic_train.tsv", "Source\tTarget\n( [MAX 2 9 ] )\t9\n"),
        ("chair.txt", "0.1,0.2,0.3,0,0,1\n"),
        ("voxels_train.txt", "1 2 3\n4 5 6\n"),
        ("train.txt", "images/a.jpg 1\nimages/b.jpg 2\n"),
        ("polygon.txt", "3" + " 0.25" * 20 + "\n"),
        ("wide.tsv", "\t".join(["label", *map(str, range(20))]) + "\n" + "a" + "\t1" * 20),
        ("empty.txt", ""),
    ],
)
def test_other_data_is_not_taken_for_series(tmp_path, name, text):
    path = write(tmp_path / name, text)
    assert not has_series(path)
    assert not has_series(tmp_path)
    assert series_columns(path) is None


def test_missing_path(tmp_path):
    assert not has_series(tmp_path / "a.ts")
    assert series_columns(tmp_path / "a.csv") is None
    with pytest.raises(DatasetError, match="does not exist"):
        read_series(tmp_path / "a.ts")


@pytest.mark.parametrize("delimiter", "\t ,")
def test_titles_above_ucr_text_are_skipped(tmp_path, delimiter):
    rows = "up 1 2 3 4 5 6 7\ndown 7 6 5 4 3 2 1\n".replace(" ", delimiter)
    assert [x.label for x in series(tmp_path / "A_TRAIN.txt", "Gun trials 2024\n\n" + rows)] == ["up", "down"]
