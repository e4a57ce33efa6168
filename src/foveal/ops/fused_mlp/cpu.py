"""The fused CPU kernels of `fused_mlp`, as torch ops. Backward keeps only the input, and recomputes the rest."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.fused_mlp import reference
from foveal.ops.registration import Op


def _output(
    x: Tensor, norm_weight: Any, norm_bias: Any, first: Tensor, first_bias: Any, second: Tensor | None, *_: Any
) -> Tensor:
    return x.new_empty((*x.shape[:-1], (first if second is None else second).shape[0]))


def _forward(*arguments: Any) -> Tensor:
    x, *weights, residual, eps = arguments
    y = _output(*arguments)
    native.call("fused_mlp", [native.rows(x), *native.contiguous(*weights), native.rows(residual), native.rows(y)], eps)
    return y


def _gradients(*arguments: Any) -> list[Tensor]:
    """One for x, and one for each parameter that is present."""
    return [x.new_empty(x.shape) for x in arguments[:7] if x is not None]


def _with_nones(grads: list[Tensor], over: Any) -> list[Tensor | None]:
    remaining = iter(grads)
    return [None if x is None else next(remaining) for x in over]


def _backward(*arguments: Any) -> list[Tensor]:
    x, *weights, grad, eps = arguments
    grads = _gradients(*arguments)
    written = native.rows(grads[0]), *_with_nones(grads[1:], weights)
    native.call("fused_mlp_backward", [native.rows(x), *native.contiguous(*weights), native.rows(grad), *written], eps)
    return grads


_INPUTS = (
    "Tensor x, Tensor? norm_weight, Tensor? norm_bias, Tensor first, Tensor first_bias, Tensor? "
    "second, Tensor? second_bias"
)

forward = Op("fused_mlp", f"({_INPUTS}, Tensor? residual, float eps) -> Tensor", kernel=_forward, fake=_output)
backward = Op(
    "fused_mlp_backward", f"({_INPUTS}, Tensor grad, float eps) -> Tensor[]", kernel=_backward, fake=_gradients
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, residual, ctx.eps = inputs
    ctx.has_residual = residual is not None
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        options: Any = {"residual": None, "eps": ctx.eps}
        grads = native.differentiable_gradients(
            lambda *inputs: [reference.fused_mlp(*inputs, **options)], saved, [grad]
        )
    else:
        grads = _with_nones(backward(*saved, grad, ctx.eps), saved)
    return *grads, grad if ctx.has_residual else None, None


forward.set_derivative(_differentiate, _save)
