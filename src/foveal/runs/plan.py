"""The choices that `train` makes from the data, wherever the settings leave one open."""

import math
import os
from collections import Counter
from dataclasses import replace
from statistics import median

import torch

from foveal.config import TrainConfig
from foveal.data.labelled import Sample
from foveal.data.preprocess import Preprocessing
from foveal.data.survey import ImageFacts
from foveal.errors import ConfigError
from foveal.models.classifier import IMAGENET_MEAN, IMAGENET_STD
from foveal.models.registry import find_model
from foveal.runs.folder import Saved

_LAPTOP_SIDE = 96  # A small model takes images at their own size, up to this many pixels squared.
_RATES = {"muon": 5e-3, "adamw": 2e-3, "lamb": 2.5e-3}


def complete(config: TrainConfig, samples: list[Sample], facts: list[ImageFacts], init: Saved | None) -> TrainConfig:
    """Settle every open choice from the training split. The result is what the run saves, and resumes with."""
    if init and config.model not in (None, init.config["model"]["name"]):
        raise ConfigError(f"--init holds a {init.config['model']['name']}, not a {config.model}. Leave out --model.")
    if init and config.input.channels not in (None, init.preprocessing.channels):
        raise ConfigError(f"--init takes {init.preprocessing.channels} channels. Leave out --input.channels.")
    for key, flag in (("num_classes", "the data"), ("in_chans", "--input.channels"), ("pretrained", "--init")):
        if key in config.arch:
            raise ConfigError(f"arch.{key} is decided by {flag}. Leave it out.")

    name = init.config["model"]["name"] if init else config.model or "bixt"
    entry = find_model(name)
    size = config.image_size
    if size is None and init:
        size = init.preprocessing.height, init.preprocessing.width
    elif size is None:
        size = _natural_size(facts) if entry.family else entry.image_size
    height, width = (size, size) if isinstance(size, int) else size

    arch = dict(config.arch)
    if entry.family and not init:
        arch.setdefault("stride", _stride(math.sqrt(height * width)))

    counts = Counter(sample.label for sample in samples).values()
    inputs = config.input
    inputs = replace(
        inputs,
        fit=inputs.fit or (init.preprocessing.fit if init and config.augment.crop else "pad"),
        channels=inputs.channels
        or (1 if (init.preprocessing.channels == 1 if init else all(f.grey for f in facts)) else 3),
        balance=max(counts) > 1.5 * min(counts) if inputs.balance is None else inputs.balance,
    )
    batch_size = config.batch_size or (32 if len(samples) < 5000 or not entry.family else 128)
    rate = _RATES[config.optim.name] * (1 if entry.family else 0.25) * (0.2 if init else 1)
    return replace(
        config,
        model=name,
        task="classify",
        epochs=None if config.minutes else config.epochs or max(10, min(100, round(60_000 / len(samples)))),
        image_size=(height, width),
        batch_size=min(batch_size, len(samples)),
        lr=config.lr or rate,
        arch=arch,
        input=inputs,
    )


def _natural_size(facts: list[ImageFacts]) -> tuple[int, int]:
    """The typical image's shape, so that little is lost to padding."""
    aspect = median(fact.width / fact.height for fact in facts)
    side = min(_LAPTOP_SIDE, math.sqrt(median(fact.width * fact.height for fact in facts)))
    return max(8, round(side / math.sqrt(aspect))), max(8, round(side * math.sqrt(aspect)))


def _stride(side: float) -> int:
    return 2 if side < 20 else 4 if side < 64 else 8 if side < 192 else 16


def preprocessing_for(config: TrainConfig, samples: list[Sample], init: Saved | None) -> Preprocessing:
    """`config` is complete."""
    assert isinstance(config.image_size, tuple)
    channels = config.input.channels or 3
    plain = Preprocessing(*config.image_size, config.input.fit or "pad", (0.0,) * channels, (1.0,) * channels)
    if config.input.normalise == "imagenet":
        if channels == 1:
            raise ConfigError("ImageNet's mean and deviation are for colour. Add --input.channels 3.")
        return replace(plain, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    if init and config.input.normalise is None:
        return replace(plain, mean=init.preprocessing.mean, std=init.preprocessing.std)

    chosen = samples[:: -(-len(samples) // 200)]  # Spread over the classes, which come one after another.
    moments = torch.stack([_moments(plain.load(sample.path)) for sample in chosen]).mean(0)
    mean, std = moments[0], (moments[1] - moments[0] ** 2).clamp(min=1e-4).sqrt()
    return replace(plain, mean=tuple(mean.round(decimals=4).tolist()), std=tuple(std.round(decimals=4).tolist()))


def _moments(pixels: torch.Tensor) -> torch.Tensor:
    values = pixels.flatten(1).double() / 255
    return torch.stack([values.mean(1), values.square().mean(1)])


def workers_for(config: TrainConfig, cached: bool, device: torch.device) -> int:
    """On a CPU, images in memory are quicker to augment in place than to hand between processes."""
    if config.input.workers is not None:
        return config.input.workers
    cores = os.cpu_count() or 1
    if device.type == "cpu":
        return 0 if cached else min(8, cores // 4)
    return min(8, cores - 1)
