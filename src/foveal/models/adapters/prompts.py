"""Prompt tuning: VPT, GaPT and LSPT. Their layers are in `foveal.nn.prompts`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from foveal.config import Adapt, TrainConfig
from foveal.errors import ConfigError
from foveal.models.adapters.base import Adapter
from foveal.models.pretrained.trunk import PretrainedTrunk
from foveal.models.pretrained.vit import ViT
from foveal.models.pretrained.wrapped import Wrapped
from foveal.nn.prompts import DeepPrompts, GatedPrompts, LongTermSpatialPrompts, ShallowPrompts, ViTSizes

_CALIBRATED_LR = 0.3  # Calibrated prompts are of unit size.


class VPTShallow(Adapter):
    """Also the base of the other prompt methods."""

    uses_prompts, lr = True, 1e-2
    layer: ClassVar[type[ShallowPrompts]] = ShallowPrompts

    def __init__(self, **options: Any) -> None:
        self.options = options

    @classmethod
    def signature(cls) -> Callable[..., Any]:
        return cls.layer

    def prompts(self, vit: ViT | Wrapped) -> ShallowPrompts:
        shape = vit.shape
        return self.layer(ViTSizes(shape.embed_dim, shape.depth, shape.num_heads, shape.patch_size), **self.options)

    @torch.no_grad()
    def calibrate(self, trunk: PretrainedTrunk, images: Tensor) -> None:
        if trunk.prompts and trunk.num_prompts:
            inputs: list[Tensor] = []
            trunk(
                images,
                watch=lambda given: inputs.append(given.tokens[:, trunk.num_prefix :]),
                prompted=False,
            )
            trunk.prompts.calibrate(inputs)

    def statistics(self, trunk: PretrainedTrunk, images: Tensor) -> dict[str, Any]:
        return {"forgetting": trunk.forgetting(images[:1]), "selection": None}  # It is the same for every image.

    @classmethod
    def with_window(cls, config: TrainConfig, window: tuple[int, int] | None, stride: int) -> TrainConfig:
        if config.adapt.paper:
            return config
        return replace(config, arch={"trained_patches": math.prod(window or [0]) // stride**2, **config.arch})

    @classmethod
    def learning_rate(cls, config: TrainConfig, scale: float) -> float:
        return _CALIBRATED_LR * scale if config.adapt.calibrate else cls.lr


class VPTDeep(VPTShallow):
    layer = DeepPrompts
    tuned: ClassVar = {"arch.num_prompts": 32}


class GaPT(VPTShallow):
    layer = GatedPrompts
    tuned: ClassVar = {"arch.prompt_dropout": 0.0, "adapt.unit_lr": 3e-3}

    def statistics(self, trunk: PretrainedTrunk, images: Tensor) -> dict[str, Any]:
        assert isinstance(trunk.prompts, GatedPrompts)
        return super().statistics(trunk, images) | {"selection": trunk.prompts.selection()}

    @classmethod
    def parameter_lrs(cls, adapt: Adapt) -> dict[str, float | None]:
        return {"trunk.prompts.temperatures": adapt.unit_lr}


class LSPT(VPTShallow):
    layer = LongTermSpatialPrompts
    tuned: ClassVar = {"arch.normalise": True, "arch.memory_dim": 96}
    note = "LSPT's wiring is foveal's reconstruction: its authors published no code."

    def statistics(self, trunk: PretrainedTrunk, images: Tensor) -> dict[str, Any]:
        return {"forgetting": trunk.forgetting(images), "selection": None}

    def check_input(self, size: tuple[int, int], stride: int) -> None:
        patches, prompts = math.prod(size) // stride**2, self.options["num_prompts"]
        if self.options["spatial"] == "kmeans" and prompts > patches:
            raise ConfigError(
                f"k-means needs a patch for each of {prompts} prompts, but training sees {patches}, in {size[0]} × "
                f"{size[1]} pixels. Lower --arch.num_prompts, or raise --image-size or --augment.window."
            )

    @classmethod
    def parameter_lrs(cls, adapt: Adapt) -> dict[str, float | None]:
        return {"trunk.prompts.memory.": adapt.unit_lr}
