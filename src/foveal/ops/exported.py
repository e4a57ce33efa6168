"""Helpers for `torch.export`, under which a length is symbolic, so that no Python loop or branch may read it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, but false under torch.compile, where older releases of torch return true."""
    return not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting()


def statically_equal(sizes: Sequence[int], others: Sequence[int]) -> bool:
    """Whether the sizes are equal; in export, for every input. Used to skip a step that would change nothing."""
    if not is_exporting():
        return tuple(sizes) == tuple(others)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It loads SymPy.

    return all(statically_known_true(size == other) for size, other in zip(sizes, others, strict=True))


def sym_max(a: Any, b: Any) -> Any:
    """The larger size, without specialising either in export. torch 2.9 cannot compile `sym_max` of plain ints."""
    return torch.sym_max(a, b) if is_exporting() else max(a, b)


def scan_op(
    step: Callable[..., list[Tensor]], state: Tensor, sequences: Sequence[Tensor], *constants: Tensor
) -> tuple[Tensor, Tensor]:
    """`state, y = step(state, *elements, *constants)` along the first axis. Returns the last state and every y.

    This is torch's scan operator, which becomes ONNX's Scan. `step` may read only its arguments, and return none.
    No gradient passes.
    """
    # The operator itself, since its public wrapper compiles `step` anew in every layer.
    # Detached, or the converter to ONNX would try to derive its backward pass.
    state, *inputs = (x.detach().contiguous() for x in (state, *sequences, *constants))
    return torch.ops.higher_order.scan(step, [state], inputs[: len(sequences)], tuple(inputs[len(sequences) :]))
