"""A label for each image, by a small backbone on the shrunk image, unless tiles or a larger backbone do better."""

import math
from typing import Any

import torch

from foveal.config.training import flatten
from foveal.data.dataset import Dataset
from foveal.data.job import TrainingJob
from foveal.data.layouts.shards.dataset import ShardDataset
from foveal.data.modalities import Modality
from foveal.data.modalities.images.defaults import default_model
from foveal.data.modalities.tiles import Tiles, typical_size
from foveal.errors import ConfigError, ModelError
from foveal.models.tiles.classifier import TILE_MODELS
from foveal.models.tiles.probe import fit_pooled
from foveal.parallel import world
from foveal.registry import ADAPTERS
from foveal.tasks.classify import metrics, probe, recipe, scales
from foveal.tasks.classify.base import BaseClassification
from foveal.tasks.classify.calibration import fit_calibration
from foveal.tasks.classify.tiled import TiledClassification

_LEAST_SHRINKING = 4  # Along a side. Below this, tiles are not tried.
_FEWEST, _SHOTS = 160, 5  # The images on which backbones are compared: in all, or for each class if that is more.
_PERFECT = 0.06  # A loss that leaves a larger backbone nothing to gain.
_TRAINED = 0.9, 0.03  # The factor and the amount by which training is expected to lower the small one's.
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
        is_open = recipe.is_open(job) and not isinstance(data, ShardDataset)
        is_open = is_open and default_model(data.splits["train"], job.config) in ADAPTERS
        task = super().create(recipe.small(job, data) if is_open else job, data, modality)
        return task._tiled_if_better(job) or (is_open and task._larger_if_better(job)) or task

    def _probed(self) -> probe.Features:
        """The run needs these features in any case, so a trial that fails loses no time here."""
        if not self.probed:
            self.modality.cache(self.splits, self.job.console)
            linear, sets = self.model.to(self.job.device).probe(), {"train": self.splits["train"]}
            self.probed = probe.extract(linear, sets, "Features for the linear probe", self.job.console)
        return self.probed["train"]

    def _tiled_if_better(self, job: TrainingJob) -> TiledClassification | None:
        given = job.config.model or job.config.image_size or job.init or _settings_for_whole_images(job)
        if given or job.resumed or isinstance(self.data, ShardDataset) or not self.adapting:
            return None
        frame, data = self.modality.preprocessing, self.data
        shrunk = math.sqrt(frame.height * frame.width / math.prod(typical_size(data.splits["train"])))
        if shrunk * _LEAST_SHRINKING > 1 or self.model.trunk.layout == "none":
            return None
        trial = scales.Trial.of(job, data, self.modality, self.model.stride, shrunk)
        if not (trial and trial.is_worthwhile(self._probed())):
            return None
        with torch.random.fork_rng(devices=[]):
            tiled = TiledClassification.after_trial(job, data, self.model.probe().backbone(), trial)
        self.data = data.noting(
            f"Tiles did not clearly beat the shrunk image. {trial.in_words()} --scale reads them regardless."
        )
        return tiled

    def _larger_if_better(self, job: TrainingJob) -> "ImageClassification | None":
        """Better is a clearly lower loss of the linear probe, cross-validated on a few images of each class."""
        if not (planned := recipe.large(job, self.data, self.model.passes)):
            return None
        rows, folds = scales.spread_in_folds(job, self.data, self.modality, max(_FEWEST, _SHOTS * len(self.classes)))

        def tried(task: ImageClassification) -> tuple[float, float]:
            """The loss, and the task's metric. Every process goes by the main one's."""
            features = probe.Features(task._probed().values[rows], task.truth(task.splits["train"])[rows])
            logits = fit_pooled(features, folds, len(self.classes)).held_out
            calibration = fit_calibration(logits, features.targets, self.shares(), balanced=False)
            scores = task.summary(
                metrics.score(metrics.predictions_of(calibration(logits), features.targets), self.classes)
            )
            return world.current().all_gather([scores["loss"], scores[self.metric.key]])[0]

        can_tell = bool(folds.max() > 0)
        if can_tell and (own := tried(self))[0] < _PERFECT and len(rows) >= _FEWEST:
            return None
        job.console.say("Trying a larger backbone. Its first use downloads 1.4 GB, and --backbone names another.")
        try:
            with torch.random.fork_rng(devices=[]):
                larger = super().create(planned, self.data, type(self.modality))
        except ModelError as error:
            self.data = self.data.noting(
                f"The larger backbone, which is often better, was not tried. {error.__cause__}"
            )
            return None
        if not can_tell:
            return larger
        theirs = tried(larger)
        job.state["backbones"] = (
            f"Cross-validated on {len(rows):,} images, a linear probe has a {self.metric.name} of {own[1]:.1%} "
            f"(loss {own[0]:.2f}) on {self.config.backbone}, and {theirs[1]:.1%} ({theirs[0]:.2f}) on "
            f"{larger.config.backbone}"
        )
        return larger if theirs[0] < own[0] * _TRAINED[0] - _TRAINED[1] else None


def _asks_for_tiles(job: TrainingJob) -> bool:
    name = (job.config.model or "").lower()
    return bool(
        job.config.scale or name in TILE_MODELS.keys() - {"bixt"} or (job.init and job.init.modality == "tiles")
    )


def _settings_for_whole_images(job: TrainingJob) -> list[str]:
    given = (key for key, value in flatten(job.asked) if value is not None and key != "adapt.fallback")
    return [] if job.resumed else [key for key in given if key.startswith(_FOR_WHOLE_IMAGES)]
