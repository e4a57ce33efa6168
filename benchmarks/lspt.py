"""LSPT beside VPT and GaPT on MAE ViT-B, with its ablation and other readings of its wiring.

python benchmarks/lspt.py GROCERY     5 to 15 minutes a row on one thread; GROCERY has {train,test}/CLASS/

It takes the 31 kinds of cartons. As in the papers, the prompts start at random, the LSTM has the backbone's width, the
head reads the mean of the patches and the prompts, and each method gets the same search for its rate: short runs on
three quarters of the training photos, until the rates on both sides do worse. There are 10 prompts, as the papers have
on VTAB-1K.

To fit a CPU, the photos are small and the runs last 10 epochs, where the papers' have 100. So every method has AdamW in
place of SGD, and a BatchNorm before its head.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from adapt import CARTONS
from common import start, table
from photos import Photos, accuracy, cropped, fit
from torch import Tensor

import foveal
from foveal.models.pretrained.backbones import load_backbone
from foveal.nn.frozen import frozen_products_in
from foveal.nn.prompts import Carry, LongTermSpatialPrompts

HEAD_RATE, UNIT_RATE, BATCH = 3e-3, 1e-3, 8
RATES = 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3


class Swapped(LongTermSpatialPrompts):
    """The block's output is the LSTM's hidden state, and the prompts that went into the block are its input."""

    def _for_memory(self, block: int, carry: Carry, coded: Tensor) -> Any:
        return carry.prompts, coded, carry.cell_states


class Added(LongTermSpatialPrompts):
    """The LSTM's output is added to the block's, and does not replace it."""

    def forward(self, block: int, carry: Carry, output: Tensor, patches: Tensor) -> Carry:
        after = super().forward(block, carry, output, patches)
        return after._replace(prompts=output + after.prompts)


ROWS: dict[str, dict[str, Any]] = {
    "No prompts": {"method": "linear", "pool": "patch_mean"},
    "VPT-deep": {"method": "vpt_deep"},
    "VPT-shallow": {"method": "vpt_shallow"},
    "GaPT": {"method": "gapt"},
    "LSPT": {"method": "lspt"},
    "LSPT, spatial coding alone": {"method": "lspt", "memory": "none"},
    "LSPT, long-term coding alone": {"method": "lspt", "spatial": "none"},
    "LSPT, input and state swapped": {"method": "lspt", "wiring": Swapped},
    "LSPT, added to the output": {"method": "lspt", "wiring": Added},
    "LSPT, with prompts for each block": {"method": "lspt", "deep": True},
}


def trained(backbone: Any, options: dict[str, Any], photos: Photos, rate: float, epochs: float, side: int) -> Any:
    options = {"pool": "patch_prompt_mean", "head_norm": True, "num_classes": int(photos.targets.max()) + 1} | options
    wiring = options.pop("wiring", None)
    model = foveal.add_prompts(backbone, **options)
    if wiring:
        model.trunk.prompts.__class__ = wiring
    groups = []
    for name, weight in model.named_parameters():
        own = UNIT_RATE if re.search("memory|temperatures", name) else rate
        if weight.requires_grad:
            groups.append({"params": [weight], "share": (HEAD_RATE if name.startswith("head") else own) / rate})

    def loss(indices: Tensor, _: float) -> Tensor:
        return F.cross_entropy(model(cropped(photos.pixels[indices], side, 0.6)), photos.targets[indices])

    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    fit(model, optimizer, loss, count=len(photos.targets), epochs=epochs, batch=BATCH, rate=rate)
    return model


@torch.no_grad()
def mean_loss(model: Any, photos: Photos, side: int) -> float:
    logits = model(F.interpolate(photos.pixels, side, mode="bilinear", antialias=True))
    return F.cross_entropy(logits, photos.targets).item()


def rows(given: argparse.Namespace) -> Iterator[list[Any]]:
    classes = [x.name for x in sorted((given.data / "train").iterdir()) if CARTONS.search(x.name)]
    train, test = (
        Photos.read([(x, at) for at, name in enumerate(classes) for x in sorted(split.glob(f"{name}/*"))], given.side)
        for split in (given.data / "train", given.data / "test")
    )
    held, backbone = torch.arange(len(train.targets)) % 4 == 0, load_backbone(given.backbone)
    for name, options in ROWS.items():
        if not re.search(given.only, name):
            continue
        losses = {}

        def loss_at(step: int, options: Any = options, losses: Any = losses) -> float:
            if (rate := RATES[step]) not in losses:
                torch.manual_seed(0)
                model = trained(backbone, options, train[~held], rate, given.search_epochs, given.side)
                losses[rate] = mean_loss(model, train[held], given.side)
            return losses[rate]

        step, scores = RATES.index(HEAD_RATE), []
        while options["method"] != "linear" and 0 < step < len(RATES) - 1:
            if step == (step := min(step, step - 1, step + 1, key=loss_at)):
                break
        rate = RATES[step]
        for seed in given.seeds:
            torch.manual_seed(seed)
            scores.append(accuracy(trained(backbone, options, train, rate, given.epochs, given.side), test, given.side))
        yield [
            name,
            ", ".join(f"{x}: {losses[x]:.2f}" for x in sorted(losses)),
            rate,
            ", ".join(f"{x:.1f}" for x in scores),
        ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--backbone", default="facebook/vit-mae-base")
    parser.add_argument("--side", type=int, default=96)
    parser.add_argument("--search-epochs", type=float, default=2)
    parser.add_argument("--epochs", type=float, default=10)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    parser.add_argument("--only", default="", help="Only the rows that match this pattern.")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    with frozen_products_in("int16"):
        table(["Method", "Validation loss at each rate", "Rate", "Test %, for each seed"], rows(arguments))
