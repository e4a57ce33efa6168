"""Inverse-distance weighting of the nearest neighbours: the baseline of tables and of image completion.

Model folders hold these models by the name `NEIGHBOURS`, so their arithmetic is fixed. A new method needs a new name.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from foveal.models.base import Model
from foveal.models.retreever import QueryOutput
from foveal.nn.padding import zero_padding
from foveal.types import Points

NEIGHBOURS = "nearest_neighbours"
_COUNTS, _POWERS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32), (0, 1, 2)
_MAX_COUNT, _SPREAD = 32, 8  # Neighbours that are looked up, and those whose spread counts towards the variance.
_ABSENT = 1e30  # The distance of a neighbour that the context lacks.
_MIN_STD = 0.002


class Nearest(NamedTuple):
    """Of each query, nearest first. Distances are in units of the usual gap between neighbours."""

    values: Float[Tensor, "... k c"]
    distances: Float[Tensor, "... k"]


class Neighbours(Model):
    """The mean weighs the `count` nearest values by (distance + 0.5)^-`power`.

    With (a, b, c, r) = exp(`log_variance`), the variance is a + b s + c d / (d + r), where s is the mean squared
    difference of the 8 nearest values from that mean, and d is the distance to the nearest.
    """

    def __init__(self, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.count, self.power = nn.Buffer(torch.ones(())), nn.Buffer(torch.ones(()))
        self.log_variance = nn.Parameter(torch.tensor([0.05, 0.5, 0.05, 4.0]).log())

    def weights(self, distances: Tensor) -> Tensor:
        used = (torch.arange(_MAX_COUNT, device=distances.device) < self.count) & (distances < _ABSENT)
        return F.normalize((distances + 0.5).pow(-self.power).where(used, 0), p=1, dim=-1, eps=1e-30)

    def estimate(self, near: Nearest) -> tuple[Float[Tensor, "... c"], Float[Tensor, "... c"]]:
        """The mean and the standard deviation."""
        mean, *terms = self._statistics(near)
        return mean, self._std(*terms)

    @torch.no_grad()
    def fit(self, near: Nearest, targets: Float[Tensor, "m c"], link: Callable[[Tensor], Tensor] = torch.clone) -> None:
        """The mean by least squares, then the variance by maximum likelihood, of a Gaussian with `link(std)`."""

        def errors(setting: tuple[int, int]) -> Tensor:
            self.count.fill_(setting[0])
            self.power.fill_(setting[1])
            return self._mean(near) - targets

        squares = errors(min(product(_COUNTS, _POWERS), key=lambda x: float(errors(x).square().sum()))).square()
        terms, prior = self._statistics(near)[1:], self.log_variance.clone()

        def loss() -> Tensor:
            self.zero_grad()
            std = link(self._std(*terms))
            # The prior keeps a handful of targets from deciding all four numbers.
            total = (squares / std.square() / 2 + std.log()).sum() + (self.log_variance - prior).square().sum() / 8
            (total := total / squares.numel()).backward()
            return total.detach()

        torch.optim.LBFGS([self.log_variance], max_iter=50, line_search_fn="strong_wolfe").step(loss)

    def _mean(self, near: Nearest) -> Tensor:
        return (self.weights(near.distances)[..., None] * near.values).sum(-2)

    def _statistics(self, near: Nearest) -> tuple[Tensor, Tensor, Tensor]:
        mean, present = self._mean(near), (near.distances[..., :_SPREAD, None] < _ABSENT).to(near.values)
        squares = (near.values[..., :_SPREAD, :] - mean[..., None, :]).square()
        return mean, (squares * present).sum(-2) / present.sum(-2).clamp(min=1), near.distances[..., :1]

    def _std(self, spread: Tensor, distance: Tensor) -> Tensor:
        nugget, local, sill, reach = self.log_variance.exp().unbind()
        return (_MIN_STD**2 + nugget + local * spread + sill * distance / (distance + reach)).sqrt()

    def _gather(self, values: Float[Tensor, "b n c"], distances: Tensor, indices: Int[Tensor, "b m k"]) -> Nearest:
        rows = torch.arange(values.shape[0])[:, None, None]
        found = values[rows, indices.where(distances < _ABSENT, 0)], distances.clamp(max=2 * _ABSENT).float()
        return Nearest(*(x.to(self.log_variance) for x in found))

    def search(self, values: Tensor, places: Tensor, queries: Tensor, mask: Tensor | None = None) -> Nearest:
        """By comparing every query with every place."""
        distances = (queries.cpu().double()[:, :, None] - places[:, None]).square().sum(3).sqrt()
        distances = distances if mask is None else distances.where(mask.cpu()[:, None], torch.inf)
        return self._gather(values, *F.pad(distances, (0, _MAX_COUNT), value=torch.inf).topk(_MAX_COUNT, largest=False))


def untied(coords: Float[Tensor, "b n axes"]) -> Float[Tensor, "b n axes"]:
    """Each moved by under 1e-4, so that every search and runtime chooses the same ones among equally near places."""
    steps = 618_034 + 136_844 * torch.arange(coords.shape[2])
    return coords.cpu().double() + (torch.arange(coords.shape[1])[:, None] * steps % 1_000_003).double() * 1e-10


class Indexed(NamedTuple):
    values: Float[Tensor, "1 n 1"]
    tree: Any  # SciPy's KDTree.


class TableNeighbours(Neighbours):
    """With the interface of a `SpatialRegressor`. It reads the coordinates alone."""

    task, uses_tree = "regress", False

    def __init__(self, name: str = NEIGHBOURS) -> None:
        super().__init__({"name": name})
        self.calibration = nn.Buffer(torch.ones(()))

    def build(self, context: Points) -> list[Indexed]:
        from scipy.spatial import KDTree  # Slow to import.

        assert context.values is not None
        return [Indexed(context.values[..., None], KDTree(untied(context.coords)[0].numpy()))]

    def nearest(self, queries: Points, memory: Indexed) -> Nearest:
        return self._gather(memory.values, *self._query(queries, memory))

    def ask(self, queries: Points, memories: Sequence[Indexed]) -> tuple[Tensor, Tensor]:
        return self.calibrated(self.nearest(queries, memories[0]))

    def calibrated(self, near: Nearest) -> tuple[Float[Tensor, "1 m"], Float[Tensor, "1 m"]]:
        mean, std = self.estimate(near)
        return mean[..., 0], std[..., 0] * self.calibration

    def attention(self, query: Points, memory: Indexed) -> Tensor:
        """One query's weights over the context."""
        distances, indices = (x[0, 0].to(self.count.device) for x in self._query(query, memory))
        return self.count.new_zeros(memory.tree.n + 1).index_add(0, indices, self.weights(distances.float()))[:-1]

    def _query(self, queries: Points, memory: Indexed) -> tuple[Tensor, Tensor]:
        distances, indices = memory.tree.query(queries.coords.cpu().double().numpy(), _MAX_COUNT)
        return torch.from_numpy(distances).float(), torch.from_numpy(indices)


class PixelNeighbours(Neighbours):
    """With the interface of a `QueryModel`. An output is the mean and the logarithm of the standard deviation.

    `options` has that model's `context_dim`, `query_dim` and `out_dim`. A token ends with its value times `gain`.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        super().__init__({"name": NEIGHBOURS, "options": dict(options)})
        self.context_dim, self.query_dim, self.gain = options["context_dim"], options["query_dim"], options["gain"]

    def build(self, context: Tensor, mask: Bool[Tensor, "b n"] | None, coords: Tensor) -> tuple[Tensor, Tensor]:
        return zero_padding(context[..., self.query_dim :], mask) / self.gain, untied(coords)

    def ask(self, values: Tensor, places: Tensor, query_coords: Tensor, mask: Tensor | None = None) -> Tensor:
        mean, std = self.estimate(self.search(values, places, query_coords, mask))
        return torch.cat([mean, std.log()], 2)

    def forward(
        self, context: Tensor, queries: Tensor, mask: Tensor | None = None, *, coords: Tensor, query_coords: Tensor
    ) -> QueryOutput:
        return QueryOutput(self.ask(*self.build(context, mask, coords), query_coords, mask))
