"""Bi-directional cross-attention (Hiller, Ehinger and Drummond, 2024)."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.fused import project
from foveal.nn.heads import check_heads, join_heads, split_heads
from foveal.nn.init import linear
from foveal.nn.inputs import check_sequence
from foveal.nn.options import checks_options
from foveal.nn.padding import zero_padding
from foveal.nn.stock import is_stock
from foveal.ops.bidirectional import bidirectional_attention, reference
from foveal.ops.bidirectional.reference import Exchange


class BiCrossAttention(nn.Module):
    """Latents and tokens attend to each other through one similarity matrix. There is no norm and no residual.

    Args:
        dim: Width of the latents.
        num_heads: Must divide `attn_dim`.
        token_dim: Width of the tokens; `dim` by default.
        attn_dim: Width of all heads together; `dim` by default.
        attn_drop: Dropout on both attention matrices. In training it needs them stored, so the kernel is not used.
        proj_drop: Dropout on both results.
    """

    @checks_options
    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        token_dim: int | None = None,
        attn_dim: int | None = None,
        attn_drop: float = 0.0,
        proj_drop: float = 0.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.token_dim, self.num_heads = dim, dim if token_dim is None else token_dim, num_heads
        attn_dim = dim if attn_dim is None else attn_dim
        check_heads(attn_dim, num_heads)
        self.rv_latents = linear(dim, 2 * attn_dim, device=device, dtype=dtype)
        self.rv_tokens = linear(self.token_dim, 2 * attn_dim, device=device, dtype=dtype)
        self.proj_latents = linear(attn_dim, dim, device=device, dtype=dtype)
        self.proj_tokens = linear(attn_dim, self.token_dim, device=device, dtype=dtype)
        self.attn_drop, self.proj_drop = nn.Dropout(attn_drop), nn.Dropout(proj_drop)

    def forward(
        self,
        latents: Float[Tensor, "b m dim"],
        tokens: Float[Tensor, "b n token_dim"],
        mask: Bool[Tensor, "b n"] | None = None,
    ) -> Exchange:
        """Return both updates, shaped like the inputs. `mask` is true for a real token; padding gets zeros."""
        r_latents, v_latents, r_tokens, v_tokens = self._split(latents, tokens, mask)
        if not is_stock(self.attn_drop, nn.Dropout) or (self.attn_drop.training and self.attn_drop.p):
            weights = _weights(r_latents, r_tokens, mask)
            update = Exchange(self.attn_drop(weights.latents) @ v_tokens, self.attn_drop(weights.tokens) @ v_latents)
        else:
            update = bidirectional_attention(r_latents, v_latents, r_tokens, v_tokens, mask)
        to_latents = project(join_heads(update.latents), self.proj_latents)
        to_tokens = zero_padding(project(join_heads(update.tokens), self.proj_tokens), mask)
        return Exchange(self.proj_drop(to_latents), self.proj_drop(to_tokens))

    def attention_maps(
        self,
        latents: Float[Tensor, "b m dim"],
        tokens: Float[Tensor, "b n token_dim"],
        mask: Bool[Tensor, "b n"] | None = None,
    ) -> Exchange:
        """Each latent's weights over the tokens (b, h, m, n), and each token's over the latents (b, h, n, m)."""
        r_latents, _, r_tokens, _ = self._split(latents, tokens, mask)
        return _weights(r_latents, r_tokens, mask)

    def _split(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        check_sequence("latents", latents, self.dim, self.rv_latents)
        check_sequence("tokens", tokens, self.token_dim, self.rv_tokens, mask)
        if latents.shape[0] != tokens.shape[0]:
            raise ConfigError(
                f"latents and tokens must have one batch; got {len(latents)} and {len(tokens)}. For learned latents, "
                "use latents.expand(len(tokens), -1, -1)."
            )
        rv_latents, rv_tokens = project(latents, self.rv_latents), project(zero_padding(tokens, mask), self.rv_tokens)
        return *split_heads(rv_latents, 2, self.num_heads), *split_heads(rv_tokens, 2, self.num_heads)


def _weights(r_latents: Tensor, r_tokens: Tensor, mask: Tensor | None) -> Exchange:
    scores = reference.similarity(r_latents, r_tokens, mask)
    return Exchange(reference.over_tokens(scores, mask), reference.over_latents(scores, mask))
