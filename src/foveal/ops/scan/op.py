"""The selective scan as a torch op: the shapes and the derivative that its CPU and Triton kernels share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.backend import upcast
from foveal.ops.registration import Op
from foveal.ops.scan import reference

_INPUTS = "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C"


def gradients(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    return *(x.new_empty(x.shape) for x in (u, delta, A, B, C)), A.new_empty(u.shape[0] if rest[-1] else 0, *A.shape)


def define(
    name: str, forward: Callable, backward: Callable, outputs: Callable, devices: Sequence[str]
) -> tuple[Callable, Callable]:
    """Forward returns y, the last state and, with `keep`, the states before each chunk, which backward starts from."""
    schema = f"({_INPUTS}, Tensor? state, float? scale, bool keep) -> (Tensor, Tensor, Tensor)"
    forward = Op(name, schema, kernel=forward, fake=outputs, devices=devices)
    schema = (
        f"({_INPUTS}, Tensor chunk_states, Tensor g_y, Tensor? g_last, float? scale, bool has_state)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    )
    backward = Op(f"{name}_backward", schema, kernel=backward, fake=gradients, devices=devices)
    forward.set_derivative(partial(_differentiate, backward), _save)
    return forward, backward


def plain(u: Tensor, delta: Tensor, *rest: Any, scale: float | None) -> reference.ScanOutput:
    """The reference, called with the op's arguments."""
    return reference.selective_scan(upcast(u), upcast(delta), *rest, scale=scale)  # type: ignore[misc]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    *tensors, ctx.scale, _ = inputs
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors, output[2])


def _differentiate(
    backward: Callable, ctx: Any, g_y: Tensor | None, g_last: Tensor | None, _: None
) -> tuple[Tensor | None, ...]:
    *inputs, state, chunk_states = ctx.saved_tensors
    g_y = chunk_states.new_zeros(inputs[0].shape) if g_y is None else g_y
    if torch.is_grad_enabled():
        given = [g_y, g_y.new_zeros(len(g_y), *inputs[2].shape) if g_last is None else g_last]
        return *native.differentiable_gradients(partial(plain, scale=ctx.scale), [*inputs, state], given), None, None
    *grads, d_first = backward(*inputs, chunk_states, g_y, g_last, ctx.scale, state is not None)
    return *grads, None if state is None else d_first, None, None
