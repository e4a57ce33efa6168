"""What the pictures of a table's model show."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial import KDTree

from foveal.data.modalities.tables.points import Rows
from foveal.errors import ModelError
from foveal.models.neighbours import TableNeighbours
from foveal.report.scatter import Coordinate, PredictionGrid, TreePath
from foveal.tasks.regress.estimator import Estimates, Estimator

_GRID_SIDE, _LINE_POINTS = 120, 600  # Along a side of a map, and along one coordinate.


def _axes(estimator: Estimator) -> tuple[list[Coordinate], list[Coordinate]]:
    """The coordinates to draw, and the others: a plane of numbers if there is one, or else time across."""
    axes = [Coordinate(index, c.name, c.kind == "date", c.scale) for index, c in enumerate(estimator.columns.coords)]
    planar = sum(not axis.dates for axis in axes) > 1
    axes.sort(key=lambda axis: axis.dates == planar)
    return axes[:2], axes[2:]


def prediction_grid(estimator: Estimator, held_out: Rows, estimates: Estimates, lines: Sequence[int]) -> PredictionGrid:
    """On the grid, any further coordinate is at its median, and the features are those of the nearest row."""
    context, (axes, hidden) = estimator.context, _axes(estimator)
    shown, scales = [axis.column for axis in axes], np.array([axis.scale for axis in axes])
    low, high = context.coords.min(0)[shown], context.coords.max(0)[shown]
    margin = np.where(high > low, (high - low) * 0.03, scales / 2)
    ticks = list(np.linspace(low - margin, high + margin, _GRID_SIDE if len(axes) > 1 else _LINE_POINTS).T)
    places = np.stack(np.meshgrid(*ticks), -1).reshape(-1, len(axes))
    middle = np.quantile(context.coords, 0.5, axis=0, method="lower")
    apart = sum((np.abs(context.coords[:, a.column] - middle[a.column]) / a.scale for a in hidden), 0 * context.values)
    context = context.take(apart <= np.quantile(apart, min(1, max(0.02, 20 / len(apart)))))
    coords = np.tile(middle, (len(places), 1))
    coords[:, shown] = places
    nearest = KDTree(context.coords[:, shown] / scales).query(places / scales)[1]
    grid = estimator(Rows(coords, context.features[nearest], np.full(len(places), np.nan)))
    return PredictionGrid(
        target=estimator.columns.target.name,
        axes=axes,
        ticks=ticks,
        grid=np.stack(grid).reshape(2, *(len(each) for each in ticks[::-1])),
        context=np.column_stack([context.coords[:, shown], context.values]),
        held_out=np.column_stack([held_out.coords[:, shown], held_out.values, *estimates]),
        lines=lines,
        hidden=[(axis, middle[axis.column]) for axis in hidden],
        featured=bool(estimator.columns.features),
    )


@torch.inference_mode()
def tree_path(estimator: Estimator, query: Rows) -> TreePath:
    model, memory, context = estimator.model, estimator.memories[0], estimator.context
    is_baseline = isinstance(model, TableNeighbours)
    if not (is_baseline or model.uses_tree):
        raise ModelError("This model reads no tree, so a query takes no path. Explain a retreever.")
    points, (axes, hidden) = estimator.encode(query), _axes(estimator)
    shown = [axis.column for axis in axes]
    weights = model.attention(points, memory).float().cpu().numpy()
    return TreePath(
        target=estimator.columns.target.name,
        axes=axes,
        context=np.column_stack([context.coords[:, shown], context.values]),
        query=np.array([*query.coords[0, shown], *(x[0] for x in estimator(query))]),
        depths=(weights > 0).astype(int) if is_baseline else model.depths(points, memory).cpu().numpy(),
        weights=weights,
        most_read=int(np.count_nonzero(weights)) if is_baseline else memory.tokens_read,
        trees=0 if is_baseline else len(estimator.memories),
        hidden=hidden,
    )
