"""What the three De-focus layers share: masks, positions, streaming and the options that switch their filters."""

from typing import Any, Literal, get_args

import torch
from jaxtyping import Bool, Float, Int, Real
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.bidirectional import zero_padding
from foveal.ops.bidirectional import check_mask
from foveal.ops.sorting import stable_order

Decay = Literal["none", "fixed", "learned", "data"]
Rope = Literal["none", "fixed", "learned"]


def plain_linear(in_features: int, out_features: int, *, bias: bool = True, **factory: Any) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias, **factory)
    nn.init.normal_(layer.weight, std=0.02)
    if bias:
        nn.init.zeros_(layer.bias)
    return layer


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise ConfigError(f"{name} must be above 0; got {value}.")


def reordered(x: Tensor, order: Int[Tensor, "b n"]) -> Tensor:
    """Each sample's tokens in its own order."""
    return x.gather(1, order.view(*order.shape, *[1] * (x.ndim - 2)).expand(x.shape[0], -1, *x.shape[2:]))


class CausalMixer(nn.Module):
    """A layer in which a token reads those before it. Subclasses give `_mix` and `_weights`."""

    state_type: Any

    def __init__(self, dim: int, decay: Decay, rope: Rope, rope_scale: float, delta_scale: float) -> None:
        super().__init__()
        for name, value, kind in (("decay", decay, Decay), ("rope", rope, Rope)):
            if value not in get_args(kind):
                raise ConfigError(f"{name} must be one of {', '.join(get_args(kind))}; got {value!r}.")
        require_positive(dim=dim, rope_scale=rope_scale, delta_scale=delta_scale)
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
        x, positions, order = self._packed(x, mask, positions)
        y, _ = self._mix(x, positions, None, lengths=_lengths(mask), streaming=False)
        return y if order is None else zero_padding(reordered(y, order.argsort(1)), mask)

    def step(self, x: Float[Tensor, "b l dim"], state: Any = None) -> tuple[Float[Tensor, "b l dim"], Any]:
        """Read any number of new tokens. None starts a stream. `state` is left as it was, so a stream can fork."""
        self._check(x)
        if state is not None and not (isinstance(state, self.state_type) and len(state[0]) == len(x)):
            found = f"one for {len(state[0])}" if isinstance(state, self.state_type) else f"a {type(state).__name__}"
            raise ConfigError(f"state must be None, or what step returned for a batch of {len(x)}; got {found}.")
        return self._mix(x, self._counted(x, state.position if state else 0), state, lengths=None, streaming=True)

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

    def last_weights(self, x: Float[Tensor, "b l dim"]) -> Float[Tensor, "b h l"]:
        """The last row of `attention_maps`."""
        return self._weights(x, self._counted(x, 0), None, x.shape[1] - 1)[:, :, 0]

    def _mix(
        self, x: Tensor, positions: Tensor, state: Any, *, lengths: Tensor | None, streaming: bool
    ) -> tuple[Tensor, Any]:
        raise NotImplementedError

    def _weights(self, x: Tensor, positions: Tensor, lengths: Tensor | None, start: int) -> Tensor:
        """The rows from `start`."""
        raise NotImplementedError

    def _hold(self, name: str, value: Tensor, *, learned: bool, **factory: Any) -> None:
        value = value.to(device=factory["device"], dtype=factory["dtype"] or torch.get_default_dtype())
        self.register_parameter(name, nn.Parameter(value)) if learned else self.register_buffer(name, value)

    def _check(self, x: Tensor) -> None:
        if x.ndim != 3 or x.shape[2] != self.dim:
            raise ConfigError(f"x must have shape (batch, tokens, {self.dim}); got {tuple(x.shape)}.")

    def _counted(self, x: Tensor, start: int) -> Float[Tensor, "1 l"]:
        # Never in half precision, which rounds positions above 256.
        return torch.arange(start, start + x.shape[1], device=x.device).to(_wide(x))[None]

    def _packed(self, x: Tensor, mask: Tensor | None, positions: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """With the real tokens first, where no causal layer can see the padding; and the order that did it."""
        self._check(x)
        check_mask(mask, x.shape[0], x.shape[1], x.device)
        order = None if mask is None else stable_order((~mask).int())
        if positions is None:
            positions = self._counted(x, 0)
        elif positions.shape not in (x.shape[1:2], (1, x.shape[1]), x.shape[:2]):
            raise ConfigError(
                f"positions must have shape ({x.shape[1]},) or {tuple(x.shape[:2])}; got {tuple(positions.shape)}."
            )
        else:
            positions = torch.atleast_2d(positions).to(x.device, _wide(x))
            if mask is not None and order is not None:
                positions = reordered(positions.where(mask, 0), order)
        return x if order is None else reordered(zero_padding(x, mask), order), positions, order


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _lengths(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.sum(1).clamp(min=1)
