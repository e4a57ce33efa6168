"""How an image becomes a model's input. A model folder records it, so prediction repeats it exactly."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float, UInt8
from PIL import Image, ImageOps
from torch import Tensor

from foveal.data.io.images.decoding import ImageSource, open_image
from foveal.errors import ConfigError

_PADDING = "#808080"
_MAX_LENGTH = 32  # Of an uncropped image, in crops. Enlarged in proportion, a thin strip would take gigabytes.


@dataclass(frozen=True)
class Preprocessing:
    height: int
    width: int
    fit: Literal["pad", "stretch", "crop"]
    mean: tuple[float, ...]  # One for each channel, on a scale of 0 to 1.
    std: tuple[float, ...]
    interpolation: Literal["bicubic", "bilinear"] = "bicubic"
    crop_share: float = 0.875  # Of the short side, for a crop.

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1 or len(self.mean) != len(self.std) or min(self.std, default=0) <= 0:
            raise ConfigError(
                f"Preprocessing needs a size and standard deviations above 0, each with a mean; got {self}."
            )
        if not 0 < self.crop_share <= 1:
            raise ConfigError(f"The fraction that a crop keeps must be above 0 and at most 1; got {self.crop_share}.")

    @classmethod
    def from_timm(cls, cfg: Mapping[str, Any]) -> "Preprocessing":
        """From a model's `pretrained_cfg`."""
        _, height, width = cfg["input_size"]
        fraction = cfg["crop_pct"] if cfg["fit"] == "crop" else cls.crop_share
        return cls(height, width, cfg["fit"], tuple(cfg["mean"]), tuple(cfg["std"]), cfg["interpolation"], fraction)

    def for_timm(self) -> dict[str, Any]:
        cfg = {"input_size": (self.channels, self.height, self.width), "mean": self.mean, "std": self.std}
        fraction = self.crop_share if self.fit == "crop" else 1.0
        return {**cfg, "fit": self.fit, "interpolation": self.interpolation, "crop_pct": fraction}

    @property
    def channels(self) -> int:
        return len(self.mean)

    def open(self, source: ImageSource) -> Image.Image:
        """The whole upright image, in the model's colours."""
        if self.channels not in (1, 3):
            raise ConfigError(f"Images have 1 or 3 channels, but the model takes {self.channels}. Call it on tensors.")
        return open_image(source, at_least=(self.height, self.width)).convert("L" if self.channels == 1 else "RGB")

    def resize(self, image: Image.Image) -> Image.Image:
        size, method = (self.width, self.height), Image.Resampling[self.interpolation.upper()]
        if self.fit == "crop":
            return ImageOps.fit(image, size, method, bleed=(1 - self.crop_share) / 2)
        if self.fit == "stretch" or image.size == size:
            return image.resize(size, method)
        top, left, height, width = self.placement(image.height, image.width)
        padded = Image.new(image.mode, size, _PADDING)
        padded.paste(image.resize((width, height), method), (left, top))
        return padded

    def placement(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The top, left, height and width that an image of this size takes in the input, unless it is cropped."""
        if self.fit != "pad":
            return 0, 0, self.height, self.width
        scale = min(self.width / width, self.height / height)
        height, width = max(1, round(height * scale)), max(1, round(width * scale))
        return (self.height - height) // 2, (self.width - width) // 2, height, width

    def load(self, source: ImageSource) -> UInt8[Tensor, "c h w"]:
        return to_pixels(self.resize(self.open(source)))

    def uncropped(self, source: ImageSource) -> UInt8[Tensor, "c rows columns"]:
        """The whole image, at the scale at which a crop is taken from it."""
        image = self.open(source)
        scale = max(self.width / image.width, self.height / image.height) / self.crop_share
        longest = _MAX_LENGTH * max(self.width, self.height)
        size = min(round(image.width * scale), longest), min(round(image.height * scale), longest)
        return to_pixels(image.resize(size, Image.Resampling[self.interpolation.upper()]))

    def enlarged(self, source: ImageSource, side: int) -> Image.Image:
        """The input that the model sees, for people to look at: up to `side` pixels, where the original has them."""
        image = open_image(source, at_least=(side, side))
        scale = max(1.0, min(side, max(image.size)) / max(self.height, self.width))
        return replace(self, height=round(self.height * scale), width=round(self.width * scale)).resize(image)

    def normalise(self, pixels: Float[Tensor, "b c h w"] | UInt8[Tensor, "b c h w"]) -> Float[Tensor, "b c h w"]:
        """From pixels on a scale of 0 to 255."""
        mean, std = (torch.tensor(x, device=pixels.device)[:, None, None] * 255 for x in (self.mean, self.std))
        return (pixels - mean).div_(std)


def to_pixels(image: Image.Image) -> UInt8[Tensor, "c h w"]:
    return torch.from_numpy(np.array(image).reshape(image.height, image.width, -1)).permute(2, 0, 1)


def to_image(pixels: Tensor) -> Image.Image:
    array = pixels.float().round().clamp(0, 255).byte().permute(1, 2, 0).numpy()
    return Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
