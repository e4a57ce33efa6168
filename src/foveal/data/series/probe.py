"""Look at the top of a table, to learn its columns before it is read."""

import os
import warnings
import zipfile
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path

from foveal.data.series.forms import START_BYTES, form_of, start_of
from foveal.data.series.layouts import find_files
from foveal.data.series.roles import USUAL_NAMES, Request, choose_roles
from foveal.data.series.values import is_fraction
from foveal.data.tables import TABLE_SUFFIXES
from foveal.data.tables.cutting import DELIMITERS, cut, stated_delimiter
from foveal.data.tables.grid import as_text
from foveal.data.tables.header import PROBE_ROWS, find_header, usual_width
from foveal.data.tables.workbook import MAX_UNPACKED_BYTES
from foveal.data.text import read_text
from foveal.errors import DatasetError, FovealError

_Rows = list[list[str]]


def series_columns(path: str | os.PathLike[str]) -> dict[str, str] | None:
    """The "id", "time" and "target" columns, if a table or a folder of tables seems to have a row per time point."""
    try:
        file = next(iter(find_files(Path(path))[0].values()))
        if file.suffix.lower() not in TABLE_SUFFIXES or form_of(file) != "table":
            return None
        header, *rows = top_rows(file, [], quick=True) or [[]]
        roles, _ = choose_roles("", header, Request({"group": "none"}))
    except (FovealError, OSError, ValueError):
        return None
    rows = [row for row in rows if len(row) >= len(header)]
    ids, times, labels = ({row[header.index(roles[role])] for row in rows} for role in ("id", "time", "target"))
    # In a table sorted by time, the first rows may all be of different series.
    recurs = len(ids) < len(rows) or (len(times) == 1 and len(rows) > PROBE_ROWS // 2)
    if not recurs or len(header) < 4 or any(map(is_fraction, labels)):
        return None
    return {role: roles[role] for role in ("id", "time", "target")}


def top_rows(path: Path, named: Sequence[str], *, quick: bool = False) -> _Rows:
    """The header and the first rows under it, or nothing if the file cannot be read as a table."""
    if start_of(path).startswith(("PK\x03\x04", "\x11")):  # What is left of a new or an old workbook's first bytes.
        readings = _sheets(path)
    else:
        text, stated = stated_delimiter(start_of(path) if quick else read_text(path)[:START_BYTES])
        readings = [_cut(text, delimiter) for delimiter in stated or DELIMITERS]
    best, best_score = [], (-1, False, -1)
    for rows in filter(None, readings):
        index, matches = find_header(rows, [*named, *USUAL_NAMES])
        score = (find_header(rows[index : index + 1], named)[1], usual_width(rows) > 1, matches)
        if score > best_score:
            best, best_score = rows[index:], score
    return best


def _cut(text: str, delimiter: str) -> _Rows:
    with suppress(DatasetError):
        return [row for _, row in islice(cut("", text, delimiter), PROBE_ROWS)]
    return []


def _sheets(path: Path) -> list[_Rows]:
    from openpyxl import load_workbook

    # openpyxl passes on whatever the zip and XML parsers raise. Reading the table reports it.
    with suppress(Exception), open(path, "rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                return []
        with closing(load_workbook(file, read_only=True, data_only=True, keep_links=False)) as book:
            tops = []
            for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
                sheet.reset_dimensions()
                rows = [list(map(as_text, row)) for row in islice(sheet.iter_rows(values_only=True), PROBE_ROWS)]
                width = max(map(len, rows), default=0)
                tops.append([row + [""] * (width - len(row)) for row in rows if any(row)])
            return tops
    return []
