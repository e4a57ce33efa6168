"""Which example is shown, and which classes are searched for in an image, when a detector is scored.

Every choice follows from the names of files and classes, so the format and order of the annotations make no difference.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from foveal.data.layouts.boxes import Box, Scene
from foveal.tasks.detect.preprocessing import whole_pixels

CLEAR_SIDE = 48  # In pixels. A smaller box makes a poor example.
_NEARLY = 0.7


class Instance(NamedTuple):
    scene: Scene
    box: Box

    @property
    def pixels(self) -> list[int]:
        return list(whole_pixels(self.box.corners, (self.scene.width, self.scene.height)))


class Query(NamedTuple):
    draw: int
    label: str
    example: Instance
    wrong: Instance | None  # Of another class, for the control.


def drawn(*parts: object) -> int:
    """A key to sort by, which is as good as random."""
    return int.from_bytes(hashlib.sha256(" ".join(map(str, parts)).encode(errors="backslashreplace")).digest())


def clear_instances(scenes: Iterable[Scene]) -> dict[str, list[Instance]]:
    """By class, the boxes that can serve as examples: the clear ones, or of a small class the larger."""
    by_class = defaultdict(list)
    for instance in (Instance(scene, box) for scene in scenes for box in scene.boxes if not box.crowd):
        left, top, right, bottom = instance.pixels
        by_class[instance.box.label].append((min(right - left, bottom - top), instance))
    least = {label: min(CLEAR_SIDE, _NEARLY * max(side for side, _ in found)) for label, found in by_class.items()}
    return {label: [x for side, x in by_class[label] if side >= least[label]] for label in sorted(by_class)}


def in_drawn_order(instances: Iterable[Instance], draw: object) -> list[Instance]:
    return sorted(instances, key=lambda x: drawn(draw, x.box.label, x.scene.path.stem, x.pixels))


def draw_queries(
    scenes: Sequence[Scene],
    groups: Iterable[Collection[str]],
    *,
    draws: int,
    absent: int,
    own_examples: bool = False,
    spare: Iterable[Scene] = (),
) -> list[list[Query]]:
    """For each scene and draw: its own classes, and up to `absent` others from each group of classes.

    A draw has one example of each class, whose own image is not searched for that class. With `own_examples`, each
    image has its own. `spare` scenes lend examples of the classes that fewer than two of `scenes` hold.
    """
    holders = defaultdict(set)
    for scene in scenes:
        for box in scene.boxes:
            holders[box.label].add(scene.path)
    pool = clear_instances(scenes)
    pool |= {label: found for label, found in clear_instances(spare).items() if len(holders[label]) == 1}
    queries: list[list[Query]] = [[] for _ in scenes]
    for labels in (sorted(set(group) & pool.keys()) for group in groups):
        for draw in range(draws):
            ordered = {label: in_drawn_order(pool[label], draw) for label in labels}
            turn = 1 + draw % max(1, len(labels) - 1)
            other = dict(zip(labels, labels[turn:] + labels[:turn], strict=True))
            for scene, own in zip(scenes, queries, strict=True):
                lacking = [label for label in labels if scene.path not in holders[label]]
                if len(lacking) > absent:
                    lacking.sort(key=lambda label: drawn(draw, label, scene.path.stem))
                skipped = set(lacking[absent:])
                for label in (label for label in labels if label not in skipped):
                    if example := _example(ordered[label], scene, own_examples):
                        wrong = ordered[other[label]][0] if len(labels) > 1 else None
                        own.append(Query(draw, label, example, wrong))
    return queries


def _example(ordered: list[Instance], scene: Scene, own: bool) -> Instance | None:
    start = drawn(scene.path.stem) if own else 0
    choices = (ordered[(start + step) % len(ordered)] for step in range(len(ordered) if own else 1))
    return next((instance for instance in choices if instance.scene.path != scene.path), None)
