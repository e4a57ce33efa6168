"""What each process of a launch runs: the jobs in a JSON file, or one command that it dies in."""

import io
import json
import os
import signal
import sys
from contextlib import redirect_stderr
from pathlib import Path

import torch
from interruptions import at_step, batches_seen, each_step, parameters_of
from run_folders import without_charts

import foveal
from foveal.cli import main

RANK = int(os.environ["RANK"])


def run_job(out, stop_at=None, **job):
    seen = {}

    def watch(step, optimizer):
        if step == stop_at and RANK == 1:
            signal.raise_signal(signal.SIGTERM)
        trained = parameters_of(optimizer)
        sharded = [p for p in trained if hasattr(p, "to_local")]
        seen.update(sharded=sum(p.numel() for p in sharded), held=sum(p.to_local().numel() for p in sharded))
        seen.update(trained=sum(p.numel() for p in trained))

    with each_step(watch), batches_seen() as batches:
        try:
            run = foveal.train(out=out, **job)
        except KeyboardInterrupt:
            seen["stopped"] = True
            run = foveal.train(job["data"], out=out, resume=True, quiet=True)
    seen["labels"] = [x for batch in batches if batch[1].ndim == 1 for x in batch[1].tolist()]
    return {"scores": run.scores, "rows": len(batches[-1][0]) if batches else 0, **seen}


def run_command(words):
    with redirect_stderr(io.StringIO()) as said:
        return {"status": main(words), "said": said.getvalue()}


def run_jobs(file):
    """Each process has its own folder, as on machines that share no disk."""
    results = {}
    for name, job in json.loads(file.read_text()).items():
        try:
            results[name] = (
                run_command(job) if isinstance(job, list) else run_job(file.parent / f"process{RANK}" / name, **job)
            )
        except foveal.FovealError as error:
            results[name] = {"error": str(error)}
    (file.parent / f"results{RANK}.json").write_text(json.dumps(results))


def die_once(_):
    if (RANK, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, "0"):
        os._exit(9)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with without_charts():
        if sys.argv[1] == "train":
            with at_step(8, die_once):
                sys.exit(main())
        run_jobs(Path(sys.argv[1]))
