"""The backbone, the image size and the method for photos, as far as the device and the time allow a choice.

On a small DINOv2, prompts are trained. SigLIP 2 takes four times as long for an image, but on photos of things its
linear probe alone is far better than that, and on textures and aerial views often worse. So both are cross-validated.
"""

import math
import timeit
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from foveal.config import overlay
from foveal.config.training import flatten
from foveal.data.dataset import Dataset
from foveal.data.job import TrainingJob
from foveal.data.modalities.tiles import typical_size
from foveal.models.precision import fastest
from foveal.nn.frozen import FrozenMLP
from foveal.nn.packing import Packing
from foveal.ops import native
from foveal.parallel import world

LARGE_BACKBONE = "google/siglip2-base-patch16-224"
_SIDES, _PATCH, _GFLOP_A_TOKEN = (224, 176), 16, 0.18
_MINUTES = 8  # For a run with no --minutes.
# For each thread, of the backbone in int16. Only a slower machine goes by the clock, which differs from run to run.
_GFLOPS = {"avx512": 330, "avx2": 140, "baseline": 20}
_EFFICIENCY = 0.8  # Of the whole backbone, beside one of its layers.
_GPU_GFLOPS = 10_000
_MOST_VIEWS, _VIEWED_IMAGES = 4, 2000
_EPOCH_COST, _FEWEST_EPOCHS = 2.0, 3  # The first in passes over the training images.
_LORA = {"model": "lora", "arch.skip": 8, "lr": 5e-4, "augment.window": 1.0, "augment.shrink": 0.3}
# Whoever gives one of these has a method in mind.
_DECIDING = "model", "backbone", "init", "image_size", "epochs", "lr", "batch_size", "arch.", "adapt.", "optim."


def is_open(job: TrainingJob) -> bool:
    return not job.resumed and not any(x is not None and key.startswith(_DECIDING) for key, x in flatten(job.asked))


def small(job: TrainingJob, data: Dataset) -> TrainingJob:
    """With few images the probe is often what is saved, and views cost little."""
    views = min(_MOST_VIEWS, _VIEWED_IMAGES // 4 // len(data.splits["train"]))
    return replace(job, asked=overlay({"adapt": {"views": views}}, job.asked))


def large(job: TrainingJob, data: Dataset, passes: int) -> TrainingJob | None:
    """None if it would take too long. `passes` are those through the backbone for one image, by its bands."""
    train, val, test = (len(data.splits.get(split, ())) for split in ("train", "val", "test"))
    width, height = typical_size(data.splits["train"])
    is_square, minutes = 0.5 < width / height < 2, job.config.minutes
    aspect = 1 if is_square else math.sqrt(width / height)
    work = _gflops(job) * 60 * (minutes or _MINUTES)
    for side in _SIDES:
        affordable = work / (passes * _GFLOP_A_TOKEN * (side / _PATCH) ** 2)
        # In passes over the training images. A quarter goes to the small backbone.
        if (spare := (affordable - 3 * val - test - 100) / train - 1.25) >= 0:
            break
    else:
        return None
    settings: dict[str, Any] = {"backbone": LARGE_BACKBONE, "model": "linear"}
    settings |= {
        "image_size": [round(side / aspect), round(side * aspect)],
        "input.fit": "stretch" if is_square else "pad",
    }
    settings["adapt.views"] = views = min(_MOST_VIEWS, round(_VIEWED_IMAGES / train), math.floor(spare))
    if (minutes or job.device.type != "cpu") and spare - views - 1 - (
        val + test
    ) / train > _EPOCH_COST * _FEWEST_EPOCHS:
        settings |= _LORA
    return replace(job, asked=overlay(overlay({}, settings), job.asked))


def _gflops(job: TrainingJob) -> float:
    """Every process goes by the main one's."""
    threads, own = torch.get_num_threads(), float(_GPU_GFLOPS)
    if job.device.type == "cpu":
        usual = _GFLOPS[native.instruction_set() if native.MATCHES_BLAS else "baseline"]
        own = min(usual * min(threads, 2 * threads**0.75), _EFFICIENCY * _measured_gflops())
    return world.current().size * world.current().all_gather(own)[0]


@torch.no_grad()
def _measured_gflops() -> float:
    with torch.random.fork_rng(devices=[]):
        layer, x, run = nn.Linear(768, 3072), torch.randn(1024, 768), FrozenMLP()
    with Packing(layer, fastest(["int16"])).running():
        return 2e-9 * len(x) * layer.weight.numel() / min(timeit.repeat(lambda: run(x, layer), number=1, repeat=8))
