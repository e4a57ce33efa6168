"""From a model's logits to probabilities and labels, and the thresholds that --recall asks for."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from foveal.text import counted, one_line
from foveal.types import ThresholdScore

_CONFIDENCE = 0.95
_TINY = 1e-12


@dataclass(frozen=True)
class Rule:
    """Each tuple is empty, or has an entry for each class.

    Args:
        multi_label: Each class is judged by itself, and is named from a probability of a half.
        offsets: What calibration added to the logits for the classes' shares. The label is chosen without it, so that
            a rare class is named as readily as training meant it to be.
        thresholds: Where above 0, the class is named just if its probability is at least this.
        recalls: What those are to reach.
    """

    multi_label: bool = False
    offsets: tuple[float, ...] = ()
    thresholds: tuple[float, ...] = ()
    recalls: tuple[float, ...] = ()

    def require_classes(self, count: int) -> None:
        sizes = {len(self.offsets), len(self.thresholds), len(self.recalls)}
        if not sizes <= {0, count} or len(self.thresholds) != len(self.recalls):
            raise ValueError("its decisions do not match its classes")
        if not all(0 <= x <= 1 for x in (*self.thresholds, *self.recalls)):
            raise ValueError("its thresholds are not from 0 to 1")

    @property
    def thresholded(self) -> list[int]:
        return [index for index, threshold in enumerate(self.thresholds) if threshold]

    def probabilities(self, logits: Float[Tensor, "n classes"]) -> Float[Tensor, "n classes"]:
        return logits.sigmoid() if self.multi_label else logits.log_softmax(1).exp()

    def decide(self, logits: Float[Tensor, "n classes"]) -> Tensor:
        """Each row's class, or with `multi_label` whether it has each class."""
        if self.multi_label:
            return logits.sigmoid() >= torch.tensor([x or 0.5 for x in self.thresholds] or 0.5)
        merits = logits - torch.tensor(self.offsets or 0.0)
        if not self.thresholded:
            return merits.argmax(1)
        thresholds = torch.tensor(self.thresholds)
        leads = (self.probabilities(logits) / thresholds).where(thresholds > 0, 0)
        is_due = (leads.amax(1) >= 1) | (thresholds > 0).all()
        return leads.argmax(1).where(is_due, merits.where(thresholds == 0, -math.inf).argmax(1))

    def meeting(self, recalls: Mapping[int, float], probabilities: Tensor, truth: Bool[Tensor, "n classes"]) -> "Rule":
        """With a threshold for each of these classes, from held-out predictions, if those have a case of it."""
        recalls = {index: recall for index, recall in recalls.items() if truth[:, index].any()}
        classes = range(truth.shape[1] * bool(recalls))
        found = (threshold_for(recalls[i], probabilities[:, i], truth[:, i]) if i in recalls else 0.0 for i in classes)
        return replace(self, thresholds=tuple(found), recalls=tuple(recalls.get(i, 0.0) for i in classes))

    def in_words(self) -> str:
        """For an export, whose description has the fields under `decisions`."""
        if self.multi_label:
            return "Name each class whose sigmoid is at least its entry of `thresholds`, or 0.5 if that is 0 or absent."
        usual = "the class whose logit, less its entry of any `offsets`, is greatest."
        if not self.thresholded:
            return f"The label is {usual}"
        return (
            "Of the classes whose entry of `thresholds` is above 0, the label is the one whose probability is the "
            f"greatest multiple of it, if that is at least 1. Otherwise it is, among the others, {usual}"
        )


def threshold_for(recall: float, scores: Tensor, is_case: Tensor) -> float:
    """A new case is as likely to fall in any of the n + 1 gaps between n known ones, so it may miss that share of gaps.

    The threshold lies halfway, in log-odds, down to the next lower score. With too few cases to give up even one gap,
    it is below them all, and no higher than a half.
    """
    cases, misses = scores[is_case].sort().values, math.floor((int(is_case.sum()) + 1) * (1 - recall) + 1e-9)
    least = cases[max(0, misses - 1)].double()
    lower = scores[scores < least]
    odds = torch.stack([least, lower.max().double() if len(lower) else least / 4]).logit(_TINY)
    # Rounded down, so that it reads well.
    found = min(float(odds.mean().sigmoid()), float(least) * (1 - 1e-6), 1.0 if misses else 0.5)
    digits = 2 - math.floor(math.log10(max(_TINY, min(found, 1 - found))))
    return max(_TINY, math.floor(found * 10**digits) / 10**digits)


def threshold_scores(rule: Rule, named: Tensor, truth: Tensor, classes: Sequence[str]) -> list[ThresholdScore]:
    """`named` and `truth` have a column for each of `rule.thresholded`."""
    from scipy.stats import beta  # Slow to import.

    found: list[ThresholdScore] = []
    for index, said, is_case in zip(rule.thresholded, named.T, truth.T, strict=True):
        cases, caught = int(is_case.sum()), int((said & is_case).sum())
        found.append(
            {
                "label": classes[index],
                "target": rule.recalls[index],
                "threshold": rule.thresholds[index],
                "cases": cases,
                "caught": caught,
                "least_recall": float(beta.ppf(1 - _CONFIDENCE, caught, cases - caught + 1)) if caught else 0.0,
                "others": len(is_case) - cases,
                "false_alarms": int((said & ~is_case).sum()),
            }
        )
    return found


def threshold_in_words(score: Mapping[str, Any], noun: str) -> str:
    """What it catches, what that costs, and how sure that is."""
    target, cases, others, alarms = (score[key] for key in ("target", "cases", "others", "false_alarms"))
    words = f"{one_line(score['label'])} is named from a score of {score['threshold']:.6g}, for a recall of "
    cost = f"{counted(alarms, 'false alarm')} among {counted(others, f'other {noun}')}"
    cost += f" ({alarms / others:.1%})" if others else ""
    if not cases:
        return f"{words}{100 * target:g}%. There is no case here, and {cost}."
    words += f"{100 * target:g}%. That catches {score['caught']:,} of {cases:,}, with {cost}."
    words += f" With 95% confidence the recall is at least {score['least_recall']:.1%}"
    if score["least_recall"] >= target:
        return f"{words}."
    if target < 1 and cases < (needed := math.ceil(math.log(1 - _CONFIDENCE) / math.log(target))):
        return f"{words}: to show {100 * target:g}% takes at least {needed:,} cases, with none missed."
    return f"{words}, so {100 * target:g}% is not shown."
