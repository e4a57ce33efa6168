"""What every predictor shares.

Predictors import what only `evaluate` or `explain` needs when that is called, since it takes seconds to load.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from foveal.config import checked
from foveal.engine.evaluation import Evaluation
from foveal.errors import ConfigError, ModelError
from foveal.models.base import evaluating

Numbers = TypeVar("Numbers", Tensor, np.ndarray)
Method = TypeVar("Method", bound=Callable[..., Any])


def evaluates(method: Method) -> Method:
    """For a predictor's method that runs the model, which a user may have put in training mode."""

    @wraps(method)
    def in_evaluation_mode(self: "Predictor", *args: Any, **kwargs: Any) -> Any:
        with evaluating(self.model):
            return method(self, *args, **kwargs)

    return in_evaluation_mode  # type: ignore[return-value]


class Predictor:
    """What `foveal.load` returns.

    Attributes:
        model: The torch module, in evaluation mode. The predictor uses it so even if it is put in training mode.
        task: classify, segment, match, detect, regress, complete, or query for a bare model of tensors.
        kind: What it reads: images, clouds, series, text, table or tensors.
        classes: The names of the model's classes, if it has any.
    """

    model: Any
    task: str
    kind = "images"

    def __init__(self, path: Path, model: Any, classes: Sequence[str] = ()) -> None:
        self._path, self.model, self.classes = path, model, list(classes)

    def __repr__(self) -> str:
        return f"<foveal predictor for {self.task!r}, from {self._path}>"

    @evaluates
    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Score data whose answers are known: by default its test split, or else what the model was not trained on."""
        evaluation = Evaluation(self._path, split, skip_unreadable=skip_unreadable, quiet=quiet)
        return self._result(evaluation, self._scores(path_of(data), evaluation))

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        raise NotImplementedError

    def _result(self, evaluation: Evaluation, scores: Mapping[str, Any]) -> dict[str, Any]:
        self._finite(np.array([score for score in scores.values() if isinstance(score, float)]))
        return evaluation.result(scores)

    def _finite(self, answers: Numbers) -> Numbers:
        """The best of some NaNs would pass for an answer."""
        if (answers != answers).any():
            raise ModelError(
                f"The model in {self._path} answers with NaN. Either an input lies far outside the range of its "
                "training data, or its config.json or weights were changed: restore them from a copy."
            )
        return answers

    def _ranked(self, names: Sequence[Any], scores: Tensor, labels: list[str], top_k: int) -> Iterator[dict[str, Any]]:
        best = self._finite(scores).topk(min(top_k, len(labels)))
        for name, values, indices in zip(names, best.values.tolist(), best.indices.tolist(), strict=True):
            top = [{"label": labels[i], "score": round(value, 6)} for i, value in zip(indices, values, strict=True)]
            yield {"input": name, **top[0], **({"top": top} if top_k > 1 else {})}


def path_of(data: Any) -> str:
    if not isinstance(data, str | os.PathLike):
        raise ConfigError(f"data must be the path of a folder or a file, not a {type(data).__name__}.")
    return os.fspath(data)


def from_one(value: Any, name: str) -> int:
    if (number := checked(value, int, name)) < 1:
        raise ConfigError(f"{name} must be at least 1; got {value}.")
    return int(number)
