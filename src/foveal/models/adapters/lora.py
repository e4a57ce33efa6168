"""LoRA (Hu et al., 2021, arXiv:2106.09685): a frozen weight W gets the trained update (alpha / rank) · B A."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import unknown_name
from foveal.errors import ConfigError
from foveal.models.adapters.base import Adapter
from foveal.models.pretrained.layers import AdaptedLinear, with_layers
from foveal.models.pretrained.vit import ViT
from foveal.models.pretrained.wrapped import Wrapped
from foveal.nn.batchwise import Dropout
from foveal.nn.frozen import FrozenMLP

TARGETS = "query", "key", "value", "output", "mlp"
_MOST_RANK = 1024
# By the end of a linear layer's name in our ViT, timm or transformers: what its outputs are, in equal parts.
_ROLES = {
    r"qkv|qkv_proj": ("query", "key", "value"),
    r"kv|key_value": ("key", "value"),
    r"q|q_proj|query": ("query",),
    r"k|k_proj|key": ("key",),
    r"v|v_proj|value": ("value",),
    r"(attn|\d+)\.proj|o_proj|out_proj|attention\.output\.dense": ("output",),
    r"fc[12](_[gx])?|(up|down|gate)_proj|weights_(in|out)|pwconv[12]|pointwise_conv[12]": ("mlp",),
    r"(intermediate|output)\.dense": ("mlp",),
}
# The pooling head, which a segmenter never runs, and the small networks that give relative positions.
_NOT_A_BLOCK = re.compile(r"(^|\.)(head|attn_pool|pooler|rel_pos)\.")


class LoRALinear(AdaptedLinear):
    """`rows` are each target's outputs. The targets in a fused layer, such as qkv, get factors of their own."""

    def __init__(self, base: nn.Linear, rows: Mapping[str, range], settings: "LoRA") -> None:
        super().__init__(base)
        self.rows, self.scale = dict(rows), settings.alpha / settings.rank
        self.lora_A, self.lora_B, self.dropout = nn.ParameterDict(), nn.ParameterDict(), Dropout(settings.dropout)
        self._frozen, bound = FrozenMLP(), self.in_features**-0.5  # As peft and the authors' code have it.
        for target, outputs in rows.items():
            self.lora_A[target] = base.weight.new_empty(settings.rank, self.in_features).uniform_(-bound, bound)
            self.lora_B[target] = base.weight.new_zeros(len(outputs), settings.rank)

    def adapted_weight(self) -> Float[Tensor, "d_out d_in"]:
        down, up = self._factors()
        return self.base.weight + up @ down

    def unmerged(self, x: Float[Tensor, "*rows d_in"]) -> Float[Tensor, "*rows d_out"]:
        """The frozen weight stays packed, and needs no gradient. Its kernel adds the update as a residual."""
        down, up = self._factors()
        return self._frozen(x, self.base, residual=F.linear(F.linear(self.dropout(x), down), up))

    def _factors(self) -> tuple[Float[Tensor, "ranks d_in"], Float[Tensor, "d_out ranks"]]:
        """Of all the targets together, with the scale."""
        ups = [F.pad(self.lora_B[key], (0, 0, x.start, self.out_features - x.stop)) for key, x in self.rows.items()]
        return torch.cat([self.lora_A[key] for key in self.rows]), torch.cat(ups, 1) * self.scale


@dataclass
class LoRA(Adapter):
    """`targets` are any of `TARGETS`, as a list or with commas between them. `dropout` acts on the update's input.

    The first `skip` blocks stay as they are, and so need no backward pass.
    """

    lr: ClassVar = 2e-3

    rank: int = 8
    alpha: float = 16.0
    targets: tuple[str, ...] | str = "query,value"
    dropout: float = 0.0
    skip: int = 0

    def __post_init__(self) -> None:
        named = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        self.targets = tuple(name.strip() for name in named)
        for name in self.targets or ("",):
            if name not in TARGETS:
                raise ConfigError(unknown_name("target of lora", name, TARGETS))
        if not 1 <= self.rank <= _MOST_RANK:
            raise ConfigError(f"rank must be at least 1 and at most {_MOST_RANK:,}; got {self.rank}.")
        if not self.alpha > 0:
            raise ConfigError(f"alpha must be above 0; got {self.alpha}.")
        if not 0 <= self.dropout < 1:
            raise ConfigError(f"dropout must be at least 0 and below 1; got {self.dropout}.")

    def adapt(self, vit: ViT | Wrapped) -> ViT | Wrapped:
        if not 0 <= self.skip < max(1, vit.shape.depth):
            raise ConfigError(
                f"skip must be from 0 to {max(0, vit.shape.depth - 1)} for this backbone; got {self.skip}."
            )
        skipped = {layer for block in vit.blocks[: self.skip] for layer in block.modules()}
        linear = ((name, x) for name, x in vit.named_modules() if isinstance(x, nn.Linear) and x not in skipped)
        layers = {layer: _rows(name, layer) for name, layer in linear}
        present = [target for target in TARGETS if any(target in rows for rows in layers.values())]
        if missing := [target for target in self.targets if target not in present]:
            other = f"Give --arch.targets (targets= in Python) {','.join(present)}, or use" if present else "Use"
            raise ConfigError(
                f"This backbone has no linear layer that lora could adapt as {' or '.join(missing)}. {other} linear "
                "or finetune in place of lora."
            )
        chosen = {layer: {key: x for key, x in rows.items() if key in self.targets} for layer, rows in layers.items()}
        return with_layers(super().adapt(vit), {x: LoRALinear(x, rows, self) for x, rows in chosen.items() if rows})


def _rows(name: str, layer: nn.Linear) -> dict[str, range]:
    """The outputs of the layer that each target has."""
    roles = next((roles for pattern, roles in _ROLES.items() if re.search(rf"(^|\.)({pattern})$", name)), ())
    if not roles or _NOT_A_BLOCK.search(name):
        return {}
    ends = [layer.out_features * index // len(roles) for index in range(len(roles) + 1)]
    return {role: range(ends[index], ends[index + 1]) for index, role in enumerate(roles)}
