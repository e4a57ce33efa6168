"""What a model costs: parameters, multiply-adds and time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from foveal.models.base import count_parameters
from foveal.models.catalogue import MODELS
from foveal.models.defocus.build import FAMILIES
from foveal.models.detector.build import outline_detector
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.pretrained.backbones import Backbone
from foveal.models.pretrained.vit import Architecture, ViT
from foveal.models.registry import create_model, list_models
from foveal.models.retreever import QUERY_MODELS
from foveal.ops.backend import use_backend
from foveal.registry import ADAPTERS


def _attention_flops(queries: Sequence[int], keys: Sequence[int], *_: Any, **__: Any) -> int:
    batch, heads, rows, width = queries
    return 4 * batch * heads * rows * keys[2] * width


def count_macs(model: nn.Module, input_size: Sequence[int]) -> int:
    """Multiply-adds of the matrix products and convolutions for one input. The paper calls them FLOPs."""
    return macs_of(lambda: model(next(model.parameters()).new_zeros(1, *input_size)))


def macs_of(call: Callable[[], object]) -> int:
    # torch's counter has no formula for its own attention on the CPU.
    formulas = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention_flops}
    with use_backend("reference"), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        call()
    return counter.get_total_flops() // 2


def describe_models() -> list[dict[str, Any]]:
    """Each named model with 1,000 classes, at 224². A method counts what it trains on the default backbone."""
    rows = []
    for name in list_models():
        if name in DETECTORS:
            rows.append(
                {"name": name, "parameters": count_parameters(outline_detector(name), trained=True), "tokens": None}
            )
            continue
        with torch.device("meta"):
            empty = Backbone(ViT(Architecture()), None, {"input_size": (3, 224, 224)}, False)
            model = create_model(name, backbone=empty) if name in ADAPTERS else create_model(name)
        tokens = None if name in QUERY_MODELS or name in ITEM_MODELS else (224 // model.stride) ** 2
        rows.append({"name": name, "parameters": count_parameters(model, trained=True), "tokens": tokens})
    return rows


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
