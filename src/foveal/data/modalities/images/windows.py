"""Large images with masks, as windows of the model's size at one scale."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Int, Shaped
from torch import Tensor

from foveal.config.checking import within
from foveal.data.dataset import Record
from foveal.data.io.images.decoding import ImageSource, is_tiff_file
from foveal.data.io.images.mask_regions import mask_regions
from foveal.data.io.images.pixels import MID_GREY
from foveal.data.layouts.masks import IGNORED, Legend, class_indices, load_mask
from foveal.data.modalities.images.large import LargeImage
from foveal.data.modalities.images.masks import MaskSet
from foveal.data.modalities.images.preprocess import Preprocessing, to_pixels
from foveal.text import printable

Box = tuple[int, int, int, int]  # Left, top, right and bottom, in pixels of the upright original.
Size = tuple[int, int]  # Width and height.

_LEFT_OUT = 0.15  # Of a window: a narrower remainder is not worth one more.


class Crop(NamedTuple):
    """A part of an image file. It is the `input` of a block's or a window's record."""

    path: Path
    box: Box

    def __str__(self) -> str:
        return f"{printable(self.path)} at {','.join(map(str, self.box))}"


def crop_of(record: Record) -> Crop:
    """A whole scene is a crop too."""
    is_crop = isinstance(record.input, Crop)
    return record.input if is_crop else Crop(record.input, (0, 0, record.stats.width, record.stats.height))


def cropped(record: Record, box: Box) -> Record:
    """Its digest is the scene's with the box, as in 0123456789abcdef@0,0,640,640."""
    digest = f"{record.digest.partition('@')[0]}@{','.join(map(str, box))}"
    return record._replace(input=Crop(crop_of(record).path, box), digest=digest)


def size_of(box: Sequence[int]) -> Size:
    return box[2] - box[0], box[3] - box[1]


def fitted(size: Size, side: int) -> Size:
    """With at most `side` pixels along the longer side."""
    factor = min(1.0, side / max(size))
    return max(1, round(size[0] * factor)), max(1, round(size[1] * factor))


def centres(start: float, stop: float, count: int) -> np.ndarray:
    """The pixel at the centre of each of `count` equal parts of a span."""
    return (start + (np.arange(count) + 0.5) * (stop - start) / count).astype(int)


@dataclass(frozen=True)
class Tiling:
    """How a model reads an image in tiles. A tile's size is that of its preprocessing."""

    scale: float = within(2**-8, 4, default=1.0)  # The model's pixels for each of the image's.
    overlap: float = within(0, 0.5, default=0.125)  # The least fraction of a tile that it shares with the next.

    def scaled(self, size: Size) -> Size:
        return max(1, round(size[0] * self.scale)), max(1, round(size[1] * self.scale))

    def extent(self, frame: Preprocessing) -> Size:
        """What a tile covers of the original."""
        return max(1, round(frame.width / self.scale)), max(1, round(frame.height / self.scale))

    def starts(self, length: int, tile: int) -> list[int]:
        """Of the tiles that predict one axis, in the model's pixels. They are evenly spread from end to end."""
        return _spread(length, tile, 1 + math.ceil(max(0, length - tile) / (tile * (1 - self.overlap))))

    def count(self, box: Box, frame: Preprocessing) -> int:
        """Of the tiles that predict a box."""
        width, height = self.scaled(size_of(box))
        return len(self.starts(width, frame.width)) * len(self.starts(height, frame.height))

    def windows(self, box: Box, frame: Preprocessing) -> list[Box]:
        """For training: they lie inside the box, and cover it with as little overlap as they can."""
        spans = []
        for start, length, side in zip(box[:2], size_of(box), self.extent(frame), strict=True):
            starts = _spread(length, side, max(1, math.ceil(length / side - _LEFT_OUT)))
            spans.append([(start + x, start + min(x + side, length)) for x in starts])
        return _grid(*spans)

    def blocks(self, size: Size, frame: Preprocessing, windows: int) -> list[Box]:
        """They partition a scene, and are so many `windows` across. The last of a row or column takes the remainder."""
        sides = (windows * side for side in self.extent(frame))
        edges = ([*range(0, max(1, length - side + 1), side), length] for length, side in zip(size, sides, strict=True))
        return _grid(*(list(pairwise(own)) for own in edges))


def _spread(length: int, side: int, count: int) -> list[int]:
    return [round(max(0, length - side) * index / max(1, count - 1)) for index in range(count)]


def _grid(columns: Sequence[tuple[int, int]], rows: Sequence[tuple[int, int]]) -> list[Box]:
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def open_scene(source: ImageSource, frame: Preprocessing, scale: float) -> LargeImage:
    return LargeImage(source, frame.decoding, frame.channels, scale)


def padded_to(pixels: Tensor, frame: Preprocessing, value: int = MID_GREY) -> Tensor:
    """At the right and the bottom, where an image is smaller than a tile."""
    return F.pad(pixels, (0, frame.width - pixels.shape[-1], 0, frame.height - pixels.shape[-2]), value=value)


class SceneMask:
    """The classes in any box of a scene, whatever the size of its mask."""

    def __init__(self, record: Record, legend: Legend) -> None:
        self._source, self._legend, self._size = record.target, legend, (record.stats.width, record.stats.height)
        with ExitStack() as resources:
            self._regions = resources.enter_context(mask_regions(record.target))
            self._whole = np.empty((0, 0), np.int16) if self._regions else load_mask(record.target, legend)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def read(self, box: Box, size: Size) -> np.ndarray:
        """By nearest neighbour."""
        own = (self._regions.width, self._regions.height) if self._regions else self._whole.shape[::-1]
        ratios = own[0] / self._size[0], own[1] / self._size[1]
        columns, rows = (centres(box[i] * ratios[i], box[i + 2] * ratios[i], size[i]) for i in (0, 1))
        if not self._regions:
            return self._whole.take(rows, 0).take(columns, 1)
        across, down = (slice(x[0], x[-1] + 1, max(1, int(x[-1] - x[0]) // len(x) // 2)) for x in (columns, rows))
        classes = class_indices(self._regions.read(down, across), self._legend, self._source)
        return classes.take((rows - down.start) // down.step, 0).take((columns - across.start) // across.step, 1)


class WindowSet(MaskSet):
    """Each record is a `Crop` of at most one tile. It is quickest if those of a scene come together."""

    def __init__(self, records: Sequence[Record], legend: Legend, preprocessing: Preprocessing, tiling: Tiling) -> None:
        super().__init__(records, legend, preprocessing)
        self.tiling = tiling

    def pixels(self, indices: Tensor) -> Shaped[Tensor, "b c h w"]:
        if self.cache is not None:
            return self.cache[indices]
        found = []
        for scene, windows in self._by_scene(indices):
            with self._image(scene) as image:
                found += [padded_to(to_pixels(image.read(*x).image), self.preprocessing) for x in windows]
        return torch.stack(found)

    def resized_masks(self, indices: Tensor) -> Int[Tensor, "b h w"]:
        """A pixel that has no value has no class."""
        if self._masks is not None:
            return self._masks[indices]
        found = []
        for scene, windows in self._by_scene(indices):
            with SceneMask(scene, self.legend) as mask:
                classes = [mask.read(*window) for window in windows]
            if is_tiff_file(scene.input.path):
                with self._image(scene) as image:
                    for own, window in zip(classes, windows, strict=True):
                        if (missing := image.read(*window).missing) is not None:
                            own[missing] = IGNORED
            found += [padded_to(torch.from_numpy(own), self.preprocessing, IGNORED) for own in classes]
        return torch.stack(found)

    def mask(self, index: int) -> np.ndarray:
        """At the tile's size."""
        return self.resized_masks(torch.tensor([index]))[0].numpy()

    def _image(self, scene: Record) -> LargeImage:
        return open_scene(scene.input.path, self.preprocessing, self.tiling.scale)

    def _by_scene(self, indices: Tensor) -> Iterator[tuple[Record, list[tuple[Box, Size]]]]:
        frame, records = self.preprocessing, (self.records[index] for index in indices.tolist())
        for _, group in groupby(records, lambda record: (record.input.path, record.target)):
            boxes = [(scene := record).input.box for record in group]
            sizes = (self.tiling.scaled(size_of(box)) for box in boxes)
            yield scene, list(zip(boxes, ((min(w, frame.width), min(h, frame.height)) for w, h in sizes), strict=True))

    def _from_disk(self, indices: Tensor, decode: Any, form: Any, field: str = "input") -> list[Tensor]:
        """Windows are not kept on disk: hashing a scene takes about as long as reading them."""
        return decode(indices)
