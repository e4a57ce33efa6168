"""The selective scan and De-focus Mamba beside mambapy and transformers. Needs the `benchmark` extra, and Linux.

python benchmarks/scan_speed.py scan      time and memory of the op; about 5 minutes
python benchmarks/scan_speed.py model     defocus_mamba_small on either scan; about 2 minutes
python benchmarks/scan_speed.py drop-in   transformers' MambaModel on its own scan and on `selective_scan_fn`

The op has batch 1 and 768 channels of 16 states, and the peers' results are checked against ours. The backward pass of
transformers' loop is quadratic, and is left out at 3,137 tokens. Memory is what a call adds to a new process.
"""

import argparse
import inspect
import multiprocessing
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest.mock import patch

import torch
import torch.nn.functional as F
from common import start, table
from mambapy.pscan import pscan
from transformers.models.mamba import modeling_mamba

import foveal
from foveal.bench.timing import median_seconds
from foveal.models.defocus.classifier import loss_terms
from foveal.nn import mamba

CHANNELS, STATES = 768, 16


def mambapy_scan(u, delta, A, B, C):
    """mambapy's parallel scan, fed as its MambaBlock feeds it, without the skip term."""
    states = pscan((delta[..., None] * A).exp(), delta[..., None] * B[:, :, None] * u[..., None])
    return (states @ C[..., None])[..., 0]


def scan_call(name: str, length: int, backward: bool) -> Callable[[], torch.Tensor]:
    """Each gets the same numbers, in the layout that it asks for."""
    torch.manual_seed(0)
    u, (B, C) = torch.randn(1, length, CHANNELS), torch.randn(2, 1, length, STATES)
    delta = torch.logspace(-3, -1, CHANNELS) * (0.5 + torch.rand_like(u))
    inputs, cotangent = [u, delta, -torch.arange(1.0, STATES + 1).repeat(CHANNELS, 1), B, C], torch.randn_like(u)
    if name == "transformers":
        inputs = [x if x.ndim == 2 else x.mT.contiguous() for x in inputs]
    inputs = [x.clone().requires_grad_(backward) for x in inputs]
    run = {
        "foveal": lambda *x: foveal.ops.selective_scan(*x).y,
        "mambapy": mambapy_scan,
        "transformers": lambda *x: inspect.unwrap(modeling_mamba.mamba_selective_scan)(*x).mT,
    }[name]

    def call() -> torch.Tensor:
        y = run(*inputs)
        return torch.autograd.grad(y, inputs, cotangent)[2] if backward else y

    return call


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text(encoding="utf-8"))[1]) / 1024


def peak_memory(name: str, length: int) -> float:
    """What forward and backward add to the resident size of a new process, inputs aside."""
    torch.set_num_threads(2)
    scan_call(name, 8, True)()
    call = scan_call(name, length, True)
    Path("/proc/self/clear_refs").write_text("5", encoding="utf-8")  # Resets the peak.
    before = megabytes("VmRSS")
    call()
    return megabytes("VmHWM") - before


def scan_rows() -> Iterator[list[str]]:
    for length in (197, 3137):
        for backward in (False, True):
            # The backward of transformers' loop is quadratic in the length, so it is left out at 3,137.
            names = ["foveal", "mambapy", *(["transformers"] if length < 1000 or not backward else [])]
            calls = {name: scan_call(name, length, backward) for name in names}
            for name in names[1:]:
                wanted = calls[name]()
                torch.testing.assert_close(calls["foveal"](), wanted, rtol=0, atol=1e-4 * float(wanted.abs().max()))
            runs = [median_seconds(calls, rounds=3) for _ in range(3)]
            runs.sort(key=lambda times: advantage(times))
            spread = f"{advantage(runs[1]):.1f}× ({advantage(runs[0]):.1f} to {advantage(runs[2]):.1f})"
            case = "forward + backward, ms" if backward else "forward, ms"
            yield [case, f"{length:,}", *cells(runs[1], 1e3), spread]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = {name: pool.apply(peak_memory, (name, length)) for name in names}
        yield ["its peak memory, MB", f"{length:,}", *cells(peaks, 1), f"{advantage(peaks):.1f}×"]


def advantage(costs: dict[str, float]) -> float:
    return min(cost for name, cost in costs.items() if name != "foveal") / costs["foveal"]


def cells(costs: dict[str, float], unit: float) -> list[str]:
    return [f"{costs[name] * unit:,.1f}" if name in costs else "-" for name in ("foveal", "mambapy", "transformers")]


def on_mambapy(call: Callable[[], object]) -> Callable[[], object]:
    """Only the scan is replaced. The peer keeps our other kernels."""

    def scan(u, delta, A, B, C, state, scale):
        return mambapy_scan(u, F.softplus(delta) * scale, A, B, C), None

    return patch.object(mamba, "scan", scan)(call)


def model_rows() -> Iterator[list[str]]:
    model = foveal.create_model("defocus_mamba_small", drop_path_rate=0.0, drop_path_start=None)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    images, labels = torch.randn(4, 3, 224, 224), torch.randint(1000, (4,))

    def train() -> None:
        sum(loss_terms(model.train()(images, auxiliary=True), labels, F.cross_entropy)).backward()
        optimizer.step()
        optimizer.zero_grad()

    cases = {
        "inference, batch 1": torch.no_grad()(lambda: model.eval()(images[:1])),
        "inference, batch 4": torch.no_grad()(lambda: model.eval()(images)),
        "training step, batch 4": train,
    }
    torch.testing.assert_close(
        *(call() for call in (cases["inference, batch 1"], on_mambapy(cases["inference, batch 1"]))), rtol=0, atol=1e-3
    )
    for name, call in cases.items():
        times = median_seconds({"foveal": call, "mambapy": on_mambapy(call)}, rounds=3)
        yield [name, *(f"{seconds * 1e3:,.0f}" for seconds in times.values()), f"{advantage(times):.2f}×"]


@torch.no_grad()
def drop_in_rows() -> Iterator[list[str]]:
    """Inference, with 4 layers of width 384."""

    def scan(*arguments, use_mambapy=None, use_associative_scan=None, **options):
        return foveal.ops.selective_scan_fn(*arguments, **options)

    model = modeling_mamba.MambaModel(modeling_mamba.MambaConfig(vocab_size=256, hidden_size=384, num_hidden_layers=4))
    for length in (197, 3137):

        def theirs(ids=torch.randint(256, (1, length))):  # noqa: B008
            return model.eval()(ids).last_hidden_state

        ours = patch.object(modeling_mamba, "mamba_selective_scan", scan)(theirs)
        torch.testing.assert_close(ours(), theirs(), rtol=0, atol=1e-3)
        times = median_seconds({"foveal": ours, "transformers": theirs}, rounds=3)
        yield [f"{length:,}", *(f"{seconds * 1e3:,.0f}" for seconds in times.values()), f"{advantage(times):.2f}×"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=("scan", "model", "drop-in"))
    suite = parser.parse_args().suite
    start()
    if suite == "scan":
        table(["Case", "Tokens", "foveal", "mambapy", "transformers", "Against the better"], scan_rows())
    elif suite == "drop-in":
        table(["Tokens", "On our scan, ms", "On its own, ms", "Speed-up"], drop_in_rows())
    else:
        table(["Case", "foveal ms", "On mambapy's scan, ms", "Speed-up"], model_rows())
