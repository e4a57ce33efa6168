"""What every adapter says of itself: what it adds to a backbone, and how that is best trained."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from foveal.config import Adapt, TrainConfig, overlay
from foveal.models.pretrained.backbones import Backbone
from foveal.models.pretrained.trunk import PretrainedTrunk
from foveal.models.pretrained.vit import ViT
from foveal.models.pretrained.wrapped import Wrapped
from foveal.nn.prompts import ShallowPrompts
from foveal.registry import ADAPTERS

DEFAULT_ADAPTER, PROBE = "vpt_deep", "linear"
HEAD_LR, _UNIT_LR = 3e-3, 1e-2
_MANY_CLASSES = 40  # From which the learning rates are not scaled down.
_PAPER = {
    "adapt": dict.fromkeys(("fallback", "back_off", "calibrate", "start_from_probe", "refit"), False),
    "optim": {"smoothing": 0.0},
}


class Adapter:
    """The constructor's keyword arguments are the options of `add_prompts` and `--arch`. An adapter holds no weights.

    Attributes:
        frozen: Nothing in the encoder trains, so its features can be computed once.
        trains_backbone: The backbone's own weights train, so the model folder holds them all.
        uses_prompts: It adds tokens to the sequence.
        lr, sgd_lr: The default learning rate, with an adaptive optimiser and with SGD.
        tuned: Settings that `train` uses, unless it is told to follow the paper.
        baseline: The adapter of the linear probe that it competes with.
        note: A sentence for the report.
    """

    frozen: ClassVar[bool] = False
    trains_backbone: ClassVar[bool] = False
    uses_prompts: ClassVar[bool] = False
    lr: ClassVar[float] = 1e-3
    sgd_lr: ClassVar[float] = 0.1
    tuned: ClassVar[Mapping[str, Any]] = {}
    baseline: ClassVar[str] = PROBE
    note: ClassVar[str] = ""

    # The model.

    @classmethod
    def signature(cls) -> Callable[..., Any]:
        """What declares the options, with their types and defaults."""
        return cls

    @classmethod
    def fits(cls, backbone: Backbone) -> bool:
        return backbone.takes_prompts or not cls.uses_prompts

    def adapt(self, vit: ViT | Wrapped) -> ViT | Wrapped:
        """The network to run. Other models may share `vit`, so change its layers only with `layers.with_layers`."""
        return vit.requires_grad_(self.trains_backbone)

    def prompts(self, vit: ViT | Wrapped) -> ShallowPrompts | None:
        return None

    def calibrate(self, trunk: PretrainedTrunk, images: Tensor) -> None:
        """Initialise the new parameters from some training images."""

    def statistics(self, trunk: PretrainedTrunk, images: Tensor) -> dict[str, Any]:
        """For the report."""
        return {"forgetting": None, "selection": None}

    # The training run.

    @classmethod
    def defaults(cls, config: TrainConfig) -> dict[str, Any]:
        """Settings for `config.task` and `config.adapt.paper`. They go over the task's, and under the user's."""
        ours = overlay({"arch": {"head_norm": True}}, cls.tuned)
        settings = overlay({"optim": {"name": "adamw", "weight_decay": 0.0}}, _PAPER if config.adapt.paper else ours)
        if config.task == "segment":  # Nothing reads the pooled feature, and the task has its own augmentation.
            return overlay(settings, {"arch.head_norm": False})
        augment = {"jitter": 0.15, "shrink": 0.0} | ({} if config.adapt.paper else {"window": 0.67})
        return overlay({"augment": augment} | ({"batch_size": 32} if config.task == "match" else {}), settings)

    @classmethod
    def with_window(cls, config: TrainConfig, window: tuple[int, int] | None, stride: int) -> TrainConfig:
        """With the options that depend on the size of the training windows. None stands for the whole frame."""
        return config

    def check_input(self, size: tuple[int, int], stride: int) -> None:
        """Raise a ConfigError now if training on images of this size would fail later."""

    @classmethod
    def with_learning_rates(cls, config: TrainConfig, num_classes: int) -> TrainConfig:
        """With `lr`, `adapt.head_lr` and `adapt.unit_lr`, where they were left open. `batch_size` must be set."""
        assert config.batch_size
        adapt, lr = config.adapt, cls.sgd_lr
        if config.optim.name != "sgd":
            # With few classes every batch pulls the same few ways, and Adam's steps of one size add up to far more.
            scale = 1 if config.task == "match" or adapt.paper else min(1, max(0.1, num_classes / _MANY_CLASSES))
            lr = cls.learning_rate(config, scale)
            adapt = replace(
                adapt,
                head_lr=cls.head_learning_rate(config, scale) if adapt.head_lr is None else adapt.head_lr,
                unit_lr=_UNIT_LR if adapt.unit_lr is None else adapt.unit_lr,
            )
        # Smaller batches diverge at the full learning rate.
        return replace(config, lr=config.lr or lr * min(1, config.batch_size / 8), adapt=adapt)

    @classmethod
    def learning_rate(cls, config: TrainConfig, scale: float) -> float:
        """`scale` falls from 1 to 0.1 with the number of classes."""
        return cls.lr

    @classmethod
    def head_learning_rate(cls, config: TrainConfig, scale: float) -> float:
        return HEAD_LR * (scale if config.task in (None, "classify") else 1)

    @classmethod
    def parameter_lrs(cls, adapt: Adapt) -> dict[str, float | None]:
        """Its parameters that have a learning rate of their own, by the start of their names. None is `lr`."""
        return {}


def holds_backbone(spec: Mapping[str, Any]) -> bool:
    """Whether the folder of the model with this description holds its pretrained backbone's weights too."""
    return (name := spec.get("name")) in ADAPTERS and ADAPTERS[str(name)].trains_backbone


def needs_backbone(spec: Mapping[str, Any]) -> bool:
    """Whether opening the model with this description reads a pretrained backbone."""
    return "backbone" in spec and not holds_backbone(spec)
