import copy
import json
import re

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_vits import TIMM_SIZES, from_timm, from_transformers, own_output
from torch.testing import assert_close

import foveal
from foveal.data.images.preprocess import Preprocessing
from foveal.errors import ConfigError, ModelError

BACKBONES = {
    "dinov2": lambda: from_transformers("Dinov2"),
    "dinov2 with SwiGLU": lambda: from_transformers("Dinov2", use_swiglu_ffn=True),
    "dinov2 with registers": lambda: from_transformers("Dinov2WithRegisters"),
    "vit classifier": lambda: from_transformers("ViT", "ForImageClassification"),
    "vit of another kind": lambda: from_transformers("ViT", qkv_bias=False, hidden_act="gelu_new", hidden_size=24),
    "mae": lambda: from_transformers("ViTMAE"),
    "deit": lambda: from_transformers("DeiT"),
    "timm": lambda: from_timm(dynamic_img_size=True),
    "timm with registers": lambda: from_timm("vit_small_patch14_reg4_dinov2", dynamic_img_size=True),
    "timm with SwiGLU": lambda: from_timm("vit_giant_patch14_dinov2", dynamic_img_size=True),
    "timm clip": lambda: from_timm("vit_base_patch32_clip_quickgelu_224", dynamic_img_size=True),
    "timm distilled": lambda: from_timm("deit_tiny_distilled_patch16_224", dynamic_img_size=True),
}


@pytest.mark.parametrize("name", BACKBONES)
def test_with_no_prompts_the_output_is_the_backbones(name):
    backbone = BACKBONES[name]()
    model = foveal.add_prompts(backbone, num_prompts=0, num_classes=0).eval()
    for size in [(16, 16), (8, 8), (12, 28)]:
        images = torch.randn(2, 3, *size)
        expected = own_output(backbone, images)
        assert_close(model.forward_features(images), expected, rtol=1e-4, atol=1e-4)
        assert_close(model(images), expected[:, 0], rtol=1e-4, atol=1e-4)


def test_a_backbone_with_no_class_token_pools_its_patches():
    backbone, images = (
        from_timm(class_token=False, global_pool="avg", reg_tokens=2, num_classes=0),
        torch.randn(2, 3, 16, 16),
    )
    model = foveal.add_prompts(backbone, "linear", num_classes=0)
    assert_close(model(images), backbone(images), rtol=1e-4, atol=1e-4)
    assert model.attention_maps(images)[0].shape == (2, 1, 4, 4)
    with pytest.raises(ConfigError, match="patch_mean"):
        foveal.add_prompts(backbone, pool="cls")


def test_the_given_model_is_left_as_it_was():
    backbone = from_transformers("ViTMAE").train()
    before = copy.deepcopy(backbone.state_dict())
    with torch.no_grad():
        for parameter in foveal.add_prompts(backbone, "finetune").parameters():
            parameter.zero_()
    assert_close(backbone.state_dict(), before)
    assert (backbone.config.mask_ratio, backbone.layernorm.weight.requires_grad) == (0.75, True)
    assert all(module.training for module in backbone.modules())


def with_other_scale():
    model = from_timm()
    model.blocks[1].attn.fused_attn, model.blocks[1].attn.scale = False, 3.0
    return model


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: timm.create_model("test_resnet"), "it is a ResNet"),
        (lambda: timm.create_model("vit_small_patch16_dinov3", **TIMM_SIZES), "it is a Eva"),
        (lambda: from_timm(qk_norm=True), "other norms"),
        (lambda: from_timm(global_pool="map"), "pools by attention"),
        (lambda: from_timm(norm_layer="rmsnorm"), "other norms"),
        (lambda: from_transformers("Beit"), "its type is beit"),
        (with_other_scale, "compute something else"),
    ],
)
def test_other_architectures_are_refused(make, cause):
    with pytest.raises(ModelError, match=f"{cause}.*Use a plain ViT"):
        foveal.add_prompts(make())


@pytest.fixture
def saved(tmp_path):
    backbone = from_transformers("Dinov2")
    backbone.save_pretrained(tmp_path / "vit")
    return backbone, tmp_path / "vit"


@pytest.mark.parametrize(
    ("processor", "options"),
    [
        ("BitImageProcessor", {"size": {"shortest_edge": 64}, "crop_size": {"height": 48, "width": 48}}),
        ("ViTImageProcessor", {"size": {"height": 32, "width": 48}, "image_mean": [0.1, 0.2, 0.3]}),
    ],
)
def test_preprocessing_is_the_backbones_own(tmp_path, processor, options):
    from_transformers("ViT").save_pretrained(tmp_path)
    processor = getattr(transformers, processor)(**options)
    processor.save_pretrained(tmp_path)
    ours = Preprocessing.from_timm(foveal.add_prompts(tmp_path).pretrained_cfg)
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 18, 3), np.uint8)).resize((144, 96))
    expected = processor(image, return_tensors="pt").pixel_values
    assert_close(ours.normalise(ours.load(image)[None]), expected, rtol=0, atol=0.05)


def test_a_timm_folder_loads_with_its_preprocessing(tmp_path):
    backbone, images = from_timm(), torch.randn(2, 3, 16, 16)
    backbone.pretrained_cfg["mean"] = 0.1, 0.2, 0.3
    timm.models._hub.save_for_hf(backbone, tmp_path, model_args=TIMM_SIZES, safe_serialization=True)
    model = foveal.create_model("linear", backbone=tmp_path)
    assert_close(model.forward_features(images), own_output(backbone, images), rtol=1e-4, atol=1e-4)
    assert [model.pretrained_cfg[key] for key in ("mean", "input_size", "crop_pct")] == [
        (0.1, 0.2, 0.3),
        (3, 16, 16),
        0.9,
    ]


def drop_a_tensor(folder):
    weights = load_file(folder / "model.safetensors")
    save_file({k: v.clone() for k, v in weights.items() if k != "layernorm.bias"}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("[" * 9), "Cannot read"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "swin"}'), "its type is swin"),
        (lambda folder: (folder / "config.json").write_text('{"architecture": "resnet18"}'), "it is a resnet18"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"version https"), "it is damaged"),
        (lambda folder: (folder / "preprocessor_config.json").write_text('{"size": "big"}'), "preprocessor_config"),
        (drop_a_tensor, "lack 1 tensors, such as layernorm.bias"),
    ],
)
def test_a_damaged_folder_is_named_with_the_cause(saved, damage, message):
    damage(saved[1])
    with pytest.raises(ModelError, match=message) as error:
        foveal.add_prompts(saved[1])
    assert str(saved[1]) in str(error.value)


@pytest.fixture
def hub(saved, monkeypatch):
    """A stand-in that has only someone/vit, and records what is asked of it."""
    asked = []

    def download(name, file):
        asked.append((name, file))
        if name != "someone/vit":
            raise huggingface_hub.errors.LocalEntryNotFoundError("No route to host. Try again.")
        if not (saved[1] / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return str(saved[1] / file)

    def cached(name, file):
        return str(saved[1] / file) if (name, file) in asked and (saved[1] / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return asked


def test_a_hub_model_is_downloaded_once_and_named_in_the_adapter(hub, tmp_path):
    foveal.load(foveal.save(foveal.add_prompts("someone/vit", num_classes=2), tmp_path / "adapter"))
    assert hub.count(("someone/vit", "model.safetensors")) == hub.count(("someone/vit", "config.json")) == 1
    assert json.loads((tmp_path / "adapter" / "config.json").read_text())["model"]["backbone"]["name"] == "someone/vit"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("someone/else", "Cannot download the backbone someone/else (No route to host)."),
        ("vit_tiny_patch16_224", "`hf download timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k --local-dir DIR`"),
        ("dinov2-small", "is not a folder, nor a model's name on the hub"),
        ("/no/such/folder", "is not a folder"),
    ],
)
def test_a_backbone_that_cannot_be_had_says_what_to_do(hub, name, message):
    with pytest.raises(ModelError, match=re.escape(message)):
        foveal.add_prompts(name)


def test_an_adapter_holds_no_backbone_and_refuses_another(saved, tmp_path):
    backbone, folder = saved
    model, images = foveal.add_prompts(folder, "gapt", num_classes=3).eval(), torch.randn(2, 3, 16, 16)
    adapter = foveal.save(model, tmp_path / "adapter")
    assert not [key for key in load_file(adapter / "model.safetensors") if ".vit." in key]
    assert_close(foveal.load(adapter).model(images), model(images))

    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(ModelError, match=r"is gone\. Give --backbone"):
        foveal.load(adapter)
    for source in (moved, backbone):
        assert_close(foveal.load(adapter, backbone=source).model(images), model(images))
    with pytest.raises(ModelError, match="has other weights"):
        foveal.load(adapter, backbone=from_transformers("Dinov2"))


def test_a_changed_backbone_is_not_lost_silently(tmp_path):
    backbone = from_transformers("Dinov2")
    model = foveal.add_prompts(backbone, num_classes=3)
    with pytest.raises(ModelError, match="had no name"):
        foveal.load(foveal.save(model, tmp_path / "a"))
    model.trunk.vit.norm.weight.data += 1
    with pytest.raises(ConfigError, match="weights have changed"):
        foveal.save(model, tmp_path / "b")
