"""Helpers for tensors that `fully_shard` has sharded. Plain tensors pass through unchanged."""

from typing import Any

from torch import Tensor


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")  # Importing DTensor takes most of a second.


def full_tensor(x: Any) -> Tensor:
    """Gather a sharded tensor. Every process must call this."""
    return x.full_tensor() if is_sharded(x) else x


def shard_like(x: Tensor, like: Any) -> Tensor:
    """Shard `x`, which every process has in full, if `like` is sharded and has the same shape."""
    if not is_sharded(like) or x.shape != like.shape:
        return x
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None)
