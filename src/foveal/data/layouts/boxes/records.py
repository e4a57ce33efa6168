"""Boxes as the readers find them (`Mark`, `Sheet`), and as they are once checked (`Box`, `Scene`)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from foveal.data.layouts.places import Place

Corners = tuple[float, float, float, float]

MAX_BOXES = 100_000  # Of one image. Crowds and aerial photos reach tens of thousands.
TOO_MANY_BOXES = f"one image is over the limit of {MAX_BOXES:,} boxes. Cut it into tiles."


def around(points: Sequence[float]) -> Corners:
    """The box around x, y, x, y and so on."""
    xs, ys = points[0::2], points[1::2]
    return min(xs), min(ys), max(xs), max(ys)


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


@dataclass(frozen=True)
class Scenes:
    source: Path
    layout: str
    """Words for the user, such as "COCO annotations"."""
    splits: dict[str, list[Scene]]
    """Keys are among train, val and test, in that order, and no split is empty. Data with no splits is all "train"."""
    notes: list[str]
    """What the user should hear."""
    skipped: int = 0
    """How many images were left out as unreadable."""

    @property
    def classes(self) -> list[str]:
        return sorted({box.label for scenes in self.splits.values() for scene in scenes for box in scene.boxes})


class Mark(NamedTuple):
    """A box as it was written."""

    place: Place
    label: str
    corners: Corners
    crowd: bool = False
    difficult: bool = False


class Sheet(NamedTuple):
    """What was written about one image."""

    place: Place  # Of the stated size, if there is one.
    image: Path  # Where it is, or else where it should be.
    split: str
    marks: list[Mark]
    size: tuple[float, float] | None = None  # The stated width and height.
    in_shares: bool = False  # Whether corners run from 0 to 1.


class Found(NamedTuple):
    """Annotations that have been recognised, and not yet read."""

    layout: str
    where: Path
    """The file or folder that selects them among other formats."""
    read: Callable[[list[str]], Iterable[Sheet]]
    """Gives the sheets, and adds to the notes."""
