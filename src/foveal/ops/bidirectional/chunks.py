"""Inference over many tokens a chunk at a time, so that only the result is ever as large as the input."""

from collections.abc import Callable

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from foveal.ops.backend import autocast_dtype, can_use_kernel
from foveal.ops.bidirectional import cpu

# Token elements in a chunk, per two threads. Smaller chunks lose more to Python than they gain in cache.
CHUNK_ELEMENTS = 2**21


def worth_chunking(tokens: Float[Tensor, "b n d"]) -> bool:
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    fits = can_use_kernel(tokens, *cpu.DTYPES) and autocast_dtype(tokens) in cpu.DTYPES
    return fits and tokens.numel() > _chunk_elements()


def _chunk_elements() -> int:
    return CHUNK_ELEMENTS * max(1, torch.get_num_threads() // 2)


def attend_in_chunks(
    r_latents: Float[Tensor, "b h m d"],
    v_latents: Float[Tensor, "b h m d"] | None,
    tokens: Float[Tensor, "b n c"],
    mask: Bool[Tensor, "b n"] | None,
    *,
    project: Callable[[Tensor], tuple[Tensor, ...]],
    finish: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> tuple[Float[Tensor, "b h m d"], Float[Tensor, "b n c"]]:
    """Return the latents' update and the new tokens.

    `project` gives a chunk's references and values. `finish` gives its new tokens from the old ones and their
    update. Without it and `v_latents`, the tokens stay as they are.
    """
    batch, length, width = tokens.shape
    rows = max(1, _chunk_elements() // width)
    group, span = max(1, rows // length), -(-length // -(-length // rows))  # Whole samples, or even parts of one.
    starts = range(0, length, span)
    # Allocated up front: small tensors kept from chunk to chunk would pin the heap, and grow it by gigabytes.
    updates = r_latents.new_empty((len(starts), *r_latents.shape))
    log_sums = r_latents.new_empty((len(starts), *r_latents.shape[:3]), dtype=torch.float32)
    result = tokens if finish is None else torch.empty_like(tokens)
    for first in range(0, batch, group):
        samples = slice(first, first + group)
        latents = r_latents[samples], None if v_latents is None else v_latents[samples]
        for index, start in enumerate(starts):
            where = samples, slice(start, start + span)
            real = None if mask is None else mask[where]
            updates[index, samples], update, log_sums[index, samples] = cpu.forward(
                *latents, *project(tokens[where]), real
            )
            if finish is not None:
                result[where] = finish(tokens[where], update)
    # Each chunk's softmax was normalised by itself. Weigh it by its fraction of the whole denominator.
    return (updates * log_sums.softmax(0)[..., None]).sum(0).to(updates.dtype), result
