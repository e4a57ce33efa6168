"""Which nodes of a k-d tree a query reads, and ordinary kriging on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.ops.exported import is_exporting, scan_op

BRANCHING, MOST_READ = 4, 256
FAR = 1e15  # Where empty nodes lie. No query may be further out than a thousandth of it.
_AT_ONCE = 8  # Nodes that a query may open in one round.
# A node opens if its radius exceeds the first share of its distance, less the second of the nearest row's. So the rim
# of a gap is read finely all round. The first is under 1, so that no summary hides a row beside the query.
_OF_DISTANCE, _OF_NEAREST = 0.8, 0.7
# What keeps the matrix positive definite in float32: shares of each diagonal entry, and of the largest.
_OWN_JITTER, _SHARED_JITTER = 1e-4, 1e-6


class Geometry(NamedTuple):
    """The first `BRANCHING` nodes are empty, and are every leaf's children."""

    centres: Float[Tensor, "nodes axes"]
    radii: Float[Tensor, " nodes"]
    first_children: Int[Tensor, " nodes"]
    spans: Int[Tensor, "nodes 2"]  # Where each node's leaves start and stop, among the leaves.
    top: Int[Tensor, " read"]  # Where every query starts. It holds as many nodes throughout.
    rounds: int


class Holes(NamedTuple):
    """What each query must not read, in training."""

    leaves: Int[Tensor, " m"]
    balls: Float[Tensor, "m ball"]  # The centre, from the query, and then the radius: minus infinity for none.


@torch.no_grad()
def retrieve(tree: Geometry, queries: Float[Tensor, "m axes"], holes: Holes | None = None) -> Int[Tensor, "m read"]:
    """Nodes that share no row. Each round opens the neediest, after Barnes and Hut, and keeps the nearest."""

    def depths(nodes: Tensor, balls: Tensor) -> Tensor:
        return balls[:, -1:] - ((tree.centres[nodes] - queries[:, None]).float() - balls[:, None, :-1]).norm(dim=2)

    def hold(nodes: Tensor, leaves: Tensor) -> Tensor:
        return (tree.spans[nodes, 0] <= leaves[:, None]) & (leaves[:, None] < tree.spans[nodes, 1])

    def measured(nodes: Tensor) -> tuple[Tensor, Tensor]:
        distances, radii = (tree.centres[nodes] - queries[:, None]).float().square().sum(2).sqrt(), tree.radii[nodes]
        return distances.masked_fill(depths(nodes, holes.balls) >= radii, FAR) if holes else distances, radii

    nodes = tree.top.expand(queries.shape[0], -1)
    (distances, radii), steps = measured(nodes), torch.arange(BRANCHING, device=nodes.device)
    for _ in range(tree.rounds):
        nearest = (distances + radii).amin(1, keepdim=True)
        if holes:
            nearest = nearest.maximum(holes.balls[:, -1:] - holes.balls[:, :-1].norm(dim=1, keepdim=True))
        need = radii / (_OF_DISTANCE * distances - _OF_NEAREST * nearest).maximum(0.1 * distances).clamp(min=1e-9)
        if holes:
            need = need.masked_fill(hold(nodes, holes.leaves) & (distances < FAR), FAR)
        need, at = need.topk(min(_AT_ONCE, len(tree.top)))
        opens = need > 1
        new = (tree.first_children[nodes.gather(1, at)].where(opens, 0)[..., None] + steps).flatten(1)
        distances = distances.scatter(1, at, distances.gather(1, at).masked_fill(opens, FAR))
        every = [torch.cat(x, 1) for x in zip((nodes, distances, radii), (new, *measured(new)), strict=True)]
        kept = (every[1] - every[2] / 2).topk(len(tree.top), largest=False).indices
        nodes, distances, radii = (x.gather(1, kept) for x in every)
    unread = distances > FAR / 2
    if holes:
        unread |= (depths(nodes, holes.balls) >= -radii) | hold(nodes, holes.leaves)
    return nodes.masked_fill(unread, 0)


def variogram(
    points: Float[Tensor, "m scales k point"], settings: Float[Tensor, "m scales 2"]
) -> Float[Tensor, "m k k"]:
    """The sum over the scales of sill × u / (1 + u), where u = (distance² + both sizes) ^ smoothness.

    A point is its coordinates and then its size. A setting is the sill, and the smoothness, which is at most 1.
    """
    *axes, sizes = points.unbind(3)
    squares, (sills, smoothness) = sizes[..., None] + sizes[..., None, :] + 1e-30, settings[..., None, None].unbind(2)
    for along in axes:
        squares = squares + (along[..., None] - along[..., None, :]).square()
    return (sills / (1 + (squares.log() * -smoothness).exp())).sum(1)


def solve(points: Tensor, nodes: Float[Tensor, "m k columns"], settings: Tensor) -> Float[Tensor, "m k"]:
    """C⁻¹ 1, where C is the covariance of the nodes' differences from a query at the origin.

    That is the weights of ordinary kriging over its variance. Differences need no mean, and no large sill rounds away
    a small one. A node's columns are its noise; the share of the variogram within it that is noise too; 1, or 0 if it
    is absent; and any features, less the query's, which have random slopes of variance 1.
    """
    gamma, (noise, share, present, *unlikeness) = variogram(F.pad(points, (0, 0, 1, 0)), settings), nodes.unbind(2)
    to_query, among, present = gamma[:, 0, 1:], gamma[:, 1:, 1:], present.detach()
    covariance = to_query[..., None] + to_query[:, None] - among
    for along in unlikeness:  # No matmul, which a GPU may round to 10 bits.
        covariance = covariance + along[..., None] * along[:, None]
    covariance = covariance * (present[..., None] * present[:, None])
    own, within = covariance.diagonal(0, 1, 2), among.diagonal(0, 1, 2)
    jitter = _OWN_JITTER * own + _SHARED_JITTER * own.detach().amax(1, keepdim=True) + 1e-12
    covariance = covariance + torch.diag_embed(noise + share * within + jitter)
    if is_exporting():
        return _eliminate(covariance, present)
    return torch.linalg.solve_ex(covariance, present[..., None])[0][..., 0]


def _eliminate(matrices: Float[Tensor, "m k k"], right: Float[Tensor, "m k"]) -> Tensor:
    """Gauss-Jordan elimination, since ONNX has no solver. A positive definite matrix needs no pivoting."""

    def step(system: Tensor, unit: Tensor) -> list[Tensor]:
        row, column = unit[None, :-1] @ system, system @ unit[:, None]
        return [system - (column - unit[:-1, None]) * (row / (row @ unit[:, None])), unit[:1].clone()]

    units = torch.eye(right.shape[1], right.shape[1] + 1, dtype=torch.float64)
    return scan_op(step, torch.cat([matrices, right[..., None]], 2).double(), [units])[0][..., -1].float()
