import copy

import pytest
import timm.data
import timm.optim
import torch
from conftest import randomised
from torch import nn
from torch.testing import assert_close

import foveal
from foveal.bench.costs import count_macs, count_parameters
from foveal.errors import ConfigError
from foveal.models import catalogue, registry
from foveal.ops.bidirectional import chunks, cpu
from foveal.types import Encoding, Tokens

FAMILIES = ["bixt", "sequential", "perceiver", "transformer"]


def small(name="bixt", **options):
    options = {"embed_dim": 16, "num_heads": 2, "depth": 3, "stride": 4, "num_classes": 5, **options}
    return randomised(foveal.create_model(name, **options)).eval()


def gradients(model, images):
    model.zero_grad()
    logits = model(images)
    logits.square().sum().backward()
    return [logits, *(parameter.grad.clone() for parameter in model.parameters())]


@pytest.mark.parametrize(
    ("name", "parameters", "gmacs"),
    [
        ("bixt_ti_l64_p16", 15_121_192, 1.672),
        ("bixt_ti_l64_p16s8", 15_121_192, 4.685),
        ("bixt_ti_l64_p16s4", 15_121_192, 16.737),
        ("bixt_ti_l64_p16s4_ft384", 15_121_192, 47.892),
        ("bixt_ti_l64_d13_p16", 16_381_672, 1.815),
        ("bixt_ti_l64_d13_p16s8", 16_381_672, 5.088),
        ("bixt_ti_l64_d13_p16s4", 16_381_672, 18.180),
        ("bixt_ti_l32_p16", 15_115_048, 1.291),
        ("bixt_ti_l128_p16", 15_133_480, 2.462),
        ("bixt_ed256_l64_p16", 26_682_088, 2.913),
        ("bixt_ed256LS_l64_p16s8", 26_700_008, 8.115),
        ("bixt_ti_cnv_l64_p16", 15_192_640, 1.749),
        ("bixt_conv_ti_l64_d13_p16", 16_453_120, 1.892),
        ("bixt_ti_cnv_l64_d13_p8", 16_443_352, 5.249),
    ],
)
def test_published_counts(name, parameters, gmacs):
    with torch.device("meta"):
        model = foveal.create_model(name).eval()
    assert count_parameters(model) == parameters
    # Counting is slow, and all layers but the last are alike.
    blocks, macs = model.trunk.blocks, []
    for kept in (1, 2):
        model.trunk.blocks = blocks[-kept:]
        macs.append(count_macs(model, model.pretrained_cfg["input_size"]))
    assert round((macs[0] + (len(blocks) - 1) * (macs[1] - macs[0])) / 1e9, 3) == gmacs


@pytest.mark.parametrize(("name", "millions"), [("sequential_ti_l64_d11_p16", 14.60), ("sequential_ti_l64_p16", 15.94)])
def test_the_sequential_baselines_counts(name, millions):
    with torch.device("meta"):
        assert round(count_parameters(foveal.create_model(name)) / 1e6, 2) == millions


def test_macs_include_attention_between_many_tokens():
    model = small("transformer", refine=False, tokenizer="patch", stride=1, mlp_ratio=4)
    n, d = 400, 16
    assert count_macs(model, (3, 20, 20)) == n * d * (3 + 64) + 3 * (12 * n * d * d + 2 * n * n * d) + d * 5


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"init_values": 0.5, "tokenizer": "patch", "patch_size": 7}])
def test_kernels_agree_with_the_reference_and_train_every_parameter(name, options):
    model, images = small(name, **options), torch.randn(2, 3, 21, 30)
    with foveal.use_backend("reference"):
        expected = gradients(model, images)
    assert all(gradient.any() for gradient in expected)
    assert_close(gradients(model, images), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_padding_changes_nothing(name):
    trunk = small(name, **({} if name == "perceiver" else {"refine": False})).trunk
    features, mask = torch.randn(3, 40, 16), torch.rand(3, 40) < 0.6
    features[~mask], mask[2] = torch.nan, False
    padded = trunk(Tokens(features, mask), layers=[0, -1])
    assert padded.pooled.isfinite().all()
    assert not padded.tokens.features[~mask].any()
    for i in range(2):
        alone = trunk(Tokens(features[i, mask[i]][None]), layers=[0, -1])
        assert_close(padded.pooled[i], alone.pooled[0])
        assert_close([x[i, mask[i]] for x in padded.layers], [x[0] for x in alone.layers])


@pytest.mark.parametrize("name", ["bixt", "perceiver"])
@pytest.mark.parametrize("rows", [20, 64, 250])
def test_inference_in_chunks_gives_the_same(monkeypatch, threads, name, rows):
    threads(2)
    trunk = small(name).trunk
    mask = torch.rand(5, 100) < 0.7
    mask[1, :70], mask[3] = False, False
    tokens = Tokens(torch.randn(5, 100, 16), mask, grid=(10, 10))
    before, expected = tokens.features.clone(), trunk(tokens)

    seen, kernel = [], cpu.forward
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", rows * 16)
    monkeypatch.setattr(cpu, "forward", lambda *given: seen.append(len(given[2]) * given[2].shape[2]) or kernel(*given))
    with torch.no_grad():
        found = trunk(tokens)
    assert max(seen) <= max(rows, 5 * 16)  # The latents' own attention is not chunked.
    assert_close((found.summary, found.tokens.features), (expected.summary, expected.tokens.features))
    assert torch.equal(tokens.features, before)


def test_hooks_see_whole_tensors_and_change_nothing(monkeypatch):
    model, images, seen = small(), torch.randn(2, 3, 32, 32), []
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 20 * 16)
    with torch.no_grad():
        expected = model(images)
        model.trunk.blocks[0].cross.attn.register_forward_hook(lambda *call: seen.append(call[2].tokens.shape))
        model.trunk.blocks[1].cross.token_ffn.fc1.register_forward_hook(lambda *call: seen.append(call[2].shape))
        assert_close(model(images), expected)
    assert [shape[:2] for shape in seen] == [(2, 64), (2, 64)]


@pytest.mark.parametrize("options", [{}, {"tokenizer": "patch"}, {"tokenizer": "patch", "patch_size": 7}])
@pytest.mark.parametrize(("channels", "height", "width"), [(1, 1, 1), (3, 9, 30), (7, 16, 13)])
def test_any_size_and_channels_with_every_pixel_seen(options, channels, height, width):
    model = small(in_chans=channels, **options)
    images = torch.randn(1, channels, height, width, requires_grad=True)
    assert model.tokenizer(images).grid == (-(-height // 4), -(-width // 4))
    model(images).square().sum().backward()
    assert images.grad.all()


def test_only_a_dense_trunk_updates_tokens_in_its_last_layer():
    tokens = Tokens(torch.randn(1, 16, 16), grid=(4, 4))
    assert torch.equal(*small().trunk(tokens, layers=[-2, -1]).layers)
    assert not torch.equal(*small(dense=True).trunk(tokens, layers=[-2, -1]).layers)


@pytest.mark.parametrize(("share", "distinct"), [("none", 3), ("all", 1), ("after_first", 2)])
def test_perceiver_shares_its_cross_attention(share, distinct):
    assert len({block.cross for block in small("perceiver", share=share).trunk.blocks}) == distinct


@pytest.mark.parametrize("name", FAMILIES)
def test_timms_contract(name):
    images = torch.randn(2, 3, 16, 16)
    assert not foveal.create_model(name, num_classes=3)(images).any()
    model = small(name)
    features = model.forward_features(images)
    assert_close(model.forward_head(features), model(images))
    pooled = model.forward_head(features, pre_logits=True)
    assert_close(model.get_classifier()(pooled), model(images))
    assert_close(copy.deepcopy(model)(images), model(images))
    model.reset_classifier(0)
    assert_close(model(images), pooled)
    assert pooled.shape == (2, model.num_features)
    model.double().reset_classifier(7, global_pool="")
    assert model(images.double()).shape == (*features.shape[:2], 7)
    assert timm.data.resolve_model_data_config(model)["crop_pct"] == 0.875


def test_timms_layer_wise_rates():
    model = foveal.create_model("bixt", pretrained=False)
    groups = timm.optim.param_groups_layer_decay(model, layer_decay=0.5)
    scale = {id(p): group["lr_scale"] for group in groups for p in group["params"]}
    weights = model.trunk.latents, *(block.self_ffn.fc1.weight for block in model.trunk.blocks), model.head.weight
    assert [scale[id(p)] for p in weights] == [1 / 16, 1 / 8, 1 / 4, 1 / 2, 1]


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_checkpointing_keeps_less_and_recomputes_on_the_forward_backend(backend):
    model, images, results, kept = small(drop_path_rate=0.3).train(), torch.randn(4, 3, 32, 32), [], []
    for enable in (False, True):
        model.set_grad_checkpointing(enable)
        torch.manual_seed(1)
        kept.append([])
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: kept[-1].append(x.numel()) or x, lambda x: x)
        with foveal.use_backend(backend), hooks:
            loss = model(images).square().sum()
        results.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*results, rtol=0, atol=0)
    assert sum(kept[1]) < sum(kept[0]) / 2


def test_a_model_compiles_whole_with_checkpointing():
    model, images = small(depth=2), torch.randn(2, 3, 16, 16)
    model.set_grad_checkpointing()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(gradients(compiled, images), gradients(model, images))


@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16_by_autocast_or_by_casting(name):
    model, images = small(name), torch.randn(2, 3, 16, 16)
    expected = model(images)
    with torch.autocast("cpu"):
        logits = model(images)
    logits.sum().backward()
    assert_close(logits.float(), expected, rtol=0, atol=0.05)
    assert_close(model.bfloat16()(images.bfloat16()).float(), expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("name", FAMILIES)
def test_attention_maps_cover_the_grid(name):
    maps = small(name).attention_maps(torch.randn(2, 3, 12, 20))
    assert [x.shape for x in maps] == [(2, 1 if name == "transformer" else 16, 3, 5)] * 3
    assert_close(maps[-1].sum((2, 3)), torch.ones(maps[-1].shape[:2]))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bixt_ti_l64_p15", {}, "Did you mean bixt_ti_l64_p16"),
        ("bixt", {"dept": 2}, "Did you mean depth"),
        ("bixt", {"pretrained": True}, "import_checkpoint"),
        ("bixt", {"depth": 0}, "depth must be above 0"),
        ("bixt", {"depth": "deep"}, "depth must be a whole number"),
        ("bixt", {"num_heads": 5}, "divide"),
        ("bixt", {"stride": 3}, "2, 4, 8"),
        ("bixt", {"drop_path_rate": 1}, "below 1"),
        ("bixt_ti_l64_p16", {"stride": 32}, "skip pixels"),
        ("transformer", {"num_latents": 4}, "num_latents"),
    ],
)
def test_bad_options_are_named(name, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.create_model(name, **options)


class Mixer(nn.Module):
    def __init__(self, embed_dim, gain=1.0):
        super().__init__()
        self.map, self.gain = nn.Linear(embed_dim, embed_dim), gain

    def forward(self, tokens):
        return Encoding(self.map(tokens.features).relu() * self.gain, tokens)


def test_a_registered_trunk_trains_and_loads(stripes, tmp_path):
    foveal.register_trunk("mixer", Mixer, gain=2.0)
    try:
        with pytest.raises(ConfigError, match="already"):
            foveal.register_trunk("mixer", lambda embed_dim: Mixer(embed_dim))
        run = foveal.train(stripes, model="mixer", out=tmp_path, epochs=1, quiet=True)
        assert foveal.load(run).model.trunk.gain == 2
    finally:
        del catalogue.MODELS["mixer"], registry.TRUNKS["mixer"]
    with pytest.raises(foveal.FovealError, match="register_trunk"):
        foveal.load(run)
