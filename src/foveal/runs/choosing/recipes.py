"""Which model suits which data, and the settings that suit a pretrained backbone. The user's own come on top."""

import math
from collections.abc import Mapping
from statistics import median
from typing import Any

from foveal.config import TrainConfig, from_dict, overlay
from foveal.data.modalities.images.survey import ImageFacts
from foveal.models.adapters import DEFAULT_ADAPTER, PROBE
from foveal.models.catalogue import MODELS
from foveal.models.defocus.build import FAMILIES
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.pretrained.backbones import Backbone
from foveal.models.retreever import QUERY_MODELS
from foveal.registry import ADAPTERS

_SMALLEST_PHOTO = 48  # Below this side a small model is many times quicker than a ViT on enlarged images.
_FEWEST_FOR_NORM = 5  # Classes. With fewer, a batch's mean tells which of them it holds, and BatchNorm takes that away.

# A contrastive loss learns from the other images of a batch, and captions often name colours.
_MATCHING = {"batch_size": 64, "augment": {"jitter": 0.15}}
_SEGMENTING = {"batch_size": 4, "augment": {"jitter": 0.3, "shrink": 0.0, "window": 1.0}}


def default_model(facts: list[ImageFacts], given: TrainConfig) -> str:
    tiny = math.sqrt(median(fact.width * fact.height for fact in facts)) < _SMALLEST_PHOTO
    if tiny and given.backbone is None:
        return "bixt"
    return PROBE if given.task in ("match", "segment") else DEFAULT_ADAPTER


def purpose(name: str) -> str:
    """What a model is for, in a few words."""
    if name in ADAPTERS:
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
    given = from_dict(TrainConfig, asked)
    matching, segmenting, paper = given.task == "match", given.task == "segment", given.adapt.paper
    defaults: dict[str, Any] = _MATCHING if matching else _SEGMENTING if segmenting else {}
    if name not in ADAPTERS:
        return overlay(overlay(defaults, asked), {"model": name})
    defaults = overlay(defaults, ADAPTERS[name].defaults(given))
    if classes < _FEWEST_FOR_NORM and not matching and not paper:
        defaults = overlay(defaults, {"arch.head_norm": False})
    if backbone and backbone.fixed_size:  # It would enlarge a window, which then saves nothing.
        defaults = overlay(defaults, {"augment.window": 1.0})
    if backbone is None:
        defaults.pop("arch", None)
    elif backbone.is_mae and not segmenting:  # Its class token was never trained to sum up the image.
        # A mean that takes in the prompts weighs them more in a window than in the whole frame.
        defaults = overlay(defaults, {"arch.pool": "patch_prompt_mean" if paper else "patch_mean"})
    return overlay(overlay(defaults, asked), {"model": name})
