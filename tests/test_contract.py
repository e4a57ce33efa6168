"""What holds for every task on every modality, through public names alone.

A new task, modality or adapter gets a job in support/tiny_jobs.py and a row in `CASES`.
"""

import json
import os
import shutil
import signal
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pytest
import torch
from command_line import call
from interruptions import stopped
from launches import COMPARABLE, assert_same_run, train_together
from PIL import Image, ImageOps
from run_folders import assert_private, history, outcome, read, without_charts
from tiny_jobs import JOBS, job
from untraced import without_tracing

import foveal
from foveal.errors import DatasetError, ModelError
from foveal.models import precision

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))
TEXTS = ["a red square", "a blue square"]
pytestmark = pytest.mark.filterwarnings("ignore:.*has not finished", "ignore:The training loss rose")


@dataclass(frozen=True)
class Case:
    task: str
    kind: str
    inputs: str  # A pattern of files to predict, under the job's folder.
    trained_on: str  # A pattern whose first file is in the training split.
    exported: dict[str, str]  # Each exported file's first input.
    # These are filled in once it has trained.
    name: str = ""
    root: Path = Path()
    options: Any = None
    run: Any = None

    @property
    def data(self):
        return self.options["data"]

    @property
    def sources(self):
        return sorted(self.root.glob(self.inputs))[:3]


STRIPES, PIXELS = ("stripes/down/*", "stripes/across/*"), {"model.pt2": "pixels"}
MASKS = "masks/test/images/*", "masks/train/masks/*"
CASES = {
    "classify": Case("classify", "images", *STRIPES, PIXELS),
    "prompts": Case("classify", "images", *STRIPES, PIXELS),
    "lora": Case("classify", "images", *STRIPES, PIXELS),
    "probe": Case("classify", "images", *STRIPES, PIXELS),
    "tiles": Case(
        "classify",
        "images",
        "sheets/test/*/*",
        "sheets/train/*/*",
        {"model.tiles.pt2": "pixels", "model.aggregator.pt2": "features"},
    ),
    "shards": Case("classify", "images", STRIPES[0], "shards/train-*", PIXELS),
    "clouds": Case("classify", "clouds", "clouds/test/*/*", "clouds/train/*/*", {"model.pt2": "points"}),
    "series": Case("classify", "series", "series/*_TEST.ts", "series/*_TRAIN.ts", {"model.pt2": "values"}),
    "text": Case("classify", "text", "texts.csv", "texts.csv", {"model.pt2": "ids"}),
    "pairs": Case("classify", "text", "pairs.csv", "pairs.csv", {"model.pt2": "ids"}),
    "segment": Case("segment", "images", *MASKS, PIXELS),
    "segment_probe": Case("segment", "images", *MASKS, PIXELS),
    "segment_lora": Case("segment", "images", *MASKS, PIXELS),
    "segment_tiles": Case("segment", "images", *MASKS, PIXELS),
    "parts": Case("segment", "clouds", "p/test/*/*", "p/train/*/*", {"model.pt2": "points"}),
    "activity": Case("segment", "series", "activity.csv", "activity.csv", {"model.pt2": "values"}),
    "match": Case(
        "match", "images", STRIPES[0], "captions.csv", {"model.image.pt2": "pixels", "model.text.pt2": "input_ids"}
    ),
    "detect": Case(
        "detect",
        "images",
        "scenes/JPEGImages/*",
        "scenes/JPEGImages/0.png",
        {"model.pt2": "target", "model.predict.pt2": "target"},
    ),
    "regress": Case("regress", "table", "table.csv", "table.csv", {"model.pt2": "coords"}),
    "complete": Case("complete", "images", *STRIPES, {"model.build.pt2": "context", "model.query.pt2": "queries"}),
}
# By task: keys of each prediction, and the scores that `compare` shows.
RESULTS = {
    "classify": ({"label", "score"}, ["accuracy", "mean_recall"]),
    "segment": ({"mask", "shares"}, ["miou", "accuracy"]),
    "match": ({"label", "score", "top"}, ["mean_recall", "image_to_text_recall_at_10", "text_to_image_recall_at_10"]),
    "detect": ({"boxes", "scores", "labels"}, ["map50", "seen_ap50", "unseen_ap50"]),
    "regress": ({"mean", "std", "lower", "upper"}, ["rmse", "coverage_90"]),
    "complete": ({"image", "given", "std", "rmse"}, ["log_likelihood", "unseen_log_likelihood"]),
}


@pytest.fixture(scope="module", autouse=True)
def however_small():
    """So that each task checks its precisions. Such narrow layers still run in float32."""
    with mock.patch.object(precision, "_LEAST_WEIGHTS", 0):
        yield


@pytest.fixture(scope="module", params=JOBS)
def case(request, tmp_path_factory):
    name, root = request.param, tmp_path_factory.mktemp("private")
    options = job(name, root)
    return replace(CASES[name], name=name, root=root, options=options, run=foveal.train(out=root / "run", **options))


@pytest.fixture
def no_charts():
    """Only the first run of each job draws its report's curves."""
    with without_charts():
        yield


def predictions(case, model, sources):
    predictor = foveal.load(model, device="cpu")
    if case.task != "detect":
        return predictor.predict(sources, **{"texts": TEXTS} if case.task == "match" else {})
    found = foveal.find(foveal.Example(case.sources[0], (2, 3, 20, 24)), sources, predictor, threshold=0.01)
    return [{"input": x.input, "boxes": x.boxes, "scores": x.scores, "labels": x.labels} for x in found]


def assert_same(found, wanted, tolerance=0.0):
    if isinstance(wanted, dict):
        assert found.keys() == wanted.keys()
        found, wanted = [found[key] for key in wanted], list(wanted.values())
    if isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(wanted, float | np.ndarray | torch.Tensor | Image.Image):
        np.testing.assert_allclose(np.asarray(found, float), np.asarray(wanted, float), tolerance, tolerance)
    else:
        assert found == wanted


def alter(path):
    """Leaves the file readable, with other contents."""
    if path.suffix == ".png":
        ImageOps.flip(Image.open(path)).save(path)
    elif path.suffix == ".tar":
        path.unlink()
    else:
        lines = path.read_bytes().splitlines(keepends=True)
        path.write_bytes(b"".join(lines[:6] + lines[7:]))


def test_a_run_leaves_the_documented_folder(case):
    own = "context.safetensors" if case.task == "regress" else "splits.json"
    assert outcome(case.run).keys() == {
        *("config.json", "model.safetensors", "metrics.jsonl", "scores.json", "report.html"),
        own,
    }
    config, predictor = read(case.run, "config.json"), foveal.load(case.run)
    assert (config["format_version"], config["task"]) == (1, case.task)
    assert (predictor.task, predictor.kind) == (case.task, case.kind)
    assert read(case.run, "scores.json")["scores"] == case.run.scores
    assert case.name == "probe" or history(case.run)[-1]["epoch"] == 2
    page = case.run.report.read_text(encoding="utf-8")
    assert "data:image" in page or len(history(case.run)) == 1  # Curves need two validations.
    assert [markup for markup in ("<script", "<b>red", "<b>=yellow", 'src="http') if markup in page] == []


def test_resuming_a_finished_run_changes_nothing(case):
    before = outcome(case.run)
    assert foveal.train(case.data, out=case.run, resume=True, quiet=True) == case.run
    assert outcome(case.run) == before


def test_a_stopped_run_resumes_to_the_same_folder_and_only_on_the_same_data(case, no_charts, tmp_path):
    if case.name == "probe":
        pytest.skip("a linear probe has no steps to stop at")
    out, steps = tmp_path / "out", history(case.run)[-1]["step"]
    assert stopped(1, out=out, **case.options).exit_status == 130
    assert stopped(steps // 2, case.data, out=out, resume=True, quiet=True, by=signal.SIGTERM).exit_status == 143

    copy = shutil.copytree(case.root, tmp_path / "copy")
    data = copy / case.data.relative_to(case.root)
    alter(changed := min(copy.glob(case.trained_on)))
    with pytest.raises(DatasetError, match="not those that"):
        foveal.train(data, out=out, resume=True, quiet=True)
    shutil.copy(case.root / changed.relative_to(copy), changed)
    resumed = foveal.train(data, out=out, resume=True, quiet=True)
    assert replace(resumed, folder=case.run.folder) == case.run
    assert outcome(resumed) == outcome(case.run)


def test_evaluate_and_compare_repeat_the_runs_scores(case, capsys):
    predictor, scores = foveal.load(case.run, device="cpu"), case.run.scores
    for split in scores:
        wanted = {"split": split, "skipped": 0, "seen_in_training": 0, **scores[split]}
        assert_same(predictor.evaluate(case.data, split=split, quiet=True), wanted, 1e-5)
    split = "test" if "test" in scores else "val"
    printed = json.loads(call(capsys, "eval", case.run.folder, case.data, "--json").out)
    assert_same(printed, {"split": split, "skipped": 0, "seen_in_training": 0, **scores[split]}, 1e-5)
    assert call(capsys, "eval", case.run.folder, case.data).out

    (row,), shown = foveal.compare(case.run), RESULTS[case.task][1]
    assert [row[key] for key in shown] == [scores[split][key] for key in shown]
    assert call(capsys, "compare", case.run.folder).out


@pytest.mark.filterwarnings("ignore:.*see their own target")
def test_evaluate_counts_what_was_trained_on(case):
    scores = foveal.load(case.run, device="cpu").evaluate(case.data, split="all", quiet=True)
    assert scores["seen_in_training"] > scores["count"] / 3
    # A table's model answers from its validation rows too.
    assert (scores["seen_in_training"] == scores["count"]) == (case.task == "regress")


def test_an_input_is_predicted_alike_alone_among_others_and_by_the_command(case, capsys, tmp_path, monkeypatch):
    together, first = predictions(case, case.run, case.sources), case.sources[0]
    assert len(together) >= 3
    assert all(result.keys() >= {"input", *RESULTS[case.task][0]} for result in together)
    alone = predictions(case, case.run, first)
    assert_same(alone, together[: len(alone)], 1e-4)

    monkeypatch.chdir(tmp_path)
    words = ["predict", case.run.folder, first, *(f"--text={text}" for text in TEXTS if case.task == "match")]
    if case.task == "detect":
        words = ["find", first, "--example", f"{first}:2,3,20,24", "--model", case.run.folder, "--threshold", 0.01]
    lines = map(json.loads, call(capsys, *words, "--json").out.splitlines())
    for line, result in zip(lines, alone, strict=True):
        plain = result.keys() & {"input", "label", "score", "top", "shares", "scores", "labels", "mean", "rmse"}
        assert_same({key: line[key] for key in plain}, {key: result[key] for key in plain}, 1e-3)


def test_explain_draws_an_input_or_says_what_does(case, capsys, tmp_path):
    predictor, source = foveal.load(case.run, device="cpu"), case.sources[0]
    if case.task == "complete":
        with pytest.raises(ModelError, match="foveal predict"):
            predictor.explain(source)
        return
    is_one = case.name in ("regress", "tiles", "detect")
    drawn = predictor.explain(source, **{} if is_one else {"layer": -1})
    assert all(isinstance(x, Image.Image) for x in ([drawn] if is_one else drawn.values()))
    paths = call(capsys, "explain", case.run.folder, source, "--out", tmp_path).out.splitlines()
    if case.task == "classify" and not is_one:
        assert [path.rpartition("-")[2] for path in paths] == ["evidence.png"]
        paths = call(capsys, "explain", case.run.folder, source, "--attention", "--out", tmp_path).out.splitlines()
    assert len(paths) == (1 if is_one else 3 if case.name == "activity" or "backbone" in case.options else 2)
    assert all(Path(path).read_bytes().startswith(b"\x89PNG") for path in paths)


def test_an_export_agrees_with_its_model_and_describes_itself(case, tmp_path):
    """Tracing is slow, and tests/exporters does it for each family of models."""
    with nullcontext() if THOROUGH or case.name in ("classify", "series") else without_tracing():
        files = foveal.export(case.run, format="pt2", out=tmp_path, include_rows=True)
    facts = {file.path.name: json.loads(file.description.read_bytes()) for file in files}
    assert {name: own["inputs"][0]["name"] for name, own in facts.items()} == case.exported
    assert all(file.error < 1e-4 and file.path.stat().st_size for file in files)
    if case.task in ("classify", "segment"):
        for own in facts.values():
            assert own["classes"] == foveal.load(case.run).classes
            assert own["preprocessing"] == read(case.run, "config.json")["preprocessing"]


def test_a_published_folder_predicts_the_same_names_no_path_and_starts_another_run(case, no_charts, capsys, tmp_path):
    public, wanted = tmp_path / "public", predictions(case, case.run, case.sources)
    call(capsys, "export", case.run.folder, "--format", "folder", "--out", tmp_path / "first", "--include-rows")
    (tmp_path / "first").rename(public)
    assert_private(public, case.root, "private")
    assert_same(predictions(case, public, case.sources), wanted)
    assert ("cannot know" in call(capsys, "eval", public, case.data).err) == (case.task != "regress")

    own = ("arch", "model", "backbone", "text_encoder")  # The folder has these.
    options = {key: x for key, x in case.options.items() if key.partition(".")[0] not in own} | {"epochs": 1}
    more = foveal.train(out=tmp_path / "more", init=public, **options)
    assert foveal.load(more).classes == foveal.load(case.run).classes
    foveal.export(more, format="folder", out=public, overwrite=True, include_rows=True)
    assert_private(public, case.root, tmp_path, "private")


@pytest.fixture(scope="module")
def together(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("together")
    selected = {item.callspec.params.get("launched") for item in request.session.items if hasattr(item, "callspec")}
    jobs = {name: job(name, root / name) | COMPARABLE for name in JOBS if name in selected}
    for name in jobs.keys() & {"detect", "complete", "regress"}:  # Their epochs are long.
        jobs[name] |= {"epochs": 1} | ({"batch_size": 3} if name == "regress" else {})
    return root, jobs, train_together(root, jobs)


@pytest.mark.parametrize("launched", JOBS)
def test_two_processes_give_what_one_does(launched, together, no_charts, tmp_path):
    root, jobs, results = together
    own, *others = (result[launched] for result in results)
    alone = foveal.train(out=tmp_path, **jobs[launched])
    assert all(other["scores"] == own["scores"] for other in others)
    assert [x["count"] for x in own["scores"].values()] == [x["count"] for x in alone.scores.values()]
    assert outcome(root / "process0" / launched).keys() == outcome(alone).keys()
    assert not (root / "process1").exists()
    if launched != "shards":  # There each process reads its own shards, in its own order.
        assert_same_run(root / "process0" / launched, alone, refitted=launched in ("prompts", "lora"))
    if launched in ("classify", "segment", "match", "detect", "shards"):  # Each decodes only its own rows.
        assert sum(result["rows"] for result in (own, *others)) == COMPARABLE["batch_size"]
