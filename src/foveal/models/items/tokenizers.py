"""Point clouds, series and texts to tokens. Padding comes after the real elements, and may hold anything."""

import math
from typing import Literal

import torch
from jaxtyping import Float, Int, Real
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.image_tokens import AXIS_CHANNELS, sinusoids
from foveal.models.items.convolutions import FilterBank, pooled
from foveal.nn.fused import project
from foveal.nn.init import lecun_linear
from foveal.nn.inputs import check_type, is_readable, require_tensor
from foveal.nn.padding import Mask, zero_padding
from foveal.nn.positions import finest_dtype, lossless, phases, position_range
from foveal.nn.stock import is_stock
from foveal.types import Tokens

_EXACT, _BUCKETS = 16, 64  # Positions in a text: exact at first, and then four buckets to a doubling.
_FILTER_INPUT_WIDTH = 16  # The width of the embeddings that filters read.
_EDGE_GAIN = 3.0  # So that the edges stand out from the start, or attention takes long to find them.


def _check_channels(values: Tensor, channels: int, elements: str, layer: nn.Module) -> None:
    if values.ndim != 3 or values.shape[2] != channels or not values.shape[1]:
        raise ConfigError(
            f"The input must have shape (batch, {elements}, {channels}), with at least one of the {elements}; got "
            f"{tuple(values.shape)}."
        )
    check_type("The input", values, layer)


def time_encoding(times: Real[Tensor, "b n"], dtype: torch.dtype) -> Float[Tensor, "b n 32"]:
    """The `sinusoids` of times of any size."""
    steps = torch.arange(0, AXIS_CHANNELS, 2, device=times.device)
    steps = steps.to(torch.float32 if times.dtype == torch.float32 else finest_dtype(times.device))
    angles = phases(times[..., None], 10000 ** -(steps / AXIS_CHANNELS), torch.promote_types(dtype, torch.float32))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2).to(dtype)


class CloudTokenizer(nn.Module):
    """A token for each point: a linear projection of sinusoids of its coordinates, as in the paper, or of the
    coordinates.

    They should lie within -1 and 1. Channels after the first three, such as normals, are treated alike.
    """

    def __init__(self, embed_dim: int, *, in_chans: int = 3, tokenizer: Literal["sine", "linear"] = "sine") -> None:
        super().__init__()
        if in_chans < 3:
            raise ConfigError(f"A cloud has x, y and z, so in_chans must be at least 3; got {in_chans}.")
        self.in_chans, self.sine = in_chans, tokenizer == "sine"
        self.embed = lecun_linear(in_chans * (AXIS_CHANNELS if self.sine else 1), embed_dim)

    def forward(self, points: Float[Tensor, "b n c"], mask: Mask, times: None) -> Tokens:
        _check_channels(points, self.in_chans, "points", self.embed)
        points = zero_padding(points, mask)
        encoding = sinusoids(math.pi * (points + 1)).flatten(2) if self.sine else points
        return Tokens(project(encoding, self.embed), mask, points[..., :3])


class SeriesTokenizer(nn.Module):
    """A token for each `stride` time points. Times count in typical steps, and are 0, 1, 2 ... by default.

    Args:
        tokenizer: conv is a bank of `filters` dilated filters, and then convolutions up to `conv_depth` in all. linear
            projects each time point by itself.
        position: Add sinusoids of the time.
    """

    def __init__(
        self,
        embed_dim: int,
        causal: bool,
        /,
        *,
        in_chans: int = 1,
        tokenizer: Literal["conv", "linear"] = "conv",
        stride: int = 4,
        filters: int = 128,
        octaves: int = 4,
        position: bool = True,
        conv_depth: int = 3,
    ) -> None:
        super().__init__()
        self.in_chans, self.stride = in_chans, stride
        self.embed: nn.Module = lecun_linear(in_chans, embed_dim)
        if tokenizer == "conv":
            sizes = {"filters": filters, "size": 9, "octaves": octaves, "stride": stride, "layers": conv_depth}
            self.embed = FilterBank(in_chans, embed_dim, **sizes, causal=causal)
        self.position = lecun_linear(AXIS_CHANNELS, embed_dim) if position else None

    def forward(self, values: Float[Tensor, "b n c"], mask: Mask, times: Real[Tensor, "b n"] | None) -> Tokens:
        _check_channels(values, self.in_chans, "time points", getattr(self.embed, "mix", self.embed))
        if times is None:
            times = position_range(0, values.shape[1], values.device).expand(values.shape[0], -1)
        require_tensor("times", times, values.device)
        if times.shape != values.shape[:2]:
            raise ConfigError(f"times must have shape {tuple(values.shape[:2])}; got {tuple(times.shape)}.")
        coords = zero_padding(lossless(times)[..., None], mask)[:, :: self.stride]
        if isinstance(self.embed, FilterBank):
            x, mask = self.embed(values, mask)
        else:
            x, mask = pooled(project(zero_padding(values, mask), self.embed), mask, self.stride)
        if self.position is not None:
            x = project(time_encoding(coords[..., 0], values.dtype), self.position, residual=x)
        return Tokens(x, mask, coords, (1, x.shape[1]))


class TextTokenizer(nn.Module):
    """A token for each `stride` bytes or symbols.

    Args:
        tokenizer: conv passes narrow embeddings through a bank of filters; embedding takes them as they are.
        position: coarse embeds a token's position ever more coarsely, so that any length works. learned has a vector
            for each position up to `length`, as in the Long Range Arena.
        edges: Averaging blurs how a text opens and closes. So this many symbols at each end are also projected
            directly, and added to the first and the last token. This is our addition, and a causal model leaves it out.
    """

    def __init__(
        self,
        embed_dim: int,
        causal: bool,
        /,
        *,
        vocab_size: int = 256,
        tokenizer: Literal["conv", "embedding"] = "conv",
        stride: int = 4,
        filters: int = 64,
        octaves: int = 1,
        position: Literal["coarse", "learned"] = "coarse",
        length: int = 4096,
        edges: int = 8,
    ) -> None:
        super().__init__()
        self.stride, self.coarse, self.edges = stride, position == "coarse", 0 if causal else edges
        width = _FILTER_INPUT_WIDTH if tokenizer == "conv" else embed_dim
        self.embed = nn.Embedding(vocab_size, width)
        self.vocab_size, self.num_positions = vocab_size, _BUCKETS if self.coarse else -(-length // stride)
        self.position = nn.Embedding(self.num_positions, embed_dim)
        nn.init.normal_(self.position.weight, std=0.02)
        self.bank = None
        if tokenizer == "conv":
            self.bank = FilterBank(
                width, embed_dim, filters=filters, size=5, octaves=octaves, stride=stride, causal=causal
            )
        else:
            nn.init.normal_(self.embed.weight, std=0.02)
        self.ends = nn.ModuleList(lecun_linear(self.edges * width, embed_dim) for _ in range(2 * bool(self.edges)))

    def forward(self, ids: Int[Tensor, "b n"], mask: Mask, times: None) -> Tokens:
        if ids.ndim != 2 or ids.is_floating_point() or ids.dtype == torch.bool or not ids.shape[1]:
            raise ConfigError(
                f"Texts must be integers with shape (batch, length), and a length of at least 1; got {ids.dtype} "
                f"with shape {tuple(ids.shape)}."
            )
        if not self.coarse and ids.shape[1] > (limit := self.num_positions * self.stride):
            raise ConfigError(f"The model has positions for {limit:,} symbols; got {ids.shape[1]:,}. Cut the texts.")
        if is_stock(self.embed, nn.Embedding) and ids.device != self.embed.weight.device:
            raise ConfigError(f"The ids are on {ids.device}, and the model on {self.embed.weight.device}. Move one.")
        ids = ids.long() if mask is None else ids.long().where(mask, 0)
        if is_readable(ids) and ((ids < 0) | (ids >= (count := self.vocab_size))).any():
            raise ConfigError(f"A text's ids must be from 0 to {count - 1}. Mask the padding, or raise vocab_size.")
        x, kept = self.bank(self.embed(ids), mask) if self.bank else pooled(self.embed(ids), mask, self.stride)
        positions = torch.arange(x.shape[1], device=ids.device)
        x = x + self.position(_buckets(positions) if self.coarse else positions)
        return Tokens(self._with_edges(x, ids, mask) if self.edges else x, kept, grid=(1, x.shape[1]))

    def _with_edges(self, x: Tensor, ids: Tensor, mask: Mask) -> Tensor:
        lengths = torch.full_like(ids[:, :1], ids.shape[1]) if mask is None else mask.sum(1, keepdim=True)
        steps = torch.arange(self.edges, device=ids.device).expand(ids.shape[0], -1)
        for end, positions in zip(self.ends, (steps, lengths - 1 - steps), strict=True):
            positions = positions.clamp(0, ids.shape[1] - 1)
            update = end(zero_padding(self.embed(ids.gather(1, positions)), steps < lengths).flatten(1))[:, None]
            x = x.scatter_add(
                1, (positions[:, :1, None] // self.stride).expand_as(update), _EDGE_GAIN * update.to(x.dtype)
            )
        return x


def _buckets(distances: Tensor) -> Tensor:
    coarse = _EXACT + (4 * (distances.clamp(min=_EXACT) / _EXACT).log2() + 1e-4).long()
    return distances.where(distances < _EXACT, coarse).clamp(max=_BUCKETS - 1)
