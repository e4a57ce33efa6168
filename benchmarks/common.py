"""What the scripts share: two threads, a line about the machine, and Markdown tables."""

import csv
import platform
import re
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F

import foveal
from foveal.bench.timing import median_seconds
from foveal.config import TrainConfig, from_dict
from foveal.config.resolve import requested
from foveal.console import Console
from foveal.data.job import TrainingJob
from foveal.engine.fit import create_task
from foveal.tasks.base import Task


def start(threads: int = 2) -> None:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    facts, cpuinfo = foveal.info(), Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", cpuinfo.read_text(encoding="utf-8")) if cpuinfo.exists() else None
    processor = named[1] if named else platform.processor()
    print(f"{processor}, {threads} threads, {facts['kernels']}, torch {facts['torch']}, timm {timm.__version__}\n")


def prepared(data: Path, **settings: Any) -> Task:
    """A run's task, as far as it gets before its caches are filled: the data is read, inspected and split."""
    asked = requested(None, settings)
    options: Any = {"device": torch.device("cpu"), "hardware": "", "init": None, "resumed": False, "state": {}}
    return create_task(TrainingJob(data, from_dict(TrainConfig, asked), Console(quiet=True), asked, **options))


def products() -> dict[str, Callable[[], object]]:
    """torch's two float32 matrix products, at 1024³."""
    x, weight = torch.randn(1024, 1024), torch.randn(1024, 1024)
    contenders = {"BLAS": lambda: F.linear(x, weight)}
    if torch.backends.mkldnn.is_available():
        blocked = x.to_mkldnn()
        contenders["oneDNN"] = lambda: F.linear(blocked, weight)
    return contenders


def best_product_rate() -> float:
    """GFLOP/s of the faster."""
    return 2 * 1024**3 / min(median_seconds(products()).values()) / 1e9


def costliest(call: Callable[[], object], count: int = 10) -> str:
    """The operations that take most of a call's time, by torch's profiler. The rest is mostly Python."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        began = time.perf_counter()
        call()
        microseconds = (time.perf_counter() - began) * 1e6
    events = sorted(profile.key_averages(), key=lambda event: -event.self_cpu_time_total)[:count]
    return ", ".join(
        f"{x.key.rpartition('::')[2]} ×{x.count} {x.self_cpu_time_total / microseconds:.0%}" for x in events
    )


def peer(name: str, image_size: int, stride: int) -> torch.nn.Module:
    """A timm model as it comes, with the patch size that gives it as many tokens as BiXT has at this stride."""
    return timm.create_model(name, img_size=image_size, patch_size=stride).eval()


def write_list(file: Path, images: Iterable[tuple[Path, str]]) -> Path:
    """A list of images and their splits, each labelled by its folder."""
    file.parent.mkdir(parents=True, exist_ok=True)
    with open(file, "w", newline="", encoding="utf-8") as stream:
        rows = ((path.resolve(), path.parent.name, split) for path, split in images)
        csv.writer(stream).writerows([("path", "label", "split"), *rows])
    return file


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header)):
        print("| " + " | ".join(row) + " |")
    for cells in rows:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    print()
