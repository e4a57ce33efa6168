"""How kriging learns: from rows that are each asked about across a hole of their own, with the rest as context."""

from collections.abc import Callable, Generator
from itertools import count

import numpy as np
import torch
from torch import Tensor

from foveal.data.modalities.tables.points import Rows
from foveal.data.modalities.tables.repeats import distinct_rows
from foveal.models.kriging import KNOTS, Kriging, knot_shares
from foveal.models.kriging.tree import FEATURES, VALUE, Tree
from foveal.models.kriging.variogram import Nodes
from foveal.ops.kriging import retrieve
from foveal.ops.kriging.reference import Holes
from foveal.tasks.regress.estimates import HALF_LOG_TAU, calibration
from foveal.tasks.regress.estimator import Estimator
from foveal.types import Batch, Points

_ALONE, _ANY_SIZE = 0.7, 0.05  # The shares of queries with no hole, and with one of any size. The rest are as wanted.
_MAX_STEPS = 128  # In an epoch.
FIT_BATCH, _FIT_STEPS, _FIT_RATE = 64, (40, 160), 0.06
_UNUSUAL = 0.1  # The share of the rows whose densities are too low to learn from.
_PLACE = 1e-3  # A hole of this radius takes the rows at one place.


class HoleBatches:
    """A batch's targets are rows, and its inputs their holes. Each depends on the seed and the step alone."""

    workers = 0

    def __init__(self, rows: Rows, batch_size: int, seed: int) -> None:
        self.count, self.batch_size, self.seed = len(rows.values), batch_size, seed
        self.steps_per_epoch = min(_MAX_STEPS, -(-self.count // batch_size))
        copies = distinct_rows(rows.measured)[1]
        self._has_copy = np.bincount(copies)[copies] > 1

    @torch.no_grad()
    def aim(self, estimator: Estimator, asked: Rows) -> None:
        """Before any batch: the estimator has these rows as its context, and `asked` shows the gaps that matter."""
        self.model, self.tree = estimator.model, estimator.memories[0]
        self.wanted = self.model.gaps(estimator.encode(asked), self.tree).cpu().numpy()
        self.extent = float(self.tree.leaf(torch.arange(self.count))[0].std(0).norm())

    def __getitem__(self, step: int) -> Batch:
        random, size = np.random.default_rng([self.seed, step]), self.batch_size
        rows, kinds = random.integers(self.count, size=size), random.random(size)
        gaps = np.where(
            kinds < _ANY_SIZE, (1 + self.extent / 2) ** random.random(size), random.choice(self.wanted, size)
        )
        gaps = 0.9 * gaps * (kinds < 1 - _ALONE)
        # The query lies anywhere from the middle of its hole to near the rim.
        apart, directions = 2 * gaps * random.random(size), random.normal(size=(size, self.model.axes))
        centres = directions * (apart / np.linalg.norm(directions, axis=1))[:, None]
        radii = np.where((kinds < 1 - _ALONE) | self._has_copy[rows], gaps + apart + _PLACE, -np.inf)
        return Batch(torch.from_numpy(np.column_stack([centres, radii])).float(), torch.from_numpy(rows))

    def starting_at(self, step: int, workers: int = 0) -> Generator[Batch, None, None]:
        return (self[index] for index in count(step))

    def read(self, batch: Batch) -> tuple[Nodes, Tensor, Tensor]:
        """The nodes, the features and the values of a batch."""
        (holes, rows), tree = batch, self.tree
        places, contents = tree.leaf(rows)
        found = retrieve(tree.geometry, places, Holes(tree.leaves[rows], holes))
        return self.model.read(tree, places, found), contents[:, FEATURES:], contents[:, VALUE]


def losses(model: torch.nn.Module, nodes: Nodes, features: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's negative log-likelihood and standard deviation. One whose hole took every row counts for nothing."""
    mean, std, _ = model(nodes, features)
    return (((values - mean) / std).square() / 2 + std.log() + HALF_LOG_TAU) * nodes.present.any(1), std.detach()


def fit_local(model: Kriging, batches: HoleBatches, aim: Callable[[], None]) -> None:
    """Stationary kriging, by the likelihood of each row given the others. `aim` aims the batches for its metric."""
    for last in (False, True):
        aim()
        _descend(model, batches)
        if last or not model.stretch():
            break
    features = batches.tree.leaf(torch.arange(batches.count))[1][:, FEATURES:]
    model.known.copy_(torch.stack(features.aminmax(dim=0)))
    model.known[0, model.features :] = features[:, model.features :].kthvalue(1 + int(_UNUSUAL * batches.count), 0)[0]


@torch.enable_grad()
def _descend(model: Kriging, batches: HoleBatches) -> None:
    steps, variogram = int(np.clip(batches.count, *_FIT_STEPS)), model.variogram
    variogram.reset(batches.extent)
    with torch.no_grad():
        nodes, features, values = batches.read(batches[steps])
        mean, std, _ = model(nodes, features)
        variogram.rescale(float(((values - mean) / std).square().mean().clamp(1e-6, 1e2)))
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.8, 0.95), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = _FIT_RATE * min(1, (step + 1) / 4) * (1 - step / steps)
        own, _ = losses(model, *batches.read(batches[step]))
        (own.mean() + model.penalty() / batches.count).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2.0)
        optimizer.step()
        optimizer.zero_grad()


def calibrate(model: Kriging, asked: Points, tree: Tree, z: np.ndarray, places: int) -> None:
    """One factor for all distances, and then one for each. Errors within a gap's width of each other count as one.

    A variogram that was fitted to few `places` is itself unsure, which widens them all, much as Student's t does.
    """
    gaps, where = model.gaps(asked, tree).cpu(), model.places(asked).cpu().numpy()
    shares, counts, overall = knot_shares(gaps).numpy(), np.zeros(KNOTS), calibration(z)
    for knot in np.flatnonzero(shares.any(0)):
        own = shares[:, knot] > 0
        counts[knot] = min(shares[:, knot].sum(), len(distinct_rows(where[own] // 2.0 ** (knot + 1))[0]))
    factors = [calibration(z / overall, x, n) if n else 1 for x, n in zip(shares.T, counts, strict=True)]
    model.calibration.copy_(overall * (1 + 4 / places) * torch.tensor(factors))
