"""Whether a segmenter shrinks its images or reads them in tiles."""

from dataclasses import replace
from typing import Any

import torch

from foveal.config import from_dict
from foveal.console import Console
from foveal.data.dataset import Dataset
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.images.windows import Tiling
from foveal.errors import ConfigError
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.segmenter import Segmenter
from foveal.parallel import world
from foveal.storage.restoring import SavedFolder
from foveal.tasks.segment import scales
from foveal.tasks.segment.pixels import PixelSegmentation
from foveal.tasks.segment.scenes import SceneSegmentation


class ImageSegmentation(PixelSegmentation):
    """It has no instances: each way to make one gives a `PixelSegmentation` or a `SceneSegmentation`."""

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Any:
        scale, note = _scale(job, data, modality)
        if scale is not None:
            job = replace(job, config=replace(job.config, scale=scale))
            task: PixelSegmentation = SceneSegmentation.create(job, data, modality)
        elif job.config.segment.windows:
            raise ConfigError("--segment.windows is for images that are read in tiles. Add --scale, or leave it out.")
        else:
            task = PixelSegmentation.create(job, data, modality)
        task.config = replace(task.config, scale=scale)
        if note := job.state.get("scale_note", note):
            job.state["scale_note"], task.data = note, task.data.noting(note)
        return task

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Any:
        task = PixelSegmentation.restore(saved, modality, **options)
        if "tiling" not in saved.config:
            return task
        with saved.reading():
            task.model.tiling = dict(saved.config["tiling"])
            return SceneSegmentation(task.model, task.modality, task.legend)

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Any, image_size: Any) -> Any:
        kind = SceneSegmentation if model.tiling else PixelSegmentation
        return kind.from_model(model, modality, classes, image_size)


def _scale(job: TrainingJob, data: Dataset, modality: type[Modality]) -> tuple[float | None, str]:
    """None to shrink the images; and a note on the choice."""
    if job.config.scale or job.config.image_size or job.resumed:
        return job.config.scale, ""
    if job.init and "tiling" in job.init.config:
        with job.init.reading():
            return from_dict(Tiling, job.init.config["tiling"], "tiling.").scale, ""
    if (job.init and scales.can_shrink(data)) or not scales.may_need_tiles(data):
        return None, ""
    # One process decides, since times and rounding differ between them.
    scale, note = world.current().on_main_process(lambda: _probed(job, data, modality))
    return scale, note


def _probed(job: TrainingJob, data: Dataset, modality: type[Modality]) -> tuple[float | None, str]:
    quiet = replace(job, console=Console(quiet=True))
    with torch.random.fork_rng(devices=[]):  # If the images stay shrunk, the run is as it would have been.
        start = modality.create(quiet, data, [""], "segment")
        if isinstance(start.model, AdaptedModel):
            probe = Segmenter(start.model.probe(), len(data.meta.legend.classes), head="linear")
            return scales.choose_scale(job, data, probe.to(job.device).eval(), start.modality.preprocessing)
    if scales.can_shrink(data):
        return None, "The images are shrunk, which loses detail of their masks. --scale reads them in tiles."
    return 1.0, "With no backbone to compare scales, the images are read at their own. --scale sets another."
