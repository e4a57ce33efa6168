"""How an image becomes a model's input. A model folder records it, so prediction repeats it exactly."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Shaped
from PIL import Image, ImageOps
from torch import Tensor

from foveal.config import from_dict
from foveal.data.io.images.decoding import ImageSource
from foveal.data.io.images.pixels import MID_GREY, shown_bands
from foveal.data.modalities.images.bands import Bands, Decoding
from foveal.errors import ConfigError

_MAX_LENGTH = 32  # Of an uncropped image, in crops. Enlarged in proportion, a thin strip would take gigabytes.

Opened = TypeVar("Opened", bound=Image.Image | Bands)


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    fit: Literal["pad", "stretch", "crop"]
    mean: tuple[float, ...]  # One for each channel, on a scale of 0 to 1.
    std: tuple[float, ...]
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    crop_share: float = 0.875  # Of the short side, for a crop.
    decoding: Decoding = Decoding()  # noqa: RUF009 (It is frozen.)

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1 or len(self.mean) != len(self.std) or min(self.std, default=0) <= 0:
            raise ConfigError(
                f"Preprocessing needs a size and standard deviations above 0, each with a mean; got {self}."
            )
        if not 0 < self.crop_share <= 1:
            raise ConfigError(f"The fraction that a crop keeps must be above 0 and at most 1; got {self.crop_share}.")
        self.decoding.require_channels(self.channels)

    @classmethod
    def restored(cls, saved: Any) -> "Preprocessing":
        return from_dict(cls, Decoding.saved_in(saved), "preprocessing.")

    @classmethod
    def from_timm(cls, cfg: Mapping[str, Any]) -> "Preprocessing":
        """From a model's `pretrained_cfg`."""
        _, height, width = cfg["input_size"]
        fraction = cfg["crop_pct"] if cfg["fit"] == "crop" else cls.crop_share
        mean, std, decoding = tuple(cfg["mean"]), tuple(cfg["std"]), from_dict(Decoding, cfg.get("decoding", {}))
        return cls(height, width, cfg["fit"], mean, std, cfg["interpolation"], fraction, decoding)

    def for_timm(self) -> dict[str, Any]:
        cfg: dict[str, Any] = {
            "input_size": (self.channels, self.height, self.width),
            "mean": self.mean,
            "std": self.std,
        }
        fraction = self.crop_share if self.fit == "crop" else 1.0
        cfg["decoding"] = asdict(self.decoding)
        return {**cfg, "fit": self.fit, "interpolation": self.interpolation, "crop_pct": fraction}

    @property
    def channels(self) -> int:
        return len(self.mean)

    @property
    def dtype(self) -> torch.dtype:
        """Of the pixels that `load` gives."""
        return torch.float32 if self.decoding.low else torch.uint8

    def open(self, source: ImageSource) -> Image.Image | Bands:
        """The whole upright image, in the model's channels."""
        return self.open_with_size(source)[0]

    def open_with_size(self, source: ImageSource) -> tuple[Image.Image | Bands, tuple[int, int]]:
        """With the original's height and width: a large JPEG is decoded small."""
        decoded = self.decoding.decode(source, self.channels, (self.height, self.width))
        return self.decoding.convert(decoded, self.channels, source), (decoded.height, decoded.width)

    def picture(self, source: ImageSource, at_least: tuple[int, int] | None = None) -> Image.Image:
        """The whole image, for people to look at."""
        return self.decoding.picture(source, self.channels, at_least)

    def resize(self, image: Opened) -> Opened:
        return image.each(self._resized) if isinstance(image, Bands) else self._resized(image)  # type: ignore

    def _resized(self, image: Image.Image) -> Image.Image:
        size, method = (self.width, self.height), Image.Resampling[self.interpolation.upper()]
        if self.fit == "crop":
            return ImageOps.fit(image, size, method, bleed=(1 - self.crop_share) / 2)
        if self.fit == "stretch" or image.size == size:
            return image.resize(size, method)
        top, left, height, width = self.placement(image.height, image.width)
        padded = Image.new(image.mode, size, (MID_GREY,) * 3 if image.mode == "RGB" else MID_GREY)
        padded.paste(image.resize((width, height), method), (left, top))
        return padded

    def placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The top, left, height and width that an image of this size takes in the input, unless it is cropped."""
        if self.fit != "pad":
            return 0, 0, self.height, self.width
        scale = min(self.width / width, self.height / height)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        return (self.height - height) // 2, (self.width - width) // 2, height, width

    def in_original(self, y: float, x: float, height: int, width: int) -> list[int]:
        """The x and y, in an image of this size, of a place in the input."""
        top, left, rows, columns = map(float, self.placement(height, width))
        if self.fit == "crop":
            scale = max(self.width / width, self.height / height) / self.crop_share
            rows, columns = height * scale, width * scale
            top, left = (self.height - rows) / 2, (self.width - columns) / 2
        places = ((x - left) / columns, width), ((y - top) / rows, height)
        return [min(max(0, int(fraction * side)), side - 1) for fraction, side in places]

    def load(self, source: ImageSource) -> Shaped[Tensor, "c h w"]:
        """On a scale of 0 to 255, in `dtype`."""
        return to_pixels(self.resize(self.open(source)))

    def uncropped(self, source: ImageSource) -> Shaped[Tensor, "c rows columns"]:
        """The whole image, at the scale at which a crop is taken from it."""
        width, height = (image := self.open(source)).size
        scale = max(self.width / width, self.height / height) / self.crop_share
        longest = _MAX_LENGTH * max(self.width, self.height)
        size = min(round(width * scale), longest), min(round(height * scale), longest)
        return to_pixels(image.resize(size, Image.Resampling[self.interpolation.upper()]))

    def enlarged(self, source: ImageSource, side: int) -> Image.Image:
        """The input that the model sees, for people to look at: up to `side` pixels, where the original has them."""
        image = self.picture(source, (side, side))
        scale = max(1.0, min(side, max(image.size)) / max(self.height, self.width))
        return replace(self, height=round(self.height * scale), width=round(self.width * scale)).resize(image)

    def normalise(self, pixels: Shaped[Tensor, "b c h w"]) -> Float[Tensor, "b c h w"]:
        """From pixels on a scale of 0 to 255."""
        mean, std = (torch.tensor(x, device=pixels.device)[:, None, None] * 255 for x in (self.mean, self.std))
        return (pixels - mean).div_(std)


def to_pixels(image: Image.Image | Bands) -> Shaped[Tensor, "c h w"]:
    if isinstance(image, Bands):
        return torch.from_numpy(np.stack([np.asarray(plane) for plane in image.planes]))
    return torch.from_numpy(np.array(image).reshape(image.height, image.width, -1)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    """Of the first three channels."""
    array = pixels[shown_bands(len(pixels))].float().round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
