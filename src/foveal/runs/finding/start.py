"""The detector that a run starts with, and the choices that its settings leave open."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig, from_dict, overlay
from foveal.console import Console
from foveal.engine import baseline
from foveal.errors import ConfigError
from foveal.models.detector.backbones import open_detector_backbone
from foveal.models.detector.build import check_detector, create_detector
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.owl_proposals import OwlProposalNetwork
from foveal.models.registry import find_model
from foveal.registry import ADAPTERS
from foveal.runs.finding.saved import read_detector
from foveal.runs.finding.sights import ExampleFeatures
from foveal.runs.images import start
from foveal.runs.images.saved import read_classifier
from foveal.storage import folder
from foveal.tasks.detect.episodes import Instance

_STEPS_ON_OWL, _STEPS, _METRIC_BOXES = 800, 3000, 8000


def first_model(asked: Mapping[str, Any], console: Console) -> tuple[TrainConfig, IADETR, bool]:
    """The last result says whether the model is new, and not taken from --init."""
    config = from_dict(TrainConfig, overlay({"task": "detect"}, asked))
    name, options, backbone = (config.model or "iadetr").lower(), dict(config.arch), config.backbone
    if isinstance(config.image_size, tuple):
        raise ConfigError("A detector keeps each image's shape. Give --image-size one side.")
    options |= {"image_size": config.image_size} if config.image_size else {}
    if name not in DETECTORS:
        if name not in ADAPTERS:
            find_model(name)
        raise ConfigError(
            f"{name} is no detector. For boxes --model is one of {', '.join(DETECTORS)}, and the trunk under it is "
            "named by --backbone."
        )
    check_detector(name, options)
    new = not config.init or baseline.REPLACES in folder.read_config(start.init_folder(config))
    if config.init and new:  # The untrained search, which a run saved as its baseline.
        plain = read_detector(start.init_folder(config), backbone)[0]
        sizes = {"image_size": plain.image_size, "example_size": plain.example_size}
        model = create_detector(name, plain.backbone, **sizes | options)
    elif config.init:
        model, saved = read_detector(start.init_folder(config), backbone, **options)
        if config.model and name != saved["model"]["name"]:
            raise ConfigError(f"--init holds {saved['model']['name']}, not {config.model}. Leave out --model.")
    else:
        console.say(f"Loading the backbone {(backbone := backbone or DETECTORS[name][0])}.")
        model = create_detector(
            name, open_detector_backbone(backbone, lambda path: read_classifier(Path(path)).model), **options
        )
    if model.decoder is None:
        raise ConfigError("With a depth of 0 a detector has nothing to train. Raise --arch.depth, or leave out --init.")
    eye, settings = model.backbone.spec, config.detect
    blank = eye["kind"] == "foveal" and not config.init and not Path(str(backbone)).expanduser().is_dir()
    share = float(blank) if settings.backbone_share is None else settings.backbone_share
    settings = replace(
        settings, backbone_share=share, episodes=settings.episodes or (1 if share or settings.pretrain else 4)
    )
    settings = replace(settings, loss=settings.loss or ("graded" if model.on_owl else "matched"))
    where = backbone if eye["kind"] == "foveal" else eye["name"]
    return replace(config, model=model.describe()["name"], backbone=where, detect=settings), model, new


def completed(config: TrainConfig, model: IADETR, views: int) -> TrainConfig:
    size = config.batch_size or 16
    steps = _STEPS_ON_OWL if model.on_owl else _STEPS
    epochs = max(1, min(20 if model.on_owl else 100, round(steps * size / (views * (config.detect.episodes or 1)))))
    rate = {"muon": 2e-3, "adamw": 1e-3, "lamb": 2e-3, "sgd": 1e-2}[config.optim.name]
    return replace(
        config,
        batch_size=size,
        epochs=None if config.minutes else config.epochs or epochs,
        lr=config.lr or rate * (1 if config.model == "iadetr" else 0.2),
        image_size=model.image_size,
    )


@torch.no_grad()
def fit_metric(model: IADETR, sights: ExampleFeatures, pool: Mapping[str, list[Instance]]) -> None:
    if isinstance(model.proposal_network, OwlProposalNetwork):
        each, device = max(2, _METRIC_BOXES // len(pool)), model.backbone.mean.device
        chosen = sorted((x, index) for index, found in enumerate(pool.values()) for x in found[:each])
        batches = (sights.examples(x for x, _ in chosen[at : at + 16]) for at in range(0, len(chosen), 16))
        things = ((model.encode_images(images.to(device), example=True), boxes.to(device)) for images, boxes in batches)
        model.proposal_network.metric.fit(things, torch.tensor([index for _, index in chosen]))
