"""Boxes as tensors, in fractions of an image."""

import torch
from jaxtyping import Float, Int
from torch import Tensor


def cxcywh_to_xyxy(boxes: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 4"]:
    """From centres and sizes to corners, clamped to the image."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1).clamp(0, 1)


def xyxy_to_cxcywh(boxes: Float[Tensor, "*batch 4"]) -> Float[Tensor, "*batch 4"]:
    """From corners to centres and sizes."""
    return torch.cat([(boxes[..., :2] + boxes[..., 2:]) / 2, boxes[..., 2:] - boxes[..., :2]], -1)


def pairwise_iou(a: Float[Tensor, "b m 4"], b: Float[Tensor, "b n 4"]) -> Float[Tensor, "b m n"]:
    """Intersection over union of boxes given as corners."""
    rows, columns = a.permute(2, 0, 1).contiguous()[..., None], b.permute(2, 0, 1).contiguous()[:, :, None]
    wide, high = ((rows[i + 2].minimum(columns[i + 2]) - rows[i].maximum(columns[i])).relu() for i in (0, 1))
    shared, (first, second) = wide * high, ((x[2] - x[0]) * (x[3] - x[1]) for x in (rows, columns))
    return shared / (first + second - shared).clamp(min=1e-12)


def coverage(boxes: Float[Tensor, "b m 4"], grid_sizes: Int[Tensor, "b 2"], rows: int, columns: int) -> Tensor:
    """(b, m, rows × columns): each patch's share of a box, which is given as corners. Padding has none."""
    sides = []
    for axis, count in enumerate((columns, rows)):
        low, high = (boxes[..., at, None] * grid_sizes[:, 1 - axis, None, None] for at in (axis, axis + 2))
        edges = torch.arange(count, device=boxes.device, dtype=boxes.dtype)
        sides.append((high.minimum(edges + 1) - low.maximum(edges)).relu() / (high - low).clamp(min=1e-6))
    return (sides[1][..., None] * sides[0][:, :, None]).flatten(2)
