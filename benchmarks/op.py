"""`bidirectional_attention` beside plain PyTorch and two SDPA calls. About two minutes.

Batch 1, with 64 latents in 6 heads of width 32. "Large scores" are past the limit below which one exponential serves
both softmaxes. The kernel computes bfloat16 in float32, so its lead is smaller where torch need not emulate that type.
"""

from collections.abc import Iterator
from statistics import median

import torch
from common import best_product_rate, start, table

from foveal.bench.bench import time_op

REPEATS = 3
CASES = [
    ("float32, forward", {"backward": False}),
    ("float32, forward + backward", {"backward": True}),
    ("float32, forward, large scores", {"backward": False, "scale": 4.0}),
    ("bfloat16, forward", {"backward": False, "dtype": torch.bfloat16}),
    ("bfloat16, forward + backward", {"backward": True, "dtype": torch.bfloat16}),
]


def rows() -> Iterator[list[str]]:
    for case, options in CASES:
        for tokens in (3136, 9216):
            runs = [time_op(tokens, **options) for _ in range(REPEATS)]
            ratios = [min(run["plain PyTorch"], run["two SDPA calls"]) / run["foveal"] for run in runs]
            times = {name: median(run[name] for run in runs) for name in runs[0]}
            products = 3 + 6 * options["backward"]  # What the maths needs; the kernel computes the scores again.
            rate = 2 * products * 6 * 64 * tokens * 32 / times["foveal"] / 1e9
            speed_up = f"{median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f})"
            yield [case, f"{tokens:,}", *(f"{t * 1e3:.2f}" for t in times.values()), speed_up, f"{rate:.0f}"]


if __name__ == "__main__":
    start()
    table(["Case", "Tokens", "foveal ms", "Plain ms", "Two SDPA ms", "Speed-up", "GFLOP/s"], rows())
    print(f"torch's best float32 matrix product: {best_product_rate():.0f} GFLOP/s")
