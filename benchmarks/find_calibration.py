"""Fits the constants in models/detector/likeness.py, by which one threshold serves any example.

python benchmarks/find_calibration.py DATA     about 5 minutes; DATA holds coco_mini, groceries25 and bccd

Only training and validation splits are read, and neither VOC nor the unseen groceries. The constants maximise a smooth
F1 of single examples and of threes, less a penalty for wrong counts in crowded scenes.
"""

import argparse
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from common import start, table
from find_scenes import development
from torchvision.ops import box_iou, nms

from foveal.console import Console
from foveal.data.cache import opened
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.build import untrained
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.likeness import OwlFeatures, level, smallness
from foveal.tasks.detect.episodes import clear_instances, in_drawn_order
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.metrics import match_boxes, true_boxes

WEIGHTS = {"large things": 1.0, "COCO": 0.4, "groceries": 0.2, "mixed shelves": 0.3, "crowds": 0.25, "cells": 0.2}
CROWDED, COUNTING = ("crowds", "cells"), 0.3
LARGE, CANDIDATES, KEPT = 0.012, 48, 1500  # The first is a fraction of the image's area.


class Candidates(NamedTuple):
    """A row for each query, and a column for each of its best boxes in all the images."""

    raw: torch.Tensor
    level: torch.Tensor
    smallness: torch.Tensor
    correct: torch.Tensor
    evidence: torch.Tensor
    spread: torch.Tensor
    true: torch.Tensor
    is_common: torch.Tensor  # Whether the class has over three boxes to an image that holds it.


@torch.no_grad()
def gather(model: IADETR, scenes: list[Scene], *, crops: bool, least: float = 0.0) -> Candidates:
    """Boxes under the `least` area are ignored, as is whatever finds them."""
    features, likeness = ExampleFeatures(model, 0, FeatureCache(model.backbone), crops=crops), model.proposal_network
    pool = {key: x for key, x in clear_instances(scenes).items() if len({each.scene.path for each in x}) >= 3}
    drawn = [in_drawn_order(own, 0)[: 3 if len(pool) > 3 else 9] for own in pool.values()]
    features.prepare("Encoding", scenes, examples := [x for own in drawn for x in own], Console())

    def read(images):
        return OwlFeatures.of(model.encode_images(images), likeness.second)

    found = {}
    for example in examples:
        (own, box), (copy, _) = (features.examples([example], variant) for variant in (0, 1))
        found[example] = likeness.evidence(read(own), box, read(copy), crop=crops)
    groups = [[x] for x in examples] + [own[at : at + 3] for own in drawn for at in range(0, len(own), 3)]
    vectors, evidence = (torch.stack([torch.cat([found[x][i] for x in own]).mean(0) for own in groups]) for i in (0, 1))
    raw, levels = torch.full((len(groups), len(scenes), CANDIDATES), -99.0), torch.zeros(len(groups), len(scenes))
    sizes, correct, true = torch.zeros_like(raw), torch.zeros_like(raw), torch.zeros_like(levels)
    for column, scene in enumerate(scenes):
        patches = read(features.stacked([features.target(scene, features.views(scene)[0])]))
        scores, boxes = likeness.raw(patches, vectors), patches.boxes[0] * torch.tensor([scene.width, scene.height] * 2)
        levels[:, column] = level(scores, patches.real)[:, 0]
        for row, own in enumerate(groups):
            if any(x.scene.path == scene.path for x in own):
                continue
            best = scores[row].argsort(descending=True)[:150]
            best, truth = best[nms(boxes[best], scores[row, best], model.nms)], true_boxes(scene, own[0].box.label)
            is_small = (truth[:, 2:] - truth[:, :2]).prod(1) < least * scene.width * scene.height
            if is_small.any():
                best = best[box_iou(boxes[best], torch.from_numpy(truth[is_small])).amax(1) < 0.3]
            best, truth = best[:CANDIDATES], truth[~is_small]
            raw[row, column, : len(best)], true[row, column] = scores[row, best], len(truth)
            sizes[row, column, : len(best)] = smallness(patches.boxes[0, best])
            if len(truth):
                correct[row, column, : len(best)] = torch.tensor(match_boxes(boxes[best].numpy(), truth, truth[:0])[0])
    levels = levels[..., None].expand_as(raw)
    kept = (raw - 0.6 * levels).flatten(1).topk(KEPT).indices
    columns = [x.flatten(1).gather(1, kept) for x in (raw, levels, sizes, correct)]
    rest = evidence, likeness.spread(vectors), true.sum(1), true.sum(1) > 3 * (true > 0).sum(1)
    return Candidates(*(x[true.sum(1) >= 2] for x in (*columns, *rest)))


def margins(own: Candidates, weights: torch.Tensor, shared: torch.Tensor) -> torch.Tensor:
    """By how much each box clears its bar."""
    bar = weights[0] * own.level + (own.evidence @ weights[1:])[:, None]
    return own.raw - bar - shared[0] * own.spread - shared[1] * own.smallness


def fit(sets: dict[str, Candidates], given: torch.Tensor | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """The weights of the level and the evidence, and those of the spread and the smallness unless they are `given`."""
    evidence = torch.cat([x.evidence[:, :3] for x in sets.values()])
    means = torch.cat([torch.cat([x.level[:, :50] for x in sets.values()]).mean()[None], evidence.mean(0)])
    scales, typical = (
        torch.cat([torch.tensor([0.2]), 0.5 / evidence.std(0)]),
        torch.cat([x.raw[:, 8] for x in sets.values()]),
    )
    free = torch.tensor([2.8, 0, 0, 0, typical.median() - 1, 1, 0], requires_grad=True)
    optimizer = torch.optim.Adam([free])
    for step in range(300):
        shared, loss = free[5:] * torch.tensor([5, 0.2]) if given is None else given, 0.002 * free[1:4].square().sum()
        weights = torch.cat([own := free[:4] * scales, free[4:5] - own @ means - 3 * shared[1]])
        for name, found in sets.items():
            taken = ((1.5 if step < 150 else 2.5) * margins(found, weights, shared)).sigmoid()
            f1 = 2 * (taken * found.correct).sum(1) / (taken.sum(1) + found.true)
            miscount = ((taken.sum(1) + 1) / found.true).log().abs()[found.is_common].mean() if name in CROWDED else 0
            loss = loss + WEIGHTS[name] * (COUNTING * miscount - f1.mean())
        optimizer.zero_grad()
        loss.backward()
        optimizer.param_groups[0]["lr"] = 0.08 if step < 220 else 0.02
        optimizer.step()
    return weights.detach(), shared.detach()


def gain(sets: dict[str, tuple[torch.Tensor, torch.Tensor]], at: float) -> float:
    """The slope with which the scores are the best probabilities, if a margin of 0 has the logit `at`."""

    def loss(slope: float) -> float:
        each = ((slope * x + at)[x > -4] for x, _ in sets.values())
        losses = (
            F.binary_cross_entropy_with_logits(z, y[x > -4]) for z, (x, y) in zip(each, sets.values(), strict=True)
        )
        return sum(WEIGHTS[name] * float(x) for name, x in zip(sets, losses, strict=True))

    return float(min(np.arange(0.3, 1.5, 0.05), key=loss))


def row(own: Candidates, margin: torch.Tensor) -> list[str]:
    hits = own.correct.gather(1, margin.argsort(1, descending=True)).cumsum(1)
    curve, taken = F.pad(2 * hits / (torch.arange(1, KEPT + 1) + own.true[:, None]), (1, 0)), (margin >= 0).sum(1)
    f1, best = curve.gather(1, taken[:, None]).mean(), curve.amax(1).mean()
    return [f"{f1:.3f}", f"{best:.3f}", f"{f1 / best:.0%}", f"{(taken / own.true)[own.is_common].median():.2f}"]


def report(sets: dict[tuple[str, bool], Candidates], at: float) -> None:
    """`at` is the default threshold's logit."""
    boxed, shared = fit({name: sets[name, False] for name in WEIGHTS})
    weights = torch.stack([boxed, fit({name: sets[name, True] for name in WEIGHTS}, shared)[0]])
    found = {key: margins(own, weights[int(key[1])], shared) for key, own in sets.items()}
    rows = ([name, "crop" if crop else "box", *row(own, found[name, crop])] for (name, crop), own in sets.items())
    table(["Scenes", "Example", "F1", "At the best threshold", "Share", "Found / true, if crowded"], rows)
    slope = gain({name: (found[name, False], sets[name, False].correct) for name in WEIGHTS}, at)
    weights[:, -1] -= at / slope
    print(f"_SPREAD, _SMALLNESS, _GAIN = {shared[0]:.2f}, {shared[1]:.2f}, {slope:.2f}")
    print("_BOXED, _CROPPED =", ", ".join(str(tuple(round(x, 3) for x in own)) for own in weights.tolist()))


@opened()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/scenes"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    model, scenes, sets = untrained().eval(), development(given.data, given.out), {}
    for name, crops in ((name, crops) for crops in (False, True) for name in WEIGHTS):
        sets[name, crops] = gather(
            model, scenes.get(name, scenes["COCO"]), crops=crops, least=LARGE * (name not in scenes)
        )
    report(sets, math.log(model.threshold / (1 - model.threshold)))


if __name__ == "__main__":
    main()
