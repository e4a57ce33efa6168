"""What a head for any task may ask of an image model, whether that is trained from scratch or pretrained."""

from collections.abc import Sequence
from typing import Any

from jaxtyping import Float
from torch import Tensor

from foveal.models.base import Model, set_checkpointing
from foveal.types import Encoding


class Encoder(Model):
    """A `tokenizer` and a `trunk`. A pretrained trunk embeds the pixels itself, and overrides what follows.

    Attributes:
        stride: The pixels from one token to the next.
        num_features: The width of a token.
    """

    tokenizer: Any
    trunk: Any
    in_chans: int
    stride: int
    num_features: int

    @property
    def depth(self) -> int:
        """The number of layers whose tokens `encode` can return."""
        return len(getattr(self.trunk, "blocks", ()))

    def encode(self, images: Float[Tensor, "b c h w"], layers: Sequence[int] = ()) -> Encoding:
        """One token for each stride of the images. `layers` names the layers whose tokens to return too."""
        tokens = self.tokenizer(images)
        return self.trunk(tokens, layers) if layers else self.trunk(tokens)  # A user's trunk need not take layers.

    def require_grid(self, task: str) -> None:
        """Raise a ConfigError if the tokens lie on no grid, which `task` needs."""

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        set_checkpointing(self.trunk, enable)
