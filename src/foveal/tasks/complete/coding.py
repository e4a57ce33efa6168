"""Image completion as a context and queries: some pixels are given, and others are asked for."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, Shaped
from torch import Tensor

from foveal.data.batches import ShuffledBatches
from foveal.data.modalities.images.bands import Decoding
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError

MIN_PIXELS = 3  # Pixels that are given, and that are asked for.
_OCTAVES, _GAIN = 4, 4.0
_MAX_CHANNELS = 1024


class CompletionBatch(NamedTuple):
    context: Float[Tensor, "b n context_dim"]
    queries: Float[Tensor, "b m query_dim"]
    coords: Float[Tensor, "b n axes"]
    query_coords: Float[Tensor, "b m axes"]
    given: Float[Tensor, "b n c"]  # Values run from -0.5 to 0.5.
    targets: Float[Tensor, "b m c"]


@dataclass(frozen=True)
class PixelCoding:
    """How pixels become a model's inputs, and its outputs a Gaussian. A model folder records it."""

    height: int
    width: int
    channels: int
    pixels: int  # The most that are given.
    least_std: float
    leaves: Literal["kd", "rows", "columns"]
    plain: bool  # The paper's inputs. Ours add sines and cosines of the place, and bring the values to unit size.
    decoding: Decoding = Decoding()  # noqa: RUF009 (It is frozen.)

    def __post_init__(self) -> None:
        if min(self.height, self.width) < 1 or not MIN_PIXELS <= self.pixels <= self.area - MIN_PIXELS:
            raise ConfigError(
                f"An image of {self.height} × {self.width} cannot give {self.pixels} pixels and be asked for "
                f"{MIN_PIXELS} "
                "more. Lower --complete.pixels, or raise --image-size."
            )
        if not 1 <= self.channels <= _MAX_CHANNELS:
            raise ConfigError(
                f"Completion takes 1 to {_MAX_CHANNELS} bands, not {self.channels}. Name some with --bands."
            )
        self.decoding.require_channels(self.channels)

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def preprocessing(self) -> Preprocessing:
        mean, std = (0.5,) * self.channels, (1.0,) * self.channels
        return Preprocessing(self.height, self.width, "stretch", mean, std, "bilinear", decoding=self.decoding)

    @property
    def model_options(self) -> dict[str, int]:
        width = self._codes.shape[1]
        return {"context_dim": width + self.channels, "query_dim": width, "out_dim": 2 * self.channels}

    @property
    def gain(self) -> float:
        """On a given pixel's value."""
        return 1.0 if self.plain else _GAIN

    @cached_property
    def _codes(self) -> Float[Tensor, "area query_dim"]:
        places = torch.cartesian_prod(torch.linspace(-1, 1, self.height), torch.linspace(-1, 1, self.width))
        angles = (places[..., None] * 2.0 ** torch.arange(_OCTAVES) * math.pi / 2).flatten(1)
        return places if self.plain else torch.cat([places, angles.sin(), angles.cos()], 1)

    @cached_property
    def _coords(self) -> Float[Tensor, "area axes"]:
        """Given pixels are about 1 apart, as the distance bias expects. On one axis, a k-d order is one sort."""
        places = torch.cartesian_prod(torch.arange(self.height), torch.arange(self.width))
        axes = {"kd": [0, 1], "rows": [0], "columns": [1]}[self.leaves]
        return places[:, axes] * math.sqrt(self.pixels / self.area)

    def encode(
        self, images: Shaped[Tensor, "b c h w"], known: Int[Tensor, "b n"], asked: Int[Tensor, "b m"]
    ) -> CompletionBatch:
        """Pixels are counted row by row."""
        given, targets = (images.flatten(2).mT.take_along_dim(x[..., None], 1) / 255 - 0.5 for x in (known, asked))
        context = torch.cat([self._codes[known], given * self.gain], 2)
        return CompletionBatch(context, self._codes[asked], self._coords[known], self._coords[asked], given, targets)

    def sample(self, images: Shaped[Tensor, "b c h w"], generator: torch.Generator | None = None) -> CompletionBatch:
        """The paper's protocol: one count of given pixels and one of targets, and each image's own random places."""
        known = int(torch.randint(MIN_PIXELS, self.pixels + 1, (), generator=generator))
        both = int(torch.randint(known + MIN_PIXELS, self.pixels + MIN_PIXELS + 1, (), generator=generator))
        places = torch.rand(len(images), self.area, generator=generator).topk(both).indices
        return self.encode(images, places[:, :known], places[:, known:])

    def gaussian(self, out: Float[Tensor, "b m out_dim"]) -> tuple[Float[Tensor, "b m c"], Float[Tensor, "b m c"]]:
        """The mean and the standard deviation."""
        mean, raw_std = out.float().chunk(2, 2)
        return mean, self.std(raw_std)

    def std(self, raw_std: Tensor) -> Tensor:
        return self.least_std + (1 - self.least_std) * F.softplus(raw_std) if self.least_std else raw_std.exp()


class CompletionBatches(ShuffledBatches):
    def __init__(self, images: Shaped[Tensor, "n c h w"], coding: PixelCoding, *, batch_size: int, seed: int) -> None:
        super().__init__(np.zeros(len(images), int), batch_size=batch_size, balance=False, seed=seed)
        self.images, self.coding = images, coding

    def make(self, step: int) -> CompletionBatch:
        return self.coding.sample(self.images[self.indices(step)])
