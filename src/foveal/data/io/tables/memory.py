"""Tables that are already in memory."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from foveal.data.io.tables.grid import Grid, as_text, check_size, is_typed
from foveal.errors import DatasetError
from foveal.text import counted

_NAME = "the table"


def read_memory(source: Any) -> Grid:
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
