"""A table whose columns are read on request, as numbers, dates or texts."""

import re
from array import array
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import filterfalse, islice
from typing import Any, Literal

import numpy as np

from foveal.data.io.tables.body import data_rows
from foveal.data.io.tables.dates import has_short_year, looks_like_date, parse_dates
from foveal.data.io.tables.grid import UNUSABLE, BadCell, Columns, Grid, column_key, is_absent, is_missing, naming
from foveal.data.io.tables.numbers import ambiguity, decimal_mark, looks_numeric, parse_numbers
from foveal.errors import DatasetError
from foveal.text import format_names, normalise, quoted

Kind = Literal["number", "date", "text"]

_SAMPLE = 500
_BATCH_CELLS = 2**17
_COMPACT_DATE = re.compile(r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])")
_DAY_COUNT = re.compile(r"[1-6]\d{4}([.,]\d+)?")  # A spreadsheet shows 45322 for 2024-01-31 with no date format.
_UNCLEAR = r"^[-+−–(]?[1-9]\d?\d?[{}]\d\d\d[-)]?$"  # The mark could stand before decimals or between thousands.


class Table:
    """Column names match whatever their case, spaces and underscores. Cells are held as Arrow's strings, to be small.

    Attributes:
        name: For messages: the path, or "the table".
        header: The column names, as they are in the file.
        lines: Where each row is in the file or sheet, counted from 1.
        notes: What was decided or left out, for the user to read.
    """

    def __init__(self, grid: Grid, wanted: Sequence[str]) -> None:
        import pyarrow as pa

        rows = data_rows(grid, list(map(Columns(grid.name, grid.header).one, wanted)))
        self._grid, self.name, self.header, self.notes = grid, grid.name, grid.header, grid.notes
        self.lines = array("q")
        batches = []
        while batch := list(islice(rows, max(64, _BATCH_CELLS // len(self.header)))):
            lines, cells = zip(*batch, strict=True)
            self.lines.extend(lines)
            batches.append([pa.array(column, pa.string()) for column in zip(*cells, strict=True)])
        if not batches:
            raise DatasetError(f"{self.name} has a header but no rows of data. Add some.")
        self._cells = [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]
        while len(self.header) > 1 and not self.header[-1] and not self._first(len(self.header) - 1, "."):
            del self.header[-1], self._cells[-1]  # They come from delimiters at the ends of the lines.
        if grid.delimiter:
            self._check_quotes(grid.delimiter)
        self._columns = Columns(self.name, self.header)
        self._marks: dict[int, str | None] = {}
        self._kinds: dict[int, Kind] = {}
        for column in dict.fromkeys(map(self._column, wanted)):
            self._note_guesses(column)

    def __len__(self) -> int:
        return len(self.lines)

    def batches(self) -> Iterator[list[list[str]]]:
        """The cells of each row, a few rows at a time, for writing them out again."""
        for chunks in zip(*(column.chunks for column in self._cells), strict=True):
            columns = (chunk.to_pylist() for chunk in chunks)
            yield [["" if cell in UNUSABLE else cell for cell in row] for row in zip(*columns, strict=True)]

    def as_arrow(self, typed: Sequence[str], *, day_first: bool | None = None) -> Any:
        """Its rows as they are stored, or else as texts but for the columns `typed`. So an ID of 007 stays one."""
        import pyarrow as pa
        from pyarrow import compute

        if self._grid.stored:
            return self._grid.stored().take(np.array(self.lines) - 1)
        empty = pa.array(["", *UNUSABLE])
        columns = [compute.if_else(compute.is_in(cells, empty), None, cells) for cells in self._cells]
        for name in typed:
            if self.kind(name) == "number":
                columns[self._column(name)] = pa.array(self.numbers(name), from_pandas=True)
            elif self.kind(name) == "date":
                micros = pa.array((self.dates(name, day_first=day_first) * 1e6).round(), from_pandas=True)
                columns[self._column(name)] = micros.cast("int64", safe=False).cast(pa.timestamp("us"))
        return pa.table(columns, self.header)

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

    def is_empty(self, name: str) -> bool:
        return not self._sample(self._column(name))

    def numbers(self, name: str) -> np.ndarray:
        """As float64, with NaN where one is missing."""
        with naming(self._place(column := self._column(name))):
            mark = self._mark(column) or "."
            return np.concatenate([_numbers(chunk, mark) for chunk in self._cells[column].chunks])

    def dates(self, name: str, *, day_first: bool | None = None) -> np.ndarray:
        """As float64 seconds since 1970 in UTC, with NaN where one is missing. A time with no zone is in UTC."""
        with naming(self._place(column := self._column(name))):
            distinct, codes = self._distinct(column)
            return parse_dates(list(map(distinct.__getitem__, codes)), day_first)

    def texts(self, name: str) -> list[str]:
        """In Unicode NFC, with "" where one is missing."""
        distinct, codes = self._distinct(self._column(name))
        return list(map(list(map(_text, distinct)).__getitem__, codes))

    def place(self, row: int, name: str | None = None) -> str:
        """For a message: the file, the line and perhaps the column."""
        return self._grid.place(self.lines[row]) + ("" if name is None else f", column {quoted(name)}")

    def _check_quotes(self, delimiter: str) -> None:
        """A cell may hold line breaks, but one that holds whole rows of cells, with numbers, has swallowed them."""
        for column in range(len(self.header)):
            for cell in self._matching(column, "\n"):
                parts = cell.replace("\n", delimiter).split(delimiter)
                if len(parts) == cell.count("\n") * len(self.header) + 1 and any(map(looks_numeric, parts)):
                    raise DatasetError(f"{self._place(column)}: a quote is left open in {quoted(cell)}. Remove it.")

    def _place(self, column: int) -> str:
        return f"{self.name}, column {quoted(self.header[column])}"

    def _column(self, name: str) -> int:
        column = self._columns.one(name)
        if not self._grid.delimiter and (problem := UNUSABLE.get(self._first(column, r"^\x00"))):
            raise DatasetError(f"{self._place(column)} holds {problem}.")
        return column

    def _distinct(self, column: int) -> tuple[list[str], list[int]]:
        """Each different cell, and which of them each row has. Cells that recur then share their memory."""
        coded = self._cells[column].combine_chunks().dictionary_encode()
        return coded.dictionary.to_pylist(), coded.indices.to_pylist()

    def _matching(self, column: int, pattern: str) -> Iterator[str]:
        """The cells in which a regular expression is found."""
        from pyarrow.compute import match_substring_regex

        for chunk in self._cells[column].chunks:
            yield from chunk.filter(match_substring_regex(chunk, pattern)).to_pylist()

    def _first(self, column: int, pattern: str) -> str:
        return next(self._matching(column, pattern), "")

    def _sample(self, column: int) -> list[str]:
        """Cells that hold something, from all along the column."""
        spread = self._cells[column].take(np.arange(0, len(self), max(1, len(self) // _SAMPLE)))
        if len(sample := list(filterfalse(is_absent, spread.to_pylist()))) >= _SAMPLE // 10:
            return sample
        cells = (cell for chunk in self._cells[column].chunks for cell in chunk.to_pylist())
        return list(islice(filterfalse(is_absent, cells), _SAMPLE))

    def _kind(self, column: int) -> Kind:
        if column not in self._kinds:
            sample = self._sample(column)
            if sample and all(map(_COMPACT_DATE.fullmatch, sample)):
                self._kinds[column] = "date"
            elif 2 * sum(map(looks_numeric, sample)) >= len(sample):
                self._kinds[column] = "number"
            else:
                self._kinds[column] = "date" if 2 * sum(map(looks_like_date, sample)) >= len(sample) else "text"
        return self._kinds[column]

    @cached_property
    def _decimal_marks(self) -> set[str]:
        numeric = (column for column in range(len(self.header)) if self._kind(column) == "number")
        return {mark for column in numeric if (mark := decimal_mark(self._matching(column, "[.,]")))}

    def _mark(self, column: int) -> str | None:
        """The column's decimal mark, or None if it has whole numbers only."""
        if column not in self._marks:
            mark = decimal_mark(self._matching(column, "[.,]"))
            unclear = {x: cell for x in ",." if x != mark and (cell := self._first(column, _UNCLEAR.format(x)))}
            if "." in unclear and self._grid.delimiter is None:
                # A stored number has a decimal point, but a text among it need not.
                if "," in unclear or "," in self._decimal_marks:
                    raise ambiguity(unclear.get(",", unclear["."]))
                mark = "."
            elif unclear and mark is None:
                mark = self._mark_from_outside(column, next(iter(unclear.values())))
            if grouped := unclear.get("," if mark == "." else "."):
                whole = grouped.replace(",", "").replace(".", "")
                self._note(column, grouped, f"is read as {whole}, and others like it likewise")
            if negative := self._first(column, r"^\(\d.*\)$|^\d.*-$"):
                self._note(column, negative, "is read as a negative number")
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
            self._note(column, cell, "is taken to have a decimal point")
        return "."

    def _note(self, column: int, cell: str, remark: str) -> None:
        self.notes.append(f"{self._place(column)}: {quoted(cell)} {remark}.")

    def _note_guesses(self, column: int) -> None:
        kind, sample = self._kind(column), self._sample(column)
        if kind == "number":
            with suppress(BadCell):  # Reported when the numbers are read.
                self._mark(column)
            if "date" in column_key(self.header[column]) and sample and all(map(_DAY_COUNT.fullmatch, sample)):
                self._note(column, sample[0], "looks like a spreadsheet's count of days, but is read as a number")
        elif kind == "date":
            if cell := next(filter(has_short_year, sample), None):
                self._note(column, cell, "is taken to end in a year from 1969 to 2068")
        else:
            spellings: dict[str, list[str]] = {}
            for text in dict.fromkeys(map(_text, self._cells[column].unique().to_pylist())):
                spellings.setdefault(column_key(text).rstrip("."), []).append(text)
            if alike := [" and ".join(map(quoted, texts[:3])) for texts in spellings.values() if len(texts) > 1]:
                self.notes.append(
                    f"{self._place(column)}: these look alike but count as different values: {format_names(alike, 3)}."
                )


def _numbers(cells: Any, mark: str) -> np.ndarray:
    """Arrow reads plain numbers and the usual gaps, ten times quicker than Python."""
    import pyarrow as pa
    from pyarrow import compute

    with suppress(pa.ArrowInvalid):
        plain = compute.if_else(compute.is_in(cells, pa.array(["", "NA"])), "nan", cells)
        if mark == ",":
            plain = compute.replace_substring(compute.replace_substring(plain, ".", "?"), ",", ".")
        if not np.isinf(values := plain.cast("float64").to_numpy()).any():
            return values
    return parse_numbers(cells.to_pylist(), mark)


def _text(cell: str) -> str:
    return "" if is_missing(cell) else normalise(cell)
