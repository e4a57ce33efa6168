import datetime
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from foveal.data.io.tables import grid, read_table, workbook
from foveal.errors import DatasetError

WANTED = ["site", "day", "x", "zinc"]
CLEAN = "site,day,x,zinc\nÅby,2024-01-15,-1.5,1022\nOld Mill,2024-02-03,2.25,\nCafé,2024-03-28,3,12810.5\n"
HEADER, BODY = CLEAN.split("\n", 1)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
CELLS = [
    WANTED,
    ["Åby", datetime.date(2024, 1, 15), -1.5, 1022],
    ["Old Mill", datetime.date(2024, 2, 3), 2.25, None],
    ["Café", datetime.date(2024, 3, 28), 3, 12810.5],
]
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def seconds(*moments):
    return [pd.Timestamp(moment, tz="UTC").timestamp() if moment else np.nan for moment in moments]


def assert_clean(table):
    assert [table.kind(name) for name in WANTED] == ["text", "date", "number", "number"]
    assert table.texts("site") == ["Åby", "Old Mill", "Café"]
    assert_array_equal(table.dates("day"), seconds("2024-01-15", "2024-02-03", "2024-03-28"))
    assert_array_equal(table.numbers("x"), [-1.5, 2.25, 3])
    assert_array_equal(table.numbers("zinc"), [1022, np.nan, 12810.5])
    assert {len(row) for rows in table.batches() for row in rows} == {len(table.header)}


def refused(*parts):
    return pytest.raises(DatasetError, match=".*".join(map(re.escape, parts)))


def column(*cells):
    return read_table({"a": cells}, ["a"])


@pytest.fixture
def read(tmp_path):
    def read(text, wanted=WANTED, encoding="utf-8", name="t.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_table(tmp_path / name, wanted)

    return read


@pytest.fixture
def book(tmp_path):
    def book(hidden=(), **sheets):
        made = openpyxl.Workbook()
        made.remove(made.active)
        for title, rows in sheets.items():
            sheet = made.create_sheet(title)
            sheet.sheet_state = "hidden" if title in hidden else "visible"
            for row in rows:
                sheet.append(row)
        made.save(tmp_path / "t.xlsx")
        return tmp_path / "t.xlsx"

    return book


def edit_sheet(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["xl/worksheets/sheet1.xml"], count = re.subn(old, new, members["xl/worksheets/sheet1.xml"])
    assert count
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return path


SAME = {
    "clean": CLEAN,
    "semicolons and decimal commas": GERMAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "stated delimiter": "sep=:\n" + CLEAN.replace(",", ":"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,,\n \n"),
    "header spelling": " Si te,DAY , X,_Zinc\n" + BODY,
    "numpy header": "# " + CLEAN,
    "all quoted": re.sub(r"([^,\n]+)", r'"\1"', CLEAN),
    "trailing delimiters": CLEAN.replace("\n", ",,\n"),
    "trailing delimiters under the header only": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "thousands": GERMAN.replace("12810", "12.810").replace("1022", "1\u202f022"),
    "markdown fence": f"```csv\n{CLEAN}```\n",
    "typographic minus": CLEAN.replace("-1.5", "−1.5"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "write.csv": '"",' + HEADER + "\n" + "".join(f'"{n}",{row}\n' for n, row in enumerate(BODY.splitlines())),
    "aligned": CLEAN.replace("2.25,", "2.25\tNA ").replace(",", "   ").replace("Old Mill", ' "Old Mill"'),
}
NOTED = {
    "title": ("Zinc by site, day and x\nExported,2024\n\n" + CLEAN, "2 lines above"),
    "title that is a column's name": ("zinc;;;\n" + GERMAN, "1 line above"),
    "units": (f"{HEADER}\n,,m,mg/kg\n{BODY}", "line 2"),
    "dashes for no unit": (f"{HEADER}\n,,-,-\n{BODY}", "line 2"),
    "totals": (CLEAN + "Total,,3.75,13832.5\n", "line 5"),
    "footnotes": (CLEAN + "\nSource: a survey, 2024\n* provisional,,,\n", "lines 6, 7"),
    "comment": (CLEAN.replace("Café", "# checked, twice\nCafé"), "line 4"),
    "joined files": ("Soil\n" + CLEAN.replace("Café", f"Soil\n{HEADER}\nCafé"), "lines 5, 6"),
    "negative in brackets": (CLEAN.replace("-1.5", "(1.5)"), "'(1.5)' is read as a negative"),
    "trailing minus": (CLEAN.replace("-1.5", "1.5-"), "'1.5-' is read as a negative"),
    "short row": (CLEAN.replace("2.25,", "2.25"), "line 3"),
    "thousands commas": (CLEAN.replace("1022", '"1,022"'), "'1,022' is read as 1022"),
    "write.table": (
        '"site" "day" "x" "zinc"\n"1" "Åby" 2024-01-15 -1.5 1022\n"2" "Old Mill" 2024-02-03 2.25 NA\n'
        '"5" "Café" 2024-03-28 3 12810.5\n',
        "row name",
    ),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, form):
    table = read(SAME[form])
    assert_clean(table)
    assert table.notes == []


@pytest.mark.parametrize("form", NOTED)
def test_what_is_left_out_or_decided_is_noted(read, form):
    text, note = NOTED[form]
    table = read(text)
    assert note in " ".join(table.notes)
    assert_clean(table)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_encodings(read, encoding):
    assert_clean(read(CLEAN, encoding=encoding))


def test_rows_lines_and_dialect_are_kept_for_writing(read):
    table = read('Title\n\n X ;Note;\n1,5;"two\nlines";\n\n2;;\n', ["x"])
    assert (table.header, *table.batches(), list(table.lines)) == (
        ["X", "Note"],
        [["1,5", "two\nlines"], ["2", ""]],
        [4, 7],
    )
    assert (table.delimiter, table.decimal_comma, len(table), table.spelling("x")) == (";", True, 2, "X")
    assert table.has("note")
    assert not table.has("y")


@pytest.mark.parametrize(("text", "dialect"), [("Land x\n1,5\n2\n", (";", True)), ("Land x\n1.5\n2\n", (",", False))])
def test_a_single_column(read, text, dialect):
    table = read(text, ["land_x"])
    assert_array_equal(table.numbers("land x"), [1.5, 2])
    assert (table.delimiter, table.decimal_comma) == dialect


@pytest.mark.parametrize(
    "text", ["A,1\nB,\nC,3", "#1,1\n#N/A,\n#2,2", "Total,1\nMen,2\nTotal,3", "A,NA\nB,1\nx,2", "A,1\nB,2\nC,NA"]
)
def test_data_is_not_mistaken_for_notes(read, text):
    assert len(read("k,x\n" + text, ["k", "x"])) == 3


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ["t.csv is empty"]),
        (HEADER, ["t.csv has a header but no rows"]),
        (BODY.replace("Åby", "1"), ["t.csv has no column named 'site'", "no header"]),
        ("Soil survey\n" + GERMAN.replace("zinc", "ZINK"), ["t.csv has no column named 'zinc'", "mean 'ZINK'?"]),
        (CLEAN.replace("zinc", "zinc (mg per kg)"), ["mean 'zinc (mg per kg)'?"]),
        ("Survey\na;b;c\n1,5;2,5;3\n4;5;6\n", ["Its columns are 'a', 'b', 'c'."]),
        ("site,day,x,Zinc,ZINC\n", ["more than one column named 'zinc'", "column 4", "column 5"]),
        (CLEAN.replace("2.25,", "2,25,7"), ["line 3 has 5 cells", "decimal comma"]),
        (CLEAN.replace("12810.5", "").replace("2.25", "2,25"), ["line 3 has 5 cells"]),
        ("site,day,x,zinc\n1,2024-01-15,1,2,5\n2,2024-01-16,2,3,5\n", ["line 2 has 5 cells"]),
        ("site day x zinc\nA 2024-01-15 1 2\nB 2024-01-16    3\n", ["line 3 has 3 cells", "Write NA"]),
        (CLEAN.replace("Old", '"Old'), ["line 3: a quote is left open"]),
        (CLEAN.replace("Old", '"Old').replace("Café", 'Café"'), ["a quote is left open"]),
        (CLEAN + "site,day,zinc,x\nA,2024-01-15,1,2\n", ["line 5: a second header"]),
    ],
)
def test_a_bad_layout_names_its_cause(read, text, parts):
    with refused(*parts):
        read(text)


def test_a_single_column_may_hold_spaces(read):
    assert read("time\n2024-01-15 10:00\n", ["time"]).dates("time") == seconds("2024-01-15 10:00")


def test_an_exact_name_wins(read):
    table = read("t,T\n1,2\n", ["t", "T"])
    assert (table.numbers("t")[0], table.numbers("T")[0]) == (1, 2)


@pytest.mark.parametrize("cell", ["high", "inf", "1e999", "1_000", "<0.5", "12%", "10³", "#DIV/0!", "1.2.3"])
def test_a_bad_number_gets_its_column(read, cell):
    table = read(f"x,Zinc\n1,1.5\n2,2.5\n7,{cell}", ["x", "zinc"])
    assert table.kind("zinc") == "number"
    with refused(f"t.csv, column 'Zinc': {cell!r}", "Write a plain"):
        table.numbers("zinc")


def test_missing_cells():
    table = column("1", "NA", "n/a", "NaN", "null", "-", "#N/A", "None")
    assert_array_equal(table.numbers("a"), [1] + [np.nan] * 7)
    assert table.texts("a") == ["1", "", "", "", "", "", "", "None"]


@pytest.mark.parametrize(
    ("text", "value", "noted"),
    [
        ("a,b\n1.234,1", 1.234, False),
        ("a\tb\n1.234\t1", 1.234, True),
        ("a;b\n1.234;0.5", 1.234, False),
        ("a;b\n1,234;0,5", 1.234, False),
        ("a;b\n1,234;1\n0,234;1", 1.234, False),
        ("a;b\n1.234;0,5", 1234, True),
        ("a;b\n1.234;1\n1.234.567;1", 1234, True),
        ("a;b\n1.234;0,5\n2.5;1", 1.234, False),
        ('a,b\n"1,234",0.5', 1234, True),
        ("a;b\n1'234.5;1", 1234.5, False),
    ],
)
def test_the_whole_file_decides_between_thousands_and_decimals(read, text, value, noted):
    table = read(text, ["a"])
    assert bool(table.notes) == noted
    assert table.numbers("a")[0] == value


@pytest.mark.parametrize("text", ["a;b\n1.234;1", "a;b\n1,234;1", 'a,b\n"1,234",1', "a;b;c\n1,234;0,5;0.5", "a\n1,234"])
def test_thousands_or_decimals_with_no_evidence_are_refused(read, text):
    with refused("column 'a'", "1234 or the decimal 1.234"):
        read(text, ["a"]).numbers("a")


def test_two_decimal_marks_in_a_column_are_refused(read):
    with refused("'3.5'", "decimal comma"):
        read("a;b\n1,5;1\n2,5;1\n3.5;1", ["a"]).numbers("a")
    with refused("'1.234'"):
        column(1.234, "2,5").numbers("a")


@SEEDED
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_stored_numbers_lose_nothing(values):
    assert_array_equal(column(*values).numbers("a"), values)


@SEEDED
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1), st.sampled_from([",.", ".,", " ,", "'."]))
def test_formatted_numbers(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert_array_equal(column(*cells).numbers("a"), np.array(cents) / 100)


@pytest.mark.parametrize(
    ("moment", "cells"),
    [
        ("2020-12-31", ["31.12.2020", "12/31/2020", "31/12/20", "2020/12/31", "20201231", "31-Dec-20", "2020-Dec-31"]),
        ("2020-12-31", ["December 31st, 2020", "Thu, 31 Dec. 2020", "31DEC2020", "30.12.2020 24:00"]),
        ("2020-09-01", ["2020-09", "9/2020", "Sept 2020", "Sep-20", "2020-9-1", "1 Sep 2020 12:00 AM"]),
        ("2020-12-31 14:00", ["2020-12-31T14:00:00Z", "2020-12-31 15:30+01:30", "2020-12-31 14:00:00 UTC"]),
        ("2020-12-31 14:00", ["12/31/2020 2:00:00 PM", "Dec 31, 2020, 2 p.m.", "31.12.2020 09:00 -0500"]),
        ("1969-12-31 23:59:59.5", ["1969-12-31 23:59:59.5", "31.12.69 23:59:59,5"]),
    ],
)
def test_dates(moment, cells):
    for cell in cells:
        table = column(cell, "NA")
        assert table.kind("a") == "date", cell
        assert_array_equal(table.dates("a"), seconds(moment, None), cell)


@pytest.mark.parametrize(
    ("place", "form"),
    [
        *(
            (place, "%Y-%m-%d %H:%M %Z")
            for place in ("Europe/Berlin", "Europe/Dublin", "America/Chicago", "Asia/Tokyo")
        ),
        ("America/New_York", "%m/%d/%Y %I:%M %p %Z"),
        ("America/Sao_Paulo", "%d.%m.%Y %H:%M %Z"),
        ("Australia/Adelaide", "%a %b %d %H:%M:%S %Z %Y"),
        ("Europe/London", "%a %b %d %Y %H:%M:%S GMT%z (%Z)"),
        ("Europe/Berlin", "%Y-%m-%d %H:%M Europe/Berlin"),
        ("America/New_York", "%Y-%m-%dT%H:%M%z[America/New_York]"),
    ],
)
def test_a_zones_name_gives_each_hour_once_when_the_clocks_change(place, form):
    times = pd.date_range("2024-10-05", "2024-11-04", freq="h", tz="UTC")
    table = column(*times.tz_convert(place).strftime(form))
    assert table.kind("a") == "date"
    assert_array_equal(table.dates("a"), [time.timestamp() for time in times])


def test_one_order_of_day_and_month_holds_for_the_column():
    assert_array_equal(column("01/02/2024", "13/02/2024").dates("a"), seconds("2024-02-01", "2024-02-13"))
    assert_array_equal(column("01/02/2024", "02/13/2024").dates("a"), seconds("2024-01-02", "2024-02-13"))
    assert_array_equal(column("01/01/2024").dates("a"), seconds("2024-01-01"))
    unclear = column("01/01/2024", "01/02/2024")
    assert unclear.dates("a", day_first=True)[1:] == seconds("2024-02-01")
    assert unclear.dates("a", day_first=False)[1:] == seconds("2024-01-02")
    with refused("'01/02/2024'", "--table.day-first true"):
        unclear.dates("a")
    with refused("'02/13/2024'", "'13/02/2024'"):
        column("13/02/2024", "02/13/2024").dates("a")
    with refused("--table.day-first false"):
        column("13/02/2024").dates("a", day_first=False)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        *((cell, "not a date") for cell in ("soon", "45306", "2023-02-29", "2024-01-15 25:00")),
        ("2024-01-15 10:00 IST", "different countries"),
        ("2024-01-15 10:00 XYZ", "not known"),
        ("2024-01-15 10:00 Europe/Atlantis", "not known"),
        ("2024-10-27 02:30 Europe/Berlin", "skips or repeats"),
        ("2024-01-15 10:00", "no time zone"),
    ],
)
def test_a_bad_date_gets_its_column(cell, cause):
    with refused("column 'a'", cause):
        column("2024-01-14T10:00Z", cell).dates("a")


def test_doubtful_texts_and_dates_are_noted():
    assert "'forest' and 'Forest'" in column("forest", "field", "Forest").notes[0]
    assert "count of days" in read_table({"Date": [45322]}, ["date"]).notes[0]
    assert "1969 to 2068" in column("31.12.20").notes[0]


@SEEDED
@given(text=st.text('ab,;\t "\n#.1-/:', max_size=40))
def test_any_text_is_read_or_refused_clearly(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_text("a,b\n" + text)
    for method in ("kind", "numbers", "dates", "texts"):
        try:
            getattr(read_table(path, ["a"]), method)("a")
        except DatasetError as error:
            assert "any.csv" in str(error)  # noqa: PT017


def test_a_workbook(book):
    rows = [["Soil survey"], [], *([None, *row] for row in CELLS), [None, "Total", None, "=SUM(D4:D6)"]]
    table = read_table(book(about=[["zinc"], ["A metal"]], data=rows, blank=[]), WANTED)
    assert_clean(table)
    assert (list(table.lines), next(table.batches())[0]) == ([4, 5, 6], ["", "Åby", "2024-01-15", "-1.5", "1022"])
    assert (table.delimiter, table.decimal_comma) == (",", False)
    assert "sheet 'data'" in table.notes[0]


def ods(path, rows):
    spaces = " ".join(f'xmlns:{x}="urn:oasis:names:tc:opendocument:xmlns:{x}:1.0"' for x in ("office", "table", "text"))
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="a">{rows}'
            "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


def test_other_workbooks(tmp_path):
    def cell(value):
        if isinstance(value, str):
            return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        kind, key = ("date", "date-value") if isinstance(value, datetime.date) else ("float", "value")
        stored = "" if value is None else f'office:value-type="{kind}" office:{key}="{value}"'
        return f"<table:table-cell {stored}/>"

    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in [["Soil"], *CELLS])
    repeated = '<table:table-row table:number-rows-repeated="1000000">{}</table:table-row>'.format
    blank = repeated('<table:table-cell table:number-columns-repeated="1024"/>')
    assert_clean(read_table(ods(tmp_path / "t.ods", rows + blank), WANTED))
    with refused("t.ods is over the limit", "cells"):
        read_table(ods(tmp_path / "t.ods", repeated(cell(1) * 21)), WANTED)
    assert_clean(read_table(Path(__file__).with_name("soil.xls"), WANTED))


def test_a_far_cell_or_an_error_in_a_workbook(book):
    with refused("t.xlsx is over the limit", "cells"):
        read_table(edit_sheet(book(data=CELLS), b'r="D4"', b'r="XFD999999"'), WANTED)
    with refused("column 'a': '#DIV/0!'"):
        read_table(book(data=[["a"], [1], ["#DIV/0!"], [2]]), ["a"]).numbers("a")


def test_parquet(tmp_path, monkeypatch):
    frame = pd.DataFrame(CELLS[1:], columns=WANTED, index=[7, 3, 5]).astype({"day": "datetime64[ns]"})
    zoned = frame.assign(day=frame.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    for source in (frame, frame.set_index("day"), frame.astype({"site": "category", "x": "float32"}), zoned):
        source.to_parquet(path := tmp_path / "t.parquet")
        assert_clean(table := read_table(path, WANTED))
        assert (sorted(table.header), list(table.lines)) == (sorted(WANTED), [1, 2, 3])
    monkeypatch.setattr(grid, "MAX_ROWS", 2)
    with refused("t.parquet is over the limit of 2 rows"):
        read_table(path, WANTED)
    path.write_bytes(path.read_bytes()[:-9])
    with refused("t.parquet is damaged"):
        read_table(path, WANTED)


def test_rival_sheets_are_refused_unless_hidden(book):
    with refused("t.xlsx", "'old', 'new'"):
        read_table(book(old=CELLS, new=CELLS), WANTED)
    assert_clean(read_table(book(old=CELLS[:2], new=CELLS, hidden=["old"]), WANTED))


def test_a_formula_needs_its_saved_result(book):
    rows = [["a", "b"], [0, 2], [3, "=A3*2"]]
    assert_array_equal(read_table(book(data=rows), ["a"]).numbers("a"), [0, 3])
    with refused("column 'b'", "no saved result"):
        read_table(book(data=rows), ["b"])
    with refused("no saved result"):
        read_table(edit_sheet(book(data=rows), rb"<v ?/>|<v></v>", b"<v>0</v>"), ["b"])
    calculated = edit_sheet(book(data=rows), rb"<v ?/>|<v></v>", b"<v>6</v>")
    assert_array_equal(read_table(calculated, ["b"]).numbers("b"), [2, 6])


def test_a_sheet_that_states_the_wrong_size_is_read_whole(book):
    assert_clean(read_table(edit_sheet(book(data=CELLS), b'ref="A1:D4"', b'ref="A1"'), WANTED))


def test_the_contents_decide_the_format(read, tmp_path):
    assert_clean(read(CLEAN, name="export.xls"))
    with refused("old.xls is damaged, has a password"):
        read("\xd0\xcf\x11\xe0\0", encoding="latin-1", name="old.xls")
    with refused("cut.xlsx is damaged"):
        read("PK\x03\x04", name="cut.xlsx")
    with refused("t.numbers", "Save the table as .csv"):
        read("PK\x03\x04", name="t.numbers")
    with refused("Cannot read", "absent.xlsx"):
        read_table(tmp_path / "absent.xlsx", WANTED)


@pytest.mark.parametrize(("limit", "noun"), [("MAX_ROWS", "rows"), ("MAX_COLUMNS", "columns"), ("MAX_CELLS", "cells")])
def test_limits_of_size(read, book, monkeypatch, limit, noun):
    monkeypatch.setattr(grid, limit, 2)
    with refused(f"t.csv is over the limit of 2 {noun}"):
        read(CLEAN)
    for source in (book(data=CELLS), pd.DataFrame(CELLS[1:], columns=WANTED)):
        with refused(f"over the limit of 2 {noun}"):
            read_table(source, WANTED)


def test_a_workbook_that_unpacks_to_too_much_is_refused(book, monkeypatch):
    monkeypatch.setattr(workbook, "MAX_UNPACKED_BYTES", 2**20)
    with refused("t.xlsx unpacks to over the limit of 1 MiB"):
        read_table(edit_sheet(book(data=CELLS), b"<sheetData>", b"<sheetData>" + b" " * 2**20), WANTED)


def test_tables_in_memory():
    frame = pd.DataFrame(CELLS[1:], columns=WANTED).astype({"day": "datetime64[ns]"})
    zoned = frame.assign(day=frame.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    arrays = {name: frame[name].to_numpy() for name in frame}
    for source in (frame, frame.set_index("day"), frame.convert_dtypes(), zoned, arrays, frame.to_dict("list")):
        assert_clean(read_table(source, WANTED))
    assert column(1.0, 2).texts("a") == ["1", "2"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [({"a": [1], "b": [1, 2]}, "one length"), ({"a": 1}, "flat"), ({"a": np.eye(2)}, "flat"), ([1], "a list")],
)
def test_a_bad_table_in_memory(source, cause):
    with refused(cause):
        read_table(source, ["a"])


def test_importing_the_reader_loads_nothing_heavy():
    code = "import sys, foveal.data.io.tables; assert not {'torch', 'pandas', 'pyarrow', 'chardet'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
