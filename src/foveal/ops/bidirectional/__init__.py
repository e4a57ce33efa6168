"""Bi-directional attention, and its one-sided form: argument checks, autocast and the choice of backend."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.ops.backend import autocast_dtype, can_use_kernel, should_use_kernel
from foveal.ops.bidirectional import cpu, reference, triton
from foveal.ops.bidirectional.reference import Exchange
from foveal.ops.gpu_choice import fused_attention_runs, triton_wanted

# The kernel keeps every query of a head in cache. With more than this, torch's tiled attention is faster.
_MAX_QUERIES = 320


def bidirectional_attention(
    r_latents: Float[Tensor, "b h m d"],
    v_latents: Float[Tensor, "b h m d"],
    r_tokens: Float[Tensor, "b h n d"],
    v_tokens: Float[Tensor, "b h n d"],
    mask: Bool[Tensor, "b n"] | None = None,
) -> Exchange:
    """Let latents and tokens update each other through one similarity matrix.

    With S = r_latents · r_tokensᵀ / √d, the latents get softmax(S) · v_tokens and the tokens get
    softmax(Sᵀ) · v_latents. `mask` is true for a real token. Padding is never read and gets zeros, and so do the
    latents of a sample with no real token.
    """
    inputs = [x.to(autocast_dtype(x)) for x in (r_latents, v_latents, r_tokens, v_tokens)]
    _check(inputs, mask)
    if triton.chosen(inputs[0], inputs[1], inputs[2], mask):
        return Exchange(*triton.exchange(*inputs, mask))
    if should_use_kernel(inputs[0], *cpu.DTYPES) and r_latents.numel() and r_tokens.numel():
        return Exchange(*cpu.forward(*inputs, mask)[:2])
    if fused_attention_runs(inputs[0]) and r_latents.numel() and r_tokens.numel():
        return two_attentions(inputs[0], inputs[1], inputs[2], inputs[3], mask)
    return reference.bidirectional_attention(inputs[0], inputs[1], inputs[2], inputs[3], mask)


def attention(
    queries: Float[Tensor, "b h m d"],
    keys: Float[Tensor, "b h n d"],
    values: Float[Tensor, "b h n d"],
    mask: Bool[Tensor, "b n"] | None = None,
) -> Float[Tensor, "b h m d"]:
    """Ordinary attention, with the same treatment of padding. Never stores the weights of many queries."""
    if triton_wanted("one-sided", queries):
        queries, keys, values = (x.to(autocast_dtype(values)) for x in (queries, keys, values))
        if triton.chosen(queries, None, keys, mask):
            return triton.exchange(queries, None, keys, values, mask)[0]
    few = queries.shape[2] <= _MAX_QUERIES
    if few and can_use_kernel(queries, *cpu.DTYPES) and queries.numel() and keys.numel():
        return cpu.forward(queries, None, keys, values, mask)[0]
    if few and queries.device.type == "cpu":
        return reference.attention(queries, keys, values, mask)
    return _fused(queries, reference.without_padding(keys, mask), values, mask)


def two_attentions(
    r_latents: Tensor, v_latents: Tensor, r_tokens: Tensor, v_tokens: Tensor, mask: Tensor | None
) -> Exchange:
    """The op as two calls of `scaled_dot_product_attention`."""
    r_tokens = reference.without_padding(r_tokens, mask)
    to_tokens = F.scaled_dot_product_attention(r_tokens, r_latents, v_latents)
    return Exchange(_fused(r_latents, r_tokens, v_tokens, mask), reference.without_padding(to_tokens, mask))


def _fused(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
    """The keys' padding must be zeros already."""
    if mask is None:
        return F.scaled_dot_product_attention(queries, keys, values)
    visible = mask | ~mask.any(1, keepdim=True)  # A sample with no tokens averages zeros, on every device.
    return F.scaled_dot_product_attention(
        queries, keys, reference.without_padding(values, mask), visible[:, None, None, :]
    )


def check_mask(mask: Tensor | None, batch: int, length: int, device: torch.device) -> None:
    if mask is None:
        return
    if not isinstance(mask, Tensor):
        found = f"a {type(mask).__name__}, which is not a tensor"
    elif mask.dtype != torch.bool or mask.shape != (batch, length) or mask.device != device:
        found = f"{mask.dtype} with shape {tuple(mask.shape)} on {mask.device}"
    else:
        return
    raise ConfigError(
        f"mask must be boolean, true for a real token, with shape ({batch}, {length}) on {device}; got {found}."
    )


def _check(inputs: list[Tensor], mask: Tensor | None) -> None:
    r_latents, v_latents, r_tokens, v_tokens = inputs
    if not (
        r_latents.ndim == r_tokens.ndim == 4
        and (r_latents.shape, r_tokens.shape) == (v_latents.shape, v_tokens.shape)
        and r_latents.shape[:2] == r_tokens.shape[:2]
        and r_latents.shape[3] == r_tokens.shape[3] > 0
    ):
        raise ConfigError(
            "r_latents and v_latents must have shape (batch, heads, latents, width), and r_tokens and v_tokens "
            f"(batch, heads, tokens, width); got {', '.join(str(tuple(x.shape)) for x in inputs)}."
        )
    if not r_latents.is_floating_point() or any(
        (x.dtype, x.device) != (r_latents.dtype, r_latents.device) for x in inputs
    ):
        raise ConfigError(
            "r_latents, v_latents, r_tokens and v_tokens must share one floating-point type and one device; "
            f"got {', '.join(f'{x.dtype} on {x.device}' for x in inputs)}."
        )
    check_mask(mask, r_tokens.shape[0], r_tokens.shape[2], r_tokens.device)
