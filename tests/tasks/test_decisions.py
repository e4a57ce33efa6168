"""A classifier's probabilities, thresholds, familiarity, folds and evidence."""

import csv
import json

import numpy as np
import pytest
import torch
from command_line import call
from conftest import TINY, write_stripes
from interruptions import stopped
from item_jobs import CASES, QUICK
from pages import Page
from PIL import Image
from run_folders import read
from scipy.stats import binomtest
from sklearn import metrics

import foveal
from foveal.errors import ConfigError, ModelError
from foveal.tasks.classify.calibration import fit_calibration
from foveal.tasks.classify.decisions import Rule, threshold_for


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    """One part in eight is worn, and so darker. The two kinds overlap."""
    root, random = tmp_path_factory.mktemp("parts"), np.random.default_rng(0)
    for split, count in (("train", 800), ("test", 640)):
        for index in range(count):
            (folder := root / split / ("good" if index % 8 else "worn")).mkdir(parents=True, exist_ok=True)
            level = random.normal(150 if index % 8 else 120, 18)
            pixels = (level + random.normal(0, 12, (16, 16))).clip(0, 255)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def plain(parts, probe, tmp_path_factory):
    return foveal.train(parts, out=tmp_path_factory.mktemp("plain"), input={"val_fraction": 0.3}, **probe)


@pytest.fixture(scope="module")
def strict(parts, probe, tmp_path_factory):
    out = tmp_path_factory.mktemp("strict")
    return foveal.train(parts, out=out, recall="Worn=95%", input={"val_fraction": 0.3}, **probe)


def answers(run, parts):
    """Each test image's probability of being worn, whether it is, and its result."""
    results = foveal.load(run).predict(parts / "test", top_k=2)
    worn = [next(x["score"] for x in result["top"] if x["label"] == "worn") for result in results]
    return np.array(worn), np.array(["worn" in result["input"] for result in results]), results


def test_scores_follow_the_real_shares_and_the_rare_class_is_still_named(plain, parts):
    worn, truth, results = answers(plain, parts)
    assert worn.mean() == pytest.approx(truth.mean(), abs=0.025)
    assert np.mean([x["label"] == "worn" for x, real in zip(results, truth, strict=True) if real]) > 0.65
    assert plain.scores["test"]["ece"] < 0.06


def test_eval_gives_the_auc_ap_and_ece_of_what_predict_says(plain, parts):
    (worn, truth, results), scores = answers(plain, parts), foveal.load(plain).evaluate(parts, quiet=True)
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(truth, worn), abs=1e-3)
    assert scores["ap"] == pytest.approx(metrics.average_precision_score(truth, worn), abs=1e-3)
    gaps = np.array([x["score"] - (x["label"] in x["input"]) for x in results])
    bins = [min(14, int(15 * x["score"])) for x in results]
    assert scores["ece"] == pytest.approx(np.abs(np.bincount(bins, gaps)).sum() / len(gaps), abs=1e-4)


@pytest.mark.parametrize("scale", [0.3, 4.0])
@pytest.mark.parametrize("several", [False, True])
def test_calibration_finds_the_temperature_and_the_shares(scale, several):
    shares, evidence = torch.tensor([0.8, 0.15, 0.05]), 2 * torch.randn(20_000, 3)
    true = evidence + (shares.logit() if several else shares.log())
    truth = true.sigmoid().bernoulli().bool() if several else true.softmax(1).multinomial(1)[:, 0]
    seen = truth.float().mean(0) if several else truth.bincount() / len(truth)
    found = fit_calibration(evidence / scale, truth, seen, balanced=True)
    assert found.scale == pytest.approx(scale, rel=0.06)
    rule = Rule(several)
    assert (rule.probabilities(found(evidence / scale)) - rule.probabilities(true)).abs().mean() < 0.015


def test_a_few_right_answers_give_no_certainty():
    found = fit_calibration(logits := 9 * torch.eye(4), torch.arange(4), torch.full((4,), 0.25), balanced=False)
    assert 0.75 < found(logits).softmax(1).max() < 0.95


@pytest.mark.parametrize(("recall", "cases"), [(0.9, 19), (0.9, 60), (0.8, 12), (0.99, 200)])
def test_a_threshold_meets_its_recall_on_new_cases_on_average(recall, cases):
    is_case = torch.arange(cases + 50) < cases
    thresholds = torch.tensor([threshold_for(recall, torch.rand(cases + 50), is_case) for _ in range(300)])
    assert recall <= 1 - thresholds.mean() < recall + 0.08


def test_the_saved_threshold_decides_and_its_cost_is_told(strict, plain, parts, capsys):
    (worn, truth, results), (told,) = answers(strict, parts), strict.scores["test"]["thresholds"]
    named = np.array([x["label"] == "worn" for x in results])
    assert (named == (worn >= told["threshold"])).all()
    assert [told[key] for key in ("caught", "cases", "false_alarms")] == [
        (named & truth).sum(),
        truth.sum(),
        (named & ~truth).sum(),
    ]
    assert told["caught"] >= 0.9 * told["cases"]
    bound = binomtest(told["caught"], told["cases"], alternative="greater").proportion_ci().low
    assert told["least_recall"] == pytest.approx(bound)
    assert strict.scores["test"]["accuracy"] < plain.scores["test"]["accuracy"]
    assert f"{told['false_alarms']} false alarms" in call(capsys, "eval", strict.folder, parts).out
    assert "to show 95% takes at least 59 cases" in Page(strict.report.read_text()).text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recall": "warn=0.9"}, "Did you mean worn"),
        ({"recall": "worn=99"}, "as in crack=0.99"),
        ({"recall": "worn=0.9,worn=0.5"}, "twice"),
        ({"recall": "0.99"}, "as in crack=0.99"),
        ({"recall": {"worn": 0}}, "above 0"),
        ({"recall": "worn=0.9", "input": {"train_on_val": True}}, "not trained on"),
    ],
)
def test_a_recall_that_cannot_be_set_is_refused(parts, probe, tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.train(parts, out=tmp_path, **probe, **options)


def test_copies_and_exports_answer_alike(strict, parts, tmp_path):
    predictor, images = foveal.load(strict), sorted(parts.glob("test/*/1?.png"))
    wanted = predictor.predict(images)
    saved = foveal.save(predictor.model, tmp_path / "saved")
    published = foveal.export(strict, format="folder", out=tmp_path / "public")[0].path
    assert foveal.load(saved).predict(images) == foveal.load(published).predict(images) == wanted
    described = json.loads(foveal.export(strict, out=tmp_path / "m.pt2")[0].description.read_text())["decisions"]
    assert described["thresholds"] == [0, strict.scores["test"]["thresholds"][0]["threshold"]]
    predictor.model.head.weight.data.neg_()
    changed = foveal.save(predictor.model, tmp_path / "changed")
    assert not {"decisions", "familiarity"} & json.loads((changed / "config.json").read_text()).keys()


@pytest.mark.parametrize("change", [{"familiarity": "AAAA"}, {"decisions": {"thresholds": [0.5]}}, {"decisions": 3}])
def test_damaged_decisions_are_refused(plain, tmp_path, change):
    config = {key: x for key, x in read(plain, "config.json").items() if key != "checksum"}
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    (tmp_path / "model.safetensors").write_bytes((plain.folder / "model.safetensors").read_bytes())
    with pytest.raises(ModelError, match=r"config\.json"):
        foveal.load(tmp_path)


def test_another_kind_of_image_is_not_familiar(plain, parts, tmp_path, capsys):
    assert np.mean([x["familiar"] for x in answers(plain, parts)[2]]) > 0.95
    for index, pixels in enumerate(np.random.default_rng(0).integers(2, size=(10, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(255 * pixels).resize((16, 16), Image.Resampling.NEAREST).save(tmp_path / f"{index}.png")
    assert not any(x["familiar"] for x in foveal.load(plain).predict(tmp_path))
    printed = call(capsys, "predict", plain.folder, tmp_path / "0.png", parts / "test/good/1.png")
    assert [line.count("\t") for line in printed.out.splitlines()] == [2, 2]
    assert "1 of 2 images" in printed.err


@pytest.mark.usefixtures("no_charts")
@pytest.mark.parametrize("case", ["clouds", "series", "texts"])
def test_every_modality_has_the_decisions(case, tmp_path):
    write, options = CASES[case]
    data, options = write(tmp_path / "data"), QUICK | options | {"epochs": 4}
    label = foveal.load(foveal.train(data, out=tmp_path / "a", **options | {"epochs": 1})).classes[0]
    run = foveal.train(data, out=tmp_path / "b", recall={label: 1.0}, **options)
    (told,), predictor = run.scores["val"]["thresholds"], foveal.load(run)
    assert told["caught"] == told["cases"]
    assert predictor.evaluate(data, quiet=True).keys() >= {"auc", "ap", "ece", "thresholds"}
    assert np.mean([x["familiar"] for x in predictor.predict(data)]) > 0.9
    assert list(predictor.explain(data)) == ["evidence"]


def test_folds_list_the_wrong_labels_and_set_the_threshold_from_every_case(probe, tmp_path):
    data = write_stripes(tmp_path / "data", {"across": 40, "down": 40})
    for name, old, new in (("0-1", "across", "down"), ("0-2", "across", "down"), ("0-3", "down", "across")):
        (data / old / f"{name}.png").rename(data / new / f"wrong{name}.png")
    run = foveal.train(data, out=tmp_path / "run", folds=4, recall="down=0.9", **probe)
    with open(run.folder / "out_of_fold.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert sorted(row["input"] for row in rows) == sorted(str(x.relative_to(data)) for x in data.glob("*/*"))
    assert all((row["probably_wrong"] == "True") == ("wrong" in row["input"]) for row in rows)
    assert all("wrong" in row["input"] for row in rows[:3])
    assert [sum(row["fold"] == str(k) for row in rows) for k in range(1, 5)] == [fold["count"] for fold in run.folds]
    (told,) = read(run, "scores.json")["thresholds"]
    assert (told["cases"], told["caught"]) == (41, sum(x["label"] == x["predicted"] == "down" for x in rows))
    assert read(run, "config.json")["decisions"]["thresholds"][1] == told["threshold"]
    for number, fold in enumerate(run.folds, 1):
        assert fold["accuracy"] == np.mean([x["label"] == x["predicted"] for x in rows if x["fold"] == str(number)])
    assert all(row["likelier"] not in ("", row["label"]) for row in rows[:3])
    assert "down/wrong0-1.png" in Page(run.report.read_text()).text
    again = foveal.train(data, out=run.folder, overwrite=True, **probe)
    assert not (again.folder / "out_of_fold.csv").exists()


@pytest.mark.usefixtures("no_charts")
def test_a_run_that_stops_in_a_later_fold_resumes_to_the_same_end(tmp_path):
    data, options = write_stripes(tmp_path / "data", {"a": 16, "b": 8}), TINY | {"epochs": 2, "folds": 3, "quiet": True}
    whole = foveal.train(data, out=tmp_path / "whole", **options)
    foveal.train(data, out=tmp_path / "cut", **options | {"seed": 5})  # Its folds must not pass for the new run's.
    stopped(6, data, out=tmp_path / "cut", overwrite=True, **options)
    assert foveal.load(tmp_path / "whole").classes == ["a", "b"]
    resumed = foveal.train(data, out=tmp_path / "cut", resume=True, quiet=True)
    assert resumed.folds == whole.folds == foveal.train(data, out=resumed.folder, resume=True, quiet=True).folds
    for name in ("out_of_fold.csv", "model.safetensors"):
        assert (resumed.folder / name).read_bytes() == (whole.folder / name).read_bytes()


class Brightest(torch.nn.Module):
    """The brighter an image's brightest place, the more worn it is."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(1, 2)
        self.head.load_state_dict({"weight": torch.tensor([[0.0], [3]]), "bias": torch.zeros(2)})

    def forward(self, images):
        return self.head(torch.nn.functional.avg_pool2d(images.mean(1), 3, 1).amax((1, 2))[:, None])


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
def test_the_evidence_peaks_on_what_decides(stripes, probe, tmp_path, fit):
    predictor = foveal.load(foveal.train(stripes, out=tmp_path, input={"fit": fit}, **probe | {"image_size": 64}))
    predictor.model = Brightest()
    for x, y in ((36, 14), (90, 60), (60, 40)):
        pixels = np.random.default_rng(0).integers(60, 120, (80, 120), dtype=np.uint8)
        pixels[y - 3 : y + 3, x - 3 : x + 3] = 255
        info = predictor.explain(pixels)["evidence"].info
        assert info["result"] == predictor.predict(pixels)[0]
        assert info["peak"] == pytest.approx([x, y], abs=6)


def test_training_on_from_a_model_does_not_add_the_shares_twice(plain, parts, tmp_path):
    again = foveal.train(parts, out=tmp_path, init=plain.folder, input={"val_fraction": 0.3}, quiet=True)
    assert answers(again, parts)[0] == pytest.approx(answers(plain, parts)[0], abs=1e-3)


def test_the_report_leads_with_the_verdict(plain):
    page = Page(plain.report.read_text())
    assert list(page.rows)[:5] == ["next", "confusion", "mistakes", "thresholds", "calibration"]
    assert page.text.index(f"It is right on {plain.scores['test']['accuracy']:.1%} of 640") < page.text.index("95% int")
    assert "commonest class gets 87.5%" in page.text
    assert "--recall worn=0.99" in page.text


@pytest.mark.usefixtures("no_charts")
def test_the_report_warns_of_a_model_that_only_guesses(probe, tmp_path):
    random = np.random.default_rng(2)
    for index in range(400):
        (folder := tmp_path / "data" / ("train", "test")[index % 2] / "ab"[index // 200]).mkdir(
            exist_ok=True, parents=True
        )
        Image.fromarray(random.integers(256, size=(16, 16), dtype=np.uint8)).save(folder / f"{index}.png")
    run = foveal.train(tmp_path / "data", out=tmp_path / "run", **probe)
    assert "Do not use it yet" in run.report.read_text()


@pytest.mark.usefixtures("no_charts")
def test_a_threshold_needs_no_case_in_every_fold_and_outlives_init(probe, tmp_path):
    data = write_stripes(tmp_path / "data", {"ok": 20, "crack": 2})
    (config := tmp_path / "run.yaml").write_text("recall:\n  crack: 99%\nfolds: 4\n")
    run = foveal.train(data, out=tmp_path / "run", config=config, **probe)
    assert [(x["label"], x["cases"]) for x in read(run, "scores.json")["thresholds"]] == [("crack", 2)]
    assert foveal.train(data, out=run.folder, recall={"crack": 0.99}, resume=True, quiet=True).folds == run.folds
    more = foveal.train(data, out=tmp_path / "more", init=run.folder, quiet=True)
    assert [x["target"] for x in more.scores["val"]["thresholds"]] == [0.99]


def test_explain_takes_another_class(plain, parts):
    predictor, image = foveal.load(plain), parts / "test/good/1.png"
    good, worn = (predictor.explain(image, label=name)["evidence"].info for name in ("good", "worn"))
    assert good["result"] == worn["result"] == predictor.predict(image)[0]
    assert np.ptp(good["evidence"] + worn["evidence"]) < 1e-3 < np.ptp(good["evidence"])
    with pytest.raises(ConfigError, match="Did you mean worn"):
        predictor.explain(image, label="warn")
