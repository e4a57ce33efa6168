"""What a matching run leaves: its scores and its report."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from foveal.config import TrainConfig
from foveal.data.modalities.images.image_set import ImageSet
from foveal.engine.facts import page_facts
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.models.matcher import Matcher
from foveal.report.matching import Example, matching_report
from foveal.runs.images.data import RunData
from foveal.storage import files, folder
from foveal.tasks.match import Captions, embed, score

_EXAMPLES, _SHOWN = 6, 5


def conclude(
    out: Path,
    model: Matcher,
    data: RunData,
    held: Mapping[str, tuple[ImageSet, Callable[[], Iterable[Tensor]], Captions]],
    config: TrainConfig,
    *,
    state: State,
    facts: Mapping[str, str],
) -> Run:
    """Score the model as it was saved. This is the test split's only use."""
    model.eval().load_own_state(files.read_tensors(out / folder.WEIGHTS))
    embedded = {split: embed(model, inputs(), captions) for split, (_, inputs, captions) in held.items()}
    scores = {split: score(*embedded[split], held[split][2].pairs) for split in held}
    shown, progress = headline_split(scores), state.progress
    (images, texts), (image_set, _, captions) = embedded[shown], held[shown]

    def picture(index: int) -> object:
        return image_set.preprocessing.enlarged(image_set.samples[index].path, 160)

    page = matching_report(
        **page_facts(config, data.name, progress, facts, data.images.notes),
        scores=scores,
        by_text=_examples(texts, images, captions.pairs.flip(1), captions.texts.__getitem__, picture),
        by_image=_examples(images, texts, captions.pairs, picture, captions.texts.__getitem__),
    )
    source = {"name": data.name, "fingerprint": data.fingerprint("train", "val", "test")}
    return finish(out, progress, page, data=source, skipped=len(data.found.unreadable), scores=scores)


def _examples(
    queries: Tensor, candidates: Tensor, pairs: Tensor, asked: Callable[[int], object], answer: Callable[[int], object]
) -> list[Example]:
    """Spread evenly over the split, and not chosen by how they went."""
    examples = []
    for query in torch.linspace(0, len(queries) - 1, min(_EXAMPLES, len(queries))).round().long().tolist():
        order = (candidates @ queries[query]).argsort(descending=True, stable=True).tolist()
        own = set(pairs[pairs[:, 0] == query, 1].tolist())
        place = next(place for place, index in enumerate(order) if index in own)
        top = [(answer(index), index in own) for index in order[:_SHOWN]]
        examples.append(Example(asked(query), top, place + 1, answer(order[place])))
    return examples
