"""BiXT (Hiller, Ehinger and Drummond, 2024), and the sequential baseline that differs from it in one sublayer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.trunk import Trunk, drop_path_rates
from foveal.nn.bidirectional import BiCrossAttention
from foveal.nn.fused import project
from foveal.nn.heads import attend, join_heads, split_heads
from foveal.nn.init import linear
from foveal.nn.packing import Packing, complete, current_packing
from foveal.nn.stock import is_stock
from foveal.nn.sublayers import (
    CrossAttention,
    FeedForward,
    LocalRefinement,
    Residual,
    SelfAttention,
    Sizes,
    add_projected,
    can_chunk,
    mean_weights,
    packed_update,
)
from foveal.ops import packed
from foveal.ops.bidirectional import bidirectional_attention
from foveal.ops.bidirectional.chunks import attend_in_chunks
from foveal.types import Tokens

_MOST_TOKENS = 2**14  # For a block in one call. More go a chunk at a time, which takes a third of the memory.


class BidirectionalExchange(nn.Module):
    """Both sides are updated at once, and then the tokens pass their FFN."""

    attention: type[BiCrossAttention] = BiCrossAttention

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm_latents, self.norm_tokens = sizes.norm(), sizes.norm()
        self.attn = self.attention(sizes.dim, sizes.num_heads)
        self.residual, self.residual_tokens = Residual(sizes), Residual(sizes)
        self.token_ffn = FeedForward(sizes)

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        if not self._fuses():
            return self._added(latents, tokens, *self.attn(self.norm_latents(latents), self.norm_tokens(tokens), mask))

        # The same, with the norms and the residuals fused into the projections.
        r_latents, v_latents = self._split_latents(latents)
        if can_chunk(self, tokens):
            to_latents, tokens = attend_in_chunks(
                r_latents, v_latents, tokens, mask, project=self._split_tokens, finish=self._finish_tokens
            )
        else:
            r_tokens, v_tokens = self._split_tokens(tokens)
            to_latents, to_tokens = bidirectional_attention(r_latents, v_latents, r_tokens, v_tokens, mask)
            tokens = self._finish_tokens(tokens, to_tokens)
        return add_projected(self.residual, latents, join_heads(to_latents), self.attn.proj_latents), tokens

    def attention_map(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> Float[Tensor, "b m n"]:
        return mean_weights(self._split_latents(latents)[0], self._split_tokens(tokens)[0], mask)

    def packed(self, packing: Packing, mlp: FeedForward) -> list[packed.Layer | None]:
        """With the latents' MLP, as `ops.packed.block` takes them."""
        if not (self._fuses() and is_stock(self.token_ffn, FeedForward)):
            return [None]
        return [
            packing.layer(self.attn.rv_latents, norm=self.norm_latents),
            packed_update(packing, self.residual, self.attn.proj_latents),
            mlp.packed(packing),
            packing.layer(self.attn.rv_tokens, norm=self.norm_tokens),
            packed_update(packing, self.residual_tokens, self.attn.proj_tokens),
            self.token_ffn.packed(packing),
        ]

    def _fuses(self) -> bool:
        """Whether the fused path may bypass `attn.forward`."""
        if not is_stock(self.attn, self.attention):
            return False
        drops = self.attn.attn_drop, self.attn.proj_drop
        return all(is_stock(drop, nn.Dropout) and not (drop.training and drop.p) for drop in drops)

    def _added(self, latents: Tensor, tokens: Tensor, to_latents: Tensor, to_tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self.residual(latents, to_latents), self.token_ffn(self.residual_tokens(tokens, to_tokens))

    def _split_latents(self, latents: Tensor) -> tuple[Tensor, ...]:
        return split_heads(project(latents, self.attn.rv_latents, norm=self.norm_latents), 2, self.attn.num_heads)

    def _split_tokens(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return split_heads(project(tokens, self.attn.rv_tokens, norm=self.norm_tokens), 2, self.attn.num_heads)

    def _finish_tokens(self, tokens: Tensor, update: Tensor) -> Tensor:
        return self.token_ffn(add_projected(self.residual_tokens, tokens, join_heads(update), self.attn.proj_tokens))


class SequentialExchange(nn.Module):
    """Two ordinary cross-attentions: the latents read the tokens, then the tokens read the updated latents.

    The authors published no code for this. Both use the same two norms, which gives the paper's parameter counts.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.read = CrossAttention(sizes)
        self.q, self.kv = linear(sizes.dim, sizes.dim), linear(sizes.dim, 2 * sizes.dim)
        self.proj = linear(sizes.dim, sizes.dim)
        self.residual_tokens = Residual(sizes)
        self.token_ffn = FeedForward(sizes)

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        read = self.read
        latents = read(latents, tokens, mask)
        (queries,) = split_heads(project(tokens, self.q, norm=read.norm_tokens), 1, read.num_heads)
        keys, values = split_heads(project(latents, self.kv, norm=read.norm_latents), 2, read.num_heads)
        tokens = add_projected(self.residual_tokens, tokens, join_heads(attend(queries, keys, values)), self.proj)
        return latents, self.token_ffn(tokens)

    def attention_map(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> Float[Tensor, "b m n"]:
        return self.read.attention_map(latents, tokens, mask)


class Block(nn.Module):
    """One layer. With no `exchange` it is one-sided: the tokens are read and stay as they are."""

    def __init__(
        self, sizes: Sizes, latent_sizes: Sizes, exchange: Callable[[Sizes], nn.Module] | None, *, refine: bool
    ) -> None:
        super().__init__()
        self.two_sided = exchange is not None
        self.cross = (exchange or CrossAttention)(sizes)
        self.cross_ffn = FeedForward(sizes)
        self.self_attn, self.self_ffn = SelfAttention(latent_sizes), FeedForward(latent_sizes)
        self.refine = LocalRefinement(sizes) if refine and self.two_sided else None

    def forward(self, latents: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        latents, features = self._attend(latents, tokens.features, tokens.mask)
        if self.refine is not None:
            features = self.refine(tokens._replace(features=features))
        return latents, features

    def _attend(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        packing = current_packing(tokens)
        if (
            packing
            and tokens.shape[1] <= _MOST_TOKENS
            and (layers := packing.kept(self, lambda: self._packed(packing)))
        ):
            latents, tokens = packed.block(layers[:-4], self.self_attn.num_heads, latents, tokens, mask)
            return packed.block(layers[-4:], self.self_attn.num_heads, latents, latents)[0], tokens
        if self.two_sided:
            latents, tokens = self.cross(latents, tokens, mask)
        else:
            latents = self.cross(latents, tokens, mask)
        return self.self_ffn(self.self_attn(self.cross_ffn(latents))), tokens

    def _packed(self, packing: Packing) -> list[packed.Layer] | None:
        cross: Any = self.cross
        kinds = BidirectionalExchange if self.two_sided else CrossAttention, FeedForward, SelfAttention, FeedForward
        if not all(map(is_stock, (cross, self.cross_ffn, self.self_attn, self.self_ffn), kinds)):
            return None
        if getattr(cross, "attn", cross).num_heads != self.self_attn.num_heads:
            return None
        return complete(*cross.packed(packing, self.cross_ffn), *self.self_attn.packed(packing, self.self_ffn))

    def freeze_latents(self) -> None:
        """Freeze the latent side of a last layer whose latents are unused, or DDP would wait for its gradients."""
        cross = self.cross
        own = [cross.attn.proj_latents, cross.residual] if isinstance(cross, BidirectionalExchange) else []
        for part in (self.cross_ffn, self.self_attn, self.self_ffn, *own):
            part.requires_grad_(False)

    def attention_map(self, latents: Tensor, tokens: Tokens) -> Float[Tensor, "b m n"]:
        return self.cross.attention_map(latents, tokens.features, tokens.mask)  # type: ignore[operator]


class BiXT(Trunk):
    """A few latents and many tokens refine each other in every layer, at a cost linear in the tokens.

    Args:
        latent_std: Standard deviation of the initial latents.
        init_values: Initial value of the layer scale; None for no layer scale.
        drop_path_rate: The rate in the last layer's cross-attention and its FFNs.
        latent_drop_path_rate: The rate in its latent self-attention and that FFN; `drop_path_rate` by default.
        refine: End each two-sided layer with local convolutions over the token grid.
        dense: Update the tokens in the last layer too, for heads that read them.
    """

    exchange: Callable[[Sizes], nn.Module] = BidirectionalExchange

    def __init__(
        self,
        *,
        embed_dim: int = 192,
        depth: int = 12,
        num_heads: int = 6,
        num_latents: int = 64,
        latent_std: float = 0.02,
        mlp_ratio: float = 4.0,
        init_values: float | None = None,
        drop_path_rate: float = 0.0,
        latent_drop_path_rate: float | None = None,
        refine: bool = False,
        dense: bool = False,
    ) -> None:
        sizes = Sizes(embed_dim, num_heads, mlp_ratio, init_values)
        rates = drop_path_rates(drop_path_rate, depth)
        latent_rates = rates if latent_drop_path_rate is None else drop_path_rates(latent_drop_path_rate, depth)
        blocks = [
            Block(
                replace(sizes, drop_path=rates[index]),
                replace(sizes, drop_path=latent_rates[index]),
                type(self).exchange if dense or index < depth - 1 else None,
                refine=refine,
            )
            for index in range(depth)
        ]
        super().__init__(blocks, embed_dim=embed_dim, num_latents=num_latents, latent_std=latent_std)


class SequentialCrossAttention(BiXT):
    """BiXT with two cross-attentions, one after the other, in place of the bi-directional one."""

    exchange = SequentialExchange
