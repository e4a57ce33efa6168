import pytest
import torch
from torch.testing import assert_close

import foveal
from foveal.errors import BackendError
from foveal.ops import native
from foveal.ops.tree import cpu, reference, tree_attention
from foveal.ops.tree.geometry import kd_order, node_boxes
from foveal.ops.tree.layout import Layout, level_sizes
from foveal.ops.tree.reference import QueryGeometry, Tree

CLOSE = {"rtol": 2e-4, "atol": 2e-4}


def case(length, branching, dim, heads, count, *, masked=False, axes=0, noisy=False, batch=2):
    layout = Layout.fitting(length, length + 3, branching)
    rows, valid, boxes, near = layout.offsets()[-1], None, None, None
    if masked:
        valid = torch.rand(batch, rows) < 0.7
        valid[0] = False
    if axes:
        boxes = node_boxes(torch.randn(batch, length, axes) * 5, None, layout).requires_grad_()
        near = QueryGeometry(torch.randn(batch, count, axes).requires_grad_(), (-torch.rand(3, heads)).requires_grad_())
    tree = Tree(layout, torch.randn(batch, rows, 2 * dim, requires_grad=True), valid, boxes)
    noise = 1 / torch.empty(batch, len(layout.sizes()) - 1, layout.branching, count).exponential_() if noisy else None
    return torch.randn(batch, count, dim, requires_grad=True), tree, heads, near, noise


def gradients(reading, queries, tree, near, **options):
    torch.manual_seed(1)
    outputs = reading.out, reading.scores.clamp(min=-1e3), reading.log_sum
    loss = sum((x * torch.randn(x.shape)).sum() for x in outputs)
    return torch.autograd.grad(loss, [queries, tree.table, *([tree.boxes, *near] if near else [])], **options)


@pytest.mark.parametrize("options", [{}, {"masked": True, "noisy": True}, {"axes": 3, "masked": True}])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 2, 8, 2, 1),
        (2, 2, 64, 4, 33),
        (47, 2, 64, 4, 70),
        (20, 3, 15, 5, 9),
        (50, 4, 96, 3, 17),
        (5, 16, 40, 5, 32),
        (300, 7, 128, 2, 5),
        (3000, 2, 128, 1, 8),
    ],
)
def test_the_kernel_matches_the_reference(isa, sizes, options):
    queries, tree, _, near, _ = arguments = case(*sizes, **options)
    ours, expected = tree_attention(*arguments), reference.tree_attention(*arguments)
    assert_close(tuple(ours), tuple(expected), **CLOSE)
    assert_close(gradients(ours, queries, tree, near), gradients(expected, queries, tree, near), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("sizes", [(47, 2, 64, 4, 70), (20, 3, 15, 5, 9), (1, 2, 4, 1, 1)])
def test_the_fused_maps(isa, sizes):
    queries, tree, heads, *_ = case(*sizes)
    first, last, bias = torch.randn(sizes[2], sizes[2]) / 8, torch.randn(sizes[2], sizes[2]) / 8, torch.randn(sizes[2])
    with torch.no_grad():
        expected = reference.tree_attention(queries @ first.T, tree, heads).out @ last.T + bias
        assert_close(cpu.fused_layer(queries, tree, heads, first, last, bias), expected, **CLOSE)


def test_a_tie_goes_to_the_first_child(isa):
    queries, tree, heads, *_ = case(27, 3, 16, 2, 5)
    assert not tree_attention(queries * 0, tree, heads).path.any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e30])
def test_a_wild_query_spoils_only_its_own_answer(isa, bad):
    queries, tree, heads, *_ = case(37, 2, 32, 2, 9)
    clean, spoilt = tree_attention(queries, tree, heads), queries.detach().clone()
    spoilt[:, 4] = bad
    reading = tree_attention(spoilt, tree, heads)
    assert torch.equal(reading.out[:, 5:], clean.out[:, 5:])
    assert (tree.layout.rows(reading.path) < tree.table.shape[1]).all()
    assert bad == 1e30 or reading.out[:, 4].isnan().all()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -1.0])
def test_wild_noise_opens_no_child_that_is_absent(bad):
    queries, tree, heads, _, noise = case(28, 3, 8, 2, 9, noisy=True)
    noise[:, :, 2 if bad > 0 else slice(2)] = bad
    paths = [attend(queries, tree, heads, None, noise).path for attend in (tree_attention, reference.tree_attention)]
    assert torch.equal(*paths)


def test_the_result_does_not_depend_on_the_threads(threads):
    queries, tree, _, near, _ = arguments = case(100, 2, 32, 4, 200)
    results = []
    for count in (1, 3):
        threads(count)
        reading = tree_attention(*arguments)
        results.append((*reading, *gradients(reading, queries, tree, near)))
    assert_close(*results, rtol=0, atol=0)


def test_second_derivatives():
    queries, tree, _, near, _ = arguments = case(11, 2, 8, 2, 4, axes=2)
    results = []
    for attend in (tree_attention, reference.tree_attention):
        first = gradients(attend(*arguments), queries, tree, near, create_graph=True)
        results.append(torch.autograd.grad(first[0].square().sum(), tree.table))
    assert_close(*results, **CLOSE)


def test_the_ops_are_well_formed():
    queries, tree, heads, near, noise = case(11, 2, 8, 2, 4, axes=2, noisy=True, masked=True)
    sizes = (*tree.layout, heads)
    torch.library.opcheck(cpu.forward.registered, (queries, tree.table, tree.valid, tree.boxes, *near, noise, sizes))
    maps = torch.randn(8, 8), torch.randn(8, 8), torch.randn(8)
    torch.library.opcheck(torch.ops.foveal.tree_layer, (queries.detach(), tree.table.detach(), None, *maps, sizes))


@pytest.mark.parametrize("sizes", [(12, 11, 2, 2), (11, 40, 2, 2), (11, 14, 1, 2), (11, 14, 2, 3), (0, 14, 2, 2)])
def test_the_kernel_refuses_sizes_that_do_not_fit_the_table(sizes):
    queries, tree, *_ = case(11, 2, 8, 2, 4)
    with pytest.raises(ValueError, match="kernels need"):
        cpu.forward(queries, tree.table, *[None] * 5, sizes)


def test_the_backward_kernel_refuses_a_node_outside_the_table():
    queries, table, weights = torch.zeros(1, 1, 4), torch.zeros(1, 2, 8), torch.zeros(1, 1, 1, 2, 1)
    with pytest.raises(ValueError, match="within the table"):
        cpu.backward(queries, table, torch.tensor([0, 2]).view(1, 1, 2, 1), weights, queries, weights)


def test_the_cpu_backend_runs_or_says_why_not():
    assert native.kernels
    queries, tree, heads, *_ = case(11, 2, 8, 2, 4)
    with foveal.use_backend("cpu"), pytest.raises(BackendError, match="float64"):
        tree_attention(queries.double(), tree, heads)


@pytest.mark.parametrize(
    ("length", "branching", "levels", "read"),
    [
        *[(128, 2, 7, 8), (47, 2, 6, 7), (197, 2, 8, 9), (8192, 2, 13, 14), (8193, 2, 14, 15), (1, 2, 1, 1)],
        *[(256, 2, 8, 9), (256, 4, 4, 13), (256, 8, 3, 18), (256, 16, 2, 31), (256, 256, 1, 256), (125, 5, 3, 13)],
    ],
)
def test_the_papers_heights_and_token_counts(length, branching, levels, read):
    assert len(level_sizes(length, branching)) == levels
    assert Layout.fitting(length, length, branching).most_read() == read


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize(("length", "branching"), [(1, 2), (3, 8), (64, 2), (100, 2), (100, 3), (300, 8), (77, 6)])
def test_in_k_d_order_siblings_never_overlap(length, branching, axes):
    coords, mask = torch.randn(2, length, axes), torch.rand(2, length) < 0.8
    order = kd_order(coords, mask, branching)
    assert torch.equal(order.sort().values, torch.arange(length).expand(2, -1))
    for points, real, leaves in zip(coords, mask, order, strict=True):
        assert real[leaves][: real.sum()].all()
        points = points[leaves][: real.sum()]
        for level in range(1, len(level_sizes(length, branching))):
            low, high = torch.stack([torch.stack(part.aminmax(dim=0)) for part in points.split(branching**level)], 1)
            overlap = ((low[:, None] <= high) & (low <= high[:, None])).all(2)
            assert torch.equal(overlap, torch.eye(len(low), dtype=torch.bool))


def test_k_d_order_loses_no_token_to_a_wild_coordinate():
    coords = torch.randn(1, 21, 2)
    coords[0, :3, 0] = coords[0, 2:5, 1] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert kd_order(coords, None, 2).sort().values[0].tolist() == list(range(21))


def test_k_d_order_cuts_a_grid_into_squares():
    grid = torch.cartesian_prod(torch.arange(8.0), torch.arange(8.0))[torch.randperm(64)][None]
    for branching in (2, 4):
        cells = grid[0, kd_order(grid, None, branching)[0]].view(16, 4, 2)
        assert (cells.amax(1) - cells.amin(1) == 1).all()
