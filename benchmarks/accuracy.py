"""Training from scratch under a time budget, through the command line, with default settings.

python benchmarks/accuracy.py fashion DATA     15 minutes; DATA comes from fashion_folder.py
python benchmarks/accuracy.py mamba DATA       the same with De-focus Mamba
python benchmarks/accuracy.py baselines DATA   5 runs of 3 minutes, on the same
python benchmarks/accuracy.py imbalance DATA   2 short runs on a 10:1 subset of the same
python benchmarks/accuracy.py steel DATA       5 minutes; DATA is NEU steel, as {train,test}/<class>/

All models share their tokenizer, width, depth, recipe and kernels. The steel has 1,000 training and 510 test images,
the latter from later in each class. Its test split was scored twice: it gave 88.2% with a jitter of 0.15, and the
default of 0.5 was then chosen on the training images alone.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import start, table, write_list

import foveal
from foveal.engine.run import read_run

RUNS = {
    "fashion": ["--model bixt --minutes 15"],
    "mamba": ["--model defocus_mamba --minutes 15"],
    "baselines": [
        f"--model {model} --minutes 3"
        for model in ("bixt", "sequential", "perceiver", "transformer", "bixt --arch.stride 2")
    ],
    "imbalance": [f"--model bixt --epochs 8 --input.balance {balance}" for balance in ("true", "false")],
    "steel": ["--model bixt --minutes 5"],
}


def imbalanced(data: Path, out: Path) -> Path:
    """Alternate classes keep 1,000 and 100 training images. The test split stays whole, and so balanced."""
    images = [(path, "test") for path in sorted(data.glob("test/*/*.png"))]
    for index, folder in enumerate(sorted((data / "train").iterdir())):
        images += [(path, "train") for path in sorted(folder.iterdir())[: 100 if index % 2 else 1000]]
    return write_list(out / "imbalanced.csv", images)


def rows(suite: str, data: Path, out: Path) -> Iterator[list[str]]:
    for index, flags in enumerate(RUNS[suite]):
        folder, began = out / f"{suite}-{index}", time.perf_counter()
        command = ["foveal", "train", str(data), *flags.split(), "--device", "cpu", "--out", str(folder), "--overwrite"]
        subprocess.run([sys.executable, "-m", *command], check=True, stdout=sys.stderr)
        minutes, scores, (costs,) = (time.perf_counter() - began) / 60, read_run(folder).scores, foveal.compare(folder)
        low, high = scores["test"]["accuracy_interval"]
        yield [
            f"`{flags}`",
            f"{scores['test']['accuracy']:.1%} ({low * 100:.1f} to {high * 100:.1f})",
            f"{scores['val']['accuracy']:.1%}",
            f"{costs['epochs']:.1f}",
            f"{minutes:.1f}",
            f"{costs['parameters']:,}",
            f"{costs['macs'] / 1e6:.1f}",
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=RUNS)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    given = parser.parse_args()
    start()
    source = imbalanced(given.data, given.out) if given.suite == "imbalance" else given.data
    header = ["Flags", "Test (95% interval)", "Validation", "Epochs", "Minutes", "Parameters", "MMACs"]
    table(header, rows(given.suite, source, given.out))
