"""The cells of a table as text, whatever it came from, and the limits on its size."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from foveal.data.io.syntax.rows import MAX_COLUMNS
from foveal.data.io.text import MAX_TEXT_BYTES, decode, likely_encodings, read_bytes
from foveal.errors import DatasetError
from foveal.text import printable

MAX_ROWS = 5_000_000
MAX_CELLS = 20_000_000

_MISSING = frozenset(
    ("", "na", "n/a", "n.a.", "#n/a", "#nv", "<na>", "nan", "nat", "null", "-", "--", "–", "—", "?", ".")
)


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
    """The text of a file with a row on each line. Rows are counted in its bytes, which can take far less memory.

    With `quotes`, a line break between them ends no row.
    """
    name, raw = printable(path), read_bytes(path, limit=MAX_TEXT_BYTES)
    if likely_encodings(raw)[0] != "utf-8":
        raw = decode(raw, name).encode()
    end = b"\n" if b"\n" in raw else b"\r"
    if raw.count(end) - 1 > MAX_ROWS:
        ends = inside = 0
        for start in range(0, len(raw), 2**20):
            piece = raw[start : start + 2**20]
            parts = piece.split(b'"') if quotes else [piece]
            ends, inside = ends + b"".join(parts[inside::2]).count(end), (inside + len(parts) - 1) % 2
            check_size(name, rows=ends - 1)
    return decode(raw, name)


def check_cells(name: str, text: str, delimiter: str) -> None:
    """Before they are cut, and so with any delimiter inside quotes counted too."""
    if delimiter != " ":
        check_size(name, cells=text.count(delimiter) + text.count("\n"))
    elif len(text) > 2 * MAX_CELLS:
        cells = 0
        for start in range(0, len(text), 2**20):
            check_size(name, cells=(cells := cells + len(text[start : start + 2**20].split())))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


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
    if isinstance(value, datetime.date):
        text = text.removesuffix(" 00:00:00")
    return "" if text in ("NaT", "<NA>") else text


def is_typed(value: object) -> bool:
    """Whether a stored value is a text whose point, unlike that of a stored number, may stand between thousands."""
    return isinstance(value, str) and "." in value
