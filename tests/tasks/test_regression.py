import csv
import json
import shutil
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest
import torch
from interruptions import first_batches
from PIL import Image
from run_folders import without_charts
from tiny_fields import ROLES, field, write

import foveal
from foveal.cli import main
from foveal.errors import ConfigError, ModelError
from foveal.storage import files

QUICK = {"device": "cpu", "quiet": True, "batch_size": 2, "epochs": 1, "table.trees": 2, "arch.embed_dim": 16}
QUICK |= {"adapt.fallback": False}


def answers(results):
    return np.array([[result["mean"], result["std"]] for result in results], dtype=float).T


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data") / "points.csv", field(300))


@pytest.fixture(scope="module")
def trained(points, tmp_path_factory):
    with without_charts():
        return foveal.train(points, out=tmp_path_factory.mktemp("runs") / "a", **ROLES, **{**QUICK, "epochs": 6})


@pytest.fixture
def no_charts():
    with without_charts():
        yield


@pytest.fixture
def predictor(trained):
    return foveal.load(trained, device="cpu")


@pytest.fixture
def run(capsys):
    def call(*words):
        status = main([str(word) for word in words])
        return status, *capsys.readouterr()

    return call


def test_it_predicts_in_the_users_units(predictor):
    new = field(400, seed=1)
    mean, std = answers(predictor.predict({"X": new["x"], "Y": new["y"]}))
    scores = predictor.evaluate(new)
    assert (scores["split"], scores["count"], scores["seen_in_training"]) == ("all", 400, 0)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((mean - new["zinc"]) ** 2)))
    assert 10 < scores["rmse"] < 35
    assert 0.75 < np.mean(np.abs(mean - new["zinc"]) < 1.645 * std) < 0.99


def test_it_is_less_sure_far_from_the_measurements(predictor):
    with pytest.warns(UserWarning, match="line 2, 3: well outside"):
        mean, std = answers(predictor.predict({"x": [180_300, 183_000, 1e60], "y": [330_300] * 3}))
    assert min(std[1:]) > 0.999 * field(300)["zinc"].std() > 2 * std[0]
    assert (np.abs(mean - 500) < 400).all()


def test_the_training_table_is_scored_on_its_held_out_rows(predictor, trained, points):
    scores = predictor.evaluate(points)
    assert scores == {"split": "val", "skipped": 0, "seen_in_training": 0, **trained.scores["val"]}
    with pytest.warns(UserWarning, match="see their own target"):
        assert predictor.evaluate(points, split="train")["seen_in_training"] == 240


def test_a_rounded_copy_of_the_training_table_is_recognised(predictor):
    scores = predictor.evaluate({name: column + 0.03 for name, column in field(300).items()})
    assert (scores["split"], scores["count"]) == ("val", 60)


def test_a_context_with_one_value_gives_that_value(predictor):
    mean, std = answers(predictor.predict(field(5), context=field(50) | {"zinc": np.full(50, 7.0)}))
    np.testing.assert_allclose([mean, std], [[7] * 5, [0] * 5], atol=1e-6)


def test_sites_with_dates(tmp_path):
    random, sites = np.random.default_rng(0), field(12)
    columns = {name: np.repeat(column, 25) for name, column in sites.items()}
    columns["zinc"] += random.normal(0, 5, 300)
    columns["day"] = [f"2024-03-{day:02}" for day in range(1, 26)] * 12
    run = foveal.train(columns, out=tmp_path, target="zinc", coords="x,y,day", **{**QUICK, "epochs": 8})
    page = run.report.read_text(encoding="utf-8")
    assert ("from 12 sites" in page, "day</bdi> 2024-03-13" in page) == (True, True)
    predictor, day = foveal.load(run, device="cpu"), {"day": ["2024-03-10"] * 12}
    between = {name: (sites[name] + np.roll(sites[name], 1)) / 2 for name in "xy"}
    known, new = (np.median(answers(predictor.predict(places | day))[1]) for places in (sites, between))
    assert new > 3 * known


def test_a_row_is_answered_alike_whatever_comes_with_it(predictor):
    new = field(50, seed=1)
    alone = predictor.predict({name: column[7:8] for name, column in new.items()})
    np.testing.assert_allclose(answers(alone)[:, 0], answers(predictor.predict(new))[:, 7], rtol=1e-5)


def test_another_context_needs_no_training(predictor):
    old, queries = field(300, seed=2), field(20, seed=3)
    mean, std = answers(predictor.predict(queries, context=old))
    moved = {"x": old["x"] + 5e6, "y": old["y"], "zinc": old["zinc"] / 100 - 40}
    far = answers(predictor.predict({**queries, "x": queries["x"] + 5e6}, context=moved))
    np.testing.assert_allclose(far, [mean / 100 - 40, std / 100], rtol=1e-3)
    opposite = predictor.evaluate({**queries, "zinc": -queries["zinc"]}, context={**old, "zinc": -old["zinc"]})
    assert opposite["rmse"] < 45
    assert np.isfinite(answers(predictor.predict(queries, context={name: x[:1] for name, x in old.items()}))).all()


def test_empty_rows_keep_their_places(predictor):
    frame = pd.DataFrame({"x": [180_100, None, 180_200, None], "y": [330_100, 330_100, 330_200, None]})
    with pytest.warns(UserWarning, match="empty"):
        results = predictor.predict(frame)
    assert [(r["input"], r["mean"] is None) for r in results] == [(0, False), (1, True), (2, False), (3, True)]


@pytest.mark.parametrize("count", [10, 100, 700])
def test_no_row_is_in_its_own_context(count):
    twice = {name: np.tile(column, 2) for name, column in (field(count) | {"x": np.arange(count)}).items()}
    for batch in first_batches(40, twice, **ROLES, **QUICK | {"epochs": 2, "batch_size": 3, "table.rows": 64}):
        for context, queries in zip(*batch, strict=True):
            assert min(len(context), len(queries)) > 0
            assert not set(context[:, 0].tolist()) & set(queries[:, 0].tolist())


@pytest.mark.usefixtures("no_charts")
def test_copies_of_a_row_share_a_split(tmp_path):
    columns = {name: np.tile(column, 3) for name, column in field(40).items()}
    run = foveal.train(columns, out=tmp_path, **ROLES, **QUICK)
    scores = foveal.load(run, device="cpu").evaluate(field(40))
    assert run.scores["val"]["count"] == 24
    assert (scores["split"], scores["count"], scores["seen_in_training"]) == ("val", 8, 0)


@pytest.mark.usefixtures("no_charts")
def test_noise_cannot_be_learnt(tmp_path):
    columns = {**field(400), "zinc": np.random.default_rng(1).normal(size=400)}
    foveal.train(columns, out=tmp_path, **ROLES, **{**QUICK, "epochs": 3})
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["train_task"] > 1.3  # A standard normal's entropy is 1.42.


@pytest.mark.usefixtures("no_charts")
def test_a_test_split_steers_nothing_and_stays_out_of_the_context(tmp_path):
    columns, weights = {**field(80), "Split": ["train"] * 50 + ["val"] * 10 + ["test"] * 20}, []
    for shift in (0, 1000):
        columns["zinc"][60:] += shift
        run = foveal.train(columns, out=tmp_path / str(shift), **ROLES, **QUICK)
        weights.append([(run.folder / name).read_bytes() for name in ("model.safetensors", "context.safetensors")])
    assert weights[0] == weights[1]
    scores = foveal.load(run, device="cpu").evaluate(columns)
    assert scores == {"split": "test", "skipped": 0, "seen_in_training": 0, **run.scores["test"]}
    assert scores["count"] == 20


def test_dates_and_features(tmp_path):
    random, days = np.random.default_rng(0), [date(2024, 1, 1) + timedelta(day) for day in range(300)]
    kind, size = random.choice(["<b>clay</b>", "=sand"], 300), random.normal(size=300)
    level = np.sin(np.arange(300) / 20) + 3 * (kind == "=sand") + size
    columns = {"day": [f"{day:%d.%m.%Y}" for day in days], "kind": kind, "size": size, "<i>level $_$</i>": level}
    columns["size"][::50] = np.nan
    file = write(tmp_path / "levels.csv", columns, sep=";", decimal=",", encoding="utf-16")
    roles = {"target": "<i>level $_$</i>", "coords": "Day", "features": ["kind", "size"]}
    run = foveal.train(file, out=tmp_path / "run", **roles, **{**QUICK, "epochs": 8})
    assert run.scores["val"]["rmse"] < 0.5 * run.neighbours["val"]
    assert "<i>" not in run.report.read_text(encoding="utf-8")

    predictor, query = foveal.load(run, device="cpu"), {"kind": ["=sand"], "size": [0]}
    iso = predictor.predict({"day": ["2024-02-01"], **query})
    assert iso[0]["mean"] == pytest.approx(4, abs=0.7)
    assert predictor.predict({"day": ["02/01/2024"], **query}, day_first=False) == iso
    assert predictor.predict({"day": ["01.02.2024"], **query}) == iso
    with pytest.warns(UserWarning, match="does not know 'peat'"):
        predictor.predict({"day": ["2024-02-01"], "kind": ["peat"], "size": [None]})
    assert predictor.explain({"day": "2024-02-01", "kind": "=sand", "size": 0}).width > 500


@pytest.mark.parametrize(
    "options",
    [
        {"model": "cross_attention"},
        {"model": "perceiver_io"},
        {"arch.encoder": "bixt", "policy.full_weight": 1},
        {"arch.encoder": "transformer", "arch.all_leaves": True, "policy.gumbel": 1.0},
        {"arch.distance_bias": False, "precision": "bf16"},
    ],
)
@pytest.mark.usefixtures("no_charts")
def test_other_models_train_and_load(tmp_path, options):
    run = foveal.train(field(40), out=tmp_path, **ROLES, **QUICK, **options)
    assert foveal.load(run, device="cpu").evaluate(field(40))["rmse"] == pytest.approx(run.scores["val"]["rmse"])


@pytest.mark.usefixtures("no_charts")
def test_a_run_can_start_from_another(tmp_path, trained):
    quick = {key: value for key, value in QUICK.items() if not key.startswith("arch")}
    run = foveal.train(field(200, seed=4), out=tmp_path / "a", init=trained.folder, lr=1e-6, **quick)
    assert run.scores["val"]["rmse"] < 45
    with pytest.raises(ConfigError, match="--init reads x, y"):
        foveal.train(field(200), out=tmp_path / "b", init=trained.folder, target="zinc", coords="x", **quick)
    assert [row["rmse"] for row in foveal.compare([trained, run])] == [x.scores["val"]["rmse"] for x in (trained, run)]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"target": "zink"}, "Did you mean.*zinc"),
        ({}, {"target": None}, "--target zinc --coords x,y"),
        ({}, {"features": "ZINC"}, "must not see its own target"),
        ({}, {"coords": "x,X"}, "named twice"),
        ({}, {"model": "bixt"}, "no model for a table named 'bixt'"),
        ({}, {"augment.flip": True}, "a setting for images"),
        ({}, {"arch.out_dim": 3}, "decided by the table"),
        ({"zinc": [1.0] * 30}, {}, "the same in every training row"),
        ({"zinc": ["high"] * 30}, {}, "--target takes numbers"),
        ({"zinc": [1, 2, 3] + [None] * 27}, {}, "3 rows for training"),
        ({"x": [1.0] * 29 + ["1.o"]}, {}, "column 'x': '1.o'"),
        ({"x": [1.0] * 29 + [1e300]}, {}, "over the limit"),
        ({"split": ["train"] * 29 + ["tset"]}, {}, "'tset' is not a split"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(tmp_path, changes, options, message):
    with pytest.raises(foveal.FovealError, match=message):
        foveal.train(field(30) | changes, out=tmp_path / "run", **{**ROLES, **QUICK, **options})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("damage", ["missing", "short", "nan", "columns"])
def test_a_damaged_folder_is_refused(tmp_path, trained, damage):
    folder = shutil.copytree(trained.folder, tmp_path / "copy")
    context, config = files.read_tensors(folder / "context.safetensors"), files.read_json(folder / "config.json")
    del config["checksum"]
    if damage == "columns":
        config["columns"]["coords"].pop()
    context["values"] = {"short": context["values"][1:], "nan": context["values"] * torch.nan}.get(
        damage, context["values"]
    )
    files.write_json(folder / "config.json", config)
    files.write_tensors(folder / "context.safetensors", context)
    if damage == "missing":
        (folder / "context.safetensors").unlink()
    with pytest.raises(ModelError, match="Cannot read"):
        foveal.load(folder)


def test_predictions_are_written_beside_the_rows_in_their_dialect(tmp_path, trained, predictor, run):
    queries = tmp_path / "q.csv"
    queries.write_text("Sites\n\nname;Y ;X;mean\n=A1;330100,5;180100;-1,5\nb;;180200;2\n", encoding="cp1252")
    status, _, messages = run("predict", trained.folder, queries, "--out", tmp_path / "out.csv")
    assert (status, "empty coordinate: line 5" in messages) == (0, True)
    header, first, second = csv.reader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines(), delimiter=";")
    assert header == ["name", "Y", "X", "mean", "predicted_mean", "predicted_std", "lower", "upper"]
    assert (first[:4], second[4:]) == (["'=A1", "330100,5", "180100", "-1,5"], [""] * 4)
    expected = answers(predictor.predict({"x": [180_100], "y": [330_100.5]}))[:, 0]
    assert [float(cell.replace(",", ".")) for cell in first[4:6]] == pytest.approx(expected, rel=1e-5)
    lines = [json.loads(line) for line in run("predict", trained.folder, queries, "--json")[1].splitlines()]
    assert lines[1] == {"input": f"{queries}:5", "mean": None, "std": None, "lower": None, "upper": None}


def test_the_other_commands(tmp_path, trained, points, run):
    assert run("eval", trained.folder, points)[1].splitlines()[-1].startswith("Validation RMSE: ")
    other = write(tmp_path / "other.csv", field(100, seed=7))
    assert json.loads(run("eval", trained.folder, other, "--context", points, "--json")[1])["count"] == 100
    picture = run("explain", trained.folder, "x=180300,y=330300", "--out", tmp_path)[1].strip()
    assert Image.open(picture).width > 1000
    (tmp_path / "whole.csv").write_text("x;y\n180300;330300\n")
    run("predict", trained.folder, tmp_path / "whole.csv", "--out", tmp_path / "out.csv")
    written = (tmp_path / "out.csv").read_text("utf-8-sig").splitlines()[1].split(";")[2:4]
    assert written == run("predict", trained.folder, "x=180300,y=330300")[1].replace(".", ",").split()[-2:]
    assert "RMSE" in run("compare", trained.folder)[1]
    for words, message in [
        (("predict", trained.folder, points, "--top-k", 2), "--top-k does not apply"),
        (("explain", trained.folder, "x=180,300,y=330,300"), "name each column once"),
        (("explain", trained.folder, points, "--row", 301), "no row 301"),
        (("train", points, "--out", tmp_path / "run"), "--target zinc --coords x,y"),
    ]:
        status, _, error = run(*words)
        assert (status, message in error) == (2, True)
