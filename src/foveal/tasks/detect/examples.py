"""The searches that a detector's report shows."""

import math
from collections.abc import Sequence

from foveal.data.io.images.decoding import open_image
from foveal.data.layouts.boxes import Scene
from foveal.report.detection import Search
from foveal.tasks.detect.average_precision import judge
from foveal.tasks.detect.episodes import Question
from foveal.tasks.detect.scoring import Answer, true_boxes
from foveal.tasks.detect.search import probabilities
from foveal.tasks.detect.splits import Classes

_SHOWN = 6  # Of each kind of class.


def searches(
    answer: Answer, classes: Classes, scenes: Sequence[Scene], asked: list[list[Question]], threshold: float
) -> list[Search]:
    """For classes from across the list, the first images that hold one and one that does not, however they went."""
    shown: list[Search] = []
    for labels in (classes.unseen, classes.seen):
        for label in labels[:: max(1, math.ceil(len(labels) / _SHOWN))]:
            pairs = [
                (s, x) for s, own in zip(scenes, asked, strict=True) for x in own if (x.label, x.draw) == (label, 0)
            ]
            holding = [pair for pair in pairs if len(true_boxes(pair[0], label))][:3]
            lacking = [pair for pair in pairs if not len(true_boxes(pair[0], label))]
            if not holding:
                continue
            example, results = holding[0][1].example, []
            for scene, _ in holding + lacking[len(shown) * 7 % max(1, len(lacking)) :][:1]:
                found, true = answer(scene, [example])[0], true_boxes(scene, label)
                kept = (chances := probabilities(found.logits)) >= threshold
                right = judge(found.corners[kept], true, true_boxes(scene, label, crowds=True))[0]
                results.append((open_image(scene.path), true, found.corners[kept], chances[kept], right))
            shown.append(
                Search.of(label, label in classes.seen, open_image(example.scene.path), example.box.corners, results)
            )
    return shown
