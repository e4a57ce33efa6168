"""The compiled kernels: whether they loaded, which instruction set they use, and how tensors reach them."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from foveal.errors import BackendError, ConfigError
from foveal.ops import binary

kernels, LOAD_ERROR = binary.load()
FALLBACK = "Until then everything runs as plain PyTorch, more slowly and in more memory."
INSTRUCTION_SETS: tuple[str, ...] = tuple(kernels.instruction_sets()) if kernels else ()  # Fastest first.
MATCHES_BLAS = "avx2" in INSTRUCTION_SETS  # Without AVX2, the platform's BLAS is much faster.
# MKL does not use AVX-512 on AMD's processors, and reaches about half of our speed there.
BEATS_BLAS = kernels is not None and "avx512" in INSTRUCTION_SETS and kernels.is_amd()


def instruction_set() -> str:
    """The fastest that this processor has, unless FOVEAL_ISA names another."""
    name = os.environ.get("FOVEAL_ISA") or INSTRUCTION_SETS[0]
    if name not in INSTRUCTION_SETS:
        raise BackendError(f"FOVEAL_ISA is {name!r}, but this machine runs only: {', '.join(INSTRUCTION_SETS)}.")
    return name


def rows(x: Tensor | None) -> Tensor | None:
    """View as a contiguous matrix, with a row for each token."""
    return None if x is None else x.contiguous().view(-1, x.shape[-1])


def strided_rows(x: Tensor | None) -> Tensor | None:
    """Like `rows`, for kernels that take a row stride, so that half of a projection is not copied."""
    return None if x is None else unit_stride(x).reshape(-1, x.shape[-1])


def contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


def unit_stride(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def num_partial_sums(most: int) -> int:
    """How many partial sums a backward kernel gets: enough to keep the threads busy."""
    return max(1, min(most, 4 * torch.get_num_threads()))


def call(kernel: str, tensors: Sequence[Tensor | None], *scalars: Any) -> Any:
    """Run a kernel, which writes into some of `tensors`. The module files in csrc/ give their order."""
    if kernels is None:
        raise BackendError(LOAD_ERROR)
    try:
        capsules = [None if x is None else to_dlpack(x) for x in tensors]
        return getattr(kernels, kernel)(instruction_set(), torch.get_num_threads(), capsules, *scalars)
    except (ValueError, BufferError) as error:
        # Checking only after a failure keeps the usual call fast. Outputs are our own, so they are never copied here.
        if any(map(_is_misaligned, tensors)):
            return call(kernel, [x.clone() if x is not None and _is_misaligned(x) else x for x in tensors], *scalars)
        given = ", ".join(f"{tuple(x.shape)} {x.dtype} on {x.device}" for x in tensors if x is not None)
        raise ConfigError(f"{kernel} cannot run: {str(error).rstrip('.')}. It got {given}.") from error


def _is_misaligned(x: Tensor | None) -> bool:
    """A tensor that was read from a buffer or a file may start at any byte."""
    return x is not None and x.data_ptr() % x.element_size() != 0


def differentiable_gradients(
    reference: Callable[..., Sequence[Tensor | None]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor]
) -> list[Tensor | None]:
    """Gradients through the reference, for `create_graph=True`: the backward kernels have no derivative."""
    # Views keep the gradients apart when one tensor is given for two arguments.
    inputs = [None if x is None else x.view_as(x) for x in inputs]
    wanted = [x for x in inputs if x is not None and x.requires_grad]
    pairs = [(y, g) for y, g in zip(reference(*inputs), grads, strict=True) if y is not None and y.requires_grad]
    outputs, cotangents = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, cotangents, create_graph=True, allow_unused=True))
    return [next(found) if x is not None and x.requires_grad else None for x in inputs]
