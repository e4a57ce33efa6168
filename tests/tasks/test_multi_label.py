"""Several labels for one input."""

import json
from itertools import compress

import numpy as np
import pytest
from command_line import call
from conftest import TINY
from item_jobs import QUICK
from PIL import Image
from sklearn import metrics

import foveal
from foveal.data.label_sets import are_sets
from foveal.errors import DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")

COLOURS = ["blue", "light green", "red"]
MARKS = np.random.default_rng(0).random((160, 3)) < 0.4
NAMES = [list(compress(COLOURS, marks)) for marks in MARKS]
SPLITS = ["train"] * 120 + ["test"] * 40


def picture(marks, random, size=16):
    """A square of each colour that it has, in a row of its own."""
    pixels = random.integers(80, 110, (size, size, 3), dtype=np.uint8)
    for channel in np.flatnonzero(marks):
        top, left = channel * size // 4, 4 * random.integers(size // 4)
        pixels[top : top + 4, left : left + 4] = 255 * np.eye(3)[2 - channel]
    return Image.fromarray(pixels)


def listed(path, header, cells):
    rows = (f"{index}.png,{cell},{SPLITS[index]}" for index in range(len(MARKS)) for cell in cells(index))
    path.write_text("\n".join([f"path,{header},split", *rows]))
    return path


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("squares"), np.random.default_rng(1)
    for index, marks in enumerate(MARKS):
        picture(marks, random).save(root / f"{index}.png")
    listed(root / "all.csv", "labels", lambda i: [";".join(NAMES[i])])
    return root


@pytest.fixture(scope="module")
def run(root, probe, tmp_path_factory):
    return foveal.train(root / "all.csv", out=tmp_path_factory.mktemp("run"), arch={"pool": "patch_mean"}, **probe)


def test_predictions_and_scores_are_of_each_class(run, root):
    predictor, truth = foveal.load(run), MARKS[120:]
    results = predictor.predict([root / f"{index}.png" for index in range(120, 160)], top_k=3)
    assert predictor.classes == COLOURS
    scores = np.array(
        [[{x["label"]: x["score"] for x in result["top"]}[name] for name in COLOURS] for result in results]
    )
    assert [sorted(x["labels"]) for x in results] == [list(compress(COLOURS, row)) for row in scores >= 0.5]
    found = predictor.evaluate(root / "all.csv", quiet=True)
    assert found["accuracy"] == metrics.accuracy_score(truth, scores >= 0.5) > 0.8
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, scores >= 0.5, average="macro"))
    assert found["ap"] == pytest.approx(metrics.average_precision_score(truth, scores), abs=1e-3)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(truth, scores), abs=1e-3)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("tags", lambda i: [" | ".join(NAMES[i][::-1])]),
        ("label", lambda i: ['"' + ", ".join(NAMES[i]) + '"']),
        ("labels", lambda i: [f'"{NAMES[i]}"']),
        (",".join(COLOURS), lambda i: [",".join(map(str, MARKS[i].astype(int)))]),
        ("label", lambda i: NAMES[i] or [""]),
    ],
    ids=["bars", "commas", "python", "one-hot", "a row each"],
)
def test_every_way_to_list_them_gives_one_model(run, root, probe, tmp_path, header, cells):
    data = listed(root / f"{tmp_path.name}.csv", header, cells)
    other = foveal.train(data, out=tmp_path, arch={"pool": "patch_mean"}, **probe)
    assert (other.folder / "model.safetensors").read_bytes() == (run.folder / "model.safetensors").read_bytes()
    assert foveal.load(run).evaluate(data, quiet=True)["f1"] == run.scores["test"]["f1"]


@pytest.mark.parametrize(
    ("cells", "several"),
    [
        (["cat", "dog", "cat dog"], True),
        (
            ["haze primary", "clear primary", "clear primary water", "haze water", "cloudy", "clear", "water", "haze"],
            True,
        ),
        (["[0]", "[0, 2]", "[1]"], True),
        (["a;b", "b;c", "a;c"], True),
        (["tench, Tinca tinca", "goldfish, Carassius auratus", "cock"], False),
        (["apple, red", "apple, green", "pear", "plum"], False),
        (["sea", "lion", "sea lion", "tiger"], False),
        (["red apple", "green apple", "red pepper", "green pepper", "yellow apple", "yellow pepper"], False),
        (["fruit|apple", "fruit|pear", "dairy|milk"], False),
        (["[0, 10]", "[10, 20]"], False),
        (["(a)", "(b)"], False),
        (["1,5", "2,5", "3"], False),
    ],
)
def test_lists_are_told_from_names(cells, several):
    assert are_sets(cells) == several


def test_the_flag_overrules_the_guess(root, probe, tmp_path):
    data = listed(root / "named.csv", "label", lambda i: [";".join(NAMES[i]) or "plain"])
    assert len(foveal.load(foveal.train(data, out=tmp_path / "a", multi_label=False, **probe)).classes) == 8
    data = listed(root / "marked.csv", ",".join(COLOURS), lambda i: [",".join(map(str, MARKS[i].astype(int)))])
    with pytest.raises(DatasetError, match="only one class"):
        foveal.train(data, out=tmp_path / "b", multi_label=False, **probe)


def test_the_command_and_a_saved_copy_keep_them(run, root, capsys, tmp_path):
    image = root / f"{NAMES.index(['blue', 'red'])}.png"
    assert sorted(call(capsys, "predict", run.folder, image).out.split("\t")[1].split(";")) == ["blue", "red"]
    assert "mean average precision" in call(capsys, "eval", run.folder, root / "all.csv").out
    predictor = foveal.load(run)
    assert foveal.load(foveal.save(predictor.model, tmp_path)).predict(image) == predictor.predict(image)
    assert predictor.explain(image)["evidence"].info["result"]["label"] in ("blue", "red")


@pytest.mark.parametrize("model", ["lora", "bixt", "defocus_vit"])
def test_a_model_trains_on_them(root, probe, tmp_path, model):
    options = probe if model == "lora" else TINY if model == "bixt" else {"arch": {"embed_dim": 16, "depth": 1}}
    options = options | {"model": model, "epochs": 8, "batch_size": 8, "adapt.fallback": False, "quiet": True}
    run = foveal.train(root / "all.csv", out=tmp_path, augment={"mixup": 0.1, "window": 1.0}, **options)
    assert run.scores["test"]["ap"] > MARKS.mean() + 0.25  # Guessing gets the first.


def test_folds_and_thresholds_take_them(root, probe, tmp_path):
    data = listed(root / "slip.csv", "labels", lambda i: [";".join(NAMES[i] + ["red"] * (i == NAMES.index(["blue"])))])
    run = foveal.train(data, out=tmp_path, folds=3, recall="light green=1", arch={"pool": "patch_mean"}, **probe)
    found = json.loads((run.folder / "scores.json").read_text())
    assert f"{NAMES.index(['blue'])}.png" in found["probably_wrong"][:2]
    assert found["thresholds"][0]["caught"] == MARKS[:120, 1].sum()


def test_large_images_get_regions_for_each_label(probe, tmp_path):
    random = np.random.default_rng(2)
    for index, marks in enumerate(MARKS):
        picture(marks, random, 48).save(tmp_path / f"{index}.png")
    data = listed(tmp_path / "all.csv", "labels", lambda i: [";".join(NAMES[i])])
    run = foveal.train(data, out=tmp_path / "run", **probe | {"model": "tiles", "scale": 1, "epochs": 1})
    assert run.scores["test"]["f1"] > 0.9
    (result,) = foveal.load(run).predict(picture([True, False, True], random, 48))
    rows = {x["label"]: (x["box"][1] + x["box"][3]) / 2 for x in reversed(result["regions"])}
    assert rows == pytest.approx({"blue": 2, "red": 26}, abs=4)


@pytest.mark.parametrize("form", ["jsonl", "one-hot"])
def test_texts_have_them(tmp_path, form):
    texts = [" ".join(compress("@#%", row)) * 4 + f" item {i}" for i, row in enumerate(MARKS)]
    rows = [json.dumps({"text": text, "labels": names}) for text, names in zip(texts, NAMES, strict=True)]
    if form == "one-hot":
        rows = [
            f"text,{','.join(COLOURS)}",
            *(f"{x},{','.join(map(str, y * 1))}" for x, y in zip(texts, MARKS, strict=True)),
        ]
    (data := tmp_path / f"texts.{'csv' if form == 'one-hot' else form}").write_text("\n".join(rows))
    run = foveal.train(data, out=tmp_path / "run", group="none", **QUICK)
    predictor = foveal.load(run)
    assert predictor.classes == COLOURS
    assert predictor.evaluate(data, quiet=True)["ap"] == pytest.approx(run.scores["val"]["ap"])
    assert sorted(predictor.predict("@ %" * 4 + " item 7")[0]["labels"]) == ["blue", "red"]


def test_numbered_columns_init_and_compare_keep_them(run, root, probe, tmp_path):
    data = listed(root / "wide.csv", "label1,label2,label3", lambda i: [",".join((NAMES[i] + [""] * 3)[:3])])
    with pytest.raises(DatasetError, match="add --multi-label true"):
        foveal.train(data, out=tmp_path / "wide", **probe)
    wide = foveal.train(data, out=tmp_path / "wide", multi_label=True, arch={"pool": "patch_mean"}, **probe)
    assert [row["ap"] for row in foveal.compare([run, wide])] == [run.scores["test"]["ap"]] * 2
    singles = listed(root / "singles.csv", "label", lambda i: NAMES[i] if len(NAMES[i]) == 1 else [])
    more = foveal.train(singles, out=tmp_path / "more", init=run.folder, quiet=True)
    assert (foveal.load(more).classes, "f1" in more.scores["test"]) == (COLOURS, True)
