"""Heads fitted on cached features: the linear probe before training, and the refit after it."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.console import Console
from foveal.data.modalities.images.image_set import ImageSet
from foveal.errors import ModelError
from foveal.models.pretrained.probe import PENALTIES, WHITENINGS, Features, Head, fit_heads
from foveal.parallel import world
from foveal.tasks.classify import Classification, Outcome, outcome_of, score, summary
from foveal.types import ClassificationScores


class Fitted(NamedTuple):
    head: Head
    features: dict[str, Features]  # By split.

    def outcome(self, split: str) -> Outcome:
        values, targets = self.features[split]
        return outcome_of(self.head(values).log_softmax(1), targets)

    def scores(self, labels: Sequence[str]) -> dict[str, ClassificationScores]:
        return {split: score(self.outcome(split), labels) for split in self.features if split != "train"}


@torch.no_grad()
def extract(trunk: Any, sets: dict[str, ImageSet], title: str, console: Console) -> dict[str, Features]:
    like, was_training, features = next(trunk.parameters()), trunk.training, {}
    trunk.eval()
    everyone = world.current()
    with console.counting(title, sum(map(len, sets.values()))) as advance:
        for split, images in sets.items():
            parts: list[Tensor] = []
            for batch in images.inputs(everyone.part(len(images))):
                parts.append(trunk.pooled(batch.to(like)).float().cpu())
                advance(len(batch) * everyone.size)
            features[split] = Features(everyone.all_cat(parts), images.targets)
    trunk.train(was_training)
    return features


def fit(
    features: dict[str, Features], sets: dict[str, ImageSet], task: Classification, *, classes: int, balance: bool
) -> Fitted:
    """The validation split chooses the settings. If it is trained on too, it is left out until that choice is made."""
    if not all(part.values.isfinite().all() for part in features.values()):
        raise ModelError("The backbone gives features that are not finite. Restore it, or --init's model, from a copy.")
    train, held_out = features["train"], set(sets["val"].samples)
    apart = torch.tensor([sample not in held_out for sample in sets["train"].samples])
    rest = Features(train.values[apart], train.targets[apart])
    solve = partial(fit_heads, num_classes=classes, balance=balance)
    heads = {
        (whitening, penalty): Fitted(head, features)
        for whitening in WHITENINGS
        for penalty, head in zip(PENALTIES, solve(rest, penalties=PENALTIES, whitening=whitening), strict=True)
    }
    whitening, penalty = max(heads, key=lambda key: task.rank(summary(score(heads[key].outcome("val"), task.labels))))
    if apart.all():
        return heads[whitening, penalty]
    return Fitted(solve(train, penalties=(penalty,), whitening=whitening)[0], features)
