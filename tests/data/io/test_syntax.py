import csv
import io
import os

import pytest
from fuzzing import fuzz
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.data.io import text
from foveal.data.io.delimited import first_rows, parse_rows
from foveal.data.io.structured import parse_json, parse_json_lines, read_yaml
from foveal.data.io.text import read_lines, read_text
from foveal.errors import DatasetError


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.lists(st.text('a1 ,;|\t"\né', max_size=5), min_size=1, max_size=4), max_size=4),
    st.sampled_from("\t;,|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_rows_come_back_as_the_csv_module_wrote_them(rows, delimiter, quoting):
    csv.writer(stream := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(rows)
    trimmed = [[cell.strip() for cell in row] for row in rows]
    assert [cells for _, cells in parse_rows("a", stream.getvalue(), delimiter)] == list(filter(any, trimmed))


def test_quotes_are_markup_only_around_a_whole_cell():
    rows = parse_rows("a", '"Stop" sign,5" disk, "a,\nb" \n\nx,', ",")
    assert list(rows) == [(1, ['"Stop" sign', '5" disk', "a,\nb"]), (4, ["x", ""])]
    assert list(parse_rows("a", ' "a b" \t c  \n 1\xa0000  2\n', " ")) == [(1, ["a b", "c"]), (2, ["1\xa0000", "2"])]
    assert list(parse_rows("a", '"a\t b"\n', "\t", quotes=False)) == [(1, ['"a', 'b"'])]


def test_an_open_quote_or_too_many_cells_are_errors_except_in_a_probe():
    with pytest.raises(DatasetError, match="a, line 2: a quote is left open"):
        list(parse_rows("a", 'x,y\n1,"b\n2,"c"\n', ","))
    for line in ("1,2,3", '"1",2,3'):
        with pytest.raises(DatasetError, match="a is over the limit of 2 columns"):
            list(parse_rows("a", line, ",", max_columns=2))
    assert first_rows('x,y\n1,"b', ",", 5) == [(1, ["x", "y"])]


def test_json_keeps_numbers_as_written_unless_asked():
    assert parse_json("a", '{"id": 1.50, "x": NaN}', "{}") == {"id": "1.50", "x": None}
    assert parse_json("a", '{"a": 1, "a": 2}', "{}", objects=tuple, numbers=True) == (("a", 1), ("a", 2))
    assert list(parse_json_lines("a", '\n{"a": 1}\n', "{}")) == [(2, {"a": "1"})]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ('{\n"a" 1}', "a: Expecting ':' delimiter: line 2 column 5"),
        ('{"a": 1, "a": 2}', "has 'a' twice"),
        ("[" * 100_000, "nested too deeply"),
        ("9" * 5000, "5000 digits"),
        ("[" + "0," * 200_000, "over the limit of 200,000 values"),
    ],
    ids=range(5),
)
def test_bad_json_is_explained(written, message):
    with pytest.raises(DatasetError, match=message):
        parse_json("a", written, "{}", numbers=True, max_values=200_000)


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("a: 1\na: 2", "'a' is given twice"),
        ("a: &a [*a]", "recursive"),
        ("a: " + "[" * 5000, "nested too deeply"),
        ("- " * 5000, "nested too deeply"),
        ('a: "\\U99999999"', "Correct the YAML"),
        ("a: 1\nb: \x07", "characters are not allowed"),
    ],
    ids=range(6),
)
def test_bad_yaml_is_explained(tmp_path, written, message):
    (path := tmp_path / "a.yaml").write_text(written, encoding="utf-8")
    with pytest.raises(DatasetError, match=message):
        read_yaml(path)


def test_yaml_heeds_no_tag_and_expands_no_alias(tmp_path):
    aliases = "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    (path := tmp_path / "a.yaml").write_text("a0: &a0 !!python/object/apply:os.getcwd []\n" + aliases)
    data = read_yaml(path)
    assert data["a0"] == []
    assert id(data["a40"][0]) == id(data["a39"])


def test_yaml_values_stay_as_they_were_written(tmp_path):
    (path := tmp_path / "a.yaml").write_text("a: &x 007\r\nb:\r\n\tc: [no, *x]\r\n", encoding="utf-16", newline="")
    assert read_yaml(path) == {"a": "007", "b": {"c": ["no", "007"]}}
    path.write_text("a: 2024-13-45\nb: " + "1:" * 5000 + "1")
    assert read_yaml(path) == {"a": "2024-13-45", "b": "1:" * 5000 + "1"}


def test_only_files_within_the_limits_are_read(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt").write_bytes(b" a\r\n\r\nb\r")
    assert list(read_lines(path)) == [(1, "a"), (3, "b")]
    with pytest.raises(DatasetError, match="over the limit of 5 bytes"):
        read_text(path, limit=5)
    with pytest.raises(DatasetError, match="is a folder"):
        read_text(tmp_path)
    monkeypatch.setattr(text, "MAX_LINES", 2)
    with pytest.raises(DatasetError, match="over the limit of 2 lines"):
        read_lines(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs pipes")
def test_a_shell_pipe_is_read_and_a_named_one_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(DatasetError, match="is a pipe or device"):
        read_text(tmp_path / "a.csv")
    out, into = os.pipe()
    os.write(into, b"x,y")
    os.close(into)
    assert read_text(tmp_path / f"/dev/fd/{out}") == "x,y"
    os.close(out)


def test_damaged_files_give_data_or_our_error(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b'a: &x 1.5\nb:\n  c: [2020-01-01, "d\\n", *x]\n  e: {f: 0x1f}\ng:\n- |\n  h\n')
    assert len(fuzz(path, lambda: read_yaml(path), 100)) == 2
    path.write_bytes(b'{"a": [1, 2.5, {"b": null}], "c": "d"}')
    assert len(fuzz(path, lambda: parse_json("a", read_text(path), "{}", numbers=True), 100)) == 2
    path.write_bytes(b'a,"b,""c""",d\n1;2\t"3"\n4 5|6\n')
    assert len(fuzz(path, lambda: [list(parse_rows("a", read_text(path), mark)) for mark in "; "], 100)) == 2
