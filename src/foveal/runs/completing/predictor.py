"""A saved model that completes images, ready to use."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image

from foveal.config import checked
from foveal.console import Console
from foveal.data.io.holes import Holed, open_holed
from foveal.data.modalities.images.preprocess import to_image, to_pixels
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import Predictor, evaluates
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.runs.completing import saved
from foveal.runs.images.sources import Inputs, Unreadable, expand
from foveal.tasks.complete import complete


class CompletePredictor(Predictor):
    """What `foveal.load` returns. `model` is ReTreever or one of its baselines, which takes tensors."""

    task = "complete"

    def __init__(self, path: Path, device: torch.device) -> None:
        found = saved.read(path)
        super().__init__(path, found.model.to(device))
        self._canvas, self._unseen = found.canvas, found.unseen

    @evaluates
    def predict(
        self, inputs: Inputs, *, share: float | None = None, skip_unreadable: bool = False
    ) -> list[dict[str, Any]]:
        """Fill an image's transparent pixels, or complete one that has none from a random `share` of its pixels.

        Each result has `input`, the completed Pillow `image`, and at the model's size `given`, true for the pixels that
        were read, and each pixel's deviation `std`, from 0 to 255. `rmse` is that of the pixels left out by `share`.
        """
        return list(self._predictions(inputs, share, skip_unreadable, Console()))

    def explain(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            f"{self._path} completes images, and has no layers to draw. `foveal predict` draws what it was given, "
            "its completion and its deviation."
        )

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        from foveal.runs.completing.data import load_pixels, read_gallery, set_apart
        from foveal.runs.completing.results import scores_of

        console = evaluation.console
        gallery = read_gallery(data, evaluation.skip_unreadable, console)
        evaluation.skipped = gallery.skipped
        evaluation.note(*gallery.notes)
        names = evaluation.choose_split(gallery.splits, gallery.source)
        parts = {name: set_apart(gallery.splits[name], self._unseen) for name in names}
        # With no seen classes, there is nothing to tell the others apart from.
        if not any(own for own, _ in parts.values()):
            parts = {name: (apart, []) for name, (_, apart) in parts.items()}
        splits = {name: own for name, (own, _) in parts.items()}
        seen = evaluation.choose(splits, lambda picture: picture.digest, gallery.source, "image")
        unseen = [picture for _, apart in parts.values() for picture in apart]
        own = load_pixels(seen, self._canvas, evaluation.split, console)
        return scores_of(self.model, self._canvas, own, load_pixels(unseen, self._canvas, "unseen", console), console)

    def _predictions(
        self, inputs: Inputs, share: float | None, skip_unreadable: bool, console: Console
    ) -> Iterator[dict[str, Any]]:
        share = checked(share, float | None, "share")
        if share is not None and not 0 < share < 1:
            raise ConfigError(f"share must be above 0 and below 1; got {share}.")
        unreadable = Unreadable(skip_unreadable, console)
        for name, _, result in unreadable.each(
            expand(inputs), lambda name, x: self._completed(name, open_holed(x), share)
        ):
            yield {"input": name, **result}
        unreadable.report()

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
        mean, std = map(self._finite, complete(self.model, canvas, small, known))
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
