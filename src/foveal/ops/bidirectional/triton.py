"""The Triton kernels of bi-directional attention and its one-sided form, as torch ops."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import gpu, self_test
from foveal.ops.bidirectional import op
from foveal.ops.exported import is_exporting
from foveal.ops.gpu_choice import Kernel, triton_runs, triton_wanted

# A head's latents stay in shared memory, float32 ones as two TF32 halves. Widths count as at least 32.
_MAX_ELEMENTS, _MAX_IN_FLOAT32, _MAX_WIDTH = 8192, 2048, 128
_TARGET_PROGRAMS = 1536  # Programs that fill a large GPU a few times over.
_MIN_TILES = 4  # Tiles per part. With fewer, joining the parts costs more than splitting saves.
_JOINED_ROWS, _WGMMA_ROWS = 16, 64


def _beats_sdpa(r_tokens: Tensor, mask: Tensor | None) -> bool:
    """Whether the input is large enough to beat two SDPA calls, as measured on an H200. SDPA is slowest in float32."""
    if r_tokens.is_cpu:
        return False
    rows = r_tokens.numel() // r_tokens.shape[3]
    return rows >= (400_000 if r_tokens.dtype == torch.float32 else 2_000_000 if mask is None else 1_000_000)


def chosen(r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, mask: Tensor | None) -> bool:
    kernel_name: Kernel = "one-sided" if v_latents is None else "bidirectional"
    large = v_latents is not None and not is_exporting() and _beats_sdpa(r_tokens, mask)
    if not (triton_wanted(kernel_name, r_latents, large=large) and r_latents.numel() and r_tokens.numel()):
        return False
    latents, width, too_large = gpu.next_power_of_2(r_latents.shape[2]), gpu.next_power_of_2(r_latents.shape[3]), None
    limit = _MAX_IN_FLOAT32 if r_latents.dtype == torch.float32 else _MAX_ELEMENTS
    # 128 latents of width 64 hit the race that `_stages` avoids. They stay refused until the fix has run on a GPU.
    if width > _MAX_WIDTH or latents * max(width, 32) > limit or (latents > 64 and width > 32):
        too_large = (
            "The Triton kernel takes up to 256 latents in heads of width 32, or 64 of width 128; in float32, "
            "64 of width 32, 32 of width 64 or 16 of width 128."
        )
    return triton_runs(
        kernel_name,
        r_latents,
        too_large,
        (r_latents.dtype, latents, gpu.concrete(r_latents.shape[3]), mask is not None),
    )


def exchange(*inputs: Tensor | None) -> tuple[Tensor, Tensor]:
    return forward(*inputs)[:2]


def _plan(r_latents: Tensor, r_tokens: Tensor, *, backward: bool) -> tuple[int, tuple[Any, ...], dict[str, Any]]:
    """The number of parts, then the sizes and the options that both kernels end with."""
    (batch, heads, latents, width), tokens = r_latents.shape, r_tokens.shape[2]
    rows, columns, fp32 = gpu.next_power_of_2(latents), gpu.next_power_of_2(width), r_latents.dtype == torch.float32
    small = rows * max(columns, 32) <= 2048
    tile = 64 if small and not (fp32 and (backward or columns > 32)) else 32
    if rows > 128 or (columns > 64 and (fp32 or (backward and rows > 32))):
        tile = 16  # So that every shape fits the 99 KB of shared memory that sm_86 and sm_89 give a program.
    parts = max(1, min(_TARGET_PROGRAMS // (batch * heads), gpu.cdiv(tokens, tile) // _MIN_TILES))
    span = gpu.cdiv(tokens, tile * parts) * tile
    options = {"LATENTS": rows, "TILE": tile, "WIDTH": columns, "PRECISION": gpu.precision(r_latents.dtype)}
    options |= {"num_warps": 4 if small else 8, "num_stages": _stages(rows, tile, fp32, backward)}
    return gpu.cdiv(tokens, span), (width**-0.5, heads, latents, tokens, span, width), options


def _stages(rows: int, tile: int, fp32: bool, backward: bool) -> int:
    """Triton's `num_stages`: how far loads run ahead of the matmuls. With 1, nothing is copied asynchronously.

    On Hopper a matmul with 64 rows or more is an asynchronous wgmma, and a smaller one is not. A tile that feeds both
    kinds gets a buffer too few, and Triton 3.6 to 3.8 then start to refill it while a wgmma may still be reading it.
    """
    if (rows < _WGMMA_ROWS) != (tile < _WGMMA_ROWS) or (fp32 and backward):
        return 1
    return 2 if fp32 else 3


def _parts(like: Tensor, count: int) -> Tensor:
    """Buffers for partial results. With one part they stay unwritten, and only avoid a second compilation."""
    batch, heads, latents, width = like.shape
    return like.new_empty(batch * heads if count > 1 else 1, count, latents, width, dtype=torch.float32)


def _inputs(*inputs: Any) -> list[Any]:
    *tensors, mask = inputs
    (batch, heads, _, width), tokens, like = tensors[0].shape, tensors[2].shape[-2], tensors[0]
    gpu.require(like, like.shape, gpu.DTYPES, *tensors[:2])
    gpu.require(like, (batch, heads, tokens, width), gpu.DTYPES, *tensors[2:])
    gpu.require(like, (batch, tokens), (torch.bool,), mask)
    return [*map(gpu.strided_input, tensors), None if mask is None else gpu.contiguous_input(mask).view(torch.uint8)]


def _forward(
    r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, v_tokens: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    from foveal.ops.bidirectional import triton_kernels

    inputs = _inputs(r_latents, v_latents, r_tokens, v_tokens, mask)
    (batch, heads, latents, width), device = r_latents.shape, r_latents.device
    to_latents, to_tokens, log_sum = op.outputs(r_latents, v_latents, r_tokens)
    count, sizes, options = _plan(r_latents, r_tokens, backward=False)
    parts = gpu.strided(_parts(r_latents, count))
    log_sums = log_sum if count == 1 else log_sum.new_empty(batch * heads, count, latents)
    written = gpu.strided(to_latents), None if v_latents is None else gpu.strided(to_tokens), log_sums, parts
    gpu.launch(triton_kernels.forward, (batch * heads, count), device, *inputs, *written, *sizes, **options)
    if count > 1:
        grid = batch * heads, gpu.cdiv(latents, _JOINED_ROWS)
        joined = parts, log_sums, written[0], log_sum, heads, latents, count, width
        gpu.launch(triton_kernels.join, grid, device, *joined, ROWS=_JOINED_ROWS, WIDTH=options["WIDTH"])
    return to_latents, to_tokens, log_sum


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    from foveal.ops.bidirectional import triton_kernels

    r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, log_sum, g_latents, g_tokens = arguments
    saved = *_inputs(r_latents, v_latents, r_tokens, v_tokens, mask), gpu.strided(to_latents), log_sum.contiguous()
    grads, both, (batch, heads) = op.gradients(*arguments), v_latents is not None, r_latents.shape[:2]
    gpu.require(r_latents, r_latents.shape, gpu.DTYPES, to_latents, g_latents)
    gpu.require(r_latents, r_tokens.shape, gpu.DTYPES, g_tokens if both else None)
    gpu.require(r_latents, r_latents.shape[:3], gpu.FLOAT32, log_sum)
    count, sizes, options = _plan(r_latents, r_tokens, backward=True)
    parts = _parts(r_latents, count), _parts(r_latents, count) if both else None
    given = *saved, gpu.strided_input(g_latents), gpu.strided_input(g_tokens if both else None)
    rest = grads[0], grads[1] if both else None, *grads[2:], *parts
    grid = batch * heads, count
    gpu.launch(triton_kernels.backward, grid, r_latents.device, *given, *map(gpu.strided, rest), *sizes, **options)
    for grad, part in zip(grads, parts, strict=False):
        if count > 1 and part is not None:
            grad.copy_(part.sum(1).view(grad.shape))
    return grads


forward, backward = op.define("triton_bidirectional", _forward, _backward, gpu.DEVICES)


def _case(
    both: bool, generator: torch.Generator, dtype: torch.dtype, latents: int, width: int, masked: bool
) -> self_test.Case:
    """Several parts, of which the last ends within a tile. With a mask, one sample is empty and padding is NaN."""
    tokens = 2 * 64 * _MIN_TILES - 5
    r_latents, v_latents = torch.randn(2, 2, 2, latents - 1, width, generator=generator).to(dtype)
    pair, mask = torch.randn(2, 2, 2, tokens, width, generator=generator).to(dtype), None
    if masked:
        mask = torch.rand(2, tokens, generator=generator) < torch.tensor([[0.7], [0.0]])
        pair = pair.where(mask[:, None, :, None], torch.nan)
    inputs = r_latents, v_latents if both else None, *pair, mask
    return self_test.Case(lambda *x: exchange(*x)[: 1 + both], op.plain, inputs)


self_test.CASES["bidirectional"], self_test.CASES["one-sided"] = partial(_case, True), partial(_case, False)
