"""Tensors of which `fully_shard` has left this process a part. Plain ones pass unchanged."""

from typing import Any

from torch import Tensor


def is_sharded(x: Tensor) -> bool:
    return hasattr(x, "device_mesh")  # Importing DTensor takes most of a second.


def full_tensor(x: Any) -> Tensor:
    """Every process must ask."""
    return x.full_tensor() if is_sharded(x) else x


def shard_like(x: Tensor, like: Any) -> Tensor:
    """This process's part of `x`, if it has the shape of a sharded tensor. Every process has all of `x`."""
    if not is_sharded(like) or x.shape != like.shape:
        return x
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None)
