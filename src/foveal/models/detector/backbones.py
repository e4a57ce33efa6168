"""A detector's backbone: OWL-ViT, a pretrained ViT, a timm model or a foveal one. Each gives patch features."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int, UInt8
from torch import Tensor, nn

from foveal.errors import ConfigError, ModelError
from foveal.models.build import build, create_classifier
from foveal.models.catalogue import MODELS
from foveal.models.classifier import Classifier
from foveal.models.defocus.classifier import DefocusClassifier
from foveal.models.defocus.dense import dense_backbone
from foveal.models.detector.catalogue import DEFAULT_OWL
from foveal.models.detector.owl import OWL_MEAN, OWL_STD, OwlTower, open_owl
from foveal.models.pretrained import preprocessing
from foveal.models.pretrained.adapted import AdaptedModel, add_prompts
from foveal.models.pretrained.backbones import load_backbone, read_as, vision_config
from foveal.models.pretrained.fingerprints import unordered_digest
from foveal.models.pretrained.hub import BACKBONE, Repository, first_fitting, require_present
from foveal.models.pretrained.libraries import timm_model
from foveal.models.pretrained.sources import SUPPORTED
from foveal.nn.fingerprints import fingerprint

_ROLE = BACKBONE._replace(example=DEFAULT_OWL)
_BATCH_PATCHES = 1600  # On a CPU, enough rows for a matmul to reach full speed.


class PaddedImages(NamedTuple):
    """A batch of images of different sizes, padded at the bottom and right: pixels, or a backbone's patch features."""

    data: UInt8[Tensor, "b height width 3"] | Float[Tensor, "b rows columns channels"]
    grid_sizes: Int[Tensor, "b 2"]  # The rows and columns of patches that each image fills.

    @classmethod
    def of(cls, images: Sequence[Tensor], stride: int = 1) -> "PaddedImages":
        sizes = torch.tensor([image.shape[:2] for image in images])
        rows, columns = sizes.amax(0).tolist()
        data = torch.stack([F.pad(x, (0, 0, 0, columns - x.shape[1], 0, rows - x.shape[0])) for x in images])
        return cls(data, (sizes // stride).to(data.device))

    def to(self, device: torch.device) -> "PaddedImages":
        return PaddedImages(self.data.to(device), self.grid_sizes.to(device))

    def mask(self, rows: int | None = None, columns: int | None = None) -> Tensor:
        """(b, rows, columns): true for a real patch, and false for padding."""
        sizes = self.data.shape[1:3] if rows is None or columns is None else (rows, columns)
        down, across = (
            torch.arange(n, device=self.grid_sizes.device) < self.grid_sizes[:, i, None] for i, n in enumerate(sizes)
        )
        return down[:, :, None] & across[:, None]


class DetectorBackbone(nn.Module):
    """Maps images, (height, width, 3), to their patch features, (rows, columns, channels). It starts frozen."""

    mean: Tensor
    std: Tensor

    def __init__(self, net: nn.Module, spec: dict[str, Any], stride: int, channels: int, cfg: Mapping[str, Any]):
        super().__init__()
        self.net, self.spec, self.stride, self.channels = net.requires_grad_(False).eval(), spec, stride, channels
        for key in ("mean", "std"):
            self.register_buffer(key, 255.0 * torch.tensor(cfg[key])[:, None, None], persistent=False)

    def train(self, mode: bool = True) -> "DetectorBackbone":
        """Stays in eval mode: a detector's batches are too small for BatchNorm, and cached features must stay valid."""
        return super().train(False)

    def normalised(self, pixels: Tensor) -> Tensor:
        """Normalise one image or a batch, and move the channels first."""
        x = pixels.movedim(-1, -3).to(self.mean.dtype)
        if len(self.mean) == 1:
            red, green, blue = x.split(1, -3)
            x = 0.299 * red + 0.587 * green + 0.114 * blue
        return (x - self.mean) / self.std

    def patch_features(
        self, images: Float[Tensor, "b c h w"], real: Tensor | None = None
    ) -> Float[Tensor, "b rows columns d"]:
        """`real` (b, rows, columns) says which patches OWL-ViT reads. Other backbones read the padding too."""
        net: Any = self.net
        if isinstance(net, OwlTower):
            output = net(images, real)
            packed = torch.cat([output.embeddings, output.boxes, output.shift[..., None], output.scale[..., None]], 2)
            return packed.unflatten(1, net.vit.grid_of(images))
        if isinstance(net, Classifier):
            tokens = net.encode(images).tokens
            return tokens.features.unflatten(1, tokens.grid)
        maps = net(images)
        if isinstance(maps, Tensor):
            return maps.permute(0, 2, 3, 1)
        return maps[-1] if str(getattr(net, "output_fmt", "")).endswith("NHWC") else maps[-1].permute(0, 2, 3, 1)

    def forward(self, images: Sequence[UInt8[Tensor, "height width 3"]], min_sides: Sequence[int]) -> list[Tensor]:
        """Patch features. Each image is zero-padded to at least its `min_sides`, so the batch cannot affect them."""
        by_size: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for index, (image, min_side) in enumerate(zip(images, min_sides, strict=True)):
            by_size[tuple(max(side, self.round_to_stride(min_side)) for side in image.shape[:2])].append(index)
        found = {}
        for (height, width), members in by_size.items():
            count = max(1, _BATCH_PATCHES * self.stride**2 // (height * width)) if self.mean.is_cpu else len(members)
            for part in (members[start : start + count] for start in range(0, len(members), count)):
                own = [self.normalised(images[index].to(self.mean.device)) for index in part]
                features = self.patch_features(
                    torch.stack([F.pad(x, (0, width - x.shape[2], 0, height - x.shape[1])) for x in own])
                )
                for index, x, grid in zip(part, own, features, strict=True):
                    found[index] = grid[: x.shape[1] // self.stride, : x.shape[2] // self.stride]
        return [found[index] for index in range(len(images))]

    def forward_padded(self, images: PaddedImages, min_side: int) -> PaddedImages:
        """Like `forward`, but in one pass over a padded batch, whose sizes are never read back from the device.

        Unless this is OWL-ViT, the batch must fit in a square of `min_side`.
        """
        rows, columns = (side // self.stride for side in images.data.shape[1:3])
        real, x = images.mask(rows, columns), self.normalised(images.data)
        if self.is_owl:
            return images._replace(data=self.patch_features(x, real).where(real[..., None], 0))
        inside = images._replace(grid_sizes=images.grid_sizes * self.stride).mask()
        side = self.round_to_stride(min_side)
        x = F.pad(x.where(inside[:, None], 0), (0, side - x.shape[3], 0, side - x.shape[2]))
        return images._replace(data=self.patch_features(x)[:, :rows, :columns].where(real[..., None], 0))

    def round_to_stride(self, side: int) -> int:
        return round(side / self.stride) * self.stride

    def digest(self) -> str:
        """A hash of every weight, and of the settings that affect the features."""
        vit = getattr(getattr(self.net, "trunk", self.net), "vit", None)
        architecture = getattr(self.net, "pretrained_cfg", {}).get("architecture")
        use = [self.stride, self.mean.tolist(), self.std.tolist(), architecture]
        if isinstance(self.net, AdaptedModel):
            use, weights = [*use, self.net.trunk.vit.fingerprint()], self.net.own_state()
        else:
            use, weights = [*use, vit and [vit.shape.num_heads, vit.shape.activation]], self.net.state_dict()
        return unordered_digest(weights.values(), json.dumps(use))

    def fingerprint(self) -> str:
        """A quick hash of a sample of every tensor. Folders that were saved without a `digest` have only this."""
        digest = hashlib.sha256(
            json.dumps(
                [self.stride, self.mean.tolist(), self.std.tolist(), self.spec.get("model")], sort_keys=True
            ).encode()
        )
        for _, weight in sorted(self.net.state_dict().items()):
            sample = weight.flatten()[:: max(1, weight.numel() // 1009)]
            digest.update(sample.to("cpu", torch.float32).numpy().tobytes())
        return digest.hexdigest()[:16]

    def has_changed(self) -> bool:
        """Whether the weights have changed since the backbone was opened."""
        spec = self.spec
        return self.fingerprint() != spec["fingerprint"] or ("digest" in spec and self.digest() != spec["digest"])

    def cache_key(self) -> str:
        """A key that is equal only for backbones that give the same features."""
        how = json.dumps([self.fingerprint(), self.spec.get("backbone"), str(self.net)], sort_keys=True)
        return hashlib.sha256(f"{fingerprint(self)}{how}".encode()).hexdigest()[:16]

    @property
    def is_owl(self) -> bool:
        return self.spec["kind"] == "owl"

    @property
    def max_grid_size(self) -> int | None:
        """The maximum number of patches along a side, if there is one."""
        return self.net.vit.shape.grid[0] if isinstance(self.net, OwlTower) else None


def open_detector_backbone(
    source: str | os.PathLike[str] | nn.Module, read_model: Callable[[str], Classifier] | None = None
) -> DetectorBackbone:
    """Open a hub name, a folder, a foveal classifier, or the name of one, which then starts untrained."""
    if isinstance(source, Classifier):
        return _of_classifier(source, {"kind": "foveal", "name": source.describe()["name"], "model": source.describe()})
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(
            f"A detector's backbone is a name, a folder or foveal's own model; got {type(source).__name__}."
        )
    name = os.path.expanduser(source)
    entry = next((entry for known, entry in MODELS.items() if known.lower() == name.lower()), None)
    if entry and not os.path.isdir(name):
        return open_detector_backbone(create_classifier(name, entry, 0, {}))
    files = Repository.locate(name, _ROLE).pinned()
    if "format_version" in files.config():
        if read_model is None:
            raise ConfigError(
                f"{files.name} is a foveal model folder. Give foveal.load({files.name!r}).model as the backbone."
            )
        return open_detector_backbone(read_model(files.name))
    return _pretrained(files, None)


def reopen_detector_backbone(spec: Mapping[str, Any], source: Any = None) -> DetectorBackbone:
    """Rebuild from `DetectorBackbone.spec`. `source` says where a pretrained backbone now is."""
    if spec["kind"] == "foveal":
        return open_detector_backbone(build(spec["model"], source))
    if source is None:
        require_present(source := spec["name"])
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"This detector's backbone is given by its name or folder; got {type(source).__name__}.")

    def attempt(files: Repository) -> DetectorBackbone:
        backbone, key = _pretrained(files.as_saved_in(spec), spec), "digest" if "digest" in spec else "fingerprint"
        if (found := backbone.digest() if key == "digest" else backbone.fingerprint()) != spec[key]:
            raise ModelError(
                f"This detector was trained on {spec['name']} with the fingerprint {spec[key]}, but "
                f"{backbone.spec['name']} has other weights ({found}). Give the one that it was trained on, "
                "as --backbone."
            )
        return backbone

    return first_fitting(Repository.locate(source, _ROLE).versions(spec.get("revision")), attempt)


def _pretrained(files: Repository, saved: Mapping[str, Any] | None) -> DetectorBackbone:
    """A `saved` detector's backbone is read as it was in training, and its fingerprint then says if it is the same."""
    config = files.config()
    spec: dict[str, Any] = {"kind": "pretrained", "name": files.name, "revision": files.revision}
    with torch.random.fork_rng(devices=[]):
        if config.get("model_type") == "owlvit":
            # If the weights are cached, do not use the network for the rest.
            offline = files.find("model.safetensors", offline=True) is not None
            stated = saved or preprocessing.stated_by(files, offline=offline)
            tower = open_owl(files, config, strict=not saved)
            with files.loading(preprocessing.PREPROCESSOR):
                mean, std = stated.get("image_mean", OWL_MEAN), stated.get("image_std", OWL_STD)
                cfg = preprocessing.completed({"mean": mean, "std": std, "crop_pct": 1, "input_size": (1, 1)}, 3)
            spec |= {"kind": "owl", "image_mean": cfg["mean"], "image_std": cfg["std"]}
            return DetectorBackbone(tower, spec, tower.vit.shape.patch_size, tower.embedding.out_features + 6, cfg)
        plain = str(files.alias or config.get("architecture")).startswith(("vit_", "deit"))
        if "architecture" in config and not plain and "backbone" not in (saved or {}):
            # A model that gives no feature maps at any size is loaded like a classifier's backbone.
            with nullcontext() if saved else suppress(ModelError):
                net = timm_model(files, config, strict=not saved, features_only=True, out_indices=(-1,))
                with files.loading():
                    stride, channels = net.feature_info.reduction()[-1], net.feature_info.channels()[-1]
                    backbone = DetectorBackbone(net, spec, stride, channels, net.pretrained_cfg)
                    if saved or backbone.patch_features(
                        torch.zeros(1, len(backbone.mean), 2 * stride, 3 * stride)
                    ).shape[1:3] == (2, 3):
                        return backbone
        elif "architecture" not in config and vision_config(config) is None:
            raise ModelError(
                f"{files.name} cannot be a detector's backbone: its type is {config.get('model_type', 'not stated')}. "
                f"{SUPPORTED.replace('Use ', 'Use OWL-ViT, ')}"
            )
        pretrained = read_as(saved.get("backbone"), files) if saved else load_backbone(files)
        model = add_prompts(pretrained, "linear", num_classes=0)
        # This says how to load it. Its location is stored once, as the name in `spec`.
        return _of_classifier(model, spec | {"backbone": model.describe()["backbone"] | {"name": None}})


def _of_classifier(model: Classifier, spec: dict[str, Any]) -> DetectorBackbone:
    model.require_grid("a detector")
    net = dense_backbone(model, out_channels=None) if isinstance(model, DefocusClassifier) else model
    return DetectorBackbone(net, spec, model.stride, model.num_features, model.pretrained_cfg)
