"""COCO's instances: one JSON file, or one for each split."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from foveal.data.io.images.regions import Region
from foveal.data.layouts.boxes.annotations import Annotation, Shape, Source, bounds, to_category, to_polygon, to_runs
from foveal.data.layouts.coco import OTHER_KINDS, CocoFile, Entry, has_keys, image_name, referred, to_id
from foveal.data.layouts.fields import to_flag, to_label, to_number, to_size, to_text
from foveal.data.layouts.search import MAX_CANDIDATES, Search, files_by_split
from foveal.data.split_names import split_in

LAYOUT = "COCO annotations"

_EXAMPLE = '{"image_id": 1, "category_id": 1, "bbox": [left, top, width, height]}'


def find_coco(search: Search, path: Path, *, certain: bool) -> Source | None:
    if not path.is_dir():
        fits = path.suffix.lower() == ".json" and (not certain or _has_boxes(path))
        return Source(LAYOUT, path, partial(_read, search, path.parent, [path])) if fits else None
    files = []
    for folder in search.walk(path):
        near = [x for x in search.files(folder, ".json") if not x.name.lower().startswith(("captions_", *OTHER_KINDS))]
        if len(near) > MAX_CANDIDATES:  # Some tools write a file for each image.
            near = [x for x in near if re.search("coco|instances|annotations", x.name.lower()) or split_in(x.stem)]
        files += near[:MAX_CANDIDATES]
    if not (boxed := list(filter(_has_boxes, files))) and certain:
        return None
    # A file with no boxes, or a damaged one, must not vanish from among the splits.
    named = re.compile(r"^instances_|\.coco\.json$", re.IGNORECASE)
    files = [x for x in files if x in boxed or named.search(x.name) or has_keys(x, rb"images", rb"categories")]
    return Source(LAYOUT, (boxed or files)[0], partial(_read, search, path, files)) if files else None


def _has_boxes(file: Path) -> bool:
    return has_keys(file, rb"images|annotations", rb"bbox|segmentation")


def _read(search: Search, root: Path, files: list[Path], notes: list[str]) -> Iterator[Annotation]:
    for split, file in files_by_split(root, files, "COCO files", notes).items():
        yield from _read_file(search, file, split, notes)


def _read_file(search: Search, file: Path, split: str | None, notes: list[str]) -> list[Annotation]:
    coco = CocoFile(file, _EXAMPLE, outlines=search.outlines)
    names = coco.names("images", image_name)
    labels = coco.names("categories", lambda entry: to_label(to_text(entry["name"])))
    sizes = dict(coco.read("images", lambda x: (image_name(x), to_size(x.get("width"), x.get("height")))))
    folders = search.image_folders(file.parent, split or split_in(file.stem, loosely=True), file.stem)
    annotations = {x: Annotation(file, search.locate(folders, file, x), split, [], size) for x, size in sizes.items()}
    for name, shape in coco.read("annotations", lambda x: (referred(x, "image", names), _shape(x, labels))):
        annotations[name].shapes.append(shape)
    if not labels and any(annotation.shapes for annotation in annotations.values()):
        notes.append(f'{file.name} has no "categories", so the classes are named by their ids.')
    if any("neg_category_ids" in image for image in coco.images):
        notes.append(f"{file.name} does not box every class in every image, and what it leaves out counts as absent.")
    return list(annotations.values())


def _shape(entry: Entry, labels: dict[str, str]) -> Shape:
    if "caption" in entry and "category_id" not in entry:
        raise ValueError("this is a caption, and boxes are in COCO's instances_*.json")
    category, regions, angle = to_id(entry["category_id"]), _regions(entry.get("segmentation")), 0.0
    if box := entry.get("bbox"):
        if not (isinstance(box, list) and len(box) == 4):
            raise ValueError('"bbox" is not a list of four numbers')
        left, top, width, height = map(to_number, box)
        corners = left, top, left + width, top + height
        if isinstance(attributes := entry.get("attributes"), dict):  # CVAT writes the box as it was before turning.
            angle = to_number(attributes.get("rotation") or 0)
    elif regions:
        corners = bounds(*regions)
    else:
        raise ValueError('there is no "bbox", nor a polygon to take one from')
    label = referred(entry, "category", labels) if labels else to_label(category)
    crowd = to_flag(entry.get("iscrowd"))
    return Shape(label, corners, crowd, category=to_category(category), angle=angle, regions=regions)


def _regions(segmentation: Any) -> tuple[Region, ...]:
    if isinstance(segmentation, dict) and "size" in segmentation:
        counts, (height, width) = segmentation["counts"], segmentation["size"]
        return (to_runs(_expanded(counts) if isinstance(counts, str) else counts, (0, 0, width, height), "F"),)
    if not (isinstance(segmentation, list) and segmentation):
        return ()
    is_one = not isinstance(segmentation[0], list) or len(segmentation[0]) == 2
    return tuple(to_polygon(points) for points in ([segmentation] if is_one else segmentation) if points)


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
