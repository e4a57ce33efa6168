"""The fused CPU kernels of `decayed_attention`, as torch ops."""

from typing import Any

from torch import Tensor

from foveal.ops import native
from foveal.ops.decayed import op


def _inputs(q: Tensor, k: Tensor, v: Tensor, *dense: Tensor | None) -> list[Tensor | None]:
    return [*map(native.unit_stride, (q, k, v)), *native.contiguous(*dense)]


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    *inputs, causal = arguments
    outputs = op.outputs(*inputs)
    native.call("decayed", [*_inputs(*inputs), *outputs], causal)
    return outputs


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    *inputs, out, log_sum, grad, causal = arguments
    grads = op.gradients(*inputs)
    given = native.unit_stride(out), log_sum.contiguous(), native.unit_stride(grad)
    written = *grads[:3], None if inputs[3] is None else grads[3].zero_()
    native.call("decayed_backward", [*_inputs(*inputs), *given, *written], causal)
    return grads


forward, backward = op.define("decayed", _forward, _backward, ["cpu"])
