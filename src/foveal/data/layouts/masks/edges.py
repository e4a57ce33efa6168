"""Tell the values of classes from those that JPEG or anti-aliasing leaves along their edges."""

import numpy as np

DARK, LIGHT = 32, 224  # Compression leaves black below the first, and white from the second up.

_WIDEST_EDGE = 4


def is_two_toned(grey: np.ndarray) -> bool:
    """Whether the middle greys occur only in thin bands, between black and white."""
    middle = (grey >= DARK) & (grey < LIGHT)
    if grey.min() < 0 or grey.max() > 255 or 3 * np.count_nonzero(middle) > middle.size:
        return False
    for _ in range(_WIDEST_EDGE):
        middle = middle[1:, 1:] & middle[:-1, 1:] & middle[1:, :-1] & middle[:-1, :-1]
    return not middle.any()


def is_blurred_binary(grey: np.ndarray) -> bool:
    """Small values alone prove nothing: 0, 1, 2 and 255 are three classes and a void."""
    return bool(((grey >= DARK) & (grey < 255)).any()) and is_two_toned(grey)


def threshold(grey: np.ndarray) -> np.ndarray:
    return (grey >= 128).astype(np.uint8) * np.uint8(255)


def solid_values(values: np.ndarray) -> set[int]:
    """Those that fill a square of 3×3 somewhere, as a blend along an edge does not."""
    across = (values[:, :-2] == values[:, 1:-1]) & (values[:, 1:-1] == values[:, 2:])
    centre = values[1:-1, 1:-1]
    solid = across[:-2] & across[1:-1] & across[2:] & (values[:-2, 1:-1] == centre) & (values[2:, 1:-1] == centre)
    solid[:, 1:] &= ~solid[:, :-1]  # The first of each run is enough.
    return set(np.unique(centre[solid]).tolist())
