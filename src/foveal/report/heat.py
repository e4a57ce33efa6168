"""The scale on which attention is coloured, and its heat map along a sequence."""

import math

import matplotlib
import numpy as np
from PIL import Image, ImageDraw

from foveal.report.colours import INK, MUTED
from foveal.report.lettering import font
from foveal.report.sheets import WIDTH

# Colour runs from zero to a map's peak, but to no less than this multiple of uniform attention.
# Stretching every map to its own range would make a ripple look like a sharp focus.
MIN_FULL_SCALE = 4.0

LEFT, RIGHT = 130, 70  # Room beside a strip for names and for figures.
STRIP = WIDTH - LEFT - RIGHT
_TALLEST, _ROW, _LINE = 384, 18, 14


def gains(weights: np.ndarray, count: int) -> np.ndarray:
    """Each row of `weights` (rows, count), in multiples of attention spread evenly."""
    if weights.ndim != 2 or weights.shape[1] != count or not len(weights):
        raise ValueError(f"weights must have the shape (rows, {count}), got {weights.shape}.")
    gain = weights.astype(np.float32)
    gain[~np.isfinite(gain)] = 0
    totals = gain.sum(1, keepdims=True)
    gain *= count / np.where(totals > 1e-20, totals, np.inf)
    return gain


def levels(gain: np.ndarray) -> np.ndarray:
    """From 0 to 1 along the last axis, where 1 is the peak, or `MIN_FULL_SCALE` if the peak is less."""
    return gain / gain.max(-1, keepdims=True, initial=MIN_FULL_SCALE)


def heat(level: np.ndarray) -> np.ndarray:
    return matplotlib.colormaps["inferno"](level, bytes=True)[..., :3]


def peak_text(gain: np.ndarray) -> str:
    peak = float(gain.max())
    return f"{peak:.1f}×" if peak < 100 else f"{peak:,.0f}×"


def legend(opacity: float, where: str = "on a tile") -> Image.Image:
    block = Image.new("RGB", (820, 76), "white")
    ramp = Image.fromarray(heat(np.linspace(0, 1, 200))[None].repeat(14, 0))
    block.paste(Image.blend(Image.new("RGB", ramp.size, "grey"), ramp, opacity), (0, 12))
    draw, letters = ImageDraw.Draw(block), font(13)
    draw.text((0, 30), "0", MUTED, letters)
    draw.text((200, 30), f"peak or {MIN_FULL_SCALE:g}×", MUTED, letters, anchor="ra")
    draw.text((224, 10), f"The figure {where} is its peak, as a multiple of an even spread (1×).", MUTED, letters)
    draw.text(
        (224, 30), f"Colour runs from zero to that peak, or to {MIN_FULL_SCALE:g}× if the peak is less.", MUTED, letters
    )
    return block


def first_in_columns(places: np.ndarray, width: int) -> np.ndarray:
    """For each column of pixels, the element nearest to its left edge. `places` ascend from 0 to 1."""
    first = np.searchsorted((places[1:] + places[:-1]) / 2, (np.arange(width) + 1e-6) / width)
    first[0] = 0
    return first


def heat_strip(gain: np.ndarray, places: np.ndarray, rows: str, ticks: list[tuple[float, str]]) -> Image.Image:
    """The mean of `gain` (rows, n) and then each row, with their names and peaks, above an axis of `ticks`."""
    count = len(gain)
    # Where elements share a pixel it keeps the largest, so no peak is lost.
    first = first_in_columns(places, STRIP)
    mean, each = np.maximum.reduceat(gain.mean(0), first), np.maximum.reduceat(gain, first, 1)
    pitch = max(1, min(_ROW, _TALLEST // count))
    top = _ROW + 6
    bottom = top + count * pitch if count > 1 else _ROW
    block = Image.new("RGB", (WIDTH, bottom + 32), "white")
    draw = ImageDraw.Draw(block)

    def name(y: float, words: str, values: np.ndarray) -> None:
        draw.text((LEFT - 8, y), words, INK, font(12), anchor="rm")
        draw.text((LEFT + STRIP + 8, y), peak_text(values), MUTED, font(12), anchor="lm")

    block.paste(Image.fromarray(heat(levels(mean))[None].repeat(_ROW, 0)), (LEFT, 0))
    name(_ROW / 2, f"mean of {count}" if count > 1 else "gradient" if rows == "gradient" else "attention", mean)
    if count > 1:
        block.paste(Image.fromarray(heat(levels(each)).repeat(pitch, 0)), (LEFT, top))
        for index in range(0, count, 2 ** max(0, math.ceil(math.log2(_LINE / pitch)))):
            name(top + (index + 0.5) * pitch, f"{rows} {index}", each[index])
    for place, words in ticks:
        x = LEFT + round(place * (STRIP - 1))
        draw.line((x, bottom, x, bottom + 4), MUTED)
        draw.text((x, bottom + 6), words, MUTED, font(12), anchor="ma")
    return block
