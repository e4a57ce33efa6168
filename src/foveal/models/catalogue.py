"""The named models."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Entry(NamedTuple):
    trunk: str
    options: Mapping[str, Any]
    family: bool = False  # A small model, whose stride `train` fits to the data.
    image_size: int = 224
    num_classes: int = 1000


SMALL = {"embed_dim": 64, "tokenizer": "conv", "stride": 8}
_SMALL = {**SMALL, "depth": 3, "num_heads": 4, "mlp_ratio": 2.0}
# Latents that start at the paper's 0.02 stay nearly identical through a short run.
_LATENTS = {"num_latents": 16, "latent_std": 1.0}
_TI = {"embed_dim": 192, "num_heads": 6, "depth": 12}
_D256 = {**_TI, "embed_dim": 256, "num_heads": 8}
_CONV = {"tokenizer": "conv"}

# In the paper's names, p16 is the patch size, and s8 or s4 a stride below it.
_PAPER: dict[str, Mapping[str, Any]] = {
    "ti_l64_p16": {},
    "ti_l64_p16s8": {"stride": 8},
    "ti_l64_p16s4": {"stride": 4},
    "ti_l64_d13_p16": {"depth": 13},
    "ti_l64_d13_p16s8": {"depth": 13, "stride": 8},
    "ti_l64_d13_p16s4": {"depth": 13, "stride": 4},
    "ti_l32_p16": {"num_latents": 32},
    "ti_l128_p16": {"num_latents": 128},
    "ed256_l64_p16": _D256,
    "ed256LS_l64_p16s8": {**_D256, "stride": 8, "init_values": 1e-5},
    "ti_cnv_l64_p16": _CONV,
    "ti_cnv_l64_d13_p16": {**_CONV, "depth": 13},
    "ti_cnv_l64_d13_p8": {**_CONV, "depth": 13, "stride": 8},
}

_CAUSAL = {"embed_dim": 96, "depth": 3, "patch_size": 16, "drop_path_rate": 0.2, "drop_path_start": 0.0}
_CAUSAL_HEADS = {**_CAUSAL, "num_heads": 4, "mlp_ratio": 2.0}
_SCHEDULED = {"patch_size": 16, "drop_path_rate": 0.75, "drop_path_start": 0.1}
_MAMBA = {**_SCHEDULED, "depth": 24, "group_size": 64, "rope_scale": 1.0, "delta_scale": 1.0}
_LARGE = {**_MAMBA, "embed_dim": 1024, "depth": 48, "head": "mlp"}
# No code is published for these two. The ViT's count of 87.4M implies a position embedding and a layer scale.
_RETNET = {**_SCHEDULED, "depth": 12, "num_heads": 12}
_VIT = {**_RETNET, "pos_embed": True, "init_values": 0.1}


def _paper(trunk: str, options: Mapping[str, Any]) -> Entry:
    patches = {} if options.get("tokenizer") == "conv" else {"tokenizer": "patch", "patch_size": 16}
    return Entry(trunk, {**_TI, "stride": 16, **patches, **options})


MODELS = {
    "bixt": Entry("bixt", {**_SMALL, **_LATENTS, "refine": True}, family=True),
    "sequential": Entry("sequential", {**_SMALL, **_LATENTS, "refine": True}, family=True),
    "perceiver": Entry("perceiver", {**_SMALL, **_LATENTS, "self_depth": 2}, family=True),
    "transformer": Entry("transformer", {**_SMALL, "refine": True}, family=True),
    "defocus_mamba": Entry("defocus_mamba", {**_CAUSAL, "dt_rank": 8, "state_size": 8}, family=True),
    "defocus_vit": Entry("defocus_vit", _CAUSAL_HEADS, family=True),
    "defocus_retnet": Entry("defocus_retnet", _CAUSAL_HEADS, family=True),
    **{f"bixt_{name}": _paper("bixt", {"num_latents": 64, **options}) for name, options in _PAPER.items()},
    "sequential_ti_l64_p16": _paper("sequential", {}),
    "sequential_ti_l64_d11_p16": _paper("sequential", {"depth": 11}),
    "perceiver_ti_l64_sa6_d8_p16": _paper("perceiver", {"depth": 8, "self_depth": 6}),
    "transformer_ti_p16": _paper("transformer", {}),
    "defocus_mamba_small": Entry("defocus_mamba", {**_MAMBA, "embed_dim": 384}),
    "defocus_mamba_base": Entry("defocus_mamba", {**_MAMBA, "embed_dim": 768}),
    "defocus_mamba_large": Entry(
        "defocus_mamba", {**_LARGE, "rope_scale": 4.0, "delta_scale": 2.0, "drop_path_rate": 0.7}, image_size=384
    ),
    "defocus_mamba_large_21k": Entry(
        "defocus_mamba", {**_LARGE, "drop_path_rate": 0.4, "drop_path_start": None}, image_size=192, num_classes=21841
    ),
    "defocus_vit_small": Entry("defocus_vit", {**_VIT, "embed_dim": 384}),
    "defocus_vit_base": Entry("defocus_vit", {**_VIT, "embed_dim": 768}),
    "defocus_retnet_small": Entry("defocus_retnet", {**_RETNET, "embed_dim": 384}),
    "defocus_retnet_base": Entry("defocus_retnet", {**_RETNET, "embed_dim": 768}),
}
