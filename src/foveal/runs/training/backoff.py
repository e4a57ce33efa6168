"""Tells from the training loss that the learning rate is too high for this data."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

FACTOR = 0.25  # Of the learning rates, at each back-off.
_INPUTS, _FEWEST_STEPS = 48, 4
_RISE, _STANDARD_ERRORS = 0.2, 2.0


def window(batch_size: int) -> int:
    """The number of steps whose losses are judged together."""
    return max(_FEWEST_STEPS, -(-_INPUTS // batch_size))


def has_risen(first: Sequence[float], latest: Sequence[float]) -> bool:
    """Whether the latest steps' losses are clearly above the first steps', when the model was still as it started."""
    if not all(map(math.isfinite, latest)):
        return True
    if len(latest) < 2:
        return False
    # Only the very first loss precedes every update. A rate far too high spoils the others.
    if fmean(first) > 3 * first[0] > 0:
        return fmean(latest) > 3 * first[0]
    noise = math.sqrt(variance(first) / len(first) + variance(latest) / len(latest))
    return fmean(latest) - fmean(first) > max(_RISE * abs(fmean(first)), _STANDARD_ERRORS * noise)
