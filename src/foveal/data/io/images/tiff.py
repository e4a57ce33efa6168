"""Scientific TIFFs, through tifffile: any depth, any number of bands, nodata, and channels stored as pages."""

import logging
import math
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

from foveal.data.io.images.pixels import Raster
from foveal.errors import DatasetError

_ORIENTATION, _PROFILE, _NODATA = 274, 34675, 42113
_PILLOW_COMPRESSIONS = (1, 2, 3, 4, 5, 6, 7, 8, 32773, 32946)  # Whether it has the others depends on its build.
_MAX_TRAILING_BANDS = 16

# Without a handler, Python prints what tifffile logs about odd metadata, for every file in every epoch.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Tiff(NamedTuple):
    raster: Raster
    orientation: int
    profile: bytes | None


def read_tiff(file: BinaryIO, check_size: Callable[[int, int, int], None]) -> Tiff | None:
    """None for an ordinary picture, which is Pillow's to read. `check_size` gets the width, height and bands."""
    with open_tiff(file) as tiff:
        (source, axes), page = image_of(tiff), tiff.pages.first
        others, colours = (x.aspage() for x in tiff.pages[1:] if source is page), colours_of(page)
        mask = next((x for x in others if x.is_mask and x.shape == (page.imagelength, page.imagewidth)), None)
        plain = page.samplesperpixel == colours and page.sampleformat == 1 and page.compression in _PILLOW_COMPRESSIONS
        plain = plain and _nodata(page) is None and mask is None and not _is_slide(tiff)
        if source is page and (not colours or (np.max(page.bitspersample) <= 8 and plain)):
            return None

        height, width = (source.shape[axes.index(axis)] for axis in "YX")
        check_size(width, height, math.prod(source.shape) // max(1, height * width))
        values = np.moveaxis(source.asarray(maxworkers=1), [axes.index("Y"), axes.index("X")], [0, 1])
        raster = raster_of(values.reshape(height, width, -1), page, alpha=None if source is page else False)
        raster = raster if mask is None else raster.hiding(mask.asarray()[..., None] == 0)
        return Tiff(raster, orientation_of(page), profile_of(page))


def raster_of(values: np.ndarray, page: Any, *, alpha: bool | None) -> Raster:
    """From (height, width, bands) as they are stored. With `alpha` None, they decide whether the last band is that."""
    nodata, colours = _nodata(page), colours_of(page)
    values = _as_intensities(values, page, inverts=nodata is None)
    if alpha is None:
        alpha = page.samplesperpixel == colours + 1 and is_alpha(values[..., -1], page)
    if alpha and page.extrasamples == (EXTRASAMPLE.ASSOCALPHA,) and values.dtype.kind == "u":
        top, opacity = np.iinfo(values.dtype).max, values[..., -1:].clip(min=1)
        values[..., :-1] = (values[..., :-1] * float(top) / opacity).clip(max=top)
    return Raster.of(values, nodata=nodata, alpha=alpha, rgb=colours == 3)


def colours_of(page: Any) -> int:
    """3 for RGB, 1 for grey, and 0 for a palette, CMYK and the like."""
    jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG  # Decoded as RGB.
    if page.photometric == PHOTOMETRIC.RGB or jpeg:
        return 3
    return int(page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE))


def orientation_of(page: Any) -> int:
    return int(page.tags.valueof(_ORIENTATION, 1))


def profile_of(page: Any) -> bytes | None:
    profile: bytes | None = page.tags.valueof(_PROFILE)
    return profile


def read_size(file: BinaryIO) -> tuple[int, int, int]:
    """The stored width and height, and the orientation."""
    with open_tiff(file) as tiff:
        source, axes = image_of(tiff)
        width, height = (source.shape[axes.index(axis)] for axis in "XY")
        return width, height, orientation_of(tiff.pages.first)


def open_tiff(file: BinaryIO) -> Any:
    file.seek(0)
    # OME's metadata can name other files, which are not ours to open.
    return tifffile.TiffFile(file, _multifile=False)


def image_of(tiff: Any) -> tuple[Any, str]:
    """The page, or the series of pages, that is the whole image, and its axes."""
    first = tiff.pages.first
    if _is_slide(tiff):  # Its other pages are its pyramid, and pictures of the glass and its label.
        return first, first.axes
    count = 1 + sum(not _is_preview(page.aspage(), first) for page in tiff.pages[1:])
    count = max(count, (tiff.imagej_metadata or {}).get("images", 1))  # ImageJ may list only the first.
    if count == 1:
        if set(first.axes) <= set("YXS"):
            return first, first.axes
        count = first.imagedepth
    series = tiff.series[0]
    if math.prod(series.shape) == count * math.prod(first.shape):
        if set(series.axes) <= set("CYXS"):
            return series, series.axes
        # Given an array with its bands last and no hint, tifffile writes each row as a page.
        *sides, last = series.shape
        if series.kind == "shaped" and series.axes == "QYX" and last <= min(_MAX_TRAILING_BANDS, min(sides) / 2):
            return series, "YXS"
    raise DatasetError(
        f"it has {count:,} pages, which are not marked as the channels of one image. Save each page as a file, or "
        "mark them: in ImageJ as a hyperstack of channels, or in tifffile with metadata={'axes': 'CYX'}."
    )


def _is_slide(tiff: Any) -> bool:
    return bool(tiff.is_svs and tiff.pages.first.axes == "YXS")


def _is_preview(page: Any, first: Any) -> bool:
    """A mask, a thumbnail or a level of a pyramid. Not all writers mark them."""
    if page.is_reduced or page.is_mask:
        return not first.is_reduced or page.imagewidth < first.imagewidth
    scale = page.imagewidth / first.imagewidth
    return scale <= 0.51 and abs(page.imagelength - scale * first.imagelength) <= 2


def _nodata(page: Any) -> float | None:
    try:
        return float(page.tags.valueof(_NODATA).replace(",", "."))
    except (AttributeError, ValueError):
        return None


def _as_intensities(values: np.ndarray, page: Any, *, inverts: bool) -> np.ndarray:
    if values.dtype.kind == "c":
        raise DatasetError("it holds complex numbers. Save their magnitude, or their parts as two bands.")
    if values.dtype.kind in "ub" and isinstance(bits := page.bitspersample, int):
        if bits < 8:
            values, bits = values.astype(np.uint8) * np.uint8(255 // (2**bits - 1)), 8
        if inverts and page.photometric == PHOTOMETRIC.MINISWHITE:
            values[..., 0] = 2**bits - 1 - values[..., 0]
    return values


def is_alpha(band: np.ndarray, page: Any) -> bool:
    """GDAL and tifffile mark any fourth band as alpha by default, so the mark alone does not settle it."""
    opaque = np.iinfo(band.dtype).max if band.dtype.kind in "iu" else 1
    if not page.extrasamples or page.extrasamples[0] == EXTRASAMPLE.UNSPECIFIED:
        return bool((band == opaque).all())
    # Real transparency is mostly all or nothing.
    return band.min() == band.max() or ((band == opaque).any() and ((band == 0) | (band == opaque)).mean() > 0.5)
