"""A run of a moment for every task, as the arguments of `foveal.train`."""

import torch
from conftest import TINY, TRAINED, write_stripes
from tiny_captions import write_encoder
from tiny_fields import ROLES, field, write
from tiny_items import (
    write_activity,
    write_clouds,
    write_masks,
    write_scenes_with_masks,
    write_series,
    write_table,
    write_texts,
)
from tiny_scenes import SMALL, tiny_pair, write_scenes
from tiny_shards import write_shards
from tiny_sheets import write_sheets
from tiny_vits import from_transformers

_THIN = {"arch.embed_dim": 16, "arch.depth": 2, "batch_size": 8, **TRAINED}


def _stripes(root):
    return write_stripes(root / "stripes", {"across": 12, "down": 12})


def _adapted(root, method):
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    return {"data": _stripes(root), "model": method, "backbone": root / "backbone", "image_size": 16}


def _masks_on_a_backbone(root):
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    return {"data": write_masks(root / "masks"), "backbone": root / "backbone", "batch_size": 8}


def _in_tiles(root):
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    options = {"backbone": root / "backbone", "scale": 0.5, "image_size": 16, "batch_size": 8, **TRAINED}
    return {"data": write_sheets(root / "sheets"), **options}


def _scenes(root):
    from_transformers("Dinov2").save_pretrained(root / "backbone")
    data = write_scenes_with_masks(root / "masks", size=(100, 110))
    return {"data": data, "backbone": root / "backbone", "batch_size": 8, "scale": 0.5, "image_size": 16}


def _captions(root):
    rows = [(path, f"a {'red' if 'across' in path.parts else 'blue'} square") for path in _stripes(root).glob("*/*")]
    data = write_table(root / "captions.csv", [("image", "caption"), *sorted(rows)])
    return {"data": data, "text_encoder": write_encoder(root / "encoder", 0), "match.dim": 8, **TINY}


def _boxes(root):
    options = {"backbone": tiny_pair(root), "arch": SMALL, "image_size": 48, "detect": {"episodes": 1, "draws": 1}}
    return {"data": write_scenes(root / "scenes"), "batch_size": 8, **options}


def _shards(root):
    write_shards(root / "shards", "train", [12, 12])
    write_shards(root / "shards", "val", [8], first=100)
    _stripes(root)  # Images to predict.
    return {"data": root / "shards", **TINY}


JOBS = {
    "classify": lambda root: {"data": _stripes(root), **TINY, "arch.drop_path_rate": 0.2},
    "prompts": lambda root: _adapted(root, "lspt") | {"batch_size": 8, "adapt.refit": True},
    "lora": lambda root: _adapted(root, "lora") | {"batch_size": 8, "adapt.fallback": False},
    "probe": lambda root: _adapted(root, "linear"),
    "tiles": _in_tiles,
    "segment": lambda root: {"data": write_masks(root / "masks"), "model": "bixt", "augment.flip": True, **_THIN},
    "segment_probe": _masks_on_a_backbone,
    "segment_lora": lambda root: _masks_on_a_backbone(root) | {"model": "lora", "adapt.fallback": False},
    "segment_tiles": _scenes,
    "match": _captions,
    "detect": _boxes,
    "regress": lambda root: (
        {"data": write(root / "table.csv", field(80)), **ROLES, "batch_size": 8, "arch.nodes": 16} | TRAINED
    ),
    "complete": lambda root: (
        {"data": _stripes(root), "task": "complete", "arch.embed_dim": 16, "batch_size": 8} | TRAINED
    ),
    "clouds": lambda root: {"data": write_clouds(root / "clouds"), "cloud.points": 32, **_THIN},
    "parts": lambda root: {
        "data": write_clouds(root / "p", parts=True),
        "task": "segment",
        "cloud.points": 32,
        **_THIN,
    },
    "series": lambda root: {"data": write_series(root / "series"), **_THIN},
    "activity": lambda root: {"data": write_activity(root / "activity.csv"), "series.span": 32, **_THIN},
    "text": lambda root: {"data": write_texts(root / "texts.csv"), **_THIN},
    "pairs": lambda root: {"data": write_texts(root / "pairs.csv", pairs=True), "arch.drop_rate": 0.2, **_THIN},
    "shards": _shards,
}


def job(name, root):
    """Writes its data under `root`."""
    root.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return {"epochs": 2, "device": "cpu", "quiet": True} | JOBS[name](root)
