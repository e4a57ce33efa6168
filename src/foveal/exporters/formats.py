"""The two kinds of file: how each is written, and how it is run."""

import io
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.errors import ConfigError, ModelError
from foveal.exporters.graph import Graph
from foveal.exporters.tracing import trace

OPSET = 20
LARGEST_ONNX = 2**31 - 2**24  # Of the weights. Protobuf stops at 2 GB, and the graph needs room too.

Runner = Callable[[dict[str, Tensor]], list[Tensor]]


class Format(NamedTuple):
    write: Callable[[Graph], bytes]
    open: Callable[[bytes], Runner]


def require_onnx() -> None:
    for name in ("onnx", "onnxscript", "onnxruntime"):
        try:
            import_module(name)
        except ImportError as error:
            raise ConfigError(
                f"Export to ONNX needs {name}. Run `pip install onnx onnxscript onnxruntime`, which are foveal's "
                "`export` extra, or use --format pt2."
            ) from error


def _write_onnx(graph: Graph) -> bytes:
    size = sum(x.nbytes for x in chain(graph.module.parameters(), graph.module.buffers()))
    if size > LARGEST_ONNX:
        raise ModelError(f"The weights take {size / 2**30:.1f} GB, and an ONNX file holds 2 GB. Use --format pt2.")
    names: dict[str, Any] = {"input_names": list(graph.inputs), "output_names": list(graph.outputs)}
    program = torch.onnx.export(trace(graph), dynamo=True, opset_version=OPSET, verbose=False, **names)
    assert program is not None
    _free_names(program.model.graph)
    model = program.model_proto
    _name_axes(model.graph, graph)
    foreign = set()
    for part in _parts(model.graph):
        foreign |= {f"{node.domain}::{node.op_type}" for node in part.node if node.domain not in ("", "ai.onnx")}
        for item in (part, *part.node, *part.input, *part.output, *part.value_info):
            del item.metadata_props[:]  # The exporter's notes to itself, which can outweigh a small model.
    if foreign:
        raise ModelError(f"The model needs {', '.join(sorted(foreign))}, which ONNX lacks. Use --format pt2.")
    return model.SerializeToString()


def _free_names(graph: Any) -> None:
    """The converter names values after their operators, even if an output has that name, such as "embedding"."""
    ends = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for value in [*graph.initializers.values(), *chain.from_iterable(node.outputs for node in graph.all_nodes())]:
        if ends.get(value.name, value) is not value:
            value.name = f"{value.name}.inner"


def _parts(proto: Any) -> Iterator[Any]:
    """An ONNX graph, and the bodies of its loops and branches."""
    yield proto
    for attribute in chain.from_iterable(node.attribute for node in proto.node):
        if attribute.HasField("g"):
            yield from _parts(attribute.g)


def _name_axes(proto: Any, graph: Graph) -> None:
    """The tracer calls them s0, s1 and so on."""
    names = {
        value.type.tensor_type.shape.dim[axis].dim_param: name
        for value in proto.input
        for axis, name in graph.axes.get(value.name, {}).items()
    }
    for part in _parts(proto):
        for value in (*part.input, *part.output, *part.value_info):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_param:
                    dim.dim_param = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), dim.dim_param)


def _open_onnx(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # Idle threads would slow torch's.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda inputs: list(map(torch.from_numpy, session.run(None, {k: x.numpy() for k, x in inputs.items()})))


def _write_pt2(graph: Graph) -> bytes:
    torch.export.save(trace(graph), file := io.BytesIO())
    return file.getvalue()


def _open_pt2(content: bytes) -> Runner:
    """Only for what was just written: torch's loader can run code from a file."""
    module = torch.export.load(io.BytesIO(content)).module()
    return torch.no_grad()(lambda inputs: listed(module(*inputs.values())))


def listed(outputs: Tensor | tuple[Tensor, ...]) -> list[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


FORMATS = {"onnx": Format(_write_onnx, _open_onnx), "pt2": Format(_write_pt2, _open_pt2)}
