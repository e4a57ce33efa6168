"""Finished runs side by side."""

import json
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
import torch

from foveal.errors import ConfigError, ModelError
from foveal.models.matcher import Matcher
from foveal.models.pretrained.adapted import empty_adapted
from foveal.models.segmenter import build_segmenter
from foveal.runs import files, folder
from foveal.runs.completing import saved as completers
from foveal.runs.costs import count_macs, count_parameters, latency, macs_of
from foveal.runs.finding.saved import read_detector
from foveal.runs.finding.search import one_search
from foveal.runs.items import saved as items
from foveal.runs.run import headline_split
from foveal.runs.saved import read_classifier
from foveal.runs.settings import what_is_learnt
from foveal.runs.tables import saved
from foveal.runs.timing import median_seconds
from foveal.tasks.complete import complete
from foveal.tasks.regress import Estimator

_ALWAYS_SHOWN = ("backbone", "init", "epochs", "minutes", "image_size")
_SCORES = {
    "classify": ("accuracy", "mean_recall"),
    "segment": ("miou", "accuracy"),
    "detect": ("seen_ap50", "unseen_ap50"),
    "complete": ("log_likelihood", "unseen_log_likelihood"),
    "regress": ("rmse", "coverage_90"),
    "match": ("mean_recall", "image_to_text_recall_at_10", "text_to_image_recall_at_10"),
}


def compare(runs: str | PathLike[str] | Iterable[str | PathLike[str]]) -> list[dict[str, Any]]:
    """One row for each group of runs that differ only in their seed, in the order given.

    Scores are means over the seeds, with their sample standard deviation (None for one run). A folder of runs
    stands for the runs in it.
    """
    groups: dict[str, list[tuple[Path, dict[str, Any], dict[str, Any]]]] = defaultdict(list)
    for path in _run_folders([runs] if isinstance(runs, str | PathLike) else runs):
        config = folder.read_config(path)
        if not (path / folder.SCORES).exists():
            cure = "Finish it with --resume." if (path / folder.RESUME).exists() else "Score it with `foveal eval`."
            raise ModelError(f"{path} is not a finished training run, so it has no scores to compare. {cure}")
        record = files.read_json(path / folder.SCORES)
        with files.reading(path / folder.SCORES):
            settings = what_is_learnt(config["training"])
            key = json.dumps([record["data"]["fingerprint"], {**settings, "seed": None}], sort_keys=True)
        groups[key].append((path, settings, record))

    firsts = [members[0][1] for members in groups.values()]
    if len(tasks := {settings["task"] for settings in firsts}) > 1:
        raise ConfigError(f"These runs have different tasks: {', '.join(sorted(tasks))}. Compare each kind apart.")
    differing = {key for a in firsts for key in a if any(a[key] != b.get(key) for b in firsts)} - {
        "seed",
        "model",
        "arch.img_size",
    }
    # Each method has a recipe of its own, which would bury the settings that tell two of its runs apart.
    differing = {key for key in differing if key in _ALWAYS_SHOWN or _differs_within_a_model(key, firsts)}
    return [_row(members, differing) for members in groups.values()]


def _differs_within_a_model(key: str, settings: list[dict[str, Any]]) -> bool:
    return any(a["model"] == b["model"] and a.get(key) != b.get(key) for a in settings for b in settings)


def _run_folders(runs: Iterable[str | PathLike[str]]) -> list[Path]:
    found: dict[Path, Path] = {}
    for path in (Path(run).expanduser() for run in runs):
        inside = [] if (path / folder.CONFIG).exists() else sorted(p.parent for p in path.glob(f"*/{folder.SCORES}"))
        for run in inside or [path]:
            found.setdefault(run.resolve(), run)  # A run named twice must not count as two seeds.
    return list(found.values())


def _row(members: list[tuple[Path, dict[str, Any], dict[str, Any]]], differing: set[str]) -> dict[str, Any]:
    path, settings, record = members[0]
    own = {"regress": _table_costs, "detect": _search_costs, "complete": _completion_costs}
    costs = own.get(settings["task"], _image_costs)
    model, macs, seconds = _item_costs(path, record["length"]) if "length" in record else costs(path)
    split = headline_split(record["scores"])
    row = {
        "model": settings["model"],
        "settings": {key: value for key, value in settings.items() if key in differing and value is not None},
        "runs": [str(member[0]) for member in members],
        "seeds": [member[1]["seed"] for member in members],
        "data": record["data"],
        "split": split,
    }
    for name in _SCORES[settings["task"]]:
        values = [member[2]["scores"][split][name] for member in members]
        values = [value for value in values if value is not None]  # There may be no unseen classes.
        row |= {name: fmean(values) if values else None, f"{name}_std": stdev(values) if len(values) > 1 else None}
    return row | {
        "epochs": fmean(member[2]["epochs"] for member in members),
        "parameters": count_parameters(model),
        "trained_parameters": count_parameters(model, trained=True),
        "macs": macs,
        "latency_ms": seconds * 1e3,
    }


def _image_costs(path: Path) -> tuple[torch.nn.Module, int, float]:
    config = folder.read_config(path)
    with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
        # Costs do not depend on the weights, so an adapter's backbone need not be at hand.
        model = empty_adapted(config["model"]).eval() if "backbone" in config["model"] else read_classifier(path).model
        size = model.in_chans, config["preprocessing"]["height"], config["preprocessing"]["width"]
        whole: torch.nn.Module = Matcher(model, **config["matcher"]) if config["task"] == "match" else model
        if config["task"] == "segment":
            model = whole = build_segmenter(model, config["segmenter"]).eval()  # type: ignore[assignment]
    return whole, count_macs(model, size), latency(model, size)


def _item_costs(path: Path, length: int) -> tuple[torch.nn.Module, int, float]:
    """Of one input of the typical length, or as much of one as the model reads at once."""
    found = items.read(path)
    model, options, length = found.model, found.coding.model_options, max(1, min(length, found.coding.span or length))
    if model.kind == "text":
        inputs = torch.zeros(1, *[2] * model.pair, length, dtype=torch.long)
    else:
        inputs = torch.rand(1, length, options["in_chans"], generator=torch.Generator())
    with torch.no_grad():
        seconds = median_seconds({"model": partial(model, inputs)}, seconds=0.3)["model"]
    return model, macs_of(partial(model, inputs)), seconds


def _search_costs(path: Path) -> tuple[torch.nn.Module, int, float]:
    """Of one square image, once the example is encoded."""
    model = read_detector(path)[0]
    search = one_search(model, model.image_size)
    with torch.no_grad():
        seconds = median_seconds({"search": search}, seconds=0.3)["search"]
    return model, macs_of(search), seconds  # torch's counter fails on a view of a parameter made without gradients.


def _completion_costs(path: Path) -> tuple[torch.nn.Module, int, float]:
    """Of a whole image, from the most pixels that training gave."""
    model, canvas, *_ = completers.read(path)
    image = torch.zeros(canvas.channels, canvas.height, canvas.width, dtype=torch.uint8)
    fill = partial(complete, model, canvas, image, torch.arange(canvas.pixels) * canvas.area // canvas.pixels)
    return model, macs_of(fill), median_seconds({"fill": fill}, seconds=0.3)["fill"]


def _table_costs(path: Path) -> tuple[torch.nn.Module, int, float]:
    """Of one query, once the context is built."""
    found = saved.read(path)
    ask = partial(Estimator(found.model, found.columns, found.context), found.context.take(np.arange(1)))
    return found.model, macs_of(ask), median_seconds({"query": ask}, seconds=0.3)["query"]
