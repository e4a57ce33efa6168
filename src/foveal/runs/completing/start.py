"""The settings and the model that a completion run starts with."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from foveal.config import TrainConfig, from_dict, overlay, unknown_name
from foveal.data.layouts.galleries.gallery import Gallery
from foveal.data.modalities.images.canvas import FEWEST, Canvas
from foveal.engine.job import Job
from foveal.errors import ConfigError
from foveal.models.retreever import QUERY_MODELS, QueryModel, create_query_model
from foveal.runs.completing import saved
from foveal.runs.completing.data import CompletionData
from foveal.runs.images import plan
from foveal.runs.images.start import init_folder

_NEARBY = {"embed_dim": 32, "encoder": "none", "depth": 2, "distance_bias": True}
_SMALL: dict[str, dict[str, Any]] = {
    "retreever": {**_NEARBY, "branching": 4, "aggregation": "mean"},
    "cross_attention": _NEARBY,
    "perceiver_io": {"embed_dim": 32, "depth": 2, "num_latents": 32},
}
_PAPER: dict[str, dict[str, Any]] = {"perceiver_io": {"num_latents": 9}}  # As many as the nodes that the tree reads.
_SIDE, _PIXELS, _BATCH, _STEPS = 32, 196, 16, 3000


class Start(NamedTuple):
    config: TrainConfig  # With every choice made.
    model: QueryModel
    canvas: Canvas


def read_init(job: Job) -> saved.SavedCompleter | None:
    """Also checks the names, which should not wait for the data to be read."""
    config = job.config
    if config.model and config.model.lower() not in QUERY_MODELS:
        raise ConfigError(unknown_name("model for completion", config.model, QUERY_MODELS))
    for key in config.arch.keys() & {"context_dim", "query_dim", "out_dim"}:
        raise ConfigError(f"arch.{key} is decided by the images. Leave it out.")
    return saved.read(init_folder(config)) if config.init else None


def begin(job: Job, data: CompletionData, init: saved.SavedCompleter | None) -> Start:
    config = _inherited(job, init) if init else job.config
    name, canvas = (config.model or "retreever").lower(), _canvas(config, data.seen)
    arch = (_PAPER if canvas.plain else _SMALL).get(name, {}) | config.arch
    model = init.model if init else _new_model(name, arch | canvas.model_options)
    count = len(data.seen.splits["train"])
    size = min(count, config.batch_size or _BATCH)
    config = replace(
        config,
        task="complete",
        model=name,
        image_size=(canvas.height, canvas.width),
        batch_size=size,
        epochs=None if config.minutes else config.epochs or max(1, round(_STEPS / -(-count // size))),
        lr=config.lr or plan.RATES[config.optim.name] * (0.25 if canvas.plain else 1) * (0.2 if init else 1),
        input=replace(config.input, channels=canvas.channels),
        complete=replace(config.complete, pixels=canvas.pixels),
    )
    return Start(config, model, canvas)


def resume(job: Job, data: CompletionData) -> Start:
    assert job.state
    run = job.state.run
    job.require_same("images", data.whole.source, data.fingerprint("train", "val"))
    return Start(job.config, create_query_model(**run["model"]), from_dict(Canvas, run["canvas"]))


def _new_model(name: str, options: dict[str, Any]) -> QueryModel:
    """It starts by answering mid-grey. From random answers it would learn to widen its deviations, not to be right."""
    model = create_query_model(name, options)
    nn.init.zeros_(model.head.fc2.weight)
    return model


def _inherited(job: Job, init: saved.SavedCompleter) -> TrainConfig:
    """The size and the pixels given may change. What the weights mean may not."""
    canvas, spec = init.canvas, init.model.describe()
    kept = {"model": spec["name"], "image_size": (canvas.height, canvas.width), "input.channels": canvas.channels}
    kept |= {"complete.paper": canvas.plain, "complete.least_std": canvas.least_std, "complete.leaves": canvas.leaves}
    kept |= {} if job.config.image_size else {"complete.pixels": canvas.pixels}
    config = from_dict(TrainConfig, overlay(overlay({}, kept), job.asked))
    fixed = {
        "--model": str(config.model).lower() == spec["name"],
        "--arch": config.arch.items() <= spec["options"].items(),
        "--input.channels": config.input.channels == canvas.channels,
        "--complete.paper": config.complete.paper == canvas.plain,
        "--complete.least-std": config.complete.least_std == canvas.least_std,
    }
    if changed := [flag for flag, same in fixed.items() if not same]:
        raise ConfigError(f"The model in {config.init} was made otherwise. Leave out {' and '.join(changed)}.")
    return config


def _canvas(config: TrainConfig, images: Gallery) -> Canvas:
    scale = min(1, _SIDE / math.sqrt(math.prod(images.size)))
    size: Any = config.image_size or tuple(max(FEWEST, round(side * scale)) for side in images.size)
    height, width = (size, size) if isinstance(size, int) else size
    settings, channels = config.complete, config.input.channels or (1 if images.grey else 3)
    pixels = settings.pixels or max(FEWEST, min(_PIXELS, height * width // 2))
    return Canvas(height, width, channels, pixels, settings.least_std, settings.leaves, settings.paper)  # type: ignore[arg-type]
