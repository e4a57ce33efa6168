"""The settings of a whole run, and how one set is laid over another."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from foveal.config.checking import within
from foveal.config.learning import Adapt, Augment, Input, Optim, Policy
from foveal.config.tasks import Cloud, Complete, Detect, Match, Segment, Series, Shards, Tabular, Text
from foveal.errors import ConfigError


def _split_lists(settings: Any, *keys: str) -> None:
    for key in keys:
        if isinstance(names := getattr(settings, key), str):
            object.__setattr__(settings, key, tuple(filter(None, map(str.strip, names.split(",")))))


@dataclass(frozen=True)
class TrainConfig:
    """What to train, and for how long.

    Args:
        model: A name from `foveal models`. Default: one that suits the data.
        backbone: A pretrained model's hub name or folder. Default: facebook/dinov2-small, or OWL-ViT for boxes.
        text_encoder: For captions: a hub name or folder. Default: sentence-transformers/all-MiniLM-L6-v2.
        init: A model folder or hub name to start from. Its head is replaced if the classes differ.
        epochs: Passes over the training data. Default: by the size of the data.
        minutes: A time budget for the whole run, in place of epochs. The schedule fits itself to it.
        task: What to learn; segment labels each pixel, point or time point. Default: what the data suggests.
        target: A table's column to predict.
        coords: Its columns that say where or when, with commas between them.
        features: Other columns to predict from, which every query must then have. For series, the channels.
        unseen: For boxes and completion: classes to keep out of training and score apart, with commas between them.
        image_size: A side, or height and width, as in 96x128. Default: by the images.
        batch_size: Inputs, or samples of a table, in each update. Default: by the size of the data.
        lr: The highest learning rate. Default: by the optimiser and the model.
        seed: Decides the first weights, the held-out data, the order and the augmentation.
        device: cpu, cuda, cuda:1, mps ... auto is CUDA if there is one, or else the CPU.
        precision: auto is float32 on a CPU, where the fused kernels run, and bf16 or else fp16 on CUDA.
        skip_unreadable: Leave out files that cannot be read, and count them, rather than stop.
        save_every: Seconds between saves of the state that --resume needs.
        shard: Among several processes, give each only a part of the weights. Default: from 500 million that train.
        trackers: Also log to tensorboard, wandb, mlflow ..., with commas between them.
        arch: Options of the model, such as --arch.stride 2 or --arch.depth 6.
    """

    model: str | None = None
    backbone: str | None = None
    text_encoder: str | None = None
    init: str | None = None
    epochs: int | None = within(1, 10**7, default=None)
    minutes: float | None = within(0, default=None, open_ends=True)
    task: Literal["classify", "segment", "regress", "match", "detect", "complete"] | None = None
    target: str | None = None
    coords: tuple[str, ...] | str | None = None
    features: tuple[str, ...] | str | None = None
    unseen: tuple[str, ...] | str | None = None
    image_size: int | tuple[int, int] | None = within(1, 8192, default=None)
    batch_size: int | None = within(1, 2**20, default=None)
    lr: float | None = within(0, default=None, open_ends=True)
    seed: int = within(0, 2**32 - 1, default=0)
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    skip_unreadable: bool = False
    save_every: float = within(0, default=60.0)
    shard: bool | None = None
    trackers: tuple[str, ...] | str | None = None
    arch: dict[str, Any] = field(default_factory=dict)
    adapt: Adapt = field(default_factory=Adapt)
    optim: Optim = field(default_factory=Optim)
    input: Input = field(default_factory=Input)
    augment: Augment = field(default_factory=Augment)
    table: Tabular = field(default_factory=Tabular)
    policy: Policy = field(default_factory=Policy)
    complete: Complete = field(default_factory=Complete)
    match: Match = field(default_factory=Match)
    detect: Detect = field(default_factory=Detect)
    segment: Segment = field(default_factory=Segment)
    cloud: Cloud = field(default_factory=Cloud)
    series: Series = field(default_factory=Series)
    text: Text = field(default_factory=Text)
    shards: Shards = field(default_factory=Shards)

    def __post_init__(self) -> None:
        _split_lists(self, "coords", "features", "unseen", "trackers")
        _split_lists(self.segment, "ignore")
        _split_lists(self.text, "columns")
        if self.epochs is not None and self.minutes is not None:
            raise ConfigError("Give epochs or minutes, not both.")
        if self.augment.offset_crop and self.augment.crop:
            raise ConfigError("Give augment.offset_crop or augment.crop, not both.")


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay settings over others, section by section. A new length of training replaces the old, in either unit."""
    merged = dict(base)
    if changes.get("epochs") is not None or changes.get("minutes") is not None:
        merged.update(epochs=None, minutes=None)
    for key, value in changes.items():
        section, _, rest = str(key).partition(".")
        value = {rest: value} if rest else value
        old = merged.get(section)
        merged[section] = {**old, **value} if isinstance(value, Mapping) and isinstance(old, Mapping) else value
    return merged
