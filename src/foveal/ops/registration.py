"""A kernel as a torch op."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Op:
    """`registered` is the `torch.library` op, which the compiler, fake tensors, modes and the profiler see.

    When none of those is active, a call goes straight to the kernel. A round trip from Python through the dispatcher
    costs more than a small layer's arithmetic.
    """

    def __init__(
        self, name: str, schema: str, *, kernel: Callable, fake: Callable, devices: Sequence[str] = ("cpu",)
    ) -> None:
        # `torch.library.custom_op` costs more per call, and imports the compiler on the first.
        torch.library.define(f"foveal::{name}", schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(f"foveal::{name}", devices, kernel)
        torch.library.register_fake(f"foveal::{name}", fake)
        self.name, self.registered = name, getattr(torch.ops.foveal, name).default
        self._kernel, self._with_autograd = kernel, self.registered

    def set_derivative(self, differentiate: Callable, save: Callable) -> None:
        """As for `torch.library.register_autograd`."""
        torch.library.register_autograd(f"foveal::{self.name}", differentiate, setup_context=save)
        kernel = self._kernel

        def forward(ctx: Any, *inputs: Any) -> Any:
            save(ctx, inputs, output := kernel(*inputs))
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(differentiate)}
        function: Any = type(self.name, (torch.autograd.Function,), methods)
        self._with_autograd = function.apply

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _is_intercepted() or arguments[0].is_meta:
            return self.registered(*arguments)
        requires_grad = False
        for x in arguments:
            if isinstance(x, Tensor):
                if x.is_neg() or not (type(x) is nn.Parameter or _is_plain(x)):  # `z.conj().imag` stores -x.
                    return self.registered(*arguments)
                requires_grad = requires_grad or x.requires_grad
        return (self._with_autograd if requires_grad and torch.is_grad_enabled() else self._kernel)(*arguments)


def is_plain(x: Tensor) -> bool:
    """Whether a kernel that is no torch op may read it: nothing watches torch's calls, and it is ordinary memory."""
    return (type(x) is nn.Parameter or _is_plain(x)) and not x.is_neg() and not torch._C._len_torch_dispatch_stack()


def _is_plain(x: Tensor) -> bool:
    """A batched gradient has no memory, and nor has the gradient that `sgn` returns."""
    return type(x) is Tensor and torch._C._has_storage(x) and not x._is_zerotensor()


def _is_intercepted() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 or torch.autograd._profiler_enabled()
