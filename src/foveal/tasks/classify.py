"""One label for each input."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foveal.config import Optim
from foveal.data.modalities.images.image_set import ImageSet
from foveal.models.defocus.classifier import loss_terms
from foveal.parallel import world
from foveal.types import Batch, ClassificationScores, ClassScore


class Outcome(NamedTuple):
    """What a model made of each sample of a split."""

    targets: Tensor
    predicted: Tensor
    confidence: Tensor  # The probability of `predicted`.
    loss: Tensor  # Cross-entropy; NaN where the model lacks the sample's class, and infinite where it gave NaN.


def criterion(settings: Optim, logits: Tensor, targets: Tensor) -> Tensor:
    logits, smoothing = logits.float(), settings.smoothing
    if settings.loss == "ce":
        return F.cross_entropy(logits, targets, label_smoothing=smoothing)
    if targets.ndim == 1:
        targets = F.one_hot(targets, logits.shape[1]).float()
    return F.binary_cross_entropy_with_logits(logits, targets * (1 - smoothing) + smoothing / logits.shape[1])


class RankedByRecall:
    """What the tasks that give one label have in common."""

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """By mean recall, since accuracy rewards ignoring a rare class. Small splits often tie; then by loss."""
        return scores["mean_recall"], -scores["loss"]

    def status(self, scores: Mapping[str, float]) -> str:
        return f"validation mean recall {scores['mean_recall']:.1%}"


@dataclass(frozen=True)
class Classification(RankedByRecall):
    settings: Optim
    validation: ImageSet
    labels: Sequence[str]  # The model's classes, then any that occur only outside training.
    auxiliary: bool = field(default=False, kw_only=True)  # Whether the model has a second head to train.

    def loss(self, model: nn.Module, batch: Batch, progress: float) -> dict[str, Tensor]:
        if not self.auxiliary:
            return {self.settings.loss: criterion(self.settings, model(batch.inputs), batch.targets)}
        own, auxiliary = loss_terms(
            model(batch.inputs, auxiliary=True), batch.targets, partial(criterion, self.settings)
        )
        return {self.settings.loss: own, "auxiliary": auxiliary}

    def validate(self, model: nn.Module) -> dict[str, float]:
        own = world.current().part(len(self.validation))
        return summary(score(judge(model, self.validation.inputs(own), self.validation.targets[own]), self.labels))


@torch.inference_mode()
def log_probabilities(model: nn.Module, inputs: Tensor) -> Tensor:
    return model(inputs.to(next(model.parameters()))).float().log_softmax(1).cpu()


def judge(model: nn.Module, inputs: Iterable[Tensor], targets: Tensor) -> Outcome:
    """Among several processes, each gives its own part, and all get the outcome of the whole."""
    parts, start = [], 0
    for batch in inputs:
        logs = log_probabilities(model, batch)
        parts.append(outcome_of(logs, targets[start : start + len(logs)]))
        start += len(logs)
    return joined(parts)


def joined(parts: Sequence[Outcome]) -> Outcome:
    """Those of every process."""
    return Outcome(*(world.current().all_cat([part[i] for part in parts]) for i in range(len(Outcome._fields))))


def outcome_of(logs: Tensor, targets: Tensor) -> Outcome:
    known = targets < logs.shape[1]
    loss = (
        F.nll_loss(logs, targets.where(known, 0), reduction="none")
        .nan_to_num(math.inf, math.inf)
        .where(known, torch.nan)
    )
    top, predicted = logs.max(1)
    return Outcome(targets, predicted, top.exp(), loss)


def summary(scores: ClassificationScores) -> dict[str, float]:
    return {"loss": scores["loss"], "accuracy": scores["accuracy"], "mean_recall": scores["mean_recall"]}


def wilson_interval(right: int, count: int) -> list[float]:
    """The 95% interval of a proportion. Unlike the normal approximation it holds up near 0 and 1."""
    z2, share = 1.959963984540054**2, right / count
    centre, half = right + z2 / 2, math.sqrt(z2 * (count * share * (1 - share) + z2 / 4))
    return [max(0.0, min(share, (centre - half) / (count + z2))), min(1.0, max(share, (centre + half) / (count + z2)))]


def score(outcome: Outcome, labels: Sequence[str]) -> ClassificationScores:
    targets, predicted = outcome.targets.tolist(), outcome.predicted.tolist()
    cells, counts, claims = Counter(zip(targets, predicted, strict=True)), Counter(targets), Counter(predicted)

    def ratio(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    classes: list[ClassScore] = [
        {
            "label": label,
            "count": counts[i],
            "precision": ratio(cells[i, i], claims[i]),
            "recall": ratio(cells[i, i], counts[i]),
            "f1": ratio(2 * cells[i, i], counts[i] + claims[i]),
        }
        for i, label in enumerate(labels)
    ]
    right = sum(cells[i, i] for i in counts)
    return {
        "count": len(targets),
        "accuracy": right / len(targets),
        "accuracy_interval": wilson_interval(right, len(targets)),
        "mean_recall": math.fsum(cells[i, i] / count for i, count in counts.items()) / len(counts),
        "loss": float(outcome.loss.nanmean().nan_to_num(0, math.inf)),
        "classes": classes,
        "confusions": [
            {"label": labels[i], "predicted": labels[j], "count": count}
            for (i, j), count in cells.most_common()
            if i != j
        ],
    }


def one_of_each(targets: Tensor, most: int) -> Tensor:
    """Of sorted targets, the indices of one of each class in turn, so that a rare class shows too."""
    return (torch.arange(len(targets)) - torch.searchsorted(targets, targets)).argsort(stable=True)[:most]


def worst_mistakes(outcome: Outcome, most: int) -> list[int]:
    """The wrong answers that the model was surest of."""
    wrong = (outcome.targets != outcome.predicted).nonzero()[:, 0]
    return wrong[outcome.confidence[wrong].argsort(descending=True, stable=True)][:most].tolist()
