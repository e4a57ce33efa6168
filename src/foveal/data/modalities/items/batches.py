"""Training batches of clouds, series or texts: similar lengths together, each changed at random."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.config import Cloud, Series, TrainConfig
from foveal.data.batches import ShuffledBatches
from foveal.data.modalities.items.coding import CloudCoding, Coded, SeriesCoding
from foveal.data.modalities.items.item_set import ItemSet, Padded, from_zero, padded

_SORTED_BATCHES = 32  # Lengths are sorted among this many batches, so that a batch's members still change.


class ItemBatches(ShuffledBatches):
    def __init__(self, items: ItemSet, config: TrainConfig) -> None:
        self.items, self.config, coding = items, config, items.coding
        self.most = (config.cloud.points if isinstance(coding, CloudCoding) else coding.span) or math.inf
        lengths = np.array([coded.length for coded in items.coded])
        # A long series is drawn once for each span that it holds.
        repeats = np.ceil(lengths / self.most).astype(int) if coding.overlap and coding.span else 1
        self.owners = np.repeat(np.arange(len(items)), repeats)
        self.lengths = np.minimum(lengths, self.most)[self.owners]
        targets = np.zeros(len(self.owners), int) if items.each else np.array(items.targets)
        assert config.batch_size is not None
        size, balance = min(config.batch_size, len(targets)), bool(config.input.balance)
        super().__init__(targets, batch_size=size, balance=balance, seed=config.seed)

    def _order(self, epoch: int) -> np.ndarray:
        order, size = super()._order(epoch), _SORTED_BATCHES * self.batch_size
        # By quarters of a doubling. Exact lengths would keep classes apart, if those go by length.
        sizes = np.floor(4 * np.log2(np.maximum(self.lengths[order], 1)))
        batches = order[np.lexsort((sizes, np.arange(len(order)) // size))].reshape(-1, self.batch_size)
        return np.random.default_rng([self.seed, 2, epoch]).permutation(batches)

    def make(self, step: int) -> Padded:
        return self.augmented(self.owners[self.indices(step).numpy()].tolist())

    def augmented(self, indices: list[int]) -> Padded:
        coding = self.items.coding
        samples, targets = zip(*map(self._drawn, indices), strict=True)
        batch = padded(samples, targets)
        if isinstance(coding, CloudCoding):
            return batch._replace(values=moved(batch.values, self.config.cloud))
        if isinstance(coding, SeriesCoding):
            return batch._replace(values=rescaled(batch.values, len(coding.channels), self.config.series))
        return batch

    def _drawn(self, index: int) -> tuple[Coded, Any]:
        coded, target, coding = self.items.coded[index], self.items.targets[index], self.items.coding
        chosen: Any
        if isinstance(coding, CloudCoding):
            chosen = torch.randperm(coded.length)[: int(min(self.most, coded.length))].numpy()
        elif isinstance(coding, SeriesCoding):
            count = int(min(self.most, max(min(coded.length, 32), round(coded.length * self.config.augment.window))))
            start = int(torch.randint(coded.length - count + 1, ()))
            chosen = slice(start, start + count)
            if self.config.series.warp and not self.items.each:
                return warped(coded, count, self.config.series.warp), target
        else:
            return coded, target
        sample = coded.part(chosen)
        return (from_zero(sample), target[chosen]) if self.items.each else (sample, target)


def warped(series: Coded, count: int, most: float) -> Coded:
    """`count` points, read faster or slower."""
    pace = min((1 + most) ** float(2 * torch.rand(()) - 1), (series.length - 1) / max(1, count - 1))
    places = float(torch.rand(())) * (series.length - 1 - pace * (count - 1)) + pace * np.arange(count)
    before = places.astype(int).clip(0, series.length - 1)
    after, share = np.minimum(before + 1, series.length - 1), (places - before).astype(np.float32)[:, None]
    times = None if series.times is None else series.times[before]
    return Coded(series.values[before] * (1 - share) + series.values[after] * share, times)


def rescaled(values: Tensor, channels: int, settings: Series) -> Tensor:
    """Changes the measured channels, and not those that mark gaps and steps."""
    shape = len(values), 1, channels
    values[..., :channels] *= 1 + settings.gain * (2 * torch.rand(shape) - 1)
    values[..., :channels] += (settings.shift or 0) * torch.randn(shape)
    return values


def moved(points: Tensor, settings: Cloud) -> Tensor:
    scales = (1 + settings.stretch) ** (2 * torch.rand(len(points), 1, 3) - 1)
    turns = _rotations(len(points), settings.rotate)
    places = (points[..., :3] * scales + settings.noise * torch.randn_like(points[..., :3])) @ turns
    if points.shape[2] == 3:
        return places
    return torch.cat([places, F.normalize(points[..., 3:] / scales, dim=2) @ turns], 2)


def _rotations(count: int, kind: str) -> Tensor:
    if kind in ("right", "any"):
        if kind == "any":
            turns = torch.linalg.qr(torch.randn(count, 3, 3)).Q
        else:
            turns = torch.eye(3)[torch.rand(count, 3).argsort(1)]
        turns = turns * (2 * torch.randint(2, (count, 1, 3)) - 1)
        return turns * torch.linalg.det(turns).sign()[:, None, None]  # A mirror image could be of another class.
    generator = torch.zeros(count, 3, 3)
    if kind != "none":
        a, b = (axis for axis in range(3) if axis != "xyz".index(kind))
        generator[:, a, b] = 2 * math.pi * torch.rand(count)
    return torch.linalg.matrix_exp(generator - generator.mT)
