"""A saved segmenter of images, ready to use."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from foveal.config import from_dict
from foveal.data.images import decode_file, open_image
from foveal.data.mask_batches import MaskSet
from foveal.data.masks import Legend, MaskedImages, MaskFacts, encode_mask, has_masks, make_legend, read_masked_images
from foveal.data.preprocess import ImageSource, to_pixels
from foveal.data.text import counted, printable, some
from foveal.errors import ConfigError, DatasetError
from foveal.models.checkpoints import load_weights
from foveal.models.pretrained.backbones import Source
from foveal.models.segmenter import build_segmenter
from foveal.report.masks import overlay, with_legend
from foveal.runs import files, folder
from foveal.runs.console import Console
from foveal.runs.evaluation import select
from foveal.runs.predictor import ImagePredictor, Inputs, expand, report_unreadable
from foveal.runs.segmenting.data import check_masks, images_of, require_known
from foveal.tasks.pixels import coarse_logits, mask_of, tally
from foveal.tasks.segment import shares_of


class SegmentPredictor(ImagePredictor):
    """What `foveal.load` returns for images with masks. `classes` names the outputs of `model`."""

    task, kind = "segment", "images"

    def __init__(
        self, path: Path, device: torch.device, backbone: Source | None, image_size: int | tuple[int, int] | None
    ) -> None:
        super().__init__(path, device, backbone, image_size)
        with files.reading(path / folder.CONFIG), torch.random.fork_rng(devices=[]):
            self._legend = from_dict(Legend, self._config["legend"], "legend.")
            self.model = build_segmenter(self._tower, self._config["segmenter"]).eval()
            if {len(self._legend.classes), len(self._legend.values), len(self._legend.colours)} != {
                self.model.num_classes
            }:
                raise ValueError("its legend does not match its model")
        load_weights(self.model, files.read_tensors(path / folder.WEIGHTS), path / folder.WEIGHTS)
        self.classes, self.model.legend = list(self._legend.classes), self._config["legend"]

    def predict(self, inputs: Inputs, *, skip_unreadable: bool = False) -> list[dict[str, Any]]:
        """Segment files, folders, Pillow images or NumPy arrays.

        Each result has `input`, `mask` (indices into `classes`, at the size of the upright original) and `shares`,
        the share of the pixels that each class has, largest first.
        """
        return [result for _, result in self._predictions(inputs, skip_unreadable, Console())]

    def overlay(self, image: ImageSource, mask: np.ndarray) -> Image.Image:
        """The image tinted by a mask of it, above a legend."""
        picture, colours = open_image(image), self._legend.colours
        if (
            mask.shape != picture.size[::-1]
            or mask.dtype.kind not in "iu"
            or not -1 <= mask.min() <= mask.max() < len(colours)
        ):
            raise ConfigError(f"mask must hold indices into classes, with the image's shape {picture.size[::-1]}.")
        present = [self.classes.index(name) for name in shares_of(mask, self.classes)]
        return with_legend(
            overlay(picture, mask, colours), [self.classes[i] for i in present], [colours[i] for i in present]
        )

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        split: str | None = None,
        skip_unreadable: bool = False,
        quiet: bool = False,
    ) -> dict[str, Any]:
        """Score images with masks: by default their test split, or else those that the model was not trained on."""
        console, listed = Console(quiet), read_masked_images(Path(data).expanduser())
        chosen = select(images_of(listed), self._path, [""], split, skip_unreadable, console)
        wanted = {sample.path for sample in chosen.samples}
        pairs = [pair for pairs in listed.splits.values() for pair in pairs if pair.image in wanted]
        part = replace(listed, splits={"train": pairs}, notes=[])
        part, facts = check_masks(part, {path: chosen.facts[path] for path in wanted}, skip_unreadable, console)
        for note in part.notes:
            console.say(f"Note: {note}")
        _require_same_names(part, facts, self._legend)
        images = MaskSet(part.splits["train"], self._legend, self._preprocessing)
        require_known((pair.mask for pair in images.pairs), facts, self._legend)
        with console.counting("Scoring", len(images)) as advance:
            scores = tally(self.model, images, advance).scores()
        skipped = chosen.skipped + len(pairs) - len(images)
        return {"split": chosen.split, "skipped": skipped, "seen_in_training": chosen.seen_in_training, **scores}

    def _predictions(
        self, inputs: Inputs, skip_unreadable: bool, console: Console
    ) -> Iterator[tuple[ImageSource, dict[str, Any]]]:
        sources, frame, failures = _without_masks(inputs, console), self._preprocessing, []
        for name, source in sources:
            try:
                image, size = self._opened(source)
            except DatasetError as error:
                failures.append(str(error))
                continue
            coarse = coarse_logits(self.model, frame.normalise(to_pixels(frame.resize(image))[None]))[0]
            mask = mask_of(self.model, coarse, frame, size)
            yield source, {"input": name, "mask": mask, "shares": shares_of(mask, self.classes)}
        report_unreadable(failures, len(sources), skip_unreadable, console)

    def _opened(self, source: ImageSource) -> tuple[Image.Image, Sequence[int]]:
        """In the model's colours, with the original's size: a large JPEG is decoded small."""
        frame = self._preprocessing
        if not isinstance(source, str | os.PathLike):
            return (image := frame.open(source)), image.size[::-1]
        decoded = decode_file(source, at_least=(frame.height, frame.width))
        return frame.open(decoded.image), (decoded.height, decoded.width)

    def _encoded(self, mask: np.ndarray) -> bytes:
        return encode_mask(mask, self._legend)


def _without_masks(inputs: Inputs, console: Console) -> list[tuple[Any, ImageSource]]:
    """A data set's folder holds its masks as images too."""
    given = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
    masks = set()
    for path in (Path(x).expanduser() for x in given if isinstance(x, str | os.PathLike)):
        with suppress(DatasetError):
            if path.is_dir() and has_masks(path):
                masks |= {pair.mask for pairs in read_masked_images(path).splits.values() for pair in pairs}
    if masks:
        console.say(f"Note: Left out {counted(len(masks), 'mask')} among the images.")
    return [(name, source) for name, source in expand(inputs) if not (isinstance(source, Path) and source in masks)]


def _require_same_names(data: MaskedImages, facts: dict[Path, MaskFacts], legend: Legend) -> None:
    """Masks are read by the model's legend, so the data's own list must not give its classes other values."""
    if data.class_list is None:
        return
    try:
        theirs = make_legend(data, facts, ignore=None)[0]
    except DatasetError:  # One split may hold too few of the classes to say.
        return
    values = dict(zip(legend.classes, legend.values, strict=True))
    pairs = zip(theirs.classes, theirs.values, strict=True)
    if theirs.coloured == legend.coloured and (moved := [name for name, x in pairs if values.get(name, x) != x]):
        raise DatasetError(
            f"{printable(data.class_list.source)} gives other values than the model's training masks had to: "
            f"{some(moved)}. Save the masks with the values in the model's config.json."
        )
