"""Untrusted weight files. No code in them runs, and they are loaded only if they fit the model."""

import argparse
import re
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.models.base import Model

# Tensor bytes per file byte. Weights hardly compress, but tied ones may be stored once for many names.
_MAX_EXPANSION = 16


class _Placeholder:
    """Stands in for a NumPy number, such as the best accuracy so far."""

    def __init__(self, *_: Any) -> None: ...

    def __setstate__(self, _: Any) -> None: ...


# BiXT's authors save their arguments, and De-focus's a yacs configuration, which is read as the dictionary that it is.
_SAFE_GLOBALS: list[Any] = [
    argparse.Namespace,
    (OrderedDict, "yacs.config.CfgNode"),
    *((_Placeholder, f"numpy.{name}") for name in ("dtype", "core.multiarray.scalar", "_core.multiarray.scalar")),
]


def read_weights(path: Path, ema: bool = False) -> dict[str, Tensor]:
    """A state dict from safetensors, or from torch's format under `weights_only`. The content says which."""
    try:
        if not path.is_file():
            raise ModelError(f"{path} is not a file. Give a .pth, .pth.tar or .safetensors checkpoint.")
        start, limit = first_bytes(path), _MAX_EXPANSION * path.stat().st_size
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}. Check its name and its permissions.") from error
    saved = _parsed(path, start, limit)
    keys = ("model_ema", "state_dict_ema") if ema else ("state_dict", "model")
    inner = [saved[key] for key in keys if isinstance(saved, dict) and isinstance(saved.get(key), dict)]
    if ema and not inner:
        raise ModelError(f"{path} holds no averaged weights. Leave out --ema (ema= in Python).")
    saved = inner[0] if inner else saved
    if not (saved and isinstance(saved, dict) and all(isinstance(k, str) and _is_plain(x) for k, x in saved.items())):
        raise ModelError(f"{path} holds no state dict. Save the weights alone, or under the key 'state_dict'.")
    _check_unpacked_size(path, sum(x.nbytes for x in saved.values()), limit)
    return {re.sub(r"^(_orig_mod\.|module\.)+", "", key): value.detach() for key, value in saved.items()}


def first_bytes(path: Path) -> bytes:
    """The start of a file. Refuses what a failed download leaves in its place."""
    with open(path, "rb") as file:
        start = file.read(256)
    if not start:
        raise ModelError(f"{path} is empty. Download it again.")
    if start.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        raise ModelError(f"{path} is a web page, perhaps an error or a sign-in form. Download the file itself.")
    return start


def _parsed(path: Path, start: bytes, limit: int) -> Any:
    try:
        if start.startswith(b"PK\x03\x04"):
            with zipfile.ZipFile(path) as archive:
                _check_unpacked_size(path, sum(member.file_size for member in archive.infolist()), limit)
        elif start[8:9] == b"{":
            return safetensors.torch.load_file(path)
        with open(path, "rb") as file, torch.serialization.safe_globals(_SAFE_GLOBALS):
            return torch.load(file, map_location="cpu", weights_only=True)
    except ModelError:
        raise
    except Exception as error:  # Damaged archives and pickles raise many kinds.
        named = re.search(r"GLOBAL (\S+)", str(error))
        cause = f"it holds a pickled {named[1]}, which could run code" if named else "it is damaged or not a checkpoint"
        advice = "Where it was made, save" if named else "Unzip or download it again, or save"
        raise ModelError(f"Cannot read {path}: {cause}. {advice} its state_dict alone as safetensors.") from error


def _is_plain(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided and not (x.is_meta or x.is_quantized or x.is_nested)


def _check_unpacked_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise ModelError(
            f"{path} would unpack to {size:,} bytes, over {_MAX_EXPANSION} times its size, as no real weights do. "
            "Get it again from its authors."
        )


def check_fit(model: Model, weights: Mapping[str, Tensor], source: str | PathLike[str]) -> None:
    """The model may be on the meta device."""
    expected = model.own_state()
    problems = [f"{key} is missing" for key in expected if key not in weights]
    problems += [f"{key} is not expected" for key in weights if key not in expected]
    for key, wanted in expected.items():
        found = weights.get(key, wanted)
        if found.shape != wanted.shape:
            problems.append(f"{key} has shape {tuple(found.shape)}, not {tuple(wanted.shape)}")
        elif wanted.is_floating_point() and not found.is_floating_point():
            problems.append(f"{key} is {found.dtype}, not floating-point")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise ModelError(
            f"{source} does not fit its model: {'; '.join(problems[:3])}{more}. Use a whole, unedited copy."
        )


def load_weights(model: Model, weights: Mapping[str, Tensor], source: str | PathLike[str]) -> None:
    check_fit(model, weights, source)
    model.load_own_state(weights)
