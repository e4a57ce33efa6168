"""A later run decodes and encodes nothing again, gives the same weights, and never gets a changed file's old pixels."""

import os
import shutil
import stat
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from tiny_jobs import job

import foveal
from foveal.data import cache
from foveal.data.dataset import Record
from foveal.data.io.encodings import Conventions, following
from foveal.data.layouts.clouds import read_clouds
from foveal.data.modalities.frozen import FrozenEncoder
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**40))
    return tmp_path / "cache"


@cache.opened()
def loaded(path, side=8):
    images = ImageSet([Record(path)], None, Preprocessing(side, side, "pad", (0.5,), (0.5,)))
    images.keep_in_memory(lambda _: None)
    return images.cache


def grey(path, level):
    Image.new("L", (8, 8), level).save(path)
    return path


@pytest.mark.parametrize(
    ("name", "more", "kinds"),
    [
        ("classify", {"augment.offset_crop": True, "input.fit": "crop"}, {"statistics", "pixels"}),
        ("probe", {}, {"statistics", "pixels", "features"}),
        ("segment_probe", {}, {"statistics", "pixels", "features"}),
        ("match", {}, {"statistics", "pixels", "features"}),
        ("detect", {}, {"statistics", "features"}),
    ],
)
def test_a_second_run_computes_nothing_again_and_gives_the_same_weights(name, more, kinds, home, tmp_path, monkeypatch):
    options, missed, read = job(name, tmp_path / "data") | {"epochs": 1} | more, [], cache.Cache.read
    cold = foveal.train(out=tmp_path / "cold", **options)
    assert {path.name for path in home.glob("*/*")} == kinds
    monkeypatch.setattr(cache.Cache, "read", lambda *given: read(*given) or missed.append(given))
    warm = foveal.train(out=tmp_path / "warm", **options)
    assert (missed, warm.scores) == ([], cold.scores)
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("cold", "warm")}) == 1


def test_an_edit_that_keeps_the_size_and_the_times_is_seen(tmp_path):
    before = grey(path := tmp_path / "a.bmp", 10).stat()
    assert loaded(path).max() == 10
    os.utime(grey(path, 20), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (path.stat().st_size, loaded(path).max()) == (before.st_size, 20)
    assert loaded(path, side=4).shape[-1] == 4


def test_a_cloud_is_cached_with_its_labels_but_not_for_a_prediction(tmp_path, home):
    np.savetxt(path := tmp_path / "a.xyz", np.random.default_rng(0).normal(size=(500, 3)))
    for labels in ([1, 2] * 250, [1, 2] * 250, [2, 1] * 250):
        np.savetxt(path.with_suffix(".seg"), labels, fmt="%d")
        (wanted,) = read_clouds(path).records
        with cache.opened():
            (found,) = read_clouds(path).records
        assert np.array_equal(found.input.values, wanted.input.values)
        assert found.target.tolist() == [label - 1 for label in labels]
    read_clouds(path, mesh_points=7)
    assert len(list(home.rglob("*.safetensors"))) == 2


def test_a_cached_cloud_is_read_again_in_another_encoding(tmp_path, home):
    (path := tmp_path / "a.xyz").write_bytes(b"# \xe9\n" + b"1.5 2 3\n4 5 6.5\n" * 2000)
    with cache.opened():
        read_clouds(path)
        with following(Conventions("utf-8")), pytest.raises(DatasetError, match="not text in utf-8"):
            read_clouds(path)


def test_a_file_that_changes_while_it_is_decoded_is_not_cached(tmp_path, home):
    path = grey(tmp_path / "a.bmp", 10)
    cache.Cache(2**30).of_files("pixels", [path], None, lambda: [np.array(Image.open(grey(path, 20)))])
    assert not home.exists()


@cache.opened()
def test_features_follow_hooks_and_weights():
    layer, batch = torch.nn.Linear(3, 2).requires_grad_(False), torch.ones(4, 3)
    for change in (
        lambda: None,
        lambda: layer.weight.data.add_(1),
        lambda: layer.register_forward_hook(lambda *x: -x[2]),
    ):
        change()
        assert torch.equal(FrozenEncoder(layer, layer, torch.zeros(1, 3))(batch), layer(batch))


@posix
def test_only_the_user_can_read_it(tmp_path, home):
    mask = os.umask(0)
    try:
        loaded(grey(tmp_path / "a.bmp", 10))
    finally:
        os.umask(mask)
    assert {stat.S_IMODE(path.stat().st_mode) for path in home.rglob("*")} == {0o600, 0o700}


@posix
def test_a_folder_that_is_open_to_others_is_not_used(home):
    (own := cache.Cache(2**30)).write("pixels", "a" * 32, [np.zeros(1)])
    own.folder.chmod(0o755)
    assert own.read("pixels", "a" * 32) is None
    with pytest.warns(UserWarning, match="chmod 700"):
        own.write("pixels", "b" * 32, [np.zeros(1)])
    assert len(list(home.rglob("*.safetensors"))) == 1


def test_a_limit_of_zero_turns_it_off(tmp_path, home, monkeypatch, recwarn):
    monkeypatch.setenv("FOVEAL_CACHE_GB", "0")
    assert loaded(grey(tmp_path / "a.bmp", 10)).max() == 10
    assert (home.exists(), recwarn.list) == (False, [])
