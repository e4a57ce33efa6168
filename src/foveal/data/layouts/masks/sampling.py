"""A small sample of images and masks, for what the names of files leave open."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image

from foveal.data.dataset import Record
from foveal.data.io.images.decoding import UnreadableImage, open_image
from foveal.data.io.images.mask_regions import mask_overview
from foveal.data.io.images.masks import StoredMask

T = TypeVar("T")

_SIDE = 256


def spread(items: Sequence[T], count: int = 32) -> Sequence[T]:
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def small_image(path: Path) -> np.ndarray:
    """(side, side, 3), by nearest neighbour, so that no colours are blended."""
    image = open_image(path, at_least=(_SIDE, _SIDE))
    return np.asarray(image.resize((_SIDE, _SIDE), Image.Resampling.NEAREST).convert("RGB"))


def small_mask(values: np.ndarray) -> np.ndarray:
    rows, columns = ((2 * np.arange(_SIDE) + 1) * side // (2 * _SIDE) for side in values.shape)
    return values[rows[:, None], columns]


def sample(records: Sequence[Record]) -> Iterator[tuple[np.ndarray, StoredMask]]:
    """Small images with their whole masks. What is unreadable is reported when all are inspected."""
    for record in spread(records):
        with suppress(UnreadableImage):
            yield small_image(record.input), mask_overview(record.target)
