"""What a run on a pretrained backbone does around the training loop."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig
from foveal.data.images.image_set import ImageSet
from foveal.models.pretrained.adapted import AdaptedViT, FeatureNorm
from foveal.models.pretrained.probe import PENALTIES, fit_heads
from foveal.nn.prompts import GatedPrompts
from foveal.runs.console import Console
from foveal.runs.images import heads
from foveal.runs.measuring.costs import count_parameters
from foveal.runs.storage import publishing
from foveal.runs.training.loop import write_metrics
from foveal.runs.training.state import State
from foveal.tasks.classify import Classification, summary
from foveal.types import Adaptation, ClassificationScores

_CALIBRATION_IMAGES, _FORGETTING_IMAGES = 16, 64
_FEW = 64  # Training images, all of which pass through the model before each validation.


def _spread_over(images: ImageSet, most: int) -> torch.Tensor:
    """Inputs from all along the split, whose classes come one after another."""
    indices = torch.linspace(0, len(images) - 1, min(most, len(images))).round().long()
    return images.preprocessing.normalise(images.pixels(indices))


def prepare(
    model: AdaptedViT,
    sets: dict[str, ImageSet],
    task: Classification,
    config: TrainConfig,
    console: Console,
    *,
    new_head: bool,
) -> dict[str, ClassificationScores]:
    """Fit the linear probe and return its scores, then give the head and the prompts their first values.

    The probe's test score is taken now, while the backbone is surely as it came. It steers nothing.
    """
    features = heads.extract(model.without_prompts().trunk, sets, "Features for the linear probe", console)
    balance = bool(config.input.balance)
    probe = heads.fit(features, sets, task, classes=model.num_classes, balance=balance)
    scores = probe.scores(task.labels)
    if model.method == "linear":
        probe.head.install(model)
        return scores
    console.say(f"Linear probe: validation {scores['val']['accuracy']:.1%}.")
    if new_head and config.adapt.start_from_probe:
        # The probe itself is already sure of every training image, which would leave the prompts nothing to learn.
        (unsure,) = fit_heads(features["train"], model.num_classes, balance=balance, penalties=PENALTIES[:1])
        unsure.install(model)
    if config.adapt.calibrate and not config.init:
        calibrate(model, sets["train"])
    return scores


def calibrate(model: AdaptedViT, train: ImageSet) -> None:
    model.calibrate(_spread_over(train, _CALIBRATION_IMAGES).to(next(model.parameters())))


@dataclass(frozen=True)
class FewShot(Classification):
    """In a run of few steps, the head's running statistics lag far behind the features. This takes exact ones."""

    train: ImageSet

    def validate(self, model: Any) -> dict[str, float]:
        features = heads.extract(model.trunk, {"train": self.train}, "", Console(quiet=True))["train"].values
        model.fc_norm.running_mean.copy_(features.mean(0))
        model.fc_norm.running_var.copy_(features.var(0))
        return super().validate(model)


def task_for(model: object, task: Classification, train: ImageSet) -> Classification:
    normed = isinstance(model, AdaptedViT) and isinstance(model.fc_norm, FeatureNorm)
    return FewShot(task.settings, task.validation, task.labels, train) if normed and 1 < len(train) <= _FEW else task


def keep_probe(state: State, out: Path) -> None:
    """The whole training of `linear`, whose head is the probe already."""
    scores = summary(state.run["probe"]["val"])
    publishing.write_weights(out, state.weights)
    write_metrics(out, [{"step": 0} | {f"val_{name}": value for name, value in scores.items()}])


def refit(
    model: AdaptedViT,
    sets: dict[str, ImageSet],
    task: Classification,
    config: TrainConfig,
    console: Console,
    *,
    state: State,
    out: Path,
) -> bool:
    """Fit the kept model's head again, on unaugmented images, and keep that head if validation prefers it."""
    model.load_own_state(state.best)
    chosen = {split: sets[split] for split in ("train", "val")}
    features = heads.extract(model.trunk, chosen, "Fitting the head again", console)
    fitted = heads.fit(features, sets, task, classes=model.num_classes, balance=bool(config.input.balance))
    scores = summary(fitted.scores(task.labels)["val"])
    if not config.input.train_on_val and task.rank(scores) <= task.rank(state.progress.best_scores()):
        return False
    fitted.head.install(model)
    publishing.write_weights(out, model.own_state())
    return True


def account(model: AdaptedViT, validation: ImageSet, probe: Any, *, refitted: bool) -> Adaptation:
    """What the report says of the model as it was saved."""
    prompts = model.trunk.prompts
    inputs = _spread_over(validation, _FORGETTING_IMAGES if model.method == "lspt" else 1)
    return {
        "method": model.method,
        "backbone": model.describe()["backbone"]["name"],
        "parameters": {
            "backbone": model.backbone_size(),
            "method": count_parameters(prompts) if prompts else 0,
            "head": count_parameters(model.head),
            "trained": count_parameters(model, trained=True),
        },
        "forgetting": model.forgetting(inputs.to(next(model.parameters()))) if prompts else None,
        "selection": prompts.selection() if isinstance(prompts, GatedPrompts) else None,
        "refitted": refitted,
        "probe": probe,
    }
