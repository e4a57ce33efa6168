"""The contents of files, as bytes and as text."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from foveal.data.io.encodings import decode, decode_start
from foveal.errors import DatasetError
from foveal.text import printable, quoted

MAX_TEXT_BYTES = 256 * 2**20
MAX_LINES = 20_000_000

_SHELL_PIPES = ("/dev", "/dev/fd", "/proc/self/fd")  # Of /dev/stdin and <(command), which have a writer.


def read_bytes(path: Path, *, limit: int, what: str = "a text file") -> bytes:
    """All of a file. One that is too large is refused unread, and so is a device or named pipe, which may never end."""
    name = printable(path)
    if "\0" in name:
        raise DatasetError(f"{quoted(name)} is not a path, since it holds a null character. Correct it.")
    try:
        status = os.stat(path)
        piped = stat.S_ISFIFO(status.st_mode) and path.parent.as_posix() in _SHELL_PIPES
        if not (piped or stat.S_ISREG(status.st_mode)):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or device"
            raise DatasetError(f"{name} is {kind}, and not a file. Give {what}.")
        if status.st_size <= limit:
            with open(path, "rb") as file:
                if len(raw := file.read(limit + 1 if piped else -1)) <= limit:
                    return raw
    except OSError as error:
        raise DatasetError(f"Cannot read {name}: {error.strerror}. Check the path.") from error
    size = f"{limit // 2**20:,} MiB" if limit >= 2**20 else f"{limit:,} bytes"
    raise DatasetError(f"{name} is over the limit of {size} for {what}. Give a smaller one.")


def read_start(path: Path, size: int) -> bytes:
    """The first bytes, by which to tell a format. Empty if it cannot be read; `read_bytes` says why."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(size)
    return b""


def read_head(path: Path, size: int) -> str:
    """The first `size` bytes, as text."""
    return decode_start(read_start(path, size))


def sample_bytes(path: Path, size: int = 4096) -> bytes:
    """The start, middle and end of a file, without zero bytes, so that ASCII is found whatever the encoding."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if (length := os.fstat(file.fileno()).st_size) <= 3 * size:
                return file.read(3 * size).replace(b"\0", b"")
            pieces = []
            for start in (0, length // 2, length - size):
                file.seek(start)
                pieces.append(file.read(size))
            return b"\n".join(pieces).replace(b"\0", b"")
    return b""


def read_text(path: Path, *, limit: int | None = None) -> str:
    """In any encoding, with "\\n" for every kind of line end."""
    return decode(read_bytes(path, limit=MAX_TEXT_BYTES if limit is None else limit), printable(path))


def read_lines(path: Path, *, limit: int | None = None) -> Iterator[tuple[int, str]]:
    """The number and trimmed text of each line that is not blank."""
    return numbered_lines(printable(path), read_text(path, limit=limit))


def numbered_lines(name: str, text: str) -> Iterator[tuple[int, str]]:
    check_lines(name, text)
    # Not splitlines, which also cuts at form feeds and at separators that JSON leaves unescaped.
    return ((number, line) for number, line in enumerate(map(str.strip, text.split("\n")), 1) if line)


def check_lines(name: str, text: str) -> None:
    if len(text) > MAX_LINES and text.count("\n") > MAX_LINES:
        raise DatasetError(f"{name} is over the limit of {MAX_LINES:,} lines. Give a part of it.")


def check_line_length(name: str, text: str, limit: int) -> None:
    """For a reader that makes an object of each number on a line."""
    start = 0
    while len(text) - start > limit:
        if (end := text.rfind("\n", start, start + limit + 1)) < 0:
            line = text.count("\n", 0, start) + 1
            raise DatasetError(f"{name}, line {line} is over the limit of {limit:,} characters for a line. Divide it.")
        start = end + 1
