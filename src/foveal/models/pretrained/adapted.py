"""A classifier on a pretrained ViT: by prompts, by a linear probe, or by fine-tuning."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import checked, from_dict, unknown_name
from foveal.errors import ConfigError, ModelError
from foveal.models.classifier import Classifier
from foveal.models.options import checked_classes, share_out
from foveal.models.pretrained.backbones import Backbone, Source, load_backbone
from foveal.models.pretrained.hub import require_present
from foveal.models.pretrained.prompted import Pool, PromptedViT
from foveal.models.pretrained.vit import Architecture, ViT
from foveal.nn.batchwise import BatchNorm1d
from foveal.nn.inputs import check_sequence
from foveal.nn.prompts import DeepPrompts, GatedPrompts, Host, LongTermSpatialPrompts, ShallowPrompts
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
        if not self.training or rows.whole(len(x)) >= _FEWEST_FOR_STATISTICS:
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
        shape, cfg = backbone.vit.shape, dict(backbone.pretrained_cfg)
        super().__init__(spec, embed_dim=shape.embed_dim, stride=shape.patch_size, pretrained_cfg=cfg)
        self.method, self.global_pool = spec["name"], pool
        vit = backbone.vit.requires_grad_(self.method == "finetune")
        self.trunk = PromptedViT(vit, prompts, pool=pool, trained_patches=trained_patches).to(vit.prefix.device)
        self.fc_norm = FeatureNorm(shape.embed_dim, vit.prefix.device) if head_norm else nn.Identity()
        self.reset_classifier(spec["num_classes"])
        self.train()

    def forward(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b classes"]:
        return self.head(self.fc_norm(self.trunk.pooled(images)))

    def forward_features(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b tokens d"]:
        """The class token and any registers, the prompts, then the patches."""
        return self.trunk.sequence(images)

    def forward_head(self, features: Float[Tensor, "b tokens d"], pre_logits: bool = False) -> Tensor:
        check_sequence("features", features, self.embed_dim, self.trunk.vit.norm)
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

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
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

    def backbone(self) -> Backbone:
        """The one that this model runs, to build another model on."""
        return Backbone(self.trunk.vit, self._spec["backbone"]["name"], self.pretrained_cfg, False)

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


def add_prompts(
    vit: Source, method: str = "lspt", *, num_prompts: int | None = None, num_classes: int = 1000, **options: Any
) -> AdaptedViT:
    """Build a classifier on a frozen copy of a pretrained ViT, in which only the prompts and the head train.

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
    options.setdefault("pool", "cls" if backbone.vit.shape.class_token else "patch_mean")
    described = {
        "name": backbone.name,
        "fingerprint": None if backbone.vit.prefix.is_meta else backbone.vit.fingerprint(),
        "architecture": asdict(backbone.vit.shape),
        "pretrained_cfg": backbone.pretrained_cfg,
    }
    return _assemble(backbone, {"name": method, "backbone": described, "options": options, "num_classes": num_classes})


def check_options(method: str, options: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The options of the read-out, and then those of the prompts if there are any."""
    return share_out(method, options, AdaptedViT, *filter(None, [METHODS[method]]))


def _assemble(backbone: Backbone, spec: Mapping[str, Any]) -> AdaptedViT:
    shape, kind = backbone.vit.shape, METHODS[spec["name"]]
    shares = check_options(spec["name"], spec["options"])
    host = Host(shape.embed_dim, shape.depth, shape.num_heads, shape.patch_size)
    prompts = kind(host, **shares[1]) if kind else None
    return AdaptedViT(backbone, prompts, {**spec, "options": shares[0] | shares[-1]}, **shares[0])


def empty_adapted(spec: Mapping[str, Any]) -> AdaptedViT:
    saved = spec["backbone"]
    vit = ViT(from_dict(Architecture, saved["architecture"], "architecture."))
    return _assemble(Backbone(vit, saved["name"], saved["pretrained_cfg"], False), spec)


def build_adapted(spec: Mapping[str, Any], source: Source | None = None) -> AdaptedViT:
    """Build from `describe()`, on the backbone that it names or on `source`. Its own weights are yet to be loaded."""
    saved = spec["backbone"]
    if spec["name"] not in METHODS:
        raise ConfigError(f"There is no method {spec['name']!r} in this foveal. Upgrade foveal.")
    if spec["name"] == "finetune":  # It holds every weight.
        return empty_adapted(spec)
    if source is None:
        if saved["name"] is None:
            raise ModelError("This adapter's backbone had no name. Give it: foveal.load(folder, backbone=model).")
        require_present(saved["name"])
    backbone = load_backbone(saved["name"] if source is None else source)
    if (found := backbone.vit.fingerprint()) != saved["fingerprint"]:
        raise ModelError(
            f"This adapter was trained on {saved['name'] or 'a backbone'} with the fingerprint {saved['fingerprint']}, "
            f"but {backbone.name or 'the model given'} has other weights ({found}). Give the one that it was trained "
            "on, as --backbone or as foveal.load(folder, backbone=...)."
        )
    return _assemble(backbone, {**spec, "backbone": {**saved, "name": backbone.name or saved["name"]}})
