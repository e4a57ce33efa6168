"""Which precision a model may run in: the fastest whose answers agree with float32's on real inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Literal, NamedTuple, get_args

import torch
from jaxtyping import Float
from torch import Tensor, nn

from foveal.errors import ConfigError
from foveal.nn.packing import Packing
from foveal.ops import native
from foveal.ops.packed.reference import Precision

Asked = Literal["auto", Precision]

# The fastest first. bf16 is not among them: no CPU runs it faster than int16, whose error is a tenth of its own.
CANDIDATES: tuple[Precision, ...] = "int8", "int16"

_LEAST_WEIGHTS = 2**20  # In linear layers. A smaller model spends its time elsewhere.
_FIRST_INPUTS, _MOST_INPUTS = 32, 256
_TOLERANCE = 0.01  # Of the outputs' error, against how much they differ from input to input.
_TYPICAL_SPREAD = 0.3  # That, as a fraction of their size, where there is only one input.
# Beyond the tolerance, logits still agree if so many inputs show that few top classes would change at twice the error.
FEWEST_DECISIONS, _MOST_CHANGED, _SAFETY = 200, 0.005, 2.0

_is_exact: ContextVar[bool] = ContextVar("exact", default=False)


class Outputs(NamedTuple):
    values: Float[Tensor, "rows width"]
    are_logits: bool = False  # Of independent inputs, whose top class is the whole answer.


def checked_precision(name: Any) -> Asked:
    if name not in get_args(Asked):
        raise ConfigError(f"precision must be one of {', '.join(get_args(Asked))}; got {name!r:.40}.")
    return name


@contextmanager
def exact(wanted: bool) -> Iterator[None]:
    """If `wanted`, no lower precision agrees meanwhile."""
    token = _is_exact.set(wanted)
    try:
        yield
    finally:
        _is_exact.reset(token)


def fastest(agreeing: Iterable[str]) -> Precision:
    """On this processor. Without AVX2, integers are slower than float32."""
    is_fast = native.MATCHES_BLAS and native.instruction_set() != "baseline"
    return next((name for name in CANDIDATES if is_fast and name in agreeing), "fp32")


def packing_for(model: nn.Module, asked: Asked, agreeing: Iterable[str] = ()) -> Packing:
    if asked not in ("auto", "fp32"):
        if not _is_on_cpu(model):
            raise ConfigError(
                f"precision {asked} is for a float32 model on a CPU. Leave it out, or use the device cpu."
            )
        if native.LOAD_ERROR:
            raise ConfigError(f"precision {asked} needs the kernels. {native.LOAD_ERROR}")
    return Packing(model, fastest(agreeing if _is_on_cpu(model) else ()) if asked == "auto" else asked)


def agreeing_precisions(
    model: nn.Module, sample: Callable[[int], Outputs | None], candidates: Sequence[Precision] = CANDIDATES
) -> list[Precision]:
    """`sample` runs the model on at most so many inputs. The integers are the same on every processor."""
    weights = sum(x.weight.numel() for x in model.modules() if isinstance(x, nn.Linear))
    if _is_exact.get() or weights < _LEAST_WEIGHTS or not _is_on_cpu(model) or fastest(candidates) == "fp32":
        return []

    @cache
    def outputs(precision: Precision, count: int) -> Outputs | None:
        with torch.no_grad(), Packing(model, precision).running():
            return sample(count)

    return [name for name in candidates if agrees(partial(outputs, "fp32"), partial(outputs, name))]


def agrees(expected: Callable[[int], Outputs | None], found: Callable[[int], Outputs | None]) -> bool:
    """Most precisions are plainly right or wrong on a few inputs. Only the others are tried on more."""
    for count in (_FIRST_INPUTS, _MOST_INPUTS):
        if (exactly := expected(count)) is None or (rounded := found(count)) is None:
            return False
        right, errors = exactly.values.double(), rounded.values.double() - exactly.values.double()
        if exactly.are_logits:
            right, errors = (x - x.mean(1, keepdim=True) for x in (right, errors))
        error = _size(errors)
        spread = _size(right.std(0)) if len(right) > 1 else _TYPICAL_SPREAD * _size(right)
        if error <= _TOLERANCE * spread and spread > 0:
            return True
        if not exactly.are_logits or not _changed(right, errors) <= _MOST_CHANGED:
            return False
        if len(right) < count:
            break
    return len(right) >= FEWEST_DECISIONS


def _changed(logits: Tensor, errors: Tensor) -> float:
    """The fraction of top classes that did change, or that would be expected to under larger errors of this kind."""
    best, classes = logits.topk(2)
    noise = _SAFETY * _size(errors.gather(1, classes).diff())
    did = (logits + errors).argmax(1) != classes[:, 0]
    return float(torch.special.ndtr(best.diff()[:, 0] / noise).maximum(did.double()).mean())


def _size(x: Tensor) -> float:
    return float(x.square().mean().sqrt())


def _is_on_cpu(model: nn.Module) -> bool:
    return all(x.is_cpu and x.dtype == torch.float32 for x in model.parameters() if x.is_floating_point())
