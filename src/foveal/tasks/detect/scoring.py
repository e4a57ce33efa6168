"""A detector's AP50 on annotated images, by class, with seen and unseen classes apart."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from itertools import chain
from statistics import fmean
from typing import Any

import numpy as np
import torch

from foveal.console import Console
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding
from foveal.parallel import world
from foveal.tasks.detect.average_precision import Tally
from foveal.tasks.detect.episodes import Instance, Question
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.search import Boxes, joined, look, merged

MOST_IN_A_VIEW = 100

Answer = Callable[[Scene, list[Instance]], list[Boxes]]  # The boxes in a scene for each example, the surest first.
Tallies = dict[tuple[str, int, bool], Tally]  # By class, by draw, and whether the example was of the right class.


def answers_of(model: IADETR, sights: ExampleFeatures) -> Answer:
    """As the model now is, since clues are kept."""
    device = model.backbone.mean.device

    @lru_cache(4096)
    def clue(example: Instance) -> ExampleEmbedding:
        shown = (sights.examples([example], way) for way in sights.ways)
        return joined([model.embed_examples(images.to(device), boxes.to(device)) for images, boxes in shown]).mean()

    @torch.no_grad()
    def answer(scene: Scene, examples: list[Instance]) -> list[Boxes]:
        clues, by_view = joined([clue(example) for example in examples]), []
        for view in sights.views(scene):
            target = model.encode_images(sights.stacked([sights.target(scene, view)]).to(device))
            by_view.append(look(model, target, view, clues, -math.inf, MOST_IN_A_VIEW))
        return [merged(parts, model.nms) for parts in zip(*by_view, strict=True)]

    return answer


def examples_in(asked: Sequence[Sequence[Question]]) -> set[Instance]:
    return {example for own in asked for x in own for example in (x.example, x.wrong) if example}


def true_boxes(scene: Scene, label: str, *, crowds: bool = False) -> np.ndarray:
    own = [box.corners for box in scene.boxes if box.label == label and box.crowd == crowds]
    return np.array(own, np.float32).reshape(-1, 4)


def tally(
    answer: Answer, scenes: Sequence[Scene], asked: Sequence[Sequence[Question]], console: Console, *, control: bool
) -> Tallies:
    tallies: Tallies = defaultdict(Tally)
    part = world.current().part(len(scenes))
    with console.counting("Scoring", len(scenes[part])) as advance:
        for scene, own in zip(scenes[part], asked[part], strict=True):
            shown = [
                (x, example, example is x.example)
                for x in own
                for example in (x.example, x.wrong)[: 1 + control]
                if example
            ]
            examples = list(dict.fromkeys(example for _, example, _ in shown))
            found = dict(zip(examples, answer(scene, examples), strict=True)) if examples else {}
            truth = {x.label: (true_boxes(scene, x.label), true_boxes(scene, x.label, crowds=True)) for x in own}
            for question, example, right in shown:
                tallies[question.label, question.draw, right].add(*found[example], *truth[question.label])
            advance()
    return tallies if world.current().size == 1 else _pooled(tallies)


def _pooled(tallies: Tallies) -> Tallies:
    """With what the other processes found."""
    whole: Tallies = defaultdict(Tally)
    for key, found in chain(*world.current().all_gather([(key, own.to_json()) for key, own in tallies.items()])):
        whole[tuple(key)].add_json(*found)
    return whole


def summary(tallies: Tallies, seen: Collection[str]) -> dict[str, Any]:
    """A class's AP50 is its mean over the draws, and a group's the mean of its classes'. None if there are none."""
    by_class: dict[tuple[str, bool], dict[int, float]] = defaultdict(dict)
    boxes: dict[str, int] = defaultdict(int)
    for (label, draw, right), own in sorted(tallies.items()):
        if own.true:
            by_class[label, right][draw], boxes[label] = own.average_precision(), max(boxes[label], own.true)
    rows = [
        {
            "label": label,
            "seen": label in seen,
            "boxes": count,
            "ap50": _mean(by_class[label, True].values()),
            "wrong_example_ap50": _mean(by_class[label, False].values()),
        }
        for label, count in boxes.items()
    ]
    scores: dict[str, Any] = {}
    for prefix, kinds in (("", (True, False)), ("seen_", (True,)), ("unseen_", (False,))):
        for key in ("ap50", "wrong_example_ap50"):
            scores[prefix + key] = _mean([row[key] for row in rows if row["seen"] in kinds])
    draws = sorted({draw for own in by_class.values() for draw in own})
    by_draw = [_mean([by_class[label, True].get(draw) for label in boxes]) for draw in draws]
    return scores | {"ap50_by_draw": by_draw, "classes": rows}


def best_threshold(tallies: Tallies, labels: Collection[str]) -> float | None:
    """The probability at which F1 is best, over these classes together."""
    logit = Tally(own for (label, _, right), own in tallies.items() if right and label in labels).best_threshold()
    return None if logit is None else min(0.99, max(0.01, math.floor(100 * torch.tensor(logit).sigmoid()) / 100))


def _mean(values: Collection[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
