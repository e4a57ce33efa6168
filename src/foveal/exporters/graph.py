"""What one exported file holds.

Each family has a module beside this one, with `graphs(predictor)` for a trained model and `graphs_of_model(model)` for
a bare module. Both return `dict[str, Graph]`. The key "" stands for a single file; any other key becomes a suffix of
the file's name, as in `model.build.onnx` and `model.query.onnx`.
"""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn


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
    share: float = 1.0
    """The share of an output's rows (all axes but the last) that must agree. Below 1 for a model that makes discrete
    choices, where rounding can break a tie the other way."""
