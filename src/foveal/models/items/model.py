"""Tokenizer, trunk and head, for inputs of any length."""

from typing import Any

import torch
from jaxtyping import Bool, Float, Real
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.base import Model, set_checkpointing
from foveal.models.defocus.trunk import DefocusTrunk
from foveal.models.items.heads import PooledHead
from foveal.models.retreever import QueryOutput
from foveal.nn.inputs import check_padding, is_readable, require_tensor
from foveal.types import Tokens


class ItemModel(Model):
    """Made by `foveal.create_model` with a `kind` of clouds, series or text."""

    def __init__(self, tokenizer: nn.Module, trunk: nn.Module, head: nn.Module, spec: dict[str, Any]) -> None:
        super().__init__(spec)
        self.tokenizer: Any = tokenizer
        self.trunk: Any = trunk
        self.head: Any = head
        self.kind, self.task, self.num_classes = spec["kind"], spec["task"], spec["num_classes"]
        self.stride = int(spec["options"].get("stride", 1))
        self.origin: Any = None  # The rest of what its folder held, for `foveal.save`.
        self.pair = isinstance(head, PooledHead) and head.pair

    def forward(
        self,
        values: Tensor,
        mask: Bool[Tensor, "b n"] | None = None,
        times: Real[Tensor, "b n"] | None = None,
        *,
        sampling: dict[str, Any] | None = None,
    ) -> Any:
        """Logits, (b, classes) or for each element (b, n, classes).

        `values` are (b, n, channels), or a text's integers (b, n). A pair's values and mask are (b, 2, n). Padding
        comes last. `sampling` is for training a tree head, and gives `QueryOutput` with the paths that were sampled.
        """
        output: QueryOutput = self.head(self.trunk(self.tokens(values, mask, times)), **sampling or {})
        return output.out if sampling is None else output

    def tokens(self, values: Tensor, mask: Tensor | None, times: Tensor | None) -> Tokens:
        require_tensor("values", values)
        if times is not None and self.kind != "series":
            raise ConfigError(f"times are for series, and this model reads {self.kind}. Leave them out.")
        if self.pair:
            if values.ndim != 3 or values.shape[1] != 2:
                raise ConfigError(f"Pairs of texts must have shape (batch, 2, length); got {tuple(values.shape)}.")
            if mask is not None and not (isinstance(mask, Tensor) and mask.shape == values.shape):
                raise ConfigError(f"The mask of pairs must be a tensor with their shape, {tuple(values.shape)}.")
            values, mask = values.flatten(0, 1), None if mask is None else mask.flatten(0, 1)
        if values.ndim >= 2:
            check_padding(values, mask)
            if mask is not None and self.kind != "clouds" and is_readable(mask) and (mask[:, 1:] > mask[:, :-1]).any():
                raise ConfigError("mask must be true for a real element, and padding must come last. Pad on the right.")
        return self.tokenizer(values, mask, times)

    def attention_maps(
        self, values: Tensor, mask: Tensor | None = None, times: Tensor | None = None
    ) -> list[Float[Tensor, "b m n"]]:
        """For each layer, what each latent looks at. A token's weight is shown on each of its elements."""
        if not hasattr(self.trunk, "attention_maps"):
            raise ConfigError(f"The trunk {type(self.trunk).__name__} has no attention maps. Call influence instead.")
        maps = self.trunk.attention_maps(self.tokens(values, mask, times))
        return [self._by_element(weights, values, mask) for weights in maps]

    def influence(
        self, values: Tensor, mask: Tensor | None = None, times: Tensor | None = None, *, label: int | None = None
    ) -> Float[Tensor, "b 1 n"]:
        """The gradient norm of `label`'s logit, or the highest, at each token, as a fraction of the total."""
        tokens = self.tokens(values, mask, times)
        with torch.enable_grad():
            features = tokens.features.detach().requires_grad_()
            logits = self.head(self.trunk(tokens._replace(features=features))).out
            chosen = logits.max(-1).values if label is None else logits[..., label]
            sizes = torch.autograd.grad(chosen.sum(), features)[0].norm(dim=2)
        return self._by_element(torch.nn.functional.normalize(sizes.detach(), 1, 1)[:, None], values, mask)

    def _by_element(self, weights: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        weights = weights.repeat_interleave(self.stride, 2)[..., : values.shape[1 + self.pair]]
        return weights if mask is None else weights * mask.reshape(len(weights), 1, -1)

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        set_checkpointing(self.trunk, enable)

    def set_progress(self, share: float) -> None:
        if isinstance(self.trunk, DefocusTrunk):
            self.trunk.drop_schedule.progress = share

    def no_weight_decay(self) -> set[str]:
        tables = {f"{name}.weight" for name, module in self.named_modules() if isinstance(module, nn.Embedding)}
        return tables | {name for name, _ in self.named_parameters() if name.endswith(DefocusTrunk.NO_WEIGHT_DECAY)}
