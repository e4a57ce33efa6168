"""Training a detector that finds objects from one example."""

from dataclasses import replace
from itertools import chain
from typing import Any

from foveal.bench.costs import count_parameters
from foveal.config import TrainConfig
from foveal.console import Console
from foveal.engine.baseline import Baseline
from foveal.engine.facts import origin, schedule
from foveal.engine.job import Job
from foveal.engine.run import Run
from foveal.errors import ConfigError
from foveal.models.detector.build import build_detector
from foveal.models.detector.iadetr import IADETR
from foveal.runs.finding import start
from foveal.runs.finding.batches import EpisodeBatches
from foveal.runs.finding.cache import FeatureCache
from foveal.runs.finding.data import BoxData, named, read_box_data
from foveal.runs.finding.results import conclude, untrained_like
from foveal.runs.finding.scoring import answers_of, examples_in, summary, tally
from foveal.runs.finding.sights import ExampleFeatures
from foveal.runs.images import plan
from foveal.tasks.detect import Detection
from foveal.tasks.detect.episodes import questions
from foveal.tasks.detect.tiles import check_tile
from foveal.text import format_names

_CHOOSING_IMAGES, _CHOOSING_DRAWS = 500, 2


def train_detector(job: Job) -> Run:
    config, state, out, console = job.config, job.state, job.out, job.console
    check_tile(config.detect.tile)
    data = read_box_data(job.data, config, console)
    job.require_same("images or boxes", data.source.source, data.fingerprint("train", "val"))
    if state:
        spec = state.run["model"]
        model = build_detector(spec, None if spec["backbone"]["kind"] == "foveal" else config.backbone)
        model.load_own_state(state.weights)
        model.classes = state.run["classes"]
    else:
        config, model, new = start.first_model(job.asked, console)
    settings, model.classes = config.detect, sorted({*model.classes, *data.seen})
    if known := [label for label in named(config.unseen or (), data.unseen, "--unseen") if label in model.classes]:
        raise ConfigError(
            f"--init was trained on {format_names(known)}, so that cannot be unseen. Leave it out of --unseen."
        )
    model.to(job.device).prepare_training(settings.backbone_share or 0.0, contrast=settings.pretrain)
    cells = None if settings.backbone_share else FeatureCache(model.backbone, config.input.cache_gb)
    workers = plan.workers_for(config, False, job.device)
    frozen = ExampleFeatures(model, settings.tile, cells, memory_gb=0 if workers else config.input.cache_gb)
    # Pre-training's examples are new at every step, so nothing can be kept.
    sights = ExampleFeatures(model, settings.tile, None) if settings.pretrain else frozen
    if not state:
        config = start.completed(config, model, sum(len(sights.views(scene)) for scene in data.splits["train"]))
    batches = EpisodeBatches(data.splits["train"], sights, config)

    facts = _facts(data, model, config, job.hardware)
    job.announce(facts | ({"Features": f"kept in {cells.folder}"} if frozen.cache and cells else {}), data.notes)
    choosing = data.choosing[:: -(-len(data.choosing) // _CHOOSING_IMAGES)]
    draws = min(settings.draws, _CHOOSING_DRAWS)
    asked = questions(choosing, [data.seen], draws=draws, absent=settings.absent, spare=data.splits["train"])
    sights.prepare("Encoding training images", data.splits["train"], chain(*batches.pool.values()), console)
    frozen.prepare("Encoding validation images", choosing, examples_in(asked), console)

    def validate(detector: Any) -> dict[str, float]:
        tallies = tally(answers_of(detector, frozen), choosing, asked, Console(quiet=True), control=False)
        return {"ap50": summary(tallies, data.seen)["ap50"] or 0.0}

    if not state:
        if new:
            start.fit_metric(model, frozen, batches.pool)
        rival = None
        if (plain := untrained_like(model)) and config.adapt.fallback and not settings.pretrain:
            rival = Baseline(plain, validate(plain), {"model": plain.describe()})
        run = {"model": model.describe(), "data": data.fingerprint("train", "val")}
        state = job.begin({**run, "classes": model.classes}, model, config, rival)
    record = {"train": data.digests(data.splits["train"]), "val": data.digests(data.splits["val"]), "untrained": []}
    job.describe("detect", model, config, {"classes": model.classes}, splits=record)

    workers = 0 if sights.cache else workers  # A worker cannot run the backbone.
    looped = replace(config, input=replace(config.input, workers=workers))
    # Scoring asks each image about 2 × absent questions in each draw, and one costs about a quarter of an episode.
    scored = sum(len(scenes) for split, scenes in data.splits.items() if split != "train")
    closing = (
        scored * settings.draws * min(len(data.seen + data.unseen), 2 * settings.absent + 2) / 4 / batches.batch_size
    )
    task = Detection(validate, contrast=settings.pretrain, graded=settings.loss == "graded")
    adapting = model.on_owl or (config.model == "iadetr" and bool(config.init))  # The paper's keep to its schedule.
    job.loop(model, task, batches, looped, state, closing_steps=closing, adapting=adapting)
    return job.conclude(conclude, out, model, data, frozen, config, console, state=state, facts=facts)


def _facts(data: BoxData, model: IADETR, config: TrainConfig, hardware: str) -> dict[str, str]:
    stage = "contrastive pre-training, " if config.detect.pretrain else ""
    facts = {"Data": data.describe(), "Seen classes": format_names(data.seen, 12)}
    facts |= {"Unseen classes": format_names(data.unseen, 12)} if data.unseen else {}
    sizes = f"{count_parameters(model, trained=True):,} of {count_parameters(model):,} parameters trained"
    facts["Model"] = f"{origin(config)}, {sizes}"
    facts["Training"] = stage + schedule(config, hardware)
    return facts
