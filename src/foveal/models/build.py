"""An image model from its description."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from foveal.errors import ConfigError
from foveal.models.catalogue import Entry
from foveal.models.classifier import Classifier, ImageClassifier
from foveal.models.defocus.build import FAMILIES, build_defocus
from foveal.models.image_tokens import ImageTokenizer
from foveal.models.options import checked_classes, split_options, takes
from foveal.models.pretrained.adapted import AdaptedModel, build_adapted
from foveal.models.pretrained.backbones import Source
from foveal.models.trunks import TRUNKS, trunk_named


def create_classifier(name: str, entry: Entry, num_classes: int, options: Mapping[str, Any]) -> Classifier:
    """The catalogue's `entry`, with `options` in place of its own."""
    preset = dict(entry.options)
    if options.get("tokenizer") == "conv" or (entry.trunk in FAMILIES and "stride" in options):
        preset.pop("patch_size", None)
    spec = {"name": name, "trunk": entry.trunk, "image_size": entry.image_size, "options": {**preset, **options}}
    return build({**spec, "num_classes": num_classes})


def can_be_dense(trunk: str) -> bool:
    """Whether the trunk of this name has the option `dense`, with which its last layer updates the tokens too."""
    return trunk in TRUNKS and takes(TRUNKS[trunk], "dense")


def build(spec: Mapping[str, Any], backbone: Source | None = None) -> Classifier:
    """Build from `Classifier.describe()`. It holds every option, so a saved model outlives changed defaults."""
    if "backbone" in spec:
        return build_adapted(spec, backbone)
    if backbone is not None:
        raise ConfigError(f"{spec['name']} has no backbone. Leave out --backbone.")
    if spec["trunk"] in FAMILIES:
        return build_defocus(spec)
    make_trunk = trunk_named(spec["trunk"])
    for_tokenizer, for_trunk = split_options(spec["name"], spec["options"], ImageTokenizer, make_trunk)
    spec = {**spec, "options": for_tokenizer | for_trunk}
    checked_classes(spec["num_classes"], spec["options"], may_be_zero=True)
    tokenizer, trunk = ImageTokenizer(**for_tokenizer), make_trunk(**for_trunk)
    if not isinstance(trunk, nn.Module):
        raise ConfigError(f"The trunk {spec['trunk']} must be a torch.nn.Module; got {type(trunk).__name__}.")
    return ImageClassifier(tokenizer, trunk, spec)


def outline(model: Classifier) -> Classifier:
    """The layers that its description would give, for which nothing is read or downloaded."""
    if isinstance(model, AdaptedModel):
        return model.outline()
    with torch.device("meta"):
        return build(model.describe())
