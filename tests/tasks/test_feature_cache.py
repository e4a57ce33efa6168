"""The cache of a detector's features is bounded, and no state of it can stop a run or change a result."""

import copy
import errno
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from saved_folders import DATA, ROOT

import foveal
from foveal.data.layouts.boxes import read_boxes
from foveal.errors import ConfigError
from foveal.runs.finding.cache import FeatureCache
from foveal.runs.finding.sights import ExampleFeatures


@pytest.fixture(scope="module")
def predictor():
    return foveal.load(ROOT / "models" / "detect_bixt", device="cpu")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    return tmp_path


def add(cache, values):
    """The cells of plain images, by name."""
    names = cache.add([torch.full((16, 16, 3), value, dtype=torch.uint8) for value in values], [0] * len(values))
    return {name: cache.get(name) for name in names}


def on_disk(home):
    return {path.name.partition(".")[0]: path for path in home.rglob("*") if path.is_file()}


def test_the_longest_unused_go_and_a_run_never_evicts_its_own(predictor, home, monkeypatch):
    old = list(add(FeatureCache(predictor.model.backbone), range(4)))
    for age, name in enumerate(old):
        os.utime(on_disk(home)[name], (1000 + age, 1000 + age))
    monkeypatch.setenv("FOVEAL_CACHE_GB", str(4.5 * on_disk(home)[old[0]].stat().st_size / 2**30))
    (home / "cells" / "notes.txt").write_text("The user's own.")
    cache = FeatureCache(predictor.model.backbone, 0)
    new = list(add(cache, [0, 10, 11]))
    assert on_disk(home).keys() == {*new, old[3], "notes"}
    with pytest.warns(UserWarning, match="FOVEAL_CACHE_GB"):
        assert all(cells is not None for cells in add(cache, [12, 13, 14]).values())
    assert len(on_disk(home)) == 5
    assert set(new) < on_disk(home).keys()
    monkeypatch.setenv("FOVEAL_CACHE_GB", "lots")
    with pytest.raises(ConfigError, match="FOVEAL_CACHE_GB"):
        FeatureCache(predictor.model.backbone)


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "swapped"])
def test_a_damaged_entry_is_made_again(predictor, home, damage):
    wanted = add(FeatureCache(predictor.model.backbone), [0, 200])
    path, other = (on_disk(home)[name] for name in wanted)
    whole = path.read_bytes()
    forms = {"cut": whole[:-5], "empty": b"", "flipped": whole[:-1] + bytes([whole[-1] ^ 1])}
    path.write_bytes(forms.get(damage, other.read_bytes()))
    cache = FeatureCache(predictor.model.backbone)
    torch.testing.assert_close(add(cache, [0, 200]), wanted)
    assert cache.encoded == 1


@pytest.mark.parametrize("trouble", ["full", "nearly full", "read-only"])
def test_scores_need_no_disk_nor_memory(predictor, home, monkeypatch, trouble):
    wanted = predictor.evaluate(DATA / "scenes", draws=1, quiet=True)
    shutil.rmtree(home / "cells")

    def refuse(path, *_, **__):
        if trouble == "full":
            path.touch()
        raise OSError(errno.ENOSPC if trouble == "full" else errno.EROFS, trouble)

    if trouble == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**20))
    else:
        monkeypatch.setattr(Path, "write_bytes" if trouble == "full" else "mkdir", refuse)
    monkeypatch.setattr("foveal.runs.finding.evaluation.FeatureCache", lambda eye: FeatureCache(eye, 0))
    with pytest.warns(UserWarning, match=trouble) as caught:
        assert predictor.evaluate(DATA / "scenes", draws=1, quiet=True) == wanted
    assert len(caught) == 1
    assert not on_disk(home)


def test_runs_can_share_the_folder(predictor, home):
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: add(FeatureCache(predictor.model.backbone, 0), range(20)), range(3)))
    cache = FeatureCache(predictor.model.backbone)
    for own in found:
        torch.testing.assert_close(add(cache, range(20)), own)
    assert (cache.encoded, len(list(home.rglob("*.*")))) == (0, 20)


def test_a_change_to_one_weight_starts_another_cache(predictor):
    eye = copy.deepcopy(predictor.model.backbone)
    add(FeatureCache(eye), [0])
    max(eye.parameters(), key=torch.numel).data.view(-1)[1] += 1
    add(cache := FeatureCache(eye), [0])
    assert cache.encoded == 1


def test_a_spawned_worker_gets_the_same_pixels(predictor):
    sights, scene = ExampleFeatures(predictor.model, 0, None), read_boxes(DATA / "scenes").splits["train"][0]
    (view,) = sights.views(scene)
    assert torch.equal(pickle.loads(pickle.dumps(sights)).target(scene, view), sights.target(scene, view))
