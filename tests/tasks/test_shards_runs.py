import json
from pathlib import Path

import pytest
from conftest import TINY
from interruptions import stopped
from PIL import Image
from run_folders import history, outcome
from tiny_items import write_table
from tiny_shards import COLOURS, captioned, classed, serving, square, write_shard, write_shards
from tiny_vits import from_transformers

import foveal
from foveal.cli import main
from foveal.data.layouts.shards import preview
from foveal.errors import ConfigError, DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK = {**TINY, "quiet": True, "epochs": 1}


@pytest.fixture
def large(monkeypatch):
    """Makes the tests' data more than a preview can take in."""
    monkeypatch.setattr(preview, "MAX_SAMPLES", 24)
    monkeypatch.setattr(preview, "MAX_KEPT", 16)


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "colours"
    write_shards(root, "train", [20, 24, 20])
    write_shards(root, "val", [5, 7], first=100)
    write_shards(root, "test", [8, 8], first=200, suffix=".tar.gz")
    (root / "classnames.txt").write_text("\n".join(COLOURS))
    return root


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "pairs"
    write_shards(root, "part", [32, 32], captioned)
    return root


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    from_transformers("Dinov2").save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return folder


def test_shards_give_the_usual_folder_and_eval_agrees(colours, tmp_path, capsys):
    run = foveal.train(colours, out=tmp_path / "run", **QUICK | {"epochs": 5})
    assert (run.scores["val"]["count"], run.scores["test"]["count"], run.scores["test"]["accuracy"]) == (12, 16, 1)
    assert "4 classes in 7 WebDataset shards, with labels from .cls; images: 64 train" in run.report.read_text(
        encoding="utf-8"
    )
    predictor = foveal.load(run)
    assert predictor.predict(Image.new("RGB", (16, 16), COLOURS["blue"]))[0]["label"] == "blue"
    assert main(["eval", str(run.folder), str(colours), "--json"]) == 0
    assert (
        json.loads(capsys.readouterr().out)
        == {"split": "test", "skipped": 0, "seen_in_training": 0} | run.scores["test"]
    )
    assert predictor.evaluate(colours, split="all", quiet=True)["seen_in_training"] == 64
    # With no names beside them, numbers mean what they did in training.
    assert predictor.evaluate(write_shard(tmp_path / "new.tar", range(300, 309)), quiet=True)["accuracy"] == 1
    with pytest.raises(DatasetError, match="not trained on: pink"):
        predictor.evaluate(write_shard(tmp_path / "pink.tar", [0], lambda n: {"cls": "pink"}), quiet=True)


def test_a_model_of_folders_is_scored_on_numbered_shards(run, stripes, tmp_path):
    files = sorted((stripes / "test").glob("*/*.png"))
    shard = write_shard(tmp_path / "a.tar", range(20), lambda n: {"png": files[n].read_bytes(), "cls": n // 10})
    assert foveal.load(run).evaluate(shard, quiet=True)["classes"] == run.scores["test"]["classes"]


def test_from_a_server_a_stopped_run_ends_as_an_unbroken_one(colours, tmp_path, large):
    options = QUICK | {"epochs": 2, "shards": {"shuffle": 24, "samples": 64}, "augment": {"crop": True, "mixup": 0.5}}
    with serving(colours) as server:
        url = f"{server.url}/train-{{00..02}}.tar"
        whole = foveal.train(url, out=tmp_path / "whole", input={"workers": 2, "val_fraction": 0.2}, **options)
        for steps, workers in ((1, 2), (4, 0), (1, 1), (5, 0)):
            own = {"workers": workers, "val_fraction": 0.2}
            stopped(steps, url, out=tmp_path / "broken", resume=True, input=own, **options)
        with pytest.raises(DatasetError, match="not those that"):
            foveal.train(url.replace("..02", "..01"), out=tmp_path / "broken", resume=True, quiet=True)
    foveal.train(colours / "train-*.tar", out=tmp_path / "broken", resume=True, quiet=True)
    found, wanted = outcome(tmp_path / "broken"), outcome(whole)
    found["scores.json"]["data"]["name"] = wanted["scores.json"]["data"]["name"]  # One was read from a URL.
    assert found == wanted
    scores = foveal.load(whole).evaluate(colours / "train-*.tar", quiet=True)
    assert scores == {"split": "val", "skipped": 0, "seen_in_training": 0} | whole.scores["val"]


@pytest.mark.parametrize("model", ["linear", "lspt"])
def test_a_backbone_is_probed_on_a_sample_and_says_so(colours, backbone, tmp_path, large, model):
    options = {"model": model, "backbone": backbone, "image_size": 32, "epochs": 1, "device": "cpu", "quiet": True}
    run = foveal.train(colours, out=tmp_path / "run", **options)
    assert (run.probe or run.scores)["test"]["count"] == 16
    assert "sample of 16 training images, as do a backbone" in run.report.read_text(encoding="utf-8")


def test_captions_stream_and_eval_finds_what_was_held_out(pairs, encoder, tmp_path, large):
    options = {"text_encoder": encoder, "match.dim": 8, "input.val_fraction": 0.3, "shards.samples": 64}
    run = foveal.train(pairs, out=tmp_path / "run", **QUICK | options | {"epochs": 8})
    assert run.scores["val"]["texts"] == 8
    assert run.scores["val"]["text_to_image_recall_at_1"] > 0.7
    scores = foveal.load(run).evaluate(pairs, quiet=True)
    assert scores == {"split": "val", "skipped": 0, "seen_in_training": 0} | run.scores["val"]


@pytest.mark.parametrize("kept", [16, 64])
def test_a_frozen_backbone_matches_whether_or_not_its_features_fit(
    pairs, encoder, backbone, tmp_path, monkeypatch, kept
):
    monkeypatch.setattr(preview, "MAX_KEPT", kept)
    options = {"text_encoder": encoder, "backbone": backbone, "image_size": 32, "batch_size": 16, "epochs": 3}
    run = foveal.train(pairs, out=tmp_path / "run", device="cpu", quiet=True, lr=0.02, **options)
    losses = [row["train_loss"] for row in outcome(run.folder)["metrics.jsonl"]]
    assert losses[-1] < losses[0]
    assert ("The plan goes by a sample" in run.report.read_text(encoding="utf-8")) == (kept == 16)


def test_the_streamed_loss_is_the_usual_one(encoder, tmp_path):
    rows, captions = [("image", "caption", "split")], [*COLOURS, "a", "square", "a red", "red"]  # Two images share one.
    for split, numbers in (("train", range(8)), ("val", range(8, 12))):
        write_shard(tmp_path / "shards" / f"{split}-0.tar", numbers, lambda n: {"txt": captions[n % 8]})
        for number in numbers:
            (tmp_path / f"{number}.png").write_bytes(square(number))
            rows.append((f"{number}.png", captions[number % 8], split))
    options = QUICK | {"text_encoder": encoder, "match.dim": 8, "augment": {"shrink": 0, "jitter": 0}}
    streamed, usual = (
        history(foveal.train(data, out=tmp_path / f"run-{data.stem}", **options))
        for data in (tmp_path / "shards", write_table(tmp_path / "list.csv", rows))
    )
    assert [row["step"] for row in (*streamed, *usual)] == [1, 1]
    assert streamed[0]["train_loss"] == pytest.approx(usual[0]["train_loss"], rel=1e-4)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"png": square(0)[:200]}, r"00040\.png in \S+train-00\.tar: it is damaged"),
        ({"cls": None}, r"00040\.png in \S+train-00\.tar: it has no \.cls"),
        (None, r"train-00\.tar: it is cut short, at or after 00047"),
    ],
)
def test_a_fault_met_in_training_stops_the_run_or_is_skipped_and_counted(tmp_path, large, fault, message):
    (shard,) = write_shards(tmp_path / "x", "train", [48], lambda n: classed(n) | ((fault or {}) if n == 40 else {}))
    write_shards(tmp_path / "x", "val", [4], first=100)
    if not fault:
        Path(shard).write_bytes(Path(shard).read_bytes().rstrip(b"\0")[:-100])
    options = QUICK | {"out": tmp_path / "run", "shards.samples": 48}
    with pytest.raises(DatasetError, match=message):
        foveal.train(tmp_path / "x", **options)
    run = foveal.train(tmp_path / "x", resume=True, skip_unreadable=True, **options)
    assert json.loads((run.folder / "scores.json").read_text(encoding="utf-8"))["skipped"] == 1
    assert "Training met and skipped 1 unreadable sample" in run.report.read_text(encoding="utf-8")


def test_a_class_first_met_late_is_an_error_with_a_cure(tmp_path, large):
    write_shards(tmp_path / "x", "train", [48], lambda n: {"json": {"label": "late" if n == 40 else "ab"[n % 2]}})
    write_shards(tmp_path / "x", "val", [4], lambda n: {"json": {"label": "a"}}, first=100)
    write_shards(tmp_path / "x", "test", [4], lambda n: {"json": {"label": -1}}, first=200)
    options = QUICK | {"out": tmp_path / "run", "shards.samples": 48}
    with pytest.raises(DatasetError, match=r"00040\.png in .* has the class late.*--shards\.classes"):
        foveal.train(tmp_path / "x", **options)
    (names := tmp_path / "names.txt").write_text("b\nlate\na")
    run = foveal.train(tmp_path / "x", overwrite=True, **options | {"shards.classes": names})
    assert (foveal.load(run).classes, list(run.scores)) == (["b", "late", "a"], ["val"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input.balance": True}, "equally often"),
        ({"input.train_on_val": True}, "train-on-val"),
        ({"task": "segment"}, "--task"),
        ({"model": "retreever"}, "Use a model such as bixt"),
        ({"cloud.points": 8}, "point clouds"),
        ({"task": "match"}, "needs a caption"),
    ],
)
def test_what_a_stream_cannot_honour_is_an_error(colours, tmp_path, options, message):
    with pytest.raises((ConfigError, DatasetError), match=message):
        foveal.train(colours, out=tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_shard_settings_are_not_ignored_on_a_folder_of_images(stripes, tmp_path):
    with pytest.raises(ConfigError, match="WebDataset"):
        foveal.train(stripes, out=tmp_path / "run", **QUICK | {"shards.samples": 5})
