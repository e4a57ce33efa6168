"""What a completion run leaves: its scores and its report."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from foveal.console import Console
from foveal.data.modalities.images.canvas import FEWEST, Canvas
from foveal.data.modalities.images.preprocess import to_image
from foveal.engine.facts import page_facts
from foveal.engine.job import Job
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.report.completion import completion_report, context_picture, std_picture
from foveal.runs.completing.data import CompletionData, load_pixels
from foveal.runs.completing.start import Start
from foveal.runs.images.data import data_name
from foveal.storage import files, folder
from foveal.tasks.complete import complete, score, scoring_batches

_SHOWN = 8


def scores_of(model: nn.Module, canvas: Canvas, seen: Tensor, unseen: Tensor, console: Console) -> dict[str, Any]:
    with console.counting("Scoring", sum(scoring_batches(len(x)) for x in (seen, unseen) if len(x))) as advance:
        apart = score(model, canvas, unseen, advance)["log_likelihood"] if len(unseen) else None
        return {**score(model, canvas, seen, advance), "unseen_count": len(unseen), "unseen_log_likelihood": apart}


def conclude(
    job: Job,
    first: Start,
    data: CompletionData,
    validation: Tensor,
    *,
    state: State,
    facts: Mapping[str, str],
) -> Run:
    """Score the model as it was saved. This is the only use of the test split and the unseen classes."""
    (config, model, canvas), out, progress, console = first, job.out, state.progress, job.console
    model.eval().load_own_state(files.read_tensors(out / folder.WEIGHTS))
    held = {"val": validation}
    if "test" in data.seen.splits:
        held["test"] = load_pixels(data.seen.splits["test"], canvas, "test", console)
    shown, unseen = headline_split(held), load_pixels(data.unseen, canvas, "unseen", console)
    scores = {s: scores_of(model, canvas, x, unseen if s == shown else unseen[:0], console) for s, x in held.items()}
    own, flat, caution = scores["val"]["log_likelihood"], scores["val"]["baseline_log_likelihood"], None
    if own <= flat:
        caution = (
            f"The mean and deviation of the given pixels do as well on validation data: {flat:.2f} against {own:.2f}. "
            "Train for longer."
        )

    name = data_name(job.data)
    parts = {"Test images" if shown == "test" else "Validation images": held[shown], "Unseen classes": unseen}
    page = completion_report(
        **page_facts(config, name, progress, facts, data.seen.notes),
        scores=scores,
        caution=caution,
        galleries={title: _sheet(model, canvas, images[:_SHOWN]) for title, images in parts.items() if len(images)},
    )
    source = {"name": name, "fingerprint": data.fingerprint("train", "val", "test")}
    return finish(out, progress, page, data=source, skipped=data.whole.skipped, scores=scores, caution=caution)


def _sheet(model: nn.Module, canvas: Canvas, images: Tensor) -> dict[str, list[Image.Image]]:
    rows, generator = defaultdict(list), torch.Generator().manual_seed(0)
    for image in images:
        order, whole = torch.randperm(canvas.area, generator=generator), to_image(image)
        rows["Image"].append(whole)
        for count in sorted({max(FEWEST, canvas.pixels // 5), canvas.pixels}):
            mean, std = complete(model, canvas, image, order[:count])
            known = (order.argsort() < count).view(canvas.height, canvas.width)
            rows[f"{count:,} pixels given"].append(context_picture(whole, known.numpy()))
            rows[f"Completed from {count:,}"].append(to_image(mean))
        rows["Its deviation"].append(std_picture(std.mean(0).numpy()))
    return rows
