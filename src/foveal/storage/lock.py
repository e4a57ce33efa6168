"""One writer at a time in a model folder. The lock is the operating system's, so it ends with its process."""

import errno
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from foveal.errors import ModelError
from foveal.storage import files

LOCK = ".lock"
_NO_LOCKS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes the folder, and removes it again if nothing was written."""
    from filelock import FileLock, Timeout

    with ExitStack() as stack:
        try:
            if folder.exists() and not folder.is_dir():
                raise ModelError(f"{folder} is a file. Give --out a folder.")
            path = folder.resolve() / LOCK
            stack.callback(_remove_empty, list(takewhile(lambda parent: not parent.exists(), path.parents)))
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.is_symlink():
                path.unlink()
            stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))
        except Timeout:
            raise ModelError(
                f"Another run is writing to {folder}. Wait for it or stop it, or choose another --out."
            ) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:  # Some network disks have none, which is no reason not to train.
                raise files.write_error(f"in {folder}", error) from error
        # On Unix filelock leaves its file. Removing that while it is locked is safe, since filelock rejects a lock on
        # a file that is gone. Windows refuses, and there filelock removes it on release.
        stack.callback(_remove, path)
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _remove_empty(folders: list[Path]) -> None:
    with suppress(OSError):
        for folder in folders:
            folder.rmdir()
