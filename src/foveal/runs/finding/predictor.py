"""A saved detector, ready to use."""

import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from foveal.config import Detect, checked, from_dict
from foveal.data.text import printable
from foveal.data.tiles import check_tile
from foveal.errors import DatasetError, ModelError
from foveal.runs import files, folder
from foveal.runs.console import Console
from foveal.runs.evaluation import select
from foveal.runs.finding.cache import CellCache
from foveal.runs.finding.data import as_images, named, read_scenes
from foveal.runs.finding.results import asked_of, scored
from foveal.runs.finding.saved import read_detector
from foveal.runs.finding.sights import Sights


class DetectPredictor:
    """What `foveal.load` returns. Give it to `foveal.find` as `model`. `classes` are those that it was trained on."""

    task = "detect"

    def __init__(self, path: Path, device: torch.device, backbone: Any = None, image_size: Any = None) -> None:
        sized = {} if image_size is None else {"image_size": checked(image_size, int, "A detector's image_size")}
        model, config = read_detector(path, backbone, **sized)
        with files.reading(path / folder.CONFIG):
            self.settings = from_dict(Detect, config.get("training", {}).get("detect", {}))
        self.model, self.classes, self._path = model.to(device), model.classes, path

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
        changes = {key: x for key, x in {"draws": draws, "absent": absent, "tile": tile}.items() if x is not None}
        console, settings = Console(quiet), from_dict(Detect, asdict(self.settings) | changes)
        check_tile(settings.tile)
        source = read_scenes(data, skip_unreadable, settings.drop_hard)
        names = filter(None, map(str.strip, unseen.split(","))) if isinstance(unseen, str) else unseen or ()
        apart = named(names, source.classes, "--unseen")
        if known := sorted(set(apart) & set(self.classes)):
            raise DatasetError(f"{self._path} was trained on {', '.join(known)}. Leave that out of --unseen.")
        chosen = select(as_images(source), self._path, [""], split, skip_unreadable, console)
        paths = {sample.path for sample in chosen.samples}
        own = source.splits.get(chosen.split) or [scene for scenes in source.splits.values() for scene in scenes]
        scenes = list({scene.path: scene for scene in own if scene.path in paths}.values())
        others = [scene for scene in source.splits.get("train", ()) if scene.path not in paths]
        asked = asked_of(scenes, self.classes, settings, others if chosen.split != "test" else ())
        sights = Sights(self.model, settings.tile, CellCache(self.model.eye))
        scores = scored(self.model, sights, scenes, asked, self.classes, console)[0]
        if scores["ap50"] is None:
            raise DatasetError(
                f"No class is in two of these images of {printable(data)}, so none can be scored: its example must "
                "come from another image. Give more images."
            )
        skipped = chosen.skipped + source.skipped
        return {"split": chosen.split, "skipped": skipped, "seen_in_training": chosen.seen_in_training, **scores}

    def predict(self, *_: Any, **__: Any) -> None:
        raise ModelError(
            f"{self._path} finds things from an example. Use `foveal find IMAGE --example FILE --model {self._path}`, "
            "or foveal.find in Python."
        )

    explain = predict
