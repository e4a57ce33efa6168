"""The names that splits and their folders go by."""

import re

from foveal.errors import DatasetError
from foveal.text import quoted

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
IMAGE_WORDS = {"image", "images", "img", "imgs", "jpegimages", "pngimages", "photos"}
LABEL_WORDS = {"annotation", "annotations", "ann", "anns", "label", "labels", "xml", "xmls"}
_OTHER_WORDS = {"instances", "obj", "data", "dataset", "set", "default", "coco", "voc", "vocdevkit", "yolo"}
_KNOWN_WORDS = IMAGE_WORDS | LABEL_WORDS | _OTHER_WORDS
# For images in which there is nothing to mark.
FLAWLESS = re.compile(
    r"(?<![a-z])(?<!not[-_ ])(?<!no[-_ ])(?<!non[-_ ])"
    r"(?:good|ok|okay|normal|healthy|negatives?|neg|flawless|intact|free|empty|backgrounds?"
    r"|(?:no|non|without)[-_ ]?(?:defect|crack|damage|anomal|fault|tumou?r|lesion|object)[a-z]*)(?![a-z])"
)


def split_named(name: str) -> str | None:
    """The split that a folder, file or cell of this name stands for, if any."""
    return SPLIT_NAMES.get(name.strip().lower())


def words_in(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def splits_in(name: str) -> list[str]:
    """The splits that any of its words stand for, in their order."""
    return [SPLIT_NAMES[word] for word in words_in(name) if word in SPLIT_NAMES]


def is_conventional(name: str) -> bool:
    """Whether it has only such words as data sets give their parts, as in images_train2017."""
    words = words_in(name)
    return bool(words) and all(word in _KNOWN_WORDS or word in SPLIT_NAMES for word in words)


def split_in(name: str, *, loosely: bool = False) -> str | None:
    """The split of valid, train2017 or instances_val2017. `loosely` allows any other words, as in birds_val."""
    splits = set(splits_in(name))
    return splits.pop() if len(splits) == 1 and (loosely or is_conventional(name)) else None


def split_of(name: str) -> str | None:
    """As `split_named`, and also by the names that data sets of texts give to validation."""
    return "val" if name.strip().lower() in ("dev", "eval") else split_named(name)


def not_a_split(place: str, cell: str) -> DatasetError:
    return DatasetError(f"{place}: {quoted(cell)} is not a split. Write train, val or test, or rename the column.")
