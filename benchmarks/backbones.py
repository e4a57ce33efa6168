"""The greatest difference between a backbone's features in foveal and in its own library, and the path that it takes.

Published weights are used where they can be downloaded. Elsewhere a model of the same kind, with two blocks or
stages, gets random weights, stirred so that every norm, bias and layer scale matters.

    python benchmarks/backbones.py [NAME...]
"""

import copy
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor

import foveal
from foveal.errors import ModelError

VIT = {"hidden_size": 192, "intermediate_size": 768, "num_hidden_layers": 2, "num_attention_heads": 3, "patch_size": 16}
TEXT = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
STAGES = {"depths": [1, 1, 2, 1]}


def random_transformers(kind: str, head: str = "Model", **options: Any) -> Callable[[], Any]:
    return lambda: getattr(transformers, kind + head)(getattr(transformers, f"{kind}Config")(**options))


def random_timm(name: str, **options: Any) -> Callable[[], Any]:
    return partial(timm.create_model, name, **options)


SMALL_TIMM = {"depth": 2, "embed_dim": 192, "num_heads": 3, "dynamic_img_size": True}
PUBLISHED = [
    "facebook/dinov2-small",
    "facebook/dinov2-with-registers-small",
    "google/vit-base-patch16-224",
    "google/siglip2-base-patch16-224",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "timm/convnext_atto.d2_in1k",
]
RANDOM = {
    "ViT with a pooler": random_transformers("ViT", **VIT),
    "DeiT classifier": random_transformers("DeiT", "ForImageClassificationWithTeacher", **VIT),
    "MAE": random_transformers("ViTMAE", "ForPreTraining", decoder_num_hidden_layers=1, **VIT),
    "MSN": random_transformers("ViTMSN", **VIT),
    "I-JEPA": random_transformers("IJepa", **VIT),
    "DINOv3": random_transformers("DINOv3ViT", num_register_tokens=4, **VIT),
    "DINOv3 ConvNeXt": random_transformers("DINOv3ConvNext", **STAGES),
    "CLIP, both towers": random_transformers("CLIP", vision_config=VIT, text_config=TEXT),
    "SigLIP classifier": random_transformers("Siglip", "ForImageClassification", vision_config=VIT, text_config=TEXT),
    "SigLIP 2 NaFlex": random_transformers("Siglip2", vision_config=VIT, text_config=TEXT),
    "BEiT": random_transformers("Beit", use_relative_position_bias=True, **VIT),
    "ConvNeXt": random_transformers("ConvNext", "ForImageClassification", **STAGES),
    "ConvNeXt V2": random_transformers("ConvNextV2", **STAGES),
    "RegNet": random_transformers("RegNet", **STAGES),
    "Swin": random_transformers("Swin", "ForImageClassification", depths=[2, 2, 2, 2]),
    "Swin V2": random_transformers("Swinv2", depths=[2, 2, 2, 2]),
    "timm DINOv2 with registers": random_timm("vit_small_patch14_reg4_dinov2", img_size=224, **SMALL_TIMM),
    "timm distilled DeiT": random_timm("deit_tiny_distilled_patch16_224", **SMALL_TIMM),
    "timm CLIP with QuickGELU": random_timm("vit_base_patch32_clip_quickgelu_224", **SMALL_TIMM),
    "timm ViT, mean then norm": random_timm("vit_base_patch16_224", global_pool="avg", **SMALL_TIMM),
    "timm SigLIP, norm then mean": random_timm("vit_base_patch16_siglip_gap_224", **SMALL_TIMM),
    "timm SigLIP": random_timm("vit_base_patch16_siglip_224", **SMALL_TIMM),
    "timm DINOv3": random_timm("vit_small_patch16_dinov3", **SMALL_TIMM),
    "timm EVA-02": random_timm("eva02_tiny_patch14_224", **SMALL_TIMM),
    "timm BEiT": random_timm("beit_base_patch16_224", depth=2),
    "timm Swin": random_timm("swin_tiny_patch4_window7_224", depths=(2, 2, 2, 2), dynamic_img_size=True),
    "timm MobileNetV3": random_timm("mobilenetv3_small_100"),
}


def written(make: Callable[[], Any], folder: str) -> Any:
    model = make().eval()
    for weight in model.parameters():
        weight += (0.1 if weight.ndim == 1 else 0.01) * torch.randn_like(weight)
    if isinstance(make, partial):
        timm.models._hub.save_for_hf(model, folder, model_args=make.keywords, safe_serialization=True)
    else:
        model.save_pretrained(folder)
    return model


def published(name: str) -> Any:
    if name.startswith("timm/"):
        return timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    if name.startswith("google/vit"):
        return transformers.AutoModelForImageClassification.from_pretrained(name)
    return transformers.AutoModel.from_pretrained(name)


def own_features(model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
    if not hasattr(model, "config"):
        return (features := model.forward_features(images)), model.forward_head(features, pre_logits=True)
    model = getattr(model, "vision_model", model.base_model if "For" in type(model).__name__ else model)
    model, kind = copy.deepcopy(model), model.config.model_type  # A Swin remembers the last image's size.
    inputs, grid = [images], (images.shape[2] // 16, images.shape[3] // 16)
    resizes = kind.startswith(("vit", "deit", "clip", "siglip_", "ijepa"))
    options: dict[str, Any] = {"interpolate_pos_encoding": True} if resizes else {}
    if kind == "vit_mae":
        model.config.mask_ratio, options["noise"] = 0.0, torch.arange(grid[0] * grid[1])[None]
    if kind.startswith("siglip2"):
        patches = images.unfold(2, 16, 16).unfold(3, 16, 16).permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
        inputs = [patches, torch.ones(patches.shape[:2], dtype=torch.long), torch.tensor([grid])]
    output = model(*inputs, **options)
    features, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
    if pooled is None:
        pooled = features.mean(1) if kind == "ijepa" else features[:, 0]
    return features, pooled.flatten(1)


def report(name: str, source: str, library: Callable[[], Any]) -> None:
    start = time.perf_counter()
    model = foveal.add_prompts(source, "linear", num_classes=0).eval()
    seconds, backbone, original = time.perf_counter() - start, model.backbone(), library()
    pooled = tokens = rounding = 0.0
    path = "fused" if "architecture" in model.describe()["backbone"] else "library"
    for size in [backbone.fixed_size] if backbone.fixed_size else [(224, 224), (448, 224)]:
        images = torch.randn(1, 3, *size)
        features, feature = own_features(original, images)
        pooled = max(pooled, float((model(images) - feature).abs().max()))
        tokens = max(tokens, float((model.forward_features(images) - features).abs().max()))
        if path == "fused":
            exact = own_features(copy.deepcopy(original).double(), images.double())[0]
            rounding = max(rounding, float((exact - features).abs().max()))
    facts = path, "yes" if backbone.takes_prompts else "no", "its own" if backbone.fixed_size else "any"
    figures = f"{pooled:.1e}", f"{tokens:.1e}", f"{rounding:.1e}" if rounding else "", f"{seconds:.1f}"
    print(f"| {' | '.join((name, *facts, *figures))} |", flush=True)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| Backbone | Path | Prompts | Size | Pooled | Tokens | Library's float32 - float64 | Seconds to load |")
    print("| --- " * 8 + "|")
    for name in sys.argv[1:] or [*PUBLISHED, *RANDOM]:
        torch.manual_seed(0)
        if name in RANDOM:
            with tempfile.TemporaryDirectory() as folder:
                model = written(RANDOM[name], folder)
                report(f"{name} (random)", folder, lambda model=model: model)
        else:
            try:
                report(name, name, partial(published, name))
            except ModelError as error:
                print(f"| {name} | {error} |")
