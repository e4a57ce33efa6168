"""How an image is cut into tiles, and the pixels of those that show anything."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.data.io.images.pixels import MID_GREY
from foveal.data.modalities.images.large import Box, LargeImage
from foveal.data.modalities.images.preprocess import Preprocessing, to_pixels

_TILE_PIXELS = 224  # Along a side: what backbones were trained on. Attention makes a larger tile dearer by the patch.
_RUN = 16  # Neighbouring tiles that are read at once.
_MOST_BLANK, _BLANK_FRACTION = 16.0, 0.1


class Axis:
    """The patches along one side, and the tiles that cover them. Where two overlap, each keeps its own half."""

    def __init__(self, pixels: int, scale: float, stride: int, tile: int) -> None:
        self.pixels, self.patches, self.tile = pixels, max(1, round(pixels * scale / stride)), tile
        self.starts = np.linspace(0, max(0, self.patches - tile), -(-self.patches // tile)).round().astype(int)
        self.bounds = np.r_[0, (self.starts[1:] + self.starts[:-1] + tile) // 2, self.patches]

    def __len__(self) -> int:
        return len(self.starts)

    def span(self, first: int, last: int) -> tuple[int, int]:
        """The patches that these tiles, and those between them, read."""
        return int(self.starts[first]), min(self.patches, int(self.starts[last]) + self.tile)

    def own(self, index: int) -> Tensor:
        return torch.arange(self.bounds[index], self.bounds[index + 1])

    def tile_at(self, fractions: Tensor) -> Tensor:
        """Which tile has each place, from 0 to 1 along the image."""
        return torch.bucketize(fractions * self.patches, torch.from_numpy(self.bounds[1:-1]), right=True)

    def over(self, finer: "Axis", index: int) -> dict[int, Tensor]:
        """The patches here that hold the centres of a finer tile's: by tile, their places among its own."""
        patches = (2 * finer.own(index) + 1) * self.patches // (2 * finer.patches)
        tiles = torch.bucketize(patches, torch.from_numpy(self.bounds[1:-1]), right=True)
        return {tile: patches[tiles == tile] - self.bounds[tile] for tile in tiles.unique().tolist()}

    def pixel(self, patch: float) -> float:
        return patch * self.pixels / self.patches


class Grid:
    """An image at a scale, resized to whole patches."""

    def __init__(self, size: tuple[int, int], scale: float, frame: Preprocessing, stride: int) -> None:
        self.rows = Axis(size[1], scale, stride, frame.height // stride)
        self.columns = Axis(size[0], scale, stride, frame.width // stride)
        self.frame, self.stride, self.shape = frame, stride, (len(self.rows), len(self.columns))
        self.tiles, self.patches = math.prod(self.shape), self.rows.patches * self.columns.patches

    @cached_property
    def sides(self) -> Tensor:
        return torch.tensor([self.rows.patches, self.columns.patches])

    def box(self, top: int, left: int, bottom: int, right: int) -> Box:
        """From patches to the original's pixels."""
        return self.columns.pixel(left), self.rows.pixel(top), self.columns.pixel(right), self.rows.pixel(bottom)

    def tile_at(self, coords: Tensor) -> Tensor:
        """The index of the tile at each y and x, from 0 to 1. Tiles are counted row by row."""
        y, x = coords.T.contiguous()
        return self.rows.tile_at(y) * self.shape[1] + self.columns.tile_at(x)

    def read(
        self, image: LargeImage, blank: float, chosen: np.ndarray | None = None
    ) -> Iterator[tuple[int, int, Tensor]]:
        """The row, column and pixels of each tile that is `chosen`, unless its levels span no more than `blank`."""
        stride, frame = self.stride, self.frame
        for row in range(self.shape[0]):
            columns = np.arange(self.shape[1]) if chosen is None else np.flatnonzero(chosen[row])
            for run in _runs(columns, whole=image.is_striped):
                (top, bottom), (left, right) = self.rows.span(row, row), self.columns.span(run[0], run[-1])
                size = (right - left) * stride, (bottom - top) * stride
                pixels = to_pixels(image.read(self.box(top, left, bottom, right), size).image)
                for column in run:
                    start = (self.columns.starts[column] - left) * stride
                    tile = pixels[:, :, start : start + frame.width].contiguous()
                    if contrast(tile) > blank:
                        lacking = 0, frame.width - tile.shape[2], 0, frame.height - tile.shape[1]
                        yield row, int(column), F.pad(tile, lacking, value=MID_GREY) if any(lacking) else tile


def _runs(columns: np.ndarray, *, whole: bool) -> list[np.ndarray]:
    if whole or not len(columns):
        return [columns] if len(columns) else []
    neighbours = np.split(columns, np.flatnonzero(np.diff(columns) > 1) + 1)
    return [run[start : start + _RUN] for run in neighbours for start in range(0, len(run), _RUN)]


def contrast(tile: Tensor) -> float:
    """The span of its levels, so that one speck is enough. Nodata has one level, and so none."""
    flat = tile.flatten(1)
    return float((flat.amax(1).float() - flat.amin(1)).max())


def blank_level(contrasts: Sequence[float]) -> float:
    """From some tiles of the training images. On a plain surface even a faint mark may be what counts."""
    return round(min(_MOST_BLANK, _BLANK_FRACTION * float(np.quantile(contrasts, 0.9))), 2) if contrasts else 0.0


def tile_size(height: float, width: float, scale: float, stride: int) -> tuple[int, int]:
    """In pixels, so that whole tiles cover an image of this size with little overlap."""
    patches = (max(1, round(side * scale / stride)) for side in (height, width))
    rows, columns = (math.ceil(count / max(1, round(count * stride / _TILE_PIXELS))) for count in patches)
    return rows * stride, columns * stride
