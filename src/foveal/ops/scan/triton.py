"""The Triton kernels of the selective scan, as torch ops. u and delta may be half precision; the rest is float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import gpu, self_test
from foveal.ops.backend import needs_grad
from foveal.ops.gpu_choice import triton_runs, triton_wanted
from foveal.ops.scan import op

_GROUP = 8  # The kernels' GROUP of tokens. Forward keeps the state before each group.
_STRIP = 16  # Channels of a program.
_MAX_STATES = 64
_TARGET_PROGRAMS = 1536  # Programs, of one warp each, that fill a large GPU.
_MIN_SEGMENT = 128  # Tokens. A shorter segment is not worth the extra launch.


def chosen(u: Tensor, delta: Tensor, A: Tensor, scale: float | None) -> bool:
    if not (triton_wanted("scan", u) and u.numel() and A.numel()):
        return False
    states = gpu.concrete(A.shape[1])
    channels = 1 if A.shape[0] == 1 else 2 * _STRIP if A.shape[0] % 16 == 0 else 2 * _STRIP - 3  # Triton's three cases.
    too_large = f"The Triton scan takes up to {_MAX_STATES} states." if states > _MAX_STATES else None
    return triton_runs("scan", u, too_large, (u.dtype, _kernel_dtype(delta.dtype), states, scale is not None, channels))


def scan(u: Tensor, delta: Tensor, *rest: Tensor | None, scale: float | None) -> tuple[Tensor, Tensor]:
    inputs: list[Any] = [u, delta.to(_kernel_dtype(delta.dtype)), *(x if x is None else x.float() for x in rest)]
    return forward(*inputs, scale, needs_grad(inputs))[:2]


def _kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype in gpu.DTYPES else torch.float32


class _Plan:
    """How one call is cut into programs, and the arguments that all three kernels end with."""

    def __init__(self, u: Tensor, A: Tensor, scale: float | None) -> None:
        (self.batch, length, channels), states = u.shape, A.shape[1]
        self.strips, width = gpu.cdiv(channels, _STRIP), gpu.next_power_of_2(states, 4)
        wanted = _TARGET_PROGRAMS // (self.batch * self.strips)
        # Segments are each scanned twice, so two would gain nothing.
        span = length if wanted < 3 else max(_MIN_SEGMENT, gpu.cdiv(length, wanted))
        span = gpu.cdiv(length if 2 * span >= length else span, _GROUP) * _GROUP
        self.segments, self.A = gpu.cdiv(length, span), gpu.contiguous_input(A)
        self.sizes = 1.0 if scale is None else float(scale), length, span, channels
        self.options = {"STATES": states, "PADDED": width, "STRIP": _STRIP}
        self.options |= {"SOFTPLUS": scale is not None, "num_warps": max(1, width // 16), "num_stages": 1}

    def launch(self, kernel: Any, *arguments: Any, **options: Any) -> None:
        grid = self.batch * self.strips, self.segments
        gpu.launch(kernel, grid, self.A.device, *arguments, *self.sizes, **self.options, **options)

    def summaries(self, x: Any, delta: Any, keys: Any, *, backward: bool) -> tuple[Tensor, Tensor]:
        from foveal.ops.scan import triton_kernels

        if self.segments == 1:
            return self.A, self.A  # Never read. None in their place would compile the kernels a second time.
        added = self.A.new_empty(self.batch, self.segments, *self.A.shape)
        elapsed = self.A.new_empty(added.shape[:3])
        self.launch(triton_kernels.summarise, x, delta, self.A, keys, added, elapsed, BACKWARD=backward)
        return added, elapsed


def _check(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None) -> None:
    (batch, length, channels), states = u.shape, A.shape[-1]
    gpu.require(u, u.shape, gpu.DTYPES, u, delta)
    gpu.require(u, (channels, states), gpu.FLOAT32, A)
    gpu.require(u, (batch, length, states), gpu.DTYPES, B, C)
    gpu.require(u, (batch, channels, states), gpu.FLOAT32, state)
    gpu.require(u, (channels * states,), gpu.FLOAT32)  # The kernels count a state's elements as one axis.


def _outputs(u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, groups = u.shape[0], gpu.cdiv(u.shape[1], _GROUP) if rest[-1] else 0
    return A.new_empty(u.shape), A.new_empty(batch, *A.shape), A.new_empty(batch, groups, *A.shape)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    from foveal.ops.scan import triton_kernels

    u, delta, A, B, C, state, scale, keep = arguments
    _check(u, delta, A, B, C, state)
    (y, last, chunk_states), plan = _outputs(*arguments), _Plan(u, A, scale)
    u, delta, B, C = map(gpu.strided_input, (u, delta, B, C))
    given = last if state is None else gpu.contiguous_input(state), *plan.summaries(u, delta, B, backward=False)
    written = y, last, chunk_states if keep else last
    plan.launch(triton_kernels.forward, u, delta, plan.A, B, C, *given, *written, int(state is not None), int(keep))
    return y, last, chunk_states


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from foveal.ops.scan import triton_kernels

    u, delta, A, B, C, chunk_states, g_y, g_last, scale, has_state = arguments
    _check(u, delta, A, B, C, g_last)
    gpu.require(u, u.shape, gpu.DTYPES, g_y)
    gpu.require(u, (len(u), gpu.cdiv(u.shape[1], _GROUP), *A.shape), gpu.FLOAT32, chunk_states)
    plan = _Plan(u, A, scale)
    du, d_delta = u.new_empty(u.shape), delta.new_empty(u.shape)
    dA, d_first = (A.new_empty(rows, *A.shape) for rows in (plan.batch * plan.segments, plan.batch * has_state))
    dB, dC = (A.new_empty(plan.batch, plan.strips, *B.shape[1:]) for _ in range(2))
    u, delta, B, C, g_y = map(gpu.strided_input, (u, delta, B, C, g_y))
    given = chunk_states.contiguous(), g_y, dA if g_last is None else gpu.contiguous_input(g_last)
    summaries = plan.summaries(g_y, delta, C, backward=True)
    written = du, d_delta, dA, dB, dC, d_first if has_state else dA
    flags = int(has_state), int(g_last is not None)
    plan.launch(triton_kernels.backward, u, delta, plan.A, B, C, *given, *summaries, *written, *flags)
    return du, d_delta, dA.sum(0), dB.sum(1), dC.sum(1), d_first


forward, backward = op.define("triton_scan", _forward, _backward, _outputs, gpu.DEVICES)


def _case(
    generator: torch.Generator, dtype: torch.dtype, step_dtype: torch.dtype, states: int, softplus: bool, channels: int
) -> self_test.Case:
    """Three segments, of which the last ends within a group."""
    draw, tokens, scale = (
        partial(torch.randn, generator=generator),
        (2, 2 * _MIN_SEGMENT + 3),
        0.5 if softplus else None,
    )
    u, delta, A = draw(*tokens, channels), draw(*tokens, channels) - 4, -draw(channels, states).exp()
    inputs = u.to(dtype), (delta if softplus else delta.exp()).to(step_dtype), A, *draw(2, *tokens, states)
    return self_test.Case(partial(scan, scale=scale), partial(op.plain, scale=scale), [*inputs, draw(2, *A.shape)])


self_test.CASES["scan"] = _case
