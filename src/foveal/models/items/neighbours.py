"""Nearest and farthest points. Neither padding nor the rest of the batch changes a result."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.ops.backend import upcast
from foveal.ops.exported import is_exporting

_MAX_DISTANCES = 2**22  # Distances computed at a time.


def _squared_distances(a: Float[Tensor, "b 3 m"], b: Float[Tensor, "b 3 n"]) -> Float[Tensor, "b m n"]:
    """Computed axis by axis, since the rounding of a matmul depends on its shape."""
    total = (a[:, 0, :, None] - b[:, 0, None]).square_()
    for axis in (1, 2):
        total += (a[:, axis, :, None] - b[:, axis, None]).square_()
    return total


def _as_float32(x: Float[Tensor, "b m 3"], points: Float[Tensor, "b n 3"], mask: Tensor | None) -> Tensor:
    """Cast to float32. float64 is first made relative to a real point, since a scan may lie far from the origin."""
    if x.dtype == torch.float64:
        x = x - (points[:, :1] if mask is None else select_points(points, mask.int().argmax(1, keepdim=True)))
    return x.float()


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
    centres, points = _as_float32(centres, points, mask), _as_float32(points, points, mask)
    points_t, (batch, length) = points.mT.contiguous(), points.shape[:2]
    if mask is not None:
        points_t = points_t.where(mask[:, None], torch.inf)
    if is_exporting():
        return _nearest_exported(centres.mT, points_t, count)
    found = []
    for chunk in centres.mT.split(max(1, _MAX_DISTANCES // max(1, batch * length)), 2):
        keys = distances = _squared_distances(chunk, points_t)
        if stable:  # Floats that are not negative sort as their bits do.
            keys = distances.view(torch.int32).long() << 32 | torch.arange(length, device=points.device)
        chosen = keys.topk(min(count, length), largest=False).indices
        found.append((chosen, distances.gather(2, chosen)))
    indices, distances = (torch.cat(parts, 1) for parts in zip(*found, strict=True))
    return indices if mask is None else indices.where(distances.isfinite(), indices[..., :1]), distances


def _nearest_exported(centres: Tensor, points_t: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """In one part and with a fixed `count`, so that the lengths stay dynamic. ONNX cannot read a float's bits."""
    distances = F.pad(_squared_distances(centres, points_t), (0, count), value=torch.inf)
    # A point's index goes into the bits that float64 has beyond float32.
    positions = torch.arange(distances.shape[2], device=points_t.device).double()
    keys = distances.clamp(2.0**-120, 2.0**120).double() * (positions + 2.0**52)
    indices = keys.topk(count, largest=False).indices
    distances = distances.gather(2, indices)
    return indices.where(distances < torch.inf, indices[..., :1]), distances


@torch.no_grad()
def farthest(points: Float[Tensor, "b n 3"], mask: Bool[Tensor, "b n"] | None, count: int) -> Int[Tensor, "b count"]:
    """Farthest-point sampling from the point farthest from the origin. Every prefix of the result is such a sample."""
    points_t, min_distances = (
        _as_float32(points, points, mask).mT.contiguous(),
        upcast(points).mT.contiguous().square().sum(1),
    )
    min_distances = min_distances if mask is None else min_distances.where(mask, -1)
    start = (
        points_t,
        min_distances.where(min_distances < 0, torch.inf).float(),
        min_distances.argmax(1, keepdim=True),
        count,
    )
    if is_exporting():
        return _sample_exported(*start)
    return torch.ops.foveal.farthest(*start) if torch.compiler.is_compiling() else _sample(*start)


def _update_distances(min_distances: Tensor, points_t: Tensor, last: Int[Tensor, "b 1"]) -> Float[Tensor, "b n"]:
    """Each point's squared distance from the sample, once `last` has joined that."""
    return min_distances.minimum((points_t - points_t.gather(2, last[:, None].expand(-1, 3, -1))).square().sum(1))


def _sample(points_t: Tensor, min_distances: Tensor, first: Tensor, count: int) -> Tensor:
    chosen = [first]
    for _ in range(count - 1):
        min_distances = _update_distances(min_distances, points_t, chosen[-1])
        chosen.append(min_distances.argmax(1, keepdim=True))
    return torch.cat(chosen, 1)


# One op to the compiler, which would otherwise unroll a step for every other point.
torch.library.define(
    "foveal::farthest", "(Tensor points_t, Tensor min_distances, Tensor first, SymInt count) -> Tensor"
)
torch.library.impl("foveal::farthest", "default", _sample)
torch.library.register_fake("foveal::farthest", lambda _, __, first, count: first.new_empty(first.shape[0], count))


def _sample_exported(points_t: Tensor, min_distances: Tensor, first: Tensor, count: int) -> Tensor:
    """`_sample` as a loop in the graph, so that the number of points stays dynamic."""

    def unfinished(step_index: Tensor, *others: Tensor) -> Tensor:
        return step_index < others[-1].amax(0)

    def step(
        step_index: Tensor, min_distances: Tensor, last: Tensor, chosen: Tensor, points_t: Tensor, step_indices: Tensor
    ) -> Any:
        min_distances = _update_distances(min_distances, points_t, last)
        last = min_distances.argmax(1, keepdim=True)
        return step_index + 1, min_distances, last, chosen.where(step_indices <= step_index, last)

    step_indices = torch.arange(count, device=points_t.device)
    state = step_indices.new_zeros(()), min_distances, first, first + torch.zeros_like(step_indices)
    return torch.ops.higher_order.while_loop(unfinished, step, state, (points_t, step_indices))[3]


def select_points(x: Float[Tensor, "b n d"], indices: Int[Tensor, "b m"]) -> Float[Tensor, "b m d"]:
    return x.flatten(0, 1).index_select(0, flat_indices(indices, x.shape[1]).flatten()).unflatten(0, indices.shape)


def flat_indices(indices: Int[Tensor, "b ..."], length: int) -> Int[Tensor, "b ..."]:
    """Indices into the batch's clouds laid end to end."""
    return indices + torch.arange(indices.shape[0], device=indices.device).view(-1, *[1] * (indices.ndim - 1)) * length


def pool_neighbours(
    x: Float[Tensor, "b n d"], indices: Int[Tensor, "b m k"], weights: Tensor | None
) -> Float[Tensor, "b m d"]:
    """The weighted sum of each group of k points, or with no `weights` their maximum."""
    bags, table = flat_indices(indices, x.shape[1]), x.flatten(0, 1)
    if is_exporting():  # ONNX would run embedding_bag as a loop over the groups.
        members = F.embedding(bags, table)
        return members.amax(2) if weights is None else (members * weights[..., None]).sum(2)
    mode, each = ("max", None) if weights is None else ("sum", weights.flatten(0, 1).to(x.dtype))
    return F.embedding_bag(bags.flatten(0, 1), table, mode=mode, per_sample_weights=each).unflatten(0, bags.shape[:2])
