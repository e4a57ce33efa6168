"""Untrained `find` beside transformers' image-guided OWL-ViT, on the same episodes and with the same NMS.

python benchmarks/find_accuracy.py ANNOTATIONS [--split val]     about 5 minutes for 100 images, the first time

An image is asked for its classes and one absent class, with five draws of examples, or else for every class. F1 is the
mean over the examples: at the default threshold, and at each one's own best. The peer has no default that suits raw
scores. find_calibration.py says where the settings were chosen.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import torch
from common import start, table
from owl_peer import Peer

from foveal.console import Console
from foveal.data.cache import default_folder, opened
from foveal.data.layouts.boxes import Scene, read_boxes
from foveal.models.detector.boxes import cxcywh_to_xyxy
from foveal.models.detector.build import untrained
from foveal.models.detector.catalogue import DEFAULT_OWL
from foveal.models.detector.iadetr import IADETR
from foveal.tasks.detect.episodes import Instance, Query, draw_queries
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.metrics import (
    Matches,
    MatchesByKey,
    Searcher,
    examples_in,
    match_scenes,
    score_of_best_f1,
    searcher,
    summary,
    true_boxes,
)
from foveal.tasks.detect.overlaps import box_iou
from foveal.tasks.detect.search import MAX_DETECTIONS, Boxes, logit_of, merged

ANIMALS = "bird", "cat", "cow", "dog", "horse", "sheep"


def peer_answers(peer: Peer, overlap: float) -> Searcher:
    def answer(scene: Scene, examples: list[Instance]) -> list[Boxes]:
        target = peer.target(scene.path)
        queries = torch.cat([peer.query(x.scene.path, x.pixels) for x in examples], 1)
        boxes = cxcywh_to_xyxy(target["boxes"]).numpy() * np.float32([scene.width, scene.height] * 2)
        best = peer.logits(target, queries).topk(MAX_DETECTIONS)
        return [merged([Boxes(boxes[i.numpy()], x.numpy())], overlap) for x, i in zip(*best, strict=True)]

    return answer


def f1_scores(matches: MatchesByKey, threshold: float | None) -> str:
    usual, best = [], []
    for own in (own for (_, _, is_right), own in matches.items() if is_right and sum(x.true for x in own)):
        scores, correct = (np.concatenate(side) for side in list(zip(*own, strict=True))[1:])
        hits = np.append(0, correct[np.argsort(-scores)].cumsum())
        curve = 2 * hits / (np.arange(len(hits)) + sum(x.true for x in own))
        usual.append(curve[(scores >= logit_of(threshold or 0)).sum()])
        best.append(curve.max())
    if threshold is None:
        return f"- / {fmean(best):.3f}"
    return f"{fmean(usual):.3f} / {fmean(best):.3f} = {fmean(usual) / fmean(best):.1%}"


def with_labels(matches: MatchesByKey) -> str:
    """The same share for thresholds that labels chose: each image gets the best of all the others."""
    held_out, best = [], []
    for own in (own for (_, _, is_right), own in matches.items() if is_right and sum(x.true for x in own)):
        own = [Matches(x.true, x.scores[:20], x.correct[:20]) for x in own]
        bars = [score_of_best_f1(own[:at] + own[at + 1 :]) or np.inf for at in range(len(own))]
        for scores, limits in ((held_out, bars), (best, [score_of_best_f1(own) or np.inf] * len(own))):
            taken = np.concatenate([x.correct[x.scores >= limit] for x, limit in zip(own, limits, strict=True)])
            scores.append(2 * taken.sum() / (len(taken) + sum(x.true for x in own)))
    return f"{fmean(held_out) / fmean(best):.1%}"


def large_animals(answer: Searcher, scenes: list[Scene], queries: list[list[Query]], threshold: float) -> str:
    """How many of those that fill a fifth of their image are found."""
    hits = []
    for scene, own in zip(scenes, queries, strict=True):
        for query in (x for x in own if x.label in ANIMALS):
            true = true_boxes(scene, query.label)
            if len(true := true[(true[:, 2:] - true[:, :2]).prod(1) > scene.width * scene.height / 5]):
                found = answer(scene, [query.example])[0].reaching(logit_of(threshold))
                hits += list(box_iou(true, found.corners).max(1, initial=0) >= 0.5)
    return f"{sum(hits)} of {len(hits)}"


def rows(given: argparse.Namespace) -> Iterator[list[str]]:
    data, console = read_boxes(given.data), Console()
    both, alone = (untrained(name, image_size=given.image_size).eval() for name in (None, DEFAULT_OWL))
    scenes = [record.target for record in data.splits[given.split or next(iter(data.splits))]]
    classes = sorted({box.label for record in data.records for box in record.target.boxes})
    protocols = [draw_queries(scenes, [classes], draws=5, absent=n) for n in (1, len(classes))]

    def ours(model: IADETR, crops: bool) -> Searcher:
        features = ExampleFeatures(model, 0, FeatureCache(model.backbone), crops=crops)
        features.prepare("Encoding", scenes, examples_in(protocols[1]), console)
        return searcher(model, features)

    for name, make in {
        "foveal, image and box": lambda: ours(both, False),
        "foveal with OWL-ViT alone, image and box": lambda: ours(alone, False),
        "foveal, crop": lambda: ours(both, True),
        "transformers, crop": lambda: peer_answers(Peer(given.peer_cache), both.nms),
    }.items():
        answer = make()
        matches = [match_scenes(answer, scenes, x, console, control=x is protocols[0]) for x in protocols]
        usual, every = (summary(x, ()) for x in matches)
        others = (f"{100 * score:.1f}" for score in (usual["wrong_example_ap50"], every["ap50"]))
        f1 = (f1_scores(x, both.threshold if name.startswith("foveal") else None) for x in matches)
        animals = large_animals(answer, scenes, protocols[0], both.threshold) if name.startswith("foveal") else "-"
        more = " / ".join(map(with_labels, matches)), animals
        yield [name, f"{100 * usual['ap50']:.1f} ± {100 * stdev(usual['ap50_by_draw']):.1f}", *others, *f1, *more]


@opened()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split")
    parser.add_argument("--image-size", type=int, default=640)
    parser.add_argument("--peer-cache", type=Path, default=default_folder() / "peer")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    table(
        [
            "Example",
            "AP50",
            "Wrong example",
            "Every class asked",
            "F1 / best",
            "The same, every class asked",
            "Shares with labels",
            "Large animals",
        ],
        rows(given),
    )


if __name__ == "__main__":
    main()
