"""An image whose transparent pixels are to be filled."""

import os
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from foveal.data.io.images.decoding import ImageSource, identify, open_image, reading


class MaskedImage(NamedTuple):
    image: Image.Image  # Upright, and grey or RGB.
    visible: Image.Image | None  # 255 where it is at least half opaque, and 0 elsewhere. None if it has no hole.


def open_masked(source: ImageSource) -> MaskedImage:
    """As everywhere, an alpha channel that is zero throughout counts as unused."""
    image, alpha = open_image(source), None  # It names whatever cannot be read.
    if isinstance(source, np.ndarray):
        if source.ndim == 3 and source.shape[2] in (2, 4):
            image, alpha = open_image(source[..., :-1]), open_image(source[..., -1])
    elif (layers := _with_alpha(source)) is not None:
        image, alpha = layers.convert(image.mode), layers.getchannel("A")
    visible = None if alpha is None else alpha.point(lambda value: 255 * (value >= 128))
    return MaskedImage(image, visible if visible and visible.getextrema() == (0, 255) else None)


def _with_alpha(source: str | os.PathLike[str] | Image.Image) -> Image.Image | None:
    if isinstance(source, Image.Image):
        if not source.has_transparency_data or source.mode.startswith(("I", "F")):
            return None
        upright = ImageOps.exif_transpose(source)
        return (upright.convert("LA") if upright.mode == "La" else upright).convert("RGBA")
    with reading(source), open(source, "rb") as file:
        return _with_alpha(identify(file, os.fspath(source).lower()))
