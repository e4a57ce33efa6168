"""A batch whose rows are dealt to several processes.

Random draws, statistics and losses go through the functions here, which act on the whole batch. So the result does
not depend on how many processes share it. Outside `use_rank_rows`, each is the plain operation.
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
    """The rows that this process holds, of `total`. One that was dealt none goes through the motions on a copy."""

    rows: range | Tensor
    total: int
    idle: bool = False

    @property
    def num_rows(self) -> int:
        return 0 if self.idle else len(self.rows)


class MicroBatches(NamedTuple):
    """A batch is cut into `parts`, which pass through the model one at a time, and each part among `size` processes."""

    rank: int = 0
    size: int = 1
    parts: int = 1

    def split(self, total: int) -> list[RankRows]:
        """For each part. The rows count from the start of that part."""
        splits = []
        for length in _lengths(total, min(total, self.parts)):
            counts = _lengths(length, self.size)
            start, count = sum(counts[: self.rank]), counts[self.rank]
            splits.append(
                RankRows(range(start, start + count), length) if count else RankRows(range(1), length, idle=True)
            )
        return splits

    def rows(self, total: int) -> Tensor:
        """Those of all its hands, counted from the start of the batch."""
        splits = self.split(total)
        starts = accumulate((rank_rows.total for rank_rows in splits), initial=0)
        return torch.tensor(
            [start + row for start, rank_rows in zip(starts, splits, strict=False) for row in rank_rows.rows]
        )


def _lengths(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


# Not local to a thread, since on a GPU another thread recomputes layers in the backward pass.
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
    """How many the whole batch has, of things of which each row has equally many."""
    return count if _current is None else count * _current.total // len(_current.rows)


def rand(*shape: int, axis: int = 0, device: torch.device | None = None, draw: Any = torch.rand) -> Tensor:
    """In float32. `axis` runs over the batch. Every process draws for all rows, so their generators stay alike."""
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
    """The sum over the processes, with its gradient."""
    return x if _current is None else _Sum.apply(x * (not _current.idle))


def mean_divisor(count: Tensor) -> Tensor:
    """What to divide a sum over these rows by, for a mean over `count` things in each process. At least 1 in all.

    The loop weighs each process's loss by its share of the rows, which this allows for.
    """
    count = all_sum(count).clamp(min=1)
    return count if _current is None else count * (len(_current.rows) / _current.total)


def all_gather(x: Tensor) -> Tensor:
    """The rows of every process, in order, with their gradients. Each row of the batch has equally many of them."""
    if _current is None:
        return x
    each = len(x) // len(_current.rows)
    return _placed(x, int(_current.rows[0]) * each, _current.total * each)


def all_gather_uneven(x: Tensor) -> Tensor:
    """The same where the processes have any numbers of rows. It waits for the device."""
    if _current is None:
        return x
    rank, x = dist.get_rank(), x[: 0 if _current.idle else None]
    counts = all_sum(len(x) * (torch.arange(dist.get_world_size(), device=x.device) == rank)).tolist()
    return _placed(x, sum(counts[:rank]), sum(counts))


def _placed(x: Tensor, start: int, length: int) -> Tensor:
    return all_sum(F.pad(x, (0, 0) * (x.ndim - 1) + (start, length - start - len(x))))
