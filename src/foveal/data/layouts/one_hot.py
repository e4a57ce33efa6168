"""Labels that are written as a column of 0 and 1 for each class."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, islice, starmap, zip_longest

import numpy as np

from foveal.data.dataset import joined
from foveal.data.io.delimited import Row
from foveal.data.io.tables.grid import PREVIEW_ROWS, Grid
from foveal.data.layouts.common import as_whole
from foveal.data.split_names import splits_in
from foveal.errors import DatasetError
from foveal.text import format_names

_MARKS = {**dict.fromkeys(("1", "true", "yes", "x"), 1), **dict.fromkeys(("0", "false", "no", ""), 0)}
_DUMMY_PREFIX = re.compile(r"(?i)^(?:label|class|category|target)_(?=\D)")  # As pandas' get_dummies names columns.


def to_marks(cells: Sequence[str]) -> np.ndarray | None:
    """As 0 and 1, if that is what all the cells mean."""
    marks = {}
    for cell in set(cells):
        if (mark := _MARKS.get(as_whole(cell).lower())) is None:
            return None
        marks[cell] = mark
    return np.array([marks[cell] for cell in cells], np.int8) if any(marks) else None


def exclusive_columns(marks: Mapping[int, np.ndarray]) -> list[int]:
    """The most neighbours that mark each row once, since other columns may be of 0 and 1 too."""
    if (count := len(marks)) < 2:
        return []
    totals = np.cumsum([0 * next(iter(marks.values())), *marks.values()], 0)
    runs = (slice(start, start + size) for size in range(count, count // 2, -1) for start in range(count - size + 1))
    return next((list(marks)[run] for run in runs if (totals[run.stop] - totals[run.start] == 1).all()), [])


def class_names(header: Sequence[str], columns: Sequence[int]) -> dict[int, str]:
    """By column. is_train and is_test are no classes."""
    names = {column: _DUMMY_PREFIX.sub("", header[column]) for column in columns}
    return {} if all(map(splits_in, names.values())) else names


def as_one_label(table: Grid, rows: Iterable[Row], *, several: bool = False) -> Iterator[Row]:
    """If the table has a column for each class, the column "label" takes their place in its header and rows.

    With `several`, the columns of 0 and 1 can be nothing but classes, and so a row may mark any number of them.
    """
    rows, header = iter(rows), table.header
    top = list(islice(rows, PREVIEW_ROWS))
    columns = zip(header, zip_longest(*(cells for _, cells in top), fillvalue=""), strict=False)
    marks = {at: own for at, (name, cells) in enumerate(columns) if name and (own := to_marks(cells)) is not None}
    several = several and len(marks) > 1 and not exclusive_columns(marks)
    if not (classes := class_names(header, list(marks) if several else exclusive_columns(marks))):
        return chain(top, rows)
    first, last = min(classes), max(classes)

    def merged(cells: list[str], label: str) -> list[str]:
        return [label if at in classes else x for at, x in enumerate(cells) if at not in classes or at == first]

    def labelled(line: int, cells: list[str]) -> Row:
        cells = cells + [""] * (last + 1 - len(cells))
        own = to_marks([cells[column] for column in classes]) if any(cells[x] for x in classes) else np.zeros(0)
        if several and own is not None:
            return line, merged(cells, joined(compress(classes.values(), own)))
        if own is None or own.sum() > 1:
            raise DatasetError(f"{table.place(line)} does not mark just one class with a 1. Correct it, or remove it.")
        return line, merged(cells, "".join(compress(classes.values(), own)))

    table.header = merged(header, "label")
    table.notes.append(f"Took the classes from the one-hot columns of {table.name}: {format_names(classes.values())}.")
    return starmap(labelled, chain(top, rows))
