"""A binary that is missing, damaged or stale is never run."""

import shutil
import sys
import threading
import warnings
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import pytest
import torch

import foveal
from foveal.ops import backend, binary, native

linux = pytest.mark.skipif(sys.platform != "linux", reason="the file is not ELF")


@pytest.fixture
def problem_with(tmp_path, monkeypatch):
    def load(change):
        path = tmp_path / f"_native{EXTENSION_SUFFIXES[0]}"
        path.write_bytes(change(Path(native.kernels.__file__).read_bytes()))
        monkeypatch.setenv("FOVEAL_BINARY", str(path))
        kernels, problem = binary.load()
        assert kernels is None
        assert str(path) in problem
        return problem

    return load


@linux
@pytest.mark.parametrize("size", [4, 19, 63, 200, 4096, 100_000, -20_000])
def test_a_short_binary(problem_with, size):
    assert "cut short" in problem_with(lambda content: content[:size])


@linux
def test_a_binary_for_another_processor(problem_with):
    assert "another kind of processor" in problem_with(lambda content: content[:18] + b"\xf3\0" + content[20:])


@pytest.mark.parametrize("content", [b"", bytes(100_000), b"version https://git-lfs.github.com/spec/v1\n"], ids=len)
def test_a_file_that_is_no_binary(problem_with, content):
    assert "Install foveal again" in problem_with(lambda _: content)


def test_a_missing_binary(monkeypatch, tmp_path):
    monkeypatch.setenv("FOVEAL_BINARY", str(tmp_path / f"_native{EXTENSION_SUFFIXES[0]}"))
    assert "No such file" in binary.load()[1]
    monkeypatch.setenv("FOVEAL_BINARY", str(tmp_path))
    assert "not an extension module" in binary.load()[1]
    monkeypatch.delenv("FOVEAL_BINARY")
    monkeypatch.setattr(binary, "_NAME", "foveal._absent")
    assert "not built" in binary.load()[1]


def test_a_binary_of_another_version(monkeypatch):
    monkeypatch.setattr(binary, "INTERFACE", binary.INTERFACE + 1)
    assert "another version" in binary.load()[1]


def test_a_binary_of_other_sources(monkeypatch, tmp_path):
    sources = shutil.copytree(Path(__file__).parents[2] / "csrc", tmp_path / "csrc")
    monkeypatch.setattr(binary, "_SOURCES", sources)
    assert binary.load()[1] is None
    (sources / "scan.cpp").write_bytes(b"// Changed.\n")
    assert "csrc/scan.cpp has changed" in binary.load()[1]


@pytest.mark.parametrize("compiled", [False, True])
def test_without_kernels_the_reference_runs_after_one_warning(monkeypatch, compiled):
    layers = foveal.nn.DefocusMamba(16), foveal.nn.DefocusAttention(16, 2), foveal.nn.TreeCrossAttention(16, 2)
    x, exchange = torch.randn(1, 20, 16), foveal.ops.bidirectional_attention

    def run(exchange):
        return exchange(*[x[None]] * 4), layers[0](x), layers[1](x), layers[2](x, x)

    wanted = run(exchange)
    monkeypatch.setattr(native, "kernels", None)
    monkeypatch.setattr(native, "LOAD_ERROR", "It is cut short.")
    monkeypatch.setattr(backend, "_warn_once", threading.Lock())
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", RuntimeWarning)
        with foveal.use_backend("reference"):
            run(exchange)
        assert not said
        exchange = torch.compile(exchange, fullgraph=True, backend="eager") if compiled else exchange
        for _ in range(2):
            torch.testing.assert_close(run(exchange), wanted, rtol=1e-4, atol=1e-4)
    assert [str(each.message)[:16] for each in said if each.category is RuntimeWarning] == ["It is cut short."]
    facts = foveal.info()
    assert facts["kernels"] is None
    assert facts["warning"].startswith("It is cut short.")
