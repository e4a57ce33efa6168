"""A table's model with its context: estimates with a Gaussian uncertainty, and their scores."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch

from foveal.data.modalities.tables.points import Columns, Rows
from foveal.types import Points, RegressionScores

Z90 = 1.6448536269514722  # Nine in ten draws of a Gaussian lie within this many standard deviations.
HALF_LOG_TAU = 0.5 * math.log(2 * math.pi)
FULL_EXTRAPOLATION = 0.25
_HALF_WEIGHT_ROWS = 50  # The number of validation rows at which a calibration counts half.


class Estimates(NamedTuple):
    """In the user's units, and NaN for a row with no coordinates."""

    mean: np.ndarray
    std: np.ndarray


class Estimator:
    """A `SpatialRegressor` or `TableNeighbours`, with a context built, once."""

    @torch.inference_mode()
    def __init__(self, model: Any, columns: Columns, context: Rows) -> None:
        self.model, self.columns, self.context, self.scaling = model, columns, context, columns.scaling(context)
        self.memories = model.build(self.encode(context))
        places = columns.places(context.coords)
        self._low, self._high = places.min(0), places.max(0)

    def beyond(self, rows: Rows) -> np.ndarray:
        """How far each row lies outside the context, as a fraction of its extent along that axis."""
        extent, places = np.maximum(self._high - self._low, self.columns.scales), self.columns.places(rows.coords)
        return (np.maximum(self._low - places, places - self._high) / extent).max(1, initial=0)

    def encode(self, rows: Rows) -> Points:
        (coords, features, values), like = self.columns.encode(rows, self.scaling), self.model.calibration
        coords = coords.to(like.device if self.scaling.far else like)
        return Points(coords, features.to(like), None if values is None else values.to(like))

    @torch.inference_mode()
    def __call__(self, rows: Rows) -> Estimates:
        both, placed = np.full((2, len(rows.values)), np.nan), rows.placed
        both[:, placed] = torch.cat(self.model.ask(self.encode(rows.take(placed)), self.memories)).cpu().numpy()
        # Training never asks far outside, so there the std is raised to that of the context's values.
        both[1] = np.maximum(both[1], np.minimum(1, self.beyond(rows) / FULL_EXTRAPOLATION))
        return Estimates(both[0] * self.scaling.scale + self.scaling.centre, both[1] * self.scaling.scale)


def score(estimates: Estimates, values: np.ndarray) -> RegressionScores:
    errors = values - estimates.mean
    z = errors / estimates.std
    return {
        "count": len(values),
        "rmse": float(np.sqrt(np.square(errors).mean())),
        "mae": float(np.abs(errors).mean()),
        "r2": float(1 - np.square(errors).mean() / values.var()) if np.ptp(values) else None,
        "log_likelihood": float(-(z**2 / 2 + np.log(estimates.std) + HALF_LOG_TAU).mean()),
        "coverage_90": float((np.abs(z) <= Z90).mean()),
    }


def calibration(estimates: Estimates, values: np.ndarray) -> float:
    """The factor on the std with which 90% intervals hold 90% of these values; nearer 1 for few of them."""
    z = np.abs(values - estimates.mean) / estimates.std
    exact = max(float(np.quantile(z, min(1, 0.9 * (1 + 1 / len(z))))) / Z90, 0.01)
    return exact ** (len(z) / (len(z) + _HALF_WEIGHT_ROWS))
