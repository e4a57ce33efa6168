"""What each process runs for test_distributed.py: the jobs in a JSON file, or one command that it dies in."""

import json
import os
import signal
import sys
from pathlib import Path

import torch

import foveal
from foveal.cli import main
from foveal.engine.loop import Loop
from foveal.parallel import shards

RANK, step = int(os.environ["RANK"]), Loop._step


def run_jobs(file):
    """Each process has its own folder, as on machines that share no disk."""
    results = {}
    for name, job in json.loads(file.read_text()).items():
        seen, stop_at = {}, job.pop("stop_at", None)

        def watched(self, batch, seen=seen, stop_at=stop_at):
            if self.progress.step == stop_at and RANK == 1:
                signal.raise_signal(signal.SIGTERM)
            cut = [p for p in self.replica.trained if shards.is_sharded(p)]
            seen.update(sharded=sum(p.numel() for p in cut), held=sum(p.to_local().numel() for p in cut))
            seen.update(trained=sum(p.numel() for p in self.replica.trained), rows=len(batch[0]))
            return step(self, batch)

        Loop._step, out = watched, file.parent / f"process{RANK}" / name
        try:
            try:
                run = foveal.train(out=out, **job)
            except KeyboardInterrupt:
                seen["stopped"] = True
                run = foveal.train(job["data"], out=out, resume=True, quiet=True)
            results[name] = {"scores": run.scores, **seen}
        except foveal.FovealError as error:
            results[name] = {"error": str(error)}
        (file.parent / f"results{RANK}.json").write_text(json.dumps(results))


def die_once(self, batch):
    if (RANK, self.progress.step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == (1, 7, "0"):
        os._exit(9)
    return step(self, batch)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "train":
        Loop._step = die_once
        sys.exit(main())
    run_jobs(Path(sys.argv[1]))
