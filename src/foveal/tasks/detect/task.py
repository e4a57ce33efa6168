"""Detection: find in an image the things that are like an example, or that are of a trained class."""

import os
import shlex
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from foveal.config import Detect, TrainConfig, checked, from_dict
from foveal.console import Console
from foveal.data.batches import workers_for
from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.io.images.decoding import ImageSource
from foveal.data.job import TrainingJob
from foveal.data.layouts.boxes import Scene
from foveal.data.modalities import Modality
from foveal.data.modalities.images.bands import Decoding, check_images, fit_decoding, inherited_bands
from foveal.data.modalities.images.sources import Inputs, expand
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.detector.backbones import PaddedImages
from foveal.models.detector.build import build_detector, untrained
from foveal.models.detector.iadetr import IADETR
from foveal.models.precision import Outputs
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Baseline, Metric, Outcome, Scores, Task, headline_split, refuse_image_options
from foveal.tasks.detect import showing, start
from foveal.tasks.detect.batches import EpisodeBatches
from foveal.tasks.detect.counting import class_scores
from foveal.tasks.detect.episodes import Query, draw_queries
from foveal.tasks.detect.features import ExampleFeatures, FeatureCache
from foveal.tasks.detect.find import Found, checked_threshold, encoder, search_images
from foveal.tasks.detect.losses import GroundTruth, detection_losses
from foveal.tasks.detect.metrics import (
    best_threshold,
    examples_in,
    match_scenes,
    searcher,
    summary,
)
from foveal.tasks.detect.mosaics import Mosaics
from foveal.tasks.detect.preprocessing import check_tile
from foveal.tasks.detect.prototypes import PROBED_VIEWS, fit_prototypes
from foveal.tasks.detect.results import as_predictions, as_record
from foveal.tasks.detect.search import one_search
from foveal.tasks.detect.sought import Sought
from foveal.tasks.detect.splits import classes_of, named, scenes_of, split_scenes, without_hard
from foveal.tasks.output import Predictions
from foveal.text import counted, format_names, printable

_SELECTION_IMAGES, _SELECTION_DRAWS, _NAMED_INPUTS, _ENOUGH = 500, 2, 3, 30


@dataclass
class QuerySet:
    """The queries of each scene of a split."""

    scenes: Sequence[Scene]
    queries: list[list[Query]]
    features: ExampleFeatures
    outcomes: dict[IADETR, Outcome] = field(default_factory=dict)  # Of the final models.


class Detection(Task):
    """It predicts the `classes` that it was trained on. For others, give its predictor to `foveal.find` as `model`."""

    name = annotations = "detect"
    exporter = "exporters.detector:graphs"
    metric = Metric("ap50", "AP50 on seen classes", ".1%")
    compared = (
        Metric("map50", "mAP50", ".1%"),
        Metric("seen_ap50", "seen AP50", ".1%"),
        Metric("unseen_ap50", "unseen AP50", ".1%"),
    )
    subject = "boxes"
    baseline_name, loss_starts_high = "the untrained search with your classes' prototypes", False
    new = False  # Whether the model is not from --init.

    @classmethod
    def configure(cls, job: TrainingJob, modality: type[Modality]) -> TrainingJob:
        check_tile(job.config.detect.tile)
        return job

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        return split_scenes(data, job, modality)

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        if job.resumed:
            config, spec, new = job.config, job.state["model"], False
            model = build_detector(spec, None if spec["backbone"]["kind"] == "foveal" else config.backbone)
            model.classes, model.decoding = job.state["classes"], Decoding.saved_in(job.state)["decoding"]
        else:
            config, model, new = start.first_model(job)
            before = from_dict(Decoding, job.init.config.get("decoding", {}) if job.init else {})
            bands: Any = config.bands or inherited_bands(data.splits["train"], before)
            decoding = fit_decoding(data.splits["train"], 3, bands, before)
            data, model.decoding = data.noting(*check_images(data.records, decoding, 3)), asdict(decoding)
        settings, model.classes = config.detect, sorted({*model.classes, *data.meta.seen})
        if known := [x for x in named(config.unseen or (), data.meta.unseen, "--unseen") if x in model.classes]:
            raise ConfigError(
                f"--init was trained on {format_names(known)}, so that cannot be unseen. Leave it out of --unseen."
            )
        # Those of --init would not fit the new weights.
        if lost := [x for x in model.prototypes.labels if x not in data.meta.seen] if model.prototypes else []:
            data = data.noting(f"This data has no {format_names(lost)}, so `predict` will not find that. `find` can.")
        model.prototypes, model.category_ids = None, model.category_ids | data.meta.category_ids
        model.prepare_training(settings.backbone_share or 0.0, contrast=settings.pretrain)
        if not job.resumed:
            config = start.with_defaults(config, model, scenes_of(data.splits["train"]))
        task = cls(model, modality(None, config), model.classes)
        # The paper's models keep to its schedule.
        task.new, task.adapting = new, model.on_owl or (config.model == "iadetr" and bool(config.init))
        return task.bind(job, data, {})

    def fingerprint(self, *names: str) -> str:
        """Of the pixels and the boxes, whatever their format."""
        return self.data.fingerprint(names, lambda record: (record.digest, [box[:3] for box in record.target.boxes]))

    def facts(self) -> dict[str, str]:
        data, settings = self.data, self.config.detect
        sizes = (
            f"{split} {counted(len(own), 'image')} with {counted(sum(len(x.target.boxes) for x in own), 'box')}"
            for split, own in data.splits.items()
        )
        facts = {"Data": f"{data.layout}; {', '.join(sizes)}", "Seen classes": format_names(data.meta.seen, 12)}
        facts |= {"Unseen classes": format_names(data.meta.unseen, 12)} if data.meta.unseen else {}
        stage = "contrastive pre-training, " * settings.pretrain
        mosaics = settings.mosaics and f"{counted(settings.mosaics, 'mosaic')} of four images"
        return facts | {"Model": self.model_in_words(), "Training": stage + self.schedule_in_words(mosaics or None)}

    def setup(self) -> None:
        model, config, console, classes = self.model, self.config, self.job.console, self.data.meta
        settings, train = config.detect, scenes_of(self.data.splits["train"])
        cache = None if settings.backbone_share else FeatureCache(model.backbone, config.input.cache_gb)
        if cache and cache.disk.writable:
            console.say(f"Features: kept in {cache.disk.folder}.")
        workers = workers_for(config, self.job.device, cached=False)
        mosaics, room = Mosaics(train, settings.mosaics or 0), 0 if workers else config.input.cache_gb
        kept = ExampleFeatures(model, settings.tile, cache, memory_gb=room, mosaics=mosaics)
        # Pre-training's examples are new at every step, so nothing can be kept.
        features = ExampleFeatures(model, settings.tile, None, mosaics=mosaics) if settings.pretrain else kept
        self._train = train + mosaics.scenes()
        self.batches = EpisodeBatches(self._train, features, config)
        self.batches.workers = 0 if features.cache else workers  # A worker cannot run the backbone.
        for split, records in list(self.data.splits.items())[1:]:
            self.splits[split] = self._query_set(scenes_of(records), settings, kept, train if split == "val" else ())
        # Training is steered by a part of the validation queries, on seen classes alone.
        scenes = classes.selection[:: -(-len(classes.selection) // _SELECTION_IMAGES)]
        draws = min(settings.draws, _SELECTION_DRAWS)
        queries = draw_queries(scenes, [classes.seen], draws=draws, absent=settings.absent, spare=train)
        self._selection = QuerySet(scenes, queries, kept)
        features.prepare("Encoding training images", self._train, chain(*self.batches.pool.values()), console)
        kept.prepare("Encoding validation images", scenes, examples_in(queries), console)

    def _query_set(
        self, scenes: Sequence[Scene], settings: Detect, features: ExampleFeatures, spare: Sequence[Scene]
    ) -> QuerySet:
        groups = self.classes, {box.label for scene in scenes for box in scene.boxes}.difference(self.classes)
        options: Any = {"draws": settings.draws, "absent": settings.absent, "own_examples": settings.own_examples}
        return QuerySet(scenes, draw_queries(scenes, groups, spare=spare, **options), features)

    def initialize(self) -> Baseline | None:
        if self.new:
            start.fit_metric(self.model, self._selection.features, self.batches.pool)
        if self.config.adapt.fallback and not self.config.detect.pretrain and (plain := self.baseline_model()):
            return Baseline(plain, self.validate(plain))
        return None

    def baseline_model(self) -> IADETR | None:
        """The search that the model's backbone can do with no training, if it can and the model is not that already."""
        if not (model := self.model).on_owl or model.decoder is None:
            return None
        plain = untrained(model.backbone, image_size=model.image_size, example_size=model.example_size).eval()
        plain.classes, plain.category_ids, plain.decoding = model.classes, model.category_ids, model.decoding
        return plain

    def describe(self, model: IADETR) -> dict[str, Any]:
        return {"model": model.describe(), "classes": model.classes, "decoding": model.decoding}

    def closing_steps(self) -> float:
        """A query costs a quarter of an episode. An image gets 2 × absent in each draw, and one for each class."""
        settings, classes = self.config.detect, self.data.meta
        each = settings.draws * min(len(classes.seen + classes.unseen), 2 * settings.absent + 2)
        scored = sum(len(split.scenes) for split in self.splits.values())
        fitted = min(len(self.batches.views), PROBED_VIEWS) + len(self._selection.scenes)
        return (scored * each + (scored + fitted) * (len(classes.seen) + 4)) / 4 / self.batches.batch_size

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        settings = self.config.detect
        targets, examples = PaddedImages(*batch[:2]), PaddedImages(*batch[2:4])
        found = model(targets, examples, batch.example_boxes, contrast=settings.pretrain)
        return detection_losses(
            found, GroundTruth(*batch[5:]), contrast=settings.pretrain, graded=settings.loss == "graded"
        )

    def validate(self, model: Any) -> dict[str, float]:
        own = self._selection
        matches = match_scenes(
            searcher(model, own.features), own.scenes, own.queries, Console(quiet=True), control=False
        )
        return {"ap50": summary(matches, self.data.meta.seen)["ap50"] or 0.0}

    def sample_outputs(self, count: int) -> Outputs | None:
        """The backbone's features, from which all else follows. An image has many patches, so a few will do."""
        scenes, pixels = self._selection.scenes, ExampleFeatures(self.model, self.config.detect.tile, None)
        images = [pixels.target(x, pixels.views(x)[0]) for x in scenes[:: -(-len(scenes) * 8 // count)]]
        features = self.model.backbone(images, [self.model.min_side()] * len(images))
        return Outputs(torch.cat([x.flatten(0, 1) for x in features]))

    def score(self, model: Any, inputs: QuerySet, console: Console) -> Outcome:
        """On OWL-ViT, each score has that of the same backbone with no training beside it."""

        def matches_of(detector: IADETR) -> Any:
            return match_scenes(
                searcher(detector, inputs.features), inputs.scenes, inputs.queries, console, control=True
            )

        if model not in inputs.outcomes:
            inputs.features.prepare("Encoding images to score", inputs.scenes, examples_in(inputs.queries), console)
            scores = {"count": len(inputs.scenes), **summary(matches := matches_of(model), self.classes)}
            if plain := self.baseline_model():
                scores["untrained"] = summary(matches_of(plain), self.classes)
            inputs.outcomes[model] = Outcome(scores, matches)
        scores, matches = inputs.outcomes[model]
        trained = class_scores(model, inputs.features, inputs.scenes, console) if model.prototypes else {}
        return Outcome({"map50": None, "count_error": None, **scores, **trained}, matches)

    def finalize(self, scores: Scores, baseline: Scores | None) -> tuple[Scores, Scores | None]:
        """The two compete again, on all of the validation queries."""
        whole = self.score(self.model, self.splits["val"], self.job.console).scores
        return {"ap50": whole["seen_ap50"] or 0.0}, baseline and {"ap50": whole["untrained"]["seen_ap50"] or 0.0}

    def calibrate(self) -> None:
        # The untrained search is calibrated already, and on far more than a few images.
        if not self.model.is_calibrated or len(self._selection.scenes) >= _ENOUGH:
            matches = self.score(self.model, self.splits["val"], self.job.console).details
            self.model.threshold = best_threshold(matches, self.data.meta.seen) or self.model.threshold
        own = self._selection
        options = self.batches.pool, self._train, own.scenes, self.job.console
        self.model.prototypes = fit_prototypes(self.model, own.features, *options)

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        return {}

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.detection import detection_report

        header["facts"] |= {"Threshold": f"{self.model.threshold:g}"}
        split, meta = self.splits[headline_split(outcomes)], self.data.meta
        searches = showing.searches(self.model, split.features, split.scenes, split.queries, meta.seen, meta.unseen)
        predicted = showing.predictions(self.model, split.features, split.scenes)
        return detection_report(**header, settings=self.config.detect, searches=searches, predicted=predicted)

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Any, image_size: Any) -> Self:
        refuse_image_options(classes, image_size)
        return cls(model, modality(None, TrainConfig()), model.classes)

    def places(self) -> dict[str, Any]:
        spec = self.model.backbone.spec
        return {"backbone": spec["name"], "second": spec["second"]["name"]} if "second" in spec else super().places()

    def outline(self) -> IADETR:
        blank = build_detector(self.model.describe(), backbone := self.model.backbone)
        if backbone.has_changed():
            backbone.spec["tuned"] = True  # So the folder holds the backbone too.
        return blank

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        sized = {key: checked(x, int, "A detector's image_size") for key, x in options.items() if key == "image_size"}
        model = start.read_detector(saved, options.get("backbone"), **sized)
        with saved.reading():
            training = checked(saved.config.get("training", {}), dict[str, Any], "training")
            settings = from_dict(Detect, training.get("detect", {}), "training.detect.")
            check_tile(settings.tile)
        return cls(model, modality(None, TrainConfig(detect=settings)), model.classes)

    def evaluate(
        self,
        evaluation: Evaluation,
        *,
        unseen: str | Iterable[str] | None = None,
        draws: int | None = None,
        absent: int | None = None,
        tile: int | None = None,
    ) -> Mapping[str, Any]:
        """mAP50 with no example, and AP50 from one. A class is unseen if the model was not trained on it.

        `unseen` names classes that must be. The other options replace the run's `detect` settings.
        """
        changes = {key: x for key, x in {"draws": draws, "absent": absent, "tile": tile}.items() if x is not None}
        settings, job = from_dict(Detect, asdict(self.config.detect) | changes), evaluation.job
        check_tile(settings.tile)
        names = filter(None, map(str.strip, unseen.split(","))) if isinstance(unseen, str) else unseen or ()
        names = checked(list(names) if isinstance(names, Iterable) else names, tuple[str, ...], "unseen")
        data = self.layout(evaluation).read(job)
        data = without_hard(data) if settings.drop_hard else data
        if known := sorted(set(named(names, classes_of(data.records), "--unseen")) & set(self.classes)):
            raise DatasetError(f"{self.origin} was trained on {', '.join(known)}. Leave that out of --unseen.")
        chosen = {record.input: record.target for record in self.select(evaluation, data).records}
        spare = [x.target for x in data.splits.get("train", ()) if x.input not in chosen and evaluation.split != "test"]
        features = ExampleFeatures(self.model, settings.tile, FeatureCache(self.model.backbone))
        inputs = self._query_set(list(chosen.values()), settings, features, spare)
        scores = self.score(self.model, inputs, job.console).scores
        if scores["ap50"] is None and scores["map50"] is None:
            raise DatasetError(
                f"No class is in two of these images of {printable(job.source)}, so none can be scored: its example "
                "must come from another image. Give more images."
            )
        return scores

    format_scores, class_table = staticmethod(showing.format_scores), staticmethod(showing.class_table)

    def inference(self, length: int) -> Callable[[], object]:
        """Of one square image, once the example is encoded."""
        return one_search(self.model, self.model.image_size)

    def predict(
        self, inputs: Inputs = (), *, threshold: float | None = None, skip_unreadable: bool = False
    ) -> Iterable[dict[str, Any]]:
        """Find the trained classes in files, folders, Pillow images or NumPy arrays, with no example.

        Each result has `input`, `width`, `height`, `count`, `counts`, and for each box by falling score `boxes`,
        `scores`, `labels` and, if the training data had them, `category_ids`.
        """
        return map(as_record, self._found(inputs, threshold, skip_unreadable))

    def predictions(self, inputs: Inputs, **options: Any) -> Predictions:
        return as_predictions(self.predict(inputs, **options), self.model.category_ids)

    def explain(self, image: ImageSource, *, threshold: float | None = None, **others: Any) -> Image.Image:
        """The image with the boxes that `predict` gives."""
        if others:
            raise ConfigError(f"A detector draws its boxes, and no attention. Leave out --{next(iter(others))}.")
        if isinstance(image, str | os.PathLike) and os.path.isdir(image):
            raise ConfigError(f"{printable(image)} is a folder, and explain draws one image. Give one of its files.")
        (found,) = self._found([image], threshold, False, " --draw drawn")
        return found.draw(image)

    def _found(self, inputs: Inputs, threshold: float | None, skip: bool, more: str = "") -> Iterator[Found]:
        """`more` is for the command that a model with no prototypes advises."""
        if not self.model.prototypes:
            raise ModelError(
                f"{self.origin} finds things from an example of them. Run\n  {self._command(inputs)}{more}\n"
                "where EXAMPLE is a picture of the thing, or FILE:X1,Y1,X2,Y2 for a box in one. In Python: "
                "foveal.find(foveal.Example(image, box), images, predictor)."
            )
        sought, least = Sought.trained(self.model), checked_threshold(threshold)
        sought, encode = sought if least is None else sought.at(least), encoder(self.model, exact=False)
        options = self.config.detect.tile, skip, Console(quiet=True)
        return search_images(self.model, sought, encode, expand(inputs), *options)

    def _command(self, inputs: Any) -> str:
        given = inputs if isinstance(inputs, list | tuple) else [inputs]
        paths = [x for x in given if isinstance(x, str | os.PathLike)]
        words = ["foveal", "find", *(paths if 0 < len(paths) <= _NAMED_INPUTS else ["IMAGES"])]
        words += ["--example", "EXAMPLE", "--model", self.origin]
        words += ["--backbone", backbone := self.options.get("backbone")] * isinstance(backbone, str | os.PathLike)
        return (subprocess.list2cmdline if os.name == "nt" else shlex.join)([printable(os.fspath(x)) for x in words])
