"""The model folder of clouds, series or texts."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

from foveal.config import TrainConfig, checked, from_dict
from foveal.data.modalities.items.coding import CODINGS, CloudCoding, Coding, SeriesCoding, TextCoding
from foveal.errors import ConfigError, ModelError
from foveal.models.items.build import build_item_model
from foveal.models.items.model import ItemModel
from foveal.storage.restoring import SavedFolder

_NAMES = tuple[str, ...] | str | None
_COLUMNS = {"columns": _NAMES, "features": _NAMES, "unit": Literal["bytes", "symbols"] | None}  # Others are one name.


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
    found = SavedFolder(path)
    if (kind := found.holds) not in CODINGS:
        raise ModelError(f"{path} holds {kind!r}, not a model of clouds, series or texts. Give another folder.")
    config, spec, classes = found.config, found.spec(), found.names("classes")
    with found.reading():
        coding: Any = from_dict(CODINGS[kind], config["preprocessing"], "preprocessing.")
        settings = from_dict(TrainConfig, config["training"], "training.")
        columns = checked(config["columns"], dict[str, Any], "columns")
        for role, name in columns.items():
            checked(name, _COLUMNS.get(role, str | None), f"columns.{role}")
        if {spec["kind"], settings.input.kind} != {kind} or spec["task"] != config["task"]:
            raise ValueError("its model and its settings are not of one kind and task")
        if coding.span is not None and coding.span < 2:
            raise ValueError("preprocessing.span must be at least 2")
    with found.building():
        model = build_item_model(spec)
        options = model.describe()["options"]
        if len(classes) != model.num_classes or any(options[key] != x for key, x in coding.model_options.items()):
            raise ValueError("its classes or preprocessing do not match its model")
    found.fill(model)
    if isinstance(coding, TextCoding):  # Files are cut and coded as the model reads them.
        settings = replace(settings, text=replace(settings.text, unit=coding.unit, length=coding.length))
    saved = Saved(model, coding, classes, settings, columns)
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
