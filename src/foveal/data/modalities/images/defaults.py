"""The choices that `train` makes from the data, wherever the settings leave one open."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from itertools import cycle, islice
from statistics import median
from typing import Any

import torch

from foveal.config import LEARNING_RATES, TrainConfig, from_dict, overlay
from foveal.data.dataset import Record, count_names
from foveal.data.modalities.images.bands import count_bands, fit_decoding, inherited_bands
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError
from foveal.models.adapters import DEFAULT_ADAPTER, PROBE
from foveal.models.classifier import IMAGENET_MEAN, IMAGENET_STD
from foveal.models.defocus.build import FAMILIES
from foveal.models.pretrained.backbones import Backbone
from foveal.models.registry import find_model
from foveal.registry import ADAPTERS

_LAPTOP_SIDE = 96  # A small model takes images at their own size, up to this many pixels squared.
_DENSE_SIDE, _GPU_DENSE_SIDE = 320, 512  # Likewise for masks, where the detail is what is wanted.
_DENSE_IMAGES = 6000  # Seen in a run on masks whose length is left open.
_MIN_PATCHES, _CPU_PATCHES = 8, 12  # Along the side of a square image, for a backbone.
_REFIT_EPOCHS = 0.75  # What fitting the head again costs.
_SMALLEST_PHOTO = 48  # Below this side a small model is many times quicker than a ViT on enlarged images.
_MIN_CLASSES_FOR_NORM = (
    5  # Classes. With fewer, a batch's mean tells which of them it holds, and BatchNorm takes that away.
)

# A contrastive loss learns from the other images of a batch, and captions often name colours.
_MATCHING = {"batch_size": 64, "augment": {"jitter": 0.15}}
_SEGMENTING = {"batch_size": 4, "augment": {"jitter": 0.3, "shrink": 0.0, "window": 1.0}}


def default_model(records: list[Record], given: TrainConfig) -> str:
    tiny = math.sqrt(median(x.stats.width * x.stats.height for x in records)) < _SMALLEST_PHOTO
    if tiny and given.backbone is None:
        return "bixt"
    return PROBE if given.task in ("match", "segment") else DEFAULT_ADAPTER


def with_defaults(name: str, asked: Mapping[str, Any], backbone: Backbone | None, classes: int) -> dict[str, Any]:
    """Without a `backbone`, a method's model comes from --init and keeps the options that it has."""
    given = from_dict(TrainConfig, asked)
    matching, segmenting, paper = given.task == "match", given.task == "segment", given.adapt.paper
    defaults: dict[str, Any] = _MATCHING if matching else _SEGMENTING if segmenting else {}
    if name not in ADAPTERS:
        return overlay(overlay(defaults, asked), {"model": name})
    defaults = overlay(defaults, ADAPTERS[name].defaults(given))
    if classes < _MIN_CLASSES_FOR_NORM and not matching and not paper:
        defaults = overlay(defaults, {"arch.head_norm": False})
    if backbone and backbone.fixed_size:  # It would enlarge a window, which then saves nothing.
        defaults = overlay(defaults, {"augment.window": 1.0})
    if backbone is None:
        defaults.pop("arch", None)
    elif backbone.is_mae and not segmenting:  # Its class token was never trained to sum up the image.
        # A mean that takes in the prompts weighs them more in a window than in the whole image.
        defaults = overlay(defaults, {"arch.pool": "patch_prompt_mean" if paper else "patch_mean"})
    if backbone and given.task == "classify" and not (given.model or given.backbone or paper):
        depth = backbone.vit.shape.depth
        defaults = overlay(defaults, {"arch.taps": sorted({depth * n // 4 - 1 for n in (2, 3)} - {-1})})
    return overlay(overlay(defaults, asked), {"model": name})


def inherited(init: Preprocessing | None, backbone: Backbone | None) -> Preprocessing | None:
    """The preprocessing that the first weights were trained with, if they were."""
    return init or (Preprocessing.from_timm(backbone.pretrained_cfg) if backbone else None)


def complete(
    config: TrainConfig,
    records: list[Record],
    *,
    init: Preprocessing | None,
    backbone: Backbone | None,
    device: torch.device,
) -> TrainConfig:
    """Settle every open choice from the training split. The result is what the run saves, and resumes with."""
    before = inherited(init, backbone)
    if before and config.input.channels not in (None, before.channels):
        holder = "--init" if init else "The backbone"
        raise ConfigError(f"{holder} takes {before.channels} channels. Leave out --input.channels.")
    decided = {"num_classes": "the data", "in_chans": "--input.channels", "pretrained": "--init"}
    decided |= {"name": "--model", "kind": "--input.kind", "task": "--task"}
    for key, flag in {**decided, "backbone": "--backbone", "img_size": "--image-size"}.items():
        if key in config.arch:
            raise ConfigError(f"arch.{key} is decided by {flag}. Leave it out.")

    size = config.image_size or (init and (init.height, init.width))
    size = size or (backbone and backbone.fixed_size)
    config = replace(config, image_size=(size, size) if isinstance(size, int) else size or None)
    if config.task == "segment":
        config = _for_masks(config, records, device, tuning=init is not None)
    if config.model in ADAPTERS:
        config = _for_backbone(config, records, backbone, device)
    else:
        config = _from_scratch(config, records, tuning=init is not None)

    counts, inputs = Counter(record.label for record in records).values(), config.input
    fit = "crop" if config.augment.offset_crop else before.fit if before and config.augment.crop else "pad"
    bands: Any = config.bands or inherited_bands(records, init.decoding if init else None)
    count = count_bands(records, bands)
    channels: Any = inputs.channels or (before.channels if before and (init or count in (1, 3)) else count)
    return replace(
        config,
        bands=bands,
        batch_size=min(config.batch_size or 1, len(records)),
        input=replace(
            inputs,
            fit=inputs.fit or fit,
            channels=channels if channels in (1, 3) else None,
            balance=max(counts) > 1.5 * min(counts) if inputs.balance is None else inputs.balance,
        ),
    )


def _for_masks(config: TrainConfig, records: list[Record], device: torch.device, *, tuning: bool) -> TrainConfig:
    size: Any = config.image_size or _natural_size(records, 8, _DENSE_SIDE if device.type == "cpu" else _GPU_DENSE_SIDE)
    arch, name = dict(config.arch), str(config.model)
    if name not in ADAPTERS and find_model(name).family and not tuning and "patch_size" not in arch:
        arch.setdefault("stride", 4 if math.prod(size) < 128**2 else 8 if math.prod(size) < 640**2 else 16)
    # Each step passes through the backbone twice.
    slow = name in ADAPTERS and not ADAPTERS[name].frozen and device.type == "cpu"
    epochs = max(1, min(100, round(_DENSE_IMAGES / len(records) / (5 if slow else 1))))
    return replace(config, image_size=size, arch=arch, epochs=None if config.minutes else config.epochs or epochs)


def _from_scratch(config: TrainConfig, records: list[Record], *, tuning: bool) -> TrainConfig:
    assert config.model is not None
    entry, arch, count = find_model(config.model), dict(config.arch), len(records)
    size = config.image_size or (_natural_size(records, 8, _LAPTOP_SIDE) if entry.family else (entry.image_size,) * 2)
    assert isinstance(size, tuple)
    causal, side = entry.trunk in FAMILIES, math.sqrt(math.prod(size))
    if entry.family and not tuning and not causal:
        arch.setdefault("stride", 2 if side < 20 else 4 if side < 64 else 8 if side < 192 else 16)
    if causal and not tuning:
        if entry.family and "patch_size" not in arch:  # With no convolutions before them, larger patches learn sooner.
            arch.setdefault("stride", max(1, round(side / 4)) if side < 32 else 8 if side < 80 else 16)
        arch["img_size"] = list(size)
    scale = 0.25 if not entry.family else 2 if causal and config.optim.name == "muon" else 1
    return replace(
        config,
        epochs=None if config.minutes else config.epochs or max(10, min(100, round(60_000 / count))),
        image_size=(size[0], size[1]),
        batch_size=config.batch_size or (32 if count < 5000 or not entry.family else 128),
        lr=config.lr or LEARNING_RATES[config.optim.name] * scale * (0.2 if tuning else 1),
        arch=arch,
    )


def _for_backbone(
    config: TrainConfig, records: list[Record], backbone: Backbone | None, device: torch.device
) -> TrainConfig:
    count, classifying = len(records), config.task == "classify"
    size, adapt, seen = config.image_size, config.adapt, 5000 if device.type == "cpu" else 20_000
    if backbone:
        patch = backbone.stride
        most = min(224, _CPU_PATCHES * patch) if device.type == "cpu" else 224
        size = size or _natural_size(records, min(most, _MIN_PATCHES * patch), most)
        assert isinstance(size, tuple)
        height, width = (max(1, round(side / patch)) * patch for side in size)  # Or the last pixels would go unread.
        size = height, width
    epochs = config.epochs or max(1, min(20, round(seen / count - _REFIT_EPOCHS * (classifying and adapt.refit))))
    batch_size = min(count, config.batch_size or (8 if count < 500 else 16))
    config = replace(config, epochs=None if config.minutes else epochs, image_size=size, batch_size=batch_size)
    return ADAPTERS[str(config.model)].with_learning_rates(config, len(count_names(records)))


def _natural_size(records: list[Record], least: int, most: int) -> tuple[int, int]:
    """The typical image's shape, so that little is lost to padding, with an area from `least` to `most` squared."""
    aspect = median(x.stats.width / x.stats.height for x in records)
    side = max(least, min(most, math.sqrt(median(x.stats.width * x.stats.height for x in records))))
    return max(8, round(side / math.sqrt(aspect))), max(8, round(side * math.sqrt(aspect)))


def preprocessing_for(
    config: TrainConfig, records: list[Record], init: Preprocessing | None, backbone: Backbone | None
) -> Preprocessing:
    """`config` is complete."""
    assert isinstance(config.image_size, tuple)
    (height, width), fit, before = config.image_size, config.input.fit or "pad", inherited(init, backbone)
    bands: Any = config.bands
    channels = init.channels if init else config.input.channels or count_bands(records, bands)
    if config.augment.rand_augment and channels not in (1, 3):
        raise ConfigError(f"RandAugment is for grey and colour, not {channels} bands. Set --augment.rand-augment 0.")
    plain = before or Preprocessing(1, 1, fit, (0.0,), (1.0,))
    means, stds = (tuple(islice(cycle(values), channels)) for values in (plain.mean, plain.std))
    decoding = fit_decoding(records, channels, bands, init.decoding if init else None)
    plain = replace(plain, height=height, width=width, fit=fit, mean=means, std=stds, decoding=decoding)
    if config.input.normalise == "imagenet":
        if channels != 3:
            cure = "Add --input.channels 3" if channels == 1 else "Name three --bands"
            raise ConfigError(f"ImageNet's mean and standard deviation are for colour. {cure}.")
        return replace(plain, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    if before and config.input.normalise is None:
        return plain

    chosen = records[:: -(-len(records) // 200)]  # Spread over the classes, which come one after another.
    moments = torch.stack([_moments(plain.load(record.input)) for record in chosen]).mean(0)
    mean, std = moments[0], (moments[1] - moments[0] ** 2).clamp(min=1e-4).sqrt()
    return replace(plain, mean=tuple(mean.round(decimals=4).tolist()), std=tuple(std.round(decimals=4).tolist()))


def _moments(pixels: torch.Tensor) -> torch.Tensor:
    values = pixels.flatten(1).double() / 255
    return torch.stack([values.mean(1), values.square().mean(1)])
