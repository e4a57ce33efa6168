"""Reading in bulk."""

import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


@contextmanager
def without_collection() -> Iterator[None]:
    """For making millions of objects, which Python would search for cycles again and again, in superlinear time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def in_threads(work: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """In order. Only a batch is in hand at a time."""
    pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
    try:
        for start in range(0, len(items), 64):
            yield from pool.map(work, items[start : start + 64])
    finally:
        pool.shutdown(cancel_futures=True)  # Ctrl-C should not wait for the rest of the batch.
