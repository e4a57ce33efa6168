"""Tell the form of a file of series from how it starts."""

import os
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from foveal.data.series.activity import ROW_START
from foveal.data.series.ts import COMMENTS
from foveal.data.series.ucr import rows_of
from foveal.data.series.values import is_fraction
from foveal.data.tables.dates import looks_like_date
from foveal.data.tables.grid import is_absent
from foveal.data.tables.numbers import looks_numeric

Form = Literal["ts", "activity", "ucr", "table"]

START_BYTES = 2**18

_TAG = re.compile(
    r"@(problemname|timestamps|missing|univariate|dimensions?|equallength|serieslength|(class|target)label|data)(\s|$)",
    re.IGNORECASE,
)
_ARCHIVE_NAME = re.compile(r".+_(TRAIN|TEST|VAL)")
_UNIT_RANGE = re.compile(r"0\b|1\.?0*$")
_SHORTEST = 12  # A row of a point cloud, with colours, normals and a part, or of a box has fewer numbers.


def start_of(path: Path) -> str:
    """The start of a file, or "". ASCII comes through from any encoding, which is enough to tell forms apart."""
    if os.path.isfile(path):  # Opening a pipe would wait for its writer.
        with suppress(OSError), open(path, "rb") as file:
            text = file.read(START_BYTES).replace(b"\0", b"").decode(errors="replace").lstrip("\ufeff\ufffd")
            return text.replace("\r\n", "\n").replace("\r", "\n")
    return ""


def form_of(path: Path) -> Form:
    """The reader for a file that is said to hold series."""
    start = start_of(path)
    first = _first_line(start)
    if first.startswith("@") or path.suffix.lower() == ".ts":
        return "ts"
    if ROW_START.match(first):
        return "activity"
    return "ucr" if _has_no_header(_first_rows(start)) else "table"


def is_series_file(path: Path) -> bool:
    """Whether a file of unknown purpose holds series, other than as a table."""
    suffix, archived = path.suffix.lower(), _ARCHIVE_NAME.fullmatch(path.stem)
    if suffix not in (".ts", ".tsv", ".txt") and not (archived and suffix in ("", ".csv")):
        return False
    start = start_of(path)
    if _TAG.match(first := _first_line(start)) or ROW_START.match(first):
        return True
    rows = _first_rows(start)
    if suffix == ".ts" or not _has_no_header(rows) or any(is_fraction(row[0]) for row in rows):
        return False
    if archived:
        return True
    # YOLO's polygons also follow a class, but lie between 0 and 1 and are set apart by spaces.
    polygons = not {"\t", ","} & set(first) and all(_UNIT_RANGE.match(cell) for row in rows for cell in row[1:])
    return max(map(len, rows)) > _SHORTEST and not polygons


def _first_line(start: str) -> str:
    return next((line for line in map(str.strip, start.split("\n")) if line and not line.startswith(COMMENTS)), "")


def _first_rows(start: str) -> list[list[str]]:
    return [row[:101] for _, row in islice(rows_of(start), 20)]


def _has_no_header(rows: list[list[str]]) -> bool:
    if not rows:
        return False
    label, *cells = rows[0]
    values = [cell for cell in cells if not is_absent(cell)]
    # One bad cell among many is for the reader to report.
    if not values or sum(map(looks_numeric, values)) < 0.9 * len(values):
        return False
    # Columns may be named by numbers, as in "label,1,2,3" or pandas' "0,1,2,3".
    if looks_numeric(label):
        return len(rows[0]) < 4 or rows[0] != [str(column) for column in range(len(rows[0]))]
    if label.lower() in ("", "label", "class", "target", "id", "name", "y") or looks_like_date(label):
        return False
    return not any(looks_numeric(row[0]) for row in rows[1:])
