"""What `eval` scores of any kind of data, so that a figure never quietly includes what the model was trained on."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from foveal.config import checked, unknown_name
from foveal.data.dataset import SPLITS, Dataset, Record
from foveal.data.job import Job
from foveal.data.seen import Recognise, merged, runs_of
from foveal.data.split_names import split_named
from foveal.errors import ConfigError, DatasetError
from foveal.text import counted, format_names, printable


class Evaluation:
    """One call of `evaluate`: what was asked for, what the model has seen, and what was scored in the end."""

    def __init__(
        self, job: Job, split: str | None, model: Path, record: Mapping[str, Any], recognise: Recognise
    ) -> None:
        if checked(split, str | None, "split") not in (None, "all") and not split_named(str(split)):
            raise ConfigError(unknown_name("split", str(split), [*SPLITS, "all"]))
        self.job, self.asked, self.model, self.record = job, split and (split_named(split) or "all"), model, record
        self._recognise = recognise
        self.trained: set[str] = set()  # With `held_out`, the digests of the inputs that were recognised.
        self.held_out: set[str] = set()
        self.split, self.skipped, self.seen = "all", 0, 0

    def note(self, *notes: str) -> None:
        for note in notes:
            self.job.console.say(f"Note: {note}")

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

    def select(self, data: Dataset, inspect: Callable[[Dataset, Job], Dataset], noun: str) -> Dataset:
        """With the one split "all", of the records to score. Only the splits that are needed are inspected."""
        wanted = {name: data.splits[name] for name in self.choose_split(data.splits, data.source)}
        data = inspect(replace(data, splits=wanted), self.job)
        self.skipped = data.skipped
        self.note(*data.notes)
        return replace(data, splits={"all": self.choose(data, noun)}, notes=[])

    def choose(self, data: Dataset, noun: str) -> list[Record]:
        """Of the splits that `choose_split` named. From the model's own unsplit data, what it was not trained on."""
        records = data.records
        own, mostly_known = self.recognise(records)
        unseen = [x for x in records if x.digest not in self.trained or (mostly_known[0] and x.digest in own)]
        if self.split == "val" and "val" not in data.splits:
            if not (records := [record for record in records if record.digest in (own or self.held_out)]):
                raise DatasetError(
                    f"{printable(data.source)} has no val split, nor what {self.model} held out. Use --split all."
                )
        elif self.asked is None and self.split == "all" and unseen and any(mostly_known):
            records, self.split = unseen, "val" if all(x.digest in own for x in unseen) else "unseen"
            self.note(
                f"The model was trained on this data, so only the {counted(len(unseen), noun)} that it did not train "
                "on count. --split all scores them all."
            )
        self.account([record.digest for record in records], noun)
        return records

    def recognise(self, records: Sequence[Record]) -> tuple[set[str], list[bool]]:
        """Look for them in the model's own run, and then in each that it started from.

        Returns the digests that its own run held out, and for each run whether most of its training data is here.
        """
        found = [self._recognise(records, run) for run in runs_of(self.record)]
        for digest, side in merged(found).items():
            (self.trained if side == "train" else self.held_out).add(digest)
        counts = zip((list(sides.values()).count("train") for sides in found), runs_of(self.record), strict=True)
        own = {digest for digest, side in found[0].items() if side == "val"}
        return own, [2 * count > len(set(run["train"])) for count, run in counts]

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
        if published := self.record["published"]:
            self.note(
                "A published model has no record of what it was trained on, so foveal cannot know whether any of "
                "this data was. If it was, the score flatters the model."
            )
        seen = None if published else self.seen
        return {"split": self.split, "skipped": self.skipped, "seen_in_training": seen, **scores}
