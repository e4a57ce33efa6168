"""What `eval` scores of any kind of data, so that a figure never quietly includes what the model was trained on."""

import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from foveal.config import checked, unknown_name
from foveal.console import Console
from foveal.data.labelled import SPLITS
from foveal.data.layouts.split_names import split_named
from foveal.errors import ConfigError, DatasetError
from foveal.storage import files, folder
from foveal.text import counted, format_names, printable

Member = TypeVar("Member")

_NAMES = tuple[str, ...]
_OF_SHARDS = {"train": _NAMES, "first": int, "fraction": float, "seed": int, "names": _NAMES}


class Evaluation:
    """One call of `evaluate`: what was asked for, what the model has seen, and what was scored in the end."""

    def __init__(self, model: Path, split: str | None, *, skip_unreadable: bool = False, quiet: bool = False) -> None:
        if checked(split, str | None, "split") not in (None, "all") and not split_named(str(split)):
            raise ConfigError(unknown_name("split", str(split), [*SPLITS, "all"]))
        self.asked = split and (split_named(split) or "all")
        self.model, self.record, self.skip_unreadable = model, read_record(model), skip_unreadable
        self.trained, self.held_out = set(self.record["train"]), set(self.record["val"])
        self.console, self.split, self.skipped, self.seen = Console(quiet), "all", 0, 0
        self.blind = self.record[folder.PUBLISHED]

    def note(self, *notes: str) -> None:
        for note in notes:
            self.console.say(f"Note: {note}")

    def choose_split(self, splits: Collection[str], source: object, *, recover: bool = True) -> list[str]:
        """The one asked for, or else test, val or all. Returns the data's own splits that must be read for it.

        With `recover`, data that has no validation split may hold what training took for one.
        """
        self.split = self.asked or next((name for name in ("test", "val") if name in splits), "all")
        if self.split in splits:
            return [self.split]
        if self.split == "all":
            return list(splits)
        if self.split == "val" and recover and "train" in splits:
            return ["train"]
        raise DatasetError(f"{printable(source)} has no {self.split} split. Choose from: {', '.join(splits)}, all.")

    def choose(
        self, splits: Mapping[str, Sequence[Member]], digest: Callable[[Member], str], source: object, noun: str
    ) -> list[Member]:
        """Of the splits that `choose_split` named. From the model's own unsplit data, what it was not trained on."""
        members = [(member, digest(member)) for part in splits.values() for member in part]
        unseen = [pair for pair in members if pair[1] not in self.trained]
        mostly_known = 2 * len(self.trained.intersection(own for _, own in members)) > len(self.trained)
        if self.split == "val" and "val" not in splits:
            if not (members := [pair for pair in members if pair[1] in self.held_out]):
                raise DatasetError(
                    f"{printable(source)} has no val split, nor what {self.model} held out. Use --split all."
                )
        elif self.asked is None and self.split == "all" and unseen and mostly_known:
            members, self.split = unseen, "val" if all(own in self.held_out for _, own in unseen) else "unseen"
            self.note(
                f"The model was trained on this data, so only the {counted(len(unseen), noun)} that it did not train "
                "on count. --split all scores them all."
            )
        self.account([own for _, own in members], noun)
        return [member for member, _ in members]

    def account(self, digests: Sequence[str], noun: str) -> None:
        """Count what the model has seen of what is scored, and say so."""
        count, self.seen = counted(len(digests), noun), sum(digest in self.trained for digest in digests)
        if chose := sum(digest in self.held_out and digest not in self.trained for digest in digests):
            self.note(f"{chose:,} of the {count} also chose the model, so the score is optimistic.")
        if self.seen:
            self.note(f"The model was trained on {self.seen:,} of the {count}, which flatters it.")

    def labels(self, classes: Sequence[str], present: Iterable[str], source: object) -> list[str]:
        """The model's classes, then any that its own data had only outside training. No other may be present."""
        labels = list(dict.fromkeys([*classes, *self.record["untrained"]]))
        if unknown := sorted(set(present) - set(labels)):
            raise DatasetError(
                f"{printable(source)} has classes that the model was not trained on: {format_names(unknown, 10)}. "
                f"Remove them, or rename them to one of: {format_names(classes, 20)}."
            )
        return labels

    def result(self, scores: Mapping[str, Any]) -> dict[str, Any]:
        if self.blind:
            self.note(
                "A published model has no record of what it was trained on, so foveal cannot know whether any of "
                "this data was. If it was, the score flatters the model."
            )
        seen = None if self.blind else self.seen
        return {"split": self.split, "skipped": self.skipped, "seen_in_training": seen, **scores}


def read_record(model: Path) -> dict[str, Any]:
    """The digests of what a model was trained and validated on, and the classes that it was not trained on."""
    path = folder.current(model, folder.SPLITS)
    record, config = files.read_json(path) if path.exists() else {}, folder.read_config(model)
    if folder.PUBLISHED in config:  # It keeps the names of classes alone. A table's rows are their own record.
        path = folder.current(model, folder.CONFIG)
        with files.reading(path):
            record = dict(config[folder.PUBLISHED]["record"])
    if "splits" in config and not path.exists():
        warnings.warn(
            f"{path} is missing, so what the model was trained on cannot be told from new data, and scores may "
            "flatter it. Restore the file.",
            stacklevel=2,
        )
    with files.reading(path):
        if path.exists() and "checksum" in config and config.get("splits") not in (None, folder.checksum(record)):
            raise ValueError("it was edited, or belongs to another run")
        for key in ("train", "val", "untrained", "adopted"):
            if not isinstance(names := record.setdefault(key, []), list) or not all(type(x) is str for x in names):
                raise ValueError(f"its {key} is not a list of names")
        if "shards" in record:
            shards = {key: checked(record["shards"][key], hint, f"shards.{key}") for key, hint in _OF_SHARDS.items()}
            if not 0 <= shards["fraction"] < 1:
                raise ValueError("its shards.fraction is not from 0 to 1")
            record["shards"] |= {key: shards[key] for key in ("fraction", "seed")}
    return record | {folder.PUBLISHED: folder.PUBLISHED in config and config["task"] != "regress"}
