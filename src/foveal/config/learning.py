"""The sections of settings that several tasks share. Their docstrings are the flags' help."""

from dataclasses import dataclass
from typing import Literal

from foveal.config.checking import setting, within
from foveal.config.jobs import JOBS, image_tasks, modalities, tasks

WITH_BACKBONE = image_tasks("classify", "segment", "match", "detect")

LEARNING_RATES = {"muon": 5e-3, "adamw": 2e-3, "lamb": 2.5e-3, "sgd": 0.1}  # For a small model from scratch.


@dataclass(frozen=True)
class Optim:
    """The optimizer, the learning-rate schedule and the loss.

    Args:
        name: muon is AdamW with orthogonalized updates of matrices. lamb caps its trust ratio at 1. sgd has momentum
            0.9.
        weight_decay: Applied to parameters of two or more dimensions.
        clip_norm: Clip the global gradient norm to this; 0 for no clipping.
        accumulate: Gradient accumulation: split each batch into this many micro-batches, to save memory.
        checkpointing: Activation checkpointing: recompute each layer in the backward pass, to save memory.
        compile: Run the steps through torch.compile, and on a GPU as CUDA graphs. The first steps take minutes.
        warmup: The fraction of training over which the learning rate rises.
        warmup_lr: The learning rate at the start of the warmup.
        min_lr: The learning rate at the end of the cosine decay.
        drop_at: Step decay in place of the cosine: divide the learning rate by 10 after this fraction of training.
        loss: ce is cross-entropy; bce is binary cross-entropy, averaged over classes.
        smoothing: Label smoothing.
    """

    name: Literal["muon", "adamw", "lamb", "sgd"] = "muon"
    weight_decay: float = within(0, default=0.05)
    clip_norm: float = within(0, default=1.0)
    accumulate: int = within(1, 2**20, default=1, scope=JOBS - tasks("match"), runtime=True)
    checkpointing: bool = setting(False, scope=tasks("classify", "segment", "match"), runtime=True)
    compile: bool = setting(False, scope=tasks("classify", "segment"), runtime=True)
    warmup: float = within(0, 1, default=0.05)
    warmup_lr: float = within(0, default=1e-6)
    min_lr: float = within(0, default=1e-5)
    drop_at: float | None = within(0, 1, default=None)
    loss: Literal["ce", "bce"] = setting("ce", scope=tasks("classify"))
    smoothing: float = within(0, 1, default=0.1, scope=tasks("classify"))


@dataclass(frozen=True)
class Input:
    """What the inputs are, how they are split and sampled, and how images are resized.

    Args:
        kind: The modality: images, clouds, series or text. Needed only if the data could be read in two ways.
        fit: pad and stretch keep the whole image; crop takes a centre crop, as the paper does. Default: pad.
        channels: 1 or 3. Default: the backbone's, or else 1 if every training image is greyscale.
        normalise: Use the mean and standard deviation of the data or of ImageNet. Default: data, or the backbone's.
        val_fraction: The fraction to hold out if the data has no validation split. A small table holds out twice the
            default.
        fold: With --folds, train only the model that validates on this one, counted from 1.
        train_on_val: Train on the validation data too, and keep the last model. For a final run with a test split.
        balance: Sample every class equally often. Default: when the largest is over 1.5 times the smallest.
        cache_gb: Decode the images once and cache them in memory, if they fit in this many gigabytes.
        workers: Worker processes that load the inputs which are not cached. Default: up to 8, by the number of cores.
    """

    kind: str | None = setting(None, scope=JOBS)
    fit: Literal["pad", "stretch", "crop"] | None = None
    channels: Literal[1, 3] | None = setting(None, scope=image_tasks("classify", "segment", "match", "complete"))
    normalise: Literal["data", "imagenet"] | None = None
    val_fraction: float = within(0, 1, default=0.1, open_ends=True, scope=JOBS)
    fold: int | None = within(1, 100, default=None, scope=JOBS)
    train_on_val: bool = setting(False, scope=JOBS - tasks("match", "regress"))
    balance: bool | None = setting(None, scope=tasks("classify"))
    cache_gb: float = within(0, default=2.0, scope=modalities("images"), runtime=True)
    workers: int | None = within(0, 1024, default=None, scope=JOBS - modalities("table"), runtime=True)


@dataclass(frozen=True)
class Augment:
    """Augmentation of training images. The defaults keep the whole image and never flip it.

    Args:
        window: Train on a random window with this fraction of each side, or of a series. Evaluation sees the whole.
        shrink: Shrink half of the images by up to this fraction, and place them anywhere in the frame.
        jitter: Colour jitter: change brightness, contrast and saturation by up to this fraction.
        flip: Flip half of the images horizontally.
        crop: Take a random resized crop of the original, as BiXT's paper does.
        offset_crop: Take the crop of --input.fit crop from a random position, as the FGVC protocol does.
        three_augment: 3-Augment: apply one of greyscale, solarization and blur.
        rand_augment: The magnitude of timm's RandAugment, up to 10; 0 for none.
        erase: Random erasing: the fraction of images in which a rectangle becomes noise.
        repeat: Repeated augmentation: a batch holds each of its images this many times. An epoch keeps its length.
        mixup: Mixup's alpha; 0 for none.
        cutmix: CutMix's alpha; 0 for none. With both, each batch gets one or the other.
        mix_share: The fraction of batches that get mixup or CutMix.
    """

    window: float = within(
        0.1, 1, default=1.0, scope=image_tasks("classify", "segment", "match") | modalities("series")
    )
    shrink: float = within(0, 0.9, default=0.15, scope=image_tasks("classify", "match"))
    jitter: float = within(0, 1, default=0.5)
    flip: bool = False
    crop: bool = setting(False, scope=image_tasks("classify", "match"))
    offset_crop: bool = setting(False, scope=image_tasks("classify", "match"))
    three_augment: bool = False
    rand_augment: int = within(0, 10, default=0, scope=image_tasks("classify", "match"))
    erase: float = within(0, 1, default=0.0, scope=image_tasks("classify", "match"))
    repeat: int = within(1, 1024, default=1, scope=image_tasks("classify"))
    mixup: float = within(0, default=0.0, scope=image_tasks("classify"))
    cutmix: float = within(0, default=0.0, scope=image_tasks("classify"))
    mix_share: float = within(0, 1, default=1.0, scope=image_tasks("classify"))


@dataclass(frozen=True)
class Adapt:
    """How a pretrained backbone is adapted. --lr is the learning rate of the adapter, or of the fine-tuned backbone.

    Args:
        paper: Leave out what foveal adds to the papers: the switches below, random crops and tuned model options.
        fallback: Save the baseline if it validates better: a linear probe, nearest neighbours, the untrained search ...
        back_off: If the training loss rises, go back to the best weights and lower the learning rate.
        calibrate: Initialize the prompts from patch tokens of the data, and scale them to each block.
        start_from_probe: Initialize the head from the fitted linear probe.
        refit: After training, refit the head by logistic regression, and keep it if it validates better.
        views: Fit the linear probe also on this many turned, zoomed and recoloured copies of each training image.
        head_lr: The head's peak learning rate. Default: by the number of classes, or --lr with sgd.
        unit_lr: The same for LSPT's recurrent unit and GaPT's temperatures. Default: by the method, or --lr with sgd.
    """

    paper: bool = False
    fallback: bool = setting(True, scope=JOBS)
    back_off: bool = setting(True, scope=WITH_BACKBONE)
    calibrate: bool = True
    start_from_probe: bool = setting(True, scope=image_tasks("classify", "segment"))
    refit: bool = setting(True, scope=image_tasks("classify"))
    views: int = within(0, 100, default=0, scope=image_tasks("classify"))
    head_lr: float | None = within(0, default=None)
    unit_lr: float | None = within(0, default=None)


@dataclass(frozen=True)
class Policy:
    """How ReTreever learns the policy that descends its tree.

    Args:
        policy_weight: The weight of the REINFORCE loss. The paper's is 1.
        full_weight: The weight of the loss from attending to every leaf, which costs context times queries. The
            paper's is 1.
        entropy_weight: The weight of the entropy bonus.
        baseline: Subtracted from the reward: the other queries' mean, also the reward from every leaf, or nothing.
        gumbel: A temperature, to train by Gumbel-softmax in place of REINFORCE.
    """

    policy_weight: float = within(0, default=0.1)
    full_weight: float = within(0, default=0.0)
    entropy_weight: float = within(0, default=0.01)
    baseline: Literal["mean", "full", "none"] = "full"
    gumbel: float | None = within(0, default=None, open_ends=True)
