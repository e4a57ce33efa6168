"""Operations on all leaves of a tree, at a cost linear in the context: full attention, and attention maps."""

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.ops.bidirectional import attention, reference
from foveal.ops.exported import is_exporting
from foveal.ops.tree.geometry import in_groups
from foveal.ops.tree.reference import ABSENT, QueryGeometry, Tree, TreeOutput, distance_bias, final_weights

_MAX_SCORES = 1 << 20  # Scores computed at a time, per head.


def attend_to_leaves(
    queries: Float[Tensor, "b m dim"], tree: Tree, num_heads: int, geometry: QueryGeometry | None
) -> tuple[Float[Tensor, "b m dim"], Float[Tensor, "b h m"] | None]:
    """The attention, and with distances also the log of its denominator."""
    length = tree.layout.length
    mask = None if tree.valid is None else tree.valid.narrow(1, 0, length)
    heads = queries.unflatten(2, (num_heads, -1)).transpose(1, 2)
    leaves = tree.table.narrow(1, 0, length).to(queries.dtype)
    keys, values = leaves.unflatten(2, (2, num_heads, -1)).permute(2, 0, 3, 1, 4)
    if geometry is None or tree.boxes is None:
        attend = reference.attention if is_exporting() else attention
        return attend(heads, keys, values, mask).transpose(1, 2).flatten(2), None
    if not length:
        return torch.zeros_like(queries), heads.new_zeros(heads.shape[:3])

    outs, sums, parts = [], [], [(heads, geometry.points)]
    if not is_exporting():  # A number of parts would fix the number of queries.
        size = max(1, _MAX_SCORES // max(1, len(queries) * length))
        parts = list(zip(heads.split(size, 2), geometry.points.split(size, 1), strict=True))
    for part, points in parts:
        scores = keys @ part.mT * keys.shape[3] ** -0.5
        scores = scores + distance_bias(
            tree.boxes.narrow(1, 0, length)[:, :, None], QueryGeometry(points, geometry.slopes)
        )
        scores = scores if mask is None else scores.where(mask[:, None, :, None], ABSENT)
        weights, log_sum = final_weights(scores[:, :, None], None)
        outs.append(weights[:, :, 0].mT.to(values.dtype) @ values)
        sums.append(log_sum)
    return torch.cat(outs, 2).transpose(1, 2).flatten(2), torch.cat(sums, 2)


def weights_over_leaves(result: TreeOutput, tree: Tree) -> Float[Tensor, "b h m n"]:
    """Each node's weight, divided evenly among the real leaves below it."""
    layout, weights = tree.layout, final_weights(result.scores, result.path)[0]
    real = weights.new_ones(len(weights), layout.length) if tree.valid is None else tree.valid[:, : layout.length]
    leaf_weights = weights.new_zeros(*weights.shape[:2], weights.shape[4], layout.length)
    visited = layout.children(result.path)
    for level, size in enumerate(layout.sizes()):
        span = layout.branching**level
        nodes = weights.new_zeros(*leaf_weights.shape[:3], size + layout.branching)
        nodes = nodes.scatter(
            3, visited[:, None, -1 - level].mT.expand(-1, weights.shape[1], -1, -1), weights[:, :, -1 - level].mT
        )
        each = nodes[..., :size] / in_groups(real, span).sum(2).clamp(min=1)[:, None, None]
        leaf_weights = leaf_weights + each.repeat_interleave(span, 3)[..., : layout.length]
    return leaf_weights * real[:, None, None]
