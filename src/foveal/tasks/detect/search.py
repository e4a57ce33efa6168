"""From a target's cells and the examples' clues to boxes in the image's own pixels."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torchvision.ops import nms

from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.owl_proposals import cxcywh_to_xyxy
from foveal.models.detector.proposals import ABSENT_LOGIT, ExampleEmbedding
from foveal.tasks.detect.framing import WHOLE
from foveal.tasks.detect.tiles import View

_CLUES_AT_ONCE, _ACROSS_VIEWS, _SAME_THING = 32, 0.5, 0.8


class Boxes(NamedTuple):
    corners: Float[np.ndarray, "n 4"]
    logits: Float[np.ndarray, " n"]  # Ranked by these, since probabilities tie near 1.


def joined(clues: Sequence[ExampleEmbedding]) -> ExampleEmbedding:
    tokens = PaddedImages.of(
        [x[:h, :w] for c in clues for x, (h, w) in zip(c.tokens.data, c.tokens.grid_sizes.tolist(), strict=True)]
    )
    return ExampleEmbedding(tokens, torch.cat([clue.vector for clue in clues]))


@torch.no_grad()
def look(
    model: IADETR, target: PaddedImages, view: View, clues: ExampleEmbedding, least: float, most: int | None = None
) -> list[Boxes]:
    """For each clue, the boxes in one view whose logits reach `least`, before any is suppressed.

    With `most`, the best so many. Without, the decoder takes further proposals for as long as it finds things in them.
    """
    window, results = np.array(view.window, np.float32), []
    size, origin = np.tile(window[2:] - window[:2], 2), np.tile(window[:2], 2)
    for places in torch.arange(len(clues.vector), device=clues.vector.device).split(_CLUES_AT_ONCE):
        logits, boxes = _pages(model, target, clues.repeated(places), least, paging=most is None)
        logits, order = logits.topk(min(most or logits.shape[1], logits.shape[1]))
        found = (
            cxcywh_to_xyxy(boxes.gather(1, order[..., None].expand(-1, -1, 4))).float().cpu().numpy() * size + origin
        )
        for own, scores in zip(found, logits.float().cpu().numpy(), strict=True):
            kept = (scores >= max(least, ABSENT_LOGIT / 2)) & (own[:, 2:] > own[:, :2]).all(1) & view.believes(own)
            results.append(Boxes(own[kept], scores[kept]))
    return results


def _pages(
    model: IADETR, target: PaddedImages, clues: ExampleEmbedding, least: float, *, paging: bool
) -> tuple[Tensor, Tensor]:
    pages = [model.search(target, clues)]
    while (
        paging
        and pages[-1].proposals is not None
        and len(pages) * pages[0].num_queries < pages[-1].proposals.boxes.shape[1]
    ):
        if not (
            pages[-1].layers[-1].logits[:, pages[0].num_queries * 3 // 4 :, 0] >= max(least, ABSENT_LOGIT / 2)
        ).any():
            break
        pages.append(model.search(target, clues, len(pages)))
    answers = [page.layers[-1] for page in pages]
    return torch.cat([x.logits[..., 0] for x in answers], 1), torch.cat([x.boxes for x in answers], 1)


def merged(parts: Iterable[Boxes], overlap: float) -> Boxes:
    """The surest first, less those that overlap a surer one. Views and examples always suppress each other's copies."""
    parts = list(parts)
    boxes, logits = (np.concatenate(side) for side in zip(*parts, strict=True))
    overlap = min(overlap, _ACROSS_VIEWS) if len(parts) > 1 else overlap
    kept = nms(torch.from_numpy(boxes), torch.from_numpy(logits), overlap).numpy()
    return Boxes(boxes[kept], logits[kept])


def one_label_each(boxes: np.ndarray, logits: np.ndarray, labels: int) -> np.ndarray:
    """The places of the boxes to keep, the surest first. A box that suits several labels goes to its best."""
    return nms(torch.from_numpy(boxes), torch.from_numpy(logits), _SAME_THING if labels > 1 else 1.0).numpy()


def one_search(model: IADETR, side: int, *, backbone: bool = True) -> Callable[[], object]:
    """For measuring costs: a search of a blank square image, with or without its pass through the backbone."""
    cells = (max(1, round(length / model.backbone.stride)) for length in (side, model.example_size))
    sides = (min(count, model.backbone.max_grid_size or count) * model.backbone.stride for count in cells)
    target, example = (PaddedImages.of([torch.zeros(n, n, 3, dtype=torch.uint8)], model.backbone.stride) for n in sides)
    with model.searching():
        clue, target = (
            model.embed_examples(example, torch.tensor([WHOLE])),
            target if backbone else model.encode_images(target),
        )
    return lambda: model.search(model.encode_images(target), clue)


def probabilities(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()
