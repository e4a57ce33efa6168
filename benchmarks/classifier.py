"""`foveal train` with no flags on labelled photos, and what can be done with its answers.

python benchmarks/classifier.py peers DATA                  its time and accuracy, then peers.py's in as much time
python benchmarks/classifier.py sets DATA... --against PYTHON [--shots 0 5] [--seeds 0 1 2]
                                                            beside the default and the probe of another foveal
python benchmarks/classifier.py familiar MODEL... --images FOLDER...
python benchmarks/classifier.py evidence MODEL KOLEKTOR BOXES.csv [--split train]
python benchmarks/classifier.py labels DATA                 --folds 5, after a tenth of the labels were made wrong

DATA is laid out as {train,test}/<class>/. Every run starts with an empty cache, and a finished one is not repeated.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from adapt import listing
from common import start, table

import foveal

NEAR = 10  # Pixels around a crack's box that count as on it. A patch has 28 or more.


def trained(data: Path, out: Path, *flags: Any, python: str = sys.executable) -> dict[str, Any]:
    if not (timed := out / "seconds").exists():
        with tempfile.TemporaryDirectory() as cache:
            command, began = [python, "-m", "foveal", "train", data, "--out", out, "--overwrite", *flags], time.time()
            subprocess.run(list(map(str, command)), check=True, env=os.environ | {"FOVEAL_CACHE": cache})
        timed.write_text(f"{time.time() - began:.0f}")
    record, config = (json.loads((out / name).read_text()) for name in ("scores.json", "config.json"))
    method = "tiles" if "tiles" in config else config["model"]["name"]
    chosen = f"{method}, {config['training']['backbone'].split('/')[-1].split('-')[0]}"
    return record | {"seconds": int(timed.read_text()), "chosen": chosen, "test": record["scores"]["test"]}


def beside_peers(given: Any) -> None:
    import peers

    run = trained(given.paths[0], given.out / f"{given.paths[0].name}-0-0")
    ours = [f"foveal: {run['chosen']}", f"{100 * run['test']['accuracy']:.1f}", "-", run["seconds"]]
    table(["Method", "Test %", "Epochs", "Seconds"], [ours])
    table(["Peer", "Test %", "Epochs", "Seconds"], peers.rows(given.paths[0], run["seconds"]))


def sets(given: Any) -> Iterator[list[str]]:
    def recalls(scores: list[Any]) -> str:
        return ", ".join(f"{100 * x['mean_recall']:.1f}" if x else "-" for x in scores)

    for data, shots in ((data, shots) for data in given.paths for shots in given.shots):
        new, old = [], []
        for seed in given.seeds:
            name = f"{data.name}-{shots}-{seed}"
            source = listing(data, given.out / f"{name}.csv", shots=shots) if shots else data
            old.append(trained(source, given.out / f"{name}-against", "--seed", seed, python=given.against))
            new += [] if given.only_against else [trained(source, given.out / name, "--seed", seed)]
        yield [
            data.name + f", {shots} a class" * bool(shots),
            "; ".join(dict.fromkeys(x["chosen"] for x in new)),
            *(recalls([x["test"] for x in own]) for own in (new, old)),
            recalls([x["adaptation"] and x["adaptation"]["probe"]["test"] for x in old]),
            ", ".join(f"{x['test']['ece']:.3f}" for x in new),
            *(f"{fmean([x['seconds'] for x in own] or [0]):.0f}" for own in (new, old)),
        ]


def familiar(given: Any) -> Iterator[list[str]]:
    for model in given.paths:
        found = (foveal.load(model).predict(folder) for folder in given.images)
        yield [model.name, *(f"{100 * fmean(x['familiar'] for x in results):.1f}" for results in found)]


def evidence(given: Any) -> Iterator[list[Any]]:
    model, data, listed = given.paths
    predictor, boxes, hits = foveal.load(model), {}, []
    with open(listed, encoding="utf-8") as file:
        for row in (row for row in csv.DictReader(file) if row["image"].startswith(given.split)):
            boxes.setdefault(row["image"], []).append([int(row[key]) for key in ("x1", "y1", "x2", "y2")])
    for name, own in boxes.items():
        drawn = predictor.explain(data / name)
        x, y = (drawn["evidence"] if isinstance(drawn, dict) else drawn).info["peak"]
        hits.append([any(a - d <= x <= c + d and b - d <= y <= e + d for a, b, c, e in own) for d in (0, NEAR)])
    yield [model.name, len(hits), *map(sum, zip(*hits, strict=True))]


def labels(given: Any) -> Iterator[list[Any]]:
    for data in given.paths:
        draw, paths = random.Random(0), sorted(data.glob("train/*/*"))
        paths, classes = draw.sample(paths, min(len(paths), 300)), sorted({x.parent.name for x in paths})
        wrong = {x: draw.choice([c for c in classes if c != x.parent.name]) for x in paths[: len(paths) // 10]}
        given.out.mkdir(parents=True, exist_ok=True)
        with open(listed := given.out / f"{data.name}-wrong.csv", "w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows(
                [("path", "label"), *((x.resolve(), wrong.get(x, x.parent.name)) for x in paths)]
            )
        run = foveal.train(listed, out=listed.with_suffix(""), folds=5, overwrite=True)
        doubted = json.loads((run.folder / "scores.json").read_text())["probably_wrong"]
        yield [data.name, len(paths), len(wrong), len(doubted), len({x.name for x in wrong} & set(doubted))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("peers", "sets", "familiar", "evidence", "labels"))
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--against", metavar="PYTHON", help="One that has the foveal to compare with.")
    parser.add_argument("--only-against", action="store_true")
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 5], help="Images a class; 0 for all.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--images", type=Path, nargs="+", default=[])
    parser.add_argument("--split", default="test")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/classifier"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(given.threads)
    if given.suite == "peers":
        beside_peers(given)
    elif given.suite == "sets":
        table(["Data", "Saved", "Mean recall", "Against", "Its probe", "ECE", "Seconds", "Against"], list(sets(given)))
    elif given.suite == "familiar":
        table(["Familiar %", *("/".join(x.parts[-2:]) for x in given.images)], familiar(given))
    elif given.suite == "evidence":
        table(["Model", "Images", "Peak in the box", f"Within {NEAR} pixels"], evidence(given))
    else:
        table(["Data", "Images", "Made wrong", "Listed", "Both"], list(labels(given)))
