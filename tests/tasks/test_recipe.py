"""The choice of a backbone and a method for photos. Tiny backbones stand in folders under the real ones' names."""

import numpy as np
import pytest
import torch
from PIL import Image
from run_folders import read
from tiny_vits import from_transformers

import foveal

pytestmark = pytest.mark.usefixtures("no_charts")

SMALL, LARGE = "facebook/dinov2-small", "google/siglip2-base-patch16-224"


@pytest.fixture
def train(tmp_path, monkeypatch):
    """The backbone that is `blind` gives every image the same features."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    random = np.random.default_rng(0)
    for index in range(30):
        (folder := tmp_path / "photos" / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 150, (50, 60, 3)) + 100 * np.eye(3)[index % 2]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")

    def train(blind=SMALL, present=(SMALL, LARGE), **options):
        for name in present:
            model = from_transformers("Dinov2", patch_size=16, image_size=32, num_hidden_layers=9)
            if name == blind:
                torch.nn.init.zeros_(model.embeddings.patch_embeddings.projection.weight)
            model.save_pretrained(name)
        run = foveal.train("photos", device="cpu", quiet=True, **options)
        config = read(run, "config.json")["training"]
        return run, (config["backbone"].endswith(LARGE), config["model"])

    return train


def test_the_larger_backbone_is_probed_where_it_is_better(train):
    run, chosen = train()
    assert (chosen, run.scores["val"]["accuracy"]) == ((True, "linear"), 1)
    assert read(run, "config.json")["training"]["adapt"]["views"] == 4
    assert "Cross-validated on 24 images" in run.report.read_text()


def test_prompts_are_trained_on_the_small_one_where_that_is_better(train):
    assert train(blind=LARGE)[1] == (False, "vpt_deep")


@pytest.mark.parametrize("options", [{"minutes": 0.02}, {"epochs": 1}, {"arch": {"num_prompts": 2}, "minutes": 0.02}])
def test_a_short_time_or_a_method_in_mind_keeps_the_small_one(train, options):
    assert train(**options)[1] == (False, "vpt_deep")


def test_time_to_spare_goes_to_lora(train, monkeypatch):
    monkeypatch.setattr("foveal.tasks.classify.recipe._gflops", lambda _: 1e5)
    run, chosen = train(minutes=0.02)
    assert chosen == (True, "lora")
    assert foveal.train("photos", minutes=0.02, resume=True, quiet=True).scores == run.scores


def test_without_the_larger_one_the_run_goes_on_and_says_so(train):
    run, chosen = train(blind=None, present=[SMALL])
    assert chosen == (False, "vpt_deep")
    assert "The larger backbone, which is often better, was not tried" in run.report.read_text()
