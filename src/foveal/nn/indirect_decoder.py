"""Layers of indirect attention, each of which updates the offsets for the next."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.fused import project
from foveal.nn.heads import join_heads, split_heads
from foveal.nn.indirect import BiasKind, IndirectAttention, pair_up
from foveal.nn.inputs import check_sequence, is_readable, require_tensor
from foveal.nn.options import checks_options
from foveal.ops.exported import sym_max


def sine_encoding(positions: Float[Tensor, "*batch axes"], width: int, longest: float = 10_000.0) -> Tensor:
    """For each axis, `width` sines and cosines with periods from 2π to 2π × `longest`."""
    angles = positions[..., None] * longest ** -torch.linspace(0, 1, -(-width // 2), device=positions.device)
    return torch.cat([angles.sin(), angles.cos()], -1)[..., :width].flatten(-2)


class SelfAttention(nn.Module):
    """Pre-norm self-attention. `position` is added to the queries and the keys, but not the values."""

    def __init__(self, dim: int, num_heads: int) -> None:
        super().__init__()
        self.num_heads, self.norm = num_heads, nn.LayerNorm(dim)
        self.query_key, self.value, self.proj = nn.Linear(dim, 2 * dim), nn.Linear(dim, dim), nn.Linear(dim, dim)

    def forward(self, z: Tensor, position: Tensor | float = 0.0, groups: list[int] | None = None) -> Tensor:
        """`groups` are the sizes of consecutive groups of queries. Attention stays within a group."""
        x = self.norm(z)
        heads = split_heads(self.query_key(x + position), 2, self.num_heads)
        heads += split_heads(self.value(x), 1, self.num_heads)
        parts = zip(*(part.split(groups or [z.shape[1]], 2) for part in heads), strict=True)
        return z + self.proj(join_heads(torch.cat([F.scaled_dot_product_attention(*part) for part in parts], 2)))


class _Layer(nn.Module):
    def __init__(self, attention: IndirectAttention, hidden: int, self_attention: bool) -> None:
        super().__init__()
        dim = attention._widths[0]
        self.among = SelfAttention(dim, attention.num_heads) if self_attention else nn.Identity()
        self.norm1, self.attention = nn.LayerNorm(dim), attention
        self.norm2, self.fc1, self.fc2 = nn.LayerNorm(dim), nn.Linear(dim, hidden), nn.Linear(hidden, dim)

    def forward(self, z: Tensor, *context: Tensor | None) -> tuple[Tensor, Tensor]:
        """The new queries, and what they read. `context` is the attention's other arguments."""
        z = self.among(z)
        z = z + (read := self.attention(self.norm1(z), *context))
        return project(z, self.fc1, norm=self.norm2, second=self.fc2, residual=z), read

    def attention_map(self, z: Tensor, *context: Any) -> Float[Tensor, "b h m n"]:
        return self.attention.attention_maps(self.norm1(self.among(z)), *context)


class IndirectDecoder(nn.Module):
    """Pre-norm layers that read a content sequence (the values) under the guidance of another (the keys).

    Args:
        dim: Width of both sequences and of the result.
        num_heads: Must divide `dim`.
        num_queries: Each is a learned vector, plus the content at its starting slot.
        depth: The number of layers.
        length: The most slots, each with a learned position. Default: any number, with sines as positions.
        update: How a layer's output moves the next one's offsets. "shift" moves each query's by one number; "row"
            predicts them all, and needs `length`; "static" leaves them.
        offset_bias: As for `IndirectAttention`. With "none" there are no offsets to update.
        bias_dim: As for `IndirectAttention`.
        bias_depth: As for `IndirectAttention`.
        content: Whether a query starts with the content at its starting slot.
        self_attention: Whether the queries also attend to one another.
        mlp_ratio: The hidden width of each layer's MLP, in units of `dim`.
    """

    @checks_options
    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        num_queries: int,
        depth: int = 6,
        length: int | None = None,
        update: Literal["shift", "row", "static"] = "shift",
        offset_bias: BiasKind = "mlp",
        bias_dim: int = 32,
        bias_depth: int = 1,
        content: bool = True,
        self_attention: bool = False,
        mlp_ratio: float = 2.0,
    ) -> None:
        super().__init__()
        if update == "row" and length is None:
            raise ConfigError('update="row" predicts an offset for each slot, so it needs length.')
        self.update, self.content = "static" if offset_bias == "none" else update, content
        self.queries = nn.Parameter(torch.randn(num_queries, dim))
        self.positions = None if length is None else nn.Parameter(torch.randn(length, dim))
        self.key_padding, self.value_padding = (nn.Parameter(torch.randn(dim)) for _ in range(2))
        attentions = (
            IndirectAttention(
                dim, num_heads, offset_bias=offset_bias, bias_dim=bias_dim, bias_depth=bias_depth, learned_padding=False
            )
            for _ in range(depth)
        )
        self.layers = nn.ModuleList(_Layer(layer, max(1, int(dim * mlp_ratio)), self_attention) for layer in attentions)
        moving = 0 if self.update == "static" else depth - 1
        self.movers = nn.ModuleList(nn.Linear(dim, length if length and update == "row" else 1) for _ in range(moving))
        for parameter in self.movers.parameters() if update == "shift" else ():
            nn.init.zeros_(parameter)
        self.norm = nn.LayerNorm(dim)

    def forward(
        self,
        keys: Float[Tensor, "b nk dim"],
        values: Float[Tensor, "b nv dim"],
        key_mask: Bool[Tensor, "b nk"] | None = None,
        value_mask: Bool[Tensor, "b nv"] | None = None,
        places: Int[Tensor, "*b m"] | None = None,
    ) -> Float[Tensor, "b m dim"]:
        """`places` are the slots at which the queries start, (m,) or (b, m). By default query i starts at slot i."""
        return self._run(keys, values, key_mask, value_mask, places, None)

    def attention_maps(
        self,
        keys: Float[Tensor, "b nk dim"],
        values: Float[Tensor, "b nv dim"],
        key_mask: Bool[Tensor, "b nk"] | None = None,
        value_mask: Bool[Tensor, "b nv"] | None = None,
        places: Int[Tensor, "*b m"] | None = None,
    ) -> list[Float[Tensor, "b h m n"]]:
        """For each layer, each query's weights over the slots."""
        maps: list[Tensor] = []
        self._run(keys, values, key_mask, value_mask, places, maps)
        return maps

    def _run(
        self,
        keys: Tensor,
        values: Tensor,
        key_mask: Tensor | None,
        value_mask: Tensor | None,
        places: Tensor | None,
        maps: list[Tensor] | None,
    ) -> Tensor:
        self._check(keys, values, places)
        keys, values, mask = pair_up(keys, values, key_mask, value_mask, self.key_padding, self.value_padding)
        slots = torch.arange(keys.shape[1], device=keys.device)
        encoding = (
            sine_encoding(slots[:, None].float(), keys.shape[2]) if self.positions is None else self.positions[slots]
        )
        keys, values = keys + encoding.to(keys.dtype), values + encoding.to(keys.dtype)
        starts = torch.arange(len(self.queries), device=keys.device) if places is None else places
        z = self.queries.expand(keys.shape[0], -1, -1)
        if self.content:
            z = z + values.gather(1, starts.long()[..., None].expand_as(z))
        first = slots - starts[..., None]
        offsets = None if places is None or self.layers[0].attention.offset_bias is None else first  # type: ignore[union-attr]
        layer: _Layer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            inputs = z, keys, values, mask, mask, offsets
            if maps is not None:
                maps.append(layer.attention_map(*inputs))
            z, read = layer(*inputs)
            if index < len(self.movers):
                moved = self.movers[index](read).to(self.queries.dtype)
                before = first if offsets is None else offsets
                offsets = before - moved if self.update == "shift" else moved[..., : slots.shape[0]]
        return self.norm(z)

    def _check(self, keys: Tensor, values: Tensor, places: Tensor | None) -> None:
        rows, dim = self.queries.shape
        for name, x in (("keys", keys), ("values", values)):
            check_sequence(name, x, dim, self.norm)
        if (batch := keys.shape[0]) != values.shape[0]:
            raise ConfigError(f"keys and values must have one batch; got {batch} and {len(values)}.")
        slots = sym_max(keys.shape[1], values.shape[1])
        if self.positions is not None and slots > len(self.positions):
            raise ConfigError(f"This decoder has length={len(self.positions)}, but got a sequence of {slots}.")
        if places is None:
            if self.content and rows > slots:
                raise ConfigError(f"{rows} queries cannot start at {slots} slots. Give places, or longer sequences.")
            return
        require_tensor("places", places, keys.device)
        if places.is_floating_point() or places.dtype == torch.bool or places.shape != (batch, rows)[-places.ndim :]:
            raise ConfigError(
                f"places must be whole numbers with shape ({rows},) or ({batch}, {rows}); got {places.dtype} with "
                f"shape {tuple(places.shape)}."
            )
        if self.content and is_readable(places) and ((places < 0) | (places >= slots)).any():
            raise ConfigError(f"places must be slots, from 0 to {slots - 1}.")
