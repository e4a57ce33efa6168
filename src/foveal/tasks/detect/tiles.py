"""A large image as overlapping tiles at several scales, and which of a tile's boxes to believe."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from foveal.errors import ConfigError

DEFAULT_TILE, SMALLEST_TILE = 640, 128
_TILED_ABOVE, _MOST_BETWEEN_SCALES, _OVERLAP = 1.5, 2.6, 0.24
_EDGE = 0.01  # A box this near an inner edge, as a share of the tile, is taken to be cut by it.


class View(NamedTuple):
    window: tuple[int, int, int, int]
    inner: tuple[bool, bool, bool, bool] = (False,) * 4  # Whether the image goes on beyond each edge.
    least: float = 0.0  # A finer scale sees anything smaller than this whole, and better.

    def believes(self, boxes: Float[np.ndarray, "n 4"]) -> Bool[np.ndarray, " n"]:
        """Of corners in the image's pixels."""
        window = np.array(self.window)
        cut = (np.abs(boxes - window) < _EDGE * np.tile(window[2:] - window[:2], 2)) & np.array(self.inner)
        return ~cut.any(1) & ((boxes[:, 2:] - boxes[:, :2]).max(1) >= self.least)


def check_tile(tile: int) -> None:
    if tile < SMALLEST_TILE and tile:
        raise ConfigError(f"tile must be at least {SMALLEST_TILE} pixels, or 0 for no tiles; got {tile}.")


def views(width: int, height: int, tile: int) -> list[View]:
    """The whole image, and then ever smaller tiles down to `tile` pixels. With 0, the whole alone."""
    ratio = max(width, height) / tile if tile else 1
    steps = math.ceil(math.log(ratio, _MOST_BETWEEN_SCALES)) if ratio > _TILED_ABOVE else 0
    sides = [max(width, height), *(round(tile * ratio ** (step / steps)) for step in reversed(range(steps)))]
    return [
        View((x1, y1, x2, y2), (x1 > 0, y1 > 0, x2 < width, y2 < height), (_OVERLAP - 4 * _EDGE) * finer)
        for side, finer in zip(sides, [*sides[1:], 0], strict=True)
        for y1, y2 in _spans(height, side)
        for x1, x2 in _spans(width, side)
    ]


def _spans(length: int, side: int) -> list[tuple[int, int]]:
    if length <= 1.15 * side:  # Two tiles would be nearly the same.
        return [(0, length)]
    count = math.ceil((length - side) / (side * (1 - _OVERLAP)))
    return [(start, start + side) for start in (round((length - side) * index / count) for index in range(count + 1))]
