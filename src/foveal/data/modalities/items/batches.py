"""Training batches of clouds, series or texts: similar lengths together, each changed at random."""

import math
from typing import Any

import numpy as np

from foveal.data.batches import ShuffledBatches
from foveal.data.modalities.items.item_set import ItemSet, Padded, padded

_SORTED_BATCHES = 32  # Lengths are sorted among this many batches, so that a batch's members still change.
_FREE_ELEMENTS, _MOST_PADDING = 2**14, 4  # A padded batch may be this large, or so many times its contents.


class ItemBatches(ShuffledBatches):
    def __init__(self, items: ItemSet, modality: Any) -> None:
        self.items, self.modality, config, coding = items, modality, modality.config, items.coding
        self.workers, most = config.input.workers or 0, modality.most_elements or math.inf
        lengths = np.array([coded.length for coded in items.coded])
        # A long series is drawn once for each span that it holds.
        repeats = np.ceil(lengths / most).astype(int) if coding.overlap and coding.span else 1
        self.owners = np.repeat(np.arange(len(items)), repeats)
        self.lengths = np.minimum(lengths, most)[self.owners]
        targets = np.zeros(len(self.owners), int) if items.each else items.targets.numpy()
        assert config.batch_size is not None
        size, balance = min(config.batch_size, len(targets)), bool(config.input.balance)
        super().__init__(targets, batch_size=size, balance=balance, seed=config.seed)

    def _order(self, epoch: int) -> np.ndarray:
        order, size = super()._order(epoch), _SORTED_BATCHES * self.batch_size
        # By quarters of a doubling. Exact lengths would keep classes apart, if those go by length.
        sizes = np.floor(4 * np.log2(np.maximum(self.lengths[order], 1)))
        batches = order[np.lexsort((sizes, np.arange(len(order)) // size))].reshape(-1, self.batch_size)
        return np.random.default_rng([self.seed, 2, epoch]).permutation(batches)

    def make(self, step: int) -> Padded | list[Padded]:
        """A batch that would be mostly padding comes in pieces of similar lengths, whose gradients add up."""
        rows = self.indices(step).numpy()
        lengths, owners = self.lengths[rows], self.owners[rows]
        if self.items.each or len(rows) * lengths.max() <= max(_FREE_ELEMENTS, _MOST_PADDING * lengths.sum()):
            return self.augmented(owners.tolist())
        # As few pieces as will do, since each has its own statistics for BatchNorm.
        pieces = []
        while len(owners):
            fits = _MOST_PADDING * lengths >= lengths.max()
            pieces.append(self.augmented(owners[fits].tolist()))
            lengths, owners = lengths[~fits], owners[~fits]
        return pieces

    def augmented(self, indices: list[int]) -> Padded:
        drawn = (self.modality.sample(self.items.coded[i], self.items.targets[i]) for i in indices)
        batch = padded(*zip(*drawn, strict=True))
        return batch._replace(values=self.modality.augment(batch.values))
