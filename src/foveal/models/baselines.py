"""The trunks that BiXT is measured against. They are built from the same sublayers, and run on the same kernels."""

from dataclasses import replace
from typing import Literal

from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.trunk import Trunk, drop_path_rates
from foveal.nn.sublayers import CrossAttention, FeedForward, LocalRefinement, SelfAttention, Sizes
from foveal.types import Tokens


class PerceiverBlock(nn.Module):
    def __init__(self, sizes: Sizes, self_depth: int, shared: "PerceiverBlock | None") -> None:
        super().__init__()
        self.cross: CrossAttention = CrossAttention(sizes) if shared is None else shared.cross
        self.cross_ffn: FeedForward = FeedForward(sizes) if shared is None else shared.cross_ffn
        self.process = nn.Sequential(*(step(sizes) for _ in range(self_depth) for step in (SelfAttention, FeedForward)))

    def forward(self, latents: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor]:
        return self.process(self.cross_ffn(self.cross(latents, tokens.features, tokens.mask))), tokens.features

    def attention_map(self, latents: Tensor, tokens: Tokens) -> Float[Tensor, "b m n"]:
        return self.cross.attention_map(latents, tokens.features, tokens.mask)


class Perceiver(Trunk):
    """Iterative attention, after Jaegle et al. (2021): the latents read the original tokens again in every block.

    Args:
        self_depth: Latent self-attention layers after each cross-attention.
        share: Which blocks use one set of cross-attention weights.
    """

    def __init__(
        self,
        *,
        embed_dim: int = 192,
        depth: int = 8,
        num_heads: int = 6,
        num_latents: int = 64,
        latent_std: float = 0.02,
        self_depth: int = 6,
        share: Literal["none", "all", "after_first"] = "none",
        mlp_ratio: float = 4.0,
        init_values: float | None = None,
        drop_path_rate: float = 0.0,
    ) -> None:
        sizes = Sizes(embed_dim, num_heads, mlp_ratio, init_values)
        owner = {"none": depth, "all": 0, "after_first": 1}[share]
        blocks: list[PerceiverBlock] = []
        for index, rate in enumerate(drop_path_rates(drop_path_rate, depth)):
            shared = blocks[owner] if index > owner else None
            blocks.append(PerceiverBlock(replace(sizes, drop_path=rate), self_depth, shared))
        super().__init__(blocks, embed_dim=embed_dim, num_latents=num_latents, latent_std=latent_std)


class TransformerBlock(nn.Module):
    def __init__(self, sizes: Sizes, *, refine: bool) -> None:
        super().__init__()
        self.attn, self.ffn = SelfAttention(sizes), FeedForward(sizes)
        self.refine = LocalRefinement(sizes) if refine else None

    def forward(self, latents: None, tokens: Tokens) -> tuple[None, Tensor]:
        features = self.ffn(self.attn(tokens.features, tokens.mask))
        return latents, features if self.refine is None else self.refine(tokens._replace(features=features))

    def attention_map(self, latents: None, tokens: Tokens) -> Float[Tensor, "b 1 n"]:
        return self.attn.attention_map(tokens.features, tokens.mask)


class Transformer(Trunk):
    """Every token attends to every token. `refine` is as in BiXT, and likewise skips the last layer."""

    def __init__(
        self,
        *,
        embed_dim: int = 192,
        depth: int = 12,
        num_heads: int = 6,
        mlp_ratio: float = 4.0,
        init_values: float | None = None,
        drop_path_rate: float = 0.0,
        refine: bool = False,
    ) -> None:
        sizes = Sizes(embed_dim, num_heads, mlp_ratio, init_values)
        blocks = [
            TransformerBlock(replace(sizes, drop_path=rate), refine=refine and index < depth - 1)
            for index, rate in enumerate(drop_path_rates(drop_path_rate, depth))
        ]
        super().__init__(blocks, embed_dim=embed_dim, num_latents=None)
