"""Which parts of the scenes a run in tiles validates on, and which windows it trains on."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from foveal.data import splits
from foveal.data.dataset import Dataset, Record, by_content
from foveal.data.job import Job
from foveal.data.layouts.masks import IGNORED, Legend
from foveal.data.modalities import Modality
from foveal.data.modalities.images.large import blank_colour
from foveal.data.modalities.images.preprocess import Preprocessing, to_pixels
from foveal.data.modalities.images.windows import (
    Box,
    SceneMask,
    Tiling,
    crop_of,
    cropped,
    fitted,
    open_scene,
    size_of,
)
from foveal.errors import DatasetError
from foveal.text import counted, printable

_MANY_SCENES = 20  # With fewer, the one or two that could be held out say little, and cost much of the data.
_BLOCKS = 150  # About how many the scenes are cut into, if they have that many windows.
_SURVEY_SIDE, _MAX_SURVEY_SIDE = 64, 4096  # The pixels along a window, and along a scene, at which it is looked over.
_MAX_BLANK = 8  # Training windows of each class that show nothing.


class Surveyed(NamedTuple):
    window: Record
    counts: dict[int, int]  # Of each class, in a sample of its pixels.
    is_blank: bool


def needs_blocks(data: Dataset, job: Job) -> bool:
    """Groups that the user named are held out whole, however few they are."""
    train = data.splits["train"]
    is_few = len({record.digest for record in train}) < _MANY_SCENES
    return is_few and "val" not in data.splits and not any(record.group for record in train)


def saved_blocks(digests: Iterable[str]) -> dict[str, list[Box]]:
    """Among the digests that a model folder keeps, the blocks of each scene."""
    found: dict[str, list[Any]] = defaultdict(list)
    for scene, _, box in (digest.partition("@") for digest in dict.fromkeys(digests)):
        if len(corners := box.split(",")) == 4 and all(map(str.isdecimal, corners)):
            found[scene].append(tuple(map(int, corners)))
    return found


class Planner:
    """Cuts scenes into blocks and windows, and looks each scene over once."""

    def __init__(self, job: Job, legend: Legend, frame: Preprocessing, tiling: Tiling) -> None:
        self._job, self._legend, self._frame, self._tiling = job, legend, frame, tiling
        self._surveyed: dict[str, list[Surveyed]] = {}  # By the digest of a block or a scene.

    def hold_out_blocks(self, data: Dataset, modality: type[Modality]) -> tuple[Dataset, dict[str, list[Record]]]:
        """The data by scene, where "val" has the scenes with a validation block; and the run's splits, of blocks."""
        config, grouping = self._job.config, modality.grouping(self._job)
        scenes, copies = grouping.marked(by_content(data.splits["train"])), grouping.duplicates(data.splits["train"])
        windows = sum(len(self._tiling.windows(crop_of(scene).box, self._frame)) for scene in scenes)
        side, earlier = max(1, round(math.sqrt(windows / _BLOCKS))), {x for r in self._job.earlier for x in r["val"]}
        earlier -= {digest for run in self._job.earlier for digest in run["train"]}
        blocks = []
        for scene in scenes:
            for number, box in enumerate(self._tiling.blocks(size_of(crop_of(scene).box), self._frame, side)):
                block = cropped(scene, box)._replace(group=f"{copies.group.get(scene.digest, scene.digest)} {number}")
                blocks.append(block._replace(seen="val") if block.digest in earlier else block)
        groups = splits.grouped(self._labelled(blocks), splits.Duplicates({}))
        fraction, seed = config.input.val_fraction, config.seed
        held = splits.fold_of(groups, config) or splits.stratified(groups, fraction, seed, top_up=False)
        if not (held := held or splits.at_random(groups, fraction, seed)):
            raise DatasetError(
                f"No validation block can be held out of {printable(data.source)}: at this scale its labels lie in a "
                "single tile. Add images, or give a larger --scale or a smaller --image-size."
            )
        train, val = ([x for name in groups if (name in held) == own for x in groups[name]] for own in (False, True))
        note = (
            f"Held out {len(val):,} of {counted(len(train) + len(val), 'block')} of the training images for validation."
        )
        run = splits.as_run(data, data.splits | {"train": train, "val": val}, config)
        validated = {block.input.path for block in val}
        by_scene = run.splits | {"train": scenes, "val": [scene for scene in scenes if scene.input in validated]}
        return replace(run, splits=by_scene).noting(*splits.notes_on_leaks(data, "image", grouping), note), run.splits

    def _labelled(self, blocks: Sequence[Record]) -> list[Record]:
        """Those with labels. Each is given its rarest class, so that validation gets some of every class."""
        self._survey(blocks)
        counts = [sum((Counter(x.counts) for x in self._surveyed[block.digest]), Counter[int]()) for block in blocks]
        having = Counter(index for own in counts for index in own)
        return [
            block._replace(label=str(min(own, key=lambda index: (having[index], index))))
            for block, own in zip(blocks, counts, strict=True)
            if own
        ]

    def windows(self, regions: Sequence[Record], most: int) -> tuple[list[Record], int]:
        """At most so many windows of these blocks or scenes, in order; and how many were worth having.

        Where there are more, those with a rare class are the likeliest to be drawn.
        """
        regions = sorted(regions, key=lambda region: region.digest)
        self._survey(regions)
        found = [x for region in regions for x in self._surveyed[region.digest] if x.counts]
        random, blanks, kept = np.random.default_rng(self._job.config.seed), Counter[int](), []
        for index in random.permutation(len(found)):
            if is_blank := found[index].is_blank and len(found[index].counts) == 1:
                blanks.update(found[index].counts.keys())
            if not is_blank or blanks[min(found[index].counts)] <= _MAX_BLANK:
                kept.append(index)
        if not kept:
            raise DatasetError(f"The masks of a split of {printable(self._job.source)} label no pixel. Check them.")
        if (count := len(kept)) > most:
            having = Counter(own for index in kept for own in found[index].counts)
            weights = np.array([max(1 / having[own] for own in found[index].counts) for index in kept])
            kept = random.choice(kept, most, replace=False, p=weights / weights.sum()).tolist()
        return [found[index].window for index in sorted(kept)], count

    def _survey(self, regions: Iterable[Record]) -> None:
        by_scene: dict[Any, list[Record]] = defaultdict(list)
        for region in regions:
            if region.digest not in self._surveyed:
                by_scene[crop_of(region).path, region.target].append(region)
        with self._job.console.counting("Looking over the images", len(by_scene)) as advance:
            for own in by_scene.values():
                self._surveyed |= self._survey_scene(own)
                advance()

    def _survey_scene(self, regions: Sequence[Record]) -> Mapping[str, list[Surveyed]]:
        size = regions[0].stats.width, regions[0].stats.height
        side = math.ceil(max(size) * _SURVEY_SIDE / min(self._tiling.extent(self._frame)))
        small, whole = fitted(size, min(side, _MAX_SURVEY_SIDE)), (0, 0, *size)
        with open_scene(crop_of(regions[0]).path, self._frame, small[0] / size[0]) as image:
            overview = image.read(whole, small)
        with SceneMask(regions[0], self._legend) as mask:
            classes, pixels = mask.read(whole, small), to_pixels(overview.image)
        if overview.missing is not None:
            classes[overview.missing] = IGNORED

        def surveyed(region: Record, box: Box) -> Surveyed:
            columns, rows = (
                slice(box[i] * small[i] // size[i], math.ceil(box[i + 2] * small[i] / size[i])) for i in (0, 1)
            )
            counts = np.bincount(classes[rows, columns].ravel() + 1)[1:].tolist()
            is_blank = blank_colour(pixels[:, rows, columns]) is not None
            return Surveyed(cropped(region, box), {i: n for i, n in enumerate(counts) if n}, is_blank)

        return {
            region.digest: [surveyed(region, box) for box in self._tiling.windows(crop_of(region).box, self._frame)]
            for region in regions
        }
