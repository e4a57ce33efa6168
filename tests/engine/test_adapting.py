import json
import shutil

import pytest
import torch
from conftest import write_stripes
from interruptions import interrupted
from PIL import Image
from run_folders import weights
from sklearn.linear_model import LogisticRegression
from tiny_vits import from_transformers
from torch.testing import assert_close

import foveal
from foveal.cli import main
from foveal.errors import ConfigError, ModelError
from foveal.models.pretrained.probe import Features, fit_heads
from foveal.registry import ADAPTERS

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("backbone")
    from_transformers("Dinov2").save_pretrained(folder)
    return folder


@pytest.fixture
def train(stripes, backbone, tmp_path):
    def train(name="run", data=stripes, **options):
        settings = {"backbone": backbone, "epochs": 3, "image_size": 16, "device": "cpu", "quiet": True, **options}
        if settings.get("model") != "bixt":  # These tests are of the methods, even where the probe would win.
            settings["adapt.fallback"] = False
        return foveal.train(data, out=tmp_path / name, **settings)

    return train


def record(run, name="scores.json"):
    return json.loads((run.folder / name).read_text())


@pytest.mark.parametrize("method", ADAPTERS)
def test_each_method_learns_and_opens_as_it_was_scored(train, stripes, method):
    run = train(model=method)
    predictor, adaptation = foveal.load(run), record(run)["adaptation"]
    assert run.scores["test"]["accuracy"] >= 0.9
    assert predictor.evaluate(stripes, quiet=True)["loss"] == pytest.approx(run.scores["test"]["loss"], abs=1e-5)
    assert any(".vit." in key and ".lora_" not in key for key in weights(run)) == (method == "finetune")
    assert adaptation["parameters"]["trained"] == sum(
        p.numel() for p in predictor.model.parameters() if p.requires_grad
    )
    assert (adaptation["forgetting"] is None) == (not ADAPTERS[method].uses_prompts)
    page = run.report.read_text(encoding="utf-8")
    assert f"{adaptation['parameters']['trained']:,}" in page
    assert ("Linear probe" in page) == (run.probe is not None) == (method != "linear")
    assert (adaptation["selection"] is not None, "reconstruction" in page) == (method == "gapt", method == "lspt")
    assert list(predictor.explain(next(stripes.glob("test/*/*")), attention=True)) == [0, 1, 2]


def test_a_time_budget_covers_the_probe_and_the_training(train):
    run = train(epochs=None, minutes=0.03)
    assert record(run)["epochs"] > 0
    assert record(run, "config.json")["training"]["epochs"] is None


def test_the_probe_beside_a_result_is_the_linear_model(train):
    probe, linear = (
        train("a", model="finetune", lr=1e-2).probe,
        record(train("b", model="linear"))["adaptation"]["probe"],
    )
    assert probe["val"]["loss"] == pytest.approx(linear["val"]["loss"], rel=1e-2)  # Before calibration.


@pytest.mark.parametrize("balance", [False, True])
def test_heads_are_logistic_regressions(balance):
    targets = torch.tensor([0] * 40 + [1] * 15 + [2] * 5)
    values = torch.randn(60, 6) * 3 + targets[:, None] + 5
    (head,) = fit_heads(Features(values, targets), 3, balance=balance, penalties=(2.0,))
    x = ((values - values.mean(0)) / values.std(0, correction=0)).numpy()
    peer = LogisticRegression(C=0.5, class_weight="balanced" if balance else None, tol=1e-8).fit(x, targets)
    assert_close(head(values).softmax(1), torch.tensor(peer.predict_proba(x)).float(), rtol=0, atol=2e-3)


def test_a_refit_mends_a_head_that_did_not_learn(train):
    stuck = {"start_from_probe": False, "head_lr": 0.0}
    plain, refitted = (train(str(refit), lr=1e-9, adapt={**stuck, "refit": refit}) for refit in (False, True))
    assert [record(run)["adaptation"]["refitted"] for run in (plain, refitted)] == [False, True]
    assert refitted.scores["val"]["loss"] < plain.scores["val"]["loss"]


def test_whitening_sees_past_variation_that_all_classes_share():
    targets = torch.arange(400) % 2
    values = torch.randn(400, 1) * 30 + torch.randn(400, 8) * 0.05
    values[:, 0] += targets
    train = Features(values[:20], targets[:20])
    heads = [fit_heads(train, 2, balance=False, penalties=(0.1,), whitening=w)[0] for w in (0.0, 0.999)]
    plain, whitened = ((head(values[20:]).argmax(1) == targets[20:]).float().mean() for head in heads)
    assert plain < 0.8 < whitened


def test_the_test_split_steers_nothing(train, stripes, tmp_path):
    shutil.copytree(stripes / "train", tmp_path / "alone")
    assert_close(weights(train("a", tmp_path / "alone")), weights(train("b")), rtol=0, atol=0)


def test_images_are_decoded_once_for_all_epochs(train, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE_GB", "0")
    opened, open_image = [], Image.open
    monkeypatch.setattr(Image, "open", lambda *given, **more: opened.append(1) or open_image(*given, **more))
    counts = []
    for epochs in (1, 3):
        train(str(epochs), epochs=epochs)
        counts.append(len(opened) - sum(counts))
    assert 70 <= counts[0] < 3 * 70  # Once to check each, once to load it, and a few for the report.
    assert counts[1] < counts[0] + 20


@pytest.mark.parametrize(("model", "arch"), [("lspt", {"prompt_dropout": 0.1}), ("lora", {"dropout": 0.1})])
def test_a_stopped_run_resumes_to_the_same_weights_on_a_moved_backbone(model, arch, train, backbone, tmp_path):
    options = {"model": model, "arch": arch, "adapt": {"refit": True}, "image_size": 24}
    whole = train("whole", **options)
    with interrupted(5):
        train(**options)
    torch.manual_seed(1)
    from_transformers("Dinov2").save_pretrained(tmp_path / "other")
    with pytest.raises(ModelError, match="other weights"):
        train(resume=True, backbone=tmp_path / "other", **options)
    resumed = train(resume=True, backbone=shutil.copytree(backbone, tmp_path / "copy"), **options)
    assert_close(weights(resumed), weights(whole), rtol=0, atol=0)
    assert resumed.probe == whole.probe


def test_init_keeps_the_prompts_and_replaces_the_head(train, tmp_path):
    first = train("first", model="gapt")
    data = write_stripes(tmp_path / "three", {"x": 10, "y": 10, "z": 10})
    second = weights(train("second", data, init=first.folder, backbone=None, lr=1e-9, epochs=1))
    assert_close(second["trunk.prompts.learned"], weights(first)["trunk.prompts.learned"])
    assert len(second["head.bias"]) == 3


def test_init_keeps_loras_factors_and_its_probe_is_the_plain_backbones(train):
    first = train("first", model="lora", lr=1e-2)
    second = train("second", init=first.folder, backbone=None, lr=1e-9, epochs=1, optim={"min_lr": 0.0})
    before, after = ({key: x for key, x in weights(run).items() if ".lora_" in key} for run in (first, second))
    assert all(x.any() for x in before.values())
    assert_close(after, before)
    plain = record(train("linear", model="linear"))["adaptation"]["probe"]
    assert second.probe["val"]["loss"] == pytest.approx(plain["val"]["loss"], abs=1e-4)
    with pytest.raises(ConfigError, match="do not fit the model"):
        train("other", init=first.folder, backbone=None, arch={"targets": "query,key"})


def test_lora_costs_what_the_probe_costs(train):
    lora, linear = foveal.compare([train(name, model=name, epochs=1) for name in ("lora", "linear")])
    assert lora["macs"] == linear["macs"]
    assert lora["trained_parameters"] > linear["trained_parameters"]


def test_small_batches_get_a_lower_rate_and_runs_compare_without_their_backbone(train, backbone, tmp_path):
    copy = shutil.copytree(backbone, tmp_path / "copy")
    runs = [train(str(size), backbone=copy, batch_size=size, epochs=1) for size in (2, 8)]
    shutil.rmtree(copy)
    rows = foveal.compare(runs)
    assert [row["settings"]["lr"] for row in rows] == [0.0075, 0.03]
    assert rows[0]["trained_parameters"] == record(runs[0])["adaptation"]["parameters"]["trained"]


def test_a_rising_loss_gets_a_warning(train):
    with pytest.warns(UserWarning, match="The training loss rose"):
        train(adapt={"head_lr": 50.0, "back_off": False}, optim={"warmup": 1.0}, epochs=8)


def test_a_fine_tuned_model_needs_no_backbone(train, backbone, tmp_path):
    run = train(model="finetune", backbone=shutil.copytree(backbone, tmp_path / "copy"))
    shutil.rmtree(tmp_path / "copy")
    assert foveal.load(run).classes == ["across", "down"]


def test_photos_get_prompts_and_tiny_images_a_small_model(train, run, backbone, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    default = shutil.copytree(backbone, tmp_path / "facebook" / "dinov2-small")  # A folder goes before the hub.
    for path in write_stripes(tmp_path / "photos", {"a": 6, "b": 6}).glob("*/*"):
        Image.open(path).resize((90, 60)).save(path)
    config = record(train(data=tmp_path / "photos", backbone=None, image_size=None, epochs=1), "config.json")
    assert (config["model"]["name"], config["training"]["backbone"]) == ("vpt_deep", str(default))
    assert [config["preprocessing"][key] for key in ("height", "width", "mean")] == [40, 60, [0.485, 0.456, 0.406]]
    assert record(run, "config.json")["model"]["name"] == "bixt"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "bixt"}, "bixt has no backbone"),
        ({"model": "bixt", "backbone": None, "adapt": {"refit": False}}, "are for a backbone"),
        ({"arch": {"stride": 4}}, "--model names another"),
        ({"model": "lspt", "arch": {"spatial": "kmeans", "num_prompts": 17}}, "training sees 16, in 16 × 16"),
        ({"input": {"channels": 1}}, "backbone takes 3 channels"),
    ],
)
def test_settings_at_odds_with_the_model_are_refused(train, options, message):
    with pytest.raises(ConfigError, match=message):
        train(**options)


def test_a_protocol_runs_its_baseline_and_trains_on_validation_only_with_a_test_split(train, stripes):
    assert train("probe", config="vtab1k", model="linear").scores["test"]["count"] == 20
    with pytest.raises(ConfigError, match="only a test split"):
        train("blind", stripes / "train", input={"train_on_val": True})


def test_the_command_line(backbone, stripes, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image, flags = next(stripes.glob("test/down/*")), ["--backbone", backbone, "--epochs", 1, "--image-size", 16]
    for words, expected in [
        (
            ["train", stripes, "--model", "lspt", "--arch.memory", "gru", "--arch.spatial", "none", *flags],
            "Linear probe",
        ),
        (["train", stripes, "--model", "linear", "--out", "runs/b", *flags], "Test accuracy"),
        (["predict", "runs/stripes", image, "--backbone", backbone], "down"),
        (["explain", "runs/stripes", image, "--layer", -1], "layer2.png"),
        (["compare", "runs"], "trained"),
        (["models"], "vpt_deep"),
        (["models"], "lora"),
        (["train", stripes, "--model", "lora", "--arch.targets", "value,mlp", "--out", "runs/c", *flags], "Test"),
    ]:
        assert main(list(map(str, words))) == 0
        assert expected in capsys.readouterr().out


def test_with_few_images_the_head_has_their_exact_statistics(train, stripes):
    run = train(**{"input.train_on_val": True, "arch.head_norm": True, "adapt.refit": False})
    predictor, features = foveal.load(run, device="cpu"), []
    predictor.model.fc_norm.register_forward_hook(lambda _, __, output: features.append(output))
    predictor.predict(stripes / "train")
    deviation, mean = torch.std_mean(torch.cat(features), 0)
    assert_close((mean, deviation), (torch.zeros_like(mean), torch.ones_like(mean)), rtol=0, atol=0.02)
