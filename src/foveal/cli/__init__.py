"""The command line: argument parsing and printing only."""

import os
import sys
import warnings
from collections.abc import Sequence

from foveal.cli import commands
from foveal.cli.arguments import parse
from foveal.cli.heap import keep_heap
from foveal.cli.output import process_number, to_stderr
from foveal.errors import FovealError


def main(argv: Sequence[str] | None = None) -> int:
    """Results go to standard output and all else to standard error. A user's mistake gives exit status 2."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal may lack a class name's script.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: to_stderr(f"Warning: {message}")  # type: ignore[assignment]
            name, arguments = parse(sys.argv[1:] if argv is None else argv)
            if argv is None:  # The process is ours.
                keep_heap()
            commands.RUN[name](**arguments)
        sys.stdout.flush()
    except FovealError as error:
        if not getattr(error, "said_by_leader", False):
            to_stderr(f"Error in process {number}: {error}" if (number := process_number()) else f"Error: {error}")
        return 2
    except KeyboardInterrupt as stop:
        if not process_number():
            to_stderr(str(stop) or "Stopped.")
        return getattr(stop, "exit_status", 130)
    except BrokenPipeError:  # Such as `| head`. Python flushes once more on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0
