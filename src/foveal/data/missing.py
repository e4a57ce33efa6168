"""Numbers that stand for a missing value, such as -9999: which they are in a column, and how a model keeps them."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

_NINES = re.compile(r"-?9{2,}(\.9+)?|-9\.9{2,}")
_CODES = (-999.25, -9998, -9997, -8888, -7999, -7777, -6999, -32766, -32767, -32768, 32767, 65535, 8888, 9998)
_INTEGER_LIMITS = (-(2**31), 2**31, 2**32, -(2**63), 2**63)  # Within rounding, so also one less.
_MOST_CODES = 4  # At one end of a column.
_ENOUGH = 8  # Distinct values, to show a column's range.


def given_codes(words: Any) -> tuple[float, ...] | None:
    """The numbers in --missing. The readers see to its other words."""
    return None if words is None else tuple(code for code in map(_number, words) if code is not None)


def given_words(words: Any) -> tuple[str, ...]:
    return tuple(word.lower() for word in words or () if _number(word) is None and word.lower() != "none")


def _number(word: str) -> float | None:
    with suppress(ValueError):
        return number if math.isfinite(number := float(word.replace("−", "-"))) else None
    return None


def is_code(values: np.ndarray, codes: Sequence[float]) -> np.ndarray:
    """Codes pass through float32, and huge ones are printed with few digits, as 9.97e36 for 9.96921e36."""
    found = np.zeros(np.shape(values), bool)
    for code in codes:
        slack = abs(code) * (1e-3 if abs(code) >= 1e20 else 1e-7)
        found |= (values >= code - slack) & (values <= code + slack)
    return found


def find_codes(values: np.ndarray, among: Sequence[float] | None = None) -> tuple[float, ...]:
    """The values of a column that look like a code, or are `among` some, and also lie far from all its measurements.

    So -999 stays a depth among other depths, and 999 a price among other prices.
    """
    distinct, counts = np.unique(values[np.isfinite(values)].astype(np.float64), return_counts=True)

    def is_suspect(at: int) -> bool:
        return _looks_like_code(distinct[at], counts[at]) if among is None else bool(is_code(distinct[at], among))

    def is_apart(at: int) -> bool:
        return _stands_apart(distinct[at], counts[at], distinct[low:high], named=among is not None)

    low, high = 0, len(distinct)
    while low < min(high - 1, _MOST_CODES) and (distinct[low] < 0 or among is not None) and is_suspect(low):
        low += 1
    while high > max(low + 1, len(distinct) - _MOST_CODES) and is_suspect(high - 1):
        high -= 1
    # From the inside out, since a suspect that proves to be a measurement widens the range.
    while low and not is_apart(low - 1):
        low -= 1
    while high < len(distinct) and not is_apart(high):
        high += 1
    return (*distinct[:low].tolist(), *distinct[high:].tolist())


def _looks_like_code(value: float, count: int) -> bool:
    if 1e20 <= abs(value) < 3.41e38 or abs(value) > 1.79e308:  # The fill values of NetCDF, GIS and instruments.
        return True
    is_round = value <= -100 and value % 100 == 0 and count >= 3
    return is_round or _is_nines(value) or bool(is_code(np.array(value), _CODES + _INTEGER_LIMITS))


def _is_nines(value: float) -> bool:
    return bool(_NINES.fullmatch(f"{value:.0f}" if value % 1 == 0 else f"{value:.7g}"))


def _stands_apart(code: float, count: int, real: np.ndarray, *, named: bool) -> bool:
    """`real` is sorted and distinct."""
    outer = real[:5] if code < real[0] else real[::-1][: 5 + len(real) // 20]  # Amounts have long upper tails.
    gap, tail = abs(code - outer[0]), abs(outer[-1] - outer[0])
    spread = float(np.ptp(real[len(real) // 100 : len(real) - len(real) // 100]))  # Without a few spikes.
    if named:
        return gap > tail
    if gap < abs(code) / 3:
        return False
    if abs(code) >= 1e20:
        return gap > 1e6 * np.abs(real).max()
    if code < 0 <= real[0] and _is_nines(code) and (len(real) >= _ENOUGH or code <= -999):
        return count > 1 or gap > tail  # Of an amount, which cannot be negative.
    if len(real) < _ENOUGH:
        return len(real) > 1 and gap > 100 * spread
    if code < 0 and (_is_nines(code) or code % 100):
        return gap > max(spread / 2, 4 * tail)
    return gap > max(4 * tail, spread * (1 if code > 0 and count > 2 and code >= 999 else 5))


def bounds_of(values: np.ndarray) -> tuple[float, float] | None:
    known = values[np.isfinite(values)]
    return (float(known.min()), float(known.max())) if len(known) else None


def without_codes(values: np.ndarray, codes: Sequence[float], bounds: Sequence[float] | None = None) -> np.ndarray:
    """A column with NaN for its `codes`. With the `bounds` of the training values, also for codes that are new."""
    if codes:
        values = np.where(is_code(values, codes), np.nan, values)
    if bounds and ((values < bounds[0]) | (values > bounds[1])).any():
        new = find_codes(np.concatenate([values, np.linspace(bounds[0], bounds[1], 100)]))
        # A lone 99 or 999 may well be a query beyond the training data.
        return without_codes(values, [code for code in new if not 0 < code < 1000])
    return values


def note_on_codes(found: Mapping[str, tuple[Sequence[float], int]]) -> list[str]:
    """From each column's codes and how many cells hold one."""
    parts = [
        f"{' and '.join(f'{code:.7g}' for code in codes)} in {name!r} ({count:,})"
        for name, (codes, count) in found.items()
        if count
    ]
    more = " and others" * (len(parts) > 8)
    note = (
        f"Read as missing values: {', '.join(parts[:8])}{more}. --missing VALUE,... or --missing none overrules this."
    )
    return [note] if parts else []
