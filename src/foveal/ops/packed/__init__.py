"""Inference from packed weights: MLPs, and whole attention blocks. Tensors are float32, on the CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from foveal.ops import native
from foveal.ops.packed.reference import Activation, Precision, Weights
from foveal.ops.registration import is_plain


class Layer(NamedTuple):
    kernel: Any  # It owns a copy of the weights.
    width: int  # Of its result.


def pack(weights: Weights, precision: Precision, activation: Activation = "gelu", eps: float = 0.0) -> Layer:
    # Copies, since handing a weight's memory to a kernel counts as a write to it.
    copies = [x if x is None else x.detach().clone(memory_format=torch.contiguous_format) for x in weights]
    kernel = native.call("pack", copies, precision, activation, eps)
    return Layer(kernel, len(weights.first if weights.second is None else weights.second))


def mlp(layer: Layer, x: Float[Tensor, "*rows d_in"], residual: Tensor | None = None) -> Float[Tensor, "*rows d_out"]:
    y = x.new_empty((*x.shape[:-1], layer.width))
    fused = residual is not None and is_plain(residual) and (residual.dtype, residual.shape) == (y.dtype, y.shape)
    native.call(
        "packed_mlp", [native.rows(x), native.rows(residual if fused else None), None, native.rows(y)], layer.kernel
    )
    return y if fused or residual is None else residual + y


def rotated(layer: Layer, x: Float[Tensor, "b l d_in"], table: Float[Tensor, "#b l 2 d"], start: int = 0) -> Tensor:
    """The layer's result, in which the queries and the keys, `d` channels each from `start`, have been rotated.

    `table` has the cosine that multiplies each channel, and the signed sine that multiplies the other of its pair.
    """
    y = x.new_empty((*x.shape[:-1], layer.width))
    native.call("packed_rotated", [native.rows(x), table.flatten(0, 1), native.rows(y)], layer.kernel, start)
    return y


def block(
    layers: Sequence[Layer],
    num_heads: int,
    latents: Float[Tensor, "b m d"],
    tokens: Float[Tensor, "b n c"],
    mask: Bool[Tensor, "b n"] | None = None,
) -> tuple[Float[Tensor, "b m d"], Float[Tensor, "b n c"]]:
    """The latents attend to the tokens and pass an MLP, each with a residual. In self-attention they are the tokens.

    `layers` are the latents' input projection, output projection and MLP, and then the tokens' input projection. With
    the tokens' other two as well, the attention is bi-directional.
    """
    results = latents.new_empty(latents.shape), tokens.new_empty(tokens.shape) if len(layers) > 4 else None
    tensors = [*native.contiguous(latents, tokens, mask), *results]
    native.call("packed_block", tensors, [layer.kernel for layer in layers], num_heads)
    return results[0], tokens if results[1] is None else results[1]


def refine(
    x: Float[Tensor, "b rows columns d"], weights: Float[Tensor, "2 12 d"], eps: tuple[float, float]
) -> Float[Tensor, "b rows columns d"]:
    """x + conv(norm(gelu(conv(norm(x))))). For each stage, `weights` has a gain, a shift, a bias and nine taps."""
    y = x.new_empty(x.shape)
    native.call("refine", [x.contiguous(), weights, y], *eps)
    return y
