"""Bi-directional attention as the paper writes it (Hiller, Ehinger and Drummond, 2024), with padding added."""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor


class Exchange(NamedTuple):
    """One tensor for the latents and one for the tokens: their updates, or their attention weights."""

    latents: Tensor
    tokens: Tensor


def similarity(
    r_latents: Float[Tensor, "b h m d"], r_tokens: Float[Tensor, "b h n d"], mask: Bool[Tensor, "b n"] | None
) -> Float[Tensor, "b h m n"]:
    return (r_latents * r_latents.shape[-1] ** -0.5) @ without_padding(r_tokens, mask).mT


def without_padding(tokens: Float[Tensor, "b h n d"], mask: Bool[Tensor, "b n"] | None) -> Float[Tensor, "b h n d"]:
    """Padding may hold NaN, which a zero weight would not remove."""
    return tokens if mask is None else tokens.where(mask[:, None, :, None], 0)


def over_tokens(scores: Float[Tensor, "b h m n"], mask: Bool[Tensor, "b n"] | None) -> Float[Tensor, "b h m n"]:
    if mask is None:
        return scores.softmax(-1)
    real = mask[:, None, None, :]
    # A finite floor, because -inf would turn a sample with no tokens into NaN.
    return scores.where(real, torch.finfo(scores.dtype).min).softmax(-1).where(real, 0)


def over_latents(scores: Float[Tensor, "b h m n"], mask: Bool[Tensor, "b n"] | None) -> Float[Tensor, "b h n m"]:
    return without_padding(scores.mT.softmax(-1), mask)


def bidirectional_attention(
    r_latents: Float[Tensor, "b h m d"],
    v_latents: Float[Tensor, "b h m d"],
    r_tokens: Float[Tensor, "b h n d"],
    v_tokens: Float[Tensor, "b h n d"],
    mask: Bool[Tensor, "b n"] | None = None,
) -> Exchange:
    """Normalise one similarity matrix along each axis. Padding sends and receives zeros."""
    scores = similarity(r_latents, r_tokens, mask)
    return Exchange(
        latents=over_tokens(scores, mask) @ without_padding(v_tokens, mask),
        tokens=over_latents(scores, mask) @ v_latents,
    )


def attention(
    queries: Float[Tensor, "b h m d"],
    keys: Float[Tensor, "b h n d"],
    values: Float[Tensor, "b h n d"],
    mask: Bool[Tensor, "b n"] | None = None,
) -> Float[Tensor, "b h m d"]:
    """The latents' side alone, which is ordinary attention."""
    return over_tokens(similarity(queries, keys, mask), mask) @ without_padding(values, mask)
