"""Where the elements of a sequence lie along a picture, and the numbers below them."""

from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from foveal.report.plots import own_style, tick_text


class Axis(NamedTuple):
    order: np.ndarray | slice  # Puts the elements in the order of their times.
    places: np.ndarray  # Of the elements in that order, from 0 to 1.
    start: float  # The times at 0 and at 1.
    end: float
    whole: bool

    @classmethod
    def of(cls, count: int, times: np.ndarray | None = None) -> "Axis":
        """Without usable times, the elements are numbered from 0."""
        if not count:
            raise ValueError("There must be at least one element to draw.")
        if times is not None and times.shape != (count,):
            raise ValueError(f"times must have the shape ({count},), got {times.shape}.")
        if times is None or not np.isfinite(times).all() or times.min() == times.max():
            return cls(slice(None), (np.arange(count) + 0.5) / count, -0.5, count - 0.5, True)
        times = times.astype(np.float64)
        order = slice(None) if (times[1:] >= times[:-1]).all() else np.argsort(times, kind="stable")
        times = times[order]
        spare = (times[-1] - times[0]) / (count - 1) / 2  # So that the first and last are as wide as the others.
        start, end = times[0] - spare, times[-1] + spare
        return cls(order, (times - start) / (end - start), start, end, False)

    @own_style()
    def ticks(self) -> list[tuple[float, str]]:
        """Round times, each with its place."""
        values = MaxNLocator(8, steps=[1, 2, 5, 10], integer=self.whole, min_n_ticks=1).tick_values(
            self.start, self.end
        )
        return [
            ((value - self.start) / (self.end - self.start), tick_text(value, self.end - self.start))
            for value in values
            if self.start <= value <= self.end
        ]
