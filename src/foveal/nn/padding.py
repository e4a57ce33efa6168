"""Batches of sequences with padding. A mask is true for a real token, and None says that all are."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.ops.sorting import stable_order

Mask = Bool[Tensor, "b n"] | None


def zero_padding(tokens: Float[Tensor, "b n d"], mask: Mask) -> Float[Tensor, "b n d"]:
    """NaN in the padding would otherwise reach the weights' gradients."""
    return tokens if mask is None else tokens.where(mask[..., None], 0)


def explicit_mask(mask: Mask, tokens: Tensor) -> Bool[Tensor, "b n"]:
    return tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask


def real_first(mask: Bool[Tensor, "b n"]) -> Int[Tensor, "b n"]:
    """The order that moves the padding to the end, where nothing causal can see it."""
    return stable_order((~mask).int())


def reordered(x: Tensor, order: Int[Tensor, "b m"]) -> Tensor:
    """Gather each sample's tokens at its own indices."""
    return x.gather(1, order.view(*order.shape, *[1] * (x.ndim - 2)).expand(x.shape[0], -1, *x.shape[2:]))
