"""The selective scan in plain PyTorch: the specification of its kernel."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.ops.backend import maybe_checkpoint
from foveal.ops.exported import is_exporting, scan_op

CHUNK = 64


class ScanOutput(NamedTuple):
    y: Float[Tensor, "b l e"]
    state: Float[Tensor, "b e n"]


def selective_scan(
    u: Float[Tensor, "b l e"],
    delta: Float[Tensor, "b l e"],
    A: Float[Tensor, "e n"],
    B: Float[Tensor, "b l n"],
    C: Float[Tensor, "b l n"],
    state: Float[Tensor, "b e n"] | None,
    scale: float | None = None,
) -> ScanOutput:
    """With a `scale`, the step is scale * softplus(delta). Backward keeps only the state before each chunk."""
    delta = delta if scale is None else F.softplus(delta) * scale
    state = u.new_zeros(u.shape[0], *A.shape) if state is None else state
    if is_exporting():
        state, y = scan_op(_step, state.mT, [x.transpose(0, 1) for x in _broadcast_inputs(u, delta, B, C)], A.T)
        return ScanOutput(y[:, :, 0].transpose(0, 1), state.mT)
    if u.shape[1] <= CHUNK:
        return _steps(u, delta, B, C, A, state)
    outputs = []
    for chunk in zip(*(x.split(CHUNK, 1) for x in (u, delta, B, C)), strict=True):
        y, state = maybe_checkpoint(_steps, *chunk, A, state)
        outputs.append(y)
    return ScanOutput(torch.cat(outputs, 1), state)


def _steps(u: Tensor, delta: Tensor, B: Tensor, C: Tensor, A: Tensor, h: Tensor) -> ScanOutput:
    decays, inputs = (delta[..., None] * A).exp(), (delta * u)[..., None] * B[:, :, None]
    states = []
    for decay, added in zip(decays.unbind(1), inputs.unbind(1), strict=True):
        states.append(h := added.addcmul(decay, h))
    return ScanOutput(((torch.stack(states, 1) if states else inputs) @ C[..., None])[..., 0], h)


def _broadcast_inputs(u: Tensor, delta: Tensor, B: Tensor, C: Tensor) -> tuple[Tensor, ...]:
    """For a state of (b, n, e): a runtime broadcasts much faster along long rows."""
    return (delta * u)[:, :, None], delta[:, :, None], B[..., None], C[:, :, None]


def _step(h: Tensor, added: Tensor, delta: Tensor, B: Tensor, C: Tensor, A: Tensor) -> list[Tensor]:
    h = (delta * A).exp() * h + B * added
    return [h, C @ h]
