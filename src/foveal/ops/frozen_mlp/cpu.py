"""The fused CPU kernels of `frozen_mlp`, as torch ops. Only x and the residual get gradients."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.ops import native
from foveal.ops.frozen_mlp import reference
from foveal.ops.registration import Op

MULTIPLE = 16  # Every width must be a multiple of this.


def pack(weight: Float[Tensor, "d_out d_in"]) -> Float[Tensor, "panels d_in width"]:
    """Pack into panels as wide as the kernel's register tile. Either width is correct on any instruction set."""
    width = 64 if native.instruction_set() == "avx512" else 16
    return F.pad(weight, (0, 0, 0, -len(weight) % width)).unflatten(0, (-1, width)).mT.contiguous()


def _unpack(panels: Tensor | None, bias: Any) -> Any:
    return None if panels is None else panels.mT.flatten(0, 1)[: len(bias)]


def _outputs(x: Tensor, _: Tensor, first_bias: Tensor, second: Any, second_bias: Any, *rest: Any) -> tuple[Tensor, ...]:
    y = x.new_empty((*x.shape[:-1], (first_bias if second is None else second_bias).shape[0]))
    return y, x.new_empty((*x.shape[:-1], 0 if rest[-1] is None else first_bias.shape[0]))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, first, first_bias, second, second_bias, residual, eps, _, second_back = arguments
    y, slope = _outputs(*arguments)
    kept = native.rows(None if second_back is None else slope)
    tensors = [native.rows(x), first, second, kept, first_bias, second_bias, native.rows(residual), native.rows(y)]
    native.call("frozen_mlp", tensors, eps)
    return y, slope


def _gradient(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def _backward(x: Tensor, first: Tensor, second: Tensor | None, slope: Tensor, grad: Tensor, eps: Any) -> Tensor:
    dx = _gradient(x)
    chain = (first, None, None) if second is None else (second, first, native.rows(slope))
    native.call("frozen_mlp_backward", [native.rows(x), *chain, native.rows(grad), native.rows(dx)], eps)
    return dx


# The weights are packed. Those named _back are their transposes, and are needed only if x is to get a gradient.
# Returns y, and the GELU's derivative, which is empty without `second_back`.
forward = Op(
    "frozen_mlp",
    "(Tensor x, Tensor first, Tensor first_bias, Tensor? second, Tensor? second_bias, Tensor? residual, float? eps,"
    " Tensor? first_back, Tensor? second_back) -> (Tensor, Tensor)",
    kernel=_forward,
    fake=_outputs,
)
backward = Op(
    "frozen_mlp_backward",
    "(Tensor x, Tensor first_back, Tensor? second_back, Tensor slope, Tensor grad, float? eps) -> Tensor",
    kernel=_backward,
    fake=_gradient,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, *weights, residual, ctx.eps, first_back, second_back = inputs
    ctx.has_residual = residual is not None
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # Otherwise `slope` would get a gradient of zeros as large as itself.
    ctx.save_for_backward(x, first_back, second_back, output[1], *weights)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *saved, first, first_bias, second, second_bias = ctx.saved_tensors
    if grad is None or not ctx.needs_input_grad[0]:
        dx = None
    elif torch.is_grad_enabled():
        plain = _unpack(first, first_bias), first_bias, _unpack(second, second_bias), second_bias, None, ctx.eps
        (dx,) = native.differentiable_gradients(lambda x: [reference.frozen_mlp(x, *plain)], saved[:1], [grad])
    else:
        dx = backward(*saved, grad, ctx.eps)
    return dx, None, None, None, None, grad if ctx.has_residual else None, None, None, None


forward.set_derivative(_differentiate, _save)
