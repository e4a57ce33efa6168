"""The colour scale of attention, and its heat map along a sequence."""

import math
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.ticker import MaxNLocator
from PIL import Image, ImageDraw

from foveal.report.colours import INK, MUTED
from foveal.report.fonts import font
from foveal.report.layout import WIDTH
from foveal.report.plots import own_style, tick_text

# Colour runs from zero to a map's peak, but to no less than this multiple of uniform attention.
# Stretching every map to its own range would make a ripple look like a sharp focus.
MIN_FULL_SCALE = 4.0

LEFT, RIGHT = 130, 70  # Room beside a strip for names and for numbers.
STRIP = WIDTH - LEFT - RIGHT
_TALLEST, _ROW, _LINE = 384, 18, 14


class Axis(NamedTuple):
    order: np.ndarray | slice  # Puts the elements in the order of their times.
    positions: np.ndarray  # The elements' positions in that order, from 0 to 1.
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
        """Round tick values, each with its position."""
        values = MaxNLocator(8, steps=[1, 2, 5, 10], integer=self.whole, min_n_ticks=1).tick_values(
            self.start, self.end
        )
        return [
            ((value - self.start) / (self.end - self.start), tick_text(value, self.end - self.start))
            for value in values
            if self.start <= value <= self.end
        ]


def relative_attention(weights: np.ndarray, count: int) -> np.ndarray:
    """Each row of `weights` (rows, count), as a multiple of uniform attention."""
    if weights.ndim != 2 or weights.shape[1] != count or not len(weights):
        raise ValueError(f"weights must have the shape (rows, {count}), got {weights.shape}.")
    relative = weights.astype(np.float32)
    relative[~np.isfinite(relative)] = 0
    totals = relative.sum(1, keepdims=True)
    relative *= count / np.where(totals > 1e-20, totals, np.inf)
    return relative


def levels(relative: np.ndarray) -> np.ndarray:
    """From 0 to 1 along the last axis, where 1 is the peak, or `MIN_FULL_SCALE` if the peak is less."""
    return relative / relative.max(-1, keepdims=True, initial=MIN_FULL_SCALE)


def heat(level: np.ndarray) -> np.ndarray:
    return matplotlib.colormaps["inferno"](level, bytes=True)[..., :3]


def peak_text(relative: np.ndarray) -> str:
    peak = float(relative.max())
    return f"{peak:.1f}×" if peak < 100 else f"{peak:,.0f}×"


def legend(opacity: float, where: str = "on a tile") -> Image.Image:
    block = Image.new("RGB", (820, 76), "white")
    ramp = Image.fromarray(heat(np.linspace(0, 1, 200))[None].repeat(14, 0))
    block.paste(Image.blend(Image.new("RGB", ramp.size, "grey"), ramp, opacity), (0, 12))
    draw, letters = ImageDraw.Draw(block), font(13)
    draw.text((0, 30), "0", MUTED, letters)
    draw.text((200, 30), f"peak or {MIN_FULL_SCALE:g}×", MUTED, letters, anchor="ra")
    draw.text((224, 10), f"The number {where} is its peak, as a multiple of an even spread (1×).", MUTED, letters)
    draw.text(
        (224, 30), f"Colour runs from zero to that peak, or to {MIN_FULL_SCALE:g}× if the peak is less.", MUTED, letters
    )
    return block


def first_in_columns(positions: np.ndarray, width: int) -> np.ndarray:
    """For each column of pixels, the element nearest to its left edge. `positions` ascend from 0 to 1."""
    first = np.searchsorted((positions[1:] + positions[:-1]) / 2, (np.arange(width) + 1e-6) / width)
    first[0] = 0
    return first


def heat_strip(relative: np.ndarray, positions: np.ndarray, rows: str, ticks: list[tuple[float, str]]) -> Image.Image:
    """The mean of `relative` (rows, n) and then each row, with their names and peaks, above an axis of `ticks`."""
    count = len(relative)
    # Where elements share a pixel it keeps the largest, so no peak is lost.
    first = first_in_columns(positions, STRIP)
    mean, each = np.maximum.reduceat(relative.mean(0), first), np.maximum.reduceat(relative, first, 1)
    pitch = max(1, min(_ROW, _TALLEST // count))
    top = _ROW + 6
    bottom = top + count * pitch if count > 1 else _ROW
    block = Image.new("RGB", (WIDTH, bottom + 32), "white")
    draw = ImageDraw.Draw(block)

    def name(y: float, text: str, values: np.ndarray) -> None:
        draw.text((LEFT - 8, y), text, INK, font(12), anchor="rm")
        draw.text((LEFT + STRIP + 8, y), peak_text(values), MUTED, font(12), anchor="lm")

    block.paste(Image.fromarray(heat(levels(mean))[None].repeat(_ROW, 0)), (LEFT, 0))
    name(_ROW / 2, f"mean of {count}" if count > 1 else "gradient" if rows == "gradient" else "attention", mean)
    if count > 1:
        block.paste(Image.fromarray(heat(levels(each)).repeat(pitch, 0)), (LEFT, top))
        for index in range(0, count, 2 ** max(0, math.ceil(math.log2(_LINE / pitch)))):
            name(top + (index + 0.5) * pitch, f"{rows} {index}", each[index])
    for position, text in ticks:
        x = LEFT + round(position * (STRIP - 1))
        draw.line((x, bottom, x, bottom + 4), MUTED)
        draw.text((x, bottom + 6), text, MUTED, font(12), anchor="ma")
    return block
