"""The leaf order and the nodes' boxes, for tokens that have coordinates."""

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.ops.exported import is_exporting
from foveal.ops.sorting import stable_order
from foveal.ops.tree.layout import Layout, level_sizes
from foveal.ops.tree.reference import pick


def in_groups(x: Tensor, size: int, fill: float = 0) -> Tensor:
    """Axis 1 as (groups, size), with the last group filled up."""
    if missing := -x.shape[1] % size:
        x = F.pad(x, (0, 0) * (x.ndim - 2) + (0, missing), value=fill)
    return x.unflatten(1, (x.shape[1] // size, size))


def _prime_factors(number: int) -> list[int]:
    factors, factor = [], 2
    while number > 1:
        if number % factor:
            factor += 1
        else:
            factors.append(factor)
            number //= factor
    return factors


@torch.no_grad()
def kd_order(coords: Float[Tensor, "b n axes"], mask: Bool[Tensor, "b n"] | None, branching: int) -> Int[Tensor, "b n"]:
    """The token at each leaf. Every node is cut along its own widest axis, and masked tokens go to the end.

    A node with 8 children is halved three times, so that they come out as blocks and not as thin slices.
    """
    batch, length, axes = coords.shape
    order = torch.arange(length, device=coords.device).expand(batch, -1)
    coords = coords.to(torch.promote_types(coords.dtype, torch.float32)).nan_to_num()
    coords = coords if mask is None else coords.where(mask[..., None], torch.inf)
    if not is_exporting() and (axes == 1 or not coords.numel()):
        return stable_order(coords[..., 0])
    levels = len(level_sizes(length, branching))
    span = branching**levels
    for factor in _prime_factors(branching) * (levels - 1) or [length]:
        whole, span = span, span // factor
        if levels > 1 and span >= length:  # The root has few children, and this cut would leave all on one side.
            continue
        points = in_groups(pick(coords, order), min(whole, length), torch.inf).mT.contiguous()
        extent = points.nan_to_num(posinf=-torch.inf).amax(3) - points.amin(3)
        along = points.gather(2, extent.argmax(2)[..., None, None].expand(-1, -1, 1, points.shape[3]))[:, :, 0]
        order = in_groups(order, min(whole, length)).gather(2, stable_order(along)).flatten(1)[:, :length]
    return order


def node_boxes(coords: Float[Tensor, "b n axes"], mask: Tensor | None, layout: Layout) -> Float[Tensor, "b rows box"]:
    """Each node's bounding box and log token count, from the leaves' coordinates in their order."""
    count = coords.new_ones(*coords.shape[:2], 1) if mask is None else mask[..., None].to(coords.dtype)
    corners, levels = torch.cat([coords, -coords], 2).where(count > 0, torch.inf), []
    for _ in layout.sizes():
        corners, count = in_groups(corners, layout.branching, torch.inf), in_groups(count, layout.branching)
        low, high = corners.where(count > 0, 0).unflatten(3, (2, coords.shape[2])).unbind(3)
        levels.append(torch.cat([low, -high, count.clamp(min=1).log()], 3).flatten(1, 2))
        corners, count = corners.amin(2), count.sum(2)
    boxes = torch.cat(levels, 1)
    return F.pad(boxes, (0, 0, 0, layout.offsets()[-1] - boxes.shape[1]))
