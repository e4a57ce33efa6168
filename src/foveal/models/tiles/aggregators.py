"""From the patch features of a whole image to its logits. The trained aggregators start from the top-k probe."""

import math

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn

from foveal.models.bixt import BiXT
from foveal.types import Tokens

_WIDTH, _OCTAVES = 64, 6
_ABSENT = -1e4  # For padding. It is finite, so that an exported graph has no infinity to multiply by zero.


class TopKProbe(nn.Linear):
    """Each patch gets logits, and an image the mean of each class's `top` highest, or with None of all.

    A class whose weights are zero has no look of its own, as "sound" beside "cracked": it wins if nothing else shows.
    """

    def __init__(self, width: int, num_classes: int, top: int | None) -> None:
        super().__init__(width, num_classes)
        self.top = top
        self.requires_grad_(False)

    @property
    def is_visible(self) -> Bool[Tensor, " classes"]:
        return (self.weight != 0).any(1)

    def evidence(self, logits: Float[Tensor, "*n classes"]) -> Float[Tensor, "*n"]:
        """How much each patch stands out for any class. Where all patches count alike, none does."""
        return logits.where(self.is_visible, _ABSENT).amax(-1) * (self.top is not None)

    def pool(self, logits: Float[Tensor, "b n classes"], mask: Bool[Tensor, "b n"]) -> Float[Tensor, "b classes"]:
        count = mask.sum(1, keepdim=True)
        if self.top is None:
            return logits.where(mask[..., None], 0).sum(1) / count
        padded = F.pad(logits.where(mask[..., None], _ABSENT), (0, 0, 0, self.top), value=_ABSENT)
        real = torch.arange(self.top, device=mask.device) < count
        return padded.topk(self.top, 1).values.where(real[..., None], 0).sum(1) / real.sum(1, keepdim=True)


class GatedAttention(nn.Module):
    """ABMIL (Ilse, Tomczak and Welling, 2018). Its attention and its logits start as those of the probe."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.embed, self.gates = nn.Linear(width, _WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH)
        self.attention, self.fc = _zeroed(nn.Linear(_WIDTH, 1, bias=False)), _zeroed(nn.Linear(_WIDTH, num_classes))

    def forward(self, tokens: Tokens, logits: Tensor, probe: TopKProbe) -> Float[Tensor, "b classes"]:
        assert tokens.mask is not None
        hidden = self.embed(tokens.features).relu()
        content, gate = self.gates(hidden).chunk(2, 2)
        scores = self.attention(content.tanh() * gate.sigmoid())[..., 0] + probe.evidence(logits)
        weights = scores.where(tokens.mask, _ABSENT).softmax(1)[:, None]
        return (weights @ logits + self.fc(weights @ hidden))[:, 0]


class BiXTAggregator(nn.Module):
    """BiXT reads every patch, with its place and the probe's opinion of it, and corrects the probe's logits."""

    def __init__(self, width: int, num_classes: int) -> None:
        super().__init__()
        self.embed = nn.Linear(width, _WIDTH)
        self.embed_rest = nn.Linear(num_classes + 4 * _OCTAVES, _WIDTH, bias=False)
        self.trunk = BiXT(embed_dim=_WIDTH, depth=2, num_heads=2, num_latents=16, mlp_ratio=2.0)
        self.norm, self.fc = nn.LayerNorm(_WIDTH), _zeroed(nn.Linear(_WIDTH, num_classes))

    def forward(self, tokens: Tokens, logits: Tensor, probe: TopKProbe) -> Float[Tensor, "b classes"]:
        assert tokens.mask is not None
        assert tokens.coords is not None
        angles = (tokens.coords[..., None] * math.pi * 2 ** torch.arange(_OCTAVES).to(tokens.coords)).flatten(2)
        rest = torch.cat([_OCTAVES * logits.softmax(2), angles.sin(), angles.cos()], 2)
        latents = self.trunk(Tokens(self.embed(tokens.features) + self.embed_rest(rest), tokens.mask)).summary
        return probe.pool(logits, tokens.mask) + self.fc(self.norm(latents).mean(1))


AGGREGATORS = {"abmil": GatedAttention, "bixt": BiXTAggregator}


def _zeroed(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer
