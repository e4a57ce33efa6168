"""What a path holds, at a glance: to choose a reader, or to say why none fits."""

import difflib
import glob
import os
from contextlib import suppress
from pathlib import Path

from foveal.data.io.files import holds_images, is_hidden, is_image_name
from foveal.data.items import NOUNS
from foveal.data.layouts.boxes import has_boxes
from foveal.data.layouts.captions.read import has_captions
from foveal.data.layouts.clouds import has_clouds
from foveal.data.layouts.galleries.idx import idx_sets
from foveal.data.layouts.masks import has_masks
from foveal.data.layouts.series import has_series, series_columns
from foveal.data.layouts.texts import has_texts
from foveal.errors import DatasetError
from foveal.storage import folder
from foveal.text import format_names, printable

_ARCHIVES = ".zip", ".7z", ".rar"
_CURES = {
    (".pdf", ".doc", ".docx", ".ppt", ".pptx", ".odt"): "a document. Save its text as .txt, or its pages as images",
    (".mp4", ".mov", ".avi", ".mkv", ".webm"): "a video. Save its frames as images",
    (".wav", ".mp3", ".flac", ".ogg"): "a recording. Save its samples as a table of series, in .csv",
    (".parquet", ".feather", ".h5", ".hdf5", ".mat", ".pkl"): "in a format that is not read. Save a table as .csv",
    (".pt", ".pth", ".ckpt", ".safetensors", ".onnx"): "a model, not data. A checkpoint goes to `foveal import`",
}
SUBJECTS = {
    "classify": "labelled images",
    "segment": "images with masks",
    "match": "images and captions",
    "detect": "images with boxes",
    "complete": "images to complete",
    "regress": "a table (--target and --coords)",
    "clouds": "point clouds",
    "series": "series",
    "text": "texts",
}


def item_kinds(path: Path) -> list[str]:
    tests = {"clouds": has_clouds(path), "series": has_series(path) or series_columns(path), "text": has_texts(path)}
    return [kind for kind, present in tests.items() if present]


def image_tasks(path: Path) -> list[str]:
    """Those for which the images have more than classes."""
    tests = {"detect": has_boxes(path), "match": has_captions(path), "segment": has_masks(path)}
    return [task for task, present in tests.items() if present]


def foreign(path: Path, subject: str, *, labelled: bool) -> str | None:
    """What `path` seems to hold, if that is not what a model of `subject`, one of `SUBJECTS`, reads."""
    images, kinds = holds_images(path) if path.is_dir() else is_image_name(path.name), item_kinds(path)
    if subject in ("regress", *NOUNS):
        if images and subject not in kinds:
            return "images"
        held = [] if subject == "regress" and path.is_file() else kinds  # A table may look like any of them.
    else:
        held = kinds if not images else image_tasks(path) if labelled and subject != "complete" else []
    return SUBJECTS[held[0]] if held and subject not in held else None


def require_present(path: Path) -> None:
    if not os.path.exists(path):
        if path.parts[0].lower() in ("http:", "https:"):
            raise DatasetError("Only WebDataset shards are read from a URL. Download the data, and give its path.")
        if "*" in path.name and not glob.glob(str(path)):
            raise DatasetError(f"No file matches {printable(path)}. Check the folder and the ending.")
        near = likely_path(path)
        cure = (
            "Give one path, not a pattern."
            if "*" in path.name
            else f"Did you mean {near}?"
            if near
            else "Check the path."
        )
        raise DatasetError(printable(f"{path} does not exist. {cure}"))


def likely_path(path: Path) -> Path | None:
    """One that exists, and differs a little in the first step that is missing."""
    step = next((x for x in (path, *path.parents) if os.path.exists(x.parent)), path)
    with suppress(OSError, ValueError):
        names = {name.lower(): name for name in os.listdir(step.parent) if name != step.name}
        for name in difflib.get_close_matches(step.name.lower(), names, 3, 0.8):
            if (near := step.parent / names[name] / path.relative_to(step)).exists():
                return near
    return None


def require_data(path: Path) -> None:
    """Refuses what no reader takes, in words that the reader of images would not find."""
    require_present(path)
    name = printable(path)
    if not path.is_dir():
        if cure := next((cure for endings, cure in _CURES.items() if path.suffix.lower() in endings), None):
            raise DatasetError(f"{name} is {cure}.")
        return
    inside = [entry for entry in os.listdir(path) if not is_hidden(entry)]
    if not inside:
        raise DatasetError(f"{name} is empty: it has no images, nor any other data. Give the folder that holds them.")
    if all(entry.lower().endswith(_ARCHIVES) for entry in inside):
        raise DatasetError(f"{name} has only archives: {format_names(sorted(inside))}. Unpack them there.")
    is_run = folder.WEIGHTS in inside or folder.RESUME in inside
    if is_run and not (holds_images(path) or idx_sets(path) or item_kinds(path) or image_tasks(path)):
        raise DatasetError(
            f"{name} holds a model, not data. Give the data, with --init {name} to train the model further, or with "
            f"--out {name} --resume to go on with its run."
        )
