"""The graph of a table's model. It holds the built context, and works in the table's own units."""

import math
from dataclasses import asdict
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from foveal.data.modalities.tables.points import OCTAVES, RADIUS, Columns, Scaling, Sphere
from foveal.errors import ConfigError
from foveal.exporters import queries
from foveal.exporters.graph import Graph
from foveal.models.kriging import Kriging
from foveal.models.kriging import tree as kriging_trees
from foveal.models.neighbours import TableNeighbours
from foveal.models.regressor import SpatialRegressor
from foveal.nn.tree_memory import TreeMemory
from foveal.ops.kriging.reference import Geometry
from foveal.ops.tree.reference import Tree
from foveal.tasks.regress.estimates import NAMES, Units
from foveal.tasks.regress.estimator import FULL_EXTRAPOLATION, Estimator
from foveal.types import Points

_NOTES = {
    "coords": "A column for each of `coords`, in the table's units. A date is in seconds since 1970.",
    "features": (
        "A column for each of `features`. A date is in seconds since 1970, and a text is its place in that column's "
        "`categories`, from 0. An empty cell, a number in the column's `missing`, or any other text, is NaN."
    ),
    "target_mean": "Of `target`, in its units. NaN where a coordinate is NaN.",
    "target_std": "The calibrated standard deviation. With two outputs, the mean ± 1.645 of it is a 90% interval.",
    "target_lower": "The lower end of the 90% interval, which is not symmetric.",
    "target_upper": "Its upper end.",
}
_NUMBER, _GAP = -1, -2  # What an input of the model says of its column, if not whether it holds a certain category.
_GEOMETRY = Geometry._fields[:-1]  # Its tensors.
_FAR = 1e30  # Finite in float32.


def _float64(values: Any) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _on_sphere(coords: Tensor, sphere: Sphere) -> Tensor:
    """`Columns.places` in torch. Not every runtime has a cosine in float64, so that is a shifted sine."""
    axes, (radius, quarter) = list(coords.unbind(1)), _float64([RADIUS, math.pi / 2]).unbind()
    longitude, latitude = axes[sphere.longitude] / radius, axes[sphere.latitude] / radius
    ring = radius * (latitude + quarter).sin()
    axes[sphere.longitude], axes[sphere.latitude] = ring * (longitude + quarter).sin(), ring * longitude.sin()
    return torch.stack([*axes, radius * latitude.sin()], 1)


class _Encoding(nn.Module):
    """`Columns.encode` in torch. Differences are taken in float64, since float32 could not hold a date's seconds."""

    def __init__(self, columns: Columns, scaling: Scaling) -> None:
        super().__init__()
        self.absolute, self.far, inputs = columns.absolute, scaling.far, []
        for index, column in enumerate(columns.features):
            roles = range(len(column.categories)) if column.kind == "text" else [_NUMBER, *[_GAP] * column.gaps]
            inputs += [(index, role, column.centre, column.scale) for role in roles]
        sources, roles, centres, scales = _float64(inputs).view(-1, 4).T.clone()
        self.sources, self.roles = nn.Buffer(sources.long()), nn.Buffer(roles.float())
        self.centres, self.scales = nn.Buffer(centres.clone()), nn.Buffer(scales.clone())
        self.coord_means = nn.Buffer(_float64([column.centre for column in columns.axes]))
        self.coord_scales = nn.Buffer(_float64(columns.scales))
        self.origin, self.units = nn.Buffer(_float64(scaling.origin)), nn.Buffer(self.coord_scales * columns.gap)

    def forward(self, coords: Tensor, features: Tensor | None) -> Points:
        parts = []
        if features is not None:
            values = features.index_select(1, self.sources)
            numbers, empty = _float32((values - self.centres) / self.scales).asinh(), values.isnan()
            marks = (values.float() == self.roles).float().where(self.roles != _GAP, empty.float())
            parts.append(numbers.masked_fill(empty, 0).where(self.roles == _NUMBER, marks))
        if self.absolute:
            place = _float32((coords - self.coord_means) / self.coord_scales)
            angles = torch.cat([place * 2**octave for octave in range(OCTAVES)], 1)
            parts += [place.asinh(), angles.sin(), angles.cos()]
        places = (coords - self.origin) / self.units
        places = (places if self.far else places.float()).clamp(-1e12, 1e12)
        return Points(places[None], (torch.cat(parts, 1) if parts else places[:, :0].float())[None], None)


def _float32(x: Tensor) -> Tensor:
    return x.float().clamp(-_FAR, _FAR)


class _Trees(nn.Module):
    """Side by side in one memory."""

    def __init__(self, model: SpatialRegressor, memories: list[Any]) -> None:
        super().__init__()
        self.model, self.layout = model, memories[0]._tree.layout
        each = [(memory._tree.table, memory._tree.boxes, memory._origin) for memory in memories]
        for name, parts in zip(("table", "boxes", "origin"), zip(*each, strict=True), strict=True):
            self.register_buffer(name, None if parts[0] is None else torch.cat(parts))

    def forward(self: Any, queries: Points) -> tuple[Tensor, Tensor]:
        tree = Tree(self.layout, self.table, None, self.boxes)
        return self.model.ask_batched(queries, TreeMemory(tree, self.model.core.attn.branching, origin=self.origin))


class _Kriged(nn.Module):
    def __init__(self, model: Kriging, memories: list[kriging_trees.Tree]) -> None:
        super().__init__()
        geometry, contents, _, self.radius = memories[0]
        self.model, self.contents, self.rounds = model, nn.Buffer(contents), geometry.rounds
        for name in _GEOMETRY:
            self.register_buffer(name, getattr(geometry, name))

    def forward(self, queries: Points) -> list[Tensor]:
        parts: Any = {name: getattr(self, name) for name in _GEOMETRY}
        tree = kriging_trees.Tree(Geometry(**parts, rounds=self.rounds), self.contents, torch.empty(0), self.radius)
        _, nodes = self.model.find(tree, self.model.places(queries))
        return [x[None] for x in self.model.estimate(nodes, queries.features[0], tree)]


class _Neighbours(nn.Module):
    """No standard operator searches a k-d tree, so each query is compared with every row."""

    def __init__(self, model: TableNeighbours, memories: list[Any]) -> None:
        super().__init__()
        self.model, self.values = model, nn.Buffer(memories[0].values.clone())
        self.places = nn.Buffer(_float64(memories[0].tree.data)[None])

    def forward(self, queries: Points) -> tuple[Tensor, Tensor]:
        return self.model.calibrated(self.model.search(self.values, self.places, queries.coords))


class _Estimates(nn.Module):
    """`Estimator` in torch."""

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        kind: Any = {Kriging: _Kriged, TableNeighbours: _Neighbours}.get(type(estimator.model), _Trees)
        self.ask = kind(estimator.model, estimator.memories)
        self.encoding = _Encoding(estimator.columns, estimator.scaling)
        self.sphere, self.usual = estimator.columns.sphere, nn.Buffer(_float64(estimator.context.coords.min(0)))
        self.low, self.high = nn.Buffer(_float64(estimator.low)), nn.Buffer(_float64(estimator.high))
        self.reach = nn.Buffer((self.high - self.low).maximum(self.encoding.coord_scales) * FULL_EXTRAPOLATION)
        self.units = Units(estimator.scaling)
        self.names = NAMES if self.units.is_log else NAMES[:2]

    def forward(self: Any, coords: Tensor, features: Tensor | None = None) -> tuple[Tensor, ...]:
        empty = coords.isnan()
        coords, unplaced = coords.where(~empty, self.usual), empty.any(1)
        coords = _on_sphere(coords, self.sphere) if self.sphere else coords
        mean, std = (x[0] for x in self.ask(self.encoding(coords, features)))
        beyond = ((self.low - coords).maximum(coords - self.high) / self.reach).float().amax(1)
        figures = self.units(mean, std.maximum(beyond.clamp(max=1)))[: len(self.names)]
        return tuple(x.masked_fill(unplaced, torch.nan) for x in figures)


def graphs(task: Any, length: int | None) -> dict[str, Graph]:
    estimator = Estimator(task.model, task.columns, task.rows)
    columns, context = estimator.columns, estimator.context

    def rows(count: int) -> dict[str, Tensor]:
        """Among the measurements, but every tenth is further off."""
        near = context.take(torch.randint(len(context.values), (count,)).numpy())
        steps = torch.where(torch.arange(count) % 10 == 9, 1.0, columns.gap)[:, None]
        moves = torch.randn(near.coords.shape) * steps * _float64([column.scale for column in columns.coords])
        features = {"features": _float64(near.features)} if columns.features else {}
        return {"coords": _float64(near.coords) + moves, **features}

    def described(column: Any) -> dict[str, Any]:
        kept = "name", "kind", *["categories"] * (column.kind == "text"), *["missing"] * bool(column.missing)
        return {key: value for key, value in asdict(column).items() if key in kept}

    inputs, uses_tree = rows(7), task.model.uses_tree
    graph = Graph(
        module=(module := _Estimates(estimator)),
        inputs=inputs,
        checks=rows(queries.CHECKED_QUERIES if uses_tree else 64),
        axes={name: {0: "batch"} for name in inputs},
        outputs=tuple(f"target_{x}" for x in module.names),  # Plain "mean" would clash with a name of the converter's.
        facts={
            "task": "regress",
            "target": columns.target.name,
            "coords": list(map(described, columns.coords)),
            "features": list(map(described, columns.features)),
            "context_rows": len(context.values),
        },
        notes=_NOTES,
        agreement=queries.TREE_AGREEMENT if uses_tree else 1.0,
    )
    return {"": graph}


def graphs_of_model(model: Any, length: int | None) -> NoReturn:
    raise ConfigError("A table's model needs its columns and its context too. Export its folder instead.")
