"""Pixel formats: values of any depth in any number of bands, and the 8-bit grey or RGB picture of each."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from PIL import Image

DEEP_MODES = ("I", "F", "I;16", "I;16L", "I;16B", "I;16N")
MID_GREY = 128  # Stands in for padding, and for pixels that have no value.

_FILL_VALUES = (-999, -9999, -32767, -32768, -99999, -999999, -(2**31) + 1, -(2**31))
_HUGE = 1e30  # GDAL's and NetCDF's default fill values for floats lie beyond this.


class Raster(NamedTuple):
    """An image with the values that were stored."""

    values: np.ndarray  # (height, width, bands)
    missing: np.ndarray | None = None  # True where a value is nodata, in the same shape.
    alpha: np.ndarray | None = None  # (height, width), in the type of the values.
    rgb: bool = False  # Whether the first three bands are known to be red, green and blue.

    @classmethod
    def of(cls, values: np.ndarray, *, nodata: float | None = None, alpha: bool = False, rgb: bool = False) -> "Raster":
        """With `alpha`, that is the last band."""
        values = np.atleast_3d(values.astype(values.dtype.newbyteorder("="), copy=False))
        values, opacity = (values[..., :-1], values[..., -1]) if alpha else (values, None)
        return cls(values, _missing(values, nodata), opacity, rgb)

    @property
    def deep(self) -> bool:
        return self.values.dtype != np.uint8

    @property
    def size(self) -> tuple[int, int]:
        return self.values.shape[1], self.values.shape[0]

    def selected(self, bands: list[int]) -> "Raster":
        if list(bands) == list(range(self.values.shape[2])):  # Pillow would read the copy slowly.
            return self
        missing = None if self.missing is None else self.missing[..., bands]
        return Raster(self.values[..., bands], missing, self.alpha)

    def hiding(self, hidden: np.ndarray) -> "Raster":
        """With no values where `hidden`, which is (height, width, 1)."""
        hidden = np.broadcast_to(hidden, self.values.shape)
        return self._replace(missing=hidden if self.missing is None else hidden | self.missing)

    def with_alpha_as_band(self) -> "Raster":
        if self.alpha is None:
            return self
        missing = None if self.missing is None else np.dstack([self.missing, self.missing.all(2)])
        return Raster(np.dstack([self.values, self.alpha]), missing, None, self.rgb)

    def floats(self) -> np.ndarray:
        """NaN where a value is missing or transparent. Wide types stay wide, since they may have a large offset."""
        values = self.values.astype(np.promote_types(self.values.dtype, np.float32))
        if self.missing is not None:
            values[self.missing] = np.nan
        if self.alpha is not None and self.alpha.any():
            values[self.alpha < self.alpha.max() / 2] = np.nan
        return values

    def to_8_bits(self) -> np.ndarray:
        """On a scale that is guessed from this image alone."""
        if not self.deep:
            return self.values if self.missing is None else np.where(self.missing, np.uint8(MID_GREY), self.values)
        values = self.values if self.missing is None else np.where(self.missing, np.nan, self.values)
        return to_8_bits(values, robust=True)

    def picture(self) -> Image.Image:
        """Of the first three bands, in mode "L" or "RGB"."""
        pixels = self.selected(shown_bands(self.values.shape[2])).to_8_bits()
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        if self.alpha is not None:
            image = image.copy()
            image.putalpha(Image.fromarray(to_8_bits(self.alpha) if self.deep else self.alpha))
        return to_grey_or_rgb(image)


def shown_bands(count: int) -> list[int]:
    """Those of which a picture is made."""
    return [0] if count == 1 else [0, 1, min(2, count - 1)]


def in_every_band(flags: np.ndarray) -> np.ndarray:
    """As `flags.all(2)`, which takes ten times as long over a few bands."""
    return reduce(np.logical_and, flags.transpose(2, 0, 1))


def _missing(values: np.ndarray, nodata: float | None) -> np.ndarray | None:
    if values.dtype.kind == "u" and nodata is None:
        return None
    missing = ~(np.abs(values) < np.float64(_HUGE)) if values.dtype.kind == "f" else np.zeros(values.shape, bool)
    if nodata is not None:
        with np.errstate(over="ignore"):
            stated = values == (values.dtype.type(nodata) if values.dtype.kind == "f" else nodata)
        # One band of a real colour is often 0 or 255.
        missing |= in_every_band(stated)[..., None] if nodata == 0 or values.dtype == np.uint8 else stated
    elif (lowest := float(values.min(where=~missing, initial=0))) in _FILL_VALUES:
        # Cutting a scene into tiles often loses the tag. A measurement would have others near it.
        filled = values == lowest
        if values.min(where=~(missing | filled), initial=0) > lowest / 2:
            missing |= filled
    return missing if missing.any() else None


def to_grey_or_rgb(image: Image.Image) -> Image.Image:
    """The image in mode "L" or "RGB"."""
    if image.mode in DEEP_MODES:
        return Image.fromarray(to_8_bits(np.asarray(image)))  # Pillow's own conversion clips at 255.
    mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    if image.has_transparency_data:
        image = _flatten(image.convert("LA") if image.mode == "La" else image)
    return image if image.mode == mode else image.convert(mode)


def bit_depth(highest: float) -> int:
    """Cameras put 10 or 12 bits in a 16-bit file, and only the values show it."""
    return next(bits for bits in (8, 10, 12, 16) if highest < 2**bits)


def to_8_bits(values: np.ndarray, *, robust: bool = False) -> np.ndarray:
    """Scale integers or floats to uint8. Nothing is clipped but, if `robust`, a few hot or dead pixels."""
    if values.dtype.kind == "f":
        finite = np.isfinite(values)
        values = np.where(finite, values, values[finite].min() if finite.any() else 0)
    low, high = float(values.min()), float(values.max())
    if robust and values.size >= 256:
        few = -(-values.size // 10_000)
        least, most = map(float, np.partition(values, [few, -few - 1], axis=None)[[few, -few - 1]])
        if span := most - least:
            low, high = least if low < least - span else low, most if high > most + span else high
    if values.dtype.kind == "f" and low >= 0 and high <= 1:
        return np.rint(values.clip(0, 1).astype(np.float32) * 255).astype(np.uint8)
    if low < 0 or high > 65535 or (values.dtype.kind == "f" and (values % 1).any()):
        return np.rint((values.astype(np.float64).clip(low, high) - low) * (255 / (high - low or 1))).astype(np.uint8)

    values = values.astype(np.float32).clip(0, 65535).astype(np.uint16)
    # An 8-bit picture that was widened (times 257 or 256) uses the whole scale, however dark it is.
    bits = bit_depth(high) if (values % 257).any() and (values % 256).any() else 16
    return (values >> (bits - 8)).clip(max=255).astype(np.uint8)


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
