"""The stack of causal blocks, with its order of reading, its class token and its stream."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.defocus.blocks import Block, MixerInput
from foveal.models.defocus.dropping import DropSchedule
from foveal.models.trunk import check_tokens, chosen_layers, mean_token, run_block
from foveal.nn.padding import explicit_mask, reordered, zero_padding
from foveal.ops.exported import statically_equal
from foveal.types import Encoding, Tokens


def tiled_order(grid: tuple[int, int], tile: tuple[int, int], device: torch.device) -> Int[Tensor, " m"]:
    """The raster index of each token, read tile by tile. Tiles at the far edges may be smaller."""
    rows, columns = (torch.arange(count, device=device) // side for count, side in zip(grid, tile, strict=True))
    tiles, count = (rows[:, None] * grid[1] + columns).flatten(), grid[0] * grid[1]
    return (tiles * count + torch.arange(count, device=device)).argsort()  # ONNX has no stable sort.


class TrunkState(NamedTuple):
    layers: tuple[Any, ...]
    total: Float[Tensor, "b 1 d"] | None  # The sum of the outputs, when there is no class token.

    @property
    def position(self) -> int:
        return self.layers[0].position


class DefocusTrunk(nn.Module):
    """
    Args:
        class_token: Append one, last. Without it the input is summarised by the mean of its tokens.
        tile: Rows and columns of tokens. The grid is read tile by tile, and not row by row.
        pos_embed: Add a learned position embedding, of the size of `grid`. It is resized to other grids.
        norm_eps: The epsilon of the final norm.
    """

    NO_WEIGHT_DECAY = "A_log", "freq", "gamma", "cls_token", "pos_embed"

    def __init__(
        self,
        blocks: Iterable[Block],
        drop_schedule: DropSchedule,
        grid: tuple[int, int],
        /,
        *,
        class_token: bool = True,
        tile: tuple[int, int] | None = None,
        pos_embed: bool = False,
        norm_eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.blocks: Any = nn.ModuleList(blocks)
        dim: int = self.blocks[0].mixer.dim  # type: ignore[assignment]
        self.embed_dim = dim
        self.cls_token = nn.Parameter(torch.randn(1, 1, dim) * 0.02) if class_token else None
        self.pos_embed = nn.Parameter(torch.randn(1, *grid, dim) * 0.02) if pos_embed else None
        self.norm = nn.LayerNorm(dim, eps=norm_eps)
        self.drop_schedule, self.tile, self.grad_checkpointing = drop_schedule, tile, False

    def forward(self, tokens: Tokens, layers: Sequence[int] = ()) -> Encoding:
        """Token features come back in the order given. `layers` names those to return too, without the last norm."""
        return self.encode(tokens, layers)[1]

    def encode(self, tokens: Tokens, layers: Sequence[int]) -> tuple[Float[Tensor, "b l d"], Encoding]:
        """What `sequence` and `forward` give, from one pass."""
        wanted = chosen_layers(layers, len(self.blocks))
        (last, indices, kept), count = self._run(tokens, wanted), tokens.features.shape[1]

        def restored(x: Tensor) -> Tensor:
            x = x[:, : x.shape[1] - int(self.cls_token is not None)]
            if indices is None:
                return x
            return x.new_zeros(x.shape[0], count, x.shape[2]).scatter(1, indices[..., None].expand_as(x), x)

        mask = tokens.mask
        if indices is not None and indices.shape[1] < count:  # Dropped tokens become padding.
            read = indices.new_zeros(indices.shape[0], count, dtype=torch.bool).scatter(1, indices, True)
            mask = read if mask is None else mask & read
        features, *inner = (zero_padding(restored(x), mask) for x in (last, *(kept[index] for index in wanted)))
        tokens = tokens._replace(features=features, mask=mask)
        return last, Encoding(mean_token(tokens) if self.cls_token is None else last[:, -1:], tokens, tuple(inner))

    def sequence(self, tokens: Tokens) -> Float[Tensor, "b l d"]:
        """The normed tokens in the order of reading, and then the class token."""
        return self._run(tokens, ())[0]

    def sequence_of(self, encoding: Encoding) -> Float[Tensor, "b l d"]:
        """`sequence`, recovered from what `forward` returned, for tokens without padding."""
        x, read, _, grid = encoding.tokens
        if (order := self.order(grid)) is not None:
            x, read = x[:, order], None if read is None else read[:, order]
        if read is not None:  # Training drops as many tokens of each sample.
            x = x[read].unflatten(0, (x.shape[0], -1))
        return x if self.cls_token is None else torch.cat([x, encoding.summary], 1)

    def like(self) -> Tensor:
        """A parameter with the type and the device of the residual stream. The last norm may have been replaced."""
        weight = self.norm._parameters.get("weight")
        return next(self.parameters()) if weight is None else weight

    def start(self, tokens: Tokens, *, dropping: bool = False) -> tuple[MixerInput, Int[Tensor, "b m"] | None]:
        """The first block's input, and each token's original index if they were reordered or dropped."""
        check_tokens(tokens, self.embed_dim)
        x, mask, indices = tokens.features.to(self.like().dtype), tokens.mask, None
        x = zero_padding(x, mask)
        if self.pos_embed is not None:
            x = x + self._positions(tokens.grid)
        if (order := self.order(tokens.grid)) is not None:
            x, mask, indices = x[:, order], None if mask is None else mask[:, order], order.expand(x.shape[0], -1)
        positions = None
        if dropping and (kept := self.drop_schedule.kept_tokens(x)) is not None:
            counts = explicit_mask(mask, x).cumsum(1)
            positions = reordered(counts - 1, kept)
            positions = positions if self.cls_token is None else torch.cat([positions, counts[:, -1:]], 1)
            x, mask = reordered(x, kept), None if mask is None else reordered(mask, kept)
            indices = kept if indices is None else reordered(indices, kept)
        if self.cls_token is not None:
            x = torch.cat([x, self.cls_token.expand(x.shape[0], -1, -1)], 1)
            mask = None if mask is None else F.pad(mask, (0, 1), value=True)
        return MixerInput(x, mask, positions), indices

    def order(self, grid: tuple[int, int] | None) -> Tensor | None:
        return None if self.tile is None else tiled_order(_required(grid, "tile"), self.tile, self.like().device)

    def step(
        self, x: Float[Tensor, "b n d"], state: TrunkState | None, grid: tuple[int, int] | None = None
    ) -> tuple[Float[Tensor, "b n d"], TrunkState]:
        """Tokens come in the order of reading. A position embedding needs the whole image's `grid`."""
        x = x.to(self.like().dtype)
        if self.pos_embed is not None:
            start, table, order = state.position if state else 0, self._positions(grid), self.order(grid)
            if start + x.shape[1] > table.shape[1]:
                raise ConfigError(
                    f"The position embedding ends after {table.shape[1]} tokens, and the stream has reached "
                    f"{start + x.shape[1]}. Call set_input_size first, or start a new stream with None."
                )
            x = x + (table if order is None else table[:, order])[:, start : start + x.shape[1]]
        y, layers = self._advance(x, state)
        if self.cls_token is not None:
            return y, TrunkState(layers, None)
        total = y.sum(1, keepdim=True, dtype=torch.promote_types(y.dtype, torch.float32))
        return y, TrunkState(layers, total if state is None or state.total is None else total + state.total)

    def summary(self, state: TrunkState) -> Float[Tensor, "b 1 d"]:
        """The summary of the tokens so far. The class token reads a fork of the stream."""
        if self.cls_token is not None:
            return self._advance(self.cls_token.expand(len(state.layers[0][0]), -1, -1), state)[0]
        assert state.total is not None
        return (state.total / max(1, state.position)).to(self.like().dtype)

    def rescale(self, ratio: float) -> dict[str, float]:
        """The transfer rule, for images `ratio` times as long on each side. Returns the new scales."""
        first = self.blocks[0].mixer
        scales = {"delta_scale": first.delta_scale * ratio, "rope_scale": first.rope_scale * ratio**2}
        for block in self.blocks:
            block.mixer.delta_scale, block.mixer.rope_scale = scales.values()
        return scales

    def _run(self, tokens: Tokens, wanted: Sequence[int]) -> tuple[Tensor, Tensor | None, dict[int, Tensor]]:
        (sequence, indices), kept = self.start(tokens, dropping=self.training), {}
        order = self.order(tokens.grid) if self.training and self.drop_schedule.drop == "block" else None
        for index, block in enumerate(self.blocks):
            factors, depth = None, index / max(1, len(self.blocks) - 1)
            if self.training:
                factors = self.drop_schedule.factors(sequence.x, depth, block.branches, tokens.grid, order)
            sequence = sequence._replace(x=run_block(block, sequence, factors, checkpointing=self.grad_checkpointing))
            if index in wanted:
                kept[index] = sequence.x
        return self.norm(sequence.x), indices, kept

    def _advance(self, x: Tensor, state: TrunkState | None) -> tuple[Tensor, tuple[Any, ...]]:
        if state and len(state.layers) != len(self.blocks):
            raise ConfigError("This state comes from another model. Start a new stream with None.")
        layers = []
        for block, before in zip(self.blocks, state.layers if state else [None] * len(self.blocks), strict=True):
            x, after = block.step(x, before)
            layers.append(after)
        return self.norm(x), tuple(layers)

    def _positions(self, grid: tuple[int, int] | None) -> Float[Tensor, "1 m d"]:
        table: Any = self.pos_embed
        if not statically_equal(table.shape[1:3], _required(grid, "pos_embed")):
            table = F.interpolate(table.permute(0, 3, 1, 2), grid, mode="bicubic").permute(0, 2, 3, 1)
        return table.flatten(1, 2)


def _required(grid: tuple[int, int] | None, option: str) -> tuple[int, int]:
    if grid is None:
        raise ConfigError(f"{option} needs tokens on a grid. Set Tokens.grid, or build without it.")
    return grid
