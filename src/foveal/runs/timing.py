"""Timing that is fair on a machine whose speed drifts."""

import time
from collections.abc import Callable, Mapping
from statistics import median


def median_seconds(
    contenders: Mapping[str, Callable[[], object]], *, seconds: float = 1.0, rounds: int = 5
) -> dict[str, float]:
    """The median time of a call of each. They take turns, after a warm-up, for about `seconds` each."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for function in contenders.values():
        function()
    for _ in range(rounds):
        for name, function in contenders.items():
            start = now = time.perf_counter()
            while now == start or now - start < seconds / rounds:
                function()
                before, now = now, time.perf_counter()
                times[name].append(now - before)
    return {name: median(values) for name, values in times.items()}
