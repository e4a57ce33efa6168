"""A label for each pixel of a large image, which is read in tiles."""

import math
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, groupby, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from foveal.config import from_dict
from foveal.console import Console
from foveal.data.dataset import Dataset, Record
from foveal.data.evaluation import Evaluation
from foveal.data.io.images.decoding import ImageSource, is_tiff_file
from foveal.data.io.images.mask_regions import write_tiff_mask
from foveal.data.job import TrainingJob
from foveal.data.layouts.masks import IGNORED, Legend, encode_mask, tiff_values
from foveal.data.modalities import Modality
from foveal.data.modalities.images.explain import explain_pixels
from foveal.data.modalities.images.large import LargeImage
from foveal.data.modalities.images.preprocess import Preprocessing, to_image, to_pixels
from foveal.data.modalities.images.sources import Inputs
from foveal.data.modalities.images.windows import (
    Box,
    SceneMask,
    Size,
    Tiling,
    WindowSet,
    centres,
    crop_of,
    cropped,
    fitted,
    open_scene,
    padded_to,
    size_of,
)
from foveal.data.modalities.unreadable import Unreadable
from foveal.errors import ConfigError
from foveal.models.segmenter import Segmenter
from foveal.parallel import world
from foveal.storage import files
from foveal.tasks.output import File, Predictions, Result, picture_file
from foveal.tasks.segment import decoding, metrics
from foveal.tasks.segment.blocks import Planner, needs_blocks, saved_blocks
from foveal.tasks.segment.pixels import REPORT_SIDE, PixelSegmentation, without_masks
from foveal.tasks.segment.scales import seconds_per_tile, typical_side
from foveal.tasks.segment.sliding import Chunk, SlidingWindow
from foveal.text import counted

_WINDOWS, _GPU_WINDOWS, _FEWEST_WINDOWS = 600, 4000, 16  # For training. A quarter as many are validated on.
_FEATURES_FRACTION = 0.3  # Of --minutes, for one pass over the windows.
# Windows seen in a run whose length is left open: by a head on a frozen backbone, by an adapter, and by any other.
_SEEN_BY_HEAD, _SEEN_BY_ADAPTER, _SEEN, _MAX_EPOCHS = 2400, 1200, 6000, 100
_OVERLAY_SIDE = 2048
_MAPPED_PIXELS = 2**28  # A larger mask is a memory map.


class Scenes:
    """Scenes, or blocks of them, that are scored whole."""

    def __init__(self, records: Sequence[Record]) -> None:
        self.records = sorted(records, key=lambda record: record.digest)
        self.previews: dict[int, bytes] = {}  # Compressed. Predicting again for the report would take as long again.

    def __len__(self) -> int:
        return len(self.records)


class _Summary:
    """What is kept of a mask that passes in chunks: the pixels of each class, and a small copy."""

    def __init__(self, size: Size, side: int, classes: int) -> None:
        self._columns, self._rows = (centres(0, *pair) for pair in zip(size, fitted(size, side), strict=True))
        self.small = np.empty((len(self._rows), len(self._columns)), np.int16)
        self.counts = np.zeros(classes, np.int64)

    def add(self, chunk: Chunk) -> np.ndarray:
        """Returns its classes."""
        axes = (self._rows, chunk.rows), (self._columns, chunk.columns)
        rows, columns = (slice(*np.searchsorted(places, [own.start, own.stop])) for places, own in axes)
        inside = np.ix_(self._rows[rows] - chunk.rows.start, self._columns[columns] - chunk.columns.start)
        self.small[rows, columns] = chunk.classes[inside]
        self.counts += np.bincount(chunk.classes.ravel() + 1, minlength=len(self.counts) + 1)[1:]
        return chunk.classes


class SceneSegmentation(PixelSegmentation):
    """It trains on windows as on any images. Final scores and predictions come from a sliding window.

    `data` has whole scenes in every split, and `regions` has what the run uses of them: blocks, or those scenes.
    """

    regions: dict[str, list[Record]]
    available: int  # Training windows, of which the run may use a sample.

    def __init__(self, model: Segmenter, modality: Any, legend: Legend) -> None:
        super().__init__(model, modality, legend)
        self.tiling = from_dict(Tiling, model.tiling or {}, "tiling.")

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        """`data` is inspected but not yet split, and the settings have a scale."""
        assert job.config.scale is not None
        if not needs_blocks(data, job):
            data = modality.split(data, job)
        task = cls.with_model(job, _as_tiles(data, job), modality)
        task.tiling = from_dict(Tiling, job.state["tiling"]) if job.resumed else Tiling(job.config.scale)
        task.model.tiling, frame = asdict(task.tiling), task.modality.preprocessing
        planner = Planner(replace(job, config=task.config), task.legend, frame, task.tiling)
        data, task.regions = (data, data.splits) if data.given else planner.hold_out_blocks(data, modality)
        task.job, task.counts = job, data.meta.counts(data.splits["train"])

        most = task.config.segment.windows or task._affordable_windows()
        train, task.available = planner.windows(task.regions["train"], most)
        val, _ = planner.windows(task.regions["val"], max(_FEWEST_WINDOWS, most // 4))
        task._settle_length(len(train), most)
        task.watched = WindowSet(val, task.legend, frame, task.tiling)
        splits: dict[str, Any] = {split: Scenes(own) for split, own in task.regions.items()}
        return task.bind(job, data, splits | {"train": WindowSet(train, task.legend, frame, task.tiling)})

    def _affordable_windows(self) -> int:
        most = _WINDOWS if self.job.device.type == "cpu" else _GPU_WINDOWS
        if not self.config.minutes:
            return most
        seconds = seconds_per_tile(self.model.to(self.job.device), self.modality.preprocessing)
        return max(_FEWEST_WINDOWS, min(most, int(_FEATURES_FRACTION * 60 * self.config.minutes / seconds)))

    def _settle_length(self, windows: int, most: int) -> None:
        config, on_cpu = self.config, self.job.device.type == "cpu"
        if not (self.job.resumed or config.minutes or self.job.asked.get("epochs")):
            seen = _SEEN if on_cpu else 4 * _SEEN
            if on_cpu and self.adapting:
                seen = _SEEN_BY_HEAD if self.model.tower.adapter.frozen else _SEEN_BY_ADAPTER
            config = replace(config, epochs=max(1, min(_MAX_EPOCHS, round(seen / windows))))
        segment = replace(config.segment, windows=most)
        self.config = replace(config, segment=segment, batch_size=min(config.batch_size or 1, windows))

    def _load(self, data: Dataset, split: str) -> Any:
        return Scenes(data.splits[split])

    @property
    def _has_blocks(self) -> bool:
        return self.regions is not self.data.splits

    def facts(self) -> dict[str, str]:
        frame, facts, used = self.modality.preprocessing, super().facts(), len(self.splits["train"])
        if self._has_blocks:
            own = replace(self.data, splits=self.data.given or {})
            facts["Data"] = facts["Data"].replace(self.data.sizes(), own.sizes())
        windows = counted(self.available, "training window")
        facts["Input"] = (
            f"tiles of {frame.height} high × {frame.width} wide at scale {self.tiling.scale:g}, "
            f"{frame.decoding.in_words(frame.channels)}; "
            + (windows if used == self.available else f"{used:,} of {windows}, which --segment.windows raises")
        )
        return facts

    def setup(self) -> None:
        super().setup()
        if self.watched.cache is not None:
            self.watched.keep_masks(lambda _: None)
        if self.config.minutes and not self.job.resumed:
            scored = (self.splits[split] for split in self.splits if split != "train")
            self.closing_seconds = sum(map(self._tiles, scored)) * seconds_per_tile(self.model, self._frame)

    @property
    def _frame(self) -> Preprocessing:
        return self.modality.preprocessing

    def _tiles(self, scenes: Scenes) -> int:
        return sum(self.tiling.count(crop_of(record).box, self._frame) for record in scenes.records)

    def closing_steps(self) -> float:
        return len(self.watched) / 2 / self.batches.batch_size

    def describe(self, model: Segmenter) -> dict[str, Any]:
        return super().describe(model) | {"tiling": asdict(self.tiling)}

    def seen(self) -> dict[str, Any]:
        """A scene with a validation block counts as trained on, and the block has a digest of its own."""
        seen = super().seen()
        if self._has_blocks:
            seen["val"] = [block.digest for block in self.regions["val"]]
            seen["train"] += seen["val"] * self.config.input.train_on_val
        return seen

    def trained_earlier(self) -> dict[str, tuple[int, int]]:
        blocks = self.regions["val"]
        own = {"val": (sum(block.seen == "train" for block in blocks), len(blocks))} if self._has_blocks else {}
        return super().trained_earlier() | own

    # Scores

    def validate(self, model: Any) -> dict[str, float]:
        """Of the validation windows, each by itself and at the model's scale, so that their features can be kept."""
        return self.summary(decoding.confusion_matrix(model, self.watched, lambda: None).all_gathered().scores())

    def confusion_matrix(self, model: Any, inputs: Any, advance: Callable[..., None]) -> metrics.ConfusionMatrix:
        """At the original's resolution. A block is read as an image of its own."""
        found, records = metrics.ConfusionMatrix(self.classes), inputs.records
        own = range(len(records))[world.current().part(len(records))]
        for (path, _), group in groupby(own, lambda index: (crop_of(records[index]).path, records[index].target)):
            indices = list(group)
            with self._open(path) as image, SceneMask(records[indices[0]], self.legend) as truth:
                for index in indices:
                    box = crop_of(records[index]).box
                    fraction = 1 / self.tiling.count(box, self._frame)
                    chunks = self._chunks(model, image, box, lambda done, each=fraction: advance(done * each))
                    inputs.previews[index] = zlib.compress(self._add_scores(found, index, chunks, truth, box).tobytes())
        return found

    def _add_scores(
        self, found: metrics.ConfusionMatrix, index: int, chunks: Iterator[Chunk], truth: SceneMask, box: Box
    ) -> np.ndarray:
        """Returns a small copy of the predicted mask."""
        matrix, summary = torch.zeros_like(found.matrix), _Summary(size_of(box), REPORT_SIDE, len(self.classes))
        for rows, row in groupby(chunks, lambda chunk: chunk.rows):
            band = box[0], box[1] + rows.start, box[2], box[1] + rows.stop
            labels = torch.from_numpy(truth.read(band, size_of(band)))
            for chunk in row:
                predicted = torch.from_numpy(summary.add(chunk))
                targets = labels[:, chunk.columns].where(predicted != IGNORED, IGNORED)
                if chunk.logits is not None:
                    matrix += found.matrix_of(predicted, targets)
                    found.add_loss(chunk.logits.flatten(1).T, targets.flatten().to(chunk.logits.device))
        found.add_matrix(index, matrix)
        return summary.small

    def select(self, evaluation: Evaluation, data: Dataset | None = None) -> Dataset:
        """From the model's own scenes, with no other split to score, its validation blocks."""
        assert data is not None
        blocks, asked = saved_blocks(evaluation.record["val"]), evaluation.asked
        wanted = asked == "val" or (asked is None and "test" not in data.splits)
        if wanted and blocks and "train" in data.splits and "val" not in data.splits:
            own = self.modality.inspect(replace(data, splits={"train": data.splits["train"]}), evaluation.job)
            evaluation.recognise(own.records)
            held = [cropped(scene, box) for scene in own.records for box in blocks.get(scene.digest, ())]
            if held and (asked or evaluation.trained.issuperset(own.digests("train"))):
                return self._selected_blocks(evaluation, own, held)
        return super().select(evaluation, data)

    def _selected_blocks(self, evaluation: Evaluation, data: Dataset, held: list[Record]) -> Dataset:
        evaluation.split, evaluation.skipped = "val", data.skipped
        evaluation.trained.update(evaluation.record["train"])
        evaluation.held_out.update(evaluation.record["val"])
        evaluation.note(*data.notes)
        if evaluation.asked is None:
            evaluation.note(
                f"The model was trained on these images, so only the {counted(len(held), 'block')} that it did not "
                "train on count. --split all scores them whole."
            )
        evaluation.account([block.digest for block in held], "block")
        return replace(data, splits={"all": held}, notes=[])

    def with_masks(self, chosen: Dataset, evaluation: Evaluation) -> Dataset:
        """The masks are those of whole scenes."""
        scenes = {x.target: x._replace(input=crop_of(x).path) for x in chosen.records}
        data = super().with_masks(replace(chosen, splits={"all": list(scenes.values())}), evaluation)
        targets = {scene.input: scene.target for scene in data.records}
        kept = [x._replace(target=targets[path]) for x in chosen.records if (path := crop_of(x).path) in targets]
        return replace(data, splits={"all": kept})

    def draw(self, inputs: Any, index: int) -> tuple[Any, Any, Any]:
        from foveal.report.masks import overlay

        path, box = crop_of(record := inputs.records[index])
        with open_scene(path, self._frame, REPORT_SIDE / max(size_of(box))) as image:
            picture = image.picture(box, REPORT_SIDE)
        with SceneMask(record, self.legend) as mask:
            truth = mask.read(box, picture.size)
        predicted = np.frombuffer(zlib.decompress(inputs.previews[index]), np.int16).reshape(truth.shape)
        return picture, overlay(picture, truth, self.colours), overlay(picture, predicted, self.colours)

    # Predictions

    def _open(self, source: ImageSource) -> LargeImage:
        return open_scene(source, self._frame, self.tiling.scale)

    def _chunks(self, model: Segmenter, image: LargeImage, box: Box, advance: Callable[..., None]) -> Iterator[Chunk]:
        return iter(SlidingWindow(model, self._frame, self.tiling, image, box, self.finite, advance))

    def _each(
        self, inputs: Inputs, skip_unreadable: bool, console: Console, work: Callable[..., Result]
    ) -> Iterator[dict[str, Any]]:
        """`work` takes an open image, its chunks and their summary. A file may prove to be damaged halfway through."""

        def attempt(_: Any, source: ImageSource) -> Result:
            with self._open(source) as image:
                box, summary = (0, 0, *image.size), _Summary(image.size, _OVERLAY_SIDE, len(self.classes))
                with console.counting("Tiles", self.tiling.count(box, self._frame)) as advance:
                    result = work(image, self._chunks(self.model, image, box, advance), summary)
            return {**result, "shares": metrics.fractions_of(summary.counts.tolist(), self.classes)}

        unreadable = Unreadable(skip_unreadable, notes := Console())
        for name, _, result in unreadable.each(without_masks(inputs, notes), attempt):
            yield {"input": name, **result}
        unreadable.report()

    def predict(self, inputs: Inputs, *, skip_unreadable: bool = False) -> Iterator[dict[str, Any]]:
        """Segment files, folders, Pillow images or NumPy arrays.

        Each result has `input`, `mask` (indices into `classes`, at the size of the upright original, and -1 for nodata)
        and `shares`, the fraction of the pixels that each class has, largest first. A huge mask is a memory map.
        """
        return self._each(inputs, skip_unreadable, Console(quiet=True), lambda *given: {"mask": _assembled(*given)})

    def predictions(self, inputs: Inputs, skip_unreadable: bool = False, **_: Any) -> Predictions:
        def as_files(scratch: Path, image: LargeImage, chunks: Iterator[Chunk], summary: _Summary) -> Result:
            if is_tiff_file(source := image.source):
                with files.writing(scratch):
                    write_tiff_mask(scratch, map(summary.add, chunks), *tiff_values(self.legend), Path(str(source)))
                mask = File(".tif", scratch)
            else:
                mask = File(".png", encode_mask(_assembled(image, chunks, summary), self.legend))
            overlay = self.tinted(image.picture(side=_OVERLAY_SIDE), summary.small)
            return {"mask": mask, "overlay": File("-overlay.jpg", picture_file(overlay, "JPEG"))}

        def results() -> Iterator[Result]:
            with tempfile.TemporaryDirectory() as scratch:
                yield from self._each(inputs, skip_unreadable, Console(), partial(as_files, Path(scratch, "mask.tif")))

        return self.mask_files(results())

    def overlay(self, image: ImageSource, mask: np.ndarray) -> Image.Image:
        """The image tinted by a mask of it, above a legend. It is at most 2,048 pixels long."""
        with self._open(image) as opened:
            size, picture = opened.size, opened.picture(side=_OVERLAY_SIDE)
        if not isinstance(mask, np.ndarray) or mask.shape != size[::-1]:
            raise ConfigError(f"mask must hold indices into classes, with the image's shape {size[::-1]}.")
        columns, rows = (centres(0, *pair) for pair in zip(size, picture.size, strict=True))
        return self.tinted(picture, np.asarray(mask[np.ix_(rows, columns)]))

    def explain(self, image: ImageSource, *, layer: int | None = None) -> dict[int, Image.Image]:  # type: ignore[override]
        """Pictures by layer of what the model looks at in the image's central tile. -1 is the last layer."""
        frame = self._frame
        with self._open(image) as opened:
            width, height = map(min, self.tiling.extent(frame), opened.size)
            left, top = (opened.width - width) // 2, (opened.height - height) // 2
            across, down = map(min, self.tiling.scaled((width, height)), (frame.width, frame.height))
            tile = opened.read((left, top, left + width, top + height), (across, down)).image
        pixels = padded_to(to_pixels(tile), frame)
        return explain_pixels(self.model.tower, frame, pixels, to_image(pixels), layer, self.finite)


def _as_tiles(data: Dataset, job: TrainingJob) -> Dataset:
    """The scenes as squares at the run's scale, and enough of them for a batch: the modality then sizes a tile."""
    scenes = data.splits["train"]
    side = math.ceil(typical_side(scenes) * (job.config.scale or 1))
    enough = islice(cycle(scenes), max(len(scenes), job.config.batch_size or _FEWEST_WINDOWS))
    squares = [x._replace(stats=x.stats._replace(height=side, width=side)) for x in enough]
    return replace(data, splits=data.splits | {"train": squares})


def _assembled(image: LargeImage, chunks: Iterator[Chunk], summary: _Summary) -> np.ndarray:
    mask: np.ndarray
    if image.width * image.height > _MAPPED_PIXELS:
        with tempfile.TemporaryFile() as file:  # The map keeps it until it is no longer used.
            mask = np.memmap(file, np.int16, "w+", shape=(image.height, image.width))
    else:
        mask = np.empty((image.height, image.width), np.int16)
    for chunk in chunks:
        mask[chunk.rows, chunk.columns] = summary.add(chunk)
    return mask
