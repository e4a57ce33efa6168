"""De-focus attention and retention (Tao et al., 2024). The authors released neither; these follow their formulas."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.causal import CausalMixer, Decay, Rope, Table
from foveal.nn.fingerprints import Producer
from foveal.nn.fused import project
from foveal.nn.heads import check_heads, join_heads, wide_dtype
from foveal.nn.init import normal_linear
from foveal.nn.options import checks_options
from foveal.nn.positions import difference, phases
from foveal.ops.backend import can_use_kernel, no_autocast, upcast
from foveal.ops.decayed import decayed_attention, reference
from foveal.ops.gated_norm import gated_norm
from foveal.ops.retention import Decays, decay_matrix, retention


class AttentionState(NamedTuple):
    keys: Float[Tensor, "b h n d"]
    values: Float[Tensor, "b h n d"]
    cum_decay: Float[Tensor, "#b h n"] | None
    position: int
    producer: Producer | None = None


class RetentionState(NamedTuple):
    hidden: Float[Tensor, "b h d d"]
    position: int
    producer: Producer | None = None


def rotate(angles: Float[Tensor, "#b l h pairs"], *vectors: Float[Tensor, "b l h d"]) -> list[Tensor]:
    """Rotate each pair of neighbouring channels. The results are at least float32."""
    cos, sin = angles.cos(), angles.sin()
    pairs = [upcast(x).unflatten(-1, (x.shape[-1] // 2, 2)) for x in vectors]
    if can_use_kernel(angles, torch.float32) and not torch.compiler.is_compiling() and pairs[0].numel():
        rotation = torch.complex(cos, sin)  # One pass, not five. Compilers and exporters have no complex numbers.
        return [torch.view_as_real(torch.view_as_complex(x) * rotation).flatten(-2) for x in pairs]
    halves = (x.unbind(-1) for x in pairs)
    return [torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2) for even, odd in halves]


class BandPass(CausalMixer):
    """Heads that each have a decay, and a frequency for each pair of channels."""

    decay_log: Tensor
    freq: Tensor

    def __init__(self, dim: int, num_heads: int, parts: int, options: dict[str, Any], factory: dict[str, Any]) -> None:
        super().__init__(dim, **options)
        check_heads(dim, num_heads)
        self.num_heads, self.head_dim = num_heads, dim // num_heads
        if self.rope != "none" and self.head_dim % 2:
            raise ConfigError(
                f"The rotation takes channels in pairs, but dim / num_heads is {self.head_dim}, an odd width. Choose "
                'other sizes, or rope="none".'
            )
        self.in_proj, self.out_proj = normal_linear(dim, parts * dim, **factory), normal_linear(dim, dim, **factory)
        # RetNet's decays and frequencies, since the paper gives no initial values.
        if self.decay != "none":
            rates = -(-(2.0 ** -torch.arange(5, 5 + num_heads, dtype=torch.float64))).log1p()
            self._register("decay_log", rates.log(), learned=self.decay != "fixed", **factory)
        if self.decay == "data":  # Every step starts at 1.
            self.dt_proj = nn.Linear(dim, num_heads, **factory)
            nn.init.zeros_(self.dt_proj.weight)
            nn.init.constant_(self.dt_proj.bias, math.log(math.e - 1))
        if self.rope != "none":
            freq = torch.logspace(0, -4, self.head_dim // 2, dtype=torch.float64).repeat(num_heads, 1)
            self._register("freq", freq, learned=self.rope == "learned", **factory)

    def _packed(self, x: Tensor, mask: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Only differences count. From a far origin, the frequencies' gradient would be lost in rounding."""
        x, packed, order = super()._packed(x, mask, positions)
        if positions is not None:  # Padding, which comes last and lies at 0, stays there.
            packed = difference(packed, packed[:, :1]).clamp(min=0)
        return x, packed, order

    def _project(self, x: Tensor, positions: Tensor) -> list[Tensor]:
        """The queries and keys, rotated, then the values and any gate; each (b, h, l, d)."""
        rotated = self._project_rotated(x, self.in_proj, positions)
        projected = project(x, self.in_proj) if rotated is None else rotated
        parts = list(projected.unflatten(-1, (-1, self.num_heads, self.head_dim)).unbind(2))
        if self.rope != "none" and rotated is None:
            angles = phases(positions[..., None, None], self.freq, wide_dtype(x), self.rope_scale)
            parts[:2] = rotate(angles, *parts[:2])
        return [part.transpose(1, 2) for part in parts]

    def _rotation(self, positions: Tensor) -> Tensor:
        angles = phases(positions[..., None, None], self.freq.flatten(), torch.float32, self.rope_scale)
        cos, sin = angles.cos(), angles.sin()
        return torch.stack([torch.cat([cos, -sin], 2), torch.cat([cos, sin], 2)], -1).flatten(-2)

    def _from_decay(self, convert: Callable[[Tensor | None], Table], x: Tensor, positions: Tensor) -> Table:
        """Unless the tokens set their own steps, that is a table."""

        def make(positions: Tensor) -> Table:
            return convert(self._step_decay(x, positions))

        return make(positions) if self.decay == "data" else self._table(make, x, positions)

    def _step_decay(self, x: Tensor, positions: Tensor) -> Float[Tensor, "#b h l"] | None:
        """The negative log of the decay between each token and the one before."""
        if self.decay == "none":
            return None
        gaps = positions.diff(dim=1, prepend=positions[:, :1] - 1).clamp(min=0)[:, None].to(wide_dtype(x))
        step_decay = gaps * (upcast(self.decay_log).exp() / self.delta_scale)[:, None]
        step_decay = step_decay * F.softplus(upcast(self.dt_proj(x))).mT if self.decay == "data" else step_decay
        # The state has vanished after such a gap. A larger value would round away later terms of the cumulative sum.
        return step_decay.clamp(max=-1.25 * math.log(torch.finfo(step_decay.dtype).eps))


class DefocusAttention(BandPass):
    """Causal attention in which a decay multiplies each logit, and the rotation is learned. No norm, no residual.

    Args:
        dim: Width of the tokens.
        num_heads: Must divide `dim`, into heads of even width unless `rope` is "none".
        causal: Without it every token reads all the others, with a decay by their distance, and there is no `step`.
        decay: One decay rate for each head, learned or fixed; with "data", each token also scales it.
        rope: Whether the frequencies are learned, fixed, or there is no rotation.
        rope_scale: Divides the positions, for another resolution.
        delta_scale: Divides the decay rates, likewise.
    """

    _state_type = AttentionState

    @checks_options
    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        causal: bool = True,
        decay: Decay = "learned",
        rope: Rope = "learned",
        rope_scale: float = 1.0,
        delta_scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"decay": decay, "rope": rope, "rope_scale": rope_scale, "delta_scale": delta_scale}
        super().__init__(dim, num_heads, 3, options, {"device": device, "dtype": dtype})
        self.causal = causal

    def _mix(
        self, x: Tensor, positions: Tensor, state: AttentionState | None, *, lengths: Tensor | None, streaming: bool
    ) -> tuple[Tensor, AttentionState]:
        if streaming and not self.causal:
            raise ConfigError("With causal=False a token reads later ones too, so there is no stream. Call the model.")
        q, k, v = self._project(x, positions)
        cum_decay = self._cum_decay(x, positions)
        if state and state.position:
            k, v = torch.cat([state.keys, k], 2), torch.cat([state.values, v], 2)
            if cum_decay is not None and state.cum_decay is not None:
                cum_decay = torch.cat([state.cum_decay, cum_decay + state.cum_decay[..., -1:]], 2)
        y = decayed_attention(q, k, v, cum_decay, lengths=None if self.causal else lengths, causal=self.causal)
        return project(join_heads(y), self.out_proj), AttentionState(k, v, cum_decay, k.shape[2])

    def _state_fits(self, state: AttentionState) -> bool:
        has_decay = self.decay != "none"
        return state.keys.shape[1::2] == (self.num_heads, self.head_dim) and has_decay == (state.cum_decay is not None)

    def _cum_decay(self, x: Tensor, positions: Tensor) -> Tensor | None:
        return self._from_decay(lambda steps: None if steps is None else steps.cumsum(2), x, positions)

    def _weights(self, x: Tensor, positions: Tensor, lengths: Tensor | None, start: int) -> Tensor:
        (q, k, _), cum_decay = map(upcast, self._project(x, positions)), self._cum_decay(x, positions)
        hidden = reference.hidden_keys(start, x.shape[1] - start, k, lengths, self.causal)
        with no_autocast(x):
            return reference.weights(q[:, :, start:], k, cum_decay, hidden, start)


class DefocusRetention(BandPass):
    """Retention with learned decays and frequencies, then a norm for each head and a gate. No norm before, no residual.

    The arguments are those of `DefocusAttention`, without `causal`. Time and memory are linear in the tokens.
    """

    _state_type = RetentionState

    @checks_options
    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        decay: Decay = "learned",
        rope: Rope = "learned",
        rope_scale: float = 1.0,
        delta_scale: float = 1.0,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        options = {"decay": decay, "rope": rope, "rope_scale": rope_scale, "delta_scale": delta_scale}
        super().__init__(dim, num_heads, 4, options, {"device": device, "dtype": dtype})

    def _mix(
        self, x: Tensor, positions: Tensor, state: RetentionState | None, *, lengths: Tensor | None, streaming: bool
    ) -> tuple[Tensor, RetentionState]:
        q, k, v, gate = self._project(x, positions)
        y, hidden = retention(q, k, v, self._from_decay(Decays.of, x, positions), state and state.hidden)
        y = project(gated_norm(join_heads(y), join_heads(gate), group=self.head_dim), self.out_proj)
        return y, RetentionState(hidden, (state.position if state else 0) + x.shape[1])

    def _state_fits(self, state: RetentionState) -> bool:
        return state.hidden.shape[1:3] == (self.num_heads, self.head_dim)

    def _weights(self, x: Tensor, positions: Tensor, lengths: Tensor | None, start: int) -> Tensor:
        """Signed weights, since there is no softmax."""
        (q, k, *_), step_decay = map(upcast, self._project(x, positions)), self._step_decay(x, positions)
        with no_autocast(x):
            scores = (q[:, :, start:] @ k.mT).tril(start) * self.head_dim**-0.5
        return scores if step_decay is None else scores * decay_matrix(step_decay.cumsum(2), start)
