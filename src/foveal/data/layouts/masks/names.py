"""What the names of folders and files say: image or mask, and which split."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

from foveal.data.labelled import split_named

# The likeliest to hold classes come first.
_MASK_WORDS = (
    *("mask", "masks", "segmentation", "segmentations", "seg", "segs", "gt", "gts", "groundtruth", "truth"),
    *("label", "labels", "annotation", "annotations", "annot", "annots", "ann", "anns", "trimap", "trimaps"),
)
_IMAGE_WORDS = ("image", "images", "img", "imgs", "photo", "photos", "frames", "input", "inputs", "original", "rgb")
_SPLIT_WORDS = ("train", "training", "val", "valid", "validation", "test", "testing")
_FILLERS = (
    *("dir", "data", "set", "png", "jpg", "jpeg", "npy", "class", "semantic", "ground", "map", "maps", "pixel"),
    *("fine", "coarse", "aug", "raw", "color", "colour", "binary"),
)
_OTHER_MASKS = re.compile(r"segmentation_?object|segmentation\w*visuali[sz]ation")
_KNOWN = re.compile("|".join(sorted((*_MASK_WORDS, *_IMAGE_WORDS, *_SPLIT_WORDS, *_FILLERS), key=len, reverse=True)))

_MARKS = "mask|masks|segmentation|seg|gt|groundtruth|label|labels|annotation|annot|ann"
_MASK_MARK = re.compile(
    rf"_gt(?:fine|coarse)_label(?:train)?ids$|[-_. ](?:{_MARKS}|labelids|labeltrainids|lab|l|m)$|^(?:{_MARKS})[-_. ]"
)
_IMAGE_MARK = re.compile(r"[-_. ](?:leftimg8bit|image|img|sat|rgb)$|^(?:image|img)[-_. ]")
_OTHER_MARK = re.compile(r"_gt(?:fine|coarse)_(?:color|instanceids|instancetrainids)$")
_PLAINLY_MASKS = re.compile(r"mask|seg|gt|truth")


class Meaning(NamedTuple):
    role: Literal["image", "mask", "other"] | None
    split: str | None
    rest: str
    """What a folder of images and its folder of masks must have in common."""
    kind: tuple[str, ...] = ()
    """The words that set one folder of masks apart from another for the same images."""


@lru_cache(4096)
def meaning_of(folder_name: str) -> Meaning:
    """For a name in lower case. Words may be run together, as in trainannot and jpegimages."""
    if _OTHER_MASKS.fullmatch(folder_name):
        return Meaning("other", None, folder_name)
    known, rest = [], []
    for word in re.findall(r"[^\W\d_]+|\d+", folder_name.replace("leftimg8bit", "images")):
        if "".join(pieces := _KNOWN.findall(word)) == word:
            known += pieces
        else:
            rest.append(word)
    splits = {split_named(word) for word in known} - {None}
    if len(splits) > 1:
        return Meaning(None, None, folder_name)
    is_mask, is_image = (any(word in words for word in known) for words in (_MASK_WORDS, _IMAGE_WORDS))
    role: Literal["image", "mask"] | None = "mask" if is_mask else "image" if is_image else None
    common = " ".join(rest)
    if role and not all(map(str.isdigit, rest)):
        common += "/"  # So leaf_images pairs with leaf_masks, but the class face does not with the class face_mask.
    return Meaning(role, next(iter(splits), None), common, tuple(word for word in known if not split_named(word)))


def without_mask_mark(stem: str) -> tuple[str, str]:
    """The stem without a mark such as _mask or gt_, and the mark."""
    marks = list(_MASK_MARK.finditer(stem))
    return (stem[: marks[-1].start()] + stem[marks[-1].end() :], marks[-1][0]) if marks else (stem, "")


def without_image_mark(stem: str) -> str:
    return _IMAGE_MARK.sub("", stem)


def is_other_mask(stem: str) -> bool:
    """Cityscapes keeps instances and a picture beside each mask of classes."""
    return bool(_OTHER_MARK.search(stem))


def plainly_masks(words: str) -> bool:
    """Folders called labels or annotations may also hold photos of labels, or with boxes drawn on them."""
    return bool(_PLAINLY_MASKS.search(words))


def preference(kind: tuple[str, ...]) -> tuple[int, int]:
    """Among folders of masks, the lowest is the likeliest to be the plain one."""
    return len(kind), min((_MASK_WORDS.index(word) for word in kind if word in _MASK_WORDS), default=0)
