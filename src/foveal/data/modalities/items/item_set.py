"""The items of one split, coded, and in padded batches of similar lengths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.dataset import Record
from foveal.data.items import ItemMeta
from foveal.data.modalities import InputSet

_BATCH_ELEMENTS = 2**15
_ROUNDING = 0.01  # Of a typical step of time.
MAX_VIEWS = 8  # Of a cloud that gets one label.


class Coded(NamedTuple):
    values: np.ndarray
    times: np.ndarray | None = None  # In typical steps, from 0.
    second: np.ndarray | None = None
    places: np.ndarray | None = None  # Which of the item's elements these are, unless all in their order.
    movable: bool = False  # Whether the first three columns are a place, which a part takes from its own centre.

    @property
    def length(self) -> int:
        return max(len(self.values), 0 if self.second is None else len(self.second))

    def part(self, chosen: slice | np.ndarray) -> "Coded":
        times = None if self.times is None else self.times[chosen]
        return self._replace(values=self.values[chosen], times=times, places=None)


class Padded(NamedTuple):
    """A batch holds tensors only, so a mask or times that are not needed have no columns."""

    values: Tensor
    mask: Tensor
    times: Tensor
    targets: Tensor

    @property
    def args(self) -> tuple[Tensor, Tensor | None, Tensor | None]:
        return self.values, self.mask if self.mask.numel() else None, self.times if self.times.numel() else None


def padded(samples: Sequence[Coded], targets: Any = None) -> Padded:
    """`targets` has a class for each sample, or an array of them. Padding's is -1."""
    pair, none = samples[0].second is not None, torch.empty(len(samples), 0)
    rows: list[Any] = [x for sample in samples for x in (sample.values, sample.second)[: 1 + pair]]
    lengths = torch.tensor([len(row) for row in rows])
    longest = max(1, int(lengths.max()))

    def stacked(arrays: Sequence[np.ndarray], filler: int = 0) -> Tensor:
        whole = np.full((len(arrays), longest, *arrays[0].shape[1:]), filler, arrays[0].dtype)
        for row, array in zip(whole, arrays, strict=True):
            row[: len(array)] = array
        return torch.from_numpy(whole)

    values, mask = stacked(rows), torch.arange(longest) < lengths[:, None]
    if pair:
        values, mask = values.unflatten(0, (-1, 2)), mask.unflatten(0, (-1, 2))
    times = [sample.times for sample in samples if sample.times is not None]
    if all(np.abs(own.astype(np.float32) - own).max(initial=0) <= _ROUNDING for own in times):
        times = [own.astype(np.float32) for own in times]  # Which every device has.
    if targets is not None:
        targets = stacked(targets, -1).long() if np.ndim(targets[0]) else torch.tensor(targets)
    return Padded(
        values, none if mask.all() else mask, stacked(times) if times else none, none if targets is None else targets
    )


class View(NamedTuple):
    """A part of an item that the model reads at once."""

    item: int
    part: slice


class ItemSet(InputSet):
    """With `labels`, which must hold all of the records', it has targets: one for each item, or for `each` element."""

    def __init__(
        self, records: Sequence[Record], meta: ItemMeta, coding: Any, labels: Sequence[str] | None, *, each: bool
    ) -> None:
        self.records, self.meta, self.coding, self.labels, self.each = records, meta, coding, labels, each
        self.coded: list[Coded] = coding.code([record.input for record in records], meta.channels)
        index = {label: place for place, label in enumerate(labels or ())}
        if labels is not None and not each:
            self.targets = torch.tensor([index[record.label] for record in records])
        elif labels is not None:
            table = np.array([*(index.get(part, -1) for part in meta.parts), -1], np.int32)
            self.targets = [
                table[record.target if coded.places is None else record.target[coded.places]]
                for record, coded in zip(records, self.coded, strict=True)
            ]

    def logits(
        self, model: nn.Module, part: slice = slice(None), advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Tensor]:
        found = {}
        for index, views in self._by_item(model, part):
            found[index] = torch.stack([logits for _, logits in views]).mean(0)
            advance(1)
        if found:
            yield torch.stack([found[index] for index in sorted(found)])

    def element_logits(
        self, model: nn.Module, part: slice = slice(None), only: Mapping[int, Tensor] | None = None
    ) -> Iterator[tuple[int, Tensor]]:
        """Each item's index, and `(n, classes)` for its coded elements, in no set order.

        `only` has the places of the elements that are wanted of each item, rising. The others then take no memory.
        """
        for index, views in self._by_item(model, part):
            total: Any = None
            places = torch.arange(self.coded[index].length) if only is None else only[index]
            weights = torch.zeros(len(places), 1)
            for view, logits in views:
                start, stop = view.part.start, view.part.stop
                rows = slice(*torch.searchsorted(places, torch.tensor([start, stop])).tolist())
                total = logits.new_zeros(len(weights), logits.shape[1]) if total is None else total
                # Where spans overlap, the one in which a time point has more around it counts for more.
                middle = (places[rows] - start + 1).minimum(stop - places[rows])[:, None]
                weight = middle if self.coding.overlap else 1
                total[rows] += logits[places[rows] - start] * weight
                weights[rows] += weight
            yield index, total.div_(weights)

    def _by_item(self, model: nn.Module, part: slice) -> Iterator[tuple[int, Iterator[tuple[View, Tensor]]]]:
        def by_view() -> Iterator[tuple[View, Tensor]]:
            device = next(model.parameters()).device
            for views, batch in self.batches(part):
                with torch.no_grad():
                    logits = model(*(x if x is None else x.to(device) for x in batch.args)).float().cpu()
                yield from zip(views, logits, strict=True)

        return groupby(by_view(), key=lambda pair: pair[0].item)

    def views(self, index: int) -> list[View]:
        """All of one length, and together they cover the item."""
        length, span = self.coded[index].length, self.coding.span
        if span is None or length <= span:
            return [View(index, slice(0, length))]
        starts = [*range(0, length - span, -(-span // 2) if self.coding.overlap else span), length - span]
        return [View(index, slice(start, start + span)) for start in starts[: None if self.each else MAX_VIEWS]]

    def sample(self, view: View) -> Coded:
        return from_zero(self.coded[view.item].part(view.part))

    def batches(self, part: slice = slice(None)) -> Iterator[tuple[list[View], Padded]]:
        """Every view once, longest first. An item's views follow one another."""
        views = [view for index in range(len(self))[part] for view in self.views(index)]
        views.sort(key=lambda view: view.part.start - view.part.stop)
        start = 0
        while start < len(views):
            longest = views[start].part.stop - views[start].part.start
            some = views[start : start + max(1, min(256, _BATCH_ELEMENTS // max(1, longest)))]
            yield some, padded([self.sample(view) for view in some])
            start += len(some)

    def in_file_order(self, index: int, values: np.ndarray, filler: float) -> np.ndarray:
        """From something for each coded element. Elements that were left out get `filler`."""
        if (places := self.coded[index].places) is None:
            return values
        whole = np.full((len(self.records[index].input.values), *values.shape[1:]), filler, values.dtype)
        whole[places] = values
        return whole


def from_zero(sample: Coded) -> Coded:
    if sample.movable:
        places, others = np.hsplit(sample.values, [3])
        return sample._replace(values=np.hstack([(places - places.mean(0, float)).astype(np.float32), others]))
    return sample if sample.times is None else sample._replace(times=sample.times - sample.times[0])
