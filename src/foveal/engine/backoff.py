"""Tells from the training loss that the learning rate is too high for this data."""

import math
from collections.abc import Sequence
from statistics import fmean, variance

PERIOD = 4  # Steps between looks at the loss, each of which waits for the device.
RISEN, EXPLODED = 1 / 4, 1 / 30  # What the learning rates are multiplied by.
_INPUTS, _RISE, _STANDARD_ERRORS = 48, 0.2, 2.0


def window(batch_size: int) -> int:
    """The fewest steps whose mean loss says something."""
    return max(PERIOD, -(-_INPUTS // batch_size))


def has_exploded(first: float, latest: Sequence[float]) -> bool:
    """`first` is the one loss that precedes every update."""
    return not all(map(math.isfinite, latest)) or fmean(latest) > 10 * first > 0


def has_risen(first: Sequence[float], latest: Sequence[float]) -> bool:
    """Whether the latest steps' losses are clearly above the first steps', when the model was still as it started."""
    if fmean(first) > 3 * first[0] > 0:  # It was wrecked within those.
        return fmean(latest) > 3 * first[0]
    noise = math.sqrt(variance(first) / len(first) + variance(latest) / len(latest))
    return fmean(latest) - fmean(first) > max(_RISE * abs(fmean(first)), _STANDARD_ERRORS * noise)
