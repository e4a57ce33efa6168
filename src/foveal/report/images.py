"""Pictures as data URIs, so that a page is one file."""

import base64
import io
from typing import NamedTuple

from PIL import Image

THUMBNAIL_SIDE = 320
SHOWN_SIDE = 192  # Smaller pictures are enlarged towards this, by a whole factor so that pixels stay square.
LARGEST_SIDE = 1200  # A page is no wider.
LOSSLESS_PIXELS = 128 * 128  # JPEG's artefacts show once enlarged; above this, PNG would make a page of megabytes.


class Embedded(NamedTuple):
    """A picture and the size to show it at, in CSS pixels."""

    uri: str
    width: int
    height: int
    enlarged: bool = False


def data_uri(content: bytes, media_type: str) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode('ascii')}"


def embed(image: Image.Image, side: int = LARGEST_SIDE) -> Embedded:
    """Embed the whole frame of an image, at its own resolution up to `side`."""
    image = image.convert("L" if image.mode == "L" else "RGB")
    image.thumbnail((side, side))
    image.info = {}  # A colour profile would have the browser show other values than the model read.
    buffer = io.BytesIO()
    if image.width * image.height <= LOSSLESS_PIXELS:
        image.save(buffer, "PNG")
        media_type = "image/png"
    else:
        image.save(buffer, "JPEG", quality=90, subsampling=0)
        media_type = "image/jpeg"
    zoom = max(1, SHOWN_SIDE // max(image.size))
    return Embedded(data_uri(buffer.getvalue(), media_type), image.width * zoom, image.height * zoom, zoom > 1)


def thumbnail(image: Image.Image) -> Embedded:
    return embed(image, THUMBNAIL_SIDE)
