"""Tiny models of everything but whole images, each with inputs that have padding."""

import os

import torch
from conftest import randomised
from torch.utils._pytree import tree_leaves

import foveal
from foveal.models.detector.backbones import DetectorBackbone, PaddedImages
from foveal.models.detector.owl import OWL_MEAN, OWL_STD, OwlTower
from foveal.models.detector.siglip import SiglipTower
from foveal.models.pretrained.vit import Architecture, ViT
from foveal.models.regressor import SpatialRegressor
from foveal.types import Points

THOROUGH = bool(os.environ.get("FOVEAL_THOROUGH"))  # Compiles and converts every model, which takes minutes.
TINY = {"embed_dim": 16, "depth": 1}
FILTERS = {"octaves": 1, "conv_depth": 1, "filters": 8}


def mask_of(length):
    return torch.arange(length) < torch.tensor([[length], [length // 2]])


def item(name, kind, task="classify", *, masked=True, **options):
    model = foveal.create_model(name, kind=kind, task=task, num_classes=3, **TINY | options)
    if kind == "text":
        values = torch.randint(256, (2, *[2] * model.pair, 14))
    else:
        values = torch.randn(2, 14, 3 if kind == "clouds" else 1)
    mask = mask_of(14)[:, None].repeat(1, 2, 1) if model.pair else mask_of(14)
    return model, (values, mask if masked else None)


def query_model(name, **options):
    model = foveal.create_model(name, **TINY | options)
    return model, (torch.randn(2, 14, 2), torch.randn(2, 5, 1), mask_of(14))


def field(name, **options):
    def points(count):
        return Points(torch.randn(2, count, 2), torch.randn(2, count, 1), torch.randn(2, count))

    model = SpatialRegressor(
        name, TINY | {"encoder": "none", "distance_bias": True, **options}, axes=2, features=1, trees=2
    )
    return model, (points(14), points(5))


def owl_eye(second=False):
    shape = Architecture(16, 1, 2, 32, 8, grid=(8, 8), pre_norm=True, layer_scale=False, activation="quick_gelu")
    tower, spec = OwlTower(shape, 16), {"kind": "owl", "name": "tiny"}
    if second:
        tower.second = SiglipTower(ViT(Architecture(8, 1, 2, 16, 4, grid=(3, 3), class_token=False, num_prefix=0)))
        spec["second"] = {"name": "tiny", "channels": 8}
    return DetectorBackbone(tower, spec, 8, 22 + 8 * second, {"mean": OWL_MEAN, "std": OWL_STD})


def detector(backbone, **options):
    def pictures(*grids):
        return PaddedImages.of([torch.randint(256, (8 * r, 8 * c, 3), dtype=torch.uint8) for r, c in grids], 8)

    is_owl = backbone in ("owl", "pair")
    eye = owl_eye(backbone == "pair") if is_owl else foveal.create_model(backbone, num_classes=0, **TINY)
    sizes = {"num_heads": 2, "num_queries": 6, "bias_dim": 8, "example_size": 16, "image_size": 32}
    model = foveal.create_model("iadetr", backbone=eye, **TINY | sizes | options)
    boxes = torch.tensor([[0.1, 0.2, 0.7, 0.9], [0.0, 0.0, 1.0, 1.0]])
    return model, (pictures((4, 3), (1, 4)), pictures((2, 1), (2, 2)), boxes)


def indirect():
    decoder = foveal.nn.IndirectDecoder(16, 2, num_queries=3, depth=2, self_attention=True)
    return decoder, (torch.randn(2, 5, 16), torch.randn(2, 7, 16), mask_of(5), mask_of(7))


MODELS = {
    "hierarchy": lambda: item("bixt", "clouds", "segment"),
    "local": lambda: item("bixt", "clouds", grouping="local", masked=False),
    "series": lambda: item("bixt", "series", **FILTERS),
    "tree_head": lambda: item("bixt", "series", "segment", branching=4, **FILTERS),
    "text": lambda: item("bixt", "text", masked=False),
    "arena": lambda: item("bixt_lra", "text", length=40),
    "causal": lambda: item("bixt_causal", "series", "segment", group_size=4, **FILTERS),
    "causal_pairs": lambda: item("bixt_causal", "text", causal="token", pair=True, group_size=2, stride=2),
    "mamba_tree": lambda: item("defocus_mamba", "series", "segment", branching=4, **FILTERS),
    "retreever": lambda: query_model("retreever", branching=4),
    "perceiver_io": lambda: query_model("perceiver_io"),
    "field": lambda: field("retreever", branching=4, aggregation="mean"),
    "flat_field": lambda: field("cross_attention"),
    "indirect": indirect,
    "untrained": lambda: detector("pair", depth=0),
    "owl_alone": lambda: detector("owl"),
    "owl": lambda: detector("pair"),
    "iadetr": lambda: detector("bixt", extra_queries=3),
    "double": lambda: detector("bixt", fusion="double", proposals=False),
}


def some(*names):
    return list(MODELS if THOROUGH else names)


def case(name):
    model, inputs = MODELS[name]()
    return randomised(model), inputs


def floats(outputs):
    """Every floating-point number in a model's result."""
    return torch.cat([x.flatten() for x in tree_leaves(outputs) if torch.is_tensor(x) and x.is_floating_point()])
