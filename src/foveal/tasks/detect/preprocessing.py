"""How an image becomes a detector's input: overlapping tiles at several scales, each resized to whole patches."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, UInt8
from PIL import Image
from torch import Tensor

from foveal.config import from_dict
from foveal.data.io.images.decoding import ImageSource, is_tiff_file, read_header
from foveal.data.modalities.images.bands import Bands, Decoding
from foveal.data.modalities.images.large import LargeImage
from foveal.errors import ConfigError
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.likeness import enlarged

Corners = tuple[float, float, float, float]
WHOLE: Corners = 0.0, 0.0, 1.0, 1.0
_MAX_ZOOM, _MIN_PATCHES = 2, 8  # Enlarging more shows nothing new, but a tiny image still needs a grid.
_GREY = 128, 128, 128
DEFAULT_TILE, SMALLEST_TILE = 640, 128
_TILED_ABOVE, _MAX_SCALE_STEP, _OVERLAP = 1.5, 2.6, 0.24
_EDGE = 0.01  # A box this near an inner edge, as a fraction of the tile, is taken to be cut by it.
_WHOLE_PIXELS = 2**26  # A TIFF with more is read by region, and any image with more is drawn smaller.
DRAWN_SIDE = 4096

Searched = Image.Image | LargeImage


class ExampleInput(NamedTuple):
    """An example, ready for the backbone."""

    pixels: UInt8[Tensor, "height width 3"]
    box: Corners  # The thing itself, as fractions of the pixels.


@dataclass(frozen=True)
class Framing:
    """`side` and `example_side` are long sides. In `context`, which is OWL-ViT's way, they are roots of areas."""

    stride: int
    side: int
    example_side: int
    context: bool
    largest: int | None = None  # The most patches along a side.
    copies: bool = False  # Whether an example with a box is also shown enlarged, to calibrate its scores.

    @classmethod
    def of(cls, model: Any) -> "Framing":
        backbone, sides = model.backbone, (model.image_size, model.example_size)
        return cls(backbone.stride, *sides, model.on_owl, backbone.max_grid_size, model.is_calibrated)

    def size(self, width: float, height: float, side: int | None = None) -> tuple[int, int]:
        scale = (side or self.side) / max(width, height)
        if self.context:
            root = math.sqrt(width * height)
            scale = min(self.side / root, max(_MAX_ZOOM, _MIN_PATCHES * self.stride / root))
            scale = side / root if side else scale
        scale = min(scale, (self.largest or math.inf) * self.stride / max(width, height)) / self.stride
        return max(1, round(width * scale)) * self.stride, max(1, round(height * scale)) * self.stride

    def target(self, image: Searched, window: Sequence[float] | None = None, side: int | None = None) -> Tensor:
        """Of the whole image, or of a window on it."""
        if isinstance(image, LargeImage):
            box = whole_pixels(window or (0, 0, *image.size), image.size)
            part = image.read(box, self.size(box[2] - box[0], box[3] - box[1], side)).image
            return _tensor(part.picture() if isinstance(part, Bands) else part)
        if window is not None:
            image = image.crop(whole_pixels(window, image.size))
        return _tensor(image.resize(self.size(*image.size, side), Image.Resampling.BICUBIC, reducing_gap=3))

    def example(self, image: Searched, box: Sequence[float] | None = None) -> list[ExampleInput]:
        """The pictures from which it is embedded. With no box, the image is a crop of the thing."""
        if not self.context:
            return [ExampleInput(self.target(image, box, self.example_side), WHOLE)]
        if box is None:  # A small crop does better on a margin, and a large one when it fills OWL-ViT's whole input.
            full = self.largest * self.stride if self.largest else self.side
            crop = image.picture(side=DRAWN_SIDE) if isinstance(image, LargeImage) else image
            return [
                self._with_margin(crop),
                ExampleInput(_tensor(crop.resize((full, full), Image.Resampling.BICUBIC)), WHOLE),
            ]
        # In a large photo a small thing would fall between the patches, so only its surroundings are shown.
        reach = max(self.side, 4 * max(box[2] - box[0], box[3] - box[1]))
        window = [0.0, 0.0, *image.size]
        for axis, length in enumerate(image.size):
            if length > 1.25 * reach:
                window[axis] = round(min(max((box[axis] + box[axis + 2] - reach) / 2, 0), length - reach))
                window[axis + 2] = window[axis] + round(reach)
        x1, y1, x2, y2 = ((box[i] - window[i % 2]) / (window[i % 2 + 2] - window[i % 2]) for i in range(4))
        own = ExampleInput(self.target(image, window), (x1, y1, x2, y2))
        if not self.copies:
            return [own]
        copy = enlarged(PaddedImages.of([own.pixels], self.stride), torch.tensor([own.box]), self.stride, self.largest)
        return [own, ExampleInput(copy.data[0].contiguous(), WHOLE)]

    def _with_margin(self, crop: Image.Image) -> ExampleInput:
        margin = self.stride if (self.largest or 3) >= 3 else 0
        most = (self.largest or math.inf) * self.stride - 2 * margin
        width, height = (int(min(side, most)) for side in self.size(*crop.size, self.example_side))
        padded = Image.new("RGB", (width + 2 * margin, height + 2 * margin), _GREY)
        padded.paste(crop.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3), (margin, margin))
        left, top = margin / padded.width, margin / padded.height
        return ExampleInput(_tensor(padded), (left, top, 1 - left, 1 - top))


def opener(model: Any) -> Callable[[ImageSource], Image.Image]:
    """What reads an image for this detector: in 8 bits, with its bands and on its scale."""
    return partial(decoding_of(model).picture, channels=3)


def decoding_of(model: Any) -> Decoding:
    decoding = from_dict(Decoding, model.decoding, "decoding.")
    decoding.require_channels(3)
    return decoding


def is_huge(size: Sequence[int]) -> bool:
    return size[0] * size[1] > _WHOLE_PIXELS


def size_if_by_region(source: ImageSource) -> tuple[int, int] | None:
    """The width and height of a huge TIFF."""
    if (
        isinstance(source, str | os.PathLike)
        and is_tiff_file(source)
        and is_huge(size := read_header(Path(source))[:2])
    ):
        return size
    return None


@contextmanager
def opened(source: ImageSource, decoding: Decoding) -> Iterator[Searched]:
    """As `opener` gives it, except that a huge TIFF is read by region."""
    if size_if_by_region(source):
        with LargeImage(source, decoding, 3) as image:
            yield image
    else:
        yield decoding.picture(source, 3)


def whole_pixels(box: Sequence[float], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The nearest, inside the image and at least one across."""
    left, top = (min(max(int(box[axis] + 0.5), 0), size[axis] - 1) for axis in (0, 1))
    right, bottom = (min(max(int(box[axis + 2] + 0.5), low + 1), size[axis]) for axis, low in enumerate((left, top)))
    return left, top, right, bottom


def _tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.convert("RGB")))


class View(NamedTuple):
    window: tuple[int, int, int, int]
    inner: tuple[bool, bool, bool, bool] = (False,) * 4  # Whether the image goes on beyond each edge.
    least: float = 0.0  # A finer scale sees anything smaller than this whole, and better.

    def in_pixels(self, boxes: Float[np.ndarray, "*batch 4"]) -> Float[np.ndarray, "*batch 4"]:
        """From corners as fractions of the window to corners in the image."""
        left, top, right, bottom = self.window
        return boxes * np.array([right - left, bottom - top] * 2, "f4") + np.array([left, top] * 2, "f4")

    def in_fractions(self, boxes: Float[np.ndarray, "*batch 4"]) -> Float[np.ndarray, "*batch 4"]:
        left, top, right, bottom = self.window
        return (boxes - np.array([left, top] * 2, "f4")) / np.array([right - left, bottom - top] * 2, "f4")

    def keeps(self, boxes: Float[np.ndarray, "n 4"]) -> Bool[np.ndarray, " n"]:
        """Which of its boxes to trust. They are corners in the image's pixels."""
        window = np.array(self.window)
        cut = (np.abs(boxes - window) < _EDGE * np.tile(window[2:] - window[:2], 2)) & np.array(self.inner)
        return ~cut.any(1) & ((boxes[:, 2:] - boxes[:, :2]).max(1) >= self.least)


def check_tile(tile: int) -> None:
    if tile < SMALLEST_TILE and tile:
        raise ConfigError(f"tile must be at least {SMALLEST_TILE} pixels, or 0 for no tiles; got {tile}.")


def views(width: int, height: int, tile: int) -> list[View]:
    """The whole image, and then ever smaller tiles down to `tile` pixels. With 0, the whole alone."""
    ratio = max(width, height) / tile if tile else 1
    steps = math.ceil(math.log(ratio, _MAX_SCALE_STEP)) if ratio > _TILED_ABOVE else 0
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
