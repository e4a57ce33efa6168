"""Read a table from delimited text, a workbook, Parquet or columns in memory."""

import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.data.io.bulk import without_collection
from foveal.data.io.delimited import DELIMITERS, Row, first_rows, parse_rows, strip_sep_line
from foveal.data.io.tables.body import drop_repeats, fit_rows, take_header, trim_ends
from foveal.data.io.tables.grid import (
    PREVIEW_ROWS,
    Grid,
    as_text,
    check_cells,
    check_size,
    find_header,
    is_typed,
    read_rows_text,
    usual_width,
)
from foveal.data.io.tables.numbers import looks_numeric
from foveal.data.io.tables.parquet import read_parquet
from foveal.data.io.tables.table import Table
from foveal.data.io.tables.workbook import read_workbook
from foveal.data.io.text import read_head, read_start
from foveal.errors import DatasetError
from foveal.text import counted, printable

_PREVIEW_CHARACTERS = 2**18
_NAME = "the table"


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    start: bytes  # Of every such file. The contents decide, since many programs export text under the name .xls.
    read: Callable[[Path, Sequence[str], bool], Grid]
    """From a path, the likely names of columns, and whether the first rows will do. The header is one of the rows."""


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
    *(".geojson", ".shp", ".dbf", ".gpkg"),
)


def read_binary_table(path: Path, wanted: Sequence[str], *, top: bool = False) -> Grid | None:
    """The cells of a file in one of `FORMATS`, or None if it may be text."""
    name, suffix, start = printable(path), path.suffix.lower(), read_start(path, 16)
    if suffix in _ARCHIVES:
        raise DatasetError(f"{name} is compressed, or an archive. Unpack it, and give what is inside.")
    if suffix in _FOREIGN and suffix not in TABLE_SUFFIXES:
        raise _unsupported(path)
    if re.match(rb"PAR1[ -~\t\r\n]{4}", start):  # A header that starts with this name.
        return None
    return next((each.read(path, wanted, top) for each in FORMATS if start.startswith(each.start)), None)


def _unsupported(path: Path) -> DatasetError:
    return DatasetError(f"{path}: {path.suffix} files cannot be read. Save the table as .csv, .xlsx or .parquet.")


@without_collection()
def read_table(source: Any, wanted: Sequence[str]) -> Table:
    """Read a table that must have the columns `wanted`.

    Args:
        source: A path, a pandas DataFrame, or a mapping from column names to sequences.
        wanted: Besides being checked, these names single out the header row, the delimiter and the worksheet.
    """
    is_path = isinstance(source, str | os.PathLike)
    return Table(_read_file(Path(source), wanted) if is_path else _read_memory(source), wanted)


def preview_table(path: Path, wanted: Sequence[str]) -> list[list[str]]:
    """A file's header and the first rows under it, to learn its columns by. It need not have all the names `wanted`."""
    rows = (read_binary_table(path, wanted, top=True) or _preview_delimited(path, wanted)).rows
    return rows[find_header(rows, wanted)[0] :] if rows else []


def _read_file(path: Path, wanted: Sequence[str]) -> Grid:
    if path.suffix.lower() in (".json", ".jsonl"):
        raise _unsupported(path)
    if (grid := read_binary_table(path, wanted)) is None:
        return _read_delimited(path, wanted)
    drop_repeats(grid, wanted, take_header(grid, wanted))
    trim_ends(grid, wanted)
    fit_rows(grid)
    return grid


def _read_delimited(path: Path, wanted: Sequence[str]) -> Grid:
    name = printable(path)
    text, stated = strip_sep_line(read_rows_text(path, quotes=True))
    top = text[:_PREVIEW_CHARACTERS]
    delimiter = stated or max(DELIMITERS, key=lambda mark: _fit(first_rows(top, mark, PREVIEW_ROWS), mark, wanted))
    check_cells(name, text, delimiter)
    grid = Grid(name, [], [], delimiter)
    for line, row in parse_rows(name, text, delimiter):
        grid.lines.append(line)
        grid.rows.append(row)
    titles = take_header(grid, wanted)
    if '"' in text:
        _check_quotes(grid, delimiter)
    drop_repeats(grid, wanted, titles)
    if _has_row_names(grid, text):
        grid.header.insert(0, "")
        grid.notes.append(
            f"{name} has one more cell in each row than in its header. The first is taken for a row name."
        )
    trim_ends(grid, wanted)
    fit_rows(grid)
    return grid


def _preview_delimited(path: Path, wanted: Sequence[str]) -> Grid:
    """The first rows, with the header among them."""
    text, stated = strip_sep_line(read_head(path, _PREVIEW_CHARACTERS))
    readings = {mark: first_rows(text, mark, PREVIEW_ROWS) for mark in stated or DELIMITERS}
    # The names are only likely ones, which the words of a title may be too.
    dividing = [mark for mark, rows in readings.items() if rows and usual_width([row for _, row in rows]) > 1]
    delimiter = max(dividing or readings, key=lambda mark: _fit(readings[mark], mark, wanted))
    rows = readings[delimiter]
    return Grid(printable(path), [cells for _, cells in rows], [line for line, _ in rows], delimiter)


def _fit(top: list[Row], delimiter: str, wanted: Sequence[str]) -> tuple[int, bool, bool]:
    """How well a delimiter sets the wanted names apart. Spaces also occur inside cells, so they are the last resort."""
    if not (rows := [row for _, row in top]):
        return 0, False, False
    index, matches = find_header(rows, wanted)
    named, width = len(rows[index]), usual_width(rows)
    divides = named > 1 and width > 1
    return matches, divides and delimiter != " ", divides and abs(named - width) <= 1


def _check_quotes(grid: Grid, delimiter: str) -> None:
    """A cell may hold line breaks, but one that holds a row's worth of cells, with numbers, has swallowed that row."""
    for index, row in enumerate(grid.rows):
        if index + 1 < len(grid.rows) and grid.lines[index + 1] == grid.lines[index] + 1:
            continue
        for cell in row:
            if "\n" in cell and cell.count(delimiter) >= len(grid.header) - 1:
                later = cell.partition("\n")[2].replace("\n", delimiter).split(delimiter)
                if any(looks_numeric(part.strip()) for part in later):
                    raise DatasetError(f"{grid.place(index)}: a quote is left open. Close it, or remove it.")


def _has_row_names(grid: Grid, text: str) -> bool:
    """R's write.table starts each row with a name, quoted or counting from 1, that has no cell in the header."""
    rows = grid.rows
    if any(len(row) != len(grid.header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    names = [row[0] for row in rows]
    if text.split("\n", grid.lines[0])[grid.lines[0] - 1].startswith('"'):
        return len(set(names)) == len(names)
    # Between commas, the extra cell may as well come from a decimal comma.
    return grid.delimiter != "," and names == [str(count + 1) for count in range(len(names))]


def _read_memory(source: Any) -> Grid:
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
    if not columns:
        raise DatasetError("The table has no columns. Give one sequence of values for each.")
    first, leading = columns[0]
    for name, values in columns:
        if isinstance(values, str | bytes | Mapping | set) or not _is_flat(values):
            raise DatasetError(f"The table's column {name!r} is not a flat sequence. Give one value for each row.")
        if len(values) != len(leading):
            raise DatasetError(
                f"The table's column {name!r} has {counted(len(values), 'value')}, but {first!r} has "
                f"{len(leading):,}. Give one value for each row."
            )
    check_size(_NAME, rows=len(leading), columns=len(columns))
    stored = [_plain(values) for _, values in columns]
    rows = list(map(list, zip(*(map(as_text, values) for values in stored), strict=True)))
    lines = [line for line, row in enumerate(rows, 1) if any(row)]
    grid = Grid(_NAME, list(filter(any, rows)), lines, header=[as_text(name) for name, _ in columns])
    grid.typed = {column for column, values in enumerate(stored) if any(map(is_typed, values))}
    if len(lines) < len(rows):
        grid.notes.append(f"Left out {counted(len(rows) - len(lines), 'empty row')} of {_NAME}.")
    return grid


def _is_flat(values: Any) -> bool:
    return isinstance(values, Collection) and getattr(values, "ndim", 1) == 1


def _plain(values: Any) -> Collection[Any]:
    if isinstance(values, np.ndarray) and values.dtype.kind == "M":  # tolist would turn nanoseconds into integers.
        values = np.datetime_as_string(values)
    return values.tolist() if hasattr(values, "tolist") else values
