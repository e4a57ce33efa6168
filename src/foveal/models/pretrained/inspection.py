"""What a backbone does, found by running it: whether our ViT gives its features, and what else it can be asked for."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from foveal.models.pretrained import injection
from foveal.models.pretrained.trunk import PretrainedTrunk
from foveal.models.pretrained.vit import ViT
from foveal.models.pretrained.wrapped import Geometry, Output, Wrapped
from foveal.ops.backend import use_backend

_TOLERANCE = 3e-5  # Of the features' norm. Rounding alone makes up to 3e-6.
_MOST_PREFIX, _SAMPLE = 16, 32


class _Stop(Exception):
    pass


@contextmanager
def _reference_mode(model: Wrapped) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False), use_backend("reference"):
        yield


def _image(model: Wrapped, size: tuple[int, int]) -> Tensor:
    """Like noise, and the same on every machine."""
    places = torch.arange(model.in_chans * size[0] * size[1], dtype=torch.float64, device="cpu")
    return (places.square() % 1009).sin().view(1, -1, *size).to(next(model.parameters()))


def _same(found: Tensor, wanted: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return found.shape == wanted.shape and bool((found - wanted).norm() <= tolerance * wanted.norm())


def matches(vit: ViT, model: Wrapped) -> bool:
    """From pixels to tokens and the pooled feature, at a small size that is not the model's own.

    At its own, where the positions are not resized, the first block's input is compared. A whole pass there would take
    longer than loading DINOv2 does.
    """
    side, trunk = vit.shape.patch_size, PretrainedTrunk(vit, None, pool="backbone")
    images, own, inputs = _image(model, (3 * side + 1, 4 * side + 2)), _image(model, model.image_size), []

    def stop(_: int, __: injection.BlockCall, x: Tensor) -> Tensor:
        inputs.append(x)
        raise _Stop

    injection.wrap(model.blocks[:1])
    try:
        with _reference_mode(model):
            try:
                features, pooled = model.run(images)
            except (AssertionError, RuntimeError, ValueError):  # It reads one size only.
                features, pooled = model.run(images := own)
            with suppress(_Stop), injection.stepping(stop):
                model.run(own)
            sequence = trunk.sequence(images)
            pairs = (sequence, features), (trunk.pool_sequence(sequence), pooled), (vit.embed(own), inputs[0])
            return all(_same(*pair) for pair in pairs)
    finally:
        injection.unwrap(model.blocks[:1])


def geometry_of(model: Wrapped) -> Geometry:
    with _reference_mode(model):
        shape = _with_sizes(model, _at_own_size(model))
        if shape.layout == "NLC" and model.blocks:
            injection.wrap(model.blocks)
            with suppress(Exception):  # Blocks of another kind fail in any way.
                shape = _with_prompts(model, shape)
            injection.unwrap(model.blocks)
    return shape


def sample_features(model: Wrapped) -> list[float]:
    """Some features of a test image. They tell apart models with the same weights, such as GELU and QuickGELU ones."""
    with _reference_mode(model):
        return model.run(_small_image(model, model.shape)).pooled[0, :_SAMPLE].tolist()


def gives_features(model: Wrapped, features: list[float]) -> bool:
    """Within what weights in half precision change."""
    return _same(torch.tensor(sample_features(model)), torch.tensor(features), 0.05)


def can_stand_in(blank: Wrapped, model: Wrapped) -> bool:
    """Whether `blank` gives the features of `model`, once it has its weights."""
    try:
        blank.to(next(model.parameters())).load_state_dict(model.state_dict())
    except RuntimeError:
        return False
    return _same(torch.tensor(sample_features(blank)), torch.tensor(sample_features(model)), 1e-3)


def _small_image(model: Wrapped, shape: Geometry) -> Tensor:
    return _image(model, (2 * shape.patch_size, 3 * shape.patch_size) if shape.reads_small else shape.image_size)


def _at_own_size(model: Wrapped) -> Geometry:
    (height, width), net = model.image_size, model.net
    features, pooled = model.run(_image(model, model.image_size))
    if not pooled.isfinite().all():
        raise ValueError("it gives features that are not finite")
    layout: Any = "none"
    dim, grid, prefix = pooled.shape[1], (1, 1), 0
    if isinstance(features, Tensor) and features.ndim == 4:
        last = str(getattr(net, "output_fmt", "")).endswith("NHWC")
        last = last or features.shape[1] != getattr(net, "num_features", features.shape[1]) == features.shape[3]
        layout, (dim, *sides) = ("NHWC", features[0].movedim(2, 0).shape) if last else ("NCHW", features.shape[1:])
        grid = sides[0], sides[1]
    elif isinstance(features, Tensor) and features.ndim == 3:
        strides = [model.patch_size or 1, *(2**power for power in range(1, 7))]
        grids = [(rounded(height / s), rounded(width / s)) for s in strides for rounded in (math.floor, math.ceil)]
        stated = getattr(net, "num_prefix_tokens", None)
        for prefix in sorted(range(_MOST_PREFIX + 1), key=lambda count: count != stated):
            if fitting := [x for x in grids if math.prod(x) == features.shape[1] - prefix and x != (1, 1)]:
                layout, dim, grid = "NLC", features.shape[2], fitting[0]
                break
    patch = model.patch_size or 16
    stride = patch if layout == "none" or height // patch == grid[0] else 2 ** round(math.log2(height / grid[0]))
    prefix *= layout == "NLC"
    return Geometry(dim, pooled.shape[1], model.in_chans, stride, model.image_size, grid, layout, num_prefix=prefix)


def _with_sizes(model: Wrapped, shape: Geometry) -> Geometry:
    side, (height, width) = shape.patch_size, shape.image_size
    candidates: dict[Any, list[tuple[int, int]]] = {
        "any": [(side, 2 * side), (3 * side + side // 2, 5 * side + side - 1)],
        "multiples": [(side, 2 * side), (3 * side, 5 * side)],
        "larger": [(height + side + side // 2, width + 2 * side + side - 1)],
    }
    for name, sizes in candidates.items():
        with suppress(Exception):  # Each model refuses a size in its own way.
            outputs = [model.run(_image(model, size)) for size in sizes]
            for pads in (False, True):
                guess = replace(shape, sizes=name, pads=pads)
                if all(_fits(guess, *pair) for pair in zip(sizes, outputs, strict=True)):
                    return guess
    return replace(shape, sizes="own")


def _fits(shape: Geometry, size: tuple[int, int], output: Output) -> bool:
    count = math.prod((math.ceil if shape.pads else math.floor)(side / shape.patch_size) for side in size)
    counted = shape.layout != "NLC" or output.features.shape[1] == shape.num_prefix + count
    return counted and output.pooled.shape[1] == shape.pooled_dim


def _with_prompts(model: Wrapped, shape: Geometry) -> Geometry:
    """Prompts are sound if they act through attention alone: hidden from it, they must change nothing."""
    images, start, outputs, heads = _small_image(model, shape), shape.num_prefix, [], []

    def step(_: int, block: injection.BlockCall, x: Tensor) -> Tensor:
        hidden = x.new_full((1, 2), -torch.inf)
        attention = injection.Attention(x.shape[1] + 2, start, 2, bias=hidden, keep=True)
        y = block(torch.cat([x[:, :start], x[:, -2:], x[:, start:]], 1), attention)
        (weights,) = attention.kept
        heads.append(weights().shape[1])
        outputs.append(torch.cat([y[:, :start], y[:, start + 2 :]], 1))
        return outputs[-1]

    features, pooled = model.run(images)
    with injection.stepping(step):
        unchanged = _same(model.run(images).features, features, 1e-3)
    late_norm = _same(outputs[-1], features)
    alike = len(outputs) == len(model.blocks) and all(x.shape == features.shape for x in outputs)
    if not (unchanged and alike):
        return shape
    net, mean = model.net, features[:, start:].mean(1)
    return replace(
        shape,
        depth=len(outputs),
        num_heads=heads[0],
        class_token=start > 0 and (hasattr(net, "config") or getattr(net, "cls_token", None) is not None),
        pooler="norm_then_mean" if not late_norm and _same(mean, pooled) else "own",
        late_norm=late_norm,
    )
