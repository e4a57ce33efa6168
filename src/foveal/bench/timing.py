"""Timing that is fair on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping
from statistics import median

import torch


def median_seconds(
    contenders: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 1.0,
    rounds: int = 5,
    device: torch.device | None = None,
) -> dict[str, float]:
    """The median time of a call of each. They take turns, after a warm-up, for about `seconds` each.

    On an accelerator, give its `device`: a call then ends when the work that it queued does.
    """

    def run(function: Callable[[], object]) -> None:
        function()
        if device is not None and device.type != "cpu":
            torch.accelerator.synchronize(device)

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for function in contenders.values():
        run(function)
    for _ in range(rounds):
        for name, function in contenders.items():
            start = now = time.perf_counter()
            while now == start or now - start < seconds / rounds:
                run(function)
                before, now = now, time.perf_counter()
                times[name].append(now - before)
    return {name: median(values) for name, values in times.items()}
