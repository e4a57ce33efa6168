"""What one exported file holds.

A task or its modality names an exporter, `graphs(task, length) -> dict[str, Graph]`. The key "" stands for a single
file; any other key becomes a suffix of the file's name, as in `model.build.onnx` and `model.query.onnx`.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.tasks.base import Task

_USUAL_LENGTH = 64


@dataclass(frozen=True, kw_only=True)
class Graph:
    """A module, the inputs to trace it on, and others to check the result on.

    `module` takes the inputs by position, in the order of `inputs`, and returns a tensor or a tuple of them. It is on
    the CPU, in float32. It is traced in evaluation mode, without gradients, under the reference backend, and the file
    is compared with what the same module gives under `auto`.
    """

    module: nn.Module
    inputs: dict[str, Tensor]
    """Examples to trace. Every dynamic axis is 2 or longer, and axes with different names differ in length, since the
    tracer takes a length of 1, or two equal lengths, for a rule."""
    checks: dict[str, Tensor]
    """The same inputs with another length on every dynamic axis. Their first row alone is checked too, where there is
    an axis called "batch"."""
    axes: dict[str, dict[int, str]]
    """The name of each dynamic axis, by input: `{"pixels": {0: "batch"}}`. Axes with one name have one length."""
    outputs: tuple[str, ...]
    facts: dict[str, Any] = field(default_factory=dict)
    """JSON for the side file: whatever turns a user's data into the inputs, and the outputs into an answer."""
    notes: dict[str, str] = field(default_factory=dict)
    """A sentence for the side file on each input and output, by name."""
    agreement: float = 1.0
    """The fraction of an output's rows (all axes but the last) that must agree. Below 1 for a model that makes discrete
    choices, where rounding can break a tie the other way."""


def graphs(task: Task, length: int | None) -> dict[str, Graph]:
    """The default exporter: one tensor in and one out, at the shape of the modality's example but for the batch."""
    try:
        example = task.modality.example(task.model, length or _USUAL_LENGTH)
    except NotImplementedError:
        example = None
    if not isinstance(example, Tensor):
        raise ConfigError(
            f"Cannot export {task.name!r} on {task.modality.name!r} as ONNX or pt2. Give the modality an `example` "
            "that returns one tensor, or give it or the task an `exporter`. --format folder needs neither."
        )
    inputs, checks = ({"inputs": example.repeat_interleave(batch, 0)} for batch in (2, 3))
    facts = {"task": task.name, **task.modality.describe(), "classes": task.classes}
    graph = Graph(
        module=task.model,
        inputs=inputs,
        checks=checks,
        axes={"inputs": {0: "batch"}},
        outputs=("logits",),
        facts=facts | ({"fixed_length": length} if length in example.shape[1:] else {}),
        notes={"logits": logits_note("the last axis", task.softmax)},
    )
    return {"": graph}


def logits_note(axis: str, softmax: bool) -> str:
    return f"A score for each of `classes`, on {axis}." + " Their softmax gives the probabilities." * softmax
