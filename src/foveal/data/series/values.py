"""What the readers of series share: numbers, labels, and readings laid out by time."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from foveal.data.tables.grid import BadCell, is_missing, quoted
from foveal.data.text import normalise
from foveal.errors import DatasetError

MAX_VALUES = 2**27
"""In a file, gaps included. Channels read at different times take far more room in memory than on disk."""

_DECIMAL = re.compile(r"[-+]?\d{1,15}[.,]\d{0,30}([eE][-+]?\d\d?)?")


def check_values(name: str, count: int) -> None:
    if count > MAX_VALUES:
        raise DatasetError(
            f"{name} is over the limit of {MAX_VALUES:,} values (time points times channels). Give a part of it."
        )


@contextmanager
def reading(place: str) -> Iterator[None]:
    """Say where a bad cell is."""
    try:
        yield
    except BadCell as bad:
        raise DatasetError(f"{place}: {quoted(bad.cell.strip())} {bad.problem}") from None


def single(values: np.ndarray, place: str) -> np.ndarray:
    """As float32, in which a larger number would turn into infinity."""
    if (large := np.abs(values) > np.finfo(np.float32).max).any():
        raise DatasetError(f"{place}: {values[large][0]:g} is too large a value. Rescale it, or mark it as missing.")
    return values.astype(np.float32)


def label_of(cell: str) -> str | None:
    """One spelling for 1, 1.0 and 1.0000000e+00, which the archive's forms of one data set use. None for a blank."""
    cell = cell.strip()
    if _DECIMAL.fullmatch(cell) and (number := float(cell.replace(",", "."))).is_integer():
        return str(int(number))
    return None if is_missing(cell) else normalise(cell)


def is_fraction(cell: str) -> bool:
    """Whether it is a number that is not whole, and so more likely a measurement than a class."""
    return bool(_DECIMAL.fullmatch(label_of(cell) or ""))


def in_natural_order(names: Sequence[str] | set[str]) -> list[str]:
    """With 2 before 10."""
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def without_padding(values: np.ndarray, place: str) -> np.ndarray:
    """Without the gaps at the end, with which the archives bring series to one length."""
    seen = np.flatnonzero(~np.isnan(values).all(1))
    if not len(seen):
        raise DatasetError(f"{place}: the series has no values. Remove the line.")
    return values[: seen[-1] + 1]


def lay_out(
    points: np.ndarray, channels: np.ndarray, values: np.ndarray, shape: tuple[int, int]
) -> tuple[np.ndarray, int]:
    """Put each reading at its time point and channel. Also count the places where several met, and were averaged."""
    seen = ~np.isnan(values)
    places, slots, counts = np.unique((points * shape[1] + channels)[seen], return_inverse=True, return_counts=True)
    grid = np.full(shape, np.nan, np.float32)
    grid.flat[places] = np.bincount(slots, values[seen], len(places)) / counts
    return grid, int((counts > 1).sum())


def averaged(name: str, count: int) -> list[str]:
    """The note, if one is due."""
    return [f"{name} has several readings of a channel at one time ({count:,} times). Each gives its mean."] * (
        count > 0
    )
