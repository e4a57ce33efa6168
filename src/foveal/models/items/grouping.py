"""BiXT's variants for point clouds, after PointMLP (Ma, Qin, You, Ran and Fu, 2022). The wiring is our reading."""

from collections.abc import Iterator
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.items.neighbours import farthest, flat_indices, nearest, pool_neighbours, select_points
from foveal.models.trunk import Trunk, mean_token, run_block
from foveal.nn.fused import project
from foveal.nn.init import linear
from foveal.nn.padding import zero_padding
from foveal.ops.sorting import stable_order
from foveal.types import Encoding, Tokens


class AffineGrouping(nn.Module):
    """Adds to each centre's f a projection of the maximum over its neighbours of relu(W [α (f_k - f) / σ + β, f]).

    The part inside is linear and relu is monotonic, so each point is projected once and the maximum is taken of those
    results. No tensor has an entry for each neighbour and channel.
    """

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.alpha, self.beta = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.zeros(dim))
        self.differences, self.centre = nn.Linear(dim, dim, bias=False), linear(dim, dim)
        self.proj = linear(dim, dim)
        nn.init.xavier_uniform_(self.differences.weight)

    def forward(self, points: Tokens, centres: Tokens, neighbours: Tensor, distances: Tensor) -> Float[Tensor, "b m d"]:
        """The centres are the first of the points."""
        f, count = self.norm(points.features), centres.features.shape[1]
        mapped = project(f * self.alpha, self.differences).float()
        highest = pool_neighbours(mapped, neighbours, None)
        own = project(f.narrow(1, 0, count), self.centre) + self.differences(self.beta)
        std = _difference_std(f, centres, neighbours, distances)
        hidden = torch.addcdiv(own, highest - mapped.narrow(1, 0, count), std + 1e-5)
        return project(F.relu(hidden).to(f.dtype), self.proj, residual=centres.features)


def _difference_std(f: Tensor, centres: Tokens, neighbours: Tensor, distances: Tensor) -> Float[Tensor, "b 1 1"]:
    """σ: the root mean square of all the differences in a cloud, whose mean is about zero. Computed from sums of f."""
    f, count, counted = f.float(), centres.features.shape[1], distances.isfinite()
    counted = (counted if centres.mask is None else counted & centres.mask[..., None]).float()
    f = f - f[:, 0, None].detach()  # Sums of squares about a far origin would cancel badly.
    squares, sums = f.square().sum(2), pool_neighbours(f, neighbours, counted)
    theirs = (squares.flatten()[flat_indices(neighbours, f.shape[1])] * counted).sum((1, 2))
    own = (squares.narrow(1, 0, count) * counted.sum(2)).sum(1)
    total = theirs + own - 2 * (sums * f.narrow(1, 0, count)).sum((1, 2))
    return (total / (counted.sum((1, 2)).clamp(min=1) * f.shape[2])).clamp(min=1e-8).sqrt()[:, None, None]


class Propagation(nn.Module):
    """A step of PointMLP's decoder: each point takes in the three nearest of the level above, by inverse distance."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(2 * dim, eps=1e-6), linear(2 * dim, dim), linear(dim, dim)

    def forward(self, fine: Tokens, coarse: Tokens) -> Tokens:
        above = interpolated(coarse, fine, stable=not self.training)
        both = torch.cat([fine.features, above], 2)
        return fine._replace(features=project(both, self.fc1, norm=self.norm, second=self.fc2, residual=above))


def interpolated(coarse: Tokens, fine: Any, *, stable: bool) -> Float[Tensor, "b n d"]:
    indices, distances = nearest(fine.coords, coarse.coords, coarse.mask, 3, stable=stable)  # type: ignore[arg-type]
    # 1 / (d + 1e-8), in a form that ONNX's optimiser does not take for adding zero.
    return pool_neighbours(coarse.features, indices, F.normalize(1e8 / (1e8 * distances + 1), 1, 2))


class GroupedTrunk(nn.Module):
    """Groups the points before each layer of another trunk.

    Args:
        grouping: local keeps every point. hierarchical keeps half of them each time, by farthest-point sampling, and
            brings features back to every point through a decoder if the head reads them.
        neighbours: Points in a group.
    """

    def __init__(
        self,
        inner: Trunk,
        decode: bool,
        /,
        *,
        grouping: Literal["none", "local", "hierarchical"] = "none",
        neighbours: int = 24,
    ) -> None:
        super().__init__()
        if not isinstance(inner, Trunk):
            raise ConfigError("grouping is for bixt, sequential and transformer. Set it to none.")
        self.inner, self.neighbours, self.downsample = inner, neighbours, grouping == "hierarchical"
        self.embed_dim, self.grad_checkpointing = inner.embed_dim, False
        self.groupings = nn.ModuleList(AffineGrouping(inner.embed_dim) for _ in inner.blocks)
        self.decoder = nn.ModuleList(Propagation(inner.embed_dim) for _ in inner.blocks if decode and self.downsample)

    def forward(self, tokens: Tokens) -> Encoding:
        latents, first, order = self._start(tokens)
        stages = list(self._stages(latents, first))
        latents, last = stages[-1][2:]
        last = last._replace(features=zero_padding(last.features, last.mask))
        summary = mean_token(last) if latents is None else latents
        if not self.decoder:
            return Encoding(summary, last)
        for step, fine in zip(self.decoder, [*(stage[3] for stage in stages[-2::-1]), first], strict=True):
            last = step(fine, last)
        features = last.features if order is None else select_points(last.features, order.argsort(1))
        return Encoding(summary, tokens._replace(features=zero_padding(features, tokens.mask)))

    def attention_maps(self, tokens: Tokens) -> list[Float[Tensor, "b m n"]]:
        """A point that was dropped by downsampling gets the interpolated weights of its neighbours."""
        maps, (latents, first, _) = [], self._start(tokens)
        for block, (before, read, _, _) in zip(self.inner.blocks, self._stages(latents, first), strict=True):
            weights = block.attention_map(before, read)  # type: ignore[operator]
            maps.append(
                interpolated(read._replace(features=weights.mT), tokens, stable=True).mT if self.downsample else weights
            )
        return maps

    def _start(self, tokens: Tokens) -> tuple[Tensor | None, Tokens, Tensor | None]:
        """For downsampling, the points are ordered so that each level is a prefix of the one before."""
        latents, tokens = self.inner.start(tokens)
        if tokens.coords is None:
            raise ConfigError("Grouping needs the points' coordinates. Set Tokens.coords.")
        if not self.downsample:
            return latents, tokens, None
        length, device = tokens.coords.shape[1], tokens.coords.device
        chosen = farthest(tokens.coords, tokens.mask, (length + 1) // 2)
        indices = torch.arange(length, device=device).expand(chosen.shape[0], -1)
        steps = indices.narrow(1, 0, chosen.shape[1])
        if tokens.mask is not None:  # A short cloud needs fewer steps.
            steps = steps.where(2 * steps < tokens.mask.sum(1, keepdim=True), 2 * length)
        rank = (indices + length).scatter_reduce(1, chosen, steps, "amin")
        order = stable_order(rank if tokens.mask is None else rank.where(tokens.mask, 3 * length))
        mask = None if tokens.mask is None else tokens.mask.gather(1, order)
        return latents, Tokens(select_points(tokens.features, order), mask, select_points(tokens.coords, order)), order

    def _stages(self, latents: Tensor | None, points: Any) -> Iterator[tuple[Any, Tokens, Any, Tokens]]:
        """The latents and the tokens before each layer, and after it."""
        found = None
        for grouping, block in zip(self.groupings, self.inner.blocks, strict=True):
            centres = _first_half(points) if self.downsample else points
            if self.downsample or found is None:
                found = nearest(centres.coords, points.coords, points.mask, self.neighbours, stable=not self.training)
            read = centres._replace(features=zero_padding(grouping(points, centres, *found), centres.mask))
            after, features = run_block(block, latents, read, checkpointing=self.grad_checkpointing)
            points = read._replace(features=features)
            yield latents, read, after, points
            latents = after


def _first_half(points: Any) -> Any:
    count = (points.features.shape[1] + 1) // 2
    mask = None if points.mask is None else points.mask[:, ::2]  # The real points come first.
    return Tokens(points.features.narrow(1, 0, count), mask, points.coords.narrow(1, 0, count))
