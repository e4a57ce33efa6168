"""An image from some of its pixels, as in the paper on Tree Cross Attention."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from foveal.config import TrainConfig, checked, from_dict, unknown_name
from foveal.console import Console
from foveal.data import splits
from foveal.data.dataset import Dataset, Record, by_content
from foveal.data.evaluation import Evaluation
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.images.bands import Bands, Decoding, check_images
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import to_image, to_pixels
from foveal.data.modalities.images.sources import Inputs, expand
from foveal.data.modalities.unreadable import Unreadable
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.classifier import sides
from foveal.models.neighbours import NEIGHBOURS, Nearest, PixelNeighbours
from foveal.models.retreever import create_query_model
from foveal.storage.restoring import SavedFolder
from foveal.tasks.base import Baseline, Metric, Outcome, Scores, Task, headline_split
from foveal.tasks.complete import metrics, start
from foveal.tasks.complete.coding import MIN_PIXELS, CompletionBatch, CompletionBatches, PixelCoding
from foveal.tasks.complete.metrics import complete
from foveal.tasks.complete.transparency import MaskedImage, open_masked
from foveal.tasks.output import File, Predictions, Result, picture_file
from foveal.tasks.retrieval import retrieval_losses
from foveal.text import counted, printable, tabbed

_SHOWN = 8
_TUNED = 32, 4  # Batches of training images for the baseline, and their size.


class Scored(NamedTuple):
    """A split, and the images of unseen classes that are scored beside it."""

    seen: ImageSet
    unseen: ImageSet


class Completion(Task):
    """A record's target is its class, which matters only for --unseen. `data.meta` has the records of those."""

    name = annotations = "complete"
    exporter = "exporters.queries:graphs"
    metric = Metric("loss", "log-likelihood", ".2f")
    compared = Metric("log_likelihood", metric.name, ".3f"), Metric("unseen_log_likelihood", "on unseen classes", ".3f")
    subject = "image completion"
    baseline_name = "tuned nearest neighbours"
    loss_starts_high, load_options, min_steps = False, (), 150

    def __init__(self, model: Any, modality: Any, coding: PixelCoding, unseen: Sequence[str]) -> None:
        super().__init__(model, modality)
        self.coding, self.unseen = coding, tuple(unseen)

    @classmethod
    def configure(cls, job: TrainingJob, modality: type[Modality]) -> TrainingJob:
        start.check_names(job.config)
        return job

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        names, where, labels = job.config.unseen or (), printable(data.source), set(data.classes) - {""}
        for name in names:
            if not labels:
                raise ConfigError(
                    f"{where} has no class folders or labels, so no class can be unseen. Leave out --unseen."
                )
            if not _named_by(name, labels):
                known = unknown_name("class", name, sorted(labels), listed=len(labels) < 50)
                raise ConfigError(f"{known} Check --unseen.")
        whole, apart = _unlabelled(modality.inspect(data, job)), _classes_named(names, labels)
        seen = replace(whole.mapped(lambda record: None if record.target in apart else record), given=whole.splits)
        if "train" not in seen.splits:
            raise DatasetError(f"{where} has no training images{' outside --unseen' * bool(names)}. Add some.")
        seen = splits.with_validation(seen, job.config, modality.noun, modality.duplicates, stratify=False)
        scored = whole.splits.get(headline_split(seen.splits), by_content(whole.records))
        return replace(seen, meta=[record for record in scored if record.target in apart])

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        if job.resumed:
            config, model, coding = (
                job.config,
                create_query_model(**job.state["model"]),
                from_dict(PixelCoding, Decoding.saved_in(job.state["canvas"])),
            )
        else:
            (job, init), given = cls.initial(job, modality), (data.given or {})["train"]
            config, model, coding = start.begin(job, given, len(data.splits["train"]), init)
            data = data.noting(*check_images([*data.records, *data.meta], coding.decoding, coding.channels))
        count = len(data.records) + len(data.meta)
        if (
            size := count * coding.area * coding.channels * coding.preprocessing.dtype.itemsize / 1e9
        ) > config.input.cache_gb:
            raise ConfigError(
                f"Completion keeps its {counted(count, 'image')} in memory, which takes {size:.2g} GB. "
                "Raise --input.cache-gb, or lower --image-size."
            )
        task, last = (
            cls(model, modality(coding.preprocessing, config), coding, config.unseen or ()),
            headline_split(data.splits),
        )
        return task.bind(job, data, {x: task._load(own, data.meta * (x == last)) for x, own in data.splits.items()})

    def _load(self, *parts: Sequence[Record]) -> Scored:
        return Scored(*(ImageSet(records, None, self.coding.preprocessing) for records in parts))

    def fingerprint(self, *names: str) -> str:
        return self.data.fingerprint(names, lambda record: (record.digest, record.target))

    def facts(self) -> dict[str, str]:
        coding, data = self.coding, self.data
        return {
            "Data": f"{data.layout}; images: {data.sizes()}" + f", {len(data.meta):,} unseen" * bool(data.meta),
            "Input": f"{coding.height} high × {coding.width} wide, {coding.decoding.in_words(coding.channels)}",
            "Task": f"completing an image from {MIN_PIXELS} to {coding.pixels:,} of its pixels",
            "Model": self.model_in_words(),
            "Training": self.schedule_in_words(),
        }

    def setup(self) -> None:
        train, _ = (_pixels(self.splits[split].seen, self.job.console) for split in ("train", "val"))
        self.batches = CompletionBatches(
            train, self.coding, batch_size=self.config.batch_size or 1, seed=self.config.seed
        )
        self.batches.workers = self.config.input.workers or 0

    def initialize(self) -> Baseline | None:
        if not self.config.adapt.fallback:
            return None
        model, images, generator = self.baseline_model(), self.splits["train"].seen.cache, torch.Generator()
        parts = []
        for indices in torch.randint(len(images), _TUNED, generator=generator.manual_seed(0)):
            batch = self.coding.sample(images[indices], generator)
            near = model.search(*model.build(batch.context, None, batch.coords), batch.query_coords)
            parts.append([x.flatten(0, 1) for x in (*near, batch.targets)])
        values, distances, targets = map(torch.cat, zip(*parts, strict=True))
        model.fit(Nearest(values, distances), targets, lambda std: self.coding.std(std.log()))
        scores = self.validate(model)
        self.job.console.say(f"Nearest neighbours: validation log-likelihood {self.headline(scores)}.")
        return Baseline(model, scores)

    def baseline_model(self) -> PixelNeighbours:
        return _neighbours(self.coding)

    def describe(self, model: Any) -> dict[str, Any]:
        return {"model": model.describe(), "canvas": asdict(self.coding), "unseen": self.unseen}

    def held_out(self) -> dict[str, list[str]]:
        return super().held_out() | {"unseen": [record.digest for record in self.data.meta]}

    def closing_steps(self) -> float:
        """A batch is scored in about a third of a step's time."""
        scored = [len(self.data.splits.get(split, ())) for split in ("val", "val", "test")] + [len(self.data.meta)]
        return sum(metrics.scoring_batches(count) for count in scored if count) * 16 / self.batches.batch_size / 3 + 20

    def loss(self, model: nn.Module, batch: CompletionBatch, progress: float) -> dict[str, Tensor]:
        policy = self.config.policy
        answers = metrics.run_model(model, batch, full=policy.full_weight > 0, gumbel=policy.gumbel)
        return retrieval_losses(
            answers, lambda out: metrics.negative_log_likelihood(*self.coding.gaussian(out), batch.targets), policy
        )

    def score(self, model: Any, inputs: Scored, console: Console) -> Outcome:
        seen, unseen = (_pixels(images, console) for images in inputs)
        with console.counting("Scoring", sum(metrics.scoring_batches(len(x)) for x in inputs if len(x))) as advance:
            apart = metrics.score(model, self.coding, unseen, advance)["log_likelihood"] if len(unseen) else None
            scores = metrics.score(model, self.coding, seen, advance)
        return Outcome({**scores, "unseen_count": len(unseen), "unseen_log_likelihood": apart}, (seen, unseen))

    def validate(self, model: Any) -> dict[str, float]:
        scores = metrics.score(model, self.coding, self.splits["val"].seen.cache)
        return {"loss": -scores["log_likelihood"], "rmse": scores["rmse"], "coverage_90": scores["coverage_90"]}

    def rank(self, scores: Scores) -> tuple[float, ...]:
        return (-scores["loss"],)

    def headline(self, scores: Scores) -> str:
        return f"{-scores['loss']:.2f}"

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        own, flat = (outcomes["val"].scores[key] for key in ("log_likelihood", "baseline_log_likelihood"))
        caution = (
            f"The mean and deviation of the given pixels do as well on validation data: {flat:.2f} against {own:.2f}. "
            "Train for longer."
        )
        return {"caution": caution} if own <= flat and not isinstance(self.model, PixelNeighbours) else {}

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.completion import completion_report

        split = headline_split(outcomes)
        titles = "Test images" if split == "test" else "Validation images", "Unseen classes"
        parts = zip(titles, outcomes[split].details, strict=True)
        return completion_report(
            **header, galleries={x: self._examples(images[:_SHOWN]) for x, images in parts if len(images)}
        )

    def _examples(self, images: Tensor) -> dict[str, list[Image.Image]]:
        from foveal.report.completion import context_picture, std_picture

        model, coding = self.model, self.coding
        rows, generator = defaultdict(list), torch.Generator().manual_seed(0)
        for image in images:
            order, whole = torch.randperm(coding.area, generator=generator), to_image(image)
            rows["Image"].append(whole)
            for count in sorted({max(MIN_PIXELS, coding.pixels // 5), coding.pixels}):
                mean, std = complete(model, coding, image, order[:count])
                known = (order.argsort() < count).view(coding.height, coding.width)
                rows[f"{count:,} pixels given"].append(context_picture(whole, known.numpy()))
                rows[f"Completed from {count:,}"].append(to_image(mean))
            rows["Its deviation"].append(std_picture(std.mean(0).numpy()))
        return rows

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        if saved.task != cls.name:
            raise ModelError(
                f"{saved.path} does not complete images. Give a folder that was trained with --task complete."
            )
        spec = saved.spec()
        with saved.reading():
            coding = from_dict(PixelCoding, Decoding.saved_in(saved.config["canvas"]), "canvas.")
            sides((coding.height, coding.width))
        with saved.building():
            model = _neighbours(coding) if spec["name"] == NEIGHBOURS else create_query_model(**spec)
        with saved.reading():
            fits = coding.model_options.items() <= model.describe()["options"].items()
            if not (fits and 0 <= coding.least_std <= 0.5):
                raise ValueError("its canvas does not match its model")
        saved.fill(model)
        return cls(model, modality(coding.preprocessing, TrainConfig()), coding, saved.names("unseen"))

    def evaluate(self, evaluation: Evaluation) -> Mapping[str, Any]:
        job = evaluation.job
        data = self.layout(evaluation).read(job)
        wanted = {name: data.splits[name] for name in evaluation.choose_split(data.splits, data.source)}
        apart = _classes_named(self.unseen, data.classes)
        data = _unlabelled(self.modality.inspect(replace(data, splits=wanted), job))
        if all(record.target in apart for record in data.records):  # There is nothing to tell them apart from.
            apart = set()
        evaluation.skipped = data.skipped
        evaluation.note(*data.notes)
        seen = evaluation.choose(data.mapped(lambda record: None if record.target in apart else record), "image")
        return self.score(
            self.model, self._load(seen, [x for x in data.records if x.target in apart]), job.console
        ).scores

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        lines = (
            f"log-likelihood: {scores['log_likelihood']:.3f} a pixel (n = {scores['count']:,}); "
            f"RMSE {scores['rmse']:.3f}; 90% intervals hold {scores['coverage_90']:.1%}\n"
            f"  the given pixels' mean and deviation: {scores['baseline_log_likelihood']:.3f}"
        )
        if scores["unseen_count"]:
            lines += f"\n  on unseen classes: {scores['unseen_log_likelihood']:.3f} (n = {scores['unseen_count']:,})"
        return lines

    def inference(self, length: int) -> Callable[[], object]:
        """Of a whole image, from the most pixels that training gave."""
        coding = self.coding
        image = torch.zeros(coding.channels, coding.height, coding.width, dtype=torch.uint8)
        return lambda: complete(self.model, coding, image, torch.arange(coding.pixels) * coding.area // coding.pixels)

    def explain(self, *_: Any, **__: Any) -> NoReturn:
        raise ModelError(
            f"{self.origin} completes images, and has no layers to draw. `foveal predict` draws what it was given, "
            "its completion and its standard deviation."
        )

    def predict(
        self, inputs: Inputs, *, share: float | None = None, skip_unreadable: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Fill an image's transparent pixels, or complete one that has none from a random `share` of its pixels.

        Each result has `input`, the completed Pillow `image`, and at the model's size `given`, true for the pixels that
        were read, and each pixel's `std`, from 0 to 255. `rmse` is that of the pixels left out by `share`.
        """
        share = checked(share, float | None, "share")
        if share is not None and not 0 < share < 1:
            raise ConfigError(f"share must be above 0 and below 1; got {share}.")
        unreadable = Unreadable(skip_unreadable, Console())
        for name, _, result in unreadable.each(
            expand(inputs), lambda name, x: self._completed(name, open_masked(x, self.coding.preprocessing), share)
        ):
            yield {"input": name, **result}
        unreadable.report()

    def predictions(self, inputs: Inputs, **options: Any) -> Predictions:
        from foveal.report.completion import overview_picture

        def with_files(input: str, image: Image.Image, given: np.ndarray, std: np.ndarray, rmse: float) -> Result:
            overview = File("-overview.png", picture_file(overview_picture(image, given, std)))
            files = {"image": File(".png", picture_file(image)), "overview": overview}
            return {"input": input, **files, "given": int(given.sum()), "rmse": rmse}

        def line(result: Result) -> str:
            error = "" if result["rmse"] is None else f", RMSE {result['rmse']:.3f}"
            return tabbed(result["input"], result["image"], f"from {counted(result['given'], 'pixel')}{error}")

        results = (with_files(**result) for result in self.predict(inputs, **options))
        return Predictions(results, line, noun="image", folder="completed")

    def _completed(self, name: object, masked: MaskedImage, share: float | None) -> dict[str, Any]:
        coding, (image, visible) = self.coding, masked
        small, given = self._shrunk(masked)
        places = known = given.flatten().nonzero()[:, 0]
        if not len(places):
            raise DatasetError(
                f"Too little of {name} is visible at {coding.height} × {coding.width}. Erase less of it."
            )
        if share is not None or visible is None:
            count = coding.pixels if share is None else max(1, round(share * len(places)))
            known = places[torch.randperm(len(places), generator=torch.Generator().manual_seed(0))[:count]]
        mean, std = map(self.finite, complete(self.model, coding, small, known))
        read = torch.zeros(coding.area, dtype=torch.bool).index_fill(0, known, True).view_as(given)
        errors, filled = (mean - small)[:, given & ~read] / 255, to_image(mean)
        if visible is not None and share is None:
            image = image.picture() if isinstance(image, Bands) else image
            filled = Image.composite(
                image, filled.resize(image.size, Image.Resampling.BICUBIC).convert(image.mode), visible
            )
        rmse = round(float(errors.square().mean().sqrt()), 6) if errors.numel() else None
        return {"image": filled, "given": read.numpy(), "std": std.mean(0).numpy(), "rmse": rmse}

    def _shrunk(self, masked: MaskedImage) -> tuple[torch.Tensor, torch.Tensor]:
        """The pixels at the model's size, and which of them are mostly visible."""
        preprocessing = self.coding.preprocessing
        size = preprocessing.width, preprocessing.height
        if isinstance(masked.image, Bands):
            if masked.visible is None:
                return to_pixels(preprocessing.resize(masked.image)), torch.ones(size[::-1], dtype=torch.bool)
            weights = np.asarray(masked.visible, np.float32)[..., None] / 255  # So nothing under a hole leaks out.
            weighted = np.dstack([np.dstack(masked.image.planes) * weights, weights])  # type: ignore[arg-type]
            sums = to_pixels(preprocessing.resize(Bands.of(weighted)))
            return sums[:-1] / sums[-1].clamp(min=1e-6), sums[-1] >= 0.5
        layers = masked.image.convert("L" if preprocessing.channels == 1 else "RGB")
        if masked.visible is None:
            return to_pixels(preprocessing.resize(layers)), torch.ones(size[::-1], dtype=torch.bool)
        layers.putalpha(masked.visible)  # Pillow weighs colours by it, so nothing under a hole leaks out.
        small = layers.resize(size, Image.Resampling.BILINEAR)
        return to_pixels(small)[:-1], torch.from_numpy(np.array(small.getchannel("A")) >= 128)


def _neighbours(coding: PixelCoding) -> PixelNeighbours:
    return PixelNeighbours(coding.model_options | {"gain": coding.gain})


def _pixels(images: ImageSet, console: Console) -> Any:
    if images.cache is None:
        with console.counting("Loading images", len(images)) as advance:
            images.keep_in_memory(advance)
    return images.cache


def _unlabelled(data: Dataset) -> Dataset:
    data = data.mapped(lambda record: record._replace(label="", target=record.label))
    return replace(data, splits={split: by_content(records) for split, records in data.splits.items()})


def _classes_named(names: Iterable[str], labels: Iterable[str]) -> set[str]:
    return {label for name in names for label in _named_by(name, labels)}


def _named_by(name: str, labels: Iterable[str]) -> set[str]:
    """The labels that a name stands for: itself in any case, or the numbers of a range such as 10-46."""
    labels, ends = set(labels), re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", name)
    if (same := {label for label in labels if label.casefold() == name.casefold()}) or not ends:
        return same
    return {label for label in labels if label.isdecimal() and int(ends[1]) <= int(label) <= int(ends[2])}
