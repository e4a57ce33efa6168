"""A saved model of any task, ready to use."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np

from foveal.console import Console
from foveal.data import cache
from foveal.data.evaluation import Evaluation
from foveal.data.io.encodings import following
from foveal.data.job import Job
from foveal.errors import ConfigError
from foveal.storage.record import read_record
from foveal.tasks.base import Task
from foveal.tasks.opening import open_task


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "auto",
    backbone: Any = None,
    image_size: int | tuple[int, int] | None = None,
    text_encoder: str | os.PathLike[str] | None = None,
    encoding: str | None = None,
    precision: str = "auto",
) -> Any:
    """Open a model folder, or one on the Hugging Face hub by its name, such as "owner/model", as a `Predictor`.

    `backbone` and `text_encoder` say where those are, if not where the folder names them. With `image_size`, images
    are read at that size in place of the trained one, and a De-focus model follows its transfer rule. `encoding` is
    that of every text file that the predictor is given. `precision` is as for `foveal.optimize`, where "auto" is the
    fastest that agreed with float32 on the model's validation inputs.
    """
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"foveal.load takes a model folder, a run or a name on the hub, not a {type(path).__name__}.")
    options = {"backbone": backbone, "image_size": image_size, "text_encoder": text_encoder}
    return Predictor(open_task(path, device, encoding=encoding, precision=precision, **options))


class Predictor:
    """What `foveal.load` returns. `predict`, `explain` and any other methods take the arguments of the task's own.

    Attributes:
        model: The torch module, in evaluation mode. The predictor uses it so even if it is put in training mode.
        task: The task's name.
        kind: The name of the modality that it reads.
        classes: The names of the model's classes, if it has any.
        precision: That in which it predicts. Calling `model` itself is always float32.
    """

    def __init__(self, task: Task) -> None:
        self._task, self.task, self.kind = task, task.name, task.modality.name
        self._path: Path = task.origin

    def __repr__(self) -> str:
        return f"<foveal predictor for {self.task!r}, from {self._path}>"

    @property
    def model(self) -> Any:
        return self._task.model

    @model.setter
    def model(self, model: Any) -> None:
        self._task.model = model

    @property
    def classes(self) -> list[str]:
        return self._task.classes

    @classes.setter
    def classes(self, names: list[str]) -> None:
        self._task.classes = names

    @property
    def precision(self) -> str:
        return self._task.packing.precision

    @property
    def predict(self) -> Callable[..., list[dict[str, Any]]]:
        return self._method("predict")

    @property
    def explain(self) -> Callable[..., Any]:
        return self._method("explain")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._task.methods:
            raise AttributeError(f"The predictor has no attribute {name!r}.")
        return self._method(name)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self._task.methods]

    def _method(self, name: str) -> Callable[..., Any]:
        @wraps(method := getattr(self._task, name))
        def call(*arguments: Any, **options: Any) -> Any:
            with self._task.running(), following(self._task.conventions):
                result = method(*arguments, **options)
                return list(result) if isinstance(result, Iterator) else result

        return call

    def evaluate(
        self, data: Any, *, split: str | None = None, skip_unreadable: bool = False, quiet: bool = False, **options: Any
    ) -> dict[str, Any]:
        """Score data whose answers are known: by default its test split, or else what the model was not trained on."""
        task = self._task
        with ExitStack() as resources, cache.opened(), task.running(), following(task.conventions):
            config = task.modality.reading({"skip_unreadable": skip_unreadable})
            record = read_record(self._path)
            job = Job(data, config, Console(quiet), resources=resources, legacy="version" not in record)
            evaluation = Evaluation(job, split, self._path, record, task.modality.recognise)
            scores = task.evaluate(evaluation, **options)
        task.finite(np.array([score for score in scores.values() if isinstance(score, float)]))
        return evaluation.result(scores)


def task_of(predictor: Predictor) -> Task:
    """For the command line and the exporters. It is no method, since a predictor's public names are all for users."""
    return predictor._task
