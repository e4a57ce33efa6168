"""Training on point clouds, series or texts."""

from dataclasses import replace
from statistics import median
from typing import Any

from foveal.bench.costs import count_parameters
from foveal.config.resolve import require_applicable
from foveal.data.modalities.items.batches import ItemBatches
from foveal.data.modalities.items.item_set import ItemSet
from foveal.engine.facts import origin, schedule
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import DatasetError
from foveal.runs.items import saved, start
from foveal.runs.items.data import UNITS, ItemData, labelled_for, read_items, split_items
from foveal.runs.items.results import conclude
from foveal.tasks.items import ItemClassification, ItemSegmentation
from foveal.text import format_names

_FEWEST_STEPS = 50  # Between validations. An epoch of a hundred series has four.


def train_items(job: Job) -> Run:
    state, out, console, config = job.state, job.out, job.console, job.config
    init = None if state else start.read_init(config)
    if init:  # Its texts must be cut and split alike.
        config = replace(
            config, text=replace(init.settings.text, columns=config.text.columns, unit=init.columns.get("unit"))
        )
    found, task = labelled_for(read_items(job.data, config, console), config.task)
    require_applicable(job.asked, task, found.kind)
    if not state:
        config = replace(start.with_defaults(job.asked, found.kind, task, init), text=config.text)
    config = replace(config, table=replace(config.table, day_first=found.day_first)) if found.dated else config
    data = split_items(found, config)
    first = start.resume(job, data) if state else start.begin(config, data, init)
    config, model, coding = first
    if config.optim.checkpointing:
        model.set_grad_checkpointing()

    try:
        sets = data.sets(coding)
    except DatasetError as error:
        raise DatasetError(f"{error}{' Or leave out --init, which decides what is read.' * bool(init)}") from error
    if init:
        data.items.notes.extend(start.notes_on_init(config, data, coding))
    facts = _facts(data, first, sets["train"], job.hardware)
    job.announce(facts, data.items.notes)
    batches = ItemBatches(sets["train"], config)
    state = state or job.begin(start.record(first, data), model, config)
    record: dict[str, Any] = {
        split: [data.digests(item) for item in data.items.splits[split]] for split in ("train", "val")
    }
    record |= {"untrained": data.labels[len(data.counts) :], "data": data.fingerprint("train", "val")}
    described = saved.facts(saved.Saved(model, coding, list(data.counts), config, found.columns))
    job.describe(task, model, config, described, splits=record)

    held = sets["val"], data.labels
    objective = (
        ItemSegmentation(config, *held)
        if data.each
        else ItemClassification(config.optim, *held, bool(config.input.balance))
    )
    closing = _steps(sets["val"], batches) * 2 + (_steps(sets["test"], batches) if "test" in sets else 0)
    job.loop(model, objective, batches, config, state, closing_steps=closing, fewest_steps=_FEWEST_STEPS)
    return job.conclude(conclude, out, model, data, sets, batches, config, state=state, facts=facts, console=console)


def _steps(items: ItemSet, batches: ItemBatches) -> float:
    """Scoring an element takes about a third as long as training on it."""
    elements = sum(view.part.stop - view.part.start for index in range(len(items)) for view in items.views(index))
    return elements / 3 / (batches.batch_size * max(1, batches.lengths.mean() * batches.config.augment.window))


def _facts(data: ItemData, first: start.Start, train: ItemSet, hardware: str) -> dict[str, str]:
    config, model, coding = first
    lengths, options = [coded.length for coded in train.coded], model.describe()["options"]
    span = (
        f"{min(lengths):,} to {max(lengths):,}, typically {median(lengths):,.0f}"
        if min(lengths) < max(lengths)
        else f"{lengths[0]:,}"
    )
    parts = [
        origin(config),
        f"{count_parameters(model):,} parameters",
    ]
    parts += [f"a token for every {model.stride}"] * (model.stride > 1) + [f"{options['head']} head"] * data.each
    parts += [f"{options['grouping']} grouping"] if options.get("grouping", "none") != "none" else []
    thinned = config.cloud.points and max(lengths) > config.cloud.points
    sampled = [f"{config.cloud.points:,} points of each"] if thinned else []
    return {
        "Data": data.describe(),
        "Classes": format_names(data.counts, 12),
        "Input": f"{coding.describe()}; {UNITS.get(model.kind, 'length')}s: {span}",
        "Model": ", ".join(parts),
        "Training": schedule(config, hardware, *sampled),
    }
