"""Every family under `auto` beside itself under `reference`: inference and a training step. About six minutes.

Words on the command line choose the cases whose names hold them. With --profile, each prints its costliest operations.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from common import costliest, start, table
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import foveal
from foveal.bench.timing import median_seconds
from foveal.models.detector.backbones import PaddedImages

SMALL = "bixt", "sequential", "perceiver", "transformer", "defocus_mamba", "defocus_vit", "defocus_retnet"


def images(batch: int, side: int) -> tuple[Tensor]:
    return (torch.randn(batch, 3, side, side),)


def episodes(batch: int) -> tuple[Any, ...]:
    pictures = (PaddedImages.of([torch.randint(256, (x, x, 3), dtype=torch.uint8)] * batch, 8) for x in (192, 64))
    return *pictures, torch.tensor([[0.1, 0.1, 0.9, 0.9]] * batch)


def cases() -> Iterator[tuple[str, str, dict[str, Any], Callable[[], tuple[Any, ...]]]]:
    """A model's name, its size in words, its options and its inputs."""
    for name in SMALL:
        for batch, side in ((1, 32), (32, 32), (8, 128)):
            yield name, f"{batch} × {side}²", {}, partial(images, batch, side)
    for name, batch in (("bixt_ti_l64_p16", 1), ("bixt_ti_l64_p16", 8), ("bixt_ti_l64_p16s4", 1)):
        yield name, f"{batch} × 224²", {}, partial(images, batch, 224)
    for name in ("defocus_mamba_small", "defocus_vit_small", "defocus_retnet_small"):
        yield name, "1 × 224²", {}, partial(images, 1, 224)
    for name in ("vpt_deep", "lspt", "gapt", "finetune"):
        for batch, side in ((1, 224), (8, 112)):
            yield name, f"{batch} × {side}²", {}, partial(images, batch, side)
    yield "bixt", "masks, 4 × 256²", {"task": "segment", "stride": 8}, partial(images, 4, 256)
    for batch in (1, 16):
        yield "bixt", f"clouds, {batch} × 256", {"kind": "clouds"}, lambda b=batch: (torch.randn(b, 256, 3),)
        for name in ("bixt", "bixt_causal"):
            options = {"kind": "series", "in_chans": 6}
            yield name, f"series, {batch} × 500", options, lambda b=batch: (torch.randn(b, 500, 6),)
    for batch in (1, 8):
        yield "bixt_lra", f"{batch} × 4,096", {"length": 4096}, lambda b=batch: (torch.randint(128, (b, 4096)),)
    for batch, length in ((16, 48), (1, 1024)):
        inputs = partial(lambda b, n: (torch.randn(b, n, 2), torch.randn(b, n, 1)), batch, length)
        yield "retreever", f"{batch} × {length:,}", {"num_classes": None}, inputs
    yield "iadetr", "4 × 192², on bixt", {"num_classes": None, "backbone": "bixt"}, partial(episodes, 4)


def calls(model: nn.Module, inputs: tuple[Any, ...]) -> dict[str, Callable[[], object]]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)

    def step() -> None:
        outputs = [x for x in tree_leaves(model(*inputs)) if isinstance(x, Tensor) and x.requires_grad]
        torch.stack([x.tanh().mean() for x in outputs]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return {"inference": torch.inference_mode()(partial(model, *inputs)), "step": step}


def rows(words: list[str], profile: bool, ratios: list[float]) -> Iterator[list[str]]:
    for name, size, options, inputs in cases():
        if words and not any(word in f"{name}, {size}" for word in words):
            continue
        model, cells = foveal.create_model(name, **{"num_classes": 10} | options), [name, size]
        for kind, call in calls(model, inputs()).items():
            model.train(kind == "step")
            contenders = {"auto": call, "reference": foveal.use_backend("reference")(call)}
            ours, reference = median_seconds(contenders, seconds=0.5, rounds=5).values()
            ratios.append(reference / ours)
            cells += [f"{ours * 1e3:,.1f}", f"{reference / ours:.2f}×"]
            if profile:
                print(f"{name}, {size}, {kind}: {costliest(call)}")
        yield cells


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--profile", action="store_true")
    arguments, found = parser.parse_args(), []
    start()
    header = ["Model", "Input", "Inference, ms", "Speed-up", "Step, ms", "Speed-up"]
    table(header, rows(arguments.words, arguments.profile, found))
    print(f"The least speed-up of {len(found)}: {min(found):.2f}×")
