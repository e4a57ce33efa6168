"""COCO's instances: one JSON object with lists of images, categories, and annotations that refer to both by id."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from foveal.data.boxes.folders import MAX_CANDIDATES, Tree, parts_of, sample_of, split_below, split_in
from foveal.data.boxes.places import MAX_JSON_BYTES, Place
from foveal.data.boxes.records import Corners, Found, Mark, Sheet
from foveal.data.boxes.values import around, shown, to_flag, to_label, to_number, to_size
from foveal.data.text import printable, read_text, some
from foveal.errors import DatasetError

LAYOUT = "COCO annotations"

_OTHER_FILES = ("captions_", "person_keypoints_", "stuff_", "panoptic_", "image_info_")
_EXAMPLES = {
    "images": '{"id": 1, "file_name": "1.jpg"}',
    "categories": '{"id": 1, "name": "dog"}',
    "annotations": '{"image_id": 1, "category_id": 1, "bbox": [left, top, width, height]}',
}
_EXAMPLE = "{" + ", ".join(f'"{section}": [{entry}]' for section, entry in _EXAMPLES.items()) + "}"
_REPEATED = object()  # The key under which an object holds a key that it had twice.


def has_coco_boxes(file: Path) -> bool:
    return _has_keys(file, rb"images|annotations", rb"bbox|segmentation")


def _has_keys(file: Path, *patterns: bytes) -> bool:
    """Whether each pattern is the key of a list or object. Nothing is parsed, so damage is left for the reader."""
    sample = sample_of(file, 2**20)
    return all(re.search(rb'"(?:%b)"\s*:\s*[\[{]' % pattern, sample) for pattern in patterns)


def coco_file(tree: Tree, file: Path) -> Found:
    return Found(LAYOUT, file, partial(_read_file, tree, file, split_in(file.stem)))


def find_coco(tree: Tree, root: Path, *, certain: bool) -> Found | None:
    files = []
    for folder in tree.walk(root):
        near = [file for file in tree.files(folder, ".json") if not file.name.lower().startswith(_OTHER_FILES)]
        if len(near) > MAX_CANDIDATES:  # Some tools write a file for each image.
            near = [f for f in near if re.search("coco|instances|annotations", f.name.lower()) or split_in(f.stem)]
        files += near[:MAX_CANDIDATES]
    boxed = list(filter(has_coco_boxes, files))
    if certain and not boxed:
        return None
    files = [file for file in files if file in boxed or _is_meant(file)]
    return Found(LAYOUT, (boxed or files)[0], partial(_read_files, tree, root, files)) if files else None


def _is_meant(file: Path) -> bool:
    """A file with no boxes, or a damaged one, must not vanish from among the splits."""
    named = file.name.lower().startswith("instances_") or file.name.lower().endswith(".coco.json")
    return named or _has_keys(file, rb"images", rb"categories")


def _read_files(tree: Tree, root: Path, files: list[Path], notes: list[str]) -> Iterator[Sheet]:
    named: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        named[split_below(root, file.parent) or split_in(file.stem, loosely=len(files) > 1)].append(file)
    if "train" in named and (unnamed := named.pop(None, [])):
        notes.append(f"Read the files that are named for splits, and not {some(file.name for file in unnamed)}.")
    for rivals in named.values():
        if len(rivals) > 1:
            raise DatasetError(
                f"{printable(root)} has several COCO files for one split: {some(f.relative_to(root) for f in rivals)}. "
                "Give the path of the one to use, move the others away, or name them train, val and test."
            )
    for split, (file,) in named.items():
        yield from _read_file(tree, file, split, notes)


def _read_file(tree: Tree, file: Path, split: str | None, notes: list[str]) -> Iterator[Sheet]:
    data = _parse(file)
    sheets = _sheets(tree, file, data, split)
    labels: dict[str, str] = {}
    for place, entry in _entries(file, data, "categories"):
        key, label = _id(entry, "id", place), to_label(_text(entry, "name", place), place)
        if labels.setdefault(key, label) != label:
            raise place.error(f"{labels[key]} and {label} have the same id, {shown(key)}. Give each its own.")
    for place, entry in _entries(file, data, "annotations"):
        if "caption" in entry and "category_id" not in entry:
            raise place.error("this is a caption, and not a box. Give COCO's instances_*.json.")
        image, category = _id(entry, "image_id", place), _id(entry, "category_id", place)
        if image not in sheets:
            raise place.error(f"no image has the id {shown(image)}. Add the image, or remove the annotation.")
        if labels and category not in labels:
            raise place.error(f'no category has the id {shown(category)}. Add it to "categories", or correct the id.')
        label = labels[category] if labels else to_label(category, place)
        crowd = to_flag(entry.get("iscrowd"), '"iscrowd"', place)
        sheets[image].marks.append(Mark(place, label, _corners(entry, place), crowd))
    if data.get("annotations") and not labels:
        notes.append(f'{file.name} has no "categories", so the classes are named by their ids.')
    yield from {sheet.place: sheet for sheet in sheets.values()}.values()


def _sheets(tree: Tree, file: Path, data: dict[Any, Any], split: str | None) -> dict[str, Sheet]:
    """A sheet with no marks yet for each id. An image that is listed under two ids has one sheet."""
    folders = tree.image_folders(file.parent, split or split_in(file.stem, loosely=True))
    if split:
        folders.sort(key=lambda folder: not (split_in(folder.name) and folder.name in file.stem))  # 2017 or 2014.
    by_id: dict[str, Sheet] = {}
    by_name: dict[str, Sheet] = {}
    for place, entry in _entries(file, data, "images"):
        key, name = _id(entry, "id", place), _text(entry, "file_name", place).replace("\\", "/")
        if not parts_of(name):
            raise place.error('"file_name" names no file. Give the name of the image.')
        if name not in by_name:
            found = tree.find_images(folders, name)
            if len(found) > 1:
                raise place.error(f"{shown(name)} could be any of {some(f.name for f in found)}. Give the whole name.")
            size = to_size(entry.get("width"), entry.get("height"), place)
            by_name[name] = Sheet(
                place, found[0] if found else tree.expected(folders, name), split or "train", [], size
            )
        if (sheet := by_id.setdefault(key, by_name[name])) is not by_name[name]:
            raise place.error(f"{sheet.image.name} and {name} have the same id, {shown(key)}. Give each its own.")
    return by_id


def _parse(file: Path) -> dict[Any, Any]:
    text = read_text(file, limit=MAX_JSON_BYTES)
    try:
        data = json.loads(text, object_pairs_hook=_slim, parse_constant=lambda _: None)  # pandas writes NaN for none.
    except json.JSONDecodeError as error:
        raise Place(file, error.lineno).error(
            f"{error.msg} at column {error.colno}. Correct the JSON, which should read like {_EXAMPLE}"
        ) from error
    except RecursionError:
        raise DatasetError(f"{printable(file)} is nested too deeply. It should read like {_EXAMPLE}") from None
    except ValueError:
        raise DatasetError(f"{printable(file)} has a number with thousands of digits. Correct it.") from None
    if not (isinstance(data, dict) and isinstance(data.get("images"), list)):
        raise Place(file, 1).error(f'there is no list of "images". The file should read like {_EXAMPLE}')
    if _REPEATED in data:
        raise Place(file, 1).error(f"the object that starts here has {shown(data[_REPEATED])} twice. Keep one.")
    return data


def _slim(pairs: list[tuple[str, Any]]) -> dict[Any, Any]:
    entry: dict[Any, Any] = dict(pairs)
    if len(entry) < len(pairs):
        entry.update((_REPEATED, key) for key, value in pairs if entry[key] is not value)
    if entry.get("bbox"):
        entry.pop("segmentation", None)  # Most of a file, and gigabytes as Python lists.
    return entry


def _entries(file: Path, data: dict[Any, Any], section: str) -> Iterator[tuple[Place, dict[Any, Any]]]:
    if not isinstance(entries := data.get(section) or [], list):
        raise DatasetError(f'{printable(file)}: "{section}" is not a list. Write it like [{_EXAMPLES[section]}].')
    for number, entry in enumerate(entries, 1):
        place = Place(file, number, section)
        if not isinstance(entry, dict):
            raise place.error(f"this is not an object. Write it like {_EXAMPLES[section]}.")
        if _REPEATED in entry:
            raise place.error(f"{shown(entry[_REPEATED])} is there twice. Keep one.")
        yield place, entry


def _text(entry: dict[Any, Any], key: str, place: Place) -> str:
    value = entry.get(key)
    if type(value) not in (str, int, float) or not (text := str(value).strip()):
        found = "missing or empty" if value is None or isinstance(value, str) else "not one text or number"
        raise place.error(f'"{key}" is {found}. Write the entry like {_EXAMPLES[place.section or ""]}.')
    return text


def _id(entry: dict[Any, Any], key: str, place: Place) -> str:
    """7, 7.0 and "7" are one id."""
    text = _text(entry, key, place)
    return text.removesuffix(".0") if isinstance(entry[key], float) else text


def _corners(entry: dict[Any, Any], place: Place) -> Corners:
    if box := entry.get("bbox"):
        if not (isinstance(box, list) and len(box) == 4):
            raise place.error('"bbox" is not a list of four numbers. Write [left, top, width, height].')
        left, top, width, height = (to_number(value, 'a value in "bbox"', place) for value in box)
        return left, top, left + width, top + height
    if isinstance(polygons := entry.get("segmentation"), list) and polygons:
        polygons = polygons if isinstance(polygons[0], list) else [polygons]
        if all(isinstance(points, list) and len(points) >= 4 and len(points) % 2 == 0 for points in polygons):
            return around([to_number(v, 'a value in "segmentation"', place) for points in polygons for v in points])
    raise place.error('there is no "bbox", nor a polygon to take one from. Add "bbox": [left, top, width, height].')
