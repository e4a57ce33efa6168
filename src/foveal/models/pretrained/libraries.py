"""Models of transformers and timm, built from files that we have read ourselves.

Given a folder, those libraries do what its settings say: import code from it, fetch a kernel or another model from the
hub, or in some releases unpickle freely. So for a model they get only the tensors, and the settings that describe it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from foveal.errors import ModelError
from foveal.models.pretrained.hub import Repository
from foveal.nn.options import check_sizes

# Of a transformers config. Keys that start with an underscore or end in _implementation go too.
_DIRECTIONS = "auto_map", "model_type", "transformers_weights", "tokenizer_class", "use_kernels", "return_dict"
_SIZES = {"hidden_size": "embed_dim", "num_hidden_layers": "depth", "intermediate_size": "hidden_dim"}
_SIZES |= {"vocab_size": "vocab_size", "max_position_embeddings": "length", "image_size": "image_size"}
# Of timm's pretrained_cfg. The others say where weights are, and how to read them.
_DESCRIPTIVE = {"input_size", "fixed_input_size", "mean", "std", "interpolation", "crop_pct", "crop_mode"}
_DESCRIPTIVE |= {"num_classes", "first_conv", "classifier", "label_offset"}


def transformers_model(source: Repository, config: dict[str, Any]) -> Any:
    """In float32, without any head."""
    import transformers  # Slow to import.

    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"The {source} has the type {kind}, which transformers lacks, and foveal runs no code that comes with a "
            f"model. Give {source.role.flag} one such as {source.role.example}."
        )
    made_of_others = transformers.CONFIG_MAPPING[kind].sub_configs or kind.startswith("timm")
    if made_of_others or config.get("quantization_config"):
        raise ModelError(
            f"The {source} is quantised, or wraps other models. Give {source.role.flag} a plain one such as "
            f"{source.role.example}."
        )
    kept = {key: x for key, x in config.items() if key not in _DIRECTIONS and not key.startswith("_")}
    kept = {key: x for key, x in kept.items() if not key.endswith("_implementation")}
    weights = source.weights()
    with source.loading(), _quiet(transformers.logging):
        settings = transformers.CONFIG_MAPPING[kind](**kept)
        check_sizes({ours: getattr(settings, theirs, None) for theirs, ours in _SIZES.items()})
        make: Any = transformers.MODEL_MAPPING[type(settings)]
        model, found = make.from_pretrained(
            None, config=settings, state_dict=weights, dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(key for key in found["missing_keys"] if "pooler" not in key and "mask_token" not in key):
        raise ModelError(
            f"The weights of {source.name} lack {len(missing)} tensors, such as {missing[0]}. Download it again."
        )
    return model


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


def timm_model(source: Repository, config: dict[str, Any], **options: Any) -> Any:
    """With the preprocessing that `config` states. `options` are for the model's constructor."""
    import timm

    with source.loading():
        name, stated = config["architecture"], config.get("pretrained_cfg", config)  # Older files are flat.
        if ":" in name or not timm.is_model(name):
            raise ModelError(f"The {source} is a {name}, which this timm lacks. Upgrade timm, or use another model.")
        cfg = {key: stated[key] for key in _DESCRIPTIVE if key in stated}
        cfg |= {"num_classes": config["num_classes"]} if "num_classes" in config else {}
        factory = inspect.signature(timm.create_model).parameters
        arguments: Any = {key: x for key, x in (config.get("model_args") or {}).items() if key not in factory}
        check_sizes(cfg | arguments, may_be_zero=["num_classes"])
        cfg["state_dict"], arguments = source.weights(), arguments | options
        try:  # Swin is otherwise tied to one size, and most other models lack the option.
            loose: Any = {"strict_img_size": False} if options.get("features_only") else {}
            model = timm.create_model(name, pretrained=True, pretrained_cfg=cfg, **(arguments | loose))
        except TypeError:
            model = timm.create_model(name, pretrained=True, pretrained_cfg=cfg, **arguments)
    for part in model.modules():
        for kept in (getattr(part, "pretrained_cfg", {}), getattr(part, "default_cfg", {})):
            kept.pop("state_dict", None)
    return model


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
