"""The Triton kernels of `decayed_attention`, as torch ops. q, k and v share one type, and the clock is float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import gpu, trial
from foveal.ops.decayed import op
from foveal.ops.gpu_choice import Form, triton_runs, triton_wanted

_MOST_WIDTH = 128


def chosen(q: Tensor, v: Tensor, clock: Tensor | None, lengths: Tensor | None) -> bool:
    form: Form = "decayed without a clock" if clock is None else "decayed"
    if not (triton_wanted(form, v) and q.numel()):
        return False
    width = gpu.exact(v.shape[3])
    too_large = f"The Triton kernel takes heads up to width {_MOST_WIDTH}." if width > _MOST_WIDTH else None
    return triton_runs(form, v, too_large, (v.dtype, width, lengths is not None))


def attend(q: Tensor, k: Tensor, v: Tensor, clock: Tensor | None, lengths: Tensor | None, causal: bool) -> Tensor:
    inputs = q.to(v.dtype), k.to(v.dtype), v, None if clock is None else clock.float().expand(k.shape[:3]), lengths
    return forward(*inputs, causal)[0]


def _launch(kernel: Any, owned: Tensor, inputs: Any, causal: bool, *others: Any, backward: bool) -> None:
    """With a program for each block of the rows of `owned`, which is q or k."""
    (q, *_), (k, *_), *_ = inputs
    (batch, heads, queries, width), wide = q.shape, q.dtype == torch.float32
    columns = gpu.padded(width)
    rows = 32 if wide and backward and columns > 64 else 64
    tile = 32 if wide or backward or columns > 64 else 64
    options = {"ROWS": rows, "TILE": tile, "WIDTH": columns, "PRECISION": gpu.precision(q.dtype)}
    # Where loads run ahead, every product has 64 rows, so Hopper's race of mixed products cannot arise.
    options |= {"num_warps": 4, "num_stages": 1 if wide else 3 if columns <= 64 else 2}
    sizes = width**-0.5, heads, queries, k.shape[2], int(causal), width
    grid = (batch * heads * gpu.blocks(owned.shape[2], rows),)
    gpu.launch(kernel, grid, q.device, *inputs, *others, *sizes, **options)


def _inputs(q: Tensor, k: Tensor, v: Tensor, clock: Tensor | None, lengths: Tensor | None) -> list[Any]:
    batch, heads, queries, width = q.shape
    keys = max(queries, k.shape[-2])  # Every query has its own key.
    gpu.require(q, q.shape, gpu.DTYPES, q)
    gpu.require(q, (batch, heads, keys, width), (q.dtype,), k, v)
    gpu.require(q, (batch, heads, keys), gpu.FLOAT32, clock)
    gpu.require(q, (batch,), (torch.int64, torch.int32), lengths)
    dense = clock, None if lengths is None else lengths.long()
    return [*map(gpu.strided_input, (q, k, v)), *(None if x is None else gpu.dense_input(x) for x in dense)]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    from foveal.ops.decayed import triton_kernels

    *tensors, causal = arguments
    out, log_sum = op.outputs(*tensors)
    _launch(triton_kernels.forward, out, _inputs(*tensors), causal, gpu.strided(out), log_sum, backward=False)
    return out, log_sum


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from foveal.ops.decayed import triton_kernels

    *tensors, out, log_sum, grad, causal = arguments
    dq, dk, dv, d_clock = grads = op.gradients(*tensors)
    inputs, timed = _inputs(*tensors), None if tensors[3] is None else d_clock
    gpu.require(dq, dq.shape, gpu.DTYPES, out, grad)
    gpu.require(dq, dq.shape[:3], gpu.FLOAT32, log_sum)
    shared = log_sum.contiguous(), gpu.strided_input(grad), log_sum.new_empty(log_sum.shape)
    others = gpu.strided(out), *shared, gpu.strided(dq), timed
    _launch(triton_kernels.backward_queries, dq, inputs, causal, *others, backward=True)
    others = *shared, gpu.strided(dk), gpu.strided(dv), timed
    _launch(triton_kernels.backward_keys, dk, inputs, causal, *others, backward=True)
    return grads


forward, backward = op.define("triton_decayed", _forward, _backward, gpu.DEVICES)


def _case(timed: bool, random: torch.Generator, dtype: torch.dtype, width: int, padded: bool) -> trial.Case:
    """Fewer queries than keys, both ending within a tile; once causal and once not."""
    q, k, v = (torch.randn(2, 2, rows, width, generator=random).to(dtype) for rows in (70, 101, 101))
    clock = (0.01 + 0.05 * torch.rand(2, 2, 101, generator=random)).cumsum(2) if timed else None
    return trial.Case(
        lambda *x: [attend(*x, causal) for causal in (True, False)],  # type: ignore[call-arg]
        lambda *x: [op.plain(*x, causal)[0] for causal in (True, False)],  # type: ignore[call-arg]
        (q, k, v, clock, torch.tensor([90, 17]) if padded else None),
    )


trial.CASES["decayed"], trial.CASES["decayed without a clock"] = partial(_case, True), partial(_case, False)
