"""Bi-directional attention as a torch op: the shapes and the derivative that its CPU and Triton kernels share.

Without `v_latents` only the latents are updated, and the tensors that would go with it have no rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from foveal.ops import native
from foveal.ops.bidirectional import reference
from foveal.ops.registration import Op

_INPUTS = "Tensor r_latents, Tensor? v_latents, Tensor r_tokens, Tensor v_tokens, Tensor? mask"


def empty_heads(like: Tensor, wanted: bool = True) -> Tensor:
    """Stored (batch, rows, heads, width), so that joining the heads afterwards copies nothing."""
    batch, heads, rows, width = like.shape
    rows = rows if wanted else 0
    return like.new_empty_strided((batch, heads, rows, width), (rows * heads * width, width, heads * width, 1))


def outputs(r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Both updates, and the log of each latent's softmax denominator, which carries no gradient."""
    log_sum = r_latents.new_empty(r_latents.shape[:3], dtype=torch.float32)
    return empty_heads(r_latents), empty_heads(r_tokens, v_latents is not None), log_sum


def gradients(r_latents: Tensor, v_latents: Tensor | None, r_tokens: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return (
        empty_heads(r_latents),
        empty_heads(r_latents, v_latents is not None),
        empty_heads(r_tokens),
        empty_heads(r_tokens),
    )


def define(name: str, forward: Callable, backward: Callable, devices: Sequence[str]) -> tuple[Callable, Callable]:
    schema = f"({_INPUTS}) -> (Tensor, Tensor, Tensor)"
    forward = Op(name, schema, kernel=forward, fake=outputs, devices=devices)
    schema = (
        f"({_INPUTS}, Tensor to_latents, Tensor log_sum, Tensor g_latents, Tensor g_tokens)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    backward = Op(f"{name}_backward", schema, kernel=backward, fake=gradients, devices=devices)
    forward.set_derivative(partial(_differentiate, backward), _save)
    return forward, backward


def plain(r_latents: Tensor, v_latents: Tensor | None, *tokens: Any) -> tuple[Tensor, Tensor | None]:
    """The reference, called with the op's arguments."""
    if v_latents is None:
        return reference.attention(r_latents, *tokens), None
    return reference.bidirectional_attention(r_latents, v_latents, *tokens)


def _save(ctx: Any, inputs: tuple[Tensor | None, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    to_latents, _, log_sum = output
    ctx.mark_non_differentiable(log_sum)
    # A copy, which is small, so that the caller may change the result in place as with the reference.
    ctx.save_for_backward(*inputs, to_latents.detach().clone(), log_sum)


def _differentiate(
    backward: Callable, ctx: Any, g_latents: Tensor, g_tokens: Tensor, _: Tensor
) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    if torch.is_grad_enabled():
        return tuple(native.differentiable_gradients(plain, saved[:5], (g_latents, g_tokens)))
    r_latents, v_latents, r_tokens, v_tokens = backward(*saved, g_latents, g_tokens)
    return r_latents, None if saved[1] is None else v_latents, r_tokens, v_tokens, None
