"""The images of a run, ready for its loop, and what was chosen for them in words."""

import math

from foveal.bench.costs import count_parameters
from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.batches import TrainingBatches, window_size
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.engine.facts import origin, schedule
from foveal.models.base import Model
from foveal.runs.images.data import RunData
from foveal.text import counted


def scoring_steps(samples: int, batches: TrainingBatches, config: TrainConfig) -> float:
    """Scoring an image takes about a third as long as training on it, or half where no weight needs a gradient."""
    steps = samples / batches.batch_size / (2 if config.backbone and config.model != "finetune" else 3)
    return steps * math.prod(batches.images.shape[2:]) / math.prod(batches.window) if batches.window else steps


def image_sets(
    data: RunData, preprocessing: Preprocessing, config: TrainConfig, console: Console
) -> dict[str, ImageSet]:
    labels = data.classes + data.untrained
    sets = {split: ImageSet(samples, labels, preprocessing) for split, samples in data.images.splits.items()}
    room, whole = config.input.cache_gb * 1e9, config.augment.crop or config.augment.offset_crop
    # A random crop needs the original. With a backbone the test images are read twice, since the probe has a score too.
    for split, wanted in (("val", True), ("train", not whole), ("test", config.backbone and not whole)):
        if wanted and split in sets and (room := room - sets[split].shape.numel()) >= 0:
            with console.counting(f"Loading {split} images", len(sets[split])) as advance:
                sets[split].keep_in_memory(advance)
    if config.augment.offset_crop:
        with console.counting("Loading train images", len(sets["train"])) as advance:
            sets["train"].keep_uncropped(room, advance)
    return sets


def run_facts(config: TrainConfig, model: Model, stride: int, p: Preprocessing, hardware: str) -> dict[str, str]:
    """What was chosen for a run on images, in words for the terminal and the report."""
    frame = {"pad": "whole frame, padded if need be", "stretch": "whole frame, stretched", "crop": "centre crop"}[p.fit]
    total, trained = count_parameters(model), count_parameters(model, trained=True)
    size = f"{total:,} parameters" if trained == total else f"{trained:,} of {total:,} parameters trained"
    sides = window_size(p, config.augment.window, stride)
    steps = schedule(config, hardware, *([f"random windows of {sides[0]} × {sides[1]}"] if sides else []))
    probe = (config.model, config.task) == ("linear", "classify")
    return {
        "Input": f"{p.height} high × {p.width} wide, {'grey' if p.channels == 1 else 'colour'}, {frame}",
        "Model": f"{origin(config)}, {size}, "
        f"{counted(-(-p.height // stride) * -(-p.width // stride), 'token')} at stride {stride}",
        "Training": "logistic regression on cached features" if probe else steps,
    }
