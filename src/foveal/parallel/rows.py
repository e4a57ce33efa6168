"""A batch whose rows are dealt to several processes.

Random draws, statistics and losses go through the functions here, which act on the whole batch. So the result does
not depend on how many processes share it. Outside `holding`, each is the plain operation.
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
    def counted(self) -> int:
        return 0 if self.idle else len(self.rows)


class MicroBatches(NamedTuple):
    """A batch is cut into `parts`, which pass through the model one at a time, and each part among `size` processes."""

    rank: int = 0
    size: int = 1
    parts: int = 1

    def split(self, total: int) -> list[RankRows]:
        """For each part. The rows count from the start of that part."""
        hands = []
        for length in _lengths(total, min(total, self.parts)):
            counts = _lengths(length, self.size)
            start, count = sum(counts[: self.rank]), counts[self.rank]
            hands.append(
                RankRows(range(start, start + count), length) if count else RankRows(range(1), length, idle=True)
            )
        return hands

    def rows(self, total: int) -> Tensor:
        """Those of all its hands, counted from the start of the batch."""
        hands = self.split(total)
        starts = accumulate((hand.total for hand in hands), initial=0)
        return torch.tensor([start + row for start, hand in zip(starts, hands, strict=False) for row in hand.rows])


def _lengths(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


# Not local to a thread, since on a GPU another thread recomputes layers in the backward pass.
_hand: RankRows | None = None


@contextmanager
def holding(hand: RankRows | None) -> Iterator[None]:
    global _hand
    previous, _hand = _hand, hand
    try:
        yield
    finally:
        _hand = previous


def is_split() -> bool:
    return _hand is not None


def whole(count: int) -> int:
    """How many the whole batch has, of things of which each row has equally many."""
    return count if _hand is None else count * _hand.total // len(_hand.rows)


def rand(*shape: int, axis: int = 0, device: torch.device | None = None, draw: Any = torch.rand) -> Tensor:
    """In float32. `axis` runs over the batch. Every process draws for all rows, so their generators stay alike."""
    if _hand is None or shape[axis] % len(_hand.rows):
        return draw(shape, dtype=torch.float32, device=device)
    rows, each = _hand.rows, shape[axis] // len(_hand.rows)
    draws = draw((*shape[:axis], _hand.total, each, *shape[axis + 1 :]), dtype=torch.float32, device=device)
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


def total(x: Tensor) -> Tensor:
    """The sum over the processes, with its gradient."""
    return x if _hand is None else _Sum.apply(x * (not _hand.idle))


def divisor(count: Tensor) -> Tensor:
    """What to divide a sum over these rows by, for a mean over `count` things in each process. At least 1 in all.

    The loop weighs each process's loss by its share of the rows, which this allows for.
    """
    count = total(count).clamp(min=1)
    return count if _hand is None else count * (len(_hand.rows) / _hand.total)


def gathered(x: Tensor) -> Tensor:
    """The rows of every process, in order, with their gradients. Each row of the batch has equally many of them."""
    if _hand is None:
        return x
    each = len(x) // len(_hand.rows)
    return _placed(x, int(_hand.rows[0]) * each, _hand.total * each)


def gathered_unevenly(x: Tensor) -> Tensor:
    """The same where the processes have any numbers of rows. It waits for the device."""
    if _hand is None:
        return x
    rank, x = dist.get_rank(), x[: 0 if _hand.idle else None]
    counts = total(len(x) * (torch.arange(dist.get_world_size(), device=x.device) == rank)).tolist()
    return _placed(x, sum(counts[:rank]), sum(counts))


def _placed(x: Tensor, start: int, length: int) -> Tensor:
    return total(F.pad(x, (0, 0) * (x.ndim - 1) + (start, length - start - len(x))))
