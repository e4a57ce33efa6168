"""The model folder of clouds, series or texts."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foveal.config import TrainConfig, checked, from_dict
from foveal.data.sets.coding import CODINGS, CloudCoding, Coding, SeriesCoding, TextCoding
from foveal.errors import ConfigError, ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.items.build import build_item_model
from foveal.models.items.model import ItemModel
from foveal.runs import files, folder


class Saved(NamedTuple):
    model: ItemModel
    coding: Coding
    classes: list[str]
    settings: TrainConfig
    columns: dict[str, Any]  # Of the table that it was trained on.


def facts(saved: Saved) -> dict[str, Any]:
    """What config.json holds beside the task and the model."""
    more = {"preprocessing": asdict(saved.coding), "classes": saved.classes, "columns": saved.columns}
    return {"kind": saved.model.kind, **more, "training": asdict(saved.settings)}


def read(path: Path) -> Saved:
    """The model comes on the CPU, in evaluation mode."""
    config = folder.read_config(path)
    folder.require_weights(path)
    with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
        coding: Any = from_dict(CODINGS[config["kind"]], config["preprocessing"], "preprocessing.")
        classes: Sequence[str] = checked(config["classes"], tuple[str, ...], "classes")
        try:
            model = build_item_model(config["model"])
        except ConfigError as error:
            raise ModelError(f"Cannot build the model in {path / folder.CONFIG}. {error}") from error
        options = model.describe()["options"]
        if len(classes) != model.num_classes or any(options[key] != x for key, x in coding.model_options.items()):
            raise ValueError("its classes or preprocessing do not match its model")
        saved = Saved(
            model.eval(), coding, list(classes), from_dict(TrainConfig, config["training"]), dict(config["columns"])
        )
    load_weights(model, files.read_tensors(path / folder.WEIGHTS), path / folder.WEIGHTS)
    model.origin = saved[1:]
    return saved


def around(model: ItemModel, classes: Sequence[str] | None) -> Saved:
    """A model from Python with what it was loaded with, or else with inputs that reach it as they are."""
    options, names = model.describe()["options"], None if classes is None else [str(name) for name in classes]
    if model.origin:
        saved = Saved(model, *model.origin)
        return saved._replace(classes=names or saved.classes)
    coding: Coding
    if model.kind == "clouds":
        coding = CloudCoding(options["in_chans"] == 6)
    elif model.kind == "series":
        count = options["in_chans"]
        coding = SeriesCoding(
            tuple(map(str, range(count))), (0.0,) * count, (1.0,) * count, False, "previous", False, None, False
        )
    else:
        coding = TextCoding("bytes", (), options["length"], options["pair"])
    if any(options[key] != value for key, value in coding.model_options.items()):
        raise ConfigError(
            f"Files would give this model {coding.model_options}, which it does not take. Save its state_dict."
        )
    given = {"task": model.task, "input": {"kind": model.kind}, "text": {"length": options.get("length", 4096)}}
    columns = {"unit": "bytes"} if model.kind == "text" else {}
    return Saved(
        model, coding, names or list(map(str, range(model.num_classes))), from_dict(TrainConfig, given), columns
    )
