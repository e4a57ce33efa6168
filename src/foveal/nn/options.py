"""The range of each numeric option of the layers and the models. An option's name has one meaning in all of them."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import cache, wraps
from typing import Any, TypeVar, get_type_hints

import torch

from foveal.config import checked, unknown_name
from foveal.errors import ConfigError

Init = TypeVar("Init", bound=Callable[..., None])

MAX_WEIGHTS = 4 * 10**9  # The papers' largest model has 458 million.
MAX_LAYERS = 1024
MAX_BRANCHING = 2**24

_BY_LIMIT = [
    (1, "nms norm_eps eps"),
    (16, "octaves conv_depth bias_depth"),
    (64, "mlp_ratio axes trees"),
    (256, "patch_size conv_kernel"),
    (1024, "num_heads state_size neighbours edges num_prefix"),
    (MAX_LAYERS, "depth self_depth"),
    (4096, "num_prompts dt_rank bias_dim head_width out_channels"),
    (8192, "image_size example_size img_size tile grid memory_dim"),
    (2**14, "dim embed_dim token_dim attn_dim key_dim value_dim text_width filters"),
    (2**16, "inner_dim hidden_dim num_latents num_queries extra_queries stride group_size queries"),
    (10**6, "num_classes out_dim in_chans context_dim query_dim features vocab_size rope_scale delta_scale latent_std"),
    (MAX_BRANCHING, "branching length trained_patches"),
]
_LIMITS = {name: limit for limit, names in _BY_LIMIT for name in names.split()}
_MAY_BE_ZERO = {"self_depth", "edges", "num_prefix", "num_prompts", "extra_queries", "features"}
_MAY_BE_ZERO |= {"latent_std", "trained_patches"}
_DROP_RATES = {"drop_rate", "drop_path_rate", "latent_drop_path_rate", "drop_path_start"}
_DROP_RATES |= {"attn_drop", "proj_drop", "prompt_dropout"}
_TABLES = "num_classes", "out_dim", "context_dim", "query_dim", "vocab_size", "num_latents", "num_queries"


def check_sizes(options: Mapping[str, Any], may_be_zero: Collection[str] = ()) -> None:
    """Refuse what is out of range before anything is allocated. Other names, and other types, are ignored."""
    for name, value in options.items():
        for number in _numbers(value):
            if name in _DROP_RATES and not 0 <= number < 1:
                raise ConfigError(f"{name} must be at least 0 and below 1; got {value}.")
            zero = name in _MAY_BE_ZERO or name in may_be_zero
            if name in _LIMITS and not (0 < number <= _LIMITS[name] or (zero and number == 0)):
                lower = "0 or more" if zero else "above 0"
                raise ConfigError(f"{name} must be {lower} and at most {_LIMITS[name]:,}; got {value}.")

    def size(name: str) -> float:
        return math.prod(_numbers(options.get(name)) or [0])

    width, layers = size("embed_dim") or size("dim"), max(1, size("depth")) * (1 + size("self_depth"))
    if layers > MAX_LAYERS:
        raise ConfigError(f"depth and self_depth make {layers:,} layers, and {MAX_LAYERS:,} are allowed. Lower one.")
    # Each part of a model is mostly linear layers between its width and some other size. This sum errs on the low side.
    inner = 4 * width + 2 * (size("mlp_ratio") * width + size("hidden_dim") + size("inner_dim"))
    side = size("patch_size") or size("stride") * (options.get("tokenizer") == "patch")
    ends = sum(map(size, (*_TABLES, "length", "grid"))) + size("in_chans") * max(1, side) ** 2
    if options.get("pos_embed") and side:
        ends += max(_numbers(options.get("img_size")) or [0]) ** 2 / side**2
    weights = width * (layers * inner + ends) + 9 * size("in_chans") * size("filters")
    if weights > MAX_WEIGHTS:
        raise ConfigError(
            f"These sizes make over {weights / 1e9:,.0f} billion weights, and {MAX_WEIGHTS // 10**9} billion are "
            f"allowed. Lower the largest of: {', '.join(f'{key} {options[key]}' for key in _LIMITS if size(key) > 64)}."
        )


def _numbers(value: Any) -> list[float]:
    return [x for x in (value if isinstance(value, tuple | list) else [value]) if type(x) in (int, float)]


def checked_size(value: Any, name: str) -> int:
    check_sizes({name: (size := checked(value, int, name))})
    return size


def checks_options(init: Init) -> Init:
    """Decorates a public constructor to check each argument against its annotated type and its range."""
    signature, hints = inspect.signature(init), cache(lambda: get_type_hints(init))

    @wraps(init)
    def checking(self: Any, *args: Any, **kwargs: Any) -> None:
        for key in kwargs.keys() - signature.parameters.keys():
            raise ConfigError(unknown_name(f"option of {type(self).__name__}", key, list(signature.parameters)[1:]))
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        options = {key: checked(value, hints()[key], key) for key, value in given}
        check_sizes(options)
        _check_placement(options.get("device"), options.get("dtype"))
        init(self, **options)

    return checking  # type: ignore[return-value]


def _check_placement(device: Any, dtype: Any) -> None:
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype must be a floating-point type such as torch.float32; got {dtype!r}.")
    try:
        torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError):
        raise ConfigError(f'device must be one such as "cpu" or "cuda:0"; got {device!r}.') from None
