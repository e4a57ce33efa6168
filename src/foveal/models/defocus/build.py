"""A De-focus classifier from its description. Its options are those of its parts, the mixer included."""

from collections.abc import Callable, Mapping
from typing import Any

from foveal.errors import ConfigError
from foveal.models.classifier import sides
from foveal.models.defocus.blocks import Block
from foveal.models.defocus.classifier import DefocusClassifier
from foveal.models.defocus.dropping import DropSchedule
from foveal.models.defocus.patches import PatchTokenizer
from foveal.models.defocus.trunk import DefocusTrunk
from foveal.models.options import checked_classes, merged, split_options
from foveal.nn import DefocusAttention, DefocusMamba, DefocusRetention
from foveal.nn.causal import CausalMixer


def _mamba_stack(make_mixer: Callable[[], CausalMixer], /, *, depth: int = 24) -> list[Block]:
    return [Block(make_mixer()) for _ in range(depth)]


def _transformer_stack(
    make_mixer: Callable[[], CausalMixer],
    /,
    *,
    depth: int = 12,
    mlp_ratio: float = 4.0,
    init_values: float | None = None,
) -> list[Block]:
    return [Block(make_mixer(), mlp_ratio, init_values) for _ in range(depth)]


FAMILIES: dict[str, tuple[Any, Any]] = {
    "defocus_mamba": (DefocusMamba, _mamba_stack),
    "defocus_vit": (DefocusAttention, _transformer_stack),
    "defocus_retnet": (DefocusRetention, _transformer_stack),
}


def trunk_parts(family: str) -> list[Callable[..., Any]]:
    """The constructors that take the trunk's options."""
    return [*FAMILIES[family], DropSchedule, DefocusTrunk]


def build_trunk(family: str, dim: int, grid: tuple[int, int], per_part: list[dict[str, Any]]) -> DefocusTrunk:
    """`per_part` has the options for each of `trunk_parts`."""
    (mixer, stack), (for_mixer, for_stack, for_dropping, for_trunk) = FAMILIES[family], per_part
    blocks = stack(lambda: mixer(dim, **for_mixer), **for_stack)
    return DefocusTrunk(blocks, DropSchedule(**for_dropping), grid, **for_trunk)


def build_defocus(spec: Mapping[str, Any]) -> DefocusClassifier:
    family, given = spec["trunk"], dict(spec["options"])
    if "stride" in given and given.setdefault("patch_size", given["stride"]) != given.pop("stride"):
        raise ConfigError("A De-focus model's patches never overlap, so stride and patch_size are one. Give only one.")
    for key in given.keys() & {"num_heads", "mlp_ratio", "init_values"} if family == "defocus_mamba" else ():
        raise ConfigError(f"{key} is for the ViT and RetNet, since Mamba has no heads and no MLP. Leave it out.")
    given.setdefault("img_size", spec["image_size"])
    parts = PatchTokenizer, *trunk_parts(family), DefocusClassifier
    per_part = split_options(spec["name"], given, *parts, hidden=("dim", "device", "dtype"))
    classes = checked_classes(spec["num_classes"], merged(per_part), may_be_zero=True)
    for_patches, *for_trunk, for_heads = per_part
    tokenizer = PatchTokenizer(**for_patches)
    trunk = build_trunk(family, for_patches["embed_dim"], tokenizer.grid(*sides(for_heads["img_size"])), for_trunk)
    return DefocusClassifier(
        tokenizer, trunk, {**spec, "options": merged(per_part), "num_classes": classes}, **for_heads
    )
