import json
import shutil

import numpy as np
import pytest
import torch
from conftest import TINY, randomised, write_stripes
from PIL import Image
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError, DatasetError, ModelError


def test_every_kind_of_input_gives_the_same_answer(run, stripes, tmp_path):
    predictor = foveal.load(shutil.copytree(run.folder, tmp_path / "moved"))
    path = stripes / "test" / "down" / "1-0.png"
    with Image.open(path) as image:
        results = predictor.predict([path, str(path), image, image.convert("RGBA"), np.array(image)], top_k=5)
        assert predictor.predict(np.array(image))[0]["label"] == "down"
    assert [result["input"] for result in results] == [str(path), str(path), 2, 3, 4]
    assert [result["score"] for result in results] == pytest.approx([results[0]["score"]] * 5, abs=2e-6)
    assert [guess["label"] for guess in results[0]["top"]] == ["down", "across"]
    assert sum(guess["score"] for guess in results[0]["top"]) == pytest.approx(1, abs=1e-5)
    assert [result["label"] for result in predictor.predict(stripes / "test")] == ["across"] * 10 + ["down"] * 10


def test_evaluate_repeats_the_runs_scores(run, stripes):
    predictor = foveal.load(run, device="cpu")
    assert predictor.evaluate(stripes) == {"split": "test", "skipped": 0, "seen_in_training": 0, **run.scores["test"]}
    for scores in (predictor.evaluate(stripes, split="val"), predictor.evaluate(stripes / "train")):
        assert (scores["split"], scores["count"], scores["seen_in_training"]) == ("val", 10, 0)
        assert scores["loss"] == pytest.approx(run.scores["val"]["loss"], rel=1e-4)
    everything = predictor.evaluate(stripes, split="all")
    assert (everything["count"], everything["seen_in_training"]) == (70, 40)


def test_evaluate_matches_classes_by_name(run, stripes, tmp_path):
    shutil.copytree(stripes / "test" / "down", tmp_path / "down")
    assert foveal.load(run).evaluate(tmp_path)["accuracy"] == 1
    write_stripes(tmp_path, {"Across": 1})
    with pytest.raises(DatasetError, match=r"not trained on: Across.*across, down"):
        foveal.load(run).evaluate(tmp_path)


def test_explain_draws_the_layers_asked_for(run, stripes):
    predictor, path = foveal.load(run), stripes / "test" / "down" / "1-0.png"
    sheets = predictor.explain(path, attention=True)
    assert list(sheets) == [0, 1]
    assert predictor.explain(path, layer=-1) == {1: sheets[1]}
    with pytest.raises(ConfigError, match="layers 0 to 1"):
        predictor.explain(path, layer=2)


@pytest.mark.parametrize(
    ("name", "options"), [("bixt", {"in_chans": 5}), ("perceiver", {"share": "all"}), ("transformer", {})]
)
def test_a_saved_model_comes_back_the_same(tmp_path, name, options):
    model = randomised(foveal.create_model(name, **options))
    model.reset_classifier(3)
    images = torch.randn(2, options.get("in_chans", 3), 24, 24)
    randomised(model)(images)  # Moves BatchNorm's statistics too.
    predictor = foveal.load(foveal.save(model, tmp_path, classes=["a", "b", "c"]), device="cpu")
    assert_close(predictor.model(images), model.eval()(images), rtol=0, atol=0)
    assert predictor.classes == ["a", "b", "c"]
    with pytest.raises(ModelError, match="overwrite"):
        foveal.save(model, tmp_path)
    model.head = torch.nn.Linear(model.num_features, 9)
    with pytest.raises(ConfigError, match="replaced"):
        foveal.save(model, tmp_path, overwrite=True)


def test_saving_a_loaded_model_keeps_its_classes_and_preprocessing(run, stripes, tmp_path):
    predictor = foveal.load(run)
    assert foveal.load(foveal.save(predictor.model, tmp_path)).predict(stripes) == predictor.predict(stripes)


def edit_config(**changes):
    def edit(out):
        config = json.loads((out / "config.json").read_bytes()) | changes
        del config["checksum"]
        (out / "config.json").write_text(json.dumps(config))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda out: (out / "config.json").unlink(), r"no config\.json"),
        (lambda out: (out / "config.json").write_text("{"), r"Cannot read .*config\.json"),
        (lambda out: (out / "config.json").write_text('{"architectures": []}'), "not foveal's"),
        (lambda out: (out / "model.safetensors").unlink(), r"Cannot read .*model\.safetensors"),
        (lambda out: (out / "model.safetensors").write_bytes(b"short"), r"Cannot read .*model\.safetensors"),
        (edit_config(format_version=2), "Upgrade foveal"),
        (edit_config(classes=["one"]), "classes or channels"),
        (edit_config(model={}), "no entry 'trunk'"),
        (edit_config(preprocessing={"height": 4}), r"Cannot read .*config\.json"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(run, tmp_path, damage, message):
    damage(shutil.copytree(run.folder, tmp_path / "run"))
    with pytest.raises(ModelError, match=message):
        foveal.load(tmp_path / "run")


def test_compare_groups_seeds_and_names_what_differs(stripes, tmp_path):
    runs = [
        foveal.train(stripes, out=tmp_path / str(index), epochs=1, seed=seed, lr=lr, quiet=True, **TINY)
        for index, (seed, lr) in enumerate([(0, 1e-4), (0, 1e-2), (1, 1e-4)])
    ]
    pair, single = foveal.compare([tmp_path, runs[0]])
    accuracies = [runs[index].scores["test"]["accuracy"] for index in (0, 2)]
    assert (pair["seeds"], pair["settings"], single["settings"]) == ([0, 1], {"lr": 1e-4}, {"lr": 1e-2})
    assert (pair["accuracy"], pair["accuracy_std"]) == pytest.approx((np.mean(accuracies), np.std(accuracies, ddof=1)))
    assert single["accuracy_std"] is None
    assert single["parameters"] == sum(p.numel() for p in foveal.load(runs[1]).model.parameters())
