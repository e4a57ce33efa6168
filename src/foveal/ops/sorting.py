"""A stable sort that can be exported."""

import torch
from jaxtyping import Int
from torch import Tensor

from foveal.ops.exported import is_exporting


def stable_order(x: Tensor, *, descending: bool = False) -> Int[Tensor, "..."]:
    """The indices that sort the last axis, with equal values in their original order."""
    if not is_exporting():
        return x.argsort(dim=-1, descending=descending, stable=True)
    # ONNX export has no stable sort. So each run of equal values is numbered, and sorted again by its indices.
    values, order = x.sort(dim=-1, descending=descending)
    indices = torch.arange(x.shape[-1], device=x.device)
    runs = (values != values.index_select(-1, (indices - 1).clamp(min=0))).long().cumsum(-1)
    return order.gather(-1, (runs * x.shape[-1] + order).sort(dim=-1).indices)
