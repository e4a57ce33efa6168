"""What the De-focus filters cost, and whether a stream stays flat. Needs Linux.

python benchmarks/causal_speed.py filters   each family with and without decay and rotation; about 1 minute
python benchmarks/causal_speed.py stream    time and memory from 1,000 to 100,000 tokens; about 1 minute
"""

import argparse
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from common import start, table

import foveal
from foveal.bench.timing import median_seconds

DEPTH = 4  # The blocks are all alike, and a short stack allows many more turns.
WITHOUT = {
    "defocus_mamba_small": {"decay": "none", "rope": "none"},
    "defocus_mamba_small, rotation alone": {"rope": "none"},
    "defocus_vit_small": {"decay": "none", "rope": "none"},
    "defocus_retnet_small": {"decay": "none", "rope": "none"},
}


def filter_rows() -> Iterator[list[str]]:
    images = torch.randn(2, 3, 224, 224)
    for case, off in WITHOUT.items():
        make = partial(foveal.create_model, case.partition(",")[0], depth=DEPTH)
        models, row = {"with": make().eval(), "without": make(**off).eval()}, [case]
        fast = {name: foveal.optimize(model, "fp32") for name, model in models.items()}
        infer = torch.no_grad()(lambda model: model(images))
        for run, own in ((infer, fast), (infer, models), (lambda model: model(images).sum().backward(), models)):
            calls = {name: partial(run, model) for name, model in own.items()}
            runs = [median_seconds(calls, seconds=0, rounds=15 if own is fast else 3) for _ in range(7)]
            costs = sorted(times["with"] / times["without"] - 1 for times in runs)
            row.append(f"{costs[3]:+.1%} ({costs[1]:+.1%} to {costs[-2]:+.1%})")
        yield row


def state_bytes(state: object) -> int:
    if isinstance(state, torch.Tensor):
        return state.untyped_storage().nbytes()
    return sum(map(state_bytes, state)) if isinstance(state, tuple) else 0


@torch.no_grad()
def stream_rows() -> Iterator[list[str]]:
    """The stream is kept at each length, and the three then take turns."""
    for name, lengths in [("defocus_mamba", 3), ("defocus_retnet", 3), ("defocus_vit", 2)]:
        model, state, kept, resident = foveal.create_model(name).eval(), None, {}, {}
        patches = torch.randn(1, 100, 3, model.stride, model.stride)
        for count in range(100, 10 ** (2 + lengths) + 1, 100):
            state = model.feed(patches, state)
            if count in (1000, 10_000, 100_000):
                status = Path("/proc/self/status").read_text(encoding="utf-8")
                kept[count], resident[count] = state, int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024
        calls = {(count, n): partial(model.feed, patches[:, :n], kept[count]) for count in kept for n in (1, 100)}
        times = median_seconds(calls, rounds=10)
        for count, state in kept.items():
            assert model.predict(state).isfinite().all()
            each = [f"{times[count, n] / n * 1e6:,.0f}" for n in (1, 100)]
            yield [name, f"{count:,}", *each, f"{state_bytes(state) / 1024:,.0f}", f"{resident[count]:,.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("filters", "stream"))
    suite = parser.parse_args().suite
    start()
    if suite == "filters":
        table(["Model", "Optimized, as in `predict`", "Eager inference", "Forward + backward"], filter_rows())
    else:
        table(["Model", "Tokens read", "µs a token, singly", "In hundreds", "State, KB", "Process, MB"], stream_rows())
