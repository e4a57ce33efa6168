"""Whether an input is like those of training, by the features that a model's last linear layer reads.

The training features lie close to a few principal axes. The distance from that subspace (Wang et al., 2022) grows
little for a known thing in a new setting, and much for another kind of thing. The distance within it finds the inputs
that a small network, with few features, maps beyond all that it has seen.
"""

import base64
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

_AXES = 16
# The limits are the greatest of these multiples: of the held-out median, of any class's, and of the 98th percentile.
_MEDIAN, _CLASS_MEDIAN, _PERCENTILE = torch.tensor([2.5, 8.0]), 2.2, 1.1
_PRIOR_COUNT = 4  # A class's median is drawn towards the common one, as if by so many inputs.


class Familiarity(NamedTuple):
    mean: Float[Tensor, " d"]
    axes: Float[Tensor, "k d"]
    spreads: Float[Tensor, " k"]
    limits: Float[Tensor, " 2"]  # Of the two squared distances.

    @classmethod
    def fit(cls, train: Tensor, held_out: Tensor, classes: Tensor) -> "Familiarity | None":
        """`classes` are those of `held_out`. None if the features say nothing."""
        if not (len(train) > 1 and len(held_out) and train.isfinite().all() and held_out.isfinite().all()):
            return None
        mean, count = train.mean(0), max(1, min(_AXES, len(train) // 2, train.shape[1] // 4))
        _, sizes, axes = torch.linalg.svd(train - mean, full_matrices=False)
        spreads = sizes[:count].clamp(min=1e-3 * float(sizes[0])) / len(train) ** 0.5
        found = cls(mean, axes[:count].half().float(), spreads, torch.zeros(2))
        distances = found.distances(held_out)
        usual, parts = distances.quantile(0.5, 0), (distances[classes == own] for own in classes.unique())
        medians = torch.stack([usual.lerp(x.quantile(0.5, 0), len(x) / (len(x) + _PRIOR_COUNT)) for x in parts])
        bounds = _MEDIAN * usual, _CLASS_MEDIAN * medians.amax(0)
        limits = torch.stack([*bounds, _PERCENTILE * distances.quantile(0.98, 0)]).amax(0)
        # Whatever a few held-out inputs say, the training inputs themselves are familiar.
        limits = limits.maximum(_PERCENTILE * found.distances(train).quantile(0.99, 0))
        return found._replace(limits=limits) if limits.isfinite().all() and limits.min() > 0 else None

    def distances(self, features: Float[Tensor, "n d"]) -> Float[Tensor, "n 2"]:
        along = (centred := features - self.mean) @ self.axes.T
        return torch.stack([(centred - along @ self.axes).square().sum(1), (along / self.spreads).square().sum(1)], 1)

    def __call__(self, features: Float[Tensor, "n d"]) -> Bool[Tensor, " n"]:
        return (self.distances(features) <= self.limits).all(1)

    def packed(self) -> str:
        """As safetensors in base64, for config.json."""
        return base64.b64encode(save(self._asdict() | {"axes": self.axes.half().contiguous()})).decode()

    @classmethod
    def unpacked(cls, text: str) -> "Familiarity":
        try:
            found = cls(**{key: x.float() for key, x in load(base64.b64decode(text)).items()})
        except (SafetensorError, TypeError) as error:
            raise ValueError(f"its familiarity is damaged ({error})") from error
        if (found.axes.shape, found.limits.shape) != (found.spreads.shape + found.mean.shape, (2,)):
            raise ValueError("its familiarity holds arrays of the wrong shapes")
        return found
