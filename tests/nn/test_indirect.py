import pytest
import torch
import torch.nn.functional as F
from conftest import assert_near, randomised
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.errors import ConfigError
from foveal.nn import IndirectAttention, IndirectDecoder


def spelt_out(layer, queries, keys, values, key_mask, value_mask, offsets):
    """The paper's equations for one sample, a slot and a head at a time."""
    slots, width = max(len(keys), len(values)), queries.shape[1] // layer.num_heads
    has_key, has_value = ([j < len(mask) and mask[j] for j in range(slots)] for mask in (key_mask, value_mask))
    live = [j for j in range(slots) if has_key[j] or has_value[j]]
    k = [layer.key(keys[j] if has_key[j] else layer.key_padding) for j in live]
    v = [layer.value(values[j] if has_value[j] else layer.value_padding) for j in live]
    out = torch.zeros_like(queries)
    for i, q in enumerate(layer.query(queries) if live else ()):
        for h in range(layer.num_heads):
            own = slice(h * width, (h + 1) * width)
            prior = torch.stack([layer.offset_bias.mlp(offsets[i, j, None])[h] for j in live])
            weights = (torch.stack([q[own] @ key[own] for key in k]) / width**0.5 + prior).softmax(0)
            out[i, own] = weights @ torch.stack(v)[:, own]
    return layer.proj(out)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 4), st.integers(0, 6), st.integers(0, 6), st.sampled_from([None, 2, 3]), st.integers(0, 99))
def test_it_follows_the_equations_whatever_the_lengths_and_masks(rows, key_count, value_count, dimensions, seed):
    torch.manual_seed(seed)
    layer, slots = randomised(IndirectAttention(8, 2, key_dim=3, value_dim=5)), max(key_count, value_count)
    queries, keys, values = torch.randn(2, rows, 8), torch.randn(2, key_count, 3), torch.randn(2, value_count, 5)
    key_mask, value_mask = torch.rand(2, key_count) < 0.6, torch.rand(2, value_count) < 0.6
    keys[~key_mask], values[~value_mask] = torch.nan, torch.nan
    offsets = dimensions and torch.randint(-3, 4, (2, rows, slots)[-dimensions:]) / 2
    found = layer(queries, keys, values, key_mask, value_mask, offsets)
    offsets = torch.arange(float(slots)) - torch.arange(rows)[:, None] if offsets is None else offsets
    for b, own in enumerate(offsets.expand(2, rows, slots)):
        assert_near(found[b], spelt_out(layer, queries[b], keys[b], values[b], key_mask[b], value_mask[b], own))
    found.sum().backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters() if p.grad is not None)


def test_only_differences_between_keys_carry_information():
    layer, (queries, keys, values) = randomised(IndirectAttention(8, 2)), torch.randn(3, 2, 5, 8)
    assert_near(layer(queries, keys + torch.randn(8), values), layer(queries, keys, values))
    short = keys[:, :3]  # Against the padding, the same change does show.
    assert not torch.allclose(layer(queries, short + torch.randn(8), values), layer(queries, short, values), atol=1e-3)


@pytest.mark.parametrize("shared", [None, torch.arange(30) - torch.arange(20)[:, None]])
def test_shared_offsets_go_through_the_bias_once_each(shared):
    layer, sizes = IndirectAttention(8, 2), []
    layer.offset_bias.mlp.register_forward_hook(lambda _, inputs, __: sizes.append(inputs[0].numel()))
    layer(torch.randn(4, 20, 8), torch.randn(4, 7, 8), torch.randn(4, 30, 8), offsets=shared)
    assert sizes == [20 + 30 - 1]


def test_the_ablations_and_a_given_bias_are_log_priors():
    queries, keys, values = torch.randn(3, 1, 4, 8)
    plain, identity = IndirectAttention(8, 2, offset_bias="none"), IndirectAttention(8, 2, offset_bias="identity")
    identity.load_state_dict(plain.state_dict())
    offsets = torch.arange(4.0) - torch.arange(4)[:, None]
    wanted = F.normalize(plain.attention_maps(queries, keys, values) * offsets.exp(), p=1, dim=3)
    assert_near(identity.attention_maps(queries, keys, values), wanted)
    assert_near(plain.attention_maps(queries, keys, values, bias=offsets), wanted)
    assert_near(plain(queries, keys, values, bias=offsets), identity(queries, keys, values))


@pytest.mark.parametrize(("kind", "kappa"), [("uniform", 1 / 16), ("one-hot", 1.0)])
def test_the_noise_formulas(kind, kappa):
    """With orthogonal value weights, and attention that does not depend on the tokens."""
    dim, sigma, layer = 64, 0.5, IndirectAttention(64, 1, offset_bias="none").requires_grad_(False)
    for parameter in layer.parameters():
        parameter.zero_()
    torch.nn.init.orthogonal_(layer.value.weight)
    torch.nn.init.eye_(layer.proj.weight)
    bias = torch.zeros(1, 16) if kind == "uniform" else torch.eye(16)[:1].log()
    x, y, noise = torch.randn(3, 4000, 16, dim)

    def read(values):
        return layer(x[:, :1], x, values, bias=bias)[:, 0]

    def energy(vectors):
        return float(vectors.square().sum(1).mean())

    error, gap = read(x + sigma * noise) - read(x), torch.full((dim,), 2 / dim**0.5)
    assert (error.norm(dim=1) <= (sigma * noise).norm(dim=2) @ bias.softmax(1)[0] + 1e-4).all()
    assert energy(error) == pytest.approx(sigma**2 * dim * kappa, rel=0.03)
    assert energy(read(x)) / energy(error) == pytest.approx(1 / sigma**2, rel=0.03)
    assert energy(read(x)) / energy(read(x + noise) - read(x)) == pytest.approx(1, rel=0.03)
    assert energy(read(y + gap) - read(x)) == pytest.approx(4 + 2 * dim * kappa, rel=0.03)
    assert energy(read(x)) / energy(read(y) - read(x)) == pytest.approx(0.5, rel=0.03)


def test_with_several_heads_the_error_follows_their_mean_concentration():
    layer = IndirectAttention(64, 2, offset_bias="none").requires_grad_(False)
    layer.query.weight.zero_(), layer.query.bias.zero_()
    torch.nn.init.orthogonal_(layer.value.weight), torch.nn.init.eye_(layer.proj.weight)
    bias, (x, noise) = torch.stack([torch.zeros(1, 16), torch.eye(16)[:1].log()])[None], torch.randn(2, 4000, 16, 64)
    error = layer(x[:, :1], x, x + 0.5 * noise, bias=bias) - layer(x[:, :1], x, x, bias=bias)
    assert float(error.square().sum(2).mean()) == pytest.approx(0.25 * 32 * (1 / 16 + 1), rel=0.03)


ABLATIONS = [
    {},
    {"update": "static"},
    {"update": "row", "length": 12},
    {"offset_bias": "none"},
    {"offset_bias": "identity"},
    {"bias_depth": 2, "self_attention": True, "content": False},
]


@pytest.mark.parametrize("options", ABLATIONS, ids=str)
def test_a_decoder_ignores_padding_and_trains_every_weight(options):
    decoder = randomised(IndirectDecoder(8, 2, num_queries=3, depth=3, **options))
    keys, values = torch.randn(2, 4, 8), torch.randn(2, 6, 8)
    padded = (F.pad(x, (0, 0, 0, 9 - x.shape[1]), value=torch.nan) for x in (keys, values))
    found = decoder(*padded, torch.arange(9).expand(2, 9) < 4, torch.arange(9).expand(2, 9) < 6)
    assert_near(found, decoder(keys, values))
    assert_near(found, decoder(keys, values, places=torch.arange(3)))
    (found * torch.randn_like(found)).sum().backward()
    assert [name for name, p in decoder.named_parameters() if p.grad is None or not p.grad.isfinite().all()] == []
    assert [x.shape for x in decoder.attention_maps(keys, values)] == [(2, 2, 3, 6)] * 3


def test_a_layers_output_shifts_the_next_ones_offsets():
    decoder, seen = IndirectDecoder(8, 2, num_queries=2, depth=3), []
    for layer in decoder.layers:
        layer.attention.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[5]))
    for mover in decoder.movers:
        torch.nn.init.constant_(mover.bias, 1.5)
    decoder(torch.randn(1, 3, 8), torch.randn(1, 5, 8), places=torch.tensor([[4, 1]]))
    first = torch.arange(5.0) - torch.tensor([[[4], [1]]])
    for index, offsets in enumerate(seen):
        assert_near(offsets, first - 1.5 * index)


def test_it_compiles_whole_and_runs_under_autocast():
    decoder = randomised(IndirectDecoder(16, 2, num_queries=3, depth=2))
    inputs = torch.randn(2, 4, 16), torch.randn(2, 6, 16), torch.rand(2, 4) < 0.7, torch.rand(2, 6) < 0.7
    assert_near(torch.compile(decoder, fullgraph=True, backend="eager")(*inputs), decoder(*inputs))
    with torch.autocast("cpu"):
        low = decoder(*inputs)
    assert_near(low, decoder(*inputs), 0.05)


X = torch.zeros(1, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IndirectAttention(8, 3), "num_heads"),
        (lambda: IndirectAttention(8, 2, offset_bias="sine"), "offset_bias"),
        (lambda: IndirectAttention(8, 2)(X, X[..., :4], X), r"\(batch, tokens, 8\)"),
        (lambda: IndirectAttention(8, 2)(X, X, X, torch.ones(1, 3)), "boolean"),
        (lambda: IndirectAttention(8, 2)(X, X, X, offsets=torch.ones(3, 2)), r"\(3, 3\)"),
        (lambda: IndirectAttention(8, 2)(X, X, X, bias=torch.ones(1, 3, 3)), "bias must"),
        (lambda: IndirectAttention(8, 2, offset_bias="none")(X, X, X, offsets=torch.ones(3, 3)), "no offsets"),
        (lambda: IndirectDecoder(8, 2, num_queries=2, update="row"), "needs length"),
        (lambda: IndirectDecoder(8, 2, num_queries=1)(X, X, places=torch.tensor([3])), "0 to 2"),
        (lambda: IndirectDecoder(8, 2, num_queries=4)(X, X), "Give places"),
        (lambda: IndirectDecoder(8, 2, num_queries=1, length=2)(X, X), "length=2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
