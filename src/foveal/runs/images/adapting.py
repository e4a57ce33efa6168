"""What a run on a pretrained backbone does around the training loop."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.modalities.images.image_set import ImageSet
from foveal.engine import baseline
from foveal.engine.job import Job
from foveal.engine.loop import write_metrics
from foveal.engine.state import State
from foveal.models.classifier import Classifier
from foveal.models.pretrained.adapted import AdaptedModel, FeatureNorm
from foveal.models.pretrained.probe import Head
from foveal.runs.images import heads
from foveal.runs.images.start import Start
from foveal.storage import publishing
from foveal.tasks.classify import Classification, score, summary
from foveal.types import Adaptation, ClassificationScores

_CALIBRATION_IMAGES, _FORGETTING_IMAGES = 16, 64
_FEW = 64  # Training images, all of which pass through the model before each validation.


def _spread_over(images: ImageSet, most: int) -> torch.Tensor:
    """Inputs from all along the split, whose classes come one after another."""
    indices = torch.linspace(0, len(images) - 1, min(most, len(images))).round().long()
    return images.preprocessing.normalise(images.pixels(indices))


class Probe(NamedTuple):
    model: AdaptedModel
    scores: dict[str, ClassificationScores]  # By split.


def prepare(first: Start, sets: dict[str, ImageSet], task: Classification, console: Console) -> Probe:
    """Fit the linear probe, then give the head and the prompts their first values.

    The probe's test score is taken now, while the backbone is surely as it came. It steers nothing.
    """
    model, config = first.model, first.config
    assert isinstance(model, AdaptedModel)
    probe, balance = model if model.adapter.frozen else model.probe(), bool(config.input.balance)
    features = heads.extract(probe.trunk, sets, "Features for the linear probe", console)
    fitted = heads.fit(features, sets, task, classes=model.num_classes, balance=balance)
    if first.earlier_probe and not config.input.train_on_val:
        earlier = fitted._replace(head=Head.of(first.earlier_probe, features["train"]))
        fitted = max(fitted, earlier, key=lambda x: task.rank(summary(score(x.outcome("val"), task.labels))))
    fitted.head.install(probe)
    scores = fitted.scores(task.labels)
    if probe is model:
        return Probe(probe, scores)
    console.say(f"Linear probe: validation mean recall {scores['val']['mean_recall']:.1%}.")
    if first.new_head and config.adapt.start_from_probe:
        fitted.head.softened(features["train"]).install(model)
    if config.adapt.calibrate and first.new_prompts:
        calibrate(model, sets["train"])
    return Probe(probe, scores)


def calibrate(model: AdaptedModel, train: ImageSet) -> None:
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
    normed = isinstance(model, AdaptedModel) and isinstance(model.fc_norm, FeatureNorm)
    return FewShot(task.settings, task.validation, task.labels, train) if normed and 1 < len(train) <= _FEW else task


def keep_probe(state: State, out: Path) -> None:
    """The whole training of `linear`, whose head is the probe already."""
    scores = summary(state.run["probe"]["val"])
    publishing.write_weights(out, state.weights)
    write_metrics(out, [{"step": 0} | {f"val_{name}": value for name, value in scores.items()}])


class Verdict(NamedTuple):
    model: Classifier  # Into which the saved weights fit.
    refitted: bool = False
    beaten: dict[str, float] | None = None  # The adapted model's validation scores, if the probe was saved instead.


def settle(
    job: Job, model: AdaptedModel, sets: dict[str, ImageSet], task: Classification, config: TrainConfig, state: State
) -> Verdict:
    """Save the best on validation data: the adapted model, that with a head fitted as the probe's was, or the probe.

    The trained head has seen only windows and changing features. The fitted one sees whole frames, as predictions do.
    """
    scores, weights, refitted = state.progress.best_scores(), state.best, False
    if config.adapt.refit:
        model.load_own_state(state.best)
        chosen = {split: sets[split] for split in ("train", "val")}
        features = heads.extract(model.trunk, chosen, "Fitting the head again", job.console)
        fitted = heads.fit(features, sets, task, classes=model.num_classes, balance=bool(config.input.balance))
        theirs = summary(fitted.scores(task.labels)["val"])
        if refitted := config.input.train_on_val or task.rank(theirs) > task.rank(scores):
            fitted.head.install(model)
            scores, weights = theirs, model.own_state()
    beaten = baseline.wins(state, task, config, scores)
    if refitted:
        baseline.publish(job.out, state, weights, baseline=beaten)
    return Verdict(model.probe(), beaten=scores) if beaten else Verdict(model, refitted)


def account(model: AdaptedModel, validation: ImageSet, probe: Any, *, refitted: bool) -> Adaptation:
    """What the report says of the model as it was saved."""
    found: Any = model.adaptation(_spread_over(validation, _FORGETTING_IMAGES))
    return found | {"refitted": refitted, "probe": probe}
