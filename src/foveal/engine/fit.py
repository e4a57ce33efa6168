"""The steps of a training run, in their order, for any task on any modality."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from foveal.config import TrainConfig, from_dict
from foveal.config.resolve import flatten, require_applicable
from foveal.data import seen
from foveal.data.job import TrainingJob
from foveal.data.splits import refuse_folds
from foveal.engine import baseline, trackers
from foveal.engine.facts import page_facts
from foveal.engine.loop import run_loop, write_metrics
from foveal.engine.run import Run, finish, on_main_process
from foveal.engine.state import Progress, State
from foveal.errors import ConfigError, DatasetError
from foveal.models.base import evaluating
from foveal.models.precision import CANDIDATES, agreeing_precisions, fastest, packing_for
from foveal.nn.frozen import frozen_products_in
from foveal.ops.packed.reference import Precision
from foveal.parallel import world
from foveal.registry import MODALITIES, TASKS
from foveal.storage import files, folder, publishing
from foveal.tasks.base import Task
from foveal.tasks.choosing import choose, require_task
from foveal.text import plural

# Trains the other folds with these settings, but for any that were written since this time. Gives their scores.json.
OtherFolds = Callable[[Mapping[str, Any], float], list[dict[str, Any]]]


def fit(job: TrainingJob, out: Path, state: State | None, precision: str, started: float, folds: OtherFolds) -> Run:
    """`state` is that of a run which resumes. `started` is when the time budget began."""
    task = create_task(job)
    job, fingerprint = task.job, task.fingerprint("train", "val")
    if state:
        if state.run["data"] != fingerprint:
            raise DatasetError(
                f"The {plural(task.modality.noun)} or labels in {task.data.source} are not those that {out} "
                "was started "
                f"on. Restore them, or start a new run from its model with --init {out} and another --out."
            )
        task.model.load_own_state(state.weights)
    elif job.init:
        task.data = task.data.noting(*_notes_on_init(task))
    task.model.to(job.device)
    if task.config.optim.checkpointing:
        task.model.set_grad_checkpointing()
    facts = task.facts()
    for line in [f"{name}: {text}." for name, text in facts.items()] + [f"Note: {x}" for x in task.data.notes]:
        job.console.say(line)

    task.setup()
    state = state or _begin(task, fingerprint, out, started)
    described = {"task": task.name, **task.describe(task.model), "training": asdict(task.config)}
    publishing.stage(out, described, splits=_record(task), context=task.context(), outdated=publishing.RUN_FILES)
    if task.trains:
        with frozen_products_in(fastest(state.run.get("frozen_precisions", ()))):
            run_loop(task, state, out, precision)
    if "folds" in state.run and "folds_since" not in state.run:  # Older ones are left from a run that was overwritten.
        state.run["folds_since"] = world.current().on_main_process(lambda: (out / folder.RESUME).stat().st_mtime)
        state.write(out / folder.RESUME)
    caution, others = _save_best(task, state, out), []
    if "folds" in state.run:
        others = task.cross_validate(folds(state.run["folds"], state.run["folds_since"]))
        _publish(task, out, {})
    return on_main_process(out, lambda: _report(task, state.progress, out, facts, caution, others))


def create_task(job: TrainingJob) -> Task:
    """Read and split the data, and build the model."""
    _check_folds(job.config)
    layout, name = choose(job)
    modality = MODALITIES[layout.modality]
    require_applicable(job.asked, name, modality.name)
    job = (TASKS[name].on(modality) if name else Task).configure(job, modality)
    data, name = modality.labelled(modality.with_groups(layout.read(job), job), name)
    require_task(name, modality.name)
    if data.given or "val" in data.splits:
        refuse_folds(job.config)
    require_applicable(job.asked, name, modality.name)
    kind, job = TASKS[name].on(modality), replace(job, config=replace(job.config, task=name))
    task = kind.create(job, data if data.given else kind.split(job, data, modality), modality)
    task.config = replace(task.config, task=name)
    return task


def _check_folds(config: TrainConfig) -> None:
    if config.input.fold and config.input.fold > (config.folds or 0):
        raise ConfigError(f"--input.fold {config.input.fold} needs at least as many --folds.")
    if config.folds and (config.input.train_on_val or config.series.random_spans):
        raise ConfigError("With --folds, leave out --input.train-on-val and --series.random-spans.")


def _notes_on_init(task: Task) -> list[str]:
    return [
        f"--init was trained on {known:,} of the {count:,} {split} {plural(task.modality.noun)}, which flatters their "
        "score." + " Add new data, or give a val split of your own." * (split == "val")
        for split, (known, count) in task.trained_earlier().items()
        if known
    ]


def _record(task: Task) -> dict[str, Any] | None:
    """What `eval` needs in order to know the data of this run, and of those that it started from."""
    if (record := task.seen()) is None or task.job.legacy:
        return record
    index = task.modality.index(task.data)
    return {"version": seen.VERSION, "index": seen.pack(index), "earlier": list(task.job.earlier)} | record


def _begin(task: Task, fingerprint: str, out: Path, started: float) -> State:
    """An earlier model in the folder stays there until this run has one of its own."""
    job, config, everyone, rival = task.job, task.config, world.current(), task.initialize()
    found = everyone.all_gather([fingerprint, time.monotonic() - started])
    if any(theirs != found[0][0] for theirs, _ in found):
        raise DatasetError(f"The processes find different data in {job.source}. Give every machine the same files.")
    progress, spent = Progress(), max(seconds for _, seconds in found)
    if config.minutes is not None and task.trains:
        if spent > (budget := config.minutes * 60) / 2:
            job.console.say(f"Note: Getting ready took {spent:.0f} s. Training still gets half of the time budget.")
        allowed = max(budget - spent, budget / 2)
        progress.allowed = max(allowed - task.closing_seconds, allowed / 2)
    job.state.update(task.describe(task.model), settings=asdict(config), data=fingerprint)
    job.state.update(version=seen.VERSION, earlier=list(job.earlier))
    if task.trains and task.adapting:
        job.state["frozen_precisions"] = _agreeing(task, ["int16"])
    if config.folds and not config.input.fold:
        # The other folds settle their own defaults, so they get only what was asked for.
        given = dict(flatten(asdict(from_dict(TrainConfig, job.asked))))
        job.state["folds"] = {key: given[key] for key, _ in flatten(job.asked) if key in given}
    state = State(job.state, progress, weights=task.model.own_state())
    if rival and config.adapt.fallback:
        baseline.enter(state, task, rival)
    everyone.on_main_process(lambda: publishing.set_state_aside(out))
    state.write(out / folder.RESUME)
    everyone.on_main_process(lambda: trackers.remove_events(out / folder.LOGS))
    return state


def _agreeing(task: Task, candidates: Sequence[Precision]) -> list[Precision]:
    with evaluating(task.model):
        return world.current().on_main_process(lambda: agreeing_precisions(task.model, task.sample_outputs, candidates))


def _save_best(task: Task, state: State, out: Path) -> str | None:
    """The trained model or the baseline, whichever validates better. Returns a caution if it is the baseline."""
    task.model.eval().load_own_state(state.best or state.weights)
    ours, theirs = task.finalize(state.progress.best_scores(), baseline.scores(state))
    caution = None
    if theirs and baseline.wins(state, task, ours, theirs):
        caution, task.model = baseline.caution(task, theirs, ours), task.baseline_model().eval()
        task.model.load_own_state(state.baseline)
    task.model.merge()
    precisions = _agreeing(task, CANDIDATES)
    task.packing = packing_for(task.model, "auto", precisions)
    if (precision := task.packing.precision) != "fp32":
        task.job.console.say(f"It predicts in {precision}, which agrees with float32 on validation data.")
    task.calibrate()
    _publish(task, out, {folder.BASELINE_OF: caution and task.config.model, folder.PRECISIONS: precisions or None})
    return caution


def _publish(task: Task, out: Path, entries: Mapping[str, Any]) -> None:
    publishing.amend(out, {**task.describe(task.model), **entries})
    publishing.write_weights(out, task.model.own_state())


def _report(
    task: Task, progress: Progress, out: Path, facts: Mapping[str, str], caution: str | None, folds: Sequence[Any]
) -> Run:
    """Score the model as it was saved, so that `eval` gives the same figures. This is the test split's only use."""
    console, told = task.job.console, len(task.data.notes)
    task.data = data = task.data.after_training(task.job.state)
    for note in data.notes[told:]:
        console.say(f"Note: {note}")
    with task.running():
        outcomes = {split: task.score(task.model, x, console) for split, x in task.splits.items() if split != "train"}
    scores = {split: outcome.scores for split, outcome in outcomes.items()}
    if not task.trains:
        write_metrics(out, [{"step": 0} | {f"val_{name}": x for name, x in task.summary(scores["val"]).items()}])
    results: dict[str, Any] = {"scores": scores, "caution": caution, "baseline_saved": caution is not None}
    results |= task.results(outcomes)
    results["caution"] = " ".join(filter(None, [results["caution"], results.pop("outdone", None)])) or None
    if caution:
        facts = {
            "Saved model": task.baseline_name,
            **{name.replace("Model", "Trained model"): x for name, x in facts.items()},
        }
    if folds:
        results["folds"] = [scores["val"], *folds]
    for name, content in task.files().items():
        files.write_bytes(out / name, content)
    header = page_facts(task, progress, facts) | {key: results[key] for key in ("scores", "caution", "baseline_saved")}
    source = {"name": data.name, "fingerprint": task.fingerprint("train", "val", "test")}
    return finish(out, progress, task.report(header, outcomes, results), data=source, skipped=data.skipped, **results)
