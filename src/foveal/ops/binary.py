"""Finds the compiled kernels, and loads them only if they are intact and were built for this copy of foveal."""

import hashlib
import importlib.util
import os
import struct
from contextlib import suppress
from pathlib import Path
from types import ModuleType

import torch  # Before the kernels, so that they share its OpenMP pool.

INTERFACE = 5  # As in csrc/module.cpp.

_NAME = "foveal._native"
_SOURCES = Path(__file__).parents[3] / "csrc"  # In a checkout.
_ELF = b"\x7fELF"


def load() -> tuple[ModuleType | None, str | None]:
    """The kernels, or else why there are none. FOVEAL_BINARY names a file in place of the installed one."""
    given = os.environ.get("FOVEAL_BINARY")
    spec = importlib.util.spec_from_file_location(_NAME, given) if given else importlib.util.find_spec(_NAME)
    if spec is None or spec.origin is None or spec.loader is None:
        if given:
            return None, f"FOVEAL_BINARY is {given}, which is not an extension module. Name one, or unset it."
        advice = "Install a C++ compiler (GCC, Clang, or clang-cl on Windows), then install foveal again."
        return None, f"foveal's CPU kernels are not built. {advice}"
    try:
        _check_file(Path(spec.origin))
        spec.loader.exec_module(kernels := importlib.util.module_from_spec(spec))
        _check_up_to_date(kernels)
    except (ImportError, OSError) as error:
        cause = str(getattr(error, "strerror", None) or error).removeprefix(f"{spec.origin}: ").rstrip(".")
        return None, f"foveal's CPU kernels did not load from {spec.origin}: {cause}. Install foveal again."
    return kernels, None


def _check_file(path: Path) -> None:
    """Linux loads a truncated library and then dies of SIGBUS, and reports one for another processor as missing."""
    content = path.read_bytes()
    if not content.startswith(_ELF):
        return  # Other systems' loaders say what is wrong.
    with open(torch._C.__file__, "rb") as file:
        torch_header = file.read(20)
    if len(content) >= 20 and (content[4:6], content[18:20]) != (torch_header[4:6], torch_header[18:20]):
        raise ImportError("it was built for another kind of processor")
    with suppress(struct.error, OverflowError):
        start, size, count = struct.unpack_from("=32xQ14xHH", content)  # torch has only 64-bit builds.
        segments = (struct.unpack_from("=8xQ16xQ", content, start + index * size) for index in range(count))
        if all(offset + length <= len(content) for offset, length in segments):
            return
    raise ImportError("it is cut short")


def _check_up_to_date(kernels: ModuleType) -> None:
    if getattr(kernels, "INTERFACE", None) != INTERFACE:
        raise ImportError("it was built for another version of foveal")
    if not (_SOURCES / "kernels.h").is_file():
        return
    for name, _, built in (entry.rpartition(":") for entry in kernels.SOURCES.split()):
        path = _SOURCES / name
        if not path.is_file() or not hashlib.sha256(path.read_bytes()).hexdigest().startswith(built):
            raise ImportError(f"csrc/{name} has changed since it was built")
