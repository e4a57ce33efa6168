"""The sections of settings that several tasks share. Their docstrings are the flags' help."""

from dataclasses import dataclass
from typing import Literal

from foveal.config.checking import within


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
    weight_decay: float = within(0, default=0.05)
    clip_norm: float = within(0, default=1.0)
    accumulate: int = within(1, 2**20, default=1)
    checkpointing: bool = False
    warmup: float = within(0, 1, default=0.05)
    warmup_lr: float = within(0, default=1e-6)
    min_lr: float = within(0, default=1e-5)
    drop_at: float | None = within(0, 1, default=None)
    loss: Literal["ce", "bce"] = "ce"
    smoothing: float = within(0, 1, default=0.1)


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
    val_fraction: float = within(0, 1, default=0.1, open_ends=True)
    train_on_val: bool = False
    balance: bool | None = None
    cache_gb: float = within(0, default=2.0)
    workers: int | None = within(0, 1024, default=None)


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

    window: float = within(0.1, 1, default=1.0)
    shrink: float = within(0, 0.9, default=0.15)
    jitter: float = within(0, 1, default=0.5)
    flip: bool = False
    crop: bool = False
    offset_crop: bool = False
    three_augment: bool = False
    rand_augment: int = within(0, 10, default=0)
    erase: float = within(0, 1, default=0.0)
    repeat: int = within(1, 1024, default=1)
    mixup: float = within(0, default=0.0)
    cutmix: float = within(0, default=0.0)
    mix_share: float = within(0, 1, default=1.0)


@dataclass(frozen=True)
class Adapt:
    """How a pretrained backbone is adapted. --lr is the rate of the prompts, or of the backbone in fine-tuning.

    Args:
        paper: Leave out what foveal adds to the papers: the switches below, windows and its --arch defaults.
        fallback: Save the baseline if it validates better: the linear probe, the untrained search, or --init's model.
        back_off: If the training loss rises, go back to the best weights and lower the learning rate.
        calibrate: Start the prompts as patch tokens of the data, and scale them to each block.
        start_from_probe: Start the head as the fitted linear probe.
        refit: After training, fit the head again by logistic regression, and keep it if validation prefers it.
        head_lr: The head's highest learning rate. Default: by the number of classes, or --lr with sgd.
        unit_lr: The same for LSPT's recurrent unit and GaPT's temperatures. Default: by the method, or --lr with sgd.
    """

    paper: bool = False
    fallback: bool = True
    back_off: bool = True
    calibrate: bool = True
    start_from_probe: bool = True
    refit: bool = True
    head_lr: float | None = within(0, default=None)
    unit_lr: float | None = within(0, default=None)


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

    policy_weight: float = within(0, default=0.1)
    full_weight: float = within(0, default=0.0)
    entropy_weight: float = within(0, default=0.01)
    baseline: Literal["mean", "full", "none"] = "full"
    gumbel: float | None = within(0, default=None, open_ends=True)
