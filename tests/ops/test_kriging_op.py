"""Kriging's kernels against their reference, and that against the textbook."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError
from foveal.models.kriging import tree as trees
from foveal.ops import kriging
from foveal.ops.kriging import reference


def systems(count, read, axes, unlike):
    torch.manual_seed(read)
    points = torch.cat([torch.randn(count, 3, read, axes), torch.rand(count, 3, read, 1) ** 4], 3)
    present = (torch.rand(count, read, 1) < 0.9).float()
    nodes = torch.cat([0.01 + torch.rand(count, read, 2), present, torch.randn(count, read, unlike)], 2)
    return points, nodes, 0.1 + 0.9 * torch.rand(count, 3, 2)


def tree_of(count, axes, read=48):
    torch.manual_seed(count)
    coords = torch.randn(count, axes) * torch.rand(count, 1) * 30
    return coords, trees.build(coords, coords[:, 0], coords[:, :0], trees.leaf_order(coords), read)


def test_the_weights_are_those_of_the_textbooks_system():
    points, nodes, settings = (x.double() for x in systems(1, 9, 2, 0))
    points[..., -1], nodes[..., 1], nodes[..., 2] = 0, 0, 1
    every = np.pad(points[0, ..., :2].numpy(), ((0, 0), (1, 0), (0, 0)))
    sills, smoothness = settings[0].numpy().T[..., None, None]
    u = np.square(every[:, :, None] - every[:, None]).sum(3) ** smoothness
    gamma = (sills * u / (1 + u)).sum(0)
    matrix = np.pad(gamma[1:, 1:] - np.diag(nodes[0, :, 0]), (0, 1), constant_values=1)
    matrix[-1, -1], right = 0, np.append(gamma[0, 1:], 1)
    wanted, found = np.linalg.solve(matrix, right), reference.solve(points, nodes, settings)[0].numpy()
    np.testing.assert_allclose([*found / found.sum(), 1 / found.sum()], [*wanted[:-1], wanted @ right], atol=1e-3)


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("sizes", [(1, 1, 1, 0), (17, 48, 2, 4), (35, 7, 9, 1)])
def test_the_solve_and_its_gradients_match_the_reference(sizes):
    results, cotangent = [], torch.randn(sizes[:2])
    for solve, dtype in ((kriging.solve, torch.float32), (reference.solve, torch.float64)):
        inputs = [x.to(dtype).requires_grad_() for x in systems(*sizes)]
        results.append([out := solve(*inputs), *torch.autograd.grad(out, inputs, cotangent.to(dtype))])
    for found, wanted in zip(*results, strict=True):
        assert_close(found, wanted.float(), rtol=1e-3, atol=1e-4 * max(1, float(wanted.detach().abs().max())))


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize(("count", "axes"), [(1, 1), (20, 2), (700, 1), (5000, 2), (3001, 5)])
@pytest.mark.parametrize("holed", [False, True])
def test_a_query_reads_no_row_twice_and_none_in_its_hole(count, axes, holed):
    coords, tree = tree_of(count, axes)
    rows, radii = torch.randint(count, (100,)), (8 * torch.rand(100, 1)).where(torch.rand(100, 1) < 0.5, -torch.inf)
    balls = torch.cat([torch.randn(100, axes), radii], 1)
    queries, holes = (coords[rows], reference.Holes(tree.leaves[rows], balls)) if holed else (balls[:, :-1] * 9, None)
    found = kriging.retrieve(tree.geometry, queries, holes)
    with foveal.use_backend("reference"):
        wanted = kriging.retrieve(tree.geometry, queries, holes)
    assert (found.sort().values == wanted.sort().values).all(1).sum() >= 98  # Rounding may break a tie.
    starts, stops = tree.geometry.spans[found, :, None].unbind(2)
    times = ((starts <= tree.leaves) & (tree.leaves < stops)).sum(1)
    assert times.max() <= 1
    if holed:
        assert not times[range(100), rows].any()
        assert not times[torch.cdist(queries + balls[:, :-1], coords) < radii - 1e-2].any()
    else:
        assert times[range(100), torch.cdist(queries, coords).argmin(1)].sum() >= (100 if axes < 3 else 80)


def test_a_summary_has_the_moments_of_its_rows():
    coords, tree = tree_of(333, 3)
    for node in tree.geometry.top[tree.geometry.top > 0]:
        own = coords[(tree.geometry.spans[node, 0] <= tree.leaves) & (tree.leaves < tree.geometry.spans[node, 1])]
        moments = len(own), own.var(0, correction=0).sum(), own[:, 0].var(correction=0), own[:, 0].mean()
        assert_close(tree.contents[node], torch.tensor(moments), rtol=1e-4, atol=1e-4)
        assert_close(tree.geometry.radii[node], (own - own.mean(0)).norm(dim=1).max(), rtol=1e-4, atol=1e-4)


@pytest.mark.usefixtures("isa")
def test_wild_arguments_touch_no_other_memory():
    coords, (geometry, *_) = tree_of(500, 2)
    wild = geometry._replace(first_children=torch.randint(-9, 2000, geometry.radii.shape), rounds=64)
    queries = coords.where(torch.rand(500, 1) < 0.9, torch.nan)
    assert kriging.retrieve(wild, queries).max() < len(geometry.radii)
    with pytest.raises(ConfigError, match="nodes within the tree"):
        kriging.retrieve(geometry._replace(top=geometry.top + 10**6), coords)
    points, nodes, settings = systems(5, 8, 2, 1)
    points[2] = torch.nan
    assert kriging.solve(points, nodes, settings).isfinite().all(1).tolist() == [True, True, False, True, True]
