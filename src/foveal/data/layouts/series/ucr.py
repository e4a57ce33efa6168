"""The UCR archive's text files: no header, and on each line a label and then the values of one channel."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from foveal.data.io.syntax.rows import Row, cut_as_written, stated_delimiter, unquoted
from foveal.data.io.tables.dates import looks_like_date
from foveal.data.io.tables.grid import is_absent
from foveal.data.io.tables.numbers import (
    is_fraction,
    looks_numeric,
    parse_numbers,
    proven_mark,
    two_way_cell,
    undecided,
)
from foveal.data.io.text import numbered_lines
from foveal.data.items import Item, Items
from foveal.data.layouts.series.roles import Request
from foveal.data.layouts.series.values import MAX_LINE, label_of, read_series_text, reading, single, without_padding
from foveal.errors import DatasetError
from foveal.text import printable, quoted

ARCHIVE_NAME = re.compile(r".+_(TRAIN|TEST|VAL)")

_UNIT_RANGE = re.compile(r"0\b|1\.?0*$")
_SHORTEST = 12  # A row of a point cloud, with colours, normals and a part, or of a box has fewer numbers.


def is_ucr(path: Path, start: str, said: bool) -> bool:
    start, delimiter = _with_delimiter(start)
    rows = [row[:101] for _, row in islice(_rows("", start, delimiter), 20)]
    if not _has_no_header(rows):
        return False
    if said:
        return True
    if path.suffix.lower() == ".ts" or any(is_fraction(row[0]) for row in rows):
        return False
    if ARCHIVE_NAME.fullmatch(path.stem):
        return True
    # YOLO's polygons also follow a class, but lie between 0 and 1 and are set apart by spaces.
    polygons = delimiter not in "\t," and all(_UNIT_RANGE.match(cell) for row in rows for cell in row[1:])
    return max(map(len, rows)) > _SHORTEST and not polygons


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


def _rows(name: str, text: str, delimiter: str, *, cells: int | None = None) -> Iterator[Row]:
    """The rows that hold anything, or only their first `cells`."""
    quotes = '"' in text
    for line, written in cut_as_written(name, text, delimiter, quotes=quotes, max_columns=MAX_LINE):
        if any(map(str.strip, written)) and not written[0].lstrip().startswith("#"):
            yield line, list(map(unquoted if quotes else str.strip, written[:cells]))


def _with_delimiter(text: str) -> tuple[str, str]:
    text, stated = stated_delimiter(text)
    lines = (line for _, line in numbered_lines("", text[: 2**20]) if line.strip(",;\t ") and line[0] != "#")
    return text, stated or _delimiter(next(lines, ""))


def _delimiter(line: str) -> str:
    """Commas come late, since they may be decimal ones, as in "1 0,5 0,7"."""
    if mark := next((mark for mark in "\t;|" if mark in line), None):
        return mark
    words = line.split()
    spaced = len(words) > 2 and all(word.count(",") <= 1 and word.strip(",") == word for word in words)
    return "," if "," in line and not spaced else " "


def read_ucr(path: Path, request: Request) -> Items:
    name, file, labelled = printable(path), printable(path.name), request.labelled
    text, delimiter = _with_delimiter(read_series_text(path))
    mark = proven_mark(cell for _, row in _rows(name, text[: 2**20], delimiter) for cell in row)
    firsts = _rows(name, text, delimiter, cells=1)
    fraction = next(((number, row[0]) for number, row in firsts if is_fraction(row[0])), None)
    if fraction and labelled:
        raise DatasetError(
            f"{name}, line {fraction[0]} starts with {quoted(fraction[1])}, which is not a class. "
            "Start each line with its label, a name or a whole number."
        )
    items: list[Item] = []
    for number, row in _rows(name, text, delimiter):
        place = f"{name}, line {number}"
        label = None if fraction else label_of(row.pop(0))
        if labelled and label is None:
            raise DatasetError(f"{place} has no label. Start the line with its class.")
        with reading(place):
            if mark is None and (doubtful := two_way_cell(row, ",")):
                raise undecided(doubtful)
            values = single(parse_numbers(row, mark or "."), place)
        items.append(Item(f"{file}#{len(items) + 1}", without_padding(values[:, None], place), label))
    if not items:
        raise DatasetError(f"{name} has no series. Write a label and the values of a series on each line.")
    notes = [] if labelled else [f"The first column of {name} is taken for {'values' if fraction else 'labels'}."]
    return Items(path, "series", "UCR text", {"train": items}, notes, ["0"])
