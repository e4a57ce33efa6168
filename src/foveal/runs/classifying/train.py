"""Training an image classifier."""

from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from foveal.engine.baseline import Baseline
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.runs.classifying.results import conclude
from foveal.runs.images import adapting, plan, start
from foveal.runs.images.data import RunData, read_run_data
from foveal.runs.images.preparing import image_sets, run_facts, scoring_steps
from foveal.tasks.classify import Classification, summary
from foveal.text import format_names

_FEWEST_FOR_LOSS = 10  # Validation images. The loss on fewer is too much chance to prefer a model to the probe.


def train_classifier(job: Job, read: Callable[[], RunData] | None = None) -> Run:
    chosen, state, out, device, console = job.config, job.state, job.out, job.device, job.console
    init = None if state else start.read_init(chosen)
    found = read() if read else read_run_data(job.data, chosen, console)
    first = start.resume(job, found) if state else start.begin(job.asked, found.for_the_plan(), init, device, console)
    chosen, model, preprocessing = first.config, first.model.to(device), first.preprocessing
    if chosen.optim.checkpointing:
        model.set_grad_checkpointing()

    facts = {"Data": found.describe(), "Classes": format_names(found.classes, 12)}
    facts |= run_facts(chosen, model, model.stride, preprocessing, job.hardware)
    job.announce(facts, found.images.notes)
    sets = image_sets(found, preprocessing, chosen, console)
    task = Classification(chosen.optim, sets["val"], found.classes + found.untrained, auxiliary=model.has_auxiliary)

    if not state:
        run: dict[str, Any] = {"model": model.describe(), "preprocessing": asdict(preprocessing)}
        rival = None
        if isinstance(model, AdaptedModel):
            probe, run["probe"] = adapting.prepare(first, sets, task, console)
            if probe is not model:
                few = len(sets["val"]) < _FEWEST_FOR_LOSS
                rival = Baseline(probe, summary(run["probe"]["val"]), {"model": probe.describe()}, takes_ties=few)
        state = job.begin({**run, "data": found.fingerprint("train", "val")}, model, chosen, rival)
    described = {"preprocessing": asdict(preprocessing), "classes": found.classes}
    job.describe("classify", model, chosen, described, splits=found.record())

    batches, verdict = found.batches(sets["train"], chosen, model.stride, state.run), adapting.Verdict(model)
    if isinstance(model, AdaptedModel) and model.adapter.frozen:
        adapting.keep_probe(state, out)
    else:
        adapted = isinstance(model, AdaptedModel)
        refit = adapted and chosen.adapt.refit
        closing = (2 + refit) * len(sets["val"]) + len(sets.get("test", ())) + refit * len(sets["train"])
        workers = plan.workers_for(chosen, sets["train"].cache is not None and not found.streamed, device)
        looped = replace(chosen, input=replace(chosen.input, workers=workers))
        task = adapting.task_for(model, task, sets["train"])
        closing_steps = scoring_steps(closing, batches, chosen)
        job.loop(model, task, batches, looped, state, closing_steps=closing_steps, adapting=adapted)
        if isinstance(model, AdaptedModel):
            verdict = adapting.settle(job, model, sets, task, chosen, state)
    found = found.after(state.run, console)
    return job.conclude(conclude, out, verdict, found, sets, batches, chosen, state=state, facts=facts)
