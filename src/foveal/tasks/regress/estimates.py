"""A model's Gaussians in the user's units, their scores, and the factors that calibrate them."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor, nn

from foveal.data.modalities.tables.points import Scaling
from foveal.types import DistanceScores, RegressionScores

Z90 = 1.6448536269514722  # Nine in ten draws of a Gaussian lie within this many standard deviations.
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
NAMES = "mean", "std", "lower", "upper"
_HALF_WEIGHT_ROWS = 50  # The number of independent rows at which a calibration counts half.
_LARGEST_LOG = 300.0
_LEAST_IN_A_BAND = 0.02  # Of the rows.


class Units(nn.Module):
    """From a Gaussian in a model's units to the figures of `NAMES`, in float64. Exports have it too."""

    def __init__(self, scaling: Scaling) -> None:
        super().__init__()
        self.is_log = scaling.shift is not None
        numbers = (
            scaling.centre,
            scaling.scale,
            scaling.shift or 0,
            scaling.floor,
            scaling.ceiling,
            scaling.usual[1],
            Z90,
        )
        self.numbers = nn.Buffer(torch.tensor(numbers, dtype=torch.float64)[:, None])

    def forward(self: Any, mean: Tensor, std: Tensor) -> list[Tensor]:
        centre, scale, shift, floor, ceiling, greatest, reach = self.numbers.unbind()
        mean, std = mean.double() * scale + centre, std.double() * scale
        lower, upper = mean - reach * std, mean + reach * std
        if self.is_log:
            std = std.minimum(scale).minimum(2 * reach)  # Where it is unsure, a log-normal's mean runs away.
            logs = mean + std.square() / 2, lower, upper
            mean, lower, upper = (x.clamp(max=_LARGEST_LOG).exp() for x in logs)
            mean, std, lower, upper = mean - shift, mean * (std.square().exp() - 1).sqrt(), lower - shift, upper - shift
            mean = mean.minimum(greatest).maximum(lower)
        mean, lower, upper = (x.maximum(floor).minimum(ceiling) for x in (mean, lower, upper))
        return [mean, std, lower, upper]


class Estimates(NamedTuple):
    """NaN for a row with no coordinates."""

    gaussians: np.ndarray  # The means and the standard deviations, in the model's units.
    scaling: Scaling

    def figures(self) -> np.ndarray:
        """A row for each of `NAMES`."""
        return torch.stack(Units(self.scaling)(*torch.from_numpy(self.gaussians))).numpy()

    def z(self, values: np.ndarray) -> np.ndarray:
        return (self.scaling.standardised(values) - self.gaussians[0]) / self.gaussians[1]

    def losses(self, values: np.ndarray) -> np.ndarray:
        """Negative log-likelihoods, in the model's units."""
        return self.z(values) ** 2 / 2 + np.log(self.gaussians[1]) + HALF_LOG_TAU

    def crps(self, values: np.ndarray) -> np.ndarray:
        """In closed form: Gneiting and Raftery (2007), and for the log-normal Baran and Lerch (2015)."""
        z, std, shift = self.z(values), self.gaussians[1] * self.scaling.scale, self.scaling.shift
        if shift is None:
            return std * (z * (2 * ndtr(z) - 1) + 2 * np.exp(-(z**2) / 2 - HALF_LOG_TAU) - math.pi**-0.5)
        mean = np.exp(
            np.minimum(self.gaussians[0] * self.scaling.scale + self.scaling.centre + std**2 / 2, _LARGEST_LOG)
        )
        return (values + shift) * (2 * ndtr(z) - 1) - 2 * mean * (ndtr(z - std) - ndtr(-std / 2**0.5))

    def take(self, which: np.ndarray) -> "Estimates":
        return self._replace(gaussians=self.gaussians[:, which])


def score(estimates: Estimates, values: np.ndarray) -> RegressionScores:
    (mean, _, lower, upper), scaling = estimates.figures(), estimates.scaling
    squares, stretch = np.square(values - mean).mean(), math.log(scaling.scale)
    if scaling.shift is not None:
        stretch += float(scaling.standardised(values).mean()) * scaling.scale + scaling.centre
    return {
        "count": len(values),
        "rmse": float(np.sqrt(squares)),
        "mae": float(np.abs(values - mean).mean()),
        "r2": float(1 - squares / values.var()) if np.ptp(values) else None,
        "crps": float(estimates.crps(values).mean()),
        "log_likelihood": float(-estimates.losses(values).mean() - stretch),
        "coverage_90": float(((lower <= values) & (values <= upper)).mean()),
    }


def by_distance(estimates: Estimates, values: np.ndarray, gaps: np.ndarray, unit: float) -> list[DistanceScores]:
    """In bands that end at 1.5, 3, 6 ... gaps from the nearest row. One with few rows joins the one before."""
    bands = np.ceil(np.log2(np.maximum(gaps, 1.5) / 1.5))
    numbers, counts = np.unique(bands, return_counts=True)
    starts, found = numbers[counts >= min(counts.max(), max(10, _LEAST_IN_A_BAND * len(gaps)))], []
    bands = np.searchsorted(starts[1:], bands, "right")
    for own in (bands == band for band in range(len(starts))):
        scores, ends = score(estimates.take(own), values[own]), unit * gaps[own]
        kept: Any = {key: x for key, x in scores.items() if key in DistanceScores.__annotations__}
        found.append({"nearest": float(ends.min()), "farthest": float(ends.max())} | kept)
    return found


def calibration(z: np.ndarray, weights: np.ndarray | None = None, independent: float | None = None) -> float:
    """The factor on the std with which 90% intervals hold 90% of these errors; nearer 1 for few independent ones."""
    order = np.abs(z).argsort()
    reached = np.cumsum(np.ones(len(z)) if weights is None else weights[order])
    count = reached[-1] if independent is None else independent
    at = np.searchsorted(reached, reached[-1] * min(1, 0.9 * (1 + 1 / len(z))))
    return float(max(abs(z[order[at]]) / Z90, 0.01) ** (count / (count + _HALF_WEIGHT_ROWS)))
