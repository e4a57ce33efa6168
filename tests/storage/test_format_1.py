"""Folders that were saved once, and must open in every release."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from saved_folders import CASES, DATA, ROOT, answers

import foveal


def expected(name):
    return json.loads((ROOT / "expected" / f"{name}.json").read_bytes())


def assert_same(found, wanted, key=None):
    """Up to the rounding of another processor, which may also tip a pixel at the edge of a class."""
    if isinstance(wanted, dict):
        for own in wanted:
            assert_same(found[own], wanted[own], own)
    elif isinstance(wanted, list):
        for pair in zip(found, wanted, strict=True):
            assert_same(*pair)
    elif key == "mask":
        assert sum(a != b for a, b in zip(found, wanted, strict=True)) <= len(wanted) // 100
    elif key == "image":
        np.testing.assert_allclose(*(list(bytes.fromhex(pixels)) for pixels in (found, wanted)), atol=1)
    else:
        assert found == (pytest.approx(wanted, rel=2e-4, abs=2e-4) if isinstance(wanted, float) else wanted)


@pytest.mark.parametrize("name", CASES)
def test_a_folder_gives_its_stored_answers_and_knows_its_data(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    case, wanted = CASES[name], expected(name)
    predictor = foveal.load(ROOT / "models" / name, **case.options)
    assert_same(answers(name, predictor), wanted["answers"])
    if case.data:
        assert_same(predictor.evaluate(DATA / case.data, quiet=True), wanted["scores"])
        assert predictor.evaluate(DATA / case.data, split="all", quiet=True)["seen_in_training"] == wanted["trained_on"]


def test_an_unfinished_run_opens_and_resumes(tmp_path):
    out = shutil.copytree(ROOT / "models" / "unfinished", tmp_path / "run")
    before = (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()
    with pytest.warns(UserWarning, match="has not finished"):
        assert foveal.load(out).classes == ["blue", "red"]
    run = foveal.train(DATA / "photos", out=out, resume=True, quiet=True)
    rows = list(map(json.loads, (out / "metrics.jsonl").read_text(encoding="utf-8").splitlines()))
    assert rows[: len(before)] == list(map(json.loads, before))
    assert [row["step"] for row in rows] == [2, 4, 6, 8]
    assert run.scores["test"]["accuracy"] == 1


@pytest.mark.parametrize("mmap", [False, True])
def test_a_saved_memory_gives_its_stored_answers(mmap):
    tree, folder = foveal.nn.TreeCrossAttention(8, 2, branching=2), ROOT / "models" / "memory"
    tree.load_state_dict(load_file(folder / "layer.safetensors"))
    memory = foveal.nn.TreeMemory.load(folder / "memory.safetensors", mmap=mmap)
    with torch.no_grad():
        found = tree(load_file(DATA / "tensors.safetensors")["asked"], memory)
    assert_same(found.tolist(), expected("memory")["answers"])
