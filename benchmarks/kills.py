"""Kill training with SIGKILL, resume it, and compare the folder with that of an unbroken run. Linux only.

    python benchmarks/kills.py                        # a tiny run of every task, from the tests
    python benchmarks/kills.py --only detect regress
    python benchmarks/kills.py --job '{"data": "photos", "model": "bixt", "epochs": 2}'

Each run is killed in the middle of every write, before and after every rename and removal, and at random moments. It
overwrites an earlier model, and after each kill the folder must open as that model or as the new one.
"""

import argparse
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from common import start, table

import foveal

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
from run_folders import outcome
from tiny_jobs import JOBS, job


def watch(out: Path, at_each: Callable[[], None]) -> None:
    """Calls `at_each` at every moment that leaves something else in `out`."""
    fsync = os.fsync

    def half_written(descriptor: int) -> None:
        path = Path(os.readlink(f"/proc/self/fd/{descriptor}"))
        if path.parent == out and (content := path.read_bytes()):
            os.truncate(path, len(content) // 2)
            at_each()
            path.write_bytes(content)
        fsync(descriptor)

    def around(change: Callable[..., None], before: bool) -> Callable[..., None]:
        def watched(path: Any, *more: Any, **options: Any) -> None:
            ours = Path(path).parent == out and os.path.lexists(path)
            if ours and before:
                at_each()
            change(path, *more, **options)
            if ours:
                at_each()

        return watched

    os.fsync, os.replace, os.unlink = half_written, around(os.replace, True), around(os.unlink, False)


def is_killed(options: dict[str, Any], out: Path, *, moment: int = -1, seconds: float = 0) -> bool:
    """Trains in a child, which dies at that moment of `watch`, or after that much processor time."""
    if not (child := os.fork()):
        try:
            moments = count()
            watch(out, lambda: os.kill(os.getpid(), signal.SIGKILL) if next(moments) == moment else None)
            signal.setitimer(signal.ITIMER_PROF, seconds)  # Nothing handles its signal, so that ends us as abruptly.
            foveal.train(out=out, **options)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    assert os.WIFSIGNALED(status) or not status, "The run failed by itself."
    return bool(status)


def survive(options: dict[str, Any], root: Path, random_kills: int) -> tuple[int, int, int]:
    """How many kills were made at files, how many at random, and how many of both were survived."""
    earlier = foveal.train(out=root / "earlier", **options | {"seed": 1}).folder
    out, began = root / "run", time.process_time()
    wanted = outcome(foveal.train(out=root / "whole", **options).folder)
    seconds, draw = time.process_time() - began, random.Random(0)

    def trial(**when: Any) -> bool | None:
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(earlier, out)
        if not is_killed(options | {"overwrite": True}, out, **when):
            return None
        try:
            foveal.load(out)
            untouched = not (out / "resume.safetensors").exists() and outcome_of(out) == outcome(earlier)
            foveal.train(out=out, **options, **{"overwrite" if untouched else "resume": True})
            differing = [name for name, content in outcome(out).items() if content != wanted.get(name)]
        except foveal.FovealError as error:
            differing = [str(error)]
        if differing:
            print(f"Not survived, at {when}: {differing}", file=sys.stderr)
        return not differing

    at_files: list[bool] = []
    while (survived := trial(moment=len(at_files))) is not None:
        at_files.append(survived)
    at_random: list[bool] = []
    while len(at_random) < random_kills:
        if (survived := trial(seconds=draw.uniform(0.01, seconds))) is not None:
            at_random.append(survived)
    return len(at_files), len(at_random), sum(at_files + at_random)


def outcome_of(out: Path) -> dict[str, Any]:
    """Without the hidden files of a run that was killed before it had saved anything."""
    return {name: content for name, content in outcome(out).items() if not name.startswith(".")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--job", type=json.loads, help="the arguments of foveal.train, with epochs, as JSON")
    parser.add_argument("--random", type=int, default=5, help="kills at random moments, for each run")
    given = parser.parse_args()
    start(threads=1)  # A forked child can use no more.
    warnings.filterwarnings("ignore", ".* has not finished")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        os.environ["FOVEAL_CACHE"] = str(root / "cache")
        jobs = {"yours": given.job | {"quiet": True}} if given.job else {x: job(x, root / x) for x in given.only}
        rows = ((name, *survive(options, root / name, given.random)) for name, options in jobs.items())
        table(("Run", "Kills at files", "Kills at random", "Survived"), rows)


if __name__ == "__main__":
    main()
