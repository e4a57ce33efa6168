"""The cells of a table as text, whatever it came from, and the limits on its size."""

import datetime
from collections.abc import Iterable
from dataclasses import dataclass, field

from foveal.errors import DatasetError

MAX_ROWS = 2_000_000
MAX_COLUMNS = 16_384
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


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def is_absent(cell: str) -> bool:
    """Whether a number or date is missing. Among texts, "None" is an ordinary category."""
    return is_missing(cell) or cell.lower() == "none"


def filled(row: Iterable[str]) -> list[str]:
    return [cell for cell in row if cell]


def quoted(cell: str) -> str:
    """A cell for a message."""
    return repr(cell if len(cell) <= 60 else cell[:57] + "...")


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
