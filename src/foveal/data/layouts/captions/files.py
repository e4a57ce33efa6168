"""Where caption files and their images lie, and what their names say."""

import os
import re
from pathlib import Path

from foveal.data.io.files import entries_of, holds_images, subfolders
from foveal.data.layouts.coco import OTHER_KINDS
from foveal.data.layouts.image_lists import LIST_SUFFIXES, Finder, list_split
from foveal.data.split_names import split_in

MAX_CANDIDATES = 32
MAX_DEPTH = 3

_OTHER_COCO_FILES = ("instances_", *OTHER_KINDS)


def split_in_name(file: Path) -> str | None:
    """The split of val.csv, val_captions.csv or captions_val2017.json."""
    return list_split(file) or _split_in(file.stem)


def _split_in(name: str) -> str | None:
    return split_in(re.sub(r"(?i)captions?|annotations?|images?", " ", name))


def is_annotations(folder: Path) -> bool:
    return os.path.basename(os.path.abspath(folder)).lower() == "annotations"


def finder_for(file: Path, split: str) -> Finder:
    """Also looks in folders such as train2017/, images/train/ and Flicker8k_Dataset/, and beside annotations/."""
    roots = [file.parent]
    if is_annotations(file.parent):
        roots.append(file.parent.parent if file.parent.name else Path(".."))
    beside = [folder for root in roots for folder in subfolders(root)]
    shared = [f for f in beside if re.search(r"images$|^flicke?r", f.name.lower()) and not _split_in(f.name)]
    inside = [below for folder in shared for below in subfolders(folder)]
    own = [folder for folder in beside + inside if _split_in(folder.name) == split]
    own.sort(key=lambda folder: folder.name not in file.stem)  # train2017/ before train2014/.
    return Finder(file, split, also=[*own, *shared, *roots[1:]])


def candidates(folder: Path) -> list[Path]:
    """The files that may hold captions, in a folder and in its annotations/."""
    files = [
        place / name
        for place in (folder, *filter(is_annotations, subfolders(folder)))
        for name in _likely([name for name in entries_of(place).files if name.lower().endswith(LIST_SUFFIXES)])
    ]
    return [file for file in files if os.path.isfile(file)]


def _likely(names: list[str]) -> list[str]:
    names = sorted(name for name in names if not name.lower().startswith(_OTHER_COCO_FILES))
    if len(names) > MAX_CANDIDATES:  # Some datasets have a text file for each image.
        usual = re.compile(r"(?:captions?|token|labels|metadata|train|val|test)(?:[a-z_]*|20\d\d|[28]00)\.\w+$", re.I)
        names = sorted(filter(usual.search, names), key=len)[:MAX_CANDIDATES]
    return names


def has_class_folders(folder: Path, depth: int = MAX_DEPTH) -> bool:
    """Whether images are sorted into several folders that are not splits, here or a little further down."""
    below = [child for child in subfolders(folder) if not is_annotations(child) and holds_images(child)]
    if len(below) > 1 and sum(_split_in(child.name) is not None for child in below) < 2:
        return True
    return depth > 0 and any(has_class_folders(child, depth - 1) for child in below)
