"""Atomic writes: each file is written under a temporary name, flushed, and renamed into place.

In a distributed run, only the main process writes.
"""

import errno
import json
import os
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.parallel import world

MAX_JSON_BYTES = 2**29  # The digests of 14 million images take 300 MB.
_FULL = errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)
_FORBIDDEN = errno.EACCES, errno.EPERM, errno.EROFS
_WINDOWS, _BUSY_SECONDS = sys.platform == "win32", 10
_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"}
_TYPES |= {torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"}
_TYPES |= {torch.complex64: "C64"}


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


def temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def write_bytes(path: Path, *parts: bytes | memoryview, renaming: AbstractContextManager[None] | None = None) -> None:
    """`renaming` is a context around the step that replaces the file."""
    if not world.current().is_main:
        return
    partial = temporary_path(path)
    with writing(path):
        try:
            partial.unlink(missing_ok=True)  # A link of that name would take the bytes elsewhere.
            with open(partial, "xb") as file:
                file.writelines(parts)
                file.flush()
                os.fsync(file.fileno())
            with renaming or nullcontext():
                rename(partial, path)
        finally:
            with suppress(OSError):
                partial.unlink()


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
    """Write safetensors. That library's own writers copy everything twice, or hide the cause of a failed write."""
    if not world.current().is_main:
        return
    order = sorted(tensors, key=lambda key: (-tensors[key].element_size(), key))  # So that each is aligned.
    own = {key: tensors[key].detach().cpu().contiguous() for key in order}
    header: dict[str, Any] = {"__metadata__": {"foveal": f"{_checksum(own)}/{belongs_to}"}}
    end = 0
    for key, x in own.items():
        header[key] = {"dtype": _TYPES[x.dtype], "shape": list(x.shape), "data_offsets": [end, end := end + x.nbytes]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    write_bytes(path, len(text).to_bytes(8, "little"), text, *map(_bytes_of, own.values()), renaming=renaming)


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
