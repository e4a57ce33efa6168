"""The fused CPU kernels of bi-directional attention, as torch ops.

Without `v_latents` only the latents are updated, and the tensors that would go with it have no rows.
"""

from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.bidirectional import reference

DTYPES = (torch.float32, torch.bfloat16)


def empty_heads(like: Tensor, wanted: bool = True) -> Tensor:
    """Stored (batch, rows, heads, width), so that joining the heads afterwards copies nothing."""
    batch, heads, rows, width = like.shape
    rows = rows if wanted else 0
    return like.new_empty_strided((batch, heads, rows, width), (rows * heads * width, width, heads * width, 1))


def _outputs(r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    log_sum = r_latents.new_empty(r_latents.shape[:3], dtype=torch.float32)
    return empty_heads(r_latents), empty_heads(r_tokens, v_latents is not None), log_sum


def _forward(
    r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, v_tokens: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    to_latents, to_tokens, log_sum = _outputs(r_latents, v_latents, r_tokens)
    inputs = r_latents, v_latents, r_tokens, v_tokens, None if mask is None else mask.contiguous()
    native.call("bidirectional", [*inputs, to_latents, log_sum, None if v_latents is None else to_tokens])
    return to_latents, to_tokens, log_sum


def _gradients(r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (
        empty_heads(r_latents),
        empty_heads(r_latents, v_latents is not None),
        empty_heads(r_tokens),
        empty_heads(r_tokens),
    )


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    r_latents, v_latents, r_tokens, v_tokens, mask, to_latents, log_sum, g_latents, g_tokens = arguments
    grads = _gradients(*arguments)
    both = v_latents is not None
    saved = r_latents, v_latents, r_tokens, v_tokens, None if mask is None else mask.contiguous(), to_latents
    given = log_sum.contiguous(), g_latents, g_tokens if both else None
    native.call("bidirectional_backward", [*saved, *given, grads[0], grads[1] if both else None, *grads[2:]])
    return grads


_INPUTS = "Tensor r_latents, Tensor? v_latents, Tensor r_tokens, Tensor v_tokens, Tensor? mask"

# Returns both updates, and the log of each latent's softmax denominator, which carries no gradient.
forward = native.define("bidirectional", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", kernel=_forward, fake=_outputs)
backward = native.define(
    "bidirectional_backward",
    f"({_INPUTS}, Tensor to_latents, Tensor log_sum, Tensor g_latents, Tensor g_tokens)"
    " -> (Tensor, Tensor, Tensor, Tensor)",
    kernel=_backward,
    fake=_gradients,
)


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    to_latents, _, log_sum = output
    ctx.mark_non_differentiable(log_sum)
    # A copy, which is small, so that the caller may change the result in place as with the reference.
    ctx.save_for_backward(*inputs, to_latents.detach().clone(), log_sum)


def _reference(r_latents: Tensor, v_latents: Tensor | None, *tokens: Any) -> tuple[Tensor, Tensor | None]:
    if v_latents is None:
        return reference.attention(r_latents, *tokens), None
    return reference.bidirectional_attention(r_latents, v_latents, *tokens)


def _differentiate(ctx: Any, g_latents: Tensor, g_tokens: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return tuple(native.differentiable_gradients(_reference, saved[:5], (g_latents, g_tokens)))
    r_latents, v_latents, r_tokens, v_tokens = backward(*saved, g_latents, g_tokens)
    return r_latents, None if saved[1] is None else v_latents, r_tokens, v_tokens, None


torch.library.register_autograd("foveal::bidirectional", _differentiate, setup_context=_save)
