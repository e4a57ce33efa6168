"""The selective scan with the signature and the layout of mamba_ssm (Gu and Dao), which needs CUDA."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.ops.backend import upcast
from foveal.ops.scan import scan


def selective_scan_fn(
    u: Float[Tensor, "b d l"],
    delta: Float[Tensor, "b d l"],
    A: Float[Tensor, "d n"],
    B: Tensor,
    C: Tensor,
    D: Float[Tensor, " d"] | None = None,
    z: Float[Tensor, "b d l"] | None = None,
    delta_bias: Float[Tensor, " d"] | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Tensor | tuple[Tensor, Float[Tensor, "b d n"]]:
    """(scan + D · u) · silu(z), in the type of `u`; and with `return_last_state` the state after the last token.

    `B` and `C` are each (b, n, l), or (b, groups, n, l) for equal groups of channels, or (d, n) for all tokens alike.
    The arithmetic is in at least float32.
    """
    _check(u, delta, A, B, C, D, z, delta_bias)
    x, steps = upcast(u), upcast(delta)
    steps = steps if delta_bias is None else steps + delta_bias[:, None]
    scanned = _by_state if 2 in (B.ndim, C.ndim) else _by_group
    y, state = scanned(x.mT, steps.mT, A, B, C, 1.0 if delta_softplus else None)
    y = y.mT if D is None else y.mT + x * D[:, None]
    y = (y if z is None else y * F.silu(upcast(z))).to(u.dtype).contiguous()
    return (y, state) if return_last_state else y


def _by_group(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    B, C = (x[:, None] if x.ndim == 3 else x for x in (B, C))
    groups = torch.broadcast_shapes(B.shape[1:2], C.shape[1:2])[0]
    channels = (x.tensor_split(groups, axis) for x, axis in ((u, 2), (delta, 2), (A, 0)))
    own = (x.expand(-1, groups, -1, -1).mT.unbind(1) for x in (B, C))
    ys, states = zip(*map(partial(scan, state=None, scale=scale), *channels, *own), strict=True)
    return (ys[0], states[0]) if groups == 1 else (torch.cat(ys, 2), torch.cat(states, 1))


def _by_state(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, scale: float | None) -> tuple[Tensor, Tensor]:
    """The kernel shares B and C between channels. A factor for each channel moves out of a scan of one state."""
    ones, total, states = u.new_ones(len(u), 1, u.shape[1]), torch.zeros_like(u), []
    for n in range(A.shape[1]):
        writes, reads = (ones if x.ndim == 2 else x[..., n : n + 1, :] for x in (B, C))
        written, read = (x[:, n] if x.ndim == 2 else 1.0 for x in (B, C))
        y, state = _by_group(u, delta, A[:, n : n + 1], writes, reads, scale)
        total = total + y * written * read
        states.append(state[..., 0] * written)
    return total, torch.stack(states, 2)


def _check(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, *rest: Tensor | None) -> None:
    named = zip(("u", "delta", "A", "B", "C", "D", "z", "delta_bias"), (u, delta, A, B, C, *rest), strict=True)
    given = {name: x for name, x in named if x is not None}
    if not all(isinstance(x, Tensor) and x.is_floating_point() and x.device == u.device for x in given.values()):
        raise ConfigError("The scan takes real floating-point tensors on one device. A complex A is not supported.")
    if u.ndim == 3 and A.ndim == 2:
        (batch, width, length), states = u.shape, A.shape[1]
        groups = max(x.shape[1] if x.ndim == 4 else 1 for x in (B, C))
        either = [(width, states), *((batch, *x, states, length) for x in ((), (1,), (groups,)))]
        shapes: Any = {"A": [(width, states)], "B": either, "C": either, "D": [(width,)], "delta_bias": [(width,)]}
        if groups and not width % groups and all(x.shape in shapes.get(k, [u.shape]) for k, x in given.items()):
            return
    raise ConfigError(
        "u, delta and z must have shape (batch, D, tokens), A (D, N), D and delta_bias (D), and B and C (batch, N, "
        "tokens), (batch, groups, N, tokens) or (D, N); got "
        f"{', '.join(f'{name} {tuple(x.shape)}' for name, x in given.items())}."
    )
