"""Tiny models of clouds, series and texts, and padded inputs for them."""

import torch

import foveal

SEQUENTIAL = ["bixt", "bixt_causal", "sequential", "transformer", "defocus_mamba", "defocus_vit", "defocus_retnet"]
CASES = [
    *((name, kind, "classify", {}) for name in (*SEQUENTIAL, "perceiver") for kind in ("series", "text")),
    *((name, "series", "segment", {}) for name in SEQUENTIAL),
    *(
        ("bixt", "clouds", task, {"grouping": grouping})
        for task in ("classify", "segment")
        for grouping in ("none", "local", "hierarchical")
    ),
    *((name, "clouds", "classify", {}) for name in ("sequential", "perceiver", "transformer")),
    ("transformer", "clouds", "segment", {}),
    ("bixt", "series", "classify", {"tokenizer": "linear", "stride": 3, "pool": "max"}),
    ("bixt", "series", "segment", {"queries": "time", "branching": 3}),
    ("bixt", "series", "segment", {"head": "linear"}),
    ("bixt_lra", "text", "classify", {}),
    ("transformer_lra", "text", "classify", {}),
]
LENGTHS = [70, 1, 2, 13, 33, 64]


def small(name, kind, task="classify", **options):
    sizes = {"in_chans": 3} if kind != "text" else {}
    return foveal.create_model(
        name, kind=kind, task=task, num_classes=4, **{"embed_dim": 16, "depth": 2, **sizes, **options}
    )


def ragged(kind):
    """The padding holds what would do the most harm."""
    mask = torch.arange(70) < torch.tensor(LENGTHS)[:, None]
    if kind == "text":
        return torch.randint(256, mask.shape).where(mask, 9999), mask, None
    times = torch.rand(mask.shape).add(0.5).cumsum(1).where(mask, torch.nan) if kind == "series" else None
    return torch.randn(*mask.shape, 3).where(mask[..., None], torch.nan), mask, times
