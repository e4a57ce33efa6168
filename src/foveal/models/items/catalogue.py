"""The named models that are not for images, and what the small families become on each kind of input."""

from typing import Any, NamedTuple

from foveal.models.catalogue import MODELS, Entry


class Named(NamedTuple):
    entry: Entry
    kinds: tuple[str, ...]  # The first is the default.


# What follows the Nyströmformer's set-up is our reading.
_ARENA = {"embed_dim": 64, "depth": 2, "num_heads": 2, "mlp_ratio": 2.0, "head": "mlp"}
_ARENA |= {"tokenizer": "embedding", "position": "learned", "stride": 1, "edges": 0}
_POINTS = {"embed_dim": 192, "num_heads": 6, "depth": 12, "num_latents": 64}

ITEM_MODELS = {
    "bixt_causal": Named(
        Entry("bixt_causal", {**MODELS["bixt"].options, "num_latents": 4, "group_size": 16}, family=True),
        ("series", "text"),
    ),
    "bixt_lra": Named(Entry("bixt", {**_ARENA, "num_latents": 32}), ("text",)),
    "transformer_lra": Named(Entry("transformer", _ARENA), ("text",)),
    "bixt_points": Named(Entry("bixt", _POINTS), ("clouds",)),
    "bixt_points_grouped": Named(Entry("bixt", {**_POINTS, "grouping": "local"}), ("clouds",)),
    "bixt_points_hierarchical": Named(Entry("bixt", {**_POINTS, "depth": 4, "grouping": "hierarchical"}), ("clouds",)),
}

# These override a family's own options, where the model takes them.
FAMILY_OPTIONS: dict[tuple[str, str], dict[str, Any]] = {
    ("clouds", "classify"): {"refine": False, "grouping": "hierarchical", "neighbours": 16, "pool": "max"},
    ("clouds", "segment"): {"refine": False, "grouping": "hierarchical", "neighbours": 16},
    ("series", "classify"): {"depth": 1, "pool": "mean", "position": False},
    ("series", "segment"): {"depth": 2, "stride": 1},
    ("text", "classify"): {"depth": 2, "pool": "ends"},
}
