"""An image of any size, of which any window can be read at any scale."""

import math
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Shaped
from PIL import Image
from torch import Tensor

from foveal.data.io.images.decoding import (
    MAX_TIFF_PIXELS,
    Decoded,
    ImageSource,
    check_size,
    from_raster,
    is_tiff,
    open_file,
    read_header,
    reading,
)
from foveal.data.io.images.pixels import Raster, in_every_band
from foveal.data.modalities.images.bands import Bands, Decoding

Box = tuple[float, float, float, float]  # Left, top, right and bottom.

_WHOLE_PIXELS = 2**22  # A TIFF with more is read by region.
_BLANK_LEVELS = 4  # Out of 255: the widest range of a channel in a blank tile.
_READ_VALUES = 2**26  # In all bands. A window that needs more is read in parts.


class Window(NamedTuple):
    image: Image.Image | Bands  # In the model's channels.
    missing: np.ndarray | None  # (height, width): True where no band has a value.


def blank_colour(pixels: Shaped[Tensor, "c h w"]) -> tuple[int, ...] | None:
    """Roughly the one colour of a tile that shows nothing."""
    if (pixels[:, 0].amax(1) - pixels[:, 0].amin(1) > _BLANK_LEVELS).any():  # The first row settles most tiles.
        return None
    low, high = pixels.amin((1, 2)), pixels.amax((1, 2))
    return None if (high - low > _BLANK_LEVELS).any() else tuple((low // _BLANK_LEVELS).int().tolist())


class LargeImage:
    """A large TIFF is read by region, so memory does not grow with it. Anything else is decoded once, whole.

    `scale` is the finest at which it will be read, which lets a JPEG be decoded smaller.
    """

    def __init__(self, source: ImageSource, decoding: Decoding, channels: int, scale: float = 1.0) -> None:
        self.source, self._decoding, self._channels, self._regions = source, decoding, channels, None
        self._resources, at_least = ExitStack(), None
        if isinstance(source, str | os.PathLike):
            with reading(source), ExitStack() as resources:
                file = resources.enter_context(open_file(source))
                if is_tiff(file, os.fspath(source).lower()):
                    from foveal.data.io.images.tiff_regions import open_regions

                    # The first models put each image on a scale of its own, which needs all of it.
                    self._regions = None if decoding.legacy else open_regions(file, _WHOLE_PIXELS, 4 * _WHOLE_PIXELS)
                if self._regions:
                    self.height, self.width = self._regions.height, self._regions.width
                    check_size(self.width, self.height, self._regions.bands, limit=MAX_TIFF_PIXELS)
                    self._resources = resources.pop_all()
                    return
            if scale < 1:
                header = read_header(Path(source))
                at_least = math.ceil(header.height * scale), math.ceil(header.width * scale)
        decoded = decoding.decode(source, channels, at_least)
        self.height, self.width, self._whole = decoded.height, decoded.width, self._converted(decoded)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @property
    def size(self) -> tuple[int, int]:
        return self.width, self.height

    @property
    def is_striped(self) -> bool:
        """Whether a window costs as much to read as its rows do over the whole width."""
        return bool(self._regions and self._regions.is_striped)

    def read(self, box: Box, size: tuple[int, int]) -> Window:
        """A box of the original's pixels, resized to a width and height. Neighbouring windows join with no seam."""
        if self._regions and size[1] > 1 and self._values_read(box, size) > _READ_VALUES:
            return self._in_halves(box, size)
        if self._regions:
            with reading(self.source):
                raster, box = self._regions.read(box, min((box[2] - box[0]) / size[0], (box[3] - box[1]) / size[1]))
            image, missing = self._converted(from_raster(raster, 1, self._regions.profile))
        else:
            image, missing = self._whole
            ratios = image.size[0] / self.width, image.size[1] / self.height
            left, top, right, bottom = (min(x * ratios[i % 2], image.size[i % 2]) for i, x in enumerate(box))
            box = left, top, right, bottom

        def resized(plane: Image.Image) -> Image.Image:
            return plane.resize(size, Image.Resampling.BICUBIC, box)

        if missing is not None:
            rows, columns = ((box[i] + (np.arange(size[i]) + 0.5) * (box[i + 2] - box[i]) / size[i]) for i in (1, 0))
            missing = missing[np.ix_(rows.astype(int), columns.astype(int))]
        return Window(image.each(resized) if isinstance(image, Bands) else resized(image), missing)

    def picture(self, box: Box | None = None, side: int | None = None) -> Image.Image:
        """For people to look at: a box, or else the whole, with at most `side` pixels along its longer side."""
        box = box or (0, 0, self.width, self.height)
        width, height = box[2] - box[0], box[3] - box[1]
        scale = min(1.0, (side or math.inf) / max(width, height))
        image = self.read(box, (max(1, round(width * scale)), max(1, round(height * scale)))).image
        return image.picture() if isinstance(image, Bands) else image

    def _values_read(self, box: Box, size: tuple[int, int]) -> float:
        """At most. Without a pyramid, up to 8 by 8 pixels are read for each that is wanted."""
        assert self._regions
        return min((box[2] - box[0]) * (box[3] - box[1]), 64 * size[0] * size[1]) * self._regions.bands

    def _in_halves(self, box: Box, size: tuple[int, int]) -> Window:
        rows = size[1] // 2
        middle = box[1] + (box[3] - box[1]) * rows / size[1]
        upper = self.read((*box[:3], middle), (size[0], rows))
        lower = self.read((box[0], middle, *box[2:]), (size[0], size[1] - rows))
        holes = [np.zeros(x.image.size[::-1], bool) if x.missing is None else x.missing for x in (upper, lower)]
        planes = zip(
            *(x.image.planes if isinstance(x.image, Bands) else [x.image] for x in (upper, lower)), strict=True
        )
        joined = tuple(Image.fromarray(np.concatenate([np.asarray(half) for half in pair])) for pair in planes)
        image = Bands(joined) if isinstance(upper.image, Bands) else joined[0]
        return Window(image, None if upper.missing is None and lower.missing is None else np.concatenate(holes))

    def _converted(self, decoded: Decoded) -> Window:
        stored = decoded.stored
        missing: Any = (
            in_every_band(stored.missing) if isinstance(stored, Raster) and stored.missing is not None else None
        )
        return Window(self._decoding.convert(decoded, self._channels, self.source), missing)
