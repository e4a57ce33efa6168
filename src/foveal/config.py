"""The settings of a training run, shared by Python, the command line and config files. Loads without torch."""

import contextlib
import difflib
import math
import numbers
import os
import types
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from foveal.errors import ConfigError

Settings = TypeVar("Settings")


def _within(low: float, high: float = math.inf, *, default: Any, open_ends: bool = False) -> Any:
    return field(default=default, metadata={"range": (low, high, open_ends)})


@dataclass(frozen=True)
class Optim:
    """The optimiser, the schedule and the loss.

    Args:
        name: muon is AdamW with orthogonal updates of matrices. lamb caps its trust ratio at 1. sgd has momentum 0.9.
        weight_decay: For parameters of two or more dimensions.
        clip_norm: Limit on the norm of all gradients together; 0 for none.
        accumulate: Cut each batch into this many parts, to save memory.
        checkpointing: Compute each layer again in the backward pass, to save memory.
        warmup: The share of training over which the rate rises.
        warmup_lr: The rate at the start.
        min_lr: The rate at the end of the cosine.
        drop_at: In place of the cosine, hold the rate for this share of training, and then take a tenth of it.
        loss: ce is cross-entropy; bce is binary cross-entropy, averaged over classes.
        smoothing: Label smoothing.
    """

    name: Literal["muon", "adamw", "lamb", "sgd"] = "muon"
    weight_decay: float = _within(0, default=0.05)
    clip_norm: float = _within(0, default=1.0)
    accumulate: int = _within(1, default=1)
    checkpointing: bool = False
    warmup: float = _within(0, 1, default=0.05)
    warmup_lr: float = _within(0, default=1e-6)
    min_lr: float = _within(0, default=1e-5)
    drop_at: float | None = _within(0, 1, default=None)
    loss: Literal["ce", "bce"] = "ce"
    smoothing: float = _within(0, 1, default=0.1)


@dataclass(frozen=True)
class Input:
    """What the inputs are, how they are split and sampled, and how images are brought to the model's size.

    Args:
        kind: Needed only if the data could be read in two ways.
        fit: pad and stretch keep the whole frame; crop takes the centre, as the paper does. Default: pad.
        channels: 1 or 3. Default: the backbone's, or else 1 if every training image is grey.
        normalise: Take the mean and deviation from the data or from ImageNet. Default: data, or the backbone's.
        val_fraction: The share to hold out if the data has no validation split. Twice this default in a small table.
        train_on_val: Train on the validation data too, and keep the last model. For a final run with a test split.
        balance: Draw every class equally often. Default: when the largest is over 1.5 times the smallest.
        cache_gb: Decode the images once and keep them in memory, if they fit in this much.
        workers: Processes that decode images which are not kept in memory. Default: up to 8, by the cores.
    """

    kind: Literal["images", "clouds", "series", "text"] | None = None
    fit: Literal["pad", "stretch", "crop"] | None = None
    channels: Literal[1, 3] | None = None
    normalise: Literal["data", "imagenet"] | None = None
    val_fraction: float = _within(0, 1, default=0.1, open_ends=True)
    train_on_val: bool = False
    balance: bool | None = None
    cache_gb: float = _within(0, default=2.0)
    workers: int | None = _within(0, default=None)


@dataclass(frozen=True)
class Augment:
    """Random changes to training images. The defaults keep the whole frame and never mirror it.

    Args:
        window: Train on a random window with this share of each side, or of a series. Scoring sees the whole.
        shrink: Shrink half of the images by up to this share, and place them anywhere in the frame.
        jitter: Change brightness, contrast and saturation by up to this share.
        flip: Mirror half of the images left to right.
        crop: Take a random resized crop of the original, as BiXT's paper does.
        offset_crop: Take the crop of --input.fit crop from a random place, as the FGVC protocol does.
        three_augment: Apply one of greyscale, solarise and blur.
        rand_augment: The magnitude of timm's RandAugment, up to 10; 0 for none.
        erase: The share of images in which a random rectangle becomes noise.
        repeat: A batch holds each of its images this many times, changed in different ways. An epoch is no longer.
        mixup: Mixup's alpha; 0 for none.
        cutmix: CutMix's alpha; 0 for none. With both, each batch gets one or the other.
        mix_share: The share of batches that get mixup or CutMix.
    """

    window: float = _within(0.1, 1, default=1.0)
    shrink: float = _within(0, 0.9, default=0.15)
    jitter: float = _within(0, 1, default=0.5)
    flip: bool = False
    crop: bool = False
    offset_crop: bool = False
    three_augment: bool = False
    rand_augment: int = _within(0, 10, default=0)
    erase: float = _within(0, 1, default=0.0)
    repeat: int = _within(1, default=1)
    mixup: float = _within(0, default=0.0)
    cutmix: float = _within(0, default=0.0)
    mix_share: float = _within(0, 1, default=1.0)


@dataclass(frozen=True)
class Adapt:
    """How a pretrained backbone is adapted. --lr is the rate of the prompts, or of the backbone in fine-tuning.

    Args:
        paper: Leave out what foveal adds to the papers: calibrate, start_from_probe, windows and its --arch defaults.
        calibrate: Start the prompts as patch tokens of the data, and scale them to each block.
        start_from_probe: Start the head as a strongly penalised linear probe.
        refit: After training, fit the head again by logistic regression, and keep it if validation prefers it.
        head_lr: The head's highest learning rate. Default: 0.003, or --lr with sgd.
        unit_lr: The same for LSPT's recurrent unit and GaPT's temperatures. Default: by the method, or --lr with sgd.
    """

    paper: bool = False
    calibrate: bool = True
    start_from_probe: bool = True
    refit: bool = False
    head_lr: float | None = _within(0, default=None)
    unit_lr: float | None = _within(0, default=None)


@dataclass(frozen=True)
class Policy:
    """How ReTreever learns which way to go down its tree.

    Args:
        policy_weight: Of the REINFORCE loss. The paper's is 1.
        full_weight: Of the loss from reading every leaf, which costs context times queries. The paper's is 1.
        entropy_weight: Of the bonus for keeping choices open.
        baseline: Taken from the reward: the other queries' mean, also the reward from every leaf, or nothing.
        gumbel: A temperature, to train by Gumbel-softmax in place of REINFORCE.
    """

    policy_weight: float = _within(0, default=0.1)
    full_weight: float = _within(0, default=0.0)
    entropy_weight: float = _within(0, default=0.01)
    baseline: Literal["mean", "full", "none"] = "full"
    gumbel: float | None = _within(0, default=None, open_ends=True)


@dataclass(frozen=True)
class Tabular:
    """How a table is read and sampled.

    Args:
        day_first: Whether 01/02/2024 is in February. Needed only if no date shows it.
        rows: The most rows in one training sample. From a larger table, a sample is a neighbourhood.
        trees: How many trees, each turned another way, a prediction is the mean of. At most 2 on one axis.
    """

    day_first: bool | None = None
    rows: int = _within(4, default=4096)
    trees: int = _within(1, 64, default=4)


@dataclass(frozen=True)
class Complete:
    """How an image is completed from some of its pixels.

    Args:
        pixels: The most that are given. Default: 196, or half of a smaller image.
        least_std: The floor of a pixel's deviation, where black to white is 1. With 0 the deviation is an exponential.
        leaves: The order of the tree's leaves: a k-d order, or one sort as in the authors' code.
        paper: The paper's model and inputs, in place of foveal's small model with its distance bias and sinusoids.
    """

    pixels: int | None = _within(3, default=None)
    least_std: float = _within(0, 0.5, default=0.05)
    leaves: Literal["kd", "rows", "columns"] = "kd"
    paper: bool = False


@dataclass(frozen=True)
class Match:
    """How images and texts are brought into one space.

    Args:
        dim: The numbers in an embedding.
    """

    dim: int = _within(2, 16384, default=512)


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

    episodes: int | None = _within(1, default=None)
    absent_share: float = _within(0, 0.9, default=0.5)
    examples: int = _within(1, default=200)
    pretrain: bool = False
    loss: Literal["matched", "graded"] | None = None
    backbone_share: float | None = _within(0, 1, default=None)
    backbone_lr: float | None = _within(0, default=None)
    draws: int = _within(1, 100, default=5)
    absent: int = _within(0, default=8)
    own_examples: bool = False
    drop_hard: bool = False
    tile: int = _within(0, default=640)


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
    overlap: float = _within(0, default=1.0)
    zoom: float = _within(1, 8, default=1.4)
    width: int | None = _within(1, 4096, default=None)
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

    points: int | None = _within(2, 2**20, default=None)
    mesh_points: int = _within(2, 2**20, default=2048)
    normals: bool | None = None
    rotate: Literal["none", "x", "y", "z", "right", "any"] = "none"
    stretch: float = _within(0, 0.9, default=0.2)
    noise: float = _within(0, 1, default=0.005)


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
    span: int = _within(2, 2**20, default=256)
    random_spans: bool = False
    gain: float = _within(0, 1, default=0.0)
    shift: float | None = _within(0, default=None)
    warp: float = _within(0, 0.9, default=0.0)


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
    length: int = _within(1, 2**20, default=4096)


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
    samples: int | None = _within(1, default=None)
    classes: str | None = None
    shuffle: int = _within(1, 10**6, default=2000)


def _split_lists(settings: Any, *keys: str) -> None:
    for key in keys:
        if isinstance(names := getattr(settings, key), str):
            object.__setattr__(settings, key, tuple(filter(None, map(str.strip, names.split(",")))))


@dataclass(frozen=True)
class TrainConfig:
    """What to train, and for how long.

    Args:
        model: A name from `foveal models`. Default: one that suits the data.
        backbone: A pretrained ViT's hub name or folder. Default: facebook/dinov2-small, or OWL-ViT for boxes.
        text_encoder: For captions: a hub name or folder. Default: sentence-transformers/all-MiniLM-L6-v2.
        init: A model folder to start from. Its head is replaced if the classes differ.
        epochs: Passes over the training data. Default: by the size of the data.
        minutes: A time budget for the whole run, in place of epochs. The schedule fits itself to it.
        task: What to learn; segment labels each pixel, point or time point. Default: what the data suggests.
        target: A table's column to predict.
        coords: Its columns that say where or when, with commas between them.
        features: Other columns to predict from, which every query must then have. For series, the channels.
        unseen: For boxes and completion: classes to keep out of training and score apart, with commas between them.
        image_size: A side, or [height, width]. Default: by the images.
        batch_size: Inputs, or samples of a table, in each update. Default: by the size of the data.
        lr: The highest learning rate. Default: by the optimiser and the model.
        seed: Decides the first weights, the held-out data, the order and the augmentation.
        device: auto, cpu, cuda, cuda:1, mps ...
        precision: auto is float32 on a CPU, where the fused kernels run, and bf16 or else fp16 on CUDA.
        skip_unreadable: Leave out files that cannot be read, and count them, rather than stop.
        save_every: Seconds between saves of the state that --resume needs.
        shard: Among several processes, give each only a part of the weights. Default: from 500 million that train.
        trackers: Also log to tensorboard, wandb, mlflow ..., with commas between them.
        arch: Options of the model, such as --arch.stride 2 or --arch.depth 6.
    """

    model: str | None = None
    backbone: str | None = None
    text_encoder: str | None = None
    init: str | None = None
    epochs: int | None = _within(1, default=None)
    minutes: float | None = _within(0, default=None, open_ends=True)
    task: Literal["classify", "segment", "regress", "match", "detect", "complete"] | None = None
    target: str | None = None
    coords: tuple[str, ...] | str | None = None
    features: tuple[str, ...] | str | None = None
    unseen: tuple[str, ...] | str | None = None
    image_size: int | tuple[int, int] | None = _within(1, 8192, default=None)
    batch_size: int | None = _within(1, default=None)
    lr: float | None = _within(0, default=None, open_ends=True)
    seed: int = _within(0, 2**32 - 1, default=0)
    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    skip_unreadable: bool = False
    save_every: float = _within(0, default=60.0)
    shard: bool | None = None
    trackers: tuple[str, ...] | str | None = None
    arch: dict[str, Any] = field(default_factory=dict)
    adapt: Adapt = field(default_factory=Adapt)
    optim: Optim = field(default_factory=Optim)
    input: Input = field(default_factory=Input)
    augment: Augment = field(default_factory=Augment)
    table: Tabular = field(default_factory=Tabular)
    policy: Policy = field(default_factory=Policy)
    complete: Complete = field(default_factory=Complete)
    match: Match = field(default_factory=Match)
    detect: Detect = field(default_factory=Detect)
    segment: Segment = field(default_factory=Segment)
    cloud: Cloud = field(default_factory=Cloud)
    series: Series = field(default_factory=Series)
    text: Text = field(default_factory=Text)
    shards: Shards = field(default_factory=Shards)

    def __post_init__(self) -> None:
        _split_lists(self, "coords", "features", "unseen", "trackers")
        _split_lists(self.segment, "ignore")
        _split_lists(self.text, "columns")
        if self.epochs is not None and self.minutes is not None:
            raise ConfigError("Give epochs or minutes, not both.")
        if self.augment.offset_crop and self.augment.crop:
            raise ConfigError("Give augment.offset_crop or augment.crop, not both.")


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Lay settings over others, section by section. A new length of training replaces the old, in either unit."""
    merged = dict(base)
    if changes.get("epochs") is not None or changes.get("minutes") is not None:
        merged.update(epochs=None, minutes=None)
    for key, value in changes.items():
        section, _, rest = str(key).partition(".")
        value = {rest: value} if rest else value
        old = merged.get(section)
        merged[section] = {**old, **value} if isinstance(value, Mapping) and isinstance(old, Mapping) else value
    return merged


def from_dict(kind: type[Settings], values: Any, prefix: str = "") -> Settings:
    """Build settings from plain data, checking every name, type and range."""
    if not isinstance(values, Mapping):
        raise ConfigError(f"{prefix.rstrip('.')} must be a section of names and values; got {values!r}.")
    hints, fields = get_type_hints(kind), kind.__dataclass_fields__  # type: ignore[attr-defined]
    known = {}
    for key, value in values.items():
        if key not in hints:
            raise ConfigError(unknown_name("setting", f"{prefix}{key}", [prefix + name for name in hints]))
        known[key] = value = checked(value, hints[key], prefix + key)
        if value is not None and "range" in fields[key].metadata:
            _check_range(prefix + key, value, *fields[key].metadata["range"])
    return kind(**known)


def _check_range(name: str, value: Any, low: float, high: float, open_ends: bool) -> None:
    for number in value if isinstance(value, tuple) else [value]:
        if not (low < number < high if open_ends else low <= number <= high):
            above, below = ("above", "below") if open_ends else ("at least", "at most")
            limit = f" and {below} {high}" if high < math.inf else ""
            raise ConfigError(f"{name} must be {above} {low}{limit}; got {value}.")


def checked(value: Any, hint: Any, name: str) -> Any:
    """`value` as the annotated type, or an error that names it. Types that settings never use pass unchecked."""
    if isinstance(hint, type) and is_dataclass(hint):
        return value if isinstance(value, hint) else from_dict(hint, value, f"{name}.")
    choices = get_args(hint) if get_origin(hint) in (Union, types.UnionType) else (hint,)
    for choice in choices:
        with contextlib.suppress(ValueError, OverflowError):
            return _convert(value, choice)
    wanted = " or ".join(_describe(choice) for choice in choices if choice is not types.NoneType)
    raise ConfigError(f"{name} must be {wanted}; got {value!r}.")


def _convert(value: Any, hint: Any) -> Any:
    origin, is_flag = get_origin(hint), isinstance(value, bool)
    if hint is float and isinstance(value, numbers.Real | str) and not is_flag and math.isfinite(float(value)):
        return float(value)  # Text too, because YAML 1.1 reads 1e-3 as text.
    if hint is int and isinstance(value, numbers.Real | str) and not is_flag and float(value).is_integer():
        return int(float(value))
    if hint is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if origin is tuple and isinstance(value, list | tuple):
        parts = [get_args(hint)[0]] * len(value) if ... in get_args(hint) else get_args(hint)
        return tuple(_convert(item, part) for item, part in zip(value, parts, strict=True))
    if origin is Literal:
        fits = value in get_args(hint) and not is_flag
    elif hint in (bool, types.NoneType) or origin is dict:
        fits = isinstance(value, origin or hint)
    else:
        fits = hint not in (int, float, str) and origin is not tuple
    if not fits:
        raise ValueError
    return value


def _describe(hint: Any) -> str:
    if get_origin(hint) is Literal:
        return "one of " + ", ".join(map(str, get_args(hint)))
    if get_args(hint) == (str, ...):
        return "a list of names"
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", tuple: "a pair of numbers"}
    return words.get(get_origin(hint) or hint, "a section of names and values")


def unknown_name(kind: str, name: str, known: Iterable[str], *, listed: bool = True) -> str:
    known = list(known)
    longer = [other for other in known if other.startswith(f"{name}_")]
    if near := difflib.get_close_matches(str(name), known, 3) or longer[:3]:
        return f"There is no {kind} named {name!r}. Did you mean {' or '.join(near)}?"
    return f"There is no {kind} named {name!r}." + (f" Choose from: {', '.join(known)}." if listed else "")
