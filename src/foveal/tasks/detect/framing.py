"""How a target image or an example becomes a detector's pixels: whole cells, in the image's own shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import UInt8
from PIL import Image
from torch import Tensor

Corners = tuple[float, float, float, float]
WHOLE: Corners = 0.0, 0.0, 1.0, 1.0
_MOST_ENLARGED, _FEWEST_CELLS = 2, 8  # Enlarging more shows nothing new, but a tiny image still needs a grid.
_GREY = 128, 128, 128


class Shown(NamedTuple):
    """An example, ready for the backbone."""

    pixels: UInt8[Tensor, "height width 3"]
    box: Corners  # The thing itself, as shares of the pixels.


@dataclass(frozen=True)
class Framing:
    """`side` and `example_side` are long sides. In `context`, which is OWL-ViT's way, they are roots of areas."""

    stride: int
    side: int
    example_side: int
    context: bool
    largest: int | None = None  # The most cells along a side.

    def size(self, width: float, height: float, side: int | None = None) -> tuple[int, int]:
        scale = (side or self.side) / max(width, height)
        if self.context:
            root = math.sqrt(width * height)
            scale = min(self.side / root, max(_MOST_ENLARGED, _FEWEST_CELLS * self.stride / root))
            scale = side / root if side else scale
        scale = min(scale, (self.largest or math.inf) * self.stride / max(width, height)) / self.stride
        return max(1, round(width * scale)) * self.stride, max(1, round(height * scale)) * self.stride

    def target(self, image: Image.Image, window: Sequence[float] | None = None, side: int | None = None) -> Tensor:
        """Of the whole image, or of a window on it."""
        if window is not None:
            image = image.crop(whole_pixels(window, image.size))
        return _tensor(image.resize(self.size(*image.size, side), Image.Resampling.BICUBIC, reducing_gap=3))

    def example(self, image: Image.Image, box: Sequence[float] | None = None) -> list[Shown]:
        """The ways in which it is shown. With no box, the image is a crop of the thing."""
        if not self.context:
            return [Shown(self.target(image, box, self.example_side), WHOLE)]
        if box is None:  # A small crop does better on a margin, and a large one when it fills OWL-ViT's whole frame.
            frame = self.largest * self.stride if self.largest else self.side
            return [self._mounted(image), Shown(_tensor(image.resize((frame, frame), Image.Resampling.BICUBIC)), WHOLE)]
        # In a large photo a small thing would fall between the cells, so only its surroundings are shown.
        reach = max(self.side, 4 * max(box[2] - box[0], box[3] - box[1]))
        window = [0.0, 0.0, *image.size]
        for axis, length in enumerate(image.size):
            if length > 1.25 * reach:
                window[axis] = round(min(max((box[axis] + box[axis + 2] - reach) / 2, 0), length - reach))
                window[axis + 2] = window[axis] + round(reach)
        x1, y1, x2, y2 = ((box[i] - window[i % 2]) / (window[i % 2 + 2] - window[i % 2]) for i in range(4))
        return [Shown(self.target(image, window), (x1, y1, x2, y2))]

    def _mounted(self, crop: Image.Image) -> Shown:
        margin = self.stride if (self.largest or 3) >= 3 else 0
        most = (self.largest or math.inf) * self.stride - 2 * margin
        width, height = (int(min(side, most)) for side in self.size(*crop.size, self.example_side))
        mount = Image.new("RGB", (width + 2 * margin, height + 2 * margin), _GREY)
        mount.paste(crop.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3), (margin, margin))
        left, top = margin / mount.width, margin / mount.height
        return Shown(_tensor(mount), (left, top, 1 - left, 1 - top))


def whole_pixels(box: Sequence[float], size: tuple[int, int]) -> tuple[int, int, int, int]:
    """The nearest, inside the image and at least one across."""
    left, top = (min(max(int(box[axis] + 0.5), 0), size[axis] - 1) for axis in (0, 1))
    right, bottom = (min(max(int(box[axis + 2] + 0.5), low + 1), size[axis]) for axis, low in enumerate((left, top)))
    return left, top, right, bottom


def _tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image.convert("RGB")))
