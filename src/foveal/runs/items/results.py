"""What a run on clouds, series or texts leaves: its scores and its report."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from foveal.config import TrainConfig
from foveal.console import Console
from foveal.data.items import NOUNS, Item
from foveal.data.modalities.items.batches import ItemBatches
from foveal.data.modalities.items.coding import Coded
from foveal.data.modalities.items.item_set import ItemSet
from foveal.engine.facts import page_facts
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.models.items.model import ItemModel
from foveal.report.classification import Sample, classification_report
from foveal.report.colours import distinct_colours
from foveal.report.segmentation import Comparison, segmentation_report
from foveal.runs.images.data import data_name
from foveal.runs.items.data import UNITS, ItemData
from foveal.runs.items.pictures import picture
from foveal.storage import files, folder
from foveal.tasks import classify
from foveal.tasks.items import judge, log_probabilities, tally
from foveal.tasks.segment import Tally
from foveal.text import printable

_MISTAKES, _EXAMPLES, _TRIPLES = 24, 12, 4


def conclude(
    out: Path,
    model: ItemModel,
    data: ItemData,
    sets: Mapping[str, ItemSet],
    batches: ItemBatches,
    config: TrainConfig,
    *,
    state: State,
    facts: Mapping[str, str],
    console: Console,
) -> Run:
    """Score the model as it was saved, so that `eval` gives the same figures. This is the test split's only use."""
    model.eval().load_own_state(files.read_tensors(out / folder.WEIGHTS))
    name = data_name(data.items.source)
    shared = page_facts(config, name, state.progress, facts, data.items.notes)
    shared |= {"train_counts": data.counts, "noun": NOUNS[model.kind]}
    held = {split: items for split, items in sets.items() if split != "train"}
    with console.counting("Scoring", sum(map(len, held.values()))) as advance:
        found: dict[str, Any] = {
            split: tally(model, items, data.labels, advance) if data.each else judge(model, items, advance)
            for split, items in held.items()
        }
    scores = {split: x.scores() if data.each else classify.score(x, data.labels) for split, x in found.items()}
    shown, shared["scores"] = headline_split(scores), scores
    if data.each:
        page = _page_of_elements(model, data, held[shown], found[shown], batches, shared)
    else:
        page = _page_of_wholes(data, held[shown], found[shown], batches, shared)
    described = {"name": name, "fingerprint": data.fingerprint("train", "val", "test")}
    typical = int(np.median([coded.length for coded in sets["train"].coded]))
    return finish(out, state.progress, page, data=described, skipped=data.items.skipped, scores=scores, length=typical)


def _name(item: Item, data: ItemData) -> str:
    path, root = Path(item.name), data.items.source
    return printable(path.relative_to(root) if path != root and path.is_relative_to(root) else item.name)


def _augmented(batches: ItemBatches, indices: list[int]) -> list[tuple[Coded, np.ndarray]]:
    singles = (batches.augmented([index]) for index in indices)
    return [
        (Coded(x.values[0].numpy(), x.times[0].numpy() if x.times.numel() else None), x.targets[0].numpy())
        for x in singles
    ]


def _page_of_wholes(
    data: ItemData, shown: ItemSet, outcome: classify.Outcome, batches: ItemBatches, shared: dict[str, Any]
) -> str:
    train = batches.items

    def card(items: ItemSet, index: int, sample: Coded, *more: Any) -> Sample:
        item = items.items[index]
        return Sample(picture(sample, items.coding), _name(item, data), str(item.label), *more)

    mistakes = [
        card(shown, i, shown.coded[i], data.labels[outcome.predicted[i]], float(outcome.confidence[i]))
        for i in classify.worst_mistakes(outcome, _MISTAKES)
    ]
    targets = torch.tensor(train.targets)
    order = targets.argsort(stable=True)
    examples = order[classify.one_of_each(targets[order], _EXAMPLES)].tolist()
    changed = [] if data.items.kind == "text" else _augmented(batches, examples)
    return classification_report(
        **shared,
        mistakes=mistakes,
        inputs=[card(train, i, train.coded[i]) for i in examples],
        augmented=[card(train, i, sample) for i, (sample, _) in zip(examples, changed, strict=False)],
    )


def _page_of_elements(
    model: ItemModel, data: ItemData, shown: ItemSet, found: Tally, batches: ItemBatches, shared: dict[str, Any]
) -> str:
    colours = distinct_colours(len(data.labels))

    def drawn(sample: Coded, labels: np.ndarray) -> Any:
        return picture(sample, shown.coding, labels, colours)

    def triple(index: int) -> Comparison:
        item, sample = shown.items[index], shown.coded[index]
        ((_, logs),) = log_probabilities(model, ItemSet([item], data.items, shown.coding, None, each=True))
        truth, predicted = drawn(sample, shown.targets[index]), drawn(sample, logs.argmax(1).numpy())
        return Comparison(_name(item, data), None, truth, predicted, found.accuracies[index])

    worst, typical = ([triple(index) for index in indices] for indices in found.worst_and_typical(_TRIPLES))
    examples = batches.owners[np.linspace(0, len(batches.owners) - 1, min(8, len(batches.owners))).astype(int)].tolist()
    augmented = [drawn(*pair) for pair in _augmented(batches, examples)]
    more: dict[str, Any] = {"worst": worst, "typical": typical, "augmented": augmented, "unit": UNITS[model.kind]}
    return segmentation_report(**shared, colours=colours, **more)
