"""Choose the reader for a table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from foveal.data.io.bulk import without_collection
from foveal.data.io.tables.body import drop_repeats, fit_rows, take_header, trim_ends
from foveal.data.io.tables.delimited import read_delimited, top_of_delimited
from foveal.data.io.tables.formats import not_read, stored_grid
from foveal.data.io.tables.grid import Grid
from foveal.data.io.tables.header import find_header
from foveal.data.io.tables.memory import read_memory
from foveal.data.io.tables.table import Table


@without_collection()
def read_table(source: Any, wanted: Sequence[str]) -> Table:
    """Read a table that must have the columns `wanted`.

    Args:
        source: A path, a pandas DataFrame, or a mapping from column names to sequences.
        wanted: Besides being checked, these names single out the header row, the delimiter and the worksheet.
    """
    is_path = isinstance(source, str | os.PathLike)
    return Table(_read_file(Path(source), wanted) if is_path else read_memory(source), wanted)


def top_rows(path: Path, wanted: Sequence[str]) -> list[list[str]]:
    """A file's header and the first rows under it, to learn its columns by. It need not have all the names `wanted`."""
    rows = (stored_grid(path, wanted, top=True) or top_of_delimited(path, wanted)).rows
    return rows[find_header(rows, wanted)[0] :] if rows else []


def _read_file(path: Path, wanted: Sequence[str]) -> Grid:
    if path.suffix.lower() in (".json", ".jsonl"):
        raise not_read(path)
    if (grid := stored_grid(path, wanted)) is None:
        return read_delimited(path, wanted)
    drop_repeats(grid, wanted, take_header(grid, wanted))
    trim_ends(grid, wanted)
    fit_rows(grid)
    return grid
