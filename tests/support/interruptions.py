"""Ways to stop a run, or to watch it, part of the way through. No other file of the tests hooks into the loop."""

import os
import shutil
import signal
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import foveal
from foveal.engine.loop import Loop


def each_step(act):
    """A context that calls `act(step, optimizer)` before each update. Steps count from 1, also in a resumed run."""
    steps = count(1)

    def hook(optimizer, *_):
        if "share" in optimizer.param_groups[0]:  # The others fit a probe or a selector of tiles.
            act(next(steps), optimizer)

    return register_optimizer_step_pre_hook(hook)


def at_step(step, act):
    return each_step(lambda now, optimizer: now == step and act(optimizer))


def parameters_of(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def spoil(optimizer):
    parameters_of(optimizer)[0].data.fill_(torch.nan)


@contextmanager
def interrupted(steps, by=signal.SIGINT):
    """A signal arrives in the last of `steps` more steps, and must stop the run within."""
    with at_step(steps, lambda _: signal.raise_signal(by)), pytest.raises(KeyboardInterrupt, match="--resume") as stop:
        yield stop


def stopped(steps, *data, by=signal.SIGINT, **options):
    """Trains until it is interrupted, and returns what `train` raised."""
    with interrupted(steps, by) as stop:
        foveal.train(*data, **options)
    return stop.value


@contextmanager
def batches_seen():
    """A list that fills with this process's batches."""
    seen, step = [], Loop._step
    with mock.patch.object(Loop, "_step", lambda self, batch: seen.append(batch) or step(self, batch)):
        yield seen


class _Enough(BaseException):
    """Ends a run that has shown what was asked for."""


def first_batches(number, *data, **options):
    """What a run trains on first. It writes to a folder that is then removed."""

    def end(_):
        raise _Enough

    with TemporaryDirectory() as out, batches_seen() as batches, at_step(number, end), pytest.raises(_Enough):
        foveal.train(*data, out=out, **options)
    return batches


def prepare(*data, **options):
    """Reads the data and builds the model, and stops where the run first saves its state."""
    replace = os.replace

    def renaming(old, new):
        if Path(new).name == "resume.safetensors":
            raise _Enough
        replace(old, new)

    with TemporaryDirectory() as out, mock.patch("os.replace", renaming), suppress(_Enough):
        foveal.train(*data, out=out, **options)


@contextmanager
def calls_of(model):
    """A list that fills with the positional arguments of each call."""
    calls = []
    with model.register_forward_pre_hook(lambda _, given: calls.append(given)):
        yield calls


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
