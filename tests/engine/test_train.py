import json
import shutil
import time

import pytest
import torch
from conftest import TINY, write_stripes
from interruptions import at_step, each_step, spoil
from PIL import Image
from run_folders import history, weights
from safetensors.torch import load_file
from torch.nn.modules.module import register_module_forward_hook
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError, DatasetError, ModelError

pytestmark = pytest.mark.usefixtures("no_charts")


def train(data, out, **options):
    return foveal.train(data, out=out, **{**TINY, "epochs": 1, "quiet": True, **options})


def config(run):
    return json.loads((run.folder / "config.json").read_text(encoding="utf-8"))


def test_a_run_learns_and_leaves_a_whole_folder(run):
    assert (run.scores["test"]["count"], run.scores["test"]["accuracy"]) == (20, 1)
    names = "config.json metrics.jsonl model.safetensors report.html scores.json splits.json"
    assert sorted(path.name for path in run.folder.iterdir()) == names.split()
    assert [row["epoch"] for row in history(run)] == [1, 2, 3, 4, 5, 6]
    assert config(run)["classes"] == ["across", "down"]
    assert config(run)["preprocessing"]["fit"] == "pad"
    assert "100.0%" in run.report.read_text(encoding="utf-8")


def test_the_test_split_steers_nothing(run, stripes, tmp_path):
    before = torch.get_rng_state()
    assert_close(weights(train(stripes / "train", tmp_path, epochs=6)), weights(run), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), before)


def test_the_model_with_the_best_mean_recall_is_kept_and_the_loss_breaks_ties(tmp_path):
    write_stripes(tmp_path / "data" / "train", {"across": 4, "down": 4})
    write_stripes(tmp_path / "data" / "val", {"across": 10, "down": 2}, seed=1)
    # By epoch: how many "across" images are called "down", whether the "down" images are, and how surely.
    script, steps, seen = [(0, False, 2), (3, True, 0.1), (3, True, 0.5), (3, True, 0.2), (0, False, 2)], [], {}

    def answer(model, inputs, _):
        if hasattr(model, "reset_classifier") and steps and not model.training and len(inputs[0]) == 12:
            seen.setdefault(len(steps), {key: value.clone() for key, value in model.state_dict().items()})
            wrong, finds_down, margin = script[len(steps) - 1]
            down = inputs[0].mean(2).std(2)[:, 0] > inputs[0].mean(3).std(2)[:, 0]
            called = torch.where(down, finds_down, (~down).cumsum(0) <= wrong)
            return margin * torch.stack([~called, called], 1).float()

    with each_step(lambda step, _: steps.append(step)), register_module_forward_hook(answer):
        run = train(tmp_path / "data", tmp_path / "run", epochs=5)
    first, _, best, *_ = history(run)
    assert (first["val_accuracy"] > best["val_accuracy"], first["val_loss"] < best["val_loss"]) == (True, True)
    trunks = ({key: x for key, x in own.items() if not key.startswith("head.")} for own in (weights(run), seen[3]))
    assert_close(*trunks, rtol=0, atol=0)  # Calibration changes the head.


def test_accumulation_gives_the_same_updates(stripes, tmp_path):
    options = {"arch": {**TINY["arch"], "tokenizer": "patch"}, "lr": 1e-3}  # BatchNorm would see smaller batches.
    whole, parts = (
        train(stripes, tmp_path / str(n), optim={"name": "adamw", "accumulate": n}, **options) for n in (1, 3)
    )
    assert history(parts)[0]["train_loss"] == pytest.approx(history(whole)[0]["train_loss"], rel=1e-5)
    assert_close(weights(parts)["head.weight"], weights(whole)["head.weight"], rtol=0, atol=1e-5)


@pytest.mark.parametrize("tick", [0.5, 2.0])
def test_the_schedule_fits_itself_to_a_time_budget(stripes, tmp_path, monkeypatch, tick):
    steps = []  # The learning rate of each.
    monkeypatch.setattr(time, "monotonic", lambda: len(steps) * tick)
    with each_step(lambda _, optimizer: steps.append(optimizer.param_groups[0]["lr"])):
        run = train(stripes, tmp_path, epochs=None, minutes=1, lr=0.01)
    assert 50 <= len(steps) * tick <= 60
    assert max(steps) > 0.0099
    assert steps[-1] < 2e-4
    assert history(run)[-1]["step"] == len(steps)


def test_a_budget_too_short_for_one_pass_gets_a_warning(stripes, tmp_path):
    with pytest.warns(UserWarning, match="20% of one pass"):
        run = train(stripes, tmp_path, epochs=None, minutes=1e-7)
    assert "Give more --minutes" in run.report.read_text(encoding="utf-8")


def test_awkward_classes(tmp_path):
    write_stripes(tmp_path / "data" / "Train", {"<b>猫": 40, "=犬": 4, "single": 1})
    write_stripes(tmp_path / "data" / "TEST", {"<b>猫": 3, "new": 2}, seed=1)
    run = train(tmp_path / "data", tmp_path / "run")
    assert config(run)["classes"] == ["<b>猫", "=犬", "single"]
    assert config(run)["training"]["input"]["balance"]
    assert [(row["count"], row["recall"]) for row in run.scores["test"]["classes"]][1:] == [
        (0, None),
        (0, None),
        (2, 0),
    ]
    assert foveal.load(run).evaluate(tmp_path / "data")["accuracy"] == run.scores["test"]["accuracy"]
    assert "<b>猫" not in run.report.read_text(encoding="utf-8")


def test_the_input_takes_the_images_shape_and_colours(tmp_path):
    for label, colour in (("a", "red"), ("b", "grey")):
        (tmp_path / "data" / label).mkdir(parents=True)
        for index in range(3):
            Image.new("RGB", (1600 + index, 400), colour).save(tmp_path / "data" / label / f"{index}.png")
    found = config(train(tmp_path / "data", tmp_path / "run", model="bixt"))["preprocessing"]
    assert (found["height"], found["width"], len(found["mean"])) == (48, 192, 3)


def test_unreadable_files_are_all_named_before_anything_is_written(stripes, tmp_path):
    data = shutil.copytree(stripes, tmp_path / "data")
    (data / "train" / "down" / "cut.png").write_bytes(b"\x89PNG")
    (data / "test" / "down" / "empty.jpg").touch()
    with pytest.raises(DatasetError, match=r"(?s)cut\.png.*empty\.jpg.*--skip-unreadable"):
        train(data, tmp_path / "run")
    assert not (tmp_path / "run").exists()
    run = train(data, tmp_path / "run", skip_unreadable=True)
    assert json.loads((run.folder / "scores.json").read_text())["skipped"] == 2


def test_a_run_is_replaced_only_when_asked_and_only_by_one_that_can_start(run, stripes, tmp_path):
    out = shutil.copytree(run.folder, tmp_path / "run")
    (out / "notes.txt").write_text("mine")
    with pytest.raises(ModelError, match="--overwrite"):
        train(stripes, out)
    for data, options in ((tmp_path / "absent", {}), (stripes, {"arch": {"num_heads": 5}})):
        with pytest.raises(foveal.FovealError):
            train(data, out, overwrite=True, **options)
    assert (out / "model.safetensors").read_bytes() == (run.folder / "model.safetensors").read_bytes()
    assert len(history(train(stripes, out, overwrite=True))) == 1
    assert (out / "notes.txt").read_text() == "mine"


def test_init_keeps_the_head_only_for_the_same_classes(run, stripes, tmp_path):
    options = {"init": run.folder, "lr": 1e-9, "arch": {}}
    heads = (weights(own)["head.weight"] for own in (train(stripes, tmp_path / "same", **options), run))
    assert_close(*(head / head.norm() for head in heads))  # Calibration scales it.
    other = train(write_stripes(tmp_path / "data", {"x": 6, "y": 6}), tmp_path / "other", image_size=24, **options)
    assert weights(other)["head.weight"].abs().max() < 1e-5
    assert_close(weights(other)["trunk.latents"], weights(run)["trunk.latents"])
    with pytest.raises(ConfigError, match="Leave out --model"):
        train(stripes, tmp_path / "wrong", model="perceiver", **options)


def test_runs_in_one_process_can_differ_in_precision(stripes, tmp_path):
    losses = [history(train(stripes, tmp_path / name, precision=name))[0]["train_loss"] for name in ("bf16", "fp32")]
    assert losses[0] != losses[1]
    assert losses[0] == pytest.approx(losses[1], rel=0.05)


def test_a_run_that_diverges_says_so_and_keeps_its_best_model(stripes, tmp_path):
    with at_step(8, spoil), pytest.raises(ConfigError, match=r"diverged.*--lr"):
        train(stripes, tmp_path, epochs=3)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "model.safetensors").values())
