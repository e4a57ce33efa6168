"""A table whose columns are read on request, as numbers, dates or texts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import filterfalse, islice
from operator import itemgetter
from typing import Literal

import numpy as np

from foveal.data.io.tables.dates import has_short_year, is_compact_date, is_day_count, looks_like_date, parse_dates
from foveal.data.io.tables.grid import BadCell, Columns, Grid, column_key, is_absent, is_missing
from foveal.data.io.tables.numbers import ambiguity, ambiguous_number, decimal_mark, looks_numeric, parse_numbers
from foveal.errors import DatasetError
from foveal.text import format_names, normalise, quoted

Kind = Literal["number", "date", "text"]

_SAMPLE = 500


class Table:
    """Column names match whatever their case, spaces and underscores. A bad cell is an error that says where it is.

    Attributes:
        name: For messages: the path, or "the table".
        header: The column names, as they are in the file.
        rows: The cells of each row of data, as many as the header has.
        lines: Where each row is in the file or sheet, counted from 1.
        notes: What was decided or left out, for the user to read.
    """

    def __init__(self, grid: Grid, wanted: Sequence[str]) -> None:
        self._grid = grid
        self.name, self.header, self.notes = grid.name, grid.header, grid.notes
        self.rows, self.lines = grid.rows, grid.lines
        self._columns = Columns(grid.name, grid.header)
        # The first such row of each column.
        rows = set(grid.lines) if grid.uncalculated else ()
        self._uncalculated = {column: line for line, column in sorted(grid.uncalculated, reverse=True) if line in rows}
        columns = [self._column(name) for name in wanted]
        if not self.rows:
            raise DatasetError(f"{self.name} has a header but no rows of data. Add some.")
        self._marks: dict[int, str | None] = {}
        for column in dict.fromkeys(columns):
            self._note_guesses(column)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def delimiter(self) -> str:
        """The one with which to write a table like this one."""
        if len(self.header) == 1:
            return ";" if self.decimal_comma else ","
        return self._grid.delimiter or ","

    @cached_property
    def decimal_comma(self) -> bool:
        if self._grid.delimiter is None:
            return False
        # The columns that were read decide, since others may hold codes such as 1.2.
        read, usual = self._marks.values(), {"," if self._grid.delimiter == ";" else "."}
        return "," in read or ("." not in read and (self._decimal_marks or usual) == {","})

    def has(self, name: str) -> bool:
        return bool(self._columns.all(name))

    def spelling(self, name: str) -> str:
        return self.header[self._column(name)]

    def kind(self, name: str) -> Kind:
        """What most of the column holds. One that is empty throughout holds numbers."""
        return self._kind(self._column(name))

    def numbers(self, name: str) -> np.ndarray:
        """As float64, with NaN where one is missing."""
        column = self._column(name)
        with self._reading(column) as cells:
            return parse_numbers(cells, self._mark(column, cells) or ".")

    def dates(self, name: str, *, day_first: bool | None = None) -> np.ndarray:
        """As float64 seconds since 1970 in UTC, with NaN where one is missing. A time with no zone is in UTC."""
        with self._reading(self._column(name)) as cells:
            return parse_dates(cells, day_first)

    def texts(self, name: str) -> list[str]:
        """In Unicode NFC, with "" where one is missing."""
        return list(map(_text, self._cells(self._column(name))))

    def place(self, row: int, name: str | None = None) -> str:
        """For a message: the file, the line and perhaps the column."""
        return self._grid.place(row) + ("" if name is None else f", column {quoted(name)}")

    def _column(self, name: str) -> int:
        column = self._columns.one(name)
        if line := self._uncalculated.get(column):
            raise DatasetError(
                f"{self.name}, row {line}, column {quoted(self.header[column])}: the formula has no saved result. "
                "Open the workbook in a spreadsheet program, calculate it and save it."
            )
        return column

    def _cells(self, column: int) -> list[str]:
        return list(map(itemgetter(column), self.rows))

    def _place(self, column: int, cell: str) -> str:
        index = next(index for index, row in enumerate(self.rows) if row[column] == cell)
        return f"{self.place(index, self.header[column])}: {quoted(cell)}"

    @contextmanager
    def _reading(self, column: int) -> Iterator[list[str]]:
        try:
            yield self._cells(column)
        except BadCell as bad:
            raise DatasetError(f"{self._place(column, bad.cell)} {bad.problem}") from None

    def _sample(self, column: int) -> list[str]:
        """Cells that hold something, from all along the column."""
        spread = self.rows[:: max(1, len(self.rows) // _SAMPLE)]
        sample = list(filterfalse(is_absent, map(itemgetter(column), spread)))
        if len(sample) >= _SAMPLE // 10:
            return sample
        return list(islice(filterfalse(is_absent, map(itemgetter(column), self.rows)), _SAMPLE))

    def _kind(self, column: int) -> Kind:
        sample = self._sample(column)
        if sample and all(map(is_compact_date, sample)):
            return "date"
        if 2 * sum(map(looks_numeric, sample)) >= len(sample):
            return "number"
        return "date" if 2 * sum(map(looks_like_date, sample)) >= len(sample) else "text"

    @cached_property
    def _decimal_marks(self) -> set[str]:
        numeric = (column for column in range(len(self.header)) if self._kind(column) == "number")
        return {mark for column in numeric if (mark := decimal_mark(map(itemgetter(column), self.rows)))}

    def _mark(self, column: int, cells: list[str]) -> str | None:
        """The column's decimal mark, or None if it has whole numbers only."""
        if column not in self._marks:
            mark = decimal_mark(cells)
            comma = ambiguous_number(cells, ",") if mark != "," else None
            point = ambiguous_number(cells, ".") if mark != "." else None
            if point and self._grid.delimiter is None:
                # A stored number has a decimal point, but a text need not.
                if mark or comma or (column in self._grid.typed and "," in self._decimal_marks):
                    raise ambiguity(comma or point)
                mark = "."
            elif mark is None and (ambiguous := comma or point):
                mark = self._mark_from_outside(column, ambiguous)
            if grouped := comma if mark == "." else point:
                whole = grouped.replace(",", "").replace(".", "")
                self.notes.append(f"{self._place(column, grouped)} is read as {whole}, and others like it likewise.")
            self._marks[column] = mark
        return self._marks[column]

    def _mark_from_outside(self, column: int, cell: str) -> str:
        """For a column like 1.234 throughout: the mark of the other columns, or else a point where that is usual."""
        # Stored numbers say nothing of how a text beside them was typed.
        marks = self._decimal_marks if self._grid.delimiter else self._decimal_marks - {"."}
        if len(marks) == 1:
            return next(iter(marks))
        if "," in cell or self._grid.delimiter == ";":
            raise ambiguity(cell)
        if self._grid.delimiter != ",":
            self.notes.append(f"{self._place(column, cell)} is taken to have a decimal point.")
        return "."

    def _note_guesses(self, column: int) -> None:
        kind = self._kind(column)
        if kind == "number":
            with suppress(BadCell):  # Reported when the numbers are read.
                self._mark(column, self._cells(column))
            sample = self._sample(column)
            if "date" in column_key(self.header[column]) and sample and all(map(is_day_count, sample)):
                self.notes.append(
                    f"{self._place(column, sample[0])} looks like a spreadsheet's count of days, and counts as a "
                    "plain number. For dates, format the column as dates and save it again."
                )
        elif kind == "date":
            if cell := next(filter(has_short_year, self._sample(column)), None):
                self.notes.append(f"{self._place(column, cell)} is taken to end in a year from 1969 to 2068.")
        else:
            spellings: dict[str, list[str]] = {}
            for text in dict.fromkeys(map(_text, dict.fromkeys(self._cells(column)))):
                spellings.setdefault(column_key(text).rstrip("."), []).append(text)
            if alike := [" and ".join(map(quoted, texts[:3])) for texts in spellings.values() if len(texts) > 1]:
                self.notes.append(
                    f"{self.name}, column {quoted(self.header[column])}: these look alike but count as different "
                    f"values: {format_names(alike, 3)}."
                )


def _text(cell: str) -> str:
    return "" if is_missing(cell) else normalise(cell)
