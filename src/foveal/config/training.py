"""The settings of a whole run, and how one set overrides another."""

# ruff: noqa: RUF009  (`_section` gives a field with a factory, so no default is shared.)

import codecs
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Literal

from foveal.config.checking import setting, within
from foveal.config.jobs import JOBS, image_tasks, modalities, tasks
from foveal.config.learning import WITH_BACKBONE, Adapt, Augment, Input, Optim, Policy
from foveal.config.tasks import Cloud, Complete, Detect, Match, Segment, Series, Shards, Tabular, Text
from foveal.errors import ConfigError


def _section(kind: type, scope: frozenset[tuple[str, str]] = JOBS) -> Any:
    """`scope` holds for each of its settings that declares none."""
    return field(default_factory=kind, metadata={"scope": scope})


def _split_lists(settings: Any, *keys: str) -> None:
    for key in keys:
        if isinstance(names := getattr(settings, key), str):
            object.__setattr__(settings, key, tuple(filter(None, map(str.strip, names.split(",")))))


def codec_name(encoding: str | None) -> str | None:
    """Python's own name for it."""
    if encoding is None:
        return None
    try:
        b"\0\0\0\0".decode(encoding, "replace")  # Refuses codecs, such as zlib, that give no text.
        return codecs.lookup(encoding).name
    except (LookupError, ValueError, TypeError):
        raise ConfigError(
            f"There is no encoding named {encoding!r}. Give one like utf-8, cp1251 or shift_jis."
        ) from None


def _band_numbers(given: Any) -> tuple[int, ...] | None:
    if given is None:
        return None
    words = [str(word).strip() for word in (given if isinstance(given, tuple | list) else str(given).split(","))]
    if not words or not all(word.isdecimal() and len(word) < 7 and int(word) for word in words):
        raise ConfigError(f"bands must be numbers that count from 1, as in 4,3,2; got {given!r:.60}.")
    return tuple(map(int, words))


def _recalls(given: Any) -> tuple[str, ...] | None:
    """Each as CLASS=X. A class's name may hold commas, and X may be a percentage."""
    if isinstance(given, dict):
        given = [f"{name}={recall}" for name, recall in given.items()]
    found: dict[str, float] = {}
    for word in re.split(r"(?<=[\d%]),(?=[^=]*=)", given) if isinstance(given, str) else given or ():
        parts = re.fullmatch(r"\s*(.*\S)\s*=\s*(\d{0,3}\.?\d{1,9}) ?(%?)\s*", word)
        if not parts or not 0 < (recall := round(float(parts[2]) / (100 if parts[3] else 1), 12)) <= 1:
            raise ConfigError(
                f"recall must be a class and a fraction above 0 and at most 1, as in crack=0.99; got {word!r:.60}."
            )
        if found.setdefault(parts[1], recall) != recall:
            raise ConfigError(f"recall is given twice for {parts[1]!r:.60}. Keep one.")
    return tuple(f"{name}={recall}" for name, recall in found.items()) or None


@dataclass(frozen=True)
class TrainConfig:
    """What to train, and for how long.

    Args:
        model: A name from `foveal models`; for large images tiles, topk or abmil; or for a table kriging. Default: one
            that suits the data.
        backbone: A pretrained model's hub name or folder. Default: facebook/dinov2-small; for labelled photos SigLIP 2
            if that is better and there is time; for boxes OWL-ViT with SigLIP, as OWL+SIGLIP.
        text_encoder: For captions: a hub name or folder. Default: sentence-transformers/all-MiniLM-L6-v2.
        init: A model folder or hub name to start from. Its head is replaced if the classes differ.
        epochs: Passes over the training data. Default: by the size of the data.
        minutes: A time budget for the whole run, in place of epochs. The learning-rate schedule adapts to it.
        task: classify, segment, regress, match, detect or complete. Default: what the data suggests.
        target: A table's column to predict.
        coords: A table's columns that say where or when.
        features: Other columns to predict from, which every query must then have. For series, the channels.
        missing: What stands for a missing value in a table or series, or none. Default: codes like -9999 that lie far
            from a column's other values.
        encoding: That of every text file, such as cp1251 or shift_jis. Default: recognised for each file.
        unseen: For boxes and completion: classes to hold out of training and evaluate separately.
        group: What stays on one side of the validation split: a column's value, the folder, or what a regular
            expression matches in a path. Default: clips, overlapping windows and repeated places. With none,
            only copies do.
        folds: Cross-validate. The model validates on the first of this many folds, and one more is trained for each
            of the others, in folds/ of its folder. For labels, it lists those that are probably wrong.
        recall: Save a threshold that catches this fraction of a class, as in crack=0.99, and say what that costs.
        multi_label: Whether an input can have several labels, as in cat;dog. Default: as the labels suggest.
        bands: The bands of each image to read, counted from 1, as in 4,3,2. Default: all.
        image_size: A side, or height and width, as in 96x128. Default: by the images.
        scale: Read each image in tiles, at this fraction of its own resolution. Default: chosen from the data, and
            ordinary photos are shrunk whole.
        batch_size: Inputs in each step, or for retreever samples of a table. Default: by the size of the data.
        lr: The peak learning rate. Default: by the optimizer and the model.
        seed: Seeds the initial weights, the held-out split, the data order and the augmentation.
        device: cpu, cuda, cuda:1, mps ... auto is CUDA if there is one, or else the CPU.
        precision: auto is bf16 or else fp16 on CUDA. On a CPU it is float32, with int16 for a frozen backbone
            where that agrees.
        skip_unreadable: Skip and count the files that cannot be read, rather than stop.
        save_every: Seconds between the checkpoints that --resume needs.
        shard: Shard the weights across the processes. Default: from 500 million trainable parameters.
        trackers: Also log to tensorboard, wandb, mlflow ...
        arch: An option of the model, as in --arch.depth 6, --arch.stride 2 or --arch.num_prompts 20.
    """

    model: str | None = setting(None, common=True)
    backbone: str | None = setting(None, scope=WITH_BACKBONE, metavar="BACKBONE", common=True)
    text_encoder: str | None = setting(None, scope=tasks("match"), metavar="ENCODER")
    init: str | None = setting(None, metavar="MODEL")
    epochs: int | None = within(1, 10**7, default=None, common=True)
    minutes: float | None = within(0, default=None, open_ends=True, common=True)
    task: str | None = setting(None, common=True)
    target: str | None = setting(None, scope=modalities("table", "series", "text"), metavar="COL", common=True)
    coords: tuple[str, ...] | str | None = setting(None, scope=modalities("table"), metavar="COL,...", common=True)
    features: tuple[str, ...] | str | None = setting(None, scope=modalities("table", "series"), metavar="COL,...")
    missing: tuple[str | float, ...] | str | float | None = setting(
        None, scope=modalities("table", "series"), metavar="VALUE,..."
    )
    encoding: str | None = setting(None, metavar="NAME")
    unseen: tuple[str, ...] | str | None = setting(None, scope=tasks("detect", "complete"), metavar="CLASS,...")
    group: str | None = setting(None, metavar="COL|folder|REGEX")
    folds: int | None = within(2, 100, default=None, metavar="K")
    recall: tuple[str, ...] | str | dict[str, Any] | None = setting(
        None, scope=tasks("classify"), metavar="CLASS=X,..."
    )
    multi_label: bool | None = setting(None, scope=tasks("classify"))
    bands: tuple[int, ...] | str | int | None = setting(None, scope=modalities("images"), metavar="N,...")
    image_size: int | tuple[int, int] | None = within(
        1, 8192, default=None, scope=modalities("images"), metavar="SIZE", common=True
    )
    scale: float | None = within(2**-8, 4, default=None, scope=image_tasks("classify", "segment"), common=True)
    batch_size: int | None = within(1, 2**20, default=None, common=True)
    lr: float | None = within(0, default=None, open_ends=True, common=True)
    seed: int = within(0, 2**32 - 1, default=0)
    device: str = setting("auto", runtime=True, common=True)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    skip_unreadable: bool = setting(False, scope=modalities("images", "clouds"), runtime=True)
    save_every: float = within(0, default=60.0, runtime=True)
    shard: bool | None = setting(None, runtime=True)
    trackers: tuple[str, ...] | str | None = setting(None, runtime=True)
    arch: dict[str, Any] = field(default_factory=dict, metadata={"metavar": "VALUE"})
    adapt: Adapt = _section(Adapt, image_tasks("classify", "segment", "match"))
    optim: Optim = _section(Optim)
    input: Input = _section(Input, image_tasks("classify", "segment", "match"))
    augment: Augment = _section(Augment, image_tasks("classify", "segment", "match"))
    table: Tabular = _section(Tabular, modalities("table"))
    policy: Policy = _section(Policy, tasks("regress", "complete") | (tasks("segment") & modalities("series")))
    complete: Complete = _section(Complete, tasks("complete"))
    match: Match = _section(Match, tasks("match"))
    detect: Detect = _section(Detect, tasks("detect"))
    segment: Segment = _section(Segment, tasks("segment"))
    cloud: Cloud = _section(Cloud, modalities("clouds"))
    series: Series = _section(Series, modalities("series"))
    text: Text = _section(Text, modalities("text"))
    shards: Shards = _section(Shards, image_tasks("classify", "match"))

    def __post_init__(self) -> None:
        if self.missing is not None:
            given = self.missing if isinstance(self.missing, tuple) else [self.missing]
            object.__setattr__(self, "missing", ",".join(map(str, given)))
        object.__setattr__(self, "encoding", codec_name(self.encoding))
        _split_lists(self, "missing", "coords", "features", "unseen", "trackers")
        object.__setattr__(self, "bands", _band_numbers(self.bands))
        object.__setattr__(self, "recall", _recalls(self.recall))
        if self.recall and self.input.train_on_val:
            raise ConfigError("recall needs data that is not trained on. Leave out --input.train-on-val.")
        _split_lists(self.segment, "ignore")
        _split_lists(self.text, "columns")
        if self.epochs is not None and self.minutes is not None:
            raise ConfigError("Give epochs or minutes, not both.")
        if self.augment.offset_crop and self.augment.crop:
            raise ConfigError("Give augment.offset_crop or augment.crop, not both.")


_TOP = {top.name: top for top in fields(TrainConfig)}
SECTIONS: dict[str, Any] = {name: top.type for name, top in _TOP.items() if is_dataclass(top.type)}
# Each setting's field, and the jobs on which it has an effect, by its dotted name.
SETTINGS = {name: top for name, top in _TOP.items() if name not in SECTIONS}
SETTINGS |= {f"{name}.{inner.name}": inner for name, kind in SECTIONS.items() for inner in fields(kind)}
SCOPES = {
    key: own.metadata.get("scope") or _TOP[key.partition(".")[0]].metadata.get("scope", JOBS)
    for key, own in SETTINGS.items()
}


def overlay(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Override settings, section by section. A new length of training replaces the old, in either unit."""
    merged = dict(base)
    if changes.get("epochs") is not None or changes.get("minutes") is not None:
        merged.update(epochs=None, minutes=None)
    for key, value in changes.items():
        section, _, rest = str(key).partition(".")
        value = {rest: value} if rest else value
        old = merged.get(section)
        merged[section] = {**old, **value} if isinstance(value, Mapping) and isinstance(old, Mapping) else value
    return merged


def flatten(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each setting under its dotted name."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from ((f"{key}.{name}", inner) for name, inner in value.items())
        else:
            yield key, value
