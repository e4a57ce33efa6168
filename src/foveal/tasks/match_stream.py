"""Matching where each batch brings its own captions."""

from typing import Any

from torch import Tensor, nn

from foveal.parallel import rows
from foveal.tasks.match import WAYS, Matching, contrastive_loss


class StreamedMatching(Matching):
    """A batch is `Pairs`."""

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        left, right = model(batch.inputs, batch.features, factors=True)
        same_image, same_text = (x[:, None] == rows.all_gather(x) for x in (batch.images, batch.texts))
        logits = left @ rows.all_gather(right).T, right @ rows.all_gather(left).T
        return {way: contrastive_loss(x, same_image | same_text) / 2 for way, x in zip(WAYS, logits, strict=True)}
