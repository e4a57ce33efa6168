"""The model folder: all that prediction needs, in JSON and safetensors."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.data.preprocess import Preprocessing
from foveal.errors import ModelError
from foveal.models.base import Model
from foveal.models.classifier import Classifier
from foveal.runs import files
from foveal.runs.state import Progress

FORMAT_VERSION = 1

CONFIG, WEIGHTS = "config.json", "model.safetensors"
METRICS, SCORES, SPLITS, REPORT, RESUME = (
    "metrics.jsonl",
    "scores.json",
    "splits.json",
    "report.html",
    "resume.safetensors",
)
CONTEXT, LOGS = "context.safetensors", "logs"
_OURS = (RESUME, SCORES, CONFIG, WEIGHTS, METRICS, SPLITS, REPORT, CONTEXT)
_TASKS = "classify", "segment", "regress", "query", "match", "detect", "complete"


def shapes(model: Model) -> dict[str, torch.Size]:
    return {key: value.shape for key, value in model.state_dict().items()}


def require_vacant(folder: Path, cure: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise ModelError(f"{folder} is a file. Give --out a folder.")
    present = [name for name in _OURS if (folder / name).exists()]
    if RESUME in present or (CONFIG in present and WEIGHTS in present):
        raise ModelError(f"{folder} already holds a model. Choose another --out, or pass {cure}.")
    if present:
        raise ModelError(
            f"{folder} is not a model folder, and its {', '.join(present)} would be lost. Choose another --out."
        )


def clear(folder: Path, keep: Sequence[str] = ()) -> None:
    """Remove an earlier run's files, and nothing else."""
    for name in _OURS:
        if name not in keep:
            with files.writing(folder / name):
                (folder / name).unlink(missing_ok=True)


def write_weights(folder: Path, weights: Mapping[str, Tensor]) -> None:
    files.write_tensors(folder / WEIGHTS, weights)


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def finish(folder: Path, progress: Progress, epochs: float, **record: Any) -> None:
    length = {"epochs": epochs, "seconds": progress.seconds, "waited": progress.waited, "best_step": progress.best_step}
    files.write_json(folder / SCORES, length | record)
    (folder / RESUME).unlink()  # Last, since its absence marks the run as finished.


def write_config(
    folder: Path, model: Classifier, preprocessing: Preprocessing, classes: Sequence[str], **more: Any
) -> None:
    describe(folder, "classify", model, preprocessing=asdict(preprocessing), classes=classes, **more)


def describe(folder: Path, task: str, model: Model, **more: Any) -> None:
    files.write_json(
        folder / CONFIG, {"format_version": FORMAT_VERSION, "task": task, "model": model.describe(), **more}
    )


def read_config(folder: Path) -> dict[str, Any]:
    if not (folder / CONFIG).is_file():
        found = "has no config.json" if folder.is_dir() else "is not a folder" if folder.exists() else "does not exist"
        raise ModelError(f"{folder} {found}. Give a folder that `foveal train` or `foveal import` wrote.")
    config = files.read_json(folder / CONFIG)
    version = config.get("format_version")
    if not isinstance(version, int):
        raise ModelError(f"{folder / CONFIG} has no format_version, so it is not foveal's. Give a foveal model folder.")
    if version > FORMAT_VERSION or config.get("task") not in _TASKS:
        raise ModelError(
            f"{folder} has format {version} and the task {config.get('task')!r}, but this foveal reads up to format "
            f"{FORMAT_VERSION} and the tasks {', '.join(_TASKS)}. Upgrade foveal."
        )
    return config


def require_weights(folder: Path) -> None:
    if not (folder / WEIGHTS).exists() and (folder / RESUME).exists():
        raise ModelError(f"{folder} has no model yet: its first epoch has not ended. Wait, or train with --resume.")
