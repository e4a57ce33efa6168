"""The images of one split, decoded to the model's size."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from jaxtyping import Shaped
from torch import Tensor, nn

from foveal.data.dataset import Record
from foveal.data.io.images.members import fetched
from foveal.data.modalities import InputSet
from foveal.data.modalities.images.preprocess import Preprocessing

_THREADED_PIXELS = 64 * 64  # Smaller images spend their time in Python, where threads only fight over the lock.


def inference_batch_size(preprocessing: Preprocessing) -> int:
    return max(1, min(256, 2**21 // (preprocessing.height * preprocessing.width)))


def decode_all(load: Callable[[Any], Any], sources: Sequence[Any], preprocessing: Preprocessing) -> list[Any]:
    if preprocessing.height * preprocessing.width < _THREADED_PIXELS or torch.get_num_threads() == 1:
        return [load(source) for source in sources]
    with ThreadPoolExecutor(min(8, torch.get_num_threads())) as pool:
        return list(pool.map(load, sources))


class ImageSet(InputSet):
    """At the model's size. `labels` must hold every record's, or be None if those do not matter."""

    def __init__(self, records: Sequence[Record], labels: Sequence[str] | None, preprocessing: Preprocessing) -> None:
        self.records, self.labels, self.preprocessing = records, labels, preprocessing
        index = {label: position for position, label in enumerate(labels or ())}
        self.targets = torch.tensor([index[record.label] if labels else 0 for record in records])
        self.cache: Tensor | None = None
        # One tensor, since a spawned worker needs an open file for each that it shares.
        self._uncropped = torch.empty(0, dtype=torch.uint8)
        self._spans: list[tuple[int, torch.Size]] = []

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), self.preprocessing.channels, self.preprocessing.height, self.preprocessing.width))

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.preprocessing.dtype.itemsize

    def keep_in_memory(self, advance: Callable[[int], None]) -> None:
        cache = torch.empty(self.shape, dtype=self.preprocessing.dtype)
        for indices in self._in_order():
            cache[indices] = self.pixels(indices)
            advance(len(indices))
        self.cache = cache

    def keep_uncropped(self, room: float, advance: Callable[[int], None]) -> None:
        """As many as fit in `room` bytes."""
        kept, spans = bytearray(), []
        for indices in self._in_order():
            images = self.uncropped(indices)
            if len(kept) + sum(image.nbytes for image in images) > room:
                break
            for image in images:
                spans.append((len(kept) // image.element_size(), image.shape))
                kept += image.numpy().tobytes()
            advance(len(indices))
        if spans:
            self._uncropped, self._spans = torch.frombuffer(kept, dtype=self.preprocessing.dtype), spans

    def uncropped(self, indices: Tensor) -> list[Tensor]:
        def load(index: int) -> Tensor:
            if index >= len(self._spans):
                return self.preprocessing.uncropped(self.records[index].input)
            start, shape = self._spans[index]
            return self._uncropped[start : start + shape.numel()].view(shape)

        return decode_all(load, indices.tolist(), self.preprocessing)

    def pixels(self, indices: Tensor) -> Shaped[Tensor, "b c h w"]:
        if self.cache is not None:
            return self.cache[indices]
        paths = [fetched(self.records[index].input) for index in indices.tolist()]
        grey = self.shape[1] == 1 and self.preprocessing.decoding.is_plain(1)
        if grey and all(getattr(x, "shape", None) == self.shape[2:] for x in paths):  # From IDX files.
            return torch.from_numpy(np.array(paths))[:, None]
        return torch.stack(decode_all(self.preprocessing.load, paths, self.preprocessing))

    def inputs(self, part: slice = slice(None)) -> Iterator[Tensor]:
        """Every image of this part once, in order, unchanged."""
        return (self.preprocessing.normalise(self.pixels(indices)) for indices in self._in_order(part))

    def spread(self, most: int) -> Tensor:
        """Inputs from all along the set, whose classes come one after another."""
        indices = torch.linspace(0, len(self) - 1, min(most, len(self))).round().long()
        return self.preprocessing.normalise(self.pixels(indices))

    def logits(
        self, model: nn.Module, part: slice = slice(None), advance: Callable[[int], None] = lambda _: None
    ) -> Iterator[Tensor]:
        for batch in self.inputs(part):
            with torch.inference_mode():
                logits = model(batch.to(next(model.parameters()))).float().cpu()
            advance(len(batch))
            yield logits

    def _in_order(self, part: slice = slice(None)) -> Sequence[Tensor]:
        indices = torch.arange(len(self))[part]
        return indices.split(inference_batch_size(self.preprocessing)) if len(indices) else ()
