"""What the values of masks stand for, and the classes of benchmarks that ship no list of them."""

import colorsys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

VOC_LAYOUT = "Pascal VOC masks"
IGNORED = -1
MAX_MASK_CLASSES = 2000  # LVIS has 1,203.

GREY = 0x010101  # Times a level, the colour of that grey.
WHITE = 255 * GREY
GREYS = {level: level * GREY for level in range(256)}


@dataclass(frozen=True)
class Legend:
    classes: tuple[str, ...]  # The model's, in order.
    values: tuple[int, ...]  # The stored value of each class: an index, or 0xRRGGBB when `coloured`.
    colours: tuple[int, ...]  # 0xRRGGBB for drawing each class. No two are the same.
    ignored: tuple[int, ...]  # The stored values of pixels that count for nothing.
    coloured: bool
    instances: bool = False  # Whether every other value is one more object of the last class.


class MaskStats(NamedTuple):
    height: int
    width: int
    digest: str  # 16 hex characters from the size and the decoded pixels.
    counts: dict[int, int]  # Pixels by stored value.


class ListedClass(NamedTuple):
    """A class as it was listed."""

    name: str
    value: int | None = None
    colour: int | None = None
    void: bool = False  # Whether its benchmark leaves it out, whatever it is called.


class ClassList(NamedTuple):
    source: str  # A file's path, or the name of a benchmark's list.
    entries: tuple[ListedClass, ...]  # Either all have a value or none has, and likewise for colours.


@dataclass(frozen=True)
class MaskMeta:
    """The `meta` of a data set of images with masks. `check_masks` fills in all but the class list."""

    class_list: ClassList | None = None
    coloured: bool = False  # Whether the stored values are colours.
    palette: dict[int, int] = field(default_factory=dict)  # The colour of each index. No two are the same.


def format_value(value: int, coloured: bool) -> str:
    """A stored value as --segment.ignore takes it."""
    return f"#{value:06x}" if coloured else str(value)


def sum_counts(counts: Iterable[Mapping[int, int]]) -> Counter[int]:
    totals: Counter[int] = Counter()
    for each in counts:
        totals.update(each)
    return totals


def _voc_colour(index: int) -> int:
    """The bits of the index go to red, green and blue in turn, from each channel's highest bit down."""
    return sum((index >> bit & 1) << (23 - 8 * (bit % 3) - bit // 3) for bit in range(8))


VOC_PALETTE = {index: _voc_colour(index) for index in range(256)}
VOC_VOID = VOC_PALETTE[255]
_VOC_NAMES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)
VOC = ClassList("Pascal VOC's list", tuple(ListedClass(name, index) for index, name in enumerate(_VOC_NAMES)))

# By label id. The benchmark scores the 19 that have a colour here, and their order gives the training ids.
_CITYSCAPES = {
    **dict.fromkeys(("unlabeled", "ego vehicle", "rectification border", "out of roi", "static", "dynamic", "ground")),
    **{"road": 0x804080, "sidewalk": 0xF423E8, "parking": None, "rail track": None, "building": 0x464646},
    **{"wall": 0x66669C, "fence": 0xBE9999, "guard rail": None, "bridge": None, "tunnel": None, "pole": 0x999999},
    **{"polegroup": None, "traffic light": 0xFAAA1E, "traffic sign": 0xDCDC00, "vegetation": 0x6B8E23},
    **{"terrain": 0x98FB98, "sky": 0x4682B4, "person": 0xDC143C, "rider": 0xFF0000, "car": 0x00008E},
    **{"truck": 0x000046, "bus": 0x003C64, "caravan": None, "trailer": None, "train": 0x005064},
    **{"motorcycle": 0x0000E6, "bicycle": 0x770B20},
}
CITYSCAPES_IDS = ClassList(
    "Cityscapes' list",
    tuple(
        ListedClass(name, index, colour or 0, not colour) for index, (name, colour) in enumerate(_CITYSCAPES.items())
    ),
)
_SCORED = [entry for entry in CITYSCAPES_IDS.entries if not entry.void]
CITYSCAPES_TRAIN_IDS = ClassList(
    "Cityscapes' list",
    (
        *(entry._replace(value=index) for index, entry in enumerate(_SCORED)),
        ListedClass("unlabeled", 255, 0, void=True),
    ),
)


def other_colours(taken: Collection[int]) -> Iterator[int]:
    """Colours that are not taken and never repeat. Steps of the golden ratio keep the hues of neighbours apart."""
    used = set(taken)
    for step in count():
        shade = (0.75, 0.55, 0.9)[step % 3], (0.9, 0.7)[step // 3 % 2]
        channels = colorsys.hsv_to_rgb((0.6 + step * 0.6180339887) % 1, *shade)
        colour = int.from_bytes(bytes(round(255 * channel) for channel in channels))
        if colour not in used:
            used.add(colour)
            yield colour
