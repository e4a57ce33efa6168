"""Workers are spawned on macOS and Windows, so they get their batches by pickle and nothing by inheritance."""

import multiprocessing
import sys
from contextlib import closing
from types import ModuleType

import pytest
import torch
from PIL import Image

from foveal.config import Augment, TrainConfig
from foveal.data.batches import SeededBatches, TrainingBatches
from foveal.data.layouts.labels.folders import read_labelled_images
from foveal.data.layouts.masks import Legend, Pair
from foveal.data.layouts.shards.labels import Labels
from foveal.data.layouts.shards.order import Reader
from foveal.data.layouts.shards.preview import HoldOut
from foveal.data.modalities.images.canvas import Canvas, PuzzleBatches
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.masks import MaskBatches, MaskSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.data.modalities.images.streamed import Source, StreamedBatches

FRAME = Preprocessing(8, 8, "crop", (0.5,), (0.5,))


class Together(SeededBatches):
    """One worker for every kind, since each takes seconds to start."""

    seed = 0

    def __init__(self, kinds):
        self.kinds = kinds

    def make(self, step):
        return [kind[step][:2] for kind in self.kinds]


@pytest.fixture
def spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def kinds(root):
    samples = read_labelled_images(root / "images").splits["train"]
    images = ImageSet(samples, ["a", "b"], FRAME)
    images.keep_uncropped(1e6, lambda _: None)
    legend, config = Legend(("a", "b"), (0, 1), (0, 1), (), False), TrainConfig(batch_size=2, seed=0)
    masks = MaskSet([Pair(sample.path, root / "mask.png") for sample in samples], legend, FRAME)
    source = Source([str(root / "a.tar")], HoldOut(), Labels("classify", "cls"), list("0123"), 8, [])
    pixels = images.pixels(torch.arange(4))
    return [
        TrainingBatches(images, Augment(offset_crop=True), batch_size=2, balance=True, seed=0),
        MaskBatches(masks, config, 4),
        PuzzleBatches(pixels, Canvas(8, 8, 1, 9, 0.1, "kd", False), batch_size=2, seed=0),
        StreamedBatches(source, images, config, stride=4, saved={"places": [[Reader.start_of(0)]]}),
    ]


def test_a_spawned_worker_makes_the_same_batches_and_leaves_the_main_script_alone(tmp_path, monkeypatch, spawning):
    # Not above, since the worker imports this file.
    from conftest import write_stripes
    from tiny_shards import write_shard

    write_stripes(tmp_path / "images", {"a": 2, "b": 2})
    write_shard(tmp_path / "a.tar", range(8))
    Image.new("L", (16, 16), 1).save(tmp_path / "mask.png")
    (tmp_path / "script.py").write_text("raise SystemExit('run again')", encoding="utf-8")
    script = ModuleType("__main__")
    script.__file__ = str(tmp_path / "script.py")
    monkeypatch.setitem(sys.modules, "__main__", script)
    with closing(Together(kinds(tmp_path)).starting_at(0, workers=1)) as batches:
        torch.testing.assert_close(next(batches), Together(kinds(tmp_path))[0])
    assert sys.modules["__main__"] is script
