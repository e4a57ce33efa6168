"""The pre-norm residual sublayers that trunks are made of. Each returns its input plus an update."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.fused import project
from foveal.nn.heads import attend, check_heads, join_heads, split_heads
from foveal.nn.init import convolution, linear
from foveal.nn.packing import Packing, current_packing
from foveal.nn.padding import zero_padding
from foveal.nn.stock import is_all_stock, is_stock, stock_parameters
from foveal.ops.bidirectional import reference
from foveal.ops.bidirectional.chunks import attend_in_chunks, worth_chunking
from foveal.ops.packed import Layer, refine
from foveal.parallel import rows
from foveal.types import Tokens


@dataclass(frozen=True)
class Sizes:
    """The hyperparameters that the sublayers of one block share."""

    dim: int
    num_heads: int
    mlp_ratio: float = 4.0
    init_values: float | None = None  # Initial value of the layer scale; None for no layer scale.
    drop_path: float = 0.0

    def __post_init__(self) -> None:
        check_heads(self.dim, self.num_heads)

    @property
    def hidden(self) -> int:
        return max(1, round(self.dim * self.mlp_ratio))

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.dim, eps=1e-6)


def can_chunk(sublayer: nn.Module, tokens: Tensor) -> bool:
    """Hooks expect one call with all the tokens, and drop path one draw for each sample."""
    return not sublayer.training and worth_chunking(tokens) and is_all_stock(sublayer)


def mean_weights(queries: Tensor, keys: Tensor, mask: Tensor | None) -> Float[Tensor, "b m n"]:
    """Attention weights, averaged over the heads."""
    return reference.over_tokens(reference.similarity(queries, keys, mask), mask).mean(1)


class Residual(nn.Module):
    """x + DropPath(gamma * update)."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.drop_path = sizes.drop_path
        self.gamma = None if sizes.init_values is None else nn.Parameter(torch.ones(sizes.dim) * sizes.init_values)

    def forward(self, x: Tensor, update: Tensor) -> Tensor:
        factor: Tensor | None = self.gamma
        if self.training and self.drop_path:
            kept = (rows.rand(x.shape[0], 1, 1, device=x.device) >= self.drop_path).to(x.dtype) / (1 - self.drop_path)
            factor = kept if factor is None else kept * factor
        return x + update if factor is None else x.addcmul(update, factor)


def add_projected(residual: nn.Module, x: Tensor, y: Tensor, first: nn.Module, **more: nn.Module) -> Tensor:
    """`residual(x, project(y, first, ...))`, inside the kernel when that is a plain sum."""
    if is_stock(residual, Residual) and residual.gamma is None and not (residual.training and residual.drop_path):
        return project(y, first, residual=x, **more)
    return residual(x, project(y, first, residual=None, **more))


def packed_update(packing: Packing, residual: Any, first: nn.Module, **more: Any) -> Layer | None:
    """The layer whose result `residual` would add."""
    if not is_stock(residual, Residual) or (residual.training and residual.drop_path):
        return None
    return packing.layer(first, scale=residual.gamma, **more)


class FeedForward(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm, hidden = sizes.norm(), sizes.hidden
        self.fc1, self.fc2 = linear(sizes.dim, hidden, bias_std=1e-6), linear(hidden, sizes.dim, bias_std=1e-6)
        self.residual = Residual(sizes)

    def forward(self, x: Float[Tensor, "b n d"]) -> Float[Tensor, "b n d"]:
        return add_projected(self.residual, x, x, self.fc1, norm=self.norm, second=self.fc2)

    def packed(self, packing: Packing) -> Layer | None:
        return packed_update(packing, self.residual, self.fc1, norm=self.norm, second=self.fc2)


class GatedFeedForward(nn.Module):
    """ReTreever's GEGLU. Its elementwise product lets a prediction be a slope times a distance."""

    def __init__(self, dim: int, hidden: int) -> None:
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.LayerNorm(dim, eps=1e-6), linear(dim, 2 * hidden), linear(hidden, dim)

    def forward(self, x: Tensor) -> Tensor:
        values, gates = project(x, self.fc1, norm=self.norm).chunk(2, -1)
        return project(values * F.gelu(gates), self.fc2, residual=x)


class SelfAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.dim, self.num_heads = sizes.dim, sizes.num_heads
        self.norm = sizes.norm()
        self.qkv, self.proj = linear(sizes.dim, 3 * sizes.dim), linear(sizes.dim, sizes.dim)
        self.residual = Residual(sizes)

    def forward(self, x: Float[Tensor, "b n d"], mask: Bool[Tensor, "b n"] | None = None) -> Float[Tensor, "b n d"]:
        q, k, v = self._split(x)
        return add_projected(self.residual, x, join_heads(attend(q, k, v, mask)), self.proj)

    def packed(self, packing: Packing, mlp: FeedForward) -> list[Layer | None]:
        """With the MLP that follows, as `ops.packed.block` takes them."""
        dim = self.dim
        q, kv = (packing.layer(self.qkv, norm=self.norm, outputs=x) for x in (range(dim), range(dim, 3 * dim)))
        return [q, packed_update(packing, self.residual, self.proj), mlp.packed(packing), kv]

    def attention_map(self, x: Tensor, mask: Tensor | None) -> Float[Tensor, "b 1 n"]:
        """The attention that each token receives, averaged over the real tokens."""
        q, k, _ = self._split(x)
        real = x.new_ones(x.shape[:2]) if mask is None else mask.to(x.dtype)
        query_weights = (real / real.sum(1, keepdim=True).clamp(min=1))[:, None]
        parts = zip(query_weights.split(256, 2), q.split(256, 2), strict=True)
        return torch.stack([weights @ mean_weights(queries, k, mask) for weights, queries in parts]).sum(0)

    def _split(self, x: Tensor) -> tuple[Tensor, ...]:
        return split_heads(project(x, self.qkv, norm=self.norm), 3, self.num_heads)


class CrossAttention(nn.Module):
    """The latents read the tokens."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.num_heads = sizes.num_heads
        self.norm_latents, self.norm_tokens = sizes.norm(), sizes.norm()
        self.q, self.kv = linear(sizes.dim, sizes.dim), linear(sizes.dim, 2 * sizes.dim)
        self.proj = linear(sizes.dim, sizes.dim)
        self.residual = Residual(sizes)

    def forward(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> Float[Tensor, "b m d"]:
        queries = self._queries(latents)
        if can_chunk(self, tokens):
            update, _ = attend_in_chunks(queries, None, tokens, mask, project=self._keys_values)
        else:
            keys, values = self._keys_values(tokens)
            update = attend(queries, keys, values, mask)
        return add_projected(self.residual, latents, join_heads(update), self.proj)

    def packed(self, packing: Packing, mlp: FeedForward) -> list[Layer | None]:
        q, kv = packing.layer(self.q, norm=self.norm_latents), packing.layer(self.kv, norm=self.norm_tokens)
        return [q, packed_update(packing, self.residual, self.proj), mlp.packed(packing), kv]

    def attention_map(self, latents: Tensor, tokens: Tensor, mask: Tensor | None) -> Float[Tensor, "b m n"]:
        return mean_weights(self._queries(latents), self._keys_values(tokens)[0], mask)

    def _queries(self, latents: Tensor) -> Tensor:
        return split_heads(project(latents, self.q, norm=self.norm_latents), 1, self.num_heads)[0]

    def _keys_values(self, tokens: Tensor) -> tuple[Tensor, ...]:
        return split_heads(project(tokens, self.kv, norm=self.norm_tokens), 2, self.num_heads)


class LocalRefinement(nn.Module):
    """Local patch interaction, from XCiT: two depthwise 3×3 convolutions over the grid.

    BiXT's paper does not give its wiring. We make it a pre-norm residual sublayer like the others.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.norm, self.inner_norm = sizes.norm(), nn.LayerNorm(sizes.dim, eps=1e-5)
        self.conv1, self.conv2 = (convolution(sizes.dim, sizes.dim, 3, padding=1, groups=sizes.dim) for _ in range(2))
        self.residual = Residual(sizes)

    def forward(self, tokens: Tokens) -> Float[Tensor, "b n d"]:
        x, grid = tokens.features, tokens.grid
        if grid is None:
            raise ConfigError("Token refinement needs tokens on a grid. Set Tokens.grid, or build with refine=False.")
        packing = current_packing(x) if tokens.mask is None else None
        if packing and (weights := packing.kept(self, self._stacked, self)) is not None:
            return refine(x.unflatten(1, grid), weights, (self.norm.eps, self.inner_norm.eps)).flatten(1, 2)

        def convolve(conv: nn.Module, y: Tensor) -> Tensor:
            # Masked tokens count as the zeros beyond the grid's edge do.
            feature_map = zero_padding(y, tokens.mask).unflatten(1, grid).permute(0, 3, 1, 2)
            return conv(feature_map).permute(0, 2, 3, 1).flatten(1, 2)

        hidden = self.inner_norm(F.gelu(convolve(self.conv1, self.norm(x))))
        return self.residual(x, convolve(self.conv2, hidden))

    def _stacked(self) -> Float[Tensor, "2 12 d"] | None:
        """None unless the kernel computes what the modules would."""
        residual, stages = self.residual, []
        if not is_stock(residual, Residual) or (residual.training and residual.drop_path):
            return None
        for norm, conv, gamma in ((self.norm, self.conv1, None), (self.inner_norm, self.conv2, residual.gamma)):
            own: Any = stock_parameters(norm, nn.LayerNorm), stock_parameters(conv, nn.Conv2d)
            if not all(own) or own[1][0].shape[1:] != (1, 3, 3) or own[1][0].dtype != torch.float32:
                return None
            if (conv.padding, conv.dilation, conv.stride, conv.padding_mode) != ((1, 1),) * 3 + ("zeros",):
                return None
            taps = torch.cat([own[1][1][None], own[1][0].flatten(1).T])
            stages.append(torch.cat([torch.stack(own[0]), taps if gamma is None else taps * gamma]))
        return torch.stack(stages)
