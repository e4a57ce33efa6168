"""Scores of a model of clouds, series or texts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from foveal.data.items import NOUNS
from foveal.data.modalities.items.item_set import ItemSet
from foveal.data.modalities.items.splits import Digests, label_counts, make_splits
from foveal.engine.evaluation import Evaluation
from foveal.runs.items.data import labelled_for, read_items
from foveal.runs.items.saved import Saved
from foveal.tasks import classify
from foveal.tasks.items import judge, tally


def scores_of(saved: Saved, source: str, evaluation: Evaluation) -> Mapping[str, Any]:
    model, console, each = saved.model, evaluation.console, saved.model.task == "segment"
    settings = replace(saved.settings, skip_unreadable=evaluation.skip_unreadable)
    data, _ = labelled_for(read_items(source, settings, console, saved.columns), model.task, fixed=True)
    evaluation.note(*data.notes)
    digests, evaluation.skipped = Digests(data), data.skipped
    same = digests.fingerprint(data, "train", "val") == evaluation.record.get("data")
    if same and evaluation.asked != "all":
        data = make_splits(data, settings, digests)  # As in training, which may have cut series.
    splits = {name: data.splits[name] for name in evaluation.choose_split(data.splits, source)}
    chosen = evaluation.choose(splits, digests, source, NOUNS[data.kind])
    if same and evaluation.split == "all" and not evaluation.seen:  # Training cut its series, so no digest shows it.
        evaluation.note("The model was trained on most of this data, which flatters it.")
    evaluation.note(*saved.coding.doubts(chosen, data.channels))
    present = label_counts(replace(data, splits={"all": chosen}), "all", each=each)
    labels = evaluation.labels(saved.classes, present, source)
    items = ItemSet(chosen, data, saved.coding, labels, each=each)
    with console.counting("Scoring", len(items)) as advance:
        if each:
            return tally(model, items, labels, advance).scores()
        return classify.score(judge(model, items, advance), labels)
