"""The Triton kernels beside their peers, then whole models under each backend, on a CUDA device.

    python benchmarks/gpu.py [SECTION ...]

Each section has a process of its own, so that all compile at once and a fault in one spares the rest. They are timed
one after another. "GPU" is the time on the device, with the launches queued beforehand. "Call" is the time of calls
made back to back from Python, which is longer where launching costs more than the work. An error is the largest over
the outputs and gradients of one sample, against float64, on the scale of each one's largest value.
"""

import argparse
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, bfloat16, float32

import foveal
from foveal.bench.bench import plain_pytorch
from foveal.ops import bidirectional_attention, gpu
from foveal.ops.bidirectional import attention, reference, two_attentions
from foveal.ops.decayed import decayed_attention, without_decay
from foveal.ops.scan import scan
from foveal.ops.self_test import largest_error

DRY = "--dry-run" in sys.argv
DEVICE = torch.device("cpu" if DRY else "cuda")
COMPILED = "compiled"  # In place of a backend: `foveal.optimize`, and a step as under --optim.compile.
NAMES = {bfloat16: "bf16", float32: "fp32"}


class Case(NamedTuple):
    name: str
    make: Callable[[int], list]  # The inputs, for a batch size.
    batch: int
    contenders: dict[str, Callable]
    exact: Callable
    flops: float = 0  # Of the matrix products of a forward pass.


def wait() -> None:
    if not DRY:
        torch.cuda.synchronize()


def call_seconds(call: Callable[[], object], budget: float, rounds: int = 3) -> float:
    """After one call to warm up. A call that takes longer than the budget is timed once."""

    def timed(count: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        wait()
        return (time.perf_counter() - start) / count

    call()
    once = timed(1)
    if once > budget or DRY:
        return once
    return median(timed(max(1, int(budget / rounds / once))) for _ in range(rounds))


def device_seconds(call: Callable[[], object], per_call: float) -> float:
    """The GPU spins while the calls are queued, so that it never waits for Python. Long calls keep it busy anyway."""
    if DRY or per_call > 3e-3:
        return per_call
    times, count = [], 4
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(int((1.5 * count * per_call + 3e-4) * 2e9))
        start.record()
        for _ in range(count):
            call()
        end.record()
        wait()
        times.append(start.elapsed_time(end) / count / 1e3)
    return median(times)


def peaks() -> dict:
    """Bytes a second of a copy, read and written, and FLOP/s of a large matrix product in each type."""
    source = torch.randn(2**10 if DRY else 2**28, device=DEVICE)
    found = {"bytes": 2 * source.nbytes / call_seconds(partial(torch.empty_like(source).copy_, source), 0.03)}
    for dtype in NAMES:
        x = draw(*[32 if DRY else 8192 if dtype == bfloat16 else 4096] * 2, dtype=dtype)
        found[dtype] = 2 * len(x) ** 3 / call_seconds(partial(torch.mm, x, x), 0.03)
    name = "A dry run on the CPU" if DRY else torch.cuda.get_device_name()
    rates = ", ".join(f"{label} product {found[dtype] / 1e12:.0f} TFLOP/s" for dtype, label in NAMES.items())
    print(f"{name}, torch {torch.__version__}, Triton {gpu.version()}: copy {found['bytes'] / 1e9:.0f} GB/s, {rates}")
    return found


def draw(*shape: int, dtype: torch.dtype = float32) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=dtype)


def heads(batch: int, rows: int, parts: int, width: int, dtype: torch.dtype) -> list[Tensor]:
    """Six of them, as views of one projection, which is how the layers pass them."""
    return [
        x.transpose(1, 2) for x in draw(batch, min(rows, 5) if DRY else rows, parts, 6, width, dtype=dtype).unbind(2)
    ]


def under(backend: str, op: Callable) -> Callable:
    return foveal.use_backend(backend)(op)


def exchange_cases(dtype: torch.dtype) -> Iterator[Case]:
    def make(tokens: int, masked: bool, batch: int) -> list:
        inputs = [*heads(batch, 64, 2, 32, dtype), *heads(batch, tokens, 2, 32, dtype)]
        return [*inputs, draw(batch, inputs[2].shape[2]) < 1 if masked else None]

    sizes = [
        (64, 196, False),
        (64, 3136, False),
        (64, 9216, False),
        (1, 196, False),
        (1, 9216, False),
        (64, 3136, True),
    ]
    for batch, tokens, masked in sizes if dtype == bfloat16 else sizes[:2]:
        exact = reference.bidirectional_attention
        contenders = {
            "Triton": under("triton", bidirectional_attention),
            "two SDPA": two_attentions,
            "reference": exact,
        }
        contenders |= {} if masked else {"plain": lambda *x: plain_pytorch(*x[:4])}
        name, flops = f"{batch} × {tokens:,}{', masked' * masked}", 6 * batch * 6 * 64 * tokens * 32
        yield Case(name, partial(make, tokens, masked), batch, contenders, exact, flops)


def one_sided_cases(dtype: torch.dtype) -> Iterator[Case]:
    def make(tokens: int, batch: int) -> list:
        return [*heads(batch, 64, 1, 32, dtype), *heads(batch, tokens, 2, 32, dtype)]

    contenders = {"Triton": under("triton", attention), "SDPA": F.scaled_dot_product_attention}
    for batch, tokens in [(64, 64), (64, 3136), (1, 9216)]:
        flops = 4 * batch * 6 * 64 * tokens * 32
        yield Case(f"{batch} × {tokens:,}", partial(make, tokens), batch, contenders, reference.attention, flops)


def scan_cases(dtype: torch.dtype) -> Iterator[Case]:
    """As in the layer, where the convolution gives u in float32 and the softplus is inside the scan."""

    def make(tokens: int, batch: int) -> list:
        tokens, channels = (3, 16) if DRY else (tokens, 768)
        rates = -torch.arange(1.0, 17, device=DEVICE).repeat(channels, 1)
        delta = draw(batch, tokens, channels, dtype=dtype) - 4
        return [draw(batch, tokens, channels), delta, rates, *draw(batch, tokens, 2, 16).unbind(2)]

    def op(*inputs: Tensor) -> Tensor:
        return scan(*inputs, None, 1.0).y

    for batch, tokens in [(64, 197), (1, 197), (1, 3137), (16, 3137)][: 4 if dtype == bfloat16 else 1]:
        contenders = {"Triton": under("triton", op)} | ({} if batch == 16 else {"reference": under("reference", op)})
        yield Case(f"{batch} × {tokens:,}", partial(make, tokens), batch, contenders, under("reference", op))


def decayed_cases(dtype: torch.dtype) -> Iterator[Case]:
    def make(tokens: int, timed: bool, batch: int) -> list:
        q, k, v = heads(batch, tokens, 3, 64, dtype)
        rates = 2.0 ** -torch.arange(5, 11, device=DEVICE)
        return [q, k, v, (rates[:, None] * torch.arange(q.shape[2], device=DEVICE))[None] if timed else None]

    def fused(q: Tensor, k: Tensor, v: Tensor, _: None) -> Tensor:
        return without_decay(q, k, v, None, True)

    sizes = [(64, 197, True), (1, 197, True), (8, 3137, True), (64, 197, False), (8, 3137, False)]
    for batch, tokens, timed in sizes if dtype == bfloat16 else sizes[:1]:
        exact = under("reference", decayed_attention)
        contenders = {"Triton": under("triton", decayed_attention)} | (
            {"reference": exact} if timed else {"SDPA": fused}
        )
        name, flops = f"{batch} × {tokens:,}{'' if timed else ', no clock'}", 2 * batch * 6 * tokens**2 * 64
        yield Case(name, partial(make, tokens, timed), batch, contenders, exact, flops)


def floats(tensors: list) -> list[Tensor]:
    return [x for x in tensors if x is not None and x.is_floating_point()]


def tensors_of(result: Tensor | tuple) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def leaves(inputs: list) -> list:
    return [x if x is None else x.detach().requires_grad_(x.is_floating_point()) for x in inputs]


def with_gradients(op: Callable, inputs: list, cotangents: list[Tensor]) -> list[Tensor]:
    outputs = tensors_of(op(*inputs))
    return [*outputs, *torch.autograd.grad(outputs, floats(inputs), cotangents)]


@cache
def errors(section: str) -> dict[tuple[str, str], str]:
    """Finding them compiles every kernel, and so this is also the warm-up."""
    cases, dtype = KERNELS[section]
    found = {}
    for case in cases(dtype):
        inputs = leaves(case.make(1))
        exact = leaves([x.double() if x is not None and x.is_floating_point() else x for x in inputs])
        with torch.no_grad():
            cotangents = [torch.randn_like(y).bfloat16().double() for y in tensors_of(case.exact(*exact))]
        wanted = [x.detach() for x in with_gradients(case.exact, exact, cotangents)]
        for name, op in case.contenders.items():
            try:
                outputs = tensors_of(op(*inputs))
                grads = torch.autograd.grad(
                    outputs, floats(inputs), [g.to(y) for g, y in zip(cotangents, outputs, strict=True)]
                )
                found[case.name, name] = f"{largest_error([x.detach() for x in (*outputs, *grads)], wanted):.1e}"
            except Exception as error:
                found[case.name, name] = failure(error)
    return found


def kernel_cells(case: Case, op: Callable, inputs: list, peak_bytes: float, peak_flops: float) -> list[str]:
    """Shares are of the bytes that must move at least once, and of the products that the formula needs."""
    with torch.no_grad():
        cotangents = [torch.randn_like(y) for y in tensors_of(op(*inputs))]
    read, written = (sum(x.nbytes for x in floats(tensors)) for tensors in (inputs, cotangents))
    passes = [
        (partial(op, *(x if x is None else x.detach() for x in inputs)), read + written, case.flops),
        (partial(with_gradients, op, inputs, cotangents), 3 * read + 2 * written, 3 * case.flops),
    ]
    cells = []
    for call, moved, flops in passes:
        per_call = call_seconds(call, 0.015)
        seconds = device_seconds(call, per_call)
        shares = f"{moved / seconds / peak_bytes:.0%}" + (f", {flops / seconds / peak_flops:.0%}" if flops else "")
        cells += [f"{seconds * 1e3:.3f}", f"{per_call * 1e3:.3f}", shares]
    return cells


def kernel_rows(section: str, peak: dict) -> None:
    cases, dtype = KERNELS[section]
    columns = [f"{name} {what}" for name in ("Forward", "Both") for what in ("GPU ms", "call ms", "of copy, product")]
    header("Batch × tokens", "Way", "Error", *columns)
    for case in cases(dtype):
        inputs = leaves(case.make(1 if DRY else case.batch))
        for name, op in case.contenders.items():
            cells = partial(kernel_cells, case, op, inputs, peak["bytes"], peak[dtype])
            attempt([case.name, name, errors(section)[case.name, name]], cells)


@cache
def network(name: str, stride: int) -> torch.nn.Module:
    if name.startswith("deit"):
        from common import peer  # timm is slow to import, and the kernels' sections do without it.

        return peer(name, 32 if DRY else 224, stride).to(DEVICE)
    options = ({"stride": stride} if name.startswith("bixt") else {}) | ({"depth": 1} if DRY else {})
    return foveal.create_model(name, **options).to(DEVICE)


def model_calls(name: str, stride: int, batch: int, backend: str | None) -> tuple[Callable, Callable]:
    """Inference, and a training step with AdamW, both under bfloat16 autocast."""
    model, (batch, side) = network(name, stride), (2, 32) if DRY else (batch, 224)
    images, labels = draw(batch, 3, side, side), torch.arange(batch, device=DEVICE)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    compiled = backend == COMPILED
    called = torch.compile(model, mode="reduce-overhead", disable=DRY) if compiled else model

    def logits(training: bool) -> Tensor:
        if model.training != training:
            model.train(training)
        chosen = foveal.use_backend(backend) if backend and not compiled else nullcontext()
        with chosen, torch.autocast(DEVICE.type, bfloat16):
            return called(images)

    def step() -> None:
        F.cross_entropy(logits(True), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    if not compiled:
        return torch.no_grad()(partial(logits, False)), step
    calls = partial(foveal.optimize(model, "bf16"), images), step
    for call in calls * 3:  # A CUDA graph is recorded in the second call, and first replayed in the third.
        call()
    return calls


def contestants(section: str) -> Iterator[tuple[str, int, int, str | None]]:
    name, peer, sizes = MODELS[section]
    for stride, batch in sizes:
        if section.startswith(COMPILED):
            yield name, stride, batch, COMPILED
            continue
        yield from ((name, stride, batch, backend) for backend in ("auto", "triton", "reference"))
        yield from [(peer, stride, batch, None)] if peer else []


def model_cells(name: str, stride: int, batch: int, backend: str | None) -> list[str]:
    infer, step = (call_seconds(call, 0.15) for call in model_calls(name, stride, batch, backend))
    return [f"{infer * 1e3:.1f}", f"{batch / infer:,.0f}", f"{step * 1e3:.1f}", f"{batch / step:,.0f}"]


KERNELS = {
    "scan": (scan_cases, bfloat16),
    "bidirectional": (exchange_cases, bfloat16),
    "decayed": (decayed_cases, bfloat16),
    "one-sided": (one_sided_cases, bfloat16),
    "scan-fp32": (scan_cases, float32),
    "bidirectional-fp32": (exchange_cases, float32),
    "decayed-fp32": (decayed_cases, float32),
}
MODELS = {  # Ours, its peer, and each stride with its batch size.
    "bixt": ("bixt_ti_l64_p16", "deit_tiny_patch16_224", [(16, 64), (4, 64)]),
    "vit": ("defocus_vit_small", "deit_small_patch16_224", [(16, 64)]),
    "mamba": ("defocus_mamba_small", None, [(16, 64)]),
    f"{COMPILED}-bixt": ("bixt_ti_l64_p16", None, [(16, 64)]),
    f"{COMPILED}-deit": ("deit_tiny_patch16_224", None, [(16, 64)]),
}


def failure(error: BaseException) -> str:
    return f"FAILED {type(error).__name__}: {' '.join(str(error).split())[-300:]}"


def row(*cells: str) -> None:
    print("| " + " | ".join(cells) + " |", flush=True)


def header(*cells: str) -> None:
    row(*cells)
    row(*["---"] * len(cells))


def attempt(labels: list[str], cells: Callable[[], list[str]]) -> None:
    try:
        row(*labels, *cells())
    except Exception as error:
        row(*labels, failure(error))


def prepare(section: str) -> None:
    """Compile and load what the section needs, in little memory, while the others do the same."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if section in KERNELS:
        errors(section)
    for name, stride, batch, backend in contestants(section) if section in MODELS else ():
        try:
            if backend != "reference":
                model_calls(name, stride, batch if backend == COMPILED else 2, backend)[1]()
        except Exception as error:
            print(f"{name} under {backend}: {failure(error)}", flush=True)
    release()


def measure(section: str, peak: dict) -> None:
    if section in KERNELS:
        kernel_rows(section, peak)
    else:
        header("Model", "Batch × tokens", "Backend", "Inference ms", "Images a second", "Step ms", "Images a second")
        for name, stride, batch, backend in contestants(section):
            labels = [name, f"{batch} × {(224 // stride) ** 2:,}", backend or "timm"]
            attempt(labels, partial(model_cells, name, stride, batch, backend))
    release()


def release() -> None:
    wait()
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"Any of: {', '.join(KERNELS | MODELS)}. Default: all.")
    parser.add_argument("--dry-run", action="store_true", help="Tiny sizes on the CPU. Set TRITON_INTERPRET=1.")
    sections, began = parser.parse_args().sections or [*KERNELS, *MODELS], time.perf_counter()
    if unknown := set(sections) - {*KERNELS, *MODELS}:
        parser.error(f"There is no section {', '.join(sorted(unknown))}.")
    if not (DRY or torch.cuda.is_available()):
        parser.error("torch finds no CUDA device.")
    workers = {section: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for section in sections}
    prepared = {section: worker.submit(prepare, section) for section, worker in workers.items()}
    faults = {section: future.exception() for section, future in prepared.items()}
    peak = peaks()
    release()
    for section, worker in workers.items():
        print(f"\n{section}, from {time.perf_counter() - began:.0f} s\n", flush=True)
        if fault := faults[section] or worker.submit(measure, section, peak).exception():
            print(failure(fault), flush=True)
        worker.shutdown(wait=False)
    print(f"\n{time.perf_counter() - began:.0f} s in all", flush=True)


if __name__ == "__main__":
    main()
