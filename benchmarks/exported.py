"""Each family in both formats: its error against the model, and ONNX Runtime's time beside foveal's own.

The weights are random, but for the backbones, which are downloaded. About 15 minutes; give names to run only those.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from common import start, table

import foveal
from foveal.bench.timing import median_seconds
from foveal.exporters.checking import convert
from foveal.exporters.export import graphs_of
from foveal.exporters.tracing import evaluating
from foveal.models.matcher import Matcher


def named(name: str, **options: Any) -> Callable[[], Any]:
    return lambda: foveal.create_model(name, **options)


FAMILIES = {
    "bixt": named("bixt_ti_l64_p16"),
    "sequential": named("sequential"),
    "perceiver": named("perceiver"),
    "transformer": named("transformer"),
    "defocus_mamba": named("defocus_mamba"),
    "defocus_vit": named("defocus_vit"),
    "defocus_retnet": named("defocus_retnet"),
    "lspt": named("lspt", num_classes=10),
    "vpt_deep": named("vpt_deep", num_classes=10),
    "segmenter": named("bixt", task="segment", num_classes=11),
    "matcher": lambda: Matcher(foveal.create_model("bixt"), text_width=384, dim=128),
    "clouds": named("bixt", kind="clouds", num_classes=40),
    "series": named("bixt", kind="series", in_chans=3, num_classes=10),
    "text": named("bixt_lra", num_classes=10),
    "bixt_causal": named("bixt_causal", in_chans=3, num_classes=10),
    "retreever": named("retreever", context_dim=3, query_dim=2, out_dim=2),
    "iadetr": named("iadetr"),
}


def opened(name: str) -> Any:
    """A name that is no family's is a model folder, as a table's model must be."""
    if name not in FAMILIES:
        return foveal.load(name, device="cpu")
    model = FAMILIES[name]().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad and not parameter.any():  # A head of zeros would hide every error.
                parameter.normal_(std=0.02)
    return model


def measured(name: str, seconds: float) -> Iterator[list[str]]:
    for key, graph in graphs_of(opened(name)).items():
        began = time.perf_counter()
        onnx, inputs = convert(graph, "onnx"), graph.checks
        took, program = time.perf_counter() - began, convert(graph, "pt2")
        with evaluating(graph.module):
            contenders = {"own": partial(graph.module, *inputs.values()), "onnx": partial(onnx.run, inputs)}
            times = median_seconds(contenders, seconds=seconds)
        shape = "×".join(map(str, next(iter(inputs.values())).shape))
        errors = f"{onnx.error:.1e}", f"{program.error:.1e}"
        yield [f"{name} {key}".strip(), shape, *errors, *(f"{x * 1000:.1f}" for x in times.values()), f"{took:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(FAMILIES), help=f"Model folders, or {', '.join(FAMILIES)}.")
    parser.add_argument("--seconds", type=float, default=1.0, help="Of timing, for each runtime.")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    start(arguments.threads)
    table(
        ["Model", "Input", "ONNX error", ".pt2 error", "foveal, ms", "ONNX Runtime, ms", "Export to ONNX, s"],
        (row for name in arguments.names for row in measured(name, arguments.seconds)),
    )
