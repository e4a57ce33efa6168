"""Running out of memory, said in words. Imports no torch.

An allocation that fails raises an error. But Linux grants more than it has, and later kills the process with no word,
so there the only message possible is a warning beforehand.
"""

import errno
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from foveal.errors import FovealError

# torch raises a plain RuntimeError for all of these, whichever the device.
_EXHAUSTED = re.compile(
    r"out of memory|(can't|cannot) allocate memory|not enough memory|bad_alloc|bad allocation|ALLOC_FAILED"
    r"|DataLoader worker .* killed by signal: (Killed|Bus error)",
    re.IGNORECASE,
)
_SYSTEM = Path("/")
# The limit, the use, and the prefix of the counts of cached files, in versions 2 and 1 of a container's control group.
_GROUPS = (
    ("sys/fs/cgroup", "memory.max", "memory.current", ""),
    ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_SCARCE, _POLL_SECONDS = 0.08, 0.1


@contextmanager
def explained(cure: str) -> Iterator[None]:
    """A failed allocation inside becomes a `FovealError` that ends with `cure`."""
    try:
        yield
    except (MemoryError, RuntimeError, OSError) as error:
        if isinstance(error, FovealError) or not _is_exhaustion(error):
            raise
        where = "The GPU" if re.search(r"CUDA|CUBLAS|CUDNN|HIP|MPS|XPU", str(error)) else "The machine"
        asked = re.search(r"allocate (\d+) bytes", str(error))
        size = f" when asked for {int(asked[1]) / 1e9:,.2f} GB more" if asked else ""
        raise FovealError(f"{where} ran out of memory{size}. {cure}") from error


def _is_exhaustion(error: Exception) -> bool:
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or bool(_EXHAUSTED.search(str(error)))


@contextmanager
def watched(warn: Callable[[str], None], cure: str) -> Iterator[None]:
    """Calls `warn` once, from another thread, if little memory is left."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(_POLL_SECONDS) and (shares := _shares_left()):
            if min(shares) < _SCARCE:
                return warn(f"Memory is nearly full, and the system may kill this run. If it does: {cure}")

    threading.Thread(target=watch, name="foveal-memory", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def _shares_left() -> list[float]:
    """Of the machine's memory and the container's, as far as Linux tells. Cached files count as free."""
    shares = []
    with suppress(OSError, KeyError, ValueError):
        counts = _counts(_SYSTEM / "proc/meminfo")
        shares.append((counts["MemAvailable:"] + counts["SwapFree:"]) / counts["MemTotal:"])
    for place, limit, used, prefix in _GROUPS:
        with suppress(OSError, KeyError, ValueError):  # A group with no limit says "max".
            most, taken = (int((_SYSTEM / place / name).read_bytes()) for name in (limit, used))
            counts = _counts(_SYSTEM / place / "memory.stat")
            shares.append(1 - (taken - counts[f"{prefix}active_file"] - counts[f"{prefix}inactive_file"]) / most)
    return shares


def _counts(path: Path) -> dict[str, int]:
    return {name: int(count) for name, count, *_ in map(str.split, path.read_text("ascii").splitlines())}
