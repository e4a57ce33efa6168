"""Augmented training batches of images."""

import numpy as np
import torch
from torch import Tensor

from foveal.config import Augment
from foveal.data.batches import RankBatches, ShuffledBatches
from foveal.data.modalities.images.augment import augment, mix, resized_crops, windows
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.types import Batch


def window_size(preprocessing: Preprocessing, fraction: float, stride: int) -> tuple[int, int] | None:
    """In whole tokens, and no fewer than four across. None if that is the whole image."""
    sides = preprocessing.height, preprocessing.width
    height, width = (min(side, max(4, round(side * fraction / stride)) * stride) for side in sides)
    return (height, width) if fraction < 1 and (height, width) != sides else None


class TrainingBatches(ShuffledBatches, RankBatches):
    def __init__(
        self, images: ImageSet, settings: Augment, *, batch_size: int, balance: bool, seed: int, stride: int = 1
    ) -> None:
        super().__init__(images.targets.numpy(), batch_size=batch_size, balance=balance, seed=seed)
        self.images, self.settings = images, settings
        self.window = window_size(images.preprocessing, settings.window, stride)

    def _order(self, epoch: int) -> np.ndarray:
        """An image's repeats lie apart, since mixup pairs neighbours."""
        distinct = -(-self.batch_size // self.settings.repeat)
        return super()._order(epoch).reshape(-1, self.batch_size)[:, np.arange(self.batch_size) % distinct]

    def augmented(self, indices: Tensor) -> Tensor:
        """Pixels on a scale of 0 to 255."""
        images, preprocessing = self.images, self.images.preprocessing
        if self.settings.offset_crop:
            pixels = windows(images.uncropped(indices), (preprocessing.height, preprocessing.width))
        elif self.settings.crop:
            pixels = resized_crops([images.records[i].input for i in indices.tolist()], preprocessing)
        else:
            pixels = images.pixels(indices)
        pixels = windows(pixels, self.window) if self.window else pixels
        return augment(pixels.float(), self.settings, clip=not pixels.is_floating_point())

    def make(self, step: int) -> Batch:
        own = rows = self.micro_batches.rows(self.batch_size)
        if self.settings.mixup or self.settings.cutmix:  # They need the row before each.
            rows = torch.cat([own, (own - 1) % self.batch_size]).unique()
        indices = self.indices(step)[rows]
        with self.holding(rows):
            inputs = self.images.preprocessing.normalise(self.augmented(indices))
        batch = mix(Batch(inputs, self.images.targets[indices]), self.settings, len(self._members))
        return batch if len(rows) == len(own) else Batch(*(x[torch.searchsorted(rows, own)] for x in batch))
