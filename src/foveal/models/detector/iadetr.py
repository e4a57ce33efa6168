"""IA-DETR (Bahaduri et al., 2025): a backbone, a proposal network, and a decoder that refines its boxes."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ConfigError
from foveal.models.base import Model, evaluating
from foveal.models.detector.backbones import DetectorBackbone, PaddedImages
from foveal.models.detector.decoder import BoxOutput, Decoder, Fusion, mlp
from foveal.models.detector.likeness import Likeness, OwlFeatures
from foveal.models.detector.owl_proposals import OwlProposalNetwork
from foveal.models.detector.proposals import AnchorProposalNetwork, ExampleEmbedding, Page
from foveal.models.detector.prototypes import Prototypes
from foveal.nn.heads import check_heads

_UNTRAINED_THRESHOLD = 0.4  # Near the best F1 on some of COCO's training images, with half of the boxes right.
_STORED_NAMES = {"backbone.": "eye.", "proposal_network.": "opening."}  # The prefixes of these modules in saved files.


class Detections(NamedTuple):
    """The last layer's output is the prediction. In training, the extra queries follow the first `num_queries`."""

    layers: list[BoxOutput]
    proposals: BoxOutput | None
    num_queries: int


class IADETR(Model):
    """Made by `foveal.create_model("iadetr")`. With `depth=0` on OWL-ViT it has no weights of its own."""

    task = "detect"

    def __init__(
        self,
        backbone: DetectorBackbone,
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
        self.backbone, self.on_owl, self.nms = backbone, backbone.is_owl, nms
        self.image_size, self.example_size, self.groups = image_size, example_size, [num_queries, extra_queries]
        self.backbone_share = self._progress = 0.0
        self._tuning = False  # Kept apart from the progress, so that a compiled model is not recompiled at each step.
        self.threshold, self.classes = _UNTRAINED_THRESHOLD, list[str]()  # Training sets these.
        self.prototypes: Prototypes | None = None
        self.category_ids: dict[str, int | str] = {}
        self.decoding: dict[str, Any] = {}  # And how images are read, if not as 8-bit pictures.
        check_heads(embed_dim, num_heads)
        if embed_dim % 4:
            raise ConfigError(f"A detector's embed_dim must be a multiple of 4; got {embed_dim}.")
        if not (depth or self.on_owl):
            raise ConfigError("depth must be above 0, since only OWL-ViT proposes boxes without training.")
        if self.on_owl and not proposals:
            raise ConfigError("OWL-ViT's boxes are the proposals. Leave out proposals, or use another backbone.")
        prior = Likeness(backbone.channels - backbone.second_channels - 6, backbone.second_channels)
        self.proposal_network: Any = prior.to(backbone.mean.device)
        self.decoder = self.head_contrast = None
        if not depth:
            return
        doubles = backbone.stride >= 32 and not self.on_owl
        if self.on_owl:
            self.proposal_network = OwlProposalNetwork(prior, embed_dim, similarity=similarity)
        else:
            count = sum(self.groups)
            self.proposal_network = AnchorProposalNetwork(
                backbone.channels, embed_dim, count, doubles=doubles, similarity=similarity, anchors=proposals
            )
        unit = 1.0 if bias_unit == "cells" else backbone.stride / (1 + doubles)
        sizes: Any = {"hidden": max(1, int(mlp_ratio * embed_dim)), "bias_dim": bias_dim, "bias_unit": unit}
        self.decoder = Decoder(embed_dim, num_heads, depth, fusion=fusion, corrects=self.on_owl, **sizes)
        self.head_contrast = mlp(embed_dim, embed_dim, embed_dim, 128).requires_grad_(False)  # For pre-training.

    def forward(
        self, targets: PaddedImages, examples: PaddedImages, boxes: Float[Tensor, "b 4"], *, contrast: bool = False
    ) -> Detections:
        """`boxes` are corners in `examples`, as fractions. With `contrast`, the states pass the contrastive head."""
        found = self.search(self.encode_images(targets), self.embed_examples(examples, boxes))
        if contrast and self.head_contrast:
            layers = [BoxOutput(x.logits, x.boxes, self.head_contrast(x.states)) for x in found.layers]
            return Detections(layers, found.proposals, found.num_queries)
        return found

    @property
    def likeness(self) -> Likeness:
        """On OWL-ViT: the untrained search, which any training corrects."""
        return getattr(self.proposal_network, "prior", self.proposal_network)

    @property
    def is_calibrated(self) -> bool:
        """Whether this is the untrained search on two backbones."""
        return self.decoder is None and bool(self.backbone.second_channels)

    def min_side(self, example: bool = False) -> int:
        """The side of the square to which an image is zero-padded, as in the paper. OWL-ViT needs no padding."""
        return 0 if self.on_owl else self.example_size if example else self.image_size

    def encode_images(self, images: PaddedImages, *, example: bool = False) -> PaddedImages:
        """Patch features, from pixels or from cached features."""
        if images.data.dtype != torch.uint8:
            return images._replace(data=images.data.to(self.backbone.mean.dtype))
        min_side = self.min_side(example)
        fits = self.on_owl or max(images.data.shape[1:3]) <= self.backbone.round_to_stride(min_side)
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._tuning):
            if fits and (torch.compiler.is_compiling() or not images.grid_sizes.is_cpu):
                return self.backbone.forward_padded(images, min_side)
            sizes = (
                images.grid_sizes * self.backbone.stride
            ).tolist()  # On a CPU this is free, and spares work on padding.
            own = [image[:height, :width] for image, (height, width) in zip(images.data, sizes, strict=True)]
            return PaddedImages.of(self.backbone(own, [min_side] * len(own)))

    def embed_examples(self, examples: PaddedImages, boxes: Float[Tensor, "b 4"]) -> ExampleEmbedding:
        """Embed the examples once, for any number of searches."""
        return self.proposal_network.embed_examples(self.encode_images(examples, example=True), boxes)

    def embed_shown(self, pictures: Sequence[tuple[PaddedImages, Tensor]], *, crop: bool = False) -> ExampleEmbedding:
        """From the pictures of an example and its box in each, as `Framing.example` gives them."""
        encoded = [(self.encode_images(images, example=True), boxes) for images, boxes in pictures]
        each = [self.embed_examples(*x) for x in encoded[: None if crop else 1]]
        tokens, vector = (torch.stack(x).mean(0) for x in ([x.tokens.data for x in each], [x.vector for x in each]))
        if (second := self.backbone.second_channels) and len(encoded) > 1:
            prior = self.likeness
            own, copy = (OwlFeatures.of(images, second) for images, _ in encoded)
            vector = torch.cat([prior.vector(own, encoded[0][1], copy, crop=crop), vector[:, prior.length :]], 1)
        return ExampleEmbedding(each[0].tokens._replace(data=tokens), vector)

    def search(self, targets: PaddedImages, example: ExampleEmbedding, page: Page = 0) -> Detections:
        """Search patch features: one target per example, or one for all.

        A later `page` takes the next best proposals.
        """
        if self.decoder is None:
            every = self.proposal_network(targets, example)
            return Detections([every], None, every.logits.shape[1])
        if not self.on_owl:
            targets = PaddedImages(*(part.expand(example.vector.shape[0], *part.shape[1:]) for part in targets))
        groups = self.groups if self.training and self.groups[1] else self.groups[:1]
        inputs = self.proposal_network(targets, example, groups, page)
        layers = self.decoder(inputs, groups)
        return Detections(
            list(map(self.proposal_network.with_objectness, layers)) if self.on_owl else layers,
            inputs.proposals,
            groups[0],
        )

    @contextmanager
    def searching(self) -> Iterator[None]:
        """Temporarily switch to eval mode, without gradients."""
        with torch.no_grad(), evaluating(self):
            yield

    def prepare_training(self, fraction: float, *, contrast: bool = False) -> None:
        """Train the backbone for the first `fraction` of the coming run. `contrast` is for pre-training."""
        if self.head_contrast:
            self.head_contrast.requires_grad_(contrast)
        if fraction and self.on_owl:
            raise ConfigError(
                "OWL-ViT's tower stays frozen. Leave out --detect.backbone-share, or use another backbone."
            )
        self.backbone_share, self._tuning = fraction, self._progress < fraction
        self.backbone.requires_grad_(fraction > 0)
        self.backbone.spec["tuned"] = self.backbone.spec.get("tuned", False) or fraction > 0

    def set_progress(self, share: float) -> None:
        self._progress, self._tuning = share, share < self.backbone_share

    def own_state(self) -> dict[str, Tensor]:
        net, spec = self.backbone.net, self.backbone.spec
        kept: Mapping[str, Tensor] = net.state_dict() if spec.get("tuned") or spec["kind"] == "foveal" else {}
        if kept and isinstance(net, Model) and not spec.get("tuned"):
            kept = net.own_state()
        own = {key: x for key, x in self.state_dict().items() if not key.startswith("backbone.")}
        return _renamed(own | {f"backbone.net.{key}": x for key, x in kept.items()}, _STORED_NAMES)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Accepts the stored names as well as the attributes'."""
        renamed = _renamed(state_dict, {prefix + stored: prefix + name for name, stored in _STORED_NAMES.items()})
        state_dict.clear()  # The children are loaded from this same dictionary, which is torch's own copy.
        state_dict.update(renamed)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def no_weight_decay(self) -> set[str]:
        return {"decoder.padding", "proposal_network.queries", "proposal_network.first_boxes"}

    def describe(self) -> dict[str, Any]:
        trained = {"prototypes": self.prototypes and self.prototypes.describe(), "category_ids": self.category_ids}
        own = {**self._spec, "backbone": dict(self.backbone.spec), "threshold": self.threshold}
        return own | {key: value for key, value in trained.items() if value}


def _renamed(weights: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    def rename(key: str) -> str:
        return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)

    return {rename(key): x for key, x in weights.items()}
