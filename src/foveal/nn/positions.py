"""Positions, times and coordinates may be as large as Unix times, which float32 rounds to 128 seconds.

So differences are taken, and phases reduced, in the type that was given. Only those results are downcast.
"""

import math

import torch
from torch import Tensor

from foveal.ops.backend import upcast
from foveal.ops.exported import is_exporting

_LIMB = 2**21  # Three of these make an int64, and float64 multiplies one with 32 bits to spare.


def lossless(positions: Tensor) -> Tensor:
    """Cast to int64, float64 or float32, whichever loses nothing."""
    return upcast(positions) if positions.is_floating_point() else positions.long()


def finest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64  # Apple's GPUs have no float64.


def position_range(start: int, length: int, device: torch.device) -> Tensor:
    """start, start + 1, ... in float64; in export in float32, since not every runtime has float64."""
    return torch.arange(start, start + length, device=device).to(
        torch.float32 if is_exporting() else finest_dtype(device)
    )


def difference(positions: Tensor, origin: Tensor) -> Tensor:
    """positions - origin, as floats. torch itself would subtract a float32 from an int64 in float32."""
    if positions.is_floating_point() and origin.is_floating_point():
        return upcast(positions) - upcast(origin)
    finest = finest_dtype(positions.device)
    if positions.is_floating_point() or origin.is_floating_point():
        return positions.to(finest) - origin.to(finest)
    return (positions - origin).to(finest)


def phases(positions: Tensor, frequencies: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    """positions × frequencies / scale, modulo 2π. The two broadcast, and the positions come from `lossless`."""
    if positions.dtype == torch.float32 or positions.is_mps:  # The product rounds no more than such positions have.
        return (positions.to(dtype) / scale) * frequencies.to(dtype)
    turn = 2 * math.pi * scale  # The converter to ONNX would round a plain number to float32.
    rates = frequencies.double() / (torch.tensor(turn, dtype=torch.float64) if is_exporting() else turn)
    if positions.is_floating_point():
        turns = positions * rates
    else:  # Even float64 would round nanoseconds. Whole turns drop out of each limb's frequency, which is exact.
        sizes, turns = positions.abs(), rates.new_zeros(())
        for unit in (1, _LIMB, _LIMB**2):
            turns = turns + (sizes // unit % _LIMB * positions.sign()) * (rates * unit).frac()
    return (turns.frac() * (2 * math.pi)).to(dtype)
