import copy

import pytest
import torch
import torch.nn.functional as F
from conftest import assert_near, randomised

import foveal
from foveal.errors import ConfigError
from foveal.models.bixt import BiXT
from foveal.models.causal_bixt import CausalBiXT
from foveal.nn import causal_bixt
from foveal.types import Tokens

DIM, HEADS, LATENTS, GROUP = 12, 2, 3, 4
SIZES = {"embed_dim": DIM, "depth": 3, "num_heads": HEADS, "num_latents": LATENTS, "mlp_ratio": 2.0}

both_forms = pytest.mark.parametrize("causal", ["group", "token"])
both_backends = pytest.mark.parametrize("backend", ["reference", "cpu"])


def build(causal, **options):
    return randomised(CausalBiXT(**{**SIZES, "group_size": GROUP, "dense": True, **options}, causal=causal)).eval()


def masked_bixt(model, x, *, mask_latents=True):
    """Every latent against every token, with masks. It borrows the model's parameters and none of its steps."""
    length, count = x.shape[1], model.num_latents
    of_token = torch.arange(length) // model.group_size
    of_latent = torch.arange(int(of_token[-1]) + 1).repeat_interleave(count)
    own, earlier = of_latent[:, None] == of_token, of_latent < of_token[:, None]
    past = (of_latent <= of_latent[:, None]) | (not mask_latents)

    def heads(y):
        return y.unflatten(2, (HEADS, -1)).transpose(1, 2)

    def turned(y, group):
        half = y.shape[3] // 2
        angles = group[:, None] / 10000 ** (torch.arange(half, dtype=y.dtype) / half)
        pairs = torch.complex(y[..., :half], y[..., half : 2 * half]) * torch.exp(1j * angles)
        return torch.cat([pairs.real, pairs.imag, y[..., 2 * half :]], 3)

    def similarity(a, of_a, b, of_b):
        return turned(heads(a), of_a) @ turned(heads(b), of_b).mT / (a.shape[2] / HEADS) ** 0.5

    def read(scores, allowed, values, proj):
        update = scores.masked_fill(~allowed, -1e30).softmax(3) @ heads(values)
        return proj(update.transpose(1, 2).flatten(2)) * allowed.any(1, keepdim=True)

    def add(residual, y, update):
        return y + update * (1 if residual.gamma is None else residual.gamma)

    def ffn(step, y):
        return add(step.residual, y, step.fc2(F.gelu(step.fc1(step.norm(y)))))

    def convolve(conv, y):
        return conv.bias + sum(F.pad(y, (0, 0, 2 - tap, 0))[:, :length] * conv.weight[:, 0, 0, tap] for tap in range(3))

    z, maps = model.latents.repeat(len(x), len(of_latent) // count, 1), []
    for block in model.blocks:
        cross = block.cross
        normed_z, normed_x = cross.norm_latents(z), cross.norm_tokens(x)
        if block.two_sided:
            r_z, v_z = cross.attn.rv_latents(normed_z).chunk(2, 2)
            r_x, v_x = cross.attn.rv_tokens(normed_x).chunk(2, 2)
            scores = similarity(r_z, of_latent, r_x, of_token)
            z = add(cross.residual, z, read(scores, own, v_x, cross.attn.proj_latents))
            update = read(scores.mT, own.T if model.causal == "group" else earlier, v_z, cross.attn.proj_tokens)
            x = ffn(cross.token_ffn, add(cross.residual_tokens, x, update))
        else:
            keys, values = cross.kv(normed_x).chunk(2, 2)
            scores = similarity(cross.q(normed_z), of_latent, keys, of_token)
            z = add(cross.residual, z, read(scores, own, values, cross.proj))
        weights = scores.masked_fill(~own, -1e30).softmax(3).mean(1) * own.sum(1, keepdim=True) / length
        maps.append(weights.unflatten(1, (-1, count)).sum(1))
        z, step = ffn(block.cross_ffn, z), block.self_attn
        q, k, v = step.qkv(step.norm(z)).chunk(3, 2)
        z = ffn(block.self_ffn, add(step.residual, z, read(similarity(q, of_latent, k, of_latent), past, v, step.proj)))
        if (step := block.refine) is not None:
            hidden = step.inner_norm(F.gelu(convolve(step.conv1, step.norm(x))))
            x = add(step.residual, x, convolve(step.conv2, hidden))
    return z[:, -count:], x, maps


def run(model, x, mask=None):
    result = model(Tokens(x, mask))
    return result.summary, result.tokens.features


def with_gradients(function, model, x, *more):
    x = x.clone().requires_grad_()
    outputs = function(model, x, *more)[:2]
    loss = sum((y * torch.arange(y.numel(), device=y.device).view_as(y).cos()).sum() for y in outputs)
    return *outputs, *torch.autograd.grad(loss, [x, *model.parameters()])


def assert_all_near(found, wanted, tolerance=1e-4):
    for one, other in zip(found, wanted, strict=True):
        assert_near(one, other, tolerance)


def sees(function, length):
    """[i, j] is true where any entry of the Jacobian of token i by token j is not exactly zero."""
    # One sample for each entry of the output, so that one backward pass gives the whole Jacobian.
    x = torch.randn(1, length, DIM).repeat(length * DIM, 1, 1).requires_grad_()
    (jacobian,) = torch.autograd.grad(function(x).flatten(1).trace(), x)
    assert jacobian.isfinite().all()
    return jacobian.view(length, DIM, length, DIM).ne(0).any(3).any(1)


@both_forms
@pytest.mark.parametrize(
    ("dtype", "backend", "tolerance"), [(torch.float64, "auto", 1e-9), (torch.float32, "cpu", 1e-4)]
)
@pytest.mark.parametrize(
    ("length", "options"),
    [
        (1, {}),
        (3, {"refine": True}),
        (12, {"dense": False}),
        (19, {"refine": True, "init_values": 0.5}),
        (6, {"group_size": 1, "num_latents": 1}),
        (9, {"embed_dim": 10}),
    ],
)
def test_values_and_gradients_match_dense_masked_attention(causal, dtype, backend, tolerance, length, options):
    model = build(causal, **options)
    x = torch.randn(2, length, model.embed_dim)
    wanted = with_gradients(masked_bixt, copy.deepcopy(model).double(), x.double())
    with foveal.use_backend(backend):
        assert_all_near(with_gradients(run, model.to(dtype), x.to(dtype)), wanted, tolerance)


@both_forms
@pytest.mark.parametrize("rows", [3, 8])
def test_chunks_of_queries_change_nothing(causal, rows, monkeypatch):
    monkeypatch.setattr(causal_bixt, "_CHUNK_ROWS", rows)
    model, x = build(causal).double(), torch.randn(2, 19, DIM).double()
    assert_all_near(with_gradients(run, model, x), with_gradients(masked_bixt, model, x), 1e-9)


@pytest.mark.parametrize("dense", [False, True])
def test_one_group_is_bixt(dense):
    plain, model = randomised(BiXT(**SIZES, dense=dense)), build("group", group_size=10**9, dense=dense)
    model.load_state_dict(plain.state_dict())
    x = torch.randn(2, 11, DIM)
    assert_all_near(run(model, x), run(plain, x))


@both_forms
@both_backends
@pytest.mark.parametrize("refine", [False, True])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_the_jacobian_is_zero_exactly_where_it_must_be(causal, backend, refine, depth):
    size, length = 10, 23
    model = build(causal, depth=depth, refine=refine, group_size=size)
    place = torch.arange(length)
    behind, groups_behind = place[:, None] - place, place[:, None] // size - place // size
    wanted = (behind >= 0) & (behind <= 4 * depth * refine)
    if depth > 1:  # The way through the latents takes two layers.
        wanted |= groups_behind >= (0 if causal == "group" else 1)
    with foveal.use_backend(backend):
        assert torch.equal(sees(lambda x: run(model, x)[1], length), wanted)


@both_forms
def test_masking_only_the_cross_attention_would_leak(causal):
    model = build(causal)
    assert not sees(lambda x: masked_bixt(model, x)[1], 11)[:8, 8:].any()
    assert sees(lambda x: masked_bixt(model, x, mask_latents=False)[1], 11)[4:8, 8:].all()


def test_the_first_group_gets_no_update_in_the_token_form():
    model, x = build("token", depth=1), torch.randn(2, 9, DIM)
    assert torch.equal(run(model, x)[1][:, :GROUP], model.blocks[0].cross.token_ffn(x)[:, :GROUP])


@both_forms
def test_the_latents_know_the_order_of_the_groups(causal):
    model, x = build(causal, depth=1), torch.randn(1, 3, GROUP, DIM)
    assert (run(model, x.flatten(1, 2))[0] - run(model, x[:, [1, 0, 2]].flatten(1, 2))[0]).abs().max() > 1e-2


@pytest.mark.parametrize(("causal", "lengths"), [("group", [4, 8, 12]), ("token", [1, 3, 4, 5, 11])])
def test_a_prefix_gives_the_same_tokens(causal, lengths):
    model, x = build(causal, refine=True), torch.randn(2, 14, DIM)
    whole = run(model, x)[1]
    for length in lengths:
        assert_near(run(model, x[:, :length])[1], whole[:, :length], 1e-5)


@both_forms
@both_backends
@pytest.mark.parametrize("dense", [False, True])
def test_padding_counts_as_deleted(causal, backend, dense):
    model, x = build(causal, refine=True, dense=dense), torch.randn(7, 14, DIM)
    mask = torch.arange(14) < torch.tensor([14, 9, 8, 2, 0, 14, 14])[:, None]
    mask[5, :5] = mask[6, 3:9] = False
    x[~mask] = torch.nan
    with foveal.use_backend(backend):
        summary, features, *gradients = with_gradients(run, model, x, mask)
        maps = torch.stack(model.attention_maps(Tokens(x, mask)), 1)
        assert all(y.isfinite().all() for y in (summary, features, maps, *gradients))
        assert not any(y[~mask].any() for y in (features, gradients[0], maps.movedim(3, 1)))
        for index, real in enumerate(mask):
            alone = x[index, real][None]
            assert_all_near((summary[index][None], features[index, real][None]), run(model, alone), 1e-5)
            assert_near(maps[index][..., real], torch.cat(model.attention_maps(Tokens(alone))), 1e-5)


@both_forms
@pytest.mark.parametrize("length", [8, 11])
def test_maps_put_the_groups_side_by_side(causal, length):
    model, x = build(causal, dense=False), torch.randn(2, length, DIM)
    maps = model.attention_maps(Tokens(x))
    assert_all_near(maps, masked_bixt(model, x)[2], 1e-5)
    assert_near(torch.stack(maps).sum(3), torch.ones(3, 2, LATENTS), 1e-5)


def test_layers_and_the_rest_of_the_record_come_back():
    model = build("token")
    tokens = Tokens(torch.randn(2, 9, DIM), torch.rand(2, 9) < 0.7, coords=torch.rand(2, 9, 1))
    result = model(tokens, layers=[-1, 0])
    assert result.tokens.mask is tokens.mask
    assert result.tokens.coords is tokens.coords
    assert torch.equal(result.layers[0], result.tokens.features)
    del model.blocks[1:]
    assert torch.equal(result.layers[1], model(tokens).tokens.features)


@both_forms
def test_the_summary_trains_every_parameter_of_a_classifier(causal):
    model = build(causal, dense=False, refine=True, init_values=0.5)
    model(Tokens(torch.randn(2, 11, DIM))).pooled.square().sum().backward()
    assert [name for name, parameter in model.named_parameters() if not parameter.grad.any()] == []


@both_forms
def test_checkpointing_gives_the_same_gradients(causal, monkeypatch):
    monkeypatch.setattr(causal_bixt, "_CHUNK_ROWS", 8)
    model, x = build(causal, refine=True, drop_path_rate=0.5).train(), torch.randn(4, 14, DIM)
    results = []
    for model.grad_checkpointing in (False, True):
        torch.manual_seed(1)
        results.append(with_gradients(run, model, x, x[..., 0] < 1))
    assert_all_near(*results, 1e-6)


def test_drop_path_draws_once_for_a_sample():
    model = build("group", depth=2, drop_path_rate=0.5).train()
    features = run(model, torch.randn(1, 24, DIM).repeat(64, 1, 1))[1]
    # Two branches of the last layer reach the tokens.
    assert len(features.sum((1, 2)).round(decimals=2).unique()) == 4


@both_forms
def test_autocast_stays_near_full_precision(causal, monkeypatch):
    monkeypatch.setattr(causal_bixt, "_CHUNK_ROWS", 8)
    model, x = build(causal, refine=True, dense=False), torch.randn(2, 14, DIM)
    mask = torch.arange(14) < torch.tensor([[13], [0]])
    found = with_gradients(torch.autocast("cpu", torch.bfloat16)(run), model, x, mask)
    assert all(y.dtype == torch.float32 and y.isfinite().all() for y in found)
    assert_all_near(found[:3], with_gradients(run, model, x, mask)[:3], 0.1)


@both_forms
def test_no_value_is_read_and_no_tensor_is_on_another_device(causal):
    model = build(causal, depth=2, refine=True, dense=False).to("meta")
    tokens = Tokens(torch.empty(2, 11, DIM, device="meta"), torch.empty(2, 11, dtype=torch.bool, device="meta"))
    assert model(tokens).summary.shape == (2, LATENTS, DIM)
    assert model.attention_maps(tokens)[0].shape == (2, LATENTS, 11)


@both_forms
@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 0.1)])
def test_a_gpu_gives_what_a_cpu_gives(causal, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(causal_bixt, "_CHUNK_ROWS", 32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, x = build(causal, embed_dim=32, refine=True, dense=False), torch.randn(3, 70, 32)
    mask = torch.arange(70) < torch.tensor([[70], [33], [0]])
    x[~mask] = torch.nan
    wanted = with_gradients(run, model, x, mask)
    autocast = torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16)
    found = with_gradients(autocast(run), model.cuda(), x.cuda(), mask.cuda())
    assert_all_near([y.cpu() for y in found], wanted, tolerance)


@both_forms
def test_what_the_backward_pass_keeps_grows_linearly(causal, monkeypatch):
    monkeypatch.setattr(causal_bixt, "_CHUNK_ROWS", 128)
    model = build(causal, depth=1)

    def kept(length):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda y: sizes.append(y.numel()), lambda _: None):
            run(model, torch.randn(1, length, DIM))
        return sum(sizes)

    assert kept(2048) < 4.1 * kept(512)


@both_forms
def test_an_empty_batch_gives_empty_results(causal):
    summary, features = run(build(causal, refine=True, dense=False), torch.randn(0, 9, DIM))
    assert (summary.shape, features.shape) == ((0, LATENTS, DIM), (0, 9, DIM))


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"group_size": 0}, {"num_latents": 0}, {"depth": 0}, {"num_heads": 5}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        foveal.create_model("bixt_causal", **options)


def test_bad_tokens_are_refused():
    with pytest.raises(ConfigError, match=r"\(batch, tokens, 12\); got \(2, 9, 5\)"):
        run(build("group"), torch.randn(2, 9, 5))
    with pytest.raises(ConfigError, match="mask must be boolean"):
        run(build("group"), torch.randn(2, 9, DIM), torch.ones(2, 9))
