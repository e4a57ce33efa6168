"""How well a detector finds and counts its trained classes with no example, and the rules by which it does so best."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch

from foveal.console import Console
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.prototypes import Rule
from foveal.parallel import world
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.metrics import Matches, MatchesByKey, average_precision, gathered, match_image, true_boxes
from foveal.tasks.detect.search import Boxes, merged, probabilities
from foveal.tasks.detect.sought import Parts, Sought

_OVERLAPS = 0.2, 0.3, 0.45, 0.6
_LOGITS = np.linspace(-4, 4, 81)  # The thresholds to try.
_NEARNESS = np.exp(-0.5 * ((_LOGITS[:, None] - _LOGITS) / 0.3) ** 2)  # By which their merits are smoothed.
_SHRINKAGE = 10  # With so many true boxes, a class's own evidence weighs as much as that of all the classes.


@torch.no_grad()
def parts_of(model: IADETR, features: ExampleFeatures, sought: Sought, scene: Scene) -> Parts:
    return [sought.in_view(model, target, view) for view, target in features.encoded(scene)]


def matched(found: Boxes, scene: Scene, label: str) -> Matches:
    return match_image(*found, true_boxes(scene, label), true_boxes(scene, label, crowds=True))


def class_scores(model: IADETR, features: ExampleFeatures, scenes: Sequence[Scene], console: Console) -> dict[str, Any]:
    """Every class is asked of every image. AP50 takes the boxes at any score, and the counts are those of `predict`."""
    sought, matches = Sought.trained(model), MatchesByKey()
    own = scenes[world.current().part(len(scenes))]
    with console.counting("Scoring the trained classes", len(own)) as advance:
        for scene in own:
            parts = parts_of(model, features, sought, scene)
            for is_counted, asked in ((False, sought.at(0.0)), (True, sought)):
                found, labels = asked.answer(parts)
                for label in sought.labels:
                    mine = Boxes(*(x[np.array([name == label for name in labels], bool)] for x in found))
                    matches.setdefault((label, 0, is_counted), []).append(matched(mine, scene, label))
            advance()
    matches, rows, errors = gathered(matches), list[dict[str, Any]](), 0
    for label, rule in sought.rules.items():
        ranked, counted = (matches[label, 0, x] for x in (False, True))
        true, error = sum(x.true for x in counted), sum(abs(len(x.scores) - x.true) for x in counted)
        scores = {"ap50": average_precision(ranked), "count_error": error / true} if true else {}
        counts = {"label": label, "boxes": true, "found": sum(len(x.scores) for x in counted)}
        rows.append(counts | {"ap50": None, "count_error": None} | scores | rule._asdict())
        errors += error
    if not (held := [row for row in rows if row["boxes"]]):
        return {}
    totals = {"map50": fmean(row["ap50"] for row in held), "count_error": errors / sum(row["boxes"] for row in held)}
    return totals | {"trained_classes": rows}


def best_rules(
    labels: Sequence[str], found: Sequence[tuple[Scene, Parts]], overlap: float
) -> tuple[float, dict[str, Rule]]:
    """One threshold for all the classes, and a rule for each. `overlap` is kept unless another does better.

    A rule's merit is its F1, less its count error, plus its overlap's AP50. A rare class leans on the others.
    """
    overlaps, matches = list(dict.fromkeys([overlap, *_OVERLAPS])), defaultdict(list)
    for scene, parts in found:
        for row, label in enumerate(labels):
            for index, value in enumerate(overlaps):
                boxes = merged((view[row].reaching(2 * _LOGITS[0]) for view in parts), value)
                matches[label, index].append(matched(boxes, scene, label))
    indices = range(len(overlaps))
    pooled = np.stack([_merits([x for label in labels for x in matches[label, index]]) for index in indices])

    def best(merits: np.ndarray) -> Rule:
        merits = merits + 0.005 * (np.arange(len(overlaps)) == 0)[:, None] - 1e-4 * np.abs(_LOGITS)
        index, at = np.unravel_index(merits.argmax(), merits.shape)
        return Rule(round(float(probabilities(_LOGITS)[at]), 3), overlaps[index])

    rules = {}
    for label in labels:
        true, own = sum(x.true for x in matches[label, 0]), np.stack([_merits(matches[label, x]) for x in indices])
        rules[label] = best((true * own + _SHRINKAGE * pooled) / (true + _SHRINKAGE))
    return best(pooled).threshold, rules


def _merits(matches: Sequence[Matches]) -> np.ndarray:
    """At each of the thresholds."""
    taken = [x.scores[:, None] >= _LOGITS for x in matches]
    counts, true = np.stack([x.sum(0) for x in taken]), np.array([x.true for x in matches])
    hits = sum(own[x.correct].sum(0) for own, x in zip(taken, matches, strict=True))
    f1 = 2 * hits / np.maximum(counts.sum(0) + true.sum(), 1)
    error = np.abs(counts - true[:, None]).sum(0) / max(true.sum(), 1)
    # Were wrong counts to weigh without limit, finding nothing would be the best rule for any hard class.
    return _NEARNESS @ (f1 - f1.max() * error.clip(max=2)) / _NEARNESS.sum(1) + average_precision(matches)
