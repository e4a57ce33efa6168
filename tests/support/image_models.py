"""Tiny image models that between them take every distinct path through the code."""

import torch
from conftest import randomised

import foveal
from foveal.models.classifier import paper_evaluation
from foveal.models.matcher import Matcher
from foveal.models.pretrained.backbones import Backbone
from foveal.models.pretrained.vit import Architecture, ViT


def backbone(**options):
    sizes = {"embed_dim": 16, "depth": 2, "num_heads": 2, "hidden_dim": 16, "patch_size": 4, "grid": (5, 5)}
    return Backbone(randomised(ViT(Architecture(**sizes | options))), None, paper_evaluation(3, 16), False)


def named(name, **options):
    model = foveal.create_model(name, num_classes=3, **{"embed_dim": 16, "depth": 1, "stride": 4} | options)
    getattr(model, "tower", model).pretrained_cfg["input_size"] = 3, 16, 16
    return model


def adapted(method, vit=None, **options):
    prompts = {} if method in ("linear", "finetune", "lora") else {"num_prompts": 2}
    return foveal.create_model(method, backbone=backbone(**vit or {}), num_classes=3, **prompts, **options)


MODELS = {
    "bixt": lambda: named("bixt", depth=2, drop_path_rate=0.3, init_values=0.1),
    "sequential": lambda: named("sequential", dense=True, tokenizer="patch", patch_size=7),
    "perceiver": lambda: named("perceiver", self_depth=1),
    "transformer": lambda: named("transformer"),
    "mamba": lambda: named("defocus_mamba", depth=2),
    "vit": lambda: named("defocus_vit", depth=2, pos_embed=True, img_size=20, tile=(2, 3), drop="block"),
    "retnet": lambda: named("defocus_retnet", drop="tokens", decay="data"),
    "lspt": lambda: adapted("lspt", trained_patches=9, head_norm=True),
    "kmeans": lambda: adapted("lspt", {"antialias": True}, spatial="kmeans", memory="transformer", pool="prompt_mean"),
    "gapt": lambda: adapted("gapt", {"activation": "swiglu"}, hard_gates=True),
    "vpt_deep": lambda: adapted("vpt_deep"),
    "vpt_shallow": lambda: adapted("vpt_shallow", pool="patch_prompt_mean"),
    "lora": lambda: adapted("lora", rank=2, targets="query,value,mlp", dropout=0.1),
    "linear": lambda: adapted("linear", {"depth": 1}, pool="patch_mean"),
    "finetune": lambda: adapted("finetune", {"depth": 1}),
    "pyramid": lambda: named("transformer", task="segment", stride=8),
    "linear_head": lambda: adapted("linear", {"depth": 1}, task="segment", head="linear"),
    "matcher": lambda: Matcher(named("transformer", tokenizer="patch"), text_width=6, dim=8),
    "mamba_pyramid": lambda: named("defocus_mamba", task="segment", stride=8),
    "vit_dense": lambda: foveal.dense_backbone(
        named("defocus_vit", pos_embed=True, img_size=20, tile=(2, 3)), out_channels=4
    ),
    "dense": lambda: foveal.dense_backbone(named("defocus_mamba"), tile=(2, 2), out_channels=4),
}


def model_named(name):
    model = MODELS[name]()
    with torch.no_grad():  # Not a frozen backbone, whose fingerprint is taken.
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def inputs_for(name, device="cpu"):
    images = torch.randn(4, 3, 16, 14, device=device)
    return (images, torch.randn(5, 6, device=device)) if name == "matcher" else (images,)


def flat(outputs):
    return torch.cat([x.flatten() for x in outputs.values()]) if isinstance(outputs, dict) else outputs
