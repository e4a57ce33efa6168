"""Functions of tensors. Each has a PyTorch reference, which is its specification, and fused kernels."""

from foveal.ops.bidirectional import bidirectional_attention
from foveal.ops.scan import selective_scan

__all__ = ["bidirectional_attention", "selective_scan"]
