"""The named detectors: each one's backbone and options."""

DEFAULT_OWL, DEFAULT_SECOND = "google/owlvit-base-patch32", "google/siglip2-base-patch16-224"
DEFAULT_PAIR = f"{DEFAULT_OWL}+{DEFAULT_SECOND}"

_SMALL = {
    "embed_dim": 128,
    "depth": 3,
    "num_heads": 4,
    "mlp_ratio": 2.0,
    "num_queries": 30,
    "extra_queries": 0,
    "bias_dim": 64,
    "bias_unit": "cells",
    "fusion": "indirect",
    "similarity": True,
    "proposals": True,
    "nms": 0.3,
    "image_size": 224,
    "example_size": 112,
}
ON_OWL = {"embed_dim": 64, "depth": 2, "num_queries": 32, "bias_dim": 32, "image_size": 640, "example_size": 128}
_PAPER = {
    **_SMALL,
    "embed_dim": 256,
    "depth": 6,
    "num_heads": 8,
    "mlp_ratio": 8.0,
    "num_queries": 300,
    "extra_queries": 1500,
    "bias_dim": 512,
    "bias_unit": "pixels",
    "similarity": False,
    "nms": 1.0,
    "image_size": 512,
    "example_size": 300,
}
# The paper's backbones were pre-trained in other ways, and are not on the hub. These have their architectures.
DETECTORS = {
    "iadetr": (DEFAULT_PAIR, _SMALL),
    "iadetr_swin_s": ("timm/swinv2_small_window16_256.ms_in1k", _PAPER),
    "iadetr_r50": ("timm/resnet50.a1_in1k", _PAPER),
}
SECOND_CHANNELS = 768
CHANNELS = {"iadetr": 518 + SECOND_CHANNELS, "iadetr_swin_s": 768, "iadetr_r50": 2048}  # Of those backbones.
