import copy
import pickle

import pytest
import torch
from conftest import assert_near
from safetensors.torch import load_file
from tiny_backbones import BACKBONES
from tiny_vits import from_transformers, own_features, write
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError
from foveal.models.pretrained.backbones import load_backbone
from foveal.nn import frozen

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
EVERY = "query,key,value,output,mlp"
FUSED_AND_NOT = "dinov2", "dinov3"


@pytest.fixture
def images():
    return torch.randn(3, 3, 16, 16)


def factors(model):
    return {name: x for name, x in model.named_parameters() if ".lora_" in name}


def trained(backbone, **options):
    model = foveal.create_model("lora", backbone=backbone, **{"num_classes": 3, "rank": 2} | options)
    with torch.no_grad():
        for x in factors(model).values():
            x.normal_(std=0.05)
    return model.eval()


def take_a_step(model, images):
    model.zero_grad()
    model(images).square().sum().backward()
    with torch.no_grad():
        for x in factors(model).values():
            x -= 0.01 * x.grad.sign()


@pytest.mark.parametrize("name", FUSED_AND_NOT)
@pytest.mark.parametrize("targets", ["query,value", "query,key,value,output,mlp"])
def test_outputs_and_gradients_are_pefts(name, targets, images):
    peft = pytest.importorskip("peft")
    backbone = BACKBONES[name]()
    model = trained(backbone, num_classes=0, targets=targets, alpha=3.0)
    layers = r"(q_proj|v_proj|query|value)" if targets != EVERY else r"(\w_proj|query|key|value|dense|fc\d|\w+_proj)"
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules=rf".*\.{layers}")
    peer = peft.get_peft_model(copy.deepcopy(backbone), config).get_base_model().eval()
    theirs = {key: x for key, x in peer.named_parameters() if x.requires_grad}
    pairs = []
    for factor in ("lora_A", "lora_B"):
        for target, marks in {"query": (".q_proj.", ".query."), "key": (".k_proj.", ".key.")}.items():
            own = [x for key, x in factors(model).items() if key.endswith(f"{factor}.{target}")]
            other = [theirs.pop(key) for key in list(theirs) if factor in key and any(mark in key for mark in marks)]
            pairs += zip(own, other, strict=True)
        rest = [x for key, x in factors(model).items() if factor in key and not key.endswith((".query", ".key"))]
        pairs += zip(rest, (x for key, x in theirs.items() if factor in key), strict=True)
    for own, other in pairs:
        other.data = own.detach().clone()
    found, wanted = model.forward_features(images), peer(images).last_hidden_state
    assert_close(found, wanted, **CLOSE)
    ours, others = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(found.sin().sum(), ours), torch.autograd.grad(wanted.sin().sum(), others)
    for own, other in zip(*gradients, strict=True):
        assert_near(own, other)


@pytest.mark.parametrize(
    "name", ["dinov2 with SwiGLU", "timm", "siglip", "beit", "timm siglip", "timm eva", "swin", "convnext"]
)
@pytest.mark.parametrize("task", ["classify", "segment"])
def test_it_starts_as_the_backbone_and_is_saved_and_merged(name, task, tmp_path):
    folder, images = write(BACKBONES[name](), tmp_path / "backbone"), torch.randn(2, 3, 32, 32)
    options = {"backbone": folder, "num_classes": 3, "task": task}
    model = foveal.create_model("lora", targets="mlp" if name == "convnext" else EVERY, **options).eval()
    tower, plain = getattr(model, "tower", model), foveal.add_prompts(folder, "linear").forward_features(images)
    assert_close(tower.forward_features(images), plain, **CLOSE)
    take_a_step(model, images)
    assert all(x.any() for x in factors(model).values() if x.shape[1] == 8) or name == "convnext"
    assert not torch.allclose(tower.forward_features(images), plain, **CLOSE)
    assert_close(tower.probe().forward_features(images), plain, **CLOSE)

    saved = foveal.save(model, tmp_path / "model")
    assert {key for key in load_file(saved / "model.safetensors") if not key.startswith("head.")} == set(factors(model))
    wanted = model(images)
    with torch.no_grad():
        assert_close(foveal.load(saved).model(images), wanted, **CLOSE)


@pytest.mark.parametrize("name", FUSED_AND_NOT)
def test_a_loaded_model_runs_the_backbones_own_operations(name, images, tmp_path):
    folder = write(BACKBONES[name](), tmp_path / "backbone")

    def operations(model):
        model = foveal.load(foveal.save(model, tmp_path / model.method)).model
        with torch.inference_mode():
            model(images)
            with torch.profiler.profile() as profile:
                model(images)
        watched = "linear", "addmm", "matmul", "layer_norm", "gelu", "foveal::", "_lazy_clone"
        return {x.key: x.count for x in profile.key_averages() if any(word in x.key for word in watched)}

    assert operations(trained(folder, targets=EVERY)) == operations(foveal.add_prompts(folder, "linear", num_classes=3))


@pytest.mark.parametrize("name", FUSED_AND_NOT)
def test_a_loaded_model_can_be_saved_trained_and_copied(name, images, tmp_path):
    folder = write(BACKBONES[name](), tmp_path / "backbone")
    first = foveal.save(twin := trained(folder), tmp_path / "first")
    model = foveal.load(first).model
    assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    for mode in (False, True):
        again = foveal.save(model, tmp_path / "again", overwrite=True)
        assert_close(load_file(again / "model.safetensors"), model.own_state(), rtol=0, atol=0)
        for each in (model, twin):
            take_a_step(each.train(mode), images)
        wanted = twin(images)
        with torch.inference_mode():
            assert_close(model.eval()(images), wanted, **CLOSE)
    with torch.no_grad():
        assert_close(pickle.loads(pickle.dumps(copy.deepcopy(model)))(images), wanted, **CLOSE)
        assert_close(model.double()(images.double()).float(), wanted, **CLOSE)


@pytest.mark.parametrize("name", FUSED_AND_NOT)
def test_the_backbone_is_left_as_it_was(name, images, tmp_path):
    given = BACKBONES[name]()
    wanted, shared = own_features(given, images)[0], load_backbone(given)
    for source in (given, shared):
        take_a_step(model := trained(source, targets=EVERY), images)
        foveal.load(foveal.save(model, tmp_path, overwrite=True), backbone=source)
    assert_close(own_features(given, images)[0], wanted, rtol=0, atol=0)
    assert_close(foveal.add_prompts(shared, "linear").forward_features(images), wanted, **CLOSE)
    next(model.trunk.vit.parameters()).data += 1
    with pytest.raises(ConfigError, match="backbone's weights have changed"):
        foveal.save(model, tmp_path, overwrite=True)


def test_hooks_on_an_adapted_layer_outlast_merging(images):
    model = trained(from_transformers("Dinov2"))
    model.merge()
    model.trunk.vit.blocks[0].query.register_forward_hook(lambda _, __, output: -output)
    model.trunk.vit.blocks[1].query.base.register_forward_hook(lambda _, __, output: -output)
    wanted = model(images)
    with torch.no_grad():
        assert_close(model(images), wanted, **CLOSE)


def test_training_packs_the_frozen_weights_once(images, monkeypatch):
    model, folded, pack = trained(from_transformers("Dinov2"), targets=EVERY).train(), [], frozen.packed.pack
    monkeypatch.setattr(frozen.native, "MATCHES_BLAS", True)
    monkeypatch.setattr(frozen.packed, "pack", lambda *given, eps: folded.append(given) or pack(*given, eps=eps))
    take_a_step(model, images)
    assert len(folded) >= 3 * 5
    folded.clear()
    take_a_step(model, images)
    assert not folded


@pytest.mark.parametrize("name", FUSED_AND_NOT)
def test_dropout_checkpointing_and_autocast(name, images):
    model = trained(BACKBONES[name](), dropout=0.5)
    assert torch.equal(model(images), model(images))
    assert not torch.equal(model.train()(images), model(images))

    def gradients():
        torch.manual_seed(0)
        return torch.autograd.grad(model(images).float().sin().sum(), list(factors(model).values()))

    wanted = gradients()
    model.set_grad_checkpointing()
    assert_close(gradients(), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        assert all(grad.isfinite().all() for grad in gradients())


@pytest.mark.parametrize("name", ["dinov2", "timm eva"])
def test_an_export_has_the_plain_backbones_graph(name, images, tmp_path):
    backbone = from_transformers("Dinov2", num_hidden_layers=1) if name == "dinov2" else BACKBONES[name]()
    model, plain = trained(backbone, targets=EVERY), foveal.add_prompts(backbone, "linear", num_classes=3)
    ours, theirs = (
        torch.export.load(foveal.export(x, out=tmp_path / f"{x.method}.pt2")[0].path) for x in (model, plain)
    )
    assert [node.target for node in ours.graph.nodes] == [node.target for node in theirs.graph.nodes]
    assert ours.state_dict.keys() == theirs.state_dict.keys()
    assert_close(ours.module()(images), model(images), **CLOSE)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("dinov2", {"rank": 0}, "rank must be at least 1"),
        ("dinov2", {"rank": 10**9}, "at most 1,024"),
        ("dinov2", {"alpha": 0}, "alpha must be above 0"),
        ("dinov2", {"dropout": 1}, "below 1"),
        ("dinov2", {"targets": ["query", "values"]}, "Did you mean value"),
        ("dinov2", {"targets": []}, "Choose from: query"),
        ("dinov2", {"num_prompts": 5}, "no option of lora named 'num_prompts'"),
        ("convnext", {}, r"as query or value\. Give --arch.targets .* mlp"),
        ("resnet", {"targets": "mlp"}, r"no linear layer .* Use linear or finetune"),
    ],
)
def test_bad_options_and_backbones_are_named(name, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.add_prompts(BACKBONES[name](), "lora", **options)
