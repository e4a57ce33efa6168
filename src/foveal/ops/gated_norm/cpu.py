"""The fused CPU kernels of `gated_norm`, as torch ops."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.gated_norm import reference
from foveal.ops.registration import Op


def _output(y: Tensor, *_: Any) -> Tensor:
    return y.new_empty(y.shape)


def _inputs(y: Tensor, z: Tensor, u: Tensor | None, skip: Tensor | None) -> list[Tensor | None]:
    return [*map(native.strided_rows, (y, z, u)), *native.contiguous(skip)]


def _forward(y: Tensor, z: Tensor, u: Tensor | None, skip: Tensor | None, group: int) -> Tensor:
    native.call("gated_norm", [*_inputs(y, z, u, skip), native.rows(out := _output(y))], group, reference.EPS)
    return out


def _gradients(y: Tensor, z: Tensor, u: Tensor | None, *_: Any) -> list[Tensor]:
    return [_output(y), _output(y)] + ([] if u is None else [_output(y), y.new_empty(y.shape[-1])])


def _backward(y: Tensor, z: Tensor, u: Tensor | None, skip: Tensor | None, grad: Tensor, group: int) -> list[Tensor]:
    grads, width = _gradients(y, z, u)[:3], y.shape[-1]
    sums = y.new_empty(native.num_partial_sums(y.numel() // width // 32), width)
    written = [*map(native.rows, grads), None][:3]
    tensors = [*_inputs(y, z, u, skip), native.strided_rows(grad), *written, sums]
    native.call("gated_norm_backward", tensors, group, reference.EPS)
    return grads if u is None else [*grads, sums.sum(0)]


_INPUTS = "Tensor y, Tensor z, Tensor? u, Tensor? skip"

forward = Op("gated_norm", f"({_INPUTS}, int group) -> Tensor", kernel=_forward, fake=_output)
backward = Op(
    "gated_norm_backward", f"({_INPUTS}, Tensor grad, int group) -> Tensor[]", kernel=_backward, fake=_gradients
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.group = inputs
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        plain: Any = reference.gated_norm
        return *native.differentiable_gradients(lambda *x: [plain(*x, ctx.group)], saved, [grad]), None
    return (*backward(*saved, grad, ctx.group), None, None, None)[:5]


forward.set_derivative(_differentiate, _save)
