"""A label for each large image, and the regions that decide it, learnt from image labels alone."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor, nn

from foveal.config import TrainConfig, checked, from_dict, overlay
from foveal.console import Console
from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.io.images.decoding import ImageSource
from foveal.data.job import TrainingJob
from foveal.data.modalities import Modality
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.data.modalities.images.sources import Inputs, expand
from foveal.data.modalities.tiles import Tiles, typical_size
from foveal.data.modalities.tiles.bags import (
    MAX_PATCHES,
    Bag,
    BagBatch,
    BagBatches,
    Shelf,
    TileReader,
    TileSet,
    logits_of,
)
from foveal.data.modalities.tiles.pictures import draw_evidence, heat_map
from foveal.data.modalities.tiles.regions import Evidence, find_evidence
from foveal.data.modalities.unreadable import Unreadable
from foveal.errors import ConfigError, DatasetError
from foveal.models.build import build
from foveal.models.precision import Outputs
from foveal.models.pretrained.backbones import Backbone, load_backbone
from foveal.models.pretrained.hub import DEFAULT_BACKBONE
from foveal.models.tiles.classifier import PROBE, TileClassifier, build_tile_classifier
from foveal.parallel import world
from foveal.tasks.base import Baseline, Outcome, Scores, from_one
from foveal.tasks.classify import metrics, scales, tiled_fitting
from foveal.tasks.classify.base import BaseClassification, with_own_defaults
from foveal.tasks.classify.calibration import Calibration
from foveal.tasks.output import Result
from foveal.text import counted, printable

_NAMES = {PROBE: "top-k pooling", "abmil": "gated attention", "bixt": "BiXT"}
_MAX_PROBED = 600  # Training images.
_TRAINED_TOKENS, _MOST_EPOCHS, _BATCH_TOKENS = 6_000_000, 20, 2**15
_SHOWN = 4  # Images whose evidence the report draws in full.
_WHOLE_SIDE = 168


class TiledClassification(BaseClassification):
    """The aggregators train side by side on the same features, and each validation chooses between them."""

    model: TileClassifier
    compared_scores: dict[str, Any]  # By split and aggregator.
    earlier: Any = None  # The model of --init, if it has these classes and aggregators.

    @property
    def baseline_name(self) -> str:  # type: ignore[override]
        return "the top-k probe"

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        job = with_own_defaults(job, data)
        if job.resumed:
            model = build_tile_classifier(build(job.state["model"], job.config.backbone), job.state["tiles"])
            return cls._bound(job, data, Tiles(Preprocessing.restored(job.state["preprocessing"]), job.config), model)
        if not job.init:
            job.console.say(f"Loading the backbone {job.config.backbone or DEFAULT_BACKBONE}.")
            tiles, model = Tiles.begin(job, data, load_backbone(job.config.backbone or DEFAULT_BACKBONE), None)
            if job.config.scale:
                return cls._bound(job, data, tiles.at_scale(job.config.scale, model, data.splits["train"]), model)
            shrunk = _WHOLE_SIDE / math.sqrt(math.prod(typical_size(data.splits["train"])))
            task = cls._tried(job, data, tiles, model, scales.Trial(job, data, tiles, model.stride, shrunk))
            assert task
            return task
        before, old = Tiles.restore(job.init, job.config.backbone)
        frame, config = before.preprocessing, job.config
        name = config.model or job.init.config.get("training", {}).get("model")
        config = replace(config, model=name, image_size=config.image_size or (frame.height, frame.width))
        tiles, model = Tiles.begin(replace(job, config=config), data, old.tower.backbone(), frame)
        task = cls._bound(job, data, tiles.at_scale(config.scale or old.scale, model, data.splits["train"]), model)
        task.earlier = old if (job.init.names("classes"), old.names) == (task.classes, model.names) else None
        return task

    @classmethod
    def after_trial(cls, job: TrainingJob, data: Dataset, backbone: Backbone, trial: scales.Trial) -> Self | None:
        """None if the shrunk image does as well."""
        job = with_own_defaults(job, data)
        return cls._tried(job, data, *Tiles.begin(job, data, backbone, None), trial)

    @classmethod
    def _tried(
        cls, job: TrainingJob, data: Dataset, tiles: Tiles, model: TileClassifier, trial: scales.Trial
    ) -> Self | None:
        records, shelf, held = data.splits["train"], _shelf(job), {}

        def fit(scale: float) -> Any:
            reader = TileReader(model, tiles.at_scale(scale, model, records).preprocessing)
            train = TileSet(records, data.classes, reader, shelf, fitting=True)
            held[scale], title = train.held, f"Trying scale {scale:g}"
            return tiled_fitting.fitted_probe(train, trial.rows, trial.targets, trial.folds, title, job.console)

        if not (scale := trial.run(fit)):
            return None
        job.state["scales"] = trial.in_words()
        task = cls._bound(job, data, tiles.at_scale(scale, model, records), model)
        task.splits["train"].held = held[scale]
        task.splits["train"].shelf.room -= sum(bag.features.nbytes for bag in held[scale].values())
        return task

    @classmethod
    def _bound(cls, job: TrainingJob, data: Dataset, tiles: Tiles, model: TileClassifier) -> Self:
        """With the remaining settings decided, and the splits."""
        task, config, train = cls(model, tiles, cls.outputs(data)), tiles.config, data.splits["train"]
        labels, task.trains = list(dict.fromkeys([*data.counts("train"), *data.classes])), len(model.names) > 1
        if not job.resumed:
            tokens = min(MAX_PATCHES, tiles.typical_grid(model, train).patches)
            epochs = max(1, min(_MOST_EPOCHS, round(_TRAINED_TOKENS / tokens / len(train))))
            task.config = replace(
                config,
                epochs=None if config.minutes else config.epochs or epochs,
                batch_size=min(len(train), config.batch_size or max(2, min(8, _BATCH_TOKENS // tokens))),
                lr=config.lr or 5e-4,
                optim=from_dict(TrainConfig, overlay({"optim": {"name": "adamw"}}, job.asked)).optim,
            )
        reader, shelf = TileReader(model, tiles.preprocessing), _shelf(job)
        splits = {
            name: TileSet(own, labels, reader, shelf, fitting=name == "train") for name, own in data.splits.items()
        }
        return task.bind(job, data, splits)

    def facts(self) -> dict[str, str]:
        facts = super().facts() | (
            {"Scale": self.job.state["scales"].rstrip(".")} if "scales" in self.job.state else {}
        )
        return facts | {
            "Model": f"{', '.join(_NAMES[x] for x in self.model.names)}, on a frozen {self.config.backbone}"
        }

    def describe(self, model: TileClassifier) -> dict[str, Any]:
        return super().describe(model.tower) | {"tiles": model.describe()}

    def setup(self) -> None:
        config, self.model = self.config, self.model.eval()
        options: Any = {"batch_size": config.batch_size, "balance": bool(config.input.balance), "seed": config.seed}
        self.batches = BagBatches(self.splits["train"], **options)
        self._read("train")
        if self.job.resumed:
            self._read("val", "test")

    def _read(self, *splits: str) -> None:
        for split, images in ((x, self.splits[x]) for x in splits if x in self.splits):
            with self.job.console.counting(f"Reading the tiles of {split} images", len(images)) as advance:
                images.bags(range(len(images)), advance)

    def initialize(self) -> Baseline | None:
        model, train, console = self.model, self.splits["train"], self.job.console
        rows, folds = scales.spread_in_folds(self.job, self.data, self.modality, _MAX_PROBED)
        fitted = tiled_fitting.fitted_probe(train, rows, self.truth(train)[rows], folds, "Fitting the probe", console)
        tiled_fitting.install(fitted, model.head.probe)
        self._read("val")
        scores = self._each(model, "val", [PROBE])[PROBE]
        if self.earlier:
            self.earlier.head.calibration = ()
        if self.earlier and self.rank(
            theirs := self._each(self.earlier.to(self.job.device), "val", [PROBE])[PROBE]
        ) > self.rank(scores):
            model.head.load_state_dict(self.earlier.head.state_dict())
            model.head.probe.top, model.aggregator, self.splits["val"].held = self.earlier.head.probe.top, PROBE, {}
            scores = theirs
        tiled_fitting.fit_selector(model, train, self.splits["val"], self.marks, console)
        self._read("val", "test")
        self.job.state["probe_loss"] = scores["loss"]
        if not self.trains:
            return None
        console.say(f"Top-k probe: validation {self.metric.name} {self.headline(scores)}.")
        return Baseline(model, scores, takes_ties=True)

    def closing_steps(self) -> float:
        return (
            sum(2 * len(images) for split, images in self.splits.items() if split != "train")
            / self.batches.batch_size
            / 3
        )

    def loss(self, model: nn.Module, batch: BagBatch, progress: float) -> dict[str, Tensor]:
        names = self.model.names[1:]
        logits = model(batch.features, batch.coords, batch.mask, names).unbind(1)
        return {name: self.criterion(own, batch.targets) / len(names) for name, own in zip(names, logits, strict=True)}

    def _each(self, model: TileClassifier, split: str, names: Sequence[str], *, auc: bool = False) -> dict[str, Any]:
        """The scores of each of these aggregators."""
        images, everyone, scores = self.splits[split], world.current(), dict[str, Any]()
        logits = everyone.all_cat(list(images.logits(model, everyone.part(len(images)), names=names)))
        for name, own in zip(names, logits.unbind(1), strict=True):
            predictions = metrics.predictions_of(own, self.truth(images))
            found = metrics.score(predictions, self.scored_labels(images), self.rule if auc else None)
            scores[name] = self.summary(found) | ({"auc": found["auc"]} if auc else {})
        return scores

    def validate(self, model: Any) -> dict[str, float]:
        scores = self._each(model, "val", model.names[1:])
        model.aggregator = best = max(scores, key=lambda name: self.rank(scores[name]))
        return dict(scores[best])

    def rank_against_baseline(self, scores: Scores) -> tuple[float, ...]:
        """Over many epochs one more image comes out right by luck. So the loss must be no worse than the probe's."""
        return self.rank(scores)[:1] if scores["loss"] <= self.job.state["probe_loss"] else (-math.inf,)

    def finalize(self, scores: Scores, baseline: Scores | None) -> tuple[Scores, Scores | None]:
        """The test scores are for the report, and steer nothing."""
        held_out = (split for split in self.splits if split != "train")
        self.compared_scores = {x: self._each(self.model, x, self.model.names, auc=True) for x in held_out}
        found = self.compared_scores["val"]
        words = (f"{_NAMES[x]} {self.headline(found[x])} (loss {found[x]['loss']:.3f})" for x in found)
        self.job.console.say(f"Validation {self.metric.name}: {', '.join(words)}.")
        return scores, baseline

    @property
    def is_balanced(self) -> bool:
        """The probe always is, and the aggregators start from it."""
        return True

    def last_layer(self) -> tuple[str, Any]:
        return "head.probe", self.model.head.probe

    def rescale(self, calibration: Calibration) -> bool:
        self.model.head.calibration = calibration.scale, *calibration.offsets.tolist()
        return True

    def read(self, inputs: Any, part: slice = slice(None), advance: Any = lambda _: None) -> Iterator[Tensor]:
        """An image is known by its mean patch."""
        for bag in map(inputs.bag, range(len(inputs))[part]):
            yield torch.cat([logits_of(self.model, bag), bag.mean[None].float()], 1)
            advance(1)

    def sample_outputs(self, count: int) -> Outputs | None:
        """The features of tiles, since a few patches in thousands decide the answer."""
        val = self.splits["val"]
        tiles = torch.stack([val.middle_tile(index) for index in range(min(len(val), count // 4))])
        return Outputs(val.reader.encode(tiles).flatten(0, 1))

    def results(self, outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
        results = super().results(outcomes) | {"aggregator": self.model.aggregator, "aggregators": self.compared_scores}
        if self.trains and self.model.aggregator == PROBE:
            results["caution"] = (
                "The saved model is the top-k probe, since no trained aggregator beat it on validation data in both "
                "mean recall and loss. --adapt.fallback false saves the trained one regardless."
            )
        return results

    def draw_mistake(self, inputs: Any, index: int) -> Any:
        with inputs.reader.open(inputs.records[index].input) as image:
            return heat_map(image, self._evidence(inputs.bag(index)), 480, 1)

    def sections(self, outcome: Outcome, split: str) -> dict[str, Any]:
        """The surest right answers of the classes that have a look, in turn."""
        images, found = self.splits[split], outcome.details
        order = found.confidence.argsort(descending=not self.rule.multi_label, stable=True)
        order = order[(~found.is_wrong & (self.marks(images) & self.model.head.probe.is_visible.cpu()).any(1))[order]]
        shown = order[metrics.one_of_each(images.targets[order], _SHOWN)].tolist()
        figures = [
            self._figure(images.records[i].input, self.data.relative(images.records[i]), images.bag(i)) for i in shown
        ]
        rows = [
            (_NAMES[x], x == self.model.aggregator, {k: own[x] for k, own in self.compared_scores.items()})
            for x in self.model.names
        ]
        return {"tiles": {"figures": figures, "aggregators": rows}}

    def predict(
        self, inputs: Inputs, *, top_k: int = 1, skip_unreadable: bool = False, budget: float = 1.0
    ) -> Iterator[dict[str, Any]]:
        """Label files, folders, Pillow images or NumPy arrays, of any size.

        Beside `input`, `label`, `score` and `top`, each result has `regions`, the most decisive first, and how many
        `tiles` the image has and `tiles_read`. With a `budget` below 1, at most that fraction of them is read in full.
        """
        top_k, budget, unreadable = (
            from_one(top_k, "top_k"),
            _checked_budget(budget),
            Unreadable(skip_unreadable, Console()),
        )
        for name, _, bag in unreadable.each(expand(inputs), lambda _, source: self._bag(source, budget)):
            yield self._result(name, bag, top_k)
        unreadable.report()

    def _bag(self, source: ImageSource, budget: float) -> Bag:
        with (reader := TileReader(self.model, self.modality.preprocessing)).open(source) as image:
            return reader.bag(image, budget)

    def _evidence(self, bag: Bag, logits: Tensor | None = None) -> Evidence:
        """By the image's own logits, unless others are given."""
        logits = self.finite(logits_of(self.model, bag))[0] if logits is None else logits
        return find_evidence(self.model.head.probe, bag, logits, alone=self.rule.multi_label)

    def _result(self, name: Any, bag: Bag, top_k: int = 1) -> dict[str, Any]:
        (result,) = self.answers_from([name], logits := logits_of(self.model, bag), bag.mean[None].float(), top_k)
        named = (torch.tensor([float(x == label) for x in self.classes]) for label in result.get("labels", ()))
        found = {x.label: x.regions for x in (self._evidence(bag, own) for own in [*named] or [logits[0]])}
        regions = [{**x._asdict(), "label": self.classes[label]} for label, own in found.items() for x in own]
        regions.sort(key=lambda region: -region["score"])
        return result | {"regions": regions, "tiles": bag.grid.tiles, "tiles_read": bag.tiles_read}

    def flat(self, result: Result) -> dict[str, Any]:
        """A line or a row has the first region alone."""
        box = dict(zip(("x1", "y1", "x2", "y2"), result["regions"][0]["box"], strict=True))
        own = {key: x for key, x in super().flat(result).items() if key not in ("regions", "tiles", "tiles_read")}
        last = {"familiar": own.pop("familiar")} if "familiar" in own else {}
        return own | box | last

    def evaluate(self, evaluation: Evaluation, *, budget: float = 1.0) -> Mapping[str, Any]:
        """`budget` is as for `predict`."""
        budget, (data, labels) = _checked_budget(budget), self.labelled(evaluation)
        images = TileSet(data.splits["all"], labels, TileReader(self.model, self.modality.preprocessing), budget=budget)
        return self.score(self.model, images, evaluation.job.console).scores

    def explain(self, image: ImageSource, *, budget: float = 1.0, label: str | None = None) -> Image.Image:  # type: ignore[override]
        """One heat map on the image, above its decisive regions at full resolution. `info["result"]` is `predict`'s."""
        if len(sources := list(expand(image))) != 1:
            raise DatasetError(f"Give one image to explain, not {counted(len(sources), 'image')}.")
        ((name, source),) = sources
        bag = self._bag(source, _checked_budget(budget))
        return self._figure(source, name, bag, label)

    def _figure(self, source: ImageSource, name: Any, bag: Bag, label: str | None = None) -> Image.Image:
        result, index, words = self.to_explain(partial(self._result, name, bag), label)
        evidence = self._evidence(bag, None if label is None else 1.0 * (torch.arange(len(self.classes)) == index))
        title = printable(Path(name).name) if isinstance(name, str) else "The image"
        with TileReader(self.model, self.modality.preprocessing).open(source, 1.0) as image:
            figure = draw_evidence(image, evidence, self.classes[evidence.label], f"{title}: {words}")
        figure.info.update(result=result, peak=evidence.peak)
        return figure

    def inference(self, length: int) -> Any:
        """Of one tile."""
        return lambda: self.model.encode(self.modality.example(self.model, length))


def _shelf(job: TrainingJob) -> Shelf:
    job.resources.callback((shelf := Shelf(job.config.input.cache_gb * 1e9)).close)
    return shelf


def _checked_budget(budget: Any) -> float:
    if not 0 < (fraction := checked(budget, float, "budget")) <= 1:
        raise ConfigError(f"budget is the fraction of the tiles to read, above 0 and at most 1; got {budget}.")
    return float(fraction)
