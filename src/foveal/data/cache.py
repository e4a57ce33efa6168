"""Decoded images and clouds, statistics and frozen features on disk, so that a later run need not compute them again.

An entry is named by a hash of all that decides it. For a file that is its bytes: never its path, size or times.
"""

import math
import os
import shutil
import stat
import time
import uuid
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import safetensors.numpy
import xxhash

from foveal.errors import ConfigError

DEFAULT_GB = 20.0
_LEFT_FREE = 2**30  # Of the disk, so that the cache never takes the room of a run's own files.
_SCANS = 16  # Of the folder, in filling the cache once. Between them, what other processes write goes unseen.
_CLOCK_SLACK = 2  # Seconds, to which some file systems round.
_LARGEST_FILE = 2**30  # A larger one is not hashed, since its decoder may refuse it at once.
_DECODERS = "numpy", "pillow", "pillow-heif", "tifffile", "imagecodecs", "trimesh", "pypcd4", "laspy", "lazrs"
_ENCODERS = "torch", "timm", "transformers", "tokenizers"

Kind = Literal["statistics", "pixels", "clouds", "features"]
Arrays = list[np.ndarray]


def default_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.join("~", ".cache")
    return Path(os.path.expanduser(os.environ.get("FOVEAL_CACHE") or os.path.join(home, "foveal")))


def _limit() -> float:
    given = os.environ.get("FOVEAL_CACHE_GB") or DEFAULT_GB
    with suppress(ValueError):
        if 0 <= float(given) < math.inf:
            return float(given) * 2**30
    raise ConfigError(f"FOVEAL_CACHE_GB must be a number of gigabytes, from 0; got {given!r}.")


def key(*parts: Any) -> str:
    """An entry's name. Each part is an array, or has a `repr` that says all about it."""
    found = xxhash.xxh3_128(_software())
    for part in parts:
        if isinstance(part, np.ndarray):
            part = part.dtype, part.shape, xxhash.xxh3_128_hexdigest(np.ascontiguousarray(part).data)
        found.update(f"{part!r}\0".encode())
    return found.hexdigest()


@cache
def _software() -> bytes:
    """A hash of foveal's source and of the libraries' versions, so that no entry outlives the code that made it."""
    found = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        found.update(path.read_bytes())
    for name in ("foveal", *_DECODERS, *_ENCODERS):
        with suppress(metadata.PackageNotFoundError):
            found.update(f"{name} {metadata.version(name)}".encode())
    return found.digest()


def file_digest(source: Any) -> str | None:
    """Of a file's bytes and its suffix, which can decide how it is read. None for all but a readable, regular file."""
    with suppress(OSError, ValueError):
        if isinstance(source, str | Path) and stat.S_ISREG((facts := os.stat(source)).st_mode):
            if facts.st_size > _LARGEST_FILE:
                return None
            found = xxhash.xxh3_128()
            with open(source, "rb", buffering=0) as file:
                while block := file.read(2**16):
                    found.update(block)
            return found.hexdigest() + os.path.splitext(source)[1]
    return None


class Cache:
    """One run's use of the folder. An entry that is damaged or gone is made again, so any can be deleted at any time.

    Past the limit, the entries that have been unused for longest are removed, but none that this run has used: a run
    that evicted its own would find none in its next epoch. When nothing more can be written, it goes on without.
    """

    def __init__(self, limit: float) -> None:
        """`limit` is in bytes. With 0, nothing is read or written."""
        self._user = os.getuid() if hasattr(os, "getuid") else None
        self.folder = default_folder() / ("user" if self._user is None else f"user-{self._user}")
        self._limit, self._credit, self._began = limit, 0.0, time.time() - _CLOCK_SLACK
        self.is_on = self.writable = self._limit > 0

    def of_files(self, kind: Kind, files: Sequence[Any], settings: Any, compute: Callable[[], Arrays]) -> Arrays:
        """What `compute` makes of these files. `settings` are all else that decides it. No arrays make no entry."""
        if not self._limit or None in (digests := list(map(file_digest, files))):
            return compute()
        if (arrays := self.read(kind, name := key(settings, digests))) is None:
            arrays = compute()
            # A file that changed meanwhile may have been decoded in either state.
            if arrays and self.writable and digests == list(map(file_digest, files)):
                self.write(kind, name, arrays)
        return arrays

    def read(self, kind: Kind, name: str) -> Arrays | None:
        path = self._path(kind, name)
        try:
            if not self._limit or not self._is_private():
                return None
            saved = safetensors.numpy.load(path.read_bytes())
            arrays = [saved[str(index)] for index in range(len(saved) - 1)]
            if saved["checksum"].tobytes() != key(name, *arrays).encode():
                return None
        except (OSError, KeyError, safetensors.SafetensorError):
            return None
        with suppress(OSError):
            os.utime(path)
        return arrays

    def write(self, kind: Kind, name: str, arrays: Arrays) -> None:
        if not self.writable:
            return
        saved = {str(index): np.asarray(array, order="C") for index, array in enumerate(arrays)}
        content = safetensors.numpy.save(saved | {"checksum": np.frombuffer(key(name, *arrays).encode(), np.uint8)})
        path = self._path(kind, name)
        aside = path.with_suffix(f".{uuid.uuid4().hex}.partial")  # Several runs, on several machines, may share it.
        try:
            self._make_folders(path.parent)
            if self._credit < len(content):
                self._credit = self._make_room(len(content))
            self._credit -= len(content)
            aside.touch(0o600, exist_ok=False)
            aside.write_bytes(content)
            with suppress(PermissionError, FileNotFoundError):  # On Windows a reader has it open; or it was pruned.
                os.replace(aside, path)
        except OSError as error:
            self.writable = False
            warnings.warn(
                f"No more can be cached in {self.folder}: {error.strerror}. Inputs and features are computed again "
                "when needed, which is slower. FOVEAL_CACHE names another folder.",
                stacklevel=2,
            )
        finally:
            with suppress(OSError):
                aside.unlink()

    def _path(self, kind: Kind, name: str) -> Path:
        return self.folder / kind / name[:2] / f"{name}.safetensors"

    def _is_private(self) -> bool:
        """Others could read the images in a folder that is open to them, or put their own there."""
        found = self.folder.lstat()
        return self._user is None or (found.st_uid == self._user and not found.st_mode & 0o077)

    def _make_folders(self, folder: Path) -> None:
        if folder.parts[0].startswith("~"):
            raise OSError(0, "there is no home folder")
        self.folder.mkdir(0o700, parents=True, exist_ok=True)
        if not self._is_private():
            raise OSError(0, "other users have access to it, so delete it or make it private with chmod 700")
        for part in (folder.parent, folder):
            part.mkdir(0o700, exist_ok=True)

    def _make_room(self, needed: int) -> float:
        """How many bytes may be written before the next scan of the folder."""
        entries, step = [], max(needed, self._limit / _SCANS)
        for kind in get_args(Kind):
            for path in self.folder.glob(f"{kind}/??/{'?' * 32}.*"):
                with suppress(OSError):
                    found = path.lstat()
                    entries.append((found.st_mtime, found.st_size, path))
        room = self._limit - sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if room >= step or used >= self._began:
                break
            with suppress(OSError):
                path.unlink(missing_ok=True)
                room += size
        if room < needed:
            raise OSError(0, f"it has reached its limit of {self._limit / 2**30:g} GB, which FOVEAL_CACHE_GB raises")
        if (free := shutil.disk_usage(self.folder).free - _LEFT_FREE) < needed:
            raise OSError(0, "its disk is nearly full")
        return min(room, step, free)


_current: ContextVar[Cache | None] = ContextVar("cache", default=None)


@contextmanager
def opened() -> Iterator[None]:
    """For one call of `train` or `evaluate`, whose steps then evict none of each other's entries, and warn once."""
    token = _current.set(Cache(_limit()))
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Cache:
    """Outside `opened` it is off, so that `predict` leaves no copy of its inputs."""
    return _current.get() or Cache(0)
