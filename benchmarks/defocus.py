"""Plain causal models beside De-focus ones, and drop path beside its alternatives, at equal steps.

python benchmarks/defocus.py FASHION     about 3 minutes a row on one thread; FASHION comes from fashion_folder.py

It takes 9,000 training and 4,000 test images at 24², and models of width 64 with 4 layers, for 5 epochs. A plain model
has a position embedding, a constant drop path rate of 0.1 and no auxiliary loss; its ViT has neither decay nor
rotation, its RetNet fixed ones, and its Mamba no rotation.
"""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
from common import start, table, write_list

import foveal
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.models.defocus.trunk import DefocusTrunk

TRAIN, TEST, EPOCHS = 1000, 400, 5  # Images of each class.
# More tokens and layers than the default, for attention to have room to focus. 1.5 times the side is whole patches.
SIDE, SIZES = 24, {"embed_dim": 64, "depth": 4, "patch_size": 4}
# A plain model gets what it usually has: a position embedding and a small, constant drop path rate.
PLAIN = {"aux_loss": "none", "pos_embed": True, "drop_path_rate": 0.1, "drop_path_start": None}
UNFILTERED = {**PLAIN, "decay": "none", "rope": "none"}
PAPER = {"drop_path_start": 0.1, "drop_path_rate": 0.7}
ROWS = {
    "Mamba, plain": ("defocus_mamba", {**PLAIN, "rope": "none"}),
    "Mamba, De-focus": ("defocus_mamba", {}),
    "ViT, plain causal": ("defocus_vit", UNFILTERED),
    "ViT, De-focus": ("defocus_vit", {}),
    "RetNet, plain": ("defocus_retnet", {**PLAIN, "decay": "fixed", "rope": "fixed"}),
    "RetNet, De-focus": ("defocus_retnet", {}),
    "Non-causal ViT, plain": ("defocus_vit", {**UNFILTERED, "causal": False}),
    "Non-causal ViT, De-focus": ("defocus_vit", {"causal": False}),
    "Mamba, nothing dropped": ("defocus_mamba", {"drop_path_rate": 0.0}),
    "Mamba, drop path 0.1 to 0.7": ("defocus_mamba", PAPER),
    "Mamba, spatial dropout 0.1 to 0.7": ("defocus_mamba", {**PAPER, "drop": "spatial"}),
    "Mamba, DropBlock 0.1 to 0.7": ("defocus_mamba", {**PAPER, "drop": "block"}),
    # Half, which is what the others drop on average over the blocks.
    "Mamba, token dropping 0.05 to 0.35": (
        "defocus_mamba",
        {"drop": "tokens", "drop_path_start": 0.05, "drop_path_rate": 0.35},
    ),
    "Mamba, pooled auxiliary loss": ("defocus_mamba", {"aux_loss": "pooled"}),
}


def over_focus(run: Path, samples: list[Path]) -> list[str]:
    """Of the later half of the layers, where the paper sees it."""
    model = foveal.load(run).model
    frame, depth = Preprocessing.from_timm(model.pretrained_cfg), len(model.trunk.blocks)
    images = frame.normalise(torch.stack([frame.load(path) for path in samples]))
    layers = model.focus_maps(images, layers=range(depth // 2, depth)).values()
    names = "attention", "receptive_field", "gradient"
    return [f"{torch.cat([focus.over_focus[name] for focus in layers]).mean():.2f}" for name in names]


def rows(data: Path, out: Path, only: str) -> Iterator[list[str]]:
    parts = [(folder, folder.parent.name) for folder in sorted(data.glob("t*/*/"))]
    images = [
        (x, split) for folder, split in parts for x in sorted(folder.iterdir())[: TEST if split == "test" else TRAIN]
    ]
    for index, (name, (model, arch)) in enumerate(ROWS.items()):
        if not re.search(only, name):
            continue
        listing = write_list(out / f"{index}.csv", images)
        settings = {"model": model, "arch": SIZES | arch, "epochs": EPOCHS, "image_size": SIDE, "batch_size": 64}
        run = foveal.train(listing, out=out / str(index), overwrite=True, adapt={"fallback": False}, **settings)
        scores = [run.scores["test"], foveal.load(run, image_size=SIDE * 3 // 2).evaluate(listing)]
        with patch.object(DefocusTrunk, "rescale", lambda *_: {}):
            scores.append(foveal.load(run, image_size=SIDE * 3 // 2).evaluate(listing))
        samples = [path for path, split in images if split == "test"][:: TEST // 4]
        yield [name, *(f"{score['accuracy'] * 100:.1f}" for score in scores), *over_focus(run.folder, samples)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks/defocus"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="Only the rows that match this pattern.")
    given = parser.parse_args()
    start(given.threads)
    header = ["Model", "Test %", "At 1.5×", "Without the rule", "Attention", "Receptive field", "Gradient"]
    table(header, rows(given.data, given.out, given.only))
