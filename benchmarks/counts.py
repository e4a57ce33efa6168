"""Parameters, multiply-adds and activations of BiXT and the sequential baseline, beside the paper's."""

import torch
from common import table
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from foveal.bench.costs import count_macs, count_parameters

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.convolution)

# Millions of parameters, GFLOPs and millions of activations. * is derived or second-hand.
MODELS = [
    ("BiXT", "bixt_ti_l64_p16", 11, "not given"),
    ("BiXT", "bixt_ti_l64_p16", 12, "15.12, 1.68, 7.86"),
    ("BiXT", "bixt_ti_l64_p16", 13, "16.38, 1.82*, 8.54*"),
    ("Sequential", "sequential_ti_l64_p16", 11, "14.60*, 1.66, 8.44"),
    ("Sequential", "sequential_ti_l64_p16", 12, "15.94, 1.81, 9.24*"),
]


class Elements(TorchDispatchMode):
    """The paper's FLOPs are MACs plus 5 for each element of a LayerNorm. Its memory is the products' outputs."""

    normed = produced = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in PRODUCTS:
            self.produced += result.numel()
        elif op.overloadpacket is aten.native_layer_norm:
            self.normed += result[0].numel()
        return result


def row(label: str, name: str, depth: int, paper: str) -> list[object]:
    model = foveal.create_model(name, depth=depth).eval()
    with foveal.use_backend("reference"), Elements() as seen:
        model(torch.zeros(1, 3, 224, 224))
    parameters, macs = count_parameters(model), count_macs(model, (3, 224, 224))
    ours = f"{parameters / 1e6:.2f}, {(macs + 5 * seen.normed) / 1e9:.2f}, {seen.produced / 1e6:.2f}"
    return [label, depth, f"{parameters:,}", f"{macs:,}", ours, paper]


if __name__ == "__main__":
    table(["Model", "Layers", "Parameters", "MACs", "In the paper's units", "Paper"], (row(*model) for model in MODELS))
