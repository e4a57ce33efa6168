"""Attention with a decay on its logits: precision and the choice of backend."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.ops.backend import full_precision, kernel_chosen, widened
from foveal.ops.decayed import cpu, reference


def decayed_attention(
    q: Float[Tensor, "b h m d"],
    k: Float[Tensor, "b h n d"],
    v: Float[Tensor, "b h n d"],
    clock: Float[Tensor, "b h n"] | None,
    *,
    lengths: Int[Tensor, " b"] | None = None,
    causal: bool = True,
) -> Float[Tensor, "b h m d"]:
    """See the reference. Computed in at least float32, and returned in the type of `v`."""
    if clock is None and lengths is None and q.shape == k.shape and q.device.type != "cpu":
        return F.scaled_dot_product_attention(q.to(v.dtype), k.to(v.dtype), v, is_causal=causal)
    inputs = widened(q), widened(k), widened(v), None if clock is None else clock.expand(k.shape[:3])
    if kernel_chosen(inputs[0], torch.float32) and q.numel():
        return cpu.forward(*inputs, lengths, causal)[0].to(v.dtype)
    with full_precision(q):
        return reference.decayed_attention(*inputs, lengths, causal).to(v.dtype)
