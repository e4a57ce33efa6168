"""A model of timm or transformers, run by its own forward pass. This is the truth that the fast path must match."""

import inspect
import json
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn

from foveal.models.classifier import sides
from foveal.models.image_tokens import check_images, rounded_up
from foveal.models.pretrained import injection, libraries
from foveal.models.pretrained.fingerprints import unordered_digest
from foveal.models.pretrained.hub import Repository
from foveal.models.pretrained.layers import adapted_layers
from foveal.nn.options import check_sizes
from foveal.nn.packing import packed_linears
from foveal.nn.stock import is_hooked

_LAST_NORMS = "norm", "fc_norm", "layernorm", "post_layernorm", "pooler.layernorm"


@dataclass(frozen=True)
class Geometry:
    """What a model was seen to do. The names that `Architecture` has too mean the same."""

    embed_dim: int  # Of the tokens.
    pooled_dim: int
    in_chans: int
    patch_size: int  # The stride of the tokens.
    image_size: tuple[int, int]  # That it was built for,
    grid: tuple[int, int]  # and its tokens there.
    layout: Literal["NLC", "NCHW", "NHWC", "none"]  # Of its last features. With "none" they are no grid.
    sizes: Literal["any", "multiples", "larger", "own"] = "any"  # That it reads. Other images are resized to fit.
    pads: bool = False  # Whether a part of a patch makes a token.
    num_prefix: int = 0
    depth: int = 0  # Of the blocks that take prompts; 0 if they take none.
    num_heads: int = 1
    class_token: bool = False
    pooler: Literal["norm_then_mean", "own"] = "own"
    late_norm: bool = False

    def __post_init__(self) -> None:
        check_sizes(asdict(self) | {"inner_dim": self.pooled_dim}, may_be_zero=["depth"])

    @property
    def reads_small(self) -> bool:
        return self.sizes in ("any", "multiples")


class Output(NamedTuple):
    features: Any  # As the library has them.
    pooled: Float[Tensor, "b d"]


class Wrapped(nn.Module):
    """Takes `net` for its own, without its classifier. It is usable once it has a `shape`.

    It never leaves evaluation mode, as our own ViT has no dropout: also in fine-tuning, BatchNorm keeps its statistics.
    """

    shape: Geometry
    in_chans: int
    image_size: tuple[int, int]
    patch_size: int | None

    def __init__(self, net: Any, config: dict[str, Any]) -> None:
        super().__init__()
        self.net: Any = net.requires_grad_(False).eval()
        self.config = json.loads(json.dumps(config, default=str))  # From which `blank` builds it again.

    def train(self, mode: bool = True) -> "Wrapped":
        super().train(False)
        for layer in adapted_layers(self).values():  # They may have dropout.
            layer.train(mode)
        return self

    def run(self, images: Float[Tensor, "b c h w"]) -> Output:
        raise NotImplementedError

    def pool(self, features: Any) -> Float[Tensor, "b d"]:
        raise NotImplementedError

    @property
    def blocks(self) -> list[nn.Module]:
        raise NotImplementedError

    def group_matcher(self, prefix: str, coarse: bool) -> dict[str, Any]:
        """For timm's layer-wise learning rates. `prefix` is a pattern for the name of `net`."""
        raise NotImplementedError

    @property
    def norm(self) -> nn.Module:
        """The one that follows the last block."""
        modules = dict(getattr(self.net, "vision_model", self.net).named_modules())
        found = (modules[name] for name in _LAST_NORMS if name in modules)
        return next((norm for norm in found if not isinstance(norm, nn.Identity)), nn.Identity())

    def adopt(self, shape: Geometry) -> "Wrapped":
        self.shape = shape
        if shape.depth:
            injection.wrap(self.blocks)
        return self

    def forward(self, images: Float[Tensor, "b c h w"], step: injection.Step | None = None) -> Output:
        shape = self.shape
        check_images(images, shape.in_chans, min_side=shape.patch_size if shape.layout == "NLC" else 1)
        images = images.to(next(self.parameters()).dtype)
        if (size := self._size_for(images)) != tuple(images.shape[2:]):
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        with injection.stepping(step), packed_linears():
            return self.run(images)

    def grid_of(self, images: Tensor) -> tuple[int, int]:
        """Of a sequence of tokens. Feature maps show their own."""
        shape, size = self.shape, self._size_for(images)
        if size == shape.image_size:
            return shape.grid
        rows, columns = ((side + shape.pads * (shape.patch_size - 1)) // shape.patch_size for side in size)
        return rows, columns

    def _size_for(self, images: Tensor) -> tuple[int, int]:
        (height, width), own = images.shape[2:], self.shape.image_size
        if self.shape.sizes == "any":
            return height, width
        if self.shape.sizes == "multiples":
            return rounded_up(height, self.shape.patch_size), rounded_up(width, self.shape.patch_size)
        return own if self.shape.sizes == "own" else (max(height, own[0]), max(width, own[1]))

    def fingerprint(self) -> str:
        # A mask token that the weights lack starts at random, and is never read.
        return unordered_digest(x for key, x in self.net.state_dict().items() if "mask_token" not in key)


class Timm(Wrapped):
    def __init__(self, net: Any, config: dict[str, Any] | None = None) -> None:
        super().__init__(net, config or _timm_config(net))
        cfg, stem = getattr(net, "pretrained_cfg", {}), getattr(net, "patch_embed", None)
        stated, arguments = cfg.get("input_size") or (3, 224, 224), self.config["model_args"]
        self.image_size = sides(getattr(stem, "img_size", None) or arguments.get("img_size") or stated[1:])
        first = next((module for module in net.modules() if isinstance(module, nn.Conv2d)), None)
        self.in_chans = getattr(net, "in_chans", None) or (first.in_channels if first else stated[0])
        patch = getattr(stem, "patch_size", None)
        self.patch_size = patch[0] if isinstance(patch, tuple | list) else patch
        for name in libraries.timm_classifiers(net):
            net.set_submodule(name, nn.Identity())
            if getattr(net, "num_classes", 0):  # They are for logits.
                net._forward_hooks.clear()
        if _is_plain(stem) and getattr(net, "dynamic_img_size", None) is False:
            _free_size(net)

    def run(self, images: Float[Tensor, "b c h w"]) -> Output:
        stem: Any = getattr(self.net, "patch_embed", None)
        if _is_plain(stem) and not (stem.strict_img_size or stem.dynamic_img_pad):
            # It insists on whole patches, though its convolution would leave out the rest.
            height, width = (side - side % patch for side, patch in zip(images.shape[2:], stem.patch_size, strict=True))
            images = images[:, :, :height, :width]
        features: list[Any] = []
        forward = partial(_timm_forward, self.net)
        if is_hooked(self.net):  # Hooks on the whole model run only around its own forward.
            self.net.forward, forward = forward, self.net
        pooled = forward(images, keep=features.append)
        if not isinstance(pooled, Tensor):
            raise TypeError("its pooled feature is no tensor")
        return Output(features[0], _vector(self.net, pooled))

    def pool(self, features: Any) -> Float[Tensor, "b d"]:
        return _vector(self.net, self.net.forward_head(features, pre_logits=True))

    @property
    def blocks(self) -> list[nn.Module]:
        blocks = getattr(self.net, "blocks", None)
        return list(blocks) if isinstance(blocks, nn.Sequential | nn.ModuleList) else []

    def group_matcher(self, prefix: str, coarse: bool) -> dict[str, Any]:
        def inside(pattern: Any) -> Any:
            if isinstance(pattern, str):
                return f"{prefix}(?:{pattern.replace('^', '')})"
            return [(inside(part), order) for part, order in pattern]

        return {group: inside(pattern) for group, pattern in self.net.group_matcher(coarse=coarse).items()}


def _is_plain(stem: object) -> bool:
    """Other models have classes of their own by the name of timm's PatchEmbed."""
    return type(stem).__module__ == "timm.layers.patch_embed"


def _timm_forward(net: Any, images: Tensor, keep: Any) -> Tensor:
    keep(features := net.forward_features(images))
    return net.forward_head(features, pre_logits=True)


def _vector(net: Any, pooled: Tensor) -> Float[Tensor, "b d"]:
    """A model that was made with global_pool="" leaves the pooling to us."""
    if pooled.ndim == 4:
        return pooled.mean((1, 2) if str(getattr(net, "output_fmt", "")).endswith("NHWC") else (2, 3))
    if pooled.ndim == 3:
        first = getattr(net, "cls_token", None) is not None
        return pooled[:, 0] if first else pooled[:, getattr(net, "num_prefix_tokens", 0) :].mean(1)
    return pooled


def _free_size(net: Any) -> None:
    """What dynamic_img_size=True does to a ViT when it is built. Rotary tables and hooks would not follow."""
    from timm.layers import Format

    stem = net.patch_embed
    if getattr(net, "rope", None) is None and not (stem._forward_hooks or stem.norm._forward_hooks):
        net.dynamic_img_size, stem.strict_img_size, stem.flatten, stem.output_fmt = True, False, False, Format.NHWC


def _timm_config(net: Any) -> dict[str, Any]:
    import timm

    cfg = getattr(net, "pretrained_cfg", {})
    read = getattr(timm.models, "get_model_args", None)  # Older releases keep none.
    arguments = read(net) if read else {}
    kept = {key: cfg[key] for key in sorted(libraries.DESCRIPTIVE) if key in cfg}
    return {
        "architecture": cfg.get("architecture", type(net).__name__),
        "pretrained_cfg": kept,
        "model_args": arguments,
    }


class Transformers(Wrapped):
    def __init__(self, net: Any) -> None:
        config, dense = net.config, getattr(getattr(net, "pooler", None), "dense", None)
        # transformers adds a random pooler to weights that have none, and leaves its bias at zero.
        if dense is not None and not dense.bias.any():
            net.pooler = dense = None
        config.return_dict = True
        if config.model_type == "vit_mae":
            config.mask_ratio = 0.0
        stated = {key: x for key, x in config.to_dict().items() if not key.startswith("_") and "label" not in key}
        super().__init__(net, stated | {"model_type": config.model_type, "dense_pooler": dense is not None})
        self.in_chans, self.patch_size = config.num_channels, getattr(config, "patch_size", None)
        if config.model_type == "siglip2_vision_model":
            self.image_size = sides(round(config.num_patches**0.5) * config.patch_size)
        else:
            self.image_size = sides(getattr(config, "image_size", 224))
        # BEiT resizes its positions unasked, and with the option would take prompts for patches.
        resizes = "interpolate_pos_encoding" in inspect.signature(net.forward).parameters
        self._options = {"interpolate_pos_encoding": True} if resizes and config.model_type != "beit" else {}
        # Swin's layers keep the windows that the last image left them with.
        layers = (module for module in net.modules() if hasattr(module, "set_shift_and_window_size"))
        self._windows = [(layer, layer.shift_size, layer.window_size) for layer in layers]

    def run(self, images: Float[Tensor, "b c h w"]) -> Output:
        config, options = self.net.config, dict[str, Any](self._options if images.shape[2:] != self.image_size else {})
        for layer, shift, window in self._windows:
            layer.shift_size, layer.window_size = shift, window
        if config.model_type in ("vit_mae", "siglip2_vision_model"):
            batch, side = images.shape[0], config.patch_size
            rows, columns = images.shape[2] // side, images.shape[3] // side
            order = torch.arange(rows * columns, device=images.device).expand(batch, -1)
            if config.model_type == "vit_mae":  # Every patch, in order.
                options["noise"] = order.float()
            else:
                patches = F.unfold(images, side, stride=side).unflatten(1, (self.in_chans, -1))
                grids = torch.tensor([rows, columns], device=images.device).expand(batch, 2)
                output = self.net(patches.permute(0, 3, 2, 1).flatten(2), torch.ones_like(order), grids, **options)
                return self._read(output)
        return self._read(self.net(images, **options))

    def _read(self, output: Any) -> Output:
        features, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
        return Output(features, self.pool(features) if pooled is None else pooled.flatten(1))

    def pool(self, features: Any) -> Float[Tensor, "b d"]:
        """As the model's `forward` does, where that gives a `pooler_output`."""
        net, kind = getattr(self.net, "vision_model", self.net), self.net.config.model_type
        if features.ndim == 4:
            return net.layernorm(features.mean((2, 3))) if hasattr(net, "layernorm") else features.mean((2, 3))
        if kind.startswith("siglip") and net.use_head:
            return net.head(features)
        if kind.startswith(("siglip", "swin", "ijepa")) and not hasattr(getattr(net, "pooler", None), "dense"):
            return features.mean(1)
        if getattr(net, "pooler", None) is not None:
            return net.pooler(features)
        return net.post_layernorm(features[:, 0]) if kind == "clip_vision_model" else features[:, 0]

    @property
    def blocks(self) -> list[nn.Module]:
        return list(next((module for module in self.net.modules() if isinstance(module, nn.ModuleList)), []))

    def group_matcher(self, prefix: str, coarse: bool) -> dict[str, Any]:
        return {"stem": rf"{prefix}(?:vision_model\.)?embed", "blocks": rf"{prefix}\D*\.(\d+)\."}


def blank(name: str | None, config: dict[str, Any], shape: Geometry) -> Wrapped:
    """With random weights, from `Wrapped.config`."""
    source = Repository(name or "given")
    with torch.device("cpu"):  # Their constructors read values, which the meta device lacks.
        if "architecture" in config:
            model: Wrapped = Timm(libraries.blank_timm_model(source, config), config)
        else:
            net = libraries.blank_transformers_model(source, config)
            if config["dense_pooler"]:
                nn.init.ones_(net.pooler.dense.bias)
            model = Transformers(net)
    return model.adopt(shape)
