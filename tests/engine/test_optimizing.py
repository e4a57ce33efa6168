"""`foveal.optimize`, and the precision in which saved models predict."""

import copy
import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from command_line import call
from conftest import randomised, write_stripes
from run_folders import read
from tiny_vits import from_transformers
from torch import nn
from torch.testing import assert_close

import foveal
from foveal.errors import ConfigError
from foveal.models import precision
from foveal.models.precision import Outputs, agrees
from foveal.nn import packing
from foveal.ops import native
from foveal.types import Tokens

pytestmark = pytest.mark.usefixtures("no_charts")
with_avx2 = pytest.mark.skipif(not native.MATCHES_BLAS, reason="integers are slower here")

SMALL = {"embed_dim": 64, "depth": 2, "num_classes": 5}
MODELS = {
    "bixt": lambda: foveal.create_model("bixt", **SMALL),
    "scaled": lambda: foveal.create_model("bixt", init_values=0.5, refine=True, drop_path_rate=0.5, **SMALL),
    **{x: lambda x=x: foveal.create_model(x, **SMALL) for x in ("sequential", "transformer")},
    **{x: lambda x=x: foveal.create_model(x, **SMALL) for x in ("defocus_mamba", "defocus_vit", "defocus_retnet")},
    **{x: lambda x=x: foveal.add_prompts(from_transformers("Dinov2"), x) for x in ("vpt_deep", "gapt", "lspt", "lora")},
    "foreign": lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 64), nn.ReLU(), nn.Linear(64, 5, bias=False)),
}


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(precision, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(packing, "_NARROWEST", 1)


def made(name="bixt"):
    torch.manual_seed(0)
    return randomised(MODELS[name]()), torch.randn(3, 3, 32, 32)


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("name", MODELS)
def test_each_precision_gives_the_models_results_within_its_rounding(name):
    model, images = made(name)
    with torch.no_grad():
        wanted = copy.deepcopy(model).eval()(images)
    for asked, least, most in (("fp32", 0, 1e-5), ("int16", 2e-6, 1e-3), ("bf16", 1e-4, 0.03), ("int8", 1e-4, 0.1)):
        fast = foveal.optimize(model, asked)
        assert least <= error(fast(images), wanted) <= most
        assert (fast.precision, fast(images).requires_grad) == (asked, False)
    assert any(x.requires_grad for x in model.parameters())


@with_avx2
@pytest.mark.parametrize(("name", "calls"), [("bixt", 4), ("vpt_deep", 3)])
def test_a_block_is_one_call_for_each_attention_and_is_packed_once(name, calls, monkeypatch):
    (model, images), names, call = made(name), [], native.call
    (fast := foveal.optimize(model))(images)
    monkeypatch.setattr(native, "call", lambda kernel, *rest: names.append(kernel) or call(kernel, *rest))
    fast(images)
    assert [x for x in names if x not in ("packed_mlp", "refine")] == ["packed_block"] * (
        calls if name == "bixt" else model.depth
    )


@pytest.mark.parametrize("name", ["defocus_mamba", "defocus_vit", "defocus_retnet"])
@pytest.mark.parametrize("decay", ["learned", "data"])
def test_a_causal_models_tables_follow_the_size_and_the_stream(name, decay):
    model = randomised(foveal.create_model(name, decay=decay, patch_size=4, **SMALL)).eval()
    fast = foveal.optimize(model, "fp32")
    with torch.no_grad():
        for images in (torch.randn(2, 3, side, 36) for side in (40, 8, 8, 40)):
            assert error(fast(images), model(images)) < 1e-4
        streamed, _ = fast.step(images[:, :, 20:], fast.feed(images[:, :, :20]))
        assert error(streamed, model(images)) < 1e-4


@with_avx2
@pytest.mark.parametrize("name", ["defocus_mamba", "defocus_vit", "defocus_retnet"])
@pytest.mark.parametrize("width", [24, 72])
def test_the_rotation_is_part_of_the_projections_kernel(name, width, monkeypatch):
    heads = {"state_size": width // 4} if name == "defocus_mamba" else {"num_heads": 2}
    model = randomised(foveal.create_model(name, **SMALL | {"embed_dim": width} | heads)).eval()
    images, names, call = torch.randn(3, 3, 32, 48), [], native.call
    monkeypatch.setattr(native, "call", lambda kernel, *rest: names.append(kernel) or call(kernel, *rest))
    with torch.no_grad():
        assert error(foveal.optimize(model, "fp32")(images), model(images)) < 1e-4
    assert names.count("packed_rotated") == SMALL["depth"]


def test_padding_hooks_and_other_methods():
    model, images = made()
    model.trunk.blocks[0].self_ffn.fc1.register_forward_hook(lambda *call: call[2] * 2)
    tokens = Tokens(torch.randn(2, 30, 64), torch.rand(2, 30) < 0.7, grid=(5, 6))
    fast = foveal.optimize(model.eval())
    assert_close(fast.forward_features(images), model.forward_features(images), rtol=1e-4, atol=1e-4)
    assert_close(foveal.optimize(model.trunk)(tokens)[:1], model.trunk(tokens)[:1], rtol=1e-4, atol=1e-4)
    assert fast.pretrained_cfg == model.pretrained_cfg


def test_it_is_a_copy_that_threads_share_and_that_pickles():
    model, images = made()
    fast = foveal.optimize(model, "int8")
    randomised(model)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(fast, [images] * 6))
    results += [x(images) for x in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), fast.eval().cpu())]
    assert all(torch.equal(x, foveal.optimize(made()[0], "int8")(images)) for x in results)


def test_mistakes():
    model, _ = made()
    fast = foveal.optimize(model)
    for mistake, words in (
        (lambda: foveal.optimize(model, "fp8"), "one of auto, fp32"),
        (lambda: foveal.optimize("runs/photos"), "torch module"),
        (lambda: foveal.optimize(model.double(), "int8"), "float32 model on a CPU"),
        (fast.train, "cannot train"),
        (fast.half, "keeps its device and type"),
    ):
        with pytest.raises(ConfigError, match=words):
            mistake()
    with pytest.raises(AttributeError, match="keeps head to itself"):
        _ = fast.head


@with_avx2
def test_auto_needs_evidence():
    model, _ = made("foreign")
    assert foveal.optimize(model).precision == "fp32"
    assert foveal.optimize(model, example=torch.randn(40, 3, 32, 32)).precision == "int16"
    # These differ from each other by less than any rounding.
    assert foveal.optimize(model, example=1 + 1e-4 * torch.randn(40, 3, 32, 32)).precision == "fp32"


@pytest.mark.parametrize(
    ("count", "margin", "noise", "are_logits", "wanted"),
    [
        (10, 0, 0.005, True, True),
        (10, 9, 0.2, True, False),
        (300, 9, 0.2, True, True),
        (300, 9, 0.2, False, False),
        (300, 0, 0.05, True, False),
        (300, 9, torch.nan, True, False),
    ],
)
def test_a_large_error_agrees_only_where_many_inputs_show_that_it_changes_no_answer(
    count, margin, noise, are_logits, wanted
):
    torch.manual_seed(0)
    exact = torch.randn(count, 5) + margin * torch.eye(5)[torch.arange(count) % 5]
    rounded = exact + noise * torch.randn_like(exact)
    assert agrees(*(lambda n, x=x: Outputs(x[:n], are_logits) for x in (exact, rounded))) is wanted


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("optimizing")
    torch.manual_seed(0)
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    write_stripes(root / "data", {"across": 25, "down": 25})
    return root


def train(root, out, **options):
    given = {"backbone": root / "backbone", "image_size": 16, "epochs": 1, "device": "cpu", "quiet": True}
    return foveal.train(root / "data", out=out, **given | options)


@with_avx2
def test_a_run_records_what_agreed_and_is_scored_in_it(root, tmp_path, capsys):
    run, images = train(root, tmp_path / "auto"), sorted((root / "data").rglob("*.png"))[:3]
    predictor = foveal.load(run, device="cpu")
    assert predictor.precision == read(run, "config.json")["precisions"][0] != "fp32"
    scores = predictor.evaluate(root / "data", quiet=True)
    assert scores["loss"] == pytest.approx(run.scores[scores["split"]]["loss"], rel=1e-6)

    exact = foveal.load(run, device="cpu", precision="fp32").predict(images)
    assert [x["score"] for x in predictor.predict(images)] == pytest.approx([x["score"] for x in exact], abs=0.01)
    printed = call(capsys, "predict", run.folder, images[0], "--precision", "int8", "--json").out
    assert json.loads(printed) == foveal.load(run, device="cpu", precision="int8").predict(images[0])[0]
    assert foveal.load(run, device="cpu", image_size=32).precision == "fp32"
    assert foveal.load(foveal.save(predictor.model, tmp_path / "saved")).precision == "fp32"
    assert foveal.load(train(root, tmp_path / "exact", precision="fp32")).precision == "fp32"


def test_a_predictor_follows_its_model(tmp_path):
    model, _ = made()
    predictor, pixels = foveal.load(foveal.save(model, tmp_path), device="cpu"), torch.randint(256, (32, 32, 3)).byte()
    block = predictor.model.trunk.blocks[0]
    for change in (
        lambda: None,
        lambda: block.cross_ffn.fc2.weight.data.mul_(3),
        lambda: block.self_attn.qkv.bias.data.add_(1),
        lambda: block.refine.conv2.weight.data.mul_(3),
        lambda: predictor.model.tokenizer.embed[1].running_mean.add_(1),
        lambda: setattr(predictor.model.tokenizer.embed[4], "running_var", torch.full((32,), 9.0)),
        lambda: predictor.model.tokenizer.position.weight.data.mul_(3),
        lambda: block.self_ffn.register_forward_hook(lambda *call: -call[2]),
        lambda: setattr(block.cross.attn, "proj_tokens", nn.Identity()),
        lambda: setattr(predictor, "model", randomised(model)),
    ):
        change()
        with foveal.use_backend("reference"):
            (wanted,) = predictor.predict(pixels.numpy())
        assert predictor.predict(pixels.numpy())[0]["score"] == pytest.approx(wanted["score"], abs=1e-5)


def test_predicting_on_a_backbone_imports_neither_transformers_nor_timm(root, tmp_path):
    folder = foveal.save(foveal.add_prompts(root / "backbone", "vpt_deep", num_classes=2), tmp_path)
    code = "import sys, foveal; foveal.load(sys.argv[1]).predict(sys.argv[2]);"
    code += "sys.exit(' '.join({'transformers', 'timm', 'torch._dynamo', 'sympy'} & sys.modules.keys()) or None)"
    subprocess.run([sys.executable, "-c", code, folder, next((root / "data").rglob("*.png"))], check=True)


def test_compiled_steps_train_as_eager_ones_do(root, tmp_path, monkeypatch):
    modes, real = [], torch.compile
    monkeypatch.setattr(torch, "compile", lambda x, mode: modes.append(mode) or real(x, backend="eager"))
    options = {"backbone": None, "model": "bixt", "arch.depth": 1, "arch.embed_dim": 16, "adapt.fallback": False}
    eager, compiled = (train(root, tmp_path / str(x), **options | {"optim.compile": x}) for x in (False, True))
    assert compiled.scores["val"]["loss"] == pytest.approx(eager.scores["val"]["loss"], rel=1e-3)
    assert modes == ["reduce-overhead"]
