"""Training scenes of four images each.

Where every image holds one kind of thing, a detector learns to name the image and box whatever is in it. That scores
well on more such images, and fails on the first mixed shelf.
"""

from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from statistics import median

from PIL import Image

from foveal.data.layouts.boxes import Scene
from foveal.tasks.detect.episodes import drawn

_PURE, _MOST = 0.8, 400  # The fraction of images with one class that calls for mosaics, and the most to make.
_LONGEST, _SMALLEST_BOX = 400, 20  # Pixels: of an image in its cell, and of a typical box there.
_GREY = 128, 128, 128


def needed(scenes: Sequence[Scene]) -> int:
    """How many a training split should get."""
    kinds = [{box.label for box in scene.boxes} for scene in scenes if scene.boxes]
    if len(set().union(*kinds)) < 2 or len(kinds) < 8 or sum(len(x) == 1 for x in kinds) < _PURE * len(kinds):
        return 0
    cell = _cell(scenes)
    sides = (
        min(x.corners[2] - x.corners[0], x.corners[3] - x.corners[1]) * _zoom(s, cell) for s in scenes for x in s.boxes
    )
    return min(len(kinds) // 2, _MOST) if median(sides) >= _SMALLEST_BOX else 0


class Mosaics:
    """Each has a path that no file can have, and is composed whenever it is opened."""

    def __init__(self, scenes: Sequence[Scene] = (), count: int = 0) -> None:
        scenes = [scene for scene in scenes if scene.boxes]
        self.cell = _cell(scenes) if scenes else (1, 1)
        turns = product(range(4 * count // max(len(scenes), 1) + 1), scenes)
        order = [scene for _, scene in sorted(turns, key=lambda x: (x[0], drawn(x[0], x[1].path.stem)))]
        self.parts = {order[at].path / f"mosaic-{at}": order[at : at + 4] for at in range(0, 4 * count, 4) if order}

    def scenes(self) -> list[Scene]:
        found = []
        for path, parts in self.parts.items():
            boxes = []
            for scene, (x, y), zoom in self._placed(parts):
                for box in scene.boxes:
                    x1, y1, x2, y2 = (zoom * value for value in box.corners)
                    boxes.append(box._replace(corners=(x + x1, y + y1, x + x2, y + y2)))
            found.append(Scene(path, 2 * self.cell[0], 2 * self.cell[1], tuple(boxes)))
        return found

    def sources(self, path: Path) -> set[Path]:
        """The files that a scene shows, whether or not it is a mosaic."""
        return {scene.path for scene in self.parts.get(path, ())} or {path}

    def opened(self, read: Callable[[Path], Image.Image], path: Path) -> Image.Image:
        if path not in self.parts:
            return read(path)
        picture = Image.new("RGB", (2 * self.cell[0], 2 * self.cell[1]), _GREY)
        for scene, corner, zoom in self._placed(self.parts[path]):
            size = max(1, round(scene.width * zoom)), max(1, round(scene.height * zoom))
            picture.paste(read(scene.path).resize(size, Image.Resampling.BICUBIC, reducing_gap=3), corner)
        return picture

    def _placed(self, parts: Sequence[Scene]) -> list[tuple[Scene, tuple[int, int], float]]:
        width, height = self.cell
        return [(x, (at % 2 * width, at // 2 * height), _zoom(x, self.cell)) for at, x in enumerate(parts)]


def _cell(scenes: Sequence[Scene]) -> tuple[int, int]:
    width, height = median(x.width for x in scenes), median(x.height for x in scenes)
    zoom = min(1, _LONGEST / max(width, height))
    return max(1, round(width * zoom)), max(1, round(height * zoom))


def _zoom(scene: Scene, cell: tuple[int, int]) -> float:
    return min(cell[0] / scene.width, cell[1] / scene.height)
