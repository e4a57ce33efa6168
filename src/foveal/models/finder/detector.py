"""IA-DETR (Bahaduri et al., 2025): a backbone, an opening that proposes boxes, and a decoder that settles them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.models.base import Model, evaluating
from foveal.models.finder.backbones import DetectorBackbone, Pictures
from foveal.models.finder.decoder import Decoder, Fusion, Stage, mlp
from foveal.models.finder.owl_opening import OwlOpening
from foveal.models.finder.owl_proposals import OwlProposals
from foveal.models.finder.proposals import Clue, LearnedProposals, Page
from foveal.nn.heads import check_heads

_UNTRAINED_THRESHOLD = 0.4  # Near the best F1 on some of COCO's training images, with half of the boxes right.


class Detections(NamedTuple):
    """The last layer's is the answer. In training, the extra queries follow the first `ordinary`."""

    layers: list[Stage]
    proposals: Stage | None
    ordinary: int


class IADETR(Model):
    """Made by `foveal.create_model("iadetr")`. With `depth=0` on OWL-ViT it has no weights of its own."""

    def __init__(
        self,
        eye: DetectorBackbone,
        spec: dict[str, Any],
        /,
        *,
        image_size: int,
        example_size: int,
        embed_dim: int,
        depth: int,
        num_heads: int,
        mlp_ratio: float,
        num_queries: int,
        extra_queries: int,
        bias_dim: int,
        bias_unit: Literal["cells", "pixels"],
        fusion: Fusion,
        similarity: bool,
        proposals: bool,
        nms: float,
    ) -> None:
        super().__init__(spec)
        self.eye, self.on_owl, self.nms = eye, eye.is_owl, nms
        self.image_size, self.example_size, self.groups = image_size, example_size, [num_queries, extra_queries]
        self.backbone_share = self._progress = 0.0
        self._tuning = False  # Apart from the progress, so that a compiled model is not compiled again at each step.
        self.threshold, self.classes = _UNTRAINED_THRESHOLD, list[str]()  # Training sets both.
        check_heads(embed_dim, num_heads)
        if embed_dim % 4:
            raise ConfigError(f"A detector's embed_dim must be a multiple of 4; got {embed_dim}.")
        if not (depth or self.on_owl):
            raise ConfigError("depth must be above 0, since only OWL-ViT proposes boxes without training.")
        if self.on_owl and not proposals:
            raise ConfigError("OWL-ViT's boxes are the proposals. Leave out proposals, or use another backbone.")
        self.opening: Any = OwlProposals()
        self.decoder = self.head_contrast = None
        if not depth:
            return
        doubles = eye.stride >= 32 and not self.on_owl
        if self.on_owl:
            self.opening = OwlOpening(eye.channels - 6, embed_dim, similarity=similarity)
        else:
            count = sum(self.groups)
            self.opening = LearnedProposals(
                eye.channels, embed_dim, count, doubles=doubles, similarity=similarity, anchors=proposals
            )
        unit = 1.0 if bias_unit == "cells" else eye.stride / (1 + doubles)
        sizes: Any = {"hidden": max(1, int(mlp_ratio * embed_dim)), "bias_dim": bias_dim, "bias_unit": unit}
        self.decoder = Decoder(embed_dim, num_heads, depth, fusion=fusion, corrects=self.on_owl, **sizes)
        self.head_contrast = mlp(embed_dim, embed_dim, embed_dim, 128).requires_grad_(False)  # For pre-training.

    def forward(
        self, targets: Pictures, examples: Pictures, boxes: Float[Tensor, "b 4"], *, contrast: bool = False
    ) -> Detections:
        """`boxes` are corners in `examples`, as shares. With `contrast`, the states are pre-training's vectors."""
        found = self.search(self.see(targets), self.clue(examples, boxes))
        if contrast and self.head_contrast:
            layers = [Stage(x.logits, x.boxes, self.head_contrast(x.states)) for x in found.layers]
            return Detections(layers, found.proposals, found.ordinary)
        return found

    def canvas(self, example: bool = False) -> int:
        """The side of the square of zeros on which an image lies, as in the paper. OWL-ViT needs none."""
        return 0 if self.on_owl else self.example_size if example else self.image_size

    def see(self, images: Pictures, *, example: bool = False) -> Pictures:
        """Cells, from pixels or from cached cells."""
        if images.data.dtype != torch.uint8:
            return images._replace(data=images.data.to(self.eye.mean.dtype))
        canvas = self.canvas(example)
        fits = self.on_owl or max(images.data.shape[1:3]) <= self.eye.in_whole_cells(canvas)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._tuning):
            if fits and (torch.compiler.is_compiling() or not images.cells.is_cpu):
                return self.eye.together(images, canvas)
            sizes = (images.cells * self.eye.stride).tolist()  # On a CPU this is free, and spares work on padding.
            own = [image[:height, :width] for image, (height, width) in zip(images.data, sizes, strict=True)]
            return Pictures.of(self.eye(own, [canvas] * len(own)))

    def clue(self, examples: Pictures, boxes: Float[Tensor, "b 4"]) -> Clue:
        """All that a search needs of the examples, so that each is read once."""
        return self.opening.clue(self.see(examples, example=True), boxes)

    def search(self, targets: Pictures, clue: Clue, page: Page = 0) -> Detections:
        """Of cells: one target for each clue, or one for all. A later `page` takes the next best proposals."""
        if self.decoder is None:
            every = self.opening(targets, clue)
            return Detections([every], None, every.logits.shape[1])
        if not self.on_owl:
            targets = Pictures(*(part.expand(clue.vector.shape[0], *part.shape[1:]) for part in targets))
        groups = self.groups if self.training and self.groups[1] else self.groups[:1]
        opening = self.opening(targets, clue, groups, page)
        layers = self.decoder(opening, groups)
        return Detections(
            list(map(self.opening.weighed, layers)) if self.on_owl else layers, opening.proposals, groups[0]
        )

    @contextmanager
    def searching(self) -> Iterator[None]:
        """In evaluation mode and with no gradients, for a while."""
        with torch.no_grad(), evaluating(self):
            yield

    def prepare_training(self, share: float, *, contrast: bool = False) -> None:
        """The backbone learns for this share of the training that follows. `contrast` is for pre-training."""
        if self.head_contrast:
            self.head_contrast.requires_grad_(contrast)
        if share and self.on_owl:
            raise ConfigError(
                "OWL-ViT's tower stays frozen. Leave out --detect.backbone-share, or use another backbone."
            )
        self.backbone_share, self._tuning = share, self._progress < share
        self.eye.requires_grad_(share > 0)
        self.eye.spec["tuned"] = self.eye.spec.get("tuned", False) or share > 0

    def set_progress(self, share: float) -> None:
        self._progress, self._tuning = share, share < self.backbone_share

    def own_state(self) -> dict[str, Tensor]:
        net, spec = self.eye.net, self.eye.spec
        kept: Mapping[str, Tensor] = net.state_dict() if spec.get("tuned") or spec["kind"] == "foveal" else {}
        if kept and isinstance(net, Model) and not spec.get("tuned"):
            kept = net.own_state()
        own = {key: x for key, x in self.state_dict().items() if not key.startswith("eye.")}
        return own | {f"eye.net.{key}": x for key, x in kept.items()}

    def no_weight_decay(self) -> set[str]:
        return {"decoder.padding", "opening.queries", "opening.first_boxes"}

    def describe(self) -> dict[str, Any]:
        return {**self._spec, "backbone": dict(self.eye.spec), "threshold": self.threshold}
