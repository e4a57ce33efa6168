"""The one reader of tables: delimited text, workbooks, Parquet and columns in memory.

`open_table` finds the format, the delimiter and the header. `data_rows` leaves out what is no data, and `Table` holds
the rest by column.
"""

import os
import re
import statistics
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.data.io.bulk import without_collection
from foveal.data.io.delimited import (
    DELIMITERS,
    ONE_COLUMN,
    PREVIEW_CHARACTERS,
    QUOTED,
    first_rows,
    is_quoted,
    parse_rows,
    strip_sep_line,
    until_error,
)
from foveal.data.io.tables.grid import (
    PREVIEW_ROWS,
    Grid,
    as_text,
    check_size,
    check_text_size,
    filled,
    find_header,
    stored_rows,
    usual_width,
)
from foveal.data.io.tables.numbers import looks_numeric
from foveal.data.io.tables.parquet import read_parquet
from foveal.data.io.tables.table import Table
from foveal.data.io.tables.workbook import read_workbook
from foveal.data.io.text import read_head, read_start, read_text
from foveal.errors import DatasetError
from foveal.text import counted, printable, quoted

_NAME = "the table"


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    start: bytes  # Of every such file. The contents decide, since many programs export text under the name .xls.
    read: Callable[[Path, Sequence[str], bool], Grid]
    """From a path, the likely names of columns, and whether the first rows will do."""


FORMATS = (
    Format((".xlsx", ".xlsm", ".ods"), b"PK\x03\x04", read_workbook),
    Format((".xls",), b"\xd0\xcf\x11\xe0", read_workbook),
    Format((".parquet", ".pq"), b"PAR1", read_parquet),
)

BINARY_SUFFIXES = tuple(suffix for each in FORMATS for suffix in each.suffixes)
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", *BINARY_SUFFIXES)

_ARCHIVES = (".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".zst", ".7z")
_FOREIGN = (
    *(".numbers", ".xlsb", ".arrow", ".feather", ".pkl", ".pickle", ".pdf", ".docx"),
    *(".json", ".jsonl", ".geojson", ".shp", ".dbf", ".gpkg"),
)


@without_collection()
def read_table(source: Any, wanted: Sequence[str]) -> Table:
    """Read a table that must have the columns `wanted`.

    Args:
        source: A path, a pandas DataFrame, or a mapping from column names to sequences.
        wanted: Besides being checked, these names single out the header row, the delimiter and the worksheet.
    """
    is_path = isinstance(source, str | os.PathLike)
    return Table(open_table(Path(source), wanted) if is_path else _from_memory(source), wanted)


def open_table(path: Path, wanted: Sequence[str], *, literal: bool = False, top: bool = False) -> Grid:
    """A file's header, and the rows under it as they are written. It need not have all the names `wanted`.

    Args:
        literal: For cells of prose, which spaces never separate, and whose quotes may be part of it.
        top: Only the first rows are wanted, as far as they can be read.
    """
    name, suffix, start = printable(path), path.suffix.lower(), read_start(path, 16)
    if suffix in _ARCHIVES:
        raise DatasetError(f"{name} is compressed, or an archive. Unpack it, and give what is inside.")
    if suffix in _FOREIGN and suffix not in TABLE_SUFFIXES:
        raise DatasetError(f"{name}: {path.suffix} files cannot be read. Save the table as .csv, .xlsx or .parquet.")
    binary = next((each for each in FORMATS if start.startswith(each.start)), None)
    if binary and not re.match(rb"PAR1[ -~\t\r\n]{4}", start):  # A header may start with this name.
        grid = binary.read(path, wanted, top)
    else:
        grid = _from_text(name, read_head(path, PREVIEW_CHARACTERS) if top else read_text(path), wanted, literal)
    if top:
        grid.rows = list(islice(until_error(grid.rows), PREVIEW_ROWS))
    if not grid.header:
        _take_header(grid, wanted)
    return grid


def _take_header(grid: Grid, wanted: Sequence[str]) -> None:
    rows = iter(grid.rows)
    top = list(islice(rows, PREVIEW_ROWS))
    if not (written := [row for row in top if any(row[1])]):
        raise DatasetError(f"{grid.name} is empty. Give a table with a header and rows.")
    index, _ = find_header([cells for _, cells in written], wanted)
    start, grid.header = written[index]
    if grid.delimiter == " " and grid.header[0] == "#" and any(grid.header[1:]):  # As NumPy starts a header.
        grid.header = grid.header[1:]
    grid.titles, grid.rows = [cells for _, cells in written[:index]], chain((x for x in top if x[0] > start), rows)
    if index:
        sample = quoted(" ".join(filled(grid.titles[0])))
        grid.notes.append(f"Left out {counted(index, grid.unit)} above the header of {grid.name}: {sample}.")


def _from_text(name: str, text: str, wanted: Sequence[str], literal: bool) -> Grid:
    text, stated = strip_sep_line(text)
    start = text[: PREVIEW_CHARACTERS if literal else 2**18]
    marks = stated or (DELIMITERS.strip(" ") if literal else DELIMITERS)
    fits = {mark: _fit(start, mark, wanted) for mark in marks if mark in start or mark == marks[0]}
    delimiter = max(fits, key=fits.__getitem__)
    check_text_size(name, text, delimiter, fits[delimiter][-1])
    if literal and fits[delimiter][-1] == 1:
        text, delimiter = text.rstrip(), ONE_COLUMN
    grid = Grid(name, [], delimiter, starts_quoted=text[-(2**18) :].rstrip().rpartition("\n")[2].startswith('"'))
    as_written = literal and delimiter == "\t" and _has_no_markup(text, fits[delimiter][-1])
    if as_written:
        grid.notes.append(f"The quotes in {name} are taken as part of its texts, and each line as a row.")
    grid.rows = parse_rows(name, text, delimiter, quotes=not as_written)
    return grid


def _fit(text: str, delimiter: str, wanted: Sequence[str]) -> tuple[int, bool, float, int]:
    """How well a delimiter sets the wanted names apart and keeps the rows even, and then the width of the header.

    A sniffer knows no names, and so is misled by titles, prose, decimal commas and single columns.
    """
    if not (rows := [cells for _, cells in first_rows(text, delimiter, PREVIEW_ROWS)]):
        return 0, False, 0, 1
    index, matches = find_header(rows, wanted)
    width, body = len(rows[index]), rows[index:]
    divides = width > 1 and usual_width(body) > 1
    even = sum(len(cells) == width > 1 for cells in body) / len(rows)
    if delimiter == " ":  # Spaces also occur inside cells and titles, so they are the last resort.
        return (matches, False, even, width) if divides else (0, False, 0, 1)
    return matches, divides, even, width


def _has_no_markup(text: str, width: int) -> bool:
    """In a TSV such as GLUE's, quotes are part of the texts. Read as markup, one that opens a text swallows rows."""

    def uneven(*, quotes: bool) -> int:
        return sum(len(cells) != width for _, cells in until_error(parse_rows("", text, "\t", quotes=quotes)))

    cells = (found[0] for found in re.finditer(rf" *+{QUOTED} *+(?![^\t\n])|[^\t\n]+", text) if '"' in found[0])
    strays = (not is_quoted(cell) or ("\n" in cell and '""' not in cell.strip()[1:-1]) for cell in cells)
    return '"' in text and any(strays) and uneven(quotes=False) <= uneven(quotes=True)


def numeric_delimiter(text: str) -> str:
    """For rows of numbers that may have no header: the delimiter that leaves fewest cells that are no number."""

    def fit(delimiter: str) -> float:
        rows = [cells[:50] for _, cells in first_rows(text[: 2**16], delimiter, 60)[-20:] if len(cells) > 1]
        fractions = [sum(map(looks_numeric, cells)) / len(filled(cells) or cells) for cells in rows]
        return statistics.median_high([fraction for fraction in fractions if fraction] or [0])

    return max((mark for mark in DELIMITERS if mark == " " or mark in text[: 2**16]), key=fit)


def _from_memory(source: Any) -> Grid:
    """Read a mapping of columns, or a DataFrame, whose index counts as a column if it has a name."""
    if isinstance(source, Mapping):
        columns = list(source.items())
    elif hasattr(source, "iloc") and hasattr(source, "columns"):
        levels = [name for name in source.index.names if name is not None and name not in source.columns]
        columns = [*((name, source.index.get_level_values(name)) for name in levels), *source.items()]
    else:
        raise DatasetError(
            f"A table cannot be read from a {type(source).__name__}. "
            "Give a path, a pandas DataFrame, or a dict from column names to values."
        )
    flat = all(_is_flat(values) for _, values in columns)
    if not flat or len({len(values) for _, values in columns}) != 1:
        raise DatasetError("The table's columns are not flat sequences of one length. Give one value for each row.")
    check_size(_NAME, rows=len(columns[0][1]), columns=len(columns))
    rows = stored_rows(zip(*(_plain(values) for _, values in columns), strict=True))
    return Grid(_NAME, rows, header=[as_text(name) for name, _ in columns], is_clean=True)


def _is_flat(values: Any) -> bool:
    is_sequence = isinstance(values, Collection) and not isinstance(values, str | bytes | Mapping | set)
    return is_sequence and getattr(values, "ndim", 1) == 1


def _plain(values: Any) -> Collection[Any]:
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # tolist would turn nanoseconds into integers.
        values = np.datetime_as_string(values)
    return values.tolist() if hasattr(values, "tolist") else values
