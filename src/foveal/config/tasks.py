"""The sections of settings for one task, or one kind of data. Their docstrings are the flags' help."""

from dataclasses import dataclass
from typing import Literal

from foveal.config.checking import within


@dataclass(frozen=True)
class Tabular:
    """How a table is read and sampled.

    Args:
        day_first: Whether 01/02/2024 is in February. Needed only if no date shows it.
        rows: The most rows in one training sample. From a larger table, a sample is a neighbourhood.
        trees: How many trees, each turned another way, a prediction is the mean of. At most 2 on one axis.
    """

    day_first: bool | None = None
    rows: int = within(4, default=4096)
    trees: int = within(1, 64, default=4)


@dataclass(frozen=True)
class Complete:
    """How an image is completed from some of its pixels.

    Args:
        pixels: The most that are given. Default: 196, or half of a smaller image.
        least_std: The floor of a pixel's deviation, where black to white is 1. With 0 the deviation is an exponential.
        leaves: The order of the tree's leaves: a k-d order, or one sort as in the authors' code.
        paper: The paper's model and inputs, in place of foveal's small model with its distance bias and sinusoids.
    """

    pixels: int | None = within(3, default=None)
    least_std: float = within(0, 0.5, default=0.05)
    leaves: Literal["kd", "rows", "columns"] = "kd"
    paper: bool = False


@dataclass(frozen=True)
class Match:
    """How images and texts are brought into one space.

    Args:
        dim: The numbers in an embedding.
    """

    dim: int = within(2, 16384, default=512)


@dataclass(frozen=True)
class Detect:
    """How a detector is trained and scored. An episode is an image, and an example of a class to find in it.

    Args:
        episodes: Of each image in an epoch. Default: 4 on a frozen backbone, and otherwise 1.
        absent_share: The share of training episodes that ask for a class which is not there.
        examples: On a frozen backbone, the most boxes of a class that serve as examples in training.
        pretrain: The paper's first stage: find a random part of the image itself, with a contrastive loss.
        loss: matched is the paper's; graded scores every box by its overlap. Default: graded on OWL-ViT.
        backbone_share: The share of training for which the backbone learns too. Default: 0, or 1 if it is untrained.
        backbone_lr: Its highest learning rate. Default: --lr.
        draws: In scoring, how many examples of each class are tried. The score is their mean.
        absent: In scoring, how many seen classes, and how many unseen ones, are asked of an image that lacks them.
        own_examples: In scoring, draw the examples anew for each image, as the paper does.
        drop_hard: Leave out crowds and VOC's difficult objects, as the paper does.
        tile: The smallest tile, in pixels, in which a large image is searched. 0 for no tiles.
    """

    episodes: int | None = within(1, default=None)
    absent_share: float = within(0, 0.9, default=0.5)
    examples: int = within(1, default=200)
    pretrain: bool = False
    loss: Literal["matched", "graded"] | None = None
    backbone_share: float | None = within(0, 1, default=None)
    backbone_lr: float | None = within(0, default=None)
    draws: int = within(1, 100, default=5)
    absent: int = within(0, default=8)
    own_examples: bool = False
    drop_hard: bool = False
    tile: int = within(0, default=640)


@dataclass(frozen=True)
class Segment:
    """How each pixel, point or time point gets a label.

    Args:
        head: Default: fpn for images, linear for clouds, and tree for series.
        ignore: Mask values, colours or classes to leave out, or none. Default: 255, void, and any with no name.
        overlap: The weight of a soft IoU loss beside cross-entropy, which rare classes gain from. The paper's is 0.
        zoom: Enlarge training images by up to this factor, or shrink them by its root.
        width: The fpn head's channels. Default: 48 to 256, by the classes.
        detail: Let the fpn head see the pixels too, which the paper's does not. Default: true.
    """

    head: Literal["linear", "fpn", "tree"] | None = None
    ignore: tuple[str, ...] | str | None = None
    overlap: float = within(0, default=1.0)
    zoom: float = within(1, 8, default=1.4)
    width: int | None = within(1, 4096, default=None)
    detail: bool | None = None


@dataclass(frozen=True)
class Cloud:
    """How point clouds are sampled, and changed at random in training.

    Args:
        points: How many of a cloud's points training sees, and grouping ever. Default: 256, or 1024 for parts.
        mesh_points: How many are sampled from a mesh.
        normals: Read normals too. Default: if every training file has them.
        rotate: Turn shapes about one axis, by right angles about all axes, or in any way.
        stretch: Stretch each axis by up to this share.
        noise: The deviation of noise on each point, as a share of the shape's radius.
    """

    points: int | None = within(2, 2**20, default=None)
    mesh_points: int = within(2, 10**6, default=2048)
    normals: bool | None = None
    rotate: Literal["none", "x", "y", "z", "right", "any"] = "none"
    stretch: float = within(0, 0.9, default=0.2)
    noise: float = within(0, 1, default=0.005)


@dataclass(frozen=True)
class Series:
    """How series are read, and changed at random in training. --target and --features name a table's other columns.

    Args:
        id: A table's column that says which series a row belongs to.
        time: Its column of times.
        group: A column such as the person. A group is never on both sides of the validation split.
        normalise: Scale each channel by the training data's mean and deviation, by each series' own, or not at all.
        fill: What stands in a gap. The model is told where the gaps are. Default: linear, or previous if it is causal.
        span: With a label for each time point, the most that are read at once.
        random_spans: Split half-overlapping spans 64/16/20 at random, as the Human Activity protocol does.
        gain: Multiply each channel by up to this share more or less.
        shift: Move each scaled channel by a constant of this deviation. Default: 0.5, or 0 if all levels are alike.
        warp: Speed a series up or slow it down by up to this share.
    """

    id: str | None = None
    time: str | None = None
    group: str | None = None
    normalise: Literal["data", "each", "none"] = "data"
    fill: Literal["linear", "previous", "zero"] | None = None
    span: int = within(2, 2**20, default=256)
    random_spans: bool = False
    gain: float = within(0, 1, default=0.0)
    shift: float | None = within(0, default=None)
    warp: float = within(0, 0.9, default=0.0)


@dataclass(frozen=True)
class Text:
    """How long texts are read. --target names a table's column of labels.

    Args:
        columns: A table's column of texts, or two for pairs, with a comma between them.
        unit: Read UTF-8 bytes, or symbols with white space between them. Default: symbols for ListOps, or else bytes.
        length: A text is cut after this many.
    """

    columns: tuple[str, ...] | str | None = None
    unit: Literal["bytes", "symbols"] | None = None
    length: int = within(1, 2**20, default=4096)


@dataclass(frozen=True)
class Shards:
    """How WebDataset shards are streamed.

    Args:
        val: The validation shards. Default: those that the data names so, or else some training shards.
        test: The test shards, likewise.
        samples: How many the training shards hold, which is an epoch. Default: as their index says, or an estimate.
        classes: A file with a class name on each line, for labels that are numbers.
        shuffle: How many samples each reader keeps in memory, to draw from at random.
    """

    val: str | None = None
    test: str | None = None
    samples: int | None = within(1, default=None)
    classes: str | None = None
    shuffle: int = within(1, 10**6, default=2000)
