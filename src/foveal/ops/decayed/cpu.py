"""The fused CPU kernels of `decayed_attention`, as torch ops."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.bidirectional.cpu import empty_heads
from foveal.ops.decayed import reference


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty_heads(q), q.new_empty(q.shape[:3])


def _inputs(q: Tensor, k: Tensor, v: Tensor, *dense: Tensor | None) -> list[Tensor | None]:
    return [*map(native.unit_stride, (q, k, v)), *(None if x is None else x.contiguous() for x in dense)]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *inputs, causal = arguments
    outputs = _outputs(*inputs)
    native.call("decayed", [*_inputs(*inputs), *outputs], causal)
    return outputs


def _gradients(q: Tensor, k: Tensor, v: Tensor, clock: Tensor | None, *_: Any) -> tuple[Tensor, ...]:
    return empty_heads(q), empty_heads(k), empty_heads(v), q.new_zeros(0 if clock is None else clock.shape)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, out, log_sum, grad, causal = arguments
    grads = _gradients(*inputs)
    given = native.unit_stride(out), log_sum.contiguous(), native.unit_stride(grad)
    written = *grads[:3], None if inputs[3] is None else grads[3]
    native.call("decayed_backward", [*_inputs(*inputs), *given, *written], causal)
    return grads


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor? clock, Tensor? lengths"

# The second result is the logarithm of each softmax's denominator, which carries no gradient.
forward = native.define("decayed", f"({_INPUTS}, bool causal) -> (Tensor, Tensor)", kernel=_forward, fake=_outputs)
backward = native.define(
    "decayed_backward",
    f"({_INPUTS}, Tensor out, Tensor log_sum, Tensor grad, bool causal) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_backward,
    fake=_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.causal = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*tensors, *output)


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        plain: Any = reference.decayed_attention
        return *native.differentiable_gradients(lambda *x: [plain(*x, ctx.causal)], saved[:5], [grad]), None
    dq, dk, dv, d_clock = backward(*saved, grad, ctx.causal)
    return dq, dk, dv, None if saved[3] is None else d_clock, None, None


torch.library.register_autograd("foveal::decayed", _differentiate, setup_context=_save)
