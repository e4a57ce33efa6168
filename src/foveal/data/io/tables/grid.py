"""The cells of a table as text, the limits on its size, and how its delimiter, header and columns are found."""

import difflib
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from foveal.data.io.delimited import MAX_COLUMNS, Row
from foveal.data.io.encodings import CONVENTIONS
from foveal.errors import DatasetError
from foveal.text import composed, format_names, printable, quoted

MAX_ROWS = 5_000_000
MAX_CELLS = 20_000_000
PREVIEW_ROWS = 1000

# These stand for cells that are an error only in a column that is read.
UNCALCULATED, NESTED = "\0formula", "\0nested"
UNUSABLE = {
    UNCALCULATED: "a formula with no saved result. Open the workbook in a spreadsheet program, and save it",
    NESTED: "a list or an object. Give one string or number, or choose another column",
}
_MISSING = frozenset(
    ("", "na", "n/a", "n.a.", "#n/a", "#nv", "<na>", "nan", "nat", "null", "-", "--", "–", "—", "?", ".")
)


@dataclass
class Grid:
    """A table in any format, as it is written."""

    name: str
    rows: Iterable[Row]  # To be read once, since they are cut as they are asked for.
    delimiter: str | None = None  # None unless it is delimited text.
    header: list[str] = field(default_factory=list)
    titles: list[list[str]] = field(default_factory=list)  # The rows above the header.
    notes: list[str] = field(default_factory=list)
    starts_quoted: bool = False  # Whether its rows start with a quote.
    is_clean: bool = False  # Whether it can hold nothing but rows of data, as in memory.
    stored: Callable[[], Any] | None = None  # Reads it as an Arrow table, if the file has types of its own.

    @property
    def unit(self) -> str:
        return "line" if self.delimiter else "row"

    def place(self, line: int) -> str:
        return f"{self.name}, {self.unit} {line}"


class BadCell(DatasetError):
    """A cell that cannot be read. `naming` adds where it is."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    try:
        yield
    except BadCell as bad:
        raise DatasetError(f"{place}: {bad}") from None


def check_size(name: str, *, rows: int = 0, columns: int = 0, cells: int = 0) -> None:
    sizes = (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (max(cells, rows * columns), MAX_CELLS, "cells"),
    )
    for size, limit, noun in sizes:
        if size > limit:
            raise DatasetError(f"{name} is over the limit of {limit:,} {noun} for a table. Give a part of it.")


def check_text_size(name: str, text: str, delimiter: str, width: int) -> None:
    """Before the cells are cut. Line breaks and delimiters inside the cells of a long text do not count."""
    if (lines := text.count("\n") - 1) > MAX_ROWS:
        lines = re.sub(r'"[^"]*"', "", text).count("\n") - 1
    check_size(name, rows=lines, cells=min(text.count(delimiter), lines * width))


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
    text = "" if value is None else printable(value).strip()
    if isinstance(value, date):
        text = text.removesuffix(" 00:00:00")
    return "" if text in ("NaT", "<NA>") else text


def stored_rows(rows: Iterable[Iterable[object]], first: int = 1) -> Iterator[Row]:
    """Those that hold anything, numbered from `first`."""
    return ((line, cells) for line, row in enumerate(rows, first) if any(cells := list(map(as_text, row))))


def column_key(name: str) -> str:
    """One key for "Land Use", "land_use" and, as NumPy starts a header, "# landuse"."""
    return "".join(composed(name[:200], "NFKC").casefold().replace("_", "").split()).lstrip("#") or name


def usual_width(rows: Sequence[list[str]]) -> int:
    return statistics.median_high(len(filled(row)) for row in rows)


def find_header(rows: Sequence[list[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """The index of the row with most of the wanted names, and how many it has. Titles are narrow, so they lose ties."""
    keys, width = set(map(column_key, wanted)), usual_width(rows)
    wide = width - 1 if width > 2 else width
    best, found = (-1, False, False), 0
    for index, row in enumerate(rows):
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


def unclear_column(table: str, header: Sequence[str], found: Sequence[str], purpose: str, flag: str) -> DatasetError:
    """For a column that was sought by its usual names, of which the header has none, or the several `found`."""
    hint = f"It could be {' or '.join(map(quoted, found[:5]))}" if found else f"Its columns are {format_header(header)}"
    cure = "" if found else ", or add a header if those are data"
    return DatasetError(f"Cannot tell which column of {table} {purpose}. {hint}. Name one with {flag}{cure}.")


def has_column(header: Sequence[str], name: str) -> bool:
    return column_key(name) in map(column_key, header)


def format_header(header: Sequence[str]) -> str:
    """For a message."""
    return format_names(map(quoted, filled(header)), 30)


def _instead(header: Sequence[str], name: str) -> str:
    spellings = {column_key(cell): quoted(cell) for cell in filled(header)}
    longer = [other for other in spellings if other.startswith(column_key(name))]
    if near := difflib.get_close_matches(column_key(name), spellings, 3) or longer[:3]:
        return f"Did you mean {' or '.join(spellings[other] for other in near)}?"
    if all(cell.lstrip("+-")[:1].isdigit() for cell in filled(header)):
        return "It seems to have no header. Add a first row that names the columns."
    return f"Its columns are {format_header(header)}."
