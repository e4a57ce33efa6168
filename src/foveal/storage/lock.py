"""One writer at a time in a model folder.

The lock is the operating system's, so it ends with its process however that dies. It is not `flock`, which filelock
uses: forked data workers would inherit that, and hold it for seconds after a kill.
"""

import errno
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from foveal.errors import ModelError
from foveal.storage import files

LOCK = ".lock"
_TAKEN = errno.EACCES, errno.EAGAIN, errno.EDEADLK

# The operating system's lock tells processes apart, but not threads.
_held: set[Path] = set()
_guard = threading.Lock()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and removes it again if nothing was written."""
    with ExitStack() as stack:
        try:
            if folder.exists() and not folder.is_dir():
                raise ModelError(f"{folder} is a file. Give --out a folder.")
            with _guard:
                if (real := folder.resolve()) in _held:
                    raise _in_use(folder)
                _held.add(real)
            stack.callback(_held.discard, real)
            stack.callback(_remove_empty, list(takewhile(lambda path: not path.exists(), (real, *real.parents))))
            stack.callback(_release, real / LOCK, _acquire(folder))
        except OSError as error:
            raise files.write_error(f"in {folder}", error) from error
        yield


def _in_use(folder: Path) -> ModelError:
    return ModelError(f"Another run is writing to {folder}. Wait for it or stop it, or choose another --out.")


def _acquire(folder: Path) -> int:
    path = folder / LOCK
    while True:
        folder.mkdir(parents=True, exist_ok=True)
        if path.is_symlink():
            path.unlink()
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _take(descriptor)
        except OSError as error:
            if error.errno in _TAKEN:
                os.close(descriptor)
                raise _in_use(folder) from None
            return descriptor  # Some network disks have no locks, which is no reason not to train.
        with suppress(FileNotFoundError):  # The last holder may have removed the file since it was opened.
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def _take(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _release(path: Path, descriptor: int) -> None:
    """On Unix the file must be removed while locked. Windows cannot remove an open file, so a new holder's survives."""
    if sys.platform == "win32":
        os.close(descriptor)
    with suppress(OSError):
        path.unlink()
    if sys.platform != "win32":
        os.close(descriptor)


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
