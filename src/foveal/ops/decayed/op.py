"""`decayed_attention` as a torch op: the shapes and the derivative that its CPU and Triton kernels share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.backend import widened
from foveal.ops.bidirectional.op import empty_heads
from foveal.ops.decayed import reference
from foveal.ops.registration import Op

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? clock, Tensor? lengths"


def outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The second is the logarithm of each softmax's denominator, which carries no gradient."""
    return empty_heads(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def gradients(q: Tensor, k: Tensor, v: Tensor, clock: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    d_clock = q.new_empty(0) if clock is None else clock.new_empty(clock.shape)
    return empty_heads(q), empty_heads(k), empty_heads(v), d_clock


def define(name: str, forward: Callable, backward: Callable, devices: Sequence[str]) -> tuple[Callable, Callable]:
    schema = f"({_INPUTS}, bool causal) -> (Tensor, Tensor)"
    forward = Op(name, schema, kernel=forward, fake=outputs, devices=devices)
    schema = f"({_INPUTS}, Tensor out, Tensor log_sum, Tensor grad, bool causal) -> (Tensor, Tensor, Tensor, Tensor)"
    backward = Op(f"{name}_backward", schema, kernel=backward, fake=gradients, devices=devices)
    forward.set_derivative(partial(_differentiate, backward), _save)
    return forward, backward


def plain(q: Tensor, k: Tensor, v: Tensor, clock: Tensor | None, lengths: Tensor | None, causal: bool) -> list[Tensor]:
    """The reference, with the op's arguments."""
    return [reference.decayed_attention(widened(q), widened(k), widened(v), clock, lengths, causal).to(v.dtype)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output)


def _differentiate(backward: Callable, ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return *native.differentiable_gradients(partial(plain, causal=ctx.causal), saved[:5], [grad]), None
    dq, dk, dv, d_clock = backward(*saved, grad, ctx.causal)
    return dq, dk, dv, None if saved[3] is None else d_clock, None, None
