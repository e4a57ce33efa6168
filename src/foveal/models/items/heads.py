"""Heads on a trunk's encoding: a label for the whole input, for a pair of inputs, or for each element."""

from functools import partial
from typing import Literal

import torch
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.image_tokens import AXIS_CHANNELS
from foveal.models.items.tokenizers import time_encoding
from foveal.models.retreever import Mlp, QueryOutput
from foveal.models.trunk import mean_token
from foveal.nn.batchwise import Dropout
from foveal.nn.fingerprints import unchecked
from foveal.nn.fused import project
from foveal.nn.padding import reordered
from foveal.nn.sublayers import GatedFeedForward
from foveal.nn.tree import TreeCrossAttention
from foveal.types import Encoding, Tokens

_MLP_WIDTH = 128  # The Long Range Arena's.


class PooledHead(nn.Module):
    """
    Args:
        head: One linear layer, or two with a ReLU between them. A pair (a, b) is read as [a, b, a b, a - b], by two.
        pool: summary is the mean of the latents, as in the paper. mean and max add that of the tokens, and ends the
            first and the last token.
        pair: Whether each input is two texts.
        drop_rate: Dropout before the last linear layer.
    """

    def __init__(
        self,
        dim: int,
        num_classes: int,
        /,
        *,
        head: Literal["linear", "mlp"] = "linear",
        pool: Literal["summary", "mean", "max", "ends"] = "summary",
        pair: bool = False,
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.pool, self.pair = pool, pair
        self.norm = nn.LayerNorm(dim, eps=1e-6)
        self.token_norm = None if pool == "summary" else nn.LayerNorm(dim, eps=1e-6)
        width = dim * {"summary": 1, "ends": 3}.get(pool, 2) * (4 if pair else 1)
        hidden = [nn.Linear(width, _MLP_WIDTH), nn.ReLU()] if head == "mlp" or pair else []
        self.hidden = nn.Sequential(*hidden, Dropout(drop_rate))
        self.fc = nn.Linear(_MLP_WIDTH if hidden else width, num_classes)

    def forward(self, encoding: Encoding) -> QueryOutput:
        x, tokens = self.norm(encoding.summary.mean(1)), encoding.tokens
        if self.token_norm is not None:
            x = torch.cat([x, self.token_norm(_POOLS[self.pool](tokens)).flatten(1)], 1)
        if self.pair:
            a, b = x.unflatten(0, (-1, 2)).unbind(1)
            x = torch.cat([a, b, a * b, a - b], 1)
        return QueryOutput(self.fc(self.hidden(x)))


def _highest(tokens: Tokens) -> Float[Tensor, "b d"]:
    if tokens.mask is None:
        return tokens.features.max(1).values
    highest = tokens.features.where(tokens.mask[..., None], -torch.inf).max(1).values
    return highest.where(tokens.mask.any(1, keepdim=True), 0)


def _ends(tokens: Tokens) -> Float[Tensor, "b 2 d"]:
    if tokens.mask is None:
        return torch.stack([tokens.features[:, 0], tokens.features[:, -1]], 1)
    last = (tokens.mask.sum(1) - 1).clamp(min=0)
    return reordered(tokens.features, torch.stack([torch.zeros_like(last), last], 1))


_POOLS = {"mean": mean_token, "max": _highest, "ends": _ends}


class TokenHead(nn.Module):
    """LayerNorm and a linear layer on each token."""

    def __init__(self, dim: int, num_classes: int, /) -> None:
        super().__init__()
        self.norm, self.fc = nn.LayerNorm(dim, eps=1e-6), nn.Linear(dim, num_classes)

    def forward(self, encoding: Encoding) -> QueryOutput:
        return QueryOutput(project(encoding.tokens.features, self.fc, norm=self.norm))


class TreeHead(nn.Module):
    """Each time point queries a tree of the tokens, whose leaves are in the order of time, and reads O(log n) nodes.

    Args:
        queries: time makes a query from the time alone, as we read the paper. token adds the time point's own token.
    """

    def __init__(
        self, dim: int, num_classes: int, /, *, queries: Literal["token", "time"] = "token", branching: int = 2
    ) -> None:
        super().__init__()
        self.own_token = queries == "token"
        self.when = Mlp(AXIS_CHANNELS, dim, dim)
        self.norm_tokens, self.norm_queries, self.norm = (nn.LayerNorm(dim, eps=1e-6) for _ in range(3))
        self.attn = TreeCrossAttention(dim, 4 if dim % 4 == 0 else 1, branching)
        self.ffn, self.fc = GatedFeedForward(dim, 2 * dim), nn.Linear(dim, num_classes)

    def forward(self, encoding: Encoding, *, full: bool = False, gumbel: float | None = None) -> QueryOutput:
        """In training the paths are sampled, with `full` and `gumbel` as in `TreeCrossAttention.sample`."""
        x, leaves = self._embedded(encoding.tokens)
        with unchecked():
            memory = self.attn.build(leaves, encoding.tokens.mask)
        if not self.training:
            return QueryOutput(self._finish(x, self.attn(self.norm_queries(x), memory)))
        sample = self.attn.sample(self.norm_queries(x), memory, full=full, gumbel=gumbel)
        return QueryOutput.from_sample(sample, partial(self._finish, x))

    def attention_map(self, tokens: Tokens, chosen: Tensor) -> Float[Tensor, "b m n"]:
        """The attention of the chosen time points."""
        x, leaves = self._embedded(tokens)
        return self.attn.attention_maps(self.norm_queries(x[:, chosen]), self.attn.build(leaves, tokens.mask)).mean(1)

    def _embedded(self, tokens: Tokens) -> tuple[Tensor, Tensor]:
        assert tokens.coords is not None
        when = self.when(time_encoding(tokens.coords[..., 0], tokens.features.dtype))
        leaves = self.norm_tokens(tokens.features) + when
        return leaves if self.own_token else when, leaves

    def _finish(self, x: Tensor, update: Tensor) -> Tensor:
        return project(self.ffn(x + update), self.fc, norm=self.norm)
