"""What the training loop needs from a task."""

from collections.abc import Mapping
from typing import Any, Protocol

from torch import Tensor, nn


class Task(Protocol):
    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        """Named terms, each a mean over the batch, which the loop adds up. `progress` runs from 0 to 1."""

    def validate(self, model: nn.Module) -> dict[str, float]:
        """Scores on the validation data."""

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        """Of two models, the one with the greater rank is kept."""

    def status(self, scores: Mapping[str, float]) -> str:
        """A few words for the progress bar."""
