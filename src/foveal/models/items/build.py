"""A model of clouds, series or texts, by its name or from its description. Its options are those of its parts."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from foveal.config import checked
from foveal.errors import ConfigError
from foveal.models.catalogue import Entry
from foveal.models.defocus.build import FAMILIES, build_trunk, trunk_parts
from foveal.models.items.catalogue import FAMILY_OPTIONS
from foveal.models.items.grouping import GroupedTrunk
from foveal.models.items.heads import PooledHead, TokenHead, TreeHead
from foveal.models.items.model import ItemModel
from foveal.models.items.tokenizers import CloudTokenizer, SeriesTokenizer, TextTokenizer
from foveal.models.options import checked_classes, merged, split_options, takes
from foveal.models.trunks import trunk_named

_TOKENIZERS: dict[str, Any] = {"clouds": CloudTokenizer, "series": SeriesTokenizer, "text": TextTokenizer}
_OF_IMAGES = "tokenizer", "stride", "patch_size", "pos_embed", "head"
_BUILT_IN = "bixt", "bixt_causal", "sequential", "perceiver", "transformer", *FAMILIES
_SET_HERE = "dim", "device", "dtype", "tile", "pos_embed", "dense"


def create_item_model(
    name: str, entry: Entry, *, kind: str, task: str, num_classes: int, own: bool, options: dict[str, Any]
) -> ItemModel:
    """`own` says that `entry` was made for this kind of input.

    An entry for images gives the sizes of its trunk alone.
    """
    if (kind, task) not in FAMILY_OPTIONS:
        raise ConfigError("A text takes one label as a whole, so its task is classify.")
    preset = {key: x for key, x in entry.options.items() if (own and not entry.family) or key not in _OF_IMAGES}
    spec = {"name": name, "trunk": entry.trunk, "kind": kind, "task": task, "num_classes": num_classes}
    if task == "segment":
        preset["stride"] = 1
        preset["head"] = "tree" if kind == "series" and entry.trunk != "bixt_causal" else "linear"
    if entry.family and entry.trunk in _BUILT_IN:
        preset |= FAMILY_OPTIONS[kind, task]
        if entry.trunk == "perceiver":  # Its tokens stay as they came.
            preset |= {"grouping": "none", "pool": "summary"}
    parts = _parts({**spec, "options": preset | options})
    preset = {key: x for key, x in preset.items() if key in ("embed_dim", "head") or any(takes(p, key) for p in parts)}
    return build_item_model({**spec, "options": preset | options})


def _parts(spec: Mapping[str, Any]) -> list[Callable[..., Any]]:
    """The tokenizer, the head, the grouping if there can be one, and what makes the trunk."""
    name, kind, family = spec["name"], spec["kind"], spec["trunk"]
    if kind == "clouds" and family in (*FAMILIES, "bixt_causal"):
        raise ConfigError(f"{name} reads in one direction, and a cloud's points have no order. Use --model bixt.")
    head: Any = PooledHead
    if spec["task"] == "segment":
        if family == "perceiver":
            raise ConfigError(f"{name} never updates its tokens, so it cannot label each one. Use --model bixt.")
        heads = {"linear": TokenHead, **({"tree": TreeHead} if kind == "series" and family != "bixt_causal" else {})}
        if (head := heads.get(str(spec["options"].get("head")))) is None:
            raise ConfigError(
                f"The head of {name} on {kind} must be {' or '.join(heads)}; got {spec['options']['head']}."
            )
    trunk = trunk_parts(family) if family in FAMILIES else [trunk_named(family)]
    return [_TOKENIZERS[kind], head, *[GroupedTrunk] * (kind == "clouds"), *trunk]


def build_item_model(spec: Mapping[str, Any]) -> ItemModel:
    parts, given, per_element = _parts(spec), dict(spec["options"]), spec["task"] == "segment"
    dim = checked(given.pop("embed_dim"), int, "embed_dim")
    kept = {"embed_dim": dim, **({"head": given.pop("head")} if per_element else {})}
    per_part = split_options(spec["name"], given, *parts, hidden=(*_SET_HERE, "embed_dim"))
    options = kept | merged(per_part)
    count = checked_classes(spec["num_classes"], options)
    if per_element and options.get("stride", 1) != 1:
        raise ConfigError("A label for each time point needs a token for each. Leave out stride.")
    if options.get("pair") and spec["kind"] != "text":
        raise ConfigError("pair is for texts. Leave it out.")

    if spec["kind"] == "clouds":
        tokenizer = CloudTokenizer(dim, **per_part[0])
    else:
        tokenizer = parts[0](dim, spec["trunk"] == "bixt_causal", **per_part[0])
    trunk: nn.Module
    if spec["trunk"] in FAMILIES:
        trunk = build_trunk(spec["trunk"], dim, (1, 1), per_part[2:])
    else:
        dense = {"dense": per_element or options.get("pool") != "summary"} if takes(parts[-1], "dense") else {}
        trunk = parts[-1](embed_dim=dim, **per_part[-1], **dense)
    if options.get("grouping", "none") != "none":
        trunk = GroupedTrunk(trunk, per_element, **per_part[2])  # type: ignore[arg-type]
    return ItemModel(
        tokenizer, trunk, parts[1](dim, count, **per_part[1]), {**spec, "num_classes": count, "options": options}
    )
