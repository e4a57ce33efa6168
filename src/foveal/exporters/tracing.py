"""A graph as a program of torch's standard operators."""

import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config as shape_settings
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from foveal.errors import ModelError
from foveal.exporters.graph import Graph
from foveal.models import base
from foveal.ops.backend import use_backend

_NAMESPACES = "aten", "prims", "higher_order"
_LOGGERS = "torch.onnx", "torch.export", "torch._export", "onnxscript", "onnx_ir"


class _Plain(nn.Module):
    """A file that returned one of our named tuples would need foveal to open it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = self.model(*inputs)
        return outputs if isinstance(outputs, Tensor) else tuple(outputs)


@contextmanager
def silenced() -> Iterator[None]:
    """The exporters warn of their own internals, about which a user can do nothing."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _LOGGERS)}
    try:
        for logger in levels:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in levels.items():
            logger.setLevel(level)


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    with base.evaluating(module), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


@contextmanager
def _tracing() -> Iterator[None]:
    fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # torch's fused encoder layer is no standard operator.
    try:
        # Otherwise the tracer assumes that no dynamic axis has length 1.
        with use_backend("reference"), shape_settings.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fused)


def trace(graph: Graph) -> ExportedProgram:
    # Copies, since the tracer would tie the axes of a view to those of its base.
    inputs = tuple(x.detach().clone(memory_format=torch.contiguous_format) for x in graph.inputs.values())
    axes = tuple(dict.fromkeys(graph.axes.get(name, ()), Dim.DYNAMIC) for name in graph.inputs)
    with evaluating(graph.module), _tracing():
        program = torch.export.export(_Plain(graph.module), inputs, dynamic_shapes=(axes,), strict=False)
    foreign = set()
    for node in _nodes(program):
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
        if getattr(node.target, "namespace", "aten") not in _NAMESPACES:
            foreign.add(str(node.target))
    if foreign:
        raise ModelError(
            f"The model calls {', '.join(sorted(foreign))}, which other runtimes lack. Use torch's own operators "
            "where torch.compiler.is_exporting()."
        )
    # The tracer asks whether lengths are 1 only to work out strides, but the program would insist on its answers.
    program._guards_code = [guard for guard in program._guards_code if not re.search(r" != \d+$| > 1$", guard)]
    # torch 2.9 names the inputs one way in the guards, and another way in the program that checks them.
    program._guards_code = [re.sub(r"L\['inputs'\]\[(\d+)\]", r"L['inputs_\1']", g) for g in program._guards_code]
    # The examples are saved with the program, which needs only their shapes.
    program.example_inputs = tuple(x.new_zeros(()).expand_as(x) for x in inputs), {}
    return program


def _nodes(program: ExportedProgram) -> Iterator[Any]:
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from part.graph.nodes
