"""timm's contract, and an image classifier over any trunk that keeps it."""

from typing import Any

from jaxtyping import Float
from torch import Tensor, nn

from foveal.config import checked
from foveal.errors import ConfigError
from foveal.models.encoder import Encoder
from foveal.models.image_tokens import ImageTokenizer
from foveal.models.intermediates import Intermediates
from foveal.models.options import checked_classes
from foveal.nn.inputs import check_sequence
from foveal.nn.options import check_sizes
from foveal.types import Encoding

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def sides(image_size: int | tuple[int, int]) -> tuple[int, int]:
    size = checked(image_size, int | tuple[int, int], "image_size")
    size = (size, size) if isinstance(size, int) else size
    check_sizes({"image_size": size})
    return size


def paper_evaluation(channels: int, size: int | tuple[int, int]) -> dict[str, Any]:
    """The papers' preprocessing, where timm's data functions look for it."""
    return {
        "input_size": (channels, *sides(size)),
        "mean": IMAGENET_MEAN if channels == 3 else (0.5,) * channels,
        "std": IMAGENET_STD if channels == 3 else (0.25,) * channels,
        "crop_pct": 0.875,
        "interpolation": "bicubic",
        "fit": "crop",
        "classifier": "head",
    }


class Classifier(Encoder):
    """What training, saving and prediction ask of a model from images to logits."""

    task = "classify"
    global_pool: str

    def __init__(self, spec: dict[str, Any], *, embed_dim: int, stride: int, pretrained_cfg: dict[str, Any]) -> None:
        super().__init__(spec)
        self.embed_dim = self.num_features = self.head_hidden_size = embed_dim
        self.in_chans, self.stride = pretrained_cfg["input_size"][0], stride
        self.pretrained_cfg = pretrained_cfg

    def get_classifier(self) -> nn.Module:
        return self.head

    def _set_pool(self, global_pool: str | None, own: str) -> None:
        if global_pool not in (None, own, ""):
            raise ConfigError(f'global_pool must be "{own}", or "" for no pooling; got {global_pool!r}.')
        self.global_pool = self.global_pool if global_pool is None else global_pool

    def _new_head(self, num_classes: int) -> None:
        num_classes = checked_classes(num_classes, {"embed_dim": self.embed_dim}, may_be_zero=True)
        self.num_classes, like = num_classes, next(self.parameters())
        self.pretrained_cfg.pop("label_names", None)
        self.head: nn.Module = nn.Identity()
        if num_classes:
            self.head = nn.Linear(self.embed_dim, num_classes, device=like.device, dtype=like.dtype)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        raise NotImplementedError

    def attention_maps(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b m rows columns"]]:
        raise NotImplementedError

    @property
    def has_auxiliary(self) -> bool:
        """Whether `forward` takes `auxiliary=True`."""
        return False

    def set_input_size(self, img_size: int | tuple[int, int]) -> None:
        """Say at which size the model is used from now on: a side, or the height and the width."""
        self.pretrained_cfg["input_size"] = self.in_chans, *sides(img_size)

    def describe(self) -> dict[str, Any]:
        return {**self._spec, "num_classes": self.num_classes, "global_pool": self.global_pool}


class ImageClassifier(Classifier, Intermediates):
    """Tokenizer, trunk, mean of the trunk's summary, LayerNorm, linear layer. Made by `foveal.create_model`."""

    def __init__(self, tokenizer: ImageTokenizer, trunk: nn.Module, spec: dict[str, Any]) -> None:
        cfg = paper_evaluation(tokenizer.in_chans, spec["image_size"])
        width = tokenizer.position.out_features
        super().__init__(spec, embed_dim=width, stride=spec["options"]["stride"], pretrained_cfg=cfg)
        self.tokenizer, self.trunk = tokenizer, trunk
        self.fc_norm = nn.LayerNorm(width, eps=1e-6)
        self.global_pool = "avg"
        self.reset_classifier(spec["num_classes"], spec.get("global_pool"))

    def forward(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b classes"]:
        return self.forward_head(self.forward_features(images))

    def forward_features(self, images: Float[Tensor, "b c h w"]) -> Float[Tensor, "b k d"]:
        """The latents, or the tokens of a trunk that has none."""
        return self._encode(images, [])[0]

    def forward_head(self, features: Float[Tensor, "b k d"], pre_logits: bool = False) -> Tensor:
        check_sequence("features", features, self.embed_dim, self.fc_norm)
        pooled = self.fc_norm(features.mean(1) if self.global_pool else features)
        return pooled if pre_logits else self.head(pooled)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Give the model a new head of zeros, as in the paper, or none for 0 classes."""
        self._set_pool(global_pool, "avg")
        self._new_head(num_classes)
        for parameter in self.head.parameters():
            nn.init.zeros_(parameter)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """For timm's layer-wise learning rates, in which `coarse` makes no difference here."""
        return {"stem": r"^tokenizer|^trunk\.latents", "blocks": r"^trunk\.blocks\.(\d+)"}

    def attention_maps(self, images: Float[Tensor, "b c h w"]) -> list[Float[Tensor, "b m rows columns"]]:
        """For each layer, what each latent looks at, averaged over heads."""
        if not hasattr(self.trunk, "attention_maps"):
            raise ConfigError(f"The trunk {type(self.trunk).__name__} needs an attention_maps method to be explained.")
        tokens = self.tokenizer(images)
        return [weights.unflatten(2, tokens.grid) for weights in self.trunk.attention_maps(tokens)]

    def _encode(self, images: Tensor, layers: list[int]) -> tuple[Tensor, Encoding]:
        encoding = self.encode(images, layers)
        if not isinstance(encoding, Encoding) or encoding.summary.ndim != 3:
            raise ConfigError(
                f"The trunk {type(self.trunk).__name__} must return foveal.types.Encoding(summary, tokens), with a "
                f"summary of shape (batch, any, {self.embed_dim})."
            )
        return encoding.summary, encoding

    def _token_norm(self) -> nn.Module:
        return nn.Identity()  # The only final norm comes after pooling.
