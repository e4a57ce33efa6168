"""The cells of a table as text, the limits on its size, and how its header and columns are found."""

import difflib
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from foveal.data.io.delimited import MAX_COLUMNS
from foveal.data.io.encodings import CONVENTIONS
from foveal.data.io.text import read_text
from foveal.errors import DatasetError
from foveal.text import composed, format_names, printable, quoted

MAX_ROWS = 5_000_000
MAX_CELLS = 20_000_000

_MISSING = frozenset(
    ("", "na", "n/a", "n.a.", "#n/a", "#nv", "<na>", "nan", "nat", "null", "-", "--", "–", "—", "?", ".")
)
PREVIEW_ROWS = 1000


@dataclass
class Grid:
    name: str
    rows: list[list[str]]
    lines: list[int]
    delimiter: str | None = None  # None for a workbook and for columns in memory.
    header: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    uncalculated: set[tuple[int, int]] = field(default_factory=set)  # Line and column of formulas with no result.
    typed: set[int] = field(default_factory=set)  # With no delimiter: the columns that have a "." in a text.

    @property
    def unit(self) -> str:
        return "line" if self.delimiter else "row"

    def place(self, index: int) -> str:
        return f"{self.name}, {self.unit} {self.lines[index]}"


class BadCell(Exception):
    """A cell that cannot be read. The table adds where it is."""

    def __init__(self, cell: str, problem: str) -> None:
        super().__init__(cell, problem)
        self.cell, self.problem = cell, problem


def check_size(name: str, *, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    sizes = (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (max(cells, rows * columns), MAX_CELLS, "cells"),
    )
    for size, limit, noun in sizes:
        if size > limit:
            raise DatasetError(f"{name} is over the limit of {limit:,} {noun} for a table. Give a part of it.")


def read_rows_text(path: Path, *, quotes: bool = False) -> str:
    """The text of a file with a row on each line. With `quotes`, a line break between them ends no row."""
    if (text := read_text(path)).count("\n") - 1 > MAX_ROWS:
        check_size(printable(path), rows=(re.sub(r'"[^"]*"', "", text) if quotes else text).count("\n") - 1)
    return text


def check_cells(name: str, text: str, delimiter: str) -> None:
    """Before they are cut, and so with any delimiter inside quotes counted too."""
    if delimiter != " ":
        check_size(name, cells=text.count(delimiter) + text.count("\n"))
    elif len(text) > 2 * MAX_CELLS:
        cells = 0
        for start in range(0, len(text), 2**20):
            check_size(name, cells=(cells := cells + len(text[start : start + 2**20].split())))


def is_missing(cell: str) -> bool:
    return (cell := cell.lower()) in _MISSING or cell in CONVENTIONS.get().missing


def is_absent(cell: str) -> bool:
    """Whether a number or date is missing. Among texts, "None" is an ordinary category."""
    return is_missing(cell) or cell.lower() == "none"


def filled(row: Iterable[str]) -> list[str]:
    return [cell for cell in row if cell]


def as_text(value: object) -> str:
    """A stored value as a clean text file would hold it, with no loss of precision."""
    if isinstance(value, float):
        return "" if value != value else str(value).removesuffix(".0")
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    text = "" if value is None else str(value).strip()
    if isinstance(value, date):
        text = text.removesuffix(" 00:00:00")
    return "" if text in ("NaT", "<NA>") else text


def is_typed(value: object) -> bool:
    """Whether a stored value is a text whose point, unlike that of a stored number, may stand between thousands."""
    return isinstance(value, str) and "." in value


def column_key(name: str) -> str:
    """One key for "Land Use", "land_use" and, as NumPy starts a header, "# landuse"."""
    return "".join(composed(name, "NFKC").casefold().replace("_", "").split()).lstrip("#") or name


def usual_width(rows: Sequence[list[str]]) -> int:
    return statistics.median_high(len(filled(row)) for row in rows[:PREVIEW_ROWS])


def find_header(rows: Sequence[list[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The index of the row with most of the wanted names, and how many it has. Titles are narrow, so they lose ties."""
    keys, width = set(map(column_key, wanted)), usual_width(rows)
    wide = width - 1 if width > 2 else width
    best, found = (-1, False, False), 0
    for index, row in enumerate(rows[:PREVIEW_ROWS]):
        score = len(keys.intersection(map(column_key, row))), not row[0].startswith("#"), len(filled(row)) >= wide
        if score > best:
            best, found = score, index
        if best == (len(keys), True, True):
            break
    return found, best[0]


class Columns:
    """A header's columns by their names. An exact match wins over one in another spelling."""

    def __init__(self, table: str, header: Sequence[str]) -> None:
        self._table, self._header = table, header
        self._exact: dict[str, list[int]] = {}
        self._alike: dict[str, list[int]] = {}
        for column, cell in enumerate(header):
            self._exact.setdefault(cell, []).append(column)
            self._alike.setdefault(column_key(cell), []).append(column)

    def all(self, name: str) -> list[int]:
        return self._exact.get(name) or self._alike.get(column_key(name), [])

    def one(self, name: str, flag: str | None = None) -> int:
        """`flag` is where the name came from, for the message."""
        if len(found := self.all(name)) == 1:
            return found[0]
        if found:
            places = format_names(f"{quoted(self._header[column])} (column {column + 1})" for column in found)
            problem = f"more than one column named {quoted(name)}: {places}. Rename all but one."
        else:
            problem = f"no column named {quoted(name)}. {_instead(self._header, name)}"
        raise DatasetError(f"{self._table} has {problem}" + (f" The name comes from {flag}." if flag else ""))


def has_column(header: Sequence[str], name: str) -> bool:
    return column_key(name) in map(column_key, header)


def format_header(header: Sequence[str]) -> str:
    """For a message."""
    return format_names(map(quoted, filled(header)), 30)


def _instead(header: Sequence[str], name: str) -> str:
    spellings = {column_key(cell[:200]): quoted(cell) for cell in filled(header)}
    longer = [other for other in spellings if other.startswith(column_key(name))]
    if near := difflib.get_close_matches(column_key(name), spellings, 3) or longer[:3]:
        return f"Did you mean {' or '.join(spellings[other] for other in near)}?"
    if all(cell.lstrip("+-")[:1].isdigit() for cell in filled(header)):
        return "It seems to have no header. Add a first row that names the columns."
    return f"Its columns are {format_header(header)}."
