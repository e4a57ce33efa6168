"""Images with labelled boxes or outlines, from COCO, Pascal VOC, YOLO, CVAT, LabelMe and lists."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import naming_os_errors
from foveal.data.io.images.decoding import ImageHeader, UnreadableImage, read_header, unreadable_error
from foveal.data.io.text import Place
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.boxes.annotations import (
    Annotation,
    Box,
    Changes,
    Scene,
    Source,
    fit_boxes,
    note_changes,
)
from foveal.data.layouts.boxes.coco import coco_file, find_coco, has_coco_boxes
from foveal.data.layouts.boxes.editors import cvat_files, find_cvat, find_labelme, is_cvat
from foveal.data.layouts.boxes.lists import LIST, LIST_SUFFIXES, find_lists, has_listed_boxes, list_files
from foveal.data.layouts.boxes.search import BoxTree
from foveal.data.layouts.boxes.voc import VOC, find_voc
from foveal.data.layouts.boxes.yolo import YAML_SUFFIXES, find_yolo, is_yolo_config, yolo_config
from foveal.data.layouts.common import add_note, detector, existing_path
from foveal.data.layouts.splits import without_overlap
from foveal.errors import DatasetError
from foveal.text import normalise

__all__ = ["Box", "Scene", "has_annotations", "has_boxes", "has_outlines", "read_annotations", "read_boxes"]

_FINDERS = (find_coco, find_voc, find_yolo, find_cvat, find_labelme, find_lists)  # In order of preference.
_EXPECTED = (
    "Give a COCO JSON file, a YOLO data.yaml, CVAT's XML, a CSV of boxes, or a folder with COCO's annotations/, "
    "Pascal VOC's Annotations/ and JPEGImages/, YOLO's images/ and labels/, or LabelMe's JSON files."
)


class Annotated(NamedTuple):
    annotation: Annotation
    header: ImageHeader
    scene: Scene


def _recognised(source: Path, *, outlines: bool = False) -> Source | None:
    """It opens no image."""
    path, tree = Path(os.path.abspath(source)), BoxTree(outlines=outlines)
    if path.is_dir():
        return next(filter(None, (find(tree, path, certain=True) for find in _FINDERS)), None)
    if (suffix := path.suffix.lower()) in YAML_SUFFIXES:
        known = is_yolo_config(path, with_splits=True) or (
            is_yolo_config(path) and bool(find_yolo(tree, path.parent, certain=True))
        )
    elif suffix in LIST_SUFFIXES:
        known = has_listed_boxes(path)
    else:
        known = is_cvat(path) if suffix == ".xml" else suffix == ".json" and has_coco_boxes(path)
    return _detect(tree, path, []) if known else None


@detector
def has_boxes(source: Path) -> bool:
    return bool((found := _recognised(source)) and found.boxed)


@detector
def has_outlines(source: Path) -> bool:
    """Whether outlines are what was drawn. Those of COCO and YOLO are for a detector unless masks are asked for."""
    return bool((found := _recognised(source)) and found.outlined)


@detector
def has_annotations(source: Path) -> bool:
    return _recognised(source, outlines=True) is not None


def read_annotations(source: str | os.PathLike[str], *, skip_unreadable: bool, outlines: bool) -> Dataset:
    """Records whose `target` is `Annotated`. No image is decoded."""
    given = existing_path(source, _EXPECTED)
    notes: list[str] = []
    with naming_os_errors():
        found = _detect(BoxTree(outlines=outlines), Path(os.path.abspath(given)), notes)
        splits, unreadable = _fitted(found.read(notes), notes)
    if unreadable:
        readable = len({record.input for records in splits.values() for record in records})
        if not (skip_unreadable and readable):
            raise unreadable_error(unreadable, readable, found.layout)
        add_note(notes, "Skipped", unreadable, "unreadable image")
    if not splits:
        raise DatasetError(f"{given} has no annotated image. {_EXPECTED}")
    return Dataset(given, found.layout, _tidy(splits, notes), notes, len(unreadable))


def read_boxes(source: str | os.PathLike[str], *, skip_unreadable: bool = False) -> Dataset:
    """Records whose `target` is a `Scene`. `meta` has the id of each class, if the data gives them."""
    data = read_annotations(source, skip_unreadable=skip_unreadable, outlines=False)
    bare = [record.input.name for record in data.records if not record.target.annotation.annotated]
    add_note(data.notes, "Left out", bare, "image", "with no annotation file")
    # Where splits differ, the id is that of the training split.
    boxes = (box for record in reversed(data.records) for box in record.target.annotation.boxes)
    ids = {box.label: box.category for box in boxes if box.category is not None}
    data = data.mapped(lambda x: x._replace(target=x.target.scene) if x.target.annotation.annotated else None)
    return replace(data, meta=ids)


def _detect(tree: BoxTree, path: Path, notes: list[str]) -> Source:
    if not path.is_dir():
        if path.is_file() and path.suffix.lower() == ".json":
            return coco_file(tree, path)
        if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
            return yolo_config(tree, path)
        if path.is_file() and path.suffix.lower() in LIST_SUFFIXES:
            return list_files(tree, path.parent, [path])
        if path.is_file() and is_cvat(path):
            return cvat_files(tree, path.parent, [path])
        raise DatasetError(f"{path} is not a whole set of annotations. {_EXPECTED}")
    # Failing anything certain, what merely lies in the right place is read, for an error that names the line.
    for certain in (True, False):
        if formats := [found for find in _FINDERS if (found := find(tree, path, certain=certain))]:
            chosen, *others = sorted(formats, key=lambda found: tree.outlines and found.layout in (VOC, LIST))
            for other in others:
                cure = f"give {other.path}" if other.path != path else f"move the {chosen.layout} away"
                notes.append(f"Read the {chosen.layout}, and not the {other.layout}. To read those, {cure}.")
            return chosen
    raise DatasetError(f"Found no boxes in {path}. {_EXPECTED}")


def _fitted(annotations: Iterable[Annotation], notes: list[str]) -> tuple[dict[str, list[Record]], dict[Path, str]]:
    """The records of each split, and why each unreadable image is so."""
    changes: Changes = defaultdict(list)
    splits: dict[str, list[Record]] = defaultdict(list)
    unreadable: dict[Path, str] = {}
    places: dict[tuple[str, Path], Place] = {}
    for annotation in annotations:
        try:
            header = read_header(annotation.image)
        except UnreadableImage as error:
            missing = not os.path.exists(annotation.image) and annotation.place.file != annotation.image
            unreadable[annotation.image] = error.cause + f" It is named in {annotation.place}." * missing
            continue
        if first := places.get((annotation.split, annotation.image)):
            raise annotation.place.error(
                f"{annotation.image} is already described by {first.file.parent}{os.sep}{first}. "
                "Remove one of the two, or correct the name of its image."
            )
        places[annotation.split, annotation.image] = annotation.place
        scene = fit_boxes(annotation, header, changes)
        splits[annotation.split].append(Record(scene.path, target=Annotated(annotation, header, scene)))
    note_changes(changes, notes)
    return splits, unreadable


def _tidy(splits: dict[str, list[Record]], notes: list[str]) -> dict[str, list[Record]]:
    """In order, with no image both trained on and scored."""
    boxed = {split for split, records in splits.items() if any(record.target.scene.boxes for record in records)}
    if not boxed:
        notes.append("No image has a box.")
    elif "test" in splits and "test" not in boxed:
        del splits["test"]
        notes.append("Left out the test split, which has no boxes.")
    records = without_overlap(splits, lambda record: record.input, notes)
    for own in records.values():
        own.sort(key=lambda record: (normalise(record.input.name), record.input))
    return in_split_order(records)


def _read(job: Job) -> Dataset:
    return read_boxes(job.source, skip_unreadable=job.config.skip_unreadable)


LAYOUT = Layout("boxes", has_boxes, _read, task="detect", tentative=True)
