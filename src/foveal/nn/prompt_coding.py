"""LSPT's two parts: the patches' centroids, and the recurrent unit whose time axis is the depth of the ViT."""

from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.heads import check_heads
from foveal.ops.backend import no_autocast

MemoryKind = Literal["lstm", "lstm2", "gru", "transformer"]
CellStates = tuple[Tensor, ...]

_LLOYD_STEPS = 5


def centroids(patches: Float[Tensor, "b n d"], count: int) -> Float[Tensor, "b count d"]:
    """k-means on each image, from evenly spaced patches. The gradient passes through the last means."""
    length = patches.shape[1]
    if count > length:
        raise ConfigError(f"k-means needs a patch for each of {count} prompts, but has {length}. Lower num_prompts.")
    with no_autocast(patches):
        clusters = torch.arange(count, device=patches.device)
        means = patches[:, (2 * clusters + 1) * length // (2 * count)]
        for step in range(_LLOYD_STEPS):
            with torch.no_grad():
                distances = means.square().sum(2)[:, None] - 2 * patches @ means.mT
                members = (distances.argmin(2)[:, None] == clusters[:, None]).to(patches)
                members += members.sum(2, keepdim=True) == 0  # An empty cluster takes the mean of all.
            means = members / members.sum(2, keepdim=True) @ (patches if step == _LLOYD_STEPS - 1 else patches.detach())
    return means


class RecurrentUnit(nn.Module):
    """Maps a block's coded output prompts and its input prompts, which are the hidden state, to the next prompts.

    With a `width` below `dim`, both go through a down-projection, and the result through an up-projection.
    """

    def __init__(self, kind: MemoryKind, dim: int, width: int | None, num_heads: int) -> None:
        super().__init__()
        width = dim if width is None else width
        self.down = nn.Identity() if width == dim else nn.Linear(dim, width, bias=False)
        self.up = nn.Identity() if width == dim else nn.Linear(width, dim, bias=False)
        self.lower = nn.LSTMCell(width, width) if kind == "lstm2" else None
        self.unit: nn.LSTMCell | nn.GRUCell | nn.TransformerEncoderLayer
        if kind == "transformer":
            check_heads(width, num_heads)
            self.unit = nn.TransformerEncoderLayer(
                width, num_heads, 4 * width, dropout=0.0, activation="gelu", batch_first=True, norm_first=True
            )
        else:
            self.unit = (nn.GRUCell if kind == "gru" else nn.LSTMCell)(width, width)

    def _inputs(self, coded: Tensor, hidden: Tensor, cell_states: CellStates) -> tuple[Tensor, Tensor, CellStates]:
        """What the upper cell reads, a row for each prompt, and the lower cell's new state."""
        x, hidden = self.down(coded).flatten(0, 1), self.down(hidden).flatten(0, 1)
        if self.lower is None:
            return x, hidden, ()
        lower = self.lower(x, cell_states[1:] or None)
        return lower[0], hidden, lower

    def forward(
        self, coded: Float[Tensor, "b p d"], hidden: Float[Tensor, "b p d"], cell_states: CellStates
    ) -> tuple[Float[Tensor, "b p d"], CellStates]:
        if isinstance(self.unit, nn.TransformerEncoderLayer):
            return self.up(self.unit(self.down(torch.cat([hidden, coded], 1)))[:, coded.shape[1] :]), ()
        x, hidden, lower = self._inputs(coded, hidden, cell_states)
        if isinstance(self.unit, nn.GRUCell):
            hidden = self.unit(x, hidden)
        else:
            hidden, cell = self.unit(x, (hidden, cell_states[0] if cell_states else torch.zeros_like(hidden)))
            cell_states = cell, *lower
        return self.up(hidden.unflatten(0, coded.shape[:2])), cell_states

    def forgetting(self, coded: Tensor, hidden: Tensor, cell_states: CellStates) -> Tensor | None:
        """One minus the mean gate on the carried state. An LSTM's first step has nothing to forget."""
        unit = self.unit
        if isinstance(unit, nn.TransformerEncoderLayer) or (isinstance(unit, nn.LSTMCell) and not cell_states):
            return None
        x, hidden, _ = self._inputs(coded, hidden, cell_states)
        gates = F.linear(x, unit.weight_ih, unit.bias_ih) + F.linear(hidden, unit.weight_hh, unit.bias_hh)
        # The second gate in torch's order is the LSTM's forget gate, and the GRU's update gate.
        return 1 - gates.split(unit.hidden_size, 1)[1].float().sigmoid().mean()
