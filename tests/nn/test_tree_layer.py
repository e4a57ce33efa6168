import copy
import math

import pytest
import torch
import torch.nn.functional as F
from conftest import randomised
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError
from foveal.nn import TreeCrossAttention, policy_loss
from foveal.ops.tree.geometry import kd_order

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
SHAPES = [(1, 2), (2, 2), (3, 5), (16, 2), (33, 2), (47, 2), (20, 3), (50, 4)]


def layer(branching=2, **options):
    return randomised(TreeCrossAttention(16, 2, branching, **options))


def by_the_book(tree, query, context, real, path=None):
    """One query, with the tree as nested lists. Gives the output, the tokens below each node read, and log π."""

    def node(start, span):
        if span == 1:
            return (context[start], [], [start]) if start < len(context) and real[start] else None
        step = span // tree.branching
        children = [node(start + index * step, step) for index in range(tree.branching)]
        if not (valid := [child for child in children if child]):
            return None
        x = torch.stack([child[0] for child in valid])[None]
        x = tree.aggregator.ffn(tree.aggregator.attn(x)) if tree.aggregator.learned else x
        return x[0].mean(0), children, [token for child in valid for token in child[2]]

    def weights_and_values(nodes):
        keys, values = tree.kv(torch.stack([n[0] for n in nodes])).view(len(nodes), 2, 2, 8).unbind(1)
        return ((keys * tree.q(query).view(2, 8)).sum(2) / math.sqrt(8)).softmax(0), values

    height = next(h for h in range(1, 99) if tree.branching**h >= len(context))
    current, read, log_prob = node(0, tree.branching**height), [], 0.0
    for step in range(height - 1):
        valid = [child for child in current[1] if child]
        policy = weights_and_values(valid)[0].mean(1)
        chosen = int(policy.argmax()) if path is None else sum(map(bool, current[1][: path[step]]))
        read, current, log_prob = (
            read + valid[:chosen] + valid[chosen + 1 :],
            valid[chosen],
            log_prob + policy[chosen].log(),
        )
    read += [child for child in current[1] if child]
    weights, values = weights_and_values(read)
    return tree.proj((weights[..., None] * values).sum(0).flatten()), [n[2] for n in read], log_prob


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("aggregation", ["learned", "mean"])
@pytest.mark.parametrize(("length", "branching"), SHAPES)
def test_the_layer_follows_the_paper(length, branching, aggregation, masked, backend):
    tree, context, queries = (
        layer(branching, aggregation=aggregation),
        torch.randn(2, length, 16),
        torch.randn(2, 2, 16),
    )
    real = torch.rand(2, length) < (0.6 if masked else 2)
    real[:, -1] = True
    mask, spoilt = real if masked else None, context.where(real[..., None], torch.nan)
    with foveal.use_backend(backend):
        trained, sample = tree(queries, tree.build(spoilt, mask)), tree.sample(queries, tree.build(spoilt, mask))
        with torch.no_grad():
            memory = tree.build(spoilt, mask)
            assert_close(tree(queries, memory), trained, **CLOSE)
    with torch.no_grad():
        for i in range(2):
            out, read, _ = by_the_book(tree, queries[i, i], context[i], real[i])
            assert_close(trained[i, i], out, **CLOSE)
            assert sorted(token for tokens in read for token in tokens) == real[i].nonzero()[:, 0].tolist()
            assert len(read) <= memory.tokens_read
            out, _, log_prob = by_the_book(tree, queries[i, i], context[i], real[i], sample.path[i, i].tolist())
            assert_close((sample.out[i, i], float(sample.log_prob[i, i])), (out, float(log_prob)), **CLOSE)


@pytest.mark.parametrize("length", [1, 4, 5])
def test_a_context_within_the_branching_gets_full_attention(length):
    tree, context, queries = layer(5), torch.randn(2, length, 16), torch.randn(2, 3, 16)
    heads = (x.unflatten(2, (2, 8)).transpose(1, 2) for x in (tree.q(queries), *tree.kv(context).chunk(2, 2)))
    expected = tree.proj(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))
    sample = tree.sample(queries, context)
    for out in (tree(queries, context), tree.full(queries, context), sample.out, sample.full):
        assert_close(out, expected, **CLOSE)
    assert sample.path.shape == (2, 3, 0)
    assert policy_loss(sample, torch.randn(2, 3)) == 0


@pytest.mark.parametrize("gumbel", [None, 1.0])
@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_masked_tokens_reach_no_output_and_no_gradient(backend, placed, gumbel):
    tree, queries = layer(distance_bias=placed, detach=False), torch.randn(2, 4, 16)
    mask = torch.stack([torch.zeros(21, dtype=torch.bool), torch.arange(21) % 7 > 3])
    context = torch.randn(2, 21, 16).where(mask[..., None], torch.nan).requires_grad_()
    coords = torch.randn(2, 21, 2).where(mask[..., None], torch.nan).requires_grad_()
    with foveal.use_backend(backend):
        memory = tree.build(context, mask, coords)
        sample = tree.sample(queries, memory, coords=torch.randn(2, 4, 2) if placed else None, gumbel=gumbel)
        (sample.out.sum() + sample.full.sum() + policy_loss(sample, torch.randn(2, 4))).backward()
    assert_close((sample.out[0], sample.full[0]), (tree.proj.bias.expand(4, -1),) * 2)
    assert all(p.grad.isfinite().all() for p in (context, *tree.parameters(), *[coords] * placed))
    assert not context.grad[~mask].any()


@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.parametrize("shape", [(2, 0, 3), (2, 9, 0), (0, 9, 3)])
@pytest.mark.parametrize("grad", [False, True])
def test_nothing_to_ask_or_to_read(shape, placed, grad):
    (batch, length, count), tree = shape, layer(distance_bias=placed)
    queries, where = torch.randn(batch, count, 16), {"coords": torch.randn(batch, count, 2)} if placed else {}
    with torch.set_grad_enabled(grad):
        memory = tree.build(torch.randn(batch, length, 16), coords=torch.randn(batch, length, 2) if placed else None)
        sample = tree.sample(queries, memory, **where)
        for out in (tree(queries, memory, **where), sample.out, sample.full):
            assert_close(out, tree.proj.bias.expand(batch, count, 16))
        assert tree.attention_maps(queries, memory, **where).shape == (batch, 2, count, length)


@pytest.mark.parametrize("placed", [False, True])
def test_with_coordinates_the_tokens_order_does_not_matter(placed):
    tree, context, coords = layer(3, distance_bias=placed), torch.randn(2, 40, 16), torch.randn(2, 40, 2)
    queries, shuffle = torch.randn(2, 5, 16), torch.randperm(40)
    where = {"coords": torch.randn(2, 5, 2)} if placed else {}
    one, other = tree.build(context, coords=coords), tree.build(context[:, shuffle], coords=coords[:, shuffle])
    assert_close(tree(queries, one, **where), tree(queries, other, **where), **CLOSE)
    maps = tree.attention_maps(queries, one, **where)
    assert_close(maps[..., shuffle], tree.attention_maps(queries, other, **where), **CLOSE)
    if not placed:
        ordered = context.take_along_dim(kd_order(coords, None, 3)[..., None], 1)
        assert_close(tree(queries, one), tree(queries, ordered), **CLOSE)


def test_distances_lead_an_untrained_layer_to_the_nearest_token_wherever_the_origin_is():
    tree, coords = TreeCrossAttention(16, 2, 4, distance_bias=True), torch.rand(1, 500, 2) * 2000
    context, queries = torch.zeros(1, 500, 16), torch.zeros(1, 500, 16)
    maps = tree.attention_maps(queries, tree.build(context, coords=coords), coords=coords)
    assert (maps.mean(1).argmax(2) == torch.arange(500)).float().mean() > 0.97
    context = torch.randn(1, 500, 16)
    here, there = (tree(queries, tree.build(context, coords=x), coords=x) for x in (coords, coords.double() + 1.7e9))
    assert_close(here, there, rtol=1e-3, atol=1e-3)


def test_distances_weigh_the_leaves_alike_in_full_attention():
    tree, queries, where = layer(8, distance_bias=True), torch.randn(2, 3, 16), torch.randn(2, 3, 2)
    memory = tree.build(torch.randn(2, 7, 16), torch.rand(2, 7) < 0.7, torch.randn(2, 7, 2))
    assert_close(tree.full(queries, memory, coords=where), tree(queries, memory, coords=where), **CLOSE)


def test_the_maps_give_the_output_of_a_mean_tree():
    tree, context, queries = layer(aggregation="mean"), torch.randn(2, 32, 16), torch.randn(2, 3, 16)
    maps, values = tree.attention_maps(queries, context), tree.kv(context)[..., 16:].unflatten(2, (2, 8))
    assert_close(tree.proj(torch.einsum("bhmn,bnhd->bmhd", maps, values).flatten(2)), tree(queries, context), **CLOSE)
    mask = torch.rand(2, 32) < 0.5
    maps = tree.attention_maps(queries, tree.build(context, mask))
    assert_close(maps.sum(3), torch.ones(2, 2, 3))
    assert not maps.permute(0, 3, 1, 2)[~mask].any()


def test_one_context_serves_a_batch_of_queries():
    tree, context, queries = layer(), torch.randn(1, 20, 16), torch.randn(3, 4, 16)
    repeated = context.expand(3, -1, -1)
    for method in (tree, tree.full, tree.attention_maps):
        assert_close(method(queries, context), method(queries, repeated), **CLOSE)
    assert tree.sample(queries, context).path.shape == (3, 4, 4)


def test_self_attention():
    tree, x, coords = layer(), torch.randn(2, 20, 16), torch.randn(2, 20, 2)
    assert_close(tree(x, x), tree(x, tree.build(x)))
    assert_close(tree(x, x, coords=coords), tree(x, tree.build(x, coords=coords)))


@pytest.mark.parametrize(("detach", "reached"), [(None, 2), (False, 16)])
def test_a_summary_passes_no_gradient_down_unless_asked(detach, reached):
    tree, context = layer(detach=detach), torch.randn(1, 16, 16, requires_grad=True)
    tree(torch.randn(1, 1, 16), context).sum().backward()
    assert context.grad.any(2).sum() == reached
    assert all(p.grad.any() for p in tree.parameters())


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_paths_are_drawn_with_their_probability(backend):
    tree, queries = layer(3), torch.randn(1, 1, 16).expand(1, 20_000, 16) * 3
    with torch.no_grad(), foveal.use_backend(backend):
        sample = tree.sample(queries, torch.randn(1, 22, 16), full=False)
    _, which, counts = sample.path[0].unique(dim=0, return_inverse=True, return_counts=True)
    assert len(counts) == 8
    assert_close(counts[which] / 20_000, sample.log_prob[0].exp(), rtol=0, atol=0.012)
    assert sample.full is None


def test_the_entropy_is_a_mean_over_heads_and_steps():
    sample = layer(4).sample(torch.zeros(1, 3, 16), torch.randn(1, 64, 16))
    assert_close(
        (sample.entropy, sample.log_prob), (torch.full((1, 3), math.log(4)), torch.full((1, 3), -math.log(16)))
    )


def test_the_policy_loss():
    sample, reward = layer().sample(torch.randn(2, 3, 16), torch.randn(2, 9, 16)), torch.randn(2, 3)
    paper = -((reward - 0.5) * sample.log_prob).mean() - 0.2 * sample.entropy.mean()
    assert_close(policy_loss(sample, reward, baseline=0.5, entropy_weight=0.2), paper)
    others = (reward.sum() - reward) / 5
    assert_close(policy_loss(sample, reward), policy_loss(sample, reward, baseline=others))
    assert_close(policy_loss(sample, reward + 7), policy_loss(sample, reward), **CLOSE)
    assert_close(policy_loss(sample, reward > 0), policy_loss(sample, (reward > 0).float()))
    mask, first = torch.tensor([[True] * 3, [False] * 3]), type(sample)(*(x[:1] for x in sample))
    assert_close(policy_loss(sample, reward.where(mask, torch.nan), mask=mask), policy_loss(first, reward[:1]))
    with pytest.raises(ConfigError, match="one number for each query"):
        policy_loss(sample, reward[..., None])


def test_a_reward_with_no_gradient_teaches_the_way():
    tree, context, queries = TreeCrossAttention(16, 2), torch.randn(1, 8, 16), torch.randn(1, 4, 16).repeat(1, 16, 1)
    wanted, optimizer = (
        torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]]).repeat(16, 1),
        torch.optim.Adam(tree.parameters(), 0.003),
    )
    for _ in range(100):
        sample = tree.sample(queries, context, full=False)
        optimizer.zero_grad()
        policy_loss(sample, (sample.path == wanted).all(2), entropy_weight=0.1).backward()
        optimizer.step()
    assert (tree.sample(queries, context).path == wanted).all(2).float().mean() > 0.95


def test_gumbel_softmax_changes_the_gradient_and_not_the_value():
    tree, context, queries, results = layer(), torch.randn(2, 20, 16), torch.randn(2, 5, 16) * 3, []
    for gumbel in (None, 0.5):
        torch.manual_seed(3)
        out = tree.sample(queries, context, gumbel=gumbel).out
        results.append((out, *torch.autograd.grad(out.square().sum(), tree.q.weight)))
    assert_close(results[0][0], results[1][0], **CLOSE)
    assert results[1][1].isfinite().all()
    assert not torch.allclose(results[0][1], results[1][1], rtol=0.01)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_types(dtype):
    tree, context, queries = layer(aggregation="mean"), torch.randn(1, 1, 16).expand(1, 9, 16), torch.randn(1, 3, 16)
    expected, cast = tree(queries, context), copy.deepcopy(tree).to(dtype)
    for grad in (False, True):
        with torch.set_grad_enabled(grad):
            assert_close(cast(queries.to(dtype), context.to(dtype)), expected.to(dtype), rtol=0.05, atol=0.05)


@pytest.mark.parametrize("placed", [False, True])
def test_autocast(placed):
    tree, x = layer(distance_bias=placed), torch.randn(2, 20, 16)
    coords = torch.randn(2, 20, 2) if placed else None
    with torch.autocast("cpu", torch.bfloat16):
        sample = tree.sample(x, x, coords=coords)
        with torch.no_grad():
            assert tree(x, x, coords=coords).dtype == sample.out.dtype == torch.bfloat16
    (sample.out.sum() + sample.full.sum() + policy_loss(sample, torch.randn(2, 20))).backward()
    assert all(p.grad.isfinite().all() for p in tree.parameters())


@pytest.mark.parametrize("grad", [False, True])
def test_it_compiles_whole(grad):
    tree, x = layer(), torch.randn(2, 20, 16)
    with torch.set_grad_enabled(grad):
        assert_close(torch.compile(tree, backend="aot_eager", fullgraph=True)(x, x), tree(x, x), **CLOSE)


def test_it_runs_on_a_device_without_reading_any_value():
    tree, x = TreeCrossAttention(16, 2, distance_bias=True, device="meta"), torch.empty(2, 20, 16, device="meta")
    sample = tree.sample(x, tree.build(x, x[..., 0] > 0, x[..., :2]), coords=x[..., :2])
    (sample.out.sum() + sample.full.sum() + policy_loss(sample, sample.out[..., 0])).backward()
    assert tree.slopes.grad.is_meta


def test_a_hook_on_a_map_is_called():
    tree, x, calls = layer(), torch.randn(1, 20, 16), []
    tree.q.register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        tree(x, x)
    assert calls == [1]


X = torch.zeros(2, 6, 16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TreeCrossAttention(16, 3), "num_heads"),
        (lambda: TreeCrossAttention(16, 2, 1), "branching"),
        (lambda: TreeCrossAttention(16, 2, aggregation="max"), "aggregation"),
        (lambda: layer().build(X[0]), "context must have shape"),
        (lambda: layer().build(X, torch.ones(2, 6, 6, dtype=torch.bool)), "cannot differ by query"),
        (lambda: layer().build(X, torch.ones(2, 6)), "mask must be boolean"),
        (lambda: layer().build(X, coords=torch.ones(2, 5, 2)), "coords must have shape"),
        (lambda: layer(distance_bias=True).build(X), "give coords"),
        (lambda: layer()(X, layer(3).build(X)), "was not built by"),
        (lambda: layer()(torch.zeros(3, 1, 16), X), "batch of 2"),
        (lambda: layer()(X, None), "memory must be"),
        (lambda: layer()(X, layer().build(X), coords=X), "only with distance_bias"),
        (lambda: layer(distance_bias=True)(X, layer().build(X), coords=X), "Build the memory with this layer"),
        (lambda: layer().sample(X, X, gumbel=0), "temperature"),
        (lambda: layer().append(layer().build(X, coords=X), X), "k-d order"),
        (lambda: layer().append(layer().build(X), X[:1]), "batch of 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
