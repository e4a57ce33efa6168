"""A detector by its name, or from its description."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.finder.backbones import DetectorBackbone, open_detector_backbone, reopen_detector_backbone
from foveal.models.finder.catalogue import CHANNELS, DEFAULT_OWL, DETECTORS, ON_OWL
from foveal.models.finder.detector import IADETR
from foveal.models.options import share_out


def check_detector(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    if name not in DETECTORS:
        raise ConfigError(unknown_name("detector", name, DETECTORS))
    return share_out(name, {**DETECTORS[name][1], **options}, IADETR, may_be_zero=["depth"])[0]


def create_detector(name: str, backbone: Any = None, **options: Any) -> IADETR:
    check_detector(name, options)  # Before a download.
    eye = (
        backbone
        if isinstance(backbone, DetectorBackbone)
        else open_detector_backbone(DETECTORS[name][0] if backbone is None else backbone)
    )
    if "fingerprint" not in eye.spec:
        eye.spec["fingerprint"] = eye.fingerprint()
        if options.get("depth") != 0:  # Reading every weight would delay a search, and nothing is trained on them.
            eye.spec["digest"] = eye.digest()
    suited = ON_OWL if name == "iadetr" and eye.is_owl else {}
    options = check_detector(name, {**suited, **options})
    return IADETR(eye, {"name": name, "options": options}, **options)


def outline_detector(name: str) -> IADETR:
    """The parts that train, with shapes but no weights. Nothing is downloaded."""
    with torch.device("meta"):
        facts = {"kind": "owl" if name == "iadetr" else "pretrained", "fingerprint": None}
        return create_detector(
            name, DetectorBackbone(nn.Identity(), facts, 32, CHANNELS[name], {"mean": [0], "std": [1]})
        )


def untrained(backbone: Any = None, **options: Any) -> IADETR:
    """OWL-ViT's proposals alone, which is what a new decoder gives too, but for its limit on their number."""
    eye = (
        backbone
        if isinstance(backbone, DetectorBackbone)
        else open_detector_backbone(DEFAULT_OWL if backbone is None else backbone)
    )
    if not eye.is_owl:
        raise ConfigError(
            f"Only OWL-ViT can search without training, and {eye.spec['name']} is not one. Leave out --backbone, or "
            "train on it first and give --model."
        )
    return create_detector("iadetr", eye, **{**options, "depth": 0})


def build_detector(spec: Mapping[str, Any], backbone: Any = None) -> IADETR:
    """From `IADETR.describe()`. Its own weights are yet to be loaded."""
    eye = backbone if isinstance(backbone, DetectorBackbone) else reopen_detector_backbone(spec["backbone"], backbone)
    found: dict[str, Any] = {key: eye.spec[key] for key in ("name", "revision") if key in eye.spec}
    eye.spec = {**spec["backbone"], **found}
    model = create_detector(spec["name"], eye, **spec["options"])
    model.threshold = checked(spec["threshold"], float, "threshold")
    return model
