"""Choose the reader for a file of many texts."""

import codecs
import json
import os
import warnings
import zipfile
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import IO, Any

from foveal.data.tables import workbook
from foveal.data.tables.grid import Grid, as_text, check_size
from foveal.data.text import likely_encodings, printable, read_text
from foveal.data.texts.columns import Wanted
from foveal.data.texts.delimited import read_delimited
from foveal.data.texts.lra import lra_sheet
from foveal.data.texts.sheet import PROBE_ROWS, Sheet, under_header
from foveal.errors import DatasetError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".xlsx", ".xlsm", *JSON_SUFFIXES)
NESTED = "\0nested"  # The cell for a list or object in JSON, which is an error only in a column that is read.

_PROBE_BYTES = 2**21
_EXAMPLE = '{"text": "A fine film.", "label": "pos"}'


def open_sheet(path: Path, wanted: Wanted, *, probe: bool = False) -> Sheet:
    """With `probe`, only the first rows are read."""
    name, suffix = printable(path), path.suffix.lower()
    if suffix in (".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".zst"):
        raise DatasetError(f"{name} is an archive. Unpack it, and give what is inside.")
    if suffix in (".parquet", ".arrow", ".feather", ".ods", ".numbers", ".xlsb", ".pkl", ".pickle", ".pdf", ".docx"):
        raise DatasetError(f"{name}: {suffix} files cannot be read. Save the texts as .csv, .xlsx or .jsonl.")
    if not os.path.isfile(path):
        raise DatasetError(f"There is no file or folder at {name}. Check the path.")
    try:
        with open(path, "rb") as file:
            raw = file.read(_PROBE_BYTES)
    except OSError as error:
        raise DatasetError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    if raw.startswith(b"\xd0\xcf\x11\xe0"):
        raise DatasetError(f"{name} is an old .xls workbook, or has a password. Save it as .csv, or .xlsx with none.")
    if raw.startswith(b"PK\x03\x04"):
        return _read_workbook(path, wanted, probe)
    encoding = likely_encodings(raw)[0]
    top = codecs.decode(raw, encoding, "replace").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if sheet := lra_sheet(path, top, encoding):
        return sheet
    text = top if probe else read_text(path)
    if suffix in JSON_SUFFIXES or top.lstrip().startswith('{"'):
        check_size(name, rows=text.count("\n"))
        lines = text.split("\n")  # Not splitlines, which also cuts at characters that JSON leaves unescaped.
        whole = lines[:-1] if len(raw) == _PROBE_BYTES and probe else lines
        return _read_json_lines(name, whole[:PROBE_ROWS] if probe else whole)
    return read_delimited(name, text, wanted, probe=probe)


def _read_json_lines(name: str, lines: list[str]) -> Sheet:
    # Numbers stay as they were written, however long. pandas writes NaN for a gap.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)
    records = {}
    for line, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            record, problem = decoder.decode(text), "This is not an object"
        except (json.JSONDecodeError, RecursionError) as error:
            record, problem = None, getattr(error, "msg", "This is nested too deeply")
        if not isinstance(record, dict):
            raise DatasetError(f"{name}, line {line}: {problem}. Write one object on each line, like {_EXAMPLE}")
        records[line] = record
    header = list(dict.fromkeys(field for record in records.values() for field in record))
    if not header:
        raise DatasetError(f"{name} is empty. Write one object on each line, like {_EXAMPLE}")
    check_size(name, rows=len(records), columns=len(header))
    rows = ((line, [_json_cell(record.get(field)) for field in header]) for line, record in records.items())
    return Sheet(name, "JSON Lines", header, rows)


def _json_cell(value: Any) -> str:
    if isinstance(value, list | dict):
        return NESTED
    return json.dumps(value) if isinstance(value, bool) else (value or "").strip()


def _read_workbook(path: Path, wanted: Wanted, probe: bool) -> Sheet:
    """From the bare cells, since `read_workbook` would take some texts for comments, units or footnotes."""
    name = printable(path)
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions, which do not matter.
            grid = _top_of_workbook(name, file, wanted) if probe else workbook.sheet_grid(name, file, wanted.likely)
    except DatasetError:
        raise
    except Exception as error:  # openpyxl passes on whatever the zip and XML parsers raise.
        raise DatasetError(f"{name} is damaged, or is not a workbook. Save it again as .xlsx or .csv.") from error
    # openpyxl leaves in Excel's escape for a carriage return.
    rows = [[cell.replace("_x000D_", "\r").strip() for cell in row] for row in grid.rows]
    sheet = under_header(grid.name, "table", list(zip(grid.lines, rows, strict=True)), wanted)
    sheet.notes[:0], sheet.uncalculated = grid.notes, grid.uncalculated
    return sheet


def _top_of_workbook(name: str, file: IO[bytes], wanted: Wanted) -> Grid:
    from openpyxl import load_workbook

    rows = []
    with zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size <= workbook.MAX_UNPACKED_BYTES:
        with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
            top = islice(
                workbook.sheet_rows(name, workbook.choose_sheet(name, book.worksheets, wanted.likely)), PROBE_ROWS
            )
            rows = [[as_text(cell.value) for cell in cells] for _, cells in top]
    return Grid(name, rows, list(range(1, len(rows) + 1)))
