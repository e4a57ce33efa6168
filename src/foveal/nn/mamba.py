"""The De-focus Mamba mixer (Tao et al., 2024). Parameters have the authors' names."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.causal import CausalMixer, Decay, Rope
from foveal.nn.fingerprints import Producer
from foveal.nn.fused import project
from foveal.nn.heads import wide_dtype
from foveal.nn.init import normal_linear
from foveal.nn.options import checks_options
from foveal.nn.positions import phases
from foveal.nn.stock import stock_parameters
from foveal.ops.backend import no_autocast, upcast
from foveal.ops.causal_conv import causal_conv
from foveal.ops.gated_norm import gated_norm
from foveal.ops.scan import scan


class MambaState(NamedTuple):
    hidden: Float[Tensor, "b e n"]
    recent: Float[Tensor, "b taps e"]  # The convolution's last inputs.
    position: int
    producer: Producer | None = None


def _is_causal_depthwise(conv: nn.Conv1d) -> bool:
    layout = conv.stride, conv.dilation, conv.padding, conv.padding_mode
    return layout == ((1,), (1,), (conv.kernel_size[0] - 1,), "zeros") and conv.groups == conv.in_channels


class DefocusMamba(CausalMixer):
    """Mamba with a learnable rotation of its keys and queries, and a norm after the scan. No norm before, no residual.

    Args:
        dim: Width of the tokens.
        inner_dim: Channels of the scan; twice `dim` by default.
        state_size: States of each channel. Even, unless `rope` is "none".
        dt_rank: Rank of the projection that gives each token's step size.
        conv_kernel: Tokens that the convolution reads.
        group_size: Channels that are normed together. Default: the largest divisor of `inner_dim` up to 64.
        decay: "data" is the paper's, with a step for each token. The others have one step for each channel.
        rope: Whether the frequencies are learned, fixed, or there is no rotation.
        rope_scale: Divides the positions, for another resolution.
        delta_scale: Divides the steps, likewise.
    """

    _state_type = MambaState
    A_log: Tensor
    freq: Tensor
    dt_bias: Tensor

    @checks_options
    def __init__(
        self,
        dim: int,
        *,
        inner_dim: int | None = None,
        state_size: int = 16,
        dt_rank: int = 48,
        conv_kernel: int = 4,
        group_size: int | None = None,
        decay: Decay = "data",
        rope: Rope = "learned",
        rope_scale: float = 1.0,
        delta_scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(dim, decay, rope, rope_scale, delta_scale)
        inner = 2 * dim if inner_dim is None else inner_dim
        self.group_size = max(size for size in range(1, 65) if inner % size == 0) if group_size is None else group_size
        if inner % self.group_size:
            raise ConfigError(f"group_size must divide the inner width, {inner}; got {group_size}.")
        if rope != "none" and state_size % 2:
            raise ConfigError(f"The rotation takes states in pairs, so state_size must be even; got {state_size}.")
        self.state_size, self.dt_rank = state_size, dt_rank if decay == "data" else 0

        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = normal_linear(dim, 2 * inner, bias=False, **factory)
        self.conv1d = nn.Conv1d(inner, inner, conv_kernel, padding=conv_kernel - 1, groups=inner, **factory)
        self.x_proj = normal_linear(inner, self.dt_rank + 2 * state_size, bias=False, **factory)
        steps = torch.logspace(-3, -1, inner, dtype=torch.float64).expm1().log()
        if decay == "data":
            self.dt_proj = nn.Linear(dt_rank, inner, **factory)
            with torch.no_grad():
                self.dt_proj.bias.copy_(steps)
        else:
            self._register("dt_bias", steps, learned=decay == "learned", **factory)
        counts = torch.arange(1, state_size + 1, dtype=torch.float64)
        if decay != "none":
            self._register("A_log", counts.log().repeat(inner, 1), learned=decay != "fixed", **factory)
        if rope != "none":
            self._register("freq", (100 ** (-counts / state_size) - 0.01) / 0.99, learned=rope == "learned", **factory)
        self.D = nn.Parameter(torch.ones(inner, **factory))
        self.out_proj = normal_linear(inner, dim, bias=False, **factory)

    def _mix(
        self, x: Tensor, positions: Tensor, state: MambaState | None, *, lengths: Tensor | None, streaming: bool
    ) -> tuple[Tensor, MambaState | None]:
        a, z = project(x, self.in_proj).chunk(2, -1)
        a = a if state is None else torch.cat([state.recent, a], 1)
        u = self._convolve(a) if state is None else self._convolve(a)[:, state.recent.shape[1] :]
        delta, A, B, C = self._selection(u.to(z.dtype), positions)
        y, hidden = scan(u, delta, A, B, C, state and state.hidden, 1 / self.delta_scale)
        y = project(gated_norm(y, z, u=u, skip=self.D, group=self.group_size), self.out_proj)
        if not streaming:
            return y, None
        # A copy, since a view would keep all the new tokens alive.
        recent = a[:, max(0, a.shape[1] - self._conv_history()) :].clone()
        return y, MambaState(hidden, recent, (state.position if state else 0) + x.shape[1])

    def _state_fits(self, state: MambaState) -> bool:
        taps = min(state.position, self._conv_history())
        return state.hidden.shape[1:] == (len(self.D), self.state_size) and state.recent.shape[1] == taps

    def _conv_history(self) -> int:
        """How many earlier tokens the convolution reads. An adapter may wrap the real convolution."""
        own = (part for part in self.conv1d.modules() if isinstance(part, nn.Conv1d))
        return max(part.dilation[0] * (part.kernel_size[0] - 1) for part in own)

    def _convolve(self, a: Tensor) -> Tensor:
        conv = self.conv1d
        if (stock := stock_parameters(conv, nn.Conv1d)) and _is_causal_depthwise(conv):
            weight, bias = stock
            return causal_conv(a, weight[:, 0], bias)  # type: ignore[index, arg-type]
        return upcast(F.silu(conv(a.mT)[..., : a.shape[1]].mT))

    def _selection(self, u: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The step before its softplus, the decay rates, the keys and the queries."""
        rotated = self._project_rotated(u, self.x_proj, positions, self.dt_rank)
        projected = project(u, self.x_proj) if rotated is None else rotated
        rank, pair = projected.split([self.dt_rank, 2 * self.state_size], -1)
        delta = project(rank, self.dt_proj) if self.decay == "data" else self.dt_bias.expand_as(u)
        pair = upcast(pair).unflatten(-1, (2, self.state_size))
        if self.rope != "none" and rotated is None:
            cos, sin = self._table(self._rotation, u, positions).split(1, 2)
            pair = (pair * cos).addcmul(torch.stack([pair[..., 1::2], pair[..., ::2]], -1).flatten(-2), sin)
        B, C = pair.unbind(2)
        return delta, self._table(self._rates, u, positions[:, :0]), B, C

    def _rotation(self, positions: Tensor) -> Tensor:
        """The two members of a pair have different frequencies, as in the authors' code. That is no true rotation."""
        angles = phases(positions[..., None, None], self.freq, wide_dtype(self.freq), self.rope_scale)
        sin = angles.sin()
        return torch.cat([angles.cos(), torch.stack([-sin[..., ::2], sin[..., 1::2]], -1).flatten(-2)], 2)

    def _rates(self, _: Tensor) -> Float[Tensor, "e n"]:
        return (
            upcast(self.D).new_zeros(len(self.D), self.state_size)
            if self.decay == "none"
            else -upcast(self.A_log).exp()
        )

    def _weights(self, x: Tensor, positions: Tensor, lengths: Tensor | None, start: int) -> Tensor:
        """The magnitude of the scan's weights, averaged over each group of channels, without convolution or gate."""
        a, _ = self.in_proj(x).chunk(2, -1)
        delta, A, B, C = self._selection(self._convolve(a).to(a.dtype), positions)
        step, length = F.softplus(upcast(delta)) / self.delta_scale, x.shape[1]
        cum_decay, rows = step.cumsum(1), []
        with no_autocast(x):
            for t in range(start, length):
                decays = ((cum_decay[:, t, None] - cum_decay[:, : t + 1])[..., None] * A).exp()
                row = step[:, : t + 1] * (decays @ (C[:, t, None] * B[:, : t + 1])[..., None])[..., 0]
                rows.append(F.pad(row.abs().unflatten(2, (-1, self.group_size)).mean(3).mT, (0, length - t - 1)))
        return torch.stack(rows, 2) if rows else step.new_zeros(len(x), len(A) // self.group_size, 0, 0)
