"""Atomic writes: each file is written under a temporary name, flushed, and renamed into place.

In a distributed run, only the main process writes.
"""

import errno
import json
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from safetensors.torch import save_file
from torch import Tensor

from foveal.errors import ModelError
from foveal.parallel import world

MAX_JSON_BYTES = 2**29  # The digests of 14 million images take 300 MB.
_FULL = errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)
_FORBIDDEN = errno.EACCES, errno.EPERM, errno.EROFS
_WINDOWS, _BUSY_SECONDS = sys.platform == "win32", 10


class Stamp(NamedTuple):
    """The metadata of a tensor file. It detects accidents, not forgery."""

    tensors: str  # Their checksum.
    belongs_to: str  # The checksum of the config that they go with, if any.


class WriteError(ModelError):
    """The file system refused a write."""


def write_error(path: object, error: OSError) -> WriteError:
    advice = "Choose another --out."
    if error.errno in _FULL:
        advice = "Make room on that disk, or choose another --out."
    elif error.errno in _FORBIDDEN:
        advice = "Give --out a place that you may write in." + " Close any program that holds it open." * _WINDOWS
    return WriteError(f"Cannot write {path}: {error.strerror}. {advice}")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise write_error(path, error) from error


def _temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def remove_temporary(path: Path) -> None:
    """What an unfinished write of `path` left."""
    _temporary_path(path).unlink(missing_ok=True)
    shutil.rmtree(_scratch_folder(path), ignore_errors=True)


def _scratch_folder(path: Path) -> Path:
    return path.with_name(f".{path.name}.saving")


@contextmanager
def replacing(path: Path, renaming: AbstractContextManager[None] | None = None) -> Iterator[Path]:
    """Gives an empty file to fill, which then replaces `path`."""
    partial = _temporary_path(path)
    with writing(path):
        try:
            remove_temporary(path)  # A link of that name would take the bytes elsewhere.
            open(partial, "xb").close()
            yield partial
            with open(partial, "r+b") as file:
                os.fsync(file.fileno())
            with renaming or nullcontext():
                rename(partial, path)
        finally:
            with suppress(OSError):
                remove_temporary(path)


def copy_file(path: Path, source: Path) -> None:
    with replacing(path) as partial:
        shutil.copyfile(source, partial)


def write_bytes(path: Path, content: bytes, *, renaming: AbstractContextManager[None] | None = None) -> None:
    """`renaming` is a context around the step that replaces the file."""
    if world.current().is_main:
        with replacing(path, renaming) as partial:
            partial.write_bytes(content)


def rename(old: Path, new: Path) -> None:
    """Replaces `new`, and is on the disk before any later write."""
    deadline = time.monotonic() + _BUSY_SECONDS * _WINDOWS
    while True:
        try:
            os.replace(old, new)
            break
        except PermissionError:  # Windows refuses while a reader or a virus scanner has either file open.
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)
    with suppress(OSError):  # Windows and some network disks cannot flush a folder.
        descriptor = os.open(new.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_json(path: Path, data: Any) -> None:
    write_bytes(path, (json.dumps(data, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def write_tensors(
    path: Path,
    tensors: Mapping[str, Tensor],
    belongs_to: str = "",
    *,
    renaming: AbstractContextManager[None] | None = None,
) -> None:
    if not world.current().is_main:
        return
    own, storages = {}, set()
    for key, x in tensors.items():
        x = x.detach().cpu().contiguous()
        own[key] = x.clone() if (storage := x.untyped_storage().data_ptr()) in storages else x  # Tied weights.
        storages.add(storage)
    with replacing(path, renaming) as partial:
        # safetensors writes under a random name that only its owner may read. In a folder, a kill's remains are found.
        (scratch := _scratch_folder(path)).mkdir()
        try:
            save_file(own, saved := scratch / "tensors", {"foveal": f"{_checksum(own)}/{belongs_to}"})
        except safetensors.SafetensorError as error:
            code = re.search(r"(?:os error|code:) (\d+)", str(error))
            raise OSError(code and int(code[1]), str(error).rpartition("error: ")[2]) from error
        with suppress(OSError):  # Some disks have no permissions.
            shutil.copymode(partial, saved)
        partial.unlink()
        saved.rename(partial)
        scratch.rmdir()


def _bytes_of(x: Tensor) -> bytes | memoryview:
    return x.as_strided([x.numel()], [1]).view(torch.uint8).numpy().data if x.numel() else b""


def _checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for key, x in sorted(tensors.items()):
        total = zlib.crc32(_bytes_of(x), zlib.crc32(f"{key} {x.dtype} {list(x.shape)}".encode(), total))
    return f"{total:08x}"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if anything inside goes wrong: it may be unreadable, cut short, or edited."""
    try:
        yield
    except ModelError:
        raise
    except (
        *(OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError),
        safetensors.SafetensorError,
    ) as error:
        raise ModelError(f"Cannot read {path}: {_cause(error)}. Restore it from a copy, or train again.") from error


def _cause(error: Exception) -> str:
    if isinstance(error, KeyError):
        return f"it has no entry {error}"
    said = str(getattr(error, "strerror", None) or error).rstrip(".")
    broken = isinstance(error, safetensors.SafetensorError | json.JSONDecodeError | UnicodeDecodeError)
    return f"it is cut short or damaged ({said})" if broken else said


def _require_file(path: Path) -> None:
    if not path.is_file():  # A pipe would block, and a device might never end.
        raise ValueError("it is not a plain file" if path.exists() else "it is missing")
    with open(path, "rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise ValueError("it is only a pointer of Git LFS, which `git lfs pull` replaces")


def read_json(path: Path, limit: int = MAX_JSON_BYTES) -> dict[str, Any]:
    with reading(path):
        _require_file(path)
        if path.stat().st_size > limit:
            raise ValueError(f"it is over the limit of {limit // 2**20} MiB")
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ValueError("it is not a JSON object")
        return data


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Stamp | None]]:
    with reading(path):
        _require_file(path)
        with safetensors.safe_open(path, "pt") as file:
            stamp = (file.metadata() or {}).get("foveal")
            yield file, Stamp(*stamp.partition("/")[::2]) if stamp else None


def read_stamp(path: Path) -> Stamp | None:
    """None if another program wrote the file."""
    with _opened(path) as (_, stamp):
        return stamp


def read_tensor(path: Path, key: str) -> Tensor:
    """One tensor of the file, without verifying the checksum."""
    with _opened(path) as (file, _):
        return file.get_tensor(key).clone()


def read_tensors(path: Path) -> dict[str, Tensor]:
    with _opened(path) as (file, stamp):
        # Copies, so that no mapping keeps the file from being replaced.
        tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        if stamp and stamp.tensors != _checksum(tensors):
            raise ValueError("it is damaged or was edited, for its contents do not match its checksum")
        return tensors
