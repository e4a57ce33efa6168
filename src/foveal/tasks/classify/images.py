"""A label for each image, which is shrunk whole unless tiles do clearly better."""

import math
from typing import Any

import torch

from foveal.config.training import flatten
from foveal.data.dataset import Dataset
from foveal.data.job import TrainingJob
from foveal.data.layouts.shards.dataset import ShardDataset
from foveal.data.modalities import Modality
from foveal.data.modalities.tiles import Tiles, typical_size
from foveal.errors import ConfigError
from foveal.models.tiles.classifier import TILE_MODELS
from foveal.tasks.classify import probe, scales
from foveal.tasks.classify.base import BaseClassification
from foveal.tasks.classify.tiled import TiledClassification

_LEAST_SHRINKING = 4  # Along a side. Below this, tiles are not tried.
# Whoever gives one of these has a model of whole images in mind.
_FOR_WHOLE_IMAGES = "arch.", "augment.", "adapt.", "input.fit"


class ImageClassification(BaseClassification):
    @classmethod
    def configure(cls, job: TrainingJob, modality: type[Modality]) -> TrainingJob:
        if not _asks_for_tiles(job):
            return super().configure(job, modality)
        if job.config.model and job.config.model.lower() not in TILE_MODELS:
            raise ConfigError(
                f"{job.config.model} reads whole images. For tiles leave out --model, or use one of: "
                f"{', '.join(TILE_MODELS)}."
            )
        if job.init and job.init.modality != "tiles":
            raise ConfigError(f"{job.init.path} does not read tiles. Leave out --init, or --scale and --model.")
        for key in _settings_for_whole_images(job):
            raise ConfigError(f"{key} is a setting for whole images, and this run reads tiles. Leave it out.")
        return job

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Any:
        if _asks_for_tiles(job):
            if isinstance(data, ShardDataset):
                raise ConfigError("Shards cannot be read in tiles. Unpack them, or leave out --scale and --model.")
            return TiledClassification.create(job, data, Tiles)
        task = super().create(job, data, modality)
        given = job.config.model or job.config.image_size or job.init or _settings_for_whole_images(job)
        if (
            given
            or job.resumed
            or isinstance(data, ShardDataset)
            or not task.adapting
            or task.model.trunk.layout == "none"
        ):
            return task
        frame, train = task.modality.preprocessing, task.splits["train"]
        shrunk = math.sqrt(frame.height * frame.width / math.prod(typical_size(train.records)))
        if shrunk * _LEAST_SHRINKING > 1 or not (
            trial := scales.Trial.of(job, data, task.modality, task.model.stride, shrunk)
        ):
            return task
        # The run needs these features in any case, so ordinary photos lose no time here.
        task.modality.cache(task.splits, job.console)
        linear = task.model.to(job.device).probe()
        task.probed = probe.extract(linear, {"train": train}, "Features for the linear probe", job.console)
        if trial.is_worthwhile(task.probed["train"]):
            with torch.random.fork_rng(devices=[]):
                if tiled := TiledClassification.after_trial(job, data, linear.backbone(), trial):
                    return tiled
            task.data = data.noting(
                f"Tiles did not clearly beat the shrunk image. {trial.in_words()} --scale reads them regardless."
            )
        return task


def _asks_for_tiles(job: TrainingJob) -> bool:
    name = (job.config.model or "").lower()
    return bool(
        job.config.scale or name in TILE_MODELS.keys() - {"bixt"} or (job.init and job.init.modality == "tiles")
    )


def _settings_for_whole_images(job: TrainingJob) -> list[str]:
    given = (key for key, value in flatten(job.asked) if value is not None and key != "adapt.fallback")
    return [] if job.resumed else [key for key in given if key.startswith(_FOR_WHOLE_IMAGES)]
