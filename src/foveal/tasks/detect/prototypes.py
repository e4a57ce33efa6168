"""One embedding for each trained class, from its training boxes, and the threshold at which they find the most."""

from collections.abc import Mapping, Sequence

import torch
import torch.nn.functional as F

from foveal.console import Console
from foveal.data.layouts.boxes import Scene
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import ExampleEmbedding, Prototypes
from foveal.tasks.detect.episodes import Instance, Query, in_drawn_order
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.metrics import best_threshold, embed, match_scenes, searcher
from foveal.tasks.detect.search import concatenated

_EXAMPLES = 32


def fit_prototypes(
    model: IADETR,
    features: ExampleFeatures,
    pool: Mapping[str, list[Instance]],
    scenes: Sequence[Scene],
    queries: Sequence[Sequence[Query]],
) -> Prototypes:
    """`pool` has the training boxes by class. `scenes` and their `queries` are for validation."""
    found = {label: _prototype(model, features, in_drawn_order(own, 0)[:_EXAMPLES]) for label, own in pool.items()}
    # Prototypes score higher than single examples do, so they need a threshold of their own.
    asked = [list({x.label: x._replace(draw=0) for x in own if x.label in found}.values()) for own in queries]
    search = searcher(model, features, lambda example: found[example.box.label])
    threshold = best_threshold(match_scenes(search, scenes, asked, Console(quiet=True), control=False), found)
    return Prototypes.of(list(found), threshold or model.threshold, concatenated(list(found.values())))


def _prototype(model: IADETR, features: ExampleFeatures, examples: list[Instance]) -> ExampleEmbedding:
    """On OWL-ViT their mean, as in `find`. Other backbones' grids of tokens differ, so there it is the most typical."""
    each = [embed(model, features, example) for example in examples]
    if model.on_owl:
        return concatenated(each).mean()
    vectors = F.normalize(torch.cat([embedding.vector for embedding in each]))
    return each[int((vectors @ vectors.mean(0)).argmax())]
