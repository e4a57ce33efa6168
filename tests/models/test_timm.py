import pytest
import timm
import torch
from conftest import assert_near, randomised
from torch.testing import assert_close

import foveal
import foveal.timm
from foveal.errors import ConfigError
from foveal.models.catalogue import MODELS

SMALL = {"embed_dim": 24, "depth": 4, "stride": 8}
DENSE = ["bixt", "sequential", "transformer", "defocus_mamba", "defocus_vit", "defocus_retnet"]


def test_the_image_models_are_listed_under_their_own_names():
    ours = timm.list_models(module="foveal")
    assert {*DENSE, "perceiver", "bixt_ti_l64_p16s4", "defocus_mamba_small"} <= set(ours) <= set(MODELS)
    assert "bixt_ti_l64_p16" in timm.list_models("bixt_ti*")
    assert not set(ours) & set(timm.list_models(pretrained=True))
    assert timm.get_pretrained_cfg("defocus_mamba_large").input_size == (3, 384, 384)
    assert "bixt" not in foveal.__all__


@pytest.mark.parametrize("name", ["bixt", "perceiver", "defocus_vit_small"])
def test_timms_arguments_and_data_config(name, tmp_path):
    options = {"num_classes": 5, "in_chans": 1, "img_size": 40, "drop_rate": 0.0, "drop_path_rate": 0.1, **SMALL}
    model = randomised(timm.create_model(name, **options)).eval()
    config = timm.data.resolve_model_data_config(model)
    assert (config["input_size"], config["mean"], config["crop_pct"]) == ((1, 40, 40), (0.5,), 0.875)
    assert model.get_submodule(model.pretrained_cfg["first_conv"]).in_channels == 1
    logits = model(images := torch.randn(2, 1, 40, 40))
    assert logits.shape == (2, 5)

    folder = foveal.save(model, tmp_path / "saved")
    assert_close(foveal.load(folder, device="cpu").model(images), logits)
    assert_close(
        timm.create_model(name, checkpoint_path=folder / "model.safetensors", **options).eval()(images), logits
    )


def test_a_defocus_model_is_built_for_its_size_and_not_transferred_to_it():
    assert timm.create_model("defocus_mamba", img_size=64).trunk.blocks[0].mixer.rope_scale == 1


def test_no_classes_no_pooling_and_another_type():
    model = timm.create_model("bixt", num_classes=0, global_pool="", dtype=torch.float64, **SMALL)
    assert model(torch.randn(2, 3, 16, 16, dtype=torch.float64)).shape == (2, 16, 24)


@pytest.mark.parametrize("name", DENSE)
def test_features_only(name):
    net = timm.create_model(name, features_only=True, out_indices=(0, -2), drop_path_rate=0.0, **SMALL)
    maps = net(torch.randn(2, 3, 24, 36))
    assert [x.shape for x in maps] == [(2, 24, 3, 5)] * 2
    assert (net.feature_info.channels(), net.feature_info.reduction()) == ([24, 24], [8, 8])
    assert (len(net.model.trunk.blocks), timm.data.resolve_model_data_config(net)["input_size"]) == (3, (3, 224, 224))
    maps[-1].square().sum().backward()
    assert [key for key, x in net.named_parameters() if x.requires_grad and x.grad is None] == []


def test_the_default_maps_are_the_last_three_and_all_differ():
    net = timm.create_model("bixt_ti_l64_p16", features_only=True, **SMALL)
    *_, before, last = net(torch.randn(1, 3, 16, 16))
    assert list(net.feature_info.out_indices) == [1, 2, 3]
    assert not torch.allclose(before, last)


@pytest.mark.parametrize(("name", "options"), [("bixt", {}), ("defocus_mamba", {"tile": (2, 2)})])
def test_intermediates_are_the_trunks_tokens_row_by_row(name, options):
    model, images = foveal.create_model(name, **SMALL, **options).eval(), torch.randn(2, 3, 24, 32)
    features, maps = model.forward_intermediates(images)
    assert_close(features, model.forward_features(images))
    (tokens,) = model.forward_intermediates(images, 1, norm=True, output_fmt="NLC", intermediates_only=True)
    assert_near(tokens, model.trunk(model.tokenizer(images)).tokens.features)
    assert_close(maps[1][:, :, 1, 2], model.trunk(model.tokenizer(images), [1]).layers[0][:, 6])


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bixt", {"pretrained": True}, "No pretrained weights come with bixt"),
        ("bixt.in1k", {}, "no tag"),
        ("bixt", {"drop_rate": 0.1}, "use drop_path_rate"),
        ("bixt", {"out_indices": (0,)}, "Set features_only"),
        ("bixt", {"features_only": True, "out_indices": (7,)}, "out_indices run from 0 to 2"),
        ("bixt", {"features_only": True, "out_indices": 7}, "from 1 to 3"),
        ("bixt", {"dept": 2}, "depth"),
        ("perceiver", {"features_only": True}, "never updates its tokens"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(ConfigError, match=message):
        timm.create_model(name, **options)
