"""The linear probe of a segmenter: logistic regression from a frozen backbone's last tokens to the pixels' classes."""

import torch
from torch import Tensor

from foveal.console import Console
from foveal.data.modalities.images.masks import MaskSet
from foveal.models.pretrained.adapted import AdaptedModel
from foveal.models.pretrained.probe import Features, fit_heads
from foveal.models.segmenter import Segmenter
from foveal.nn.decoders import LinearDecoder
from foveal.parallel import world
from foveal.tasks.segment.decoding import coarse_logits

_PIXELS, _MAX_IMAGES, _MAX_CACHED, _PENALTY = 30_000, 100, 1000, 100.0


def linear_segmenter(model: Segmenter) -> Segmenter:
    """On the model's backbone, with a head that is yet to be fitted or loaded."""
    assert isinstance(model.tower, AdaptedModel)
    with torch.random.fork_rng(devices=[]):
        return Segmenter(model.tower.probe(), model.num_classes, head="linear").eval()


@torch.no_grad()
def fit_probe(model: Segmenter, train: MaskSet, console: Console) -> Segmenter:
    probe, everyone = linear_segmenter(model), world.current()
    count = min(len(train), _MAX_IMAGES if train.layers is None else _MAX_CACHED)
    chosen, parts = torch.linspace(0, len(train) - 1, count).round().long(), []
    fc, probe.head.fc = probe.head.fc, torch.nn.Identity()  # So that the head gives the features that it would read.
    with console.counting("Features for the linear probe", count) as advance:
        for index in chosen[everyone.part(count), None]:
            layers = None if train.layers is None else train.layers[index]
            planes = coarse_logits(probe, train.preprocessing.normalise(train.pixels(index)), layers).cpu()
            points, targets = _sampled_pixels(train.resized_masks(index)[0], -(-_PIXELS // count), int(index))
            parts.append((probe.sampled(planes, points[None], train.shape[2:])[0], targets))
            advance(everyone.size)
    probe.head.fc = fc
    features = Features(*(everyone.all_cat([part[i] for part in parts]) for i in range(2)))
    if len(features.targets):
        (head,) = fit_heads(features, model.num_classes, balance=False, penalties=(_PENALTY,))
        head.fold_into(fc)
    return probe


def _sampled_pixels(mask: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Points from -1 to 1, and their classes. A class gets pixels by the root of its area, since mIoU counts each."""
    labelled = (mask >= 0).nonzero()
    classes = mask[mask >= 0].long()
    ends = classes.bincount().double().rsqrt()[classes].cumsum(0)
    draws = torch.rand(count if len(classes) else 0, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    picked = torch.searchsorted(ends, draws * ends[-1:].sum())
    return (2 * (labelled[picked] + 0.5) / torch.tensor(mask.shape) - 1).flip(1), classes[picked]


@torch.no_grad()
def init_from_probe(probe: Segmenter, model: Segmenter) -> None:
    """A pyramid then learns only what the probe gets wrong."""
    head = model.head
    if isinstance(head, LinearDecoder):
        head.load_state_dict(probe.head.state_dict())
    elif head.linear is not None:
        head.linear.load_state_dict(probe.head.state_dict())
        head.fc.weight.zero_()
        head.fc.bias.zero_()
