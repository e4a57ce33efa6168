"""Boxes as the formats give them, and as they are once fitted to their image: turned, scaled and clipped."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from foveal.data.io.images.decoding import ImageHeader
from foveal.data.io.images.regions import REVERSED_AXES, Region
from foveal.data.io.text import Place
from foveal.data.layouts.boxes.shapes import Corners, bounds, rectangle, rotated
from foveal.data.layouts.common import add_note

MAX_BOXES = 100_000  # Of one image. Crowds and aerial photos reach tens of thousands.
TOO_MANY_BOXES = f"one image is over the limit of {MAX_BOXES:,} boxes. Cut it into tiles."
MARGIN = 0.1  # How far a box may reach outside, as a fraction of the image's side.
MIN_MARGIN_PIXELS = 2

_NOTES = {  # The action, noun and reason for each kind of change.
    "turned": ("Turned upright the boxes of", "image", "labelled without the EXIF rotation"),
    "assumed": ("Took as upright the boxes of", "image", "with an EXIF rotation"),
    "scaled": ("Scaled the boxes of", "image", "resized since labelling"),
    "swapped": ("Put the corners of", "box", "in order"),
    "clipped": ("Clipped", "box", "that reached over a pixel outside the image"),
    "flat": ("Left out", "box", "with no area"),
    "repeated": ("Left out", "box", "that repeated another"),
}
Changes = defaultdict[str, list[object]]  # Where each kind was made.


class Box(NamedTuple):
    label: str
    corners: Corners
    """x1, y1, x2, y2 in pixels of the upright original image, clipped to it and rounded to 0.01."""
    crowd: bool = False
    difficult: bool = False


class Scene(NamedTuple):
    path: Path
    width: int  # Of the upright image.
    height: int
    boxes: tuple[Box, ...]
    """Sorted by label and corners, so that every format gives the same tuple. A background image has none."""


class RawBox(NamedTuple):
    """A box as it was written."""

    place: Place
    label: str
    corners: Corners
    crowd: bool = False
    difficult: bool = False
    category: int | str | None = None  # The id of its class in the data.
    angle: float = 0  # In degrees, clockwise about its centre.
    regions: Sequence[Region] = ()  # The object's outline, in the units of `corners`.
    layer: float = 0  # Where outlines overlap, the higher is on top.
    may_overhang: bool = False  # Whether only its centre need lie in the image, as with a circle.


class Annotation(NamedTuple):
    """What was written about one image."""

    place: Place  # Of the stated size, if there is one.
    image: Path  # Where it is, or else where it should be.
    split: str
    boxes: list[RawBox]
    size: tuple[float, float] | None = None  # The stated width and height.
    normalised: bool = False  # Whether corners run from 0 to 1.
    annotated: bool = True  # False for an image that merely lies among the annotated ones.


class Source(NamedTuple):
    """Annotations that have been recognised, and not yet read."""

    layout: str
    path: Path  # The file or folder that selects them among other formats.
    read: Callable[[list[str]], Iterable[Annotation]]  # It adds to the notes.
    boxed: bool = True  # Whether a quick look shows it to be for a detector,
    outlined: bool = False  # and whether for a segmenter.


def to_category(text: str) -> int | str | None:
    return int(text) if re.fullmatch(r"-?(?:0|[1-9]\d{0,17})", text) else text or None


def note_changes(changes: Changes, notes: list[str]) -> None:
    for change, (action, noun, reason) in _NOTES.items():
        add_note(notes, action, changes[change], noun, reason)


def fit_boxes(annotation: Annotation, header: ImageHeader, changes: Changes) -> Scene:
    boxes: set[Box] = set()
    if annotation.boxes:
        width, height, turn = canvas_of(annotation, header, changes)
        _check_units(annotation, width, height)
    for raw in annotation.boxes:
        fractions = _fractions(raw, annotation, width, height, changes)
        corners = _upright(fractions, header.orientation) if turn else fractions
        x1, y1, x2, y2 = (value * side for value, side in zip(corners, 2 * header[:2], strict=True))
        if max(-x1, -y1, x2 - header.width, y2 - header.height) > 1.005:
            changes["clipped"].append(raw.place)
        corners = _clip(x1, header.width), _clip(y1, header.height), _clip(x2, header.width), _clip(y2, header.height)
        if corners[0] >= corners[2] or corners[1] >= corners[3]:
            changes["flat"].append(raw.place)
        elif (box := Box(raw.label, corners, raw.crowd, raw.difficult)) in boxes:
            changes["repeated"].append(raw.place)
        else:
            boxes.add(box)
    return Scene(annotation.image, header.width, header.height, tuple(sorted(boxes)))


def canvas_of(annotation: Annotation, header: ImageHeader, changes: Changes) -> tuple[float, float, bool]:
    """The width and height of the picture that the boxes were drawn on, and whether it lay on its side."""
    name, (width, height) = annotation.image.name, annotation.size or header[:2]
    upright = _same_shape(width, height, header.width, header.height)
    stored = header.sideways and _same_shape(height, width, header.width, header.height)
    if not (upright or stored):
        raise annotation.place.error(
            f"{name} is annotated as {width:g}×{height:g}, but is {header.width}×{header.height}. If it was cropped, "
            "turned or stretched since labelling, put the original back. If the boxes fit it as it is, "
            "correct the size."
        )
    turn = not upright or (stored and width != height and (height, width) == header[:2])
    if turn:
        changes["turned"].append(name)
    elif header.orientation != 1 and (stored or not header.sideways or not annotation.size):
        changes["assumed"].append(name)
    if ((height, width) if turn else (width, height)) != header[:2]:
        changes["scaled"].append(name)
    return width, height, turn


def box_polygon(raw: RawBox, annotation: Annotation, width: float, height: float) -> np.ndarray:
    """In pixels, since a rotation is not one in fractions of unequal sides."""
    return rotated(rectangle(raw.corners) * ((width, height) if annotation.normalised else 1), raw.angle)


def _fractions(raw: RawBox, annotation: Annotation, width: float, height: float, changes: Changes) -> Corners:
    x1, y1, x2, y2 = raw.corners
    if x1 > x2 or y1 > y2:
        changes["swapped"].append(raw.place)
        x1, y1, x2, y2 = bounds(rectangle(raw.corners))
    if raw.angle:
        x1, y1, x2, y2 = bounds(box_polygon(raw, annotation, width, height))
    if raw.angle or not annotation.normalised:
        x1, y1, x2, y2 = x1 / width, y1 / height, x2 / width, y2 / height
    if (raw.angle or raw.may_overhang) and 0 <= x1 + x2 <= 2 and 0 <= y1 + y2 <= 2:
        return x1, y1, x2, y2
    for outside, side in ((max(-x1, x2 - 1), width), (max(-y1, y2 - 1), height)):
        if outside > max(MARGIN, MIN_MARGIN_PIXELS / side) + 1e-9:
            hint = ' "bbox" is left, top, width and height.' if raw.place.unit == "annotation" else ""
            hint = " A row is class, centre x, centre y, width and height." if annotation.normalised else hint
            raise raw.place.error(
                f"the box from ({x1 * width:g}, {y1 * height:g}) to ({x2 * width:g}, {y2 * height:g}) reaches far "
                f"outside {annotation.image.name}, which is {width:g}×{height:g}. Correct or remove the box.{hint}"
            )
    return x1, y1, x2, y2


def _clip(value: float, side: float) -> float:
    # Rounding twice lets a tie such as 10.125 fall the same way, whichever arithmetic led to it.
    return round(round(min(max(0.0, value), float(side)), 8), 2)


def _same_shape(width: float, height: float, other_width: int, other_height: int) -> bool:
    """Whether one size is the other at some scale, with each side of the smaller one off by a pixel at most."""
    return abs(width * other_height - height * other_width) <= max(width, height, other_width, other_height)


def _upright(fractions: Corners, orientation: int) -> Corners:
    y1, x1, y2, x2 = fractions
    reverse_x, reverse_y = REVERSED_AXES[orientation]
    if reverse_x:
        x1, x2 = 1 - x2, 1 - x1
    if reverse_y:
        y1, y2 = 1 - y2, 1 - y1
    return x1, y1, x2, y2


def _check_units(annotation: Annotation, width: float, height: float) -> None:
    """Fractions that are read as pixels all fall in the first pixel or two."""
    if annotation.normalised or max(width, height) < 16 or any(max(box.corners) > 1.5 for box in annotation.boxes):
        return
    for box in annotation.boxes:
        x1, y1, x2, y2 = box.corners
        if x1 != x2 and y1 != y2 and any(value % 1 for value in box.corners):
            raise box.place.error(
                f"the boxes of {annotation.image.name} seem to be in fractions of the image, from 0 to 1, and "
                "this format has "
                f"pixels. Multiply x by the width ({width:g}) and y by the height ({height:g})."
            )
