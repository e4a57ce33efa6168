"""Before "auto" trusts a Triton kernel, it compares it with the reference, forward and backward, on a small input."""

import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.ops import gpu


class Case(NamedTuple):
    """Two functions that should agree, and their inputs, on the CPU."""

    kernel: Callable[..., Sequence[Tensor]]
    reference: Callable[..., Sequence[Tensor | None]]
    inputs: Sequence[Tensor | None]


# For each kernel, a function that makes its test case from a random generator and the variant.
CASES: dict[str, Callable[..., Case]] = {}

_passed: set[tuple[Any, ...]] = set()
_failed: set[tuple[str, torch.device]] = set()
_warned: set[str] = set()
_lock = threading.Lock()


@gpu.constant_result
def passed(kernel_name: str, device: torch.device, variant: tuple[Any, ...]) -> bool:
    """Whether a kernel passes its self-test. Each variant is tested once, and a failure disables the kernel there."""
    if (kernel_name, device) in _failed:
        return False
    key = kernel_name, device, variant, torch.backends.cuda.matmul.fp32_precision
    if key in _passed:
        return True
    if _capturing(device):  # Nothing can be read back now, so the test waits for a later call.
        return False
    with _lock:
        if key not in _passed and (kernel_name, device) not in _failed:
            if problem := gpu.device_error(device) or _find_problem(kernel_name, device, variant):
                _failed.add((kernel_name, device))
                _warn(problem)
            else:
                _passed.add(key)
    return key in _passed


def _capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _warn(problem: str) -> None:
    if problem not in _warned:
        _warned.add(problem)
        warnings.warn(f"{problem} foveal runs plain PyTorch instead, which is slower.", RuntimeWarning, stacklevel=2)


def _find_problem(kernel_name: str, device: torch.device, variant: tuple[Any, ...]) -> str | None:
    # torch's modes belong to a thread, so a new one is free of the caller's: inference mode, autocast, fake tensors,
    # a default device, checkpointing's hooks and the compiler's tracing.
    with ThreadPoolExecutor(1) as pool:
        try:
            error, tolerance = pool.submit(_compare, kernel_name, device, variant).result()
        except Exception as failure:  # Triton, ptxas, the C compiler and the driver each raise their own.
            reason = (str(failure).strip().splitlines() or [""])[-1]
            return (
                f"The Triton kernel ({kernel_name}) did not compile or run on {device}: "
                f"{type(failure).__name__}: {reason}."
            )
    if error <= tolerance:
        return None
    return (
        f"The Triton kernel ({kernel_name}) differs from the reference by {error:.1e} on {device}; "
        f"{tolerance:.0e} is allowed."
    )


def _compare(kernel_name: str, device: torch.device, variant: tuple[Any, ...]) -> tuple[float, float]:
    case = CASES[kernel_name](torch.Generator().manual_seed(0), *variant)
    exact = [x.double() if x is not None and x.is_floating_point() else x for x in case.inputs]
    # The caller may be autograd's own thread for the device, which would never get to our backward pass.
    with torch.autograd.set_multithreading_enabled(False):
        found, wanted = results(case.kernel, case.inputs, device), results(case.reference, exact, torch.device("cpu"))
    dtypes = {x.dtype for x in found}
    rounded = torch.float16 in dtypes or (kernel_name != "scan" and gpu.precision(torch.float32) == "tf32")
    return largest_error(found, wanted), 5e-2 if torch.bfloat16 in dtypes else 2e-2 if rounded else 2e-4


def results(function: Callable[..., Any], inputs: Sequence[Tensor | None], device: torch.device) -> list[Tensor]:
    """The outputs, then the gradient in each floating-point input, for cotangents that every type holds exactly."""
    moved = [None if x is None else x.detach().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
    outputs, generator = [y for y in function(*moved) if y is not None], torch.Generator().manual_seed(1)
    cotangents = [(torch.randint(-32, 33, y.shape, generator=generator) / 16).to(y) for y in outputs]
    gradients = torch.autograd.grad(outputs, [x for x in moved if x is not None and x.requires_grad], cotangents)
    return [x.detach() for x in (*outputs, *gradients)]


def largest_error(found: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """The largest error, relative to each tensor's largest value or to 1. NaN anywhere gives NaN."""
    pairs = zip(found, wanted, strict=True)
    return float(torch.stack([(x.to(y) - y).abs().max() / y.abs().max().clamp(min=1) for x, y in pairs]).max())
