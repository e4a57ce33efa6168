"""The optimisers, and their schedule."""

import math
from typing import Any

import torch
from timm.optim import Lamb
from torch import nn

from foveal.config import Optim
from foveal.runs.muon import Muon


def create_optimizer(model: nn.Module, settings: Optim) -> torch.optim.Optimizer:
    """As in the paper, everything with two or more dimensions decays, the latents included."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    # Muon is meant for maps between hidden features: not the head, the latents, or filters of a single channel.
    hidden = {name for name, p in named if p.ndim > 1 and min(p.shape[:2]) > 3 and not name.startswith("head.")}
    decay = settings.weight_decay
    groups: list[dict[str, Any]] = [
        {"params": [p for name, p in named if name in hidden], "weight_decay": decay, "orthogonal": True},
        {"params": [p for name, p in named if name not in hidden and p.ndim > 1], "weight_decay": decay},
        {"params": [p for _, p in named if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if settings.name == "lamb":  # timm gives no trust ratio to parameters that do not decay.
        return Lamb(groups, eps=1e-8, trust_clip=True, max_grad_norm=None)
    if settings.name == "muon":
        return Muon(groups)
    return torch.optim.AdamW(groups, fused=True)


def learning_rate(progress: float, peak: float, settings: Optim) -> float:
    """A straight rise, then half a cosine. `progress` runs from 0 to 1, in steps or in time."""
    first, last = min(settings.warmup_lr, peak), min(settings.min_lr, peak)
    if progress < settings.warmup:
        return first + (peak - first) * progress / settings.warmup
    after = (progress - settings.warmup) / max(1 - settings.warmup, 1e-12)
    return last + (peak - last) * (1 + math.cos(math.pi * min(after, 1))) / 2
