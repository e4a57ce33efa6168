"""The stack of layers that BiXT and its baselines share."""

from collections.abc import Iterable, Sequence
from math import prod
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.inputs import check_sequence
from foveal.nn.padding import zero_padding
from foveal.ops.backend import checkpoint
from foveal.types import Encoding, Tokens


def drop_path_rates(max_rate: float, depth: int) -> list[float]:
    """The drop path rate rises linearly from 0 in the first layer."""
    return [max_rate * index / max(1, depth - 1) for index in range(depth)]


def chosen_layers(layers: Sequence[int], depth: int) -> list[int]:
    if not isinstance(layers, Sequence) or any(layer not in range(-depth, depth) for layer in layers):
        raise ConfigError(f"layers must be a list of indices that lie between {-depth} and {depth - 1}; got {layers}.")
    return [layer % depth for layer in layers]


def run_block(block: nn.Module, *arguments: Any, checkpointing: bool) -> Any:
    """With `checkpointing`, the backward pass recomputes the block in place of storing its activations."""
    return checkpoint(block, *arguments) if checkpointing and torch.is_grad_enabled() else block(*arguments)


class Trunk(nn.Module):
    """Runs blocks that map (latents, tokens) to new latents and new token features.

    A trunk with no latents passes None for them, and is summarised by its tokens.
    """

    def __init__(
        self, blocks: Iterable[nn.Module], *, embed_dim: int, num_latents: int | None, latent_std: float = 0.02
    ) -> None:
        super().__init__()
        self.embed_dim = embed_dim
        self.latents = (
            None if num_latents is None else nn.Parameter(torch.randn(1, num_latents, embed_dim) * latent_std)
        )
        self.blocks = nn.ModuleList(blocks)
        self.grad_checkpointing = False

    def forward(self, tokens: Tokens, layers: Sequence[int] = ()) -> Encoding:
        """`layers` names the layers whose token features to return too; -1 is the last."""
        wanted, kept = chosen_layers(layers, len(self.blocks)), {}
        latents, tokens = self.start(tokens)
        for index, block in enumerate(self.blocks):
            latents, features = run_block(block, latents, tokens, checkpointing=self.grad_checkpointing)
            tokens = tokens._replace(features=features)
            if index in wanted:
                kept[index] = zero_padding(features, tokens.mask)
        tokens = tokens._replace(features=zero_padding(tokens.features, tokens.mask))
        return Encoding(_summary(tokens) if latents is None else latents, tokens, tuple(kept[i] for i in wanted))

    def attention_maps(self, tokens: Tokens) -> list[Float[Tensor, "b m n"]]:
        """For each layer, what each latent looks at, averaged over heads. With no latents, m is 1."""
        maps = []
        latents, tokens = self.start(tokens)
        for block in self.blocks:
            maps.append(block.attention_map(latents, tokens))  # type: ignore[operator]
            latents, features = block(latents, tokens)
            tokens = tokens._replace(features=features)
        return maps

    def start(self, tokens: Tokens) -> tuple[Tensor | None, Tokens]:
        check_tokens(tokens, self.embed_dim)
        x = tokens.features
        latents = None if self.latents is None else self.latents.expand(x.shape[0], -1, -1)
        if latents is not None:
            x = x.to(latents.dtype)  # Under autocast the residual stream stays in full precision.
        return latents, tokens._replace(features=zero_padding(x, tokens.mask))


def check_tokens(tokens: Tokens, width: int) -> None:
    if not isinstance(tokens, Tokens):
        raise ConfigError(f"A trunk takes foveal.types.Tokens(features, mask); got {type(tokens).__name__}.")
    check_sequence("Tokens.features", tokens.features, width, mask=tokens.mask)
    if tokens.grid is not None and not torch.compiler.is_compiling() and prod(tokens.grid) != tokens.features.shape[1]:
        raise ConfigError(f"Tokens.grid is {tokens.grid}, but there are {tokens.features.shape[1]} tokens. Correct it.")


def mean_token(tokens: Tokens) -> Float[Tensor, "b 1 d"]:
    """The mean of the real tokens, given that the padding is zeros."""
    if tokens.mask is None:
        return tokens.features.mean(1, keepdim=True)
    return tokens.features.sum(1, keepdim=True) / tokens.mask.sum(1).clamp(min=1)[:, None, None]


def _summary(tokens: Tokens) -> Float[Tensor, "b k d"]:
    return tokens.features if tokens.mask is None else mean_token(tokens)
