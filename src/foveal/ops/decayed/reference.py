"""Attention with a decay on its logits, in plain PyTorch: the specification of its kernel."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from foveal.ops.backend import maybe_checkpoint
from foveal.ops.exported import is_exporting

TILE = 128  # Queries per tile.


def weights(
    q: Float[Tensor, "b h m d"],
    k: Float[Tensor, "b h n d"],
    cum_decay: Tensor | None,
    hidden: Tensor | None,
    start: int,
) -> Float[Tensor, "b h m n"]:
    """Attention weights of the queries at positions `start` onwards.

    The decay takes a distant logit to 0, not to -inf.
    """
    logits = q * q.shape[-1] ** -0.5 @ k.mT
    if cum_decay is not None:
        logits = logits * (-(cum_decay[..., start : start + q.shape[2], None] - cum_decay[..., None, :]).abs()).exp()
    return (logits if hidden is None else logits.masked_fill(hidden, -torch.inf)).softmax(-1)


def hidden_keys(start: int, queries: int, k: Tensor, lengths: Tensor | None, causal: bool) -> Tensor | None:
    keys = torch.arange(k.shape[2], device=k.device)
    padding = None if lengths is None else keys >= lengths[:, None, None, None]
    if not causal:
        return padding
    later = keys > torch.arange(start, start + queries, device=k.device)[:, None]
    return later if padding is None else later | padding


def decayed_attention(
    q: Float[Tensor, "b h m d"],
    k: Float[Tensor, "b h n d"],
    v: Float[Tensor, "b h n d"],
    cum_decay: Float[Tensor, "b h n"] | None,
    lengths: Int[Tensor, " b"] | None,
    causal: bool,
) -> Float[Tensor, "b h m d"]:
    """softmax(exp(-|c[t] - c[s]|) · q[t] · k[s] / √d) · v, a tile of queries at a time.

    c is `cum_decay`, the cumulative sum of the tokens' decay rates. The queries are those of the last m tokens. Only
    the first `lengths` keys of a sample are read; at least one.
    """

    def attend(
        tile: Tensor, k: Tensor, v: Tensor, cum_decay: "Tensor | None", start: int
    ) -> Tensor:  # Quoted for torch 2.9.
        if causal and tile is not q:
            end = start + tile.shape[2]
            k, v, cum_decay = k[:, :, :end], v[:, :, :end], None if cum_decay is None else cum_decay[..., :end]
        return weights(tile, k, cum_decay, hidden_keys(start, tile.shape[2], k, lengths, causal), start) @ v

    first = k.shape[2] - q.shape[2]
    if is_exporting() or q.shape[2] <= TILE:
        return attend(q, k, v, cum_decay, first)
    tiles = enumerate(q.split(TILE, 2))
    return torch.cat(
        [maybe_checkpoint(attend, tile, k, v, cum_decay, first + index * TILE) for index, tile in tiles], 2
    )
