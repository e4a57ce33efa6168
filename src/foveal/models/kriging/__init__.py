"""Kriging on the nodes that a tree retrieves: the default model of tables, and with no attention its baseline.

Model folders hold these by the name `KRIGING`, so their arithmetic is fixed. A new method needs a new name.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.kriging import tree as trees
from foveal.models.kriging.attention import LocalAttention
from foveal.models.kriging.tree import Tree
from foveal.models.kriging.variogram import Nodes, Variogram
from foveal.ops.backend import no_autocast
from foveal.ops.kriging import retrieve
from foveal.ops.kriging.reference import MOST_READ
from foveal.types import Points

KRIGING = "kriging"
OPTIONS = {"width": 16, "nodes": 48}  # Of the attention, or 0 for none; and how many a query reads.
_LIMITS = {"width": (0, 1024), "nodes": (16, MOST_READ)}
KNOTS = 10  # The calibration has a factor for 1, 2, 4 ... gaps from the nearest row, and is linear between them.
_CHUNK = 512  # Queries at a time.
_DENSITY_SCALES, _ITSELF = (1.5, 4.0), 0.3  # In gaps. A row does not count towards the density at its own place.
_DENSITY_GAIN = 3.0
_LEAST_STRETCH, _MOST_STRETCH = 2.0, 30.0


class Kriged(NamedTuple):
    mean: Float[Tensor, " m"]
    std: Float[Tensor, " m"]  # Not calibrated.
    weights: Float[Tensor, "m k"]


class Kriging(Model):
    """A trend in the features, plus a weighted sum of the nodes' residuals from it.

    How densely a place is surrounded by measurements is a feature too, since where they are often depends on the value:
    clouds form over warm ground, and samples are taken where the ore is (Pati, Reich and Dunson, 2011). It is computed
    from the context, unless the rows bring it as their last features. No measurement has the density of a gap, and a
    network would be guessing there. So it reads every feature within `known`, and only the linear trend goes on.
    """

    task, uses_tree = "regress", True

    def __init__(self, name: str, options: Mapping[str, Any], *, axes: int, features: int) -> None:
        options = {**OPTIONS, **options}
        for key, value in options.items():
            if key not in OPTIONS:
                raise ConfigError(unknown_name("option of kriging", key, OPTIONS))
            if not _LIMITS[key][0] <= checked(value, int, f"arch.{key}") <= _LIMITS[key][1]:
                raise ConfigError(f"arch.{key} must be from {_LIMITS[key][0]} to {_LIMITS[key][1]}; got {value}.")
        super().__init__({"name": name, "options": options, "axes": axes, "features": features})
        self.axes, self.features, self.most_read = axes, features, options["nodes"]
        inputs = features + len(_DENSITY_SCALES)
        # Beside attention, the slopes stay those of the stationary model that it starts from.
        self.variogram, self.slopes = Variogram(axes), nn.Parameter(torch.zeros(inputs), not options["width"])
        self.slope_spread = nn.Parameter(torch.zeros(len(_DENSITY_SCALES)))  # Of the density's, from place to place.
        self.attention = LocalAttention(options["width"], inputs) if options["width"] else None
        self.known = nn.Buffer(torch.zeros(2, inputs))  # The least and the greatest of each.
        self.metric = nn.Buffer(torch.ones(axes))  # Multiplies the coordinates, for the search.
        self.nudge = nn.Buffer(0.01 * torch.arange(1.0, axes + 1).sin(), persistent=False)
        self.calibration = nn.Buffer(torch.ones(KNOTS))

    def penalty(self) -> Tensor:
        """The negative log of a Gaussian prior. That of the density's slopes is narrow, since they reach so far."""
        wide, narrow = torch.cat([self.slopes[: self.features], self.slope_spread]), self.slopes[self.features :]
        return self.variogram.penalty() + 2 * wide.square().sum() + 100 * narrow.square().sum()

    def places(self, points: Points) -> Float[Tensor, "m axes"]:
        return (points.coords[0] * self.metric).clamp(-1e12, 1e12)

    @torch.no_grad()
    def build(self, context: Points) -> list[Tree]:
        assert context.values is not None
        places, values, features = self.places(context), context.values[0], context.features[0]
        order = trees.leaf_order(places)
        if features.shape[1] == self.features:
            bare = trees.build(places, values, features[:, :0], order, self.most_read)
            features = torch.cat([features, self.densities(context, bare)], 1)
        return [trees.build(places, values, features, order, self.most_read)]

    def densities(self, rows: Points, tree: Tree) -> Float[Tensor, "m scales"]:
        return torch.cat([self._densities(nodes) for nodes, _ in self.reading(rows, tree)])

    def _densities(self, nodes: Nodes) -> Float[Tensor, "m scales"]:
        """Rows for each unit of area, under Gaussian kernels, on a scale that is linear while they are few."""
        squares = torch.tensor([_ITSELF, *_DENSITY_SCALES]).to(nodes.sizes).square()
        widths = squares[:, None] + nodes.sizes[:, None] / self.axes
        logs = (squares[:, None] / widths).log() * self.axes - nodes.offsets.square().sum(2)[:, None] / widths
        sums = ((logs / 2).exp() * (nodes.counts * nodes.present)[:, None]).sum(2)
        return ((sums[:, 1:] - sums[:, :1]) / (2 * math.pi * squares[1:])).log1p() * _DENSITY_GAIN

    def find(self, tree: Tree, places: Tensor) -> tuple[Int[Tensor, "m k"], Nodes]:
        """It searches from a little way off, so that on a grid every runtime keeps the same of equally near nodes."""
        places = places.clamp(-100 * tree.radius, 100 * tree.radius)  # Or the nodes would round to one place.
        return (found := retrieve(tree.geometry, places + self.nudge)), self.read(tree, places, found)

    def read(self, tree: Tree, places: Tensor, found: Int[Tensor, "m k"]) -> Nodes:
        contents = F.embedding(found, tree.contents)
        counts, sizes, variances, values = contents[..., : trees.FEATURES].unbind(2)
        offsets = (F.embedding(found, tree.geometry.centres) - places[:, None]).float().where(counts[..., None] > 0, 0)
        return Nodes(
            offsets, counts.clamp(min=1), sizes, variances, values, contents[..., trees.FEATURES :], counts > 0
        )

    def forward(self, nodes: Nodes, features: Float[Tensor, "m f"]) -> Kriged:
        with no_autocast(features):
            if features.shape[1] == self.features:
                features = torch.cat([features, self._densities(nodes)], 1)
            every = torch.cat([features[:, None], nodes.features], 1)
            densities = every[..., self.features :]
            trend = (every * self.slopes).sum(2)
            drift = (densities[:, 1:] - densities[:, :1]) * (4 * self.slope_spread - 3).exp()
            if not self.attention:
                weights, std = self.variogram(nodes, drift)
                return Kriged(trend[:, 0] + (weights * (nodes.values - trend[:, 1:])).sum(1), std, weights)
            curved, embedded = self.attention.trend(every.clamp(*self.known)).tensor_split([1], 2)
            own, theirs = (trend + curved[..., 0]).tensor_split([1], 1)
            adjustment, around = self.attention(nodes, residuals := nodes.values - theirs, embedded)
            weights, std = self.variogram(nodes, drift, adjustment)
            residual = (weights * residuals).sum(1)
            return Kriged(*self.attention.correct(around, weights, residual, own[:, 0] + residual, std), weights)

    def estimate(self, nodes: Nodes, features: Tensor, tree: Tree) -> tuple[Tensor, Tensor]:
        """The mean and the calibrated standard deviation. From afar, they become those of the context."""
        (mean, std, _), gaps = self(nodes, features), gaps_of(nodes)
        std = std * (knot_shares(gaps) * self.calibration).sum(1)
        mean = mean / std.clamp(min=1).square()  # Beyond 1, the context's own mean is the surer guess.
        if count := self.features:  # A trend beyond the known features is as unsure as it is large.
            beyond = features[:, :count] - features[:, :count].clamp(*self.known[:, :count])
            std = (std.square() + (beyond * self.slopes[:count]).square().sum(1)).sqrt()
        afar = (gaps / tree.radius - 1).clamp(0, 1)
        return mean * (1 - afar), std + afar * (1 - std)

    def reading(self, queries: Points, tree: Tree) -> Iterator[tuple[Nodes, Tensor]]:
        """The nodes and the features of a few queries at a time."""
        for own in zip(self.places(queries).split(_CHUNK), queries.features[0].split(_CHUNK), strict=True):
            yield self.find(tree, own[0])[1], own[1]

    def ask(self, queries: Points, memories: Sequence[Tree]) -> tuple[Float[Tensor, "1 m"], Float[Tensor, "1 m"]]:
        both, at = self.calibration.new_empty(2, 1, queries.coords.shape[1]), 0
        for nodes, features in self.reading(queries, memories[0]) if both.numel() else ():
            both[:, 0, at : (at := at + len(features))] = torch.stack(self.estimate(nodes, features, memories[0]))
        return both[0], both[1]

    @torch.no_grad()
    def gaps(self, queries: Points, tree: Tree) -> Float[Tensor, " m"]:
        return torch.cat([gaps_of(nodes) for nodes, _ in self.reading(queries, tree)])

    @torch.no_grad()
    def stretch(self) -> bool:
        """If the values change much faster along some axes, let the search count those more. Says whether it does."""
        lengths = torch.logspace(-3, 4, 57).to(self.metric)
        steps = (lengths[:, None, None] * torch.eye(self.axes).to(lengths)).flatten(0, 1)
        gamma = self.variogram.at(steps).view(-1, self.axes)
        level = gamma[lengths < 3][-1].median()  # As far as a few gaps go along a middling axis.
        reach = lengths[(gamma[:-1] < level).sum(0)].log()
        factors = (reach.mean() - reach).exp().clamp(1 / _MOST_STRETCH, _MOST_STRETCH)
        if factors.max() < _LEAST_STRETCH * factors.min():
            return False
        self.metric.mul_(factors)
        return True


def gaps_of(nodes: Nodes) -> Float[Tensor, " m"]:
    """How far each query is from the rows of its nearest node."""
    return (nodes.offsets.square().sum(2) + nodes.sizes).masked_fill(~nodes.present, 1e30).amin(1).sqrt()


def knot_shares(gaps: Float[Tensor, " m"]) -> Float[Tensor, "m knots"]:
    octaves = gaps.clamp(1, 2 ** (KNOTS - 1)).log2()
    return (1 - (octaves[:, None] - torch.arange(KNOTS, device=gaps.device)).abs()).clamp(min=0)
