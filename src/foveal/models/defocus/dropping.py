"""Drop path and its variants, with a rising schedule. Only drop path is in the authors' code; the others are ours."""

from typing import Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.config import checked
from foveal.errors import ConfigError
from foveal.parallel import rows

_BLOCK = 3  # Tokens along the side of DropBlock's squares.
# The rate is stored as a fixed-point integer, which casting the model to half precision leaves alone.
_RATE_SCALE = 2**24
_STAGES = 3


class DropSchedule(nn.Module):
    """
    Args:
        drop: A sample's whole update, single tokens' updates, squares of them, or input tokens altogether.
        drop_path_rate: The rate at the end of training: of the last block, or of the input tokens.
        drop_path_start: The same at the start. By default the rate never changes.
    """

    scaled_rate: Tensor

    def __init__(
        self,
        drop: Literal["path", "spatial", "block", "tokens"] = "path",
        drop_path_rate: float = 0.0,
        drop_path_start: float | None = None,
    ) -> None:
        super().__init__()
        self.drop, self.drop_path_rate, self.drop_path_start = drop, drop_path_rate, drop_path_start
        self.register_buffer("scaled_rate", torch.zeros((), dtype=torch.int32), persistent=False)
        self.progress = 1.0

    @property
    def progress(self) -> float:
        return self._progress

    @progress.setter
    def progress(self, fraction: float) -> None:
        """Compiled code must not read a number that changes at every step, or it would be compiled at every step.

        So it takes the rate from a tensor. The number of tokens is a shape, and there it follows in a few stages.
        """
        fraction = min(1.0, max(0.0, checked(fraction, float, "The fraction of training")))
        self._progress, self._stage = fraction, round(fraction * _STAGES)
        self.scaled_rate.fill_(round(self.rate * _RATE_SCALE))

    @property
    def rate(self) -> float:
        return self._rate_at(self._progress)

    def _rate_at(self, progress: float) -> float:
        start = self.drop_path_rate if self.drop_path_start is None else self.drop_path_start
        return start + (self.drop_path_rate - start) * progress

    def kept_tokens(self, x: Float[Tensor, "b m d"]) -> Int[Tensor, "b kept"] | None:
        """The indices of the tokens to keep, in order, and equally many for each sample."""
        if self.drop != "tokens":
            return None
        rate = self._rate_at(self._stage / _STAGES) if torch.compiler.is_compiling() else self.rate
        if not rate:
            return None
        count = max(1, round(x.shape[1] * (1 - rate)))
        return rows.rand(*x.shape[:2], device=x.device).argsort(1)[:, :count].sort(1).values

    def factors(
        self, x: Float[Tensor, "b l d"], depth: float, branches: int, grid: tuple[int, int] | None, order: Tensor | None
    ) -> Float[Tensor, "branches b #l 1"] | None:
        """The scaled keep masks of a block at relative `depth`, from 0 for the first to 1 for the last."""
        compiled = torch.compiler.is_compiling()
        if (
            self.drop == "tokens"
            or not depth
            or not (self.drop_path_rate or self.drop_path_start if compiled else self.rate)
        ):
            return None
        rate = self.scaled_rate * (depth / _RATE_SCALE) if compiled else self.rate * depth
        if self.drop != "block":
            draws = rows.rand(
                branches, x.shape[0], 1 if self.drop == "path" else x.shape[1], 1, axis=1, device=x.device
            )
            return (draws >= rate).to(x.dtype) / (1 - rate)
        if grid is None:
            raise ConfigError('DropBlock needs tokens on a grid. Set Tokens.grid, or build with drop="spatial".')
        # Centres beyond the edge too, so that every token is dropped equally often.
        draws = rows.rand(branches, x.shape[0], grid[0] + _BLOCK - 1, grid[1] + _BLOCK - 1, axis=1, device=x.device)
        kept = (F.max_pool2d(draws, _BLOCK, 1) < (1 - rate) ** _BLOCK**-2).flatten(2).to(x.dtype) / (1 - rate)
        kept = kept if order is None else kept[..., order]
        return F.pad(kept, (0, x.shape[1] - kept.shape[2]), value=1.0)[..., None]  # The class token is off the grid.
