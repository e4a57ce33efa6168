"""Fingerprints of weights, by which a tree's memory or a stream's state is tied to the module that made it."""

import ctypes
import threading
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import xxhash
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.ops.backend import is_transformed

_PLAIN = nn.Parameter, Tensor


class _Checks(threading.local):
    def __init__(self) -> None:
        self.enabled = True


_checks = _Checks()
_identities: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()  # Unlike an id, never used twice.


def digest(x: Tensor) -> bytes:
    """A hash of every byte of `x`."""
    x = x.contiguous() if x.is_cpu else x.detach().cpu().contiguous()
    # Not through NumPy, after which the storage could never be resized, nor `data_ptr`, which counts as a write.
    start = torch._C._data_address(x) + x.storage_offset() * x.itemsize  # type: ignore[attr-defined]
    return xxhash.xxh3_64_digest((ctypes.c_char * x.nbytes).from_address(start))


def are_checked() -> bool:
    return not torch.compiler.is_compiling() and _checks.enabled and not is_transformed()


def fingerprint(module: nn.Module, *settings: float) -> str | None:
    """A hash of `settings` and every weight as float32, so that it is the same on any device and in any wider dtype.

    It reads the weights on each call, since torch counts no write through `.data`. None if they cannot be read.
    """
    if not are_checked():
        return None
    parts, modules = [repr(settings).encode()], [module]
    for part in modules:  # Several times as quick as `state_dict`.
        own = part._parameters
        if part._buffers:
            own = own | {key: x for key, x in part._buffers.items() if key not in part._non_persistent_buffers_set}  # type: ignore[assignment]
        for name in sorted(own):
            if type(x := own[name]) not in _PLAIN:
                continue
            assert x is not None
            if not x.is_cpu and (x.is_meta or (x.is_cuda and torch.cuda.is_current_stream_capturing())):
                return None
            parts.append(digest(x if x.dtype == torch.float32 or x.is_complex() else x.detach().float()))
        if part._modules:
            modules += [child for child in part._modules.values() if child is not None]
    return xxhash.xxh3_64_hexdigest(b"".join(parts))


def differ(one: str | None, other: str | None) -> bool:
    return one is not None and other is not None and one != other


def unchecked() -> AbstractContextManager:
    """Skip fingerprints in this thread, for a memory or state that stays within one call or has just been checked."""
    return nullcontext() if torch.compiler.is_compiling() else _unchecked()


@contextmanager
def _unchecked() -> Iterator[None]:
    previous, _checks.enabled = _checks.enabled, False
    try:
        yield
    finally:
        _checks.enabled = previous


@dataclass(frozen=True)
class Producer:
    """The module that made a stream's state, and its weights at that time."""

    identity: str
    weights: str


def checked_producer(module: nn.Module, before: Producer | None, *settings: float) -> Producer | None:
    """The producer of the stream's next state. Raises if the previous state came from other weights.

    Truncated backpropagation carries a state across optimiser steps, so a module that is training takes its own.
    """
    if (weights := fingerprint(module, *settings)) is None:
        return None
    identity = _identities.get(module) or _identities.setdefault(module, uuid.uuid4().hex)
    if before is None or before.weights == weights:
        return Producer(identity, weights)
    if before.identity != identity:
        raise ConfigError(
            f"This state comes from another model or layer, with other weights than this {type(module).__name__}. "
            "Give each its own state, or start a new stream with None."
        )
    if not (module.training and torch.is_grad_enabled()):
        raise ConfigError(
            f"The weights or scales of this {type(module).__name__} have changed since it made this state. Start a "
            "new stream with None. Only in training mode, with gradients on, does a stream outlast a change."
        )
    return Producer(identity, weights)
