"""Images to tokens, as in BiXT: an embedding of patches plus an encoding of their positions."""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import cycle
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from foveal.errors import ConfigError
from foveal.nn.batchwise import BatchNorm2d
from foveal.nn.fused import project
from foveal.nn.init import convolution, lecun_linear
from foveal.nn.inputs import check_type, require_tensor
from foveal.nn.packing import current_packing
from foveal.nn.stock import is_stock
from foveal.ops.exported import is_exporting, statically_equal
from foveal.types import Tokens

AXIS_CHANNELS = 32
_KEPT_TOKENS = 2**12  # With more, encoding the positions again takes no noticeable share of the time.


def check_images(images: Tensor, channels: int, layer: nn.Module | None = None, *, min_side: int = 1) -> None:
    """Check a batch of images with sides of at least `min_side`. `layer`'s weights give the dtype and device."""
    require_tensor("images", images)
    if images.ndim != 4 or images.shape[1] != channels or any(side < min_side for side in images.shape[2:]):
        sides = f", with sides of at least {min_side}" if min_side else ""
        raise ConfigError(
            f"images must have shape (batch, {channels}, height, width){sides}; got {tuple(images.shape)}."
        )
    check_type("images", images, layer)


def rounded_up(length: int, step: int) -> int:
    return (length + step - 1) // step * step  # ONNX would round a negative quotient the other way.


def padded(images: Float[Tensor, "b c h w"], rows: int, columns: int, extra: int = 0) -> Tensor:
    """Pad the bottom and the right to multiples of `rows` and `columns`, plus `extra`."""
    height, width = images.shape[2:]
    below, right = rounded_up(height, rows) - height + extra, rounded_up(width, columns) - width + extra
    if statically_equal(images.shape[2:3], (0,)):  # A stream's first rows may be none, which torch 2.9 cannot pad.
        return images.new_zeros(*images.shape[:3], images.shape[3] + right)
    return images if statically_equal((below, right), (0, 0)) else F.pad(images, (0, right, 0, below))


def channels_last(images: Float[Tensor, "b c h w"]) -> Tensor:
    """Copy to channels-last, so that a convolution's output is laid out as tokens.

    Export leaves that to the runtime.
    """
    return images if is_exporting() else torch.empty_like(images, memory_format=torch.channels_last).copy_(images)


class PatchEmbedding(nn.Module):
    """One convolution. With a stride below the patch size the patches overlap."""

    def __init__(self, in_chans: int, dim: int, size: int, stride: int) -> None:
        super().__init__()
        if stride > size:
            raise ConfigError(f"stride ({stride}) would skip pixels. Make it at most patch_size ({size}).")
        self.stride, self.odd = stride, (size - stride) % 2
        self.proj = convolution(in_chans, dim, size, stride=stride, padding=(size - stride) // 2)

    def forward(self, images: Tensor) -> Tensor:
        # Any size: pad the far edges, so that the last rows and columns of pixels get tokens too.
        return self.proj(padded(images, self.stride, self.stride, self.odd))


def conv_embedding(in_chans: int, dim: int, stride: int) -> nn.Sequential:
    """3×3 convolutions that each halve the image and double the width."""
    stages = stride.bit_length() - 1
    if stages < 1 or stride != 2**stages:
        raise ConfigError(f"The conv tokenizer's stride must be 2, 4, 8, 16 ...; got {stride}. Or use tokenizer=patch.")
    layers: list[nn.Module] = []
    for stage in reversed(range(stages)):
        width = max(1, dim >> stage)
        layers += [convolution(in_chans, width, 3, stride=2, padding=1, bias=False), BatchNorm2d(width), nn.GELU()]
        in_chans = width
    return nn.Sequential(*layers[:-1])  # The authors' code has no GELU after the last stage, though the paper does.


def sinusoids(positions: Float[Tensor, "..."]) -> Float[Tensor, "... 32"]:
    """The paper's φ: sines and cosines in turn, at ever longer periods."""
    steps = torch.arange(0, AXIS_CHANNELS, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] / 10000 ** (steps / AXIS_CHANNELS)
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2).to(positions.dtype)


def grid_positions(rows: int, columns: int, device: torch.device) -> Float[Tensor, "n 64"]:
    """The row's encoding, then the column's. They are relative to the grid, so any size works."""

    def encode(count: int) -> Tensor:
        return sinusoids(
            torch.arange(1, count + 1, device=device, dtype=torch.float32) / (count + 1e-6) * (2 * math.pi)
        )

    y, x = encode(rows)[:, None].expand(-1, columns, -1), encode(columns)[None].expand(rows, -1, -1)
    return torch.cat([y, x], -1).flatten(0, 1)


class ImageTokenizer(nn.Module):
    """Gives a grid of ceil(height / stride) × ceil(width / stride) tokens."""

    def __init__(
        self,
        embed_dim: int,
        *,
        in_chans: int = 3,
        tokenizer: Literal["patch", "conv"] = "patch",
        stride: int = 16,
        patch_size: int | None = None,
    ) -> None:
        super().__init__()
        self.in_chans = in_chans
        self.embed: nn.Module
        if tokenizer == "patch":
            self.embed = PatchEmbedding(in_chans, embed_dim, patch_size or stride, stride)
        elif patch_size is None:
            self.embed = conv_embedding(in_chans, embed_dim, stride)
        else:
            raise ConfigError("patch_size applies to the patch tokenizer only. Set tokenizer=patch, or leave it out.")
        self.position = lecun_linear(2 * AXIS_CHANNELS, embed_dim)

    def forward(self, images: Float[Tensor, "b c h w"]) -> Tokens:
        check_images(images, self.in_chans, self.position)
        packing = current_packing(images)
        embed = packing.kept(self.embed, lambda: _folded(self.embed), self.embed) if packing else self.embed
        feature_map = embed(channels_last(images))
        grid = feature_map.shape[2], feature_map.shape[3]
        features = feature_map.permute(0, 2, 3, 1).flatten(1, 2).contiguous()
        if packing and grid[0] * grid[1] <= _KEPT_TOKENS and is_stock(self.position, nn.Linear):
            encode = packing.kept(self, lambda: lru_cache(1)(self._positions), self.position)
            return Tokens(features + encode(*grid), grid=grid)
        positions = grid_positions(*grid, images.device).to(images.dtype)[None]
        return Tokens(project(positions, self.position, residual=features), grid=grid)

    def _positions(self, rows: int, columns: int) -> Float[Tensor, "n d"]:
        return self.position(grid_positions(rows, columns, self.position.weight.device))


def _folded(embed: nn.Module) -> Callable[[Tensor], Tensor]:
    """A stock `conv_embedding` with each BatchNorm inside its convolution. Anything else stays as it is."""
    layers: list[Any] = list(embed) if is_stock(embed, nn.Sequential) else []  # type: ignore[call-overload]
    if len(layers) % 3 != 2 or not all(map(is_stock, layers, cycle((nn.Conv2d, BatchNorm2d, nn.GELU)))):
        return embed
    if any(x.training or x.running_mean is None for x in layers[1::3]):
        return embed
    for at in reversed(range(0, len(layers), 3)):
        layers[at : at + 2] = [fuse_conv_bn_eval(*layers[at : at + 2]).to(memory_format=torch.channels_last)]
    return partial(reduce, lambda x, layer: layer.forward(x), layers)
