"""Several gloo processes on loopback, and how their run is compared with that of one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import assert_near
from run_folders import history, weights

SCRIPT = Path(__file__).with_name("launched.py")
SIZE = int(os.environ.get("FOVEAL_TEST_PROCESSES", 2))
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={SIZE}"
# With SGD, since Adam and Muon blow up the rounding in gradients that should be zero. Batches of 7 divide unevenly.
COMPARABLE = {"batch_size": 7, "lr": 0.03, "optim.name": "sgd"}


def launch(*words):
    command = [sys.executable, *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, capture_output=True, text=True, timeout=900, env=environment)
    assert done.returncode == 0, done.stderr[-6000:]
    return done


def train_together(root, jobs):
    """Each process's results by job, from one launch: starting costs more than any job. Runs go to root/process0."""
    (root / "jobs.json").write_text(json.dumps(jobs, default=str))
    launch(*TORCHRUN, SCRIPT, root / "jobs.json")
    return [json.loads((root / f"results{rank}.json").read_text()) for rank in range(SIZE)]


def assert_same_run(found, wanted, *, same_weights=True, refitted=False):
    for ours, theirs in zip(history(found), history(wanted), strict=True):
        assert ours | {"seconds": 0} == pytest.approx(theirs | {"seconds": 0}, rel=1e-3, abs=1e-4)
    if same_weights:
        ours, theirs = weights(found), weights(wanted)
        assert ours.keys() == theirs.keys()
        for key in ours:
            solved = key == "calibration" or (refitted and key.startswith("head."))  # Solvers magnify rounding.
            assert_near(ours[key], theirs[key], 5e-3 if solved else 1e-4)
