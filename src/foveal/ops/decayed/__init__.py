"""Attention with a decay on its logits: precision and the choice of backend."""

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.ops.backend import no_autocast, should_use_kernel, upcast
from foveal.ops.decayed import cpu, reference, triton
from foveal.ops.gpu_choice import fused_attention_runs


def decayed_attention(
    q: Float[Tensor, "b h m d"],
    k: Float[Tensor, "b h n d"],
    v: Float[Tensor, "b h n d"],
    cum_decay: Float[Tensor, "b h n"] | None,
    *,
    lengths: Int[Tensor, " b"] | None = None,
    causal: bool = True,
) -> Float[Tensor, "b h m d"]:
    """See the reference. Returned in the type of `v`.

    Computed in at least float32, except that on a GPU the matmuls read their inputs in the type of `v`.
    """
    if triton.chosen(q, v, cum_decay, lengths):
        return triton.attend(q, k, v, cum_decay, lengths, causal)
    if cum_decay is None and fused_attention_runs(q) and q.numel():
        return without_decay(q, k, v, lengths, causal)
    inputs = upcast(q), upcast(k), upcast(v), None if cum_decay is None else cum_decay.expand(k.shape[:3])
    if should_use_kernel(inputs[0], torch.float32) and q.numel():
        return cpu.forward(*inputs, lengths, causal)[0].to(v.dtype)
    with no_autocast(q):
        return reference.decayed_attention(*inputs, lengths, causal).to(v.dtype)


def without_decay(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor | None, causal: bool) -> Tensor:
    """The op with no decay, through `scaled_dot_product_attention`."""
    q, k, earlier = q.to(v.dtype), k.to(v.dtype), k.shape[2] - q.shape[2]
    with no_autocast(q):
        if lengths is None and earlier == 0:
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        hidden = reference.hidden_keys(earlier, q.shape[2], k, lengths, causal)
        return F.scaled_dot_product_attention(q, k, v, None if hidden is None else ~hidden)
