"""Images with labelled boxes, from COCO, Pascal VOC and YOLO annotations."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from foveal.data.dataset import Dataset, Record, in_split_order
from foveal.data.io.files import naming_os_errors
from foveal.data.io.images.decoding import UnreadableImage, read_header, unreadable_error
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
from foveal.data.layouts.boxes.search import BoxTree
from foveal.data.layouts.boxes.voc import find_voc
from foveal.data.layouts.boxes.yolo import YAML_SUFFIXES, find_yolo, is_yolo_config, yolo_config
from foveal.data.layouts.common import add_note, detector, existing_path
from foveal.data.layouts.splits import without_overlap
from foveal.errors import DatasetError
from foveal.text import normalise

__all__ = ["Box", "Scene", "has_boxes", "read_boxes"]

_FINDERS = (find_coco, find_voc, find_yolo)  # In order of preference.
_EXPECTED = (
    "Give a COCO JSON file, a YOLO data.yaml, or a folder with COCO's annotations/, "
    "Pascal VOC's Annotations/ and JPEGImages/, or YOLO's images/ and labels/."
)


@detector
def has_boxes(source: Path) -> bool:
    """Whether a file or folder holds box annotations. It opens no image."""
    path, tree = Path(os.path.abspath(source)), BoxTree()
    if path.is_dir():
        return any(find(tree, path, certain=True) for find in _FINDERS)
    if path.suffix.lower() in YAML_SUFFIXES:
        return is_yolo_config(path, with_splits=True) or (
            is_yolo_config(path) and bool(find_yolo(tree, path.parent, certain=True))
        )
    return path.suffix.lower() == ".json" and has_coco_boxes(path)


def read_boxes(source: str | os.PathLike[str], *, skip_unreadable: bool = False) -> Dataset:
    """Read COCO, Pascal VOC or YOLO annotations into records whose `target` is a `Scene`. No image is decoded."""
    given = existing_path(source, _EXPECTED)
    notes: list[str] = []
    with naming_os_errors():
        found = _detect(Path(os.path.abspath(given)), notes)
        splits, unreadable = _scenes(found.read(notes), notes)
    if unreadable:
        readable = len({scene.path for scenes in splits.values() for scene in scenes})
        if not (skip_unreadable and readable):
            raise unreadable_error(unreadable, readable, found.layout)
        add_note(notes, "Skipped", unreadable, "unreadable image")
    if not splits:
        raise DatasetError(f"{given} has no annotated image. {_EXPECTED}")
    return Dataset(given, found.layout, _tidy(splits, notes), notes, len(unreadable))


def _detect(path: Path, notes: list[str]) -> Source:
    tree = BoxTree()
    if not path.is_dir():
        if path.is_file() and path.suffix.lower() == ".json":
            return coco_file(tree, path)
        if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
            return yolo_config(tree, path)
        raise DatasetError(f"{path} is not a whole set of annotations. {_EXPECTED}")
    # Failing anything certain, what merely lies in the right place is read, for an error that names the line.
    for certain in (True, False):
        if formats := [found for find in _FINDERS if (found := find(tree, path, certain=certain))]:
            chosen, *others = formats
            for other in others:
                cure = f"give {other.path}" if other.path != path else f"move the {chosen.layout} away"
                notes.append(f"Read the {chosen.layout}, and not the {other.layout}. To read those, {cure}.")
            return chosen
    raise DatasetError(f"Found no boxes in {path}. {_EXPECTED}")


def _scenes(annotations: Iterable[Annotation], notes: list[str]) -> tuple[dict[str, list[Scene]], dict[Path, str]]:
    """The scenes of each split, and why each unreadable image is so."""
    changes: Changes = defaultdict(list)
    splits: dict[str, list[Scene]] = defaultdict(list)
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
        splits[annotation.split].append(fit_boxes(annotation, header, changes))
    note_changes(changes, notes)
    return splits, unreadable


def _tidy(splits: dict[str, list[Scene]], notes: list[str]) -> dict[str, list[Record]]:
    """In order, with no image both trained on and scored."""
    boxed = {split for split, scenes in splits.items() if any(scene.boxes for scene in scenes)}
    if not boxed:
        notes.append("No image has a box.")
    elif "test" in splits and "test" not in boxed:
        del splits["test"]
        notes.append("Left out the test split, which has no boxes.")
    records = {split: [Record(scene.path, target=scene) for scene in scenes] for split, scenes in splits.items()}
    records = without_overlap(records, lambda record: record.input, notes)
    for own in records.values():
        own.sort(key=lambda record: (normalise(record.input.name), record.input))
    return in_split_order(records)


def _read(job: Job) -> Dataset:
    return read_boxes(job.source, skip_unreadable=job.config.skip_unreadable)


LAYOUT = Layout("boxes", has_boxes, _read, task="detect", tentative=True)
