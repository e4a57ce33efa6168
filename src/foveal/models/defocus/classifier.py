"""The De-focus image classifier: its two heads, its stream, and its transfer to other resolutions."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.models.classifier import Classifier, paper_evaluation
from foveal.models.defocus.focus import Focus, focus_maps, on_grid
from foveal.models.defocus.patches import PatchTokenizer
from foveal.models.defocus.trunk import DefocusTrunk, TrunkState
from foveal.models.image_tokens import check_images
from foveal.models.intermediates import Intermediates
from foveal.nn.fingerprints import Producer, checked_producer, unchecked
from foveal.nn.init import normal_linear
from foveal.nn.inputs import check_sequence, require_tensor
from foveal.nn.stock import is_stock
from foveal.types import Encoding


class Stream(NamedTuple):
    trunk: TrunkState
    pending: Float[Tensor, "b c rows w"] | None  # Rows of pixels that do not yet fill a row of patches, or of tiles.
    width: int | None  # The width of the rows so far.
    producer: Producer | None = None


def loss_terms(
    outputs: Float[Tensor, "b rows classes"], targets: Tensor, criterion: Callable[[Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    """Half the loss of the class row, and half the mean loss of the auxiliary rows before it."""
    repeated = targets.repeat_interleave(outputs.shape[1] - 1, 0)
    return criterion(outputs[:, -1], targets) / 2, criterion(outputs[:, :-1].flatten(0, 1), repeated) / 2


class DefocusClassifier(Classifier, Intermediates):
    """Made by `foveal.create_model`.

    Args:
        img_size: The size that the model is made for, and from which the transfer rule starts.
        head: One linear layer, or two with a tanh between them.
        aux_loss: A second head reads each image token, as in the authors' code, or their mean, as in their paper.
    """

    trunk: DefocusTrunk
    head2: nn.Module | None

    def __init__(
        self,
        tokenizer: PatchTokenizer,
        trunk: DefocusTrunk,
        spec: dict[str, Any],
        /,
        *,
        img_size: int | tuple[int, int] = 224,
        head: Literal["linear", "mlp"] = "linear",
        aux_loss: Literal["tokens", "pooled", "none"] = "tokens",
    ) -> None:
        cfg = paper_evaluation(tokenizer.in_chans, img_size)
        super().__init__(spec, embed_dim=trunk.embed_dim, stride=tokenizer.size, pretrained_cfg=cfg)
        self.tokenizer, self.trunk, self.head_kind = tokenizer, trunk, head
        self.aux_loss = "none" if trunk.cls_token is None else aux_loss  # The head then reads every token already.
        self.global_pool = "avg" if trunk.cls_token is None else "token"
        self.reset_classifier(spec["num_classes"], spec.get("global_pool"))

    def forward(self, images: Float[Tensor, "b c h w"], *, auxiliary: bool = False) -> Tensor:
        """Logits (b, classes). With `auxiliary`, (b, rows, classes): the second head's rows, and those logits last."""
        features = self.forward_features(images)
        return self._both_heads(features) if auxiliary else self.forward_head(features)

    def forward_features(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b l d"]:
        """The patches in the order of reading, and then the class token."""
        check_images(images, self.in_chans)  # The tokenizer takes no rows too, for a stream.
        if is_stock(self.trunk, DefocusTrunk):
            return self.trunk.sequence(self.tokenizer(images))
        return self._encode(images, [])[0]

    def forward_head(self, features: Float[Tensor, "b l d"], pre_logits: bool = False) -> Tensor:
        check_sequence("features", features, self.embed_dim, self.trunk.norm)
        if self.global_pool:
            if not features.shape[1]:
                raise ConfigError("features has no tokens. Give what forward_features returned.")
            features = features[:, -1] if self.global_pool == "token" else features.mean(1)
        return features if pre_logits else self.head(features)

    @property
    def has_auxiliary(self) -> bool:
        return self.head2 is not None

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self._set_pool(global_pool, "avg" if self.trunk.cls_token is None else "token")
        self._new_head(num_classes)
        self.head = self._head() if self.num_classes else self.head
        self.head2 = self._head() if self.num_classes and self.aux_loss != "none" else None

    def step(self, pixels: Tensor, state: Stream | None = None) -> tuple[Float[Tensor, "b classes"], Stream]:
        """`feed`, and then `predict`."""
        state = self.feed(pixels, state)
        with unchecked():
            return self.predict(state), state

    def feed(self, pixels: Tensor, state: Stream | None = None) -> Stream:
        """Read more of an image. None starts a stream, and `state` is left as it was.

        `pixels` are any number of rows, (b, c, rows, width), or patches in the order of reading, (b, n, c, size, size).
        """
        if state is not None and not isinstance(state, Stream):
            raise ConfigError(f"state must be None, or what feed or step returned; got a {type(state).__name__}.")
        require_tensor("pixels", pixels)
        producer = self._checked_producer(state)
        with unchecked():
            return Stream(*self._fed(pixels, *state[:3] if state else (None, None, None)), producer)

    def predict(self, state: Stream) -> Float[Tensor, "b classes"]:
        """The logits of an image that ends here. The stream can go on."""
        if not isinstance(state, Stream):
            raise ConfigError(f"predict takes the state that feed or step returned; got a {type(state).__name__}.")
        self._checked_producer(state)
        with unchecked():
            trunk = state.trunk if state.pending is None else self._read_rows(state.pending, state.trunk)
            return self.head(self.trunk.summary(trunk)[:, 0])

    def set_input_size(self, img_size: int | tuple[int, int]) -> None:
        """Also applies the transfer rule: steps shrink by the ratio of the sides, and positions by its square."""
        before = math.prod(self.pretrained_cfg["input_size"][1:])
        super().set_input_size(img_size)
        scales = self.trunk.rescale(math.sqrt(math.prod(self.pretrained_cfg["input_size"][1:]) / before))
        self._spec = {**self._spec, "options": {**self._spec["options"], **scales}}

    def set_progress(self, share: float) -> None:
        self.trunk.drop_schedule.progress = share

    def no_weight_decay(self) -> set[str]:
        return {name for name, _ in self.named_parameters() if name.endswith(DefocusTrunk.NO_WEIGHT_DECAY)}

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        blocks = [(r"^trunk\.blocks\.(\d+)", None), (r"^trunk\.norm", (99999,))]
        return {"stem": r"^tokenizer|^trunk\.(cls_token|pos_embed)", "blocks": blocks}

    def attention_maps(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b 1 rows columns"]]:
        """For each layer, the fraction of the last token's attention that goes to each patch, averaged over heads."""
        tokens, maps = self.tokenizer(images), []
        sequence, indices = self.trunk.start(tokens)
        for block in self.trunk.blocks:
            weights = block.mixer._last_weights(block.norm(sequence.x)).abs().mean(1)[:, : tokens.features.shape[1]]
            maps.append(on_grid(F.normalize(weights, p=1), indices, tokens.grid)[:, None])
            sequence = sequence._replace(x=block(sequence))
        return maps

    def focus_maps(
        self,
        images: Float[Tensor, "b c h w"],
        targets: Tensor | None = None,
        *,
        layers: Sequence[int] | int | None = None,
        queries: int = 64,
    ) -> dict[int, Focus]:
        """The paper's three gradient-based maps of each layer, or of those in `layers`, with their over-focus scores.

        The loss is that of `targets`, or else of the predicted classes. The attention map has at most `queries` rows,
        evenly spread, since each costs a pass through the block.
        """
        if targets is not None:
            targets = torch.as_tensor(targets, device=images.device)
            known = (targets >= 0) & (targets < self.num_classes)
            if targets.shape != (len(images),) or targets.is_floating_point() or not known.all():
                raise ConfigError(f"targets must be a class below {self.num_classes} for each image; got {targets}.")

        def loss(features: Tensor) -> Tensor:
            logits = self.forward_head(features)
            wanted = logits.argmax(1) if targets is None else targets.long().clone()
            if self.head2 is None:
                return F.cross_entropy(logits, wanted)
            return torch.add(*loss_terms(self._both_heads(features), wanted, F.cross_entropy))

        layers = [layers] if isinstance(layers, int) else layers
        headed = self.num_classes and self.global_pool
        return focus_maps(self.trunk, self.tokenizer(images), loss if headed else None, layers, queries)

    def _encode(self, images: Tensor, layers: list[int]) -> tuple[Tensor, Encoding]:
        tokens = self.tokenizer(images)
        if is_stock(self.trunk, DefocusTrunk):
            return self.trunk.encode(tokens, layers)
        encoding = self.trunk(tokens, layers) if layers else self.trunk(tokens)
        return self.trunk.sequence_of(encoding), encoding

    def _token_norm(self) -> nn.Module:
        return self.trunk.norm

    def _head(self) -> nn.Module:
        like, dim = self.trunk.like(), self.embed_dim
        if self.head_kind == "linear":
            return normal_linear(dim, self.num_classes).to(like)
        return nn.Sequential(normal_linear(dim, 3 * dim), nn.Tanh(), normal_linear(3 * dim, self.num_classes)).to(like)

    def _both_heads(self, features: Tensor) -> Float[Tensor, "b rows classes"]:
        if self.head2 is None:
            raise ConfigError("This model has no auxiliary head. That needs classes, a class token and an aux_loss.")
        patches = features[:, :-1] if self.aux_loss == "tokens" else features[:, :-1].mean(1, keepdim=True)
        return torch.cat([self.head2(patches), self.head(features[:, -1:])], 1)

    def _checked_producer(self, state: Stream | None) -> Producer | None:
        """Checked once for the whole model, so that its layers need not hash their weights again."""
        return checked_producer(self, state.producer if state else None, *self.trunk.blocks[0].mixer._scales())

    def _fed(
        self, pixels: Tensor, before: TrunkState | None, pending: Tensor | None, width: int | None
    ) -> tuple[TrunkState, Tensor | None, int | None]:
        if pixels.ndim == 5:
            if pending is not None or pixels.shape[3:] != (self.stride, self.stride):
                raise ConfigError(
                    f"Patches must have shape (batch, patches, {self.in_chans}, {self.stride}, {self.stride}), and "
                    f"follow whole rows of patches; got {tuple(pixels.shape)}."
                )
            return self._read(self.tokenizer(pixels.transpose(1, 2).flatten(2, 3)).features, before), None, width
        check_images(pixels, self.in_chans, min_side=0)
        # Patches side by side are read alike whether or not they fill a row.
        if width or self.trunk.tile or pixels.shape[2] != self.stride or pixels.shape[3] % self.stride:
            width = self._row_width(pixels.shape[3], width)
        if pending is not None:
            if len(pixels) != len(pending):
                raise ConfigError(f"This stream is of a batch of {len(pending)}; got {len(pixels)}.")
            pixels = torch.cat([pending, pixels], 2)
        ready = pixels.shape[2] - pixels.shape[2] % (self.stride * (self.trunk.tile or (1, 1))[0])
        trunk = self._read_rows(pixels[:, :, :ready], before) if ready or before is None else before
        return trunk, pixels[:, :, ready:].clone() if ready < pixels.shape[2] else None, width

    def _row_width(self, width: int, before: int | None) -> int:
        if before not in (None, width):
            raise ConfigError(f"The rows so far were {before} wide, and these are {width}. None starts a new stream.")
        if self.trunk.pos_embed is not None and width != (own := self.pretrained_cfg["input_size"][2]):
            raise ConfigError(f"The position embedding is set for rows {own} wide, not {width}. Call set_input_size.")
        return width

    def _read_rows(self, pixels: Tensor, state: TrunkState | None) -> TrunkState:
        tokens = self.tokenizer(pixels)
        order = self.trunk.order(tokens.grid)
        return self._read(tokens.features if order is None else tokens.features[:, order], state)

    def _read(self, features: Tensor, state: TrunkState | None) -> TrunkState:
        return self.trunk.step(features, state, self.tokenizer.grid(*self.pretrained_cfg["input_size"][1:]))[1]
