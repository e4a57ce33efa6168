"""The preprocessing that a backbone was trained with, as a `pretrained_cfg`: timm's keys, and "fit"."""

from collections.abc import Mapping
from typing import Any

from foveal.config import checked
from foveal.models.classifier import IMAGENET_MEAN, IMAGENET_STD, sides
from foveal.models.pretrained.hub import Repository

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
PREPROCESSOR = "preprocessor_config.json"

# What each type's published checkpoints state, for a model that comes without the file.
_HALVES = {"image_mean": 0.5, "image_std": 0.5, "resample": 2}
_IMAGENET = {"image_mean": IMAGENET_MEAN, "image_std": IMAGENET_STD, "resample": 3}
_PUBLISHED: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("vit", "beit", "ijepa", "siglip2_vision_model"), _HALVES),
    "siglip_vision_model": _HALVES | {"resample": 3},
    **dict.fromkeys(("vit_mae", "vit_msn", "dinov3_vit", "dinov3_convnext"), _IMAGENET | {"resample": 2}),
    **dict.fromkeys(("swin", "swinv2"), _IMAGENET),
    **dict.fromkeys(("dinov2", "dinov2_with_registers", "deit"), _IMAGENET | {"size": 256, "crop_size": 224}),
    **dict.fromkeys(("convnext", "convnextv2", "resnet", "regnet"), _IMAGENET | {"crop_pct": 0.875}),
    "clip_vision_model": {"image_mean": CLIP_MEAN, "image_std": CLIP_STD, "resample": 3, "do_center_crop": True},
}
TRANSFORMERS_TYPES = tuple(sorted(_PUBLISHED))


def stated_by(files: Repository, *, offline: bool = False) -> dict[str, Any]:
    """The settings of a transformers image processor, which a processor of images and texts saves among its own."""
    stated = files.settings(PREPROCESSOR, offline=offline)
    return stated or files.settings("processor_config.json", offline=offline).get("image_processor", {})


def of_timm(model: Any, size: tuple[int, int]) -> dict[str, Any]:
    cfg = getattr(model, "pretrained_cfg", {})
    return {
        "input_size": size,
        "mean": cfg.get("mean", IMAGENET_MEAN),
        "std": cfg.get("std", IMAGENET_STD),
        "interpolation": "bilinear" if cfg.get("interpolation") == "bilinear" else "bicubic",
        "crop_pct": min(1.0, cfg.get("crop_pct", 0.875)),
        "fit": "stretch" if cfg.get("crop_mode") == "squash" else "crop",
    }


def of_transformers(config: Any, size: tuple[int, int], stated: Mapping[str, Any]) -> dict[str, Any]:
    """`size` is the one that the model was built for."""
    published = _PUBLISHED[config.model_type]
    stated = {key: value for key, value in stated.items() if value is not None}
    given = published | stated
    if "size" in stated and (processor := stated.get("image_processor_type", stated.get("feature_extractor_type"))):
        # It saved all that it does, and may not be the usual one for this model.
        given = {key: published[key] for key in ("image_mean", "image_std", "resample")}
        given |= ({"crop_pct": 0.875} if processor.startswith("ConvNext") else {}) | stated
    kept = resized = _sides(given.get("size", size))
    if "crop_pct" in given:  # ConvNeXt's processor crops only below 384 pixels.
        crops, fraction = min(kept) < 384, given["crop_pct"] if min(kept) < 384 else 1.0
    else:
        crops = given.get("do_center_crop", "crop_size" in given)
        kept = _sides(given.get("crop_size", kept)) if crops else kept
        fraction = min(kept) / min(resized)
        crops = crops or (isinstance(given.get("size"), dict) and bool(given["size"].get("shortest_edge")))
    mean, std = (given["image_mean"], given["image_std"]) if given.get("do_normalize", True) else (0.0, 1.0)
    factor = given.get("rescale_factor", 1 / 255) if given.get("do_rescale", True) else 1.0
    return {
        "input_size": kept,
        **statistics(mean, std, unit=round(255 * factor, 6)),
        "interpolation": "bilinear" if given["resample"] == 2 else "bicubic",
        "crop_pct": min(1.0, fraction),
        "fit": "crop" if crops else "stretch",
    }


def statistics(mean: Any, std: Any, unit: float = 1.0) -> dict[str, tuple[float, ...]]:
    """For pixels from 0 to 1, of those for pixels from 0 to `unit`."""
    given = {key: x if isinstance(x, list | tuple) else [x] for key, x in (("mean", mean), ("std", std))}
    return {key: tuple(value / unit for value in checked(x, tuple[float, ...], key)) for key, x in given.items()}


def completed(cfg: Mapping[str, Any], channels: int) -> dict[str, Any]:
    """Checked, and with a mean and a standard deviation for each channel."""
    found = statistics(cfg["mean"], cfg["std"])
    found = {key: x if len(x) == channels else (sum(x) / len(x),) * channels for key, x in found.items()}
    if min(found["std"]) <= 0 or not cfg["crop_pct"] > 0:
        raise ValueError("its standard deviation and its crop must be above 0")
    return {**cfg, **found, "input_size": (channels, *sides(cfg["input_size"][-2:])), "classifier": "head"}


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return sides(size)
