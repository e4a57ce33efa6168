"""The fused CPU kernels of bi-directional attention, as torch ops."""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.bidirectional import op

DTYPES = (torch.float32, torch.bfloat16)


def _forward(
    r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, v_tokens: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    to_latents, to_tokens, log_sum = op.outputs(r_latents, v_latents, r_tokens)
    inputs = r_latents, v_latents, r_tokens, v_tokens, *native.contiguous(mask)
    native.call("bidirectional", [*inputs, to_latents, log_sum, None if v_latents is None else to_tokens])
    return to_latents, to_tokens, log_sum


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, log_sum, g_latents, g_tokens = arguments
    grads = op.gradients(*arguments)
    both = v_latents is not None
    saved = r_latents, v_latents, r_tokens, v_tokens, *native.contiguous(mask), to_latents
    given = log_sum.contiguous(), g_latents, g_tokens if both else None
    native.call("bidirectional_backward", [*saved, *given, grads[0], grads[1] if both else None, *grads[2:]])
    return grads


forward, backward = op.define("bidirectional", _forward, _backward, ["cpu"])
