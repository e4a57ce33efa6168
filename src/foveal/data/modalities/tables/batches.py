"""Training batches of a table. Each depends on the seed and the step alone, so a run can resume anywhere."""

from collections.abc import Generator
from itertools import count

import numpy as np
import torch
from scipy.spatial import KDTree

from foveal.types import Batch, Points

_MIN_STEPS = 25  # In an epoch, or a small table would be validated after every step.
_QUERY_FRACTION = 0.1, 0.4  # The least and the greatest fraction of a sample's rows that are queries.
_HOLES, _THINNED, _NEW_SITES = 0.125, 0.125, 0.4  # Fractions of the samples.


class PointBatches:
    """Each sample cuts some rows into a context (the batch's inputs) and queries (its targets). No row is in both.

    Most samples ask for rows at random. Some ask for all the rows around one place or of some `sites`, and some are
    sparse, so that the model learns its uncertainty away from the data. The values are shifted and scaled at random,
    so that it has to take them from the context.
    """

    workers = 0

    def __init__(
        self, points: Points, *, rows: int, batch_size: int, seed: int, sites: np.ndarray | None = None
    ) -> None:
        # A copy of a row would give that row away, and tells nothing new.
        table = np.column_stack([part[0].numpy() for part in points if part is not None])
        self._rows, kept = np.unique(table, axis=0, return_index=True)
        self._sites = None if sites is None else sites[kept]
        self._coords = self._rows[:, : points.coords.shape[2]]
        self._neighbours = KDTree(self._coords)
        self.size, self.batch_size, self.seed = min(rows, len(self._rows)), batch_size, seed
        queries = batch_size * self.size * sum(_QUERY_FRACTION) / 2
        self.steps_per_epoch = max(_MIN_STEPS, min(20 * _MIN_STEPS, round(len(self._rows) / queries)))

    def indices(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The rows of each sample's context and queries."""
        size = self.size if random.random() > _THINNED else round(4 * (self.size / 4) ** random.random())
        size = min(size, self.size)
        queries = min(max(1, round(size * random.uniform(*_QUERY_FRACTION))), size - 1)
        batch = self.batch_size * min(8, self.size // size)
        samples = np.stack([self._sample(random, size) for _ in range(batch)])
        return samples[:, queries:], samples[:, :queries]

    def _sample(self, random: np.random.Generator, size: int) -> np.ndarray:
        total = len(self._rows)
        if size < self.size or size == total or random.random() < _THINNED:
            chosen = random.choice(total, size, replace=False)
        else:
            chosen = random.permutation(self._neighbours.query(self._coords[random.integers(total)], size)[1])
        if self._sites is not None and random.random() < _NEW_SITES:
            return chosen[random.permutation(self._sites.max() + 1)[self._sites[chosen]].argsort(kind="stable")]
        if random.random() < _HOLES:
            return chosen[np.square(self._coords[chosen] - self._coords[chosen[0]]).sum(1).argsort(kind="stable")]
        return chosen

    def __getitem__(self, step: int) -> Batch:
        random = np.random.default_rng([self.seed, step])
        context, queries = (self._rows[indices] for indices in self.indices(random))
        shift, log_scale = random.normal(0, 0.2, (2, len(context), 1))
        for part in (context, queries):
            part[..., -1] = part[..., -1] * np.exp(log_scale) + shift
        return Batch(torch.from_numpy(context), torch.from_numpy(queries))

    def starting_at(self, step: int, workers: int = 0) -> Generator[Batch, None, None]:
        """Batches without end. They are too cheap to need workers."""
        return (self[index] for index in count(step))
