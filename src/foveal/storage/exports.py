"""Exported files, recognised by the JSON file beside each. In a model folder they are removed with their model."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from foveal.errors import ModelError
from foveal.storage import files, folder

_KEYS = {"format", "inputs", "outputs", "relative_error"}
_IDENTITY = "model_checksum"
_DESCRIPTION = re.compile(r"[^.].*\.(onnx|pt2)\.json", re.IGNORECASE | re.DOTALL)
_RETIRED = re.compile(r"\.(?P<name>.+)\.(?P<identity>[0-9a-f]{8})\.retired", re.DOTALL)


def beside(path: Path) -> Path:
    return path.with_name(f"{path.name}.json")


def _description(path: Path) -> dict[str, Any] | None:
    """None unless foveal exported to this path."""
    with suppress(ModelError):
        if (found := files.read_json(beside(path), folder.MAX_CONFIG_BYTES)).keys() >= _KEYS:
            return found
    return None


def undescribed(out: Path) -> list[str]:
    """Files that are named as the model's exports are, but that foveal does not recognise, and so leaves alone."""
    return sorted(x.name for x in out.glob("model*") if x.suffix in (".onnx", ".pt2") and not _description(x))


def require_room(path: Path, *, overwrite: bool) -> None:
    for file in (path, beside(path)):
        if file.is_dir() or (file.exists() and file.stat().st_size and not _description(path)):
            raise ModelError(f"{file} exists already, and is not an export of foveal's. Choose another --out.")
    for file in (path, beside(path)):
        if os.path.lexists(file) and not overwrite:
            raise ModelError(
                f"{file} exists already. Choose another --out, or pass --overwrite (overwrite=True in Python)."
            )


def write(path: Path, content: bytes, description: Mapping[str, Any], identity: str | None) -> None:
    """In this order, a kill never leaves a file without its own description."""

    @contextmanager
    def described() -> Iterator[None]:
        path.unlink(missing_ok=True)
        files.write_json(beside(path), {**description, _IDENTITY: identity})
        yield

    files.write_bytes(path, content, renaming=described())


def _of(out: Path, *identities: str | None) -> Iterator[Path]:
    """Each file comes before its description."""
    for name in filter(_DESCRIPTION.fullmatch, sorted(os.listdir(out))):
        path = out / name[: -len(".json")]
        if (found := _description(path)) and found.get(_IDENTITY) in identities:
            yield from filter(Path.is_file, (path, out / name))


def remove(out: Path, identity: str | None) -> None:
    for path in _of(out, identity):
        with files.writing(path):
            path.unlink(missing_ok=True)


@contextmanager
def retiring(out: Path) -> Iterator[None]:
    """Wraps the step that may replace the folder's model. Its exports are hidden, until `settle` knows if it did.

    An export that does not name its model, such as a bare module's, counts as this one's.
    """
    if (identity := folder.identity(out)) is None:
        yield
        return
    try:
        for path in _of(out, identity, None):
            files.rename(path, out / f".{path.name}.{identity}.retired")
        yield
    finally:
        settle(out)
    if folder.identity(out) != identity:
        remove(out, identity)  # One that was finished just now.


def settle(out: Path) -> None:
    """Restore the hidden exports if their model is still there, and otherwise delete them."""
    for found in filter(None, map(_RETIRED.fullmatch, sorted(os.listdir(out), reverse=True))):
        with files.writing(path := out / found["name"]):
            if found["identity"] == folder.identity(out) and not os.path.lexists(path):
                files.rename(out / found[0], path)
            else:
                (out / found[0]).unlink()
