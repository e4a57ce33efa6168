"""Attention over a query's nodes, which learns what is not stationary."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.kriging.variogram import SETTINGS, Adjustment, Nodes

_EMBEDDED, _SLOPE = 4, 0.2
_FALLOFF = 1.5, 0.75  # Each head starts by weighting the nodes by these powers of their squared distance.


class Surroundings(NamedTuple):
    nodes: Float[Tensor, "m k width"]
    pooled: Float[Tensor, "m pooled"]
    mean: Float[Tensor, "m 1"]  # Of the nearby residuals.
    std: Float[Tensor, "m 1"]


def _mlp(inputs: int, width: int, outputs: int, silent: int | None = None) -> nn.Sequential:
    """Its first `silent` outputs, or all, start at 0."""
    last = nn.Linear(width, outputs)
    nn.init.zeros_(last.weight[:silent])
    nn.init.zeros_(last.bias)
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), last)


def _bounded(x: Tensor, limit: float = 4.0) -> Tensor:
    return (x / limit).tanh() * limit


class LocalAttention(nn.Module):
    """It sees distances and values, never coordinates, so it cannot learn the map. At first it changes nothing."""

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        pooled = len(_FALLOFF) * width + 2 + _EMBEDDED
        self.trend = _mlp(features, width * (4 if features > 2 else 1), 1 + _EMBEDDED, silent=1)
        self.embed, self.scores = nn.Linear(7 + _EMBEDDED, width), nn.Linear(width, len(_FALLOFF) + 1, bias=False)
        self.settings, self.correction = _mlp(pooled, 2 * width, SETTINGS), _mlp(pooled + width + 3, 2 * width, 2)
        self.falloff = nn.Buffer(torch.tensor(_FALLOFF), persistent=False)
        nn.init.zeros_(self.scores.weight)

    def forward(self, nodes: Nodes, residuals: Tensor, embedded: Tensor) -> tuple[Adjustment, Surroundings]:
        """`embedded` is the features' embedding, of the query and then of its nodes."""
        squares, absent = (nodes.offsets.square().sum(2) + nodes.sizes).clamp(max=1e10), ~nodes.present
        nearest = (squares.masked_fill(absent, 1e10).amin(1, keepdim=True) + 1).log()
        remoteness, unlikeness = (squares + 1).log() - nearest, embedded[:, 1:] - embedded[:, :1]
        prior = (-remoteness[:, None] * self.falloff[:, None]).masked_fill(absent[:, None], -1e4)
        shares = prior[:, 0].softmax(1)
        mean = (shares * residuals).sum(1, keepdim=True)
        std = ((shares * ((residuals - mean).square() + nodes.variances)).sum(1, keepdim=True) + 1e-8).sqrt()
        z, spread, level = (
            _bounded(x, 3) for x in ((residuals - mean) / std, nodes.variances.sqrt() / std, nodes.values)
        )
        inputs = remoteness / 2, nodes.counts.log() / 3, z, z.abs(), spread, level, (squares + 0.1).log() / 4
        hidden = F.silu(self.embed(torch.cat([torch.stack(inputs, 2), unlikeness], 2)))
        scores = self.scores(hidden).mT
        heads = ((scores[:, 1:] + prior).softmax(2) @ hidden).flatten(1)
        pooled = torch.cat([heads, std.log() + 1, nearest / 4, embedded[:, 0]], 1)
        settings, log_noise = _bounded(self.settings(pooled)), _bounded(2 * scores[:, 0])
        adjustment = Adjustment(settings, log_noise, unlikeness * _SLOPE)
        return adjustment, Surroundings(hidden, pooled, mean, std)

    def correct(
        self, around: Surroundings, weights: Tensor, residual: Tensor, mean: Tensor, std: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The kriged mean and standard deviation, for what a weighted sum cannot know, such as a ceiling."""
        kriged = [mean[:, None].asinh(), std[:, None].log(), ((residual[:, None] - around.mean) / around.std).asinh()]
        read = (weights[:, None] @ around.nodes)[:, 0]
        shift, stretch = _bounded(self.correction(torch.cat([around.pooled, read, *kriged], 1)), 2.0).unbind(1)
        return mean + shift * around.std[:, 0], std * stretch.exp()
