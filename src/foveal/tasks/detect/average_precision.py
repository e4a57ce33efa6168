"""Average precision at an overlap of 0.5, with the detections of a class pooled over all images."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

OVERLAP = 0.5


def judge(
    found: Float[np.ndarray, "n 4"], true: Float[np.ndarray, "t 4"], crowds: Float[np.ndarray, "c 4"]
) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Which detections are right, and which count at all. They come as corners, the surest first.

    As in COCO's evaluation, each takes the free true box that it fits best, and a wrong one is forgiven if half of it
    lies in a crowd.
    """
    right, counts = np.zeros(len(found), bool), np.ones(len(found), bool)
    if len(true):
        shared = _shared(found, true)
        fits = shared / np.maximum(_area(found)[:, None] + _area(true) - shared, 1e-12)
        for index in (fits.max(1) >= OVERLAP).nonzero()[0]:
            if fits[index, best := fits[index].argmax()] >= OVERLAP:
                right[index], fits[:, best] = True, 0
    if len(crowds):
        counts = right | (_shared(found, crowds).max(1) < OVERLAP * _area(found))
    return right, counts


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _shared(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2])).clip(0).prod(2)


class Tally:
    """The detections of one class, or of several together."""

    def __init__(self, parts: Iterable["Tally"] = ()) -> None:
        self.true, self._scores, self._right = 0, [np.zeros(0, np.float32)], [np.zeros(0, bool)]
        for part in parts:
            self.true += part.true
            self._scores += part._scores
            self._right += part._right

    def add(self, boxes: np.ndarray, scores: np.ndarray, true: np.ndarray, crowds: np.ndarray) -> None:
        """One image's, the surest first."""
        right, counts = judge(boxes, true, crowds)
        self.true += len(true)
        self._scores.append(scores[counts])
        self._right.append(right[counts])

    def to_json(self) -> list[Any]:
        return [self.true, np.concatenate(self._scores).tolist(), np.concatenate(self._right).tolist()]

    def add_json(self, true: int, scores: list[float], right: list[bool]) -> None:
        self.true += true
        self._scores.append(np.array(scores, np.float32))
        self._right.append(np.array(right, bool))

    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each distinct score, falling, with the precision and recall down to it. Ties never depend on their order."""
        scores, right = np.concatenate(self._scores), np.concatenate(self._right)
        order = np.argsort(-scores)
        ends = np.diff(scores[order], append=-np.inf).nonzero()[0]
        hits = right[order].cumsum()[ends]
        return scores[order][ends], hits / (ends + 1), hits / max(self.true, 1)

    def average_precision(self) -> float:
        """The area under the curve's upper envelope, as VOC has had it since 2010."""
        _, precision, recall = self.curve()
        return float(np.maximum.accumulate(precision[::-1])[::-1] @ np.diff(recall, prepend=0))

    def best_threshold(self) -> float | None:
        """The score of the best F1. None if nothing was found."""
        scores, precision, recall = self.curve()
        f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
        return float(scores[f1.argmax()]) if f1.any() else None
