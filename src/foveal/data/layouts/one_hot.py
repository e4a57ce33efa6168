"""Labels that are written as a column of 0 and 1 for each class."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from foveal.data.layouts.common import as_whole
from foveal.data.split_names import splits_in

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
