"""Decode images to learn their sizes and digests, or why they cannot be read."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from foveal.data.io.images.decoding import UnreadableImage, decode_file
from foveal.data.io.images.members import Member
from foveal.data.io.images.pixels import Raster
from foveal.data.io.images.profiles import to_srgb

THUMBNAIL_SIDE = 16
_DRAFT_SIZE = (128, 128)
_THREADED_BYTES = 16_000  # Smaller files spend their time in Python, where threads only fight over the lock.
_ALONE_BYTES = 32 * 2**20  # A larger one may take a gigabyte to decode, so only one is in hand at a time.
_BATCH = 256
_FAINT = 32  # Grey levels.


class ImageStats(NamedTuple):
    height: int
    width: int
    grey: bool
    digest: str
    """16 hex characters from the size and the decoded pixels. A large JPEG's are those of its reduced decoding."""
    thumbnail: bytes = b""
    """`THUMBNAIL_SIDE` squared pixels: one byte each if grey, or else three."""
    deep: bool = False
    """Whether its values have more than 8 bits."""
    bands: int | None = None
    """How many it has, unless that is 1 or 3."""


def examine_all(paths: list[Path]) -> Iterator[tuple[Path, ImageStats | str]]:
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for start in range(0, len(paths), _BATCH):
            batch = paths[start : start + _BATCH]
            started = {
                path: pool.submit(_examine, path) for path in batch if _THREADED_BYTES < _size(path) <= _ALONE_BYTES
            }
            for path in batch:
                yield path, started[path].result() if path in started else _examine(path)
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest of the batch.


def _size(path: Path | Member) -> int:
    try:
        return len(path.read()) if isinstance(path, Member) else os.path.getsize(path)
    except (OSError, ValueError):
        return 0


def _examine(path: Path) -> ImageStats | str:
    """The image's statistics, or why it cannot be read."""
    try:
        decoded = decode_file(path, at_least=_DRAFT_SIZE)
    except UnreadableImage as error:
        return error.cause
    stored, height, width, profile = decoded
    image = decoded._replace(profile=None).image  # The digest is of the stored pixels, which spares converting them.
    pixels = image.tobytes()
    if image.mode == "RGB" and (red := pixels[0::3]) == pixels[1::3] and red == pixels[2::3]:
        image, pixels = image.getchannel(0), red  # The same picture, whether stored as grey or as RGB.
    grey, kind, deep, bands = image.mode == "L", image.mode, False, None
    if isinstance(stored, Raster):
        deep, bands = stored.deep, None if (count := stored.values.shape[2]) in (1, 3) else count
        if deep or bands:  # The picture leaves something out.
            values = stored.floats()
            grey = not bands and np.array_equal(values, values[..., :1].repeat(count, 2), equal_nan=True)
            kind, pixels = "values", (values[..., 0] if grey else values).tobytes()
            if deep and np.ptp(np.asarray(image)) < _FAINT:  # Or all frames of a narrow range would look alike.
                image = Raster.of(values - np.nanmin(values, initial=np.inf) - 0.5).picture()  # So it is stretched.
            image = image.convert("L" if grey else "RGB")
    digest = hashlib.sha256(f"{height} {width} {kind} ".encode())
    digest.update(pixels)
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    thumbnail = to_srgb(thumbnail, profile)
    return ImageStats(height, width, grey, digest.hexdigest()[:16], thumbnail.tobytes(), deep, bands)
