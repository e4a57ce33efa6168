"""The time and peak memory of `foveal predict` on a tiled TIFF of a gigapixel, beside its backbone alone.

    python benchmarks/gigapixel.py MODEL PICTURE [--sides 8192 32768]

MODEL is a classifier that reads tiles. The TIFF repeats PICTURE, in RGB and JPEG tiles of 512 pixels with no pyramid,
so every pixel has to be decoded. The command's time includes its start. The backbone is timed before and after it, on
tiles that are already in memory, at the best of several batch sizes, in the precision of `predict` and in plain
float32. The tiles a second include those at half the scale, which the backbone reads too. Linux only.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
import torch
from common import start, table
from PIL import Image

import foveal
from foveal.data.modalities.tiles.bags import TileReader
from foveal.engine.predictor import task_of
from foveal.models.tiles.classifier import CONTEXT

TILE = 512


def write(path: Path, picture: np.ndarray, side: int) -> None:
    def tiles():
        for top in range(0, side, TILE):
            rows = picture.take(range(top, top + TILE), 0, mode="wrap")
            yield from (rows.take(range(left, left + TILE), 1, mode="wrap") for left in range(0, side, TILE))

    options = {"tile": (TILE, TILE), "compression": "jpeg", "bigtiff": True}
    tifffile.imwrite(path, tiles(), shape=(side, side, 3), dtype=np.uint8, **options)


@torch.no_grad()
def backbone_speed(model) -> float:
    speeds = []
    for size in (4, 8, 16):
        model.encode(tiles := torch.randn(size, *model.tower.pretrained_cfg["input_size"]))
        began = time.monotonic()
        for _ in range(32 // size):
            model.encode(tiles)
        speeds.append(32 / (time.monotonic() - began))
    return max(speeds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("picture")
    parser.add_argument("--sides", type=int, nargs="+", default=[8192, 32768])
    options = parser.parse_args()
    start()
    task, picture = task_of(foveal.load(options.model, device="cpu")), Image.open(options.picture).convert("RGB")
    model, rows, packed_speed = task.model, [], task.running()(backbone_speed)
    for side in options.sides:
        with tempfile.TemporaryDirectory() as scratch:
            write(path := Path(scratch, "image.tif"), np.asarray(picture), side)
            command = [sys.executable, "-m", "foveal", "predict", options.model, path, "--json", "--device", "cpu"]
            before, began = packed_speed(model), time.monotonic()
            threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}
            with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | threads) as process:
                result, usage = json.loads(process.stdout.read()), os.wait4(process.pid, 0)[2]
            wider = TileReader(model, task.modality.preprocessing).grid((side, side), CONTEXT).tiles
            speed = (result["tiles_read"] + wider) / (seconds := time.monotonic() - began)
        alone = (before + packed_speed(model)) / 2
        figures = [
            f"{seconds:.0f}",
            f"{usage.ru_maxrss * 1024 / 1e9:.2f}",
            f"{speed:.1f}",
            f"{alone:.1f}",
            f"{speed / alone:.0%}",
            f"{backbone_speed(model):.1f}",
        ]
        rows.append([f"{side**2 / 1e6:,.0f}", f"{result['tiles_read']:,} of {result['tiles']:,}", *figures])
    speeds = "Tiles a second", f"The backbone alone, {task.packing.precision}", "Ratio", "Alone, plain float32"
    table(["Megapixels", "Tiles read", "Seconds", "Peak GB", *speeds], rows)


if __name__ == "__main__":
    main()
