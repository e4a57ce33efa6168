"""Test mIoU on a folder of images and masks such as CamVid, beside the commonest class at each pixel.

python benchmarks/segmentation.py DATA [--runs default bixt] [--threads 1]

The published figures are on the 11 classes of Kendall, Badrinarayanan and Cipolla, with 367, 101 and 233 images reduced
to 320 × 240. The minutes include encoding and scoring.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from common import prepared, start, table

import foveal
from foveal.data.modalities.images.masks import MaskSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.tasks.segment.metrics import ConfusionMatrix

RUNS = {
    "default": {},
    "bixt": {"model": "bixt", "minutes": 15},
    "bixt_linear": {"model": "bixt", "minutes": 15, "segment.head": "linear"},
    "defocus_mamba": {"model": "defocus_mamba", "minutes": 15},
    "vpt_deep": {"model": "vpt_deep", "minutes": 15},
    "short_default": {"epochs": 1, "image_size": (126, 168)},
    "short_vpt_deep": {"model": "vpt_deep", "epochs": 1, "image_size": (126, 168)},
    "short_finetune": {"model": "finetune", "epochs": 1, "image_size": (126, 168)},
}


def by_place(data: Path) -> dict:
    """The scores of a model that never looks at the image."""
    found = prepared(data, model="bixt")
    frame, count = Preprocessing(120, 160, "stretch", (0.0,), (1.0,)), len(found.legend.classes)
    train, test = (MaskSet(found.data.splits[split], found.legend, frame) for split in ("train", "test"))
    masks = train.resized_masks(torch.arange(len(train)))
    commonest, matrix = (
        torch.stack([(masks == k).sum(0) for k in range(count)]).argmax(0),
        ConfusionMatrix(found.legend.classes),
    )
    for index in range(len(test)):
        mask = torch.from_numpy(test.mask(index))
        matrix.add(index, F.interpolate(commonest[None, None].float(), mask.shape, mode="nearest-exact"), mask)
    return matrix.scores()


def rows(data: Path, names: list[str], out: Path):
    scores = by_place(data)
    yield ["commonest class at each pixel", "", "", f"{scores['miou']:.3f}", f"{scores['accuracy']:.1%}"]
    for name in names:
        began = time.monotonic()
        run = foveal.train(data, out=out / name, overwrite=True, device="cpu", **RUNS[name])
        minutes, (val, test) = (time.monotonic() - began) / 60, (run.scores[split] for split in ("val", "test"))
        yield [name, f"{minutes:.1f}", f"{val['miou']:.3f}", f"{test['miou']:.3f}", f"{test['accuracy']:.1%}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["default", "bixt"])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--out", type=Path, help="Keep the model folders here.")
    arguments = parser.parse_args()
    start(arguments.threads)
    with tempfile.TemporaryDirectory() as scratch:
        found = rows(arguments.data, arguments.runs, arguments.out or Path(scratch))
        table(["Run", "Minutes in all", "Validation mIoU", "Test mIoU", "Test pixel accuracy"], found)
