"""A saved segmenter of images, ready to use."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from foveal.console import Console
from foveal.data.io.images.decoding import decode_file, open_image
from foveal.data.layouts.masks import encode_mask, has_masks, read_masked_images
from foveal.data.modalities.images.preprocess import ImageSource, to_pixels
from foveal.engine.evaluation import Evaluation
from foveal.engine.predictor import evaluates
from foveal.errors import ConfigError, DatasetError
from foveal.runs.images.predictor import ImagePredictor
from foveal.runs.images.sources import Inputs, Named, Unreadable, expand
from foveal.runs.segmenting.saved import segmenter_on
from foveal.storage.restoring import SavedFolder
from foveal.tasks.pixels import coarse_logits, mask_of
from foveal.tasks.segment import shares_of
from foveal.text import counted


class SegmentPredictor(ImagePredictor):
    """What `foveal.load` returns for images with masks. `classes` names the outputs of `model`."""

    task = "segment"

    @evaluates
    def predict(self, inputs: Inputs, *, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Segment files, folders, Pillow images or NumPy arrays.

        Each result has `input`, `mask` (indices into `classes`, at the size of the upright original) and `shares`,
        the share of the pixels that each class has, largest first.
        """
        return [result for _, result in self._predictions(inputs, skip_unreadable, Console())]

    def overlay(self, image: ImageSource, mask: np.ndarray) -> Image.Image:
        """The image tinted by a mask of it, above a legend."""
        from foveal.report.masks import overlay, with_legend

        picture, colours = open_image(image), self._legend.colours
        if (
            not isinstance(mask, np.ndarray)
            or mask.shape != picture.size[::-1]
            or mask.dtype.kind not in "iu"
            or not -1 <= mask.min() <= mask.max() < len(colours)
        ):
            raise ConfigError(f"mask must hold indices into classes, with the image's shape {picture.size[::-1]}.")
        present = [self.classes.index(name) for name in shares_of(mask, self.classes)]
        return with_legend(
            overlay(picture, mask, colours), [self.classes[i] for i in present], [colours[i] for i in present]
        )

    def _add_head(self, saved: SavedFolder) -> None:
        self.model, self._legend = segmenter_on(self._tower, saved)
        self.classes = list(self._legend.classes)

    def _scores(self, data: str, evaluation: Evaluation) -> Mapping[str, Any]:
        from foveal.runs.segmenting.evaluation import scores_of

        return scores_of(self.model, self._legend, self._preprocessing, data, evaluation)

    def _predictions(
        self, inputs: Inputs, skip_unreadable: bool, console: Console
    ) -> Iterator[tuple[ImageSource, dict[str, Any]]]:
        frame, unreadable = self._preprocessing, Unreadable(skip_unreadable, console)
        for name, source, (image, size) in unreadable.each(_without_masks(inputs, console), self._opened):
            coarse = coarse_logits(self.model, frame.normalise(to_pixels(frame.resize(image))[None]))[0]
            mask = mask_of(self.model, self._finite(coarse), frame, size)
            yield source, {"input": name, "mask": mask, "shares": shares_of(mask, self.classes)}
        unreadable.report()

    def _opened(self, _: Any, source: ImageSource) -> tuple[Image.Image, Sequence[int]]:
        """In the model's colours, with the original's size: a large JPEG is decoded small."""
        frame = self._preprocessing
        if not isinstance(source, str | os.PathLike):
            return (image := frame.open(source)), image.size[::-1]
        decoded = decode_file(source, at_least=(frame.height, frame.width))
        return frame.open(decoded.image), (decoded.height, decoded.width)

    def _encoded(self, mask: np.ndarray) -> bytes:
        return encode_mask(mask, self._legend)


def _without_masks(inputs: Inputs, console: Console) -> Iterable[Named]:
    """A data set's folder holds its masks as images too."""
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    masks = set()
    for path in (Path(x).expanduser() for x in given if isinstance(x, str | os.PathLike)):
        with suppress(DatasetError):
            if path.is_dir() and has_masks(path):
                masks |= {pair.mask for pairs in read_masked_images(path).splits.values() for pair in pairs}
    if masks:
        console.say(f"Note: Left out {counted(len(masks), 'mask')} among the images.")
    return (pair for pair in expand(inputs) if not (isinstance(pair[1], Path) and pair[1] in masks))
