"""IA-DETR's decoder, in which a box stands for the offsets and its refinement for their update, and two baselines."""

import math
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.detector.backbones import PaddedImages
from foveal.nn.indirect import IndirectAttention
from foveal.nn.indirect_decoder import SelfAttention, sine_encoding
from foveal.ops.exported import sym_max

Fusion = Literal["indirect", "double", "misaligned"]
Slots = tuple[Tensor, Tensor, Tensor, tuple[int, int]]  # Keys, values, their mask and their grid.
PRIOR_LOGIT = -math.log(99)  # The logit of a probability of 0.01.


class BoxOutput(NamedTuple):
    """The proposals, or one layer's predictions.

    The first logit is for "matches the example", a second for an object.
    """

    logits: Float[Tensor, "b k kinds"]
    boxes: Float[Tensor, "b k 4"]  # Centre and size, as fractions of the image.
    states: Float[Tensor, "b k d"] | None = None


class DecoderInputs(NamedTuple):
    """What a proposal network gives the decoder."""

    keys: PaddedImages  # The example's tokens.
    values: PaddedImages  # The target's tokens.
    queries: Float[Tensor, "b k d"]
    boxes: Float[Tensor, "b k 4"]  # Logits of the centre and size.
    prior: Float[Tensor, "b k 2"] | None  # Logits, to which each layer adds its own.
    proposals: BoxOutput | None


def mlp(*widths: int, zero: bool = False) -> nn.Sequential:
    """With `zero`, the last layer is initialised to zero."""
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())][:-1]
    for parameter in layers[-1].parameters() if zero else ():
        nn.init.zeros_(parameter)
    return nn.Sequential(*layers)


class BoxBias(nn.Module):
    """Plain-DETR's box-relative bias (Lin et al., 2023): one MLP for each row and each column, and not each patch."""

    def __init__(self, num_heads: int, width: int, unit: float) -> None:
        super().__init__()
        self.unit = unit
        self.across, self.down = (
            nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, num_heads, bias=False)) for _ in range(2)
        )

    def forward(
        self, boxes: Float[Tensor, "b k 4"], grid_sizes: Tensor, grid: tuple[int, int]
    ) -> Float[Tensor, "b h k n"]:
        parts = []
        for axis, (net, count) in enumerate(zip((self.across, self.down), grid[::-1], strict=True)):
            centre, size = boxes[..., axis, None], boxes[..., axis + 2, None]
            edges = torch.cat([centre - size / 2, centre + size / 2], 2) * grid_sizes[:, 1 - axis, None, None]
            offsets = edges[:, :, None] - (torch.arange(count, device=boxes.device)[:, None] + 0.5)
            parts.append(net(offsets * self.unit).permute(0, 3, 1, 2).contiguous())
        return (parts[1][..., None] + parts[0][..., None, :]).flatten(3)


class CrossAttentionBlock(nn.Module):
    """Attention and an MLP, each with a norm before it and a residual around it."""

    def __init__(self, dim: int, num_heads: int, hidden: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(dim)
        self.attention = IndirectAttention(dim, num_heads, offset_bias="none", learned_padding=False)
        self.mlp = nn.Sequential(nn.LayerNorm(dim), mlp(dim, hidden, dim))

    def forward(
        self, z: Tensor, position: Tensor | float, keys: Tensor, values: Tensor, mask: Tensor, bias: Tensor | None
    ) -> Tensor:
        z = z + self.attention(self.norm(z) + position, keys, values, mask, mask, bias=bias)
        return z + self.mlp(z)


class DecoderLayer(nn.Module):
    def __init__(self, dim: int, num_heads: int, hidden: int, bias: BoxBias | None, first_logit: float) -> None:
        super().__init__()
        self.among, self.reading, self.bias = (
            SelfAttention(dim, num_heads),
            CrossAttentionBlock(dim, num_heads, hidden),
            bias,
        )
        self.head_score, self.head_box = nn.Linear(dim, 2), mlp(dim, dim, dim, 4, zero=True)
        nn.init.zeros_(self.head_score.weight)
        nn.init.constant_(self.head_score.bias, first_logit)

    def forward(
        self, z: Tensor, position: Tensor, groups: list[int] | None, slots: Slots, boxes: Tensor, grid_sizes: Tensor
    ) -> Tensor:
        """The new queries. The decoder norms them before the heads read them."""
        keys, values, mask, grid = slots
        bias = None if self.bias is None else self.bias(boxes, grid_sizes, grid)
        return self.reading(self.among(z, position, groups), position, keys, values, mask, bias)


class Decoder(nn.Module):
    """With `corrects`, the logits are added to the inputs' prior. Boxes always refine the inputs' boxes."""

    def __init__(
        self,
        dim: int,
        num_heads: int,
        depth: int,
        *,
        hidden: int,
        bias_dim: int,
        bias_unit: float,
        fusion: Fusion,
        corrects: bool,
    ) -> None:
        super().__init__()
        self.fusion = fusion
        self.position = nn.Sequential(nn.Linear(2 * dim, dim), nn.LayerNorm(dim))
        self.padding = None if fusion == "double" else nn.Parameter(torch.randn(2, dim))
        self.fusing = nn.ModuleList(
            CrossAttentionBlock(dim, num_heads, hidden) for _ in range(depth if fusion == "double" else 0)
        )
        biases = (None if fusion == "misaligned" else BoxBias(num_heads, bias_dim, bias_unit) for _ in range(depth))
        self.layers = nn.ModuleList(
            DecoderLayer(dim, num_heads, hidden, bias, 0 if corrects else PRIOR_LOGIT) for bias in biases
        )
        self.norm = nn.LayerNorm(dim)

    def forward(self, inputs: DecoderInputs, groups: list[int] | None = None) -> list[BoxOutput]:
        """`groups` are the sizes of consecutive groups of queries. Self-attention stays within a group."""
        slots = self._slots(inputs.keys, inputs.values)
        z, stages = inputs.queries, []
        reference, carried = inputs.boxes.detach(), inputs.boxes
        position = self.position(sine_encoding(2 * math.pi * carried.sigmoid(), z.shape[2] // 2))
        layer: DecoderLayer
        for layer in self.layers:  # type: ignore[assignment]
            z = layer(z, position, groups, slots, reference.sigmoid(), inputs.values.grid_sizes)
            state = self.norm(z)
            logits, delta = layer.head_score(state).float(), layer.head_box(state).float()
            if inputs.prior is not None:
                logits = logits + inputs.prior
            stages.append(BoxOutput(logits, (carried + delta).sigmoid(), state))
            carried = reference + delta  # A layer's box loss reaches the layer before it, and no further.
            reference = carried.detach()
        return stages

    def _slots(self, example: PaddedImages, target: PaddedImages) -> Slots:
        """The example lies in its top left corner, and is never stretched."""
        if self.padding is None:
            examples, x = (_with_positions(side.data, side.grid_sizes).flatten(1, 2) for side in (example, target))
            for layer in self.fusing:
                x = layer(x, 0.0, examples, examples, example.mask().flatten(1), None)
            return x, x, target.mask().flatten(1), (target.data.shape[1], target.data.shape[2])
        grid: list[Any] = [sym_max(example.data.shape[axis], target.data.shape[axis]) for axis in (1, 2)]
        rows, columns = grid
        sides, real = [], [side.mask(rows, columns) for side in (example, target)]
        for side, own, padding in zip((example, target), real, self.padding, strict=True):
            x = F.pad(side.data, (0, 0, 0, columns - side.data.shape[2], 0, rows - side.data.shape[1]))
            sides.append(_with_positions(x.where(own[..., None], padding.to(x.dtype)), target.grid_sizes).flatten(1, 2))
        return sides[0], sides[1], (real[0] | real[1]).flatten(1), (rows, columns)


def centres(rows: int, columns: int, grid_sizes: Tensor) -> Float[Tensor, "b rows columns 2"]:
    """Each patch centre's x and y, as fractions of an image that fills `grid_sizes`."""
    down, across = (torch.arange(count, device=grid_sizes.device) + 0.5 for count in (rows, columns))
    return torch.stack(torch.meshgrid(across, down, indexing="xy"), 2) / grid_sizes.flip(1)[:, None, None]


def _with_positions(x: Float[Tensor, "b rows columns d"], grid_sizes: Tensor) -> Tensor:
    """Add 2-D sine position encodings, computed once for each row and each column."""
    across = sine_encoding(2 * math.pi * centres(1, x.shape[2], grid_sizes)[..., :1], x.shape[3] // 2)
    down = sine_encoding(2 * math.pi * centres(x.shape[1], 1, grid_sizes)[..., 1:], x.shape[3] // 2)
    return x + torch.cat(torch.broadcast_tensors(across, down), 3).to(x.dtype)
