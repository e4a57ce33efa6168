"""An image model without its head, under a head for another task."""

from typing import Any

from torch import Tensor

from foveal.models.base import Model
from foveal.models.classifier import Classifier


class BackboneModel(Model):
    """A subclass adds `head`."""

    head: Any

    def __init__(self, tower: Classifier, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        tower.reset_classifier(0)
        self.tower = tower

    def own_state(self) -> dict[str, Tensor]:
        return {f"tower.{key}": x for key, x in self.tower.own_state().items()} | self.head.state_dict(prefix="head.")

    def merge(self) -> None:
        self.tower.merge()

    def no_weight_decay(self) -> set[str]:
        return {f"tower.{name}" for name in self.tower.no_weight_decay()}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.tower.set_grad_checkpointing(enable)

    def set_progress(self, share: float) -> None:
        self.tower.set_progress(share)
