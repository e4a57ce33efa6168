"""The choice between the PyTorch reference and a kernel."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, get_args

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad

from foveal.errors import BackendError, ConfigError
from foveal.ops import gpu, native

Backend = Literal["auto", "reference", "cpu", "triton"]


class _Choice(threading.local):
    # Thread-local like torch's own modes, and unlike a ContextVar, readable by torch.compile.
    def __init__(self) -> None:
        self.backend: Backend = "auto"


_choice = _Choice()
_warn_once = threading.Lock()  # The first thread to take it gives the warning, and never releases it.


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Choose how ops run in this thread.

    "auto" uses a kernel where one supports the input, and the reference elsewhere. "reference" is plain eager PyTorch.
    "cpu" and "triton" run their fused attention and scan kernels, or say why they cannot.
    """
    if name not in get_args(Backend):
        raise ConfigError(f"There is no backend {name!r}. Choose one of: auto, reference, cpu, triton.")
    if name == "triton" and (absent := gpu.import_error()):
        raise BackendError(f'{absent} Use the backend "auto" or "reference".')
    if name == "cpu" and native.LOAD_ERROR:
        raise BackendError(native.LOAD_ERROR)
    previous, _choice.backend = _choice.backend, name
    try:
        yield
    finally:
        _choice.backend = previous


def chosen_backend() -> Backend:
    return _choice.backend


def reference_only() -> bool:
    """Whether the caller asked for plain eager PyTorch."""
    return _choice.backend == "reference"


@gpu.constant_result
def _warn_of_no_kernels() -> None:
    if _warn_once.acquire(blocking=False):
        warnings.warn(f"{native.LOAD_ERROR} {native.FALLBACK}", RuntimeWarning, stacklevel=2)


def _why_no_kernel(x: Tensor, dtypes: tuple[torch.dtype, ...]) -> str | None:
    if not x.is_cpu:
        return f"The CPU kernel cannot read tensors on {x.device}."
    if native.LOAD_ERROR:
        _warn_of_no_kernels()
        return native.LOAD_ERROR
    if x.dtype not in dtypes:
        return f"The CPU kernel takes {' or '.join(map(str, dtypes))}, not {x.dtype}."
    if torch.compiler.is_compiling():
        return None
    if is_transformed():
        return "The CPU kernel does not run under torch.func, forward-mode differentiation or torch.jit.trace."
    return None


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def can_use_kernel(x: Tensor, *dtypes: torch.dtype) -> bool:
    """Whether a CPU kernel that supports `dtypes` may run on `x`. For optimisations that can always fall back."""
    return _choice.backend != "reference" and _why_no_kernel(x, dtypes) is None


def should_use_kernel(x: Tensor, *dtypes: torch.dtype) -> bool:
    """`can_use_kernel` for a public op, which raises if the "cpu" backend was requested and cannot run."""
    if _choice.backend == "cpu" and (reason := _why_no_kernel(x, dtypes)):
        raise BackendError(f'{reason} Use the backend "auto" or "reference".')
    return can_use_kernel(x, *dtypes)


def autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matrix multiplication of `x` would have."""
    device = "cpu" if x.is_cpu else x.device.type  # `is_cpu` is several times faster than `device.type`.
    if x.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def upcast(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def no_autocast(x: Tensor) -> AbstractContextManager:
    """Turns autocast off, for sums that run along a whole sequence."""
    device = x.device.type
    active = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if active else nullcontext()


def needs_grad(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def maybe_checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` under gradient checkpointing, wherever torch allows that."""
    needed = torch.is_grad_enabled() and (torch.compiler.is_compiling() or not is_transformed())
    return checkpoint(function, *arguments) if needed else function(*arguments)


def checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    """Gradient checkpointing whose recomputation uses the backend of the forward pass."""
    if torch.compiler.is_compiling():  # The graph has the choice built in.
        return torch.utils.checkpoint.checkpoint(function, *arguments, use_reentrant=False)
    chosen = use_backend(_choice.backend)
    return torch.utils.checkpoint.checkpoint(chosen(function), *arguments, use_reentrant=False)
