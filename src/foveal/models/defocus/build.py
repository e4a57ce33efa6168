"""A De-focus classifier from its description. Its options are those of its parts, the mixer included."""

from collections.abc import Callable, Mapping
from typing import Any

from foveal.config import checked
from foveal.errors import ConfigError
from foveal.models.classifier import sides
from foveal.models.defocus.blocks import Block
from foveal.models.defocus.classifier import DefocusClassifier
from foveal.models.defocus.dropping import Dropping
from foveal.models.defocus.patches import Patches
from foveal.models.defocus.trunk import DefocusTrunk
from foveal.models.options import share_out
from foveal.nn import DefocusAttention, DefocusMamba, DefocusRetention
from foveal.nn.causal import CausalMixer, require_positive


def _mamba_stack(make_mixer: Callable[[], CausalMixer], /, *, depth: int = 24) -> list[Block]:
    require_positive(depth=depth)
    return [Block(make_mixer()) for _ in range(depth)]


def _transformer_stack(
    make_mixer: Callable[[], CausalMixer],
    /,
    *,
    depth: int = 12,
    mlp_ratio: float = 4.0,
    init_values: float | None = None,
) -> list[Block]:
    require_positive(depth=depth, mlp_ratio=mlp_ratio)
    return [Block(make_mixer(), mlp_ratio, init_values) for _ in range(depth)]


FAMILIES: dict[str, tuple[Any, Any]] = {
    "defocus_mamba": (DefocusMamba, _mamba_stack),
    "defocus_vit": (DefocusAttention, _transformer_stack),
    "defocus_retnet": (DefocusRetention, _transformer_stack),
}


def build_defocus(spec: Mapping[str, Any]) -> DefocusClassifier:
    (mixer, stack), given = FAMILIES[spec["trunk"]], dict(spec["options"])
    if "stride" in given:  # Patches never overlap, so the two are one.
        given["patch_size"] = given.pop("stride")
    for key in given.keys() & {"num_heads", "mlp_ratio", "init_values"} if mixer is DefocusMamba else ():
        raise ConfigError(f"{key} is for the ViT and RetNet, since Mamba has no heads and no MLP. Leave it out.")
    given.setdefault("img_size", spec["image_size"])
    parts = Patches, mixer, stack, Dropping, DefocusTrunk, DefocusClassifier
    shares = share_out(spec["name"], given, *parts, hidden=("dim", "device", "dtype"))
    for_patches, for_mixer, for_stack, for_dropping, for_trunk, for_heads = shares
    tokenizer = Patches(**for_patches)
    blocks = stack(lambda: mixer(for_patches["embed_dim"], **for_mixer), **for_stack)
    options = {key: value for share in shares for key, value in share.items()}
    spec = {**spec, "options": options, "num_classes": checked(spec["num_classes"], int, "num_classes")}
    trunk = DefocusTrunk(blocks, Dropping(**for_dropping), tokenizer.grid(*sides(for_heads["img_size"])), **for_trunk)
    return DefocusClassifier(tokenizer, trunk, spec, **for_heads)
