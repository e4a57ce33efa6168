"""The sublayers of causal BiXT that look back along the sequence. Rows are ordered by group, all of one size."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.nn.heads import join_heads
from foveal.nn.init import lecun_init
from foveal.nn.sublayers import Residual, SelfAttention, Sizes, add_projected
from foveal.ops.backend import maybe_checkpoint, upcast
from foveal.ops.exported import is_exporting

_CHUNK_ROWS = 1024  # Queries per chunk. A chunk's mask is this many rows by all the keys so far.
_TAPS = 3


def rotated(x: Float[Tensor, "b h n d"], groups: int) -> Float[Tensor, "b h n d"]:
    """Rotary positions that count groups. The dot product of two rows then depends on how many groups lie between them.

    Within a group the rotations cancel. Channel c pairs with c + d // 2, and an odd one out stays as it is.
    """
    wide, half = upcast(x).unflatten(2, (groups, -1)), x.shape[3] // 2
    frequencies = 10000 ** -(torch.arange(half, device=x.device, dtype=wide.dtype) / max(1, half))
    angles = torch.arange(groups, device=x.device, dtype=wide.dtype)[:, None, None] * frequencies
    cos, sin = angles.cos(), angles.sin()
    first, second, rest = wide.split([half, half, x.shape[3] % 2], -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos, rest], -1).flatten(2, 3).to(x.dtype)


def group_causal_attention(
    queries: Float[Tensor, "b h m d"], keys: Float[Tensor, "b h n d"], values: Float[Tensor, "b h n d"], groups: int
) -> Float[Tensor, "b h m d"]:
    """Each group of queries reads the keys of the same group and of those before it."""
    if not queries.numel():
        return queries
    queries_per_group, keys_per_group = queries.shape[2] // groups, keys.shape[2] // groups

    def attend(chunk: Tensor, first: int) -> Tensor:
        own = torch.arange(chunk.shape[2], device=chunk.device) // queries_per_group + first
        end = (first + chunk.shape[2] // queries_per_group) * keys_per_group
        visible = torch.arange(end, device=chunk.device) // keys_per_group <= own[:, None]
        return F.scaled_dot_product_attention(chunk, keys[:, :, :end], values[:, :, :end], visible)

    span = max(1, _CHUNK_ROWS // queries_per_group)
    if is_exporting() or groups <= span:  # A number of chunks would fix the length.
        return attend(queries, 0)
    # Recomputed, because the masks that the backward pass would keep add up to a quadratic size.
    chunks = queries.split(span * queries_per_group, 2)
    return torch.cat([maybe_checkpoint(attend, chunk, index * span) for index, chunk in enumerate(chunks)], 2)


class GroupCausalSelfAttention(SelfAttention):
    """Latents attend to those of their own group and of earlier ones."""

    def forward(self, x: Float[Tensor, "b m d"], groups: int) -> Float[Tensor, "b m d"]:  # type: ignore[override]
        q, k, v = self._split(x)
        update = group_causal_attention(rotated(q, groups), rotated(k, groups), v, groups)
        return add_projected(self.residual, x, join_heads(update), self.proj)


class CausalRefinement(nn.Module):
    """`LocalRefinement` along a sequence: a token reads itself and the four before it, whatever their group."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm, self.inner_norm = sizes.norm(), nn.LayerNorm(sizes.dim, eps=1e-5)
        # Two-dimensional, as only those take channels last without a copy.
        self.conv1, self.conv2 = (nn.Conv2d(sizes.dim, sizes.dim, (1, _TAPS), groups=sizes.dim) for _ in range(2))
        lecun_init(self.conv1)
        lecun_init(self.conv2)
        self.residual = Residual(sizes)

    def forward(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n d"]:
        def convolve(conv: nn.Module, y: Tensor) -> Tensor:
            row = F.pad(y, (0, 0, _TAPS - 1, 0))[:, None].permute(0, 3, 1, 2)
            return conv(row).permute(0, 2, 3, 1).flatten(1, 2)

        hidden = self.inner_norm(F.gelu(convolve(self.conv1, self.norm(x))))
        return self.residual(x, convolve(self.conv2, hidden))
