"""A header and rows of cells, whichever format they came from."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from foveal.data.io.syntax.rows import Row
from foveal.data.io.tables.grid import check_size, filled
from foveal.data.io.tables.header import find_header, key
from foveal.data.layouts.texts.columns import Wanted
from foveal.errors import DatasetError
from foveal.text import counted, format_names, quoted

PROBE_ROWS = 50
PROBE_BYTES = 2**21
NESTED = "\0nested"  # The cell for a list or object in JSON, which is an error only in a column that is read.


@dataclass
class Sheet:
    name: str
    layout: str
    header: list[str]
    rows: Iterable[Row]  # To be read once, since the largest files are streamed.
    notes: list[str] = field(default_factory=list)
    uncalculated: set[tuple[int, int]] = field(default_factory=set)  # Line and column of formulas with no result.
    delimiter: str | None = None
    unit: str = "line"  # What the rows' numbers count.


def header_index(rows: Sequence[Row], wanted: Wanted) -> tuple[int, int]:
    """Which of the first rows is the header, and how many likely names it has."""
    top = [[cell[:200] for cell in cells] for _, cells in rows[:PROBE_ROWS]]
    index, matches = find_header(top, wanted.likely)
    if matches < 2 and not set(map(key, wanted.names)) & set(map(key, top[index])):
        # One usual name may as well be a label, such as "review".
        index, _ = find_header(top, [])
        matches = find_header([top[index]], wanted.likely)[1]
    return index, matches


def under_header(name: str, layout: str, rows: Iterable[Row], wanted: Wanted) -> Sheet:
    rows = iter(rows)
    first = list(islice(rows, 1000))
    top = [row for row in first if any(row[1])]
    if not top:
        raise DatasetError(f"{name} is empty. Give a table with a header and rows.")
    index, _ = header_index(top, wanted)
    start, header = top[index]
    sheet = Sheet(name, layout, header, [])
    if index:
        sample = quoted(" ".join(filled(top[0][1])))
        sheet.notes.append(f"Left out {counted(index, 'line')} above the header of {name}: {sample}.")
    sheet.rows = fitted(sheet, _without_empty_end(chain((row for row in first if row[0] > start), rows)))
    return sheet


def _without_empty_end(rows: Iterable[Row]) -> Iterator[Row]:
    empty: list[int] = []
    for row in rows:
        if not any(row[1]):
            empty.append(row[0])
            continue
        if empty:
            yield from ((line, [""]) for line in empty)
            empty = []
        yield row


def fitted(sheet: Sheet, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows that hold data, each at least as long as the header. With one column, an empty row is an empty text."""
    header = sheet.header
    width = max(column for column, cell in enumerate(header) if cell) + 1
    short, repeats = [], []
    for count, (line, cells) in enumerate(rows, 1):
        if count % 1024 == 1:
            check_size(sheet.name, rows=count, columns=width)
        if width > 1 and not any(cells):
            continue
        if width > 1 and cells[:width] == header[:width]:
            repeats.append(line)
            continue
        if any(cells[width:]):
            raise DatasetError(
                f"{sheet.name}, line {line} has {len(cells)} cells, but the header names {width}. Put quotes around "
                "a text that holds the separator, and double the quotes inside it."
            )
        if len(cells) < width:
            short.append(line)
        yield line, cells + [""] * (len(header) - len(cells))
    if repeats:
        sheet.notes.append(f"Left out the repeated header of {sheet.name}, on line {format_names(repeats)}.")
    if short:
        sheet.notes.append(
            f"{sheet.name} has fewer cells than columns on line {format_names(short)}. The last columns count "
            "as empty. "
            "A text with a line break needs quotes around it."
        )
