"""The scores of a classifier."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.parallel import world
from foveal.types import ClassificationScores, ClassScore


class Predictions(NamedTuple):
    """What a model made of each sample of a split."""

    targets: Tensor
    predicted: Tensor
    confidence: Tensor  # The probability of `predicted`.
    loss: Tensor  # Cross-entropy; NaN where the model lacks the sample's class, and infinite where it gave NaN.


def predictions_of(logs: Tensor, targets: Tensor) -> Predictions:
    known = targets < logs.shape[1]
    loss = F.nll_loss(logs, targets.where(known, 0), reduction="none").nan_to_num(math.inf, math.inf)
    top, predicted = logs.max(1)
    return Predictions(targets, predicted, top.exp(), loss.where(known, torch.nan))


def gathered(parts: Sequence[Predictions]) -> Predictions:
    """Those of every process."""
    fields = range(len(Predictions._fields))
    return Predictions(*(world.current().all_cat([part[i] for part in parts]) for i in fields))


def wilson_interval(correct: int, count: int) -> list[float]:
    """The 95% interval of a proportion. Unlike the normal approximation it holds up near 0 and 1."""
    z2, p = 1.959963984540054**2, correct / count
    centre, half = correct + z2 / 2, math.sqrt(z2 * (count * p * (1 - p) + z2 / 4))
    return [max(0.0, min(p, (centre - half) / (count + z2))), min(1.0, max(p, (centre + half) / (count + z2)))]


def score(found: Predictions, labels: Sequence[str]) -> ClassificationScores:
    targets, predicted = found.targets.tolist(), found.predicted.tolist()
    matrix, counts, predictions = Counter(zip(targets, predicted, strict=True)), Counter(targets), Counter(predicted)

    def ratio(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    classes: list[ClassScore] = [
        {
            "label": label,
            "count": counts[i],
            "precision": ratio(matrix[i, i], predictions[i]),
            "recall": ratio(matrix[i, i], counts[i]),
            "f1": ratio(2 * matrix[i, i], counts[i] + predictions[i]),
        }
        for i, label in enumerate(labels)
    ]
    correct = sum(matrix[i, i] for i in counts)
    return {
        "count": len(targets),
        "accuracy": correct / len(targets),
        "accuracy_interval": wilson_interval(correct, len(targets)),
        "mean_recall": math.fsum(matrix[i, i] / count for i, count in counts.items()) / len(counts),
        "loss": float(found.loss.nanmean().nan_to_num(0, math.inf)),
        "classes": classes,
        "confusions": [
            {"label": labels[i], "predicted": labels[j], "count": count}
            for (i, j), count in matrix.most_common()
            if i != j
        ],
    }


def ranking_scores(logits: Tensor, targets: Tensor) -> tuple[float, float] | None:
    """The area under the ROC curve and the average precision, each class against the rest. None with one class."""
    from sklearn.metrics import average_precision_score, roc_auc_score  # Slow to import.

    present = [label for label in targets.unique().tolist() if label < logits.shape[1]]
    if len(present) < 2 or not logits.isfinite().all():
        return None
    truth, found = (
        (targets[:, None] == torch.tensor(present)).numpy(),
        logits.double().log_softmax(1)[:, present].numpy(),
    )
    return float(roc_auc_score(truth, found)), float(average_precision_score(truth, found))


def one_of_each(targets: Tensor, most: int) -> Tensor:
    """The indices of one of each class in turn, so that a rare class shows too."""
    targets, order = targets.sort(stable=True)
    return order[(torch.arange(len(targets)) - torch.searchsorted(targets, targets)).argsort(stable=True)[:most]]


def worst_mistakes(found: Predictions, most: int) -> list[int]:
    """The wrong answers that the model was most confident of."""
    wrong = (found.targets != found.predicted).nonzero()[:, 0]
    return wrong[found.confidence[wrong].argsort(descending=True, stable=True)][:most].tolist()
