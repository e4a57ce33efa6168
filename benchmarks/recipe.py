"""The search for the classifier's default recipe, on the validation sets that photo_sets.py writes.

python benchmarks/recipe.py features SETS/choose/*      linear probes: backbones, sizes and features; about 8 minutes
python benchmarks/recipe.py adapters SETS/choose/* [--only PATTERN] [--device cuda] [--seeds 0 1 2] [KEY=VALUE ...]

Each figure is the accuracy on a set's held-out images, in per cent. `adapters` runs `foveal train` with each row's
settings and any KEY=VALUE, and always keeps the trained model.
"""

import argparse
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import yaml
from common import start, table
from torch import Tensor

import foveal
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.models.adapters.lora import LoRA
from foveal.models.adapters.prompts import VPTDeep
from foveal.models.pretrained.probe import Features, fit_heads
from foveal.registry import ADAPTERS

BACKBONES = {
    "dinov2-s": "facebook/dinov2-small",
    "dinov2-s, registers": "facebook/dinov2-with-registers-small",
    "dinov2-b": "facebook/dinov2-base",
    "dinov2-b, registers": "facebook/dinov2-with-registers-base",
    "siglip2-b": "google/siglip2-base-patch16-224",
}
SIZES = {"dinov2-s": (168, 224), "siglip2-b": (128, 176, 224)}
READ_OUTS = {"Pooled": (), "With block 9": (8,), "With 6 and 9": (5, 8), "With 11": (10,)}
ALL_LINEAR = "query,key,value,output,mlp"
ROWS: dict[str, dict[str, Any]] = {
    "vpt_deep": {"model": "vpt_deep"},
    "lspt": {"model": "lspt"},
    "finetune": {"model": "finetune"},
    "lora": {"model": "lora"},
    "lora and prompts": {"model": "lora_prompts"},
    "lora, all layers": {"model": "lora", "arch.targets": ALL_LINEAR, "lr": 1e-3},
    "lora, last 8 blocks": {"model": "lora", "arch.skip": 4},
    "lora, last 4 blocks": {"model": "lora", "arch.skip": 8},
}


class LoRAWithPrompts(VPTDeep):
    def adapt(self, vit: Any) -> Any:
        return LoRA().adapt(vit)

    @classmethod
    def parameter_lrs(cls, adapt: Any) -> dict[str, float | None]:
        return {"trunk.vit.": LoRA.lr}


@torch.no_grad()
def features(name: str, size: int, paths: Sequence[Path], taps: Sequence[int]) -> dict[int | None, Tensor]:
    """The backbone's pooled feature under None, and the mean patch after each of these blocks."""
    model = foveal.add_prompts(BACKBONES[name], "linear", num_classes=0, taps=tuple(taps)).eval()
    cfg, size = model.pretrained_cfg, round(size / model.stride) * model.stride
    frame, fast = Preprocessing(size, size, "pad", cfg["mean"], cfg["std"]), foveal.optimize(model, precision="int16")
    batches = (torch.stack([frame.load(path) for path in paths[at : at + 16]]) for at in range(0, len(paths), 16))
    found = torch.cat([fast(frame.normalise(batch)) for batch in batches])
    return dict(zip((None, *taps), found.chunk(1 + len(taps), 1), strict=True))


def probe_rows(sets: list[Path], only: str) -> Iterator[list[str]]:
    for name, size in ((x, size) for x in BACKBONES if re.search(only, x) for size in SIZES.get(x, (168,))):
        scores, began, count = {key: [] for key in READ_OUTS}, time.process_time(), 0
        for folder in sets:
            paths = sorted(folder.glob("*/*/*"))
            classes, found = sorted({path.parent.name for path in paths}), features(name, size, paths, (5, 8, 10))
            targets, count = torch.tensor([classes.index(path.parent.name) for path in paths]), count + len(paths)
            train = torch.tensor([path.parts[-3] == "train" for path in paths])
            for key, taps in READ_OUTS.items():
                x = torch.cat([found[tap] for tap in (None, *taps)], 1)
                options = {"balance": False, "penalties": (10.0,), "whitening": 0.7}
                (head,) = fit_heads(Features(x[train], targets[train]), len(classes), **options)
                scores[key].append(100 * float((head(x[~train]).argmax(1) == targets[~train]).float().mean()))
        cells = (f"{fmean(own):.1f} ({', '.join(f'{x:.0f}' for x in own)})" for own in scores.values())
        yield [name, str(size), *cells, f"{1000 * (time.process_time() - began) / count:.0f}"]


def adapter_rows(sets: list[Path], only: str, seeds: list[int], settings: dict[str, Any]) -> Iterator[list[str]]:
    ADAPTERS.register("lora_prompts", LoRAWithPrompts)
    for name in (name for name in ROWS if re.search(only, name)):
        means, began = [], time.perf_counter()
        for folder in sets:
            with tempfile.TemporaryDirectory() as out:
                options = ROWS[name] | settings | {"adapt.fallback": False, "quiet": True}
                runs = [foveal.train(folder, out=Path(out, str(seed)), seed=seed, **options) for seed in seeds]
            means.append(100 * fmean(run.scores["test"]["accuracy"] for run in runs))
        seconds = (time.perf_counter() - began) / len(seeds)
        yield [name, *(f"{x:.1f}" for x in (*means, fmean(means))), f"{seconds:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("features", "adapters"))
    parser.add_argument("words", nargs="+", metavar="SET or KEY=VALUE")
    parser.add_argument("--only", default="", help="Only the rows that match this pattern.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_intermixed_args()
    start(given.threads)
    folders = [Path(word) for word in given.words if "=" not in word]
    if given.suite == "features":
        table(["Backbone", "Size", *READ_OUTS, "CPU ms an image"], probe_rows(folders, given.only))
    else:
        pairs = (word.split("=") for word in given.words if "=" in word)
        asked = {key: yaml.safe_load(value) for key, value in pairs} | {"device": given.device}
        header = ["Adapter", *(folder.name for folder in folders), "Mean", "Seconds"]
        table(header, adapter_rows(folders, given.only, given.seeds, asked))
