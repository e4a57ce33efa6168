"""A large TIFF, a region at a time: slides, pyramids and GeoTIFFs. Only the tiles or strips under a region are read."""

import math
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

import numpy as np

from foveal.data.io.images import tiff
from foveal.data.io.images.pixels import Raster
from foveal.errors import DatasetError

Box = tuple[float, float, float, float]  # Left, top, right and bottom.

_MAX_CHUNK_BYTES = 2**28
_OVERSAMPLING = 4  # Without a near enough level, pixels are skipped, down to this many for each that is wanted.
_MARGIN = 2  # In pixels of the result: the reach of a bicubic filter.
_SAMPLE_SIDE = 512
# The pixel scale, tie points, transformation, and the keys of the coordinate system with their two lists of values.
_GEO_TAGS = 33550, 33922, 34264, 34735, 34736, 34737


class Level:
    """One resolution, as (height, width, bands)."""

    def __init__(self, source: Any, axes: str, file: BinaryIO) -> None:
        import zarr

        self._order = [axes.index("Y"), axes.index("X")]
        self.height, self.width = (source.shape[axis] for axis in self._order)
        page, self.is_striped = source.keyframe, not source.keyframe.is_tiled
        offset = page.dataoffsets[0] if source is page and page.is_final else getattr(source, "dataoffset", None)
        self._array: Callable[[], Any]
        if offset is not None and page.is_final:
            # Mapped anew for each region, so that the pages which were read leave the process's memory again.
            dtype = np.dtype(page.parent.byteorder + source.dtype.char)
            self._array = lambda: np.memmap(file, dtype, "r", offset, source.shape)
        elif math.prod(page.chunks) * source.dtype.itemsize > _MAX_CHUNK_BYTES:
            raise DatasetError(
                "it is compressed in pieces that are too large to read. Save it in tiles, as with "
                "`gdal_translate -co TILED=YES` or `vips tiffsave --tile`."
            )
        else:
            array = zarr.open_array(source.aszarr(**({} if source is page else {"level": 0})), mode="r")
            self._array = lambda: array

    def read(self, rows: slice, columns: slice) -> np.ndarray:
        array = self._array()
        index = [slice(None)] * array.ndim
        index[self._order[0]], index[self._order[1]] = rows, columns
        values = np.moveaxis(np.array(array[tuple(index)]), self._order, [0, 1])
        return values.reshape(*values.shape[:2], -1)


class TiffRegions:
    """`open_regions` makes one. It is good for as long as its file is open."""

    def __init__(self, file: BinaryIO, opened: Any, source: Any, axes: str) -> None:
        page = opened.pages.first
        self._page, self._is_one_page, self.profile = page, source is page, tiff.profile_of(page)
        smaller = [x.keyframe if source is page else x for x in opened.series[0].levels[1:]]
        self._levels = [Level(x, axes, file) for x in (source, *smaller) if len(x.shape) == len(axes)]
        masks = (x.aspage() for x in opened.pages[1:] if source is page)
        self._masks = {x.shape: Level(x, x.axes, file) for x in masks if x.is_mask and x.ndim == 2}
        full = self._levels[0]
        if (full.height, full.width) in self._masks:
            self._levels = [x for x in self._levels if (x.height, x.width) in self._masks]
        self.height, self.width, self.is_striped = full.height, full.width, full.is_striped
        self.bands = math.prod(source.shape) // (full.height * full.width)
        # Whether the last band is alpha, and whether that is used, must be decided once for all regions.
        self._has_alpha = self._uses_alpha = False
        if self._is_one_page and page.samplesperpixel == tiff.colours_of(page) + 1:
            level = self._levels[-1]
            step = slice(None, None, math.ceil(math.sqrt(level.height * level.width) / _SAMPLE_SIDE))
            band = level.read(step, step)[..., -1]
            self._has_alpha, self._uses_alpha = tiff.is_alpha(band, page), bool(band.any())

    def read(self, box: Box, shrink: float) -> tuple[Raster, Box]:
        """Enough to resize the box to 1 / `shrink` of its size, and where the box lies in that."""
        level = [x for x in self._levels if self.width / x.width <= 1.02 * max(shrink, 1)][-1]
        step = max(1, int(shrink * level.width / self.width / _OVERSAMPLING))
        spans, inner = [], []
        for axis, (full, own) in enumerate(((self.width, level.width), (self.height, level.height))):
            start, stop, margin = (x * own / full for x in (box[axis], box[axis + 2], _MARGIN * max(shrink, 1) + 1))
            first = max(0, math.floor(start - margin)) // step * step
            last = min(own, math.ceil(stop + margin))
            spans.append(slice(middle := min(first + step // 2, last - 1), last, step))
            inner.append([min((x - first) / step, len(range(middle, last, step))) for x in (start, stop)])
        return self._raster(level, spans[1], spans[0]), (inner[0][0], inner[1][0], inner[0][1], inner[1][1])

    def overview(self, side: int) -> Raster:
        """The whole image, in at least `side` squared pixels and at most four times as many."""
        enough = [x for x in self._levels if x.height * x.width >= side**2] or self._levels[:1]
        step = slice(None, None, max(1, math.isqrt(enough[-1].height * enough[-1].width) // side))
        return self._raster(enough[-1], step, step)

    def _raster(self, level: Level, rows: slice, columns: slice) -> Raster:
        mask = self._masks.get((level.height, level.width))
        hidden = None if mask is None else mask.read(rows, columns) == 0
        raster = tiff.raster_of(level.read(rows, columns), self._page, alpha=self._has_alpha)
        if raster.alpha is not None:  # What is transparent has no value, also in a region that holds nothing else.
            clear = (raster.alpha == 0)[..., None] & self._uses_alpha
            raster, hidden = raster._replace(alpha=None), clear if hidden is None else hidden | clear
        return raster if hidden is None else raster.hiding(hidden)


def open_regions(file: BinaryIO, pixels: int, values: int) -> TiffRegions | None:
    """None if the image has at most so many `pixels` and `values`, or is of a kind that can only be read whole."""
    opened = tiff.open_tiff(file)
    (source, axes), page = tiff.image_of(opened), opened.pages.first
    is_small = math.prod(source.shape[axes.index(x)] for x in "YX") <= pixels and math.prod(source.shape) <= values
    if is_small or tiff.orientation_of(page) != 1 or not tiff.colours_of(page):
        return None
    return TiffRegions(file, opened, source, axes)


def georeferencing(file: BinaryIO) -> Sequence[tuple[Any, ...]]:
    """A GeoTIFF's tags, as tifffile's writer takes them for another image of the same size."""
    tags = tiff.open_tiff(file).pages.first.tags
    found = (tags[code] for code in _GEO_TAGS if code in tags)
    return [(tag.code, tag.dtype, 0 if isinstance(tag.value, str) else tag.count, tag.value, True) for tag in found]
