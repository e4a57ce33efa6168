"""A run never saves less than its baseline, and one on a pretrained model backs off a rate that is too high."""

import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from command_line import call
from conftest import TINY, write_stripes
from interruptions import interrupted
from launches import COMPARABLE, train_together
from PIL import Image
from run_folders import history, outcome, read, weights
from safetensors.torch import load_file
from tiny_captions import write_squares
from tiny_fields import ROLES, field, write
from tiny_items import write_masks
from tiny_jobs import job
from tiny_scenes import SMALL
from tiny_vits import from_transformers
from torch.testing import assert_close
from untraced import without_tracing

import foveal
from foveal.errors import ConfigError

# Finite, but it wrecks the model.
RUINOUS = {"lr": 30.0, "adapt.head_lr": 30.0, "adapt.back_off": False, "optim.min_lr": 30.0}
STUCK = {"lr": 1e-9, "adapt": {"start_from_probe": False, "head_lr": 0.0, "refit": False}}  # Its head stays random.
pytestmark = [
    pytest.mark.usefixtures("no_charts"),
    pytest.mark.filterwarnings("ignore:The training loss rose", "ignore:No epoch validated"),
]


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    from_transformers("Dinov2").save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return folder


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    write_stripes(root / "train", {"across": 15, "down": 15, "plain": 60})
    write_stripes(root / "test", {"across": 5, "down": 5, "plain": 20}, seed=1)
    return root


@pytest.fixture(scope="module")
def masks(tmp_path_factory):
    return write_masks(tmp_path_factory.mktemp("data") / "masks")


@pytest.fixture
def train(uneven, backbone, tmp_path):
    def train(name="run", data=uneven, **options):
        settings = {"backbone": backbone, "epochs": 2, "image_size": 16, "device": "cpu", "quiet": True, **options}
        return foveal.train(data, out=tmp_path / name, **settings)

    return train


@pytest.mark.parametrize("method", ["vpt_deep", "finetune"])
def test_a_collapsed_classifier_gives_way_to_the_linear_probe(train, uneven, method):
    run, linear = train(model=method, **STUCK), train("b", model="linear")
    assert run.baseline_saved
    assert "The saved model is the linear probe" in run.caution
    assert run.caution.replace("'", "&#39;") in run.report.read_text(encoding="utf-8")
    assert max(row["val_mean_recall"] for row in history(run)) < run.scores["val"]["mean_recall"]
    ours, theirs = (foveal.load(each).predict(uneven / "test") for each in (run, linear))
    assert [row["label"] for row in ours] == [row["label"] for row in theirs]
    assert [row["score"] for row in ours] == pytest.approx([row["score"] for row in theirs], abs=1e-4)
    assert any(".vit." in key for key in load_file(run.folder / "model.safetensors")) == (method == "finetune")
    assert [row["baseline_saved"] for row in foveal.compare([run, linear])] == [[True], [False]]
    assert foveal.train(uneven, out=run.folder, resume=True, quiet=True) == run


@pytest.mark.parametrize("seed", range(3))
def test_the_saved_model_validates_at_least_as_well_as_the_probe_and_every_epoch(train, seed):
    run = train(seed=seed)
    rivals = [run.probe["val"]["mean_recall"], *(row["val_mean_recall"] for row in history(run))]
    assert run.scores["val"]["mean_recall"] >= max(rivals)
    assert run.baseline_saved == (read(run.folder, "config.json")["model"]["name"] == "linear") == bool(run.caution)


def test_training_starts_with_the_answers_of_the_fitted_probe(train):
    still = {"fallback": False, "refit": False, "head_lr": 0.0}
    run = train(model="finetune", lr=1e-12, epochs=1, adapt=still)
    assert [run.scores[split]["confusions"] for split in run.probe] == [x["confusions"] for x in run.probe.values()]
    assert run.scores["val"]["loss"] > run.probe["val"]["loss"]


@pytest.mark.parametrize("lr", [1.0, 1e15])
def test_a_rate_that_is_too_high_is_lowered(train, lr):
    run = train(model="finetune", lr=lr, epochs=4, adapt={"fallback": False, "refit": False})
    rows, steps = history(run), read(run.folder, "scores.json")["back_offs"]
    assert steps
    assert max(row["lr"] for row in rows) <= lr / 4
    assert all(torch.tensor(list(row.values()), dtype=torch.float64).isfinite().all() for row in rows)
    assert "went back to its best weights" in run.report.read_text(encoding="utf-8")


def test_a_sound_rate_and_a_papers_protocol_are_left_alone(train):
    sound, paper = train("a", model="finetune", epochs=4), train("b", model="finetune", lr=1.0, adapt={"paper": True})
    assert [read(run.folder, "scores.json")["back_offs"] for run in (sound, paper)] == [[], []]
    assert not paper.baseline_saved


def test_a_run_that_backs_off_resumes_to_the_same_result(train):
    options = {"model": "finetune", "lr": 0.3, "epochs": 3, "adapt.fallback": False}
    whole = train("whole", **options)
    with interrupted(15):
        train(**options)
    runs = whole, train(resume=True, **options)
    assert_close(*(load_file(run.folder / "model.safetensors") for run in runs), rtol=0, atol=0)
    first, second = (read(run.folder, "scores.json")["back_offs"] for run in runs)
    assert first == second != []


def test_a_stopped_run_holds_the_probe_while_that_is_better(train, uneven, tmp_path):
    with interrupted(13):
        train(**STUCK)
    assert read(tmp_path / "run", "config.json")["model"]["name"] == "linear"
    with pytest.warns(UserWarning, match="has not finished"):
        assert foveal.load(tmp_path / "run").evaluate(uneven, quiet=True)["mean_recall"] > 0.9


def test_a_few_validation_images_cannot_prefer_a_model_by_its_loss(train, tmp_path):
    run = train(data=write_stripes(tmp_path / "few", {"across": 5, "down": 5}), model="finetune")
    assert run.probe["val"]["mean_recall"] == 1
    assert run.baseline_saved


def test_a_saved_probe_starts_another_run_with_the_method_that_it_beat(train):
    first = train("first", model="gapt", **STUCK)
    assert first.baseline_saved
    for name, model, wanted in (("b", None, "gapt"), ("c", "lspt", "lspt")):
        run = train(name, init=first.folder, backbone=None, model=model, epochs=1, adapt={"fallback": False})
        assert read(run.folder, "config.json")["model"]["name"] == wanted


@pytest.mark.parametrize("method", ["linear", "vpt_deep"])
def test_a_probe_given_as_init_competes_with_one_fitted_on_worse_labels(train, uneven, tmp_path, method):
    first, data = train("first", model="linear"), shutil.copytree(uneven, tmp_path / "swapped")
    (data / "test").rename(data / "val")
    for old, new in (("across", "x"), ("down", "across"), ("x", "down")):
        (data / "train" / old).rename(data / "train" / new)
    run = train(data=data, init=first.folder, model=method, epochs=1)
    assert run.scores["val"]["mean_recall"] >= first.scores["test"]["mean_recall"] > 0.9


def test_no_seed_validates_on_images_that_init_was_trained_on(train, capsys):
    first = train("first", model="linear")
    for seed in (0, 1):
        second = train(str(seed), init=first.folder, seed=seed, quiet=False)
        assert "flatters" not in capsys.readouterr().err
        assert not set(read(first.folder, "splits.json")["train"]) & set(read(second.folder, "splits.json")["val"])


def test_further_training_that_does_harm_keeps_the_model_it_started_from(train):
    first = train("first", adapt={"fallback": False})
    with pytest.warns(UserWarning, match="No epoch validated better"):
        second = train(init=first.folder, **RUINOUS)
    assert history(second)[0]["step"] == read(second.folder, "scores.json")["best_step"] == 0
    assert second.scores["val"]["loss"] == pytest.approx(first.scores["val"]["loss"], rel=0.1)  # Calibrated again.
    assert history(second)[0]["val_accuracy"] == first.scores["val"]["accuracy"]


@pytest.mark.parametrize("method", ["linear", "vpt_deep", "finetune"])
def test_a_collapsed_segmenter_gives_way_to_its_linear_probe(train, masks, method):
    run = train(data=masks, model=method, image_size=None, **RUINOUS)
    assert run.baseline_saved
    assert run.scores["val"]["miou"] > max(row["val_miou"] for row in history(run))
    assert f"{run.scores['val']['miou']:.3f}" in run.caution
    assert foveal.load(run).evaluate(masks, quiet=True)["miou"] == pytest.approx(run.scores["test"]["miou"])
    again = train("again", masks, init=run.folder, image_size=None, epochs=1, adapt={"fallback": False})
    config = read(again.folder, "config.json")
    assert (config["model"]["name"], config["segmenter"]["head"]) == (method, "fpn")


def test_a_segmenter_starts_as_its_linear_probe(train, masks):
    options = {"data": masks, "model": "finetune", "image_size": None, "epochs": 1}
    probe, still = (
        train("a", **options, **RUINOUS),
        train("b", **options, lr=1e-12, adapt={"fallback": False, "head_lr": 0.0}),
    )
    assert (probe.baseline_saved, still.baseline_saved) == (True, False)
    assert still.scores["val"]["miou"] == pytest.approx(probe.scores["val"]["miou"], abs=0.02)


def test_a_collapsed_detector_gives_way_to_the_untrained_search(scenes, owl, tmp_path):
    options = {"backbone": owl, "arch": SMALL, "image_size": 48, "batch_size": 8, "epochs": 1, "detect.draws": 1}
    options |= {"device": "cpu", "quiet": True}
    ruinous = {"lr": 30.0, "optim.name": "adamw", "adapt.back_off": False}
    run = foveal.train(scenes, out=tmp_path / "a", **options, **ruinous)
    assert run.baseline_saved
    assert "the untrained search" in run.caution
    again = foveal.train(scenes, out=tmp_path / "b", init=run.folder, **options, adapt={"fallback": False})
    assert run.scores["val"]["ap50"] == again.scores["val"]["untrained"]["ap50"]
    assert foveal.load(run).evaluate(scenes, quiet=True)["ap50"] == run.scores["test"]["ap50"]
    (exported, *_) = foveal.export(run, format="folder", out=tmp_path / "public")
    assert foveal.load(exported.path).classes == foveal.load(again).classes


# By job: an input to predict, and the baseline's name.
PROBE, NEIGHBOURS = "the linear probe of the untrained encoder", "tuned nearest neighbours"
BEATEN = {
    "regress": ("table.csv", "stationary local kriging"),
    "complete": ("ramps/*", NEIGHBOURS),
    "match": ("test-*.png", "the closed-form linear map"),
    "classify": ("stripes/down/*", PROBE),
    "clouds": ("clouds/test/*/*", PROBE),
    "series": ("series/*_TEST.ts", PROBE),
    "text": ("texts.csv", PROBE),
    "segment": ("masks/test/images/*", PROBE),
    "parts": ("p/test/*/*", PROBE),
    "activity": ("activity.csv", PROBE),
}


def hopeless(name, root):
    """A job whose model does not move from its first weights."""
    options = job(name, root) | {"epochs": 1, "lr": 1e-9, "optim.min_lr": 0.0, "optim.warmup": 0.0}
    if name == "complete":
        (root / "ramps").mkdir()
        for index in range(12):
            ramp = np.add.outer(np.arange(12) * index, np.arange(12) * (12 - index)) + 9 * index
            Image.fromarray(ramp.astype(np.uint8)).save(root / "ramps" / f"{index}.png")
        options["data"] = root / "ramps"
    if name == "regress":  # Kriging would start as its baseline.
        del options["arch.nodes"]
        options |= {"table.trees": 1, "batch_size": 2}
    if name == "match":
        from_transformers("Dinov2").save_pretrained(root / "backbone")
        del options["arch"]
        options |= {"data": write_squares(root), "backbone": root / "backbone", "image_size": 16}
        options |= {"model": "vpt_deep", "adapt.head_lr": 0.0}
    return options | {"adapt.fallback": True}


@pytest.fixture(scope="module", params=BEATEN)
def beaten(request, tmp_path_factory):
    options = hopeless(name := request.param, root := tmp_path_factory.mktemp("beaten"))
    return name, options, foveal.train(out=root / "run", **options), min(root.glob(BEATEN[name][0]))


def test_a_saved_baseline_is_named_and_scored(beaten, capsys):
    name, options, run, _ = beaten
    assert run.baseline_saved
    assert f"The saved model is {BEATEN[name][1]}" in run.caution
    assert run.caution.replace("'", "&#39;") in run.report.read_text(encoding="utf-8")
    found = foveal.load(run).evaluate(options["data"], split="val", quiet=True)
    numbers = {key: x for key, x in run.scores["val"].items() if isinstance(x, float)}
    assert {key: found[key] for key in numbers} == pytest.approx(numbers, rel=1e-4)
    assert run.kriging == ({"val": found["rmse"]} if name == "regress" else None)
    assert "(baseline saved)" in call(capsys, "compare", run.folder).out


def test_a_saved_baseline_predicts_explains_and_exports(beaten, tmp_path):
    name, _, run, source = beaten
    predictor = foveal.load(run)
    results = predictor.predict(source, **{"texts": "a red square"} if name == "match" else {})
    assert name == "complete" or predictor.explain(source)
    own = name == "complete"  # The others have the form of a trained model, which tests/exporters traces.
    with nullcontext() if own else without_tracing():
        files = foveal.export(run, format="onnx" if own else "pt2", out=tmp_path, include_rows=True)
    assert all(file.error < 1e-4 for file in files)
    foveal.export(run, format="folder", out=tmp_path / "public", include_rows=True)
    again = foveal.load(tmp_path / "public").predict(source, **{"texts": "a red square"} if name == "match" else {})
    np.testing.assert_equal(again, results)


def test_a_saved_baseline_starts_a_run_of_the_model_that_it_beat(beaten, tmp_path):
    name, options, run, _ = beaten
    options = {key: x for key, x in options.items() if key.partition(".")[0] not in ("arch", "model", "backbone")}
    more = foveal.train(out=tmp_path, init=run.folder, **options | {"adapt.fallback": False})
    assert not more.baseline_saved
    assert read(more.folder, "config.json")["model"]["name"] == read(run.folder, "config.json")["baseline_of"]
    if BEATEN[name][1] == PROBE:  # It goes on from the probe's head.
        heads = ([x for key, x in weights(y).items() if "head." in key and "weight" in key] for y in (more, run))
        assert_close(*([x / x.norm() for x in head] for head in heads))  # Calibration scales it.


def test_a_stopped_run_resumes_to_the_same_baseline(beaten, tmp_path):
    _, options, run, _ = beaten
    with interrupted(1):
        foveal.train(out=tmp_path, **options)
    assert outcome(foveal.train(options["data"], out=tmp_path, resume=True, quiet=True)) == outcome(run)


def test_a_baseline_leaves_the_training_as_it_was(beaten, tmp_path):
    _, options, run, _ = beaten
    alone = foveal.train(out=tmp_path, **options | {"adapt.fallback": False})
    assert not alone.baseline_saved
    assert [row | {"seconds": 0} for row in history(alone)] == [row | {"seconds": 0} for row in history(run)]
    assert (alone.neighbours, alone.kriging) == (run.neighbours, run.kriging)
    assert not alone.neighbours or "on validation data: RMSE" in alone.caution


def test_two_processes_fit_the_baseline_that_one_does(tmp_path):
    names = "classify", "parts", "segment", "match", "complete"
    jobs = {name: hopeless(name, tmp_path / name) | COMPARABLE | {"lr": 1e-9} for name in names}
    own, *others = train_together(tmp_path, jobs)
    for name in names:
        alone = foveal.train(out=tmp_path / "alone" / name, **jobs[name])
        assert alone.baseline_saved
        assert all(other[name]["scores"] == own[name]["scores"] for other in others)
        ours, theirs = weights(tmp_path / "process0" / name), weights(alone)
        assert_close(*({key: x.abs() for key, x in each.items()} for each in (ours, theirs)), rtol=0.02, atol=0.02)


def test_a_probe_of_an_untrained_encoder_loses_a_tie(stripes, tmp_path, capsys):
    run = foveal.train(stripes, out=tmp_path, epochs=6, **TINY | {"adapt.fallback": True})
    assert "Linear probe: validation mean recall 100.0%" in capsys.readouterr().err
    assert (run.scores["val"]["mean_recall"], run.baseline_saved) == (1, False)


def test_saved_local_kriging_has_honest_intervals_and_takes_another_context(tmp_path):
    options = {"epochs": 1, "lr": 1e-9, "batch_size": 1, "table.rows": 16, "table.trees": 1, "quiet": True, **ROLES}
    predictor = foveal.load(foveal.train(write(tmp_path / "table.csv", field(2000)), out=tmp_path / "run", **options))
    scores = predictor.evaluate(fresh := field(2000, seed=1), quiet=True)
    assert scores["rmse"] < 14  # The noise is 10.
    assert 0.85 < scores["coverage_90"] < 0.95

    few = {key: x[:3] for key, x in fresh.items()} | {"zinc": [7.0] * 3}
    assert [row["mean"] for row in predictor.predict(few, context=few)] == pytest.approx([7] * 3)
    assert predictor.explain(few, context=few)
    with pytest.warns(UserWarning, match="well outside"):
        near, far = predictor.predict({"x": [180_300, 190_000], "y": [330_300] * 2})
    assert far["std"] > 4 * near["std"]
    with pytest.raises(ConfigError, match="Copy its folder"):
        foveal.save(predictor.model, tmp_path / "bare")


def test_exported_neighbours_choose_alike_among_equally_near_rows(tmp_path):
    """Every place of a grid is measured several times, and the queries are the places themselves."""
    x, y = np.random.default_rng(0).integers(0, 6, (2, 300)).astype(float)
    table = {"x": x, "y": y, "zinc": 10 * x + np.random.default_rng(1).normal(size=300)}
    options = {"epochs": 1, "lr": 1e-9, "batch_size": 1, "table.trees": 1, "quiet": True, **ROLES}
    run = foveal.train(write(tmp_path / "table.csv", table), out=tmp_path / "run", **options)
    predictor = foveal.load(run)
    predictor.model = foveal.load(Path(__file__).parents[1] / "format_1/models/regress_neighbours").model
    (file,) = foveal.export(predictor, format="onnx")
    found = onnxruntime.InferenceSession(file.path).run(None, {"coords": np.column_stack([x, y])})
    wanted = [[row[key] for row in predictor.predict(table)] for key in ("mean", "std")]
    np.testing.assert_allclose(found, wanted, atol=1e-3)
