"""From a text encoder's tokens to one vector, as the files of sentence-transformers say."""

import posixpath
import re
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn

from foveal.config import checked, from_dict
from foveal.errors import ModelError
from foveal.models.pretrained.hub import Repository

MOST_TOKENS = 256
# Each mode with the end of its older key, in the order in which those are joined.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
Activation = Literal["Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid"]


@dataclass(frozen=True)
class Step:
    """After the pooling: a dense layer, whose weights lie in the folder `dense`, or else a scaling to unit length."""

    dense: str | None = None
    activation: Activation = "Identity"

    def __post_init__(self) -> None:
        if self.dense is not None:
            _subfolder(self.dense)


@dataclass(frozen=True)
class Pipeline:
    """A model folder records it, so a text is always read as it was in training."""

    pooling: str = "mean"  # Several modes are joined by +.
    steps: tuple[Any, ...] = ()
    max_length: int = MOST_TOKENS
    lower_case: bool = False
    prompt: str = ""

    def __post_init__(self) -> None:
        if not set(self.pooling.split("+")) <= _MODES.keys() or not 0 < self.max_length <= MOST_TOKENS:
            raise ValueError(f"its pooling must be of {', '.join(_MODES)}, over 1 to {MOST_TOKENS} tokens")
        object.__setattr__(self, "steps", tuple(checked(step, Step, "steps") for step in self.steps))


def pipeline_of(files: Repository) -> Pipeline:
    """Without those files, the mean of the tokens."""
    listed = files.settings("modules.json", list)
    with files.loading("modules.json"):
        modules = [(_kind(module["type"]), _subfolder(module["path"])) for module in listed]
    modules = modules or [("Transformer", ""), ("Pooling", "1_Pooling")]
    kinds = [kind for kind, _ in modules]
    if (
        modules[0] != ("Transformer", "")
        or kinds[1:2] != ["Pooling"]
        or set(kinds[2:]) - {"Dense", "Normalize", "Dropout"}
    ):
        raise _unsupported(files, f"the modules {', '.join(kinds)}")
    pooling = files.settings(file := posixpath.join(modules[1][1], "config.json"))
    if listed and not pooling:
        raise ModelError(f"The {files} lacks its {file}. Download all its files.")
    reading = files.settings("sentence_bert_config.json") if listed else {}
    general = files.settings("config_sentence_transformers.json") if listed else {}
    with files.loading("its settings for sentence-transformers"):
        older = [mode for mode, key in _MODES.items() if pooling.get(f"pooling_mode_{key}")]
        modes = pooling.get("pooling_mode") or older or "mean"
        prompt = general["prompts"][name] if (name := general.get("default_prompt_name")) else ""
        if prompt and not pooling.get("include_prompt", True):
            raise _unsupported(files, "a prompt that it leaves out of the pooling")
        steps = [_dense(files, path) if kind == "Dense" else Step() for kind, path in modules[2:] if kind != "Dropout"]
        # Newer releases keep the length with the tokenizer.
        length = reading.get("max_seq_length") or files.settings("tokenizer_config.json").get("model_max_length")
        stated = {
            "pooling": modes if isinstance(modes, str) else "+".join(modes),
            "steps": steps,
            "max_length": min(MOST_TOKENS, length or MOST_TOKENS),
            "lower_case": bool(reading.get("do_lower_case")),
            "prompt": prompt,
        }
        return from_dict(Pipeline, stated)


def _kind(name: str) -> str:
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _subfolder(path: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]*)?", path):
        raise ValueError(f"{path} is no folder of the model's own")
    return path


def _dense(files: Repository, path: str) -> Step:
    config = files.settings(file := posixpath.join(path, "config.json"))
    if not config:
        raise ModelError(f"The {files} lacks its {file}. Download all its files.")
    targets = {config.get(f"module_{end}_name") or "sentence_embedding" for end in ("input", "output")}
    activation = config.get("activation_function", "torch.nn.Tanh")
    if config.get("use_residual") or targets != {"sentence_embedding"} or not activation.startswith("torch."):
        raise _unsupported(files, f"a dense layer of another kind in {path}")
    if set(files.weights(path)) != {"linear.weight", *["linear.bias"] * bool(config.get("bias", True))}:
        raise ModelError(f"The weights in {path} of the {files} do not fit its config.json. Download it again.")
    return from_dict(Step, {"dense": path, "activation": activation.rpartition(".")[2]})


def _unsupported(files: Repository, what: str) -> ModelError:
    return ModelError(
        f"The {files} has {what}, and foveal runs only a Transformer, its pooling, and then Dense and Normalize "
        f"modules. Give {files.role.flag} one such as {files.role.example}."
    )


class SentenceHead(nn.Module):
    """Gives unit vectors of `width` numbers."""

    def __init__(self, files: Repository, pipeline: Pipeline, width: int) -> None:
        super().__init__()
        self.modes, self.steps = pipeline.pooling.split("+"), nn.Sequential()
        self.width = width * len(self.modes)
        for step in pipeline.steps:
            if step.dense is None:
                self.steps.append(_Normalize())
                continue
            weights = {key.removeprefix("linear."): x for key, x in files.weights(step.dense).items()}
            with files.loading(step.dense):
                layer = nn.Linear(self.width, len(weights["weight"]), bias="bias" in weights)
                layer.load_state_dict(weights)
            self.steps.extend(nn.Sequential(layer, getattr(nn, step.activation)()))
            self.width = layer.out_features

    def forward(self, tokens: Float[Tensor, "n l d"], mask: Int[Tensor, "n l"]) -> Float[Tensor, "n width"]:
        return F.normalize(self.steps(torch.cat([_pooled(tokens, mask, mode) for mode in self.modes], 1)))


class _Normalize(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x)


def _pooled(tokens: Float[Tensor, "n l d"], mask: Int[Tensor, "n l"], mode: str) -> Float[Tensor, "n d"]:
    """The padding may be on either side."""
    real = mask[..., None].to(tokens.dtype)
    if mode == "max":
        return tokens.where(real > 0, -torch.inf).amax(1)
    places, count = real.cumsum(1) * real, real.sum(1, keepdim=True).clamp(min=1)
    weights = {
        "cls": lambda: places == 1,
        "lasttoken": lambda: places == count,
        "mean": lambda: real / count,
        "mean_sqrt_len_tokens": lambda: real / count.sqrt(),
        "weightedmean": lambda: places / (count * (count + 1) / 2),
    }[mode]()
    return (tokens * weights.to(tokens.dtype)).sum(1)
