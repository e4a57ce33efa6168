"""Files that are either whole or absent: written aside, flushed, and renamed into place.

Of the processes of a run, only the leader writes.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.parallel import world


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}. Make room, or choose another --out.") from error


def write_bytes(path: Path, content: bytes) -> None:
    if not world.current().leads:
        return
    aside = path.with_name(f".{path.name}.partial")
    with writing(path):
        try:
            with open(aside, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            os.replace(aside, path)
        finally:
            with suppress(OSError):
                aside.unlink()


def write_json(path: Path, data: Any) -> None:
    write_bytes(path, (json.dumps(data, indent=1, ensure_ascii=False) + "\n").encode(errors="backslashreplace"))


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    if not world.current().leads:
        return
    # Copies, because safetensors refuses tensors that share memory.
    copies = {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    write_bytes(path, safetensors.torch.save(copies))


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file if anything inside goes wrong: it may be unreadable, cut short, or edited."""
    try:
        yield
    except ModelError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RecursionError, safetensors.SafetensorError) as error:
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise ModelError(
            f"Cannot read {path}: {str(cause).rstrip('.')}. Restore it from a copy, or train again."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        data = json.loads(path.read_bytes())
        if not isinstance(data, dict):
            raise ValueError("it is not a JSON object")
        return data


def read_tensors(path: Path) -> dict[str, Tensor]:
    with reading(path), safetensors.safe_open(path, "pt") as file:
        # Copies, so that no mapping keeps the file from being replaced.
        return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
