"""Training batches. Each depends on the seed and the step alone, so a run can resume anywhere."""

import os
import signal
import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property, partial
from itertools import count
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from foveal.config import TrainConfig
from foveal.data.io.encodings import CONVENTIONS, Conventions
from foveal.devices import own_cores
from foveal.errors import DatasetError
from foveal.parallel.rows import MicroBatches, RankRows, use_rank_rows


class RankBatches:
    """Batches of `batch_size` rows, of which this process makes only those that are dealt to it.

    Of any other batches each process makes the whole, and the loop takes its rows.
    """

    batch_size: int
    micro_batches = MicroBatches()

    def holding(self, rows: Tensor) -> AbstractContextManager:
        return use_rank_rows(RankRows(rows, self.batch_size) if self.micro_batches.size > 1 else None)


class SeededBatches(Dataset[Any]):
    seed: int
    workers = 0  # Processes that make them.

    def make(self, step: int) -> Any:
        """A named tuple of tensors. torch's generator has been seeded for this step."""
        raise NotImplementedError

    def __getitem__(self, step: int) -> Any:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(np.random.SeedSequence([self.seed, 1, step]).generate_state(1)[0]))
            try:
                return self.make(step)
            except DatasetError as error:  # Raised in a worker, it would arrive wrapped in a traceback.
                return DatasetError(str(error))

    def starting_at(self, step: int, workers: int) -> Generator[Any, None, None]:
        """Batches without end."""
        steps: Iterable[int] = count(step)
        # With its own generator, the loader leaves alone the one that drop path draws from.
        options: Any = {"worker_init_fn": partial(_start_worker, CONVENTIONS.get()), "generator": torch.Generator()}
        pinned = workers > 0 and torch.cuda.is_initialized()
        with _without_main() if workers and type(self).__module__ != "__main__" else nullcontext():
            batches = iter(DataLoader(self, None, sampler=steps, num_workers=workers, pin_memory=pinned, **options))
        for batch in batches:
            if isinstance(batch, DatasetError):
                raise batch
            yield batch


class ShuffledBatches(SeededBatches):
    """Passes over samples whose classes are `targets`."""

    def __init__(self, targets: np.ndarray, *, batch_size: int, balance: bool, seed: int) -> None:
        self.batch_size, self.balance, self.seed, self._targets = batch_size, balance, seed, targets
        self.steps_per_epoch = -(-len(targets) // batch_size)
        self._epoch: tuple[int, np.ndarray] | None = None

    @cached_property
    def _members(self) -> list[np.ndarray]:
        return np.split(self._targets.argsort(kind="stable"), np.bincount(self._targets).cumsum()[:-1])

    def indices(self, step: int) -> Tensor:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._order(epoch).reshape(self.steps_per_epoch, self.batch_size)
        return torch.from_numpy(self._epoch[1][position])

    def _order(self, epoch: int) -> np.ndarray:
        """A shuffle, which starts over to fill the last batch. Balanced, it takes as many of each class."""
        random, length = np.random.default_rng([self.seed, 0, epoch]), self.steps_per_epoch * self.batch_size
        if not self.balance:
            return np.resize(random.permutation(len(self._targets)), length)
        each = -(-length // len(self._members))
        drawn = [np.resize(random.permutation(members), each) for members in self._members]
        return random.permutation(np.concatenate(drawn))[:length]


def workers_for(config: TrainConfig, device: torch.device, *, cached: bool) -> int:
    """On a CPU, images in memory are quicker to augment in place than to hand between processes."""
    if config.input.workers is not None:
        return config.input.workers
    if device.type == "cpu":
        return 0 if cached else min(8, own_cores() // 4)
    return min(8, own_cores() - 1)


@contextmanager
def _without_main() -> Iterator[None]:
    """A spawned worker runs the main script again, and with it any call of `train` that has no `__main__` guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def ignore_signals(_worker: int) -> None:
    """Ctrl-C reaches a whole process group. Workers must outlive it, for the main process to finish its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(os, "setpgrp"):
        os.setpgrp()


def _start_worker(conventions: Conventions, worker: int) -> None:
    """One that is spawned, and not forked, inherits no context."""
    CONVENTIONS.set(conventions)
    ignore_signals(worker)
