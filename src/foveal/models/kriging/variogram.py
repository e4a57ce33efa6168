"""Ordinary kriging on a query's nodes, with a variogram of several scales."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.ops.kriging import solve
from foveal.ops.kriging.reference import variogram

SCALES = 3
SETTINGS = 3 * SCALES + 3  # Each scale's sill, range and smoothness; the nugget; two terms of a summary's noise.
_START = [-1.0] * SCALES + [0.0] * SCALES + [0.5] * SCALES + [-3.0, -1.0, -4.0]
_GAIN = 4.0  # So that the settings can move by orders of magnitude in a short run.


class Nodes(NamedTuple):
    """What each query reads. A row is a node of count 1 and size 0."""

    offsets: Float[Tensor, "m k axes"]  # From the query.
    counts: Float[Tensor, "m k"]  # At least 1.
    sizes: Float[Tensor, "m k"]  # The mean squared distance of its rows from its centre.
    variances: Float[Tensor, "m k"]  # Of its rows' values.
    values: Float[Tensor, "m k"]
    features: Float[Tensor, "m k f"]
    present: Bool[Tensor, "m k"]


class Adjustment(NamedTuple):
    """How the variogram differs around each query."""

    settings: Float[Tensor, "m settings"]
    log_noise: Float[Tensor, "m k"]
    unlikeness: Float[Tensor, "m k e"]  # Of each node's features from the query's. Each axis has a random slope.


class Variogram(nn.Module):
    """The nugget, plus for each scale sill × u / (1 + u), where u = (|A d|² / range²) ^ smoothness.

    Each scale has its own anisotropy A. Between summaries, their sizes add to |A d|², which keeps the variogram valid.
    """

    def __init__(self, axes: int) -> None:
        super().__init__()
        self.settings = nn.Parameter(torch.zeros(SETTINGS))
        self.anisotropy = nn.Parameter(torch.zeros((1 + SCALES) * axes**2))  # What the scales share, then their own.
        self.axes, self.start = axes, nn.Buffer(torch.tensor(_START))

    @torch.no_grad()
    def reset(self, extent: float) -> None:
        """To no anisotropy, and ranges from two gaps to half of the extent."""
        for parameter in self.parameters():
            parameter.zero_()
        self.start.copy_(torch.tensor(_START))
        self.start[SCALES : 2 * SCALES] = torch.linspace(math.log(2), math.log(max(extent / 2, 4)), SCALES)

    def rescale(self, factor: float) -> None:
        """Multiply the sills and the nugget."""
        self.start[[*range(SCALES), -3]] += math.log(factor)

    def penalty(self) -> Tensor:
        """The negative log of a wide Gaussian prior, which matters on a few hundred rows."""
        return (self.settings * _GAIN).square().sum() / 18 + (self.anisotropy * _GAIN).square().sum() / 2

    def _transforms(self) -> Float[Tensor, "scales axes axes"]:
        every, eye = self.anisotropy.view(-1, self.axes, self.axes) * _GAIN, torch.eye(self.axes).to(self.settings)
        own = every[:1] + every[1:] / 2
        stretch = (own * eye).sum(2, keepdim=True)
        return (stretch - stretch.mean(1, keepdim=True)).exp() * (eye + own.triu(1) / 2)

    def _scaled(self, offsets: Tensor, sizes: Tensor, settings: Tensor) -> tuple[Tensor, Tensor]:
        """The points and the settings of `ops.kriging`."""
        sills, ranges, smoothness = settings[:, : 3 * SCALES].chunk(3, 1)
        transforms, inverse = self._transforms(), (-ranges[..., None, None]).exp()
        # Its last row and column take the size through.
        stretch = transforms.square().sum((1, 2), keepdim=True) / self.axes * inverse.square()
        whole = F.pad(transforms * inverse, (0, 1, 0, 1)) + F.pad(stretch, (self.axes, 0, self.axes, 0))
        points = torch.cat([offsets, sizes[..., None]], 2)[:, None] @ whole
        return points, torch.stack([sills.exp(), smoothness.sigmoid()], 2)

    def _current(self) -> Float[Tensor, "1 settings"]:
        return (self.start + self.settings * _GAIN)[None]

    def at(self, lags: Float[Tensor, "k axes"]) -> Float[Tensor, " k"]:
        """Without the nugget."""
        offsets = F.pad(lags, (0, 0, 1, 0))[None]
        return variogram(*self._scaled(offsets, 0 * offsets[..., 0], self._current()))[0, 0, 1:]

    def forward(
        self, nodes: Nodes, drift: Tensor, adjustment: Adjustment | None = None
    ) -> tuple[Float[Tensor, "m k"], Tensor]:
        """The nodes' weights, and the standard deviation of a new measurement. `drift` is like `unlikeness`."""
        settings = self._current() + (adjustment.settings if adjustment else torch.zeros_like(nodes.sizes[:, :1]))
        nugget, sampling, shape = settings[:, -3:, None].exp().unbind(1)
        factor, present = adjustment.log_noise.exp() if adjustment else 1, nodes.present.to(settings)
        columns = torch.stack([factor * nugget / nodes.counts, factor * (sampling / nodes.counts + shape), present], 2)
        columns = torch.cat([columns, drift, *([adjustment.unlikeness] if adjustment else [])], 2)
        points, scales = self._scaled(nodes.offsets, nodes.sizes, settings)
        weights = solve(points, columns, scales)
        precision = weights.sum(1, keepdim=True) + (1 - present.amax(1, keepdim=True))
        return weights / precision, (1 / precision + nugget)[:, 0].sqrt()
