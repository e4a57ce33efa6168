"""Every job's score and time under this install and under another, such as the last release. About five minutes.

    python benchmarks/jobs.py DATA OTHER_PYTHON [WORD ...]

DATA holds the public sets that docs/benchmarks.md names. The two installs run each short job at once, each in a
process of its own, on one thread and one core. The time is that of the whole call of `train`, imports included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import start, table

from foveal.data.layouts.texts import write_listops

STEEL = "classification/neu_steel"
HOUSING = {"target": "median_house_value", "coords": "longitude,latitude"}
JOBS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "Images, prompts": (STEEL, "accuracy", {"epochs": 1, "image_size": 70}),
    "Images, from scratch": (STEEL, "accuracy", {"model": "bixt", "epochs": 4, "image_size": 48}),
    "Masks": ("segmentation/camvid", "miou", {"epochs": 1, "image_size": (84, 112)}),
    "Captions": ("captions/flickr8k_subset", "mean_recall", {"epochs": 10, "image_size": 70}),
    "Boxes": (
        "detection/bccd",
        "ap50",
        {"backbone": "bixt", "image_size": 128, "epochs": 2, "detect.episodes": 1, "detect.draws": 1},
    ),
    "Completion": (STEEL, "log_likelihood", {"task": "complete", "epochs": 3}),
    "A table": ("regression/california_housing.csv", "rmse", {**HOUSING, "epochs": 10}),
    "Clouds": ("pointcloud/shapes20", "accuracy", {"epochs": 4}),
    "Series": ("timeseries/BasicMotions", "accuracy", {}),
    "Texts": ("listops", "accuracy", {"epochs": 2}),
}
RUN = """
import json, sys, time
began = time.monotonic()
import foveal
scores = foveal.train(sys.argv[1], out=sys.argv[2], device="cpu", quiet=True, **json.loads(sys.argv[3])).scores
print(json.dumps([scores.get("test", scores["val"])[sys.argv[4]], time.monotonic() - began]))
"""


def rows(root: Path, other: str, words: list[str], scratch: Path) -> Iterator[list[str]]:
    listops = write_listops(scratch / "listops", train=600, val=100, test=200)
    cores, alone = sorted(os.sched_getaffinity(0)), os.environ | {"OMP_NUM_THREADS": "1"}
    for turn, (name, (data, key, settings)) in enumerate(JOBS.items()):
        if words and not any(word in name for word in words):
            continue
        running, path = [], listops if data == "listops" else root / data
        for side, python in enumerate((other, sys.executable)):
            command = [python, "-c", RUN, path, scratch / f"{turn}-{side}", json.dumps(settings), key]
            running.append(subprocess.Popen(command, env=alone, stdout=subprocess.PIPE))
            os.sched_setaffinity(running[-1].pid, {cores[(side + turn) % len(cores)]})
        (theirs, their_time), (ours, our_time) = (json.loads(process.communicate()[0]) for process in running)
        yield [name, key, f"{theirs:.5g}", f"{ours:.5g}", f"{their_time:.1f}", f"{our_time:.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("other", help="The Python of the other install.")
    parser.add_argument("words", nargs="*", help="Run only the jobs with one of these in their names.")
    arguments = parser.parse_args()
    start(1)
    with tempfile.TemporaryDirectory() as folder:
        found = rows(arguments.data, arguments.other, arguments.words, Path(folder))
        table(("Job", "Score", "Other", "This", "Other, s", "This, s"), found)
