"""Test mean recall of short default runs beside `--model linear`, on whole data sets and on 5 images a class.

python benchmarks/robustness.py DATA... [--model finetune] [--seeds 0 1 2] [--shots 0 5]

Each DATA is laid out as {train,test}/<class>/. A run on a whole set sees about 1,500 images, or takes two epochs if
that is less; with --shots it sees about 1,000, or takes ten. Sets of over 500 images are read at 126².

A seed also draws the five images, of which one validates. On Kolektor one crack is 3.1 points of mean recall. The
learning rates, the head's start and its refit were chosen on parts of these sets' training splits.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from adapt import listing, probing_once
from common import start, table

import foveal
from foveal.engine.run import Run


def runs(data: Path, out: Path, shots: int, seed: int, model: str | None) -> tuple[Run, Run]:
    images, classes = len(list(data.glob("train/*/*"))), len(list(data.glob("train/*/")))
    epochs = min(10, round(1000 / (shots * classes))) if shots else min(2, round(1500 / images))
    source = listing(data, out / f"draw-{seed}.csv", shots=shots) if shots else data
    settings: Any = {"seed": seed, "image_size": 126 if images > 500 else None}
    settings |= {"device": "cpu", "overwrite": True, "quiet": True}
    with probing_once():
        linear = foveal.train(source, out=out / f"linear-{seed}", model="linear", **settings)
        return foveal.train(
            source, out=out / f"{model or 'default'}-{seed}", model=model or "vpt_deep", epochs=epochs, **settings
        ), linear


def rows(given: argparse.Namespace) -> Iterator[list[str]]:
    for data in given.data:
        for shots in given.shots:
            pairs = [runs(data, given.out / f"{data.name}-{shots}", shots, seed, given.model) for seed in given.seeds]
            ours, linear = ([100 * pair[side].scores["test"]["mean_recall"] for pair in pairs] for side in (0, 1))
            leads = [a - b for a, b in zip(ours, linear, strict=True)]
            lowered = sum(bool(json.loads((run.folder / "scores.json").read_text())["back_offs"]) for run, _ in pairs)
            yield [
                data.name + f", {shots} a class" * bool(shots),
                *(", ".join(f"{x:.1f}" for x in side) for side in (ours, linear)),
                *(f"{x:+.1f}" for x in (fmean(leads), min(leads))),
                *(f"{x} of {len(pairs)}" for x in (sum(run.baseline_saved for run, _ in pairs), lowered)),
            ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--model", help="Default: the command's own choice.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--shots", type=int, nargs="+", default=[0, 5], help="Images a class; 0 for all.")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/robustness"))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    header = "Data", arguments.model or "Default", "linear", "Mean lead", "Least lead", "Probe saved", "Backed off"
    table(header, rows(arguments))
