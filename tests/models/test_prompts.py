import copy
import pickle

import pytest
import torch
from conftest import randomised
from tiny_vits import from_timm, from_transformers
from torch.testing import assert_close

import foveal
from foveal.bench.costs import count_parameters
from foveal.errors import ConfigError
from foveal.nn.prompt_coding import centroids
from foveal.nn.prompts import DeepPrompts, GatedPrompts, LongTermSpatialPrompts, ShallowPrompts, ViTSizes

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
POOLS = ["cls", "patch_mean", "prompt_mean", "patch_prompt_mean"]
VARIANTS = [
    ("vpt_shallow", {}),
    ("vpt_deep", {}),
    ("gapt", {}),
    ("gapt", {"temperature": False, "hard_gates": True}),
    *(("lspt", {"memory": memory}) for memory in ("lstm", "lstm2", "gru", "transformer", "none")),
    ("lspt", {"spatial": "kmeans"}),
    ("lspt", {"spatial": "none", "memory_dim": 8, "deep": True}),
    ("lspt", {"deep": True, "gate": True, "normalise": True, "head_norm": True}),
]


@pytest.fixture(scope="module")
def backbone():
    torch.manual_seed(0)
    return from_transformers("Dinov2WithRegisters", num_hidden_layers=4, num_register_tokens=2)


@pytest.fixture
def images():
    return torch.randn(5, 3, 16, 20)


def prompted(backbone, method="lspt", **options):
    model = foveal.add_prompts(backbone, method, **{"num_prompts": 3, "num_classes": 4, **options}).eval()
    randomised(model.trunk.prompts)
    return model


def by_the_book(backbone, images, first, following):
    """The stock blocks on [class, registers, prompts, patches]. Returns the last block's raw output."""
    x, prompts = backbone.embeddings(images), first.expand(len(images), -1, -1)
    for index, block in enumerate(backbone.encoder.layer):
        if index:
            prompts = following(index, prompts, x[:, 3:6], x[:, 6:])
        x = block(torch.cat([x[:, :3], prompts, x[:, -20:]], 1))
    return x


@pytest.mark.parametrize("pool", POOLS)
def test_vpt_deep_and_each_read_out(backbone, images, pool):
    model = prompted(backbone, "vpt_deep", pool=pool)
    learned = model.trunk.prompts.learned
    x = by_the_book(backbone, images, learned[0], lambda index, *_: learned[index].expand(5, -1, -1))
    read = x[:, dict(zip(POOLS, [slice(1), slice(6, None), slice(3, 6), slice(3, None)], strict=True))[pool]]
    expected = model.head(backbone.layernorm(read.mean(1)))
    for logits in (
        model(images),
        model.forward_head(model.forward_features(images)),
        model.head(model.trunk(images).pooled),
    ):
        assert_close(logits, expected, **CLOSE)
    assert_close(*(torch.autograd.grad(y.square().sum(), learned) for y in (model(images), expected)), **CLOSE)


def test_lspt_follows_its_equations(backbone, images):
    model, cell, kept = prompted(backbone), torch.zeros(()), []
    unit = model.trunk.prompts.memory.unit

    def following(index, before, output, patches):
        nonlocal cell
        coded = output + patches.mean(1, keepdim=True)
        i, f, g, o = (coded @ unit.weight_ih.T + before @ unit.weight_hh.T + unit.bias_ih + unit.bias_hh).chunk(4, 2)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        kept.append(f.sigmoid().mean().item())
        return o.sigmoid() * cell.tanh()

    x = by_the_book(backbone, images, model.trunk.prompts.learned[0], following)
    assert_close(model.forward_features(images), backbone.layernorm(x), **CLOSE)
    assert model.forgetting(images) == pytest.approx(1 - sum(kept[1:]) / 2, abs=1e-5)


def test_gapt_gates_prompts_and_divides_the_scores(backbone, images, monkeypatch):
    assert foveal.add_prompts(backbone, "gapt").forgetting(images) == pytest.approx(0.0067, abs=1e-4)
    model = prompted(backbone, "gapt", gate_init=0.0)
    method = model.trunk.prompts
    method.temperatures.data = torch.tensor([0.5, 2.0, 50.0, 0.8])
    for block, temperature in zip(backbone.encoder.layer, [0.5, 2.0, 10.0, 0.8], strict=True):
        scaled = next(module for module in block.modules() if hasattr(module, "scaling"))
        monkeypatch.setattr(scaled, "scaling", scaled.scaling / temperature)
    a, b, c = gates = method.gates.sigmoid().tolist()
    x = by_the_book(backbone, images, method.learned[0], lambda i, before, output, _: before.lerp(output, gates[i - 1]))
    assert_close(model.forward_features(images), backbone.layernorm(x), **CLOSE)
    weights = torch.tensor([a * (1 - b) * (1 - c), b * (1 - c), c])
    assert method.selection() == pytest.approx((weights / weights.sum()).tolist(), abs=1e-6)
    assert model.forgetting(images) == pytest.approx(sum(gates) / 3)


@pytest.mark.parametrize(
    ("method", "options", "same_as"),
    [
        ("gapt", {"gate_init": -40.0, "temperature": False}, "vpt_shallow"),
        ("gapt", {"gate_init": 40.0, "temperature": False}, "vpt_deep"),
        ("lspt", {"spatial": "none", "memory": "none"}, "vpt_shallow"),
    ],
)
def test_methods_reduce_to_vpt(backbone, images, method, options, same_as):
    model, vpt = prompted(backbone, method, num_classes=0, **options), prompted(backbone, same_as, num_classes=0)
    vpt.trunk.prompts.learned.data[:] = model.trunk.prompts.learned
    assert_close(model(images), vpt(images), **CLOSE)
    assert vpt.forgetting(images) == 1


def test_centroids():
    points = torch.tensor([0.0, 1, 2, 10, 11, 15]).view(1, 6, 1).requires_grad_()
    assert centroids(points, 2).flatten().tolist() == pytest.approx([1, 12])
    assert torch.autograd.grad(centroids(points, 2)[0, 1, 0], points)[0].flatten().tolist() == pytest.approx(
        [0] * 3 + [1 / 3] * 3
    )
    patches = torch.randn(3, 9, 4)
    assert_close(centroids(patches, 1), patches.mean(1, keepdim=True))
    assert_close(centroids(patches, 9), patches)
    assert_close(centroids(torch.ones(1, 5, 2), 3), torch.ones(1, 3, 2))  # Two clusters are empty.
    with pytest.raises(ConfigError, match="Lower num_prompts"):
        centroids(patches, 10)


@pytest.mark.parametrize(
    ("kind", "options", "count"),
    [
        (ShallowPrompts, {"num_prompts": 100}, 76_800),
        (DeepPrompts, {}, 92_160),
        (GatedPrompts, {"num_prompts": 100}, 76_823),
        (LongTermSpatialPrompts, {}, 7_680 + 4_724_736),
        (LongTermSpatialPrompts, {"memory": "lstm2"}, 7_680 + 9_449_472),
        (LongTermSpatialPrompts, {"memory": "gru"}, 7_680 + 3_543_552),
        (LongTermSpatialPrompts, {"memory": "transformer"}, 7_680 + 7_087_872),
    ],
)
def test_parameter_counts_on_vit_b(kind, options, count):
    with torch.device("meta"):
        assert count_parameters(kind(ViTSizes(768, 12, 12, 16), **options)) == count


@pytest.mark.parametrize(("method", "options"), VARIANTS)
def test_every_variant(backbone, images, method, options, tmp_path):
    model = prompted(backbone, method, **options)
    model.calibrate(images)
    logits = model(images)
    assert_close(model(images[3:4]), logits[3:4], **CLOSE)
    assert_close(foveal.load(foveal.save(model, tmp_path), backbone=backbone).model(images), logits)
    assert (model.forgetting(images) is None) == (options.get("memory") == "transformer")

    def gradients():
        torch.manual_seed(0)
        model.train().zero_grad()
        model(images).sin().sum().backward()
        return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}

    ours = gradients()
    assert set(ours) == {name for name, _ in model.named_parameters() if not name.startswith("trunk.vit.")}
    assert all(grad.any() for grad in ours.values())
    model.set_grad_checkpointing()
    assert_close(gradients(), ours)
    with foveal.use_backend("reference"):
        assert_close(gradients(), ours, rtol=1e-3, atol=1e-3)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(grad.isfinite().all() for grad in gradients().values())


@pytest.mark.parametrize(("method", "updated"), [("vpt_deep", [23, 23, 23, 1]), ("lspt", [26, 26, 26, 1])])
def test_blocks_update_only_the_tokens_that_are_read(backbone, images, method, updated):
    model, seen = prompted(backbone, method), []
    for block in model.trunk.vit.blocks:
        block.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    model(images)
    assert seen == updated


def test_calibrated_prompts_are_patch_tokens_of_their_block(backbone, images):
    model = prompted(backbone, "vpt_deep")
    model.calibrate(images)
    method = model.trunk.prompts
    for prompts, scale, x in zip(
        method.learned, method.scales, backbone(images, output_hidden_states=True).hidden_states, strict=False
    ):
        patches = x[:, 3:].flatten(0, 1)
        assert_close(torch.cosine_similarity(prompts[:, None], patches, dim=2).amax(1), torch.ones(3))
        assert_close(scale, patches.square().mean(1).sqrt().median(), **CLOSE)


def test_attention_maps_and_layers_are_the_backbones(images):
    backbone = from_transformers("Dinov2WithRegisters", num_register_tokens=2, attn_implementation="eager")
    theirs, model = (
        backbone(images, output_attentions=True, output_hidden_states=True),
        foveal.add_prompts(backbone, "linear"),
    )
    expected = [weights.mean(1)[:, :1, 3:].unflatten(2, (4, 5)) for weights in theirs.attentions]
    assert_close(model.attention_maps(images), expected, **CLOSE)
    assert_close(model.trunk(images, layers=[1, -1]).layers, [x[:, 3:] for x in theirs.hidden_states[2:]], **CLOSE)
    assert [x.shape for x in prompted(backbone).attention_maps(images)] == [(5, 4, 4, 5)] * 3


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("vpt", {}, "no method named 'vpt'"),
        ("lspt", {"memroy": "gru"}, "Did you mean memory"),
        ("lspt", {"memory": "rnn"}, "memory must be one of lstm"),
        ("lspt", {"gate": True}, "Set deep too"),
        ("lspt", {"memory_dim": 0}, "above 0"),
        ("gapt", {"num_prompts": -1}, "0 or more"),
        ("linear", {"num_prompts": 5}, "no option of linear named 'num_prompts'"),
        ("linear", {"pool": "prompt_mean"}, "no such token"),
    ],
)
def test_bad_options_are_named(backbone, method, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.add_prompts(backbone, method, **options)


@pytest.mark.parametrize("method", ["vpt_deep", "vpt_shallow", "gapt", "lspt"])
def test_beside_twice_the_patches_each_prompt_counts_twice(backbone, images, method):
    weighted = prompted(backbone, method, trained_patches=10)
    doubled = prompted(backbone, method, num_prompts=6)
    state = weighted.own_state()
    doubled.load_own_state(state | {"trunk.prompts.learned": state["trunk.prompts.learned"].repeat(1, 2, 1)})
    assert_close(weighted(images), doubled(images), **CLOSE)
    assert_close(weighted.attention_maps(images)[2], doubled.attention_maps(images)[2][:, :4], **CLOSE)

    plain = prompted(backbone, method)
    plain.load_own_state(state)
    assert torch.equal(weighted(images[:, :, :8]), plain(images[:, :, :8]))


def _watches(*_):
    pass


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("method", "pool"), [("vpt_deep", "backbone"), ("gapt", "patch_mean"), ("lspt", "patch_prompt_mean")]
)
def test_prompts_in_the_librarys_blocks_give_what_they_give_in_ours(images, attention, method, pool):
    backbone = from_transformers("Dinov2WithRegisters", num_register_tokens=2, attn_implementation=attention)
    ours = prompted(backbone, method, pool=pool, trained_patches=7)
    backbone.layernorm.register_forward_hook(_watches)
    theirs = pickle.loads(pickle.dumps(copy.deepcopy(prompted(backbone, method, pool=pool, trained_patches=7))))
    assert "library" in theirs.describe()["backbone"]
    theirs.load_own_state(ours.own_state())
    theirs.set_grad_checkpointing()

    def results(model):
        torch.manual_seed(0)
        model.calibrate(images)
        logits, features = model(images), model.forward_features(images)
        gradients = torch.autograd.grad(logits.sin().sum(), list(model.trunk.prompts.parameters()))
        encoding, maps = model.trunk(images, [0, -1]), model.attention_maps(images)
        patches = encoding.tokens.features, encoding.layers
        return logits, features, model.forward_head(features), gradients, patches, maps, model.forgetting(images)

    assert_close(results(theirs), results(ours), **CLOSE)


def test_prompts_are_not_rotated(images):
    """As registers are not, so shallow prompts are registers."""
    options = {"name": "vit_small_patch16_dinov3", "global_pool": "token", "num_classes": 0}
    model = prompted(backbone := from_timm(**options), "vpt_shallow", num_classes=0)
    registers = torch.cat([backbone.reg_token, model.trunk.prompts.learned], 1)
    wider = from_timm(**options, num_reg_tokens=registers.shape[1])
    wider.load_state_dict(backbone.state_dict() | {"reg_token": registers})
    assert_close(model.forward_features(images), wider.forward_features(images), **CLOSE)
    assert_close(model(images), wider(images), **CLOSE)


@pytest.mark.parametrize("kind", ["Dinov2", "DINOv3ViT"])
def test_hooks_on_the_trunk_take_effect(images, kind):
    model = prompted(from_transformers(kind), "vpt_deep", num_classes=0)
    calls = model, model.forward_features, model.attention_maps
    wanted, patches, seen = [call(images.flip(3)) for call in calls], model.trunk(images.flip(3)).tokens.features, []
    model.trunk.register_forward_pre_hook(lambda _, inputs: (inputs[0].flip(3),))
    assert_close([call(images) for call in calls], wanted)

    def hook(_, __, encoding):
        seen.append(encoding.tokens.features)
        return encoding._replace(summary=-encoding.summary)

    model.trunk.register_forward_hook(hook)
    assert_close([model(images), model.forward_head(model.forward_features(images))], [-wanted[0]] * 2, **CLOSE)
    assert_close(seen, [patches] * 2, **CLOSE)
