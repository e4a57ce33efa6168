"""A whole run of one epoch on each modality, at a usual size and at ten times that. About 3 minutes, on Linux.

    python benchmarks/growth.py [WORD ...]

Each figure comes from a fresh process with one thread and an empty cache. A tiny run comes first in it, so that
neither the time nor the peak memory includes the imports, which would hide the growth.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import start, table
from PIL import Image

import foveal
from foveal.models.pretrained.probe import PENALTIES, WHITENINGS, Features, fit_heads

Work = Callable[[], object]
RANDOM = np.random.default_rng(0)
SMALL = {"arch.embed_dim": 32, "arch.depth": 2}  # So that the work on the data is not lost beside the model's.


def training(data: Path, **settings: Any) -> Work:
    options = {"epochs": 1, "device": "cpu", "quiet": True} | settings
    return lambda: foveal.train(data, out=data.parent / "run", **options)


def written(path: Path, text: str) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def csv(values: np.ndarray, between: str = ",") -> str:
    return "".join(between.join(map(str, row)) + "\n" for row in values.round(3).tolist())


def images(root: Path, count: int) -> Work:
    for n in range(count):
        (folder := root / "data" / f"class{n % 4}").mkdir(parents=True, exist_ok=True)
        blocks = RANDOM.integers(0, 160 + 30 * (n % 4), (8, 8, 3), np.uint8)
        Image.fromarray(blocks).resize((64, 64)).save(folder / f"{n}.jpg")
    return training(root / "data", model="bixt", image_size=32, **SMALL)


def clouds(root: Path, count: int) -> Work:
    for n in range(count):
        written(
            root / "data" / f"class{n % 4}" / f"{n}.xyz", csv(RANDOM.normal(size=(256, 3)) * (1, 1, 1 + n % 4), " ")
        )
    return training(root / "data", **SMALL)


def series(root: Path, count: int, length: int = 128) -> Work:
    rows = (csv(RANDOM.normal(n % 2, size=(1, length))).replace("\n", f":{n % 2}\n") for n in range(count))
    return training(written(root / "data.ts", "@classLabel true 0 1\n@data\n" + "".join(rows)), **SMALL)


def long_series(root: Path, count: int) -> Work:
    """With a label for each time point. It is also predicted."""
    labels = np.arange(count) // 100 % 3
    values = RANDOM.normal(labels[:, None], size=(count, 3))
    rows = (f"{n},{row},state{labels[n]}\n" for n, row in enumerate(csv(values).splitlines()))
    train = training(written(root / "data.csv", "time,a,b,c,label\n" + "".join(rows)), **SMALL, **{"series.id": "none"})
    return lambda: (train(), list(foveal.load(root / "run", device="cpu").predict(values)))


def texts(root: Path, count: int) -> Work:
    rows = (" ".join(f"w{x + n % 4}" for x in RANDOM.zipf(1.5, 40).tolist()) + f",c{n % 4}\n" for n in range(count))
    return training(written(root / "data.csv", "text,label\n" + "".join(rows)), **SMALL)


def tables(root: Path, count: int) -> Work:
    places = RANDOM.uniform(0, 10, (count, 2))
    values = np.sin(places).sum(1) + RANDOM.normal(0, 0.1, count)
    data = written(root / "data.csv", "x,y,zinc\n" + csv(np.column_stack([places, values])))
    return training(data, target="zinc", coords="x,y")


def probe(root: Path, count: int) -> Work:
    """The fit alone, on correlated features of 20 classes."""
    targets, mixing = torch.arange(count) % 20, torch.randn(384, 384) * torch.arange(1, 385)[:, None] ** -0.7
    features = Features((0.3 * torch.randn(20, 384)[targets] + torch.randn(count, 384)) @ mixing, targets)
    return lambda: [fit_heads(features, 20, balance=True, penalties=PENALTIES, whitening=x) for x in WHITENINGS]


CASES: dict[str, tuple[Callable[[Path, int], Work], int]] = {
    "Images": (images, 1000),
    "Clouds": (clouds, 200),
    "Series": (series, 1000),
    "20 series, time points": (lambda root, count: series(root, 20, count), 2000),
    "One long series, time points": (long_series, 30_000),
    "Texts": (texts, 1000),
    "Table, rows": (tables, 2000),
    "Linear probe, images": (probe, 3000),
}


def megabytes(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[0]) / 1024


def measure(name: str, factor: int) -> tuple[float, float]:
    """Processor seconds, and the peak of memory in megabytes."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    prepare, size = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["FOVEAL_CACHE"] = str(Path(folder, "cache"))
        prepare(Path(folder, "tiny"), max(40, size // 50))()
        work = prepare(Path(folder, "real"), size * factor)
        Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # Resets the peak.
        held, began = megabytes("VmRSS"), time.process_time()
        work()
        return time.process_time() - began, megabytes("VmHWM") - held


def rows(words: list[str]) -> Iterator[list[str]]:
    # Otherwise glibc keeps freed arrays, and the peak shows what the tiny run left more than what this one needs.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = str(2**20)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, (_, size) in CASES.items():
            if not words or any(word in name for word in words):
                (seconds, memory), (longer, more) = (pool.submit(measure, name, x).result() for x in (1, 10))
                yield [
                    name,
                    f"{size:,} → {10 * size:,}",
                    f"{seconds:.1f} → {longer:.1f} s ({longer / seconds:.1f}×)",
                    f"{memory:.0f} → {more:.0f} MB ({more / max(1, memory):.1f}×)",
                ]


if __name__ == "__main__":
    start(1)
    table(["Data", "Size", "Processor time", "Peak memory"], rows(sys.argv[1:]))
