"""Models of transformers and timm, built from files that we have read ourselves.

Given a folder, those libraries do what its settings say: import code from it, fetch a kernel or another model from the
hub, or in some releases unpickle freely. So for a model they get only the tensors, and the settings that describe it.
"""

import inspect
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.errors import ModelError
from foveal.models.pretrained.hub import Repository
from foveal.nn.options import check_sizes

# Of a transformers config. Keys that start with an underscore or end in _implementation go too.
_DIRECTIONS = "auto_map", "model_type", "transformers_weights", "tokenizer_class", "use_kernels", "return_dict"
_SIZES = {"hidden_size": "embed_dim", "num_hidden_layers": "depth", "intermediate_size": "hidden_dim"}
_SIZES |= {"vocab_size": "vocab_size", "max_position_embeddings": "length", "image_size": "image_size"}
# Of timm's pretrained_cfg. The others say where weights are, and how to read them.
DESCRIPTIVE = {"input_size", "fixed_input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode"}
DESCRIPTIVE |= {"num_classes", "first_conv", "classifier", "label_offset"}
# What a checkpoint may hold beside the encoder: a task's head, a decoder, the other tower, and constants.
_SPARE = re.compile(
    r"(cls|(\w+_)?(classifier|head|predictions|projection|projector)|head_dist|fc|AuxLogits|score|qa_outputs|vocab_\w+|pooler"
    r"|(\w+_)?decoder(_\w+)?|fpn\w*|text(_model)?|logit_(scale|bias))(\.|$)"
    r"|(.*\.)?(mask_token|position_ids|token_type_ids|relative_position_index|num_batches_tracked)$"
)
_UNMAPPED = "siglip2_vision_model"  # Older releases have its classes, but do not list them.
_OF_TIMM_HEADS = "attn_pool.", "conv_head.", "fc_norm.", "head."


def require_fit(source: Repository, missing: Collection[str], unused: Collection[str]) -> None:
    """A model with a random part, or without a part that it was trained with, would give other features."""
    if missing:
        raise ModelError(
            f"The weights of {source.name} lack {len(missing)} tensors, such as {min(missing)}. Download it again."
        )
    if unused:
        raise ModelError(
            f"The weights of {source.name} have {len(unused)} tensors that the model in its config.json has no place "
            f"for, such as {min(unused)}. Download it again, or correct its config.json."
        )


def transformers_model(source: Repository, config: dict[str, Any], *, strict: bool = True) -> Any:
    """In float32, without any head. Weights that are left over are refused if `strict`."""
    import transformers  # Slow to import.

    settings, weights = _transformers_config(source, config), source.weights()
    with source.loading(), _quiet(transformers.logging):
        reporting = {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, found = transformers_class(settings).from_pretrained(
            None, config=settings, state_dict=weights, dtype=torch.float32, **reporting
        )
    if misfits := [key if isinstance(key, str) else key[0] for key in found["mismatched_keys"]]:
        raise ModelError(
            f"The weights of {source.name} have other shapes than its config.json says, such as {min(misfits)}. "
            "Download it again."
        )
    left = {key.removeprefix(f"{model.base_model_prefix}.") for key in found["unexpected_keys"]}
    if any(key.startswith("lm_head.") for key in left):  # BEiT's pre-training has a norm before that head.
        left -= {"layernorm.weight", "layernorm.bias"}
    missing = [key for key in found["missing_keys"] if not re.search("pooler|mask_token|num_batches_tracked", key)]
    require_fit(source, missing, [key for key in left if strict and not _SPARE.match(key)])
    if any("pooler.dense" in key for key in found["missing_keys"]):
        model.pooler = None
    return model


def blank_transformers_model(source: Repository, config: dict[str, Any]) -> Any:
    settings = _transformers_config(source, config)
    with source.loading():
        return transformers_class(settings)(settings).float()


def transformers_class(settings: Any) -> Any:
    import transformers

    if settings.model_type == _UNMAPPED:
        return transformers.Siglip2VisionModel
    return transformers.MODEL_MAPPING[type(settings)]


def _transformers_config(source: Repository, config: dict[str, Any]) -> Any:
    import transformers

    kind = config.get("model_type")
    if kind == _UNMAPPED:
        make: Any = transformers.Siglip2VisionConfig
    elif isinstance(kind, str) and kind in transformers.CONFIG_MAPPING:
        make = transformers.CONFIG_MAPPING[kind]
    else:
        raise ModelError(
            f"The {source} has the type {kind}, which transformers lacks, and foveal runs no code that comes with a "
            f"model. Give {source.role.flag} one such as {source.role.example}."
        )
    made_of_others = make.sub_configs or kind.startswith("timm")
    if made_of_others or config.get("quantization_config"):
        raise ModelError(
            f"The {source} is quantised, or wraps other models. Give {source.role.flag} a plain one such as "
            f"{source.role.example}."
        )
    kept = {key: x for key, x in config.items() if key not in _DIRECTIONS and not key.startswith("_")}
    kept = {key: x for key, x in kept.items() if not key.endswith("_implementation")}
    with source.loading(), _quiet(transformers.logging):
        settings = make(**kept)
        check_sizes({ours: getattr(settings, theirs, None) for theirs, ours in _SIZES.items()})
        check_sizes({"depth": sum(getattr(settings, "depths", [1]))})
    return settings


def transformers_tokenizer(source: Repository, folder: Path, config: Any) -> Any:
    """`config` is the model's. A chat template is only ever read as text."""
    import transformers

    with source.loading(), _quiet(transformers.logging):
        # transformers would call from_pretrained on whichever of its names stands here.
        if name := source.settings("tokenizer_config.json", offline=True).get("tokenizer_class"):
            kinds = [getattr(transformers, spelling, None) for spelling in (name, name.removesuffix("Fast"))]
            base = transformers.PreTrainedTokenizerBase
            if not any(kinds) or not all(isinstance(x, type) and issubclass(x, base) for x in kinds if x):
                raise ModelError(
                    f"The {source} has the tokenizer {name}, which is not one of transformers'. Give "
                    f"{source.role.flag} one such as {source.role.example}."
                )
        return transformers.AutoTokenizer.from_pretrained(
            folder, config=config, trust_remote_code=False, local_files_only=True
        )


def timm_config(source: Repository, config: Mapping[str, Any]) -> dict[str, Any]:
    """What `config` says of the model and its preprocessing, and nothing else. An alias overrules it, as in timm."""
    import timm

    with source.loading():
        name, stated = config["architecture"], config.get("pretrained_cfg", config)  # Older files are flat.
        if source.alias:
            name, stated = source.alias.partition(".")[0], timm.get_pretrained_cfg(source.alias).to_dict()  # type: ignore[union-attr]
        if ":" in name or not timm.is_model(name):
            raise ModelError(f"The {source} is a {name}, which this timm lacks. Upgrade timm, or use another model.")
        cfg = {key: stated[key] for key in DESCRIPTIVE if key in stated}
        cfg |= {"num_classes": config["num_classes"]} if "num_classes" in config else {}
        factory = inspect.signature(timm.create_model).parameters
        arguments = {key: x for key, x in (config.get("model_args") or {}).items() if key not in factory}
        check_sizes(cfg | arguments, may_be_zero=["num_classes"])
    return {"architecture": name, "pretrained_cfg": cfg, "model_args": arguments}


def timm_model(source: Repository, config: Mapping[str, Any], *, strict: bool = True, **options: Any) -> Any:
    """`options` are for the model's constructor. Unless `strict`, the weights are checked only as timm checks them."""
    config, weights = timm_config(source, config), source.weights()
    with source.loading():
        try:
            model = _create(config, dict(weights), options)
        except RuntimeError:  # If it is for the weights' names, our message is the shorter.
            _check_names(source, _create(config, None, {}), weights, optional=())
            raise
        if strict:  # A model of feature maps has renamed its parts, and does without the head.
            whole = _create(config, None, {}) if options else model
            _check_names(source, whole, weights, optional=_OF_TIMM_HEADS if options else ())
    for part in model.modules():
        for kept in (getattr(part, "pretrained_cfg", {}), getattr(part, "default_cfg", {})):
            kept.pop("state_dict", None)
    return model


def blank_timm_model(source: Repository, config: Mapping[str, Any]) -> Any:
    config = timm_config(source, config)
    with source.loading():
        return _create(config, None, {})


def timm_classifiers(model: Any) -> list[str]:
    """The names of the layers that follow the pooled feature."""
    found = model.get_classifier()
    layers = list(found) if isinstance(found, tuple | list) else [found]
    layers = [x.fc if hasattr(x, "fc") and hasattr(x, "global_pool") else x for x in layers]  # Some give a whole head.
    return [name for name, module in model.named_modules() if any(module is layer for layer in layers)]


def _create(config: Mapping[str, Any], weights: dict[str, Tensor] | None, options: Mapping[str, Any]) -> Any:
    import timm

    def create(**more: Any) -> Any:
        cfg, arguments = config["pretrained_cfg"] | {"state_dict": weights}, config["model_args"] | options | more
        return timm.create_model(config["architecture"], pretrained=bool(weights), pretrained_cfg=cfg, **arguments)

    try:  # ViTs and Swin are otherwise tied to one size, and most other models lack the option.
        return create(**{"strict_img_size": False} if options else {"dynamic_img_size": True})
    except (AssertionError, TypeError):
        return create()


def _check_names(source: Repository, model: Any, weights: dict[str, Tensor], optional: tuple[str, ...]) -> None:
    """timm loads leniently whenever it changes the head, and after a model's own filter has renamed the weights."""
    own, stored = set(model.state_dict()), set(weights)
    names = vars(sys.modules[type(model).__module__])
    if own != stored and (rename := names.get("checkpoint_filter_fn", names.get("_filter_fn"))):
        takes_model = len(inspect.signature(rename).parameters) > 1
        stored = set(rename(dict(weights), *[model] * takes_model))
    heads = (*(f"{name}." for name in timm_classifiers(model)), *optional)
    missing = [key for key in own - stored if not key.startswith(heads) and not key.endswith("num_batches_tracked")]
    named = model.pretrained_cfg.get("classifier") or ()
    # The models that pool SigLIP's tokens by their mean share its weights.
    heads += (*(f"{name}." for name in ([named] if isinstance(named, str) else named)), "attn_pool.")
    constants = {name for name, _ in model.named_buffers()}
    left = [key for key in stored - own - constants if not key.startswith(heads) and not _SPARE.match(key)]
    require_fit(source, missing, left)


@contextmanager
def _quiet(logging: Any) -> Iterator[None]:
    """transformers reports the heads that it leaves out, which we have no use for."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
