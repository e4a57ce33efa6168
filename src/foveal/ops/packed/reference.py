"""What a packed layer computes in each precision, in plain PyTorch: the specification of its kernel.

Only the products of the linear layers are rounded. Their input channels go in groups, and in each group every row of
the inputs and of the weights has a scale of its own. So nothing is calibrated, and no sample affects another.
"""

from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

Precision = Literal["fp32", "bf16", "int16", "int8"]
Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
}
_GROUP, _LENGTH, _LARGEST, _ROTATED, _SIGNS = 384, 32700, 16383, 64, 0xC4ACBB9A7E1D30B5


class Weights(NamedTuple):
    """Of scale * second(activation(first(norm(x))))."""

    gain: Tensor | None
    shift: Tensor | None
    first: Tensor
    first_bias: Tensor | None
    second: Tensor | None
    second_bias: Tensor | None
    scale: Tensor | None


def mlp(x: Tensor, weights: Weights, precision: Precision, activation: Activation = "gelu", eps: float = 0.0) -> Tensor:
    x = x if weights.gain is None else F.layer_norm(x, x.shape[-1:], weights.gain, weights.shift, eps)
    x = linear(x, weights.first, weights.first_bias, precision)
    if weights.second is not None:
        x = linear(ACTIVATIONS[activation](x), weights.second, weights.second_bias, precision)
    return x if weights.scale is None else x * weights.scale


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
    if precision == "fp32":
        return F.linear(x, weight, bias)

    def rounded(rows: Tensor, are_weights: bool) -> Tensor:
        return torch.cat([_rounded(group, precision, are_weights) for group in rows.split(_GROUP, -1)], -1)

    return F.linear(rounded(x, False), rounded(weight, True), bias)


def _rounded(rows: Float[Tensor, "*rows d"], precision: Precision, are_weights: bool) -> Tensor:
    if precision == "bf16":
        return rows.bfloat16().to(rows.dtype)
    if precision == "int16":  # Rows of this length have dot products that fit 32 bits, whatever their outliers.
        unit = (rows.norm(dim=-1, keepdim=True) / _LENGTH).maximum(rows.abs().amax(-1, keepdim=True) / _LARGEST)
    else:
        rows = _rotated(rows)
        # AVX2 adds the products of two channels in 16 bits.
        bounded = torch.cat([rows, rows.unflatten(-1, (-1, 2, 16)).sum(-2).flatten(-2)], -1) if are_weights else rows
        unit = bounded.abs().amax(-1, keepdim=True) / 127
    return (rows / unit.clamp(min=1e-30)).round() * unit


def _rotated(rows: Tensor) -> Tensor:
    """A randomised Hadamard transform, which keeps dot products and spreads outliers, as in QuaRot.

    That is by Ashkboos and co-authors (2024). A ViT has a few channels that are a hundred times the others.
    """
    matrix = rows.new_ones(1, 1)
    while len(matrix) < _ROTATED:
        matrix = torch.kron(rows.new_tensor([[1, 1], [1, -1]]), matrix)
    signs = rows.new_tensor([-1 if _SIGNS >> bit & 1 else 1 for bit in range(_ROTATED)])
    blocks = F.pad(rows, (0, -rows.shape[-1] % _ROTATED)).unflatten(-1, (-1, _ROTATED))
    return ((blocks * signs) @ matrix).flatten(-2) / _ROTATED**0.5
