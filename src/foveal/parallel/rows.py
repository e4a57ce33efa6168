"""A batch whose rows are split across processes.

Random draws, statistics and losses go through the functions here, which act on the global batch. So the result does not
depend on the number of processes. Outside `use_rank_rows`, each is the plain operation.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor


class RankRows(NamedTuple):
    """This rank's rows of a batch of `total`. An `idle` rank has none, and runs on a dummy row that does not count."""

    rows: range | Tensor
    total: int
    idle: bool = False

    @property
    def num_rows(self) -> int:
        return 0 if self.idle else len(self.rows)


class MicroBatches(NamedTuple):
    """Splits a batch into `parts` micro-batches, and each micro-batch across `size` ranks."""

    rank: int = 0
    size: int = 1
    parts: int = 1

    def split(self, total: int) -> list[RankRows]:
        """This rank's rows of each micro-batch, counted from the start of that micro-batch."""
        splits = []
        for length in _lengths(total, min(total, self.parts)):
            counts = _lengths(length, self.size)
            start, count = sum(counts[: self.rank]), counts[self.rank]
            splits.append(
                RankRows(range(start, start + count), length) if count else RankRows(range(1), length, idle=True)
            )
        return splits

    def rows(self, total: int) -> Tensor:
        """This rank's rows of all micro-batches, counted from the start of the batch."""
        splits = self.split(total)
        starts = accumulate((rank_rows.total for rank_rows in splits), initial=0)
        return torch.tensor(
            [start + row for start, rank_rows in zip(starts, splits, strict=False) for row in rank_rows.rows]
        )


def _lengths(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


# Not thread-local, since on a GPU another thread recomputes layers in the backward pass.
_current: RankRows | None = None


@contextmanager
def use_rank_rows(rank_rows: RankRows | None) -> Iterator[None]:
    global _current
    previous, _current = _current, rank_rows
    try:
        yield
    finally:
        _current = previous


def is_split() -> bool:
    return _current is not None


def global_count(count: int) -> int:
    """Scale a count over this rank's rows to the global batch. Every row must contribute equally."""
    return count if _current is None else count * _current.total // len(_current.rows)


def rand(*shape: int, axis: int = 0, device: torch.device | None = None, draw: Any = torch.rand) -> Tensor:
    """Random float32 numbers, with the batch along `axis`.

    Every rank draws for all rows, so generators stay in sync.
    """
    if _current is None or shape[axis] % len(_current.rows):
        return draw(shape, dtype=torch.float32, device=device)
    rows, each = _current.rows, shape[axis] // len(_current.rows)
    draws = draw((*shape[:axis], _current.total, each, *shape[axis + 1 :]), dtype=torch.float32, device=device)
    own = draws.narrow(axis, rows.start, len(rows)) if isinstance(rows, range) else draws.index_select(axis, rows)
    return own.reshape(shape)


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format))
        return x

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:  # type: ignore[override]
        return _Sum.apply(grad)


def all_sum(x: Tensor) -> Tensor:
    """A differentiable sum over all ranks."""
    return x if _current is None else _Sum.apply(x * (not _current.idle))


def mean_divisor(count: Tensor) -> Tensor:
    """The divisor that turns this rank's sum into its part of a global mean, given its `count` of terms.

    It allows for the training loop weighting each rank's loss by its fraction of the rows. The global count is at least
    1.
    """
    count = all_sum(count).clamp(min=1)
    return count if _current is None else count * (len(_current.rows) / _current.total)


def all_gather(x: Tensor) -> Tensor:
    """A differentiable concatenation over all ranks. `x` must have equally many rows for each row of the batch."""
    if _current is None:
        return x
    each = len(x) // len(_current.rows)
    return _placed(x, int(_current.rows[0]) * each, _current.total * each)


def all_gather_uneven(x: Tensor) -> Tensor:
    """`all_gather` for any number of rows on each rank. It synchronises with the device."""
    if _current is None:
        return x
    rank, x = dist.get_rank(), x[: 0 if _current.idle else None]
    counts = all_sum(len(x) * (torch.arange(dist.get_world_size(), device=x.device) == rank)).tolist()
    return _placed(x, sum(counts[:rank]), sum(counts))


def _placed(x: Tensor, start: int, length: int) -> Tensor:
    return all_sum(F.pad(x, (0, 0) * (x.ndim - 1) + (start, length - start - len(x))))
