"""Labels for clouds, series and texts: one for the whole, or one for each element."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config import Optim, TrainConfig
from foveal.data.modalities.items.item_set import ItemSet, Padded, View
from foveal.parallel import world
from foveal.tasks import classify, segment
from foveal.tasks.retrieval import retrieval_losses


def log_probabilities(model: nn.Module, items: ItemSet, part: slice = slice(None)) -> Iterator[tuple[int, Tensor]]:
    """Each item's index and its (classes,), or (n, classes) for its coded elements, in no set order."""
    for index, parts in groupby(_by_view(model, items, part), key=lambda pair: pair[0].item):
        if not items.each:
            yield index, torch.stack([logits for _, logits in parts]).mean(0).log_softmax(0)
            continue
        total: Any = None
        weights = torch.zeros(items.coded[index].length, 1)
        for view, logits in parts:
            count = view.part.stop - view.part.start
            total = logits.new_zeros(len(weights), logits.shape[1]) if total is None else total
            # Where spans overlap, the one in which a time point has more around it counts for more.
            middle = torch.arange(1, count + 1).minimum(torch.arange(count, 0, -1))[:, None]
            weight = middle if items.coding.overlap else 1
            total[view.part] += logits[:count] * weight
            weights[view.part] += weight
        yield index, (total / weights).log_softmax(1)


def _by_view(model: nn.Module, items: ItemSet, part: slice) -> Iterator[tuple[View, Tensor]]:
    device = next(model.parameters()).device
    for views, batch in items.batches(part):
        with torch.no_grad():
            logits = model(*(x if x is None else x.to(device) for x in batch.inputs)).float().cpu()
        yield from zip(views, logits, strict=True)


def judge(model: nn.Module, items: ItemSet, advance: Callable[[], None] = lambda: None) -> classify.Outcome:
    logs = {}
    for index, row in log_probabilities(model, items, world.current().part(len(items))):
        logs[index] = row
        advance()
    whole = world.current().all_cat([logs[index][None] for index in sorted(logs)])
    return classify.outcome_of(whole, torch.tensor(items.targets))


def tally(
    model: nn.Module, items: ItemSet, labels: Sequence[str], advance: Callable[[], None] = lambda: None
) -> segment.Tally:
    found = segment.Tally(labels)
    for index, logs in log_probabilities(model, items, world.current().part(len(items))):
        targets, category = torch.from_numpy(items.targets[index]), items.items[index].label
        found.add(index, logs.argmax(1), targets, None if items.coding.overlap else category)
        found.add_loss(logs, targets)
        advance()
    return found.pooled()


@dataclass(frozen=True)
class ItemClassification(classify.RankedByRecall):
    settings: Optim
    validation: ItemSet
    labels: Sequence[str]
    balanced: bool = True  # Whether every class counts alike, or else every item.

    def rank(self, scores: Mapping[str, float]) -> tuple[float, ...]:
        return super().rank(scores) if self.balanced else (scores["accuracy"], -scores["loss"])

    def loss(self, model: nn.Module, batch: Padded, progress: float) -> dict[str, Tensor]:
        return {self.settings.loss: classify.criterion(self.settings, model(*batch.inputs), batch.targets)}

    def validate(self, model: nn.Module) -> dict[str, float]:
        return classify.summary(classify.score(judge(model, self.validation), self.labels))


@dataclass(frozen=True)
class ItemSegmentation(segment.RankedByOverlap):
    config: TrainConfig
    validation: ItemSet
    labels: Sequence[str]

    def loss(self, model: nn.Module, batch: Padded, progress: float) -> dict[str, Tensor]:
        targets, policy, overlap = batch.targets, self.config.policy, self.config.segment.overlap
        if self.config.segment.head != "tree":
            return segment.losses(model(*batch.inputs), targets, overlap)
        answers = model(*batch.inputs, sampling={"full": policy.full_weight > 0, "gumbel": policy.gumbel})
        terms = retrieval_losses(
            answers,
            lambda out: segment.cross_entropy(out, targets),
            policy,
            lambda out: out.argmax(2) == targets,
            targets >= 0,
        )
        return terms | ({"overlap": overlap * segment.overlap_loss(answers.out, targets)} if overlap else {})

    def validate(self, model: nn.Module) -> dict[str, float]:
        return self.summary(tally(model, self.validation, self.labels))
