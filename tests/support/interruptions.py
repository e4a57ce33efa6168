"""Ways to stop a run, or to watch it, part of the way through."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from foveal.engine.loop import Loop


def left_by_kills(out, work):
    """Copies of `out` as it stands around each rename of `work`."""
    copies, replace = [], os.replace

    def copy():
        # Closing a copy's source would release the lock.
        copies.append(shutil.copytree(out, out.with_name(f"kill{len(copies)}"), ignore=lambda *_: [".lock"]))

    def renaming(old, new):
        if Path(new).parent == out:
            copy()
        replace(old, new)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", renaming)
        work()
    return copies


def stop_after(monkeypatch, step, number=signal.SIGINT):
    original = Loop._step

    def stepping(self, batch):
        if self.progress.step + 1 == step:
            signal.raise_signal(number)
        return original(self, batch)

    monkeypatch.setattr(Loop, "_step", stepping)
