import argparse
from fractions import Fraction

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import foveal
from foveal.cli import main
from foveal.errors import ConfigError, ModelError
from foveal.models import catalogue

KEYWORDS = {"cls": {"num_heads": 2, "stride": 4}, "conv": {"num_heads": 2}}


@pytest.fixture
def saved(golden, tmp_path):
    def save(case="cls", change=lambda weights: weights):
        torch.save(change(golden(f"{case}.weights")), tmp_path / "model.pth")
        return tmp_path / "model.pth"

    return save


@pytest.mark.parametrize("case", ["cls", "conv"])
@pytest.mark.parametrize(
    ("backend", "dtype"), [("reference", torch.float64), ("reference", torch.float32), ("cpu", torch.float32)]
)
def test_golden_logits_and_gradients(golden, saved, case, backend, dtype):
    model, vectors = foveal.import_checkpoint(saved(case), "bixt", **KEYWORDS[case]).to(dtype), golden(case)
    images = vectors["input.image"].to(dtype).clone().requires_grad_()
    with foveal.use_backend(backend):
        logits = model(images)
    found = logits, *torch.autograd.grad(logits, (images, model.trunk.latents), vectors["cotangent.logits"].to(dtype))
    expected = tuple(vectors[key] for key in ("output.logits", "grad.image", "grad.latents"))
    assert_close(found, expected, rtol=0, atol=1e-5, check_dtype=False)


def test_golden_trace(golden, saved):
    model = foveal.import_checkpoint(saved(), "bixt", **KEYWORDS["cls"])
    tokens = model.tokenizer(golden("cls")["input.image"])
    latents, features = model.trunk.blocks[0](model.trunk.latents.expand(2, -1, -1), tokens)
    found = {
        "tokens_in": tokens.features,
        "latents_0": latents,
        "tokens_0": features,
        "latents_out": model.trunk(tokens).summary,
    }
    assert_close(found, golden("cls.trace"), rtol=0, atol=1e-5, check_dtype=False)


def test_training_checkpoints_and_safetensors(golden, tmp_path):
    weights = golden("cls.weights")
    wrapped = {f"module._orig_mod.{key}": value for key, value in weights.items()}
    torch.save(
        {"state_dict": wrapped, "args": argparse.Namespace(lr=0.1), "optimizer": {"state": {}}}, tmp_path / "a.pth.tar"
    )
    save_file(weights, tmp_path / "a.safetensors")
    for name in ("a.pth.tar", "a.safetensors"):
        logits = foveal.import_checkpoint(tmp_path / name, "bixt", **KEYWORDS["cls"])(golden("cls")["input.image"])
        assert_close(logits, golden("cls")["output.logits"].float(), rtol=0, atol=1e-5)


def test_a_dense_backbone_without_its_last_layer_and_head(golden, saved):
    path = saved(
        "cls", lambda weights: {k: v for k, v in weights.items() if not k.startswith(("blocks.2", "head", "fc_"))}
    )
    model = foveal.import_checkpoint(path, "bixt", **KEYWORDS["cls"])
    first = model.trunk(model.tokenizer(golden("cls")["input.image"]), layers=[0]).layers[0]
    assert_close(first, golden("cls.trace")["tokens_0"].float(), rtol=0, atol=1e-5)
    assert [block.two_sided for block in model.trunk.blocks] == [True, True]


def test_a_papers_name_gives_what_the_shapes_do_not(golden, saved, monkeypatch):
    entry = catalogue.Entry("bixt", {"embed_dim": 16, "num_heads": 2, "stride": 4})
    monkeypatch.setitem(catalogue.MODELS, "bixt_golden", entry)

    def with_grid(side):
        return saved("cls", lambda weights: {**weights, "fourier_pos_encode.pos": torch.zeros(64, side, side)})

    logits = foveal.import_checkpoint(with_grid(56), "bixt_golden")(golden("cls")["input.image"])
    assert_close(logits, golden("cls")["output.logits"].float(), rtol=0, atol=1e-5)
    with pytest.warns(UserWarning, match="14 tokens a side"):
        foveal.import_checkpoint(with_grid(14), "bixt_golden")
    with pytest.raises(ConfigError, match="stride is 4 by the name bixt_golden, but 8 by the keywords"):
        foveal.import_checkpoint(saved(), "bixt_golden", stride=8)


@pytest.mark.parametrize(
    ("case", "name", "keywords", "message"),
    [
        ("cls", "bixt", {}, "num_heads or stride"),
        ("cls", "bixt", {"num_heads": 2}, "does not show stride"),
        ("conv", "bixt", {"num_heads": 2, "stride": 4}, "stride is 4 by the keywords, but 8"),
        ("cls", "bixt_ti_l64_p16", {}, "embed_dim is 192 by the name"),
        ("cls", "perceiver", {}, "No checkpoints"),
    ],
)
def test_nothing_is_guessed(saved, case, name, keywords, message):
    with pytest.raises(ConfigError, match=message):
        foveal.import_checkpoint(saved(case), name, **keywords)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {"state_dict": weights, "extra": Fraction(1, 2)}, r"pickled fractions\.Fraction"),
        (lambda weights: [1, 2], "no state dict"),
        (lambda weights: {"conv1.weight": torch.ones(1)}, "keys of a BiXT checkpoint"),
        (lambda weights: {k: v for k, v in weights.items() if k != "fc_norm.bias"}, r"fc_norm\.bias is missing"),
    ],
)
def test_other_files_are_refused(saved, change, message):
    with pytest.raises(ModelError, match=message):
        foveal.import_checkpoint(saved("cls", change), "bixt", **KEYWORDS["cls"])


def test_the_import_command(golden, saved, tmp_path, capsys):
    (tmp_path / "names.txt").write_text("\r\n".join("abcdéfg") + "\r\n", encoding="utf-16")
    command = ["import", str(saved()), "bixt", "--num-heads", "2", "--stride", "4", "--out", str(tmp_path / "m")]
    assert main([*command, "--classes", str(tmp_path / "names.txt"), "--image-size", "32"]) == 0
    predictor = foveal.load(tmp_path / "m", device="cpu")
    assert predictor.classes == list("abcdéfg")
    assert_close(
        predictor.model(golden("cls")["input.image"]), golden("cls")["output.logits"].float(), rtol=0, atol=1e-5
    )
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err
    (tmp_path / "model.pth").write_bytes((tmp_path / "model.pth").read_bytes()[:500])
    assert main(command) == 2
    assert "damaged" in capsys.readouterr().err
