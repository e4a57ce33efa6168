"""Tells whether a weight may have been written to, mostly without reading it.

A tensor's `_version` misses writes through `.data` and NumPy, and an inference tensor has none. Copy-on-write
storage misses none of these: torch drops that mark whenever it hands out a pointer that could be written through.
With no other owner nothing is copied, so the mark serves as a free dirty bit. A pointer that was handed out earlier
would bypass it, so a weight that anything else holds or shares is hashed instead.
"""

import os
import threading
from collections.abc import Hashable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from foveal.nn.fingerprints import are_checked, digest

# Several caches may watch one storage. Whichever marks it again gives it a new token, so that the others notice too.
_tokens: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()
_marks = 0  # How many tokens have been given out.
_memos: WeakKeyDictionary[nn.Module, tuple[tuple[Any, ...], dict[str, Any]]] = WeakKeyDictionary()
_lock = threading.Lock()  # torch's marking and unmarking are not thread-safe.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def version(weight: Tensor) -> Hashable:
    """Equal to an earlier result only if the weight holds the same numbers, in the same type and place."""
    if weight.ndim < 2 and weight.is_cpu:  # Short, and a norm's may also go to a kernel, which would unmark it.
        return digest(weight), weight.dtype
    return _contents(weight), weight.dtype, weight.device, weight.shape, weight.stride(), weight.storage_offset()


def memo_of(module: nn.Module) -> dict[str, Any]:
    """A place for what follows from a small module's weights, which is empty again after any change to them.

    It keeps nothing unless the module is evaluating on a CPU, where hashing them costs as much as a call.
    """
    if module.training or torch.is_grad_enabled() or not are_checked():
        return {}
    modules, weights = [module], list[Any]()
    for part in modules:
        if part._modules:
            modules += [x for x in part._modules.values() if x is not None]
        if part._buffers:
            return {}
        weights += [x for x in part._parameters.values() if x is not None]
    if not all(type(x) is nn.Parameter and x.is_cpu for x in weights):
        return {}
    if (known := _memos.get(module)) and known[0] == _state(weights):
        return known[1]
    for weight in weights:
        _contents(weight)
    state, memo = _state(weights), dict[str, Any]()
    if all(state[1]):
        _memos[module] = state, memo
    return memo


def _state(weights: list[Tensor]) -> tuple[Any, ...]:
    """A marked storage cannot have been written to, unless something has marked it again since."""
    facts = torch._C._is_cow_tensor, torch._C._data_address, Tensor.stride  # type: ignore[attr-defined]
    return _marks, *[list(map(fact, weights)) for fact in facts]


def _contents(weight: Tensor) -> Hashable:
    global _marks
    if weight.is_meta:
        return None
    storage = weight.untyped_storage()
    with _lock:
        if torch._C._is_cow_tensor(weight) and storage in _tokens:  # type: ignore[attr-defined]
            return _tokens[storage]
        _tokens.pop(storage, None)
        if not _marked(weight):
            return digest(weight)
        _marks += 1
        return _tokens.setdefault(storage, object())


def _marked(weight: Tensor) -> bool:
    if _holders(weight) != _UNSHARED:  # One may be a NumPy array or a DLPack capsule.
        return False
    try:
        weight.detach()._lazy_clone()  # type: ignore[attr-defined]
    except RuntimeError:  # The memory is not torch's own: a file's, an array's, or shared between processes.
        return False
    return torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]


def _holders(x: Tensor) -> tuple[int, int]:
    storage = x.untyped_storage()
    return x._use_count(), torch._C._storage_Use_Count(storage._cdata)  # type: ignore[attr-defined]


_UNSHARED = _holders(torch.empty(1, device="cpu"))
