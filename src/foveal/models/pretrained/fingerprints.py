"""Fingerprints of weights. They are rounded to bfloat16 first, so that a model loaded in that type matches."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor


def digest(weights: Mapping[str, Tensor], start: str = "") -> str:
    """In the order of their names."""
    found = hashlib.sha256(start.encode())
    for _, weight in sorted(weights.items()):
        found.update(_rounded(weight))
    return found.hexdigest()[:16]


def unordered_digest(weights: Iterable[Tensor], start: str = "") -> str:
    """For another library's modules, which it renames between releases."""
    parts = sorted(hashlib.sha256(_rounded(weight)).digest() for weight in weights if weight.is_floating_point())
    return hashlib.sha256(start.encode() + b"".join(parts)).hexdigest()[:16]


def _rounded(weight: Tensor) -> Any:
    return weight.detach().to("cpu", torch.bfloat16).reshape(-1).contiguous().view(torch.int16).numpy()
