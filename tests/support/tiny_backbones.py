"""A tiny backbone of every family, by the path that it takes through the code."""

from tiny_vits import (
    from_timm,
    from_transformers,
    staged,
    timm_net,
    two_towers,
)

ANY_SIZE = {"dynamic_img_size": True}
FAST = {
    "dinov2": lambda: from_transformers("Dinov2"),
    "dinov2 with SwiGLU": lambda: from_transformers("Dinov2", use_swiglu_ffn=True),
    "dinov2 with registers": lambda: from_transformers("Dinov2WithRegisters"),
    "vit classifier": lambda: from_transformers("ViT", "ForImageClassification"),
    "vit with a pooler": lambda: from_transformers("ViT", qkv_bias=False, hidden_act="gelu_new", hidden_size=24),
    "mae": lambda: from_transformers("ViTMAE", "ForPreTraining", decoder_hidden_size=16, decoder_num_hidden_layers=1),
    "deit": lambda: from_transformers("DeiT", "ForImageClassificationWithTeacher"),
    "clip": lambda: two_towers("CLIP"),
    "siglip": lambda: two_towers("Siglip"),
    "siglip classifier": lambda: two_towers("Siglip", "ForImageClassification"),
    "clip tower": lambda: from_transformers("CLIPVision", "ModelWithProjection"),
    "timm": lambda: from_timm(**ANY_SIZE),
    "timm with registers": lambda: from_timm("vit_small_patch14_reg4_dinov2", **ANY_SIZE),
    "timm with SwiGLU": lambda: from_timm("vit_giant_patch14_dinov2", **ANY_SIZE),
    "timm clip": lambda: from_timm("vit_base_patch32_clip_quickgelu_224", **ANY_SIZE),
    "timm distilled": lambda: from_timm("deit_tiny_distilled_patch16_224", **ANY_SIZE),
    "timm norm then mean": lambda: from_timm("vit_base_patch16_siglip_gap_224", **ANY_SIZE),
    "timm mean then norm": lambda: from_timm(global_pool="avg", **ANY_SIZE),
}
WITH_TOKENS = {
    "dinov3": lambda: from_transformers("DINOv3ViT", num_register_tokens=2),
    "siglip2": lambda: two_towers("Siglip2"),
    "beit": lambda: from_transformers("Beit", use_relative_position_bias=True),
    "timm siglip": lambda: from_timm("vit_base_patch16_siglip_224", **ANY_SIZE),
    "timm dinov3": lambda: from_timm("vit_small_patch16_dinov3"),
    "timm eva": lambda: from_timm("eva02_tiny_patch14_224", **ANY_SIZE),
    "timm with other norms": lambda: from_timm(qk_norm=True, norm_layer="rmsnorm", **ANY_SIZE),
    "timm with a maximum": lambda: from_timm(global_pool="max", **ANY_SIZE),
    "timm that pads": lambda: from_timm(dynamic_img_pad=True, **ANY_SIZE),
}
WITH_STAGES = {
    "convnext": lambda: staged("ConvNext", "ForImageClassification", num_stages=2, hidden_sizes=[8, 16], image_size=32),
    "resnet": lambda: staged("ResNet", embedding_size=8, hidden_sizes=[8, 16], image_size=32),
    "swin": lambda: staged("Swin", embed_dim=8, num_heads=[1, 2], window_size=2, image_size=16),
    "timm convnext": lambda: timm_net("convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 8, 16)),
    "timm with a wider head": lambda: timm_net("test_efficientnet"),
}
BACKBONES = FAST | WITH_TOKENS | WITH_STAGES
