"""Point clouds, series and ListOps, each beside its peer. Runs go side by side, on one thread each.

python benchmarks/items.py shapes DATA          3 seeds of 3 minutes, for the default model and for PointNet
python benchmarks/items.py series DATA...       3 seeds of the default model and of aeon's MiniRocket, on each set
python benchmarks/items.py listops DATA         15 minutes each; DATA comes from `foveal listops DATA --test 10000`
python benchmarks/items.py listops_lra DATA     the same with the paper's two models

Settings were chosen on splits of the training data, and in the first two suites every model then trains on all of it.
The defaults for series were chosen on ShoulderExercises and ACSF1. The small text model reads the first and last eight
symbols exactly, which was designed on ListOps, so its score is not comparable with the paper's 39.4%. The paper's
models get through under one of its 40 epochs.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import numpy as np
import pointnet
import torch
from common import start, table

import foveal
from foveal.data.layouts.series import read_series
from foveal.data.layouts.texts import read_texts
from foveal.storage.files import read_json

SEEDS = 0, 1, 2
# As MiniRocket does, these use all the training data. They keep their last weights.
WHOLE = {"input.train_on_val": True}
# In the same time, this validated better than a width of 1,024, the input transform, or Muon.
POINTNET = {"model": "pointnet", "arch.width": 256, "optim.name": "adamw"}
LISTOPS = {"minutes": 15, "input.balance": False, "text.length": 2048}
SUITES = {
    "shapes": {
        "bixt": {**WHOLE, "minutes": 3},
        "PointNet": {**WHOLE, "minutes": 3, **POINTNET},
    },
    "series": {"bixt": WHOLE, "MiniRocket": {}},
    "listops": {name: {**LISTOPS, "model": name, "arch.filters": 32} for name in ("bixt", "transformer")}
    | {"first operator": {}},
    "listops_lra": {name: {**LISTOPS, "model": name} for name in ("bixt_lra", "transformer_lra")},
}


def minirocket(data: Path, seed: int) -> float:
    from aeon.classification.convolution_based import MiniRocketClassifier

    train, test = (
        (np.stack([item.input.values.T for item in items]), np.array([item.label for item in items]))
        for items in read_series(data).splits.values()
    )
    return MiniRocketClassifier(random_state=seed).fit(*train).score(*test)


def first_operator(data: Path) -> float:
    """The accuracy of the commonest training answer for each first symbol."""
    splits, answers = read_texts(data).splits, defaultdict(Counter)
    for item in splits["train"]:
        answers[item.input.values[0]][item.label] += 1
    return fmean(answers[item.input.values[0]].most_common(1)[0][0] == item.label for item in splits["test"])


def one_run(job: tuple[Path, str, dict, int, Path]) -> tuple[float, float, float | None]:
    """The test accuracy, the seconds and the epochs."""
    data, name, options, seed, out = job
    torch.set_num_threads(1)
    began = time.monotonic()
    if name in ("MiniRocket", "first operator"):
        return minirocket(data, seed) if name == "MiniRocket" else first_operator(data), time.monotonic() - began, None
    arch = {f"arch.{key}": value for key, value in pointnet.register().items()} if name == "PointNet" else {}
    run = foveal.train(
        data, out=out, overwrite=True, seed=seed, device="cpu", quiet=True, adapt={"fallback": False}, **arch, **options
    )
    return run.scores["test"]["accuracy"], time.monotonic() - began, read_json(out / "scores.json")["epochs"]


def rows(suite: str, sets: list[Path], out: Path, processes: int) -> Iterator[list[str]]:
    seeds = SEEDS[:1] if suite.startswith("listops") else SEEDS
    keys = [(data, name, seed) for seed in seeds for name in SUITES[suite] for data in sets]
    jobs = [(data, name, SUITES[suite][name], seed, out / f"{data.name}-{name}-{seed}") for data, name, seed in keys]
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        results = dict(zip(keys, pool.map(one_run, jobs, chunksize=1), strict=True))
    for data in sets:
        for name in SUITES[suite]:
            accuracies, seconds, epochs = zip(*(results[data, name, seed] for seed in seeds), strict=True)
            each, passes = ", ".join(f"{x:.1%}" for x in accuracies), f"{fmean(epochs):.3g}" if epochs[0] else ""
            yield [data.name, name, f"{fmean(accuracies):.1%}", each, f"{np.median(seconds):.0f}", passes]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--out", type=Path, help="Keep the model folders here.")
    arguments = parser.parse_args()
    start(1)
    with tempfile.TemporaryDirectory() as scratch:
        found = rows(arguments.suite, arguments.data, arguments.out or Path(scratch), arguments.processes)
        table(["Data", "Model", "Test accuracy", "By seed", "Seconds", "Epochs"], found)
