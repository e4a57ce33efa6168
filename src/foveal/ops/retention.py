"""Retention in chunks. It is batched matmuls on any device, so it has no kernel of its own."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import no_autocast, upcast
from foveal.ops.exported import is_exporting, scan_op

CHUNK = 64


def decay_matrix(cum_decay: Float[Tensor, "*b n"], start: int = 0) -> Float[Tensor, "*b rows n"]:
    """exp(cum_decay[s] - cum_decay[t]) where s <= t, and 0 elsewhere, for each t from `start`."""
    gaps = cum_decay[..., None, :] - cum_decay[..., start:, None]
    return gaps.tril(start).exp().tril(start)  # Masked before the exponential too, which would overflow.


def _chunk_sizes(length: int) -> tuple[int, int]:
    count = max(1, (length + CHUNK - 1) // CHUNK)
    return count, max(1, (length + count - 1) // count)


def _chunked(x: Tensor) -> Float[Tensor, "b h count size d"]:
    """Padding adds nothing to the state, and does not decay it."""
    count, size = _chunk_sizes(x.shape[2])
    extra = count * size - x.shape[2]
    return (F.pad(x, (0, 0, 0, extra)) if extra else x).unflatten(2, (count, size)).contiguous()


class Decays(NamedTuple):
    """The factors within each chunk. Export has chunks of its own, and reads only the steps."""

    steps: Float[Tensor, "#b h l"]
    between: Any = None  # From each token to each later one.
    from_start: Any = None
    to_end: Any = None

    @classmethod
    def of(cls, steps: Tensor | None) -> "Decays | None":
        if steps is None or is_exporting():
            return None if steps is None else cls(steps)
        summed = _chunked(steps[..., None]).cumsum(3)  # It restarts in each chunk, to keep its precision.
        return cls(steps, decay_matrix(summed[..., 0]), (-summed).exp(), (summed - summed[..., -1:, :]).exp())


def retention(
    q: Float[Tensor, "b h l d"],
    k: Float[Tensor, "b h l d"],
    v: Float[Tensor, "b h l d"],
    decays: Decays | None,
    state: Float[Tensor, "b h d d"] | None = None,
) -> tuple[Float[Tensor, "b h l d"], Float[Tensor, "b h d d"]]:
    """Z = exp(-steps[t]) · Z + k[t] v[t]ᵀ / √d, and y[t] = Zᵀ q[t].

    Returns y and the last Z, in at least float32.
    """
    if is_exporting():
        return _of_any_length(q, k, v, q.new_zeros(1, *q.shape[1:3]) if decays is None else decays.steps, state)
    length, width = q.shape[2:]
    with no_autocast(q):
        q, k, v = _chunked(upcast(q)), _chunked(upcast(k) * width**-0.5), _chunked(upcast(v))
        count, scores, decay = q.shape[2], q @ k.mT, None if decays is None else decays.from_start
        if decays is None:
            y, sums = scores.tril() @ v, k.mT @ v
        else:
            y, sums = (scores * decays.between) @ v, (k * decays.to_end).mT @ v
        if state is None and count == 1:
            return y.flatten(2, 3)[:, :, :length], sums[:, :, 0]

        states = [torch.zeros_like(sums[:, :, 0]) if state is None else state.to(sums.dtype)]
        factors = [None] * count if decay is None else decay[..., -1:, :].unbind(2)
        for added, factor in zip(sums.unbind(2), factors, strict=True):
            states.append(added + states[-1] if factor is None else added.addcmul(states[-1], factor))
        earlier = q @ torch.stack(states[:-1], 2)
        y = y + earlier if decay is None else y.addcmul(earlier, decay)
        return y.flatten(2, 3)[:, :, :length], states[-1]


def _of_any_length(q: Tensor, k: Tensor, v: Tensor, step_decay: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """`retention` for export: chunks have a fixed size, and the loop over them is an operator."""
    batch, heads, length, width = q.shape
    # If it were traced with one chunk, the graph would never have more.
    count: Any = torch.sym_max(2, (length + CHUNK - 1) // CHUNK)

    def chunked(x: Tensor) -> Float[Tensor, "count b h size d"]:
        return F.pad(upcast(x), (0, 0, 0, count * CHUNK - length)).unflatten(2, (count, CHUNK)).movedim(2, 0)

    q, k, v, cum_decay = chunked(q), chunked(k * width**-0.5), chunked(v), chunked(step_decay[..., None]).cumsum(3)
    decay, sums = (-cum_decay).exp(), (k * (cum_decay - cum_decay[..., -1:, :]).exp()).mT @ v
    state = q.new_zeros(batch, heads, width, width) if state is None else state
    state, earlier = scan_op(
        lambda Z, q, added, factor: [added + Z * factor, q @ Z], state, [q, sums, decay[..., -1:, :]]
    )
    y = (q @ k.mT * decay_matrix(cum_decay[..., 0])) @ v + earlier * decay
    return y.movedim(0, 2).flatten(2, 3).index_select(2, torch.arange(length, device=y.device)), state
