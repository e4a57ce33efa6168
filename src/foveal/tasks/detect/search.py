"""From a target's patch features and the examples' embeddings to boxes in the image's own pixels."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.boxes import cxcywh_to_xyxy
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding
from foveal.tasks.detect.overlaps import is_group, nms
from foveal.tasks.detect.preprocessing import WHOLE, View

_EXAMPLES_AT_ONCE, _ACROSS_VIEWS = 32, 0.5
MAX_DETECTIONS = 100  # In a view, where every score counts.


class Boxes(NamedTuple):
    corners: Float[np.ndarray, "n 4"]
    logits: Float[np.ndarray, " n"]  # Ranked by these, since probabilities tie near 1.

    def lowered(self, by: float | np.ndarray) -> "Boxes":
        return Boxes(self.corners, (self.logits - by).astype(np.float32))

    def reaching(self, logit: float) -> "Boxes":
        return Boxes(self.corners[kept := self.logits >= logit], self.logits[kept])


def concatenated(embeddings: Sequence[ExampleEmbedding]) -> ExampleEmbedding:
    tokens = PaddedImages.of(
        [x[:h, :w] for c in embeddings for x, (h, w) in zip(c.tokens.data, c.tokens.grid_sizes.tolist(), strict=True)]
    )
    return ExampleEmbedding(tokens, torch.cat([embedding.vector for embedding in embeddings]))


@torch.no_grad()
def search_view(
    model: IADETR,
    target: PaddedImages,
    view: View,
    embeddings: ExampleEmbedding,
    min_logit: float,
    top_k: int | None = None,
    paging_logit: float | None = None,
) -> list[Boxes]:
    """For each example, the boxes in one view whose logits reach `min_logit`, before any is suppressed.

    With `top_k`, the best so many. Without, the decoder takes further proposals for as long as it finds things in them.
    Those are things that reach `paging_logit`, if that is given.
    """
    min_logit = max(min_logit, ABSENT_LOGIT / 2)
    results = []
    for indices in torch.arange(len(embeddings.vector), device=embeddings.vector.device).split(_EXAMPLES_AT_ONCE):
        least = min_logit if paging_logit is None else paging_logit
        logits, boxes = _pages(model, target, embeddings.repeated(indices), least, paging=top_k is None)
        logits, order = logits.topk(min(top_k or logits.shape[1], logits.shape[1]))
        found = view.in_pixels(cxcywh_to_xyxy(boxes.take_along_dim(order[..., None], 1)).float().cpu().numpy())
        for own, scores in zip(found, logits.float().cpu().numpy(), strict=True):
            kept = (scores >= min_logit) & (own[:, 2:] > own[:, :2]).all(1) & view.keeps(own)
            results.append(Boxes(own[kept], scores[kept]))
    return results


def _pages(
    model: IADETR, target: PaddedImages, embeddings: ExampleEmbedding, min_logit: float, *, paging: bool
) -> tuple[Tensor, Tensor]:
    pages = [page := model.search(target, embeddings)]
    while paging and page.proposals is not None and len(pages) * page.num_queries < page.proposals.boxes.shape[1]:
        if not (page.layers[-1].logits[:, page.num_queries * 3 // 4 :, 0] >= min_logit).any():
            break
        pages.append(page := model.search(target, embeddings, len(pages)))
    answers = [page.layers[-1] for page in pages]
    return torch.cat([x.logits[..., 0] for x in answers], 1), torch.cat([x.boxes for x in answers], 1)


def merged(parts: Iterable[Boxes], overlap: float, *, singly: bool = False) -> Boxes:
    """By falling score, less those that overlap a better. Views and examples always suppress each other's copies.

    If `singly`, boxes round several better ones go too.
    """
    parts = list(parts)
    boxes, logits = (np.concatenate(side) for side in zip(*parts, strict=True))
    overlap = min(overlap, _ACROSS_VIEWS) if len(parts) > 1 else overlap
    kept = nms(boxes, logits, overlap)
    kept = kept[~is_group(boxes[kept])] if singly else kept
    return Boxes(boxes[kept], logits[kept])


def one_search(model: IADETR, side: int, *, backbone: bool = True) -> Callable[[], object]:
    """For measuring costs: a search of a blank square image, with or without its pass through the backbone."""
    counts = (max(1, round(length / model.backbone.stride)) for length in (side, model.example_size))
    sides = (min(count, model.backbone.max_grid_size or count) * model.backbone.stride for count in counts)
    target, example = (PaddedImages.of([torch.zeros(n, n, 3, dtype=torch.uint8)], model.backbone.stride) for n in sides)
    with model.searching():
        embedding = model.embed_examples(example, torch.tensor([WHOLE]))
        target = target if backbone else model.encode_images(target)
    return lambda: model.search(model.encode_images(target), embedding)


def probabilities(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def logit_of(probability: float) -> float:
    return float(torch.tensor(probability, dtype=torch.float64).logit())
