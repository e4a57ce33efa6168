"""The sections of settings for one task, or one modality. Their docstrings are the flags' help."""

from dataclasses import dataclass
from typing import Literal

from foveal.config.checking import setting, within
from foveal.config.jobs import image_tasks, modalities, tasks


@dataclass(frozen=True)
class Tabular:
    """How a table is read and sampled.

    Args:
        day_first: Whether 01/02/2024 is in February. Needed only if no date shows it.
        queries: A table of the places that you will ask about. The validation rows lie as far from the others as
            these do. Default: the test rows, or else the gaps within the data's extent.
        log: Whether the model reads the target's logarithm. Default: if it is positive and skewed, with few zeros.
        rows: For retreever: the most rows in one training sample. From a larger table, a sample is a neighbourhood.
        trees: For retreever: how many differently rotated trees a prediction averages. At most 2 with one coordinate.
    """

    day_first: bool | None = setting(None, scope=modalities("table", "series"))
    queries: str | None = setting(None, metavar="FILE")
    log: bool | None = setting(None)
    rows: int = within(4, default=4096)
    trees: int = within(1, 64, default=4)


@dataclass(frozen=True)
class Complete:
    """How an image is completed from some of its pixels.

    Args:
        pixels: The most context pixels. Default: 196, or half of a smaller image.
        least_std: The minimum standard deviation of a pixel, where black to white is 1. With 0 the model predicts its
            logarithm.
        leaves: The order of the tree's leaves: a k-d order, or one sort as in the authors' code.
        paper: The paper's model and inputs, in place of foveal's small model with its distance bias and sinusoids.
    """

    pixels: int | None = within(3, default=None)
    least_std: float = within(0, 0.5, default=0.05)
    leaves: Literal["kd", "rows", "columns"] = "kd"
    paper: bool = False


@dataclass(frozen=True)
class Match:
    """How images and texts are embedded in one space.

    Args:
        dim: The embedding dimension.
    """

    dim: int = within(2, 16384, default=512)


@dataclass(frozen=True)
class Detect:
    """How a detector is trained and evaluated. An episode is an image, and an example of a class to find in it.

    Args:
        episodes: Episodes for each image in an epoch. Default: 4 on a frozen backbone, and otherwise 1.
        absent_share: The fraction of training episodes that ask for a class which is not there.
        examples: On a frozen backbone, the most boxes of a class that serve as examples in training.
        mosaics: Training scenes to compose of four images each. Default: on OWL-ViT, up to 400 if most hold one class.
        pretrain: The paper's first stage: find a random crop of the image itself, with a contrastive loss.
        loss: matched is the paper's; graded scores every box by its IoU. Default: graded on OWL-ViT.
        backbone_share: The fraction of training in which the backbone trains too. Default: 0, or 1 if it is untrained.
        backbone_lr: The backbone's peak learning rate. Default: --lr.
        draws: In evaluation, how many examples of each class are tried. The score is their mean.
        absent: In evaluation, how many seen classes, and how many unseen ones, are asked of an image that lacks them.
        own_examples: In evaluation, sample the examples anew for each image, as the paper does.
        drop_hard: Ignore crowds and VOC's difficult objects, as the paper does.
        tile: The smallest tile, in pixels, in which a large image is searched. 0 for no tiles.
    """

    episodes: int | None = within(1, default=None)
    absent_share: float = within(0, 0.9, default=0.5)
    examples: int = within(1, default=200)
    mosaics: int | None = within(0, 100_000, default=None)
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
        head: The segmentation head. Default: fpn for images, linear for clouds, and tree for series.
        ignore: Mask values, colours or classes to ignore, or none. Default: 255, void, and any with no name.
        unmasked: What an image with no mask is: all background, or one to skip. Default: as the data shows.
        instances: Whether the masks' values number objects of one class. Default: as the data shows.
        overlap: The weight of a soft IoU loss added to cross-entropy, which helps rare classes. The paper's is 0.
        zoom: Scale training images up by at most this factor, or down by its square root.
        width: The fpn head's channels. Default: 48 to 256, by the classes.
        detail: Let the fpn head see the pixels too, which the paper's does not. Default: true.
        windows: The most windows to train on, of images that are read in tiles. Default: 600, or 4,000 on a GPU, or
            fewer to suit --minutes.
    """

    head: Literal["linear", "fpn", "tree"] | None = None
    ignore: tuple[str, ...] | str | None = setting(None, scope=image_tasks("segment"), metavar="VALUE,...")
    unmasked: Literal["background", "skip"] | None = setting(None, scope=image_tasks("segment"))
    instances: bool | None = setting(None, scope=image_tasks("segment"))
    overlap: float = within(0, default=1.0)
    zoom: float = within(1, 8, default=1.4, scope=image_tasks("segment"))
    width: int | None = within(1, 4096, default=None, scope=image_tasks("segment"))
    detail: bool | None = setting(None, scope=image_tasks("segment"))
    windows: int | None = within(1, 10**7, default=None, scope=image_tasks("segment"))


@dataclass(frozen=True)
class Cloud:
    """How point clouds are sampled and augmented.

    Args:
        points: Points sampled from a cloud in training, and always for a grouping tokenizer. Default: 256, or 1024 for
            part segmentation.
        mesh_points: Points sampled from a mesh.
        normals: Read normals too. Default: if every training file has them.
        scans: Read the clouds as sites with z up: at their own scale, in blocks of neighbours. Default: for a label on
            each point of LAS files, or of large and flat clouds.
        rotate: Rotate shapes about one axis, by right angles about all axes, or freely.
        stretch: Scale each axis by up to this fraction.
        noise: The standard deviation of each point's jitter, as a fraction of the shape's radius.
    """

    points: int | None = within(2, 2**20, default=None)
    mesh_points: int = within(2, 10**6, default=2048)
    normals: bool | None = None
    scans: bool | None = None
    rotate: Literal["none", "x", "y", "z", "right", "any"] = "none"
    stretch: float = within(0, 0.9, default=0.2)
    noise: float = within(0, 1, default=0.005)


@dataclass(frozen=True)
class Series:
    """How series are read and augmented. --target and --features name a table's other columns.

    Args:
        id: A table's column that says which series a row belongs to.
        time: A table's column of times.
        group: A column such as the person. A group is never on both sides of the validation split.
        normalise: Standardize each channel with the training data's statistics, with each series' own, or not at all.
        fill: How missing values are imputed. The model is told where they are. Default: linear, or previous for a
            causal model.
        span: With a label for each time point, the most time points that are read at once.
        random_spans: Split half-overlapping spans 64/16/20 at random, as the Human Activity protocol does.
        gain: Scale each channel up or down by at most this fraction.
        shift: The standard deviation of a random offset to each standardized channel. Default: 0.5, or 0 if all levels
            are alike.
        warp: Time warping: speed a series up or slow it down by at most this fraction.
    """

    id: str | None = setting(None, metavar="COL")
    time: str | None = setting(None, metavar="COL")
    group: str | None = setting(None, metavar="COL")
    normalise: Literal["data", "each", "none"] = "data"
    fill: Literal["linear", "previous", "zero"] | None = None
    span: int = within(2, 2**20, default=256, scope=tasks("segment") & modalities("series"))
    random_spans: bool = setting(False, scope=tasks("segment") & modalities("series"))
    gain: float = within(0, 1, default=0.0)
    shift: float | None = within(0, default=None)
    warp: float = within(0, 0.9, default=0.0, scope=tasks("classify") & modalities("series"))


@dataclass(frozen=True)
class Text:
    """How long texts are read. --target names a table's column of labels.

    Args:
        columns: A table's column of texts, or two for pairs.
        unit: Read UTF-8 bytes, or symbols with white space between them. Default: symbols for ListOps, or else bytes.
        length: Truncate a text to this many bytes or symbols. Default: enough for all texts but rare outliers.
    """

    columns: tuple[str, ...] | str | None = setting(None, metavar="COL,...")
    unit: Literal["bytes", "symbols"] | None = None
    length: int | None = within(1, 2**20, default=None)


@dataclass(frozen=True)
class Shards:
    """How WebDataset shards are streamed.

    Args:
        val: The validation shards. Default: those that the data names so, or else some training shards.
        test: The test shards, likewise.
        samples: The number of training samples, which is an epoch. Default: from the shards' index, or an estimate.
        classes: A file with a class name on each line, for labels that are numbers.
        shuffle: The size of each reader's shuffle buffer, in samples.
    """

    val: str | None = setting(None, metavar="SHARDS")
    test: str | None = setting(None, metavar="SHARDS")
    samples: int | None = within(1, default=None)
    classes: str | None = setting(None, metavar="FILE")
    shuffle: int = within(1, 10**6, default=2000)
