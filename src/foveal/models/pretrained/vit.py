"""The fast path: one plain ViT, into which any backbone is copied that computes the same."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import lru_cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.image_tokens import check_images
from foveal.models.pretrained.fingerprints import digest
from foveal.models.pretrained.layers import current
from foveal.nn.frozen import FrozenMLP
from foveal.nn.heads import attend, check_heads, join_heads, split_heads
from foveal.nn.inputs import check_type
from foveal.nn.options import check_sizes
from foveal.nn.packing import Packing, complete, current_packing
from foveal.ops import packed
from foveal.ops.exported import statically_equal
from foveal.ops.packed import reference

Activation = Literal["gelu", "gelu_tanh", "quick_gelu", "swiglu"]
# A backbone's own pooled feature: the class token; the patches' mean, with the last norm after it or before it; the
# mean of the class and distillation tokens; BERT's dense layer on the class token; or SigLIP's attention to all tokens.
Pooler = Literal["cls", "mean_then_norm", "norm_then_mean", "distilled", "dense", "attention"]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    **reference.ACTIVATIONS,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}
_KEPT_GRIDS = 4  # Sizes of image whose positions are kept under a packing.


@dataclass(frozen=True)
class Architecture:
    """The defaults are dinov2-small's."""

    embed_dim: int = 384
    depth: int = 12
    num_heads: int = 6
    hidden_dim: int = 1536
    patch_size: int = 14
    in_chans: int = 3
    grid: tuple[int, int] = (37, 37)  # Of the stored position embeddings.
    antialias: bool = False  # When they are resized.
    class_token: bool = True
    num_prefix: int = 1  # The class token, then any registers or distillation token.
    pre_norm: bool = False
    layer_scale: bool = True
    activation: Activation = "gelu"
    eps: float = 1e-6
    pooler: Pooler = "cls"
    late_norm: bool = False  # The last norm follows the pooling, and the tokens come without it.

    def __post_init__(self) -> None:
        check_sizes(asdict(self))


class Block(nn.Module):
    """A pre-norm Transformer block that updates only the tokens it is asked for."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        dim, self.num_heads, self.activation = shape.embed_dim, shape.num_heads, shape.activation
        self.norm1, self.norm2 = nn.LayerNorm(dim, shape.eps), nn.LayerNorm(dim, shape.eps)
        self.query, self.key_value, self.proj = nn.Linear(dim, dim), nn.Linear(dim, 2 * dim), nn.Linear(dim, dim)
        self.fc1 = nn.Linear(dim, shape.hidden_dim * (2 if shape.activation == "swiglu" else 1))
        self.fc2 = nn.Linear(shape.hidden_dim, dim)
        self.scale1, self.scale2 = (nn.Parameter(torch.ones(dim)) if shape.layer_scale else None for _ in range(2))
        self._fused = {name: FrozenMLP() for name in ("query", "key_value", "proj", "mlp", "fc1", "fc2")}

    def forward(
        self,
        x: Float[Tensor, "b m d"],
        context: Float[Tensor, "b n d"],
        temperature: Tensor | None = None,
        bias: Float[Tensor, "1 n"] | None = None,
    ) -> Float[Tensor, "b m d"]:
        """`context` is the whole sequence, `x` the tokens in it whose outputs are wanted, and `bias` adds to scores."""
        packing = current_packing(x) if temperature is None and bias is None else None
        if packing and (layers := self._packed(packing)):
            return packed.block(layers, self.num_heads, x, context)[0]
        queries, keys, values = self._heads(x, context, temperature)
        # Our kernel computes in float32, so torch's own is the better one for narrower types.
        if queries.dtype == torch.float32 and bias is None:
            update = attend(queries, keys, values)
        else:
            update = F.scaled_dot_product_attention(queries, keys, values, None if bias is None else bias.to(queries))
        x = self._fused["proj"](join_heads(update), current(self.proj), scale=self.scale1, residual=x)
        fc1, fc2 = current(self.fc1), current(self.fc2)
        if self.activation == "gelu":
            return self._fused["mlp"](x, fc1, norm=self.norm2, second=fc2, scale=self.scale2, residual=x)
        hidden = ACTIVATIONS[self.activation](self._fused["fc1"](x, fc1, norm=self.norm2))
        return self._fused["fc2"](hidden, fc2, scale=self.scale2, residual=x)

    def attention_map(
        self, x: Tensor, context: Tensor, temperature: Tensor | None, bias: Tensor | None
    ) -> Float[Tensor, "b m n"]:
        """Averaged over heads."""
        queries, keys, _ = self._heads(x, context, temperature)
        return (queries @ keys.mT * queries.shape[3] ** -0.5 + (0 if bias is None else bias)).softmax(3).mean(1)

    def _packed(self, packing: Packing) -> list[packed.Layer] | None:
        if self.activation == "swiglu":
            return None
        mlp: Any = {"norm": self.norm2, "second": current(self.fc2), "activation": self.activation}
        return complete(
            packing.layer(current(self.query), norm=self.norm1),
            packing.layer(current(self.proj), scale=self.scale1),
            packing.layer(current(self.fc1), scale=self.scale2, **mlp),
            packing.layer(current(self.key_value), norm=self.norm1),
        )

    def _heads(self, x: Tensor, context: Tensor, temperature: Tensor | None) -> tuple[Tensor, ...]:
        queries = self._fused["query"](x, current(self.query), norm=self.norm1)
        keys_values = self._fused["key_value"](context, current(self.key_value), norm=self.norm1)
        queries = queries if temperature is None else queries / temperature
        return *split_heads(queries, 1, self.num_heads), *split_heads(keys_values, 2, self.num_heads)


class AttentionPool(nn.Module):
    """One learned query reads the tokens, and an MLP adds to what it found."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        dim, self.num_heads, self.activation = shape.embed_dim, shape.num_heads, shape.activation
        self.latent, self.qkv = nn.Parameter(torch.zeros(1, 1, dim)), nn.Linear(dim, 3 * dim)
        self.proj, self.norm = nn.Linear(dim, dim), nn.LayerNorm(dim, shape.eps)
        self.fc1, self.fc2 = nn.Linear(dim, shape.hidden_dim), nn.Linear(shape.hidden_dim, dim)

    def forward(self, tokens: Float[Tensor, "b n d"]) -> Float[Tensor, "b d"]:
        """With one query, the key and value projections can go round the tokens. The keys' bias cancels."""
        weights, biases = (x.unflatten(0, (3, self.num_heads, -1)) for x in (self.qkv.weight, self.qkv.bias))
        query = (weights[0] * self.latent).sum(2) + biases[0]
        direction = (query[..., None] * weights[1]).sum(1) * query.shape[1] ** -0.5
        read = (direction @ tokens.mT).softmax(2) @ tokens
        x = self.proj((torch.einsum("bhd,hwd->bhw", read, weights[2]) + biases[2]).flatten(1))
        return x + self.fc2(ACTIVATIONS[self.activation](self.fc1(self.norm(x))))


class ViT(nn.Module):
    """The weights and the embedding step. `PretrainedTrunk` runs the blocks."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        check_heads(shape.embed_dim, shape.num_heads)
        self.shape, dim = shape, shape.embed_dim
        self.patch_embed = nn.Linear(shape.in_chans * shape.patch_size**2, dim)
        self.prefix, self.prefix_positions = (nn.Parameter(torch.zeros(shape.num_prefix, dim)) for _ in range(2))
        self.positions = nn.Parameter(torch.zeros(*shape.grid, dim))
        self.norm_pre = nn.LayerNorm(dim, shape.eps) if shape.pre_norm else nn.Identity()
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.depth))
        self.norm = nn.LayerNorm(dim, shape.eps)
        if shape.pooler in ("dense", "attention"):
            self.pooler = nn.Linear(dim, dim) if shape.pooler == "dense" else AttentionPool(shape)

    def grid_of(self, images: Tensor) -> tuple[int, int]:
        """As in the backbones' own convolution, pixels beyond the last whole patch are left out."""
        side = self.shape.patch_size
        check_images(images, self.shape.in_chans, min_side=side)
        return images.shape[2] // side, images.shape[3] // side

    def embed(self, images: Float[Tensor, "b c h w"], positions: Tensor | None = None) -> Float[Tensor, "b tokens d"]:
        """The prefix, then every patch, row by row. MAE's masking and shuffling have no place here.

        `positions` (..., rows, columns, d) replace the stored ones, which are otherwise resized to the grid.
        """
        grid, side = self.grid_of(images), self.shape.patch_size
        whole = images.narrow(2, 0, grid[0] * side).narrow(3, 0, grid[1] * side)
        patches = whole.unflatten(3, (grid[1], side)).unflatten(2, (grid[0], side)).permute(0, 2, 4, 1, 3, 5).flatten(3)
        packing = current_packing(images)
        if positions is None and packing:
            resized = packing.kept(self, lambda: lru_cache(_KEPT_GRIDS)(self._positions), self.positions)
            positions = resized(grid)
        elif positions is None:
            positions = self._positions(grid)
        prefix = (self.prefix + self.prefix_positions).expand(images.shape[0], -1, -1)
        check_type("images", patches := patches.to(positions.dtype), self.patch_embed)
        layer = packing and packing.embedding(self.patch_embed)
        patches = (packed.mlp(layer, patches) if layer else self.patch_embed(patches)) + positions
        return self.norm_pre(torch.cat([prefix, patches.flatten(1, 2)], 1))

    def _positions(self, grid: tuple[int, int]) -> Float[Tensor, "rows columns d"]:
        if statically_equal(grid, self.shape.grid):
            return self.positions
        planes = self.positions.permute(2, 0, 1)[None].to(torch.promote_types(self.positions.dtype, torch.float32))
        planes = F.interpolate(planes, grid, mode="bicubic", antialias=self.shape.antialias)
        return planes[0].permute(1, 2, 0).to(self.positions.dtype)

    def pool(self, tokens: Float[Tensor, "b tokens d"]) -> Float[Tensor, "b d"]:
        """The poolers that are no plain read-out, of the tokens after the last norm."""
        if self.shape.pooler == "attention":
            return self.pooler(tokens)
        return self.pooler(tokens[:, 0]).tanh() if self.shape.pooler == "dense" else tokens[:, :2].mean(1)

    def fingerprint(self) -> str:
        """Of the architecture, and of the weights. Folders that do not state the pooling keep their fingerprints."""
        unstated = ("pooler", "cls"), ("late_norm", False)
        return digest(self.state_dict(), repr(sorted(x for x in asdict(self.shape).items() if x not in unstated)))
