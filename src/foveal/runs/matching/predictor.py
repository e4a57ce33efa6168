"""A saved model of images and texts, ready to use."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.console import Console
from foveal.data.layouts.captions.read import clean
from foveal.data.modalities.images.image_set import ImageSet
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import evaluates, from_one
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.pretrained.backbones import Source
from foveal.models.pretrained.text import TextEncoder
from foveal.runs.images.predictor import ImagePredictor
from foveal.runs.images.sources import Inputs
from foveal.runs.matching.saved import encoder_in, matcher_on
from foveal.storage.restoring import SavedFolder, require_local
from foveal.tasks.match import embed, score


class MatchPredictor(ImagePredictor):
    """What `foveal.load` returns. `model.tower` is the image model. Scores are cosines, from -1 to 1."""

    task = "match"

    def __init__(
        self,
        path: Path,
        device: torch.device,
        backbone: Source | None = None,
        image_size: int | tuple[int, int] | None = None,
        text_encoder: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(path, device, backbone, image_size)
        saved = SavedFolder(path)
        known = encoder_in(saved)
        with saved.opening():
            if text_encoder is None:
                require_local(text_encoder := known["name"], "--text-encoder")
                if os.path.isabs(text_encoder) and not os.path.isdir(text_encoder):
                    raise ModelError(
                        f"Its text encoder was in {text_encoder}, which is gone. Give --text-encoder its folder."
                    )
            self._encoder = TextEncoder(text_encoder, device, known)
            if self._encoder.width != len(self.model.head.text_mean):
                raise ValueError("its text encoder does not match its model")

    @evaluates
    def predict(
        self,
        inputs: Inputs,
        *,
        texts: str | Iterable[str] = (),
        top_k: int | None = None,
        skip_unreadable: bool = False,
    ) -> list[dict[str, Any]]:
        """Rank `texts` for each image. `label` and `score` are the best one's; `top` has `top_k`, or all."""
        return list(self._predictions(inputs, top_k, skip_unreadable, Console(), texts))

    @evaluates
    def search(
        self, texts: str | Iterable[str], inputs: Inputs, *, top_k: int | None = None, skip_unreadable: bool = False
    ) -> list[dict[str, Any]]:
        """Rank the images for each text in turn. A result has `input`, the text as `label`, `score` and `rank`."""
        return list(self._found(inputs, top_k, skip_unreadable, Console(), texts))

    def _add_head(self, saved: SavedFolder) -> None:
        self.model = matcher_on(self._tower, saved)

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        from foveal.data.layouts.shards.streams import Fetcher
        from foveal.runs.matching.evaluation import select_pairs
        from foveal.runs.matching.train import encoded

        with closing(Fetcher()) as fetcher:
            pairs, console = select_pairs(data, fetcher, evaluation), evaluation.console
            images = ImageSet(list(pairs), [""], self._preprocessing)
            texts = encoded(pairs.values(), self._encoder, console)
            left, right = map(self._finite, embed(self.model, self._counted(images, console), texts))
            return score(left, right, texts.pairs)

    def _predictions(
        self, inputs: Inputs, top_k: int | None, skip_unreadable: bool, console: Console, texts: str | Iterable[str]
    ) -> Iterator[dict[str, Any]]:
        texts = _cleaned(texts)
        top_k = len(texts) if top_k is None else from_one(top_k, "top_k")
        for names, similarity in self._similarities(inputs, texts, skip_unreadable, console):
            yield from self._ranked(names, similarity, texts, top_k)

    def _found(
        self, inputs: Inputs, top_k: int | None, skip_unreadable: bool, console: Console, texts: str | Iterable[str]
    ) -> Iterator[dict[str, Any]]:
        texts, top_k, failure = _cleaned(texts), None if top_k is None else from_one(top_k, "top_k"), None
        names: list[Any] = []
        parts = [(torch.empty(0, len(texts)), torch.empty(0, len(texts), dtype=torch.long))]
        try:
            for some, similarity in self._similarities(inputs, texts, skip_unreadable, console):
                parts.append(
                    (similarity, torch.arange(len(names), len(names) + len(some))[:, None].expand_as(similarity))
                )
                names += some
                if top_k and sum(len(scores) for scores, _ in parts) > 2 * top_k:
                    parts = [_best(parts, top_k)]
        except DatasetError as error:  # The readable images are still ranked.
            failure = error
        for text, scores, places in zip(texts, *(x.T for x in _best(parts, top_k)), strict=True):
            for rank, (value, place) in enumerate(zip(scores.tolist(), places.tolist(), strict=True), 1):
                yield {"input": names[place], "label": text, "score": round(value, 6), "rank": rank}
        if failure:
            raise failure

    def _similarities(
        self, inputs: Inputs, texts: list[str], skip_unreadable: bool, console: Console
    ) -> Iterator[tuple[list[Any], Tensor]]:
        like = self.model.head.text_mean
        with torch.inference_mode():
            embedded = self.model.embed_texts(self._encoder(texts).to(like))
        for names, batch in self._batches(inputs, skip_unreadable, console):
            with torch.inference_mode():
                similarity = (self.model.embed_images(batch.to(like)) @ embedded.T).cpu()
            yield names, self._finite(similarity)


def _best(parts: list[tuple[Tensor, Tensor]], top_k: int | None) -> tuple[Tensor, Tensor]:
    """Of scores and their images' places, both (images, texts): each text's best first, and the earlier in a tie."""
    scores, places = (torch.cat(side) for side in zip(*parts, strict=True))
    order = scores.argsort(dim=0, descending=True, stable=True)[:top_k]
    return scores.gather(0, order), places.gather(0, order)


def _cleaned(texts: str | Iterable[str]) -> list[str]:
    given = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
    if not given or not all(isinstance(text, str) and clean(text) for text in given):
        raise ConfigError(
            "Give one or more texts, and none empty: --text or --texts to rank them for each image (texts= in Python), "
            "or --query to rank the images (search in Python)."
        )
    return list(dict.fromkeys(map(clean, given)))
