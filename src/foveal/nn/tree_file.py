"""The file of a tree memory. It is untrusted input, so everything is checked but the keys and values."""

import os
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.ops.tree.layout import Layout
from foveal.ops.tree.reference import Tree

_FORMAT = "foveal tree memory 1"
_SINGLE = torch.float32, torch.bfloat16, torch.float16  # Autocast mixes these.


class Builder(NamedTuple):
    """Fingerprints of the weights that built a memory. The first release's files have none."""

    layer: str | None = None
    model: str | None = None  # That of a query model, whose encoder made the layer's tokens.


class Contents(NamedTuple):
    tree: Tree  # With no room for more tokens.
    branching: int
    order: Tensor | None
    origin: Tensor | None
    waiting: Sequence[tuple[Tensor, Tensor | None]]
    builder: Builder


def write(path: Path, contents: Contents) -> None:
    tree, branching, order, origin, waiting, builder = contents
    tensors = {"table": tree.table, "valid": tree.valid, "boxes": tree.boxes, "order": order, "origin": origin}
    for level, (vectors, valid) in enumerate(waiting):
        tensors |= {f"waiting.{level}.vectors": vectors, f"waiting.{level}.valid": valid}
    present = {name: x.detach().cpu().contiguous() for name, x in tensors.items() if x is not None}
    metadata = {"format": _FORMAT, "length": str(tree.layout.length), "branching": str(branching)}
    metadata |= {name: weights for name, weights in builder._asdict().items() if weights}
    # The old file may be mapped, and others may be saving to it too.
    temporary = path.parent / f".{path.name}.{os.getpid()}-{threading.get_ident()}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        safetensors.torch.save_file(present, temporary, metadata)
        with open(temporary, "r+b") as file:
            os.fsync(file.fileno())
        os.replace(temporary, path)
    except (OSError, safetensors.SafetensorError) as error:
        raise ModelError(f"Cannot write {path}: {error}. Make room, or choose another file.") from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def read(path: Path, *, mmap: bool) -> Contents:
    """The table is memory-mapped, and with `mmap` so is the rest."""
    try:
        if not path.is_file():  # Opening a pipe would wait for ever.
            raise ValueError("it is not a file" if path.exists() else "there is no such file")
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError("it is not a tree memory of this version of foveal")
            tensors = {name: _tensor(file, name) for name in file.keys()}  # noqa: SIM118
        builder = Builder(*map(metadata.get, Builder._fields))
        return _checked(tensors, _number(metadata, "length"), _number(metadata, "branching"), builder, mmap=mmap)
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise ModelError(f"Cannot read {path}: {error}. Give a file that TreeMemory.save wrote.") from error


def _tensor(file: Any, name: str) -> Tensor:
    try:
        return file.get_tensor(name)
    except (RuntimeError, TypeError, OverflowError, AttributeError) as error:
        raise ValueError(f"its {name!r} has a shape or a type that torch cannot hold") from error


def _number(metadata: dict[str, str], name: str) -> int:
    text = metadata.get(name, "")
    if not text.isdecimal() or len(text) > 18:
        raise ValueError(f"its {name} is not a whole number in range")
    return int(text)


def _checked(tensors: dict[str, Tensor], length: int, branching: int, builder: Builder, *, mmap: bool) -> Contents:
    table = tensors.pop("table", None)
    if table is None or table.ndim != 3 or table.dtype not in (*_SINGLE, torch.float64):
        raise ValueError("it has no table of keys and values")
    (batch, rows, width), wide = table.shape, torch.promote_types(table.dtype, torch.float32)
    if branching < 2 or width < 2 or width % 2 or rows * width > 2**40:
        raise ValueError("its sizes are out of range")
    layout = Layout.fitting(length, length, branching)
    if rows != layout.offsets()[-1]:
        raise ValueError("its table does not fit its length")

    def take(name: str, dtypes: Sequence[torch.dtype], *shape: int, needed: bool = False) -> Any:
        if (x := tensors.pop(name, None)) is None:
            if needed:
                raise ValueError(f"it has no {name}")
            return None
        if x.shape != (batch, *shape) or x.dtype not in dtypes:
            raise ValueError(f"its {name} does not fit its table")
        if x.dtype == torch.bool and (x.view(torch.uint8) > 1).any():
            raise ValueError(f"its {name} is neither true nor false in places")
        return x if mmap else x.clone()

    axes = tensors["origin"].shape[-1] if "origin" in tensors and tensors["origin"].ndim else 0
    origin = take("origin", (*_SINGLE, torch.float64, torch.long), 1, axes) if axes else None
    boxes = take("boxes", [wide, torch.float64], rows, 2 * axes + 1, needed=True) if axes else None
    valid, order = take("valid", [torch.bool], rows), take("order", [torch.long], length, needed=axes > 0)
    if order is not None and not _is_permutation(order):
        raise ValueError("its order does not name each token once")
    waiting: list[tuple[Tensor, Tensor | None]] = []
    while order is None and (finished := length // branching ** len(waiting)):
        name, count = f"waiting.{len(waiting)}", finished % branching
        vectors = take(f"{name}.vectors", _SINGLE if wide in _SINGLE else [wide], count, width // 2, needed=True)
        waiting.append((vectors, take(f"{name}.valid", [torch.bool], count, needed=valid is not None)))
    if tensors:
        raise ValueError(f"its {min(tensors)!r} does not belong in it")
    return Contents(Tree(layout, table, valid, boxes), branching, order, origin, waiting, builder)


def _is_permutation(order: Tensor) -> bool:
    if ((order < 0) | (order >= order.shape[1])).any():
        return False
    return bool(torch.zeros_like(order, dtype=torch.bool).scatter_(1, order, True).all())
