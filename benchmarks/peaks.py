"""Each CPU kernel's share of what this machine can do: torch's best matrix product, or its best copy. A minute.

Operations are those that the maths needs, so what a backward kernel computes again counts for nothing. Bytes are
each input and result once. A kernel is measured against whichever of the two takes longer.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from common import products, start, table
from torch import Tensor, nn

import foveal
from foveal.bench.costs import count_macs
from foveal.bench.timing import median_seconds
from foveal.nn.frozen import FrozenMLP
from foveal.nn.fused import project
from foveal.ops.causal_conv import causal_conv
from foveal.ops.decayed import decayed_attention
from foveal.ops.gated_norm import gated_norm

COPIED = 2**26  # Floats: far more than any cache holds.


class Kernel(NamedTuple):
    name: str
    call: Callable[..., Any]
    inputs: list[Tensor]
    flops: float
    backward: float | None  # Operations of both passes, over those of the forward one.


def ffn(dim: int) -> tuple[nn.Module, dict[str, nn.Module]]:
    return nn.Linear(dim, 4 * dim), {"norm": nn.LayerNorm(dim), "second": nn.Linear(4 * dim, dim)}


def kernels() -> Iterator[Kernel]:
    randn, n = torch.randn, 9216
    heads = [randn(1, 6, rows, 32) for rows in (64, 64, n, n)]
    yield Kernel("Bi-directional, 9,216 tokens", foveal.ops.bidirectional_attention, heads, 6 * 6 * 64 * n * 32, 3)
    first, rest = ffn(192)
    call = partial(lambda first, rest, x: project(x, first, residual=x, **rest), first, rest)
    yield Kernel("Token map, FFN of 192", call, [randn(1, n, 192)], 16 * n * 192**2, 3)
    first, rest = ffn(384)
    nn.ModuleList([first, *rest.values()]).requires_grad_(False)
    call = partial(FrozenMLP(), first=first, **rest)
    yield Kernel("Frozen MLP, FFN of 384", call, [randn(16, 267, 384)], 16 * 16 * 267 * 384**2, 2)
    inputs = [*randn(3, 4, 6, 785, 64), torch.rand(4, 6, 785).cumsum(2) / 100]
    yield Kernel("Decayed attention, 785 tokens", decayed_attention, inputs, 4 * 24 * 785 * 786 / 2 * 64, 3)
    wide, narrow = (4, 3137, 768), (4, 3137, 16)
    inputs = [randn(wide), torch.rand(wide) / 10, -torch.arange(1.0, 17).repeat(768, 1), randn(narrow), randn(narrow)]
    # For each state: the exponent, an exponential as one operation, the input, and two multiply-adds.
    yield Kernel("Scan, 3,137 × 768 × 16", foveal.ops.selective_scan, inputs, 7 * 4 * 3137 * 768 * 16, 3)
    yield Kernel("Causal convolution", causal_conv, [randn(wide), randn(768, 4), randn(768)], 0, 3)
    call = partial(lambda y, z, u, skip: gated_norm(y, z, u=u, skip=skip, group=64))
    yield Kernel("Gated norm", call, [*(randn(wide) for _ in range(3)), randn(768)], 0, 3)
    tree = foveal.nn.TreeCrossAttention(64, 4).eval()
    with torch.no_grad():
        call = partial(tree, memory=tree.build(randn(1, 65_536, 64)))
    flops = 4096 * (4 * 64 * 64 + 2 * 64 * (2 * 16 + 17))  # Two maps, two keys at each level, and the values.
    yield Kernel("Tree, 4,096 queries of 65,536", call, [randn(1, 4096, 64)], flops, None)
    model = foveal.create_model("bixt_ti_l64_p16s4").eval()
    for side in (224, 384):
        flops = 2 * count_macs(model, (3, side, side))
        yield Kernel(f"All of BiXT-Ti/4 at {side}²", model, [randn(1, 3, side, side)], flops, None)


def listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def rows() -> Iterator[list[str]]:
    source, target = torch.randn(COPIED), torch.empty(COPIED)
    peaks = products() | {"copy": partial(target.copy_, source)}
    for name, call, inputs, flops, backward in kernels():
        contenders = {"forward": torch.inference_mode()(partial(call, *inputs))}
        cotangents = [torch.randn(x.shape) for x in listed(contenders["forward"]())]
        moved = sum(x.nbytes for x in (*inputs, *cotangents))
        if backward:
            leaves = [x.clone().requires_grad_() for x in inputs]
            contenders["both"] = partial(
                lambda f, x, g: torch.autograd.grad(listed(f(*x)), x, g), call, leaves, cotangents
            )
        times = median_seconds(contenders | peaks, seconds=0.7, rounds=5)
        rate, bandwidth = 2 * 1024**3 / min(times[key] for key in peaks if key != "copy"), 8 * COPIED / times["copy"]
        computing = flops / rate > moved / bandwidth
        cells = [name, f"{rate / 1e9:.0f} GFLOP/s" if computing else f"{bandwidth / 1e9:.0f} GB/s"]
        # Backward reads the inputs and the results' gradients, and writes the inputs' gradients.
        more = backward if computing else 2 + sum(x.nbytes for x in inputs) / moved
        for key, factor in (("forward", 1), ("both", more)):
            least = (flops / rate if computing else moved / bandwidth) * (factor or 0)
            cells += [f"{times[key] * 1e3:,.1f}", f"{least / times[key]:.0%}"] if key in times else ["-", "-"]
        yield cells


if __name__ == "__main__":
    start()
    table(["Kernel", "Peak", "Forward, ms", "Share", "With backward, ms", "Share"], rows())
