"""What runs on a GPU: a Triton kernel, torch's fused attention, or the reference."""

from typing import Any, Literal

import torch
from torch import Tensor

from foveal.errors import BackendError
from foveal.ops import gpu, self_test
from foveal.ops.backend import chosen_backend, is_transformed
from foveal.ops.exported import is_exporting

Kernel = Literal["scan", "bidirectional", "one-sided", "decayed", "decayed with no decay"]

# Where "auto" prefers torch's fused attention, unless the input is large. benchmarks/gpu.py shows that launching a
# kernel from Python costs more than it saves. Fused attention cannot express the other two kernels.
TORCH_FIRST: frozenset[Kernel] = frozenset({"bidirectional", "one-sided", "decayed with no decay"})


def _transformed() -> bool:
    return not torch.compiler.is_compiling() and is_transformed()


def triton_wanted(kernel_name: Kernel, x: Tensor, *, large: bool = False) -> bool:
    """The cheap first check: whether the backend asks for Triton at all."""
    backend = chosen_backend()
    if backend != "auto":
        return backend == "triton"
    return gpu.is_gpu(x.device) and (large or kernel_name not in TORCH_FIRST) and not is_exporting()


def triton_runs(kernel_name: Kernel, x: Tensor, too_large: str | None, variant: tuple[Any, ...]) -> bool:
    """Whether the kernel can run. `variant` selects the compiled kernel, and is passed to its self-test."""
    reason = too_large
    if x.dtype not in gpu.DTYPES:
        reason = f"The Triton kernels take {' or '.join(map(str, gpu.DTYPES))}, not {x.dtype}."
    elif _transformed():
        reason = "The Triton kernels do not run under torch.func, forward-mode differentiation or torch.jit.trace."
    if chosen_backend() == "auto":
        return reason is None and gpu.is_present(x.device) and self_test.passed(kernel_name, x.device, variant)
    reason = reason or gpu.device_error(x.device)
    if reason and kernel_name != "one-sided":  # That is ordinary attention, which falls back under any backend.
        raise BackendError(f'{reason} Use the backend "auto" or "reference".')
    return reason is None


def fused_attention_runs(x: Tensor) -> bool:
    """Whether torch's fused attention stands in for a kernel that did not run."""
    return chosen_backend() == "auto" and x.device.type != "cpu" and not _transformed()


def plan(device: torch.device | None) -> dict[str, str]:
    """What "auto" would run on a GPU for each public op, if the kernels pass their self-tests."""
    usable = (gpu.import_error() if device is None else gpu.device_error(device)) is None
    ours, fused = ("Triton", "torch SDPA, or Triton if large") if usable else ("reference", "torch SDPA")
    return {"scan": ours, "bi-directional attention": fused, "decayed attention": ours}
