"""The scale at which to segment large images: whole and shrunk, or in tiles. A linear probe on a sample decides."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from foveal.data.dataset import Dataset, Record, by_content
from foveal.data.io.images.decoding import MAX_PIXELS
from foveal.data.job import TrainingJob
from foveal.data.layouts.masks import Legend
from foveal.data.layouts.masks.sampling import spread
from foveal.data.modalities.frozen import random_image
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.data.modalities.images.windows import Box, SceneMask, Tiling, WindowSet, crop_of, cropped, fitted, size_of
from foveal.models.pretrained.probe import Features, fit_heads
from foveal.models.segmenter import Segmenter
from foveal.parallel import world
from foveal.tasks.segment.base import BaseSegmentation, draw_elements
from foveal.tasks.segment.decoding import coarse_logits
from foveal.tasks.segment.metrics import ConfusionMatrix

_LARGE_SIDE = 960  # Images that are typically smaller than this squared are shrunk without a question.
_CHECKED_MASKS, _CHECKED_SIDE, _HEAD_CELLS = 8, 1280, 80  # A head gives about so many cells across a shrunk image.
_ENOUGH_IOU = 0.9  # Of the masks with themselves at that resolution. Then there is no detail to gain.
_LEAST_ZOOM = 1.5  # Of the coarsest tiles, against the shrunk image.
_MAX_SCALES, _FOLDS = 3, 4
_SITES, _FEWEST_SITES, _SITE_SIDE, _SITE_POINTS = 32, 8, 224, 512
_MARGIN = 0.01  # Of mIoU, which each doubling of the scale must gain to be worth four times the work.
# Of --minutes: for the probe, and for scoring the validation and test images.
_PROBE_FRACTION, _SCORING_FRACTION = 0.1, 0.35
_SCORED_TILES, _GPU_SCORED_TILES = 10_000, 500_000  # The limit without --minutes.


class Site(NamedTuple):
    """A place in a scene that is looked at on every scale."""

    scene: Record
    x: int
    y: int

    def box(self, side: int) -> Box:
        """Around it, and inside the scene."""
        size = self.scene.stats.width, self.scene.stats.height
        left, top = (max(0, min(at - side // 2, own - side)) for at, own in zip((self.x, self.y), size, strict=True))
        return left, top, min(left + side, size[0]), min(top + side, size[1])


def typical_side(scenes: Sequence[Record]) -> float:
    return math.sqrt(median(x.stats.width * x.stats.height for x in scenes))


def can_shrink(data: Dataset) -> bool:
    """That path holds masks whole, and needs a second image to validate on."""
    is_alone = len({x.digest for x in data.splits["train"]}) == 1 and "val" not in data.splits
    return not is_alone and all(x.stats.width * x.stats.height <= MAX_PIXELS for x in data.records)


def may_need_tiles(data: Dataset) -> bool:
    """By the images' sizes and a few masks alone, so that ordinary photos lose no time."""
    scenes = by_content(data.splits["train"])
    if not can_shrink(data):
        return max(typical_side([x]) for x in data.records) >= _LARGE_SIDE
    if typical_side(scenes) < _LARGE_SIDE:
        return False
    matrix = ConfusionMatrix(data.meta.legend.classes)
    # Masks of one class, such as those of good parts, have no detail to lose.
    marked = [x for x in scenes if len(data.meta.facts[x.target].counts) > 1]
    for index, scene in enumerate(spread(marked, _CHECKED_MASKS)):
        box = crop_of(scene).box
        with SceneMask(scene, data.meta.legend) as mask:
            fine, coarse = (mask.read(box, fitted(size_of(box), side)) for side in (_CHECKED_SIDE, _HEAD_CELLS))
        enlarged = np.array(Image.fromarray(coarse.astype(np.int32)).resize(fine.shape[::-1], Image.Resampling.NEAREST))
        matrix.add(index, torch.from_numpy(enlarged).clamp(min=0), torch.from_numpy(np.where(enlarged < 0, -1, fine)))
    return any(x["iou"] is not None and x["iou"] < _ENOUGH_IOU for x in matrix.scores()["classes"])


@torch.no_grad()
def seconds_per_tile(model: Segmenter, frame: Preprocessing) -> float:
    """On the slowest process."""
    example, times = random_image(torch.Size((1, frame.channels, frame.height, frame.width))), []
    was_training = model.training
    for _ in range(2):
        began = time.monotonic()
        coarse_logits(model.eval(), example).cpu()
        times.append(time.monotonic() - began)
    model.train(was_training)
    return float(world.current().all_max(torch.tensor(min(times))))


def candidates(job: TrainingJob, data: Dataset, frame: Preprocessing, seconds: float) -> list[float]:
    """Powers of 2, coarsest first, at which there is time to score the data. `seconds` are those of a tile."""
    least = _LEAST_ZOOM * math.sqrt(frame.height * frame.width) / typical_side(data.splits["train"])
    scales = [2.0**-power for power in range(8, -1, -1) if 2.0**-power >= least] or [1.0]

    def scored_tiles(scale: float) -> float:
        tiles = {k: sum(Tiling(scale).count(crop_of(x).box, frame) for x in own) for k, own in data.splits.items()}
        return tiles.get("val", job.config.input.val_fraction * tiles["train"]) + tiles.get("test", 0)

    most: float = _SCORED_TILES if job.device.type == "cpu" else _GPU_SCORED_TILES
    if minutes := job.config.minutes:
        most = _SCORING_FRACTION * 60 * minutes / seconds
    last_resort = [] if minutes and can_shrink(data) else scales[:1]
    scales = [scale for scale in scales if scored_tiles(scale) <= most] or last_resort
    step = max(1, min(2, math.ceil(len(scales) / _MAX_SCALES)))
    return scales[::-step][:_MAX_SCALES][::-1]


def choose_scale(job: TrainingJob, data: Dataset, probe: Segmenter, frame: Preprocessing) -> tuple[float | None, str]:
    """None for the shrunk image, whose preprocessing is `frame`; and the evidence in words."""
    seconds = seconds_per_tile(probe, frame) if job.config.minutes else 0.0
    scales, count = candidates(job, data, frame, seconds), _SITES
    tried: list[float | None] = [*[None] * can_shrink(data), *scales]
    if len(tried) == 1:
        return tried[0], "" if tried[0] else "There is too little time to read these images in tiles."
    side = max(1, round(min(_SITE_SIDE, math.sqrt(frame.height * frame.width)) / probe.stride)) * probe.stride
    if job.config.minutes:
        each = seconds * (len(scales) * side**2 / (frame.height * frame.width) + 1)
        count = max(_FEWEST_SITES, min(count, int(_PROBE_FRACTION * 60 * job.config.minutes / each)))
    if len(sites := _sites(data, count, job.config.seed)) < _FOLDS:
        return tried[0], ""
    comparison = _Comparison(probe, frame, data.meta.legend, sites, side, scales[-1])
    scores = {}
    with job.console.counting("Trying scales", len(tried)) as advance:
        for scale in tried:
            scores[scale] = comparison.score(scale)
            advance()
    shrunk = math.sqrt(frame.height * frame.width) / typical_side(data.splits["train"])
    best = max(tried, key=lambda scale: scores[scale] - _MARGIN * math.log2(scale or shrunk))
    found = ", ".join(f"{scores[x]:.3f} {f'at scale {x:g}' if x else 'on the shrunk images'}" for x in tried)
    return best, f"On a sample, a linear probe has mIoU {found}. --scale overrules the choice."


def _sites(data: Dataset, count: int, seed: int) -> list[Site]:
    """Spread over the scenes by their areas' roots, and over the classes in turn, so that rare ones are seen too."""
    random, legend, sites = np.random.default_rng(seed), data.meta.legend, []
    scenes = by_content(data.splits["train"])
    pixels = np.array([list(data.meta.counts([scene]).values()) for scene in scenes], float)
    wanted = defaultdict(list)
    for own in np.resize(random.permutation(np.flatnonzero(pixels.sum(0))), count if pixels.any() else 0):
        wanted[random.choice(len(scenes), p=np.sqrt(pixels[:, own]) / np.sqrt(pixels[:, own]).sum())].append(own)
    for index in sorted(wanted):
        box = crop_of(scene := scenes[index]).box
        with SceneMask(scene, legend) as mask:
            classes = mask.read(box, size := fitted(size_of(box), _CHECKED_SIDE))
        for own in wanted[index]:
            if len(places := np.flatnonzero(classes == own)):
                row, column = divmod(int(random.choice(places)), size[0])
                sites.append(Site(scene, int((column + 0.5) * box[2] / size[0]), int((row + 0.5) * box[3] / size[1])))
    return sites


class _Points(NamedTuple):
    places: Tensor  # (points, 2): x and y in the scene.
    features: Tensor
    targets: Tensor


class _Comparison:
    """Cross-validation over the sites. Every scale is scored on the same points: those that the finest sees.

    A coarser scale learns from all that its windows show, as it would in training, except near the points it is
    scored on.
    """

    def __init__(
        self, probe: Segmenter, frame: Preprocessing, legend: Legend, sites: list[Site], side: int, finest: float
    ) -> None:
        self._probe, self._frame, self._legend, self._sites, self._side = probe, frame, legend, sites, side
        self._scored = [site.box(round(side / finest)) for site in sites]
        truth, random = self._windows(self._scored, finest), torch.Generator().manual_seed(0)
        self._truth = []
        for site, box, mask in zip(sites, self._scored, truth.resized_masks(torch.arange(len(sites))), strict=True):
            labelled = (mask.flatten() >= 0).nonzero()[:, 0]
            drawn = labelled[torch.randperm(len(labelled), generator=random)[:_SITE_POINTS]]
            self._truth.append((site, _places(drawn, side, finest, box), mask.flatten()[drawn].long()))

    def score(self, scale: float | None) -> float:
        learnt, scored = self._in_tiles(scale) if scale else self._shrunk()
        matrix, count = ConfusionMatrix(self._legend.classes), len(self._legend.classes)
        for fold in range(_FOLDS):
            held = range(fold, len(self._sites), _FOLDS)
            kept = [(x, self._is_clear(scene, x.places, held, scale)) for scene, x in learnt]
            train = Features(*(torch.cat([x[part][is_clear] for x, is_clear in kept]) for part in (1, 2)))
            if len(train.targets):
                (head,) = fit_heads(train, count, balance=False, penalties=(BaseSegmentation.penalty,))
                for index in held:
                    matrix.add(index, head(scored[index].features).argmax(1), scored[index].targets)
        return matrix.scores()["miou"]

    def _is_clear(self, scene: Record, places: Tensor, held: Sequence[int], scale: float | None) -> Tensor:
        """Whether each is more than a patch away from the points that are scored."""
        patch = self._probe.stride / (scale or self._shrinking(scene))
        boxes = torch.tensor([self._scored[i] for i in held if self._sites[i].scene is scene]).view(-1, 1, 4)
        return ~((places > boxes[..., :2] - patch) & (places < boxes[..., 2:] + patch)).all(2).any(0)

    def _shrinking(self, scene: Record) -> float:
        return min(self._frame.width / scene.stats.width, self._frame.height / scene.stats.height)

    def _windows(self, boxes: Sequence[Box], scale: float) -> WindowSet:
        records = [cropped(site.scene, box) for site, box in zip(self._sites, boxes, strict=True)]
        return WindowSet(
            records, self._legend, replace(self._frame, height=self._side, width=self._side), Tiling(scale)
        )

    def _in_tiles(self, scale: float) -> tuple[list[tuple[Record, _Points]], list[_Points]]:
        windows = self._windows([site.box(round(self._side / scale)) for site in self._sites], scale)
        return self._points(windows, [[index] for index in range(len(windows))])

    def _shrunk(self) -> tuple[list[tuple[Record, _Points]], list[_Points]]:
        by_scene, learnt, scored = defaultdict(list), [], []
        for index, site in enumerate(self._sites):
            by_scene[site.scene.input].append(index)
        for indices in by_scene.values():
            scene = self._sites[indices[0]].scene
            record, tiling = cropped(scene, crop_of(scene).box), Tiling(self._shrinking(scene))
            found = self._points(WindowSet([record], self._legend, self._frame, tiling), [indices])
            learnt += found[0]
            scored += found[1]
        return learnt, scored

    @torch.no_grad()
    def _points(self, windows: WindowSet, sites: list[list[int]]) -> tuple[list[tuple[Record, _Points]], list[_Points]]:
        """Those to learn from, and those to score. `sites` has the indices of the ones that each window shows."""
        frame, scale, everything = windows.preprocessing, windows.tiling.scale, torch.arange(len(windows))
        pixels, masks, learnt, scored = windows.pixels(everything), windows.resized_masks(everything), [], []
        size, like = (frame.height, frame.width), next(self._probe.parameters())
        for image, mask, record, own in zip(pixels, masks.flatten(1), windows.records, sites, strict=True):
            tokens = self._probe.encode(frame.normalise(image[None]).to(like))[-1].float().cpu()
            rows = -(-frame.height // self._probe.stride)
            planes = F.layer_norm(tokens, tokens.shape[2:]).unflatten(1, (rows, -1)).permute(0, 3, 1, 2)
            drawn = draw_elements(mask, max(1, 3 * len(self._sites) // len(own)), own[0])
            found = [(_places(drawn, frame.width, scale, record.input.box), mask[drawn].long())]
            points = []
            for places, targets in found + [self._truth[index][1:] for index in own]:
                inside = 2 * (places - torch.tensor(record.input.box[:2])) * scale / torch.tensor(size[::-1]) - 1
                points.append(_Points(places, self._probe.sampled(planes, inside[None], size)[0], targets))
            learnt.append((self._sites[own[0]].scene, points[0]))
            scored += points[1:]
        return learnt, scored


def _places(indices: Tensor, width: int, scale: float, box: Box) -> Tensor:
    """In the scene, of these pixels of a flattened window."""
    return (torch.stack([indices % width, indices // width], 1) + 0.5) / scale + torch.tensor(box[:2])
