"""A frozen, pretrained text encoder, by its hub name or folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from foveal.errors import ModelError
from foveal.models.pretrained.hub import Repository, Role
from foveal.models.pretrained.libraries import transformers_model, transformers_tokenizer
from foveal.models.pretrained.vit import digest
from foveal.models.weights import first_bytes

DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ROLE = Role("text encoder", "--text-encoder", DEFAULT_TEXT_ENCODER)
_POOLING = "1_Pooling/config.json"
_VOCABULARIES = "tokenizer.json", "vocab.txt", "vocab.json"  # Any one will do, the last with merges.txt.
_MOST_TOKENS, _BATCH = 256, 64


def pooled(tokens: Float[Tensor, "n l width"], mask: Tensor, pooling: str) -> Float[Tensor, "n width"]:
    return F.normalize(tokens[:, 0] if pooling == "cls" else (tokens * mask[..., None]).sum(1))


class TextEncoder:
    """`saved` is what `describe` gave when a model was trained. The weights must be those."""

    def __init__(
        self, source: str | os.PathLike[str], device: torch.device, saved: dict[str, Any] | None = None
    ) -> None:
        files = Repository.locate(source, _ROLE)
        self.name = files.name
        with torch.random.fork_rng(devices=[]):
            self._open(files, saved)
        self.fingerprint = digest({key: x for key, x in self.model.named_parameters() if "pooler" not in key})
        if saved and saved["fingerprint"] != self.fingerprint:
            raise ModelError(
                f"This model was trained with the text encoder {saved['name']}, whose fingerprint was "
                f"{saved['fingerprint']}, but {self.name} has other weights. Give --text-encoder the right one."
            )
        self.model.to(device)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "fingerprint": self.fingerprint, "pooling": self.pooling}

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], advance: Callable[[int], None] | None = None) -> Float[Tensor, "n width"]:
        """Unit vectors, on the CPU. A text is read up to its first 256 tokens."""
        features = torch.empty(len(texts), self.width)
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for start in range(0, len(texts), _BATCH):
            some = by_length[start : start + _BATCH]
            options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
            inputs = self.tokenizer([texts[index] for index in some], **options).to(self.model.device)
            tokens = self.model(**inputs).last_hidden_state
            features[some] = pooled(tokens, inputs["attention_mask"], self.pooling).cpu()
            if advance:
                advance(len(some))
        return features

    def _open(self, files: Repository, saved: dict[str, Any] | None) -> None:
        name, stated = files.name, files.config()
        if "vocab_size" not in stated:
            raise ModelError(f"{name} is not a text model. Give --text-encoder one such as {DEFAULT_TEXT_ENCODER}.")
        self.model = transformers_model(files, stated).eval().requires_grad_(False)
        self.tokenizer = transformers_tokenizer(files, _tokenizer_folder(files), self.model.config)
        config = self.model.config
        if getattr(config, "is_encoder_decoder", False) or self.tokenizer.pad_token is None:
            raise ModelError(
                f"{name} is not an encoder like BERT. Give --text-encoder one such as {DEFAULT_TEXT_ENCODER}."
            )
        first = files.settings(_POOLING, offline=True).get("pooling_mode_cls_token")
        self.pooling = saved["pooling"] if saved else "cls" if first else "mean"
        self.width = config.hidden_size
        self.max_length = min(_MOST_TOKENS, getattr(config, "max_position_embeddings", _MOST_TOKENS + 2) - 2)


def _tokenizer_folder(files: Repository) -> Path:
    """The settings are fetched first, so a vocabulary in the cache shows that nothing else is wanted."""
    settings = _POOLING, "tokenizer_config.json", "special_tokens_map.json"
    for file in (*settings, *_VOCABULARIES[:2], "merges.txt", _VOCABULARIES[2], None):
        for vocabulary in filter(None, (files.find(name, offline=True) for name in _VOCABULARIES)):
            first_bytes(vocabulary)
            return vocabulary.parent
        if file:
            files.find(file)
    # transformers would make an empty vocabulary.
    raise ModelError(f"The {files} has no tokenizer.json or vocab.txt. Download all its files.")
