"""Which model suits which data, and the settings that suit a pretrained backbone. The user's own come on top."""

import math
from collections.abc import Mapping
from statistics import median
from typing import Any

from foveal.config import TrainConfig, overlay
from foveal.data.modalities.images.survey import ImageFacts
from foveal.models.catalogue import MODELS
from foveal.models.defocus.build import FAMILIES
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.pretrained.adapted import METHODS
from foveal.models.pretrained.backbones import Backbone
from foveal.models.retreever import QUERY_MODELS

DEFAULT_METHOD = "vpt_deep"
_SMALLEST_PHOTO = 48  # Below this side a small model is many times quicker than a ViT on enlarged images.
_FEWEST_FOR_NORM = 5  # Classes. With fewer, a batch's mean tells which of them it holds, and BatchNorm takes that away.

_SHARED = {
    "optim": {"name": "adamw", "weight_decay": 0.0},
    "augment": {"jitter": 0.15, "shrink": 0.0},
}
_PAPER = {
    "adapt": dict.fromkeys(("fallback", "back_off", "calibrate", "start_from_probe", "refit"), False),
    "optim": {"smoothing": 0.0},
}
_OURS = {"arch": {"head_norm": True}, "augment": {"window": 0.67}}
_BY_METHOD: dict[str, dict[str, Any]] = {
    "lspt": {"arch.normalise": True, "arch.memory_dim": 96},
    "gapt": {"arch.prompt_dropout": 0.0, "adapt.unit_lr": 3e-3},
    "vpt_deep": {"arch.num_prompts": 32},
    "linear": {"arch.head_norm": False},
}
# A contrastive loss learns from the other images of a batch, and captions often name colours.
_MATCHING = {"batch_size": 64, "augment": {"jitter": 0.15}}
_MATCHING_LINEAR = {"arch.head_norm": True, "augment.window": 1.0, "epochs": 30, "lr": 1e-3}
# A frozen backbone that sees each image as it is need encode it only once.
_SEGMENTING = {"batch_size": 4, "augment": {"jitter": 0.3, "shrink": 0.0, "window": 1.0}}
_SEGMENTING_LINEAR = {
    "adapt.start_from_probe": False,  # With no backbone to upset, a pyramid that starts at random ends a little better.
    "augment.jitter": 0.0,
    "segment.zoom": 1.0,
    "optim.name": "muon",
    "optim.weight_decay": 0.05,
    "lr": 5e-3,
}


def default_model(facts: list[ImageFacts], given: TrainConfig) -> str:
    tiny = math.sqrt(median(fact.width * fact.height for fact in facts)) < _SMALLEST_PHOTO
    if tiny and given.backbone is None:
        return "bixt"
    return "linear" if given.task in ("match", "segment") else DEFAULT_METHOD


def purpose(name: str) -> str:
    """What a model is for, in a few words."""
    if name in METHODS:
        return "images, on a pretrained backbone"
    if name in QUERY_MODELS:
        return "tables, image completion"
    if name in DETECTORS:
        return "boxes"
    if name in ITEM_MODELS:
        return ", ".join(ITEM_MODELS[name].kinds)
    if not MODELS[name].family:
        return "images; a paper's size"
    return f"images, {'clouds, ' * (MODELS[name].trunk not in FAMILIES)}series, text; small"


def with_defaults(name: str, asked: Mapping[str, Any], backbone: Backbone | None, classes: int) -> dict[str, Any]:
    """Without a `backbone`, a method's model comes from --init and keeps the options that it has."""
    matching = asked.get("task") == "match"
    segmenting = asked.get("task") == "segment"
    if name not in METHODS:
        return overlay(overlay(_MATCHING if matching else _SEGMENTING if segmenting else {}, asked), {"model": name})
    paper = asked.get("adapt", {}).get("paper")
    defaults = overlay(_SHARED, _PAPER if paper else overlay(_OURS, _BY_METHOD.get(name, {})))
    if classes < _FEWEST_FOR_NORM and not matching and not paper:
        defaults = overlay(defaults, {"arch.head_norm": False})
    if matching:
        defaults = overlay(overlay(defaults, _MATCHING), _MATCHING_LINEAR if name == "linear" else {"batch_size": 32})
    if segmenting:  # Nothing reads the pooled feature.
        defaults = overlay(overlay(defaults, _SEGMENTING), {"arch.head_norm": False})
        defaults = overlay(defaults, _SEGMENTING_LINEAR if name == "linear" else {})
    if backbone and backbone.fixed_size:  # It would enlarge a window, which then saves nothing.
        defaults = overlay(defaults, {"augment.window": 1.0})
    if backbone is None:
        defaults.pop("arch", None)
    elif backbone.is_mae and not segmenting:  # Its class token was never trained to sum up the image.
        # A mean that takes in the prompts weighs them more in a window than in the whole frame.
        defaults = overlay(defaults, {"arch.pool": "patch_prompt_mean" if paper else "patch_mean"})
    return overlay(overlay(defaults, asked), {"model": name})
