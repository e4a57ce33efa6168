"""Which images and captions `eval` scores."""

from collections import defaultdict
from itertools import chain

from foveal.data.labelled import Sample
from foveal.data.layouts.captions.read import read_captions
from foveal.data.layouts.shards import is_shards
from foveal.data.layouts.shards.streams import Fetcher
from foveal.engine.evaluation import Evaluation
from foveal.runs.images.evaluation import select
from foveal.runs.matching.train import by_image, images_of
from foveal.runs.streaming.evaluation import select_shards


def select_pairs(data: str, fetcher: Fetcher, evaluation: Evaluation) -> dict[Sample, list[str]]:
    """Each image with its captions. Copies are one image."""
    if is_shards(data):
        captions = by_image(select_shards(data, None, fetcher, evaluation).samples)
        return {Sample(path, ""): own for path, own in captions.items()}
    pairs = read_captions(data)
    chosen = select(images_of(pairs), evaluation)
    captions, samples = by_image(pairs.splits.get(evaluation.split) or chain(*pairs.splits.values())), {}
    merged: dict[str, list[str]] = defaultdict(list)
    for digest, sample in sorted((chosen.facts[sample.path].digest, sample) for sample in chosen.samples):
        samples[digest] = sample
        merged[digest] += captions[sample.path]
    return {samples[digest]: own for digest, own in merged.items()}
