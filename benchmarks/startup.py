"""How long the command line takes to give help, or to refuse a wrong line. The aim is 0.5 s."""

import subprocess
import sys
import time
from statistics import median

LINES = (
    "--help",
    "train --help",
    "train --help all",
    "predict --help",
    "trian photos",
    "train photos --epoch 3",
    "train photos --lr 0",
)


def seconds(line: str) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "foveal", *line.split()], capture_output=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    print("| Command | Median of 7, with Python's start |\n| --- | --- |")
    for line in LINES:
        print(f"| `foveal {line}` | {median(seconds(line) for _ in range(7)):.2f} s |")
