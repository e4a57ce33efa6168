"""Finished runs side by side."""

import json
from collections import defaultdict
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import torch

from foveal.bench.costs import macs_of
from foveal.bench.timing import median_seconds
from foveal.config import checked
from foveal.config.resolve import what_is_learnt
from foveal.errors import ConfigError, ModelError
from foveal.models.base import count_parameters
from foveal.models.pretrained.layers import merged
from foveal.registry import MODALITIES, TASKS
from foveal.storage import files, folder
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Metric, headline_split

_ALWAYS_SHOWN = ("backbone", "init", "epochs", "minutes", "image_size")


class _Finished(NamedTuple):
    path: Path
    settings: dict[str, Any]
    data: dict[str, Any]  # Its name and its fingerprint.
    split: str
    scores: dict[str, float | None]
    epochs: float
    length: int
    baseline_saved: bool


def compare(runs: str | PathLike[str] | Iterable[str | PathLike[str]]) -> list[dict[str, Any]]:
    """One row for each group of runs that differ only in their seed, in the order given.

    Scores are means over the seeds, with their sample standard deviation (None for one run). A folder of runs
    stands for the runs in it.
    """
    groups: dict[str, list[_Finished]] = defaultdict(list)
    for run in map(_read, _run_folders(runs)):
        groups[json.dumps([run.data["fingerprint"], run.split, run.settings | {"seed": None}], sort_keys=True)].append(
            run
        )

    firsts = [members[0].settings for members in groups.values()]
    if len(tasks := {settings["task"] for settings in firsts}) > 1:
        raise ConfigError(f"These runs have different tasks: {', '.join(sorted(tasks))}. Compare each kind apart.")
    if len({tuple(members[0].scores) for members in groups.values()}) > 1:
        raise ConfigError("Some of these runs give an input several labels, and some one. Compare each kind apart.")
    differing = {key for a in firsts for key in a if any(a[key] != b.get(key) for b in firsts)}
    differing -= {"seed", "model", "arch.img_size"}
    # Each method has a recipe of its own, which would bury the settings that tell two of its runs apart.
    differing = {key for key in differing if key in _ALWAYS_SHOWN or _differs_within_a_model(key, firsts)}
    return [_row(members, differing) for members in groups.values()]


def metrics_of(run: Path) -> tuple[Metric, ...]:
    """The scores by which it is compared."""
    task, record = TASKS[folder.read_config(run)["task"]], files.read_json(run / folder.SCORES)
    with files.reading(run / folder.SCORES):
        own = task.metric_of(record["scores"]["val"])
    return tuple(own if metric == task.metric else metric for metric in task.compared) or (own,)


def _differs_within_a_model(key: str, settings: list[dict[str, Any]]) -> bool:
    return any(a["model"] == b["model"] and a.get(key) != b.get(key) for a in settings for b in settings)


def _run_folders(runs: Any) -> list[Path]:
    found: dict[Path, Path] = {}
    given = list(runs) if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]
    if not all(isinstance(run, str | PathLike) for run in given):
        raise ConfigError("foveal.compare takes runs or their folders. Give what `train` returned, or its path.")
    for path in (Path(run).expanduser() for run in given):
        inside = [] if (path / folder.CONFIG).exists() else sorted(p.parent for p in path.glob(f"*/{folder.SCORES}"))
        for run in inside or [path]:
            found.setdefault(run.resolve(), run)  # A run named twice must not count as two seeds.
    return list(found.values())


def _read(path: Path) -> _Finished:
    config = folder.read_config(path)
    if not (path / folder.SCORES).exists():
        cure = "Finish it with --resume." if (path / folder.RESUME).exists() else "Score it with `foveal eval`."
        raise ModelError(f"{path} is not a finished training run, so it has no scores to compare. {cure}")
    with files.reading(path / folder.CONFIG):
        settings = what_is_learnt(config["training"]) | {"task": config["task"]}
        json.dumps(settings, allow_nan=False)  # NaN would differ from itself.
        settings |= {key: checked(settings[key], hint, key) for key, hint in (("model", str), ("seed", int))}
    record, metrics = files.read_json(path / folder.SCORES), metrics_of(path)
    with files.reading(path / folder.SCORES):
        data = record["data"] | {key: checked(record["data"][key], str, key) for key in ("name", "fingerprint")}
        split = headline_split(record["scores"])
        # One may be None, as where there are no unseen classes, or absent from an earlier version's scores.
        scores = {x.key: checked(dict(record["scores"][split]).get(x.key), float | None, x.key) for x in metrics}
        if all(x is None for x in scores.values()):
            raise KeyError(metrics[0].key)
        sized = MODALITIES[config.get("kind", "images")].variable_length
        length = checked(record["length"], int, "length") if sized else 0
        epochs = checked(record["epochs"], float, "epochs")
        return _Finished(path, settings, data, split, scores, epochs, length, bool(record.get("baseline_saved")))


def _row(members: list[_Finished], differing: set[str]) -> dict[str, Any]:
    first = members[0]
    row = {
        "model": first.settings["model"],
        "settings": {key: value for key, value in first.settings.items() if key in differing and value is not None},
        "runs": [str(run.path) for run in members],
        "seeds": [run.settings["seed"] for run in members],
        "data": first.data,
        "split": first.split,
        "baseline_saved": [run.baseline_saved for run in members],
    }
    for name in first.scores:
        values = [value for run in members if (value := run.scores[name]) is not None]
        row |= {name: fmean(values) if values else None, f"{name}_std": stdev(values) if len(values) > 1 else None}
    costs = costs_of(first.path, first.length)
    return row | {
        "epochs": fmean(run.epochs for run in members),
        "parameters": count_parameters(costs.model),
        "trained_parameters": count_parameters(costs.model, trained=True),
        "macs": costs.macs,
        "latency_ms": costs.seconds * 1e3,
    }


class Costs(NamedTuple):
    model: torch.nn.Module
    macs: int
    seconds: float


def costs_of(path: Path, length: int) -> Costs:
    """Of one input. `length` is that of a typical cloud, series or text."""
    saved = SavedFolder(path)
    modality = MODALITIES[saved.modality]
    task = TASKS[saved.task].on(modality).restore(saved, modality, blank=True)
    model, task.model = task.model, merged(task.model)  # Also with gradients, an adapter then adds no multiply-adds.
    use = task.inference(length)
    with torch.no_grad():
        seconds = median_seconds({"use": use}, seconds=0.3)["use"]
    # With gradients, since torch's counter fails on a view of a parameter that was made without them.
    return Costs(model, macs_of(use), seconds)
