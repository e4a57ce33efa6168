"""What training drops, and how that grows. Only drop path is in the authors' code; the others are our reading."""

from dataclasses import dataclass
from typing import Literal

import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from foveal.errors import ConfigError
from foveal.parallel import rows

_BLOCK = 3  # Tokens along the side of DropBlock's squares.


@dataclass
class Dropping:
    """
    Args:
        drop: A sample's whole update, single tokens' updates, squares of them, or input tokens altogether.
        drop_path_rate: The rate at the end of training: of the last block, or of the input tokens.
        drop_path_start: The same at the start. By default the rate never changes.
    """

    drop: Literal["path", "spatial", "block", "tokens"] = "path"
    drop_path_rate: float = 0.0
    drop_path_start: float | None = None

    def __post_init__(self) -> None:
        for name in ("drop_path_rate", "drop_path_start"):
            if not 0 <= (getattr(self, name) or 0) < 1:
                raise ConfigError(f"{name} must be at least 0 and below 1; got {getattr(self, name)}.")
        self.progress = 1.0

    @property
    def rate(self) -> float:
        start = self.drop_path_rate if self.drop_path_start is None else self.drop_path_start
        return start + (self.drop_path_rate - start) * self.progress

    def kept_tokens(self, x: Float[Tensor, "b m d"]) -> Int[Tensor, "b kept"] | None:
        """As many of each sample, in their order."""
        if self.drop != "tokens" or not self.rate:
            return None
        count = max(1, round(x.shape[1] * (1 - self.rate)))
        return rows.rand(*x.shape[:2], device=x.device).argsort(1)[:, :count].sort(1).values

    def factors(
        self, x: Float[Tensor, "b l d"], depth: float, branches: int, grid: tuple[int, int] | None, order: Tensor | None
    ) -> Float[Tensor, "branches b #l 1"] | None:
        """For a block that lies `depth` of the way from the first to the last."""
        rate = self.rate * depth
        if self.drop == "tokens" or not rate:
            return None
        if self.drop != "block":
            draws = rows.rand(branches, len(x), 1 if self.drop == "path" else x.shape[1], 1, axis=1, device=x.device)
            return (draws >= rate).to(x.dtype) / (1 - rate)
        if grid is None:
            raise ConfigError('DropBlock needs tokens on a grid. Set Tokens.grid, or build with drop="spatial".')
        # Centres beyond the edge too, so that every token is dropped equally often.
        draws = rows.rand(branches, len(x), grid[0] + _BLOCK - 1, grid[1] + _BLOCK - 1, axis=1, device=x.device)
        kept = (F.max_pool2d(draws, _BLOCK, 1) < (1 - rate) ** _BLOCK**-2).flatten(2).to(x.dtype) / (1 - rate)
        kept = kept if order is None else kept[..., order]
        return F.pad(kept, (0, x.shape[1] - kept.shape[2]), value=1.0)[..., None]  # The class token has no place.
