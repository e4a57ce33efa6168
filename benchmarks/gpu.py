"""The op and whole models on a CUDA device, where foveal runs plain PyTorch, beside their peers. About a minute."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from common import peer, table

import foveal
from foveal.runs.bench import plain_pytorch, two_sdpa_calls
from foveal.runs.timing import median_seconds


def milliseconds(contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
    def finished(call: Callable[[], object]) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            call()
        torch.cuda.synchronize()

    times = median_seconds({name: partial(finished, call) for name, call in contenders.items()}, seconds=0.5)
    return {name: seconds * 1e3 for name, seconds in times.items()}


def op_rows() -> Iterator[list[str]]:
    ops = {"foveal": foveal.ops.bidirectional_attention, "plain": plain_pytorch, "sdpa": two_sdpa_calls}
    for tokens in (3136, 9216):
        shapes = [(64, 6, rows, 32) for rows in (64, 64, tokens, tokens)]
        inputs = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]

        def both(op: Callable, inputs: list[torch.Tensor] = inputs) -> object:
            return torch.autograd.grad(op(*inputs), inputs, (inputs[0], inputs[2]))

        with torch.no_grad():
            forward = milliseconds({name: partial(op, *inputs) for name, op in ops.items()})
        backward = milliseconds({name: partial(both, op) for name, op in ops.items()})
        for case, times in (("forward", forward), ("forward + backward", backward)):
            yield [case, f"{tokens:,}", *(f"{t:.2f}" for t in times.values())]


@torch.inference_mode()
def model_rows() -> Iterator[list[str]]:
    for side, stride in ((224, 16), (224, 8), (224, 4), (384, 4)):
        models = {
            "BiXT": foveal.create_model("bixt_ti_l64_p16", stride=stride).eval(),
            "DeiT": peer("deit_tiny_patch16_224", side, stride),
        }
        images = torch.randn(64, 3, side, side, device="cuda")
        times = milliseconds({name: partial(model.cuda(), images) for name, model in models.items()})
        yield [f"{(side // stride) ** 2:,}", *(f"{64e3 / t:,.0f}" for t in times.values())]
    models = {name: foveal.create_model(name).cuda().eval() for name in ("defocus_mamba_small", "defocus_vit_small")}
    images = torch.randn(64, 3, 224, 224, device="cuda")
    models["DeiT-S"] = peer("deit_small_patch16_224", 224, 16).cuda()
    for name, t in milliseconds({name: partial(model, images) for name, model in models.items()}).items():
        yield [f"196, {name}", f"{64e3 / t:,.0f}", ""]


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, bfloat16, batch 64, torch {torch.__version__}\n")
    table(["Case", "Tokens", "foveal ms", "Plain ms", "Two SDPA ms"], op_rows())
    table(["Tokens", "BiXT-Ti, images a second", "DeiT-Ti"], model_rows())
