"""The optimisers, and their schedule."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from timm.optim import Lamb
from torch import nn

from foveal.config import Optim, TrainConfig
from foveal.engine.muon import Muon
from foveal.models.base import Model
from foveal.registry import ADAPTERS


def own_rates(config: TrainConfig) -> dict[str, float]:
    """The parts that have a rate of their own, by the start of their names, and its ratio to the main rate."""
    assert config.lr is not None
    rates = {"head.": config.adapt.head_lr, "backbone.": config.detect.backbone_lr}
    if adapter := ADAPTERS.get(str(config.model)):
        rates |= adapter.parameter_lrs(config.adapt)
    return {start: rate / config.lr for start, rate in rates.items() if rate is not None}


def decayed(model: nn.Module) -> set[str]:
    """As in the papers, what has two or more dimensions decays, unless the model names it."""
    exempt = model.no_weight_decay() if isinstance(model, Model) else set()
    return {name for name, p in model.named_parameters() if p.ndim > 1} - exempt


def create_optimizer(model: nn.Module, settings: Optim, shares: Mapping[str, float] = {}) -> torch.optim.Optimizer:
    members, matrices = defaultdict(list), decayed(model)
    for name, p in model.named_parameters():
        if p.requires_grad:
            decays, own = name in matrices, name.removeprefix("tower.")
            # Muon is meant for maps between hidden features: not the head, latents, prompts or one channel's filters.
            hidden = decays and min(p.shape[:2]) > 3 and not own.startswith(("head", "trunk.prompts.learned"))
            share = next((share for start, share in shares.items() if own.startswith(start)), 1.0)
            members[hidden, decays, share].append(p)
    groups: list[dict[str, Any]] = [
        {"params": params, "orthogonal": hidden, "weight_decay": settings.weight_decay * decays, "share": share}
        for (hidden, decays, share), params in members.items()
    ]
    if settings.name == "sgd":
        return torch.optim.SGD(groups, momentum=0.9)
    if settings.name == "lamb":  # timm gives no trust ratio to parameters that do not decay.
        return Lamb(groups, eps=1e-8, trust_clip=True, max_grad_norm=None)
    if settings.name == "muon":
        # A step in a rotation's frequency turns the nth token n times as far: at Muon's rates, a radian of noise.
        return Muon(groups, slow=[p for name, p in model.named_parameters() if name.endswith(".freq")])
    return torch.optim.AdamW(groups, fused=True)


def learning_rate(progress: float, peak: float, settings: Optim) -> float:
    """A straight rise, then half a cosine or a step. `progress` runs from 0 to 1, in steps or in time."""
    first, last = min(settings.warmup_lr, peak), min(settings.min_lr, peak)
    if progress < settings.warmup:
        return first + (peak - first) * progress / settings.warmup
    if settings.drop_at is not None:
        return peak if progress < settings.drop_at else peak / 10
    after = (progress - settings.warmup) / max(1 - settings.warmup, 1e-12)
    return last + (peak - last) * (1 + math.cos(math.pi * min(after, 1))) / 2
