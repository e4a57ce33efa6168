"""Nearest neighbours on the coordinates: the plain method that a table's model has to beat."""

from collections.abc import Iterable
from itertools import product

import numpy as np
from scipy.spatial import KDTree

from foveal.data.modalities.tables.measurements import Measurements
from foveal.data.modalities.tables.points import Rows

_COUNTS, _POWERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), (0, 1, 2)


def neighbour_errors(data: Measurements) -> dict[str, float]:
    """The RMSE by split. Validation chooses how many neighbours count, and how their weight falls with distance."""
    unit = np.array([column.scale for column in data.columns.coords]) * data.columns.gap

    def errors(context: Rows, queries: Rows, settings: Iterable[tuple[int, int]]) -> dict[tuple[int, int], float]:
        ranks = range(1, min(_COUNTS[-1], len(context.values)) + 1)
        distances, indices = KDTree(context.coords / unit).query(queries.coords / unit, ranks)
        found = {}
        for count, power in settings:
            means = np.average(context.values[indices[:, :count]], 1, (distances[:, :count] + 0.5) ** -power)
            found[count, power] = float(np.sqrt(np.square(means - queries.values).mean()))
        return found

    tried = errors(data.split("train"), data.split("val"), product(_COUNTS, _POWERS))
    best = min(tried, key=tried.__getitem__)
    if "test" not in data.splits:
        return {"val": tried[best]}
    return {"val": tried[best], "test": errors(data.split("train", "val"), data.split("test"), [best])[best]}
