"""Small backbones with random weights, so that no test needs the network."""

import timm
import torch
import transformers
from conftest import randomised

SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
TIMM_SIZES = {"embed_dim": 32, "depth": 3, "num_heads": 2, "img_size": 16, "patch_size": 4}


def from_transformers(kind, head="Model", **options):
    config = getattr(transformers, f"{kind}Config")(**{**SIZES, "intermediate_size": 64, **options})
    return randomised(getattr(transformers, kind + head)(config)).eval()


def from_timm(name="vit_tiny_patch16_224", **options):
    return timm_net(name, **{**TIMM_SIZES, **options})


def two_towers(kind, head="Model"):
    """A whole CLIP or SigLIP."""
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 4}
    vision = SIZES | {"intermediate_size": 64} | ({"num_patches": 16} if kind == "Siglip2" else {})
    config = getattr(transformers, f"{kind}Config")(text_config=text, vision_config=vision)
    return randomised(getattr(transformers, kind + head)(config)).eval()


def staged(kind, head="Model", **options):
    config = getattr(transformers, f"{kind}Config")(depths=[1, 2], **options)
    return randomised(getattr(transformers, kind + head)(config)).eval()


def timm_net(name, **options):
    model = randomised(timm.create_model(name, **options)).eval()
    model.made_with = options
    return model


def write(model, folder):
    if hasattr(model, "config"):
        model.save_pretrained(folder)
    else:
        timm.models._hub.save_for_hf(model, folder, model_args=model.made_with, safe_serialization=True)
    return folder


@torch.no_grad()
def own_features(model, images):
    """The last hidden state and the pooled feature, by the backbone's own code."""
    if not hasattr(model, "config"):
        return (features := model.forward_features(images)), model.forward_head(features, pre_logits=True)
    model = getattr(model, "vision_model", model if hasattr(model, "embeddings") else model.base_model)
    kind, grid = model.config.model_type, (images.shape[2] // 4, images.shape[3] // 4)
    options = {"interpolate_pos_encoding": True} if kind.startswith(("vit", "deit", "clip", "siglip_")) else {}
    if kind == "vit_mae":
        model.config.mask_ratio = 0.0
        options["noise"] = torch.arange(grid[0] * grid[1]).expand(len(images), -1)
    if kind.startswith("siglip2"):
        images = images.unfold(2, 4, 4).unfold(3, 4, 4).permute(0, 2, 3, 4, 5, 1).flatten(3).flatten(1, 2)
        shapes, mask = torch.tensor([grid] * len(images)), torch.ones(images.shape[:2], dtype=torch.long)
        output = model(images, mask, shapes)
    else:
        output = model(images, **options)
    features, pooled = output.last_hidden_state, getattr(output, "pooler_output", None)
    return features, features[:, 0] if pooled is None else pooled.flatten(1)


def own_output(model, images):
    return own_features(model, images)[0]
