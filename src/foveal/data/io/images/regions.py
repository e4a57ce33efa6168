"""Masks that have no file: they are drawn from the polygons and run lengths of annotations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

UNLABELLED = -1

# For each EXIF orientation: whether x, then y, runs backwards once the axes of a sideways image are exchanged.
REVERSED_AXES = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class Runs(NamedTuple):
    """A bitmap at a place in the image, as the lengths of its runs of 0 and 1 in turn."""

    lengths: np.ndarray
    left: int
    top: int
    width: int
    height: int
    order: Literal["C", "F"] = "C"  # By rows, or by columns as in COCO.

    def bitmap(self) -> np.ndarray:
        flat = np.repeat(np.arange(len(self.lengths)) % 2 == 1, self.lengths)
        return flat.reshape((self.height, self.width), order=self.order)


Region = Runs | np.ndarray  # Or a polygon's (n, 2) vertices, in pixels from the top left corner of the image.


@dataclass(frozen=True, eq=False)
class DrawnMask:
    """It can stand wherever the path of a mask can. With no regions it is all background."""

    image: Path
    width: int
    height: int
    regions: Sequence[tuple[str | None, Region]] = ()  # With their classes, or None if unlabelled. The last is on top.
    values: Mapping[str, int] = field(default_factory=dict)  # Of each class.
    background: int = 0
    orientation: int = 1  # EXIF's, if the regions were drawn on the image as it lay on its side.
    form: Literal["index", "palette", "colour"] = "index"
    palette: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"the mask of {self.image}"

    def draw(self) -> np.ndarray:
        mask = np.full((self.height, self.width), self.background, np.int32)
        for label, region in self.regions:
            if isinstance(region, Runs):
                left, top, inside = region.left, region.top, region.bitmap()
            else:
                left, top, inside = _filled(region, self.width, self.height)
            window = mask[max(top, 0) : max(top + len(inside), 0), max(left, 0) : max(left + inside.shape[1], 0)]
            inside = inside[max(-top, 0) :, max(-left, 0) :][: len(window), : window.shape[1]]
            window[inside] = UNLABELLED if label is None else self.values[label]
        if self.orientation not in REVERSED_AXES:
            return mask
        reverse_x, reverse_y = REVERSED_AXES[self.orientation]
        return np.ascontiguousarray(mask.T[:: -1 if reverse_y else 1, :: -1 if reverse_x else 1])


def _filled(polygon: np.ndarray, width: int, height: int) -> tuple[int, int, np.ndarray]:
    """The left, top and bitmap of the pixels whose centres are inside. Pillow would fill the edge's too."""
    start, end = polygon.astype(float), np.roll(polygon, 1, 0).astype(float)
    left, top = np.floor(start.min(0)).clip(0, (width, height)).astype(int)
    right, bottom = np.ceil(start.max(0)).clip(0, (width, height)).astype(int)
    centres = np.arange(top, bottom) + 0.5
    rows, edges = np.nonzero((start[:, 1] <= centres[:, None]) != (end[:, 1] <= centres[:, None]))
    (x1, y1), (x2, y2) = start[edges].T, end[edges].T
    columns = np.ceil(x1 + (centres[rows] - y1) * (x2 - x1) / (y2 - y1) - 0.5).clip(left, right).astype(int)
    crossings = np.zeros((bottom - top, right - left + 1), bool)
    np.logical_xor.at(crossings, (rows, columns - left), True)
    return left, top, np.logical_xor.accumulate(crossings, 1)[:, :-1]
