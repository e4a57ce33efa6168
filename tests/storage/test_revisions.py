"""A saved model finds the weights that it was trained on, and reads them as it did then."""

import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from saved_folders import DATA, ROOT
from tiny_scenes import SMALL
from tiny_vits import TIMM_SIZES, from_timm, from_transformers, own_features, own_output, timm_net, write
from torch.testing import assert_close

import foveal
from foveal.errors import ModelError

FIRST, SECOND = "a" * 40, "b" * 40
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Moves `main` to a commit in an offline cache, and returns the folder for its files."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def snapshot(name, commit):
        (root := tmp_path / "cache" / f"models--{name.replace('/', '--')}" / "refs").mkdir(parents=True, exist_ok=True)
        (root / "main").write_text(commit)
        return root.parent / "snapshots" / commit

    return snapshot


def nudge(folder):
    """One number, which a sample of the weights would miss."""
    weights = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    key = max(
        (key for key in weights if not key.startswith(("owlvit.text", "fc.", "head.w"))),
        key=lambda key: weights[key].numel(),
    )
    weights[key].view(-1)[1] += 1
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors")


def rewrite(folder, change):
    config = json.loads((folder / "config.json").read_bytes())
    del config["checksum"]
    change(config["model"])
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("linear", lambda: from_transformers("Dinov2")),
        ("linear", lambda: from_transformers("DINOv3ViT")),
        ("iadetr", lambda: from_transformers("SiglipVision")),
        ("iadetr", lambda: timm_net("test_resnet")),
        ("iadetr", lambda: from_timm("beit_base_patch16_224")),
        ("iadetr", None),
    ],
)
def test_a_model_outlives_an_update_and_refuses_it(name, make, owl, publish, tmp_path):
    first = publish("owner/net", FIRST)
    write(make(), first) if make else shutil.copytree(owl, first)
    model = foveal.create_model(name, backbone="owner/net", **SMALL if name == "iadetr" else {})
    folder = foveal.save(model, tmp_path / "model")
    nudge(shutil.copytree(first, publish("owner/net", SECOND)))
    for source in (None, "owner/net"):
        loaded = foveal.load(folder, backbone=source).model
        assert loaded.describe()["backbone"]["revision"] == FIRST
        assert_close(loaded.state_dict(), model.state_dict())
    with pytest.raises(ModelError, match="has other weights"):
        foveal.load(folder, backbone=f"owner/net@{SECOND}")


@pytest.mark.parametrize("name", ["prompts", "detect", "match"])
def test_a_folder_without_revisions_finds_its_snapshots(name, publish):
    for kind in ("vit", "owl", "bert"):
        shutil.copytree(ROOT / "backbones" / kind, publish(f"example/tiny-{kind}", FIRST))
        second = shutil.copytree(ROOT / "backbones" / kind, publish(f"example/tiny-{kind}", SECOND))
        weights = {key: x + 1 for key, x in load_file(ROOT / "backbones" / kind / "model.safetensors").items()}
        save_file(weights, second / "model.safetensors")
    foveal.load(ROOT / "models" / name)


def test_a_matcher_outlives_an_update_of_its_text_encoder(publish, tmp_path):
    first = shutil.copytree(ROOT / "backbones" / "bert", publish("owner/bert", FIRST))
    settings = {"model": "linear", "backbone": str(ROOT / "backbones" / "vit"), "epochs": 1, "quiet": True}
    run = foveal.train(DATA / "captions.csv", out=tmp_path / "run", text_encoder="owner/bert", **settings)
    wanted = foveal.load(run).search("red", DATA / "photos" / "test")
    assert json.loads((run.folder / "config.json").read_bytes())["text_encoder"]["revision"] == FIRST
    nudge(shutil.copytree(first, publish("owner/bert", SECOND)))
    assert foveal.load(run).search("red", DATA / "photos" / "test") == wanted


def test_the_saved_revision_is_downloaded_and_all_files_are_of_one(publish, tmp_path, monkeypatch):
    remote, asked = {commit: write(from_transformers("Dinov2"), tmp_path / commit) for commit in (FIRST, SECOND)}, []
    latest = FIRST

    def download(name, file, revision=None):
        nonlocal latest
        commit, latest = revision or latest, SECOND  # The hub moves on in mid-download.
        asked.append(commit)
        if not (remote[commit] / file).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file)
        (folder := publish(name, commit)).mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote[commit] / file, folder)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    folder = foveal.save(foveal.add_prompts("owner/net"), tmp_path / "model")
    shutil.rmtree(tmp_path / "cache")
    foveal.load(folder)
    assert set(asked) == {FIRST}


def test_a_gated_model_says_how_to_get_access(publish, monkeypatch):
    def download(*_, **__):
        raise huggingface_hub.errors.GatedRepoError("403", response=SimpleNamespace(headers={}, request=None))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for name in ("linear", "iadetr"):
        with pytest.raises(ModelError, match=r"is gated\. Ask for access at https://huggingface\.co/owner/net.*login"):
            foveal.create_model(name, backbone="owner/net")


def test_a_quickgelu_name_is_not_the_gelu_model_whose_weights_it_shares(publish, tmp_path):
    name, images = "vit_base_patch32_clip_quickgelu_224.openai", torch.randn(2, 3, 16, 16)
    repository, gelu = timm.get_pretrained_cfg(name).hf_hub_id, from_timm(name.replace("_quickgelu", ""))
    write(gelu, publish(repository, FIRST))
    quick = timm.create_model(name, pretrained=True, **TIMM_SIZES).eval()
    for index, (source, library) in enumerate([(name, quick), (quick, quick), (repository, gelu)]):
        folder = foveal.save(foveal.add_prompts(source, "linear", num_classes=0), tmp_path / str(index))
        assert_close(foveal.load(folder).model(images), own_features(library, images)[1], **CLOSE)
    rewrite(folder, lambda model: model["backbone"].pop("revision"))  # Then, the name too meant the GELU model.
    assert_close(foveal.load(folder, backbone=name).model(images), own_features(gelu, images)[1], **CLOSE)


def test_a_folder_that_states_no_pooling_keeps_the_features_that_its_head_was_fitted_to(tmp_path):
    """Its backbone has since got a pooler and registers that were not read, and would now be refused."""
    backbone, images = from_transformers("ViT", "ForImageClassification"), torch.randn(2, 3, 16, 16)
    folder = foveal.save(foveal.add_prompts(write(backbone, tmp_path / "vit"), "linear", num_classes=0), tmp_path / "a")
    rewrite(folder, lambda model: [model["backbone"]["architecture"].pop(key) for key in ("pooler", "late_norm")])
    unread = {"pooler.dense.weight": torch.randn(32, 32), "pooler.dense.bias": torch.randn(32)}
    unread = {f"vit.{key}": x for key, x in (unread | {"embeddings.register_tokens": torch.randn(1, 2, 32)}).items()}
    weights = {key: x.clone() for key, x in load_file(tmp_path / "vit" / "model.safetensors").items()}
    save_file(weights | unread, tmp_path / "vit" / "model.safetensors")
    assert_close(foveal.load(folder).model(images), own_output(backbone, images)[:, 0], **CLOSE)
