"""A saved detector, ready to use."""

import os
import shlex
import subprocess
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import torch

from foveal.config import Detect, checked, from_dict
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import Predictor, evaluates, path_of
from foveal.errors import ModelError
from foveal.runs.finding.saved import read_detector
from foveal.storage import files, folder
from foveal.tasks.detect.tiles import check_tile
from foveal.text import printable

_NAMED_INPUTS = 3


class DetectPredictor(Predictor):
    """What `foveal.load` returns. Give it to `foveal.find` as `model`. `classes` are those that it was trained on."""

    task = "detect"

    def __init__(self, path: Path, device: torch.device, backbone: Any = None, image_size: Any = None) -> None:
        sized = {} if image_size is None else {"image_size": checked(image_size, int, "A detector's image_size")}
        model, config = read_detector(path, backbone, **sized)
        with files.reading(path / folder.CONFIG):
            training = checked(config.get("training", {}), dict[str, Any], "training")
            self._settings = from_dict(Detect, training.get("detect", {}), "training.detect.")
            check_tile(self._settings.tile)
        super().__init__(path, model.to(device), model.classes)
        self._backbone = backbone

    @evaluates
    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        unseen: str | Iterable[str] | None = None,
        draws: int | None = None,
        absent: int | None = None,
        tile: int | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """AP50, by default on the test split, or else on the images that the model was not trained on.

        A class is unseen if the model was not trained on it, or if `unseen` names it. The other options replace the
        run's `detect` settings.
        """
        from foveal.runs.finding.evaluation import scores_of

        changes = {key: x for key, x in {"draws": draws, "absent": absent, "tile": tile}.items() if x is not None}
        settings = from_dict(Detect, asdict(self._settings) | changes)
        check_tile(settings.tile)
        names = filter(None, map(str.strip, unseen.split(","))) if isinstance(unseen, str) else unseen or ()
        names = checked(list(names) if isinstance(names, Iterable) else names, tuple[str, ...], "unseen")
        evaluation = Evaluation(self._path, split, skip_unreadable=skip_unreadable, quiet=quiet)
        return self._result(evaluation, scores_of(self.model, settings, path_of(data), names, evaluation))

    def predict(self, inputs: Any = (), **_: Any) -> NoReturn:
        """A detector needs an example, so this raises an error that gives the `find` command for these inputs."""
        raise ModelError(
            f"{self._path} finds things from an example of them. Run\n  {self._command(inputs)}\n"
            "where EXAMPLE is a picture of the thing, or FILE:X1,Y1,X2,Y2 for a box in one. In Python: "
            "foveal.find(foveal.Example(image, box), images, predictor)."
        )

    def explain(self, image: Any = (), **_: Any) -> NoReturn:
        raise ModelError(
            f"{self._path} is a detector, and has no maps of attention. To see what it finds, run\n"
            f"  {self._command(image)} --draw drawn"
        )

    def _command(self, inputs: Any) -> str:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        paths = [x for x in given if isinstance(x, str | os.PathLike)]
        words = ["foveal", "find", *(paths if 0 < len(paths) <= _NAMED_INPUTS else ["IMAGES"])]
        words += ["--example", "EXAMPLE", "--model", self._path]
        words += ["--backbone", self._backbone] * isinstance(self._backbone, str | os.PathLike)
        return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([printable(os.fspath(x)) for x in words])
