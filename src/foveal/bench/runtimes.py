"""An image model in ONNX Runtime and OpenVINO, as peers. Each gets fixed shapes and torch's number of threads."""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from foveal.exporters.checking import convert
from foveal.exporters.export import graphs_of

Runner = Callable[[Tensor], Tensor]


def as_onnx(model: nn.Module, images: Tensor) -> bytes:
    (graph,) = graphs_of(model).values()
    inputs = {"pixels": images}
    return convert(replace(graph, inputs=inputs, checks=inputs, axes={"pixels": {}}), "onnx").content


def in_onnxruntime(content: bytes) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # After a call, or it would slow the others.
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"pixels": images.numpy()})[0])


def openvino_core() -> Any:
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")  # Or importing it reports to its makers.
    import openvino

    return openvino.Core()


def in_openvino(model: Any, precision: str = "f32") -> Runner:
    """`model` is an ONNX file's content, or OpenVINO's own. Left to itself, it takes bfloat16 where it can."""
    core = openvino_core()
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY"}
    settings |= {"INFERENCE_PRECISION_HINT": precision, "ENABLE_CPU_PINNING": False, "ENABLE_HYPER_THREADING": True}
    compiled = core.compile_model(core.read_model(model) if isinstance(model, bytes) else model, "CPU", settings)
    return lambda images: torch.from_numpy(compiled(images.numpy())[0])


def installed_runtimes(model: nn.Module, images: Tensor) -> dict[str, Runner]:
    """In float32. None without the extra for export."""
    if not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        return {}
    content = as_onnx(model, images)
    others = {"OpenVINO": in_openvino(content)} if find_spec("openvino") else {}
    return {"ONNX Runtime": in_onnxruntime(content), **others}
