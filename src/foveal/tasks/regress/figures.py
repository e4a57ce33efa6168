"""What the pictures of a table's model show."""

import math

import numpy as np
import torch
from torch import Tensor

from foveal.data.modalities.tables.gaps import search_tree
from foveal.data.modalities.tables.points import Rows, unwrapped
from foveal.errors import ModelError
from foveal.models.kriging import Kriging
from foveal.models.kriging.tree import Tree
from foveal.models.neighbours import TableNeighbours
from foveal.report.scatter import Coordinate, PredictionGrid, TreePath
from foveal.tasks.regress.estimates import Estimates
from foveal.tasks.regress.estimator import Estimator
from foveal.tasks.regress.maps import plane
from foveal.types import Points

_GRID_SIDES, _LINE_POINTS = (60, 240), 600  # Along a side of a map, by the number of rows; and along one coordinate.


def _axes(estimator: Estimator) -> tuple[list[Coordinate], list[Coordinate]]:
    """The coordinates to draw, and the others: a plane of numbers if there is one, or else time across."""
    axes = [Coordinate(index, c.name, c.kind == "date", c.scale) for index, c in enumerate(estimator.columns.coords)]
    across = plane(estimator.columns, estimator.context.coords)
    axes.sort(key=lambda axis: [*across, axis.column].index(axis.column) if across[1:] else not axis.dates)
    return axes[:2], axes[2:]


def prediction_grid(estimator: Estimator, held_out: Rows, estimates: Estimates, lines: np.ndarray) -> PredictionGrid:
    """On the grid, any further coordinate is at its median, and the features are those of the nearest row."""
    context, (axes, hidden), count = estimator.context, _axes(estimator), len(estimator.context.values)
    coords = unwrapped(np.concatenate([context.coords, held_out.coords]), estimator.columns.sphere)
    context, held_out = context._replace(coords=coords[:count]), held_out._replace(coords=coords[count:])
    side = int(np.clip(25 * count**0.2, *_GRID_SIDES))
    shown, scales = [axis.column for axis in axes], np.array([axis.scale for axis in axes])
    low, high = coords.min(0)[shown], coords.max(0)[shown]
    margin = np.where(high > low, (high - low) * 0.03, scales / 2)
    ticks = list(np.linspace(low - margin, high + margin, side if len(axes) > 1 else _LINE_POINTS).T)
    places = np.stack(np.meshgrid(*ticks), -1).reshape(-1, len(axes))
    middle = np.quantile(context.coords, 0.5, axis=0, method="lower")
    apart = sum((np.abs(context.coords[:, a.column] - middle[a.column]) / a.scale for a in hidden), 0 * context.values)
    context = context.take(apart <= np.quantile(apart, min(1, max(0.02, 20 / len(apart)))))
    coords = np.tile(middle, (len(places), 1))
    coords[:, shown] = places
    nearest = search_tree(context.coords[:, shown] / scales).query(places / scales)[1]
    grid = estimator(Rows(coords, context.features[nearest], np.full(len(places), np.nan)))
    z = estimates.z(held_out.values)
    return PredictionGrid(
        target=estimator.columns.target.name,
        axes=axes,
        ticks=ticks,
        grid=grid.figures().reshape(4, *(len(each) for each in ticks[::-1])),
        context=np.column_stack([context.coords[:, shown], context.values]),
        held_out=np.column_stack([held_out.coords[:, shown], held_out.values, *estimates.figures()[:2], z]),
        lines=lines,
        hidden=[(axis, middle[axis.column]) for axis in hidden],
        featured=bool(estimator.columns.features),
    )


@torch.inference_mode()
def tree_path(estimator: Estimator, query: Rows) -> TreePath:
    model, memory, context = estimator.model, estimator.memories[0], estimator.context
    points, (axes, hidden) = estimator.encode(query), _axes(estimator)
    if isinstance(model, Kriging):
        weights, depths, count = _kriged(model, memory, points)
        method = f"The query reads {count} nodes of a tree.\nIt reads the blue rows more finely than the grey ones."
    elif isinstance(model, TableNeighbours):
        depths = ((weights := model.attention(points, memory)) > 0).long()
        method = "The model is nearest neighbours.\nIt takes a weighted mean of the blue rows."
    elif model.uses_tree:
        weights, depths = model.attention(points, memory), model.depths(points, memory)
        method = (
            f"The query reads at most {memory.tokens_read} nodes of this tree, the first of {len(estimator.memories)}."
            "\nIt opens the blue rows, and reads the grey ones as summaries."
        )
    else:
        raise ModelError("This model reads no tree, so a query takes no path. Explain kriging or a retreever.")
    shown = [axis.column for axis in axes]
    return TreePath(
        target=estimator.columns.target.name,
        axes=axes,
        context=np.column_stack([context.coords[:, shown], context.values]),
        query=np.array([*query.coords[0, shown], *estimator(query).figures()[:2, 0]]),
        depths=depths.cpu().numpy(),
        weights=weights.float().cpu().numpy(),
        method=method,
        hidden=hidden,
    )


def _kriged(model: Kriging, tree: Tree, query: Points) -> tuple[Tensor, Tensor, int]:
    """Each row's share of the absolute weights, how finely it is read, and the number of nodes."""
    found, nodes = model.find(tree, model.places(query))
    shares = model(nodes, query.features[0]).weights[0].abs()
    weights, depths = torch.zeros(len(tree.leaves)), torch.zeros(len(tree.leaves), dtype=torch.long)
    spans = tree.geometry.spans[found[0]]
    starts, counts = spans[:, 0].tolist(), spans.diff()[:, 0].tolist()
    levels = [math.ceil(math.log(count, 4) - 1e-9) if count else 0 for count in counts]
    for start, count, level, share in zip(starts, counts, levels, (shares / shares.sum()).tolist(), strict=True):
        weights[start : start + count], depths[start : start + count] = share / max(count, 1), max(levels) + 1 - level
    return weights[tree.leaves.cpu()], depths[tree.leaves.cpu()], sum(map(bool, counts))
