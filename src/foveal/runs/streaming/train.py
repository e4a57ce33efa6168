"""Training on shards."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from foveal.config import TrainConfig, overlay
from foveal.config.resolve import require_applicable
from foveal.data.layouts.shards.streams import Fetcher
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import ConfigError
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.retreever import QUERY_MODELS
from foveal.parallel import world
from foveal.runs.classifying.train import train_classifier
from foveal.runs.matching.train import train_matcher
from foveal.runs.streaming.reading import Look, look_at, read_shards

_LINEAR_PAIRS, _LINEAR_EPOCHS = 100_000, 30  # Pairs that stream pass through the backbone in every epoch.


def train_on_shards(job: Job) -> Run:
    config = job.config
    _require_streamable(config)
    look = look_at(job.data, config, _task_asked(config, job.asked), job.console)
    require_applicable(job.asked, look.labels.task, "images")
    if job.state and len(places := job.state.run.get("stream", {}).get("places", ())) not in (0, world.current().size):
        job.console.say(
            f"Note: The run had another number of processes ({len(places)}), so a new pass over the shards begins."
        )
    trainer = train_matcher if look.labels.task == "match" else train_classifier
    with closing(Fetcher()) as fetcher:
        own = replace(job, asked=overlay(_defaults(look, config), job.asked))
        return trainer(own, lambda: read_shards(look, config, fetcher, job.console))


def _require_streamable(config: TrainConfig) -> None:
    if config.task not in (None, "classify", "match") or config.input.kind not in (None, "images"):
        flag = "--task" if config.input.kind in (None, "images") else "--input.kind"
        raise ConfigError(f"Shards are read as images with classes or captions. Leave out {flag}, or unpack them.")
    if (config.model or "").lower() in (*QUERY_MODELS, *DETECTORS):
        raise ConfigError(f"{config.model} does not classify or match images, as shards need. Choose another --model.")
    if config.input.balance:
        raise ConfigError(
            "A stream cannot draw every class equally often. Leave out --input.balance, or unpack the shards."
        )
    if config.input.train_on_val:
        raise ConfigError("Validation shards cannot be trained on. Leave out --input.train-on-val.")


def _task_asked(config: TrainConfig, asked: Mapping[str, Any]) -> str | None:
    return config.task or ("match" if config.text_encoder or "match" in asked else None)


def _defaults(look: Look, config: TrainConfig) -> dict[str, Any]:
    defaults: dict[str, Any] = {"input": {"balance": False}}
    if look.labels.task == "match" and (config.model or "linear").lower() == "linear" and not look.whole:
        defaults["epochs"] = max(1, min(_LINEAR_EPOCHS, round(_LINEAR_PAIRS / look.total)))
    return defaults
