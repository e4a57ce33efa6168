"""Images with labelled boxes or outlines, from COCO, Pascal VOC, YOLO, CVAT, LabelMe and lists."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import naming_os_errors
from foveal.data.io.images.decoding import UnreadableImage, read_header, unreadable_error
from foveal.data.job import Job
from foveal.data.layouts import Layout
from foveal.data.layouts.boxes.annotations import Annotation, Source
from foveal.data.layouts.boxes.coco import find_coco
from foveal.data.layouts.boxes.editors import find_cvat, find_labelme
from foveal.data.layouts.boxes.lists import LIST, find_lists
from foveal.data.layouts.boxes.scenes import Box, Canvas, Changes, Scene, canvas_of, fit_boxes
from foveal.data.layouts.boxes.voc import VOC, find_voc
from foveal.data.layouts.boxes.yolo import find_yolo
from foveal.data.layouts.common import add_note, detector, existing_path
from foveal.data.layouts.search import Search
from foveal.data.layouts.splits import without_overlap
from foveal.errors import DatasetError
from foveal.text import normalise

__all__ = ["Box", "Scene", "has_annotations", "has_boxes", "has_outlines", "read_annotations", "read_boxes"]

# In order of preference. Each takes a file or a folder, and unless `certain`, also what merely lies in the right place.
_FORMATS = (find_coco, find_voc, find_yolo, find_cvat, find_labelme, find_lists)
_EXPECTED = (
    "Give a COCO JSON file, a YOLO data.yaml, CVAT's XML, a CSV of boxes, or a folder with COCO's annotations/, "
    "Pascal VOC's Annotations/ and JPEGImages/, YOLO's images/ and labels/, or LabelMe's JSON files."
)


class Annotated(NamedTuple):
    annotation: Annotation
    canvas: Canvas
    scene: Scene


def _recognised(source: Path, *, outlines: bool = False) -> Source | None:
    """It opens no image."""
    path, search = Path(os.path.abspath(source)), Search(outlines=outlines)
    return next(filter(None, (find(search, path, certain=True) for find in _FORMATS)), None)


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
        found = _choose(Search(outlines=outlines), Path(os.path.abspath(given)), notes)
        splits, unreadable = _fitted(found, notes)
    if unreadable:
        readable = len({record.input for records in splits.values() for record in records})
        if not (skip_unreadable and readable):
            raise unreadable_error(unreadable, readable, found.layout)
        add_note(notes, "Skipped", unreadable, "unreadable image")
    if not splits:
        raise DatasetError(f"{given} has no annotated image. {_EXPECTED}")
    boxed = {split for split, records in splits.items() if any(record.target.scene.boxes for record in records)}
    if not boxed:
        notes.append("No image has a box.")
    elif "test" in splits and "test" not in boxed:
        del splits["test"]
        notes.append("Left out the test split, which has no boxes.")
    splits = without_overlap(splits, lambda record: record.input, notes)
    for records in splits.values():
        records.sort(key=lambda record: (normalise(record.input.name), record.input))
    return Dataset(given, found.layout, in_split_order(splits), notes, len(unreadable))


def read_boxes(source: str | os.PathLike[str], *, skip_unreadable: bool = False) -> Dataset:
    """Records whose `target` is a `Scene`. `meta` has the id of each class, if the data gives them."""
    data = read_annotations(source, skip_unreadable=skip_unreadable, outlines=False)
    bare = [record.input.name for record in data.records if not record.target.annotation.file]
    add_note(data.notes, "Left out", bare, "image", "with no annotation")
    # Where splits differ, the id is that of the training split.
    shapes = (shape for record in reversed(data.records) for shape in record.target.annotation.shapes)
    ids = {shape.label: shape.category for shape in shapes if shape.category is not None}
    data = data.mapped(lambda x: x._replace(target=x.target.scene) if x.target.annotation.file else None)
    return replace(data, meta=ids)


def _choose(search: Search, path: Path, notes: list[str]) -> Source:
    for certain in (True, False):  # What is not certain is read for the sake of its error.
        if formats := [found for find in _FORMATS if (found := find(search, path, certain=certain))]:
            chosen, *others = sorted(formats, key=lambda found: search.outlines and found.layout in (VOC, LIST))
            for other in others:
                cure = f"give {other.path}" if other.path != path else f"move the {chosen.layout} away"
                notes.append(f"Read the {chosen.layout}, and not the {other.layout}. To read those, {cure}.")
            return chosen
    problem = f"Found no boxes in {path}" if path.is_dir() else f"{path} is not a whole set of annotations"
    raise DatasetError(f"{problem}. {_EXPECTED}")


def _fitted(source: Source, notes: list[str]) -> tuple[dict[str, list[Record]], dict[Path, str]]:
    """The records of each split, and why each unreadable image is so."""
    changes: Changes = defaultdict(list)
    splits: dict[str, dict[Path, Record]] = defaultdict(dict)
    unreadable: dict[Path, str] = {}
    for annotation in source.read(notes):
        file, image = annotation.file, annotation.image
        try:
            header = read_header(image)
        except UnreadableImage as error:
            unreadable[image] = error.cause + (f" It is named in {file}." if file and not os.path.exists(image) else "")
            continue
        if first := (records := splits[annotation.split or "train"]).get(image):
            raise DatasetError(
                f"{file}: {image} is already described by {first.target.annotation.file}. "
                "Remove one of the two, or correct the name of its image."
            )
        canvas = canvas_of(annotation, header, changes)
        scene = fit_boxes(annotation, header, canvas, changes)
        records[image] = Record(image, target=Annotated(annotation, canvas, scene))
    for (action, noun, reason), names in changes.items():
        add_note(notes, action, names, noun, reason)
    return {split: list(records.values()) for split, records in splits.items()}, unreadable


def _read(job: Job) -> Dataset:
    return read_boxes(job.source, skip_unreadable=job.config.skip_unreadable)


LAYOUT = Layout("boxes", has_boxes, _read, task="detect", tentative=True)
