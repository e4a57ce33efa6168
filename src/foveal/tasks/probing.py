"""The baseline of classification and segmentation: a model's last linear layer, fitted by logistic regression."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from foveal.models.last_layer import last_layer
from foveal.models.pretrained.probe import Features, fit_heads
from foveal.parallel import world
from foveal.tasks.base import Baseline, Task


class ProbedTask(Task):
    """Without a backbone, the probe is the whole model as it starts, with only that layer fitted."""

    penalty = 1.0

    @property
    def baseline_name(self) -> str:  # type: ignore[override]
        encoder = "--init's encoder" if self.config.init else "the untrained encoder"
        return "the linear probe" + f" of {encoder}" * (not self.adapting)

    def sample_features(self, headless: Any) -> Sequence[tuple[Tensor, Tensor]]:
        """The model's outputs, and their targets, for this process's part of a bounded sample of the training split."""
        raise NotImplementedError

    def initialize(self) -> Baseline | None:
        return self.fit_probe(deepcopy(self.model)) if self.config.adapt.fallback else None

    def baseline_model(self) -> Any:
        return self.model

    @torch.no_grad()
    def fit_probe(self, model: Any) -> Baseline | None:
        """In place. None if there is nothing to fit."""
        if not (found := last_layer(model, len(self.classes))):
            return None
        name, layer = found
        model.set_submodule(name, nn.Identity())  # So that the model gives the features which that layer reads.
        parts = self.sample_features(model.eval())
        model.set_submodule(name, layer)
        features = Features(*(world.current().all_cat([part[i] for part in parts]) for i in range(2)))
        if not len(features.targets) or not features.values.isfinite().all():
            return None
        balance = bool(self.config.input.balance)
        fit_heads(features, len(self.classes), balance=balance, penalties=(self.penalty,))[0].fold_into(layer)
        scores = self.validate(model)
        self.job.console.say(f"Linear probe: validation {self.metric.name} {self.headline(scores)}.")
        return Baseline(model, scores)


def evenly(size: int, most: int) -> tuple[slice, int]:
    """This process's part of at most so many evenly spaced inputs, and how many those are in all."""
    chosen = range(0, size, -(-size // most))
    own = chosen[world.current().part(len(chosen))]
    return slice(own.start, own.stop, own.step), len(chosen)
