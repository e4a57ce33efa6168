"""The settings and the model that a run on clouds, series or texts starts with."""

import math
from collections.abc import Mapping
from dataclasses import asdict, replace
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from foveal.config import TrainConfig, from_dict, overlay
from foveal.data.modalities.items.coding import CODINGS, CloudCoding, Coding, SeriesCoding
from foveal.engine.evaluation import read_record
from foveal.engine.job import Job
from foveal.errors import ConfigError
from foveal.models.items.build import build_item_model
from foveal.models.items.model import ItemModel
from foveal.models.registry import create_model, item_entry
from foveal.runs.images import plan
from foveal.runs.images.start import init_folder
from foveal.runs.items import saved
from foveal.runs.items.data import ItemData
from foveal.storage import folder

_RECIPES: dict[tuple[Any, Any], dict[str, Any]] = {
    ("clouds", "classify"): {"batch_size": 16, "cloud.points": 256},
    ("clouds", "segment"): {"batch_size": 8, "cloud.points": 1024},
    ("series", "classify"): {"batch_size": 16, "augment.window": 0.75},
    ("series", "segment"): {"batch_size": 16, "policy.full_weight": 1.0},
    ("text", "classify"): {"batch_size": 32, "optim.smoothing": 0.0},
}
# Of a run whose length is left open. A few hundred series are soon learnt by heart.
_STEPS = {("series", "classify"): 400}
_USUAL_STEPS, _FEWEST_EPOCHS, _MOST_EPOCHS = 1500, 3, 400
_SHIFT = 0.5
_TOKENS = {"series": 32, "text": 64}  # A small model's stride brings a typical input to at most about this many.
_DECIDED = {"num_classes": "the data", "in_chans": "the data", "vocab_size": "the data", "pair": "--text.columns"}
_DECIDED |= {"name": "--model"}
_DECIDED |= {"length": "--text.length", "kind": "--input.kind", "task": "--task", "pretrained": "--init"}


class Start(NamedTuple):
    config: TrainConfig  # With every choice made.
    model: ItemModel
    coding: Coding


def read_init(config: TrainConfig) -> saved.Saved | None:
    """Also checks the names, which should not wait for the data to be read."""
    kind = str(config.input.kind)
    if config.model:
        item_entry(config.model, kind)
    for key in config.arch.keys() & _DECIDED:
        raise ConfigError(f"arch.{key} is decided by {_DECIDED[key]}. Leave it out.")
    if not config.init:
        return None
    if (held := folder.read_config(init_folder(config)).get("kind", "images or tables")) != kind:
        raise ConfigError(f"--init holds a model of {held}, and this run is on {kind}. Leave it out.")
    init = saved.read(init_folder(config))
    if config.model and config.model.lower() != (name := init.model.describe()["name"]).lower():
        raise ConfigError(f"--init holds {name}, not {config.model}. Leave out --model.")
    return init


def with_defaults(asked: Mapping[str, Any], kind: Any, task: Any, init: saved.Saved | None) -> TrainConfig:
    name = init.model.describe()["name"] if init else asked.get("model") or "bixt"
    return from_dict(
        TrainConfig,
        overlay(overlay(overlay({}, _RECIPES[kind, task]), asked), {"model": name, "task": task, "input.kind": kind}),
    )


def begin(config: TrainConfig, data: ItemData, init: saved.Saved | None) -> Start:
    assert config.model
    assert config.batch_size
    kind, classes = data.items.kind, list(data.counts)
    coding = init.coding if init else CODINGS[kind].fit(data.items, config)
    model = _inherited(config, classes, init) if init else _new(config, data, coding)
    options = model.describe()["options"]
    if isinstance(coding, CloudCoding) and options["grouping"] != "none":
        coding = replace(coding, span=config.cloud.points)

    train, counts = data.items.splits["train"], data.counts.values()
    samples = (
        sum(math.ceil(len(x.values) / coding.span) for x in train) if coding.overlap and coding.span else len(train)
    )
    steps = _STEPS.get((kind, str(config.task)), _USUAL_STEPS)
    epochs = max(_FEWEST_EPOCHS, min(_MOST_EPOCHS, round(steps * config.batch_size / samples)))
    share = (1 if item_entry(config.model, kind).family else 0.25) * (0.2 if init else 1)
    uneven = not data.each and max(counts) > 1.5 * min(counts)
    config = replace(
        config,
        epochs=None if config.minutes else config.epochs or epochs,
        batch_size=min(config.batch_size, samples),
        lr=config.lr or plan.RATES[config.optim.name] * share,
        input=replace(config.input, balance=uneven if config.input.balance is None else config.input.balance),
        segment=replace(config.segment, head=options["head"] if data.each else None),
    )
    if isinstance(coding, SeriesCoding) and config.series.shift is None:
        config = replace(config, series=replace(config.series, shift=_shift(data, coding, config)))
    return Start(config, model, coding)


def _shift(data: ItemData, coding: SeriesCoding, config: TrainConfig) -> float:
    """Levels are what a model most easily learns by heart. Series that were centred have none, and shifts only hurt."""
    if data.each or config.series.normalise != "data":
        return 0.0
    train = data.items.splits["train"]
    coded = coding.code(train[:: max(1, len(train) // 200)], data.items.channels)
    levels = np.array([series.values[:, : len(coding.channels)].mean(0) for series in coded])
    return _SHIFT if levels.std(0).max() > _SHIFT / 5 else 0.0


def _new(config: TrainConfig, data: ItemData, coding: Coding) -> ItemModel:
    kind, name, options = data.items.kind, str(config.model), dict(config.arch)
    if config.segment.head:
        options["head"] = config.segment.head
    if kind in _TOKENS and not data.each and item_entry(name, kind).family:
        typical = median(len(item.values) for item in data.items.splits["train"])
        options.setdefault("stride", min(16, 2 ** max(0, round(math.log2(max(1, typical) / _TOKENS[kind])))))
    task: Any = config.task
    return create_model(name, kind=kind, task=task, num_classes=len(data.counts), **coding.model_options, **options)


def _inherited(config: TrainConfig, classes: list[str], init: saved.Saved) -> ItemModel:
    old, spec = init.model, init.model.describe()
    if old.task != config.task:
        raise ConfigError(f"--init was trained to {old.task}, and this run is to {config.task}. Leave it out.")
    changes = config.arch | ({"head": config.segment.head} if config.segment.head else {})
    model = build_item_model({**spec, "options": spec["options"] | changes, "num_classes": len(classes)})
    weights = dict(old.own_state())
    if init.classes != classes:
        weights |= {key: x for key, x in model.own_state().items() if key.startswith("head.fc.")}
    if {key: x.shape for key, x in weights.items()} != folder.shapes(model):
        raise ConfigError(f"The weights in {config.init} do not fit the model with {changes}. Leave those out.")
    model.load_own_state(weights)
    return model


def notes_on_init(config: TrainConfig, data: ItemData, coding: Coding) -> list[str]:
    trained, notes = (
        set(read_record(init_folder(config))["train"]),
        coding.doubts(data.items.splits["train"], data.items.channels),
    )
    for split, items in list(data.items.splits.items())[1:]:
        if seen := sum(data.digests(item) in trained for item in items):
            notes.append(
                f"--init was trained on {seen:,} of the {len(items):,} in the {split} split, which flatters its score."
            )
    return notes


def resume(job: Job, data: ItemData) -> Start:
    assert job.state
    run = job.state.run
    job.require_same("inputs or labels", data.items.source, data.fingerprint("train", "val"))
    model = build_item_model(run["model"])
    model.load_own_state(job.state.weights)
    return Start(job.config, model, from_dict(CODINGS[data.items.kind], run["preprocessing"]))  # type: ignore[arg-type]


def record(first: Start, data: ItemData) -> dict[str, Any]:
    """What `resume` reads."""
    run = {"model": first.model.describe(), "preprocessing": asdict(first.coding)}
    return run | {"data": data.fingerprint("train", "val")}
