"""The examples of docs/extending.md, each trained and used as a built-in one would be."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from command_line import call
from conftest import TINY, write_stripes
from PIL import Image
from scipy.io import wavfile
from tiny_jobs import job

import foveal
from foveal import registry
from foveal.errors import ConfigError, ModelError

PAGE = (Path(__file__).parents[1] / "docs" / "extending.md").read_text(encoding="utf-8")
EXAMPLES = dict(re.findall(r"^## An? (\w+)\n(?:(?!^## ).)*?```python\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))
QUICK = TINY | {"epochs": 2, "quiet": True}
pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def example(monkeypatch):
    """Runs one, whose names are forgotten after the test."""
    for own in (registry.TASKS, registry.MODALITIES, registry.LAYOUTS, registry.ADAPTERS):
        monkeypatch.setattr(own, "_entries", dict(own._entries))
    return lambda name: exec(EXAMPLES[name], {"__name__": name})


def assert_evaluates_alike(run, data, key):
    assert foveal.load(run).evaluate(data, quiet=True)[key] == pytest.approx(run.scores["val"][key], abs=1e-5)


def write_dots(root):
    random = np.random.default_rng(0)
    for count, number in np.ndindex(4, 12):
        pixels = random.integers(0, 30, (16, 16), np.uint8)
        pixels[: 4 * count] += 200
        (root / str(count)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / str(count) / f"{number}.png")
    return root


def test_a_layout(example, tmp_path):
    example("layout")
    (flat := tmp_path / "flat").mkdir()
    for path in write_stripes(tmp_path / "stripes", {"across": 8, "down": 8}).glob("*/*"):
        Image.open(path).save(flat / f"{path.parent.name}.{path.stem}.jpg")
    run = foveal.train(flat, out=tmp_path / "run", **QUICK)
    assert foveal.load(run).classes == ["across", "down"]
    assert_evaluates_alike(run, flat, "loss")


def test_a_task_learns_and_serves_the_command_line(example, tmp_path, capsys):
    example("task")
    data, options = write_dots(tmp_path / "dots"), QUICK | {"task": "count", "epochs": 15, "augment.jitter": 0}
    run = foveal.train(data, out=tmp_path / "run", **options)
    assert run.scores["val"]["mae"] < 0.5  # Always answering 1.5 scores 1.
    assert "mean absolute error" in run.report.read_text(encoding="utf-8")
    assert_evaluates_alike(run, data, "mae")
    few, many = (foveal.load(run).predict(data / name / "0.png")[0]["count"] for name in "03")
    assert few < 1 < 2 < many
    assert "mean absolute error" in call(capsys, "eval", run.folder, data).out
    assert "0.png" in call(capsys, "predict", run.folder, data / "3" / "0.png").out
    assert call(capsys, "compare", run.folder).out
    assert foveal.load(run).explain(data / "3" / "0.png")


def test_a_task_runs_on_a_backbone_and_on_another_modality(example, tmp_path):
    example("task")
    options = job("lora", tmp_path) | {"data": write_dots(tmp_path / "dots"), "task": "count"}
    options.pop("adapt.refit", None)
    assert_evaluates_alike(foveal.train(out=tmp_path / "a", **options), options["data"], "mae")
    example("modality")
    sounds = write_sounds(tmp_path / "sounds")
    assert_evaluates_alike(foveal.train(sounds, out=tmp_path / "b", task="count", **QUICK), sounds, "mae")


def write_sounds(root):
    random, times = np.random.default_rng(0), np.arange(2000) / 8000
    for pitch, number in np.ndindex(2, 10):
        wave = 9000 * np.sin(2 * np.pi * (500 + 2000 * pitch) * times) + random.normal(0, 300, len(times))
        (root / str(pitch)).mkdir(parents=True, exist_ok=True)
        wavfile.write(root / str(pitch) / f"{number}.wav", 8000, wave.astype(np.int16))
    return root


def test_a_modality(example, tmp_path, capsys):
    example("modality")
    data = write_sounds(tmp_path / "sounds")
    run = foveal.train(data, out=tmp_path / "run", **QUICK | {"epochs": 10})
    predictor = foveal.load(run)
    assert predictor.kind == "sounds"
    assert [predictor.predict(data / name / "0.wav")[0]["label"] for name in "01"] == ["0", "1"]
    assert_evaluates_alike(run, data, "loss")
    assert predictor.explain(data / "0" / "0.wav")
    assert "0.wav" in call(capsys, "predict", run.folder, data / "1" / "0.wav").out


def test_an_adapter(example, tmp_path):
    example("adapter")
    options = job("lora", tmp_path) | {"model": "gains", "adapt.fallback": False}
    run = foveal.train(out=tmp_path / "run", **options)
    gains = [x for key, x in foveal.load(run).model.state_dict().items() if key.endswith(".gain")]
    assert len(gains) == 3
    assert all((x != 1).any() for x in gains)
    assert_evaluates_alike(run, options["data"], "loss")


def test_a_trunk(example):
    example("trunk")
    assert foveal.create_model("pooling", num_classes=3)(torch.randn(1, 3, 32, 32)).shape == (1, 3)


def test_a_folder_says_what_must_be_registered(example, tmp_path):
    example("task")
    run = foveal.train(write_dots(tmp_path / "dots"), out=tmp_path / "run", task="count", **QUICK)
    del registry.TASKS._entries["count"]
    with pytest.raises(ModelError, match="register it first"):
        foveal.load(run)
    with pytest.raises(ConfigError, match="already has a task"):
        registry.TASKS.register("classify", object)
