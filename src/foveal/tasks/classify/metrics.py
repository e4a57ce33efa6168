"""The scores of a classifier."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.parallel import world
from foveal.tasks.classify.decisions import Rule, threshold_scores
from foveal.types import ClassificationScores, ClassScore

_BINS = 15


class Predictions(NamedTuple):
    """What a model made of each sample of a split. With several labels, the first two have a mark for each class."""

    targets: Tensor
    predicted: Tensor
    confidence: Tensor  # The probability of `predicted`. With several labels, how sure the worst mistake was.
    loss: Tensor  # Cross-entropy; NaN where the model lacks the sample's class, and infinite where it gave NaN.
    logs: Tensor  # Of each class's probability, or with several labels its odds. No columns if they would be too many.

    @property
    def is_wrong(self) -> Tensor:
        return (self.targets != self.predicted).view(len(self.targets), -1).any(1)

    def marks(self, classes: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Whether each sample has each of these classes, and whether it was given it."""
        own = torch.tensor(classes, dtype=torch.long)
        truth, named = (x[:, own] if x.ndim == 2 else x[:, None] == own for x in (self.targets, self.predicted))
        return truth, named

    def claims(self) -> tuple[Tensor, Tensor]:
        """The probabilities that were stated, and whether each came true."""
        if self.targets.ndim == 2:
            return self.logs.sigmoid().flatten(), self.targets.flatten()
        return self.confidence, ~self.is_wrong


def predictions_of(logits: Tensor, targets: Tensor, rule: Rule | None = None, *, whole: bool = True) -> Predictions:
    predicted = (rule or Rule(targets.ndim == 2)).decide(logits)
    if targets.ndim == 2:
        loss = F.binary_cross_entropy_with_logits(logits, targets.float(), reduction="none").mean(1)
        confidence = (logits.sigmoid() - targets.float()).abs().amax(1)
        return Predictions(targets, predicted, confidence, loss.nan_to_num(math.inf, math.inf), logits)
    logs, known = logits.log_softmax(1), targets < logits.shape[1]
    loss = F.nll_loss(logs, targets.where(known, 0), reduction="none").nan_to_num(math.inf, math.inf)
    confidence = logs.gather(1, predicted[:, None])[:, 0].exp()
    return Predictions(
        targets, predicted, confidence, loss.where(known, torch.nan), logs[:, : None if whole else 0].clone()
    )


def gathered(parts: Sequence[Predictions]) -> Predictions:
    """Those of every process."""
    fields = range(len(Predictions._fields))
    return Predictions(*(world.current().all_cat([part[i] for part in parts]) for i in fields))


def wilson_interval(correct: int, count: int) -> list[float]:
    """The 95% interval of a proportion. Unlike the normal approximation it holds up near 0 and 1."""
    z2, p = 1.959963984540054**2, correct / count
    centre, half = correct + z2 / 2, math.sqrt(z2 * (count * p * (1 - p) + z2 / 4))
    return [max(0.0, min(p, (centre - half) / (count + z2))), min(1.0, max(p, (centre + half) / (count + z2)))]


def score(found: Predictions, labels: Sequence[str], rule: Rule | None = None) -> ClassificationScores:
    """With the `rule` that made the predictions, also the slower scores that only a finished model needs."""
    several, size, pairs = found.targets.ndim == 2, len(labels), Counter[tuple[int, int]]()
    if several:
        counts, named, hits = (x.sum(0).tolist() for x in (*found[:2], found.targets & found.predicted))
    else:
        counts, named, hits = (
            x.bincount(minlength=size).tolist() for x in (*found[:2], found.targets[~found.is_wrong])
        )
        pairs.update(zip(*(x[found.is_wrong].tolist() for x in found[:2]), strict=True))
    ranking = ranking_scores(found) if rule or several else {}

    def ratio(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    classes: list[ClassScore] = [
        {
            "label": label,
            "count": counts[i],
            "precision": ratio(hits[i], named[i]),
            "recall": ratio(hits[i], counts[i]),
            "f1": ratio(2 * hits[i], counts[i] + named[i]),
            "auc": ranking[i][0] if i in ranking else None,
            "ap": ranking[i][1] if i in ranking else None,
        }
        for i, label in enumerate(labels)
    ]
    if size == 2 and not several and len(ranking) == 2:  # As usual with two classes, the rarer is the one looked for.
        ranking.pop(int(counts[1] > counts[0]))
    count, correct = len(found.targets), int((~found.is_wrong).sum())
    scores: ClassificationScores = {
        "count": count,
        "accuracy": correct / count,
        "accuracy_interval": wilson_interval(correct, count),
        "mean_recall": fmean([x["recall"] or 0.0 for x in classes if x["count"]] or [0.0]),
        "auc": fmean(x[0] for x in ranking.values()) if ranking else None,
        "ap": fmean(x[1] for x in ranking.values()) if ranking else None,
        "ece": sum(n * abs(stated - true) for n, stated, true in reliability(found)) / len(found.claims()[0]),
        "loss": float(found.loss.nanmean().nan_to_num(0, math.inf)),
        "classes": classes,
        "confusions": [{"label": labels[i], "predicted": labels[j], "count": n} for (i, j), n in pairs.most_common()],
    }
    if several:
        scores["f1"] = fmean([x["f1"] or 0.0 for x in classes if x["count"]] or [0.0])
    if rule and rule.thresholded:
        truth, said = found.marks(rule.thresholded)
        scores["thresholds"] = threshold_scores(rule, said, truth, labels)
    return scores


def reliability(found: Predictions, bins: int = _BINS) -> list[tuple[int, float, float]]:
    """For each of the equal bins of probability that has any: its count, its mean, and the fraction that came true."""
    stated, true = found.claims()
    place = (stated.nan_to_num() * bins).long().clamp(max=bins - 1)
    sums = (place.bincount(x.double()).tolist() for x in (torch.ones(len(place)), stated, true))
    return [(round(n), a / n, b / n) for n, a, b in zip(*sums, strict=True) if n]


def ranking_scores(found: Predictions) -> dict[int, tuple[float, float]]:
    """The area under the ROC curve and the average precision of each class that some have and some lack."""
    from sklearn.metrics import average_precision_score, roc_auc_score  # Slow to import.

    scores = {}
    for index, logs in enumerate(found.logs.T if found.logs.isfinite().all() else ()):
        if 0 < (truth := found.marks([index])[0][:, 0]).sum() < len(truth):
            if found.targets.ndim == 1:  # As odds, since probabilities near 1 all round to it.
                logs, sure = logs.clone(), logs > -1e-3
                logs[sure] = -found.logs[sure].index_fill(1, torch.tensor(index), -math.inf).logsumexp(1)
            scores[index] = float(roc_auc_score(truth, logs)), float(average_precision_score(truth, logs))
    return scores


def one_of_each(targets: Tensor, most: int) -> Tensor:
    """The indices of one of each class in turn, so that a rare class shows too."""
    targets, order = targets.sort(stable=True)
    return order[(torch.arange(len(targets)) - torch.searchsorted(targets, targets)).argsort(stable=True)[:most]]


def worst_mistakes(found: Predictions, most: int) -> list[int]:
    """The wrong answers that the model was most confident of."""
    wrong = found.is_wrong.nonzero()[:, 0]
    return wrong[found.confidence[wrong].argsort(descending=True, stable=True)][:most].tolist()
