"""Masks that are too large to hold: read a region at a time, and written a tile at a time."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from foveal.data.io.images.decoding import MAX_TIFF_PIXELS, check_size, is_tiff, open_file, read_header, reading
from foveal.data.io.images.masks import StoredMask, decode_mask, from_array, from_indices
from foveal.data.io.images.regions import DrawnMask, Runs

TIFF_TILE = 256

_WHOLE_PIXELS = 2**26  # A mask with more is read by region, if its format allows that.
_BAND_PIXELS, _OVERVIEW_SIDE = 2**24, 2048
_NODATA_TAG = 42113


class MaskRegions:
    height: int
    width: int

    def read(self, rows: slice, columns: slice) -> StoredMask:
        """Each slice has a start, a stop and a step."""
        raise NotImplementedError


class _TiffMask(MaskRegions):
    def __init__(self, path: Path, page: Any, file: BinaryIO) -> None:
        from foveal.data.io.images.tiff_regions import Level

        check_size(page.imagewidth, page.imagelength, limit=MAX_TIFF_PIXELS)
        self._path, self._level = path, Level(page, page.axes, file)
        self.height, self.width, colours = self._level.height, self._level.width, page.colormap
        self._palette = None if colours is None else (colours.T >> 8).astype(np.uint8)

    def read(self, rows: slice, columns: slice) -> StoredMask:
        with reading(self._path):
            values = self._level.read(rows, columns)
            if self._palette is not None:
                return from_indices(values[..., 0].astype(np.promote_types(values.dtype, np.uint8)), self._palette)
            return from_array(values * np.uint8(255) if values.dtype.kind == "b" else values)


class _Outlines(MaskRegions):
    def __init__(self, drawn: DrawnMask) -> None:
        self._drawn, self.height, self.width = drawn, drawn.height, drawn.width

    def read(self, rows: slice, columns: slice) -> StoredMask:
        axes: Any = columns, rows
        origin, step = np.array([x.start + 0.5 - x.step / 2 for x in axes]), np.array([x.step for x in axes])
        width, height = (len(range(x.start, x.stop, x.step)) for x in axes)
        moved = [(label, (polygon - origin) / step) for label, polygon in self._drawn.regions]
        return decode_mask(replace(self._drawn, width=width, height=height, regions=moved))


@contextmanager
def mask_regions(source: Path | DrawnMask) -> Iterator[MaskRegions | None]:
    """None for a mask that is to be decoded whole."""
    if isinstance(source, DrawnMask):
        is_plain = source.orientation == 1 and not any(isinstance(region, Runs) for _, region in source.regions)
        yield _Outlines(source) if is_plain and source.width * source.height > _WHOLE_PIXELS else None
        return
    with reading(source):
        file = open_file(source)
    with file:
        with reading(source):
            page = _large_page(file) if is_tiff(file, source.name.lower()) else None
            regions = None if page is None else _TiffMask(source, page, file)
        yield regions


def _large_page(file: BinaryIO) -> Any:
    from tifffile import PHOTOMETRIC

    from foveal.data.io.images import tiff

    page = (opened := tiff.open_tiff(file)).pages.first
    if page.imagewidth * page.imagelength <= _WHOLE_PIXELS or tiff.image_of(opened)[0] is not page:
        return None
    samples = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.PALETTE: 1, PHOTOMETRIC.RGB: 3}.get(page.photometric)
    return page if samples == page.samplesperpixel and tiff.orientation_of(page) == 1 else None


def mask_bands(source: Path | DrawnMask) -> Iterator[StoredMask]:
    """The whole mask from the top down: in one piece, unless it is read by region."""
    with mask_regions(source) as regions:
        if regions is None:
            yield decode_mask(source)
            return
        step = max(1, _BAND_PIXELS // regions.width // TIFF_TILE) * TIFF_TILE
        for top in range(0, regions.height, step):
            yield regions.read(slice(top, min(top + step, regions.height), 1), slice(0, regions.width, 1))


def mask_overview(source: Path | DrawnMask) -> StoredMask:
    """The whole mask, or evenly spaced pixels of one that is read by region."""
    with mask_regions(source) as regions:
        if regions is None:
            return decode_mask(source)
        step = max(1, math.isqrt(regions.height * regions.width) // _OVERVIEW_SIDE)
        return regions.read(slice(0, regions.height, step), slice(0, regions.width, step))


def write_tiff_mask(
    path: Path, tiles: Iterator[np.ndarray], values: Sequence[int], colours: Sequence[int], image: Path
) -> None:
    """A tiled, compressed mask of a TIFF `image`, with its size and its georeferencing.

    `tiles` come row by row, and hold indices into `values` and `colours`. The last of those is for nodata.
    """
    import tifffile

    from foveal.data.io.images.tiff_regions import georeferencing

    header = read_header(image)
    with reading(image), open_file(image) as file:
        tags = [*georeferencing(file)] if header.orientation == 1 else []  # It describes the pixels as they are stored.
    table: Any = np.array(values, np.int32 if min(values) < 0 else np.uint8 if max(values) < 256 else np.uint16)
    palette = None
    if table.dtype.kind == "u":
        palette = np.zeros((3, 256**table.itemsize), np.uint16)
        palette[:, table] = 257 * np.array([list(colour.to_bytes(3)) for colour in colours]).T
    tifffile.imwrite(
        path,
        (table[tile] for tile in tiles),
        shape=(header.height, header.width),
        dtype=table.dtype,
        tile=(TIFF_TILE, TIFF_TILE),
        compression="zlib",
        photometric="minisblack" if palette is None else "palette",
        colormap=palette,
        extratags=[*tags, (_NODATA_TAG, "s", 0, str(values[-1]), True)],
        bigtiff=header.height * header.width * table.itemsize > 2**32 - 2**28,
        metadata=None,
        maxworkers=1,  # With more, it would collect the tiles first.
    )
