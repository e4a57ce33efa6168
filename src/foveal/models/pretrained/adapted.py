"""A classifier on a pretrained backbone, with any adapter."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import cycle, islice
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.classifier import Classifier
from foveal.models.image_tokens import check_images
from foveal.models.options import checked_classes, split_options
from foveal.models.pretrained import inspection
from foveal.models.pretrained.backbones import Backbone, Source, blank_backbone, load_backbone, reopen_backbone
from foveal.models.pretrained.layers import adapted_layers, unadapted
from foveal.models.pretrained.trunk import Pool, PretrainedTrunk, default_pool
from foveal.models.pretrained.wrapped import Wrapped
from foveal.nn.batchwise import BatchNorm1d
from foveal.nn.options import check_sizes
from foveal.ops.exported import statically_equal
from foveal.parallel import rows
from foveal.registry import ADAPTERS
from foveal.types import Encoding, Tokens

if TYPE_CHECKING:
    from foveal.models.adapters import Adapter

_FEWEST_FOR_STATISTICS = 4
_MAX_PASSES = 5  # Through the backbone, for one image. With RGB, enough for the 13 bands of Sentinel-2.


class FeatureNorm(BatchNorm1d):
    """Takes away what prompts add to every image alike, which the head would otherwise have to chase."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, affine=False, device=device)

    def forward(self, x: Float[Tensor, "b d"]) -> Float[Tensor, "b d"]:
        if not self.training or rows.global_count(len(x)) >= _FEWEST_FOR_STATISTICS:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, eps=self.eps)


class AdaptedModel(Classifier):
    """Made by `foveal.add_prompts`.

    Images with other bands than the backbone's pass through it a group of bands at a time, and the groups' features are
    concatenated. A new input layer would have to be trained first, which a linear probe cannot do.
    """

    adapter: "Adapter"
    trunk: PretrainedTrunk

    def __init__(
        self,
        backbone: Backbone,
        adapter: Any,
        spec: dict[str, Any],
        /,
        *,
        pool: Pool = "cls",
        head_norm: bool = False,
        trained_patches: int = 0,
        taps: tuple[int, ...] = (),
    ) -> None:
        vit, cfg = adapter.adapt(backbone.vit), dict(backbone.pretrained_cfg)
        device = next(vit.parameters()).device
        trunk = PretrainedTrunk(vit, adapter.prompts(vit), pool=pool, trained_patches=trained_patches, taps=taps)
        trunk.to(device)
        channels = spec.get("in_chans", vit.shape.in_chans)
        check_sizes({"in_chans": channels})
        if channels != cfg["input_size"][0]:
            cfg |= {key: tuple(islice(cycle(cfg[key]), channels)) for key in ("mean", "std")}
            cfg["input_size"] = channels, *cfg["input_size"][1:]
        passes = min(_MAX_PASSES, -(-channels // vit.shape.in_chans))
        super().__init__(spec, embed_dim=passes * trunk.width, stride=backbone.stride, pretrained_cfg=cfg)
        self.method, self.global_pool, self.num_features = spec["name"], pool, passes * vit.shape.embed_dim
        self.passes, self._feature_axis = passes, -1 if trunk.layout in ("NLC", "NHWC") else 1
        self.adapter, self.trunk = adapter, trunk
        self.fc_norm = FeatureNorm(self.embed_dim, device) if head_norm else nn.Identity()
        self.reset_classifier(spec["num_classes"])
        self.train()

    def forward(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b classes"]:
        return self.head(self.fc_norm(self.pooled(images)))

    def pooled(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b d"]:
        return _joined([self.trunk.pooled(group) for group in self._groups(images)])

    def _groups(self, images: Float[Tensor, "b c h w"]) -> Sequence[Tensor]:
        """The last band is repeated to fill its group. Where there are too many, neighbours are averaged."""
        count, width = self.in_chans, self.trunk.vit.shape.in_chans
        if count == width:
            return [images]
        check_images(images, count)
        slots = self.passes * width
        kept = min(count, slots)
        bands = [images[:, count * i // kept : count * (i + 1) // kept].mean(1) for i in range(kept)]
        bands += bands[-1:] * (slots - kept)
        return [torch.stack(bands[start : start + width], 1) for start in range(0, slots, width)]

    def forward_features(self, images: Float[Tensor, "b c h w"]) -> Tensor:
        """The class token and any registers, the prompts, the patches, then any taps. A ConvNet gives its last map."""
        return _joined([self.trunk.sequence(group) for group in self._groups(images)], self._feature_axis)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        groups = features.chunk(self.passes, self._feature_axis) if self.passes > 1 else [features]
        pooled = self.fc_norm(_joined([self.trunk.pool_sequence(group) for group in groups]))
        return pooled if pre_logits else self.head(pooled)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        if global_pool not in (None, self.global_pool):
            raise ConfigError(f"This model pools by {self.global_pool}. Choose another with add_prompts(pool=...).")
        self._new_head(num_classes)

    def set_input_size(self, img_size: int | tuple[int, int]) -> None:
        """To the nearest whole patches, or the last pixels would go unread."""
        super().set_input_size(img_size)
        sides = (max(1, round(side / self.stride)) * self.stride for side in self.pretrained_cfg["input_size"][1:])
        self.pretrained_cfg["input_size"] = self.in_chans, *sides

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        if isinstance(vit := self.trunk.vit, Wrapped):
            return vit.group_matcher(r"^trunk\.vit\.net\.", coarse)
        return {
            "stem": r"^trunk\.vit\.(patch_embed|prefix|positions|norm_pre)",
            "blocks": r"^trunk\.vit\.blocks\.(\d+)",
        }

    def attention_maps(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b m rows columns"]]:
        """For each block, the attention that the class token and then each prompt pays to the patches."""
        groups = [self.trunk.attention_maps(group) for group in self._groups(images)]
        return [torch.stack(maps).mean(0) for maps in zip(*groups, strict=True)]

    def forgetting(self, images: Float[Tensor, "b c h w"]) -> float | None:
        """One minus the weight on the state carried between blocks, averaged over them. None where undefined."""
        return self.trunk.forgetting(self._groups(images)[0])

    def calibrate(self, images: Float[Tensor, "b c h w"]) -> None:
        """Before training: start any prompts as patch tokens of these images, and scale them to each block."""
        self.adapter.calibrate(self.trunk, self._groups(images)[0])

    def adaptation(self, images: Float[Tensor, "b c h w"]) -> dict[str, Any]:
        """What was added to the backbone, for scores.json and the report. `images` are some of the validation split."""
        backbone, head = _size(self.backbone().vit.parameters()), _size(self.head.parameters())
        trained = _size(weight for weight in self.parameters() if weight.requires_grad)
        return {
            "method": self.method,
            "backbone": self._spec["backbone"]["name"],
            "parameters": {"backbone": backbone, "method": self.adapter_size(), "head": head, "trained": trained},
            **self.adapter.statistics(self.trunk, self._groups(images.to(next(self.parameters())))[0]),
        }

    def adapter_size(self) -> int:
        """The number of parameters that the adapter added."""
        return _size(self.trunk.parameters()) - _size(self.backbone().vit.parameters())

    @property
    def depth(self) -> int:
        return self.trunk.vit.shape.depth

    def encode(self, images: Float[Tensor, "b c h w"], layers: Sequence[int] = ()) -> Encoding:
        """Also from a backbone that resizes the images or trims its feature maps."""
        encoding, *others = groups = [self.trunk(group, layers) for group in self._groups(images)]
        if others:
            tokens = Tokens(_joined([x.tokens.features for x in groups]), grid=encoding.tokens.grid)
            taps = tuple(map(_joined, zip(*(x.layers for x in groups), strict=True)))
            encoding = Encoding(_joined([x.summary for x in groups]), tokens, taps)
        grid, wanted = encoding.tokens.grid, (images.shape[2] // self.stride, images.shape[3] // self.stride)
        if not isinstance(self.trunk.vit, Wrapped) or grid is None or statically_equal(grid, wanted):
            return encoding
        last, *earlier = (
            F.interpolate(tokens.mT.unflatten(2, grid), wanted, mode="bilinear").flatten(2).mT
            for tokens in (encoding.tokens.features, *encoding.layers)
        )
        return Encoding(encoding.summary, Tokens(last, grid=wanted), tuple(earlier))

    def require_grid(self, task: str) -> None:
        if self.trunk.layout == "none":
            raise ConfigError(f"This backbone's last features are no grid, which {task} needs. Use another.")

    def backbone(self) -> Backbone:
        """The one that this model runs, without the adapter, to build another model on."""
        saved = self._spec["backbone"]
        cfg = saved["pretrained_cfg"] if "in_chans" in self._spec else self.pretrained_cfg
        return Backbone(unadapted(self.trunk.vit), saved["name"], cfg, False, saved.get("revision"))

    def probe(self, **options: Any) -> "AdaptedModel":
        """A linear probe that shares this model's backbone, with a head that is yet to be fitted or loaded."""
        options["pool"] = "patch_mean" if self.global_pool == "prompt_mean" else self.global_pool
        options["taps"] = self.trunk.taps
        with torch.random.fork_rng(devices=[]):
            return _assemble(self.backbone(), {**self.describe(), "name": self.adapter.baseline, "options": options})

    def own_state(self) -> dict[str, Tensor]:
        if self.adapter.trains_backbone:
            return self.state_dict()
        state = {key: x for key, x in self.state_dict().items() if not key.startswith("trunk.vit.")}
        for name, layer in adapted_layers(self).items():
            state |= {f"{name}.{key}": x for key, x in layer.state_dict().items() if not key.startswith("base.")}
        return state

    def merge(self) -> None:
        for layer in adapted_layers(self).values():
            layer.merge()

    def require_backbone_unchanged(self) -> None:
        if (
            not self.adapter.trains_backbone
            and self.backbone().vit.fingerprint() != self._spec["backbone"]["fingerprint"]
        ):
            raise ConfigError(
                "The backbone's weights have changed, and an adapter does not hold them. Save the model's "
                'state_dict, or use method="finetune".'
            )

    def outline(self) -> "AdaptedModel":
        """A model as a folder would give it, to compare the layers with. Its weights may lack values."""
        vit, spec = self.trunk.vit, self.describe()
        if not isinstance(vit, Wrapped):
            with torch.device("meta"):
                return empty_adapted(spec)
        with torch.random.fork_rng(devices=[]):
            if not self.adapter.trains_backbone:  # Its fingerprint tells of any change to the backbone.
                return _assemble(self.backbone(), spec)
            model = empty_adapted(spec)
        if not inspection.can_stand_in(model.trunk.vit, vit):
            raise ConfigError(
                "The backbone was changed by more than its weights, as by a hook or an adapter, so it could not be "
                "built again. Merge or remove those, or save the model's state_dict."
            )
        return model


def add_prompts(
    vit: Source, method: str = "lspt", *, num_prompts: int | None = None, num_classes: int = 1000, **options: Any
) -> AdaptedModel:
    """Build a classifier on a frozen copy of a pretrained backbone, in which only an adapter and the head train.

    Args:
        vit: A model from transformers or timm, or its hub name or folder. It is left as it was.
        method: An adapter's name: a prompt method such as lspt or vpt_deep, or one without prompts such as linear.
        num_prompts: For each block. Default: 10.
        num_classes: With 0 the model returns the pooled feature.
        options: `in_chans`, and those of the method and the read-out; docs/api.md lists them.
    """
    if checked(method, str, "method") not in ADAPTERS:
        raise ConfigError(unknown_name("method", method, ADAPTERS))
    if num_prompts is not None and (num_prompts or ADAPTERS[method].uses_prompts):
        options["num_prompts"] = num_prompts
    channels = checked(options.pop("in_chans", None), int | None, "in_chans")
    check_options(method, options)  # Before a download.
    num_classes = checked_classes(num_classes, {}, may_be_zero=True)
    backbone = load_backbone(vit)
    options.setdefault("pool", default_pool(backbone.vit))
    spec = {"name": method, "backbone": backbone.describe(), "options": options, "num_classes": num_classes}
    if channels not in (None, backbone.vit.shape.in_chans):
        spec["in_chans"] = channels
    return _assemble(backbone, spec)


def check_options(method: str, options: Mapping[str, Any]) -> tuple["Adapter", dict[str, Any], dict[str, Any]]:
    """The adapter, the options of the read-out, and the adapter's. Both include the defaults."""
    readout, own = split_options(method, options, AdaptedModel, ADAPTERS[method].signature())
    return ADAPTERS[method](**own), readout, own


def _assemble(backbone: Backbone, spec: Mapping[str, Any]) -> AdaptedModel:
    adapter, readout, own = check_options(spec["name"], spec["options"])
    if not adapter.fits(backbone):
        raise ConfigError(
            f"{backbone.name or 'This backbone'} has no attention over all its patches, which prompts need. Use linear "
            f"or finetune in place of {spec['name']}."
        )
    return AdaptedModel(backbone, adapter, {**spec, "options": readout | own}, **readout)


def _joined(groups: Sequence[Tensor], axis: int = -1) -> Tensor:
    return torch.cat(list(groups), axis) if len(groups) > 1 else groups[0]


def _size(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def empty_adapted(spec: Mapping[str, Any]) -> AdaptedModel:
    return _assemble(blank_backbone(spec["backbone"]), spec)


def build_adapted(spec: Mapping[str, Any], source: Source | None = None) -> AdaptedModel:
    """Build from `describe()`, on the backbone that it names or on `source`. Its own weights are yet to be loaded."""
    if spec["name"] not in ADAPTERS:
        raise ConfigError(f"There is no method {spec['name']!r} in this foveal. Upgrade foveal.")
    if ADAPTERS[spec["name"]].trains_backbone:
        return empty_adapted(spec)
    backbone = reopen_backbone(spec["backbone"], source)
    found = {"name": backbone.name, "revision": backbone.revision} if backbone.name else {}
    return _assemble(backbone, {**spec, "backbone": {**spec["backbone"], **found}})
