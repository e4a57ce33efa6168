"""Functions of tensors. Each has a PyTorch reference, which is its specification, and a fused CPU kernel."""

from foveal.ops.bidirectional import bidirectional_attention

__all__ = ["bidirectional_attention"]
