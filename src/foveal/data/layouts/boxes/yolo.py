"""YOLO's layouts: a text file for each image, beside it or at the same path under labels/."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name, list_folder
from foveal.data.io.text import read_lines
from foveal.data.labelled import split_in, split_named
from foveal.data.layouts.boxes.folders import (
    MAX_CANDIDATES,
    MAX_DEPTH,
    BoxTree,
    is_for_images,
    is_for_labels,
    sample_of,
    split_below,
)
from foveal.data.layouts.boxes.records import Found, Sheet
from foveal.data.layouts.boxes.yolo_config import classes_in, config_in, is_config, locate, read_config
from foveal.data.layouts.boxes.yolo_rows import Classes, has_rows, read_rows
from foveal.data.layouts.places import Place
from foveal.data.layouts.tree import folded, stem_of
from foveal.data.layouts.values import shown
from foveal.errors import DatasetError
from foveal.text import counted, format_names, printable

LAYOUT = "YOLO labels"


class _Pair(NamedTuple):
    split: str
    image: Path
    labels: Path | None  # A background image needs no file.


def yolo_config(tree: BoxTree, file: Path) -> Found:
    return Found(LAYOUT, file, partial(_read_config, tree, file))


def find_yolo(tree: BoxTree, root: Path, *, certain: bool) -> Found | None:
    folder = root
    for _ in range(MAX_DEPTH):  # Unzipping often leaves the data a level down.
        if (config := config_in(tree, folder)) and is_config(config, with_splits=True):
            return yolo_config(tree, config)
        if len(tree.children(folder)) != 1:
            break
        (folder,) = tree.children(folder)
    if not (folders := _label_folders(tree, root, certain)):
        return None
    return Found(LAYOUT, Path(os.path.commonpath(list(folders))), partial(_read_folders, tree, root, folders, None))


def _label_folders(tree: BoxTree, root: Path, certain: bool) -> dict[Path, Path]:
    """Each folder of label files, with the folder of its images."""
    found, sure = {}, False
    for folder in tree.walk(root):
        if (files := tree.files(folder, ".txt")) and (images := _images_of(tree, folder)):
            paired = [file for file in files if folded(file.stem) in tree[images].images]
            filled = islice((file for file in paired if sample_of(file, 16).strip()), MAX_CANDIDATES)
            rows = any(map(has_rows, filled))
            if rows or (is_for_labels(folder) or is_for_labels(folder.parent) if not paired else True):
                found[folder] = images
            sure = sure or rows
    return found if sure or not certain else {}


def _mirror(tree: BoxTree, folder: Path, *, to_images: bool) -> Path | None:
    """images/train for labels/train, or the other way round."""
    is_own, is_other = (is_for_labels, is_for_images) if to_images else (is_for_images, is_for_labels)
    for above in [folder, *folder.parents][:MAX_DEPTH]:
        if is_own(above):
            others = [near for near in tree.children(above.parent) if is_other(near) and near != above]
            others = [near for near in others if split_in(near.name) == split_in(above.name)]
            for other in sorted(others, key=lambda near: near.name.lower() not in ("images", "labels")):
                if found := tree.descend(other, folder.relative_to(above).parts):
                    return found
    return None


def _images_of(tree: BoxTree, labels: Path) -> Path | None:
    if tree[labels].images:
        return labels
    if mirror := _mirror(tree, labels, to_images=True):
        return mirror
    return next((folder for folder in tree.image_folders(labels, None) if tree[folder].images), None)


def _read_config(tree: BoxTree, file: Path, notes: list[str]) -> Iterator[Sheet]:
    config = read_config(file)
    classes = config.classes if config.classes.names else None
    if not config.splits:
        if not (folders := _label_folders(tree, file.parent, certain=False)):
            raise Place(file, 1).error("no folder of images is named. Add a line like train: images/train")
        return _read_folders(tree, file.parent, folders, classes, notes)
    pairs: list[_Pair] = []
    for (split, written), place in config.splits.items():
        if (path := locate(tree, file, config.base, written)) and path.is_dir():
            for folder in (path, *list_folder(path).folders):
                if tree[folder].images:
                    pairs += _pairs(tree, split, folder, _labels_of(tree, folder))
        elif path:
            pairs += _listed(tree, split, path, file.parent)
        elif split == "train":
            raise place.error(f"{shown(written)} does not exist. Give the path from this file, such as images/train.")
        else:  # Exports name every split, even the empty ones.
            notes.append(f"Left out {shown(written)}, which does not exist ({place}).")
    return _sheets(tree, file.parent, pairs, classes, notes)


def _read_folders(
    tree: BoxTree, root: Path, folders: dict[Path, Path], classes: Classes | None, notes: list[str]
) -> Iterator[Sheet]:
    splits = {labels: split_below(root, labels) for labels in folders}
    lists = [file for file in tree.files(root, ".txt") if split_named(file.stem) and _lists_images(file)]
    if len(lists) > 1 and not any(splits.values()):  # Darknet's train.txt and valid.txt.
        pairs = [pair for file in lists for pair in _listed(tree, split_named(file.stem) or "train", file, root)]
        return _sheets(tree, root, pairs, classes, notes)
    pairs = [
        pair for labels, images in folders.items() for pair in _pairs(tree, splits[labels] or "train", images, labels)
    ]
    paired = set(folders.values())
    for folder in tree.walk(root):
        if tree[folder].images and folder not in paired and (is_for_images(folder) or split_in(folder.name)):
            notes.append(f"Left out the images in {folder}, which have no label files.")
    return _sheets(tree, root, pairs, classes, notes)


def _labels_of(tree: BoxTree, images: Path) -> Path:
    mirror = _mirror(tree, images, to_images=False)
    return mirror if mirror and tree.files(mirror, ".txt") else images


def _by_stem(tree: BoxTree, folder: Path) -> dict[str, Path]:
    files = tree.files(folder, ".txt")
    return {folded(file.stem): file for file in files} | {file.stem: file for file in files}


def _pair(split: str, image: Path, files: dict[str, Path]) -> _Pair:
    stem = stem_of(image.name)
    return _Pair(split, image, files.get(stem) or files.get(folded(stem)) or files.get(folded(image.name)))


def _pairs(tree: BoxTree, split: str, images: Path, labels: Path) -> list[_Pair]:
    files = _by_stem(tree, labels)
    pairs = [_pair(split, image, files) for image in tree.images(images)]
    spare = sorted(set(files.values()) - {pair.labels for pair in pairs})
    # Boxes with no image are reported with the unreadable images.
    return pairs + [_Pair(split, images / f"{file.stem}.jpg", file) for file in spare if has_rows(file)]


def _lists_images(file: Path) -> bool:
    return any(is_image_name(word.decode("latin-1")) for word in sample_of(file).split())


def _listed(tree: BoxTree, split: str, file: Path, root: Path) -> Iterator[_Pair]:
    folders = [file.parent, root, *tree.image_folders(root, split)]
    files: dict[Path, dict[str, Path]] = {}
    for number, line in read_lines(file):
        if not (name := line.rstrip(",;").strip('"')) or re.match(r"#(?:\s|$)", name):
            continue
        if not is_image_name(name):
            raise Place(file, number).error(f"{shown(name)} is not an image. Write one path on each line.")
        if not (found := tree.find_images(folders, name)):
            yield _Pair(split, file.parent / name.replace("\\", "/"), None)
            continue
        if len(found) > 1:
            raise Place(file, number).error(f"the image could be any of {format_names(found)}. Give its whole name.")
        if (folder := found[0].parent) not in files:
            files[folder] = _by_stem(tree, _labels_of(tree, folder))
        yield _pair(split, found[0], files[folder])


def _sheets(
    tree: BoxTree, root: Path, pairs: Iterable[_Pair], classes: Classes | None, notes: list[str]
) -> Iterator[Sheet]:
    splits: dict[str, list[_Pair]] = defaultdict(list)
    for pair in dict.fromkeys(pairs):
        splits[pair.split].append(pair)
    known: dict[Path, Classes] = {}
    named_in = cache(partial(classes_in, tree))
    bare = []
    for split, members in splits.items():
        if not any(pair.labels for pair in members) and any(os.path.exists(pair.image) for pair in members):
            if split == "train":
                raise DatasetError(
                    f"No image in {printable(members[0].image.parent)} has a label file. "
                    "Put 1.txt beside 1.jpg, or at the same path with labels/ in place of images/."
                )
            notes.append(f"Left out the {split} split, whose images have no label files.")
            continue
        for _, image, labels in members:
            if labels and labels.parent not in known:
                known[labels.parent] = classes or _classes_for(tree, root, labels.parent, named_in)
            marks = read_rows(labels, known[labels.parent]) if labels else []
            bare += [image.name] if not labels and os.path.exists(image) else []
            yield Sheet(Place(labels or image, 1), image, split, marks, in_shares=True)
    if bare:
        notes.append(
            f"Took {counted(len(bare), 'image')} with no label file to show no objects: {format_names(bare, 3)}."
        )
    if unnamed := [folder for folder, found in known.items() if not found.names]:
        if named := [found.file for found in known.values() if found.names]:
            raise DatasetError(
                f"{printable(named[0])} names the classes of its own folder, and nothing names those of "
                f"{printable(unnamed[0])}. Move it to {printable(root)}."
            )
        notes.append("Found no data.yaml, obj.names or classes.txt with names, so the classes are named by number.")


def _classes_for(tree: BoxTree, root: Path, folder: Path, named_in: Callable[[Path], Classes | None]) -> Classes:
    """The nearest names: beside the labels, or above them as far as the top of the dataset."""
    for above in (folder, *folder.parents):
        if classes := named_in(above):
            return classes
        inner = above != root and above.is_relative_to(root)
        if not (inner or is_for_labels(above) or split_in(above.name) or (above == folder and not tree[above].images)):
            break
    return named_in(root) or Classes({})
