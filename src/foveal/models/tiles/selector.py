"""Which tiles to read in full, judged from a coarse view of the image."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.nn import TreeCrossAttention

COARSE = 4  # The view is this many times smaller along each side, so it costs a sixteenth of reading every tile.

_WIDTH, _EPOCHS, _MAX_STEPS, _LEARNING_RATE = 32, 5, 300, 1e-3


class Glimpse(NamedTuple):
    """The tiles that the coarse view shows anything of, each by its most salient coarse patch."""

    features: Float[Tensor, "tiles d"]
    places: Tensor  # (tiles, 2): the row and column of each.


class Lesson(NamedTuple):
    glimpse: Glimpse
    evidence: Float[Tensor, " tiles"]  # The most that the probe found in each tile, when that was read in full.
    weight: float


class TileSelector(nn.Module):
    """A linear saliency of each tile, corrected by what Tree Cross Attention retrieves for it from the other tiles.

    A slide has tens of thousands of tiles, and each reads a logarithmic number of the tree's nodes.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.saliency, self.embed = nn.Linear(width, 1), nn.Linear(width + 1, _WIDTH)
        self.tree = TreeCrossAttention(_WIDTH, 2, aggregation="mean")
        self.correction = nn.Sequential(nn.Linear(2 * _WIDTH, _WIDTH), nn.GELU(), nn.Linear(_WIDTH, 1, bias=False))
        self._forget()
        self.requires_grad_(False)

    def forward(self, glimpse: Glimpse, *, sample: bool = False) -> Float[Tensor, "walks tiles"]:
        """Scores by the likeliest paths; or with `sample`, by drawn paths and then by full attention, for training."""
        saliency = self.saliency(glimpse.features)
        x = self.embed(torch.cat([F.layer_norm(glimpse.features, glimpse.features.shape[1:]), saliency], 1))[None]
        memory = self.tree.build(x, coords=glimpse.places[None])
        walks: Any = self.tree.sample(x, memory, gumbel=1.0)[:2] if sample else [self.tree(x, memory)]
        found = torch.cat(walks)
        return (saliency + self.correction(torch.cat([x.expand_as(found), found], 2)))[..., 0]

    def fit(self, train: Sequence[Lesson], val: Sequence[Lesson]) -> None:
        """Train the correction to rank tiles as the probe does. It is dropped if `val` is ranked better without."""
        before, learnt = self._mean_rank(val), nn.ModuleList([self.embed, self.tree, self.correction])
        optimizer = torch.optim.AdamW(learnt.requires_grad_().parameters(), _LEARNING_RATE, weight_decay=0.05)
        with torch.enable_grad():
            for index in torch.cat([torch.randperm(len(train)) for _ in range(_EPOCHS)])[:_MAX_STEPS].tolist():
                glimpse, evidence, weight = train[index]
                scores = self(glimpse, sample=True)
                (weight * F.cross_entropy(scores, evidence.softmax(0).expand_as(scores))).backward()
                nn.utils.clip_grad_norm_(learnt.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        learnt.requires_grad_(False)
        if self._mean_rank(val) > before:
            self._forget()

    def _mean_rank(self, lessons: Sequence[Lesson]) -> float:
        """How far down the ranking the evidence lies."""
        ranks = (self(x.glimpse)[0].argsort(descending=True).argsort() / len(x.evidence) for x in lessons)
        return sum(x.weight * float(own @ x.evidence.softmax(0)) for x, own in zip(lessons, ranks, strict=True))

    def _forget(self) -> None:
        nn.init.zeros_(self.correction.get_parameter("2.weight"))
