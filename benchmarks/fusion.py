"""The paper's detector on a frozen DINOv2, under indirect attention and its two baselines, for equal steps.

python benchmarks/fusion.py GROCERIES25    2 to 4 minutes a row and seed on one thread

The decoder gets none of our similarities, so it has to compare the scene with the example by itself. A photo of
GROCERIES25 holds one class, and a detector that never looks at its example does well on it. So a scene here is the
patch features of four photos, side by side, and the boxes of one class are wanted. `--alike` is the control: all four
photos have one class, as in a plain photo, and a quarter of the examples have another.

Six classes are never trained on. As in the paper, a scene is asked only for the classes that it holds.
"""

import argparse
import time
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from common import start, table
from find_training import FUSIONS, UNSEEN
from photos import ap50, fit
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import box_convert, nms

import foveal
from foveal.config import Optim
from foveal.data.layouts.boxes import read_boxes
from foveal.engine.optimizers import create_optimizer
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.opening import open_detector_backbone
from foveal.nn.frozen import frozen_products_in
from foveal.tasks.detect.losses import GroundTruth, detection_losses

SIDE, EXAMPLE_SIDE, BATCH = 112, 84, 16
SIZES = {"embed_dim": 64, "depth": 3, "num_queries": 24, "bias_dim": 32, "similarity": False}
CORNERS = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]]).repeat(1, 2)


class Split(NamedTuple):
    features: Tensor  # (photos, rows, columns, channels)
    examples: Tensor  # Each photo's largest box, cropped.
    boxes: list[Tensor]  # Corners, as fractions.
    labels: np.ndarray

    def photo_of(self, label: str, random: np.random.Generator, other_than: Any = ()) -> int:
        return int(random.choice(np.setdiff1d(np.flatnonzero(self.labels == label), other_than)))

    def scene(self, photos: list[int], label: str) -> tuple[Tensor, Tensor]:
        """The features of four photos, and the boxes of one class."""
        grid = self.features[photos].unflatten(0, (2, 2)).transpose(1, 2).flatten(0, 1).flatten(1, 2)
        own = [(self.boxes[x] + at) / 2 for x, at in zip(photos, CORNERS, strict=True) if self.labels[x] == label]
        return grid, torch.cat([torch.zeros(0, 4), *own])


@torch.no_grad()
def encoded(records: Any, backbone: Any) -> Split:
    scenes, photos, crops = [record.target for record in records], [], []
    boxes = [torch.tensor([box.corners for box in x.boxes]).float() for x in scenes]
    for scene, own in zip(scenes, boxes, strict=True):
        image, largest = Image.open(scene.path).convert("RGB"), own[(own[:, 2:] - own[:, :2]).prod(1).argmax()]
        photos.append(torch.tensor(np.array(image.resize((SIDE, SIDE)))))
        crops.append(torch.tensor(np.array(image.crop(largest.tolist()).resize((EXAMPLE_SIDE,) * 2))))
    with frozen_products_in("int16"):
        features, examples = (torch.stack(backbone(x, [0] * len(x))) for x in (photos, crops))
    fractions = [own / x.width for own, x in zip(boxes, scenes, strict=True)]
    return Split(features, examples, fractions, np.array([x.boxes[0].label for x in scenes]))


def search(model: Any, grids: Any, examples: Tensor) -> Any:
    return model(PaddedImages.of(grids), PaddedImages.of(list(examples)), torch.zeros(len(examples), 4))


def train(model: Any, split: Split, given: argparse.Namespace, random: np.random.Generator) -> None:
    seen = np.setdiff1d(split.labels, UNSEEN)

    def episode() -> tuple[Tensor, Tensor, int]:
        labels = random.choice(seen, 4, replace=False)
        label = labels[int(random.random() < 0.25) if given.alike else random.integers(4)]
        photos = [split.photo_of(labels[0] if given.alike else x, random) for x in labels]
        return *split.scene(photos, label), split.photo_of(label, random, photos)

    def loss(*_: Any) -> Tensor:
        grids, boxes, examples = zip(*(episode() for _ in range(BATCH)), strict=True)
        padded = pad_sequence([box_convert(x, "xyxy", "cxcywh") for x in boxes], True, -1)
        kinds = -(padded[..., 0] < 0).long()
        found = search(model, grids, split.examples[list(examples)])
        return sum(detection_losses(found, GroundTruth(padded.clamp(min=0), kinds, kinds)).values())

    fit(model, create_optimizer(model, Optim()), loss, count=given.steps, epochs=1, batch=1, rate=given.rate)


@torch.no_grad()
def scores(model: Any, split: Split, classes: Any) -> list[str]:
    """AP50 over 60 scenes for each class, with an example of it and with one of a class that the scene lacks."""
    random, each = np.random.default_rng(0), []
    for label in classes:
        drawn = [random.choice(np.setdiff1d(classes, label), 4, replace=False) for _ in range(60)]
        scenes = [[split.photo_of(x, random) for x in random.permutation([label, *own[:3]])] for own in drawn]
        grids, truths = zip(*(split.scene(photos, label) for photos in scenes), strict=True)
        right = [split.photo_of(label, random, photos) for photos in scenes]
        for examples in (right, [split.photo_of(own[3], random) for own in drawn]):
            last, found = search(model, grids, split.examples[examples]).layers[-1], []
            for logits, boxes in zip(last.logits[..., 0], box_convert(last.boxes, "cxcywh", "xyxy"), strict=True):
                kept = nms(boxes, logits, model.nms)
                found.append({"boxes": boxes[kept], "scores": logits[kept]})
            each.append(ap50(found, list(truths)))
    return [f"{x:.1f}" for x in np.reshape(each, (-1, 2)).mean(0)]


def rows(given: argparse.Namespace) -> Iterator[list[Any]]:
    backbone, splits = open_detector_backbone("facebook/dinov2-small"), read_boxes(given.data).splits
    training, test = (encoded(splits[name], backbone) for name in ("train", "test"))
    for seed, fusion in product(given.seeds, given.fusions):
        torch.manual_seed(seed)
        model = foveal.create_model("iadetr", backbone=backbone, fusion=fusion, **SIZES)
        began = time.process_time()
        train(model, training, given, np.random.default_rng(seed))
        seconds = f"{time.process_time() - began:.0f}"
        yield [
            fusion,
            seed,
            *scores(model, test, np.setdiff1d(test.labels, UNSEEN)),
            *scores(model, test, np.array(UNSEEN)),
            seconds,
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--fusions", nargs="+", choices=FUSIONS, default=FUSIONS)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--rate", type=float, default=3e-3)
    parser.add_argument("--alike", action="store_true")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    columns = "Seen", "Wrong example", "Unseen", "Wrong example"
    table(["Fusion", "Seed", *columns, "Training, processor seconds"], rows(arguments))
