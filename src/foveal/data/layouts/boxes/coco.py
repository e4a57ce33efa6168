"""COCO's instances: one JSON object with lists of images, categories, and annotations that refer to both by id."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from foveal.data.labelled import split_in
from foveal.data.layouts.boxes.folders import MAX_CANDIDATES, BoxTree, sample_of, split_below
from foveal.data.layouts.boxes.records import MAX_BOXES, TOO_MANY_BOXES, Corners, Found, Mark, Sheet, around
from foveal.data.layouts.coco import OTHER_KINDS, CocoFile, Entry
from foveal.data.layouts.places import Place
from foveal.data.layouts.values import shown, to_flag, to_label, to_number, to_size
from foveal.errors import DatasetError
from foveal.text import format_names, printable

LAYOUT = "COCO annotations"

_OTHER_FILES = ("captions_", *OTHER_KINDS)
_EXAMPLES = {
    "categories": '{"id": 1, "name": "dog"}',
    "annotations": '{"image_id": 1, "category_id": 1, "bbox": [left, top, width, height]}',
}


def has_coco_boxes(file: Path) -> bool:
    return _has_keys(file, rb"images|annotations", rb"bbox|segmentation")


def _has_keys(file: Path, *patterns: bytes) -> bool:
    """Whether each pattern is the key of a list or object. Nothing is parsed, so damage is left for the reader."""
    sample = sample_of(file, 2**20)
    return all(re.search(rb'"(?:%b)"\s*:\s*[\[{]' % pattern, sample) for pattern in patterns)


def coco_file(tree: BoxTree, file: Path) -> Found:
    return Found(LAYOUT, file, partial(_read_file, tree, file, split_in(file.stem)))


def find_coco(tree: BoxTree, root: Path, *, certain: bool) -> Found | None:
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


def _read_files(tree: BoxTree, root: Path, files: list[Path], notes: list[str]) -> Iterator[Sheet]:
    named: dict[str | None, list[Path]] = defaultdict(list)
    for file in files:
        named[split_below(root, file.parent) or split_in(file.stem, loosely=len(files) > 1)].append(file)
    if "train" in named and (unnamed := named.pop(None, [])):
        notes.append(
            f"Read the files that are named for splits, and not {format_names(file.name for file in unnamed)}."
        )
    for rivals in named.values():
        if len(rivals) > 1:
            raise DatasetError(
                f"{printable(root)} has several COCO files for one split: "
                f"{format_names(f.relative_to(root) for f in rivals)}. "
                "Give the path of the one to use, move the others away, or name them train, val and test."
            )
    for split, (file,) in named.items():
        yield from _read_file(tree, file, split, notes)


def _read_file(tree: BoxTree, file: Path, split: str | None, notes: list[str]) -> Iterator[Sheet]:
    coco = CocoFile(file, _EXAMPLES)
    sheets = _sheets(tree, coco, split)
    labels: dict[str, str] = {}
    for place, entry in coco.entries("categories"):
        key, label = coco.id(entry, "id", place), to_label(coco.text(entry, "name", place), place)
        if labels.setdefault(key, label) != label:
            both = f"{shown(labels[key])} and {shown(label)}"
            raise place.error(f"{both} have the same id, {shown(key)}. Give each its own.")
    for place, entry in coco.entries("annotations"):
        if "caption" in entry and "category_id" not in entry:
            raise place.error("this is a caption, and not a box. Give COCO's instances_*.json.")
        marks, category = coco.image_of(entry, place, sheets).marks, coco.id(entry, "category_id", place)
        if labels and category not in labels:
            raise place.error(f'no category has the id {shown(category)}. Add it to "categories", or correct the id.')
        if len(marks) == MAX_BOXES:  # Finding its line would take as long again.
            raise DatasetError(f"{printable(file)}, {place.where}: {TOO_MANY_BOXES}")
        label = labels[category] if labels else to_label(category, place)
        marks.append(Mark(place, label, _corners(entry, place), to_flag(entry.get("iscrowd"), '"iscrowd"', place)))
    if coco.data.get("annotations") and not labels:
        notes.append(f'{file.name} has no "categories", so the classes are named by their ids.')
    if any("neg_category_ids" in image for image in coco.data["images"]):
        notes.append(f"{file.name} does not box every class in every image, and what it leaves out counts as absent.")
    return iter({sheet.place: sheet for sheet in sheets.values()}.values())


def _sheets(tree: BoxTree, coco: CocoFile, split: str | None) -> dict[str, Sheet]:
    """A sheet with no marks yet for each id. An image that is listed under two ids has one sheet."""
    file = coco.file
    folders = tree.image_folders(file.parent, split or split_in(file.stem, loosely=True))
    if split:
        folders.sort(key=lambda folder: not (split_in(folder.name) and folder.name in file.stem))  # 2017 or 2014.
    by_id: dict[str, Sheet] = {}
    by_name: dict[str, Sheet] = {}
    for place, entry, key, name in coco.images():
        if name not in by_name:
            found = tree.find_images(folders, name)
            if len(found) > 1:
                raise place.error(
                    f"{shown(name)} could be any of {format_names(f.name for f in found)}. Give the whole name."
                )
            image = found[0] if found else tree.expected(folders, name)
            size = to_size(entry.get("width"), entry.get("height"), place)
            by_name[name] = Sheet(place, image, split or "train", [], size)
        by_id[key] = by_name[name]
    return by_id


def _corners(entry: Entry, place: Place) -> Corners:
    if box := entry.get("bbox"):
        if not (isinstance(box, list) and len(box) == 4):
            raise place.error('"bbox" is not a list of four numbers. Write [left, top, width, height].')
        left, top, width, height = [to_number(value, 'a value in "bbox"', place) for value in box]
        return left, top, left + width, top + height
    if isinstance(polygons := entry.get("segmentation"), list) and polygons:
        polygons = polygons if isinstance(polygons[0], list) else [polygons]
        if all(isinstance(points, list) and len(points) >= 4 and len(points) % 2 == 0 for points in polygons):
            return around([to_number(v, 'a value in "segmentation"', place) for points in polygons for v in points])
    raise place.error('there is no "bbox", nor a polygon to take one from. Add "bbox": [left, top, width, height].')
