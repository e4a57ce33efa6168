"""The Triton kernels of `decayed_attention`, as torch ops. q, k and v share one type, and `cum_decay` is float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import gpu, self_test
from foveal.ops.decayed import op
from foveal.ops.gpu_choice import Kernel, triton_runs, triton_wanted

_MAX_WIDTH = 128


def chosen(q: Tensor, v: Tensor, cum_decay: Tensor | None, lengths: Tensor | None) -> bool:
    kernel_name: Kernel = "decayed with no decay" if cum_decay is None else "decayed"
    if not (triton_wanted(kernel_name, v) and q.numel()):
        return False
    width = gpu.concrete(v.shape[3])
    too_large = f"The Triton kernel takes heads up to width {_MAX_WIDTH}." if width > _MAX_WIDTH else None
    return triton_runs(kernel_name, v, too_large, (v.dtype, width, lengths is not None))


def attend(q: Tensor, k: Tensor, v: Tensor, cum_decay: Tensor | None, lengths: Tensor | None, causal: bool) -> Tensor:
    inputs = (
        q.to(v.dtype),
        k.to(v.dtype),
        v,
        None if cum_decay is None else cum_decay.float().expand(k.shape[:3]),
        lengths,
    )
    return forward(*inputs, causal)[0]


def _launch(kernel: Any, owned: Tensor, inputs: Any, causal: bool, *others: Any, backward: bool) -> None:
    """Launch one program for each block of the rows of `owned`, which is q or k."""
    (q, *_), (k, *_), *_ = inputs
    (batch, heads, queries, width), fp32 = q.shape, q.dtype == torch.float32
    columns = gpu.next_power_of_2(width)
    rows = 32 if fp32 and backward and columns > 64 else 64
    tile = 32 if fp32 or backward or columns > 64 else 64
    options = {"ROWS": rows, "TILE": tile, "WIDTH": columns, "PRECISION": gpu.precision(q.dtype)}
    # When loads are pipelined, every matmul has 64 rows, so Hopper's race between mixed sizes cannot arise.
    options |= {"num_warps": 4, "num_stages": 1 if fp32 else 3 if columns <= 64 else 2}
    sizes = width**-0.5, heads, queries, k.shape[2], int(causal), width
    grid = (batch * heads * gpu.cdiv(owned.shape[2], rows),)
    gpu.launch(kernel, grid, q.device, *inputs, *others, *sizes, **options)


def _inputs(q: Tensor, k: Tensor, v: Tensor, cum_decay: Tensor | None, lengths: Tensor | None) -> list[Any]:
    batch, heads, queries, width = q.shape
    keys = max(queries, k.shape[-2])  # Every query has its own key.
    gpu.require(q, q.shape, gpu.DTYPES, q)
    gpu.require(q, (batch, heads, keys, width), (q.dtype,), k, v)
    gpu.require(q, (batch, heads, keys), gpu.FLOAT32, cum_decay)
    gpu.require(q, (batch,), (torch.int64, torch.int32), lengths)
    dense = cum_decay, None if lengths is None else lengths.long()
    return [*map(gpu.strided_input, (q, k, v)), *(None if x is None else gpu.contiguous_input(x) for x in dense)]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    from foveal.ops.decayed import triton_kernels

    *tensors, causal = arguments
    out, log_sum = op.outputs(*tensors)
    _launch(triton_kernels.forward, out, _inputs(*tensors), causal, gpu.strided(out), log_sum, backward=False)
    return out, log_sum


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from foveal.ops.decayed import triton_kernels

    *tensors, out, log_sum, grad, causal = arguments
    dq, dk, dv, d_cum_decay = grads = op.gradients(*tensors)
    inputs, has_decay = _inputs(*tensors), None if tensors[3] is None else d_cum_decay
    gpu.require(dq, dq.shape, gpu.DTYPES, out, grad)
    gpu.require(dq, dq.shape[:3], gpu.FLOAT32, log_sum)
    shared = log_sum.contiguous(), gpu.strided_input(grad), log_sum.new_empty(log_sum.shape)
    others = gpu.strided(out), *shared, gpu.strided(dq), has_decay
    _launch(triton_kernels.backward_queries, dq, inputs, causal, *others, backward=True)
    others = *shared, gpu.strided(dk), gpu.strided(dv), has_decay
    _launch(triton_kernels.backward_keys, dk, inputs, causal, *others, backward=True)
    return grads


forward, backward = op.define("triton_decayed", _forward, _backward, gpu.DEVICES)


def _case(has_decay: bool, generator: torch.Generator, dtype: torch.dtype, width: int, padded: bool) -> self_test.Case:
    """Fewer queries than keys, both ending within a tile; once causal and once not."""
    q, k, v = (torch.randn(2, 2, rows, width, generator=generator).to(dtype) for rows in (70, 101, 101))
    cum_decay = (0.01 + 0.05 * torch.rand(2, 2, 101, generator=generator)).cumsum(2) if has_decay else None
    return self_test.Case(
        lambda *x: [attend(*x, causal) for causal in (True, False)],  # type: ignore[call-arg]
        lambda *x: [op.plain(*x, causal)[0] for causal in (True, False)],  # type: ignore[call-arg]
        (q, k, v, cum_decay, torch.tensor([90, 17]) if padded else None),
    )


self_test.CASES["decayed"], self_test.CASES["decayed with no decay"] = partial(_case, True), partial(_case, False)
