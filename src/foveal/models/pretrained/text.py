"""A frozen, pretrained text encoder, by its hub name or folder."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from foveal.config import from_dict
from foveal.errors import ModelError
from foveal.models.pretrained.fingerprints import digest
from foveal.models.pretrained.hub import Repository, Role, first_fitting
from foveal.models.pretrained.libraries import transformers_model, transformers_tokenizer
from foveal.models.pretrained.sentences import MOST_TOKENS, Pipeline, SentenceHead, pipeline_of
from foveal.models.weights import first_bytes

DEFAULT_TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_ROLE = Role("text encoder", "--text-encoder", DEFAULT_TEXT_ENCODER)
_VOCABULARIES = "tokenizer.json", "vocab.txt", "vocab.json"  # Any one will do, the last with merges.txt.
_BATCH = 64


def saved_pipeline(saved: Mapping[str, Any]) -> Pipeline:
    """Of what `TextEncoder.describe` gave. What a folder does not state played no part in its training."""
    return from_dict(Pipeline, {key: saved[key] for key in saved.keys() - {"name", "revision", "fingerprint"}})


class TextEncoder:
    """`saved` is what `describe` gave when a model was trained. The weights must be those."""

    def __init__(
        self, source: str | os.PathLike[str], device: torch.device, saved: Mapping[str, Any] | None = None
    ) -> None:
        files = Repository.locate(source, _ROLE)
        with torch.random.fork_rng(devices=[]):
            first_fitting(files.versions(saved.get("revision")) if saved else [files], lambda x: self._open(x, saved))
        self.model.to(device)
        self.head.to(device)

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "revision": self.revision, "fingerprint": self.fingerprint} | asdict(self.pipeline)

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], advance: Callable[[int], None] | None = None) -> Float[Tensor, "n width"]:
        """Unit vectors, on the CPU. A text is read up to its first `max_length` tokens."""
        features, texts = torch.empty(len(texts), self.width), [self.pipeline.prompt + text for text in texts]
        texts = [text.lower() for text in texts] if self.pipeline.lower_case else texts
        by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
        for start in range(0, len(texts), _BATCH):
            batch = by_length[start : start + _BATCH]
            options = {"padding": True, "truncation": True, "max_length": self.max_length, "return_tensors": "pt"}
            inputs = self.tokenizer([texts[index] for index in batch], **options).to(self.model.device)
            features[batch] = self.head(self.model(**inputs).last_hidden_state, inputs["attention_mask"]).cpu()
            if advance:
                advance(len(batch))
        return features

    def _open(self, files: Repository, saved: Mapping[str, Any] | None) -> None:
        self.name, self.revision, stated = files.name, files.revision, files.config()
        if "vocab_size" not in stated:
            raise ModelError(
                f"{self.name} is not a text model. Give --text-encoder one such as {DEFAULT_TEXT_ENCODER}."
            )
        self.model = transformers_model(files, stated, strict=not saved).eval().requires_grad_(False)
        self.tokenizer = transformers_tokenizer(files, _tokenizer_folder(files), self.model.config)
        config = self.model.config
        if getattr(config, "is_encoder_decoder", False) or self.tokenizer.pad_token is None:
            raise ModelError(
                f"{self.name} is not an encoder like BERT. Give --text-encoder one such as {DEFAULT_TEXT_ENCODER}."
            )
        self.pipeline = saved_pipeline(saved) if saved else pipeline_of(files)
        self.head = SentenceHead(files, self.pipeline, config.hidden_size).requires_grad_(False)
        self.width = self.head.width
        self.max_length = min(self.pipeline.max_length, getattr(config, "max_position_embeddings", MOST_TOKENS + 2) - 2)
        weights = {key: x for key, x in self.model.named_parameters() if "pooler" not in key}
        self.fingerprint = digest(weights | self.head.state_dict(prefix="head."))
        if saved and saved["fingerprint"] != self.fingerprint:
            raise ModelError(
                f"This model was trained with the text encoder {saved['name']}, whose fingerprint was "
                f"{saved['fingerprint']}, but {self.name} has other weights. Give --text-encoder the right one."
            )


def _tokenizer_folder(files: Repository) -> Path:
    """The settings are fetched first, so a vocabulary in the cache shows that nothing else is wanted."""
    settings = "tokenizer_config.json", "special_tokens_map.json"
    for file in (*settings, *_VOCABULARIES[:2], "merges.txt", _VOCABULARIES[2], None):
        for vocabulary in filter(None, (files.find(name, offline=True) for name in _VOCABULARIES)):
            first_bytes(vocabulary)
            return vocabulary.parent
        if file:
            files.find(file)
    # transformers would make an empty vocabulary.
    raise ModelError(f"The {files} has no tokenizer.json or vocab.txt. Download all its files.")
