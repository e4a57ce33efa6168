"""A saved model of images and texts, ready to use."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveal.data.captions import clean, read_captions
from foveal.data.image_set import ImageSet
from foveal.data.labelled import Sample
from foveal.data.shards import is_shards
from foveal.data.shards.streams import Fetcher
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.checkpoints import load_weights
from foveal.models.matcher import Matcher
from foveal.models.pretrained.backbones import Source
from foveal.models.pretrained.text import TextEncoder
from foveal.runs import files, folder
from foveal.runs.console import Console
from foveal.runs.evaluation import Selection, select
from foveal.runs.matching.train import by_image, encoded, images_of
from foveal.runs.predictor import ImagePredictor, Inputs, ranked, require_top_k
from foveal.runs.streaming.evaluation import select_shards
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
        with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
            model = Matcher(self._tower, **self._config["matcher"])
            saved = {key: self._config["text_encoder"][key] for key in ("name", "fingerprint", "pooling")}
        load_weights(model, files.read_tensors(path / folder.WEIGHTS), path / folder.WEIGHTS)
        self.model = model.to(device).eval()
        if text_encoder is None and os.path.isabs(saved["name"]) and not os.path.isdir(saved["name"]):
            raise ModelError(
                f"{path}'s text encoder was in {saved['name']}, which is gone. Give --text-encoder its folder."
            )
        self._encoder = TextEncoder(text_encoder or saved["name"], device, saved)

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

    def search(
        self, texts: str | Iterable[str], inputs: Inputs, *, top_k: int | None = None, skip_unreadable: bool = False
    ) -> list[dict[str, Any]]:
        """Rank the images for each text in turn. A result has `input`, the text as `label`, `score` and `rank`."""
        return list(self._found(inputs, top_k, skip_unreadable, Console(), texts))

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Recall at 1, 5 and 10 both ways: by default on the test split, or else on images it was not trained on."""
        console = Console(quiet)
        if is_shards(data):
            with closing(Fetcher()) as fetcher:
                chosen = select_shards(data, self._path, None, fetcher, split, skip_unreadable, console)
                captions = by_image(chosen.samples)
                return self._scores([Sample(path, "") for path in captions], captions.values(), chosen, console)
        pairs = read_captions(data)
        chosen = select(images_of(pairs), self._path, [""], split, skip_unreadable, console)
        own = pairs.splits.get(chosen.split) or chain(*pairs.splits.values())
        captions, samples = by_image(own), {}
        merged: dict[str, list[str]] = defaultdict(list)
        for digest, sample in sorted(zip(chosen.digests, chosen.samples, strict=True)):  # Copies are one image.
            samples[digest] = sample
            merged[digest] += captions[sample.path]
        return self._scores(list(samples.values()), merged.values(), chosen, console)

    def _scores(
        self, samples: list[Sample], captions: Iterable[list[str]], chosen: Selection, console: Console
    ) -> dict[str, Any]:
        images, texts = ImageSet(samples, [""], self._preprocessing), encoded(captions, self._encoder, console)
        scores = score(*embed(self.model, self._counted(images, console), texts), texts.pairs)
        return {"split": chosen.split, "skipped": chosen.skipped, "seen_in_training": chosen.seen_in_training, **scores}

    def _predictions(
        self, inputs: Inputs, top_k: int | None, skip_unreadable: bool, console: Console, texts: str | Iterable[str]
    ) -> Iterator[dict[str, Any]]:
        texts = _cleaned(texts)
        for names, similarity in self._similarities(inputs, texts, top_k, skip_unreadable, console):
            yield from ranked(names, similarity, texts, top_k or len(texts))

    def _found(
        self, inputs: Inputs, top_k: int | None, skip_unreadable: bool, console: Console, texts: str | Iterable[str]
    ) -> Iterator[dict[str, Any]]:
        texts, failure = _cleaned(texts), None
        parts: list[tuple[list[Any], Tensor]] = []
        try:
            parts.extend(self._similarities(inputs, texts, top_k, skip_unreadable, console))
        except DatasetError as error:  # The readable images are still ranked.
            failure = error
        names = [name for some, _ in parts for name in some]
        for text, column in zip(texts, torch.cat([part for _, part in parts]).T if parts else (), strict=False):
            for rank, index in enumerate(column.argsort(descending=True, stable=True)[:top_k].tolist(), 1):
                yield {"input": names[index], "label": text, "score": round(float(column[index]), 6), "rank": rank}
        if failure:
            raise failure

    def _similarities(
        self, inputs: Inputs, texts: list[str], top_k: int | None, skip_unreadable: bool, console: Console
    ) -> Iterator[tuple[list[Any], Tensor]]:
        require_top_k(1 if top_k is None else top_k)
        like = self.model.head.text_mean
        with torch.inference_mode():
            embedded = self.model.embed_texts(self._encoder(texts).to(like))
        for names, batch in self._batches(inputs, skip_unreadable, console):
            with torch.inference_mode():
                similarity = (self.model.embed_images(batch.to(like)) @ embedded.T).cpu()
            yield names, similarity


def _cleaned(texts: str | Iterable[str]) -> list[str]:
    given = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
    if not given or not all(isinstance(text, str) and clean(text) for text in given):
        raise ConfigError(
            "Give one or more texts, and none empty: --text or --texts to rank them for each image (texts= in Python), "
            "or --query to rank the images (search in Python)."
        )
    return list(dict.fromkeys(map(clean, given)))
