"""Layers whose result in training depends on the whole batch, however many processes share it."""

from typing import Any

import torch
from torch import Tensor, nn

from foveal.parallel import rows


class Dropout(nn.Dropout):
    """Dropout whose mask does not depend on the number of processes. The first axis is the batch."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p):
            return x
        return x * rows.rand(*x.shape, device=x.device, draw=self._factors).to(x.dtype)

    def _factors(self, shape: Any, **options: Any) -> Tensor:
        return torch.empty(shape, **options).bernoulli_(1 - self.p) / max(1 - self.p, 1e-12)


def sync_batch_norm(norm: Any, x: Tensor, real: Tensor | None = None) -> Tensor:
    """A training step of BatchNorm over axis 1. torch's SyncBatchNorm has no mask, and runs on GPUs only.

    With `real`, which broadcasts against `x`, only those elements count, and the running variance is the biased one.
    """
    wide, axes = x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.ndim)]
    count: Any = rows.global_count(x.numel() // x.shape[1]) if real is None else rows.all_sum(real.sum()).clamp(min=1)

    def mean_of(y: Tensor) -> Tensor:
        return rows.all_sum((y if real is None else y * real).sum(axes, keepdim=True)) / count

    centred = wide - (mean := mean_of(wide))
    variance = mean_of(centred.square())
    with torch.no_grad():
        norm.running_mean.lerp_(mean.flatten(), norm.momentum)
        norm.running_var.lerp_(variance.flatten() * (count / max(1, count - 1) if real is None else 1), norm.momentum)
        norm.num_batches_tracked += real is None
    scale = (variance + norm.eps).rsqrt()
    if norm.weight is None:
        return (centred * scale).to(x.dtype)
    return torch.addcmul(norm.bias.view_as(mean), centred, norm.weight.view_as(mean) * scale).to(x.dtype)


class BatchNorm1d(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        return sync_batch_norm(self, x) if self.training and rows.is_split() else super().forward(x)


class BatchNorm2d(nn.BatchNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        return sync_batch_norm(self, x) if self.training and rows.is_split() else super().forward(x)
