"""Triton: whether it can run here, and how tensors reach its kernels. It is imported on first need."""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor

from foveal.errors import ConfigError
from foveal.ops import native

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
DEVICES = ("cuda", "cpu")  # The CPU is for Triton's interpreter.
FLOAT32 = (torch.float32,)
_MAX_AXIS = 2**30

Function = TypeVar("Function", bound=Callable)


def constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which keeps the call's result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@cache
def _triton() -> ModuleType | str:
    try:
        return import_module("triton")
    except ImportError as error:
        return f"Triton is not installed or did not load ({error}). On Linux it comes with torch's CUDA build."


@constant_result
def import_error() -> str | None:
    found = _triton()
    return found if isinstance(found, str) else None


def version() -> str | None:
    return getattr(_triton(), "__version__", None)


def interpreted() -> bool:
    found = _triton()
    return not isinstance(found, str) and found.knobs.runtime.interpret


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


@constant_result
def is_present(device: torch.device) -> bool:
    """Fake tensors can name a GPU on a machine that has none."""
    return device.type != "cuda" or torch.cuda.is_available()


@constant_result
def device_error(device: torch.device) -> str | None:
    """Why no Triton kernel can take tensors on this device."""
    if absent := import_error():
        return absent
    if device.type == "meta" or not is_present(device) or (device.type == "cpu" and interpreted()):
        return None
    if device.type != "cuda":
        return f"Triton cannot read tensors on {device}. Move them to a GPU, or start Python with TRITON_INTERPRET=1."
    return _too_old(device)


@cache
def _too_old(device: torch.device) -> str | None:
    major, minor = torch.cuda.get_device_capability(device)
    return None if major >= 8 else f"The Triton kernels need compute capability 8.0, and {device} has {major}.{minor}."


def precision(dtype: torch.dtype) -> str:
    """The `input_precision` of `tl.dot`. Three TF32 matmuls are as accurate as float32, and still use tensor cores."""
    if interpreted():
        return "ieee"
    return "tf32x3" if dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32" else "tf32"


def next_power_of_2(size: int, minimum: int = 16) -> int:
    """The smallest power of two >= `size`. Found by comparisons, so that a symbolic size gives a plain int."""
    while minimum < size:
        minimum *= 2
    return minimum


def concrete(size: int) -> int:
    """A plain int, even for a symbolic size."""
    return operator.index(size)


def cdiv(size: int, block: int) -> int:
    return (size + block - 1) // block


def require(like: Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], *tensors: Tensor | None) -> None:
    """Check shapes, dtypes and the device (that of `like`): Triton kernels get raw pointers and use 32-bit counters."""
    for x in tensors:
        if x is not None and (x.shape != shape or x.dtype not in dtypes or x.device != like.device):
            raise ConfigError(
                f"foveal's kernels need {' or '.join(map(str, dtypes))} with shape {tuple(shape)} on {like.device} "
                f"here; got {x.dtype} with shape {tuple(x.shape)} on {x.device}."
            )
    if min(shape) < 1 or max(shape) > _MAX_AXIS:
        raise ConfigError(f"The Triton kernels need axes of 1 to {_MAX_AXIS:,} elements; got {tuple(shape)}.")


def strided(x: Tensor | None) -> tuple[Any, ...] | None:
    """A tensor as the kernels take it: (tensor, *strides). It is copied only if its last axis is not contiguous."""
    return None if x is None else (x := native.unit_stride(x), *x.stride()[:-1])


def strided_input(x: Tensor | None) -> tuple[Any, ...] | None:
    """`strided`, but a slice with unusual alignment is copied.

    Triton compiles different code when addresses and strides are multiples of 16, and a call must run the same code
    that the self-test checked.
    """
    if x is not None:
        aligned = all(stride % 16 == 0 for stride in x.stride()[:-1])
        if x.data_ptr() % 16 or aligned != (x.shape[-1] % 16 == 0):
            x = x.clone(memory_format=torch.contiguous_format)
    return strided(x)


def contiguous_input(x: Tensor) -> Tensor:
    """Like `strided_input`, for a tensor that a kernel takes without strides."""
    return x.clone(memory_format=torch.contiguous_format) if x.data_ptr() % 16 else x.contiguous()


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else nullcontext():  # Triton launches on the current one.
        kernel[grid](*arguments, **options)
