"""Predicts a value and its uncertainty at any coordinates, from measurements at others."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.base import Model
from foveal.models.retreever import QueryOutput, ReTreever, create_query_model
from foveal.nn.options import checks_options
from foveal.nn.tree_memory import TreeMemory
from foveal.parallel import rows
from foveal.types import Points

_MIN_STD = 0.002  # In units of the context's standard deviation.
_LOG_SCALE_GAIN = 4.0  # Lets the axes' scales move by orders of magnitude in a short run.
_CHUNK = 4096  # Queries at a time.


class SpatialRegressor(Model):
    """A query model on a table's coordinates and features, with a Gaussian head.

    A tree reads its neighbourhood unevenly, since a query may lie beside a cut. So training rotates the coordinates at
    random, and a prediction is the mean over several trees that are rotated differently.
    """

    task = "regress"

    turns: Tensor  # One rotation matrix for each tree.
    calibration: Tensor

    @checks_options
    def __init__(self, name: str, options: Mapping[str, Any], *, axes: int, features: int, trees: int) -> None:
        if decided := {"context_dim", "query_dim", "out_dim"} & options.keys():
            raise ConfigError(f"arch.{min(decided)} is decided by the table. Leave it out.")
        core = create_query_model(
            name, {**options, "context_dim": features + 1, "query_dim": features + 1, "out_dim": 2}
        )
        own = {key: x for key, x in core.describe()["options"].items() if key == "embed_dim" or "_dim" not in key}
        super().__init__({"name": name, "options": own, "axes": axes, "features": features, "trees": trees})
        nn.init.zeros_(core.head.fc2.weight)  # It starts at the mean, with about the values' own std.
        self.core, self.axes, self.features = core, axes, features
        self.uses_tree = isinstance(core, ReTreever) and not core.all_leaves
        self.log_scales = nn.Parameter(torch.zeros(axes), requires_grad=core.attn.distance_bias)
        self.register_buffer(
            "turns", _even_rotations(axes, min(trees, 2 if axes == 1 else trees) if self.uses_tree else 1)
        )
        self.register_buffer("calibration", torch.ones(()))  # Multiplies every std. Fitted on validation data.

    def forward(
        self, context: Points, queries: Points, *, full: bool = True, gumbel: float | None = None
    ) -> QueryOutput:
        """Predict through one randomly rotated tree. Each output is a mean and a standard deviation."""
        draws = rows.rand(len(context.coords), self.axes, self.axes, device=self.turns.device, draw=torch.randn)
        rotation = _orthogonal(draws).to(self.turns.dtype)
        out, sample = self.core(
            _inputs(context),
            _inputs(queries._replace(values=None)),
            coords=self._rotated_coords(context, rotation),
            query_coords=self._rotated_coords(queries, rotation),
            full=full,
            gumbel=gumbel,
        )
        return QueryOutput(_gaussian(out)) if sample is None else QueryOutput.from_sample(sample, _gaussian)

    def build(self, context: Points) -> list[TreeMemory]:
        return [
            self.core.build(_inputs(context), coords=self._rotated_coords(context, rotation)) for rotation in self.turns
        ]

    def ask(self, queries: Points, memories: Sequence[TreeMemory]) -> tuple[Float[Tensor, "b m"], Float[Tensor, "b m"]]:
        """The mean and the calibrated standard deviation."""
        inputs, trees = _inputs(queries._replace(values=None)), []
        for rotation, memory in zip(self.turns, memories, strict=True):
            parts = zip(inputs.split(_CHUNK, 1), self._rotated_coords(queries, rotation).split(_CHUNK, 1), strict=True)
            trees.append(_gaussian(torch.cat([self.core.ask(part, memory, coords) for part, coords in parts], 1)))
        return self._pooled(torch.stack(trees))

    def ask_batched(self, queries: Points, trees: TreeMemory) -> tuple[Float[Tensor, "1 m"], Float[Tensor, "1 m"]]:
        """`ask` for one sample, from a memory whose batch axis is the trees. This is the form that is exported."""
        inputs = _inputs(queries._replace(values=None)).expand(len(self.turns), -1, -1)
        return self._pooled(_gaussian(self.core.ask(inputs, trees, self._rotated_coords(queries, self.turns)))[:, None])

    def attention(self, query: Points, memory: TreeMemory) -> Tensor:
        """One query's weights over the context in the first tree, averaged over the heads."""
        return self.core.attn.attention_maps(self._normed(query), memory, coords=self._query_coords(query))[
            0, :, 0
        ].mean(0)

    def depths(self, query: Points, memory: TreeMemory) -> Tensor:
        """For each context row, the number of steps for which it stays in the subtree that the query descends into."""
        assert memory._order is not None
        layout, path = (
            memory._tree.layout,
            self.core.attn._walk(self._normed(query), memory, self._query_coords(query)).path,
        )
        leaves, node = memory._order[0].argsort(), 0
        depths = torch.zeros_like(leaves)
        for step, choice in enumerate(path[0, :, 0].tolist()):
            node = node * layout.branching + choice
            depths += leaves // layout.branching ** (path.shape[1] - step) == node
        return depths

    def _pooled(self, outputs: Float[Tensor, "trees b m 2"]) -> tuple[Tensor, Tensor]:
        means, stds = outputs.unbind(3)
        return means.mean(0), stds.square().mean(0).sqrt() * self.calibration

    def _normed(self, query: Points) -> Tensor:
        return self.core._embedded(_inputs(query._replace(values=None)))[1]

    def _query_coords(self, query: Points) -> Tensor | None:
        return self._rotated_coords(query, self.turns[0]) if self.core.attn.distance_bias else None

    def _rotated_coords(self, points: Points, rotation: Tensor) -> Tensor:
        # Not a matmul, which autocast would round to less than the gap between neighbours.
        return ((points.coords * (self.log_scales * _LOG_SCALE_GAIN).exp())[..., None] * rotation.unsqueeze(-3)).sum(2)


def _inputs(points: Points) -> Tensor:
    """The features, then the value; for a query, a constant in its place."""
    return (
        F.pad(points.features, (0, 1), value=1.0)
        if points.values is None
        else torch.cat([points.features, points.values[..., None]], 2)
    )


def _gaussian(out: Tensor) -> Tensor:
    mean, raw_std = out.float().unbind(2)
    return torch.stack([mean, _MIN_STD + F.softplus(raw_std)], 2)


def _orthogonal(x: Float[Tensor, "b n n"]) -> Float[Tensor, "b n n"]:
    """The Q of a QR factorisation, by Householder's reflections. torch's own needs a solver library on the device."""
    identity = torch.eye(x.shape[1], device=x.device)
    q = identity.expand_as(x)
    for axis in range(x.shape[1] - 1):
        column = F.pad(x[:, axis:, axis], (axis, 0))
        length = column.norm(dim=1, keepdim=True).copysign(column[:, axis, None])
        normal = F.normalize(column + length * identity[axis])[:, None]
        x = x - 2 * normal.mT * (normal.mT * x).sum(1, keepdim=True)
        q = q - 2 * (q * normal).sum(2, keepdim=True) * normal
    return q


def _even_rotations(axes: int, count: int) -> Float[Tensor, "count axes axes"]:
    """Evenly spaced rotations, starting with the identity. In a plane they divide a right angle evenly."""
    turns = torch.eye(axes, device="cpu").repeat(count, 1, 1)
    for index in range(1, count):
        cos, sin = math.cos(angle := math.pi / 2 * index / count), math.sin(angle)
        for axis in range(axes - 1):
            turns[index, :, axis : axis + 2] @= torch.tensor([[cos, -sin], [sin, cos]], device="cpu")
        turns[index] *= (-1) ** index  # The tree fills from one end, so a mirror image is cut elsewhere.
    return turns
