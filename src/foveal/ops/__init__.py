"""Functions of tensors. Each has a PyTorch reference, which is its specification, and fused kernels."""

from foveal.ops.bidirectional import bidirectional_attention
from foveal.ops.scan import selective_scan
from foveal.ops.scan.mamba_ssm import selective_scan_fn

__all__ = ["bidirectional_attention", "selective_scan", "selective_scan_fn"]
