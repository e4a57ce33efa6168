"""Images paired with masks, and what the masks' values stand for."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

IGNORED = -1
MAX_CLASSES = 2000  # LVIS has 1,203.

GREY = 0x010101  # Times a level, the colour of that grey.
WHITE = 255 * GREY
GREYS = {level: level * GREY for level in range(256)}


class Pair(NamedTuple):
    image: Path
    mask: Path


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...]
    """The model's classes, in order."""
    values: tuple[int, ...]
    """The stored value of each class: an index, or 0xRRGGBB when `coloured`."""
    colours: tuple[int, ...]
    """0xRRGGBB for drawing each class. No two are the same."""
    ignored: tuple[int, ...]
    """The stored values of pixels that count for nothing."""
    coloured: bool


class MaskFacts(NamedTuple):
    height: int
    width: int
    digest: str
    """16 hex characters from the size and the decoded pixels."""
    counts: dict[int, int]
    """Pixels by stored value."""


class Entry(NamedTuple):
    """A class as it was listed."""

    name: str
    value: int | None = None
    colour: int | None = None
    void: bool = False
    """Whether its benchmark leaves it out, whatever it is called."""


class ClassList(NamedTuple):
    source: str
    """Words for the user: a file's path, or the name of a benchmark's list."""
    entries: tuple[Entry, ...]
    """Either all have a value or none has, and likewise for colours."""


@dataclass(frozen=True)
class MaskedImages:
    source: Path
    layout: str
    """Words for the user, such as "folders of images and masks"."""
    splits: dict[str, list[Pair]]
    """Keys are among train, val and test, in that order, and no split is empty. Data with no splits is all "train"."""
    notes: list[str]
    """What the user should hear. Each step that returns new data adds to the notes that it was given."""
    class_list: ClassList | None = None
    coloured: bool = False
    """Whether the stored values are colours. Known once the masks are surveyed, as is `palette`."""
    palette: dict[int, int] = field(default_factory=dict)
    """The colour that the masks give each index. No two are the same."""


def spelt(value: int, coloured: bool) -> str:
    """A stored value as --segment.ignore takes it."""
    return f"#{value:06x}" if coloured else str(value)
