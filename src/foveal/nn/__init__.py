"""Layers that own parameters."""

from foveal.nn.bidirectional import BiCrossAttention
from foveal.nn.decayed import DefocusAttention, DefocusRetention
from foveal.nn.indirect import IndirectAttention
from foveal.nn.indirect_decoder import IndirectDecoder
from foveal.nn.mamba import DefocusMamba
from foveal.nn.tree import TreeCrossAttention
from foveal.nn.tree_memory import TreeMemory
from foveal.nn.tree_policy import TreeSample, policy_loss

__all__ = [
    "BiCrossAttention",
    "DefocusAttention",
    "DefocusMamba",
    "DefocusRetention",
    "IndirectAttention",
    "IndirectDecoder",
    "TreeCrossAttention",
    "TreeMemory",
    "TreeSample",
    "policy_loss",
]
