"""The model that a run starts with: new, on a backbone, from another run, or as it was when the run stopped."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from foveal.config import TrainConfig, from_dict, overlay
from foveal.console import Console
from foveal.data.dataset import Dataset, Record
from foveal.data.job import TrainingJob
from foveal.data.layouts.shards.dataset import ShardDataset
from foveal.data.modalities.images import defaults
from foveal.data.modalities.images.bands import check_images, has_deep_pixels
from foveal.data.modalities.images.batches import window_size
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError, ModelError
from foveal.models.adapters import PROBE, needs_backbone
from foveal.models.build import build
from foveal.models.classifier import Classifier, sides
from foveal.models.pretrained.adapted import AdaptedModel, add_prompts, check_options, empty_adapted
from foveal.models.pretrained.backbones import Backbone, Source, load_backbone, reopen_backbone
from foveal.models.pretrained.hub import DEFAULT_BACKBONE
from foveal.models.registry import create_model, dense_options, find_model
from foveal.registry import ADAPTERS, TASKS
from foveal.storage import folder
from foveal.storage.restoring import SavedFolder, require_local

_STREAMED_PAIRS, _STREAMED_EPOCHS = 100_000, 30  # Pairs that stream pass through a frozen backbone in every epoch.


def check_names(job: TrainingJob) -> None:
    config = job.config
    name = config.model and config.model.lower()
    if name and name in ADAPTERS:
        check_options(name, config.arch)
    elif name and find_model(config.model or name) and config.backbone:
        raise ConfigError(
            f"{config.model} has no backbone. Leave out --backbone, or use one of: {', '.join(ADAPTERS)}."
        )
    held = _tower_spec(job.init)["name"] if job.init else None
    probe = held in ADAPTERS and ADAPTERS[str(held)].frozen
    if held and name not in (None, held.lower(), *(ADAPTERS if probe else ())):
        raise ConfigError(f"--init holds {held}, not {config.model}. Leave out --model.")


def begin(job: TrainingJob, data: Dataset, classes: Sequence[str], head: str) -> tuple[Any, ...]:
    """The settings, the preprocessing, the model, and the rest of a `Start`."""
    asked, console, records = overlay(job.asked, {"task": head}), job.console, data.splits["train"]
    given = from_dict(TrainConfig, asked)
    old, before = restore(job.init, given.backbone) if job.init else (None, None)
    name, backbone = _method_after(job.init, old, given) if job.init else _first_method(records, given, console)
    frozen = name in ADAPTERS and ADAPTERS[name].frozen
    if isinstance(data, ShardDataset):
        records, asked = data.repeated_subset(), overlay({"input": {"balance": False}}, asked)
        if head == "match" and frozen and not data.in_memory:
            asked = overlay(
                {"epochs": max(1, min(_STREAMED_EPOCHS, round(_STREAMED_PAIRS / data.stream.count)))}, asked
            )
    if name not in ADAPTERS and (needless := asked.get("adapt", {}).keys() - {"fallback"}):
        raise ConfigError(
            f"The adapt settings are for a backbone, and {name} has none. Leave out adapt.{min(needless)}."
        )
    unused = [key for key in ("epochs", "minutes", "lr", "batch_size") if key in asked]
    if frozen and head == "classify" and unused and job.config.model == given.model:  # Not if the time chose it.
        console.say(f"Note: The linear probe is fitted exactly, so {' and '.join(unused)} will make no difference.")

    if has_deep_pixels(records):  # Their brightness is a measurement.
        asked = overlay({"augment": {"jitter": 0.0}}, asked)
    config = from_dict(TrainConfig, defaults.with_defaults(name, asked, backbone, len(classes)))
    if head == "segment" and not old:
        config = replace(config, arch=dense_options(name) | config.arch)
    config = defaults.complete(config, records, init=before, backbone=backbone, device=job.device)
    preprocessing = defaults.preprocessing_for(config, records, before, backbone)
    for note in check_images(data.records, preprocessing.decoding, preprocessing.channels):
        console.say(f"Note: {note}")
    if backbone:
        window = window_size(preprocessing, config.augment.window, backbone.stride)
        config = ADAPTERS[name].with_window(config, window, backbone.stride)
    model = _new_model(config, classes, old, backbone, preprocessing.channels)
    if isinstance(model, AdaptedModel):
        config = replace(config, backbone=model.describe()["backbone"]["name"])
        window = window_size(preprocessing, config.augment.window, model.stride)
        model.adapter.check_input(window or (preprocessing.height, preprocessing.width), model.stride)
    new = not old or backbone is not None
    if not old or old.pretrained_cfg["label_names"] != list(classes):
        return config, preprocessing, model, True, new
    probe = isinstance(old, AdaptedModel) and not old.adapter_size() and isinstance(old.fc_norm, torch.nn.Identity)
    fits = probe and (old.global_pool, old.embed_dim) == (model.global_pool, model.embed_dim)
    return config, preprocessing, model, new, new, old.head if fits else None


def _first_method(records: list[Record], given: TrainConfig, console: Console) -> tuple[str, Backbone | None]:
    name = given.model or defaults.default_model(records, given)
    if name.lower() not in ADAPTERS:
        return name, None
    _check_arch(name.lower(), given)
    console.say(f"Loading the backbone {given.backbone or DEFAULT_BACKBONE}.")
    try:
        backbone = load_backbone(given.backbone or DEFAULT_BACKBONE)
    except ModelError as error:
        raise ModelError(f"{error} `--model bixt` trains with no backbone.") from error
    return name.lower() if given.model or ADAPTERS[name].fits(backbone) else PROBE, backbone


def _method_after(init: SavedFolder, old: Any, given: TrainConfig) -> tuple[str, Backbone | None]:
    """A probe hands on only its backbone. If a run saved it as the baseline, the default is that run's method."""
    held, beaten = init.config["model"]["name"], init.config.get(folder.BASELINE_OF)
    beaten = beaten if beaten in ADAPTERS else None
    name = (given.model or beaten or held).lower()
    if isinstance(old, AdaptedModel) and (beaten or name != held):
        return name, old.backbone()
    return held, None


def _check_arch(name: str, given: TrainConfig) -> None:
    try:
        check_options(name, given.arch)
    except ConfigError as error:
        raise ConfigError(f"{error} {name} is the default for photos; --model names another.") from None


def _new_model(
    config: TrainConfig, classes: Sequence[str], old: Any, backbone: Backbone | None, channels: int
) -> Classifier:
    assert config.model is not None
    if backbone:
        return add_prompts(backbone, config.model, num_classes=len(classes), in_chans=channels, **config.arch)
    if old is None:
        return create_model(config.model, num_classes=len(classes), in_chans=channels, **config.arch)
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
    if old.pretrained_cfg["label_names"] != list(classes):
        model.reset_classifier(len(classes))
    return model


def resume(job: TrainingJob) -> tuple[Any, ...]:
    state = job.state
    return job.config, Preprocessing.restored(state["preprocessing"]), build(state["model"], job.config.backbone)


def _tower_spec(saved: SavedFolder) -> dict[str, Any]:
    if saved.modality not in ("images", "tiles") or "preprocessing" not in saved.config:
        held = saved.task if saved.modality in ("images", "table", "tensors") else saved.modality
        raise ModelError(f"{saved.path} holds {held!r}, not an image classifier. Give another folder.")
    return saved.spec()


def restore(saved: SavedFolder, backbone: Source | None = None, *, blank: bool = False) -> tuple[Any, Preprocessing]:
    """On the CPU, in evaluation mode. Of a matcher, a segmenter or a model of tiles, the model is the image tower.

    A `blank` model has any frozen backbone's shape but not its weights, so that need not be at hand.
    """
    spec, towered = _tower_spec(saved), TASKS[saved.task].head != "classify" or saved.modality == "tiles"
    classes = [] if towered else saved.names("classes")
    with saved.reading():
        preprocessing = Preprocessing.restored(saved.config["preprocessing"])
        sides((preprocessing.height, preprocessing.width))
    blank = blank and needs_backbone(spec)
    with saved.opening():
        backbone = None if blank else backbone_of(spec, backbone)
    with saved.opening() if blank else saved.building():
        model: Any = empty_adapted(spec) if blank else build(spec, backbone)
        if (len(classes), preprocessing.channels) != (model.num_classes, model.in_chans):
            raise ValueError("its classes or channels do not match its model")
        if blank and model.stride > min(preprocessing.height, preprocessing.width):
            raise ValueError("its backbone does not match its preprocessing")
    saved.fill(model, "tower." if towered else "")
    model.pretrained_cfg.update(preprocessing.for_timm(), label_names=classes)
    return model, preprocessing


def backbone_of(spec: Mapping[str, Any], source: Source | None) -> Source | None:
    """An adapter's backbone, opened."""
    if not needs_backbone(spec):
        return source
    if source is None:
        require_local(spec["backbone"]["name"], "--backbone")
    return reopen_backbone(spec["backbone"], source)
