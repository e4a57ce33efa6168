"""Which bands of an image a model reads, and the one scale on which it reads each of them."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from foveal.data.dataset import Record
from foveal.data.io.images.decoding import Decoded, ImageSource, decode, name_of, reading
from foveal.data.io.images.pixels import MID_GREY, Raster, bit_depth, shown_bands
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_FITTED_IMAGES, _FITTED_PIXELS = 200, 2**16
_OVERVIEW = 512, 512  # What is enough of a TIFF that is too large to decode whole.
_OUTLYING_PIXELS, _OUTLYING_IMAGES = 0.005, 0.02  # At each end.
_STRAY = 0.02  # Deep files that are a smaller fraction of a set of photos are read as pictures.
_KNEE, _MAX_EXCESS = 0.25, 1000.0  # Of the compression outside the range, in widths of the range.


class Bands(NamedTuple):
    """An image as one Pillow image for each band, since Pillow has no mode for floats in colour or for many bands."""

    planes: tuple[Image.Image, ...]

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Bands":
        return cls(tuple(Image.fromarray(np.ascontiguousarray(plane)) for plane in pixels.transpose(2, 0, 1)))

    @property
    def size(self) -> tuple[int, int]:
        return self.planes[0].size

    def each(self, change: Callable[[Image.Image], Image.Image]) -> "Bands":
        return Bands(tuple(map(change, self.planes)))

    def crop(self, box: tuple[int, int, int, int]) -> "Bands":
        return self.each(lambda plane: plane.crop(box))

    def resize(self, size: tuple[int, int], method: Image.Resampling) -> "Bands":
        return self.each(lambda plane: plane.resize(size, method))

    def picture(self) -> Image.Image:
        shown = [np.asarray(self.planes[band]).round().clip(0, 255) for band in shown_bands(len(self.planes))]
        return Image.fromarray((np.dstack(shown) if len(shown) > 1 else shown[0]).astype(np.uint8))


@dataclass(frozen=True)
class Decoding:
    """From a file's values to a model's channels, on a scale of 0 to 255. The defaults are for 8-bit pictures."""

    bands: tuple[int, ...] = ()  # Counted from 1. Default: all.
    low: tuple[float, ...] = ()  # For each channel, the value that becomes 0,
    high: tuple[float, ...] = ()  # and the one that becomes 255.
    picture_range: tuple[float, float] | None = None  # The values that black and white stand for in an 8-bit file.
    legacy: bool = False  # As foveal 0.1 read images: the first page, in 8 bits by its own scale, with no profile.

    def __post_init__(self) -> None:
        ordered = len(self.low) == len(self.high) and all(a < b for a, b in zip(self.low, self.high, strict=True))
        if not ordered or min(self.bands, default=1) < 1:
            raise ConfigError(f"Bands count from 1, and each needs a low value below its high one; got {self}.")

    @staticmethod
    def saved_in(section: Any) -> Any:
        """A section of a saved description, which has no "decoding" if it is from before there was a choice."""
        return {"decoding": {"legacy": True}, **section} if isinstance(section, Mapping) else section

    def require_channels(self, channels: int) -> None:
        if len(self.low) not in (0, channels):
            raise ConfigError(f"A model of {counted(channels, 'channel')} needs as many ranges; got {self}.")

    def is_plain(self, channels: int) -> bool:
        """Whether the model reads 8-bit grey or colour pictures."""
        return not self.bands and not self.low and channels in (1, 3)

    def in_words(self, channels: int) -> str:
        words = {1: "grey", 3: "colour"}.get(channels, f"{channels} bands")
        if self.bands:
            words = f"band{'s' * (len(self.bands) > 1)} {', '.join(map(str, self.bands))}"
        return words + (f" with values from {min(self.low):.6g} to {max(self.high):.6g}" if self.low else "")

    def decode(self, source: ImageSource, channels: int, at_least: tuple[int, int] | None = None) -> Decoded:
        return decode(source, at_least=at_least, legacy=self.legacy, any_array=not self.is_plain(channels))

    def convert(self, decoded: Decoded, channels: int, source: ImageSource) -> Image.Image | Bands:
        """In the model's channels. `source` is for the name in an error."""
        if self.is_plain(channels) and (isinstance(stored := decoded.stored, Image.Image) or stored.rgb):
            return decoded.image.convert("L" if channels == 1 else "RGB")
        with reading(name_of(source)):
            raster = self.select(decoded, channels)
            if self.is_plain(channels):
                return decoded.image.convert("L" if channels == 1 else "RGB")
            if self.low:
                return Bands.of(self._scaled(raster, channels))
            return Bands.of(_in_channels(raster.to_8_bits(), channels).round().astype(np.uint8))

    def picture(self, source: ImageSource, channels: int, at_least: tuple[int, int] | None = None) -> Image.Image:
        """The whole image in 8 bits, on the model's scale. A colour photo stays in colour."""
        decoded = self.decode(source, channels, at_least)
        if self.is_plain(channels) and isinstance(decoded.stored, Image.Image):
            return decoded.image
        image = self.convert(decoded, channels, source)
        return image.picture() if isinstance(image, Bands) else image

    def wanted(self, channels: int) -> int:
        """The fewest bands that an image must have."""
        return max(self.bands) if self.bands else 1 if channels in (1, 3) else channels

    def select(self, decoded: Decoded, channels: int) -> Raster:
        """With as many bands as there are channels, or with 1 or 3 for a model of 3 or 1."""
        raster = decoded.raster(self.wanted(channels))
        count = raster.values.shape[2]
        if self.bands:
            if max(self.bands) > count:
                raise DatasetError(
                    f"it has {counted(count, 'band')}, but the model reads band {max(self.bands)}. Give images that "
                    "have it, or train with other --bands."
                )
            return raster.selected([band - 1 for band in self.bands])
        if count == channels or {count, channels} == {1, 3}:
            return raster
        if raster.rgb and channels in (1, 3):
            return raster.selected([0, 1, 2])
        raise DatasetError(
            f"it has {counted(count, 'band')}, but the model reads {channels}. Give images with the same bands, or "
            "train with --bands to name those that all have."
        )

    def _scaled(self, raster: Raster, channels: int) -> np.ndarray:
        values = _in_channels(raster.floats(), channels)
        # Floats from 0 to 1 are a picture too, if the model's own values are counts.
        counts = self.picture_range is not None and self.picture_range[0] == 0 and self.picture_range[1] >= 255
        if not raster.deep or (counts and _is_unit(raster)):
            if self.picture_range is None:
                raise DatasetError(
                    f"it has 8 bits, but the model reads measured values from {min(self.low):.6g} to "
                    f"{max(self.high):.6g}. Give the original file, not a picture of it."
                )
            black, white = self.picture_range
            values = black + values * ((white - black) / (1 if raster.deep else 255))
        values = (values - np.array(self.low, values.dtype)) / np.subtract(self.high, self.low).astype(values.dtype)
        # Outside the range values are compressed, not clipped: a hot pixel does no harm, yet a bright spot counts.
        inside = values.clip(0, 1)
        values = inside + _KNEE * np.arcsinh((values - inside).clip(-_MAX_EXCESS, _MAX_EXCESS) / _KNEE)
        return np.nan_to_num(255 * values.astype(np.float32), copy=False, nan=MID_GREY)


def scaling_in_words(decoding: Mapping[str, Any]) -> str:
    """What a program that runs an exported model has to do with a file's values. Empty for 8-bit pictures."""
    scaling = (
        "In floats, for each channel, t = (value - `low`) / (`high` - `low`), c = clip(t, 0, 1), and the pixel is "
        f"255 * (c + {_KNEE} * asinh(clip(t - c, -{_MAX_EXCESS:g}, {_MAX_EXCESS:g}) / {_KNEE})), or "
        f"{MID_GREY} for nodata."
    )
    steps = ("Take the `bands`, which count from 1.", decoding["bands"]), (scaling, decoding["low"])
    return " ".join(step for step, applies in steps if applies)


def _in_channels(values: np.ndarray, channels: int) -> np.ndarray:
    if values.shape[2] == channels:
        return values
    return values.repeat(channels, 2) if values.shape[2] == 1 else (values @ _LUMA)[..., None]


def _is_unit(raster: Raster) -> bool:
    return raster.values.dtype.kind == "f" and not ((values := raster.floats()) < 0).any() and not (values > 1).any()


def count_bands(records: Sequence[Record], bands: Sequence[int] | None) -> int:
    """How many a new model reads: those that were asked for, or else what most of the images have."""
    if bands:
        return len(bands)
    usual = Counter(record.stats.bands for record in records).most_common(1)[0][0]
    return usual or (1 if all(record.stats.grey for record in records) else 3)


def has_deep_pixels(records: Sequence[Record]) -> bool:
    return sum(record.stats.deep for record in records) > _STRAY * len(records)


def inherited_bands(records: Sequence[Record], before: Decoding | None) -> tuple[int, ...] | None:
    """Those of --init, if these images have them."""
    enough = before and before.bands and max(before.bands) <= count_bands(records, None)
    return before.bands if before and enough else None


def fit_decoding(
    records: Sequence[Record], channels: int, bands: Sequence[int] | None, before: Decoding | None = None
) -> Decoding:
    """From the training images. The scale of an earlier model, `before`, is kept if it suits them."""
    if bands and len(bands) != channels and {len(bands), channels} != {1, 3}:
        raise ConfigError(f"--bands names {len(bands)}, but the model takes {channels}. Name as many.")
    decoding = Decoding(tuple(bands or ()))
    deep = [record for record in records if record.stats.deep]
    if not has_deep_pixels(records):
        return before if before and before.picture_range and before.bands == decoding.bands else decoding

    measured = [_limits(decoding, record.input, channels) for record in deep[:: -(-len(deep) // _FITTED_IMAGES)]]
    whole = any(is_whole for is_whole, _, _ in measured)
    limits = np.array([own for _, is_unit, own in measured if not (whole and is_unit)])
    low, high = _ranges(limits)
    bottom, top = float(low.min()), float(high.max())
    white = None if bottom < 0 else 2 ** bit_depth(top) - 1 if whole and top < 2**16 else 1 if top <= 1 else None
    picture_range = (0.0, float(white)) if white and top - bottom > white / 8 else None
    if len(deep) < len(records):  # Beside 8-bit pictures, only the scale that makes them pictures too is comparable.
        picture_range = picture_range or (bottom, top)
        low, high = (np.full(channels, end) for end in picture_range)
    elif before and before.low and before.bands == decoding.bands:
        span = np.subtract(before.high, before.low)
        if ((low > before.low - span) & (high < before.high + span) & (high - low > span / 4)).all():
            return before
    return replace(decoding, low=tuple(low.tolist()), high=tuple(high.tolist()), picture_range=picture_range)


def _limits(decoding: Decoding, source: ImageSource, channels: int) -> tuple[bool, bool, np.ndarray]:
    """Whether it holds integers, or floats from 0 to 1; and each channel's least, low, high and greatest value."""
    decoded = decode(source, at_least=_OVERVIEW, any_array=True)
    with reading(name_of(source)):
        raster = decoding.select(decoded, channels)
    limits = np.full((4, channels), np.nan)
    for channel, values in enumerate(_in_channels(raster.floats(), channels).reshape(-1, channels).T):
        if len(values := values[~np.isnan(values)]):
            sample = values[:: len(values) // _FITTED_PIXELS | 1]  # An odd step, for the sake of even patterns.
            ends = np.quantile(sample, [_OUTLYING_PIXELS, 1 - _OUTLYING_PIXELS], method="nearest")
            limits[:, channel] = values.min(), *ends, values.max()
    return raster.values.dtype.kind in "iu", _is_unit(raster), limits


def _ranges(limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over the images. A band that is nearly all one value takes its extremes, and a constant one a width of 1."""
    ranges = []
    for own in limits.transpose(2, 0, 1):
        own = own[~np.isnan(own[:, 0])] if not np.isnan(own).all() else np.zeros((1, 4))
        least, low = np.quantile(own[:, :2], _OUTLYING_IMAGES, axis=0, method="nearest")
        high, greatest = np.quantile(own[:, 2:], 1 - _OUTLYING_IMAGES, axis=0, method="nearest")
        ranges.append((low, high) if low < high else (least, greatest) if least < greatest else (low, low + 1))
    return np.array(ranges)[:, 0], np.array(ranges)[:, 1]


def check_images(records: Sequence[Record], decoding: Decoding, channels: int) -> list[str]:
    """Refuse now any kind of image that the model could not read. Returns notes on those that it reads in part."""
    kinds = {(record.stats.bands, record.stats.deep): record for record in records if record.stats}
    if decoding.is_plain(channels) and set(kinds) <= {(None, False)}:
        return []
    for record in kinds.values():
        decoding.convert(decoding.decode(record.input, channels, _OVERVIEW), channels, record.input)
    notes, stats = [], [record.stats for record in records if record.stats]
    if not decoding.bands and (count := sum((own.bands or 0) > channels for own in stats)):
        notes.append(f"Only the colours are read of {counted(count, 'image')} with more bands.")
    if 0 < (count := sum(own.deep for own in stats)) < len(stats):
        notes.append(
            f"{count:,} of {len(stats):,} images have more than 8 bits, so their brightness may not be comparable "
            "with the others'. If that matters, save all in one format."
        )
    return notes
