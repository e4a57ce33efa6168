"""The time and peak memory with which input past a limit is refused.

    python benchmarks/refusals.py [WORD ...]     only the cases with one of these words in their module or name

The cases are in refusals_*.py. Each is a function `case_...(folder)` that writes its files and returns the call to
measure, as a `functools.partial`. The call runs in a process of its own, whose memory includes Python and torch.
Linux and macOS only.
"""

import importlib
import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from foveal.errors import FovealError

PATIENCE = 60  # Seconds of processor time, after which a call is stopped.


class Outcome(NamedTuple):
    seconds: float
    processor_seconds: float
    peak_bytes: int
    refused: bool
    message: str


def measure(call: Callable[[], object]) -> Outcome:
    context = multiprocessing.get_context("forkserver")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(call, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    except EOFError:
        return Outcome(float("nan"), float("nan"), 0, False, "Stopped, for time or memory")
    finally:
        process.join()


def _run(call: Callable[[], object], answer: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (PATIENCE, PATIENCE))
    began, used = time.perf_counter(), time.process_time()
    try:
        call()
        refused, message = False, "Read"
    except Exception as error:
        refused = isinstance(error, FovealError)
        message = str(error) if refused else repr(error)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    answer.send(Outcome(time.perf_counter() - began, time.process_time() - used, peak, refused, message))


def main(words: list[str]) -> int:
    modules = sorted(file.stem for file in Path(__file__).parent.glob("refusals_*.py"))
    modules = [module for module in modules if module.removeprefix("refusals_") in words] or modules
    words = [word for word in words if f"refusals_{word}" not in modules]
    cases = {
        name.removeprefix("case_"): case
        for module in modules
        for name, case in vars(importlib.import_module(module)).items()
        if name.startswith("case_") and (not words or any(word in name for word in words))
    }
    multiprocessing.set_forkserver_preload([name for name in sys.modules if name.startswith("foveal")])
    print("| Input | Seconds | Processor seconds | Peak MB | Outcome |\n| --- | --- | --- | --- | --- |")
    misses = 0
    for name, case in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            found = measure(case(Path(folder)))
        misses += not found.refused
        message = found.message.replace(f"{folder}/", "").partition(". ")[0][:120]
        figures = f"{found.seconds:.2f} | {found.processor_seconds:.2f} | {found.peak_bytes / 1e6:.0f}"
        print(
            f"| {name.replace('_', ' ')} | {figures} | {'' if found.refused else '**Missed.** '}{message} |", flush=True
        )
    return bool(misses)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
