"""How long the command line takes to give help or to refuse a wrong line, and to label one image from a cold start.

The models are BiXT-Ti/16 and deep prompts on DINOv2-S, at 224 pixels. Files are in the system's cache.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import table
from PIL import Image

import foveal

LINES = (
    "--help",
    "train --help",
    "train --help all",
    "predict --help",
    "trian photos",
    "train photos --epoch 3",
    "train photos --lr 0",
)


def seconds(commands: dict[str, list]) -> dict[str, float]:
    """The median of 7, in turns."""
    times = {name: [] for name in commands}
    for _ in range(7):
        for name, arguments in commands.items():
            began = time.perf_counter()
            done = subprocess.run([sys.executable, *arguments], capture_output=True)
            times[name].append(time.perf_counter() - began)
            assert name in LINES or not done.returncode, done.stderr
    return {name: median(own) for name, own in times.items()}


if __name__ == "__main__":
    found = seconds({line: ["-m", "foveal", *line.split()] for line in LINES})
    table(["Command", "Seconds"], ([f"`foveal {line}`", f"{x:.2f}"] for line, x in found.items()))
    with tempfile.TemporaryDirectory() as scratch:
        Image.effect_mandelbrot((640, 480), (-2, -1, 1, 1), 50).convert("RGB").save(image := Path(scratch, "a.jpg"))
        commands = {"import torch": ["-c", "import torch"]}
        for name in ("bixt_ti_l64_p16", "vpt_deep"):
            folder = foveal.save(foveal.create_model(name, num_classes=10), Path(scratch, name), image_size=224)
            commands[f"predict, {name}"] = ["-m", "foveal", "predict", folder, image]
        found = seconds(commands)
    rows = ([name, f"{x:.2f}", f"{x / found['import torch']:.2f}×"] for name, x in found.items())
    table(["Command", "Seconds", "Against importing torch"], rows)
