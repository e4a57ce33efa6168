"""The baseline of matching: regularised canonical correlation analysis of frozen image and text features."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from foveal.models.matcher import Matcher
from foveal.tasks.match.metrics import Captions

RIDGES = 0.1, 1.0, 10.0  # Added to each covariance matrix, in units of its mean eigenvalue.
_MAX_PAIRS = 50_000


def solutions(model: Matcher, images: Tensor, captions: Captions) -> Iterator[dict[str, Tensor]]:
    """For each ridge, the weights of a matcher whose image tower is frozen and standardises its features."""
    pairs = captions.pairs[:: -(-len(captions.pairs) // _MAX_PAIRS)]
    (variance, mean), text_mean = torch.var_mean(images, 0, correction=0), captions.features.mean(0)
    x = F.batch_norm(images[pairs[:, 0]], mean, variance).double()
    y = (captions.features[pairs[:, 1]] - text_mean).double()
    spectra, cross = [torch.linalg.eigh(z.T @ z) for z in (x, y)], x.T @ y
    for ridge in RIDGES:
        left, right = (axes * (values.clamp(min=0) + ridge * values.mean() + 1e-9).rsqrt() for values, axes in spectra)
        u, correlations, vh = torch.linalg.svd(left.T @ cross @ right, full_matrices=False)
        weights = {
            "tower.fc_norm.running_mean": mean,
            "tower.fc_norm.running_var": variance,
            "head.text_mean": text_mean,
        }
        for side, directions in (("image", left @ u), ("text", right @ vh.T)):
            rows = (directions * correlations).T.float()  # Weakly correlated directions are mostly noise.
            weights[f"head.{side}.weight"] = F.pad(rows, (0, 0, 0, model.describe()["dim"] - len(rows)))  # Or cut.
        yield model.own_state() | weights
