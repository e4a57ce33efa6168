"""Every CPU kernel on random inputs, good and bad. tests/sanitize.py runs many more of them under the sanitizers."""

import math
import os
from contextlib import suppress

import pytest
import torch
from kernel_cases import CASES, Draw, is_real, packed_weights, relaid, results
from torch.utils.dlpack import to_dlpack

import foveal
from foveal.errors import ConfigError
from foveal.ops import native, packed
from foveal.ops.packed import reference as packed_reference
from foveal.ops.packed.reference import Weights

SANITIZED = bool(os.environ.get("FOVEAL_SANITIZE"))
ROUNDS = (20 if SANITIZED else 2) * (5 if os.environ.get("FOVEAL_THOROUGH") else 1)

each_op = pytest.mark.parametrize("name", CASES)


def draws(isa, kind, rounds=ROUNDS, **options):
    """Each instruction set and each kind of test has its own. A failure prints the seed that it stopped at."""
    first = sum(map(ord, isa + kind)) * 1000
    for seed in range(first, first + rounds):
        print("seed", seed)
        yield seed, Draw(seed, **options)


def compared(case, inputs, seed):
    found = results(case.op, inputs, case.constant, seed, lay_out=True)
    exact = [x.double() if is_real(x) else x if x is None else x.clone() for x in inputs]
    with foveal.use_backend("reference"):
        wanted = results(case.reference or case.op, exact, case.constant, seed)
    return list(zip(found, wanted, strict=True))


def assert_agree(found, wanted):
    assert found.shape == wanted.shape
    if found.numel():
        # Loose, since a broadcast row makes scores of 1,000. Each op's own tests hold it to its accuracy.
        tolerance = 8e-2 if found.dtype == torch.bfloat16 else 2e-3
        assert (found.double() - wanted).abs().max() <= tolerance * max(1, wanted.abs().max())


@each_op
def test_any_size_layout_and_number_of_threads(isa, threads, name):
    for seed, draw in draws(isa, "layouts", 2 * ROUNDS):
        threads(draw.choice([1, 1, 2, 3, 7]))
        case = CASES[name](draw)
        inputs = [relaid(x, draw) for x in case.inputs]
        pairs = compared(case, inputs, seed)
        for found, wanted in pairs:
            assert_agree(found, wanted)
        with torch.no_grad():  # Several kernels then keep less.
            first = case.op(*inputs)
        assert_agree(first if torch.is_tensor(first) else first[0], pairs[0][1])


@each_op
def test_a_number_that_is_not_finite_shows_and_stays_in_its_sample(isa, name):
    for seed, draw in draws(isa, "wild"):
        case, value = CASES[name](draw), draw.choice([math.nan, math.nan, math.inf, -math.inf, 3e38, -3e38])
        spoilt = draw.choice([x for x in case.inputs if is_real(x) and x.numel()])
        place = tuple(draw.randrange(size) for size in spoilt.shape)
        spoilt[place] = value
        found, wanted = compared(case, case.inputs, seed)[0]
        if spoilt.ndim > 2:  # Parameters have fewer axes, and reach every sample.
            others = torch.arange(len(found)) != place[0]
            assert_agree(found[others], wanted[others])
        if math.isnan(value) and spoilt is case.inputs[0] and name != "tree" and wanted.isnan().any():
            assert found.isnan().any()


@each_op
def test_empty_inputs(name):
    for seed, draw in draws("", "empty", 2 * ROUNDS, empty=True):
        case = CASES[name](draw)
        with suppress(*() if case.takes_empty else [ConfigError]):
            for found, wanted in compared(case, case.inputs, seed):
                assert_agree(found, wanted)


def recorded_calls(name, seed, monkeypatch):
    """The arguments with which an op's kernels are called, forward and backward."""
    calls, call, case = [], native.call, CASES[name](Draw(seed))
    with monkeypatch.context() as patch:
        patch.setattr(native, "call", lambda *arguments: call(*arguments) or calls.append(arguments))
        results(case.op, case.inputs, case.constant, seed)
    return [(kernel, [x if x is None else x.detach() for x in tensors], scalars) for kernel, tensors, *scalars in calls]


def called(kernel, tensors, scalars, threads=2):
    capsules = [x if x is None else to_dlpack(x) for x in tensors]
    getattr(native.kernels, kernel)(native.instruction_set(), threads, capsules, *scalars)


def test_the_cases_reach_every_kernel(monkeypatch):
    reached = {kernel for name in CASES for kernel, *_ in recorded_calls(name, 0, monkeypatch)}
    others = {"INTERFACE", "SOURCES", "instruction_sets", "is_amd", "pack"}
    assert reached == {name for name in dir(native.kernels) if not name.startswith("_")} - others


def without_memory(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


ALWAYS_REFUSED = [
    lambda x: x.to(torch.float16),
    lambda x: x.to(torch.int32),
    lambda x: x.to(torch.float64),
    lambda x: x[None],
    lambda x: x[0],
    lambda x: x[..., :0],
    lambda x: x[:1].expand(2**41, *x.shape[1:]),
    *[without_memory] * (torch.__version__ >= "2.14"),  # Older torch refuses to hand that over.
]


@each_op
def test_a_direct_call_is_refused_or_stays_within_its_tensors(monkeypatch, name):
    for seed, draw in draws("", "direct", ROUNDS // 2):
        monkeypatch.setenv("FOVEAL_ISA", draw.choice(native.INSTRUCTION_SETS))
        for kernel, tensors, scalars in recorded_calls(name, seed, monkeypatch):
            for index, x in enumerate(tensors):

                def call_with(other, kernel=kernel, tensors=tensors, scalars=scalars, index=index):
                    called(kernel, [*tensors[:index], other, *tensors[index + 1 :]], scalars)

                for change in [] if x is None else ALWAYS_REFUSED:
                    with pytest.raises(ValueError, match="kernels need"):
                        call_with(change(x))
                others = [None, draw.choice(tensors)]
                for axis in range(0 if x is None else x.ndim):
                    others += [x.narrow(axis, 1, x.shape[axis] - 1).clone(), torch.cat([x, x.narrow(axis, 0, 1)], axis)]
                for other in [*others, relaid(x, draw)]:
                    with suppress(ValueError):
                        call_with(other)
            for index in range(len(scalars)):
                for value in (-(2**63), -1, 0, 1, 2, 3, 2**31, 2**63 - 1, 2**64, math.nan, None):
                    with suppress(ValueError, TypeError):
                        called(kernel, tensors, [*scalars[:index], value, *scalars[index + 1 :]])
            for wrong in (tensors[:-1], [*tensors, None], []):
                with pytest.raises(ValueError, match="number of tensors"):
                    called(kernel, wrong, scalars)


@each_op
def test_results_must_have_memory_of_their_own(monkeypatch, name):
    for kernel, tensors, scalars in recorded_calls(name, 1, monkeypatch):
        last = max(index for index, x in enumerate(tensors) if x is not None)  # Always a result.
        result, first = tensors[last], tensors[0]
        with pytest.raises(ValueError, match="place of their own"):
            called(kernel, [*tensors[:last], torch.zeros(1).expand(2, 3), *tensors[last + 1 :]], scalars)
        with pytest.raises(ValueError, match="overlap no other"):
            called(kernel, [*tensors[:last], first, *tensors[last + 1 :]], scalars)
        locked = torch.zeros(result.shape).numpy()
        locked.flags.writeable = False
        arguments = [x if x is None else locked if x is result else to_dlpack(x) for x in tensors]
        with pytest.raises(TypeError):
            getattr(native.kernels, kernel)("baseline", 1, arguments, *scalars)


@each_op
def test_any_number_of_threads_is_refused_or_capped(monkeypatch, name):
    for kernel, tensors, scalars in recorded_calls(name, 2, monkeypatch):
        for count in (0, -1, -(2**63)):
            with pytest.raises(ValueError, match="at least one thread"):
                called(kernel, tensors, scalars, count)
        if SANITIZED or name == "gated_norm":  # It starts 64 or more.
            called(kernel, tensors, scalars, 2**63 - 1)


@pytest.mark.parametrize(("name", "kernel", "index"), [("decayed", "decayed", 4), ("tree", "tree_backward", 2)])
def test_indices_are_checked(monkeypatch, name, kernel, index):
    tensors, scalars = next(call[1:] for call in recorded_calls(name, 3, monkeypatch) if call[0] == kernel)
    good = torch.ones(len(tensors[0]), dtype=torch.long) if tensors[index] is None else tensors[index]
    for value in (-1, -(2**63), 2**32 + 1, tensors[1].shape[-2] + (name == "decayed")):
        tensors[index] = good.clone()
        tensors[index].view(-1)[-1] = value
        with pytest.raises(ValueError, match=r"lengths from 1|within the table"):
            called(kernel, tensors, scalars)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int16", "int8"])
def test_a_packed_layer_rounds_as_its_reference_does(isa, threads, precision):
    """Up to the few numbers that lie halfway, which is far less than the precision's own error."""
    for _, draw in draws(isa, precision, 2 * ROUNDS):
        threads(draw.choice([1, 3]))
        widths = [32 + draw.size(draw.choice([70, 800])) for _ in range(draw.choice([2, 3]))]
        weights, x = packed_weights(draw, *widths), torch.randn(20 + draw.size(200), widths[0])
        x[:, 3] *= draw.choice([1, 100])
        options = precision, draw.choice(list(packed_reference.ACTIVATIONS)), 0.01
        found, wanted = (
            packed.mlp(layer := packed.pack(weights, *options), x),
            packed_reference.mlp(x, weights, *options),
        )
        error = (wanted - packed_reference.mlp(x, weights, "fp32", *options[1:])).norm()
        assert error <= {"fp32": 0, "bf16": 0.01, "int16": 0.001, "int8": 0.03}[precision] * wanted.norm()
        assert (found - wanted).norm() <= 0.4 * error + 1e-5 * wanted.norm()
        x[1, 5] = math.nan
        threads(2)
        some = packed.mlp(layer, x[:7])
        assert some[1].isnan().all()
        assert torch.equal(some[2:], found[2:7])


@pytest.mark.parametrize("precision", ["int16", "int8"])
def test_no_integer_overflows_where_inputs_and_weights_line_up(isa, precision):
    rows = torch.cat([torch.randn(20, 384), torch.eye(384)[:4], torch.ones(1, 384), torch.zeros(1, 384)])
    rows = torch.cat([rows, -rows])
    found = packed.mlp(packed.pack(Weights(None, None, rows, None, None, None, None), precision), rows)
    assert ((found - rows @ rows.T).abs() <= 0.02 * rows.norm(dim=1).outer(rows.norm(dim=1))).all()


@pytest.mark.parametrize("size", [1e-30, 1e-18, 1, 1e18, 1e30])
def test_float32_stays_exact_at_any_size_and_beside_outliers(isa, size):
    torch.manual_seed(0)
    x, weight = torch.randn(23, 500) * size, torch.randn(40, 500) / 1000
    x[1] = weight[2] = 0
    x[::2, [7, 135]] *= 1000  # Partners in Winograd's inner product.
    weight[::3, 300] *= 1000
    found = packed.mlp(packed.pack(Weights(None, None, weight, None, None, None, None), "fp32"), x)
    x, weight = x.double(), weight.double()
    assert ((found - x @ weight.T).abs() <= 1e-6 * x.norm(dim=1).outer(weight.norm(dim=1))).all()


def test_rounded_attention_gives_the_results_of_float32(isa, threads):
    for _, draw in draws(isa, "attention", ROUNDS):
        heads, lengths = draw.size(3), (95 + draw.size(200), draw.size(900))
        width = heads * (4 + draw.size(70))
        layers = [packed_weights(draw, *x) for x in ((30, width), (width, 30), (30, 20, 30), (30, 2 * width))]
        latents, tokens = (torch.randn(2, length, 30) * draw.choice([1, 3]) for length in lengths)
        rounded, exact = ([packed.pack(x, name, eps=0.01) for x in layers] for name in ("int16", "fp32"))
        threads(draw.choice([1, 5]))
        found, wanted = (packed.block(x, heads, latents, tokens)[0] for x in (rounded, exact))
        assert (found - wanted).norm() <= 1e-3 * (wanted - latents).norm()
        tokens[0, -1] = math.nan
        threads(2)
        spoilt = packed.block(rounded, heads, latents, tokens)[0]
        assert spoilt[0].isnan().all()
        assert torch.equal(spoilt[1], found[1])


def test_weights_that_do_not_fit_are_refused():
    good = Weights(*torch.randn(2, 5), torch.randn(7, 5), torch.randn(7), torch.randn(3, 7), *torch.randn(2, 3))
    for name, x in good._asdict().items():
        for wrong in (x.double(), x[None], x[..., :-1]):
            with pytest.raises(ConfigError, match="kernels need"):
                packed.pack(good._replace(**{name: wrong}), "int8")
    with pytest.raises(ConfigError, match="widths agree"):
        packed.block([packed.pack(good, "fp32")] * 4, 1, *torch.randn(2, 1, 4, 5))


def test_any_byte_but_zero_in_a_mask_is_true(isa):
    inputs, bytes_ = torch.randn(4, 1, 2, 60, 8), torch.randint(0, 4, (1, 60), dtype=torch.uint8) * 85
    found, wanted = (foveal.ops.bidirectional_attention(*inputs, x) for x in (bytes_.view(torch.bool), bytes_ > 0))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
