"""Accuracy on a pretrained backbone, through `foveal train`. Needs the `benchmark` extra.

python benchmarks/adapt.py methods GROCERY     every method and peft's LoRA; about 15 minutes
python benchmarks/adapt.py fewshot STEEL       the same on 5 images a class, 3 times; about 12 minutes
python benchmarks/adapt.py variants GROCERY    LSPT's parts and variants, on the cartons; about 12 minutes
python benchmarks/adapt.py backbones GROCERY   LSPT, GaPT and VPT-shallow on two ViT-B, likewise; about 12 minutes

GROCERY and STEEL are laid out as {train,test}/<class>/.

The groceries' validation photos resemble the training photos far more than the test photos do, which flatters every
method, and the probe most. So the recipes were chosen on the training photos of 32 classes, each cut in two along its
features' main direction to imitate that shift. The shared recipe was worked out on VPT-deep, and each other method then
got one to five short runs. MAE's pooling and refit were chosen after a first try that was worse on validation and test
data alike. LoRA's learning rate and targets come from seven short runs, validated on held-out training photos of the
cartons and the steel. No other choice led by more than 2 of 202 photos.
"""

import argparse
import json
import random
import re
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean, stdev
from typing import Any
from unittest.mock import patch

import lora
import torch
from common import start, table, write_list

import foveal
from foveal.data.modalities.images.image_set import ImageSet
from foveal.models.pretrained.probe import Features
from foveal.tasks.classify import probe

METHODS = ("lora", "peft_lora", "vpt_deep", "lspt", "gapt", "vpt_shallow", "linear", "finetune")
RIVALS = {name: {"model": name} for name in ("linear", "vpt_shallow", "gapt", "lspt")}
LSPT = {
    "spatial coding off": {"arch.spatial": "none"},
    "long-term coding off": {"arch.memory": "none"},
    "k-means": {"arch.spatial": "kmeans"},
    "two-layer LSTM": {"arch.memory": "lstm2"},
    "GRU": {"arch.memory": "gru"},
    "Transformer": {"arch.memory": "transformer"},
    "full width": {"arch.memory_dim": 384, "adapt.unit_lr": 3e-3},
    "gated, on deep prompts": {"arch.deep": True, "arch.gate": True},
    "width 8": {"arch.memory_dim": 8},
}
VARIANTS = {
    **RIVALS,
    **{f"lspt, {name}": {"model": "lspt", **options} for name, options in LSPT.items()},
    "vpt_deep, 10 prompts": {"model": "vpt_deep", "arch.num_prompts": 10, "arch.prompt_dropout": 0.0},
    # As many parameters as the unit of width 8 and its 10 prompts.
    **{f"{name}, 28 prompts": {"model": name, "arch.num_prompts": 28} for name in ("vpt_shallow", "gapt")},
}
BACKBONES = ("facebook/vit-mae-base", "google/vit-base-patch16-224")
UNWEIGHTED = {"arch.trained_patches": 0}  # On the cartons each prompt counts once, as in the papers.
ALONE = {"adapt.fallback": False}  # Each row is its method, even where the probe validates better.
CARTONS = re.compile("Juice|Milk|ghurt|Cream|Tropicana")

_extract, _probe_features = probe.extract, {}


def probing_once() -> Any:
    """Every run of a suite begins with the same probe, so each image's features are kept from run to run."""

    def extract(model: Any, sets: dict[str, Any], title: str, console: Any) -> Any:
        if "probe" not in title:
            return _extract(model, sets, title, console)
        trunk = model.trunk
        known = _probe_features.setdefault((trunk.vit.fingerprint(), trunk.pool, sets["val"].preprocessing), {})
        for images in sets.values():
            if new := [x for x in images.records if x.input not in known]:
                (found,) = _extract(model, {"": ImageSet(new, None, images.preprocessing)}, title, console).values()
                known.update(zip((x.input for x in new), found.values, strict=True))
        return {
            split: Features(torch.stack([known[x.input] for x in images.records]), images.targets)
            for split, images in sets.items()
        }

    return patch.object(probe, "extract", extract)


def train(data: Path, out: Path, **settings: Any) -> dict[str, Any]:
    peer = settings["model"] == "peft_lora"
    settings |= lora.SETTINGS if peer else {}
    with probing_once(), lora.using_peft() if peer else nullcontext():
        run = foveal.train(data, out=out, device="cpu", overwrite=True, **ALONE, **settings)
    return json.loads((run.folder / "scores.json").read_text())


def row(name: str, records: list[dict[str, Any]]) -> list[str]:
    tests, vals = ([record["scores"][split]["accuracy"] * 100 for record in records] for split in ("test", "val"))
    counts, shares = records[0]["adaptation"]["parameters"], [record["adaptation"]["forgetting"] for record in records]
    return [
        name,
        f"{fmean(tests):.1f}" + (f" ± {stdev(tests):.1f}" if tests[1:] else ""),
        f"{fmean(vals):.1f}",
        f"{counts['trained'] - counts['head']:,}",
        f"{fmean(record['seconds'] for record in records):.0f}",
        "-" if None in shares else f"{fmean(shares):.2f}",
    ]


def listing(data: Path, file: Path, *, classes: re.Pattern[str] | None = None, shots: int | None = None) -> Path:
    """Some of the classes, or a few training images of each, drawn by the file's name."""
    rows, draw = [], random.Random(file.name)
    for folder in sorted(data.glob("t*/*/")):
        split, paths = folder.parent.name, sorted(folder.iterdir())
        if classes is None or classes.search(folder.name):
            rows += [(path, split) for path in (draw.sample(paths, shots) if shots and split == "train" else paths)]
    return write_list(file, rows)


def rows(suite: str, data: Path, out: Path, only: str) -> Iterator[list[str]]:
    methods = [name for name in METHODS if re.search(only, name)]
    if suite == "methods":
        for name in methods:
            yield row(name, [train(data, out / name, model=name, epochs=2, image_size=126)])
    elif suite == "fewshot":
        lists = [listing(data, out / f"draw-{seed}.csv", shots=5) for seed in range(3)]
        for name in methods:
            settings = {"model": name, "epochs": 10, "image_size": 112}
            yield row(name, [train(x, out / f"{name}-{seed}", seed=seed, **settings) for seed, x in enumerate(lists)])
    else:
        cartons = listing(data, out / "cartons.csv", classes=CARTONS)
        cases = {name: {**settings, "image_size": 126} for name, settings in VARIANTS.items()}
        if suite == "backbones":
            cases = {f"{b}, {n}": {**s, "backbone": b, "image_size": 96} for b in BACKBONES for n, s in RIVALS.items()}
        for index, (name, settings) in enumerate(cases.items()):
            if re.search(only, name):
                yield row(name, [train(cartons, out / str(index), epochs=3, **settings, **UNWEIGHTED)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("methods", "fewshot", "variants", "backbones"))
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="Only the rows that match this pattern.")
    given = parser.parse_args()
    start(given.threads)
    header = ["Method", "Test %", "Validation %", "Trained, without the head", "Training, s", "Forgetting"]
    # The two suites on the cartons are about accuracy alone, and may share the machine.
    kept = [index for index in range(len(header)) if index != 4 or given.suite in ("methods", "fewshot")]
    cells = rows(given.suite, given.data, given.out / given.suite, given.only)
    table([header[index] for index in kept], ([line[index] for index in kept] for line in cells))
