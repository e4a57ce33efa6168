"""The linear probe: only the head trains."""

from typing import Any, ClassVar

from foveal.config import TrainConfig, overlay
from foveal.models.adapters.base import HEAD_LR, Adapter

# A frozen backbone that sees each image as it is need encode it only once.
_BY_TASK: dict[str | None, dict[str, Any]] = {
    "match": {"arch.head_norm": True, "augment.window": 1.0, "batch_size": 64, "epochs": 30, "lr": 1e-3},
    "segment": {
        "adapt.start_from_probe": False,  # With no backbone to upset, a pyramid that starts at random ends better.
        "augment.jitter": 0.0,
        "segment.zoom": 1.0,
        "optim.name": "muon",
        "optim.weight_decay": 0.05,
        "lr": 5e-3,
    },
}


class LinearProbe(Adapter):
    frozen, lr = True, HEAD_LR
    tuned: ClassVar = {"arch.head_norm": False}

    @classmethod
    def defaults(cls, config: TrainConfig) -> dict[str, Any]:
        return overlay(super().defaults(config), _BY_TASK.get(config.task, {}))

    @classmethod
    def head_learning_rate(cls, config: TrainConfig, scale: float) -> float:
        """`lr` is the head's, since nothing else trains. A classifier's head is fitted exactly, and needs none."""
        return config.lr if config.lr and config.task in _BY_TASK else super().head_learning_rate(config, scale)
