"""What a run is on, from its settings and its data."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from foveal.config import TrainConfig
from foveal.config.resolve import require_applicable
from foveal.data.io.files import holds_images
from foveal.data.layouts.captions.read import has_captions
from foveal.data.layouts.galleries.idx import idx_sets
from foveal.errors import ConfigError
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.retreever import QUERY_MODELS
from foveal.runs.choosing.contents import SUBJECTS, image_tasks, item_kinds, require_data
from foveal.storage import folder
from foveal.storage.hub import model_folder
from foveal.text import printable

_SECTIONS = {"cloud": "clouds", "series": "series", "text": "text"}
_HELD = {"detect": "boxes", "match": "captions", "segment": "masks"}


def subject_of(data: object, config: TrainConfig, asked: Mapping[str, Any]) -> str:
    """One of `SUBJECTS`. A setting that it would not read is an error."""
    path = Path(data).expanduser() if isinstance(data, str | PathLike) else None
    if path:
        require_data(path)
    if not config.task and _completes(path, config, asked):
        config = replace(config, task="complete")
    tabular = config.coords or config.task == "regress" or (config.model or "").lower() in QUERY_MODELS
    kind: Any = config.input.kind or (None if tabular else _kind(path, config, asked))
    if kind not in (None, "images"):
        subject = kind
        if config.task not in (None, "classify", "segment") or (kind, config.task) == ("text", "segment"):
            tasks = "classify" if kind == "text" else "classify or segment"
            raise ConfigError(f"The task on {SUBJECTS[kind]} is {tasks}, not {config.task}. Leave out --task.")
    elif config.target and config.task in ("classify", "segment") and not kind:
        raise ConfigError(
            "For labels in a table, name the series' column with --series.id, or the texts' with --text.columns."
        )
    elif not path or tabular or (not kind and (config.target or path.suffix.lower().startswith(".xls"))):
        subject = config.task or "regress"
    else:
        subject = config.task or _task_of_images(path, config, asked)
    if subject == "regress" and path and path.is_dir():
        raise ConfigError(
            f"{printable(path)} is a folder, but the settings are for a table. Give the table's file, or leave out "
            "whichever asks for one: --target, --coords, --task regress, or the model in --model or --init."
        )
    if subject in _SECTIONS.values():
        require_applicable(asked, None, subject)
    else:
        require_applicable(asked, subject, "table" if subject == "regress" else "images")
    if subject == "regress" and not (config.target and config.coords):
        raise ConfigError(
            "For a table, name the column to predict and those that say where or when: --target zinc --coords x,y. "
            "For labelled series add --series.id, and for texts --text.columns. A list of images must be CSV, and "
            "takes no --target: name its columns path and label."
        )
    if subject != "regress" and not path:
        raise ConfigError(f"For {SUBJECTS[subject]}, give the path of a folder or a file, not a {type(data).__name__}.")
    return subject


def _completes(path: Path | None, config: TrainConfig, asked: Mapping[str, Any]) -> bool:
    if config.target or config.coords or not path:
        return False
    if "complete" in asked:
        return True
    if (config.model or "").lower() in QUERY_MODELS:
        return bool(idx_sets(path)) or holds_images(path)
    return bool(config.init) and folder.read_config(model_folder(str(config.init)))["task"] == "complete"


def _kind(path: Path | None, config: TrainConfig, asked: Mapping[str, Any]) -> Any:
    """None for images and for a table of measurements."""
    if config.task in ("match", "detect", "complete") or config.unseen or config.text_encoder:
        return None
    found = item_kinds(path) if path else []
    named = [kind for section, kind in _SECTIONS.items() if any(x is not None for x in asked.get(section, {}).values())]
    if config.init and (saved := folder.read_config(model_folder(config.init)).get("kind")) and not found:
        named.append(saved)
    if model := ITEM_MODELS.get((config.model or "").lower()):
        named += model.kinds
    if path and path.is_dir() and holds_images(path):
        if found and not set(found) & set(named):
            raise ConfigError(
                f"{printable(path)} holds both images and {SUBJECTS[found[0]]}. "
                f"Choose with --input.kind images or --input.kind {found[0]}."
            )
        if not found:
            return None
    if agreed := [kind for kind in found if kind in named]:
        return agreed[0]
    if len(found) > 1:
        flags = " or ".join(f"--input.kind {kind}" for kind in found)
        raise ConfigError(
            f"{printable(path)} could hold {' or '.join(map(SUBJECTS.__getitem__, found))}. Choose with {flags}."
        )
    # These say how to read a table, whatever it looks like.
    if config.series.id or config.series.time or config.text.columns:
        return named[0]
    return next(iter(found + named), None)


def _task_of_images(path: Path, config: TrainConfig, asked: Mapping[str, Any]) -> str:
    if idx_sets(path) and not holds_images(path):
        raise ConfigError(
            f"{printable(path)} holds IDX files, which are read for completion alone. Add --task complete."
        )
    if config.unseen or "detect" in asked or (config.model or "").lower() in DETECTORS:
        return "detect"
    if config.text_encoder or "match" in asked:
        return "match" if has_captions(path) else "classify"
    tasks = image_tasks(path)
    if "segment" in asked and "segment" in tasks:
        return "segment"
    if len(tasks) > 1:
        raise ConfigError(
            f"{printable(path)} holds {'both ' * (len(tasks) == 2)}{' and '.join(_HELD[task] for task in tasks)}. "
            f"Choose with {' or '.join(f'--task {task}' for task in tasks)}."
        )
    return next(iter(tasks), "classify")
