"""De-focus's ablation, its transfer to 1.5 times the side, and its use under a detector, from scratch on real photos.

python benchmarks/defocus.py ablation GROCERIES25    about 3 minutes a row and seed on one thread
python benchmarks/defocus.py detector GROCERIES25    from the models that the ablation kept; about 3 minutes each

GROCERIES25 is in Pascal VOC's layout, with one class in each photo. The models read 196 patches, as the paper's do, and
are 48 wide and 8 deep. They train on random resized crops. A plain model has a position embedding, a constant drop path
rate of 0.1 and no auxiliary loss; its ViT has neither decay nor rotation, and its Mamba no rotation.

The detector is torchvision's Faster R-CNN on `foveal.dense_backbone`, with small heads.
"""

import argparse
import copy
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from common import start, table
from photos import Photos, accuracy, ap50, cropped, fit
from torch import Tensor
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

import foveal
from foveal.config import Optim
from foveal.data.layouts.boxes import read_boxes
from foveal.engine.optimizers import create_optimizer
from foveal.models.defocus.classifier import loss_terms

SIDE, LARGER, RATE, LEAST_AREA = 112, 168, 5e-3, 0.25
SIZES = {"embed_dim": 48, "depth": 8, "patch_size": 8, "img_size": SIDE, "drop_path_start": 0.1, "drop_path_rate": 0.7}
CONSTANT = {"drop_path_rate": 0.1, "drop_path_start": None}
PLAIN = {"aux_loss": "none", "pos_embed": True, "rope": "none", **CONSTANT}
ROWS: dict[str, tuple[str, dict[str, Any]]] = {
    "Mamba, De-focus": ("defocus_mamba", {}),
    "Mamba, drop path 0.1": ("defocus_mamba", CONSTANT),
    "Mamba, 0.1 and no decay": ("defocus_mamba", {**CONSTANT, "decay": "none"}),
    "Mamba, 0.1 and no rotation": ("defocus_mamba", {**CONSTANT, "rope": "none"}),
    "Mamba, 0.1 and a true rotation": ("defocus_mamba", CONSTANT),
    "Mamba, 0.1 and no auxiliary loss": ("defocus_mamba", {**CONSTANT, "aux_loss": "none"}),
    "Mamba, plain": ("defocus_mamba", PLAIN),
    "ViT, De-focus": ("defocus_vit", {"num_heads": 3}),
    "ViT, drop path 0.1": ("defocus_vit", {**CONSTANT, "num_heads": 3}),
    "ViT, plain causal": ("defocus_vit", {**PLAIN, "decay": "none", "num_heads": 3}),
    "ViT, plain non-causal": ("defocus_vit", {**PLAIN, "decay": "none", "num_heads": 3, "causal": False}),
}


def read(data: Path, side: int) -> list[tuple[Photos, list[Tensor]]]:
    """The training and the test split, each with its boxes as fractions."""
    splits = read_boxes(data).splits
    classes, found = sorted({x.label for record in splits["train"] for x in record.target.boxes}), []
    for scenes in ([record.target for record in splits[name]] for name in ("train", "test")):
        photos = Photos.read([(x.path, classes.index(x.boxes[0].label)) for x in scenes], side)
        found.append((photos, [torch.tensor([box.corners for box in x.boxes]).float() / x.width for x in scenes]))
    return found


def train(model: Any, photos: Photos, side: int, epochs: float, rate: float, *, scheduled: bool = True) -> Any:
    def loss(indices: Tensor, done: float) -> Tensor:
        model.set_progress(done if scheduled else 0)
        pixels, targets = cropped(photos.pixels[indices], side, LEAST_AREA), photos.targets[indices]
        if not model.has_auxiliary:
            return F.cross_entropy(model(pixels), targets)
        return torch.add(*loss_terms(model(pixels, auxiliary=True), targets, F.cross_entropy))

    fit(model, create_optimizer(model, Optim()), loss, count=len(photos.targets), epochs=epochs, batch=32, rate=rate)
    return model


def ablation(given: argparse.Namespace) -> Iterator[list[Any]]:
    """The other parts are removed at a drop path rate of 0.1, since the paper's keeps so short a run from learning."""
    (photos, _), (test, _) = read(given.data, LARGER)
    for seed, (name, (family, options)) in product(given.seeds, ROWS.items()):
        if not re.search(given.only, name):
            continue
        torch.manual_seed(seed)
        model = foveal.create_model(family, num_classes=int(photos.targets.max()) + 1, **SIZES | options)
        for key, weight in model.named_parameters() if "true rotation" in name else ():
            if key.endswith(("freq", "A_log")):  # The members of a pair start alike, as in the paper's formula.
                weight.data[..., 1::2] = weight.data[..., ::2]
        foveal.save(train(model, photos, SIDE, given.epochs, RATE), given.out / f"{name} {seed}", overwrite=True)
        scores = [accuracy(model, x, SIDE) for x in (photos[::5], test)]
        if "drop path" in name:
            (larger := copy.deepcopy(model)).set_input_size(LARGER)
            (tiled := copy.deepcopy(larger)).trunk.tile = model.tokenizer.grid(SIDE, SIDE)
            scores += [accuracy(x, test, LARGER) for x in (model, larger, tiled)]
            scores.append(accuracy(train(larger, photos, LARGER, 1, RATE / 10, scheduled=False), test, LARGER))
        yield [name, seed, *(f"{x:.1f}" for x in scores)]


def faster_rcnn(classifier: Any) -> FasterRCNN:
    backbone = foveal.dense_backbone(classifier, out_channels=32)
    backbone.trunk.drop_schedule.progress = 0
    del backbone.pyramid.levels[:2]
    return FasterRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        image_mean=[0.0] * 3,
        image_std=[1.0] * 3,
        size_divisible=8,
        rpn_anchor_generator=AnchorGenerator(((16, 28), (40, 56), (72, 96)), ((0.5, 1.0, 2.0),) * 3),
        **{
            f"rpn_{key}_top_n_{mode}": n
            for key, n in (("pre_nms", 100), ("post_nms", 40))
            for mode in ("train", "test")
        },
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        box_head=TwoMLPHead(32 * 4**2, 128),
        box_predictor=FastRCNNPredictor(128, classifier.num_classes + 1),
        box_batch_size_per_image=32,
        box_score_thresh=0.005,
    )


def detector(given: argparse.Namespace) -> Iterator[list[Any]]:
    (photos, boxes), (test, truths) = read(given.data, SIDE)
    truths = [x * SIDE for x in truths]
    for seed, name in product(given.seeds, ("Mamba, drop path 0.1", "Mamba, plain")):
        torch.manual_seed(seed)
        model = faster_rcnn(foveal.load(given.out / f"{name} {seed}").model)

        def loss(indices: Tensor, _: float, model: Any = model) -> Tensor:
            pixels, mirrored = photos.pixels[indices], bool(torch.randint(2, ()))
            own = [
                SIDE * ((torch.tensor([1, 0, 1, 0]) - boxes[i][:, [2, 1, 0, 3]]).abs() if mirrored else boxes[i])
                for i in indices
            ]
            targets = [
                {"boxes": x, "labels": 1 + y.expand(len(x))} for x, y in zip(own, photos.targets[indices], strict=True)
            ]
            return sum(model(list(pixels.flip(3) if mirrored else pixels), targets).values())

        fit(model, create_optimizer(model, Optim()), loss, count=len(boxes), epochs=given.epochs, batch=16, rate=RATE)
        with torch.no_grad():
            found = [x for part in test.pixels.split(32) for x in model(list(part))]
        each = [
            ap50(
                [{key: x[own["labels"] == kind + 1] for key, x in own.items()} for own in found],
                [x[: len(x) * int(target == kind)] for x, target in zip(truths, test.targets, strict=True)],
            )
            for kind in test.targets.unique()
        ]
        yield [name, seed, f"{sum(each) / len(each):.1f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("ablation", "detector"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/defocus"))
    parser.add_argument("--epochs", type=float, default=20, help="The published detectors have 8.")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--only", default="", help="Only the rows that match this pattern.")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    if arguments.suite == "ablation":
        table(
            ["Model", "Seed", "Training %", "Test %", "At 1.5×", "With the rule", "And tiles", "After an epoch"],
            ablation(arguments),
        )
    else:
        table(["Backbone", "Seed", "AP50"], detector(arguments))
