"""Which captions belong to which images."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from foveal.parallel import rows, world
from foveal.types import Batch

RANKS = 1, 5, 10
WAYS = "image_to_text", "text_to_image"
_CAPTIONS_A_STEP, _QUERIES_AT_ONCE = 5, 512


class Captions(NamedTuple):
    """Of one split. A text that several images share is one text, which matches each of them."""

    texts: list[str]
    pairs: Int[Tensor, "pairs 2"]  # An image and a text, sorted by the image.
    features: Float[Tensor, "texts width"]

    @classmethod
    def of(cls, by_image: Iterable[Iterable[str]], encode: Callable[[Sequence[str]], Tensor]) -> "Captions":
        places: dict[str, int] = {}
        pairs = [(i, places.setdefault(t, len(places))) for i, own in enumerate(by_image) for t in sorted(set(own))]
        return cls(list(places), torch.tensor(pairs), encode(list(places)))


def contrastive_loss(logits: Float[Tensor, "q c"], matches: Bool[Tensor, "q c"]) -> Tensor:
    """Cross-entropy against an even spread over a row's matches, less that spread's entropy. With one it is CLIP's."""
    count = matches.sum(1)
    return (-logits.log_softmax(1).where(matches, 0).sum(1) / count - count.log()).mean()


def _matches(images: Tensor, texts: Tensor, other_images: Tensor, other_texts: Tensor) -> Bool[Tensor, "images texts"]:
    """Which of the other images' texts each image has too. Both come as numbers: (b, 1) and (b, each)."""
    same_image = images == other_images.repeat_interleave(other_texts.shape[1])
    return (texts[..., None] == other_texts.flatten()).any(1) | same_image


@dataclass
class Matching:
    """A batch's targets are the numbers of its images."""

    train: Captions
    validation: Captions
    validation_inputs: Callable[[slice], Iterable[Tensor]]
    device: torch.device

    def __post_init__(self) -> None:
        counts = self.train.pairs[:, 0].bincount()
        self._each = min(_CAPTIONS_A_STEP, int(counts.max()))
        tables = counts, counts.cumsum(0) - counts, self.train.pairs[:, 1], self.train.features
        self._counts, self._starts, self._texts, self._features = (x.to(self.device) for x in tables)

    def loss(self, model: nn.Module, batch: Batch, progress: float) -> dict[str, Tensor]:
        images = batch.targets[:, None]
        turn = (rows.rand(*images.shape, device=self.device) * self._counts[images]).long()
        texts = self._texts[
            self._starts[images] + (turn + torch.arange(self._each, device=self.device)) % self._counts[images]
        ]
        left, right = model(batch.inputs, self._features[texts.flatten()], factors=True)
        # Each process asks its own rows, against the candidates of all of them.
        own, all_gather = (images, texts), (rows.all_gather(images), rows.all_gather(texts))
        losses = (
            contrastive_loss(left @ rows.all_gather(right).T, _matches(*own, *all_gather)),
            contrastive_loss(right @ rows.all_gather(left).T, _matches(*all_gather, *own).T),
        )
        return {way: loss / 2 for way, loss in zip(WAYS, losses, strict=True)}

    def validate(self, model: nn.Module) -> dict[str, float]:
        inputs = self.validation_inputs(world.current().part(int(self.validation.pairs[-1, 0]) + 1))
        scores = score(*embed(model, inputs, self.validation), self.validation.pairs)
        return {key: value for key, value in scores.items() if "recall" in key}

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return (scores["mean_recall"],)

    def status(self, scores: Mapping[str, float]) -> str:
        return f"validation mean recall {scores['mean_recall']:.1%}"


@torch.inference_mode()
def embed(model: Any, inputs: Iterable[Tensor], captions: Captions) -> tuple[Tensor, Tensor]:
    """Among several processes, each gives its own part of the inputs."""
    like = model.head.text_mean
    images = world.current().all_cat([model.embed_images(batch.to(like)).cpu() for batch in inputs])
    return images, model.embed_texts(captions.features.to(like)).cpu()


def places(queries: Tensor, candidates: Tensor, pairs: Int[Tensor, "pairs 2"]) -> Int[Tensor, " queries"]:
    """How many wrong candidates come before each query's best match. A tie, or NaN, counts against it."""
    found = []
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        similarity = queries[start : start + _QUERIES_AT_ONCE] @ candidates.T
        own = pairs[(pairs[:, 0] >= start) & (pairs[:, 0] < start + len(similarity))]
        matches = torch.zeros_like(similarity, dtype=torch.bool)
        matches[own[:, 0] - start, own[:, 1]] = True
        best = similarity.where(matches, -torch.inf).amax(1, keepdim=True)
        found.append((~(similarity < best) & ~matches).sum(1))
    return torch.cat(found)


def score(images: Tensor, texts: Tensor, pairs: Int[Tensor, "pairs 2"]) -> dict[str, Any]:
    """Recall at k is the share of queries with a match among their first k. `chance` is that of a random order."""
    recalls, chance = {}, {}
    for way, queries, candidates, links in zip(
        WAYS, (images, texts), (texts, images), (pairs, pairs.flip(1)), strict=True
    ):
        before, total, sizes = (
            places(queries, candidates, links),
            len(candidates),
            Counter(links[:, 0].bincount().tolist()),
        )
        for k in RANKS:
            key, drawn = f"{way}_recall_at_{k}", min(k, total)
            recalls[key] = int((before < k).sum()) / len(queries)
            missed = sum(count * math.comb(total - size, drawn) for size, count in sizes.items())
            chance[key] = 1 - missed / (math.comb(total, drawn) * len(queries))
    mean = math.fsum(recalls.values()) / len(recalls)
    return {"count": len(images), "texts": len(texts), **recalls, "mean_recall": mean, "chance": chance}
