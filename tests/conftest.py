import os
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from run_folders import without_charts
from safetensors.torch import load_file

import foveal
from foveal.ops import native

TRAINED = {"adapt.fallback": False}  # A run of a moment would save its baseline, and leave the model untested.
# Small enough that an epoch takes a moment.
TINY = {"arch": {"embed_dim": 16, "depth": 2, "num_heads": 2, "num_latents": 4}, "batch_size": 8, "device": "cpu"}
TINY |= TRAINED

fake_gpu = pytest.mark.skipif(torch.__version__ < "2.14", reason="older torch asks for a driver")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["avx512", "avx2", "baseline"])
def isa(request, monkeypatch):
    """Runs a test on the kernels of each instruction set."""
    assert native.kernels, native.LOAD_ERROR
    if request.param not in native.INSTRUCTION_SETS:
        pytest.skip(f"this processor lacks {request.param}")
    monkeypatch.setenv("FOVEAL_ISA", request.param)
    with foveal.use_backend("cpu"):
        yield request.param


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def golden_cases(name):
    """The result, called with "attn.weights", gives the tensors under that prefix."""
    tensors = load_file(Path(__file__).parent / "golden" / f"{name}.safetensors")
    return lambda prefix: {k.removeprefix(f"{prefix}."): v for k, v in tensors.items() if k.startswith(f"{prefix}.")}


@pytest.fixture(scope="session")
def golden():
    return golden_cases("bixt")


@pytest.fixture(scope="session")
def defocus_golden():
    return golden_cases("defocus")


def assert_near(found, wanted, tolerance=1e-4):
    """On the scale of the largest value, or of 1."""
    scale = max(1.0, float(wanted.detach().abs().max())) if wanted.numel() else 1.0
    torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=tolerance * scale)


def write_stripes(root, counts, seed=0):
    """Noisy 16×16 images. The first class has horizontal stripes, the second vertical ones, and the third none."""
    random = np.random.default_rng(seed)
    stripes = np.tile((np.arange(16) // 2 % 2 * 120)[:, None], (1, 16))
    for pattern, (label, count) in zip((stripes, stripes.T, 60), counts.items(), strict=False):
        (root / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = pattern + random.integers(0, 130, (16, 16))
            Image.fromarray(pixels.astype(np.uint8)).save(root / label / f"{seed}-{index}.png")
    return root


@pytest.fixture(scope="session")
def stripes(tmp_path_factory):
    root = tmp_path_factory.mktemp("data") / "stripes"
    write_stripes(root / "train", {"across": 25, "down": 25})
    write_stripes(root / "test", {"across": 10, "down": 10}, seed=1)
    return root


@pytest.fixture(scope="session")
def run(stripes, tmp_path_factory):
    return foveal.train(stripes, out=tmp_path_factory.mktemp("runs") / "a", epochs=6, quiet=True, **TINY)


def randomised(model):
    """A new model's head is zero, which would hide every difference behind it."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _cold_cache(_own_cache):
    """So that no test depends on those before it. The session's folder is left to fixtures of wider scope."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FOVEAL_CACHE", os.path.join(os.environ["FOVEAL_CACHE"], uuid.uuid4().hex))
        yield


@pytest.fixture(scope="module")
def no_charts():
    with without_charts():
        yield


@pytest.fixture(scope="session")
def owl(tmp_path_factory):
    """The folder of a tiny OWL-ViT."""
    from tiny_scenes import tiny_owl  # transformers is slow to import.

    tiny_owl(folder := tmp_path_factory.mktemp("owl"))
    return folder


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """A tiny OWL-ViT and a tiny SigLIP."""
    from tiny_scenes import tiny_pair

    return tiny_pair(tmp_path_factory.mktemp("pair"))


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    from tiny_scenes import write_scenes

    return write_scenes(tmp_path_factory.mktemp("data") / "rectangles")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    """The folder of a tiny BERT."""
    from tiny_captions import write_encoder

    return write_encoder(tmp_path_factory.mktemp("encoder"), 0)


@pytest.fixture(scope="session")
def squares(tmp_path_factory):
    from tiny_captions import write_squares

    return write_squares(tmp_path_factory.mktemp("squares"))


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """The settings of a linear probe on a tiny backbone."""
    from tiny_vits import from_transformers

    torch.manual_seed(0)
    from_transformers("Dinov2").save_pretrained(folder := tmp_path_factory.mktemp("backbone"))
    return {"model": "linear", "backbone": folder, "image_size": 16, "device": "cpu", "quiet": True}
