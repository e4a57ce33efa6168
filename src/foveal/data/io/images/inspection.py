"""Decode images to learn their sizes and digests, or why they cannot be read."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from foveal.data.io.images.decoding import UnreadableImage, decode_file
from foveal.data.io.images.members import Member

THUMBNAIL_SIDE = 16
_DRAFT_SIZE = (128, 128)
_THREADED_BYTES = 16_000  # Smaller files spend their time in Python, where threads only fight over the lock.
_ALONE_BYTES = 32 * 2**20  # A larger one may take a gigabyte to decode, so only one is in hand at a time.
_BATCH = 256


class ImageStats(NamedTuple):
    height: int
    width: int
    grey: bool
    digest: str
    """16 hex characters from the size and the decoded pixels. A large JPEG's are those of its reduced decoding."""
    thumbnail: bytes = b""
    """`THUMBNAIL_SIDE` squared pixels: one byte each if grey, or else three."""
    scale: str | None = None
    """How pixels of more than 8 bits were read, such as "12-bit"."""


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
        image, height, width, scale = decode_file(path, at_least=_DRAFT_SIZE)
    except UnreadableImage as error:
        return error.cause
    pixels = image.tobytes()
    if image.mode == "RGB" and (red := pixels[0::3]) == pixels[1::3] and red == pixels[2::3]:
        image, pixels = image.getchannel(0), red  # The same picture, whether stored as grey or as RGB.
    digest = hashlib.sha256(f"{height} {width} {image.mode} ".encode())
    digest.update(pixels)
    thumbnail = image.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BILINEAR)
    return ImageStats(height, width, image.mode == "L", digest.hexdigest()[:16], thumbnail.tobytes(), scale)
