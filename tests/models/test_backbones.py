"""A backbone gives its own library's features."""

import copy

import pytest
import torch
import transformers
from PIL import Image
from tiny_backbones import BACKBONES, FAST, WITH_STAGES
from tiny_vits import (
    from_timm,
    from_transformers,
    own_features,
    own_output,
    write,
)
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError, ModelError

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def is_fast(model):
    return "architecture" in model.describe()["backbone"]


@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_gives_its_librarys_features(name, tmp_path):
    backbone = BACKBONES[name]()
    for source in (backbone, write(backbone, tmp_path)):
        model = foveal.add_prompts(source, "linear", num_classes=0).eval()
        assert is_fast(model) == (name in FAST)
        for size in [(32, 32), (64, 96)] if name in WITH_STAGES else [(16, 16), (8, 8), (12, 28)]:
            images = torch.randn(2, 3, *size)
            features, pooled = own_features(copy.deepcopy(backbone), images)
            assert_close(model.forward_features(images), features, **CLOSE)
            for found in (model(images), model.forward_head(features), model.trunk(images).pooled):
                assert_close(found, pooled, **CLOSE)


@pytest.mark.parametrize(
    "name", ["vit with a pooler", "clip", "timm norm then mean", "siglip", "beit", "timm eva", "resnet", "swin"]
)
def test_a_backbone_is_tuned_segments_and_is_saved(name, tmp_path):
    folder, images = write(BACKBONES[name](), tmp_path / "backbone"), torch.randn(2, 3, 21, 34)
    for method in ("linear" if name in WITH_STAGES else "gapt", "finetune"):
        for task in ("classify", "segment"):
            model = foveal.create_model(method, backbone=folder, num_classes=3, task=task)
            model(images).square().sum().backward()
            with torch.no_grad():
                for weight in (x for x in model.parameters() if x.grad is not None):
                    weight -= 0.01 * weight.grad.sign()
            saved = foveal.save(model.eval(), tmp_path / f"{method}-{task}")
            assert_close(foveal.load(saved).model(images), model(images))


def test_prompts_in_a_library_model_are_exported_and_explained(tmp_path):
    backbone = write(from_timm("eva02_tiny_patch14_224", depth=1), tmp_path / "backbone")
    model, images = foveal.add_prompts(backbone, "gapt", num_classes=3).eval(), torch.randn(5, 3, 16, 16)
    (file,) = foveal.export(foveal.save(model, tmp_path / "model"), format="pt2")
    assert_close(torch.export.load(file.path).module()(images), model(images), **CLOSE)
    assert list(foveal.load(tmp_path / "model").explain(Image.new("RGB", (16, 16)), attention=True)) == [0]


def test_a_convolutional_net_has_no_prompts_and_no_maps():
    with pytest.raises(ConfigError, match="Use linear or finetune"):
        foveal.add_prompts(backbone := BACKBONES["resnet"](), "vpt_deep")
    with pytest.raises(ConfigError, match="no map to draw"):
        foveal.add_prompts(backbone, "linear").attention_maps(torch.randn(1, 3, 32, 32))


def test_a_model_of_one_size_gets_its_images_resized():
    backbone, images = from_timm("beit_base_patch16_224"), torch.randn(2, 3, 24, 32)
    model = foveal.add_prompts(backbone, "linear", num_classes=0)
    resized = torch.nn.functional.interpolate(images, 16, mode="bilinear", antialias=True)
    assert_close(model(images), own_features(backbone, resized)[1], **CLOSE)
    assert model.backbone().fixed_size == (16, 16)
    assert foveal.create_model("vpt_deep", backbone=backbone, task="segment", num_classes=2)(images).shape[2:] == (
        24,
        32,
    )


def test_a_pooler_that_transformers_made_up_is_not_used(tmp_path):
    classifier, images = from_transformers("ViT", "ForImageClassification"), torch.randn(2, 3, 16, 16)
    loaded = transformers.ViTModel.from_pretrained(write(classifier, tmp_path / "classifier"))
    for source in (loaded, write(loaded, tmp_path / "again")):
        assert_close(foveal.add_prompts(source, "linear", num_classes=0)(images), own_output(loaded, images)[:, 0])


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


def with_other_scale(model):
    model.blocks[1].attn.fused_attn, model.blocks[1].attn.scale = False, 0.26


def with_hooks(model):
    model.register_forward_pre_hook(lambda _, inputs: (inputs[0].flip(3),))
    model.blocks[0].register_forward_hook(lambda _, __, output: output.tanh())
    model.blocks[1].mlp.fc1.register_forward_pre_hook(lambda _, inputs: (2 * inputs[0],))


def pruned(model):
    prune.l1_unstructured(model.blocks[0].attn.qkv, "weight", 0.5)
    model.blocks[0].attn.qkv.weight_orig.data *= 2


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["qkv", "proj"], init_lora_weights=False))


@pytest.mark.parametrize(
    ("change", "fast"),
    [
        (with_other_scale, False),
        (with_hooks, False),
        (with_lora, False),
        (pruned, True),
        (lambda model: parametrizations.orthogonal(model.blocks[0].mlp.fc2) and None, True),
    ],
)
def test_what_a_user_did_to_a_model_takes_effect(change, fast, tmp_path):
    backbone, images = from_timm(num_classes=0), torch.randn(2, 3, 16, 16)
    backbone = change(backbone) or backbone
    model = foveal.add_prompts(backbone, "linear", num_classes=0)
    assert_close(model(images), backbone(images), **CLOSE)
    assert is_fast(model) == fast
    prompted = foveal.add_prompts(backbone, "vpt_deep", num_classes=2).eval()
    assert_close(foveal.load(foveal.save(prompted, tmp_path / "a"), backbone=backbone).model(images), prompted(images))
    if not fast:
        with pytest.raises(ConfigError, match="changed by more than its weights"):
            foveal.save(foveal.add_prompts(backbone, "finetune"), tmp_path / "b")


def test_a_hook_that_only_watches_is_called_and_one_that_is_gone_is_missed(tmp_path):
    backbone, seen = from_transformers("ViT", "ForImageClassification"), []
    backbone.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    handle = backbone.vit.layernorm.register_forward_hook(lambda _, __, output: -output)
    foveal.save(model := foveal.add_prompts(backbone), tmp_path)
    model(torch.randn(5, 3, 16, 16))
    assert seen[-1] == 5
    handle.remove()
    with pytest.raises(ModelError, match="computes other features"):
        foveal.load(tmp_path, backbone=backbone)


@pytest.mark.parametrize(
    "make",
    [torch.nn.Identity, lambda: foveal.create_model("bixt"), lambda: from_transformers("Yolos", image_size=[16, 16])],
)
def test_what_is_no_image_encoder_is_refused(make):
    with pytest.raises(ModelError, match=r"cannot be a backbone.*Use a timm model"):
        foveal.add_prompts(make())


@pytest.mark.parametrize("name", ["dinov2", "siglip", "beit"])
def test_taps_add_the_mean_patch_of_earlier_blocks(name):
    source, images = BACKBONES[name](), torch.randn(2, 3, 16, 16)
    plain, tapped = (foveal.add_prompts(source, "linear", num_classes=0, taps=taps).eval() for taps in ((), (0,)))
    (patches,) = plain.trunk(images, layers=[0]).layers
    wanted = torch.cat([plain(images), torch.nn.functional.layer_norm(patches, patches.shape[2:]).mean(1)], 1)
    torch.testing.assert_close(tapped(images), wanted)
    torch.testing.assert_close(tapped.forward_head(tapped.forward_features(images)), wanted)
    with pytest.raises(foveal.FovealError, match="taps must be blocks"):
        foveal.add_prompts(source, "linear", taps=(plain.depth - 1,))


@pytest.mark.parametrize("name", ["dinov2", "beit"])
def test_lora_can_skip_the_first_blocks(name):
    sizes = [foveal.add_prompts(BACKBONES[name](), "lora", skip=skip) for skip in (0, 1)]
    assert sizes[1].adapter_size() * sizes[0].depth == sizes[0].adapter_size() * (sizes[0].depth - 1)
