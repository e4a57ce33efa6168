"""Convolutions along sequences of unequal lengths. Padding reads as the zeros beyond a sequence's end do."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.nn.batchwise import BatchNorm1d, sync_batch_norm
from foveal.nn.fused import project
from foveal.nn.init import lecun_init, linear
from foveal.nn.padding import Mask, explicit_mask, zero_padding
from foveal.ops.exported import is_exporting
from foveal.parallel import rows


class MaskedBatchNorm(BatchNorm1d):
    """BatchNorm over the last axis, with statistics from the real elements alone. Eval mode uses the running ones."""

    def forward(self, x: Float[Tensor, "b n c"], mask: Mask = None) -> Float[Tensor, "b n c"]:
        flat, kept = x.flatten(0, 1), (self.running_mean, self.running_var)
        if not self.training or rows.global_count(len(flat)) < 2:
            return F.batch_norm(flat, *kept, self.weight, self.bias, eps=self.eps).view_as(x)
        return (super().forward(flat) if mask is None else sync_batch_norm(self, flat, mask.reshape(-1, 1))).view_as(x)


class Convolution(nn.Conv2d):
    """Keeps the length. A causal one ends at each element, and any other is centred on it."""

    def __init__(self, in_chans: int, out_chans: int, size: int, *, dilation: int = 1, causal: bool) -> None:
        reach = (size - 1) * dilation
        padding = 0, reach if causal else reach // 2
        super().__init__(in_chans, out_chans, (1, size), padding=padding, dilation=(1, dilation), bias=False)
        lecun_init(self)

    def forward(self, x: Float[Tensor, "b n c"]) -> Float[Tensor, "b n out"]:
        # As an image of one row with its channels last, which is the layout that the tokens already have.
        return super().forward(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1)[:, 0, : x.shape[1]]


def pooled(x: Float[Tensor, "b n c"], mask: Mask, stride: int) -> tuple[Float[Tensor, "b m c"], Mask]:
    """The mean of the real elements in each run of `stride`."""
    if stride == 1:
        return zero_padding(x, mask), mask
    count = (x.shape[1] + stride - 1) // stride  # ONNX would round a negative quotient the other way.
    short = count * stride - x.shape[1]
    if mask is None and not is_exporting() and not short:
        return x.unflatten(1, (-1, stride)).mean(2), None
    counts = F.pad(explicit_mask(mask, x), (0, short)).unflatten(1, (count, stride)).sum(2)
    sums = F.pad(zero_padding(x, mask), (0, 0, 0, short)).unflatten(1, (count, stride)).sum(2)
    return sums / counts.clamp(min=1)[..., None], None if mask is None else counts > 0


class FilterBank(nn.Module):
    """Filters at dilations 1, 2, 4 ..., whose rectified responses are averaged into tokens. This is our addition.

    Each of the `layers` after the first is a residual convolution over those tokens.
    """

    def __init__(
        self,
        in_chans: int,
        dim: int,
        *,
        filters: int,
        size: int,
        octaves: int,
        stride: int,
        causal: bool,
        layers: int = 1,
    ) -> None:
        super().__init__()
        self.stride, each = stride, -(-filters // octaves)
        self.filters = nn.ModuleList(
            Convolution(in_chans, each, size, dilation=2**octave, causal=causal) for octave in range(octaves)
        )
        self.norm, self.token_norm = MaskedBatchNorm(each * octaves), MaskedBatchNorm(dim)
        self.mix = linear(each * octaves, dim)
        self.more = nn.ModuleList(Convolution(dim, dim, 3, dilation=2**i, causal=causal) for i in range(layers - 1))
        self.more_norms = nn.ModuleList(MaskedBatchNorm(dim) for _ in range(layers - 1))

    def forward(self, x: Float[Tensor, "b n c"], mask: Mask) -> tuple[Float[Tensor, "b m d"], Mask]:
        x = zero_padding(x, mask)
        responses = torch.cat([convolution(x) for convolution in self.filters], 2)
        x, mask = pooled(F.relu(self.norm(responses, mask)), mask, self.stride)
        x = self.token_norm(project(x, self.mix), mask)
        for convolution, norm in zip(self.more, self.more_norms, strict=True):
            x = x + norm(convolution(zero_padding(F.relu(x), mask)), mask)
        return x, mask
