"""A table's model with its context."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from foveal.data.modalities.tables.gaps import search_tree
from foveal.data.modalities.tables.points import Columns, Rows
from foveal.models.kriging import Kriging
from foveal.models.kriging.tree import FEATURES
from foveal.tasks.regress.estimates import Estimates, by_distance, score
from foveal.types import Points, RegressionScores

FULL_EXTRAPOLATION = 0.25
_CHUNK = 2**16  # Rows that are encoded at a time.


class Estimator:
    """Any of a table's models, with a context that is built once."""

    @torch.no_grad()
    def __init__(
        self, model: Any, columns: Columns, context: Rows, *, among: "Estimator | None" = None, memories: Any = None
    ) -> None:
        """If rows are held out, `among` has the context and then those, so that kriging takes no hole for a gap.

        `memories` are those that the model would build.
        """
        self.model, self.columns, self.context, self.scaling = model, columns, context, columns.scaling(context)
        self._among = among if isinstance(model, Kriging) else None
        self.memories = memories or model.build(self.encode(context))
        places = columns.places(context.coords)
        self.low, self.high = places.min(0), places.max(0)

    def beyond(self, rows: Rows) -> np.ndarray:
        """How far each row lies outside the context, as a fraction of its extent along that axis."""
        extent, places = np.maximum(self.high - self.low, self.columns.scales), self.columns.places(rows.coords)
        return (np.maximum(self.low - places, places - self.high) / extent).max(1, initial=0)

    def encode(self, rows: Rows) -> Points:
        (coords, features, values), like = self.columns.encode(rows, self.scaling), self.model.calibration
        coords, features = coords.to(like.device if self.scaling.far else like), features.to(like)
        if among := self._among:
            if rows is self.context:  # They are known already.
                densities = among.memories[0].leaf(torch.arange(len(rows.values)))[1][:, FEATURES + features.shape[2] :]
            else:
                densities = self.model.densities(among.encode(rows), among.memories[0])
            features = torch.cat([features, densities[None]], 2)
        return Points(coords, features, None if values is None else values.to(like))

    @torch.inference_mode()
    def __call__(self, rows: Rows) -> Estimates:
        both, placed = np.full((2, len(rows.values)), np.nan), np.flatnonzero(rows.placed)
        for start in range(0, len(placed), _CHUNK):
            own = rows.take(at := placed[start : start + _CHUNK])
            mean, std = torch.cat(self.model.ask(self.encode(own), self.memories)).cpu().numpy()
            # Training never asks far outside, so there the std is raised to that of the context's values.
            both[:, at] = mean, np.maximum(std, np.minimum(1, self.beyond(own) / FULL_EXTRAPOLATION))
        return Estimates(both, self.scaling)

    @cached_property
    def _search(self) -> Any:
        return search_tree(self.columns.in_gaps(self.context.coords))

    def scores(self, rows: Rows, estimates: Estimates) -> RegressionScores:
        """Of complete rows: in all, and by their distance from the context."""
        scores, gaps = score(estimates, rows.values), self._search.query(self.columns.in_gaps(rows.coords))[0]
        scores["by_distance"] = by_distance(estimates, rows.values, gaps, self.columns.spacing[0])
        scores["distances_in"] = self.columns.spacing[1]
        return scores
