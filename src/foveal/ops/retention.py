"""Retention in chunks. It is batched matrix products on any device, so it has no kernel of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import full_precision, widened
from foveal.ops.exported import is_exporting, recur

CHUNK = 64


def fading(clock: Float[Tensor, "*b n"], start: int = 0) -> Float[Tensor, "*b rows n"]:
    """exp(clock[s] - clock[t]) where s <= t, and 0 elsewhere, for each t from `start`."""
    gaps = clock[..., None, :] - clock[..., start:, None]
    return gaps.tril(start).exp().tril(start)  # Masked before the exponential too, which would overflow.


def retention(
    q: Float[Tensor, "b h l d"],
    k: Float[Tensor, "b h l d"],
    v: Float[Tensor, "b h l d"],
    ticks: Float[Tensor, "#b h l"] | None,
    state: Float[Tensor, "b h d d"] | None = None,
) -> tuple[Float[Tensor, "b h l d"], Float[Tensor, "b h d d"]]:
    """Z = exp(-ticks[t]) · Z + k[t] v[t]ᵀ / √d, and y[t] = Zᵀ q[t]. Returns y and the last Z, in at least float32."""
    if is_exporting():
        return _of_any_length(q, k, v, q.new_zeros(1, *q.shape[1:3]) if ticks is None else ticks, state)
    length, width = q.shape[2:]
    count = max(1, (length + CHUNK - 1) // CHUNK)
    size = max(1, (length + count - 1) // count)
    extra = count * size - length  # Padding adds nothing to the state, and takes no time.

    def chunked(x: Tensor) -> Tensor:
        return (F.pad(x, (0, 0, 0, extra)) if extra else x).unflatten(2, (count, size)).contiguous()

    with full_precision(q):
        q, k, v = chunked(widened(q)), chunked(widened(k) * width**-0.5), chunked(widened(v))
        scores, kept = q @ k.mT, None
        if ticks is None:
            y, sums = scores.tril() @ v, k.mT @ v
        else:
            clock = chunked(ticks[..., None]).cumsum(3)  # It starts again in each chunk, and so keeps its digits.
            kept = (-clock).exp()
            y, sums = (scores * fading(clock[..., 0])) @ v, (k * (clock - clock[..., -1:, :]).exp()).mT @ v
        if state is None and count == 1:
            return y.flatten(2, 3)[:, :, :length], sums[:, :, 0]

        states = [torch.zeros_like(sums[:, :, 0]) if state is None else state.to(sums.dtype)]
        shares = [None] * count if kept is None else kept[..., -1:, :].unbind(2)
        for added, share in zip(sums.unbind(2), shares, strict=True):
            states.append(added + states[-1] if share is None else added.addcmul(states[-1], share))
        earlier = q @ torch.stack(states[:-1], 2)
        y = y + earlier if kept is None else y.addcmul(earlier, kept)
        return y.flatten(2, 3)[:, :, :length], states[-1]


def _of_any_length(q: Tensor, k: Tensor, v: Tensor, ticks: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The same with chunks of one size, and the loop over them as an operator."""
    batch, heads, length, width = q.shape
    # If it were traced with one chunk, the graph would never have more.
    count: Any = torch.sym_max(2, (length + CHUNK - 1) // CHUNK)

    def chunked(x: Tensor) -> Float[Tensor, "count b h size d"]:
        return F.pad(widened(x), (0, 0, 0, count * CHUNK - length)).unflatten(2, (count, CHUNK)).movedim(2, 0)

    q, k, v, clock = chunked(q), chunked(k * width**-0.5), chunked(v), chunked(ticks[..., None]).cumsum(3)
    kept, sums = (-clock).exp(), (k * (clock - clock[..., -1:, :]).exp()).mT @ v
    state = q.new_zeros(batch, heads, width, width) if state is None else state
    state, earlier = recur(lambda Z, q, added, share: [added + Z * share, q @ Z], state, [q, sums, kept[..., -1:, :]])
    y = (q @ k.mT * fading(clock[..., 0])) @ v + earlier * kept
    return y.movedim(0, 2).flatten(2, 3).index_select(2, torch.arange(length, device=y.device)), state
