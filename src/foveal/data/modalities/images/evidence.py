"""Which parts of an image speak for its class: how the answer falls as each is blurred (Zeiler and Fergus, 2014).

It asks nothing of a model but its answers, so it holds for any backbone, and shows causes where attention may not.
"""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from PIL import Image
from torch import Tensor

from foveal.data.dataset import Record
from foveal.data.io.images.decoding import ImageSource
from foveal.data.modalities.images.image_set import ImageSet
from foveal.report.regions import evidence_map
from foveal.text import printable

_CELLS, _SPAN, _SHOWN_SIDE = 9, 2, 600  # Along the side of a square image; and along that of a window.


def evidence(task: Any, source: ImageSource, wanted: str | None) -> Image.Image:
    """`info` has the "result" of `predict`, the "evidence" for each pixel of the input, and the "peak" in the image."""
    name, frame = printable(source) if isinstance(source, str | PathLike) else 0, task.modality.preprocessing
    whole, (height, width) = ImageSet([Record(source)], None, frame), frame.open_with_size(source)[1]
    whole.cache = frame.load(source)[None]
    result, label, words = task.to_explain(lambda top_k: task.answers([name], whole, top_k)[0], wanted)

    def log_odds(pixels: Tensor) -> Tensor:
        copies = ImageSet([Record(source)] * len(pixels), None, frame)
        copies.cache = pixels
        logits = task.finite(torch.cat(list(copies.logits(task.model))))
        rivals = 0 if task.rule.multi_label else logits.index_fill(1, torch.tensor(label), -math.inf).logsumexp(1)
        return logits[:, label] - rivals

    falls = occlusion(whole.cache[0].float(), log_odds)
    y, x = divmod(int(falls.argmax()), frame.width)
    title = printable(Path(name).name) if isinstance(name, str) else "The image"
    shown = frame.enlarged(source, _SHOWN_SIDE)
    figure = evidence_map(shown, falls.numpy(), task.classes[label], f"{title}: {words}")
    figure.info.update(result=result, evidence=falls.numpy(), peak=frame.in_original(y + 0.5, x + 0.5, height, width))
    return figure


def occlusion(pixels: Float[Tensor, "c h w"], log_odds: Any) -> Float[Tensor, "h w"]:
    """For each place, the mean fall in `log_odds` over the windows that hide it, beyond what any blur costs."""
    size = pixels.shape[1:]
    rows, columns = (max(1, min(side // 2, round(_CELLS * side / math.sqrt(math.prod(size))), 40)) for side in size)
    coarse = F.interpolate(pixels[None], (-(-rows // 3), -(-columns // 3)), mode="bilinear", antialias=True)
    blurred = F.interpolate(coarse, size, mode="bilinear")
    places = rows + _SPAN - 1, columns + _SPAN - 1  # Windows reach over the edges, so that every cell has as many.
    windows = F.max_pool2d(torch.eye(math.prod(places)).view(-1, 1, *places), _SPAN, 1)
    hidden = (pixels.lerp(blurred, F.interpolate(part, size, mode="bilinear")) for part in windows.split(16))
    falls = log_odds(pixels[None]) - torch.cat([log_odds(part) for part in hidden])
    cells = F.avg_pool2d(falls.view(1, 1, *places), _SPAN, 1)
    return F.interpolate(cells - cells.median().clamp(min=0), size, mode="bicubic")[0, 0]
