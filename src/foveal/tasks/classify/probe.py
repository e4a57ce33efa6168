"""Heads fitted on a backbone's cached features: the linear probe before training, and the refit after it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from foveal.console import Console
from foveal.data.modalities.images.image_set import ImageSet
from foveal.errors import ModelError
from foveal.models.base import evaluating
from foveal.models.pretrained.adapted import AdaptedModel, FeatureNorm
from foveal.models.pretrained.probe import PENALTIES, WHITENINGS, Features, Head, fit_heads
from foveal.parallel import world

_FEW = 64  # Training images, all of which pass through the model before each validation.


@torch.no_grad()
def extract(model: AdaptedModel, sets: Mapping[str, ImageSet], title: str, console: Console) -> dict[str, Features]:
    like, everyone, features = next(model.parameters()), world.current(), {}
    with evaluating(model), console.counting(title, sum(map(len, sets.values()))) as advance:
        for split, images in sets.items():
            parts: list[Tensor] = []
            for batch in images.inputs(everyone.part(len(images))):
                parts.append(model.pooled(batch.to(like)).float().cpu())
                advance(len(batch) * everyone.size)
            features[split] = Features(everyone.all_cat(parts), images.targets)
    return features


def best_head(features: Mapping[str, Features], apart: Tensor, rank: Callable[[Head], Any], **options: Any) -> Head:
    """With the settings that `rank` prefers. Training rows that are not `apart` from validation wait until then."""
    if not all(part.values.isfinite().all() for part in features.values()):
        raise ModelError("The backbone gives features that are not finite. Restore it, or --init's model, from a copy.")
    train = features["train"]
    rest = Features(train.values[apart], train.targets[apart])
    heads: dict[tuple[float, float], Head] = {}
    for whitening in WHITENINGS:
        fitted = fit_heads(rest, penalties=PENALTIES, whitening=whitening, **options)
        heads |= {(whitening, penalty): head for penalty, head in zip(PENALTIES, fitted, strict=True)}
    whitening, penalty = best = max(heads, key=lambda key: rank(heads[key]))
    return heads[best] if apart.all() else fit_heads(train, penalties=(penalty,), whitening=whitening, **options)[0]


def refresh_statistics(model: AdaptedModel, train: ImageSet) -> None:
    """In a run of few steps, the head's running statistics lag far behind the features. This takes exact ones."""
    if isinstance(model.fc_norm, FeatureNorm) and 1 < len(train) <= _FEW:
        features = extract(model, {"train": train}, "", Console(quiet=True))["train"].values
        model.fc_norm.get_buffer("running_mean").copy_(features.mean(0))
        model.fc_norm.get_buffer("running_var").copy_(features.var(0))
