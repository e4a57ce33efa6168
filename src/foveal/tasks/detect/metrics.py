"""A detector's AP50 on annotated images, by class, with seen and unseen classes apart."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from itertools import chain
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float

from foveal.console import Console
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding
from foveal.parallel import world
from foveal.tasks.detect.episodes import Instance, Query
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.overlaps import box_iou
from foveal.tasks.detect.search import MAX_DETECTIONS, Boxes, concatenated, merged, search_view

MIN_IOU = 0.5

Searcher = Callable[[Scene, list[Instance]], list[Boxes]]  # The boxes in a scene for each example, by falling score.
# By class, by draw, and whether the example was of the right class.
MatchesByKey = dict[tuple[str, int, bool], list["Matches"]]


class Matches(NamedTuple):
    """The detections of one class in one image."""

    true: int  # The number of ground-truth boxes.
    scores: Float[np.ndarray, " n"]
    correct: Bool[np.ndarray, " n"]


def match_boxes(
    found: Float[np.ndarray, "n 4"], true: Float[np.ndarray, "t 4"], crowds: Float[np.ndarray, "c 4"]
) -> tuple[Bool[np.ndarray, " n"], Bool[np.ndarray, " n"]]:
    """Which detections are correct, and which count at all. They come as corners, by falling score.

    As in COCO's evaluation, each takes the unmatched true box of the highest IoU, and a false one is ignored if half of
    it lies in a crowd.
    """
    correct = np.zeros(len(found), bool)
    if len(true):
        ious = box_iou(found, true)
        for index in (ious.max(1) >= MIN_IOU).nonzero()[0]:
            if ious[index, best := ious[index].argmax()] >= MIN_IOU:
                correct[index], ious[:, best] = True, 0
    inside = (np.minimum(found[:, None, 2:], crowds[:, 2:]) - np.maximum(found[:, None, :2], crowds[:, :2])).clip(0)
    return correct, correct | (inside.prod(2).max(1, initial=0) < MIN_IOU * (found[:, 2:] - found[:, :2]).prod(1))


def match_image(boxes: np.ndarray, scores: np.ndarray, true: np.ndarray, crowds: np.ndarray) -> Matches:
    correct, counted = match_boxes(boxes, true, crowds)
    return Matches(len(true), scores[counted], correct[counted])


def _curve(matches: Sequence[Matches]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct score, falling, with the precision and recall down to it. Ties never depend on their order."""
    scores = np.concatenate([np.zeros(0, np.float32), *(x.scores for x in matches)])
    correct, order = np.concatenate([np.zeros(0, bool), *(x.correct for x in matches)]), np.argsort(-scores)
    ends = np.diff(scores[order], append=-np.inf).nonzero()[0]
    hits = correct[order].cumsum()[ends]
    return scores[order][ends], hits / (ends + 1), hits / max(sum(x.true for x in matches), 1)


def average_precision(matches: Sequence[Matches]) -> float:
    """The area under the curve's upper envelope, as VOC has had it since 2010. The images' detections are pooled."""
    _, precision, recall = _curve(matches)
    return float(np.maximum.accumulate(precision[::-1])[::-1] @ np.diff(recall, prepend=0))


def score_of_best_f1(matches: Sequence[Matches]) -> float | None:
    """None if nothing was found."""
    scores, precision, recall = _curve(matches)
    f1 = 2 * precision * recall / np.maximum(precision + recall, 1e-12)
    return float(scores[f1.argmax()]) if f1.any() else None


@torch.no_grad()
def embed(model: IADETR, features: ExampleFeatures, example: Instance) -> ExampleEmbedding:
    device, shown = model.backbone.mean.device, (features.examples([example], variant) for variant in features.variants)
    return model.embed_shown([(images.to(device), boxes.to(device)) for images, boxes in shown], crop=features.crops)


def searcher(model: IADETR, features: ExampleFeatures) -> Searcher:
    """For the weights as they are now, since the examples' embeddings are cached."""
    embedding = lru_cache(4096)(partial(embed, model, features))

    @torch.no_grad()
    def search(scene: Scene, examples: list[Instance]) -> list[Boxes]:
        embeddings, by_view = concatenated([embedding(example) for example in examples]), []
        for view, target in features.encoded(scene):
            by_view.append(search_view(model, target, view, embeddings, -math.inf, MAX_DETECTIONS))
        return [merged(parts, model.nms, singly=model.is_calibrated) for parts in zip(*by_view, strict=True)]

    return search


def examples_in(queries: Sequence[Sequence[Query]]) -> set[Instance]:
    return {example for own in queries for x in own for example in (x.example, x.wrong) if example}


def true_boxes(scene: Scene, label: str, *, crowds: bool = False) -> np.ndarray:
    own = [box.corners for box in scene.boxes if box.label == label and box.crowd == crowds]
    return np.array(own, np.float32).reshape(-1, 4)


def match_scenes(
    search: Searcher, scenes: Sequence[Scene], queries: Sequence[Sequence[Query]], console: Console, *, control: bool
) -> MatchesByKey:
    matches: MatchesByKey = defaultdict(list)
    part = world.current().part(len(scenes))
    with console.counting("Scoring", len(scenes[part])) as advance:
        for scene, own in zip(scenes[part], queries[part], strict=True):
            pairs = [(x, example) for x in own for example in (x.example, x.wrong)[: 1 + control] if example]
            examples = list(dict.fromkeys(example for _, example in pairs))
            found = dict(zip(examples, search(scene, examples), strict=True)) if examples else {}
            truth = {x.label: (true_boxes(scene, x.label), true_boxes(scene, x.label, crowds=True)) for x in own}
            for query, example in pairs:
                right = example is query.example
                matches[query.label, query.draw, right].append(match_image(*found[example], *truth[query.label]))
            advance()
    return gathered(matches)


def gathered(matches: MatchesByKey) -> MatchesByKey:
    """Those of every process."""
    if world.current().size == 1:
        return matches
    mine = [(key, x.true, x.scores.tolist(), x.correct.tolist()) for key, own in matches.items() for x in own]
    matches = defaultdict(list)
    for key, true, scores, correct in chain(*world.current().all_gather(mine)):
        matches[tuple(key)].append(Matches(true, np.array(scores, np.float32), np.array(correct, bool)))
    return matches


def summary(matches: MatchesByKey, seen: Collection[str]) -> dict[str, Any]:
    """A class's AP50 is its mean over the draws, and a group's the mean of its classes'. None if there are none."""
    by_class: dict[tuple[str, bool], dict[int, float]] = defaultdict(dict)
    boxes: dict[str, int] = defaultdict(int)
    for (label, draw, right), own in sorted(matches.items()):
        if true := sum(x.true for x in own):
            by_class[label, right][draw], boxes[label] = average_precision(own), max(boxes[label], true)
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


def best_threshold(matches: MatchesByKey, labels: Collection[str]) -> float | None:
    """The probability at which F1 is best, over these classes together."""
    logit = score_of_best_f1([x for key, own in matches.items() if key[2] and key[0] in labels for x in own])
    return None if logit is None else min(0.99, max(0.01, math.floor(100 * torch.tensor(logit).sigmoid()) / 100))


def _mean(values: Collection[Any]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
