"""The model that a run starts with: new, on a backbone, from another run, or as it was when the run stopped."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foveal.config import TrainConfig, from_dict
from foveal.console import Console
from foveal.data.batches import window_size
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.data.modalities.images.survey import ImageFacts
from foveal.engine import baseline
from foveal.engine.job import Job
from foveal.errors import ConfigError, ModelError
from foveal.models.adapters import PROBE
from foveal.models.build import build
from foveal.models.classifier import Classifier
from foveal.models.pretrained.adapted import AdaptedModel, add_prompts, check_options
from foveal.models.pretrained.backbones import Backbone, load_backbone
from foveal.models.pretrained.hub import DEFAULT_BACKBONE
from foveal.models.registry import create_model, dense_options, find_model
from foveal.registry import ADAPTERS
from foveal.runs.choosing import recipes
from foveal.runs.images import plan
from foveal.runs.images.data import RunData
from foveal.runs.images.saved import Saved, read_classifier
from foveal.storage import folder
from foveal.storage.hub import model_folder


class Start(NamedTuple):
    config: TrainConfig  # With every choice made.
    model: Classifier
    preprocessing: Preprocessing
    new_head: bool = False
    new_prompts: bool = False
    earlier_probe: torch.nn.Linear | None = None  # The head of --init, if that is a probe of the same classes.


def init_folder(config: TrainConfig) -> Path:
    assert config.init
    return model_folder(config.init)


def read_init(config: TrainConfig) -> Saved | None:
    """Also checks the names, which should not wait for the data to be read."""
    name = config.model and config.model.lower()
    if name and name in ADAPTERS:
        check_options(name, config.arch)
    elif name and find_model(config.model or name) and config.backbone:
        raise ConfigError(
            f"{config.model} has no backbone. Leave out --backbone, or use one of: {', '.join(ADAPTERS)}."
        )
    init = read_classifier(init_folder(config), config.backbone) if config.init else None
    held = init.config["model"]["name"] if init else None
    probe = held in ADAPTERS and ADAPTERS[str(held)].frozen
    if held and name not in (None, held.lower(), *(ADAPTERS if probe else ())):
        raise ConfigError(f"--init holds {held}, not {config.model}. Leave out --model.")
    return init


def begin(asked: Mapping[str, Any], data: RunData, init: Saved | None, device: torch.device, console: Console) -> Start:
    samples = data.images.splits["train"]
    facts, given = [data.found.facts[sample.path] for sample in samples], from_dict(TrainConfig, asked)
    name, backbone = _method_after(init, given) if init else _first_method(facts, given, console)
    if name not in ADAPTERS and "adapt" in asked:
        raise ConfigError(f"The adapt settings are for a backbone, and {name} has none. Leave them out.")
    unused = [key for key in ("epochs", "minutes", "lr", "batch_size") if key in asked]
    if name in ADAPTERS and ADAPTERS[name].frozen and given.task not in ("match", "segment") and unused:
        console.say(f"Note: The linear probe is fitted exactly, so {' and '.join(unused)} will make no difference.")

    config = from_dict(TrainConfig, recipes.with_defaults(name, asked, backbone, len(data.classes)))
    if config.task == "segment" and not init:
        config = replace(config, arch=dense_options(name) | config.arch)
    config = plan.complete(config, samples, facts, init=init, backbone=backbone, device=device)
    preprocessing = plan.preprocessing_for(config, samples, plan.inherited(init, backbone))
    if backbone:
        window = window_size(preprocessing, config.augment.window, backbone.stride)
        config = ADAPTERS[name].with_window(config, window, backbone.stride)
    model = _new_model(config, data.classes, init, backbone)
    if isinstance(model, AdaptedModel):
        config = replace(config, backbone=model.describe()["backbone"]["name"])
        window = window_size(preprocessing, config.augment.window, model.stride)
        model.adapter.check_input(window or (preprocessing.height, preprocessing.width), model.stride)
    new = not init or backbone is not None
    if not init or init.classes != data.classes:
        return Start(config, model, preprocessing, True, new)
    old: Any = init.model
    probe = isinstance(old, AdaptedModel) and not old.adapter_size() and isinstance(old.fc_norm, torch.nn.Identity)
    fits = probe and old.global_pool == model.global_pool
    return Start(config, model, preprocessing, new, new, old.head if fits else None)


def _first_method(facts: list[ImageFacts], given: TrainConfig, console: Console) -> tuple[str, Backbone | None]:
    name = given.model or recipes.default_model(facts, given)
    if name.lower() not in ADAPTERS:
        return name, None
    _check_arch(name.lower(), given)
    console.say(f"Loading the backbone {given.backbone or DEFAULT_BACKBONE}.")
    try:
        backbone = load_backbone(given.backbone or DEFAULT_BACKBONE)
    except ModelError as error:
        raise ModelError(f"{error} `--model bixt` trains with no backbone.") from error
    return name.lower() if given.model or ADAPTERS[name].fits(backbone) else PROBE, backbone


def _method_after(init: Saved, given: TrainConfig) -> tuple[str, Backbone | None]:
    """A probe hands on only its backbone. If a run saved it as the baseline, the default is that run's method."""
    held, beaten = init.config["model"]["name"], init.config.get(baseline.REPLACES)
    beaten = beaten if beaten in ADAPTERS else None
    name = (given.model or beaten or held).lower()
    if isinstance(init.model, AdaptedModel) and (beaten or name != held):
        return name, init.model.backbone()
    return held, None


def _check_arch(name: str, given: TrainConfig) -> None:
    try:
        check_options(name, given.arch)
    except ConfigError as error:
        raise ConfigError(f"{error} {name} is the default for photos; --model names another.") from None


def _new_model(config: TrainConfig, classes: list[str], init: Saved | None, backbone: Backbone | None) -> Classifier:
    assert config.model is not None
    if backbone:
        return add_prompts(backbone, config.model, num_classes=len(classes), **config.arch)
    if init is None:
        return create_model(config.model, num_classes=len(classes), in_chans=config.input.channels, **config.arch)
    old = init.model
    assert config.image_size is not None
    old.set_input_size(config.image_size)
    spec = {**old.describe(), "options": {**old.describe()["options"], **config.arch}}
    if isinstance(old, AdaptedModel):
        model = build(spec, old.backbone())
    else:
        model = build({key: value for key, value in spec.items() if key != "global_pool"})
    if folder.shapes(old) != folder.shapes(model):
        raise ConfigError(f"The weights in {config.init} do not fit the model with {config.arch}. Leave out --arch.")
    model.load_own_state(old.own_state())
    if init.classes != classes:
        model.reset_classifier(len(classes))
    return model


def resume(job: Job, data: RunData, prefix: str = "") -> Start:
    config, state = job.config, job.state
    assert state
    job.require_same("images or labels", data.images.source, data.fingerprint("train", "val"))
    model = build(state.run["model"], config.backbone)
    model.load_own_state(folder.under(prefix, state.weights))
    return Start(config, model, from_dict(Preprocessing, state.run["preprocessing"]))
