"""Nearest and farthest points. Neither padding nor the rest of the batch changes a result."""

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

_MOST_DISTANCES = 2**22  # At a time.


def _squared_distances(a: Float[Tensor, "b 3 m"], b: Float[Tensor, "b 3 n"]) -> Float[Tensor, "b m n"]:
    """Axis by axis, since the rounding of a matrix product depends on its shape."""
    total = (a[:, 0, :, None] - b[:, 0, None]).square_()
    for axis in (1, 2):
        total += (a[:, axis, :, None] - b[:, axis, None]).square_()
    return total


@torch.no_grad()
def nearest(
    centres: Float[Tensor, "b m 3"],
    points: Float[Tensor, "b n 3"],
    mask: Bool[Tensor, "b n"] | None,
    count: int,
    *,
    stable: bool,
) -> tuple[Int[Tensor, "b m k"], Float[Tensor, "b m k"]]:
    """Indices and squared distances. If a cloud has too few points, the rest repeat the nearest, infinitely far away.

    With `stable`, a tie goes to the earlier point, which takes twice as long.
    """
    across, (batch, length) = points.float().mT.contiguous(), points.shape[:2]
    if mask is not None:
        across = across.where(mask[:, None], torch.inf)
    found = []
    for some in centres.float().mT.split(max(1, _MOST_DISTANCES // max(1, batch * length)), 2):
        keys = distances = _squared_distances(some, across)
        if stable:  # Floats that are not negative sort as their bits do.
            keys = distances.view(torch.int32).long() << 32 | torch.arange(length, device=points.device)
        chosen = keys.topk(min(count, length), largest=False).indices
        found.append((chosen, distances.gather(2, chosen)))
    indices, distances = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    return indices if mask is None else indices.where(distances.isfinite(), indices[..., :1]), distances


@torch.no_grad()
def farthest(points: Float[Tensor, "b n 3"], mask: Bool[Tensor, "b n"] | None, count: int) -> Int[Tensor, "b count"]:
    """Farthest-point sampling from the point farthest from the origin. Every start of the result is such a sample."""
    across = points.float().mT.contiguous()
    gaps = across.square().sum(1)
    gaps = gaps if mask is None else gaps.where(mask, -1)
    chosen = [gaps.argmax(1, keepdim=True)]
    gaps = gaps.where(gaps < 0, torch.inf)
    for _ in range(count - 1):
        last = across.gather(2, chosen[-1][:, None].expand(-1, 3, -1))
        gaps = gaps.minimum((across - last).square_().sum(1))
        chosen.append(gaps.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


def taken(x: Float[Tensor, "b n d"], indices: Int[Tensor, "b m"]) -> Float[Tensor, "b m d"]:
    return x.flatten(0, 1).index_select(0, flat(indices, x.shape[1]).flatten()).unflatten(0, indices.shape)


def flat(indices: Int[Tensor, "b ..."], length: int) -> Int[Tensor, "b ..."]:
    """Indices into the batch's clouds laid end to end."""
    return indices + torch.arange(len(indices), device=indices.device).view(-1, *[1] * (indices.ndim - 1)) * length
