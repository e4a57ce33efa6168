"""Captions are split by image, so that no picture is both trained on and scored."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
from conftest import TINY
from PIL import Image
from run_folders import digest_of, read
from tiny_items import write_table

import foveal
from foveal.errors import ConfigError, DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def split(tmp_path_factory, encoder):
    def split(*, fraction=0.25, seed=0, order=0, **pictures):
        """Trains on numbered pictures with two captions each. A negative number is a slightly brighter copy."""
        root, numbers, rows = tmp_path_factory.mktemp("captions"), {}, []
        names = iter(random.Random(order).sample(range(1000), 100))
        for name, own in pictures.items():
            for number in own:
                pixels = np.random.default_rng(abs(number)).integers(0, 250, (16, 16), np.uint8) + (number < 0)
                Image.fromarray(pixels).save(path := root / f"{next(names)}.png")
                numbers[digest_of(path)] = number
                rows += [(path.name, f"{number} {word}", name) for word in ("red", "blue")]
        random.Random(order).shuffle(rows)
        data = write_table(root / "captions.csv", [("image", "caption", "split"), *rows])
        options = {"text_encoder": encoder, "match.dim": 8, "epochs": 1, "seed": seed, "input.val_fraction": fraction}
        run = foveal.train(data, out=root / "run", **TINY | options)
        record = read(run, "splits.json")
        train, val = ({numbers[digest] for digest in record[name]} for name in ("train", "val"))
        weights = (run.folder / "model.safetensors").read_bytes()
        return SimpleNamespace(train=train, val=val, scores=run.scores, weights=weights)

    return split


def test_holding_out_and_training_depend_on_content_and_seed_alone(split):
    found = split(train=range(20))
    assert (len(found.train), len(found.val), found.scores["val"]["texts"]) == (15, 5, 10)
    assert split(train=range(20), order=1) == found
    assert split(train=range(20), seed=1).val != found.val


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_each_side_has_two_images(split, fraction):
    found = split(train=range(4), fraction=fraction)
    assert len(found.train) == len(found.val) == 2


def test_near_copies_stay_together(split):
    val = split(train=[*range(1, 9), *range(-8, 0)]).val
    assert len(val) == 4
    assert val == {-number for number in val}


def test_copies_are_one_image_and_leave_training(split, capsys):
    found = split(train=[1, 1, 2, 3, 4], val=[3, 5], test=[4, 6])
    assert (found.train, found.val, found.scores["test"]["count"]) == ({1, 2}, {3, 5}, 2)
    said = capsys.readouterr().err
    assert said.count("Dropped from training 1 image") == 2
    assert "Merged 3 files" in said
    assert found.weights == split(train=[1, 2], val=[3, 5]).weights


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"test": [1, 2]}, DatasetError, "no training images"),
        ({"train": [1, 2, 3, 3]}, DatasetError, "3 distinct pictures"),
        ({"train": [1, 2], "val": [1, 2]}, DatasetError, "0 distinct images"),
        ({"train": range(4), "fraction": 1}, ConfigError, "val.fraction"),
    ],
)
def test_data_that_cannot_be_split(split, arguments, error, message):
    with pytest.raises(error, match=message):
        split(**arguments)
