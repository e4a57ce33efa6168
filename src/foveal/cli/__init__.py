"""The command line: argument parsing and printing only."""

import sys
import warnings
from collections.abc import Sequence

from foveal.cli import process
from foveal.errors import FovealError

_LESS_MEMORY = "Close other programs, or use smaller inputs, a smaller --image-size or a smaller model."


def main(argv: Sequence[str] | None = None) -> int:
    """Results go to standard output and all else to standard error. A user's mistake gives exit status 2."""
    process.mend_streams()
    if argv is None:  # The process is ours.
        process.end_at_once_in_imports()
    from foveal.cli.output import to_stderr, warn

    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn
            _run(sys.argv[1:] if argv is None else argv, ours=argv is None)
    except BrokenPipeError:  # Such as `| head`.
        return 141
    except (FovealError, OSError) as error:
        if not getattr(error, "said_by_leader", False):
            where = f" in process {number}" if (number := process.number()) else ""
            to_stderr(f"Error{where}: {_in_words(error)}")
        return 2
    except KeyboardInterrupt as stop:
        if not process.number():
            to_stderr(str(stop) or "Stopped.")
        return getattr(stop, "exit_status", 130)
    finally:
        process.flush_stderr()
    return 0


def _run(words: Sequence[str], *, ours: bool) -> None:
    from foveal.cli.arguments import parse

    name, arguments = parse(words)  # Help, and a wrong word, need nothing more.

    from foveal.cli.commands import RUN
    from foveal.engine import memory

    if ours:
        process.keep_heap()
    if ours and name in ("predict", "find", "explain"):
        process.collect_seldom()
    with memory.explained(_LESS_MEMORY):
        RUN[name](**arguments)


def _in_words(error: Exception) -> str:
    """An OSError is the system's refusal, wherever it is met: a name that is too long, a permission, a full disk."""
    if not isinstance(error, OSError) or isinstance(error, FovealError):
        return str(error)
    if not error.filename:
        return f"{str(error.strerror or error).rstrip('.')}. Check the disk's room, the permissions and the network."
    return f"Cannot use {str(error.filename)[:300]}: {error.strerror}. Check the path, its permissions and the disk."
