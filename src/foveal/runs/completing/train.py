"""Training a model that completes an image from some of its pixels."""

from dataclasses import asdict

from foveal.bench.costs import count_parameters
from foveal.data.modalities.images.canvas import FEWEST, PuzzleBatches
from foveal.engine.evaluation import read_record
from foveal.engine.facts import origin, schedule
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import ConfigError
from foveal.runs.completing import start
from foveal.runs.completing.data import CompletionData, load_pixels, read_data
from foveal.runs.completing.results import conclude
from foveal.runs.images.start import init_folder
from foveal.tasks.complete import Completion, scoring_batches
from foveal.text import counted

_FEWEST_STEPS = 150  # Between validations.


def train_completer(job: Job) -> Run:
    state, console = job.state, job.console
    init = None if state else start.read_init(job)
    data = read_data(job.data, job.config, console)
    config, model, canvas = first = start.resume(job, data) if state else start.begin(job, data, init)
    _require_room(data, first)
    if init:
        data.seen.notes.extend(_notes_on_init(job, data))
    facts = _facts(data, first, job.hardware)
    job.announce(facts, data.seen.notes)

    train, validation = (load_pixels(data.seen.splits[split], canvas, split, console) for split in ("train", "val"))
    assert config.batch_size is not None
    batches = PuzzleBatches(train, canvas, batch_size=config.batch_size, seed=config.seed)
    if not state:
        run = {"model": model.describe(), "canvas": asdict(canvas)}
        state = job.begin({**run, "data": data.fingerprint("train", "val")}, model, config)
    digests = {split: data.digests(split) for split in ("train", "val")}
    job.describe("complete", model, config, {"canvas": asdict(canvas), "unseen": config.unseen or ()}, splits=digests)

    # A batch is scored in about a third of a step's time.
    scored = validation, validation, data.seen.splits.get("test", ()), data.unseen
    closing = sum(scoring_batches(len(part)) for part in scored if len(part)) * 16 / config.batch_size / 3 + 20
    task = Completion(config.policy, canvas, validation)
    job.loop(model, task, batches, config, state, closing_steps=closing, fewest_steps=_FEWEST_STEPS)
    return job.conclude(conclude, job, first, data, validation, state=state, facts=facts)


def _require_room(data: CompletionData, first: start.Start) -> None:
    count = sum(map(len, data.seen.splits.values())) + len(data.unseen)
    if (size := count * first.canvas.area * first.canvas.channels / 1e9) > first.config.input.cache_gb:
        raise ConfigError(
            f"Completion keeps its {counted(count, 'image')} in memory, which takes {size:.2g} GB. "
            "Raise --input.cache-gb, or lower --image-size."
        )


def _notes_on_init(job: Job, data: CompletionData) -> list[str]:
    trained, notes = set(read_record(init_folder(job.config))["train"]), []
    for name, pictures in [*list(data.seen.splits.items())[1:], ("unseen", data.unseen)]:
        if seen := sum(picture.digest in trained for picture in pictures):
            notes.append(f"--init was trained on {seen:,} of the {len(pictures):,} {name} images, which flatters it.")
    return notes


def _facts(data: CompletionData, first: start.Start, hardware: str) -> dict[str, str]:
    config, model, canvas = first
    return {
        "Data": data.describe(),
        "Input": f"{canvas.height} high × {canvas.width} wide, {'grey' if canvas.channels == 1 else 'colour'}",
        "Task": f"completing an image from {FEWEST} to {canvas.pixels:,} of its pixels",
        "Model": f"{origin(config)}, {count_parameters(model):,} parameters",
        "Training": schedule(config, hardware),
    }
