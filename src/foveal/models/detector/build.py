"""A detector by its name, or from its description."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.detector.backbones import DetectorBackbone, open_detector_backbone, reopen_detector_backbone
from foveal.models.detector.catalogue import CHANNELS, DEFAULT_OWL, DETECTORS, ON_OWL
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.proposals import Prototypes
from foveal.models.options import split_options


def check_detector(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if name not in DETECTORS:
        raise ConfigError(unknown_name("detector", name, DETECTORS))
    return split_options(name, {**DETECTORS[name][1], **options}, IADETR, may_be_zero=["depth"])[0]


def create_detector(name: str, backbone: Any = None, **options: Any) -> IADETR:
    check_detector(name, options)  # Before a download.
    if not isinstance(backbone, DetectorBackbone):
        backbone = open_detector_backbone(DETECTORS[name][0] if backbone is None else backbone)
    if "fingerprint" not in backbone.spec:
        backbone.spec["fingerprint"] = backbone.fingerprint()
        if options.get("depth") != 0:  # Reading every weight would delay a search, and nothing is trained on them.
            backbone.spec["digest"] = backbone.digest()
    suited = ON_OWL if name == "iadetr" and backbone.is_owl else {}
    options = check_detector(name, {**suited, **options})
    return IADETR(backbone, {"name": name, "options": options}, **options)


def outline_detector(name: str) -> IADETR:
    """The parts that train, with shapes but no weights. Nothing is downloaded."""
    with torch.device("meta"):
        spec = {"kind": "owl" if name == "iadetr" else "pretrained", "fingerprint": None}
        return create_detector(
            name, DetectorBackbone(nn.Identity(), spec, 32, CHANNELS[name], {"mean": [0], "std": [1]})
        )


def untrained(backbone: Any = None, **options: Any) -> IADETR:
    """OWL-ViT's proposals alone, which is what a new decoder gives too, but for its limit on their number."""
    if not isinstance(backbone, DetectorBackbone):
        backbone = open_detector_backbone(DEFAULT_OWL if backbone is None else backbone)
    if not backbone.is_owl:
        raise ConfigError(
            f"Only OWL-ViT can search without training, and {backbone.spec['name']} is not one. Leave out "
            "--backbone, or "
            "train on it first and give --model."
        )
    return create_detector("iadetr", backbone, **{**options, "depth": 0})


def build_detector(spec: Mapping[str, Any], backbone: Any = None) -> IADETR:
    """Build from `IADETR.describe()`, without loading the detector's own weights."""
    if not isinstance(backbone, DetectorBackbone):
        backbone = reopen_detector_backbone(spec["backbone"], backbone)
    found: dict[str, Any] = {key: backbone.spec[key] for key in ("name", "revision") if key in backbone.spec}
    backbone.spec = {**spec["backbone"], **found}
    model = create_detector(spec["name"], backbone, **spec["options"])
    model.threshold = checked(spec["threshold"], float, "threshold")
    ids = checked(spec.get("category_ids", {}), dict[str, Any], "category_ids")
    model.category_ids = {label: checked(x, int | str, "category_ids") for label, x in ids.items()}
    if "prototypes" in spec:
        kinds: dict[str, Any] = {
            "labels": tuple[str, ...],
            "threshold": float,
            "tokens": tuple[int, ...],
            "vector": int,
        }
        own = checked(spec["prototypes"], dict[str, Any], "prototypes")
        model.prototypes = Prototypes(**{key: checked(own[key], x, f"prototypes.{key}") for key, x in kinds.items()})
        if not (0 <= model.prototypes.threshold <= 1 and own["labels"] and len(own["tokens"]) == 3):
            raise ValueError("its prototypes have no labels, no grid of tokens, or a threshold that is not from 0 to 1")
    return model
