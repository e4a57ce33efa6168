"""The command's own process: its standard streams, Ctrl-C, its heap and its rank."""

import atexit
import ctypes
import gc
import io
import os
import platform
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import TextIO

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def number() -> int | None:
    """Its rank, if a launcher started several."""
    several, rank = os.environ.get("WORLD_SIZE", "1") != "1", os.environ.get("RANK", "")
    return int(rank) if several and rank.isdecimal() else None


def mend_streams() -> None:
    for name in ("stdout", "stderr"):
        stream = getattr(sys, name)
        if stream is None:  # Closed by the shell, or never opened by pythonw.
            setattr(sys, name, open(os.devnull, "w", encoding="utf-8", errors="replace"))  # noqa: SIM115
        elif isinstance(stream, io.TextIOWrapper):
            # Windows gives a file or a pipe its old code page. A terminal too may lack a class name's script.
            legacy = os.name == "nt" and not stream.isatty() and "PYTHONIOENCODING" not in os.environ
            stream.reconfigure(encoding="utf-8" if legacy else None, errors="backslashreplace")


def abandon(stream: TextIO) -> None:
    """For one that cannot be written. Python would flush it again on the way out, and report that."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


def flush_stderr() -> None:
    try:
        sys.stderr.flush()
    except OSError:
        abandon(sys.stderr)


def end_at_once_in_imports() -> None:
    """A KeyboardInterrupt inside the import of an extension may come out as another error, or abort, or be lost."""

    def interrupt(_: int, frame: FrameType | None) -> None:
        while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
            frame = frame.f_back
        if frame is None:
            raise KeyboardInterrupt
        with suppress(OSError):
            os.write(2, b"Stopped.\n")
        os._exit(130)

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, interrupt)


def collect_seldom() -> None:
    """Imports make a million objects that stay. Looking through them, again and again and at the exit, takes 0.5 s."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def keep_heap() -> None:
    """glibc hands each step's freed tensors back to the system, and the next step faults them in page by page.

    This keeps up to 1 GiB of them. Tensors over 32 MiB, the most that glibc allows, still come and go. The library
    leaves this choice to the program that imports it.
    """
    chosen = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys()
    if not chosen and sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if libc.mallopt(_MMAP_THRESHOLD, 2**25):  # Either setting stops the other from adapting, so this one is first.
            libc.mallopt(_TRIM_THRESHOLD, 2**30)
