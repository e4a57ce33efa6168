from functools import partial

import pytest
import torch
from conftest import assert_near, randomised

import foveal
from foveal.errors import ConfigError
from foveal.nn import DefocusAttention, DefocusMamba, DefocusRetention

LAYERS = {
    "mamba": partial(DefocusMamba, 12, state_size=4, dt_rank=3, group_size=8),
    "attention": partial(DefocusAttention, 12, 2),
    "retention": partial(DefocusRetention, 12, 2),
}
WITH_NON_CAUSAL = {**LAYERS, "non-causal": partial(DefocusAttention, 12, 2, causal=False)}
each_layer = pytest.mark.parametrize("make", LAYERS.values(), ids=LAYERS)
each_form = pytest.mark.parametrize("make", WITH_NON_CAUSAL.values(), ids=WITH_NON_CAUSAL)
each_backend = pytest.mark.parametrize("backend", ["reference", "cpu"])
FILTERS = [("none", "none"), ("fixed", "fixed"), ("learned", "learned"), ("data", "learned")]


@each_backend
@pytest.mark.parametrize(
    ("name", "dim", "options"),
    [
        ("mixer", 16, {"state_size": 8, "dt_rank": 3, "group_size": 8}),
        ("mixer_scaled", 12, {"state_size": 6, "dt_rank": 5, "conv_kernel": 3, "group_size": 12}),
    ],
)
def test_mamba_gives_the_golden_vectors(defocus_golden, backend, name, dim, options):
    scales = {"rope_scale": 2.25, "delta_scale": 1.5} if name == "mixer_scaled" else {}
    layer, case = DefocusMamba(dim, **options, **scales), defocus_golden(name)
    layer.load_state_dict(defocus_golden(f"{name}.weights"))
    x = case["input"].clone().requires_grad_()
    with foveal.use_backend(backend):
        y = layer(x)
    y.backward(case["cotangent"])
    assert_near(y, case["output"])
    assert_near(x.grad, case["input_grad"])
    for key, wanted in defocus_golden(f"{name}.weight_grad").items():
        assert_near(layer.get_parameter(key).grad, wanted)


def test_mamba_starts_as_the_authors_does(defocus_golden):
    layer = DefocusMamba(16, state_size=8)
    assert len(defocus_golden("init")) == 3
    for key, wanted in defocus_golden("init").items():
        assert_near(layer.get_parameter(key), wanted, 1e-5)


@pytest.mark.parametrize("kind", [DefocusAttention, DefocusRetention])
def test_the_papers_formula_with_a_relative_rotation(kind):
    layer, x = randomised(kind(8, 2, rope_scale=2.25, delta_scale=1.5)).double(), torch.randn(1, 9, 8).double()
    q, k, v, *gate = layer.in_proj(x[0]).unflatten(1, (-1, 2, 4)).unbind(1)
    q, k = (torch.view_as_complex(part.unflatten(2, (2, 2))) for part in (q, k))
    rows = []
    for t in range(9):
        lags = (t - torch.arange(t + 1.0))[:, None].double()
        turned = (q[t] * k[: t + 1].conj() * torch.exp(1j * layer.freq * lags[..., None] / 2.25)).real.sum(2) / 2
        scores = turned * (-layer.decay_log.exp() * lags / 1.5).exp()
        rows.append(((scores if gate else scores.softmax(0))[..., None] * v[: t + 1]).sum(0))
        assert_near(layer.attention_maps(x)[0, :, t, : t + 1].T, scores if gate else scores.softmax(0), 1e-9)
    y = torch.stack(rows)
    y = torch.nn.functional.rms_norm(y, (4,), eps=1e-6) * torch.nn.functional.silu(gate[0]) if gate else y
    assert_near(layer(x)[0], layer.out_proj(y.flatten(1)), 1e-9)


@each_layer
@each_backend
@pytest.mark.parametrize(("decay", "rope"), FILTERS)
def test_a_stream_equals_the_whole(make, backend, decay, rope):
    layer, x = randomised(make(decay=decay, rope=rope, rope_scale=2.0, delta_scale=1.5)), torch.randn(2, 90, 12)
    x.requires_grad_()
    with foveal.use_backend(backend):
        state, parts = None, []
        for piece in x.split([0, 1, 1, 5, 0, 70, 13], 1):
            layer.step(piece + 1, state)  # A fork leaves the state alone.
            y, state = layer.step(piece, state)
            parts.append(y)
        streamed, whole = torch.cat(parts, 1), layer(x)
    assert state.position == 90
    assert_near(streamed, whole)
    assert_near(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (streamed, whole)))


@pytest.mark.parametrize("name", ["mamba", "retention"])
@torch.no_grad()
def test_the_state_does_not_grow(name):
    def held(length):
        _, state = LAYERS[name]().step(torch.randn(1, length, 12))
        return sum(x.untyped_storage().nbytes() for x in state if isinstance(x, torch.Tensor))

    assert held(10) == held(1000)


@each_form
@each_backend
def test_gradients_reach_earlier_tokens_only(make, backend):
    layer, x = randomised(make()), torch.randn(1, 70, 12, requires_grad=True)
    with foveal.use_backend(backend):
        y = layer(x)
    for t in (0, 31, 32, 68):
        reached = torch.autograd.grad(y[0, t].sum(), x, retain_graph=True)[0][0].abs().sum(1) > 0
        assert reached.tolist() == [s <= t or not getattr(layer, "causal", True) for s in range(70)]


@each_form
@each_backend
@pytest.mark.parametrize("placed", [False, True])
def test_masked_tokens_count_as_deleted(make, backend, placed):
    layer, mask = randomised(make(decay="data")), torch.rand(4, 40) < 0.6
    mask[0], mask[1] = False, torch.arange(40) > 30
    x = torch.randn(4, 40, 12).where(mask[..., None], torch.nan)
    positions = (torch.rand(4, 40) * 3).cumsum(1).where(mask, torch.nan) if placed else None
    with foveal.use_backend(backend):
        y, maps = layer(x, mask, positions), layer.attention_maps(x, mask, positions)
        for index, real in enumerate(mask):
            alone = x[None, index, real], None, positions[index, real] if placed else None
            assert_near(y[index, real], layer(*alone)[0])
            assert_near(maps[index][:, real][:, :, real], layer.attention_maps(*alone)[0])
    assert not y[~mask].any()
    y.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@pytest.mark.parametrize("name", ["attention", "retention"])
def test_only_the_distances_between_positions_matter(name):
    layer, x, positions = randomised(LAYERS[name]()), torch.randn(2, 20, 12), torch.arange(20) * 3
    assert_near(layer(x, positions=positions + 50), layer(x, positions=positions))
    finer = LAYERS[name](rope_scale=3.0, delta_scale=3.0)
    finer.load_state_dict(layer.state_dict())
    assert_near(finer(x, positions=positions), layer(x))


def test_mambas_map_is_the_size_of_the_scans_weights():
    layer, x = randomised(DefocusMamba(4, state_size=4, group_size=4)), torch.randn(1, 6, 4)
    u = layer._convolve(layer.in_proj(x)[..., :8]).detach()
    delta, A, B, C = layer._selection(u, torch.arange(6.0)[None])
    step = torch.nn.functional.softplus(delta)
    jacobian = torch.autograd.functional.jacobian(lambda u: foveal.ops.selective_scan(u, step, A, B, C).y[0], u)
    weights = jacobian[:, :, 0].diagonal(dim1=1, dim2=3).abs().unflatten(2, (2, 4)).mean(3).permute(2, 0, 1)
    assert_near(layer.attention_maps(x)[0], weights, 1e-6)
    assert_near(layer._last_weights(x)[0], weights[:, -1], 1e-6)


@each_layer
@pytest.mark.parametrize(("decay", "rope"), FILTERS)
def test_what_is_fixed_does_not_train(make, decay, rope):
    layer = make(decay=decay, rope=rope)
    layer(torch.randn(2, 9, 12)).square().sum().backward()
    trained = {name for name, parameter in layer.named_parameters() if parameter.grad.any()}
    assert trained == set(dict(layer.named_parameters()))
    assert ("freq" in trained, "freq" in layer.state_dict()) == (rope == "learned", rope != "none")
    assert bool({"A_log", "decay_log"} & trained) == (decay in ("learned", "data"))
    assert ("dt_proj.weight" in trained) == (decay == "data")


@each_form
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(make, dtype):
    layer, x = randomised(make()).to(dtype).float(), torch.randn(1, 300, 12).to(dtype).float()
    wanted = layer(x)
    with torch.autocast("cpu", dtype):
        mixed = layer(x)
    half = layer.to(dtype)(x.to(dtype))
    for y in (mixed, half):
        assert y.dtype == dtype
        assert (y - wanted).norm() < 0.05 * wanted.norm()


@each_layer
def test_compiles_whole_and_runs_on_meta(make):
    layer, x = randomised(make()), torch.randn(2, 70, 12, requires_grad=True)
    found = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert_near(found, layer(x))
    assert_near(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, layer(x))))
    assert make(device="meta")(x.to("meta")).shape == x.shape


def test_a_hook_on_the_convolution_is_called():
    layer, x, calls = LAYERS["mamba"](), torch.randn(2, 9, 12), []
    wanted = layer(x)
    layer.conv1d.register_forward_hook(lambda *_: calls.append(1))
    assert_near(layer(x), wanted)
    assert calls == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: DefocusMamba(8, group_size=5), "must divide the inner width, 16"),
        (lambda: DefocusMamba(8, state_size=3), "must be even"),
        (lambda: DefocusMamba(8, decay="learnable"), "one of none, fixed, learned, data"),
        (lambda: DefocusRetention(6, 2), "odd width"),
        (lambda: DefocusAttention(8, 2, rope_scale=0), "rope_scale must be above 0"),
        (lambda: DefocusMamba(8)(torch.zeros(5, 8)), r"\(batch, tokens, 8\)"),
        (lambda: DefocusMamba(8)(torch.zeros(1, 5, 8), positions=torch.arange(4)), r"positions must have shape \(5,\)"),
        (lambda: DefocusAttention(8, 2, causal=False).step(torch.zeros(1, 5, 8)), "no stream"),
        (lambda: DefocusMamba(8).step(torch.zeros(1, 5, 8), torch.zeros(1)), "got a Tensor"),
        (lambda: (m := DefocusMamba(8)).step(torch.zeros(1, 5, 8), m.step(torch.zeros(2, 5, 8))[1]), "one for 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
