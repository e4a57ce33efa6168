"""Models by name."""

from collections.abc import Callable
from typing import Any, Literal

from torch import nn

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError
from foveal.models.build import can_be_dense, create_classifier
from foveal.models.catalogue import MODELS, SMALL, Entry
from foveal.models.defocus.build import FAMILIES
from foveal.models.detector.build import create_detector
from foveal.models.detector.catalogue import DETECTORS
from foveal.models.items.build import create_item_model
from foveal.models.items.catalogue import ITEM_MODELS
from foveal.models.options import takes
from foveal.models.pretrained.adapted import add_prompts
from foveal.models.pretrained.hub import DEFAULT_BACKBONE
from foveal.models.retreever import QUERY_MODELS, create_query_model
from foveal.models.segmenter import build_segmenter
from foveal.models.trunks import TRUNKS
from foveal.registry import ADAPTERS

_REGISTERED: dict[str, object] = {}  # Users' trunks, by the names of their classes.


def list_models() -> list[str]:
    """The names that `create_model` and `train` accept."""
    return [*ADAPTERS, *MODELS, *ITEM_MODELS, *QUERY_MODELS, *DETECTORS]


def register_trunk(name: str, trunk: Callable[..., nn.Module], **defaults: Any) -> None:
    """Make a trunk of your own available as the model `name`.

    `trunk(embed_dim=..., **options)` must give a module that maps `foveal.types.Tokens` to `foveal.types.Encoding`.
    `defaults` are its options, or the tokenizer's. Register it again before you load a model that was saved with it.
    """
    if not checked(name, str, "name"):
        raise ConfigError("name is empty. Give the trunk one.")
    if isinstance(trunk, nn.Module) or not callable(trunk) or not takes(trunk, "embed_dim"):
        raise ConfigError("trunk must be a class or a function with the parameter embed_dim, not a module once built.")
    # A notebook's cell may run again.
    again = name in _REGISTERED and name in MODELS and _REGISTERED[name] == getattr(trunk, "__qualname__", trunk)
    if name.lower() in map(str.lower, list_models()) and not again:
        raise ConfigError(f"There is already a model named {name!r}. Choose another name.")
    TRUNKS[name], _REGISTERED[name] = trunk, getattr(trunk, "__qualname__", trunk)
    MODELS[name] = Entry(name, {**SMALL, **defaults}, family=True)


def find_model(name: str) -> Entry:
    """Also accepts the spellings in the authors' list of weights: conv_ti for ti_cnv, and _ft384 at the end."""
    wanted = checked(name, str, "name").lower().replace("bixt_conv_ti_", "bixt_ti_cnv_")
    for known, entry in MODELS.items():
        if wanted == known.lower():
            return entry
        if wanted == f"{known.lower()}_ft384" and not entry.family and entry.trunk not in FAMILIES:
            return entry._replace(image_size=384)
    if wanted in ITEM_MODELS:
        raise ConfigError(f"{name} reads {' or '.join(ITEM_MODELS[wanted].kinds)}, not images. Use --model bixt.")
    if wanted in (*ADAPTERS, *QUERY_MODELS, *DETECTORS):
        raise ConfigError(f"{name} has no image trunk of its own, which this needs. Use a model such as bixt.")
    raise ConfigError(
        f"{unknown_name('model', name, list_models(), listed=False)} `foveal models` lists them all. A pretrained ViT "
        "goes in --backbone."
    )


def item_entry(name: str, kind: str) -> Entry:
    """The model of this name, if it can read clouds, series or text."""
    if named := ITEM_MODELS.get(name.lower()):
        if kind in named.kinds:
            return named.entry
        raise ConfigError(f"{name} reads {' or '.join(named.kinds)}, not {kind}. Use --model bixt.")
    if name.lower() in (*ADAPTERS, *QUERY_MODELS, *DETECTORS):
        own = "a table" if name.lower() in QUERY_MODELS else "images"
        raise ConfigError(f"{name} is a model of {own}, not of {kind}. Use --model bixt.")
    return find_model(name)


def create_model(
    name: str,
    *,
    num_classes: int | None = None,
    pretrained: bool = False,
    kind: Literal["images", "clouds", "series", "text"] | None = None,
    task: Literal["classify", "segment"] = "classify",
    **options: Any,
) -> Any:
    """Build an untrained model, of 1,000 classes by default, or a model that answers queries, or a detector.

    `kind` is what it reads: images, unless the name says otherwise. With the `task` segment it labels each pixel,
    point or time point. `options` replace those of the named model; docs/api.md lists them.
    """
    checked(kind, Literal["images", "clouds", "series", "text"] | None, "kind")
    checked(task, Literal["classify", "segment"], "task")
    known = checked(name, str, "name").lower()
    if checked(pretrained, bool, "pretrained") and known not in (*ADAPTERS, *DETECTORS):  # Their backbones are.
        raise ConfigError("No weights come with foveal. Download the authors', and use foveal.import_checkpoint.")
    classes, named = 1000 if num_classes is None else num_classes, ITEM_MODELS.get(known)
    if (reads := kind or (named.kinds[0] if named else "images")) != "images":
        entry = item_entry(name, reads)
        return create_item_model(
            name, entry, kind=reads, task=task, num_classes=classes, own=bool(named), options=options
        )
    if task == "segment":
        own: dict[str, Any] = {
            key: options.pop(key) for key in ("head", "head_width", "detail", "residual") if key in options
        }
        tower = create_model(name, num_classes=0, **dense_options(name) | options)
        return build_segmenter(tower, {"num_classes": classes, **own})
    if known in QUERY_MODELS:
        if num_classes is not None and options.setdefault("out_dim", num_classes) != num_classes:
            raise ConfigError(f"num_classes is another name for the out_dim of {name}. Give only one.")
        return create_query_model(known, options)
    if known in DETECTORS:
        if num_classes is not None:
            raise ConfigError(f"{name} finds whatever its example shows, so it has no classes. Leave out num_classes.")
        return create_detector(known, **options)
    if known in ADAPTERS:
        return add_prompts(options.pop("backbone", DEFAULT_BACKBONE), known, num_classes=classes, **options)
    entry = find_model(name)
    return create_classifier(name, entry, entry.num_classes if num_classes is None else num_classes, options)


def dense_options(name: str) -> dict[str, Any]:
    """What the model of this name needs for its last layer to update the tokens."""
    if name.lower() in ADAPTERS:
        return {}
    trunk = find_model(name).trunk
    if trunk == "perceiver":
        raise ConfigError(f"{name} never updates its tokens, so it cannot label each pixel. Use --model bixt.")
    return {"dense": True} if can_be_dense(trunk) else {}
