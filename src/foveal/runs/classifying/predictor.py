"""A saved classifier of images, ready to use."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

from foveal.console import Console
from foveal.data.layouts.shards import is_shards
from foveal.data.modalities.images.image_set import ImageSet
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import evaluates, from_one
from foveal.errors import DatasetError, ModelError
from foveal.runs.images.predictor import ImagePredictor
from foveal.runs.images.sources import Inputs
from foveal.tasks.classify import judge, log_probabilities, score
from foveal.text import printable


class ClassifyPredictor(ImagePredictor):
    """What `foveal.load` returns for an image classifier. `classes` names the outputs of `model`."""

    task = "classify"

    @evaluates
    def predict(self, inputs: Inputs, *, top_k: int = 1, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Label files, folders, Pillow images or NumPy arrays.

        Each result has `input` (the path, or the place in `inputs`), `label` and `score`, which is the model's
        probability. With `top_k` above 1, `top` lists that many labels and scores.
        """
        return list(self._predictions(inputs, top_k, skip_unreadable, Console()))

    def _predictions(
        self, inputs: Inputs, top_k: int, skip_unreadable: bool, console: Console
    ) -> Iterator[dict[str, Any]]:
        """Results as they come."""
        self._require_head()
        top_k = from_one(top_k, "top_k")
        for names, batch in self._batches(inputs, skip_unreadable, console):
            yield from self._ranked(names, log_probabilities(self.model, batch).exp(), self.classes, top_k)

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        from foveal.data.layouts.captions.read import has_captions
        from foveal.data.layouts.labels.folders import read_labelled_images
        from foveal.data.layouts.shards.streams import Fetcher, shown
        from foveal.runs.images.evaluation import select
        from foveal.runs.streaming.evaluation import select_shards

        self._require_head()
        if is_shards(data):
            with closing(Fetcher()) as fetcher:
                samples = select_shards(data, self.classes, fetcher, evaluation).samples
                return self._judged(samples, shown(data), evaluation)
        try:
            return self._judged(select(read_labelled_images(data), evaluation).samples, data, evaluation)
        except DatasetError as error:
            if not has_captions(data):
                raise
            raise DatasetError(
                f"{printable(data)} holds captions, and {self._path} is a classifier. Give it labelled images."
            ) from error

    def _judged(self, samples: list[Any], source: str, evaluation: Evaluation) -> Mapping[str, Any]:
        labels = evaluation.labels(self.classes, (sample.label for sample in samples), source)
        images = ImageSet(samples, labels, self._preprocessing)
        return score(judge(self.model, self._counted(images, evaluation.console), images.targets), labels)

    def _require_head(self) -> None:
        if not self.classes or not self.model.global_pool:
            raise ModelError(
                f"{self._path} has no classifier head. Give it one with `foveal train DATA --init {self._path}`."
            )
