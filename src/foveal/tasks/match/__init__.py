"""Which captions belong to which images. Scores are cosines, from -1 to 1."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from foveal.config import checked, overlay
from foveal.console import Console
from foveal.data.dataset import Dataset
from foveal.data.evaluation import Evaluation
from foveal.data.job import TrainingJob
from foveal.data.layouts.captions import clean, has_captions, read_captions, read_texts
from foveal.data.layouts.shards.dataset import ShardDataset
from foveal.data.modalities import Modality
from foveal.data.modalities.frozen import FrozenEncoder
from foveal.data.modalities.images.batches import TrainingBatches
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.sources import Inputs
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.matcher import Matcher
from foveal.models.precision import Outputs
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.pretrained.text import DEFAULT_TEXT_ENCODER, TextEncoder, saved_pipeline
from foveal.nn.fingerprints import fingerprint
from foveal.parallel import rows, world
from foveal.storage import folder
from foveal.storage.restoring import SavedFolder, require_local
from foveal.tasks.base import Baseline, Metric, Outcome, Task, from_one, headline_split
from foveal.tasks.classify.probe import extract
from foveal.tasks.match import cca, metrics
from foveal.tasks.match.metrics import DIRECTIONS, Captions, contrastive_loss
from foveal.tasks.match.splits import by_image, split_captions
from foveal.tasks.output import Predictions, result_line
from foveal.text import counted
from foveal.types import Batch

_CAPTIONS_A_STEP, _EXAMPLES, _SHOWN = 5, 6, 5
_SAMPLE = "Two cafés, 3 DOGS and a 猫."  # Its features show how a text encoder treats case, accents and other scripts.


@dataclass
class Captioned:
    """One split."""

    images: ImageSet
    captions: Captions
    features: Tensor | None = None  # Of a frozen image model, which then need not run again.

    def __len__(self) -> int:
        return len(self.images)

    def inputs(self, part: slice) -> Iterable[Tensor]:
        if self.features is None:
            return self.images.inputs(part)
        return self.features[part].split(1024) if len(self.features[part]) else ()


class Matching(Task):
    name = annotations = "match"
    exporter = "exporters.images:matcher_graphs"
    metric = Metric("mean_recall", "mean recall", ".1%")
    logged = (*(f"{direction}_recall_at_{k}" for direction in DIRECTIONS for k in metrics.RANKS), "mean_recall")
    baseline_name = "the closed-form linear map (CCA)"
    load_options, methods = ("backbone", "image_size", "text_encoder"), ("search",)
    compared = metric, *(Metric(f"{x}_recall_at_10", f"to {x.split('_')[-1]} R@10", ".1%") for x in DIRECTIONS)
    subject = "images and texts"

    def __init__(self, model: Matcher, modality: Any, encoder: TextEncoder) -> None:
        super().__init__(model, modality)
        self.encoder = encoder

    @classmethod
    def split(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Dataset:
        return split_captions(modality.inspect(data, job), job.config, modality.grouping(job))

    @classmethod
    def create(cls, job: TrainingJob, data: Dataset, modality: type[Modality]) -> Self:
        if isinstance(data, ShardDataset):
            data = replace(data, splits={split: by_image(records) for split, records in data.splits.items()})
        earlier = job.init if job.init and job.init.task == cls.name else None
        known = job.state.get("text_encoder") or (_saved_encoder(earlier) if earlier else None)
        name = job.config.text_encoder or (known["name"] if known else DEFAULT_TEXT_ENCODER)
        if earlier and not job.config.text_encoder:
            with earlier.reading():
                require_local(name, "--text-encoder")
        job.console.say(f"Loading the text encoder {name}.")
        encoder = TextEncoder(name, job.device, known)
        kept = {"match": {"dim": earlier.config["matcher"]["dim"]}} if earlier else {}
        start = modality.create(replace(job, asked=overlay(kept, job.asked)), data, [""], "match")
        if (config := start.modality.config).batch_size == 1:
            raise ConfigError("Matching tells the images of a batch apart, so it needs a --batch-size of at least 2.")
        task = cls(Matcher(start.model, text_width=encoder.width, dim=config.match.dim), start.modality, encoder)
        task.config = replace(config, text_encoder=encoder.name)
        task.adapting = isinstance(start.model, AdaptedModel)
        task.start = start._replace(new_head=not earlier or folder.BASELINE_OF in earlier.config)
        if earlier and not task.start.new_head:
            projections = folder.under("head.", earlier.weights)
            if (dim := len(projections["text.weight"])) != config.match.dim:
                raise ConfigError(f"--init has embeddings of {dim} numbers. Leave out --match.dim.")
            task.model.head.load_state_dict(projections)
        return task.bind(job, data, {split: task.modality.load(data, split, None) for split in data.splits})

    def facts(self) -> dict[str, str]:
        sizes = (
            f"{split} {counted(len(own), 'image')} with {counted(sum(len(x.target) for x in own), 'caption')}"
            for split, own in self.data.splits.items()
        )
        held = f"images: {self.data.sizes()}" if isinstance(self.data, ShardDataset) else ", ".join(sizes)
        facts = {name: text for name, text in super().facts().items() if name != "Classes"}
        return facts | {"Data": f"{self.data.layout}; {held}", "Texts": f"{self.encoder.name}, frozen"}

    def setup(self) -> None:
        job, sets, tower = self.job, self.splits, self.model.tower
        self.splits = {split: self._captioned(images, job.console) for split, images in sets.items()}
        self.modality.cache(sets, job.console)
        sets["train"].targets = torch.arange(len(sets["train"]))
        self.batches = self.modality.batches(job, self.data, sets["train"], tower)
        if self.adapting and tower.adapter.frozen:  # So each image passes through it once.
            whole = not isinstance(self.data, ShardDataset) or self.data.in_memory
            known = {split: images for split, images in sets.items() if split != "train" or whole}
            for split, features in extract(tower, known, "Features of the images", job.console).items():
                self.splits[split].features = features.values
        if (train := self.splits["train"]).features is not None:
            options = {"batch_size": self.config.batch_size, "balance": False, "seed": self.config.seed}
            self.batches = _FeatureBatches(train.features, train.images, self.config.augment, **options)
        elif isinstance(self.data, ShardDataset):
            self.batches.encode = self.encoder
        counts = train.captions.pairs[:, 0].bincount()
        self._each = min(_CAPTIONS_A_STEP, int(counts.max()))
        tables = counts, counts.cumsum(0) - counts, train.captions.pairs[:, 1], train.captions.features
        self._counts, self._starts, self._texts, self._features = (x.to(job.device) for x in tables)

    def _captioned(self, images: ImageSet, console: Console) -> Captioned:
        def encode(texts: Sequence[str]) -> Tensor:
            with console.counting("Encoding captions", len(texts)) as advance:
                encoder = self.encoder
                settings = encoder.describe(), fingerprint(encoder.head), sorted(encoder.tokenizer.get_vocab().items())
                return FrozenEncoder(encoder.model, partial(encoder, advance=advance), [_SAMPLE], *settings)(texts)

        return Captioned(images, Captions.of((record.target for record in images.records), encode))

    def initialize(self) -> Baseline | None:
        if self.start.new_head:
            self.model.head.text_mean.copy_(self.splits["train"].captions.features.mean(0))
        self.modality.calibrate(self.start, self.splits["train"].images)
        return self._fit_linear_map() if self.adapting and self.config.adapt.fallback else None

    def baseline_model(self) -> Any:
        with torch.random.fork_rng(devices=[]):
            return Matcher(self.model.tower.probe(head_norm=True), **self.model.describe()).to(self.job.device)

    def _fit_linear_map(self) -> Baseline | None:
        model, sets = self.baseline_model(), {split: self.splits[split] for split in ("train", "val")}
        lacking = {split: x.images for split, x in sets.items() if x.features is None}
        found = extract(model.tower, lacking, "Features for the linear map", self.job.console) if lacking else {}
        train, val = (replace(x, features=found[split].values) if split in found else x for split, x in sets.items())
        if not train.features.isfinite().all():
            return None

        def install(weights: Mapping[str, Tensor]) -> dict[str, float]:
            model.eval().load_own_state(weights)
            return self.summary(self.score(model, val, Console(quiet=True)).scores)

        scores = install(max(cca.solutions(model, train.features, train.captions), key=lambda x: self.rank(install(x))))
        self.job.console.say(f"Linear map: validation mean recall {self.headline(scores)}.")
        return Baseline(model, scores)

    def describe(self, model: Matcher) -> dict[str, Any]:
        return super().describe(model.tower) | {"matcher": model.describe(), "text_encoder": self.encoder.describe()}

    def closing_steps(self) -> float:
        scored = (self.splits[split].images for split in ("val", "val", "test") if split in self.splits)
        return sum(self.modality.scoring_steps(images, self.batches) for images in scored)

    def loss(self, model: nn.Module, batch: Any, progress: float) -> dict[str, Tensor]:
        """Each process asks its own rows, against the candidates of all of them."""
        if isinstance(batch, Batch):  # Its targets are the numbers of its images.
            images = batch.targets[:, None]
            turn = (rows.rand(*images.shape, device=images.device) * self._counts[images]).long()
            offsets = (turn + torch.arange(self._each, device=images.device)) % self._counts[images]
            own = images, (texts := self._texts[self._starts[images] + offsets])
            left, right = model(batch.inputs, self._features[texts.flatten()], factors=True)
            others = rows.all_gather(images), rows.all_gather(texts)
            matches = metrics.matches(*own, *others), metrics.matches(*others, *own).T
        else:  # From a stream, with its own captions.
            left, right = model(batch.inputs, batch.features, factors=True)
            same_image, same_text = (x[:, None] == rows.all_gather(x) for x in (batch.images, batch.texts))
            matches = same_image | same_text, same_image | same_text
        logits = left @ rows.all_gather(right).T, right @ rows.all_gather(left).T
        return {
            direction: contrastive_loss(*pair) / 2 for direction, *pair in zip(DIRECTIONS, logits, matches, strict=True)
        }

    def score(self, model: Any, inputs: Captioned, console: Console) -> Outcome:
        with console.counting("Scoring", len(inputs)) as advance:
            batches = (advance(len(batch)) or batch for batch in inputs.inputs(world.current().part(len(inputs))))
            embeddings = metrics.embed(model, batches, inputs.captions)
        return Outcome(metrics.score(*embeddings, inputs.captions.pairs), embeddings)

    def sample_outputs(self, count: int) -> Outputs | None:
        images, like = self.splits["val"].images, self.model.head.text_mean
        batches = images.inputs(slice(0, len(images), -(-len(images) * 2 // count)))
        return Outputs(torch.cat([self.model.embed_images(batch.to(like)) for batch in batches]))

    def report(self, header: Any, outcomes: Mapping[str, Outcome], results: Mapping[str, Any]) -> str:
        from foveal.report.matching import Example, matching_report

        shown, (images, texts) = self.splits[headline_split(outcomes)], outcomes[headline_split(outcomes)].details

        def picture(index: int) -> object:
            return self.modality.preprocessing.enlarged(shown.images.records[index].input, 160)

        pairs, text = shown.captions.pairs, shown.captions.texts.__getitem__
        by_text = [Example(*x) for x in _examples(texts, images, pairs.flip(1), text, picture)]
        by_picture = [Example(*x) for x in _examples(images, texts, pairs, picture, text)]
        return matching_report(**header, by_text=by_text, by_image=by_picture)

    @classmethod
    def from_model(cls, model: Any, modality: type[Modality], classes: Any, image_size: Any) -> Self:
        raise ConfigError("A matcher needs its text encoder too. Copy its folder instead, or save model.tower.")

    @classmethod
    def restore(cls, saved: SavedFolder, modality: type[Modality], **options: Any) -> Self:
        own, tower = modality.restore(saved, **options)
        with saved.building():
            sizes = {key: from_one(saved.config["matcher"][key], f"matcher.{key}") for key in ("text_width", "dim")}
            model = Matcher(tower, **sizes)
        saved.fill(model)
        known, name = _saved_encoder(saved), options.get("text_encoder")
        if options.get("blank"):
            return cls(model, own, cast(TextEncoder, None))
        with saved.opening():
            if name is None:
                require_local(name := known["name"], "--text-encoder")
                if os.path.isabs(name) and not os.path.isdir(name):
                    raise ModelError(f"Its text encoder was in {name}, which is gone. Give --text-encoder its folder.")
            encoder = TextEncoder(name, options["device"], known)
            if encoder.width != len(model.head.text_mean):
                raise ValueError("its text encoder does not match its model")
        return cls(model, own, encoder)

    def inference(self, length: int) -> Callable[[], object]:
        return partial(self.model.tower, self.modality.example(self.model, length))

    def evaluate(self, evaluation: Evaluation) -> Mapping[str, Any]:
        if self.layout(evaluation).select:
            data = self.select(evaluation)
        else:
            pairs = self.layout(evaluation).read(evaluation.job)
            files = {split: list({x.input: x for x in own}.values()) for split, own in pairs.splits.items()}
            chosen = {x.input: x for x in self.select(evaluation, replace(pairs, splits=files)).records}
            own = pairs.splits.get(evaluation.split) or pairs.records
            records = (chosen[x.input]._replace(label=x.label) for x in own if x.input in chosen)
            data = replace(pairs, splits={"all": sorted(records, key=lambda record: record.digest)})
        images = self.modality.load(replace(data, splits={"all": by_image(data.records)}), "all", None)
        outcome = self.score(self.model, self._captioned(images, evaluation.job.console), evaluation.job.console)
        self.finite(torch.cat(outcome.details))
        return outcome.scores

    def predict(
        self,
        inputs: Inputs,
        *,
        texts: str | Iterable[str] = (),
        top_k: int | None = None,
        skip_unreadable: bool = False,
    ) -> Iterator[dict[str, Any]]:
        """Rank `texts` for each image. `label` and `score` are the best one's; `top` has `top_k`, or all."""
        texts = _cleaned(texts)
        top_k = len(texts) if top_k is None else from_one(top_k, "top_k")
        for names, similarity in self._similarities(inputs, texts, skip_unreadable):
            yield from self.ranked(names, similarity, texts, top_k)

    def search(
        self, texts: str | Iterable[str], inputs: Inputs, *, top_k: int | None = None, skip_unreadable: bool = False
    ) -> Iterator[dict[str, Any]]:
        """Rank the images for each text in turn. A result has `input`, the text as `label`, `score` and `rank`."""
        texts, top_k, failure = _cleaned(texts), None if top_k is None else from_one(top_k, "top_k"), None
        names: list[Any] = []
        parts = [(torch.empty(0, len(texts)), torch.empty(0, len(texts), dtype=torch.long))]
        try:
            for new, similarity in self._similarities(inputs, texts, skip_unreadable):
                parts.append(
                    (similarity, torch.arange(len(names), len(names) + len(new))[:, None].expand_as(similarity))
                )
                names += new
                if top_k and sum(len(scores) for scores, _ in parts) > 2 * top_k:
                    parts = [_best(parts, top_k)]
        except DatasetError as error:  # The readable images are still ranked.
            failure = error
        for text, scores, places in zip(texts, *(x.T for x in _best(parts, top_k)), strict=True):
            for rank, (value, place) in enumerate(zip(scores.tolist(), places.tolist(), strict=True), 1):
                yield {"input": names[place], "label": text, "score": round(value, 6), "rank": rank}
        if failure:
            raise failure

    def predictions(
        self, inputs: Inputs, text: Sequence[str] = (), texts: str = "", query: Sequence[str] = (), **options: Any
    ) -> Predictions:
        """Here `texts` is a file of them."""
        if query and (text or texts):
            raise ConfigError("--query ranks the images, and --text or --texts ranks texts. Give one or the other.")
        if texts and has_captions(texts):
            text = [*text, *(sample.label for samples in read_captions(texts).splits.values() for sample in samples)]
        elif texts:
            text = [*text, *read_texts(texts)]
        options.setdefault("top_k", 10)
        results = self.search(query, inputs, **options) if query else self.predict(inputs, texts=text, **options)
        return Predictions(results, lambda result: result_line({key: result[key] for key in result if key != "rank"}))

    @classmethod
    def format_scores(cls, scores: Mapping[str, Any]) -> str:
        among = f"{counted(scores['count'], 'image')} and {counted(scores['texts'], 'caption')}"
        lines = [f"recall at 1, 5 and 10, among {among}:"]
        for direction in DIRECTIONS:
            keys = [f"{direction}_recall_at_{k}" for k in metrics.RANKS]
            own, chance = (", ".join(f"{part[key]:.1%}" for key in keys) for part in (scores, scores["chance"]))
            lines.append(f"  {direction.replace('_', ' ')}: {own} (by chance {chance})")
        return "\n".join(lines)

    def _similarities(
        self, inputs: Inputs, texts: list[str], skip_unreadable: bool
    ) -> Iterator[tuple[list[Any], Tensor]]:
        like = self.model.head.text_mean
        with torch.inference_mode():
            embedded = self.model.embed_texts(self.encoder(texts).to(like))
        for names, images in self.modality.read_inputs(inputs, skip_unreadable, Console()):
            with torch.inference_mode():
                similarity = (self.model.embed_images(next(images.inputs()).to(like)) @ embedded.T).cpu()
            yield names, self.finite(similarity)


class _FeatureBatches(TrainingBatches):
    def __init__(self, features: Tensor, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.features = features

    def starting_at(self, step: int, workers: int) -> Generator[Batch, None, None]:
        own = self.micro_batches.rows(self.batch_size)
        return (Batch(self.features[indices[own]], indices[own]) for indices in map(self.indices, count(step)))


def _saved_encoder(saved: SavedFolder) -> dict[str, Any]:
    """What `TextEncoder.describe` gave."""
    with saved.reading():
        known = saved.config["text_encoder"]
        for key in ("name", "fingerprint", "pooling"):
            checked(known[key], str, f"text_encoder.{key}")
        saved_pipeline(known)
        return known


def _examples(
    queries: Tensor, candidates: Tensor, pairs: Tensor, asked: Callable[[int], object], answer: Callable[[int], object]
) -> list[tuple[Any, ...]]:
    """Spread evenly over the split, and not chosen by how they went."""
    examples = []
    for query in torch.linspace(0, len(queries) - 1, min(_EXAMPLES, len(queries))).round().long().tolist():
        order = (candidates @ queries[query]).argsort(descending=True, stable=True).tolist()
        own = set(pairs[pairs[:, 0] == query, 1].tolist())
        place = next(place for place, index in enumerate(order) if index in own)
        top = [(answer(index), index in own) for index in order[:_SHOWN]]
        examples.append((asked(query), top, place + 1, answer(order[place])))
    return examples


def _best(parts: list[tuple[Tensor, Tensor]], top_k: int | None) -> tuple[Tensor, Tensor]:
    """Of scores and their images' places, both (images, texts): each text's best first, and the earlier in a tie."""
    scores, places = (torch.cat(side) for side in zip(*parts, strict=True))
    order = scores.argsort(dim=0, descending=True, stable=True)[:top_k]
    return scores.gather(0, order), places.gather(0, order)


def _cleaned(texts: str | Iterable[str]) -> list[str]:
    given = [texts] if isinstance(texts, str) or not isinstance(texts, Iterable) else list(texts)
    if not given or not all(isinstance(text, str) and clean(text) for text in given):
        raise ConfigError(
            "Give one or more texts, and none empty: --text or --texts to rank them for each image (texts= in Python), "
            "or --query to rank the images (search in Python)."
        )
    return list(dict.fromkeys(map(clean, given)))
