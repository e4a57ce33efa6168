"""Segmentation decoders: from token features to a map of class logits."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.nn.batchwise import BatchNorm2d
from foveal.nn.fused import project
from foveal.ops.exported import statically_equal, sym_max

_MIN_STRIDE = 3.5  # The smallest stride of a level, in pixels: a quarter of DINOv2's patch.


def _to_feature_map(tokens: Float[Tensor, "b n c"], grid: tuple[int, int]) -> Float[Tensor, "b c rows columns"]:
    return tokens.unflatten(1, grid).permute(0, 3, 1, 2)


def _resized(feature_map: Tensor, size: Sequence[int]) -> Tensor:
    return (
        feature_map
        if statically_equal(feature_map.shape[2:], size)
        else F.interpolate(feature_map, tuple(size), mode="bilinear")
    )


def _convolution(in_chans: int, out_chans: int, stride: int = 1) -> nn.Sequential:
    # An even kernel keeps a halved map centred where bilinear resizing takes it to be.
    conv = nn.Conv2d(in_chans, out_chans, 2 + stride, stride, 1, bias=False)
    return nn.Sequential(conv, BatchNorm2d(out_chans), nn.ReLU())  # In place, it would rewrite what hooks see.


class LinearDecoder(nn.Module):
    """LayerNorm and a linear layer on the last layer's tokens."""

    taps = 1

    def __init__(self, dim: int, num_classes: int) -> None:
        super().__init__()
        self.norm, self.fc = nn.LayerNorm(dim, eps=1e-6), nn.Linear(dim, num_classes)

    def forward(self, layers: Sequence[Tensor], grid: tuple[int, int], images: Tensor) -> Float[Tensor, "b k h w"]:
        return _to_feature_map(project(layers[-1], self.fc, norm=self.norm), grid)


class Lateral(nn.Module):
    """Projects each token to `scale` × `scale` pixels of a feature map."""

    def __init__(self, dim: int, width: int, scale: int) -> None:
        super().__init__()
        self.scale, self.norm, self.fc = scale, nn.LayerNorm(dim, eps=1e-6), nn.Linear(dim, width * scale**2)

    def forward(self, tokens: Float[Tensor, "b n d"], grid: tuple[int, int]) -> Float[Tensor, "b width h w"]:
        x = project(tokens, self.fc, norm=self.norm).unflatten(2, (self.scale, self.scale, -1)).unflatten(1, grid)
        return x.transpose(2, 3).flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)


class PyramidDecoder(nn.Module):
    """Semantic FPN (Kirillov, Girshick, He and Dollár, 2019) on the tokens of four depths, the earliest finest.

    BiXT's paper does not give its levels. Ours run from the tokens' own stride down to about 4 pixels, with one
    convolution each: the trunk has seen the whole image, so nothing coarser is needed. With `detail_chans`, two small
    convolutions of the pixels join the finest level, for what is thinner than a token. With `residual`, the pyramid
    corrects the logits of a linear decoder. Both are our additions.
    """

    taps = 4

    def __init__(
        self, dim: int, num_classes: int, *, stride: int, width: int, detail_chans: int, residual: bool = False
    ) -> None:
        super().__init__()
        max_factor = 4 if stride >= 4 * _MIN_STRIDE else 2 if stride >= 2 * _MIN_STRIDE else 1
        self.factors = [min(max_factor, factor) for factor in (4, 2, 1, 1)]
        self.laterals = nn.ModuleList(Lateral(dim, width, min(2, factor)) for factor in self.factors)
        self.levels = nn.ModuleDict({str(factor): _convolution(width, width) for factor in sorted(set(self.factors))})
        self.detail = None
        if detail_chans:
            halvings = [_convolution(detail_chans, 16, 2), _convolution(16, width, 2 if stride / max_factor > 2 else 1)]
            self.detail = nn.Sequential(*halvings)
        self.fc = nn.Conv2d(width, num_classes, 1)
        self.linear = LinearDecoder(dim, num_classes) if residual else None

    def forward(self, layers: Sequence[Tensor], grid: tuple[int, int], images: Tensor) -> Float[Tensor, "b k h w"]:
        above: Tensor | None = None
        for name, level in self.levels.items():
            factor = int(name)
            size: Any = grid[0] * factor, grid[1] * factor
            parts = []
            if self.detail is not None and factor == self.factors[0] and all(side >= 4 for side in images.shape[2:]):
                parts.append(self.detail(images.contiguous(memory_format=torch.channels_last)))
                size = tuple(map(sym_max, size, parts[0].shape[2:])) if factor < 4 else parts[0].shape[2:]
            members = zip(self.laterals, layers, self.factors, strict=True)
            parts += [lateral(tokens, grid) for lateral, tokens, own in members if own == factor]
            above = None if above is None else _resized(above, size)
            x = sum((_resized(part, size) for part in parts[1:]), _resized(parts[0], size))
            # The sum of all levels so far goes to the next finer level, and is also what the classifier reads.
            above = level(x) if above is None else above + level(x + above)
        logits = self.fc(above)
        return logits if self.linear is None else logits + _resized(self.linear(layers, grid, images), logits.shape[2:])
