"""The cache of a detector's features is bounded, and no state of it can stop a run or change a result."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from saved_folders import DATA, ROOT
from tiny_jobs import job

import foveal
from foveal.errors import ConfigError


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    return tmp_path / "cache"


def detector():
    return foveal.load(ROOT / "models" / "detect_bixt", device="cpu")


def evaluate(predictor=None):
    """The scores, and how many images the backbone read for them."""
    predictor, read = predictor or detector(), []
    with predictor.model.backbone.register_forward_hook(lambda _, __, features: read.extend(features)):
        return predictor.evaluate(DATA / "scenes", draws=1, quiet=True), len(read)


def entries(home):
    return sorted(path for path in home.rglob("*") if path.is_file())


def size_of(home):
    return sum(path.stat().st_size for path in entries(home))


def test_the_longest_unused_go_and_a_run_never_evicts_its_own(home, monkeypatch):
    wanted, count = evaluate()
    (folder,) = home.glob("*/features")
    own, size, others = entries(folder), size_of(folder), size_of(home) - size_of(folder)
    old = [path.rename(path.with_stem(path.stem[::-1])) for path in own]  # As if of another backbone.
    for age, path in enumerate(old):
        os.utime(path, (1000 + age, 1000 + age))
    (notes := folder.with_name("notes.txt")).touch()
    monkeypatch.setenv("FOVEAL_CACHE_GB", str((others + 1.7 * size) / 2**30))
    assert evaluate() == (wanted, count)
    kept = [path.exists() for path in old]
    assert (kept[0], kept[-1], kept) == (False, True, sorted(kept))
    assert all(path.exists() for path in (*own, notes))
    assert size_of(home) <= others + 1.7 * size

    shutil.rmtree(home)
    monkeypatch.setenv("FOVEAL_CACHE_GB", str((others + 0.6 * size) / 2**30))
    with pytest.warns(UserWarning, match="FOVEAL_CACHE_GB"):
        assert evaluate()[0] == wanted
    assert 0 < size_of(home) <= others + 0.6 * size
    monkeypatch.setenv("FOVEAL_CACHE_GB", "lots")
    with pytest.raises(ConfigError, match="FOVEAL_CACHE_GB"):
        evaluate()


def test_an_entry_that_is_used_becomes_the_newest(home):
    wanted = evaluate()[0]
    for path in entries(home):
        os.utime(path, (1000, 1000))
    assert evaluate() == (wanted, 0)
    assert all(path.stat().st_mtime > 1000 for path in entries(home))


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "swapped"])
def test_a_damaged_entry_is_made_again(home, damage):
    wanted = evaluate()[0]
    path, other, *_ = entries(*home.glob("*/features"))
    whole = path.read_bytes()
    forms = {"cut": whole[:-5], "empty": b"", "flipped": whole[:-1] + bytes([whole[-1] ^ 1])}
    path.write_bytes(forms.get(damage, other.read_bytes()))
    assert evaluate() == (wanted, 1)


@pytest.fixture(scope="module")
def with_a_cache(tmp_path_factory, no_charts):
    root = tmp_path_factory.mktemp("detect")
    options = job("detect", root) | {"epochs": 1}
    return options, foveal.train(out=root / "run", **options).scores


@pytest.mark.parametrize("trouble", ["full", "nearly full", "read-only"])
def test_a_run_needs_no_disk_nor_memory(with_a_cache, home, tmp_path, monkeypatch, trouble):
    (options, wanted), method = with_a_cache, "write_bytes" if trouble == "full" else "mkdir"
    usual = getattr(Path, method)

    def refuse(path, *given, **more):
        if not path.is_relative_to(home):
            return usual(path, *given, **more)
        if trouble == "full":
            path.touch()
        raise OSError(errno.ENOSPC if trouble == "full" else errno.EROFS, trouble)

    if trouble == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    else:
        monkeypatch.setattr(Path, method, refuse)
    with pytest.warns(UserWarning, match=trouble) as caught:
        run = foveal.train(out=tmp_path / "run", **options | {"input.cache_gb": 0})
    assert run.scores["test"]["ap50"] == pytest.approx(wanted["test"]["ap50"], abs=1e-3)
    assert sum(trouble in str(warning.message) for warning in caught) == 1
    assert not entries(home)


def test_runs_can_share_the_folder(home):
    with ThreadPoolExecutor(3) as pool:
        found = [scores for scores, _ in pool.map(evaluate, [detector() for _ in range(3)])]
    wanted, count = evaluate()
    assert (found, count) == ([wanted] * 3, 0)
    assert {path.suffix for path in entries(home)} == {".safetensors"}


def test_a_change_to_one_weight_starts_another_cache():
    predictor = detector()
    count = evaluate(predictor)[1]
    max(predictor.model.backbone.parameters(), key=torch.numel).data.view(-1)[1] += 1
    assert evaluate(predictor)[1] == count > 0
