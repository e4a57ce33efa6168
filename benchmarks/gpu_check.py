"""All that needs a GPU, in under 9 minutes: its tests, the race-prone shapes many times over, and the timings.

    python benchmarks/gpu_check.py [--out FOLDER]

Each stage has a time limit, and a log in the folder. One that fails or runs out of time spares the others. Steps
within a stage run side by side. The timings compile while nothing else runs, and are then taken one after another.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu"
STAGES = [
    (180, {"tests": (*PYTEST, "-k", "not race", "-n", "6"), "race": (*PYTEST, "-k", "race", "-n", "4")}),
    (110, {"kernels": ("benchmarks/gpu.py", "scan", "bidirectional", "decayed", "one-sided", "bixt", "vit", "mamba")}),
    (230, {"compiled": ("benchmarks/gpu.py", "compiled-bixt", "compiled-deit")}),
]


def run(limit: float, steps: dict[str, tuple[str, ...]], out: Path) -> bool:
    began, running, passed = time.monotonic(), {}, True
    for name, arguments in steps.items():
        with open(out / f"{name}.log", "wb") as log:
            options = {"stdout": log, "stderr": log, "env": os.environ | {"FOVEAL_RACE_ROUNDS": "30"}}
            running[name] = subprocess.Popen([sys.executable, *arguments], cwd=ROOT, start_new_session=True, **options)
    for name, process in running.items():
        try:
            verdict = "failed" if process.wait(max(0, began + limit - time.monotonic())) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            verdict = "ran out of time"
        lines = (out / f"{name}.log").read_text(errors="replace").splitlines()
        verdict = "failed" if any("FAILED" in line for line in lines) else verdict
        print(f"{name} {verdict} after {time.monotonic() - began:.0f} s", *lines[-5:], sep="\n  ", flush=True)
        passed &= verdict == "passed"
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", metavar="FOLDER")
    (folder := parser.parse_args().out).mkdir(parents=True, exist_ok=True)
    sys.exit(sum(not run(*stage, folder) for stage in STAGES))
