"""The settings and the model that a run on clouds, series or texts starts with."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import Any, Literal

from foveal.config import LEARNING_RATES, TrainConfig, checked, from_dict, overlay
from foveal.data.dataset import Dataset
from foveal.data.items import check_classes
from foveal.data.job import TrainingJob
from foveal.errors import ConfigError
from foveal.models.items.build import build_item_model
from foveal.models.items.model import ItemModel
from foveal.models.registry import create_model, item_entry
from foveal.storage import folder
from foveal.storage.restoring import SavedFolder
from foveal.text import printable

_FEWEST_EPOCHS, _MOST_EPOCHS = 3, 400
_DECIDED = {"num_classes": "the data", "in_chans": "the data", "vocab_size": "the data", "pair": "--text.columns"}
_DECIDED |= {"name": "--model", "length": "--text.length", "kind": "--input.kind", "task": "--task"}
_DECIDED |= {"pretrained": "--init"}
_NAMES = tuple[str, ...] | str | None
_COLUMNS = {
    "columns": _NAMES,
    "features": _NAMES,
    "codes": _NAMES,
    "unit": Literal["bytes", "symbols"] | None,
}  # Others are one name.


def check_names(job: TrainingJob, modality: str, tokenizer: str) -> None:
    config, init = job.config, job.init
    if config.model:
        item_entry(config.model, tokenizer)
    for key in config.arch.keys() & _DECIDED:
        raise ConfigError(f"arch.{key} is decided by {_DECIDED[key]}. Leave it out.")
    if init and init.modality != modality:
        raise ConfigError(f"--init holds a model of {init.modality}, and this run is on {modality}. Leave it out.")
    if init and config.model and config.model.lower() != (name := init.spec()["name"]).lower():
        raise ConfigError(f"--init holds {name}, not {config.model}. Leave out --model.")


def begin(
    job: TrainingJob, modality: Any, data: Dataset, classes: Sequence[str], head: str
) -> tuple[TrainConfig, Any, ItemModel]:
    items = [record.input for record in data.splits["train"]]
    check_classes(printable(data.source), len(classes))
    name = job.init.spec()["name"] if job.init else job.config.model or "bixt"
    settings = overlay(overlay({}, modality.recipes[head]), job.asked)
    config = from_dict(TrainConfig, overlay(settings, {"model": name, "task": head, "input.kind": modality.name}))
    config = replace(config, text=job.config.text)
    options: dict[str, Any] = config.arch | ({"head": config.segment.head} if config.segment.head else {})
    small = item_entry(name, modality.tokenizer).family
    if job.init:
        coding, _, _, old = restore(job.init, modality)
        coding = modality.carried_over(coding, data.meta, config)
        options |= {key: x for key, x in coding.model_options.items() if x != old.describe()["options"][key]}
        model = _inherited(old, config, options, len(classes), same_classes=job.init.names("classes") == list(classes))
    else:
        coding = modality.coding.fit(items, data.meta, config)
        if modality.tokens and head == "classify" and small:
            ratio = max(1, median(len(item.values) for item in items)) / modality.tokens
            options.setdefault("stride", min(16, 2 ** max(0, round(math.log2(ratio)))))
        if modality.tokenizer == "clouds" and coding.overlap:  # Sines of every height would cost more than the trunk.
            options.setdefault("tokenizer", "linear")
        decided: Any = {"kind": modality.tokenizer, "task": head, "num_classes": len(classes)}
        model = create_model(name, **decided, **coding.model_options, **options)

    spans = coding.span if coding.overlap else None
    samples = sum(math.ceil(len(item.values) / spans) for item in items) if spans else len(items)
    batch_size, steps = modality.schedule(items, head, modality.recipes[head].get("batch_size", 16))
    batch_size, counts = job.config.batch_size or batch_size, data.counts("train").values()
    epochs = round(steps * batch_size / samples)
    uneven = head == "classify" and max(counts) > 1.5 * min(counts)
    config = replace(
        config,
        epochs=None if config.minutes else config.epochs or max(_FEWEST_EPOCHS, min(_MOST_EPOCHS, epochs)),
        batch_size=min(batch_size, samples),
        lr=config.lr or LEARNING_RATES[config.optim.name] * ((1 if small else 0.25) * (0.2 if job.init else 1)),
        input=replace(config.input, balance=uneven if config.input.balance is None else config.input.balance),
        segment=replace(config.segment, head=model.describe()["options"]["head"] if head == "segment" else None),
    )
    return config, coding, model


def _inherited(old: ItemModel, config: TrainConfig, changes: dict[str, Any], classes: int, same_classes: bool) -> Any:
    if old.task != config.task:
        raise ConfigError(f"--init was trained to {old.task}, and this run is to {config.task}. Leave it out.")
    spec, weights = old.describe(), dict(old.own_state())
    model = build_item_model({**spec, "options": spec["options"] | changes, "num_classes": classes})
    if not same_classes:
        weights |= {key: x for key, x in model.own_state().items() if key.startswith("head.fc.")}
    if {key: x.shape for key, x in weights.items()} != folder.shapes(model):
        raise ConfigError(f"The weights in {config.init} do not fit the model with {changes}. Leave those out.")
    model.load_own_state(weights)
    return model


def resume(job: TrainingJob, modality: Any) -> tuple[TrainConfig, Any, ItemModel]:
    return job.config, from_dict(modality.coding, job.state["preprocessing"]), build_item_model(job.state["model"])


def restore(saved: SavedFolder, modality: Any) -> tuple[Any, TrainConfig, dict[str, Any], ItemModel]:
    spec, classes = saved.spec(), saved.names("classes")
    with saved.reading():
        coding: Any = from_dict(modality.coding, saved.config["preprocessing"], "preprocessing.")
        settings = from_dict(TrainConfig, saved.config["training"], "training.")
        columns = checked(saved.config["columns"], dict[str, Any], "columns")
        for role, name in columns.items():
            checked(name, _COLUMNS.get(role, str | None), f"columns.{role}")
        kinds = spec["kind"], settings.input.kind, spec["task"] == "segment"
        if kinds != (modality.tokenizer, modality.name, saved.task == "segment"):
            raise ValueError("its model and its settings are not of one kind and task")
        if coding.span is not None and coding.span < 2:
            raise ValueError("preprocessing.span must be at least 2")
    with saved.building():
        model = build_item_model(spec)
        options = model.describe()["options"]
        if len(classes) != model.num_classes or any(options[key] != x for key, x in coding.model_options.items()):
            raise ValueError("its classes or preprocessing do not match its model")
    saved.fill(model)
    return coding, replace(settings, task=saved.task), columns, model
