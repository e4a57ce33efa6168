"""Layers that own parameters."""

from foveal.nn.bidirectional import BiCrossAttention

__all__ = ["BiCrossAttention"]
