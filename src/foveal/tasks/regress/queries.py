"""The tables that a saved model is given, as queries or as measurements to answer from."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from foveal.config import checked
from foveal.data.io.tables import Table, read_table
from foveal.data.modalities.tables.measurements import left_out
from foveal.data.modalities.tables.points import Columns, Rows, median_spacing
from foveal.errors import DatasetError
from foveal.tasks.regress.estimator import Estimator
from foveal.text import counted, format_names

_MARGIN = 0.1  # Of the measurements' extent along an axis.
_UNLIKE = 50


def with_day_order(columns: Columns, day_first: bool | None) -> Columns:
    return columns if day_first is None else replace(columns, day_first=checked(day_first, bool, "day_first"))


def read_measurements(source: Any, columns: Columns, *, quiet: bool = False) -> tuple[Table, Rows]:
    table = read_table(source, [columns.target.name, *columns.inputs])
    rows = columns.read(table)
    if not rows.complete.any():
        raise DatasetError(f"No row of {table.name} has every coordinate and {columns.target.name!r}. Fill some in.")
    if not quiet:
        warn(*table.notes, *left_out(table, rows, columns), *_unknown_categories(table, columns))
    return table, rows


def read_queries(source: Any, columns: Columns, estimator: Estimator) -> tuple[Table, Rows]:
    table = read_table(source, columns.inputs)
    rows = columns.read(table, target=False)
    warn(*table.notes, *_unknown_categories(table, columns))
    if lines := [table.lines[index] for index in np.flatnonzero(~rows.placed)]:
        count = counted(len(lines), "row")
        warn(f"No prediction for {count} of {table.name} with an empty coordinate: line {format_names(lines)}.")
    warn_if_outside(table.name, table.lines, rows, estimator)
    return table, rows


def warn_if_outside(name: str, lines: Sequence[int], rows: Rows, estimator: Estimator) -> None:
    if outside := [lines[index] for index in np.flatnonzero(estimator.beyond(rows) > _MARGIN).tolist()]:
        warn(
            f"{name}, line {format_names(outside)}: well outside the measurements, where the mean and the standard "
            "deviation are guesses. Check the units."
        )
    columns, known = estimator.columns, estimator.context
    if columns.sphere and (wrong := np.flatnonzero(np.abs(rows.coords[:, columns.sphere.latitude]) > 90).tolist()):
        warn(f"{name}, line {format_names(lines[at] for at in wrong)}: a latitude beyond 90°. Are the columns swapped?")
    for column, own, theirs in zip(columns.features, rows.features.T, known.features.T, strict=True):
        low, high = np.fmin.reduce(theirs), np.fmax.reduce(theirs)
        if column.kind == "number" and (
            far := np.flatnonzero(abs(own - (low + high) / 2) > 1.5 * (high - low)).tolist()
        ):
            warn(
                f"{name}, line {format_names(lines[at] for at in far)}: {column.name!r} is far outside the "
                f"measurements' {low:g} to {high:g}, so the estimate is a guess. Check the units."
            )


def warn_if_unlike(context: Rows, columns: Columns) -> None:
    ratio = median_spacing(columns.in_gaps(context.coords))
    if not 1 / _UNLIKE < ratio < _UNLIKE:
        warn(f"The context's rows lie {ratio:.2g} times as far apart as those that were trained on. Check the units.")


def _unknown_categories(table: Table, columns: Columns) -> Iterable[str]:
    for column in columns.features:
        if column.kind == "text" and (new := sorted(set(table.texts(column.name)) - {"", *column.categories})):
            names = format_names(map(repr, new))
            yield f"{table.name}, column {column.name!r}: the model does not know {names}, which count as empty."


def as_columns(source: Any) -> Any:
    """A dict of single values is one row, and a list of such dicts is several."""
    if isinstance(source, list | tuple) and source and all(isinstance(row, Mapping) for row in source):
        return {name: [row.get(name) for row in source] for name in {name: None for row in source for name in row}}
    if isinstance(source, Mapping) and all(isinstance(x, str) or not isinstance(x, Iterable) for x in source.values()):
        return {name: [cell] for name, cell in source.items()}
    return source


def warn(*notes: str) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=6)
