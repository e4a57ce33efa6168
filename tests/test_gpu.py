"""On a CUDA device, models give what they give on a CPU, and every task trains, resumes and predicts."""

import copy

import item_jobs
import item_models
import pytest
import torch
from conftest import TINY, assert_near, randomised
from interruptions import stopped
from tiny_fields import ROLES, field
from tiny_items import write_masks
from tiny_scenes import SMALL
from tiny_vits import from_transformers

import foveal
from foveal.registry import ADAPTERS

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

FAMILIES = ["bixt", "sequential", "perceiver", "transformer", "defocus_mamba", "defocus_vit", "defocus_retnet"]
ON_GPU = {"device": "cuda", "quiet": True}


@pytest.fixture(autouse=True)
def _true_float32(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    from_transformers("Dinov2").save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return folder


def assert_same_on_both(module, *inputs):
    """The outputs, and the gradient of every parameter."""
    results = []
    for device in ("cpu", "cuda"):
        moved = copy.deepcopy(module).to(device)
        outputs = moved(*(x.to(device) for x in inputs))
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        sum(output.sin().sum() for output in outputs).backward()
        results.append([*outputs, *(p.grad for p in moved.parameters() if p.grad is not None)])
    for wanted, found in zip(*results, strict=True):
        assert_near(found.cpu(), wanted, 1e-3)


def ragged(length):
    return torch.arange(length) < torch.tensor([[length], [length // 2], [0]])


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_matches_the_cpu(name):
    assert_same_on_both(randomised(foveal.create_model(name, num_classes=5)).eval(), torch.randn(2, 3, 40, 56))


@pytest.mark.parametrize("method", ADAPTERS)
def test_an_adapter_matches_the_cpu(method):
    model = foveal.add_prompts(from_transformers("Dinov2"), method, num_classes=5)
    assert_same_on_both(model.eval(), torch.randn(2, 3, 16, 24))


def test_bidirectional_attention_with_padding_matches_the_cpu():
    assert_same_on_both(foveal.nn.BiCrossAttention(32, 4), torch.randn(3, 5, 32), torch.randn(3, 70, 32), ragged(70))


@pytest.mark.parametrize("name", ["DefocusMamba", "DefocusAttention", "DefocusRetention"])
def test_a_causal_layer_with_padding_matches_the_cpu(name):
    layer = getattr(foveal.nn, name)(*[32] if name == "DefocusMamba" else [32, 4])
    assert_same_on_both(layer, torch.randn(3, 70, 32), ragged(70))


def test_indirect_attention_matches_the_cpu():
    assert_same_on_both(foveal.nn.IndirectAttention(32, 4), torch.randn(2, 5, 32), *torch.randn(2, 2, 9, 32))


def test_a_tree_matches_the_cpu():
    tree, context, queries = foveal.nn.TreeCrossAttention(32, 4).eval(), torch.randn(3, 70, 32), torch.randn(3, 9, 32)
    with torch.no_grad():
        wanted = tree(queries, tree.build(context, ragged(70)))
        found = tree.cuda()(queries.cuda(), tree.build(context.cuda(), ragged(70).cuda()))
    assert_near(found.cpu(), wanted, 1e-3)


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        *((name, "auto") for name in (*FAMILIES, *ADAPTERS)),
        ("bixt", "fp16"),
        ("defocus_mamba", "fp16"),
        ("lspt", "fp16"),
    ],
)
def test_a_classifier_trains_and_opens_on_either_device(model, precision, stripes, backbone, tmp_path):
    options = {"backbone": backbone, "image_size": 16} if model in ADAPTERS else {}
    options |= {"model": model, "precision": precision, "epochs": 6, "batch_size": 8, "input.workers": 0}
    run = foveal.train(stripes, out=tmp_path, **options, **ON_GPU)
    image, loss = next(stripes.glob("test/down/*")), run.scores["test"]["loss"]
    for device in ("cpu", "cuda"):
        predictor = foveal.load(run, device=device)
        assert predictor.evaluate(stripes, quiet=True)["loss"] == pytest.approx(loss, abs=2e-3)
        assert predictor.explain(image)
    assert model in ADAPTERS or run.scores["test"]["accuracy"] >= 0.8  # The backbone's weights are random.


def test_a_stopped_run_resumes_to_the_same_scores(stripes, tmp_path):
    options = {**TINY, **ON_GPU, "epochs": 3}
    whole = foveal.train(stripes, out=tmp_path / "whole", **options)
    stopped(8, stripes, out=tmp_path / "cut", **options)
    resumed = foveal.train(stripes, out=tmp_path / "cut", resume=True, quiet=True)
    assert resumed.scores["test"]["loss"] == pytest.approx(whole.scores["test"]["loss"], abs=0.01)


def test_a_table_trains_and_opens_on_either_device(tmp_path):
    run = foveal.train(field(300), out=tmp_path, epochs=6, batch_size=2, **ROLES, **ON_GPU)
    assert run.scores["val"]["rmse"] < 60
    for device in ("cpu", "cuda"):
        scores = foveal.load(run, device=device).evaluate(field(300))
        assert scores["rmse"] == pytest.approx(run.scores["val"]["rmse"], rel=0.05)


def test_a_matcher_trains_and_opens_on_either_device(squares, encoder, tmp_path):
    run = foveal.train(squares, out=tmp_path, text_encoder=encoder, epochs=8, **TINY | ON_GPU)
    for device in ("cpu", "cuda"):
        scores = foveal.load(run, device=device).evaluate(squares)
        assert scores["mean_recall"] == pytest.approx(run.scores["test"]["mean_recall"], abs=0.05)


def test_a_detector_trains_and_opens_on_either_device(scenes, owl, tmp_path):
    run = foveal.train(scenes, out=tmp_path, backbone=owl, arch=SMALL, image_size=48, epochs=2, **ON_GPU)
    for device in ("cpu", "cuda"):
        scores = foveal.load(run, device=device).evaluate(scenes)
        assert scores["ap50"] == pytest.approx(run.scores[scores["split"]]["ap50"], abs=0.05)


@pytest.mark.parametrize(("name", "kind", "task", "options"), item_models.CASES)
def test_a_model_of_items_matches_the_cpu(name, kind, task, options):
    model, (values, mask, times) = item_models.small(name, kind, task, **options), item_models.ragged(kind)
    assert_same_on_both(randomised(model).eval(), values, mask, *[] if times is None else [times])


@pytest.mark.parametrize("case", [*item_jobs.CASES, "bixt", "linear", "vpt_deep"])
def test_items_and_masks_train_and_open_on_either_device(case, backbone, tmp_path):
    if case in item_jobs.CASES:
        write, options = item_jobs.CASES[case]
        options = item_jobs.QUICK | options
    else:
        write, options = write_masks, {"model": case, "epochs": 8, **({} if case == "bixt" else {"backbone": backbone})}
    data = write(tmp_path / "data")
    run = foveal.train(data, out=tmp_path / "run", **options | ON_GPU)
    for device in ("cpu", "cuda"):
        predictor = foveal.load(run, device=device)
        scores = predictor.evaluate(data, quiet=True)
        assert scores["loss"] == pytest.approx(run.scores[scores["split"]]["loss"], abs=2e-3)
        assert scores["accuracy"] >= 0.8
        assert predictor.explain(data if case in item_jobs.CASES else data / "test" / "images" / "0.png")
