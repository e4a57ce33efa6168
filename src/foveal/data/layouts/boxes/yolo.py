"""YOLO: a text file of boxes for each image, beside it or at the same path under labels/, and a data.yaml."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from foveal.data.io.files import is_image_name, list_folder
from foveal.data.io.structured import MAX_YAML_BYTES, read_yaml
from foveal.data.io.text import Place, read_lines, read_text, sample_bytes
from foveal.data.layouts.boxes.annotations import MAX_BOXES, TOO_MANY_BOXES, Annotation, RawBox, Source
from foveal.data.layouts.boxes.search import (
    MAX_CANDIDATES,
    MAX_DEPTH,
    BoxTree,
    is_for_images,
    is_for_labels,
    split_below,
)
from foveal.data.layouts.boxes.shapes import bounds, centred
from foveal.data.layouts.common import add_note, to_label, to_number
from foveal.data.layouts.tree import MAX_PATH_PARTS, folded, parts_of, single_image, stem_of
from foveal.data.split_names import split_in, split_named
from foveal.errors import DatasetError
from foveal.text import format_names, quoted

MAX_SOURCES = 1_000
YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("obj.names", "classes.txt", "classes.names", "_darknet.labels")

_LONGEST = 4096  # Aliases can repeat one value many times.
MAX_LABEL_BYTES = 8 * 2**20

_ROW = "Write class, centre x, centre y, width and height, as in 0 0.5 0.5 0.2 0.3"
_LARGEST_FRACTION = 1.5
LAYOUT = "YOLO labels"


class _Config(NamedTuple):
    names: dict[int, str]  # Of the classes. Empty if their numbers have to serve.
    file: Path | None = None
    keypoints: bool = False  # Whether what follows a box is a pose, which would otherwise look like a polygon.
    base: str = ""
    splits: Sequence[tuple[str, str]] = ()  # Each split, with a folder or list of its images as it was written.


def is_yolo_config(file: Path, *, with_splits: bool = False) -> bool:
    sample = sample_bytes(file, 2**16)
    keys = [rb"names|nc", *([rb"train|val|valid|test"] if with_splits else [])]
    return all(re.search(rb"""(?<![\w-])(?:%b)["']?[ \t]*:""" % key, sample) for key in keys)


def _config_in(tree: BoxTree, folder: Path) -> Path | None:
    files = tree.files(folder, *YAML_SUFFIXES)
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    found = list(filter(is_yolo_config, usual)) or [
        f for f in files[:MAX_CANDIDATES] if is_yolo_config(f, with_splits=True)
    ]
    if len(found) > 1 and not usual:
        raise DatasetError(f"{folder} has {format_names(f.name for f in found)}. Give the path of the one to use.")
    return found[0] if found else None


def _classes_in(tree: BoxTree, folder: Path) -> _Config | None:
    if (config := _config_in(tree, folder)) and (classes := _parse_config(config)).names:
        return classes
    files = {file.name.lower(): file for file in tree.files(folder, *NAME_FILES, ".names")}
    usual = [files[name] for name in NAME_FILES if name in files]
    found = usual or [file for name, file in files.items() if name.endswith(".names")]
    return _read_names(found[0]) if found else None


def _read_names(file: Path) -> _Config:
    names: dict[int, str] = {}
    for number, line in enumerate(read_text(file, limit=MAX_YAML_BYTES).rstrip().split("\n"), 1):
        if line.strip():
            names[len(names)] = to_label(line, Place(file, number))
        elif names:
            raise Place(file, number).error("a blank line leaves the later classes' numbers in doubt. Remove it.")
    return _Config(names, file)


def _parse_config(file: Path) -> _Config:
    place = Place(file)
    if not isinstance(root := read_yaml(file), dict):
        raise place.error("this is not a YOLO dataset. It should have lines like train: images and names: [cat, dog]")
    if len(fields := {_text(key, place).lower(): value for key, value in root.items()}) < len(root):
        raise place.error("a key is there twice, in different case. Keep one.")
    splits = {
        (split, path): None
        for key, value in fields.items()
        if (split := split_named(key))
        for item in (value if isinstance(value, list) else [value])
        if (path := _optional(item, place))
    }
    if len(splits) > MAX_SOURCES:
        raise place.error(f"the splits are over the limit of {MAX_SOURCES:,} paths. Name folders, not images.")
    names = _names(fields.get("names", ""), place)
    if names and (count := _optional(fields.get("nc", ""), place)) not in ("", str(len(names)), f"{len(names)}.0"):
        raise place.error(f"nc is {quoted(count)}, but names has {len(names)}. Correct one.")
    return _Config(names, file, "kpt_shape" in fields, _optional(fields.get("path", ""), place), list(splits))


def _text(value: object, place: Place) -> str:
    if not isinstance(value, str):
        raise place.error("a list or mapping stands where one value should. Write a name or a path.")
    if len(value) > _LONGEST:
        raise place.error(f"a value is over the limit of {_LONGEST:,} characters. Shorten it.")
    return value.strip()


def _optional(value: object, place: Place) -> str:
    return "" if (text := _text(value, place)).lower() in ("null", "none", "~") else text


def _names(value: Any, place: Place) -> dict[int, str]:
    if isinstance(value, str) and _optional(value, place):
        raise place.error("names is not a list. Write it like names: [cat, dog]")
    names: dict[int, str] = {}
    for key, name in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        if not re.fullmatch(r"\d{1,9}", number := str(key).strip()):
            raise place.error(f"{quoted(number)} is not a class's number. Write lines like 0: cat")
        if int(number) in names:
            raise place.error(f"class {number} is named twice. Give each name its own number.")
        names[int(number)] = to_label(_text(name, place), place)
    return names


def _locate(tree: BoxTree, file: Path, base: str, written: str) -> Path | None:
    """The folder or list that a data.yaml means.

    Paths are often those of another machine, and Roboflow's start with a needless "../". So leading folders are
    dropped until something is found, but never the one that names the split.
    """
    for root in (base, ""):
        literal = os.path.normpath(file.parent.joinpath(*(text.replace("\\", "/") for text in (root, written))))
        if os.path.exists(literal):
            return Path(literal)
    parts = [*parts_of(base), *parts_of(written)][-MAX_PATH_PARTS:]
    last = max((i for i, part in enumerate(parts) if split_in(part)), default=len(parts) - 1)
    for start in range(last + 1):
        if folder := tree.descend(file.parent, parts[start:-1]):
            lists = (path for path in tree.files(folder, ".txt") if folded(path.name) == folded(parts[-1]))
            if found := tree.descend(folder, parts[-1:]) or next(lists, None):
                return found
    return None


def _has_rows(file: Path) -> bool:
    row = rb'(?m)^[^\w\n]{0,8}\d+(?:\.0+|\.\d+[eE]\+0\d)?(?:[ \t,;"]++[-+]?\.?\d[\d.eE+-]*+){4}'
    return re.search(row, sample_bytes(file).replace(b"\r", b"\n")) is not None


class _Row(NamedTuple):
    place: Place
    label: str
    category: int
    values: list[float]


def _read_rows(file: Path, classes: _Config) -> list[_Row]:
    lines, rows = list(islice(read_lines(file, limit=MAX_LABEL_BYTES), MAX_BOXES + 1)), []
    if len(lines) > MAX_BOXES:
        raise Place(file, lines[-1][0]).error(TOO_MANY_BOXES)
    for number, line in lines:
        if cells := _cells(line.partition("#")[0].removesuffix("\x1a")):
            place = Place(file, number)
            if len(cells) < 5:
                raise place.error(f"the row has {len(cells)} of the 5 values that a box needs. {_ROW}.")
            category = _category(cells[0], classes, place)
            values = [to_number(x, "a value", place, small=True) for x in cells[1 : 5 if classes.keypoints else None]]
            rows.append(_Row(place, classes.names.get(category, str(category)), category, values))
    return rows


def _cells(line: str) -> list[str]:
    """Commas are decimal ones if the row has enough cells without them."""
    cells = [cell for cell in (cell.strip(',"') for cell in line.replace(";", " ").split()) if cell]
    return cells if len(cells) >= 4 else [part.strip('"') for cell in cells for part in cell.split(",")]


def _extra_values(rows: list[_Row]) -> Literal["keypoints", "angle"] | None:
    """What follows the box in every row, if that is not the rest of a polygon or a confidence."""
    longer = [row.values for row in rows if len(row.values) > 4]
    if len(set(map(len, longer))) != 1:
        return None
    boxes, rest = np.hsplit(np.array(longer), [4])
    if rest.shape[1] == 1:  # Whole numbers may be degrees, but also percentages or the ids of tracks.
        return (
            "angle" if not 0 <= rest.min() <= rest.max() <= 1 and abs(rest).max() < 6.3 and (rest % 1).any() else None
        )
    if rest.shape[1] % 3 == 0 and np.isin(rest[:, 2::3], (0, 1, 2)).all():  # Each point's visibility.
        return "keypoints"
    points = (rest.reshape(len(rest), -1, step)[..., :2] for step in (2, 3) if rest.shape[1] % step == 0)
    return "keypoints" if any(_are_keypoints(boxes, own) for own in points) else None


def _are_keypoints(boxes: np.ndarray, points: np.ndarray) -> bool:
    """Keypoints lie in their box, or at 0, 0 if they are hidden.

    So do the later vertices of a small polygon, if the first two are taken for a centre and a size. But then that
    size is a point in the box too, and that centre is not amid the others.
    """
    centres, sizes, hidden = boxes[:, None, :2], boxes[:, None, 2:], (points <= 0).all(2, keepdims=True)
    inside = ((abs(points - centres) <= 0.6 * sizes + 0.005) | hidden).all((1, 2))
    amid = np.all(np.any((points < centres) & ~hidden, 1) & np.any(points > centres, 1), 1)
    apart = (abs(sizes - centres) > 0.6 * sizes + 0.005).any((1, 2))
    return bool(inside.mean() >= 0.8 and (inside & (amid | apart | np.any(hidden, (1, 2)))).mean() > 0.5)


def _box(row: _Row, extra: str | None) -> RawBox:
    place, label, category, values = row
    angle = math.degrees(values[4]) if extra == "angle" and len(values) > 4 else 0
    values = values[: 4 if extra else None]
    confidence = values.pop() if len(values) % 2 else 1
    if max(values) > _LARGEST_FRACTION:
        raise place.error(
            f"{max(values):g} seems to be in pixels, and YOLO has fractions of the image, from 0 to 1. "
            "Divide x and width by the image's width, and y and height by its height."
        )
    if not 0 <= confidence <= 1:
        raise place.error(
            f"the row ends in {confidence:g}, which is neither a confidence from 0 to 1 nor an angle in "
            f"radians. {_ROW}."
        )
    if len(values) == 4:
        return RawBox(place, label, centred(*values), category=category, angle=angle)
    polygon = np.reshape(values, (-1, 2))  # Four vertices may be those of a rotated box.
    return RawBox(place, label, bounds(polygon), category=category, regions=(polygon,), may_overhang=len(polygon) == 4)


def _category(cell: str, classes: _Config, place: Place) -> int:
    # NumPy's savetxt writes 3 as 3.000e+00.
    if (
        not re.fullmatch(r"\+?\d[\d.,]*(?:[eE][-+]?\d+)?", cell)
        or (number := to_number(cell, "the class", place, small=True)) % 1
    ):
        raise place.error(f"the class is {quoted(cell)}, and not a whole number from 0. {_ROW}.")
    if classes.names and int(number) not in classes.names:
        raise place.error(
            f"class {int(number)} has no name in {classes.file}, whose numbers run from {min(classes.names)} to "
            f"{max(classes.names)}. Add the name, or correct the number."
        )
    return int(number)


class _Pair(NamedTuple):
    split: str
    image: Path
    labels: Path | None  # A background image needs no file.


def yolo_config(tree: BoxTree, file: Path) -> Source:
    return Source(LAYOUT, file, partial(_read_config, tree, file))


def find_yolo(tree: BoxTree, root: Path, *, certain: bool) -> Source | None:
    folder = root
    for _ in range(MAX_DEPTH):  # Unzipping often leaves the data a level down.
        if (config := _config_in(tree, folder)) and is_yolo_config(config, with_splits=True):
            return yolo_config(tree, config)
        if len(tree.children(folder)) != 1:
            break
        (folder,) = tree.children(folder)
    if not (folders := _label_folders(tree, root, certain)):
        return None
    return Source(LAYOUT, Path(os.path.commonpath(list(folders))), partial(_read_folders, tree, root, folders, None))


def _label_folders(tree: BoxTree, root: Path, certain: bool) -> dict[Path, Path]:
    """Each folder of label files, with the folder of its images."""
    found, sure = {}, False
    for folder in tree.walk(root):
        if (files := tree.files(folder, ".txt")) and (images := _images_of(tree, folder)):
            paired = [file for file in files if folded(file.stem) in tree[images].images]
            filled = islice((file for file in paired if sample_bytes(file, 16).strip()), MAX_CANDIDATES)
            rows = any(map(_has_rows, filled))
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


def _read_config(tree: BoxTree, file: Path, notes: list[str]) -> Iterator[Annotation]:
    config = _parse_config(file)
    classes = config if config.names else None
    if not config.splits:
        if not (folders := _label_folders(tree, file.parent, certain=False)):
            raise Place(file).error("no folder of images is named. Add a line like train: images/train")
        return _read_folders(tree, file.parent, folders, classes, notes)
    pairs: list[_Pair] = []
    for split, written in config.splits:
        if (path := _locate(tree, file, config.base, written)) and path.is_dir():
            for folder in (path, *list_folder(path).folders):
                if tree[folder].images:
                    pairs += _pairs(tree, split, folder, _labels_of(tree, folder))
        elif path:
            pairs += _listed(tree, split, path, file.parent)
        elif split == "train":
            raise Place(file).error(
                f"{quoted(written)} does not exist. Give the path from this file, such as images/train."
            )
        else:  # Exports name every split, even the empty ones.
            notes.append(f"Left out {quoted(written)}, which {file.name} names but does not exist.")
    return _annotations(tree, file.parent, pairs, classes, notes)


def _read_folders(
    tree: BoxTree, root: Path, folders: dict[Path, Path], classes: _Config | None, notes: list[str]
) -> Iterator[Annotation]:
    splits = {labels: split_below(root, labels) for labels in folders}
    lists = [file for file in tree.files(root, ".txt") if split_named(file.stem) and _lists_images(file)]
    if len(lists) > 1 and not any(splits.values()):  # Darknet's train.txt and valid.txt.
        pairs = [pair for file in lists for pair in _listed(tree, split_named(file.stem) or "train", file, root)]
        return _annotations(tree, root, pairs, classes, notes)
    pairs = [
        pair for labels, images in folders.items() for pair in _pairs(tree, splits[labels] or "train", images, labels)
    ]
    paired = set(folders.values())
    for folder in tree.walk(root):
        if tree[folder].images and folder not in paired and (is_for_images(folder) or split_in(folder.name)):
            notes.append(f"Left out the images in {folder}, which have no label files.")
    return _annotations(tree, root, pairs, classes, notes)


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
    return pairs + [_Pair(split, images / f"{file.stem}.jpg", file) for file in spare if _has_rows(file)]


def _lists_images(file: Path) -> bool:
    return any(is_image_name(word.decode("latin-1")) for word in sample_bytes(file).split())


def _listed(tree: BoxTree, split: str, file: Path, root: Path) -> Iterator[_Pair]:
    folders = [file.parent, root, *tree.image_folders(root, split)]
    files: dict[Path, dict[str, Path]] = {}
    for number, line in read_lines(file):
        if not (name := line.rstrip(",;").strip('"')) or re.match(r"#(?:\s|$)", name):
            continue
        if not is_image_name(name):
            raise Place(file, number).error(f"{quoted(name)} is not an image. Write one path on each line.")
        if not (image := single_image(tree.find_images(folders, name), name, Place(file, number))):
            yield _Pair(split, file.parent / name.replace("\\", "/"), None)
            continue
        if (folder := image.parent) not in files:
            files[folder] = _by_stem(tree, _labels_of(tree, folder))
        yield _pair(split, image, files[folder])


def _annotations(
    tree: BoxTree, root: Path, pairs: Iterable[_Pair], classes: _Config | None, notes: list[str]
) -> Iterator[Annotation]:
    splits: dict[str, list[_Pair]] = defaultdict(list)
    for pair in dict.fromkeys(pairs):
        splits[pair.split].append(pair)
    known: dict[Path, _Config] = {}
    named_in = cache(partial(_classes_in, tree))
    bare = []
    rows: dict[_Pair, list[_Row]] = {}
    for split, members in splits.items():
        if not any(pair.labels for pair in members) and any(os.path.exists(pair.image) for pair in members):
            if split == "train":
                raise DatasetError(
                    f"No image in {members[0].image.parent} has a label file. "
                    "Put 1.txt beside 1.jpg, or at the same path with labels/ in place of images/."
                )
            notes.append(f"Left out the {split} split, whose images have no label files.")
            continue
        for pair in members:
            _, image, labels = pair
            if labels and labels.parent not in known:
                known[labels.parent] = classes or _classes_for(tree, root, labels.parent, named_in)
            rows[pair] = _read_rows(labels, known[labels.parent]) if labels else []
            bare += [image.name] if not labels and os.path.exists(image) else []
    if extra := _extra_values([row for own in rows.values() for row in own]):
        notes.append(f"Took what follows each box for its {extra}.")
    for (split, image, labels), own in rows.items():
        yield Annotation(Place(labels or image), image, split, [_box(row, extra) for row in own], normalised=True)
    add_note(notes, "Took for background", bare, "image", "with no label file")
    if unnamed := [folder for folder, found in known.items() if not found.names]:
        if named := [found.file for found in known.values() if found.names]:
            raise DatasetError(
                f"{named[0]} names the classes of its own folder, and nothing names those of "
                f"{unnamed[0]}. Move it to {root}."
            )
        notes.append("Found no data.yaml, obj.names or classes.txt with names, so the classes are named by number.")


def _classes_for(tree: BoxTree, root: Path, folder: Path, named_in: Callable[[Path], _Config | None]) -> _Config:
    """The nearest names: beside the labels, or above them as far as the top of the dataset."""
    for above in (folder, *folder.parents):
        if classes := named_in(above):
            return classes
        inner = above != root and above.is_relative_to(root)
        if not (inner or is_for_labels(above) or split_in(above.name) or (above == folder and not tree[above].images)):
            break
    return named_in(root) or _Config({})
