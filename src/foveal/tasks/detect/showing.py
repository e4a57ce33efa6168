"""A detector's scores as lines and as a table, and the pictures of its report."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from foveal.data.layouts.boxes import Scene
from foveal.models.detector.iadetr import IADETR
from foveal.tasks.detect.counting import parts_of
from foveal.tasks.detect.episodes import Query
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.metrics import match_boxes, searcher, true_boxes
from foveal.tasks.detect.search import probabilities
from foveal.tasks.detect.sought import Sought
from foveal.tasks.output import ClassTable
from foveal.text import counted, percent

_FEW_BOXES = 5
_SHOWN = 6  # Seen classes in the report, as many unseen ones, and as many predictions.


def format_scores(scores: Mapping[str, Any]) -> str:
    lines, classes = [f"AP50, on {counted(scores['count'], 'image')}:"], scores["classes"]
    if scores.get("map50") is not None:
        lines.append(f"  predict, with no example: {scores['map50']:.1%} (count error {scores['count_error']:.1%})")
    for kind in ("seen", "unseen"):
        if (own := scores[f"{kind}_ap50"]) is not None:
            others = {
                "with no training": scores.get("untrained", {}).get(f"{kind}_ap50"),
                "with a wrong example": scores[f"{kind}_wrong_example_ap50"],
            }
            beside = "; ".join(f"{value:.1%} {words}" for words, value in others.items() if value is not None)
            lines.append(f"  find, {kind} classes: {own:.1%}" + f" ({beside})" * bool(beside))
    if few := sum(row["boxes"] < _FEW_BOXES for row in classes):
        lines.append(
            f"  This is rough: find met under {_FEW_BOXES} boxes for {few} of {counted(len(classes), 'class')}."
        )
    return "\n".join(lines)


def class_table(scores: Mapping[str, Any]) -> ClassTable:
    one_shot, trained = ({row["label"]: row for row in scores.get(key, ())} for key in ("classes", "trained_classes"))

    def cells(label: str) -> list[str]:
        own, predicted = one_shot.get(label, {}), trained.get(label, {})
        row = [label, "seen" if own.get("seen", True) else "unseen", f"{(predicted or own)['boxes']:,}"]
        row += [percent(own.get("ap50")), percent(own.get("wrong_example_ap50"))]
        return row + [percent(predicted.get("ap50")), f"{predicted['found']:,}" if predicted else "-"] * bool(trained)

    header = ["class", "", "boxes", "find AP50", "wrong example", *["predict AP50", "predicted"] * bool(trained)]
    return ClassTable(header, map(cells, sorted(one_shot | trained)), text_columns=2)


def searches(
    model: IADETR,
    features: ExampleFeatures,
    scenes: Sequence[Scene],
    queries: Sequence[Sequence[Query]],
    seen: Sequence[str],
    unseen: Sequence[str],
) -> list[Any]:
    """For classes from across the list, the first images that hold one and one that does not, however they went."""
    from foveal.report.detection import Search

    search, shown = searcher(model, features), list[Any]()
    first_draw = [(scene, x) for scene, own in zip(scenes, queries, strict=True) for x in own if x.draw == 0]
    for label in chain(*map(_across, (unseen, seen))):
        pairs = [(scene, x.example, true_boxes(scene, label)) for scene, x in first_draw if x.label == label]
        if not (holding := [pair for pair in pairs if len(pair[2])][:3]):
            continue
        example, lacking, results = holding[0][1], [pair for pair in pairs if not len(pair[2])], []
        for scene, _, true in holding + lacking[len(shown) * 7 % max(1, len(lacking)) :][:1]:
            found = search(scene, [example])[0]
            kept = (scores := probabilities(found.logits)) >= model.threshold
            correct = match_boxes(found.corners[kept], true, true_boxes(scene, label, crowds=True))[0]
            results.append((features.open(scene.path), true, found.corners[kept], scores[kept], correct))
        shown.append(Search.of(label, label in seen, features.open(example.scene.path), example.box.corners, results))
    return shown


def predictions(model: IADETR, features: ExampleFeatures, scenes: Sequence[Scene]) -> list[Any]:
    """Of images from across the split, however they went."""
    from foveal.report.detection import captioned

    sought, shown = Sought.trained(model), []
    for scene in _across([x for x in scenes if any(box.label in sought.rules for box in x.boxes)]):
        found, labels = sought.answer(parts_of(model, features, sought, scene))
        correct, names = np.zeros(len(labels), bool), np.array(labels, object)
        for label in set(labels):
            truth = true_boxes(scene, label), true_boxes(scene, label, crowds=True)
            correct[names == label] = match_boxes(found.corners[names == label], *truth)[0]
        true = np.concatenate([true_boxes(scene, label) for label in sought.rules])
        shown.append(captioned((features.open(scene.path), true, found.corners, found.logits, correct), labels))
    return shown


def _across(items: Sequence[Any]) -> Sequence[Any]:
    return items[:: max(1, math.ceil(len(items) / _SHOWN))]
