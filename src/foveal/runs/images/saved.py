"""The image classifier in a model folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from foveal.config import from_dict
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ModelError
from foveal.models.adapters import needs_backbone
from foveal.models.build import build
from foveal.models.classifier import Classifier, sides
from foveal.models.pretrained.backbones import Source, reopen_backbone
from foveal.runs.matching.saved import encoder_in, matcher_on
from foveal.storage.restoring import SavedFolder, require_local


class Saved(NamedTuple):
    model: Classifier
    preprocessing: Preprocessing
    classes: list[str]
    config: dict[str, Any]


def read_classifier(path: Path, backbone: Source | None = None) -> Saved:
    """The model comes on the CPU, in evaluation mode. Of a matcher or a segmenter, this is the image tower.

    The rest of those is checked too, since a run that starts from the folder goes on to take it.
    """
    saved = SavedFolder(path)
    found = classifier_in(saved, backbone)
    if saved.holds == "segment":
        from foveal.runs.segmenting.saved import segmenter_on  # With the readers of masks.

        segmenter_on(found.model, saved)
    elif saved.holds == "match":
        matcher_on(found.model, saved)
        encoder_in(saved)
    return found


def classifier_in(saved: SavedFolder, backbone: Source | None = None) -> Saved:
    if saved.holds not in ("classify", "match", "segment"):
        raise ModelError(f"{saved.path} holds {saved.holds!r}, not an image classifier. Give another folder.")
    towered, spec, preprocessing = saved.holds != "classify", saved.spec(), preprocessing_in(saved)
    classes = [] if towered else saved.names("classes")
    with saved.opening():
        backbone = backbone_of(spec, backbone)
    with saved.building():
        model = build(spec, backbone)
        if (len(classes), preprocessing.channels) != (model.num_classes, model.in_chans):
            raise ValueError("its classes or channels do not match its model")
    saved.fill(model, "tower." if towered else "")
    model.pretrained_cfg.update(preprocessing.for_timm(), label_names=classes)
    return Saved(model, preprocessing, classes, saved.config)


def preprocessing_in(saved: SavedFolder) -> Preprocessing:
    with saved.reading():
        preprocessing = from_dict(Preprocessing, saved.config["preprocessing"], "preprocessing.")
        sides((preprocessing.height, preprocessing.width))
        return preprocessing


def backbone_of(spec: Mapping[str, Any], source: Source | None) -> Source | None:
    """An adapter's backbone, opened."""
    if not needs_backbone(spec):
        return source
    if source is None:
        require_local(spec["backbone"]["name"], "--backbone")
    return reopen_backbone(spec["backbone"], source)
