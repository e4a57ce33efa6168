"""A training step and inference with prompts, beside plain VPT on the stock transformers model. About two minutes.

The backbone is dinov2-small with 10 prompts, and a step is forward, backward and AdamW. Most of it is the frozen linear
layers, which already run near torch's best speed, so the lead is small. `foveal train` runs them in int16.
"""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from common import best_product_rate, start, table
from torch import Tensor, nn

import foveal
from foveal.bench.timing import median_seconds
from foveal.nn import frozen

BACKBONE, PROMPTS, CLASSES = "facebook/dinov2-small", 10, 81


class PlainVPT(nn.Module):
    """VPT-deep as one would write it on the stock model, with its fused attention and its weights frozen."""

    def __init__(self, vit: nn.Module) -> None:
        super().__init__()
        self.vit, width = vit.requires_grad_(False).eval(), vit.config.hidden_size
        self.prompts = nn.Parameter(torch.randn(len(vit.encoder.layer), PROMPTS, width) * 0.05)
        self.head = nn.Linear(width, CLASSES)

    def forward(self, images: Tensor) -> Tensor:
        x = self.vit.embeddings(images)
        patches = x.shape[1] - 1
        for prompts, block in zip(self.prompts, self.vit.encoder.layer, strict=True):
            x = block(torch.cat([x[:, :1], prompts.expand(len(x), -1, -1), x[:, -patches:]], 1))
        return self.head(self.vit.layernorm(x[:, 0]))


def stepper(model: nn.Module, images: Tensor, dtype: torch.dtype) -> Callable[[], None]:
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-4, fused=True)

    def step() -> None:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = F.cross_entropy(model(images), torch.arange(len(images)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def forcing_bfloat16(step: Callable[[], None]) -> None:
    """The path of a processor that has bfloat16 instructions, whether or not this one has."""
    usual, frozen.has_fast_bfloat16 = frozen.has_fast_bfloat16, lambda: True
    step()
    frozen.has_fast_bfloat16 = usual


def steps(models: dict[str, nn.Module]) -> Iterator[list[str]]:
    # Emulated bfloat16 is so slow that it gets a small case.
    cases = [(torch.float32, 112, 16), (torch.float32, 224, 16)]
    for dtype, side, batch in [*cases, (torch.bfloat16, *((224, 16) if frozen.has_fast_bfloat16() else (112, 1)))]:
        images = torch.randn(batch, 3, side, side)
        contenders = {name: stepper(model.train(), images, dtype) for name, model in models.items()}
        contenders["int16"] = frozen.frozen_products_in("int16")(contenders["vpt_deep"])
        if dtype == torch.bfloat16:
            contenders = {name: partial(forcing_bfloat16, step) for name, step in contenders.items()}
        peer, *ours = median_seconds(contenders, seconds=3, rounds=3).values()
        case = [str(dtype).removeprefix("torch."), f"{batch} × {side}²"]
        yield [*case, f"{peer:.2f}", *(f"{seconds:.2f} ({peer / seconds:.2f}×)" for seconds in ours)]


@torch.inference_mode()
def inference(models: dict[str, nn.Module]) -> Iterator[list[str]]:
    for batch in (1, 16):
        images = torch.randn(batch, 3, 224, 224)
        times = median_seconds(
            {name: partial(model.eval(), images) for name, model in models.items()}, seconds=2, rounds=3
        )
        ratios = (f"{times['lspt'] / times[name]:.2f}×" for name in ("vpt_deep", "vpt_shallow"))
        yield [f"{batch} × 224²", *(f"{seconds * 1e3:.0f}" for seconds in times.values()), *ratios]


if __name__ == "__main__":
    start()
    vit = transformers.AutoModel.from_pretrained(BACKBONE)
    ours = {
        name: foveal.add_prompts(vit, name, num_classes=CLASSES, prompt_dropout=0.0)
        for name in ("vpt_deep", "lspt", "vpt_shallow")
    }
    models = {"Plain VPT": PlainVPT(vit), **ours}
    trained = dict(list(models.items())[:3])
    table(["Step", "Batch", *(f"{name}, s" for name in trained), "vpt_deep in int16, s"], steps(trained))
    table(
        ["Inference", *(f"{name}, ms" for name in models), "lspt / vpt_deep", "lspt / vpt_shallow"], inference(models)
    )
    print(f"transformers {transformers.__version__}. torch's best matrix product: {best_product_rate():.0f} GFLOP/s")
