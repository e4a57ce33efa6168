"""The fused CPU kernels of `causal_conv`, as torch ops."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.causal_conv import reference
from foveal.ops.registration import Op


def _output(x: Tensor, *_: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _call(kernel: str, x: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor | None) -> None:
    native.call(kernel, [native.strided_rows(x), weight.T.contiguous(), bias.contiguous(), *rest], len(x))


def _forward(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    _call("causal_conv", x, weight, bias, native.rows(y := _output(x)))
    return y


def _gradients(x: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, Tensor]:
    return _output(x), x.new_empty(weight.shape[1] + 1, weight.shape[0])


def _backward(x: Tensor, weight: Tensor, bias: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    dx, sums = (
        _output(x),
        x.new_empty(native.num_partial_sums(x.shape[0] * x.shape[1] // 32), weight.shape[1] + 1, len(weight)),
    )
    _call("causal_conv_backward", x, weight, bias, native.strided_rows(grad), native.rows(dx), sums)
    return dx, sums.sum(0)


_INPUTS = "Tensor x, Tensor weight, Tensor bias"

forward = Op("causal_conv", f"({_INPUTS}) -> Tensor", kernel=_forward, fake=_output)
# The second result has a row for each tap, and then one for the bias.
backward = Op(
    "causal_conv_backward", f"({_INPUTS}, Tensor grad) -> (Tensor, Tensor)", kernel=_backward, fake=_gradients
)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return tuple(native.differentiable_gradients(lambda *x: [reference.causal_conv(*x)], saved, [grad]))
    dx, sums = backward(*saved, grad)
    return dx, sums[:-1].T, sums[-1]


forward.set_derivative(_differentiate, lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
