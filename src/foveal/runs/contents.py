"""What a path holds, at a glance: to choose a reader, or to say why none fits."""

import difflib
import os
from contextlib import suppress
from pathlib import Path

from foveal.data.boxes import has_boxes
from foveal.data.captions import has_captions
from foveal.data.clouds import has_clouds
from foveal.data.files import holds_images, is_hidden, is_image_name
from foveal.data.items import NOUNS
from foveal.data.masks import has_masks
from foveal.data.series import has_series, series_columns
from foveal.data.text import printable, some
from foveal.data.texts import has_texts
from foveal.errors import DatasetError
from foveal.runs import folder
from foveal.runs.settings import SUBJECTS

_ARCHIVES = ".zip", ".7z", ".rar"
_CURES = {
    (".pdf", ".doc", ".docx", ".ppt", ".pptx", ".odt"): "a document. Save its text as .txt, or its pages as images",
    (".mp4", ".mov", ".avi", ".mkv", ".webm"): "a video. Save its frames as images",
    (".wav", ".mp3", ".flac", ".ogg"): "a recording. Save its samples as a table of series, in .csv",
    (".parquet", ".feather", ".h5", ".hdf5", ".mat", ".pkl"): "in a format that is not read. Save a table as .csv",
    (".pt", ".pth", ".ckpt", ".safetensors", ".onnx"): "a model, not data. A checkpoint goes to `foveal import`",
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
    """Names a like file or folder, at the first step of the path that is missing."""
    if os.path.exists(path):
        return
    step, near = next((x for x in (path, *path.parents) if os.path.exists(x.parent)), path), []
    with suppress(OSError, ValueError):
        names = {name.lower(): name for name in os.listdir(step.parent) if name != step.name}
        near = [names[name] for name in difflib.get_close_matches(step.name.lower(), names, 1, 0.8)]
    cure = f"Did you mean {step.parent / near[0] / path.relative_to(step)}?" if near else "Check the path."
    raise DatasetError(printable(f"{path} does not exist. {cure}"))


def require_data(path: Path) -> None:
    """Refuses what no reader takes, in words that the reader of images would not find."""
    require_present(path)
    name = printable(path)
    if not path.is_dir():
        if cure := next((cure for endings, cure in _CURES.items() if path.suffix.lower() in endings), None):
            raise DatasetError(f"{name} is {cure}.")
        return
    if holds_images(path):
        return
    inside = sorted(entry for entry in path.iterdir() if not is_hidden(entry.name))
    if not inside:
        raise DatasetError(f"{name} is empty: it has no images, nor any other data. Give the folder that holds them.")
    if item_kinds(path) or image_tasks(path):
        return
    if (path / folder.WEIGHTS).exists() or (path / folder.RESUME).exists():
        raise DatasetError(
            f"{name} holds a model, not data. Give the data, with --init {name} to train the model further, or with "
            f"--out {name} --resume to go on with its run."
        )
    if all(entry.suffix.lower() in _ARCHIVES for entry in inside):
        raise DatasetError(f"{name} has only archives: {some(x.name for x in inside)}. Unpack them there.")
