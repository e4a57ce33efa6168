"""What the three De-focus layers share: masks, positions, streaming and the options that switch their filters."""

import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
from jaxtyping import Bool, Float, Real
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.fingerprints import checked_producer
from foveal.nn.inputs import check_sequence, is_readable, require_tensor
from foveal.nn.packing import current_packing
from foveal.nn.padding import real_first, reordered, zero_padding
from foveal.nn.positions import lossless, position_range
from foveal.nn.stock import is_hooked
from foveal.ops import packed

Decay = Literal["none", "fixed", "learned", "data"]
Rope = Literal["none", "fixed", "learned"]
Table = TypeVar("Table")

_KEPT_POSITIONS = 2**12  # With more, the tables would take more memory than they save time.


class _Streams(threading.local):
    def __init__(self) -> None:
        self.states: dict[nn.Module, list[Any]] = {}  # For a layer that is called in a stream: its state, and the next.


_streams = _Streams()


class CausalMixer(nn.Module):
    """A causal token mixer. Subclasses implement `_mix`, `_weights` and `_state_fits`."""

    _state_type: Any
    in_proj: nn.Linear

    def __init__(self, dim: int, decay: Decay, rope: Rope, rope_scale: float, delta_scale: float) -> None:
        super().__init__()
        self.dim, self.decay, self.rope = dim, decay, rope
        self.rope_scale, self.delta_scale = rope_scale, delta_scale

    def forward(
        self,
        x: Float[Tensor, "b l dim"],
        mask: Bool[Tensor, "b l"] | None = None,
        positions: Real[Tensor, "*b l"] | None = None,
    ) -> Float[Tensor, "b l dim"]:
        """`mask` is true for a real token. The others are skipped as if deleted, wherever they are, and get zeros.

        `positions` rise along the real tokens, and are 0, 1, 2 ... by default.
        """
        if _streams.states and (states := _streams.states.get(self)):
            y, state = self._step(x, states[0])
            states.append(state)
            return y
        x, positions, order = self._packed(x, mask, positions)
        y, _ = self._mix(x, positions, None, lengths=_lengths(mask), streaming=False)
        return y if order is None else zero_padding(reordered(y, order.argsort(1)), mask)

    def step(self, x: Float[Tensor, "b l dim"], state: Any = None) -> tuple[Float[Tensor, "b l dim"], Any]:
        """Read any number of new tokens. None starts a stream. `state` is left as it was, so a stream can fork."""
        if is_hooked(self) or type(self).forward is not CausalMixer.forward:
            return self._in_stream(state, self, x)
        return self._step(x, state)

    def attention_maps(
        self,
        x: Float[Tensor, "b l dim"],
        mask: Bool[Tensor, "b l"] | None = None,
        positions: Real[Tensor, "*b l"] | None = None,
    ) -> Float[Tensor, "b h l l"]:
        """The weight that each token, by row, gives to each other. This does store l × l numbers for each head."""
        x, positions, order = self._packed(x, mask, positions)
        maps = self._weights(x, positions, _lengths(mask), 0)
        if order is None or mask is None:
            return maps
        back = order.argsort(1)[:, None]
        maps = maps.take_along_dim(back[..., None], 2).take_along_dim(back[:, :, None], 3)
        return maps.where(mask[:, None, :, None] & mask[:, None, None, :], 0)

    def _step(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        check_sequence("x", x, self.dim, self.in_proj)
        if state is not None:
            self._check_state(state, x)
        producer = checked_producer(self, state and state.producer, *self._scales())
        positions = self._default_positions(x, state.position if state else 0)
        y, after = self._mix(x, positions, state, lengths=None, streaming=True)
        return y, type(after)(*after[:-1], producer)

    def _in_stream(self, state: Any, call: Callable[..., Tensor], *arguments: Any) -> tuple[Tensor, Any]:
        """Run `call` with this layer's `forward` continuing from `state`. Returns the result and the new state.

        So hooks and subclasses see the pieces of a stream just as they see a whole sequence.
        """
        states, others = [state], _streams.states
        _streams.states = others | {self: states}
        try:
            y = call(*arguments)
        finally:
            _streams.states = others
        if len(states) == 1:
            raise ConfigError(f"{type(self).__name__}.forward was never reached, so there is no stream. Call it.")
        return y, states[-1]

    def _table(self, make: Callable[[Tensor], Table], x: Tensor, positions: Tensor) -> Table:
        """What a method makes of the positions and the weights alone. A packing keeps its last result."""
        if not (packing := current_packing(x)) or positions.numel() > _KEPT_POSITIONS:
            return make(positions)
        key = positions.numpy().tobytes(), positions.shape, positions.dtype, self.rope_scale, self.delta_scale
        last: list[Any] = packing.kept((self, make.__name__), lambda: [(None, None)], self)
        known, table = last[0]
        if known != key:
            last[0] = key, (table := make(positions))
        return table

    def _project_rotated(self, x: Tensor, linear: nn.Module, positions: Tensor, start: int = 0) -> Tensor | None:
        """Under a packing, one kernel projects and rotates the queries and the keys. Otherwise None."""
        if self.rope == "none" or not (packing := current_packing(x)) or not (layer := packing.layer(linear)):
            return None
        return packed.rotated(layer, x, self._table(self._rotation, x, positions), start)

    def _rotation(self, positions: Tensor) -> Float[Tensor, "#b l 2 d"]:
        """Each channel's cosine, and the signed sine for the other channel of its pair."""
        raise NotImplementedError

    def _scales(self) -> tuple[float, float]:
        return float(self.rope_scale), float(self.delta_scale)

    def _last_weights(self, x: Float[Tensor, "b l dim"]) -> Float[Tensor, "b h l"]:
        """The last row of `attention_maps`."""
        return self._weights(x, self._default_positions(x, 0), None, x.shape[1] - 1)[:, :, 0]

    def _mix(
        self, x: Tensor, positions: Tensor, state: Any, *, lengths: Tensor | None, streaming: bool
    ) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def _weights(self, x: Tensor, positions: Tensor, lengths: Tensor | None, start: int) -> Tensor:
        """The rows of the attention map from `start` onwards."""
        raise NotImplementedError

    def _state_fits(self, state: Any) -> bool:
        """Whether a state of the right type has this layer's sizes."""
        raise NotImplementedError

    def _register(self, name: str, value: Tensor, *, learned: bool, **factory: Any) -> None:
        value = value.to(device=factory["device"], dtype=factory["dtype"] or torch.get_default_dtype())
        self.register_parameter(name, nn.Parameter(value)) if learned else self.register_buffer(name, value)

    def _check_state(self, state: Any, x: Tensor) -> None:
        if not isinstance(state, self._state_type):
            found = f"a {type(state).__name__}"
        elif len(state[0]) != len(x):
            found = f"one for {len(state[0])}"
        elif not self._state_fits(state) or state[0].device != x.device:
            found = "one from a layer of other sizes, or from another device"
        else:
            return
        raise ConfigError(
            f"state must be None, or what this layer's step returned for a batch of {len(x)}; got {found}."
        )

    def _default_positions(self, x: Tensor, start: int) -> Float[Tensor, "1 l"]:
        return position_range(start, x.shape[1], x.device)[None]

    def _packed(self, x: Tensor, mask: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Move the padding to the end, where a causal layer cannot see it. Also returns the permutation."""
        check_sequence("x", x, self.dim, self.in_proj, mask)
        order = None if mask is None else real_first(mask)
        positions = (
            self._default_positions(x, 0) if positions is None else _checked_positions(positions, x, mask, order)
        )
        return x if order is None else reordered(zero_padding(x, mask), order), positions, order


def _checked_positions(positions: Tensor, x: Tensor, mask: Tensor | None, order: Tensor | None) -> Tensor:
    require_tensor("positions", positions)
    if positions.shape not in (x.shape[1:2], (1, x.shape[1]), x.shape[:2]) or positions.dtype == torch.bool:
        raise ConfigError(
            f"positions must have shape ({x.shape[1]},) or {tuple(x.shape[:2])}, and be numbers; got "
            f"{positions.dtype} with shape {tuple(positions.shape)}."
        )
    positions = lossless(torch.atleast_2d(positions)).to(x.device)
    if mask is not None and order is not None:
        positions = reordered(positions.where(mask, 0), order)
    if is_readable(positions):
        rising = positions.diff(dim=1) >= 0
        if not (rising if mask is None or order is None else rising | ~mask.gather(1, order)[:, 1:]).all():
            raise ConfigError("positions must rise along the real tokens. Sort the tokens by them first.")
    return positions


def _lengths(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.sum(1).clamp(min=1)
