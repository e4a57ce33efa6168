"""Images with their masks at the model's size, and training batches of them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from PIL import Image
from torch import Tensor

from foveal.config import TrainConfig
from foveal.data.batches import RankBatches, ShuffledBatches
from foveal.data.dataset import Record
from foveal.data.layouts.masks import IGNORED, Legend, load_mask
from foveal.data.modalities.images.augment import recoloured, stretched
from foveal.data.modalities.images.batches import window_size
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.parallel import rows

_LOSS_POINTS = 4096  # In each image, at which the loss is taken. All of its pixels would cost more than the model.
_GREY = 128


class MaskSet(ImageSet):
    """`layers` may hold a frozen backbone's features of every image."""

    def __init__(self, records: Sequence[Record], legend: Legend, preprocessing: Preprocessing) -> None:
        super().__init__(records, None, preprocessing)
        self.legend = legend
        self.layers: Float[Tensor, "images taps n d"] | None = None
        self._masks: Tensor | None = None

    def mask(self, index: int) -> np.ndarray:
        """At its own size."""
        return load_mask(self.records[index].target, self.legend)

    def keep_masks(self, advance: Callable[[int], None]) -> None:
        masks = torch.empty(len(self), *self.shape[2:], dtype=torch.int16)
        for index in range(len(self)):
            masks[index] = self._resized(index)
            advance(1)
        self._masks = masks

    def resized_masks(self, indices: Tensor) -> Int[Tensor, "b h w"]:
        return torch.stack(list(map(self._resized, indices.tolist()))) if self._masks is None else self._masks[indices]

    def _resized(self, index: int) -> Tensor:
        mask, padded = self.mask(index), np.full(self.shape[2:], IGNORED, np.int16)
        top, left, height, width = self.preprocessing.placement(*mask.shape)
        resized = Image.fromarray(mask.astype(np.int32)).resize((width, height), Image.Resampling.NEAREST)
        padded[top : top + height, left : left + width] = np.asarray(resized)
        return torch.from_numpy(padded)


class MaskBatch(NamedTuple):
    inputs: Float[Tensor, "b c h w"]
    places: Float[Tensor, "b p 2"]  # x and y, from -1 to 1.
    targets: Int[Tensor, "b p"]
    layers: Float[Tensor, "b taps n d"]  # With no taps, unless they are cached.


def is_unaugmented(config: TrainConfig) -> bool:
    """Whether training shows every image as it is."""
    a = config.augment
    return config.segment.zoom == 1 and a.window == 1 and not (a.flip or a.jitter or a.three_augment)


class MaskBatches(ShuffledBatches, RankBatches):
    def __init__(self, images: MaskSet, config: TrainConfig, stride: int) -> None:
        assert config.batch_size is not None
        super().__init__(images.targets.numpy(), batch_size=config.batch_size, balance=False, seed=config.seed)
        self.images, self.config = images, config
        self.window = window_size(images.preprocessing, config.augment.window, stride)
        self.size = self.window or images.shape[2:]

    def make(self, step: int) -> MaskBatch:
        own = self.micro_batches.rows(self.batch_size)
        indices, layers = self.indices(step)[own], self.images.layers
        with self.holding(own):
            places = 2 * rows.rand(len(indices), min(_LOSS_POINTS, self.size[0] * self.size[1]), 2) - 1
            pixels, targets = self.augmented(indices, places)
        cached = torch.empty(len(indices), 0, 0, 0) if layers is None else layers[indices].float()
        return MaskBatch(self.images.preprocessing.normalise(pixels), places, targets, cached)

    def augmented(self, indices: Tensor, places: Float[Tensor, "b p 2"]) -> tuple[Tensor, Int[Tensor, "b p"]]:
        """Pixels on a scale of 0 to 255, and the classes at these points of them."""
        pixels, masks, count = self.images.pixels(indices).float(), self.images.resized_masks(indices), len(indices)
        sides = torch.tensor(masks.shape[:0:-1])
        if not is_unaugmented(self.config):
            zoom = self.config.segment.zoom ** (1.5 * rows.rand(count, 1) - 0.5)
            scale = torch.tensor(tuple(self.size)[::-1]) / sides / zoom
            shift = (1 - scale) * (2 * rows.rand(count, 2) - 1)
            if self.config.augment.flip:
                scale[:, 0] *= 2 * (rows.rand(count) < 0.5) - 1
            pixels = stretched(pixels.sub_(_GREY), scale, shift, self.size).add_(_GREY)
            pixels = recoloured(pixels, self.config.augment, clip=not self.images.preprocessing.decoding.low)
            places = places * scale[:, None] + shift[:, None]
        x, y = ((places + 1) / 2 * sides).long().clamp(min=0).minimum(sides - 1).unbind(2)
        return pixels, masks[torch.arange(count)[:, None], y, x].long().where((places.abs() <= 1).all(2), IGNORED)
