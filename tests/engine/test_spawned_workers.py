"""Workers are spawned on macOS and Windows, so they get their batches by pickle and nothing by inheritance."""

import multiprocessing
import pickle
import sys
from types import ModuleType

import pytest
import torch
from interruptions import first_batches
from tiny_jobs import job
from torch.utils.data import DataLoader

IN_A_WORKER = {"input.workers": 1, "input.cache_gb": 0}
SETTINGS = {
    "classify": IN_A_WORKER | {"augment.offset_crop": True, "input.fit": "crop", "input.cache_gb": 1},
    "segment": IN_A_WORKER,
    "shards": IN_A_WORKER,
    "match": IN_A_WORKER,
    "detect": IN_A_WORKER | {"backbone": "bixt"},
    "complete": {},
}


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


@pytest.mark.parametrize("name", SETTINGS)
def test_batches_are_the_same_after_pickling(name, tmp_path, monkeypatch):
    """A spawned worker takes seconds to start, so only the test below has one."""
    options, copied, begin = job(name, tmp_path) | SETTINGS[name], [], DataLoader.__init__
    wanted = first_batches(2, **options)

    def pickling(self, dataset, *given, **more):
        copied.append(pickle.loads(pickle.dumps(dataset)))
        begin(self, copied[-1], *given, **more)

    monkeypatch.setattr(DataLoader, "__init__", pickling)
    torch.testing.assert_close(first_batches(2, **options), wanted)
    assert copied


def test_a_spawned_worker_makes_the_same_batches_and_leaves_the_main_script_alone(tmp_path, monkeypatch, spawning):
    options = job("classify", tmp_path) | IN_A_WORKER
    (tmp_path / "script.py").write_text("raise SystemExit('run again')", encoding="utf-8")
    script = ModuleType("__main__")
    script.__file__ = str(tmp_path / "script.py")
    monkeypatch.setitem(sys.modules, "__main__", script)
    torch.testing.assert_close(first_batches(2, **options), first_batches(2, **options | {"input.workers": 0}))
    assert sys.modules["__main__"] is script
