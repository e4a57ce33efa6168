import hashlib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.datasets import load_digits

from foveal.data.labelled import LabelledImages, Sample
from foveal.data.layouts.labels.folders import read_labelled_images
from foveal.data.modalities.images.duplicates import find_copies
from foveal.data.modalities.images.survey import ImageFacts, Survey, survey
from foveal.data.splits import make_splits
from foveal.errors import DatasetError


def photo(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((96, 64), Image.Resampling.BICUBIC)


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def facts_of(array):
    thumbnail = Image.fromarray(array.astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR)
    return ImageFacts(*array.shape, True, hashlib.sha256(array.tobytes()).hexdigest()[:16], thumbnail.tobytes())


def surveyed(root="data", **splits):
    """A survey of (label, picture number) pairs, with no files."""
    samples, facts = {split: [] for split in splits}, {}
    for split, pairs in splits.items():
        for index, (label, number) in enumerate(pairs):
            path = Path(root, split, f"{index}.png")
            samples[split].append(Sample(path, label))
            facts[path] = facts_of(np.random.default_rng(number).integers(0, 256, (8, 8)))
    return Survey(LabelledImages(Path(root), "", samples, []), facts, {})


def distinct(**counts):
    return [(label, n) for n, label in enumerate(Counter(counts).elements())]


def test_facts_depend_on_the_picture_alone(tmp_path):
    grey = Image.fromarray(np.arange(6, dtype=np.uint8).reshape(2, 3))
    same = [save(tmp_path / "a/1.png", grey), save(tmp_path / "b/2.bmp", grey.convert("RGB"))]
    large = save(tmp_path / "b/3.jpg", photo(0).resize((1501, 1001)))
    calls = []
    facts = survey(read_labelled_images(tmp_path), advance=lambda: calls.append(1)).facts
    digest = hashlib.sha256(b"2 3 L \0\1\2\3\4\5").hexdigest()[:16]
    assert [facts[path][:4] for path in same] == [(2, 3, True, digest)] * 2
    assert facts[large][:3] == (1001, 1501, False)
    assert len(calls) == 3


def test_every_unreadable_file_is_named_or_counted(tmp_path):
    good = save(tmp_path / "a/good.png", photo(0))
    for number in range(30):
        (tmp_path / f"a/bad{number}.png").write_bytes(good.read_bytes()[: 50 * number])
    data = read_labelled_images(tmp_path)
    with pytest.raises(DatasetError, match="--skip-unreadable") as error:
        survey(data)
    assert all(f"bad{number}.png: " in str(error.value) for number in range(30))
    found = survey(data, skip_unreadable=True)
    assert found.data.splits == {"train": [Sample(good, "a")]}
    assert len(found.unreadable) == 30
    assert "Skipped 30 unreadable images" in found.data.notes[-1]


def test_mixed_bit_depths_are_noted(tmp_path):
    for top in (4000, 60000):
        save(tmp_path / f"a/{top}.png", Image.fromarray(np.array([[1, top]], np.uint16)))
    assert "1 12-bit, 1 16-bit" in survey(read_labelled_images(tmp_path)).data.notes[-1]


def test_resized_and_re_encoded_copies_stay_on_one_side(tmp_path):
    for number in range(12):
        label, image = "ab"[number % 2], photo(number)
        save(tmp_path / label / f"{number}.png", image)
        save(tmp_path / label / f"{number}.jpg", image, quality=70)
        save(tmp_path / ("b" if number == 0 else label) / f"{number}.bmp", image.resize((48, 32)))
    found = survey(read_labelled_images(tmp_path))
    for seed in range(5):
        data = make_splits(found, val_fraction=0.4, seed=seed)
        train, val = ({sample.path.stem for sample in data.splits[split]} for split in ("train", "val"))
        assert val
        assert not train & val
    assert "Kept 24 duplicates" in " ".join(data.notes)
    assert "1 training image under another label" in " ".join(data.notes)


def test_digits_and_faint_textures_are_not_copies():
    rng = np.random.default_rng(0)
    textures = [np.linspace(100, 140, 64) + rng.normal(0, 6, (64, 64)) for _ in range(10)]
    for arrays in (load_digits().images * 15, textures):
        assert len(set(find_copies(map(facts_of, arrays)).group.values())) == len(arrays)


def test_frames_from_a_fixed_camera_are_not_one_group():
    rng = np.random.default_rng(0)
    scene = np.asarray(photo(0).convert("L")).clip(20, 230)
    copies = find_copies(facts_of(scene + rng.normal(0, 2, scene.shape)) for _ in range(100))
    assert (len(set(copies.group.values())), copies.lookalikes) == (100, 100)


def test_each_class_gives_its_share():
    data = make_splits(surveyed(train=distinct(a=200, b=20, c=2, d=1)))
    assert Counter(sample.label for sample in data.splits["val"]) == {"a": 20, "b": 4, "c": 1}
    assert data.notes[-1].endswith("not validated: d.")


def test_only_contents_labels_and_seed_decide():
    def held(found, seed=0):
        return [found.facts[sample.path].digest for sample in make_splits(found, seed=seed).splits["val"]]

    pairs = distinct(a=30, b=30)
    expected = held(surveyed(train=pairs))
    assert held(surveyed("elsewhere", train=pairs[::-1], test=pairs[:9])) == expected
    assert held(surveyed(train=pairs), seed=1) != expected


def test_the_datas_own_splits_are_kept_and_their_flaws_noted():
    found = surveyed(train=distinct(a=2, b=2), val=[("a", 7)], test=[("a", 0), ("b", 2), ("c", 9)])
    data = make_splits(found)
    assert data.splits == found.data.splits
    for words in ["val split has no images of: b", "count as mistakes: c", "test split has 2 duplicates of train"]:
        assert words in " ".join(data.notes)


@pytest.mark.parametrize(
    ("splits", "cause"),
    [
        ({"test": distinct(a=2, b=2)}, "no training images"),
        ({"train": distinct(a=5), "test": distinct(b=1)}, "only one class"),
        ({"train": [("a", 0), ("a", 0), ("b", 1)]}, "No validation images"),
    ],
)
def test_data_that_cannot_be_split(splits, cause):
    with pytest.raises(DatasetError, match=cause):
        make_splits(surveyed(**splits))


@settings(derandomize=True, database=None, max_examples=50, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 15))), st.floats(0.01, 0.99), st.integers())
def test_a_split_loses_no_sample_or_class_and_parts_no_copies(pairs, fraction, seed):
    found = surveyed(train=[*pairs, ("a", 100), ("a", 101), ("b", 102)])
    train, val = make_splits(found, val_fraction=fraction, seed=seed).splits.values()
    assert sorted(train + val) == sorted(found.data.splits["train"])
    assert sorted({sample.label for sample in train}) == found.data.classes
    assert "a" in {sample.label for sample in val}
    assert not {found.facts[s.path].digest for s in train} & {found.facts[s.path].digest for s in val}


def test_labels_that_look_like_slips_get_a_note():
    labels = ["rolled in", "Rolled_in", "NA", "none"]
    notes = make_splits(surveyed(train=[(labels[number % 4], number) for number in range(20)])).notes
    assert [note.partition(": ")[2] for note in notes if note.startswith("These")] == ["Rolled_in / rolled in.", "NA."]
