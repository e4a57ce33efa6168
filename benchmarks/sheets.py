"""Finding cracks in large images from image labels alone, with no flags, beside what people assemble by hand.

    python benchmarks/sheets.py DATA BOXES.csv [--seeds 5] [--peers] [--budget] [--keep FOLDER]

DATA has {train,test}/{ok,crack}/. BOXES.csv has image,x1,y1,x2,y2 for the cracks, and is used only for scoring: the
first region is on a crack if its centre lies within a patch of a box. The figures are on KolektorSDD (Tabernik,
Šela, Skvarč and Skočaj), and on sheets of 4,000 × 2,480 pixels that are composed of 16 of its surfaces each: 80 to
train on and 60 to test, half of them with one crack, and no surface in both splits.

The first seed starts with an empty cache, so its minutes include the features. The others find those cached.
--peers adds the shrunk image, and gated attention pooling as published, trained from scratch on the same features.
--budget adds the AUC against the fraction of the tiles that is read, and times `predict` with no cache.
"""

import argparse
import copy
import csv
import json
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import torch
import torch.nn.functional as F
from common import start, table
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn

import foveal
from foveal.data import cache
from foveal.data.modalities.tiles.bags import Bag, TileReader, logits_of
from foveal.engine.predictor import task_of

BUDGETS = 0.05, 0.1, 0.25, 0.5, 1.0
TIMED_IMAGES = 6


def images_of(data: Path, split: str) -> tuple[list[Path], list[bool]]:
    paths = sorted((data / split).glob("*/*"))
    return paths, [path.parent.name == "crack" for path in paths]


def ranking_cells(truth: list[bool], scores: list[float]) -> list[str]:
    return [f"{roc_auc_score(truth, scores):.3f}", f"{average_precision_score(truth, scores):.3f}"]


def cracks(results: list[dict]) -> list[float]:
    return [next(x["score"] for x in result["top"] if x["label"] == "crack") for result in results]


def is_on(region: dict, boxes: list[list[float]], slack: float) -> bool:
    x, y = (fmean(region["box"][axis::2]) for axis in (0, 1))
    return any(x1 - slack <= x <= x2 + slack and y1 - slack <= y <= y2 + slack for x1, y1, x2, y2 in boxes)


def reader_of(predictor) -> TileReader:
    return TileReader(predictor.model, task_of(predictor).modality.preprocessing)


def read(reader: TileReader, path: Path) -> Bag:
    with reader.open(path) as image:
        return reader.bag(image)


class ABMIL(nn.Module):
    """Ilse, Tomczak and Welling (2018), on standardised features."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 128), nn.ReLU())
        self.v, self.u, self.w, self.fc = nn.Linear(128, 64), nn.Linear(128, 64), nn.Linear(64, 1), nn.Linear(128, 1)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        h = self.embed(features.float())
        return self.fc(self.w(self.v(h).tanh() * self.u(h).sigmoid()).softmax(0).T @ h)[0, 0]


def from_scratch(
    train: list[torch.Tensor], truth: list[bool], test: list[torch.Tensor], epochs: int = 20
) -> list[float]:
    """Every eighth image validates. The epoch with the least loss there is kept."""
    torch.manual_seed(0)
    model, targets, best = ABMIL(train[0].shape[1]), torch.tensor(truth).float(), (float("inf"), None)
    optimizer, weight = torch.optim.AdamW(model.parameters(), 5e-4, weight_decay=1e-4), 1 / targets.mean() - 1
    for _ in range(epochs):
        for index in (i for i in torch.randperm(len(train)).tolist() if i % 8):
            F.binary_cross_entropy_with_logits(model(train[index]), targets[index], pos_weight=weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            logits = torch.stack(list(map(model, train[::8])))
            if (loss := float(F.binary_cross_entropy_with_logits(logits, targets[::8], pos_weight=weight))) < best[0]:
                best = loss, copy.deepcopy(model)
    with torch.no_grad():
        return [float(best[1](features)) for features in test]


def curves(predictor, paths: list[Path], truth: list[bool]) -> dict[str, list[float]]:
    """Each image is read once. Leaving patches out then gives what reading fewer tiles would."""
    reader, model, crack = reader_of(predictor), predictor.model, predictor.classes.index("crack")
    tree, plain, scores = model.head.selector, copy.deepcopy(model.head.selector), defaultdict(list)
    nn.init.zeros_(plain.correction[-1].weight)
    for path in paths:
        with reader.open(path) as image:
            bag = reader.bag(image)
            rankings = {"Random tiles": torch.randperm(bag.grid.tiles)}
            for name, model.head.selector in (("Coarse saliency", plain), ("With the tree, as saved", tree)):
                rankings[name] = torch.from_numpy(reader.ranking(image, bag.grid))
        for name, ranking in rankings.items():
            for budget in BUDGETS:
                kept = torch.isin(bag.grid.tile_at(bag.coords), ranking[: max(1, int(budget * bag.grid.tiles))])
                part = bag._replace(features=bag.features[kept], places=bag.places[kept])
                scores[name, budget].append(float(logits_of(model, part).log_softmax(1)[0, crack]))
    return {name: [roc_auc_score(truth, scores[name, budget]) for budget in BUDGETS] for name in rankings}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("boxes", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--budget", action="store_true")
    parser.add_argument("--keep", type=Path, help="A folder for the runs and the cache.")
    options = parser.parse_args()
    start()
    boxes, (paths, truth) = defaultdict(list), images_of(options.data, "test")
    for name, *box in list(csv.reader(options.boxes.read_text().splitlines()))[1:]:
        boxes[options.data / name].append(list(map(float, box)))

    with tempfile.TemporaryDirectory() as scratch:
        root, rows, found = options.keep or Path(scratch), [], defaultdict(list)
        os.environ["FOVEAL_CACHE"] = str(root / "cache")

        def train(name: str, **settings):
            began = time.monotonic()
            run = foveal.train(options.data, out=root / name, device="cpu", **settings)
            return run, f"{(time.monotonic() - began) / 60:.1f}", f"{run.scores['test']['mean_recall']:.3f}"

        for seed in range(options.seeds):
            run, minutes, recall = train(f"seed{seed}", seed=seed)
            predictor, saved = foveal.load(run, device="cpu"), json.loads((run.folder / "scores.json").read_text())
            model = predictor.model
            with cache.opened():
                results = predictor.predict(paths, top_k=2)
                for name, curve in curves(predictor, paths, truth).items() if options.budget else ():
                    found[name].append(curve)
            slack = model.stride / model.scale
            hits = [
                is_on(x["regions"][0], boxes[path], slack)
                for x, path in zip(results, paths, strict=True)
                if path in boxes
            ]
            each = ", ".join(f"{name} {own['auc']:.3f}" for name, own in saved["aggregators"]["test"].items())
            kept = "kept" if model.head.selector.correction[-1].weight.any() else "dropped"
            title = f"Seed {seed}: scale {model.scale:g}, {model.aggregator}, tree {kept}"
            rows.append(
                [title, *ranking_cells(truth, cracks(results)), recall, f"{sum(hits)} of {len(hits)}", minutes, each]
            )
            print(rows[-1], flush=True)

        if options.peers:
            for name in ("linear", "vpt_deep"):
                run, minutes, recall = train(name, model=name, quiet=True)
                scores = cracks(foveal.load(run, device="cpu").predict(paths, top_k=2))
                rows.append([f"Shrunk, {name}", *ranking_cells(truth, scores), recall, "", minutes, ""])
            with cache.opened():
                reader, (trained, labels) = reader_of(predictor), images_of(options.data, "train")
                train_bags, test_bags = ([read(reader, path).features for path in own] for own in (trained, paths))
            scores = from_scratch(train_bags, labels, test_bags)
            rows.append(["ABMIL from scratch", *ranking_cells(truth, scores), "", "", "", ""])
        table(
            ["Model", "AUC", "AP", "Mean recall", "First region on a crack", "Minutes", "AUC of each aggregator"], rows
        )

        if options.budget:
            cells = [
                [name, *(f"{fmean(x):.3f} ({min(x):.3f})" for x in zip(*own, strict=True))]
                for name, own in found.items()
            ]
            table(["Mean AUC (worst seed) at a budget of", *map(str, BUDGETS)], cells)
            seconds = dict.fromkeys((1.0, 0.25), 0.0)
            for path in paths[:: len(paths) // TIMED_IMAGES]:
                for budget in seconds:
                    began = time.monotonic()
                    predictor.predict(path, budget=budget)
                    seconds[budget] += (time.monotonic() - began) / len(paths[:: len(paths) // TIMED_IMAGES])
            table(["Budget", "Seconds for an image"], [[str(budget), f"{x:.2f}"] for budget, x in seconds.items()])


if __name__ == "__main__":
    main()
