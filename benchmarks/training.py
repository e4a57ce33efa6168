"""Where the time of real training goes: each task's step, and the share of the loop that waits for data. Four minutes.

DATA holds the public sets that docs/benchmarks.md names. Each run is stopped after its timed steps.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from common import costliest, start, table

import foveal
from foveal.cli.process import keep_heap
from foveal.data.layouts.texts import write_listops
from foveal.engine.loop import Loop

STEEL, GROCERIES = "classification/neu_steel", "classification/grocery81"
FLICKR, CAMVID = "captions/flickr8k_subset", "segmentation/camvid"
UNCACHED = {"input.cache_gb": 0}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (STEEL, {"model": name}) for name in ("bixt", "defocus_mamba", "defocus_vit", "defocus_retnet")},
    "bixt at 28²": (STEEL, {"model": "bixt", "image_size": 28, "batch_size": 128}),
    "bixt, colour": (GROCERIES, {"model": "bixt"}),
    "bixt, from files": (GROCERIES, {"model": "bixt", **UNCACHED}),
    "bixt, from files, with a worker": (GROCERIES, {"model": "bixt", **UNCACHED, "input.workers": 1}),
    "ImageNet recipe": (GROCERIES, {"config": "bixt_imagenet", "batch_size": 16, "optim.accumulate": 1}),
    "vpt_deep": (STEEL, {"image_size": 56}),
    "masks": (CAMVID, {"model": "bixt"}),
    "captions": (FLICKR, {"model": "bixt"}),
    "boxes": ("detection/bccd", {"backbone": "bixt"}),
    "table": ("regression/california_housing.csv", {"target": "median_house_value", "coords": "longitude,latitude"}),
    "clouds": ("pointcloud/shapes20", {}),
    "series": ("timeseries/ShoulderExercises", {}),
    "text": ("", {}),
}
_SKIPPED = 3


class Enough(Exception):
    pass


def measure(data: Path, options: dict[str, Any], seconds: float, profile: bool) -> list[str]:
    steps, waits, faults, step = [], [], [], Loop._step

    def timed(self: Loop, batch: Any) -> float:
        began, rate = time.perf_counter(), step(self, batch)
        steps.append(time.perf_counter() - began)
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        waits.append(self.progress.waited)
        if len(steps) > 2 * _SKIPPED and sum(steps) > seconds:
            if profile:
                print(costliest(lambda: step(self, batch)))
            raise Enough
        return rate

    Loop._step = timed
    try:
        with tempfile.TemporaryDirectory() as out:
            foveal.train(data, out=out, device="cpu", quiet=True, epochs=1000, **options)
    except Enough:
        pass
    finally:
        Loop._step = step
    waited, count = waits[-1] - waits[_SKIPPED - 1], len(steps) - _SKIPPED
    share = waited / (waited + sum(steps[_SKIPPED:]))
    cells = [f"{median(steps[_SKIPPED:]) * 1e3:,.1f}", f"{waited / count * 1e3:.1f}", f"{share:.1%}"]
    return [*cells, f"{(faults[-1] - faults[_SKIPPED - 1]) // count:,}"]


def rows(root: Path, words: list[str], seconds: float, profile: bool) -> Iterator[list[str]]:
    for name, (data, options) in CASES.items():
        if not words or any(word in name for word in words):
            with tempfile.TemporaryDirectory() as made:
                path = root / data if data else write_listops(made, train=500, val=50, test=50)
                yield [name, Path(data).stem or "ListOps", *measure(path, options, seconds, profile)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("words", nargs="*", help="Only the cases whose names hold one of these.")
    parser.add_argument("--seconds", type=float, default=5)
    parser.add_argument("--profile", action="store_true", help="Print each step's costliest operations.")
    parser.add_argument("--stock-heap", action="store_true", help="As in Python, and not as the command sets it.")
    arguments = parser.parse_args()
    if not arguments.stock_heap:
        keep_heap()
    start()
    header = ["Run", "Data", "Step, ms", "Waiting, ms", "Share waiting", "Page faults"]
    table(header, rows(arguments.data, arguments.words, arguments.seconds, arguments.profile))
