"""A saved model that completes images, ready to use."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image

from foveal.data.galleries.gallery import Gallery, Picture
from foveal.data.holes import Holed, open_holed
from foveal.data.preprocess import to_image, to_pixels
from foveal.data.text import printable
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.runs.completing import saved
from foveal.runs.completing.data import load_pixels, read_gallery, set_apart
from foveal.runs.completing.results import scores_of
from foveal.runs.console import Console
from foveal.runs.evaluation import notes_on_use, read_record, split_asked
from foveal.runs.predictor import Inputs, expand, report_unreadable
from foveal.tasks.complete import complete


class CompletePredictor:
    """What `foveal.load` returns. `model` is ReTreever or one of its baselines, which takes tensors."""

    task = "complete"

    def __init__(self, path: Path, device: torch.device) -> None:
        found = saved.read(path)
        self.model, self._canvas, self._unseen, self._path = found.model.to(device), found.canvas, found.unseen, path

    def predict(
        self, inputs: Inputs, *, share: float | None = None, skip_unreadable: bool = False
    ) -> list[dict[str, Any]]:
        """Fill an image's transparent pixels, or complete one that has none from a random `share` of its pixels.

        Each result has `input`, the completed Pillow `image`, and at the model's size `given`, true for the pixels that
        were read, and each pixel's deviation `std`, from 0 to 255. `rmse` is that of the pixels left out by `share`.
        """
        return list(self._predictions(inputs, share, skip_unreadable, Console()))

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """The log-likelihood of a pixel: by default on the test split, or else on images it was not trained on."""
        asked, console, record = split_asked(split), Console(quiet), read_record(self._path)
        gallery = read_gallery(data, skip_unreadable, console)
        name, pictures = self._chosen(gallery, asked, record)
        seen, unseen = set_apart(pictures, self._unseen)
        if not seen:  # Then there is nothing to tell them apart from.
            seen, unseen = unseen, []
        used, trained = [picture.digest for picture in seen], set(record["train"])
        for note in gallery.notes + notes_on_use(used, record, "image"):
            console.say(f"Note: {note}")
        own, apart = (load_pixels(x, self._canvas, what, console) for x, what in ((seen, name), (unseen, "unseen")))
        scores = scores_of(self.model, self._canvas, own, apart, console)
        return {
            "split": name,
            "skipped": gallery.skipped,
            "seen_in_training": sum(x in trained for x in used),
            **scores,
        }

    def explain(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            f"{self._path} completes images, and has no layers to draw. `foveal predict` draws what it was given, "
            "its completion and its deviation."
        )

    def _chosen(self, gallery: Gallery, asked: str | None, record: dict[str, Any]) -> tuple[str, list[Picture]]:
        name = asked or next((split for split in ("test", "val") if split in gallery.splits), "")
        everything, trained, held_out = gallery.pictures, set(record["train"]), set(record["val"])
        if name in gallery.splits or name == "all":
            return name, gallery.splits.get(name, everything)
        seen, unseen = set_apart(everything, self._unseen)
        if name == "val" and (held := [picture for picture in seen if picture.digest in held_out]):
            return name, held + unseen
        if name:
            raise DatasetError(
                f"{printable(gallery.source)} has no {name} split. Choose from: {', '.join(gallery.splits)}, all."
            )
        new = [picture for picture in seen if picture.digest not in trained]
        if not new or len(new) == len(seen):
            return "all", everything
        return "val" if all(picture.digest in held_out for picture in new) else "unseen", new + unseen

    def _predictions(
        self, inputs: Inputs, share: float | None, skip_unreadable: bool, console: Console
    ) -> Iterator[dict[str, Any]]:
        if share is not None and not 0 < share < 1:
            raise ConfigError(f"share must be above 0 and below 1; got {share}.")
        sources, failures = expand(inputs), []
        for name, source in sources:
            try:
                yield {"input": name, **self._completed(name, open_holed(source), share)}
            except DatasetError as error:
                failures.append(str(error))
        report_unreadable(failures, len(sources), skip_unreadable, console)

    def _completed(self, name: object, holed: Holed, share: float | None) -> dict[str, Any]:
        canvas, (image, visible) = self._canvas, holed
        small, given = self._shrunk(holed)
        places = known = given.flatten().nonzero()[:, 0]
        if not len(places):
            raise DatasetError(
                f"Too little of {name} is visible at {canvas.height} × {canvas.width}. Erase less of it."
            )
        if share is not None or visible is None:
            count = canvas.pixels if share is None else max(1, round(share * len(places)))
            known = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:count]]
        mean, std = complete(self.model, canvas, small, known)
        read = torch.zeros(canvas.area, dtype=torch.bool).index_fill(0, known, True).view_as(given)
        errors, filled = (mean - small)[:, given & ~read] / 255, to_image(mean)
        if visible is not None and share is None:
            filled = Image.composite(
                image, filled.resize(image.size, Image.Resampling.BICUBIC).convert(image.mode), visible
            )
        rmse = round(float(errors.square().mean().sqrt()), 6) if errors.numel() else None
        return {"image": filled, "given": read.numpy(), "std": std.mean(0).numpy(), "rmse": rmse}

    def _shrunk(self, holed: Holed) -> tuple[torch.Tensor, torch.Tensor]:
        """The pixels at the model's size, and which of them are mostly visible."""
        frame = self._canvas.frame
        if holed.visible is None:
            return frame.load(holed.image), torch.ones(frame.height, frame.width, dtype=torch.bool)
        layers = holed.image.convert("L" if frame.channels == 1 else "RGB")
        layers.putalpha(holed.visible)  # Pillow weighs colours by it, so nothing under a hole leaks out.
        small = layers.resize((frame.width, frame.height), Image.Resampling.BILINEAR)
        return to_pixels(small)[:-1], torch.from_numpy(np.array(small.getchannel("A")) >= 128)
