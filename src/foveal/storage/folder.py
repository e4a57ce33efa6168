"""The model folder: all that prediction needs, in JSON and safetensors. `publishing` writes it."""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.models.base import Model
from foveal.registry import MODALITIES, TASKS
from foveal.storage import files

FORMAT_VERSION = 1

CONFIG, WEIGHTS, CONTEXT = "config.json", "model.safetensors", "context.safetensors"
METRICS, SCORES, SPLITS, REPORT = "metrics.jsonl", "scores.json", "splits.json", "report.html"
RESUME, LOGS, FOLDS, OUT_OF_FOLD = "resume.safetensors", "logs", "folds", "out_of_fold.csv"
MAX_CONFIG_BYTES = 2**26
BASELINE_OF = "baseline_of"  # In the config.json of a saved baseline: the model that it beat.
PRECISIONS = "precisions"  # In config.json: those below float32 that agreed with it on the validation inputs.
PUBLISHED = "published"  # The entry of config.json that marks a folder from `export --format folder`.
_IF_MEANT = f'If the change is meant, delete the line with "checksum" in {CONFIG}.'


def shapes(model: Model) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in model.state_dict().items()}


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def checksum(config: Mapping[str, Any], *left_out: str) -> str:
    """Of the contents, so that an editor or git may change the layout, the line ends and the encoding."""
    kept = json.loads(json.dumps({key: x for key, x in config.items() if key not in ("checksum", *left_out)}))
    return f"{zlib.crc32(json.dumps(kept, sort_keys=True).encode()):08x}"


def description_checksum(config: Mapping[str, Any]) -> str:
    """What the tensors record of their description. How the run was carried out is no part of it."""
    return checksum(config, "training")


def has_context(config: Mapping[str, Any]) -> bool:
    return config.get("task") in TASKS and bool(TASKS[config["task"]].has_context)


def identity(folder: Path) -> str | None:
    """Of the model in a folder, if any. It changes with the weights and with their description."""
    if not (folder / WEIGHTS).exists():
        return None
    with suppress(ModelError):
        if stamp := files.read_stamp(folder / WEIGHTS):
            return checksum(stamp._asdict())
    return "0" * 8


def staged(path: Path) -> Path:
    """Where a file waits for the weights that it goes with."""
    return path.with_name(f".{path.name}.next")


def is_half_replaced(folder: Path) -> bool:
    """Whether new weights are in place and their description is still staged, as a kill can leave them."""
    try:
        if not staged(folder / CONFIG).is_file() or not (stamp := files.read_stamp(folder / WEIGHTS)):
            return False
        if stamp.belongs_to != description_checksum(files.read_json(staged(folder / CONFIG), MAX_CONFIG_BYTES)):
            return False
    except ModelError:
        return False
    try:
        return stamp.belongs_to != description_checksum(files.read_json(folder / CONFIG, MAX_CONFIG_BYTES))
    except ModelError:
        return True


def current(folder: Path, name: str) -> Path:
    """The file of this name that goes with the weights."""
    waiting = staged(folder / name)
    return waiting if waiting.is_file() and waiting.stat().st_size and is_half_replaced(folder) else folder / name


def read_config(folder: Path) -> dict[str, Any]:
    """Also checks that nobody has edited it, or put another model's tensors beside it."""
    path = current(folder, CONFIG)
    if not path.exists():
        require_weights(folder)
        found = "has no config.json" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        raise ModelError(f"{folder} {found}. Give a folder that `foveal train` or `foveal import` wrote.")
    config = files.read_json(path, MAX_CONFIG_BYTES)
    require_known_format(path, config.get("format_version"))
    with files.reading(path):
        if "checksum" in config and config["checksum"] != checksum(config):
            raise ModelError(f"{path} was edited, for it does not match its checksum. Restore it. {_IF_MEANT}")
    for key, known, name in (("task", TASKS, config.get("task")), ("kind", MODALITIES, config.get("kind", "images"))):
        if name not in known:
            raise ModelError(
                f"{path} has the {key} {name!r:.40}, but this foveal knows {', '.join(known)}. Upgrade foveal, or "
                "register it first if it is your own."
            )
    for name in (WEIGHTS, CONTEXT) if "checksum" in config else ():
        if (file := current(folder, name)).exists():
            _require_matching(file, config)
    return config


def require_known_format(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise ModelError(f"{path} has no valid format_version, so it is not foveal's. Give a foveal model folder.")
    if version > FORMAT_VERSION:
        raise ModelError(f"{path} has format {version}, but this foveal reads up to {FORMAT_VERSION}. Upgrade foveal.")


def _require_matching(path: Path, config: Mapping[str, Any]) -> None:
    stamp = files.read_stamp(path)
    if not stamp or stamp.belongs_to != description_checksum(config):
        found = f"belongs to another model than {CONFIG} describes" if stamp else "was written by another program"
        raise ModelError(f"{path} {found}. Restore both files from one copy. {_IF_MEANT}")


def require_weights(folder: Path) -> None:
    if not (folder / WEIGHTS).exists() and (folder / RESUME).exists():
        raise ModelError(f"{folder} has no model yet: its first epoch has not ended. Wait, or train with --resume.")


def steps_saved(path: Path) -> int | None:
    """Without reading the weights. None if the file does not say."""
    with suppress(ModelError), files.reading(path):
        return json.loads(files.read_tensor(path, "json").numpy().tobytes())["progress"]["step"]
    return None
