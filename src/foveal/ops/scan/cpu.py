"""The fused CPU kernels of the selective scan, as torch ops."""

from typing import Any

from torch import Tensor

from foveal.ops import native
from foveal.ops.backend import needs_grad
from foveal.ops.scan import op

_CHUNK, _WIDTH = 32, 32  # The tokens and the channels of the kernel's tiles.


def _outputs(u: Tensor, delta: Tensor, A: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (batch, length, channels), keep = u.shape, rest[-1]
    chunks, strips = (length + _CHUNK - 1) // _CHUNK if keep else 0, (channels + _WIDTH - 1) // _WIDTH
    return u.new_empty(u.shape), u.new_empty(batch, *A.shape), u.new_empty(batch, chunks, strips, A.shape[1], _WIDTH)


def _inputs(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor) -> list[Tensor | None]:
    return [*map(native.strided_rows, (u, delta)), A.contiguous(), *map(native.strided_rows, (B, C))]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *inputs, state, scale, keep = arguments
    y, last, chunk_states = _outputs(*arguments)
    first = None if state is None else state.contiguous()
    native.call("scan", [*_inputs(*inputs), chunk_states if keep else None, first, native.rows(y), last], len(y), scale)
    return y, last, chunk_states


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    u, delta, A, B, C, chunk_states, g_y, g_last, scale, has_state = arguments
    batch = len(u)
    parts = -(-native.num_partial_sums(batch * chunk_states.shape[2]) // batch)
    du, d_delta, (dB, dC) = u.new_empty(u.shape), u.new_empty(u.shape), u.new_empty(2, parts, *B.shape)
    dA, d_first = u.new_empty(batch, *A.shape), u.new_empty(batch if has_state else 0, *A.shape)
    given = chunk_states.contiguous(), native.strided_rows(g_y), *native.contiguous(g_last)
    written = native.rows(du), native.rows(d_delta), dB, dC, dA, d_first if has_state else None
    native.call("scan_backward", [*_inputs(u, delta, A, B, C), *given, *written], batch, scale)
    return du, d_delta, dA.sum(0), dB.sum(0), dC.sum(0), d_first


forward, backward = op.define("scan", _forward, _backward, _outputs, ["cpu"])


def scan(inputs: list[Any], scale: float | None) -> tuple[Tensor, Tensor, Tensor]:
    return forward(*inputs, scale, needs_grad(inputs))
