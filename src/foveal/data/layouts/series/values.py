"""What the readers of series share: numbers, labels, and readings laid out by time."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from foveal.data.io.tables.grid import is_missing
from foveal.data.io.tables.numbers import as_label
from foveal.errors import DatasetError

MAX_VALUES = 2**27
"""In a file, gaps included. Channels read at different times take far more room in memory than on disk."""

_LARGEST = 3.40282356e38  # It still rounds to float32's largest, which is a common code for a gap.
MAX_TIME = 1e100
_MAX_ROUNDING = 1e-6  # Of a channel's range.


def check_values(name: str, count: int) -> None:
    if count > MAX_VALUES:
        raise DatasetError(
            f"{name} is over the limit of {MAX_VALUES:,} values (time points times channels). Give a part of it."
        )


def channel_values(values: np.ndarray, place: str) -> np.ndarray:
    """One channel, `narrowed`. A model reads float32, in which a larger number would turn into infinity."""
    if (large := np.abs(values) > _LARGEST).any():
        raise DatasetError(f"{place}: {values[large][0]:g} is too large a value. Rescale it, or mark it as missing.")
    return narrowed(values)


def narrowed(values: np.ndarray) -> np.ndarray:
    """(n,) or (n, channels) as float32, unless that would distort a channel far from 0, such as a map coordinate."""
    wide = values.astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        narrow = wide.astype(np.float32)
        error = np.fmax.reduce(np.abs(narrow - wide), 0, initial=0)
        spread = np.fmax.reduce(wide, 0, initial=-np.inf) - np.fmin.reduce(wide, 0, initial=np.inf)
    return wide if np.any(np.isfinite(error) & (error > _MAX_ROUNDING * np.where(spread > 0, spread, 1))) else narrow


def exact_times(times: np.ndarray, cells: Callable[[], Sequence[str]], place: str) -> np.ndarray:
    """As int64 if they are whole numbers that float64 has rounded, such as Unix times in nanoseconds."""
    if (large := np.abs(times) > MAX_TIME).any():
        raise DatasetError(f"{place}: the time {times[large][0]:g} is over the limit of {MAX_TIME:g}. Correct it.")
    if len(times) and times.max() > 2**53:
        with suppress(OverflowError, ValueError):
            return np.array(list(map(int, cells())), np.int64)
    return times


def label_of(cell: str) -> str | None:
    """None for a blank."""
    return None if is_missing(cell := cell.strip()) else as_label(cell)


def in_natural_order(names: Sequence[str] | set[str]) -> list[str]:
    """With 2 before 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def without_padding(values: np.ndarray, place: str) -> np.ndarray:
    """Without the gaps at the end, with which the archives bring series to one length."""
    seen = np.flatnonzero(~np.isnan(values).all(1))
    if not len(seen):
        raise DatasetError(f"{place}: the series has no values. Remove the line.")
    return values[: seen[-1] + 1]


def to_grid(
    points: np.ndarray, channels: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, int]:
    """Put each reading at its time point and channel. Also count the places where several were averaged."""
    seen = ~np.isnan(values)
    places, slots, counts = np.unique((points * shape[1] + channels)[seen], return_inverse=True, return_counts=True)
    grid = np.full(shape, np.nan, values.dtype)
    grid.flat[places] = np.bincount(slots, values[seen], len(places)) / counts
    return grid, int((counts > 1).sum())


def note_averaged(name: str, count: int) -> list[str]:
    """The note, if one is due."""
    note = f"{name} has several readings of a channel at one time ({count:,} times). Each gives its mean."
    return [note] if count else []
