"""The pre-norm blocks of the three families."""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from foveal.nn.causal import CausalMixer
from foveal.nn.fused import project
from foveal.nn.init import normal_linear
from foveal.nn.stock import is_all_stock, is_stock


class MixerInput(NamedTuple):
    """Tokens in the order in which they are read, with the arguments of a mixer."""

    x: Float[Tensor, "b l d"]
    mask: Tensor | None = None
    positions: Tensor | None = None


class Block(nn.Module):
    """A mixer, and for ViT and RetNet an MLP. Each is a branch that training may drop."""

    def __init__(self, mixer: CausalMixer, mlp_ratio: float | None = None, init_values: float | None = None) -> None:
        super().__init__()
        dim, self.branches = mixer.dim, 1 if mlp_ratio is None else 2
        self.norm = nn.RMSNorm(dim, eps=1e-5) if mlp_ratio is None else nn.LayerNorm(dim, eps=1e-6)
        self.mixer = mixer
        if mlp_ratio is not None:
            hidden = max(1, round(dim * mlp_ratio))
            self.mlp_norm = nn.LayerNorm(dim, eps=1e-6)
            self.fc1, self.fc2 = normal_linear(dim, hidden), normal_linear(hidden, dim)
        self.gamma = None if init_values is None else nn.Parameter(torch.full((self.branches, dim), init_values))

    def forward(self, tokens: MixerInput, factors: Float[Tensor, "branches b #l 1"] | None = None) -> Tensor:
        """`factors` multiply each branch's update: 0 for what is dropped."""
        for branch in range(self.branches):
            tokens = tokens._replace(x=self._add(branch, tokens, None if factors is None else factors[branch]))
        return tokens.x

    def step(self, x: Float[Tensor, "b l d"], state: Any) -> tuple[Float[Tensor, "b l d"], Any]:
        if not is_stock(self, Block):
            return self.mixer._in_stream(state, self, MixerInput(x))
        update, state = self.mixer.step(self.norm(x), state)
        x = x + self._scaled(0, update)
        return x if self.branches == 1 else self._add(1, MixerInput(x), None), state

    def _add(self, branch: int, tokens: MixerInput, factor: Tensor | None) -> Tensor:
        x = tokens.x
        if factor is None:
            return x + self._update(branch, tokens)
        # A dropped sample need not be computed. But finding out which would sync a GPU or break a compiled graph.
        if factor.shape[1] == 1 and x.device.type == "cpu" and not torch.compiler.is_compiling():
            kept = factor.flatten().nonzero()[:, 0]
            if 0 < len(kept) < len(x) and is_all_stock(self):
                subset = MixerInput(*(part if part is None else part.index_select(0, kept) for part in tokens))  # type: ignore[arg-type]
                return x.index_add(0, kept, self._update(branch, subset) * factor[kept])
        return x.addcmul(self._update(branch, tokens), factor)

    def _update(self, branch: int, tokens: MixerInput) -> Tensor:
        if branch == 0:
            return self._scaled(0, self.mixer(self.norm(tokens.x), tokens.mask, tokens.positions))
        return self._scaled(1, project(tokens.x, self.fc1, norm=self.mlp_norm, second=self.fc2))

    def _scaled(self, branch: int, update: Tensor) -> Tensor:
        return update if self.gamma is None else update * self.gamma[branch]
