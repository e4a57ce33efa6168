"""The selective scan: argument checks, precision and the choice of backend."""

from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.ops.backend import no_autocast, should_use_kernel
from foveal.ops.scan import cpu, reference, triton
from foveal.ops.scan.reference import ScanOutput


def selective_scan(
    u: Float[Tensor, "b l e"],
    delta: Float[Tensor, "b l e"],
    A: Float[Tensor, "e n"],
    B: Float[Tensor, "b l n"],
    C: Float[Tensor, "b l n"],
    state: Float[Tensor, "b e n"] | None = None,
) -> ScanOutput:
    """Run h = exp(delta · A) · h + delta · B · u along the tokens, and read y = C · h at each.

    `state` is h before the first token; zeros by default. Returns y, in the type of `u`, and h after the last token.
    The state and the arithmetic are float32, or float64 if `u` is, whatever the inputs' types and autocast.
    """
    _check(u, delta, A, B, C, state)
    y, state = scan(u, delta, A, B, C, state)
    return ScanOutput(y.to(u.dtype), state)


def scan(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None, scale: float | None = None
) -> ScanOutput:
    """Unchecked, and y stays in full precision. With a `scale`, the step is scale * softplus(delta)."""
    if triton.chosen(u, delta, A, scale):
        return ScanOutput(*triton.scan(u, delta, A, B, C, state, scale=scale))
    dtype = torch.promote_types(u.dtype, torch.float32)
    inputs: list[Any] = [x if x is None or x.dtype == dtype else x.to(dtype) for x in (u, delta, A, B, C, state)]
    if should_use_kernel(inputs[0], torch.float32) and u.numel() and A.numel():
        return ScanOutput(*cpu.scan(inputs, scale)[:2])
    with no_autocast(u):
        return reference.selective_scan(*inputs, scale)  # type: ignore[call-arg]


def _check(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> None:
    inputs = {"u": u, "delta": delta, "A": A, "B": B, "C": C} | ({} if state is None else {"state": state})
    if not (
        (u.ndim, A.ndim) == (3, 2)
        and u.shape == delta.shape
        and u.shape[2] == A.shape[0]
        and B.shape == C.shape == (*u.shape[:2], A.shape[1])
        and (state is None or state.shape == (u.shape[0], *A.shape))
    ):
        raise ConfigError(
            "u and delta must have shape (batch, tokens, E), A (E, N), B and C (batch, tokens, N), and state "
            f"(batch, E, N); got {', '.join(f'{name} {tuple(x.shape)}' for name, x in inputs.items())}."
        )
    if any(x.device != u.device or not x.is_floating_point() for x in inputs.values()):
        raise ConfigError(
            "The scan's tensors must be floating-point and on one device; "
            f"got {', '.join(f'{name} {x.dtype} on {x.device}' for name, x in inputs.items())}."
        )
