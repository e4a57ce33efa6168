"""Finding and counting blood cells, with no flags, beside OWL-ViT alone.

python benchmarks/find_counting.py BCCD     about 5 minutes

Trained, the figures are `eval`'s, and the mAP50 of only those boxes that `predict` gives at its own thresholds.
Untrained, ten draws of three red cells from training images are searched for in the test images.

Only some of the red cells are labelled: none in four of the 50 training and validation images, and 3 in a test image.
Cells in clumps score low, and are the most missed. Counting by the sum of the scores gained 3% in cross-validation, and
lost F1. A threshold that pulls each image's count towards the usual one gained 10%, but would hide real differences.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean, median

import numpy as np
from common import start, table
from find_scenes import scenes_in

import foveal
from foveal.models.detector.catalogue import DEFAULT_OWL
from foveal.tasks.detect.counting import matched
from foveal.tasks.detect.episodes import clear_instances, in_drawn_order
from foveal.tasks.detect.metrics import average_precision
from foveal.tasks.detect.search import Boxes

BACKBONES, RED, DRAWS = {"foveal": None, "With OWL-ViT alone": DEFAULT_OWL}, "RBC", 10


def trained(given: argparse.Namespace) -> Iterator[list[str]]:
    train, test = scenes_in(given.data, "train"), scenes_in(given.data, "test")
    runs = [("foveal", seed) for seed in range(given.seeds)] + [("With OWL-ViT alone", 0)]
    for number, (name, seed) in enumerate(runs):
        out = given.out / str(number)
        run = foveal.train(given.data, out=out, backbone=BACKBONES[name], seed=seed, overwrite=True, quiet=True)
        scores, results, each = run.scores["test"], foveal.load(run).predict([x.path for x in test]), []
        for label in (row["label"] for row in scores["trained_classes"]):
            matches = []
            for scene, x in zip(test, results, strict=True):
                own = np.array([found == label for found in x["labels"]], bool)
                boxes = Boxes(np.float32(x["boxes"]).reshape(-1, 4)[own], np.float32(x["scores"])[own])
                matches.append(matched(boxes, scene, label))
            each.append(average_precision(matches))
        figures = scores["map50"], fmean(each), scores["count_error"]
        yield [f"{name}, seed {seed}", *(f"{x:.3f}" for x in figures)]
    counts, truth = ([Counter(box.label for box in scene.boxes) for scene in own] for own in (train, test))
    usual = {label: round(median(x[label] for x in counts)) for label in sum(counts, Counter())}
    errors = sum(abs(x[label] - count) for x in truth for label, count in usual.items())
    yield ["The training images' median counts", "-", "-", f"{errors / sum(x.total() for x in truth):.3f}"]


def untrained(given: argparse.Namespace) -> Iterator[list[str]]:
    pool, test = clear_instances(scenes_in(given.data, "train"))[RED], scenes_in(given.data, "test")
    true = np.array([sum(box.label == RED for box in scene.boxes) for scene in test])
    for name, backbone in BACKBONES.items():
        totals, errors = [], []
        for draw in range(DRAWS):
            examples = [foveal.Example(x.scene.path, x.box.corners) for x in in_drawn_order(pool, draw)[:3]]
            counts = np.array([len(x) for x in foveal.find(examples, [x.path for x in test], backbone=backbone)])
            totals.append(int(counts.sum()))
            errors.append(np.abs(counts - true).sum() / true.sum())
        within = sum(abs(x - true.sum()) <= 0.35 * true.sum() for x in totals)
        yield [
            name,
            str(true.sum()),
            ", ".join(map(str, sorted(totals))),
            f"{within} of {DRAWS}",
            f"{fmean(errors):.2f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/counting"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    table(["Untrained", "Labelled", "Found", "Within 35%", "Count error"], untrained(given))
    if given.seeds:
        table(["Trained", "mAP50", "At its thresholds", "Count error"], trained(given))
