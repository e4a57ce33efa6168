"""A detector by its name, or from its description."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.detector.backbones import DetectorBackbone
from foveal.models.detector.catalogue import CHANNELS, DEFAULT_PAIR, DETECTORS, ON_OWL, SECOND_CHANNELS
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.opening import open_detector_backbone, reopen_detector_backbone
from foveal.models.detector.prototypes import Prototypes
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
        spec: dict[str, Any] = {"kind": "pretrained", "fingerprint": None}
        spec |= {"kind": "owl", "second": {"channels": SECOND_CHANNELS}} if name == "iadetr" else {}
        return create_detector(
            name, DetectorBackbone(nn.Identity(), spec, 32, CHANNELS[name], {"mean": [0], "std": [1]})
        )


def untrained(backbone: Any = None, **options: Any) -> IADETR:
    """The proposals alone, which is about what a new decoder gives too."""
    if not isinstance(backbone, DetectorBackbone):
        backbone = open_detector_backbone(DEFAULT_PAIR if backbone is None else backbone)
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
    found: dict[str, Any] = {key: backbone.spec[key] for key in ("name", "revision", "second") if key in backbone.spec}
    backbone.spec = {**spec["backbone"], **found}
    model = create_detector(spec["name"], backbone, **spec["options"])
    model.threshold = checked(spec["threshold"], float, "threshold")
    ids = checked(spec.get("category_ids", {}), dict[str, Any], "category_ids")
    model.category_ids = {label: checked(x, int | str, "category_ids") for label, x in ids.items()}
    if "prototypes" in spec:
        model.prototypes = Prototypes.described(spec["prototypes"], backbone)
    return model
