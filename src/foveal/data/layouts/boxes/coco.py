"""COCO's instances: one JSON object with lists of images, categories, and annotations that refer to both by id."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from foveal.data.io.images.regions import Region
from foveal.data.io.text import Place, sample_bytes
from foveal.data.layouts.boxes.annotations import MAX_BOXES, TOO_MANY_BOXES, Annotation, RawBox, Source, to_category
from foveal.data.layouts.boxes.search import MAX_CANDIDATES, BoxTree, split_below
from foveal.data.layouts.boxes.shapes import bounds, to_polygon, to_runs
from foveal.data.layouts.coco import OTHER_KINDS, CocoEntry, CocoFile
from foveal.data.layouts.common import to_flag, to_label, to_number, to_size
from foveal.data.layouts.splits import one_file_per_split
from foveal.data.layouts.tree import single_image
from foveal.data.split_names import split_in
from foveal.text import quoted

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
    sample = sample_bytes(file, 2**20)
    return all(re.search(rb'"(?:%b)"\s*:\s*[\[{]' % pattern, sample) for pattern in patterns)


def coco_file(tree: BoxTree, file: Path) -> Source:
    return Source(LAYOUT, file, partial(_read_file, tree, file, split_in(file.stem)))


def find_coco(tree: BoxTree, root: Path, *, certain: bool) -> Source | None:
    files = []
    for folder in tree.walk(root):
        near = [file for file in tree.files(folder, ".json") if not file.name.lower().startswith(_OTHER_FILES)]
        if len(near) > MAX_CANDIDATES:  # Some tools write a file for each image.
            near = [f for f in near if re.search("coco|instances|annotations", f.name.lower()) or split_in(f.stem)]
        files += near[:MAX_CANDIDATES]
    boxed = list(filter(has_coco_boxes, files))
    if certain and not boxed:
        return None
    files = [file for file in files if file in boxed or _is_named_as_coco(file)]
    return Source(LAYOUT, (boxed or files)[0], partial(_read_files, tree, root, files)) if files else None


def _is_named_as_coco(file: Path) -> bool:
    """A file with no boxes, or a damaged one, must not vanish from among the splits."""
    named = file.name.lower().startswith("instances_") or file.name.lower().endswith(".coco.json")
    return named or _has_keys(file, rb"images", rb"categories")


def _read_files(tree: BoxTree, root: Path, files: list[Path], notes: list[str]) -> Iterator[Annotation]:
    named = ((split_below(root, file.parent) or split_in(file.stem, loosely=len(files) > 1), file) for file in files)
    for split, file in one_file_per_split(root, named, "COCO files", notes).items():
        yield from _read_file(tree, file, split, notes)


def _read_file(tree: BoxTree, file: Path, split: str | None, notes: list[str]) -> Iterator[Annotation]:
    coco = CocoFile(file, _EXAMPLES, outlines=tree.outlines)
    annotations = _annotations(tree, coco, split)
    labels: dict[str, str] = {}
    for place, entry in coco.entries("categories"):
        key, label = coco.id(entry, "id", place), to_label(coco.text(entry, "name", place), place)
        if labels.setdefault(key, label) != label:
            both = f"{quoted(labels[key])} and {quoted(label)}"
            raise place.error(f"{both} have the same id, {quoted(key)}. Give each its own.")
    for place, entry in coco.entries("annotations"):
        if "caption" in entry and "category_id" not in entry:
            raise place.error("this is a caption, and not a box. Give COCO's instances_*.json.")
        boxes, category = coco.image_of(entry, place, annotations).boxes, coco.id(entry, "category_id", place)
        if labels and category not in labels:
            raise place.error(f'no category has the id {quoted(category)}. Add it to "categories", or correct the id.')
        if len(boxes) == MAX_BOXES:
            raise place.error(TOO_MANY_BOXES)
        label = labels[category] if labels else to_label(category, place)
        boxes.append(_box(entry, label, place)._replace(category=to_category(category)))
    if coco.data.get("annotations") and not labels:
        notes.append(f'{file.name} has no "categories", so the classes are named by their ids.')
    if any("neg_category_ids" in image for image in coco.data["images"]):
        notes.append(f"{file.name} does not box every class in every image, and what it leaves out counts as absent.")
    return iter({annotation.place: annotation for annotation in annotations.values()}.values())


def _annotations(tree: BoxTree, coco: CocoFile, split: str | None) -> dict[str, Annotation]:
    """For each image id, with no boxes yet. An image that is listed under two ids gets one."""
    file = coco.file
    folders = tree.image_folders(file.parent, split or split_in(file.stem, loosely=True))
    if split:
        folders.sort(key=lambda folder: not (split_in(folder.name) and folder.name in file.stem))  # 2017 or 2014.
    by_id: dict[str, Annotation] = {}
    by_name: dict[str, Annotation] = {}
    for place, entry, key, name in coco.images():
        if name not in by_name:
            image = single_image(tree.find_images(folders, name), name, place) or tree.expected(folders, name)
            size = to_size(entry.get("width"), entry.get("height"), place)
            by_name[name] = Annotation(place, image, split or "train", [], size)
        by_id[key] = by_name[name]
    return by_id


def _box(entry: CocoEntry, label: str, place: Place) -> RawBox:
    regions, angle = _regions(entry.get("segmentation"), place), 0.0
    if box := entry.get("bbox"):
        if not (isinstance(box, list) and len(box) == 4):
            raise place.error('"bbox" is not a list of four numbers. Write [left, top, width, height].')
        left, top, width, height = [to_number(value, 'a value in "bbox"', place) for value in box]
        corners = left, top, left + width, top + height
        if isinstance(attributes := entry.get("attributes"), dict):  # CVAT writes the box as it was before turning.
            angle = to_number(attributes.get("rotation") or 0, '"rotation"', place)
    elif regions:
        corners = bounds(*regions)
    else:
        raise place.error('there is no "bbox", nor a polygon to take one from. Add "bbox": [left, top, width, height].')
    return RawBox(
        place, label, corners, to_flag(entry.get("iscrowd"), '"iscrowd"', place), angle=angle, regions=regions
    )


def _regions(segmentation: Any, place: Place) -> Sequence[Region]:
    if isinstance(segmentation, dict) and isinstance(size := segmentation.get("size"), list) and len(size) == 2:
        counts = segmentation.get("counts")
        return [to_runs(_expanded(counts) if isinstance(counts, str) else counts, (0, 0, *size[::-1]), "F", place)]
    if not (isinstance(segmentation, list) and segmentation):
        return ()
    is_one = not isinstance(segmentation[0], list) or len(segmentation[0]) == 2
    return [to_polygon(points, place) for points in ([segmentation] if is_one else segmentation) if points]


def _expanded(counts: str) -> list[int]:
    """COCO's compressed run lengths, which from the fourth on are differences from the last but one.

    A character holds five bits of a signed number, the lowest first, and a sixth that says whether more follow.
    """
    lengths: list[int] = []
    for digits in re.findall(r"[P-o]{0,12}[0-O]", counts):
        value = sum((ord(digit) - 48 & 31) << 5 * index for index, digit in enumerate(digits))
        value -= (ord(digits[-1]) - 48 & 16) << 5 * len(digits) - 4
        lengths.append(value + (lengths[-2] if len(lengths) > 2 else 0))
    return lengths
