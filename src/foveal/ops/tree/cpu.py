"""The fused CPU kernels of tree attention, as torch ops."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.registration import Op
from foveal.ops.tree import reference
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import QueryGeometry, Tree


def _fused_layer(queries: Tensor, table: Tensor, valid: Tensor | None, *rest: Any) -> Tensor:
    *weights, sizes = rest
    out = queries.new_empty(queries.shape)
    native.call("tree_layer", native.contiguous(queries, table, valid, *weights, out), *sizes)
    return out


_fused_layer_op = Op(
    "tree_layer",
    "(Tensor queries, Tensor table, Tensor? valid, Tensor query_weight, Tensor out_weight, Tensor out_bias, "
    "SymInt[] sizes) -> Tensor",
    kernel=_fused_layer,
    fake=lambda queries, *_: queries.new_empty(queries.shape),
)


def fused_layer(queries: Tensor, tree: Tree, num_heads: int, *weights: Tensor) -> Tensor:
    """The whole layer, without gradients: query projection, greedy descent, attention and output projection."""
    return _fused_layer_op(queries, tree.table, tree.valid, *weights, (*tree.layout, num_heads))


def _outputs(queries: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    (batch, count, _), (*layout, heads) = queries.shape, rest[-1]
    levels = len(Layout(*layout).sizes())
    return (
        queries.new_empty(queries.shape),
        queries.new_empty(batch, heads, levels, layout[2], count),
        queries.new_empty(batch, levels - 1, count, dtype=torch.long),
        queries.new_empty(batch, heads, count),
    )


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, noise, sizes = arguments
    out, scores, path, log_sum = _outputs(*arguments)
    steps = (noise, path) if path.numel() else (None, None)
    native.call("tree", native.contiguous(*inputs, *steps, out, scores, log_sum), *sizes)
    return out, scores, path, log_sum


def _gradients(queries: Tensor, table: Tensor, rows: Tensor, weights: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return queries.new_empty(queries.shape), table.new_zeros(table.shape), weights.new_empty(weights.shape)


def _backward(*arguments: Tensor) -> tuple[Tensor, ...]:
    grads = _gradients(*arguments)
    native.call("tree_backward", native.contiguous(*arguments, *grads))
    return grads


forward = Op(
    "tree",
    "(Tensor queries, Tensor table, Tensor? valid, Tensor? boxes, Tensor? points, Tensor? slopes, Tensor? noise, "
    "SymInt[] sizes) -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_forward,
    fake=_outputs,
)
backward = Op(
    "tree_backward",
    "(Tensor queries, Tensor table, Tensor rows, Tensor weights, Tensor grad, Tensor grad_scores) "
    "-> (Tensor, Tensor, Tensor)",
    kernel=_backward,
    fake=_gradients,
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.sizes = inputs[-1]
    ctx.save_for_backward(*inputs[:-1], *output[:3])


def _differentiate(ctx: Any, grad: Tensor, grad_scores: Tensor, _: Any, grad_log_sum: Tensor) -> tuple[Any, ...]:
    *inputs, out, scores, path = ctx.saved_tensors
    layout, heads = Layout(*ctx.sizes[:3]), ctx.sizes[3]
    if torch.is_grad_enabled():

        def recompute(queries: Any, table: Any, valid: Any, boxes: Any, points: Any, slopes: Any, noise: Any) -> Any:
            geometry = None if points is None else QueryGeometry(points, slopes)
            return reference.tree_attention(queries, Tree(layout, table, valid, boxes), heads, geometry, noise)

        return *native.differentiable_gradients(recompute, inputs, [grad, grad_scores, path, grad_log_sum]), None

    queries, table, _, boxes, points, slopes, _ = inputs
    weights, rows = reference.final_weights(scores, path)[0], layout.rows(path)
    # The part of the softmax's gradient that needs no values. The kernel adds the rest.
    shared = grad_log_sum - (grad * out).unflatten(2, (heads, -1)).sum(3).mT
    grad_scores = grad_scores * (scores > reference.ABSENT) + weights * shared[:, :, None, None]
    grad_queries, grad_table, grad_scores = backward(queries, table, rows, weights, grad, grad_scores)
    geometry_grads: Any = None, None, None
    if points is not None:

        def bias(boxes: Tensor, points: Tensor, slopes: Tensor) -> Tensor:
            return reference.distance_bias(reference.pick(boxes, rows), QueryGeometry(points, slopes))

        geometry_grads = torch.func.vjp(bias, boxes, points, slopes)[1](grad_scores)
    return grad_queries, grad_table, None, *geometry_grads, None, None


forward.set_derivative(_differentiate, _save)
