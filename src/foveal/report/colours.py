"""The colours of our own pictures, and colours for classes, which are integers 0xRRGGBB."""

import itertools
from collections.abc import Sequence

import numpy as np

# As in templates/base.css.
INK, MUTED, RULE, WASH = "#1c232b", "#5c6672", "#dfe3e8", "#f4f6f8"
BLUE, ORANGE = "#2563a8", "#d96e1e"  # They stay apart under colour blindness.

# Okabe and Ito's colours come first, since they stay apart under colour blindness.
# Their sky blue is left out: it is what their blue becomes when laid over something pale.
_FIRST = (0x0072B2, 0xE69F00, 0x009E73, 0xCC79A7, 0xD55E00, 0xF0E442)
_SEARCHED = 256  # No one can tell more colours apart, so the rest need only differ.
UNLABELLED = 0xB4BCC6


def distinct_colours(count: int) -> list[int]:
    """Colours that differ, and that show on white. A longer list starts with the shorter one."""
    colours = list(_FIRST[:count])
    if count > len(colours):
        levels = np.arange(0, 256, 17)
        candidates = (levels[:, None, None] << 16 | levels[:, None] << 8 | levels).ravel()
        lightness = _oklab(candidates)[:, 0]
        candidates = candidates[(lightness > 0.38) & (lightness < 0.9)]
        places = _oklab(candidates)
        nearest = np.linalg.norm(places[:, None] - _oklab(np.array([*colours, UNLABELLED])), axis=2).min(1)
        while len(colours) < min(count, _SEARCHED):
            farthest = nearest.argmax()
            colours.append(int(candidates[farthest]))
            nearest = np.minimum(nearest, np.linalg.norm(places - places[farthest], axis=1))
    taken = set(colours)
    # Multiples of an odd number visit every 24-bit value once.
    spare = (colour for step in range(1, 2**24) if (colour := step * 0x9E3779 % 2**24) not in taken)
    return [*colours, *itertools.islice(spare, count - len(colours))]


def as_rgb(colours: Sequence[int] | np.ndarray) -> np.ndarray:
    """Bytes of the shape (colours, 3)."""
    return (np.array(colours, dtype=np.int64)[:, None] >> [16, 8, 0] & 255).astype(np.uint8)


def css(colour: int) -> str:
    return f"#{colour:06x}"


def check_labels(labels: np.ndarray, shape: tuple[int, ...], colours: Sequence[int]) -> None:
    if labels.shape != shape:
        raise ValueError(f"The labels must have the shape {shape}, got {labels.shape}.")
    if labels.size and not -1 <= int(labels.min()) <= int(labels.max()) < len(colours):
        raise ValueError(
            f"A label must be -1 or the index of one of the {len(colours)} colours, "
            f"got {labels.min()} to {labels.max()}."
        )


def label_colours(labels: np.ndarray, colours: Sequence[int]) -> np.ndarray:
    """RGB for each label, and grey for -1."""
    return as_rgb([*colours, UNLABELLED])[labels]


def _oklab(colours: np.ndarray) -> np.ndarray:
    """Ottosson's space, in which distance is close to how different two colours look. A power stands in for sRGB's."""
    cones = (as_rgb(colours) / 255) ** 2.2 @ np.array(
        [[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.6300]]
    ).T
    return np.cbrt(cones) @ np.array([[0.2105, 0.7936, -0.0041], [1.978, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]]).T
