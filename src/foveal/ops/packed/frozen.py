"""A packed MLP with a GELU that passes gradients. Only its input and its residual get one."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops import native
from foveal.ops.packed import Layer, pack, reference
from foveal.ops.packed.reference import Precision, Weights
from foveal.ops.registration import is_plain


class Frozen(NamedTuple):
    weights: Weights
    eps: float
    layer: Layer
    transposed: Layer


def pack_transposed(weights: Weights, precision: Precision, eps: float) -> Layer:
    """From the gradient of the result to that of the standardised input."""
    last, *others = (x for x in (weights.second, weights.first) if x is not None)
    last = last if weights.scale is None else last * weights.scale[:, None]
    return pack(
        Weights(None, None, last.T, None, others[0].T if others else None, None, weights.gain), precision, eps=eps
    )


def frozen_mlp(frozen: Frozen, x: Float[Tensor, "*rows d_in"], residual: Tensor | None) -> Float[Tensor, "*rows d_out"]:
    return _FrozenMlp.apply(x, residual, frozen)


class _FrozenMlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, frozen: Frozen) -> Tensor:
        y, weights = x.new_empty((*x.shape[:-1], frozen.layer.width)), frozen.weights
        has_slope = weights.second is not None and ctx.needs_input_grad[0]
        slope = x.new_empty((x.shape[:-1].numel(), len(weights.first))) if has_slope else None
        native.call("packed_mlp", [native.rows(x), native.rows(residual), slope, native.rows(y)], frozen.layer.kernel)
        ctx.frozen = frozen
        ctx.save_for_backward(x, slope)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x, slope), (weights, eps, _, transposed), dx = ctx.saved_tensors, ctx.frozen, None
        if ctx.needs_input_grad[0] and (torch.is_grad_enabled() or not is_plain(grad)):
            with torch.enable_grad():
                (dx,) = native.differentiable_gradients(
                    lambda x: [reference.mlp(x, weights, "fp32", eps=eps)], [x], [grad]
                )
        elif ctx.needs_input_grad[0]:
            dx, normed = x.new_empty(x.shape), None if weights.gain is None else native.rows(x)
            native.call("packed_mlp_backward", [native.rows(grad), normed, slope, native.rows(dx)], transposed.kernel)
        return dx, grad if ctx.needs_input_grad[1] else None, None
