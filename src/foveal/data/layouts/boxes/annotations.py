"""The one record that every format of boxes and outlines is read into, and the shapes that it can hold."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from foveal.data.io.images.decoding import MAX_PIXELS
from foveal.data.io.images.regions import Region, Runs
from foveal.data.layouts.fields import to_number

Corners = tuple[float, float, float, float]

_ELLIPSE_VERTICES = 64


class Shape(NamedTuple):
    """An object as it was written."""

    label: str
    corners: Corners
    crowd: bool = False
    difficult: bool = False
    category: int | str | None = None  # The id of its class in the data.
    angle: float = 0  # In degrees, clockwise about its centre.
    regions: Sequence[Region] = ()  # Its outline, in the units of `corners`.
    layer: float = 0  # Where outlines overlap, the higher is on top.
    may_overhang: bool = False  # Whether only its centre need lie in the image, as with a circle.


class Annotation(NamedTuple):
    """What was written about one image."""

    file: Path | None  # None for an image that merely lies among the annotated ones.
    image: Path  # Where it is, or else where it should be.
    split: str | None
    shapes: list[Shape]
    size: tuple[float, float] | None = None  # The stated width and height.
    normalised: bool = False  # Whether corners run from 0 to 1.


class Source(NamedTuple):
    """Annotations that have been recognised, and not yet read."""

    layout: str
    path: Path  # The file or folder that selects them among other formats.
    read: Callable[[list[str]], Iterable[Annotation]]  # It adds to the notes.
    boxed: bool = True  # Whether a quick look shows it to be for a detector,
    outlined: bool = False  # and whether for a segmenter.


def to_category(text: str) -> int | str | None:
    return int(text) if re.fullmatch(r"-?(?:0|[1-9]\d{0,17})", text) else text or None


def to_polygon(values: list[Any]) -> np.ndarray:
    """From x, y, x, y and so on, or from pairs."""
    if values and all(isinstance(pair, list) and len(pair) == 2 for pair in values):
        values = [value for pair in values for value in pair]
    if not isinstance(values, list) or len(values) < 4 or len(values) % 2:
        raise ValueError("a shape's points are not two or more pairs of x and y")
    return np.array(list(map(to_number, values))).reshape(-1, 2)


def to_runs(lengths: list[int], window: Iterable[Any], order: Literal["C", "F"]) -> Runs:
    """`window` is left, top, width and height."""
    left, top, width, height = (round(to_number(value)) for value in window)
    if not (min(width, height) > 0 and width * height <= MAX_PIXELS):
        raise ValueError(f"a mask is {width}×{height}, and must have from 1 to {MAX_PIXELS:,} pixels")
    if not all(type(length) is int and length >= 0 for length in lengths) or sum(lengths) != width * height:
        raise ValueError(f"a mask's run lengths do not add up to its {width}×{height} pixels")
    return Runs(np.array(lengths, np.int32), left, top, width, height, order)


def centred(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def ellipse(x: float, y: float, radius_x: float, radius_y: float) -> np.ndarray:
    angles = np.linspace(0, 2 * math.pi, _ELLIPSE_VERTICES, endpoint=False)
    return np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], 1)


def rotated(polygon: np.ndarray, degrees: float) -> np.ndarray:
    """Clockwise in the image, about its centre."""
    cos, sin, centre = math.cos(math.radians(degrees)), math.sin(math.radians(degrees)), polygon.mean(0)
    return (polygon - centre) @ np.array([(cos, sin), (-sin, cos)]) + centre


def box_polygon(shape: Shape, scale: tuple[float, float]) -> np.ndarray:
    """`scale` leads to pixels, since a rotation is not one in fractions of unequal sides."""
    x1, y1, x2, y2 = shape.corners
    return rotated(np.array([(x1, y1), (x2, y1), (x2, y2), (x1, y2)], float) * scale, shape.angle)


def bounds(*regions: Region) -> Corners:
    """The box around them. That of an empty bitmap has no area."""
    points = np.concatenate([_extent(region) if isinstance(region, Runs) else region for region in regions])
    x1, y1, x2, y2 = map(float, (*points.min(0), *points.max(0)))
    return x1, y1, x2, y2


def _extent(runs: Runs) -> np.ndarray:
    bitmap = runs.bitmap()
    xs, ys = np.flatnonzero(bitmap.any(0)), np.flatnonzero(bitmap.any(1))
    return np.add([(xs[0], ys[0]), (xs[-1] + 1, ys[-1] + 1)] if len(xs) else [(0, 0)], (runs.left, runs.top))
