"""An image's size and orientation, without decoding it."""

import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from PIL import ExifTags, TiffImagePlugin

from foveal.data.io.images.decoding import SIDEWAYS, identify, open_file, orientation_of, reading


class Header(NamedTuple):
    width: int  # Of the upright image.
    height: int
    orientation: int  # EXIF's, from 1 (stored upright) to 8.

    @property
    def sideways(self) -> bool:
        return self.orientation in SIDEWAYS


def read_header(path: Path) -> Header:
    """Raises `UnreadableImage`. Damage that lies past the header goes unseen."""
    with reading(path), open_file(path) as file:
        image = identify(file, path.name.lower())
        width, height = image.size
        if isinstance(image, TiffImagePlugin.TiffImageFile):  # Pillow reports a TIFF's size already turned.
            width, height = image.tag_v2[ExifTags.Base.ImageWidth], image.tag_v2[ExifTags.Base.ImageLength]
        # Asked for a PNG's orientation, Pillow decodes all of it in case the answer lies after the pixels.
        orientation = 1 if image.format == "PNG" and not _png_has_exif(file) else orientation_of(image)
    if orientation in SIDEWAYS:
        width, height = height, width
    return Header(width, height, orientation if 1 <= orientation <= 8 else 1)


def _png_has_exif(file: BinaryIO) -> bool:
    file.seek(8)
    while len(start := file.read(32)) == 32 and start[4:8].isalpha():
        if start[4:8] == b"eXIf" or start[8:].startswith((b"exif\0", b"Raw profile type exif", b"XML:com.adobe.xmp")):
            return True
        file.seek(int.from_bytes(start[:4]) + 12 - len(start), os.SEEK_CUR)
    return False
