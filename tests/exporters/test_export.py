import json
import math
import re
import shutil
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from conftest import assert_near
from image_models import MODELS, adapted, model_named
from other_models import THOROUGH
from PIL import Image
from tiny_jobs import job
from tiny_vits import from_transformers
from torch import nn

import foveal
from foveal.cli import main
from foveal.data.modalities import Modality
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.engine.predictor import Predictor
from foveal.errors import ConfigError, ModelError
from foveal.exporters import images
from foveal.exporters.checking import convert, difference, native
from foveal.exporters.export import graphs_of, write
from foveal.exporters.formats import listed
from foveal.exporters.graph import Graph
from foveal.exporters.tracing import trace
from foveal.ops.exported import is_exporting
from foveal.tasks.base import Task

ROOT = Path(__file__).parents[2]
# The larger is past the lengths at which the ops start to work in chunks and tiles, or change their method.
SIZES = (1, 3, 9, 12), (2, 3, 70, 65)


@pytest.fixture(scope="module")
def recipe():
    """The functions that the docs give for predicting without foveal."""
    names = {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs" / "export.md").read_text("utf-8"), re.DOTALL)[1], names)
    return names


def photo(path, height=30, width=41):
    smooth = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)).resize((width, height))
    smooth.save(path)
    return path


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(3))

    def forward(self, x):
        return self.function(x * self.weight)


def graph_of(function):
    sizes = {"inputs": {"x": torch.randn(2, 3)}, "checks": {"x": torch.randn(5, 3)}}
    return Graph(module=Function(function), **sizes, axes={"x": {0: "batch"}}, outputs=("y",))


@pytest.fixture
def trivial(monkeypatch):
    """For tests of where the files go."""
    monkeypatch.setattr(images, "graphs", lambda *_: {"": graph_of(torch.sin)})


def test_an_adapter_as_onnx_predicts_what_foveal_does(tmp_path, recipe, capfd):
    from_transformers("Dinov2").save_pretrained(tmp_path / "vit")
    model = foveal.add_prompts(tmp_path / "vit", num_prompts=2, num_classes=3, trained_patches=9, head_norm=True)
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.1)
    image = photo(tmp_path / "photo.png")
    folder = foveal.save(model, tmp_path / "model", classes=["a", "b", "é"], image_size=16)
    moved = (tmp_path / "vit").rename(tmp_path / "moved")
    capfd.readouterr()
    assert main(["export", str(folder), "--backbone", str(moved)]) == 0
    out, err = capfd.readouterr()
    assert re.fullmatch(r"Wrote .*model.onnx \(0.\d MB\) and model.onnx.json. Relative error: \d.\de-0[5-9]\n", out)
    assert err.count("\n") == 1

    (wanted,) = foveal.load(folder, device="cpu", backbone=moved).predict(image)
    assert recipe["predict"](folder / "model.onnx", image) == (
        wanted["label"],
        pytest.approx(wanted["score"], abs=1e-4),
    )
    facts, proto = json.loads((folder / "model.onnx.json").read_bytes()), onnx.load(folder / "model.onnx")
    assert [x["shape"] for x in (*facts["inputs"], *facts["outputs"])] == [
        ["batch", 3, "height", "width"],
        ["batch", 3],
    ]
    assert [x.dim_param for x in proto.graph.input[0].type.tensor_type.shape.dim] == ["batch", "", "height", "width"]
    onnx.checker.check_model(proto)
    assert str(ROOT).encode() not in (folder / "model.onnx").read_bytes()


def test_a_segmenter_as_onnx_gives_foveals_mask(tmp_path, recipe):
    model, image = model_named("mamba_pyramid").eval(), photo(tmp_path / "photo.png", 70, 100)
    with torch.no_grad():  # So that no class wins everywhere.
        model.head.fc.bias -= model(torch.randn(4, 3, 48, 48)).mean((0, 2, 3))
    predictor = foveal.load(foveal.save(model, tmp_path / "model", image_size=48), device="cpu")
    (file,) = foveal.export(predictor)
    wanted = predictor.predict(image)[0]["mask"]
    assert len(np.unique(wanted)) > 1
    assert (recipe["predict"](file.path, image) == wanted).mean() > 0.98
    assert json.loads(file.description.read_bytes())["outputs"][0]["shape"] == ["batch", 3, "height", "width"]

    assert [node.op_type for node in onnx.load(file.path).graph.node].count("Scan") == 1
    session = onnxruntime.InferenceSession(file.path)
    for pixels in map(torch.randn, SIZES):
        assert_near(torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0]), predictor.model(pixels))


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
def test_the_docs_fit_an_image_as_foveal_does(fit, recipe, tmp_path):
    frame, image = Preprocessing(20, 16, fit, (0.5,) * 3, (0.5,) * 3), Image.open(photo(tmp_path / "photo.png"))
    assert recipe["fitted"](image, vars(frame))[0] == frame.resize(image)


@pytest.mark.parametrize("name", MODELS if THOROUGH else ["bixt", "retnet", "vit_dense"])
@torch.no_grad()
def test_no_size_is_built_in(name):
    """Mamba is in the segmenter above. Writing a file is slow, so by default only the one with a scan is written."""
    if "dense" in name and torch.__version__ < "2.14":
        pytest.skip("this torch cannot export a dense backbone")
    model = model_named(name)
    graph = next(iter(graphs_of(model).values()))
    run = convert(graph, "pt2").run if THOROUGH or name == "retnet" else None
    program = None if run else trace(graph).module()
    assert model.training
    for inputs in ({"pixels": torch.randn(size)} for size in SIZES):
        found = run(inputs) if run else listed(program(inputs["pixels"]))
        for x, wanted in zip(found, native(graph, inputs), strict=True):
            assert_near(x, wanted)


def test_a_matchers_two_files_give_its_scores(tmp_path, no_charts):
    options = job("match", tmp_path) | {"epochs": 1, "model": "transformer", "arch": {"embed_dim": 16, "depth": 1}}
    predictor = foveal.load(foveal.train(out=tmp_path / "run", **options), device="cpu")
    files = foveal.export(predictor, out=tmp_path / "pair.pt2")
    assert [file.path.name for file in files] == ["pair.image.pt2", "pair.text.pt2"]

    see, read = (torch.export.load(file.path).module() for file in files)
    texts, image = ["red", "a red square"], np.random.default_rng(0).integers(0, 256, (16, 16), np.uint8)
    frame = json.loads(files[0].description.read_bytes())["preprocessing"]
    pixels = torch.tensor((image / 255 - frame["mean"]) / frame["std"]).float()[None, None]
    tokens = transformers.AutoTokenizer.from_pretrained(options["text_encoder"])(
        texts, padding=True, return_tensors="pt"
    )
    wanted = {guess["label"]: guess["score"] for guess in predictor.predict(image, texts=texts)[0]["top"]}
    found = see(pixels) @ read(tokens["input_ids"], tokens["attention_mask"]).T
    assert_near(found[0], torch.tensor([wanted[text] for text in texts]))
    with zipfile.ZipFile(files[0].path) as archive:
        assert not any(str(ROOT).encode() in archive.read(name) for name in archive.namelist())


def test_a_module_in_another_type_is_copied():
    model = adapted("linear").bfloat16()
    assert {x.dtype for x in graphs_of(torch.compile(model, backend="eager"))[""].module.parameters()} == {
        torch.float32
    }
    assert model.head.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "function",
    [lambda x: x + 0.01 * is_exporting(), lambda x: x * math.nan, lambda x: x[:, : 2 + is_exporting()]],
    ids=["values", "nan", "shape"],
)
def test_a_file_that_disagrees_is_not_written(function, tmp_path):
    with pytest.raises(ModelError, match=r"the output y differs .* on x \(5, 3\)"):
        write({"good": graph_of(torch.sin), "bad": graph_of(function)}, tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


def test_an_output_may_have_an_operators_name():
    graph = replace(graph_of(lambda x: x.sin().cos()), outputs=("sin",))
    assert convert(graph, "onnx").error < 1e-6


def test_a_share_of_rows_may_differ():
    wanted, found = torch.zeros(1000, 2), torch.zeros(1000, 2)
    found[0] = 1
    assert (difference(found, wanted), difference(found, wanted, 0.999)) == (1, 0)
    found[1, 0] = 0.5
    assert difference(found, wanted, 0.999) == difference(found[:, 0], wanted[:, 0], 0.999) == 0.5


def test_only_standard_operators_pass():
    with torch.library._scoped_library("elsewhere", "DEF") as library:
        library.define("copy(Tensor x) -> Tensor")
        library.impl("copy", torch.clone, "CompositeExplicitAutograd")
        with pytest.raises(ModelError, match=r"elsewhere.copy"):
            convert(graph_of(torch.ops.elsewhere.copy), "pt2")


def test_a_model_that_cannot_be_traced_is_a_clear_error():
    with pytest.raises(ModelError, match=r"Cannot export this model as pt2 \(.*Nothing was written"):
        convert(graph_of(lambda x: x.view(len(x), 3)), "pt2")


def test_files_are_replaced_only_when_asked(run, trivial, tmp_path):
    (tmp_path / "mine.pt2.json").write_text("mine")
    with pytest.raises(ModelError, match=r"mine.pt2.json exists already, and is not an export"):
        foveal.export(run, out=tmp_path / "mine.pt2", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
    foveal.export(run, format="pt2", out=tmp_path)
    with pytest.raises(ModelError, match=r"model.pt2 exists already.*--overwrite"):
        foveal.export(run, format="pt2", out=tmp_path)
    (file,) = foveal.export(run, out=tmp_path / "model.pt2", overwrite=True)
    assert json.loads(file.description.read_bytes())["format"] == "pt2"


def test_links_in_a_folder_do_not_steer_the_files(run, trivial, tmp_path):
    folder, mine = shutil.copytree(run.folder, tmp_path / "model"), tmp_path / "mine"
    try:
        for name in ("model.pt2", "model.pt2.json", ".model.pt2.partial"):
            (folder / name).symlink_to(mine)
    except OSError:
        pytest.skip("this account may make no links")
    with pytest.raises(ModelError, match="exists already"):
        foveal.export(folder, format="pt2")
    (file,) = foveal.export(folder, format="pt2", overwrite=True)
    assert (file.path, file.path.is_symlink(), mine.exists()) == (folder / "model.pt2", False, False)


def test_the_docs_decode_a_jpeg_as_foveal_does(run, stripes, recipe, tmp_path, monkeypatch):
    Image.open(next(stripes.glob("test/down/*"))).resize((200, 180)).save(image := tmp_path / "large.jpg")
    predictor = foveal.load(run)
    facts = json.loads((run.folder / "config.json").read_bytes())
    (tmp_path / "model.json").write_text(json.dumps(facts))

    class Session:
        def __init__(self, _):
            self.run = lambda _, given: [predictor.model(torch.from_numpy(given["pixels"])).detach().numpy()]

    monkeypatch.setattr("onnxruntime.InferenceSession", Session)
    (wanted,) = predictor.predict(image)
    assert recipe["predict"](tmp_path / "model", image) == (wanted["label"], pytest.approx(wanted["score"], abs=2e-6))


def test_the_hubs_cache_is_left_alone(run, trivial, tmp_path, monkeypatch):
    cached = shutil.copytree(run.folder, tmp_path / "models--owner--model" / "snapshots" / "abc")
    monkeypatch.chdir(tmp_path)
    assert foveal.export(cached, format="pt2")[0].path.resolve() == tmp_path.resolve() / "model.pt2"
    assert not list(cached.glob("*.pt2*"))


def test_onnx_names_what_it_lacks(run, tmp_path, monkeypatch):
    monkeypatch.setattr("foveal.exporters.formats.LARGEST_ONNX", 100)
    with pytest.raises(ModelError, match=r"holds 2 GB. Use --format pt2"):
        foveal.export(run, out=tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(ConfigError, match=r"needs onnxruntime. Run `pip install"):
        foveal.export(run, out=tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format", "tflite"], "onnx or pt2"),
        (["--out", "model.safetensors", "--overwrite"], "must end in .onnx or .pt2"),
        (["--format", "pt2", "--out", "model.onnx"], "must end in .pt2"),
        (["--device", "cuda"], "Leave out --device"),
        (["--series.id", "id"], "--series.id does not apply"),
    ],
)
def test_mistaken_flags(flags, message, run, capsys):
    assert main(["export", str(run.folder), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out": 3}, "out must be"),
        ({"overwrite": "no"}, "overwrite must be"),
        ({"image_size": 32}, "is open already"),
        ({"length": 8}, "length is for a tree"),
        (None, "not a Linear"),
    ],
)
def test_mistaken_arguments(options, message):
    with pytest.raises(ConfigError, match=message):
        foveal.export(model_named("linear") if options else nn.Linear(1, 1), **options or {})


def test_a_task_and_a_modality_of_ones_own_export_or_say_why_not(tmp_path):
    class Vectors(Modality):
        name = "vectors"

    class Rating(Task):
        name = "rate"

    task = Rating(nn.Linear(4, 1), Vectors(Preprocessing(1, 4, "pad", (0,), (1,)), None), ["stars"])
    task.origin = tmp_path / "run"
    with pytest.raises(ConfigError, match="Give the modality an `example`"):
        foveal.export(Predictor(task), out=tmp_path / "a.pt2")
    Vectors.example = lambda *_: torch.rand(1, 4)
    (file,) = foveal.export(Predictor(task), out=tmp_path / "a.pt2")
    facts, inputs = json.loads(file.description.read_bytes()), torch.rand(5, 4)
    assert (facts["task"], facts["kind"], facts["classes"]) == ("rate", "vectors", ["stars"])
    assert "softmax" not in facts["outputs"][0]["note"]
    assert_near(torch.export.load(file.path).module()(inputs), task.model(inputs))
    Rating.exporter = lambda *_: {"own": graph_of(torch.sin)}
    assert foveal.export(Predictor(task), out=tmp_path / "b.pt2")[0].path.name == "b.own.pt2"
