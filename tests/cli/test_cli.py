import json
import shutil
from functools import partial

import pytest
from command_line import call
from PIL import Image

import foveal
from foveal.bench import bench, costs
from foveal.engine import demo


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(call, capsys)


def test_every_public_name_resolves():
    assert [getattr(foveal, name).__name__.removeprefix("foveal.") for name in foveal.__all__] == foveal.__all__


def test_train_needs_no_flag_but_the_data(cli, stripes):
    printed = cli("train", stripes, "--epochs", 1)
    assert printed.out.startswith("Test accuracy: ")
    assert printed.out.endswith("report.html\n")
    assert "2 classes in split/class folders; images: 40 train, 10 val, 20 test" in printed.err
    assert "runs/stripes" in cli("compare", "runs").out.replace("\\", "/")


def test_eval_and_predict(cli, run, stripes):
    scores = json.loads(cli("eval", run.folder, stripes, "--json").out)
    assert (scores["count"], scores["accuracy"]) == (20, 1)
    assert "Test accuracy: 100.0% (95% interval 83.9% to 100.0%, n = 20)" in cli("eval", run.folder, stripes).out
    lines = cli("predict", run.folder, stripes / "test", "--json").out.splitlines()
    assert [json.loads(line) for line in lines] == foveal.load(run).predict(stripes / "test")


def test_one_broken_image_does_not_cost_the_other_predictions(cli, run, stripes, tmp_path):
    shutil.copytree(stripes / "test" / "down", tmp_path / "new")
    (tmp_path / "new" / "0-broken.png").write_text("not a picture")
    assert "0-broken.png" in cli("predict", run.folder, "new", "--out", "a.jsonl", status=2).err
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 10
    assert "Skipped 1 image of 11" in cli("predict", run.folder, "new", "--skip-unreadable").err


def test_no_file_is_replaced_unasked(cli, run, stripes, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    assert "config.json would be lost" in cli("train", stripes, "--out", ".", status=2).err
    command = "predict", run.folder, stripes / "test", "--out", "answers.json"
    cli(*command)
    assert "--overwrite" in cli(*command, status=2).err
    cli(*command, "--overwrite")
    assert json.loads((tmp_path / "answers.json").read_text()) == foveal.load(run).predict(stripes / "test")


def test_eval_counts_the_images_that_chose_the_model(cli, run, stripes, tmp_path):
    grown = shutil.copytree(stripes / "train", tmp_path / "grown")
    shutil.copy(stripes / "test" / "down" / "1-0.png", grown / "down")
    assert "10 of the 11 images also chose the model" in cli("eval", run.folder, grown).err


def test_explain_prints_its_pictures(cli, run, stripes):
    paths = cli("explain", run.folder, stripes / "test" / "down" / "1-0.png", "--attention", "--out", "x").out.split()
    assert [path[2:] for path in paths] == ["down-1-0-layer0.png", "down-1-0-layer1.png"]
    with Image.open(paths[0]) as picture:
        assert picture.width > 400


def test_models_info_and_bench(cli, monkeypatch):
    monkeypatch.setattr(costs, "list_models", lambda: ["lspt", "bixt", "bixt_ti_l64_p16s4", "bixt_lra", "retreever"])
    rows = json.loads(cli("models", "--json").out)
    assert list(rows[2].values()) == ["bixt_ti_l64_p16s4", 15_121_192, 3136, "images; a paper's size"]
    assert [row["for"].split(",")[0] for row in rows[3:]] == ["text", "tables"]
    monkeypatch.setenv("FOVEAL_ISA", "baseline")
    assert json.loads(cli("info", "--json").out)["kernels"] == "baseline"

    def pretend(contenders, **_):
        for function in contenders.values():
            function()
        return {name: 1.0 + place for place, name in enumerate(contenders)}

    monkeypatch.setattr(bench, "median_seconds", pretend)
    rows = json.loads(cli("bench", "--model", "bixt", "--image-size", 32, "--json", "--no-runtimes").out)
    assert [(row["peer"], row["ratio"]) for row in rows] == [("plain PyTorch", 2)] * 4 + [("reference backend", 2)]


def test_each_demo_gets_its_own_folder(cli, run, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(demo, "train", lambda data, out, **_: calls.append((str(data), out.name)) or run)
    assert "report.html" in cli("demo").out
    cli("demo", "photos")
    assert calls[1] == ("photos", "demo-2")
    assert [len(list((tmp_path / calls[0][0] / split).glob("*/*.png"))) for split in ("train", "test")] == [1437, 360]


def test_the_demo_names_the_command_that_has_the_flag(cli, stripes, tmp_path):
    (shutil.copytree(stripes, tmp_path / "photos") / "train" / "down" / "empty.jpg").touch()
    assert cli("demo", "photos", status=2).err.endswith("foveal train photos --model bixt --minutes 1\n")
