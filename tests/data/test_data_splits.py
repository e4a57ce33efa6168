"""Which images a run holds out for validation, and what it says of the data."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest
from conftest import TINY
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from run_folders import digest_of, read
from sklearn.datasets import load_digits

import foveal
from foveal.errors import DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")
BRIEF = TINY | {"model": "bixt", "epochs": 1, "batch_size": 64, "image_size": 8}


class Split(NamedTuple):
    train: list[str]  # Digests.
    val: list[str]
    run: object


def split(data, **options):
    run = foveal.train(data, out=data.with_name("run"), overwrite=True, **BRIEF | options)
    record = read(run, "splits.json")
    return Split(record["train"], record["val"], run)


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image.astype(np.uint8))).save(path, **options)
    return path


def numbered(root, **splits):
    """Writes (label, picture number) pairs as split and class folders."""
    for name, pairs in splits.items():
        for index, (label, number) in enumerate(pairs):
            save(root / name / label / f"{index}.png", np.random.default_rng(number).integers(0, 256, (8, 8)))
    return root


def distinct(**counts):
    return [(label, n) for n, label in enumerate(Counter(counts).elements())]


def two_classes(root, arrays):
    for index, array in enumerate(arrays):
        save(root / "ab"[index % 2] / f"{index}.png", array)
    return root


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def test_a_digest_depends_on_the_picture_alone(data):
    grey = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    numbered(data, train=distinct(a=2, b=2))
    same = save(data / "val/a/1.png", grey), save(data / "val/b/2.bmp", grey.convert("RGB"))
    assert split(data).val == [digest_of(same[0])] * 2


def test_every_unreadable_file_is_named_or_counted(data, capsys):
    good = save(data / "a/good.png", photo(0))
    two_classes(data, map(photo, range(1, 5)))
    for number in range(30):
        (data / f"a/bad{number}.png").write_bytes(good.read_bytes()[: 50 * number])
    with pytest.raises(DatasetError, match="--skip-unreadable") as error:
        split(data)
    assert all(f"bad{number}.png: " in str(error.value) for number in range(30))
    train, val, run = split(data, skip_unreadable=True)
    assert (len(train + val), read(run, "scores.json")["skipped"]) == (5, 30)
    assert "Skipped 30 unreadable images" in capsys.readouterr().err


def test_mixed_bit_depths_are_noted(data, capsys):
    two_classes(data, map(photo, range(4)))
    for top in (4000, 60000):
        save(data / f"a/{top}.png", Image.fromarray(np.array([[1, top]], np.uint16)))
    split(data)
    assert "2 of 6 images have more than 8 bits" in capsys.readouterr().err


def test_resized_and_re_encoded_copies_stay_on_one_side(data, capsys):
    for number in range(12):
        label, image = "ab"[number % 2], photo(number)
        save(data / label / f"{number}.png", image)
        save(data / label / f"{number}.jpg", image, quality=70)
        save(data / ("b" if number == 0 else label) / f"{number}.bmp", image.resize((48, 32)))
    stems = {digest_of(path): path.stem for path in data.glob("*/*")}
    for seed in range(5):
        train, val, _ = split(data, seed=seed, input={"val_fraction": 0.4})
        assert val
        assert not set(map(stems.get, train)) & set(map(stems.get, val))
    said = capsys.readouterr().err
    assert "Kept 24 duplicates" in said
    assert "1 training image under another label" in said


def test_digits_and_faint_textures_are_not_copies(tmp_path, capsys):
    rng = np.random.default_rng(0)
    textures = [np.linspace(100, 140, 64) + rng.normal(0, 6, (64, 64)) for _ in range(10)]
    for name, arrays in (("digits", load_digits().images * 15), ("textures", textures)):
        split(two_classes(tmp_path / name, arrays), batch_size=512)
        said = capsys.readouterr().err
        assert "Held out" in said
        assert "duplicate" not in said


def test_frames_from_a_fixed_camera_are_not_one_group(data, capsys):
    rng, scene = np.random.default_rng(0), np.asarray(photo(0).convert("L")).clip(20, 230)
    assert len(split(two_classes(data, (scene + rng.normal(0, 2, scene.shape) for _ in range(100)))).val) == 10
    said = capsys.readouterr().err
    assert "100 images look much alike" in said
    assert "duplicate" not in said


def test_each_class_gives_its_fraction(data, capsys):
    scores = split(numbered(data, train=distinct(a=200, b=20, c=2, d=1))).run.scores["val"]
    assert {row["label"]: row["count"] for row in scores["classes"]} == {"a": 20, "b": 4, "c": 1, "d": 0}
    assert "not validated: d." in capsys.readouterr().err


def test_only_contents_labels_and_seed_decide(data, tmp_path):
    pairs = distinct(a=30, b=30)
    expected = split(numbered(data, train=pairs)).val
    assert split(numbered(tmp_path / "elsewhere", train=pairs[::-1], test=pairs[:9])).val == expected
    assert split(data, seed=1).val != expected


def test_the_datas_own_splits_are_kept_and_their_flaws_noted(data, capsys):
    numbered(data, train=distinct(a=2, b=2), val=[("a", 7)], test=[("a", 0), ("b", 2), ("c", 9)])
    train, val, run = split(data)
    assert (sorted(train), val) == tuple(sorted(map(digest_of, data.glob(f"{x}/*/*"))) for x in ("train", "val"))
    assert run.scores["test"]["count"] == 3
    said = capsys.readouterr().err
    for words in ["val split has no images of: b", "count as mistakes: c", "test split has 2 duplicates of train"]:
        assert words in said


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ({"test": distinct(a=2, b=2), "val": distinct(a=1)}, "no training images"),
        ({"train": distinct(a=5), "test": distinct(b=1)}, "only one class"),
        ({"train": [("a", 0), ("a", 0), ("b", 1)]}, "No validation images"),
    ],
)
def test_data_that_cannot_be_split(data, splits, cause):
    with pytest.raises(DatasetError, match=cause):
        split(numbered(data, **splits))


@settings(derandomize=True, database=None, max_examples=12, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 15))), st.floats(0.01, 0.99), st.integers(0, 2**31))
def test_a_split_loses_no_image_or_class_and_parts_no_copies(tmp_path_factory, pairs, fraction, seed):
    pairs = [*pairs, ("a", 100), ("a", 101), ("b", 102)]
    data = numbered(tmp_path_factory.mktemp("split") / "data", train=pairs)
    train, val, run = split(data, seed=seed, input={"val_fraction": fraction})
    assert sorted(train + val) == sorted(map(digest_of, data.glob("*/*/*")))
    assert read(run, "config.json")["classes"] == sorted(dict(pairs))
    assert run.scores["val"]["classes"][0]["count"]
    assert not set(train) & set(val)


def test_labels_that_look_like_slips_get_a_note(data, capsys):
    labels = ["rolled in", "Rolled_in", "NA", "none"]
    split(numbered(data, train=[(labels[number % 4], number) for number in range(20)]))
    notes = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Note: These")]
    assert [note.rpartition(": ")[2] for note in notes] == ["Rolled_in / rolled in.", "NA."]
