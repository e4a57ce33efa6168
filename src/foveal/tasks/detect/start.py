"""The detector that a run starts with, and the choices that its settings leave open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from foveal.config import TrainConfig
from foveal.data.job import TrainingJob
from foveal.data.layouts.boxes import Scene
from foveal.data.modalities.images.bands import Decoding
from foveal.data.modalities.images.start import backbone_of, restore
from foveal.errors import ConfigError, ModelError
from foveal.models.classifier import sides
from foveal.models.detector.build import build_detector, check_detector, create_detector
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.detector.iadetr import IADETR
from foveal.models.detector.opening import open_detector_backbone, reopen_detector_backbone
from foveal.models.detector.owl_proposals import OwlProposalNetwork
from foveal.models.registry import find_model
from foveal.registry import ADAPTERS
from foveal.storage import folder
from foveal.storage.restoring import SavedFolder, require_local
from foveal.tasks.detect import mosaics
from foveal.tasks.detect.episodes import Instance
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.preprocessing import opener, views

_STEPS_ON_OWL, _STEPS, _METRIC_BOXES = 800, 3000, 8000


def first_model(job: TrainingJob) -> tuple[TrainConfig, IADETR, bool]:
    """The last result says whether the model is new, and not taken from --init."""
    config, console, init = job.config, job.console, job.init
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
    new = not init or folder.BASELINE_OF in init.config
    if init and new:  # The untrained search, which a run saved as its baseline.
        plain = read_detector(init, backbone)
        sizes = {"image_size": plain.image_size, "example_size": plain.example_size}
        model = create_detector(name, plain.backbone, **sizes | options)
    elif init:
        model, saved = read_detector(init, backbone, **options), init.config
        if config.model and name != saved["model"]["name"]:
            raise ConfigError(f"--init holds {saved['model']['name']}, not {config.model}. Leave out --model.")
    else:
        console.say(f"Loading the backbone {(backbone := backbone or DETECTORS[name][0])}.")
        model = create_detector(
            name, open_detector_backbone(backbone, lambda path: restore(SavedFolder(Path(path)))[0]), **options
        )
    if model.decoder is None:
        raise ConfigError("With a depth of 0 a detector has nothing to train. Raise --arch.depth, or leave out --init.")
    described, settings = model.backbone.spec, config.detect
    blank = described["kind"] == "foveal" and not config.init and not Path(str(backbone)).expanduser().is_dir()
    fraction = float(blank) if settings.backbone_share is None else settings.backbone_share
    episodes = settings.episodes or (1 if fraction or settings.pretrain else 4)
    loss = settings.loss or ("graded" if model.on_owl else "matched")
    settings = replace(settings, backbone_share=fraction, episodes=episodes, loss=loss)
    where = backbone if described["kind"] == "foveal" else model.backbone.name
    return replace(config, model=model.describe()["name"], backbone=where, detect=settings), model, new


def with_defaults(config: TrainConfig, model: IADETR, train: Sequence[Scene]) -> TrainConfig:
    size, settings = config.batch_size or 16, config.detect
    if (composed := settings.mosaics) is None:
        composed = mosaics.needed(train) if model.on_owl and not settings.pretrain else 0
    count = composed + sum(len(views(x.width, x.height, settings.tile)) for x in train)
    steps = _STEPS_ON_OWL if model.on_owl else _STEPS
    epochs = max(1, min(20 if model.on_owl else 100, round(steps * size / (count * (settings.episodes or 1)))))
    lr = {"muon": 2e-3, "adamw": 1e-3, "lamb": 2e-3, "sgd": 1e-2}[config.optim.name]
    return replace(
        config,
        detect=replace(settings, mosaics=composed),
        batch_size=size,
        epochs=None if config.minutes else config.epochs or epochs,
        lr=config.lr or lr * (1 if config.model == "iadetr" else 0.2),
        image_size=model.image_size,
    )


@torch.no_grad()
def fit_metric(model: IADETR, features: ExampleFeatures, pool: Mapping[str, list[Instance]]) -> None:
    if isinstance(model.proposal_network, OwlProposalNetwork):
        each, device = max(2, _METRIC_BOXES // len(pool)), model.backbone.mean.device
        chosen = sorted((x, index) for index, found in enumerate(pool.values()) for x in found[:each])
        batches = (features.examples(x for x, _ in chosen[at : at + 16]) for at in range(0, len(chosen), 16))
        encoded = (
            (model.encode_images(images.to(device), example=True), boxes.to(device)) for images, boxes in batches
        )
        model.proposal_network.fit(encoded, torch.tensor([index for _, index in chosen]))


def read_detector(saved: SavedFolder, backbone: Any = None, **options: Any) -> IADETR:
    """On the CPU, in evaluation mode. `options` replace the saved ones."""
    if saved.task != "detect":
        raise ModelError(f"{saved.path} holds a model for {saved.task!r}, not a detector. Train one on boxes.")
    spec, classes = saved.spec(), saved.names("classes")
    with saved.opening():
        changed, spec["options"] = not options.items() <= spec["options"].items(), spec["options"] | options
        if (described := spec["backbone"])["kind"] == "foveal":
            backbone = backbone_of(described["model"], backbone)
        else:
            for part in (described, described.get("second", {})):
                # One of two may be all that was given.
                is_given = backbone is not None and ("second" not in described or "+" in str(backbone))
                require_local(None if is_given else part.get("name"), "--backbone")
            backbone = reopen_detector_backbone(described, backbone)
    with saved.building():
        model = build_detector(spec, backbone)
        sides((model.image_size, model.example_size))
        if model.backbone.is_owl != (model.backbone.max_grid_size is not None) or not 0 <= model.threshold <= 1:
            raise ValueError("its backbone is of another kind than it says, or its threshold is not from 0 to 1")
    found, wanted = ({key: x.shape for key, x in state.items()} for state in (saved.weights, model.own_state()))
    if changed and found != wanted:
        raise ConfigError(f"The weights in {saved.path} do not fit the model with {options}. Leave out --arch.")
    saved.fill(model)
    model.classes, model.decoding = classes, Decoding.saved_in(saved.config)["decoding"]
    with saved.reading():
        opener(model)
    return model
