"""The shapes that annotation tools draw, as checked regions."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from foveal.data.io.images.decoding import MAX_PIXELS
from foveal.data.io.images.regions import Region, Runs
from foveal.data.io.text import Place
from foveal.data.layouts.common import to_number

Corners = tuple[float, float, float, float]

_ELLIPSE_VERTICES = 64


def to_polygon(values: Any, place: Place) -> np.ndarray:
    """From x, y, x, y and so on, or from pairs."""
    if isinstance(values, list) and values and all(isinstance(pair, list) and len(pair) == 2 for pair in values):
        values = [value for pair in values for value in pair]
    if not (isinstance(values, list) and len(values) >= 4 and len(values) % 2 == 0):
        raise place.error("a shape's points are not two or more pairs of x and y. Draw it again, or remove it.")
    return np.array([to_number(value, "a point's coordinate", place) for value in values]).reshape(-1, 2)


def to_runs(lengths: Any, window: Sequence[Any], order: Literal["C", "F"], place: Place) -> Runs:
    """`window` is left, top, width and height."""
    left, top, width, height = (round(to_number(value, "a mask's place or size", place)) for value in window)
    if not (min(width, height) > 0 and width * height <= MAX_PIXELS):
        raise place.error(f"a mask is {width}×{height}. It must have from 1 to {MAX_PIXELS:,} pixels.")
    whole = isinstance(lengths, list) and all(type(length) is int and length >= 0 for length in lengths)
    if not whole or sum(lengths) != width * height:
        raise place.error(f"a mask's run lengths do not add up to its {width}×{height} pixels. Export it again.")
    return Runs(np.array(lengths, np.int32), left, top, width, height, order)


def rectangle(corners: Corners) -> np.ndarray:
    x1, y1, x2, y2 = corners
    return np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], float)


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_VERTICES, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], 1)


def rotated(polygon: np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise in the image, about its centre."""
    cos, sin, centre = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), polygon.mean(0)
    return (polygon - centre) @ np.array([(cos, sin), (-sin, cos)]) + centre


def centred(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def bounds(*regions: Region) -> Corners:
    """The box around them. That of an empty bitmap has no area."""
    points = np.concatenate([_extent(region) if isinstance(region, Runs) else region for region in regions])
    x1, y1, x2, y2 = map(float, (*points.min(0), *points.max(0)))
    return x1, y1, x2, y2


def _extent(runs: Runs) -> np.ndarray:
    bitmap = runs.bitmap()
    xs, ys = np.flatnonzero(bitmap.any(0)), np.flatnonzero(bitmap.any(1))
    return np.add([(xs[0], ys[0]), (xs[-1] + 1, ys[-1] + 1)] if len(xs) else [(0, 0)], (runs.left, runs.top))
