"""Bring every pixel format to 8-bit grey or RGB."""

import numpy as np
from PIL import Image

_DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")


def to_grey_or_rgb(image: Image.Image) -> tuple[Image.Image, str | None]:
    """The image in mode "L" or "RGB", and for deep pixels, the scale on which they were read."""
    if image.mode in _DEEP_MODES:
        pixels, scale = to_8_bits(np.asarray(image))  # Pillow's own conversion clips at 255.
        return Image.fromarray(pixels), scale
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = _flatten(image.convert("LA") if image.mode == "La" else image)
    return image if image.mode == mode else image.convert(mode), None


def to_8_bits(values: np.ndarray) -> tuple[np.ndarray, str]:
    """Scale integers or floats to uint8 without clipping, and name the scale."""
    if values.dtype.kind == "f":
        finite = np.isfinite(values)
        values = np.where(finite, values, values[finite].min() if finite.any() else 0)
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "f" and low >= 0 and high <= 1:
        return np.rint(values.astype(np.float32) * 255).astype(np.uint8), "0 to 1"
    if low < 0 or high > 65535 or (values.dtype.kind == "f" and (values % 1).any()):
        stretched = (values.astype(np.float64) - low) * (255 / (high - low or 1))
        return np.rint(stretched).astype(np.uint8), "stretched from darkest to brightest"

    values = values.astype(np.uint16)
    # Cameras put 10 or 12 bits in a 16-bit file, and only the values show it. An 8-bit picture that was
    # widened (times 257 or 256) uses the whole scale, however dark it is.
    bits = next(bits for bits in (8, 10, 12, 16) if high < 2**bits)
    if bits < 16 and not ((values % 257).any() and (values % 256).any()):
        bits = 16
    return (values >> (bits - 8)).astype(np.uint8), f"{bits}-bit"


def _flatten(image: Image.Image) -> Image.Image:
    """Lay a transparent image on white, or on black if white would hide it."""
    image = image.convert("RGBA")
    alpha = image.getchannel("A")
    if alpha.getextrema() in ((0, 0), (255, 255)):  # Some writers leave an unused alpha channel at zero.
        return image.convert("RGB")
    visible = image.convert("L").histogram(mask=alpha)
    flat = Image.new("RGB", image.size, "black" if sum(visible[230:]) > 0.95 * sum(visible) else "white")
    flat.paste(image, mask=alpha)
    return flat
