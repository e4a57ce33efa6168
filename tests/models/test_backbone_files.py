"""A backbone's files: its preprocessing, damage, the hub, and what an adapter records of them."""

import json
import re
import shutil

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tiny_backbones import BACKBONES
from tiny_vits import (
    TIMM_SIZES,
    from_timm,
    from_transformers,
    own_output,
    timm_net,
    write,
)
from torch.testing import assert_close

import foveal
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError, ModelError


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
        ("ViTImageProcessor", {"size": {"height": 32, "width": 48}, "rescale_factor": 1 / 127.5}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 48}, "crop_pct": 0.75}),
        ("CLIPImageProcessor", {"size": {"shortest_edge": 48}, "crop_size": {"height": 48, "width": 48}}),
        ("SiglipImageProcessor", {"size": {"height": 32, "width": 32}}),
    ],
)
def test_preprocessing_is_the_backbones_own(tmp_path, processor, options):
    from_transformers("Dinov2", num_hidden_layers=1).save_pretrained(tmp_path)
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


def edit(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_bytes()) | changes))


def edit_weights(folder, change):
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(change(weights), folder / "model.safetensors")


def without(part):
    return lambda weights: {key: x for key, x in weights.items() if part not in key}


def drop_a_tensor(folder):
    edit_weights(folder, without("layernorm.bias"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("[" * 9), "Cannot read"),
        (lambda folder: (folder / "config.json").write_text('{"model_type": "bert"}'), "its type is bert"),
        (lambda folder: (folder / "config.json").write_text('{"architecture": "test_resnet"}'), "tensors, such as bn1"),
        (lambda folder: edit(folder, mlp_ratio=2), "other shapes than its config.json says"),
        (
            lambda folder: edit(folder, num_hidden_layers=2, out_features=None, out_indices=None),
            "no place for, such as encoder.layer.2",
        ),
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


def test_registers_that_the_config_does_not_state_are_refused(tmp_path):
    edit(write(from_transformers("Dinov2WithRegisters"), tmp_path), model_type="dinov2")
    for name in ("linear", "iadetr"):
        with pytest.raises(ModelError, match=r"no place for, such as embeddings\.register_tokens"):
            foveal.create_model(name, backbone=tmp_path)


@pytest.mark.parametrize(
    ("name", "make", "part"),
    [
        ("linear", BACKBONES["timm norm then mean"], "blocks.2."),
        ("linear", BACKBONES["siglip"], "vision_model.head."),
        ("iadetr", lambda: timm_net("test_resnet"), "layer4."),
        ("iadetr", None, "vision_model.encoder.layers.1."),
    ],
)
def test_weights_with_a_part_too_few_or_too_many_are_refused(name, make, part, owl, tmp_path):
    folder = write(make(), tmp_path / "a") if make else shutil.copytree(owl, tmp_path / "a")
    foveal.create_model(name, backbone=folder)
    extra = part.replace(part.split(".")[-2], "9")

    def doubled(weights):
        return weights | {key.replace(part, extra): x.clone() for key, x in weights.items()}

    for change, message in ((doubled, "no place for"), (without(extra), None), (without(part), "lack")):
        edit_weights(folder, change)
        if message:
            with pytest.raises(ModelError, match=message):
                foveal.create_model(name, backbone=folder)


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
