"""`decayed_attention` as a torch op: the shapes and the derivative that its CPU and Triton kernels share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.backend import upcast
from foveal.ops.bidirectional.op import empty_heads
from foveal.ops.decayed import reference
from foveal.ops.registration import Op

_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? cum_decay, Tensor? lengths"


def outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """The output, and the log of each softmax's denominator, which carries no gradient."""
    return empty_heads(q), q.new_empty(q.shape[:3], dtype=torch.float32)


def gradients(q: Tensor, k: Tensor, v: Tensor, cum_decay: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    d_cum_decay = q.new_empty(0) if cum_decay is None else cum_decay.new_empty(cum_decay.shape)
    return empty_heads(q), empty_heads(k), empty_heads(v), d_cum_decay


def define(name: str, forward: Callable, backward: Callable, devices: Sequence[str]) -> tuple[Callable, Callable]:
    schema = f"({_INPUTS}, bool causal) -> (Tensor, Tensor)"
    forward = Op(name, schema, kernel=forward, fake=outputs, devices=devices)
    schema = f"({_INPUTS}, Tensor out, Tensor log_sum, Tensor grad, bool causal) -> (Tensor, Tensor, Tensor, Tensor)"
    backward = Op(f"{name}_backward", schema, kernel=backward, fake=gradients, devices=devices)
    forward.set_derivative(partial(_differentiate, backward), _save)
    return forward, backward


def plain(
    q: Tensor, k: Tensor, v: Tensor, cum_decay: Tensor | None, lengths: Tensor | None, causal: bool
) -> list[Tensor]:
    """The reference, called with the op's arguments."""
    return [reference.decayed_attention(upcast(q), upcast(k), upcast(v), cum_decay, lengths, causal).to(v.dtype)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output)


def _differentiate(backward: Callable, ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return *native.differentiable_gradients(partial(plain, causal=ctx.causal), saved[:5], [grad]), None
    dq, dk, dv, d_cum_decay = backward(*saved, grad, ctx.causal)
    return dq, dk, dv, None if saved[3] is None else d_cum_decay, None, None
