"""What a path holds, at a glance: to choose a reader, or to say why none fits."""

import difflib
import glob
import os
from contextlib import suppress
from pathlib import Path

from foveal.data.io.files import holds_images, is_hidden, is_image_name
from foveal.data.layouts import Layout
from foveal.data.layouts.unlabelled.idx import idx_sets
from foveal.errors import DatasetError
from foveal.registry import LAYOUTS
from foveal.storage import folder
from foveal.text import format_names, printable

_ARCHIVES = ".zip", ".7z", ".rar"
_CURES = {
    (".pdf", ".doc", ".docx", ".ppt", ".pptx", ".odt"): "a document. Save its text as .txt, or its pages as images",
    (".mp4", ".mov", ".avi", ".mkv", ".webm"): "a video. Save its frames as images",
    (".wav", ".mp3", ".flac", ".ogg"): "a recording. Save its samples as a table of series, in .csv",
    (".feather", ".h5", ".hdf5", ".mat", ".pkl"): "in a format that is not read. Save a table as .csv",
    (".pt", ".pth", ".ckpt", ".safetensors", ".onnx"): "a model, not data. A checkpoint goes to `foveal import`",
}


def layouts_in(path: Path, *, images: bool) -> list[Layout]:
    """That a quick look finds there: either those of annotated images, or those of the other modalities."""
    candidates = (x for x in LAYOUTS.values() if x.tentative and (x.modality == "images") == images)
    return [layout for layout in candidates if layout.detect and layout.detect(path)]


def foreign(path: Path, modality: str, task: str, *, labelled: bool) -> str | None:
    """What `path` seems to hold, if that is not what a model for this task and modality reads."""
    images, held = holds_images(path) if path.is_dir() else is_image_name(path.name), layouts_in(path, images=False)
    if modality != "images":
        if any(layout.modality == modality for layout in held):
            return None
        # A table may look like any of them.
        return "images" if images else held[0].holds if held and not (modality == "table" and path.is_file()) else None
    if not images:
        return held[0].holds if held else None
    held = layouts_in(path, images=True) if labelled and task != "complete" else []
    return f"images with {held[0].holds}" if held and all(layout.task != task for layout in held) else None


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
    if is_run and not (holds_images(path) or idx_sets(path) or any(layouts_in(path, images=x) for x in (False, True))):
        raise DatasetError(
            f"{name} holds a model, not data. Give the data, with --init {name} to train the model further, or with "
            f"--out {name} --resume to go on with its run."
        )
