"""What every reader of unlabelled images gives, and its pixels."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import UInt8
from torch import Tensor

from foveal.data.modalities.images.image_set import decode_all
from foveal.data.modalities.images.preprocess import Preprocessing

_AT_ONCE = 1024


class Picture(NamedTuple):
    source: Path | np.ndarray
    label: str  # Its folder or class number, if it has one.
    digest: str  # Of the pixels.
    group: str  # The same for copies of one picture.


@dataclass(frozen=True)
class Gallery:
    source: Path
    layout: str
    splits: dict[str, list[Picture]]  # None is empty, and each is in the order of its digests.
    notes: list[str]
    size: tuple[int, int]  # The typical height and width, outside the test split.
    grey: bool
    skipped: int = 0

    @property
    def pictures(self) -> list[Picture]:
        return by_content(picture for part in self.splits.values() for picture in part)


def by_content(pictures: Iterable[Picture]) -> list[Picture]:
    """So that neither training nor a score depends on the names of files."""
    return sorted(pictures, key=lambda picture: picture.digest)


def named_by(name: str, labels: Iterable[str]) -> set[str]:
    """The labels that a name stands for: itself in any case, or the numbers of a range such as 10-46."""
    labels, ends = set(labels), re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", name)
    if (same := {label for label in labels if label.casefold() == name.casefold()}) or not ends:
        return same
    return {label for label in labels if label.isdecimal() and int(ends[1]) <= int(label) <= int(ends[2])}


def pixels_of(
    pictures: Sequence[Picture], frame: Preprocessing, advance: Callable[[int], None]
) -> UInt8[Tensor, "n c h w"]:
    pixels = torch.empty(len(pictures), frame.channels, frame.height, frame.width, dtype=torch.uint8)
    for start in range(0, len(pictures), _AT_ONCE):
        sources = [picture.source for picture in pictures[start : start + _AT_ONCE]]
        if all(isinstance(x, np.ndarray) and x.shape == pixels.shape[2:] for x in sources):
            pixels[start : start + _AT_ONCE] = torch.from_numpy(np.array(sources))[:, None]
        else:
            pixels[start : start + _AT_ONCE] = torch.stack(decode_all(frame.load, sources, frame))
        advance(len(sources))
    return pixels
