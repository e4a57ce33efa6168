import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from interruptions import calls_of, first_batches
from item_jobs import CASES, QUICK
from tiny_items import SMALL, write_activity, write_table

import foveal
from foveal.cli import main
from foveal.data.layouts.clouds import read_clouds
from foveal.errors import ConfigError, DatasetError, ModelError

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Called with a case's name, it gives its data and its run."""
    root, done = tmp_path_factory.mktemp("items"), {}

    def get(case):
        if case not in done:
            data = CASES[case][0](root / case)
            done[case] = data, foveal.train(data, out=root / f"{case}-run", **QUICK | CASES[case][1])
        return done[case]

    return get


def output(capsys, *words, status=0):
    assert main(list(map(str, words))) == status
    captured = capsys.readouterr()
    return captured.err if status else captured.out


@pytest.mark.parametrize("case", CASES)
def test_one_command_learns_each_kind(case, trained, capsys):
    data, run = trained(case)
    assert run.scores["val" if case == "activity" else "test"]["accuracy"] >= 0.85
    assert ("mIoU" if case in ("parts", "activity") else "accuracy") in output(capsys, "eval", run.folder, data)


@pytest.mark.parametrize("case", ["clouds", "activity", "texts"])
def test_explain_takes_a_row_of_the_data(case, trained, capsys, tmp_path):
    data, run = trained(case)
    assert output(capsys, "explain", run.folder, data, "--row", 2, "--layer", 0, "--out", tmp_path)
    assert "row must be from 1 to" in output(capsys, "explain", run.folder, data, "--row", 999, status=2)


@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("series", {"model": "defocus_mamba"}),
        ("series", {"model": "perceiver", "series.warp": 0.2, "series.normalise": "each", "input.train_on_val": True}),
        ("activity", {"model": "bixt_causal"}),
        ("activity", {"config": "human_activity"}),
        ("texts", {"model": "transformer_lra", "text.length": 50, "optim.accumulate": 2}),
        ("clouds", {"config": "modelnet40", "cloud.rotate": "any"}),
        ("parts", {"config": "shapenetpart", "precision": "bf16"}),
    ],
)
def test_other_models_and_recipes_train_load_and_explain(case, options, trained, tmp_path):
    data = trained(case)[0]
    heads = {} if "mamba" in str(options) else {"arch.num_heads": 2}
    run = foveal.train(data, out=tmp_path, **QUICK | heads | options | {"epochs": 1})
    predictor = foveal.load(run, device="cpu")
    scores = predictor.evaluate(data, quiet=True)
    assert scores["loss"] == pytest.approx(run.scores[scores["split"]]["loss"], rel=1e-5)
    assert predictor.explain(data, layer=-1)


@pytest.mark.parametrize("case", ["clouds", "series", "texts"])
def test_a_prediction_is_the_same_alone_and_among_others(case, trained):
    predictor, random = foveal.load(trained(case)[1], device="cpu"), np.random.default_rng(0)
    lengths = 1, 300, 7, 45
    inputs = [random.normal(100, 1, (n, 3 if case == "clouds" else 2)) for n in lengths]
    inputs = [*("apple 22 ü"[: n % 11] * n for n in lengths), ""] if case == "texts" else inputs
    together = predictor.predict(inputs, top_k=2)
    assert [result["input"] for result in together] == list(range(len(inputs)))
    for one, result in zip(inputs, together, strict=True):
        (alone,) = predictor.predict(one)
        assert (alone["label"], alone["score"]) == (result["label"], pytest.approx(result["score"], abs=1e-4))


def test_a_model_keeps_the_length_of_its_texts_and_says_when_it_cuts(capsys, tmp_path):
    def train(name, size, **options):
        rows = [("text", "label"), *((f"{'a' * size} {i} {'xy'[i % 2] * 9}", "xy"[i % 2]) for i in range(10))]
        data = write_table(tmp_path / f"{name}.csv", rows)
        return foveal.train(data, out=tmp_path / name, **SMALL | {"epochs": 1} | options).folder

    predictor = foveal.load(first := train("first", 5000))
    one, other = predictor.predict(["a" * 5000 + end * 9 for end in "xy"])
    assert one["score"] != other["score"]
    capsys.readouterr()
    assert main(["predict", str(first), "--text", "a" * 9000]) == 0
    assert "Cut 1 of 1 text to the first 8,192 bytes" in capsys.readouterr().err
    longer = json.loads((train("longer", 70_000, init=first) / "config.json").read_text())
    assert (longer["preprocessing"]["length"], longer["training"]["batch_size"]) == (2**17, 7)


def test_points_keep_their_labels_in_any_order_units_or_number(trained):
    predictor, random = foveal.load(trained("parts")[1], device="cpu"), np.random.default_rng(0)
    points, order = random.uniform(-1, 1, (1000, 3)) * [0.1, 1, 0.1] * 40 + 4e6, random.permutation(1000)
    points[5] = np.nan
    mask, shuffled = (result["mask"] for result in predictor.predict([points, points[order]]))
    assert (shuffled == mask[order]).all()
    assert mask[5] == -1
    assert (mask == (points[:, 1] > 4e6)).mean() > 0.85


def test_predict_writes_labelled_clouds_that_read_back(trained, capsys, tmp_path):
    data, run = trained("parts")
    lines = output(capsys, "predict", run.folder, data / "test", "--out", tmp_path / "out", "--json").splitlines()
    first = json.loads(lines[0])
    assert Path(first["mask"]) == tmp_path / "out" / "disc" / "1.ply"
    written = read_clouds(tmp_path / "out").splits["train"][0]
    assert (written.target == foveal.load(run).predict(first["input"])[0]["mask"]).all()
    assert "--overwrite" in output(capsys, "predict", run.folder, data / "test", "--out", tmp_path / "out", status=2)
    assert "mixed up" in output(capsys, "predict", run.folder, data, "--out", data / "test", "--overwrite", status=2)


def test_an_unreadable_cloud_does_not_cost_the_others(trained, capsys, tmp_path):
    data, run = trained("clouds")
    (shutil.copytree(data / "test", tmp_path / "in") / "bad.ply").write_text("ply\nnonsense")
    assert "bad.ply" in output(capsys, "predict", run.folder, tmp_path / "in", "--out", tmp_path / "a.jsonl", status=2)
    assert len((tmp_path / "a.jsonl").read_text().splitlines()) == 8


def test_a_table_of_time_points_is_labelled_whatever_the_order_of_its_columns(trained, capsys, tmp_path):
    data, run = trained("activity")
    with open(data, encoding="utf-8") as file:
        rows = list(csv.reader(file))
    unlabelled = write_table(tmp_path / "new.csv", [row[3::-1] for row in rows])
    output(capsys, "predict", run.folder, unlabelled, "--out", tmp_path / "out.csv")
    with open(tmp_path / "out.csv", encoding="utf-8-sig") as file:
        found = list(csv.reader(file))
    assert [(row[0], float(row[1])) for row in found[1:]] == [(row[0], float(row[1])) for row in rows[1:]]
    assert np.mean([a[2] == b[4].replace("=", "'=") for a, b in zip(found[1:], rows[1:], strict=True)]) > 0.9
    assert output(capsys, "predict", run.folder, unlabelled).startswith(f"r0\t{rows[1][1].rstrip('0')}\t")


def test_dates_keep_their_order_and_unlike_files_get_a_note(capsys, tmp_path):
    def rows(month, days, name="walk", step=1):
        return [(name, "time", "level", "label")] + [
            (day, f"{day:02}/{month:02}/2024 09:{step * i:02}", i // 5 % 2, "ab"[i // 5 % 2])
            for day in days
            for i in range(12)
        ]

    run = foveal.train(
        write_table(tmp_path / "a.csv", rows(3, range(10, 16))),
        out=tmp_path / "run",
        **QUICK | {"epochs": 1, "series.id": "walk"},
    )
    new = write_table(tmp_path / "b.csv", rows(3, [1, 2], "lap", 5))
    assert main(["predict", str(run.folder), str(new)]) == 0
    captured = capsys.readouterr()
    assert captured.out.startswith("b.csv\t2024-03-01T09:00:00\t")
    assert "is read as one series" in captured.err
    assert "typically 300 apart, and were 60" in captured.err
    flags = "--series.id", "lap", "--table.day-first", "false"
    assert output(capsys, "predict", run.folder, new, *flags).startswith("1\t2024-01-03T09:00:00\t")
    assert "--text.columns does not apply" in output(
        capsys, "predict", run.folder, new, "--text.columns", "x", status=2
    )


def test_what_flatters_a_score_is_said(trained, capsys, tmp_path):
    data, run = trained("series")
    foveal.train(data, out=tmp_path / "a", init=run, epochs=1, seed=5)
    assert "--init was trained on" not in capsys.readouterr().err
    whole = foveal.train(data, out=tmp_path / "c", init=run, epochs=1, input={"train_on_val": True})
    foveal.train(data, out=tmp_path / "d", init=whole, epochs=1)
    assert "--init was trained on 4 of the 4 val" in capsys.readouterr().err
    lone = write_activity(tmp_path / "lone.csv", recordings=1)
    foveal.load(foveal.train(lone, out=tmp_path / "b", **QUICK | {"epochs": 1})).evaluate(lone, split="all")
    assert "trained on 1 of the 1 series" in capsys.readouterr().err


def test_texts_come_from_flags_or_files(trained, capsys, tmp_path):
    single, pair = trained("texts")[1].folder, trained("pairs")[1].folder
    (tmp_path / "a.txt").write_text("1 22 333 " * 5, encoding="utf-16")
    lines = output(capsys, "predict", single, tmp_path / "a.txt", "--text", "apple pear " * 5).splitlines()
    assert [line.split("\t")[1] for line in lines] == ["count", "fruit"]
    assert "\tcount\t" in output(
        capsys, "predict", pair, "--text", "is it so", "--text", "unheard 22 333 1 4o4o 22 1 1"
    )
    assert "twice for each pair" in output(capsys, "predict", pair, "--text", "one", status=2)
    assert "--text" in output(capsys, "predict", single, "apple pear", status=2)
    assert "is one text" in output(capsys, "predict", pair, tmp_path / "a.txt", status=2)


def test_listops_is_generated_and_trained_on(capsys, tmp_path):
    sizes = "--train", 60, "--val", 20, "--test", 20, "--min-length", 4, "--max-length", 30
    output(capsys, "listops", tmp_path / "data", *sizes)
    run = foveal.train(tmp_path / "data", out=tmp_path / "run", config="lra_listops", **QUICK | {"epochs": 1})
    assert len(json.loads((run.folder / "config.json").read_text())["preprocessing"]["symbols"]) == 15
    a, b = foveal.load(run).predict(["[MAX 2 9 ]", "( ( ( [MAX 2 ) 9 ) ] )"])
    assert a["score"] == b["score"]


def test_a_run_starts_from_another_with_new_classes(trained, tmp_path):
    data, run = trained("clouds")
    renamed = shutil.copytree(data, tmp_path / "data")
    for folder in list(renamed.glob("*/rod")):
        folder.rename(folder.with_name("stick"))
    again = foveal.train(renamed, out=tmp_path / "a", init=run, epochs=1, lr=1e-9, quiet=True)
    before, after = foveal.load(run), foveal.load(again)
    assert after.classes == ["disc", "stick"]
    torch.testing.assert_close(after.model.trunk.state_dict(), before.model.trunk.state_dict())
    with pytest.raises(DatasetError, match="not trained on: stick"):
        before.evaluate(renamed)
    with pytest.raises(ConfigError, match="holds a model of clouds"):
        foveal.train(trained("series")[0], out=tmp_path / "b", init=run)


def test_a_loaded_model_is_saved_with_its_preprocessing(trained, tmp_path):
    data, run = trained("series")
    predictor = foveal.load(run)
    assert foveal.load(foveal.save(predictor.model, tmp_path)).predict(data) == predictor.predict(data)


def test_the_test_split_steers_nothing(trained, tmp_path):
    data, run = trained("series")
    changed = shutil.copytree(data, tmp_path / "data") / "waves_TEST.ts"
    changed.write_text(changed.read_text().replace("100.", "900."))
    again = foveal.train(changed.parent, out=tmp_path / "run", **QUICK | CASES["series"][1])
    assert (again.folder / "model.safetensors").read_bytes() == (run.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("case", "options", "message"),
    [
        ("parts", {}, "Choose with --task classify or --task segment"),
        ("clouds", {"task": "segment"}, "no label for each point. Use --task classify"),
        ("activity", {"task": "classify"}, "no label for each whole series. Use --task segment"),
        ("texts", {"task": "segment"}, "The task on texts is classify"),
        ("clouds", {"image_size": 32}, "image_size is a setting for"),
        ("clouds", {"cloud.normals": True}, "has no normals"),
        ("series", {"cloud.points": 9}, "cloud.points is a setting for point clouds"),
        ("series", {"segment.head": "tree"}, "this run is on series with one label each"),
        ("series", {"model": "vpt_deep"}, "a model of images"),
        ("texts", {"arch.vocab_size": 3}, "decided by the data"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(case, options, message, trained, tmp_path):
    with pytest.raises(foveal.FovealError, match=message):
        foveal.train(trained(case)[0], out=tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_data_of_two_kinds_names_the_flag_that_decides(trained, stripes, tmp_path):
    both = shutil.copytree(stripes, shutil.copytree(trained("clouds")[0], tmp_path / "both"), dirs_exist_ok=True)
    with pytest.raises(ConfigError, match=r"--input\.kind images or --input\.kind clouds"):
        foveal.train(both, out=tmp_path / "run")


def test_an_edited_folder_is_refused(trained, tmp_path):
    config = shutil.copytree(trained("series")[1].folder, tmp_path / "run") / "config.json"
    edited = json.loads(config.read_bytes())
    edited["preprocessing"]["gaps"] = False
    del edited["checksum"]
    config.write_text(json.dumps(edited))
    with pytest.raises(ModelError, match="do not match its model"):
        foveal.load(config.parent)


@pytest.mark.parametrize(
    ("fill", "wanted"), [("linear", [2, 2, 5, 6]), ("previous", [0, 2, 2, 6]), ("zero", [0, 2, 0, 6])]
)
def test_gaps_are_marked_and_filled_by_the_true_times(fill, wanted, tmp_path):
    def series(name, last):
        points = zip([0, 2, 8, 10], ["", 2, "", last], strict=True)
        return [(name, 1_700_000_000 + time, value, "ab"[name % 2]) for time, value in points]

    header = ("id", "time", "level", "label")
    data = write_table(tmp_path / "a.csv", [header, *(row for name in range(6) for row in series(name, name))])
    settings = {"epochs": 1, "series": {"fill": fill, "normalise": "none"}}
    predictor = foveal.load(foveal.train(data, out=tmp_path / "run", **QUICK | settings), device="cpu")
    with calls_of(predictor.model) as calls:
        predictor.predict(write_table(tmp_path / "b.csv", [header, *series(0, 6)]))
    ((values, _, times),) = calls
    np.testing.assert_allclose(values[0].T, [wanted, [1, 0, 1, 0], [0, 0, np.log(2), 0]], atol=1e-6)
    assert times[0].tolist() == [0, 1, 4, 5]


def test_series_are_shifted_only_if_their_levels_differ(tmp_path):
    rows = [f"{i % 2}\t" + "\t".join(str(i + step % 2) for step in range(20)) for i in range(12)]
    (tmp_path / "levels_TRAIN.tsv").write_text("\n".join(rows))
    levels = foveal.train(tmp_path / "levels_TRAIN.tsv", out=tmp_path / "run", **QUICK | {"epochs": 1})
    assert json.loads((levels.folder / "config.json").read_text())["training"]["series"]["shift"] == 0.5
    (tmp_path / "levels_TRAIN.tsv").write_text("\n".join(f"{i % 2}" + f"\t{i}\t{-i}" * 10 for i in range(12)))
    centred = foveal.train(tmp_path / "levels_TRAIN.tsv", out=tmp_path / "other", **QUICK | {"epochs": 1})
    assert json.loads((centred.folder / "config.json").read_text())["training"]["series"]["shift"] == 0


def test_a_group_stays_on_one_side(tmp_path, capsys):
    rows = [(i, f"person {i // 10}", time, i, "ab"[i % 2]) for i in range(50) for time in range(9)]
    data = write_table(tmp_path / "a.csv", [("id", "person", "time", "level", "label"), *rows])
    options = {"epochs": 1, "quiet": False, "series": {"group": "person", "normalise": "none", "shift": 0}}
    people = {int(x) // 10 for batch in first_batches(5, data, **QUICK | options) for x in batch.values[:, 0, 0]}
    (held,) = set(range(5)) - people
    assert (
        f"Held out 10 of 50 training series for validation, as whole groups: person {held}." in capsys.readouterr().err
    )


def test_a_lone_recording_is_cut_in_time(tmp_path):
    data = write_table(
        tmp_path / "a.csv", [("id", "time", "level", "label"), *((1, i, i, "ab"[i % 2]) for i in range(100))]
    )
    options = QUICK | {"epochs": 1, "augment.window": 1, "series": {"normalise": "none", "shift": 0}}
    assert first_batches(1, data, **options)[0].values[0, :, 0].tolist() == list(range(90))
    assert foveal.train(data, out=tmp_path / "run", **options).scores["val"]["elements"] == 10


def test_batches_group_similar_lengths_and_an_epoch_holds_each_item_once(trained, tmp_path):
    lengths = np.random.default_rng(0).permutation(np.arange(10, 522))
    rows = [("x" * n, "ab"[i % 2], "train") for i, n in enumerate(lengths)]
    data = write_table(tmp_path / "a.csv", [("text", "label", "split"), *rows, ("y", "a", "val")])
    epoch = first_batches(64, data, **QUICK | {"arch.depth": 1})
    assert sorted(n for batch in epoch for n in batch.mask.sum(1).tolist()) == sorted(lengths)
    assert sum(batch.mask.numel() for batch in epoch) < 1.15 * lengths.sum()
    predictor = foveal.load(trained("texts")[1], device="cpu")
    with calls_of(predictor.model) as calls:
        predictor.predict(["x" * n for n in lengths])
    assert sum(ids.numel() for ids, *_ in calls) < 1.3 * lengths.sum()


@pytest.mark.parametrize("rotate", ["none", "x", "y", "z", "right", "any"])
def test_normals_stay_normal_and_nothing_is_mirrored(rotate, tmp_path):
    corners = np.eye(3).repeat([1, 2, 3], 0)  # Each is known by its number of copies, wherever it goes.
    for index in range(24):
        (folder := tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        np.savetxt(folder / f"{index}.xyz", np.c_[corners * (1 + index), np.full((6, 3), 3**-0.5)])
    settings = {"rotate": rotate, "noise": 0, "stretch": 0.5, "points": 6}
    for cloud in first_batches(1, tmp_path, cloud=settings, **QUICK | {"batch_size": 16})[0].values:
        copies = (torch.cdist(cloud[:, :3], cloud[:, :3]) < 1e-2).sum(1)
        first, second, third = (cloud[copies == count][0] for count in (1, 2, 3))
        normal = torch.linalg.cross(second[:3] - first[:3], third[:3] - first[:3])
        torch.testing.assert_close(first[3:], normal / normal.norm())


def test_any_start_of_a_coded_cloud_is_spread_over_it(trained):
    predictor = foveal.load(trained("clouds")[1], device="cpu")
    with calls_of(predictor.model) as calls:
        predictor.predict(np.stack(np.meshgrid(*[np.arange(16.0)] * 3), -1).reshape(-1, 3))
    points = torch.cat([given[0].flatten(0, 1) for given in calls])[:512].numpy()
    assert np.bincount((points > 0) @ [1, 2, 4]).min() > 40 * len(points) / 512
