"""Tree Cross Attention (Feng, Tung, Hajimirsadeghi, Bengio and Ahmed, 2024) in batched PyTorch.

The scores computed on the way down are those of the final attention too. Queries come last in their layout, since the
other axes are short.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.ops.exported import is_exporting
from foveal.ops.tree.layout import Layout

ABSENT = -1e38  # The score of a node with no real token below it. Finite, so that a softmax over none is not NaN.

Scores = Float[Tensor, "b h levels branching m"]


class Tree(NamedTuple):
    layout: Layout
    table: Float[Tensor, "b rows two_dims"]  # Each node's key and then its value. Finite where there is no node.
    valid: Bool[Tensor, "b rows"] | None = None  # None when no token is masked.
    boxes: Float[Tensor, "b rows box"] | None = None  # Lowest corner, highest corner, log of the number of tokens.


class QueryGeometry(NamedTuple):
    points: Float[Tensor, "b m axes"]  # Where the queries lie.
    slopes: Float[Tensor, "3 h"]


class TreeOutput(NamedTuple):
    out: Float[Tensor, "b m dim"]
    scores: Scores
    path: Int[Tensor, "b steps m"]  # Which child was opened at each step.
    log_sum: Float[Tensor, "b h m"]  # Log of the final softmax's denominator; 0 for an empty context.


def pick(table: Tensor, rows: Int[Tensor, "b ..."]) -> Tensor:
    """table[i, rows[i]] for each sample i."""
    return table[torch.arange(rows.shape[0], device=rows.device).view(-1, *[1] * (rows.ndim - 1)), rows]


def _pick_columns(table: Tensor, rows: Tensor, columns: slice) -> Tensor:
    """An exported graph has no views, so there a slice would copy the whole table."""
    return pick(table, rows)[..., columns] if is_exporting() else pick(table[..., columns], rows)


def distance_bias(boxes: Float[Tensor, "b ... m box"], geometry: QueryGeometry) -> Float[Tensor, "b h ... m"]:
    """Linear in the logs of 1 + the least and the greatest squared distance to a box, and of its count."""
    axes = geometry.points.shape[2]
    points = geometry.points.view(boxes.shape[0], *[1] * (boxes.ndim - 3), *geometry.points.shape[1:])
    below, above = boxes.narrow(-1, 0, axes) - points, points - boxes.narrow(-1, axes, axes)
    below, above = (
        below.to(geometry.slopes.dtype),
        above.to(geometry.slopes.dtype),
    )  # Large coords are subtracted in float64.
    least, greatest = torch.maximum(below, above).relu(), torch.minimum(below, above)
    logs = least.square().sum(-1).log1p(), greatest.square().sum(-1).log1p(), boxes[..., -1].to(below.dtype)
    slopes = geometry.slopes.view(3, -1, *[1] * (boxes.ndim - 2))
    return logs[0][:, None] * slopes[0] + logs[1][:, None] * slopes[1] + logs[2][:, None] * slopes[2]


def head_policies(scores: Scores) -> Scores:
    """Each head's weights over the siblings. Their mean over the heads is the policy."""
    return scores.softmax(-2) * (scores > ABSENT)


def descend(
    queries: Float[Tensor, "b m dim"], tree: Tree, num_heads: int, geometry: QueryGeometry | None, noise: Tensor | None
) -> tuple[Scores, Int[Tensor, "b steps m"]]:
    """Open the likeliest child at each step. `noise` (b, steps, branching, m) multiplies the policy first."""
    layout, dim, wide = tree.layout, queries.shape[2], torch.promote_types(queries.dtype, torch.float32)
    heads = queries.to(wide).unflatten(2, (num_heads, -1))[:, None] * (dim // num_heads) ** -0.5
    node = queries.new_zeros(queries.shape[:2], dtype=torch.long)
    each, offsets = torch.arange(layout.branching, device=node.device)[:, None], layout.offsets()
    visited, path = [], [node[:, None][:, :0]]
    for step, (level, size) in enumerate(reversed(list(enumerate(layout.sizes())))):
        children = node[:, None] * layout.branching + each
        rows = children + offsets[level]
        keys = _pick_columns(tree.table, rows, slice(dim)).unflatten(3, (num_heads, -1))
        scores = (heads * keys).sum(4).permute(0, 3, 1, 2)
        if geometry is not None and tree.boxes is not None:
            scores = scores + distance_bias(pick(tree.boxes, rows), geometry)
        real = children < size if tree.valid is None else (children < size) & pick(tree.valid, rows)
        visited.append(scores.where(real[:, None], ABSENT))
        if level:
            policy = head_policies(visited[-1].detach()).mean(1)
            # Whatever the noise, only a child with some weight may win, or else the first, which always exists.
            choice = (policy if noise is None else (policy * noise[:, step]).clamp(min=0)).nan_to_num(0).argmax(1)
            path.append(choice[:, None])
            node = node * layout.branching + choice
    return torch.stack(visited, 2), torch.cat(path, 1)


def opened(path: Int[Tensor, "b steps m"], branching: int) -> Bool[Tensor, "b levels branching m"]:
    each = torch.arange(branching, device=path.device)[:, None]
    return torch.cat([path, path.new_full((path.shape[0], 1, path.shape[2]), -1)], 1)[:, :, None] == each


def final_weights(
    scores: Scores, path: Tensor | None, gates: Tensor | None = None
) -> tuple[Scores, Float[Tensor, "b h m"]]:
    """One softmax over the nodes that were visited and not opened, and the log of its denominator.

    With no `path`, none was opened. `gates` (b, levels, branching, m) must equal that selection in value. It is there
    to carry a gradient.
    """
    real = scores > ABSENT
    kept = real if path is None else ~opened(path, scores.shape[3])[:, None]
    top = scores.detach().where(kept, ABSENT).amax((2, 3), keepdim=True)
    top = top.where(top != ABSENT, 0)
    # An opened node may score far above the others, and its gate of zero must not meet an infinity.
    terms = (scores - top).where(~(scores > top), 0).exp() * real * (kept if gates is None else gates[:, None])
    total = terms.sum((2, 3), keepdim=True)
    total = total.where(total != 0, 1)
    return terms / total, (total.log() + top)[:, :, 0, 0]


def straight_through(scores: Scores, path: Tensor, noise: Tensor, temperature: float) -> Tensor:
    """Gates for `final_weights` that pass the gradient of a Gumbel-softmax relaxation of each choice."""
    policy = head_policies(scores[:, :, :-1]).mean(1)
    soft = (((policy + 1e-20).log() + noise.log()) / temperature).softmax(2)
    hard = opened(path, scores.shape[3])
    choices = hard + F.pad(soft - soft.detach(), (0, 0, 0, 0, 0, 1))
    taken = (choices * hard).sum(2, keepdim=True)[:, :-1]
    reached = F.pad(taken, (0, 0, 0, 0, 1, 0), value=1.0).cumprod(1)
    return reached * (1 - choices)


def tree_attention(
    queries: Float[Tensor, "b m dim"],
    tree: Tree,
    num_heads: int,
    geometry: QueryGeometry | None = None,
    noise: Tensor | None = None,
    temperature: float | None = None,
) -> TreeOutput:
    """With a `temperature`, the choices get the gradient of their relaxation."""
    scores, path = descend(queries, tree, num_heads, geometry, noise)
    gates = None if temperature is None or noise is None else straight_through(scores, path, noise, temperature)
    weights, log_sum = final_weights(scores, path, gates)
    values = _pick_columns(tree.table, tree.layout.rows(path), slice(queries.shape[2], None))
    values = values.unflatten(4, (num_heads, -1))
    out = (weights.permute(0, 2, 3, 4, 1)[..., None] * values).sum((1, 2))
    return TreeOutput(out.flatten(2).to(queries.dtype), scores, path, log_sum)
