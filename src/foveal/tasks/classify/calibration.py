"""Make a classifier's scores probabilities: temperature scaling (Guo et al., 2017), and the classes' real shares."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

_MOST_LOGITS = 2**22
_LOG_SCALE_STD, _SHIFT_STD = 1.5, 0.5  # Of the priors, which decide where the held-out data says little.


class Calibration(NamedTuple):
    """Calibrated logits are scale * logits + offsets."""

    scale: float
    offsets: Float[Tensor, " classes"]

    def __call__(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.offsets


@torch.enable_grad()
def fit_calibration(logits: Tensor, truth: Tensor, shares: Tensor, *, balanced: bool) -> Calibration:
    """From held-out logits, of which there may be none. `truth` is each row's class, or a mark for each class.

    A `balanced` model was trained as if all classes were equally common, and Bayes' rule adds the logarithm of their
    `shares`. How much of that it needs is fitted too, since a model that has learnt a few rare cases by heart leans to
    the common class already. As in Platt's scaling, half a mistake is added to those that were seen, so that a few
    inputs that all come out right give no certainty.
    """
    several, step = truth.ndim == 2, -(-logits.numel() // _MOST_LOGITS) or 1
    logits, truth, shares = logits[::step].double(), truth[::step], shares.double()
    shift = (shares.logit(1e-6) if several else shares.log() - shares.log().mean()) * balanced
    free = torch.zeros(3, dtype=torch.float64, requires_grad=True)

    def calibration() -> tuple[Tensor, Tensor]:
        return free[0].clamp(-4, 4).exp(), (1 + free[1]) * shift + free[2] * several

    if (count := len(truth)) and (several or len(shares) > 1):
        doubt, weights = 0.5 / (count + 1), torch.ones(count, dtype=torch.float64)
        if balanced and not several:  # Validation takes more than its share of a rare class.
            weights = shares[truth] / truth.bincount()[truth]
            weights *= count / weights.sum()
        marks = truth if several else F.one_hot(truth, len(shares)).bool()

        def loss() -> Tensor:
            optimizer.zero_grad()
            scale, offsets = calibration()
            scaled = logits * scale + offsets
            if several:
                odds = scaled.where(marks, -scaled)  # Of being right.
            else:
                odds = scaled[marks] - scaled.masked_fill(marks, -torch.inf).logsumexp(1)
            total = (weights @ (F.softplus(-odds) + doubt * odds)).sum()
            total = (total + (free / torch.tensor([_LOG_SCALE_STD, _SHIFT_STD, 1.0])).square().sum() / 2) / count
            total.backward()
            return total

        optimizer = torch.optim.LBFGS([free], max_iter=50, line_search_fn="strong_wolfe")
        optimizer.step(loss)
    with torch.no_grad():
        scale, offsets = calibration()
    return Calibration(float(scale), offsets.float())
