"""Images with one label each, whichever layout they came from, and the names that splits go by."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

SPLITS = ("train", "val", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "photos"}
LABEL_WORDS = {"annotation", "annotations", "ann", "anns", "label", "labels", "xml", "xmls"}
_OTHER_WORDS = {"instances", "obj", "data", "dataset", "set", "default", "coco", "voc", "vocdevkit", "yolo"}
_KNOWN_WORDS = IMAGE_WORDS | LABEL_WORDS | _OTHER_WORDS


class Sample(NamedTuple):
    path: Path
    label: str


@dataclass(frozen=True)
class LabelledImages:
    source: Path
    layout: str
    """Words for the user, such as "split/class folders"."""
    splits: dict[str, list[Sample]]
    """Keys are among `SPLITS`, and no split is empty. Data with no splits is all "train"."""
    notes: list[str]
    """What the user should hear. Each step that returns new data adds to the notes that it was given."""

    @property
    def classes(self) -> list[str]:
        return sorted({sample.label for samples in self.splits.values() for sample in samples})


def split_named(name: str) -> str | None:
    """The split that a folder, file or cell of this name stands for, if any."""
    return _SPLIT_NAMES.get(name.strip().lower())


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def splits_in(name: str) -> list[str]:
    """The splits that any of its words stand for, in their order."""
    return [_SPLIT_NAMES[word] for word in words_in(name) if word in _SPLIT_NAMES]


def is_conventional(name: str) -> bool:
    """Whether it has only such words as data sets give their parts, as in images_train2017."""
    words = words_in(name)
    return bool(words) and all(word in _KNOWN_WORDS or word in _SPLIT_NAMES for word in words)


def split_in(name: str, *, loosely: bool = False) -> str | None:
    """The split of valid, train2017 or instances_val2017. `loosely` allows any other words, as in birds_val."""
    splits = set(splits_in(name))
    return splits.pop() if len(splits) == 1 and (loosely or is_conventional(name)) else None


def in_split_order(splits: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
    return {split: splits[split] for split in SPLITS if splits.get(split)}
