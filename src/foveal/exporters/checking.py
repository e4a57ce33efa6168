"""One graph as the bytes of a file that has been run and compared with the model, and the description of that file."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.errors import FovealError, ModelError
from foveal.exporters.formats import FORMATS, OPSET, Runner, listed
from foveal.exporters.graph import Graph
from foveal.exporters.tracing import evaluating, silenced
from foveal.models.pretrained.layers import merged
from foveal.ops.backend import use_backend

TOLERANCE = 1e-4


class Converted(NamedTuple):
    content: bytes
    description: dict[str, Any]
    error: float  # The largest difference from the model, relative to its largest output.
    run: Runner


def convert(graph: Graph, format: str) -> Converted:
    """Raises a ModelError unless the file agrees with the model at every size that is tried."""
    trials = list(_trials(graph))
    wanted = [native(graph, inputs) for inputs in trials]
    graph = replace(graph, module=merged(graph.module))
    try:
        with silenced():
            content = FORMATS[format].write(graph)
            run = FORMATS[format].open(content)
            found = [run(inputs) for inputs in trials]
    except FovealError:
        raise
    except Exception as error:  # The tracer, the converter and the runtime share no class of errors.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        detail = str(cause).strip().partition("\n")[0][:300].rstrip(".")
        raise ModelError(
            f"Cannot export this model as {format} ({type(cause).__name__}: {detail}). Nothing was written. Try the "
            "other --format, or a newer torch."
        ) from error
    worst = 0.0
    for index, name in enumerate(graph.outputs):
        # Over all trials, since a single row may happen to be near zero.
        scale = max(_largest(outputs[index]) for outputs in wanted) or 1.0
        for inputs, outputs, expected in zip(trials, found, wanted, strict=True):
            worst = max(worst, difference(outputs[index], expected[index], graph.agreement) / scale)
            if worst > TOLERANCE:
                shapes = ", ".join(f"{key} {tuple(x.shape)}" for key, x in inputs.items())
                raise ModelError(
                    f"As {format}, the output {name} differs from the model's by {worst:.1e} of its largest value on "
                    f"{shapes}, and {TOLERANCE:.0e} is allowed. Nothing was written. Check that the weights are "
                    "finite, or try the other --format."
                )
    return Converted(content, _description(graph, format, trials, wanted, worst), worst, run)


def native(graph: Graph, inputs: dict[str, Tensor]) -> list[Tensor]:
    with evaluating(graph.module), use_backend("auto"):
        return listed(graph.module(*inputs.values()))


def difference(found: Tensor, wanted: Tensor, agreement: float = 1.0) -> float:
    """That within which `agreement` of the rows lie. NaN, or another shape, is an infinite one."""
    if found.shape != wanted.shape:
        return math.inf
    if not wanted.numel():
        return 0.0
    gaps = (found.double() - wanted.double()).abs().where(found != wanted, 0).nan_to_num(math.inf, math.inf)
    rows = (gaps.amax(-1) if gaps.ndim > 1 else gaps).flatten()
    return float(rows.kthvalue(math.ceil(agreement * len(rows))).values)


def _largest(x: Tensor) -> float:
    return float(x.double().nan_to_num(0, 0, 0).abs().max()) if x.numel() else 0.0


def _trials(graph: Graph) -> Iterator[dict[str, Tensor]]:
    checks = {name: graph.checks[name].detach() for name in graph.inputs}
    yield checks
    yield {name: x.detach() for name, x in graph.inputs.items()}
    batch = {name: axis for name, axes in graph.axes.items() for axis, label in axes.items() if label == "batch"}
    if batch:
        yield {name: x.narrow(batch[name], 0, 1).contiguous() if name in batch else x for name, x in checks.items()}


def _description(
    graph: Graph, format: str, trials: list[dict[str, Tensor]], outputs: list[list[Tensor]], error: float
) -> dict[str, Any]:
    # An output's axis is known by its lengths in the trials: always one number, or always those of an input's axis.
    labels = {
        tuple(inputs[name].shape[axis] for inputs in trials): label
        for name, axes in graph.axes.items()
        for axis, label in axes.items()
    }

    def described(name: str, tensors: list[Tensor]) -> dict[str, Any]:
        lengths = zip(*(x.shape for x in tensors), strict=True)
        shape = [labels.get(seen, seen[0] if len(set(seen)) == 1 else None) for seen in lengths]
        shape = [graph.axes.get(name, {}).get(axis, length) for axis, length in enumerate(shape)]
        note = {"note": graph.notes[name]} if name in graph.notes else {}
        return {"name": name, "dtype": str(tensors[0].dtype).removeprefix("torch."), "shape": shape, **note}

    return {
        "format": format,
        **({"opset": OPSET} if format == "onnx" else {"torch": str(torch.__version__)}),
        "inputs": [described(name, [inputs[name] for inputs in trials]) for name in graph.inputs],
        "outputs": [described(name, [found[i] for found in outputs]) for i, name in enumerate(graph.outputs)],
        "relative_error": error,
        **graph.facts,
    }
