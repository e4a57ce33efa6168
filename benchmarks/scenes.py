"""Test mIoU on large images with masks: the default, against shrinking the images and training for the same time.

python benchmarks/scenes.py DATA [--threads 2] [--out DIR]

The published figures are on the eight scenes of Dubai, of which 3 and 7 are the test split. The minutes include
choosing the scale, encoding and scoring, with no cache on disk. Seams are measured on the smallest test image.
"""

import argparse
import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from common import start, table

import foveal
from foveal.data.io.images.decoding import read_header
from foveal.data.layouts.masks import read_masked_images
from foveal.engine.predictor import task_of
from foveal.engine.run import Run
from foveal.tasks.segment.scenes import SceneSegmentation


def seam_ratio(task: SceneSegmentation, image: Path) -> float:
    """How often the label changes across a tile's border, over how often it does between any other two pixels."""
    (result,), frame, across, elsewhere = task.predict(image), task.modality.preprocessing, [], []
    for mask, tile in ((result["mask"], frame.width), (result["mask"].T, frame.height)):
        changes, length = (mask[:, 1:] != mask[:, :-1]).mean(0), mask.shape[1]
        scaled = task.tiling.scaled((length, 1))[0]
        edges = {edge for first in task.tiling.starts(scaled, tile) for edge in (first, first + tile)}
        borders = [round(edge * length / scaled) - 1 for edge in edges if 0 < edge < scaled]
        across += changes[borders].tolist()
        elsewhere += np.delete(changes, borders).tolist()
    return float(np.mean(across) / np.mean(elsewhere))


def timed(data: Path, out: Path, **options) -> tuple[Run, float]:
    began = time.monotonic()
    run = foveal.train(data, out=out, overwrite=True, device="cpu", **options)
    return run, (time.monotonic() - began) / 60


def main(data: Path, out: Path) -> None:
    tiled, minutes = timed(data, out / "default")
    task = task_of(foveal.load(tiled, device="cpu"))
    if not isinstance(task, SceneSegmentation):
        raise SystemExit("The default shrinks these images, so there is nothing to compare.")
    splits = read_masked_images(data).splits
    headers = {x.input: read_header(x.input) for own in splits.values() for x in own}
    aspect = float(np.median([headers[x.input].width / headers[x.input].height for x in splits["train"]])) ** 0.5
    # The size that the shrunk path takes by itself on a CPU.
    shrunk = timed(data, out / "shrunk", image_size=(round(320 / aspect), round(320 * aspect)), minutes=minutes)
    runs = {f"default: tiles at scale {task.tiling.scale:g}": (tiled, minutes), "shrunk, for the same time": shrunk}
    rows = (
        [name, f"{spent:.1f}", f"{run.scores['test']['miou']:.3f}", f"{run.scores['test']['accuracy']:.1%}"]
        for name, (run, spent) in runs.items()
    )
    table(["Run", "Minutes in all", "Test mIoU", "Test pixel accuracy"], rows)

    image = min((x.input for x in splits["test"]), key=lambda path: headers[path].width * headers[path].height)
    blended = seam_ratio(task, image)
    task.tiling = replace(task.tiling, overlap=0.0)
    rows = [["blended", f"{blended:.2f}"], ["with the least overlap, and no ramp", f"{seam_ratio(task, image):.2f}"]]
    table(["Tiles", "Label changes at their borders, against elsewhere"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, help="Keep the model folders here.")
    arguments = parser.parse_args()
    os.environ["FOVEAL_CACHE_GB"] = "0"
    start(arguments.threads)
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.data, arguments.out or Path(scratch))
