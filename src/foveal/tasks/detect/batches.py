"""Training episodes. Each batch depends on the seed and the step alone, so a run can resume anywhere."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from foveal.config import TrainConfig
from foveal.data.batches import RankBatches, SeededBatches
from foveal.data.layouts.boxes import Box, Scene
from foveal.models.detector.boxes import xyxy_to_cxcywh
from foveal.tasks.detect.episodes import Instance, clear_instances, in_drawn_order
from foveal.tasks.detect.features import ExampleFeatures
from foveal.tasks.detect.preprocessing import View

_SHORTEST = 8  # A random rectangle's side, in pixels.
_MIN_VISIBLE = 0.7  # The fraction of a box that a tile must hold.


class Episodes(NamedTuple):
    """The parts of two `PaddedImages`, the things' corners in the examples, and the parts of a `GroundTruth`."""

    targets: Tensor
    target_grids: Tensor
    examples: Tensor
    example_grids: Tensor
    example_boxes: Tensor
    boxes: Tensor
    kinds: Tensor
    classes: Tensor


class EpisodeBatches(SeededBatches, RankBatches):
    """`scenes` hold the boxes of seen classes alone. An episode is one view of a scene, with an example to find."""

    def __init__(self, scenes: Sequence[Scene], features: ExampleFeatures, config: TrainConfig) -> None:
        assert config.batch_size is not None
        self.features, self.settings, self.batch_size = features, config.detect, config.batch_size
        self.views = [(scene, view) for scene in scenes for view in features.views(scene)]
        self.pool = {label: in_drawn_order(found, "training") for label, found in clear_instances(scenes).items()}
        if features.cache:  # Each example is another pass through the backbone.
            self.pool = {label: found[: self.settings.examples] for label, found in self.pool.items()}
        self.classes = {label: index for index, label in enumerate(self.pool)}
        self.frequency = Counter(box.label for scene in scenes for box in scene.boxes)
        self.length = len(self.views) * (self.settings.episodes or 1)
        self.seed, self.steps_per_epoch = config.seed, -(-self.length // self.batch_size)
        self._epoch: tuple[int, np.ndarray] | None = None

    def make(self, step: int) -> Episodes:
        epoch, position = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            order = np.random.default_rng([self.seed, 0, epoch]).permutation(self.length) % len(self.views)
            self._epoch = epoch, np.resize(order, (self.steps_per_epoch, self.batch_size))
        chosen = [self.views[index] for index in self._epoch[1][position]]
        random = np.random.default_rng([self.seed, 2, step])
        if self.settings.pretrain:
            rectangles = [_rectangle(view, random) for _, view in chosen]
            instances = [Instance(scene, box) for (scene, _), box in zip(chosen, rectangles, strict=True)]
        else:
            instances = [self._example(scene, view, random) for scene, view in chosen]
        own = self.micro_batches.rows(self.batch_size).tolist()
        seeds = torch.randint(2**62, (self.batch_size,))[own].tolist()
        windows = (view.window for _, view in chosen)
        width, height = np.max([self.features.framing.size(x2 - x1, y2 - y1) for x1, y1, x2, y2 in windows], 0)
        chosen, instances = [chosen[row] for row in own], [instances[row] for row in own]
        targets = self.features.stacked([self.features.target(*place) for place in chosen])
        # Each process pads as for the whole batch, or its dropout would draw other masks.
        unit, (rows, columns) = self.features.framing.stride if self.features.cache else 1, targets.data.shape[1:3]
        targets = targets._replace(
            data=F.pad(targets.data, (0, 0, 0, width // unit - columns, 0, height // unit - rows))
        )
        examples, example_boxes = self.features.examples(instances)
        if self.settings.pretrain:
            sizes = (examples.grid_sizes * self.features.framing.stride).tolist()
            for image, (height, width), seed in zip(examples.data, sizes, seeds, strict=True):
                torch.default_generator.manual_seed(seed)
                image[:height, :width] = _distorted(image[:height, :width].permute(2, 0, 1)).permute(1, 2, 0)
        truths = [self._truth(scene, view, x.box) for (scene, view), x in zip(chosen, instances, strict=True)]
        boxes, kinds, classes = (pad_sequence(list(part), True, -1) for part in zip(*truths, strict=True))
        return Episodes(*targets, *examples, example_boxes, boxes.clamp(min=0), kinds, classes)

    def _within(self, scene: Scene, view: View) -> list[Box]:
        def held(box: Box) -> float:
            (x1, y1, x2, y2), (left, top, right, bottom) = box.corners, view.window
            wide, high = min(x2, right) - max(x1, left), min(y2, bottom) - max(y1, top)
            return max(wide, 0) * max(high, 0) / ((x2 - x1) * (y2 - y1))

        return [box for box in scene.boxes if not box.crowd and held(box) >= _MIN_VISIBLE]

    def _example(self, scene: Scene, view: View, random: np.random.Generator) -> Instance:
        """Of a class in the view, the rarer the likelier, or of an absent one. From another image, if one has it."""
        labels, held = sorted({box.label for box in self._within(scene, view)}), {box.label for box in scene.boxes}
        absent = [label for label in self.pool if label not in held]
        if not labels or (absent and random.random() < self.settings.absent_share):
            label = random.choice(np.array(absent or list(self.pool), object))
        else:
            weights = np.array([1 / self.frequency[label] for label in labels])
            label = labels[random.choice(len(labels), p=weights / weights.sum())]
        found = self.pool[label]
        start = int(random.integers(len(found)))
        turned = (found[(start + step) % len(found)] for step in range(len(found)))
        sources, own = self.features.mosaics.sources, self.features.mosaics.sources(scene.path)
        return next((instance for instance in turned if own.isdisjoint(sources(instance.scene.path))), found[start])

    def _truth(self, scene: Scene, view: View, example: Box) -> tuple[Tensor, Tensor, Tensor]:
        """The paper's second stage knows of no other objects than those that match."""
        boxes = [example] * self.settings.pretrain + self._within(scene, view)
        if not (self.settings.pretrain or self.settings.loss == "graded"):
            boxes = [box for box in boxes if box.label == example.label]
        window = torch.tensor(view.window, dtype=torch.float32)
        found = torch.tensor([box.corners for box in boxes], dtype=torch.float32).view(-1, 4)
        fractions = ((found - window[:2].repeat(2)) / (window[2:] - window[:2]).repeat(2)).clamp(0, 1)
        classes = torch.tensor([self.classes.get(box.label, -1) for box in boxes], dtype=torch.long)
        return xyxy_to_cxcywh(fractions), (classes != self.classes.get(example.label, -1)).long(), classes


def _rectangle(view: View, random: np.random.Generator) -> Box:
    """Pre-training's example, which has no class."""
    low, sides = np.array(view.window[:2]), np.subtract(view.window[2:], view.window[:2])
    least = np.minimum(_SHORTEST, sides)
    size = random.integers(least, np.maximum(least, sides - _SHORTEST), endpoint=True)
    left, top = (low + random.integers(0, sides - size, endpoint=True)).tolist()
    return Box("", (left, top, left + int(size[0]), top + int(size[1])))


def _distorted(image: Tensor) -> Tensor:
    from torchvision.transforms import v2  # Slow to import.

    jitter, blur = v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.GaussianBlur(9, (0.1, 2.0))
    return v2.Compose([v2.RandomApply([jitter], 0.8), v2.RandomGrayscale(0.2), v2.RandomApply([blur], 0.5)])(image)
