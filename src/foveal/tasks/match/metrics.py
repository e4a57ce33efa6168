"""The loss and the scores of matching images and texts."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from foveal.parallel import world

RANKS = 1, 5, 10
DIRECTIONS = "image_to_text", "text_to_image"
_QUERIES_AT_ONCE = 512


class Captions(NamedTuple):
    """Of one split. A text that several images share is one text, which matches each of them."""

    texts: list[str]
    pairs: Int[Tensor, "pairs 2"]  # An image and a text, sorted by the image.
    features: Float[Tensor, "texts width"]

    @classmethod
    def of(cls, by_image: Iterable[Iterable[str]], encode: Callable[[Sequence[str]], Tensor]) -> "Captions":
        indices: dict[str, int] = {}
        pairs = [(i, indices.setdefault(t, len(indices))) for i, own in enumerate(by_image) for t in sorted(set(own))]
        return cls(list(indices), torch.tensor(pairs), encode(list(indices)))


def contrastive_loss(logits: Float[Tensor, "q c"], matches: Bool[Tensor, "q c"]) -> Tensor:
    """Cross-entropy against a uniform target over a row's matches, less that target's entropy. With one, as in CLIP."""
    count = matches.sum(1)
    return (-logits.log_softmax(1).where(matches, 0).sum(1) / count - count.log()).mean()


def matches(images: Tensor, texts: Tensor, other_images: Tensor, other_texts: Tensor) -> Bool[Tensor, "images texts"]:
    """Which of the other images' texts each image has too. Both come as numbers: (b, 1) and (b, each)."""
    same_image = images == other_images.repeat_interleave(other_texts.shape[1])
    return (texts[..., None] == other_texts.flatten()).any(1) | same_image


@torch.inference_mode()
def embed(model: Any, inputs: Iterable[Tensor], captions: Captions) -> tuple[Tensor, Tensor]:
    """Among several processes, each gives its own part of the inputs."""
    like = model.head.text_mean
    images = world.current().all_cat([model.embed_images(batch.to(like)).cpu() for batch in inputs])
    return images, model.embed_texts(captions.features.to(like)).cpu()


def ranks(queries: Tensor, candidates: Tensor, pairs: Int[Tensor, "pairs 2"]) -> Int[Tensor, " queries"]:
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
    """Recall at k is the fraction of queries with a match among their first k. `chance` is that of a random order."""
    recalls, chance = {}, {}
    for direction, queries, candidates, links in zip(
        DIRECTIONS, (images, texts), (texts, images), (pairs, pairs.flip(1)), strict=True
    ):
        before, total = ranks(queries, candidates, links), len(candidates)
        sizes = Counter(links[:, 0].bincount().tolist())
        for k in RANKS:
            key, drawn = f"{direction}_recall_at_{k}", min(k, total)
            recalls[key] = int((before < k).sum()) / len(queries)
            missed = sum(count * math.comb(total - size, drawn) for size, count in sizes.items())
            chance[key] = 1 - missed / (math.comb(total, drawn) * len(queries))
    mean = math.fsum(recalls.values()) / len(recalls)
    return {"count": len(images), "texts": len(texts), **recalls, "mean_recall": mean, "chance": chance}
