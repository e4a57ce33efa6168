"""Recognise the format of a file or folder, read it, and join the boxes to their images."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from foveal.data.io.files import naming_os_errors
from foveal.data.io.images.decoding import UnreadableImage, unreadable_error
from foveal.data.labelled import SPLITS
from foveal.data.layouts.boxes.checks import Checker
from foveal.data.layouts.boxes.coco import coco_file, find_coco, has_coco_boxes
from foveal.data.layouts.boxes.folders import BoxTree
from foveal.data.layouts.boxes.headers import read_header
from foveal.data.layouts.boxes.records import Found, Scene, Scenes, Sheet
from foveal.data.layouts.boxes.voc import find_voc
from foveal.data.layouts.boxes.yolo import find_yolo, yolo_config
from foveal.data.layouts.boxes.yolo_config import YAML_SUFFIXES, is_config
from foveal.data.layouts.places import Place
from foveal.errors import DatasetError
from foveal.text import counted, format_names, normalise, printable

_FINDERS = (find_coco, find_voc, find_yolo)  # In order of preference.
_EXPECTED = (
    "Give a COCO JSON file, a YOLO data.yaml, or a folder with COCO's annotations/, "
    "Pascal VOC's Annotations/ and JPEGImages/, or YOLO's images/ and labels/."
)


def has_boxes(source: str | os.PathLike[str]) -> bool:
    """Whether a file or folder holds box annotations. It opens no image, and never raises."""
    try:
        path, tree = Path(os.path.abspath(os.path.expanduser(source))), BoxTree()
        if path.is_dir():
            return any(find(tree, path, certain=True) for find in _FINDERS)
        if path.suffix.lower() in YAML_SUFFIXES:
            return is_config(path, with_splits=True) or (
                is_config(path) and find_yolo(tree, path.parent, certain=True) is not None
            )
        return path.suffix.lower() == ".json" and has_coco_boxes(path)
    except (OSError, ValueError, TypeError):  # DatasetError is a ValueError.
        return False


def read_boxes(source: str | os.PathLike[str], *, skip_unreadable: bool = False) -> Scenes:
    """Read COCO, Pascal VOC or YOLO annotations. Of each image, only the header is read."""
    given = Path(os.path.expanduser(source))
    if not os.path.exists(given):
        raise DatasetError(f"{printable(given)} does not exist. {_EXPECTED}")
    notes: list[str] = []
    with naming_os_errors():
        found = _recognise(Path(os.path.abspath(given)), notes)
        splits, unreadable = _measure(found.read(notes), notes)
    if unreadable:
        readable = len({scene.path for scenes in splits.values() for scene in scenes})
        if not (skip_unreadable and readable):
            raise unreadable_error(unreadable, readable, found.layout)
        notes.append(f"Skipped {counted(len(unreadable), 'unreadable image')}: {format_names(unreadable, 3)}.")
    if not splits:
        raise DatasetError(f"{printable(given)} has no annotated image. {_EXPECTED}")
    splits = _tidy(splits, notes)
    return Scenes(given, found.layout, splits, [printable(note) for note in notes], len(unreadable))


def _recognise(path: Path, notes: list[str]) -> Found:
    tree = BoxTree()
    if not path.is_dir():
        if path.is_file() and path.suffix.lower() == ".json":
            return coco_file(tree, path)
        if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
            return yolo_config(tree, path)
        raise DatasetError(f"{printable(path)} is not a whole set of annotations. {_EXPECTED}")
    # Failing anything certain, what merely lies in the right place is read, for an error that names the line.
    for certain in (True, False):
        if formats := [found for find in _FINDERS if (found := find(tree, path, certain=certain))]:
            chosen, *others = formats
            for other in others:
                cure = f"give {other.where}" if other.where != path else f"move the {chosen.layout} away"
                notes.append(f"Read the {chosen.layout}, and not the {other.layout}. To read those, {cure}.")
            return chosen
    raise DatasetError(f"Found no boxes in {printable(path)}. {_EXPECTED}")


def _measure(sheets: Iterable[Sheet], notes: list[str]) -> tuple[dict[str, list[Scene]], dict[Path, str]]:
    """The scenes of each split, and why each unreadable image is so."""
    checker = Checker()
    splits: dict[str, list[Scene]] = defaultdict(list)
    unreadable: dict[Path, str] = {}
    places: dict[tuple[str, Path], Place] = {}
    for sheet in sheets:
        try:
            header = read_header(sheet.image)
        except UnreadableImage as error:
            named = (
                ""
                if os.path.exists(sheet.image) or sheet.place.file == sheet.image
                else f" It is named in {sheet.place}."
            )
            unreadable[sheet.image] = error.cause + named
            continue
        if (sheet.split, sheet.image) in places:
            first = places[sheet.split, sheet.image]
            raise sheet.place.error(
                f"{sheet.image} is already described by {first.file.parent}{os.sep}{first}. "
                "Remove one of the two, or correct the name of its image."
            )
        places[sheet.split, sheet.image] = sheet.place
        splits[sheet.split].append(checker.scene(sheet, header))
    notes += checker.notes()
    return splits, unreadable


def _tidy(splits: dict[str, list[Scene]], notes: list[str]) -> dict[str, list[Scene]]:
    """In order, with no image both trained on and scored."""
    boxed = {split for split, scenes in splits.items() if any(scene.boxes for scene in scenes)}
    if not boxed:
        notes.append("No image has a box.")
    elif "test" in splits and "test" not in boxed:
        del splits["test"]
        notes.append("Left out the test split, which has no boxes.")
    for split in ("val", "test"):
        held = {scene.path for scene in splits.get(split, [])}
        train = splits.get("train", [])
        if shared := [scene.path.name for scene in train if scene.path in held]:
            if len(shared) == len(train):
                trained = {scene.path for scene in train}
                splits[split] = [scene for scene in splits[split] if scene.path not in trained]
                notes.append(f"Left out of {split} the {counted(len(shared), 'image')} of the training split.")
            else:
                splits["train"] = [scene for scene in train if scene.path not in held]
                notes.append(
                    f"Left out of training {counted(len(shared), 'image')} also in {split}: {format_names(shared, 3)}."
                )
    return {
        split: sorted(splits[split], key=lambda scene: (normalise(scene.path.name), scene.path))
        for split in SPLITS
        if splits.get(split)
    }
