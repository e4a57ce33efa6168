"""Embedded colour profiles. Every image is brought to sRGB, which an image with no profile is taken to be in."""

import io
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from PIL import Image

_ROUNDING = 2  # Levels by which the many versions of the sRGB profile differ.


def to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    """Grey stays grey, and CMYK becomes RGB. A profile that is damaged, or is for another mode, is ignored."""
    if not profile or (transform := _transform(profile, image.mode)) is None:
        return image
    converted = transform.apply(image)
    converted.info = {}
    return converted.convert("L") if image.mode == "L" else converted


def deep_to_srgb(values: np.ndarray, profile: bytes | None) -> np.ndarray:
    """For 16-bit RGB, which ImageCms does not take."""
    if not profile or values.dtype != np.uint16 or values.shape[2] != 3 or _transform(profile, "RGB") is None:
        return values
    import imagecodecs

    spaces: Any = {"colorspace": "rgb", "outcolorspace": "rgb"}
    return imagecodecs.cms_transform(np.ascontiguousarray(values), profile, imagecodecs.cms_profile("srgb"), **spaces)


@lru_cache(16)
def _transform(profile: bytes, mode: str) -> Any:
    """None if it would change nothing."""
    from PIL import ImageCms

    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    colours = Image.fromarray(np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)).convert(mode)
    change = np.asarray(transform.apply(colours), int) - np.asarray(colours.convert("RGB"))
    return transform if np.abs(change).max() > _ROUNDING else None
