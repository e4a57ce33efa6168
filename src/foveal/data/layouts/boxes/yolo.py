"""Where YOLO's files lie: a text file for each image, beside it or at the same path under labels/, and a data.yaml."""

import os
import re
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from foveal.data.io.files import is_image_name, list_folder
from foveal.data.io.text import read_lines, sample_bytes
from foveal.data.layouts.boxes.annotations import Annotation, Source
from foveal.data.layouts.boxes.yolo_labels import (
    ROW,
    Config,
    extra_values,
    has_rows,
    read_config,
    read_names,
    read_rows,
    to_shape,
)
from foveal.data.layouts.common import add_note
from foveal.data.layouts.fields import checking
from foveal.data.layouts.search import MAX_CANDIDATES, MAX_DEPTH, Search, is_for_images, is_for_labels, split_below
from foveal.data.layouts.tree import MAX_PATH_PARTS, folded, parts_of, stem_of
from foveal.data.split_names import split_in, split_named
from foveal.errors import DatasetError
from foveal.text import format_names, quoted

LAYOUT = "YOLO labels"

_YAML = (".yaml", ".yml")
_NAME_FILES = ("obj.names", "classes.txt", "classes.names", "_darknet.labels")
_CLASSES, _SPLITS = rb"names|nc", rb"train|val|valid|test"


class _Pair(NamedTuple):
    split: str
    image: Path
    labels: Path | None  # A background image needs no file.


def find_yolo(search: Search, path: Path, *, certain: bool) -> Source | None:
    if not path.is_dir():
        fits = path.suffix.lower() in _YAML and (
            not certain
            or _has_keys(path, _CLASSES, _SPLITS)
            or (_has_keys(path, _CLASSES) and _label_folders(search, path.parent, certain=True))
        )
        return Source(LAYOUT, path, partial(_read, search, path.parent, path)) if fits else None
    folder = path
    for _ in range(MAX_DEPTH):  # Unzipping often leaves the data a level down.
        if (file := _config_in(search, folder)) and _has_keys(file, _SPLITS):
            return Source(LAYOUT, file, partial(_read, search, folder, file))
        if len(search.children(folder)) != 1:
            break
        (folder,) = search.children(folder)
    if not (folders := _label_folders(search, path, certain=certain)):
        return None
    return Source(LAYOUT, Path(os.path.commonpath(list(folders))), partial(_read, search, path, None))


def _has_keys(file: Path, *keys: bytes) -> bool:
    return all(re.search(rb"""(?<![\w-])(?:%b)["']?[ \t]*:""" % key, sample_bytes(file, 2**16)) for key in keys)


def _config_in(search: Search, folder: Path) -> Path | None:
    files = search.files(folder, *_YAML)
    usual = [file for file in files if file.stem.lower() in ("data", "dataset") and _has_keys(file, _CLASSES)]
    found = usual[:1] or [file for file in files[:MAX_CANDIDATES] if _has_keys(file, _CLASSES, _SPLITS)]
    if len(found) > 1:
        raise DatasetError(f"{folder} has {format_names(x.name for x in found)}. Give the path of the one to use.")
    return found[0] if found else None


def _label_folders(search: Search, root: Path, *, certain: bool) -> dict[Path, Path]:
    """Each folder of label files, with the folder of its images."""
    found, sure = {}, False
    for folder in search.walk(root):
        if not (files := search.files(folder, ".txt")):
            continue
        images = folder if search[folder].images else _mirror(search, folder, to_images=True)
        if images := images or next((x for x in search.image_folders(folder, None) if search[x].images), None):
            paired = [file for file in files if folded(file.stem) in search[images].images]
            if paired or is_for_labels(folder) or is_for_labels(folder.parent):
                found[folder] = images
            filled = (file for file in paired if sample_bytes(file, 16).strip())
            sure = sure or any(map(has_rows, islice(filled, MAX_CANDIDATES)))
    return found if sure or not certain else {}


def _mirror(search: Search, folder: Path, *, to_images: bool) -> Path | None:
    """images/train for labels/train, or the other way round."""
    is_own, is_other = (is_for_labels, is_for_images) if to_images else (is_for_images, is_for_labels)
    for above in filter(is_own, [folder, *folder.parents][:MAX_DEPTH]):
        others = [near for near in search.children(above.parent) if is_other(near) and near != above]
        others = [near for near in others if split_in(near.name) == split_in(above.name)]
        for other in sorted(others, key=lambda near: near.name.lower() not in ("images", "labels")):
            if found := search.descend(other, folder.relative_to(above).parts):
                return found
    return None


def _read(search: Search, root: Path, file: Path | None, notes: list[str]) -> Iterator[Annotation]:
    config = read_config(file) if file else Config({})
    found = _configured(search, root, config, notes) if config.splits else _in_folders(search, root, notes)
    if not (pairs := list(dict.fromkeys(found))) and file:
        raise DatasetError(f"{file} leads to no images. Add a line like train: images/train")
    labelled = {pair.split for pair in pairs if pair.labels}
    for split, image in {
        x.split: x.image for x in pairs if x.split not in labelled and os.path.exists(x.image)
    }.items():
        if split == "train":
            raise DatasetError(
                f"No image in {image.parent} has a label file. "
                "Put 1.txt beside 1.jpg, or at the same path with labels/ in place of images/."
            )
        notes.append(f"Left out the {split} split, whose images have no label files.")
        pairs = [pair for pair in pairs if pair.split != split]
    bare = [pair.image.name for pair in pairs if not pair.labels and os.path.exists(pair.image)]
    add_note(notes, "Took for background", bare, "image", "with no label file")

    folders = list(dict.fromkeys(pair.labels.parent for pair in pairs if pair.labels))
    configs = dict.fromkeys(folders, config) if config.names else _nearest_names(search, root, folders, notes)
    rows = {pair: read_rows(pair.labels, configs[pair.labels.parent]) if pair.labels else [] for pair in pairs}
    if extra := extra_values([row for own in rows.values() for row in own]):
        notes.append(f"Took what follows each box for its {extra}.")
    for (split, image, labels), own in rows.items():
        with checking(labels, ROW):
            shapes = [to_shape(row, extra) for row in own]
        yield Annotation(labels or file or root, image, split, shapes, normalised=True)


def _configured(search: Search, root: Path, config: Config, notes: list[str]) -> Iterator[_Pair]:
    for split, written in config.splits:
        if (path := _locate(search, root, config.base, written)) and path.is_dir():
            for folder in (path, *list_folder(path).folders):
                if search[folder].images:
                    yield from _pairs(search, split, folder, _labels_of(search, folder))
        elif path:
            yield from _listed(search, split, path, root)
        elif split == "train":
            raise DatasetError(f"{config.file}: {quoted(written)} does not exist. Give the path from this file.")
        else:  # Exports name every split, even the empty ones.
            notes.append(f"Left out {quoted(written)}, which {config.file} names but does not exist.")


def _locate(search: Search, home: Path, base: str, written: str) -> Path | None:
    """The folder or list that a data.yaml means.

    Paths are often those of another machine, and Roboflow's start with a needless "../". So leading folders are
    dropped until something is found, but never the one that names the split.
    """
    for root in (base, ""):
        if os.path.exists(literal := os.path.normpath(home.joinpath(*(x.replace("\\", "/") for x in (root, written))))):
            return Path(literal)
    parts = [*parts_of(base), *parts_of(written)][-MAX_PATH_PARTS:]
    last = max((index for index, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
    for folder in filter(None, (search.descend(home, parts[start:-1]) for start in range(last + 1))):
        lists = (path for path in search.files(folder, ".txt") if folded(path.name) == folded(parts[-1]))
        if found := search.descend(folder, parts[-1:]) or next(lists, None):
            return found
    return None


def _in_folders(search: Search, root: Path, notes: list[str]) -> Iterator[_Pair]:
    folders = _label_folders(search, root, certain=False)
    lists = {split: file for file in search.files(root, ".txt") if (split := split_named(file.stem))}
    lists = {
        x: file for x, file in lists.items() if any(map(is_image_name, sample_bytes(file).decode("latin-1").split()))
    }
    if len(lists) > 1 and not any(split_below(root, folder) for folder in folders):  # Darknet's.
        for split, file in lists.items():
            yield from _listed(search, split, file, root)
        return
    for labels, images in folders.items():
        yield from _pairs(search, split_below(root, labels) or "train", images, labels)
    for folder in sorted(set(search.walk(root)) - set(folders.values())):
        if search[folder].images and (is_for_images(folder) or split_in(folder.name)):
            notes.append(f"Left out the images in {folder}, which have no label files.")


def _labels_of(search: Search, images: Path) -> Path:
    mirror = _mirror(search, images, to_images=False)
    return mirror if mirror and search.files(mirror, ".txt") else images


def _pairs(search: Search, split: str, images: Path, labels: Path) -> list[_Pair]:
    texts, pairs = search.files(labels, ".txt"), []
    files = {folded(file.stem): file for file in texts} | {file.stem: file for file in texts}
    for image in search.images(images):
        stem = stem_of(image.name)
        pairs.append(_Pair(split, image, files.get(stem) or files.get(folded(stem)) or files.get(folded(image.name))))
    # Boxes with no image are reported with the unreadable images.
    spare = sorted(set(texts) - {pair.labels for pair in pairs})
    return pairs + [_Pair(split, images / f"{file.stem}.jpg", file) for file in spare if has_rows(file)]


def _listed(search: Search, split: str, file: Path, root: Path) -> Iterator[_Pair]:
    @cache
    def labels_in(folder: Path) -> dict[Path, Path | None]:
        pairs = _pairs(search, split, folder, _labels_of(search, folder)) if os.path.isdir(folder) else []
        return {pair.image: pair.labels for pair in pairs}

    folders = [file.parent, root, *search.image_folders(root, split)]
    for _, line in read_lines(file):
        if (name := line.rstrip(",;").strip('"')) and not re.match(r"#(?:\s|$)", name):
            if not is_image_name(name):
                raise DatasetError(f"{file}: {quoted(name)} is not an image. Write one path on each line.")
            image = search.locate(folders, file, name)
            yield _Pair(split, image, labels_in(image.parent).get(image))


def _nearest_names(search: Search, root: Path, folders: list[Path], notes: list[str]) -> dict[Path, Config]:
    """For each folder of labels: those beside it, or above it as far as the top of the data set."""

    @cache
    def named_in(folder: Path) -> Config | None:
        if (file := _config_in(search, folder)) and (config := read_config(file)).names:
            return config
        files = {file.name.lower(): file for file in search.files(folder, *_NAME_FILES, ".names")}
        found = [files[name] for name in _NAME_FILES if name in files] or search.files(folder, ".names")
        return read_names(found[0]) if found else None

    def nearest(folder: Path) -> Config:
        for above in (folder, *folder.parents):
            if config := named_in(above):
                return config
            is_part = is_for_labels(above) or split_in(above.name) or (above == folder and not search[above].images)
            if not (is_part or root in above.parents):
                break
        return named_in(root) or Config({})

    configs = {folder: nearest(folder) for folder in folders}
    if unnamed := [folder for folder, config in configs.items() if not config.names]:
        if named := [config.file for config in configs.values() if config.names]:
            raise DatasetError(
                f"{named[0]} names only the classes of its folder, not of {unnamed[0]}. Move it to {root}."
            )
        notes.append("Found no data.yaml, obj.names or classes.txt with names, so the classes are named by number.")
    return configs
