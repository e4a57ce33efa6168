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
    return randomised(timm.create_model(name, **{**TIMM_SIZES, **options})).eval()


@torch.no_grad()
def own_output(model, images):
    """The last hidden state, by the backbone's own code."""
    if not hasattr(model, "config"):
        return model.forward_features(images)
    kind = model.config.model_type
    options = {} if kind.startswith("dinov2") else {"interpolate_pos_encoding": True}
    if kind == "vit_mae":
        model.config.mask_ratio = 0.0
        options["noise"] = torch.arange(images[0, 0, ::4, ::4].numel()).expand(len(images), -1)
    return model.base_model(images, **options).last_hidden_state
