"""A classifier on a pretrained backbone: by prompts, by a linear probe, or by fine-tuning."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.classifier import Classifier
from foveal.models.options import checked_classes, split_options
from foveal.models.pretrained import trials
from foveal.models.pretrained.backbones import Backbone, Source, blank_backbone, load_backbone, reopen_backbone
from foveal.models.pretrained.prompted import Pool, PromptedViT, default_pool
from foveal.models.pretrained.wrapped import Wrapped
from foveal.nn.batchwise import BatchNorm1d
from foveal.nn.prompts import DeepPrompts, GatedPrompts, LongTermSpatialPrompts, ShallowPrompts, ViTSizes
from foveal.ops.exported import statically_equal
from foveal.parallel import rows

METHODS: dict[str, type[ShallowPrompts] | None] = {
    "lspt": LongTermSpatialPrompts,
    "gapt": GatedPrompts,
    "vpt_deep": DeepPrompts,
    "vpt_shallow": ShallowPrompts,
    "linear": None,
    "finetune": None,
}
_FEWEST_FOR_STATISTICS = 4


class FeatureNorm(BatchNorm1d):
    """Takes away what prompts add to every image alike, which the head would otherwise have to chase."""

    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__(width, affine=False, device=device)

    def forward(self, x: Float[Tensor, "b d"]) -> Float[Tensor, "b d"]:
        if not self.training or rows.global_count(len(x)) >= _FEWEST_FOR_STATISTICS:
            return super().forward(x)
        return F.batch_norm(x, self.running_mean, self.running_var, eps=self.eps)


class AdaptedViT(Classifier):
    """Made by `foveal.add_prompts`."""

    trunk: PromptedViT

    def __init__(
        self,
        backbone: Backbone,
        prompts: ShallowPrompts | None,
        spec: dict[str, Any],
        /,
        *,
        pool: Pool = "cls",
        head_norm: bool = False,
        trained_patches: int = 0,
    ) -> None:
        vit, cfg = backbone.vit.requires_grad_(spec["name"] == "finetune"), dict(backbone.pretrained_cfg)
        device = next(vit.parameters()).device
        trunk = PromptedViT(vit, prompts, pool=pool, trained_patches=trained_patches).to(device)
        super().__init__(spec, embed_dim=trunk.width, stride=backbone.stride, pretrained_cfg=cfg)
        self.method, self.global_pool, self.num_features = spec["name"], pool, vit.shape.embed_dim
        self.trunk = trunk
        self.fc_norm = FeatureNorm(trunk.width, device) if head_norm else nn.Identity()
        self.reset_classifier(spec["num_classes"])
        self.train()

    def forward(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b classes"]:
        return self.head(self.fc_norm(self.trunk.pooled(images)))

    def forward_features(self, images: Float[Tensor, "b c h w"]) -> Tensor:
        """The class token and any registers, the prompts, then the patches. A convolutional net gives its last map."""
        return self.trunk.sequence(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        pooled = self.fc_norm(self.trunk.pool_sequence(features))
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
        return self.trunk.attention_maps(images)

    def forgetting(self, images: Float[Tensor, "b c h w"]) -> float | None:
        """One minus the weight on the state carried between blocks, averaged over them. None where undefined."""
        return self.trunk.forgetting(images)

    def calibrate(self, images: Float[Tensor, "b c h w"]) -> None:
        """Before training: start the prompts as patch tokens of these images, and scale them to each block."""
        self.trunk.calibrate(images)

    def require_grid(self, task: str) -> None:
        if self.trunk.layout == "none":
            raise ConfigError(f"This backbone's last features are no grid, which {task} needs. Use another.")

    def on_stride(self, tokens: Float[Tensor, "b n d"], grid: Any, images: Tensor) -> Float[Tensor, "b m d"]:
        """One token for each whole stride of the images, also from a backbone that resizes them or trims its maps."""
        wanted = [side // self.stride for side in images.shape[2:]]
        if not isinstance(self.trunk.vit, Wrapped) or statically_equal(grid, wanted):
            return tokens
        return F.interpolate(tokens.mT.unflatten(2, grid), wanted, mode="bilinear").flatten(2).mT

    def backbone(self) -> Backbone:
        """The one that this model runs, to build another model on."""
        saved = self._spec["backbone"]
        return Backbone(self.trunk.vit, saved["name"], self.pretrained_cfg, False, saved.get("revision"))

    def backbone_size(self) -> int:
        return sum(weight.numel() for weight in self.trunk.vit.parameters())

    def without_prompts(self) -> "AdaptedViT":
        """A model with a new head that shares this one's backbone. Fine-tuning has no prompts, and keeps its name."""
        options = {"pool": "patch_mean" if self.global_pool == "prompt_mean" else self.global_pool}
        name = "finetune" if self.method == "finetune" else "linear"
        return _assemble(self.backbone(), {**self.describe(), "name": name, "options": options})

    def own_state(self) -> dict[str, Tensor]:
        whole = self.method == "finetune"
        return {key: x for key, x in self.state_dict().items() if whole or not key.startswith("trunk.vit.")}

    def require_backbone_unchanged(self) -> None:
        if self.method != "finetune" and self.trunk.vit.fingerprint() != self._spec["backbone"]["fingerprint"]:
            raise ConfigError(
                "The backbone's weights have changed, and an adapter does not hold them. Save the model's "
                'state_dict, or use method="finetune".'
            )

    def outline(self) -> "AdaptedViT":
        """A model as a folder would give it, to compare the layers with. Its weights may lack values."""
        vit, spec = self.trunk.vit, self.describe()
        if not isinstance(vit, Wrapped):
            with torch.device("meta"):
                return empty_adapted(spec)
        with torch.random.fork_rng(devices=[]):
            if self.method != "finetune":  # Its fingerprint tells of any change to the backbone.
                return _assemble(self.backbone(), spec)
            model = empty_adapted(spec)
        if not trials.can_stand_in(model.trunk.vit, vit):
            raise ConfigError(
                "The backbone was changed by more than its weights, as by a hook or an adapter, so it could not be "
                "built again. Merge or remove those, or save the model's state_dict."
            )
        return model


def add_prompts(
    vit: Source, method: str = "lspt", *, num_prompts: int | None = None, num_classes: int = 1000, **options: Any
) -> AdaptedViT:
    """Build a classifier on a frozen copy of a pretrained backbone, in which only the prompts and the head train.

    Args:
        vit: A model from transformers or timm, or its hub name or folder. It is left as it was.
        method: lspt, gapt, vpt_deep or vpt_shallow; or the baselines linear and finetune, which have no prompts.
        num_prompts: For each block. Default: 10.
        num_classes: With 0 the model returns the pooled feature.
        options: Of the method and the read-out; docs/api.md lists them.
    """
    if checked(method, str, "method") not in METHODS:
        raise ConfigError(unknown_name("method", method, METHODS))
    if num_prompts is not None and (num_prompts or METHODS[method]):
        options["num_prompts"] = num_prompts
    check_options(method, options)  # Before a download.
    num_classes = checked_classes(num_classes, {}, may_be_zero=True)
    backbone = load_backbone(vit)
    options.setdefault("pool", default_pool(backbone.vit))
    spec = {"name": method, "backbone": backbone.describe(), "options": options, "num_classes": num_classes}
    return _assemble(backbone, spec)


def check_options(method: str, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The options of the read-out, and then those of the prompts if there are any."""
    return split_options(method, options, AdaptedViT, *filter(None, [METHODS[method]]))


def _assemble(backbone: Backbone, spec: Mapping[str, Any]) -> AdaptedViT:
    shape, kind = backbone.vit.shape, METHODS[spec["name"]]
    shares = check_options(spec["name"], spec["options"])
    if kind and not backbone.takes_prompts:
        raise ConfigError(
            f"{backbone.name or 'This backbone'} has no attention over all its patches, which prompts need. Use linear "
            f"or finetune in place of {spec['name']}."
        )
    host = ViTSizes(shape.embed_dim, shape.depth, shape.num_heads, shape.patch_size)
    prompts = kind(host, **shares[1]) if kind else None
    return AdaptedViT(backbone, prompts, {**spec, "options": shares[0] | shares[-1]}, **shares[0])


def empty_adapted(spec: Mapping[str, Any]) -> AdaptedViT:
    return _assemble(blank_backbone(spec["backbone"]), spec)


def build_adapted(spec: Mapping[str, Any], source: Source | None = None) -> AdaptedViT:
    """Build from `describe()`, on the backbone that it names or on `source`. Its own weights are yet to be loaded."""
    if spec["name"] not in METHODS:
        raise ConfigError(f"There is no method {spec['name']!r} in this foveal. Upgrade foveal.")
    if spec["name"] == "finetune":  # It holds every weight.
        return empty_adapted(spec)
    backbone = reopen_backbone(spec["backbone"], source)
    found = {"name": backbone.name, "revision": backbone.revision} if backbone.name else {}
    return _assemble(backbone, {**spec, "backbone": {**spec["backbone"], **found}})
