"""A run that adapts a pretrained model backs off a rate that is too high, and never saves less than its baseline."""

import shutil

import pytest
import torch
from conftest import write_stripes
from interruptions import interrupted
from run_folders import history, read
from safetensors.torch import load_file
from tiny_items import write_masks
from tiny_scenes import SMALL
from tiny_vits import from_transformers
from torch.testing import assert_close

import foveal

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


def test_validation_images_that_init_was_trained_on_are_named(train, capsys):
    first = train("first", model="linear")
    for seed in (0, 1):
        train(str(seed), init=first.folder, seed=seed, quiet=False)
        assert ("val images, which flatters" in capsys.readouterr().err) == bool(seed)


def test_further_training_that_does_harm_keeps_the_model_it_started_from(train):
    first = train("first", adapt={"fallback": False})
    with pytest.warns(UserWarning, match="No epoch validated better"):
        second = train(init=first.folder, **RUINOUS)
    assert history(second)[0]["step"] == read(second.folder, "scores.json")["best_step"] == 0
    assert history(second)[0]["val_loss"] == pytest.approx(first.scores["val"]["loss"], abs=1e-5)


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
