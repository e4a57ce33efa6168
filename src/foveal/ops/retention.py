"""Retention in chunks. It is batched matrix products on any device, so it has no kernel of its own."""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import full_precision, widened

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

        states = [torch.zeros_like(sums[:, :, 0]) if state is None else state]
        shares = [None] * count if kept is None else kept[..., -1:, :].unbind(2)
        for added, share in zip(sums.unbind(2), shares, strict=True):
            states.append(added + states[-1] if share is None else added.addcmul(states[-1], share))
        earlier = q @ torch.stack(states[:-1], 2)
        y = y + earlier if kept is None else y.addcmul(earlier, kept)
        return y.flatten(2, 3)[:, :, :length], states[-1]
