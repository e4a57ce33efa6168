"""Image-text retrieval through `foveal train`: from scratch, and on a pretrained trunk.

python benchmarks/matching.py CAPTIONS     about 10 minutes; CAPTIONS has train.csv and test.csv

The published figures are on 1,000 photos of Flickr8k, mostly of dogs, with 3 captions each: 720 to train, 80 to
validate and 200 to test.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path

from common import start, table

import foveal
from foveal.tasks.match.metrics import RANKS, WAYS

RUNS = {
    "`defocus_mamba` from scratch": {"model": "defocus_mamba", "minutes": 4},
    "`bixt` from scratch": {"model": "bixt", "minutes": 4},
    "No flags: frozen DINOv2-small": {},
}
KEYS = [f"{way}_recall_at_{k}" for way in WAYS for k in RANKS]


def rows(data: Path, out: Path) -> Iterator[list[str]]:
    for index, (name, settings) in enumerate(RUNS.items()):
        began = time.perf_counter()
        scores = foveal.train(data, out=out / str(index), device="cpu", overwrite=True, **settings).scores["test"]
        yield [name, *(f"{scores[key] * 100:.1f}" for key in KEYS), f"{(time.perf_counter() - began) / 60:.1f}"]
    yield ["Chance", *(f"{scores['chance'][key] * 100:.1f}" for key in KEYS), "-"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/matching"))
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_args()
    start(given.threads)
    table(["Image trunk", "To text: 1", "5", "10", "To image: 1", "5", "10", "Minutes"], rows(given.data, given.out))
