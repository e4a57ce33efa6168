"""Fit the boxes of any format to their image: turned, scaled and clipped."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.images.decoding import ImageHeader
from foveal.data.io.images.regions import REVERSED_AXES
from foveal.data.layouts.boxes.annotations import Annotation, Corners, Shape, bounds, box_polygon
from foveal.errors import DatasetError

MAX_BOXES = 100_000  # Of one image. Crowds and aerial photos reach tens of thousands.
MARGIN = 0.1  # How far a box may reach outside, as a fraction of the image's side.
MIN_MARGIN_PIXELS = 2

Changes = defaultdict[tuple[str, str, str], list[str]]  # The images, by the action, noun and reason of a note.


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


class Canvas(NamedTuple):
    """The picture that the shapes were drawn on."""

    width: float
    height: float
    orientation: int = 1  # EXIF's, if it lay on its side.


def canvas_of(annotation: Annotation, header: ImageHeader, changes: Changes) -> Canvas:
    if not annotation.shapes:
        return Canvas(header.width, header.height)
    name, (width, height) = annotation.image.name, annotation.size or header[:2]
    # Each side of the smaller size may be off by a pixel.
    slack = max(width, height, header.width, header.height)
    upright = abs(width * header.height - height * header.width) <= slack
    stored = header.sideways and abs(height * header.height - width * header.width) <= slack
    if not (upright or stored):
        raise DatasetError(
            f"{annotation.file}: {name} is annotated as {width:g}×{height:g}, but is {header.width}×{header.height}. "
            "If it was cropped, turned or stretched since labelling, put the original back. If the boxes fit it as it "
            "is, correct the size."
        )
    turn = not upright or (stored and width != height and (height, width) == header[:2])
    if turn:
        changes["Turned upright the boxes of", "image", "labelled without the EXIF rotation"].append(name)
    elif header.orientation != 1 and (stored or not header.sideways or not annotation.size):
        changes["Took as upright the boxes of", "image", "with an EXIF rotation"].append(name)
    if ((height, width) if turn else (width, height)) != header[:2]:
        changes["Scaled the boxes of", "image", "resized since labelling"].append(name)
    return Canvas(width, height, header.orientation if turn else 1)


def fit_boxes(annotation: Annotation, header: ImageHeader, canvas: Canvas, changes: Changes) -> Scene:
    name, (width, height) = annotation.image.name, header[:2]
    if len(annotation.shapes) > MAX_BOXES:
        raise DatasetError(f"{annotation.file}: {name} is over the limit of {MAX_BOXES:,} boxes. Cut it into tiles.")
    if not annotation.normalised and max(canvas[:2]) >= 16 and _are_fractions(annotation.shapes):
        raise DatasetError(
            f"{annotation.file}: the boxes of {name} seem to be in fractions of the image, from 0 to 1, and this "
            f"format has pixels. Multiply x by the width ({canvas.width:g}) and y by the height ({canvas.height:g})."
        )
    boxes: set[Box] = set()
    for shape in annotation.shapes:
        x1, y1, x2, y2 = _upright(_fractions(shape, annotation, canvas, changes), canvas.orientation)
        x1, y1, x2, y2 = x1 * width, y1 * height, x2 * width, y2 * height
        if max(-x1, -y1, x2 - width, y2 - height) > 1.005:
            changes["Clipped", "box", "that reached over a pixel outside the image"].append(name)
        corners = _clip(x1, width), _clip(y1, height), _clip(x2, width), _clip(y2, height)
        if corners[0] >= corners[2] or corners[1] >= corners[3]:
            changes["Left out", "box", "with no area"].append(name)
        elif (box := Box(shape.label, corners, shape.crowd, shape.difficult)) in boxes:
            changes["Left out", "box", "that repeated another"].append(name)
        else:
            boxes.add(box)
    return Scene(annotation.image, width, height, tuple(sorted(boxes)))


def _are_fractions(shapes: list[Shape]) -> bool:
    """Fractions that are read as pixels all fall in the first pixel or two."""
    boxes = [shape.corners for shape in shapes]
    fractional = (x1 != x2 and y1 != y2 and any(x % 1 for x in (x1, y1, x2, y2)) for x1, y1, x2, y2 in boxes)
    return all(max(box) <= 1.5 for box in boxes) and any(fractional)


def _fractions(shape: Shape, annotation: Annotation, canvas: Canvas, changes: Changes) -> Corners:
    (x1, y1, x2, y2), (width, height, _) = shape.corners, canvas
    if x1 > x2 or y1 > y2:
        changes["Put the corners of", "box", "in order"].append(annotation.image.name)
        (x1, x2), (y1, y2) = sorted((x1, x2)), sorted((y1, y2))
    if shape.angle:
        x1, y1, x2, y2 = bounds(box_polygon(shape, (width, height) if annotation.normalised else (1, 1)))
    if shape.angle or not annotation.normalised:
        x1, y1, x2, y2 = x1 / width, y1 / height, x2 / width, y2 / height
    if (shape.angle or shape.may_overhang) and 0 <= x1 + x2 <= 2 and 0 <= y1 + y2 <= 2:
        return x1, y1, x2, y2
    for outside, side in ((max(-x1, x2 - 1), width), (max(-y1, y2 - 1), height)):
        if outside > max(MARGIN, MIN_MARGIN_PIXELS / side) + 1e-9:
            raise DatasetError(
                f"{annotation.file}: the box from ({x1 * width:g}, {y1 * height:g}) to ({x2 * width:g}, "
                f"{y2 * height:g}) reaches far outside {annotation.image.name}, which is {width:g}×{height:g}. "
                "Correct or remove it. COCO gives left, top, width and height, and YOLO a centre, width and height."
            )
    return x1, y1, x2, y2


def _upright(fractions: Corners, orientation: int) -> Corners:
    if orientation not in REVERSED_AXES:
        return fractions
    (y1, x1, y2, x2), (reverse_x, reverse_y) = fractions, REVERSED_AXES[orientation]
    x1, x2 = (1 - x2, 1 - x1) if reverse_x else (x1, x2)
    y1, y2 = (1 - y2, 1 - y1) if reverse_y else (y1, y2)
    return x1, y1, x2, y2


def _clip(value: float, side: float) -> float:
    # Rounding twice lets a tie such as 10.125 fall the same way, whichever arithmetic led to it.
    return round(round(min(max(0.0, value), float(side)), 8), 2)
