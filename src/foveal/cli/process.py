"""The command's own process: its standard streams, Ctrl-C, and its place among others."""

import io
import os
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import TextIO


def number() -> int | None:
    """Among those that a launcher started."""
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
