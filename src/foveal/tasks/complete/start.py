"""The settings and the model that a completion run starts with."""

import math
from dataclasses import replace
from statistics import median
from typing import Any

from torch import nn

from foveal.config import LEARNING_RATES, TrainConfig, from_dict, overlay, unknown_name
from foveal.data.dataset import Record
from foveal.data.job import TrainingJob
from foveal.data.modalities.images.bands import count_bands, fit_decoding, inherited_bands
from foveal.errors import ConfigError
from foveal.models.retreever import QUERY_MODELS, QueryModel, create_query_model
from foveal.tasks.complete.coding import MIN_PIXELS, PixelCoding

_NEARBY = {"embed_dim": 32, "encoder": "none", "depth": 2, "distance_bias": True}
_SMALL: dict[str, dict[str, Any]] = {
    "retreever": {**_NEARBY, "branching": 4, "aggregation": "mean"},
    "cross_attention": _NEARBY,
    "perceiver_io": {"embed_dim": 32, "depth": 2, "num_latents": 32},
}
_PAPER: dict[str, dict[str, Any]] = {"perceiver_io": {"num_latents": 9}}  # As many as the nodes that the tree reads.
_SIDE, _PIXELS, _BATCH, _STEPS = 32, 196, 16, 3000


def check_names(config: TrainConfig) -> None:
    if config.model and config.model.lower() not in QUERY_MODELS:
        raise ConfigError(unknown_name("model for completion", config.model, QUERY_MODELS))
    for key in config.arch.keys() & {"context_dim", "query_dim", "out_dim"}:
        raise ConfigError(f"arch.{key} is decided by the images. Leave it out.")


def begin(job: TrainingJob, images: list[Record], count: int, init: Any) -> tuple[TrainConfig, QueryModel, PixelCoding]:
    """`images` decide the size, and `count` of them are trained on. `init` is the task in --init."""
    config = _inherited(job, init) if init else job.config
    name, coding = (config.model or "retreever").lower(), _coding(config, images, init.coding if init else None)
    arch = (_PAPER if coding.plain else _SMALL).get(name, {}) | config.arch
    model = init.model if init else _new_model(name, arch | coding.model_options)
    size = min(count, config.batch_size or _BATCH)
    config = replace(
        config,
        model=name,
        image_size=(coding.height, coding.width),
        batch_size=size,
        epochs=None if config.minutes else config.epochs or max(1, round(_STEPS / -(-count // size))),
        lr=config.lr or LEARNING_RATES[config.optim.name] * (0.25 if coding.plain else 1) * (0.2 if init else 1),
        adapt=replace(config.adapt, fallback=job.asked.get("adapt", {}).get("fallback", not coding.plain)),
        input=replace(config.input, channels=_setting(coding)),
        bands=coding.decoding.bands or None,
        complete=replace(config.complete, pixels=coding.pixels),
    )
    return config, model, coding


def _new_model(name: str, options: dict[str, Any]) -> QueryModel:
    """It starts by answering mid-grey. From random answers it would learn to widen its deviations, not to be right."""
    model = create_query_model(name, options)
    nn.init.zeros_(model.head.fc2.weight)
    return model


def _inherited(job: TrainingJob, init: Any) -> TrainConfig:
    """The size and the pixels given may change. What the weights mean may not."""
    coding, spec = init.coding, init.model.describe()
    kept = {"model": spec["name"], "image_size": (coding.height, coding.width), "input.channels": _setting(coding)}
    kept |= {"complete.paper": coding.plain, "complete.least_std": coding.least_std, "complete.leaves": coding.leaves}
    kept |= {} if job.config.image_size else {"complete.pixels": coding.pixels}
    config = from_dict(TrainConfig, overlay(overlay({}, kept), job.asked))
    fixed = {
        "--model": str(config.model).lower() == spec["name"],
        "--arch": config.arch.items() <= spec["options"].items(),
        "--input.channels": config.input.channels == _setting(coding),
        "--complete.paper": config.complete.paper == coding.plain,
        "--complete.least-std": config.complete.least_std == coding.least_std,
    }
    if changed := [flag for flag, same in fixed.items() if not same]:
        raise ConfigError(f"The model in {config.init} was made otherwise. Leave out {' and '.join(changed)}.")
    return config


def _setting(coding: PixelCoding) -> Any:
    """The value of --input.channels, which chooses between grey and colour."""
    return coding.channels if coding.channels in (1, 3) else None


def _coding(config: TrainConfig, images: list[Record], before: PixelCoding | None) -> PixelCoding:
    typical = [round(median(record.stats[axis] for record in images)) for axis in range(2)]
    scale, earlier = min(1, _SIDE / math.sqrt(math.prod(typical))), before.decoding if before else None
    bands: Any = config.bands or inherited_bands(images, earlier)
    size: Any = config.image_size or tuple(max(MIN_PIXELS, round(side * scale)) for side in typical)
    height, width = (size, size) if isinstance(size, int) else size
    settings, channels = (
        config.complete,
        before.channels if before else config.input.channels or count_bands(images, bands),
    )
    pixels = settings.pixels or max(MIN_PIXELS, min(_PIXELS, height * width // 2))
    decoding = fit_decoding(images, channels, bands, earlier)
    return PixelCoding(height, width, channels, pixels, settings.least_std, settings.leaves, settings.paper, decoding)
