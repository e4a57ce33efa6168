"""The tokens of chosen layers as feature maps, by timm's conventions."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.trunk import chosen_layers
from foveal.types import Encoding

Indices = int | Sequence[int] | None


class Intermediates:
    """For a classifier whose trunk has `blocks`. Indices are layers, a count of the last ones, or None for all."""

    trunk: Any
    embed_dim: int
    stride: int

    @property
    def feature_info(self) -> list[dict[str, Any]]:
        shared = {"num_chs": self.embed_dim, "reduction": self.stride}
        return [{"module": f"trunk.blocks.{layer}", **shared} for layer in self._layers(None)]

    def forward_intermediates(
        self,
        x: Tensor,
        indices: Indices = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> list[Tensor] | tuple[Tensor, list[Tensor]]:
        """What `forward_features` gives, and the tokens of each layer in `indices`, row by row.

        `norm` applies the tokens' final norm, where the model has one. All layers run whatever `stop_early` says; to
        save their time, call `prune_intermediate_layers`.
        """
        if output_fmt not in ("NCHW", "NLC"):
            raise ConfigError(f"output_fmt must be NCHW or NLC; got {output_fmt!r}.")
        features, encoding = self._encode(x, self._layers(indices))
        maps = [self._token_norm()(tokens) if norm else tokens for tokens in encoding.layers]
        if output_fmt == "NCHW":
            maps = [tokens.unflatten(1, encoding.tokens.grid).permute(0, 3, 1, 2).contiguous() for tokens in maps]
        return maps if intermediates_only else (features, maps)

    def prune_intermediate_layers(
        self, indices: Indices = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        """Remove the layers after the last of `indices`, and return those counted from the first layer."""
        layers = self._layers(indices)
        self.trunk.blocks = self.trunk.blocks[: max(layers) + 1]
        if prune_norm:
            self._token_norm().requires_grad_(False)
        if prune_head:
            self.reset_classifier(0)  # type: ignore[attr-defined]
        return layers

    def _layers(self, indices: Indices) -> list[int]:
        if not hasattr(self.trunk, "blocks"):
            raise ConfigError(f"The trunk {type(self.trunk).__name__} needs a list `blocks` to give its layers' maps.")
        depth = len(self.trunk.blocks)
        if indices is None or isinstance(indices, int):
            if indices is not None and not 0 < indices <= depth:
                raise ConfigError(f"A count of last layers must be from 1 to {depth}; got {indices}.")
            return list(range(depth - (indices or depth), depth))
        if not indices:
            raise ConfigError("Give the index of at least one layer.")
        if not isinstance(indices, Sequence) or any(i not in range(-depth, depth) for i in indices):
            raise ConfigError(f"With {depth} layers, indices and out_indices run from 0 to {depth - 1}; got {indices}.")
        return chosen_layers(indices, depth)

    def _encode(self, images: Tensor, layers: list[int]) -> tuple[Tensor, Encoding]:
        raise NotImplementedError

    def _token_norm(self) -> nn.Module:
        raise NotImplementedError
