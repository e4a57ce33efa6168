"""Causal BiXT: each group of tokens has its own latents, which see only the past.

The authors sketched this and never trained it, so the details are ours. Their sketch is causal between groups.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.models.bixt import BidirectionalExchange
from foveal.models.trunk import Trunk, check_tokens, drop_path_rates
from foveal.nn.bidirectional import BiCrossAttention
from foveal.nn.causal_bixt import CausalRefinement, GroupCausalSelfAttention, group_causal_attention, rotated
from foveal.nn.fused import project
from foveal.nn.heads import attend, join_heads
from foveal.nn.padding import explicit_mask, real_first, reordered
from foveal.nn.sublayers import CrossAttention, FeedForward, Sizes, add_projected
from foveal.ops.bidirectional import bidirectional_attention
from foveal.ops.bidirectional.reference import Exchange
from foveal.ops.exported import is_exporting
from foveal.types import Encoding, Tokens

Causal = Literal["group", "token"]


def _fold(x: Tensor, groups: int) -> Tensor:
    """(b, groups × n, ...) as (b × groups, n, ...), so that an op sees each group as a sample."""
    return x.unflatten(1, (groups, -1)).flatten(0, 1)


def _unfold(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(0, (x.shape[0] // groups, groups)).flatten(1, 2)


def _fold_heads(groups: int, *parts: Float[Tensor, "b h n d"]) -> list[Tensor]:
    return [_fold(part.transpose(1, 2), groups).transpose(1, 2) for part in parts]


def _unfold_heads(x: Float[Tensor, "folded h n d"], groups: int) -> Tensor:
    return _unfold(x.transpose(1, 2), groups).transpose(1, 2)


def _fold_mask(mask: Tensor | None, groups: int) -> Tensor | None:
    return None if mask is None else _fold(mask, groups)


def _attend_within_groups(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, groups: int) -> Tensor:
    queries, keys, values = _fold_heads(groups, queries, keys, values)
    return join_heads(_unfold_heads(attend(queries, keys, values, _fold_mask(mask, groups)), groups))


# These fold the groups for the attention alone, so that drop path still draws once for each sample.


class GroupExchange(BidirectionalExchange):
    """Each group's latents and tokens update each other."""

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None, groups: int = 1) -> tuple[Tensor, Tensor]:
        if not self._fuses():
            folded = _fold(self.norm_latents(latents), groups), _fold(self.norm_tokens(tokens), groups)
            updates = self.attn(*folded, _fold_mask(mask, groups))
            return self._added(latents, tokens, *(_unfold(update, groups) for update in updates))
        r_latents, v_latents = _fold_heads(groups, *self._split_latents(latents))
        r_tokens, v_tokens = _fold_heads(groups, *self._split_tokens(tokens))
        updates = bidirectional_attention(r_latents, v_latents, r_tokens, v_tokens, _fold_mask(mask, groups))
        to_latents, to_tokens = (_unfold_heads(update, groups) for update in updates)
        latents = add_projected(self.residual, latents, join_heads(to_latents), self.attn.proj_latents)
        return latents, self._finish_tokens(tokens, to_tokens)


class TokenCausalAttention(BiCrossAttention):
    """Latents read the tokens of their own group, and tokens the latents of all earlier groups."""

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None = None, groups: int = 1) -> Exchange:
        to_latents, to_tokens = self.updates(self._split(latents, tokens, mask), mask, groups)
        return Exchange(self.proj_drop(project(to_latents, self.proj_latents)), self.proj_drop(to_tokens))

    def updates(self, heads: Sequence[Tensor], mask: Tensor | None, groups: int) -> tuple[Tensor, Tensor]:
        """The latents' update before its output projection, and the tokens' update after theirs."""
        r_latents, v_latents, r_tokens, v_tokens = heads
        to_latents = _attend_within_groups(r_latents, r_tokens, v_tokens, mask, groups)

        # Without the first group's tokens and the last one's latents, "earlier" becomes "the same or earlier".
        size, count = r_tokens.shape[2] // groups, r_latents.shape[2] // groups
        queries, keys = rotated(r_tokens, groups)[:, :, size:], rotated(r_latents, groups)[:, :, :-count]
        read = group_causal_attention(queries, keys, v_latents[:, :, :-count], groups - 1)
        return to_latents, F.pad(project(join_heads(read), self.proj_tokens), (0, 0, size, 0))


class TokenExchange(BidirectionalExchange):
    attention = TokenCausalAttention
    attn: TokenCausalAttention

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None, groups: int = 1) -> tuple[Tensor, Tensor]:
        if not self._fuses():
            updates = self.attn(self.norm_latents(latents), self.norm_tokens(tokens), mask, groups)
            return self._added(latents, tokens, *updates)
        heads = *self._split_latents(latents), *self._split_tokens(tokens)
        to_latents, to_tokens = self.attn.updates(heads, mask, groups)
        latents = add_projected(self.residual, latents, to_latents, self.attn.proj_latents)
        return latents, self.token_ffn(self.residual_tokens(tokens, to_tokens))


class GroupRead(CrossAttention):
    """Latents read the tokens of their own group."""

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None, groups: int = 1) -> Tensor:
        keys, values = self._keys_values(tokens)
        update = _attend_within_groups(self._queries(latents), keys, values, mask, groups)
        return add_projected(self.residual, latents, update, self.proj)


class CausalBlock(nn.Module):
    """BiXT's layer, on whole groups whose padding is at the end. With no `exchange` it is one-sided."""

    def __init__(
        self, sizes: Sizes, exchange: type[GroupExchange | TokenExchange] | None, *, num_latents: int, refine: bool
    ) -> None:
        super().__init__()
        self.two_sided, self.num_latents = exchange is not None, num_latents
        self.cross = (exchange or GroupRead)(sizes)
        self.cross_ffn = FeedForward(sizes)
        self.self_attn, self.self_ffn = GroupCausalSelfAttention(sizes), FeedForward(sizes)
        self.refine = CausalRefinement(sizes) if refine and self.two_sided else None

    def forward(self, latents: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        groups = latents.shape[1] // self.num_latents
        if self.two_sided:
            latents, features = self.cross(latents, tokens.features, tokens.mask, groups)
        else:
            latents, features = self.cross(latents, tokens.features, tokens.mask, groups), tokens.features
        # The sublayers that look back need no mask, since nothing real comes after padding.
        latents = self.self_ffn(self.self_attn(self.cross_ffn(latents), groups))
        return latents, features if self.refine is None else self.refine(features)

    def attention_map(self, latents: Tensor, tokens: Tokens) -> Float[Tensor, "b m n"]:
        groups = latents.shape[1] // self.num_latents
        x, mask = _fold(tokens.features, groups), _fold_mask(tokens.mask, groups)
        weights = self.cross.attention_map(_fold(latents, groups), x, mask)
        # Each group counts by its real tokens, so that even attention gives an even map.
        weights = weights * (x.shape[1] if mask is None else mask.sum(1)[:, None, None])
        weights = _unfold(weights.mT, groups).mT
        return weights / weights.sum(2, keepdim=True).clamp(min=0.5)


class CausalBiXT(Trunk):
    """BiXT for sequences, in which nothing depends on what comes later.

    A masked token counts as deleted, wherever it is. The summary is the latents of the last group with a real token.

    Args:
        num_latents: Latents per group. All groups start from the same ones.
        latent_std: Standard deviation of the initial latents.
        init_values: Initial value of the layer scale; None for no layer scale.
        drop_path_rate: The rate in the last layer.
        group_size: Tokens in a group.
        causal: With "group" a token sees all of its own group, later tokens too, and the earlier groups. With
            "token" it sees itself and the earlier groups, as predicting the next token requires.
        refine: End each two-sided layer with convolutions over a token and the four before it. With "token",
            nothing else shows a token the earlier ones of its own group.
        dense: Update the tokens in the last layer too, for heads that read them.
    """

    def __init__(
        self,
        *,
        embed_dim: int = 192,
        depth: int = 12,
        num_heads: int = 6,
        num_latents: int = 8,
        latent_std: float = 0.02,
        mlp_ratio: float = 4.0,
        init_values: float | None = None,
        drop_path_rate: float = 0.0,
        group_size: int = 64,
        causal: Causal = "group",
        refine: bool = False,
        dense: bool = False,
    ) -> None:
        sizes = Sizes(embed_dim, num_heads, mlp_ratio, init_values)
        exchange = GroupExchange if causal == "group" else TokenExchange
        blocks = [
            CausalBlock(
                replace(sizes, drop_path=rate),
                exchange if dense or index < depth - 1 else None,
                num_latents=num_latents,
                refine=refine,
            )
            for index, rate in enumerate(drop_path_rates(drop_path_rate, depth))
        ]
        super().__init__(blocks, embed_dim=embed_dim, num_latents=num_latents, latent_std=latent_std)
        self.num_latents, self.group_size, self.causal = num_latents, group_size, causal

    def forward(self, tokens: Tokens, layers: Sequence[int] = ()) -> Encoding:
        """`layers` names the layers whose token features to return too; -1 is the last."""
        packed, indices = self._packed(tokens)
        latents, result, kept = super().forward(packed, layers)
        features, *others = (_unpacked(x, tokens, indices) for x in (result.features, *kept))
        return Encoding(self._last_group(latents, tokens.mask), tokens._replace(features=features), tuple(others))

    def attention_maps(self, tokens: Tokens) -> list[Float[Tensor, "b m n"]]:
        """For each layer, what latent m of each group looks at there, with the groups side by side. Rows sum to 1."""
        packed, indices = self._packed(tokens)
        return [_unpacked(weights.mT, tokens, indices).mT for weights in super().attention_maps(packed)]

    def _packed(self, tokens: Tokens) -> tuple[Tokens, Int[Tensor, "b n"] | None]:
        """The real tokens first, in whole groups, and each token's new index."""
        check_tokens(tokens, self.embed_dim)
        x, mask, indices = tokens.features, tokens.mask, None
        if mask is not None:
            order = real_first(mask)
            x, mask, indices = reordered(x, order), mask.gather(1, order), order.argsort(dim=1)
        missing = self._missing(x.shape[1])
        if is_exporting() or missing:
            x, mask = F.pad(x, (0, 0, 0, missing)), F.pad(explicit_mask(mask, x), (0, missing))
        return Tokens(x, mask), indices

    def _missing(self, length: int) -> int:
        size = self.group_size
        if is_exporting():
            # One rule for every length. With "token" an empty group follows, so that there is always an earlier one.
            return ((length + size - 1) // size + int(self.causal == "token")) * size - length
        return -length % size if length > size else int(length == 0)  # A lone group may have any size but 0.

    def start(self, tokens: Tokens) -> tuple[Tensor, Tokens]:
        latents, tokens = super().start(tokens)
        assert latents is not None
        return latents.repeat(1, (tokens.features.shape[1] + self.group_size - 1) // self.group_size, 1), tokens

    def _last_group(self, latents: Tensor, mask: Tensor | None) -> Float[Tensor, "b k d"]:
        if mask is None:
            return latents[:, -self.num_latents :]
        last = (mask.sum(1, keepdim=True) - 1).clamp(min=0) // self.group_size
        return reordered(latents, last * self.num_latents + torch.arange(self.num_latents, device=mask.device))


def _unpacked(x: Tensor, tokens: Tokens, indices: Tensor | None) -> Tensor:
    return x[:, : tokens.features.shape[1]] if indices is None else reordered(x, indices)
