import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import TINY, write_stripes
from interruptions import at_step, first_batches
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import v2

import foveal
from foveal.config import Augment
from foveal.data.modalities.images.augment import augment, stretched
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import DatasetError

pytestmark = pytest.mark.usefixtures("no_charts")


STILL = {"augment.shrink": 0, "augment.jitter": 0}


def with_splits(root, counts):
    write_stripes(root / "val", dict.fromkeys(counts, 1), seed=1)
    return write_stripes(root / "train", counts).parent


def batches(number, data, **options):
    settings = {"batch_size": 10, "input.balance": False, "epochs": 9, "quiet": True}
    return first_batches(number, data, **TINY | settings | options)


def names(*found):
    return [image.numpy().tobytes() for batch in found for image in batch.inputs]


def grey(fit="pad", height=16, width=16):
    return Preprocessing(height, width, fit, (0.5,), (0.25,))


@pytest.mark.parametrize(("fit", "kept"), [("pad", True), ("stretch", True), ("crop", False)])
def test_only_a_crop_loses_a_mark_in_the_corner(fit, kept):
    pixels = np.zeros((40, 160), np.uint8)
    pixels[:8, -8:] = 255
    assert (grey(fit, 32, 32).load(pixels).max() > 200) == kept


@pytest.mark.parametrize(
    ("options", "side", "places"),
    [
        ({"augment.window": 0.67, "arch.stride": 2}, 10, 6),
        ({"augment.window": 0.67, "arch.stride": 8}, 16, 1),
        ({"augment.offset_crop": True, "input.fit": "crop"}, 16, 6),
    ],
)
def test_windows_are_whole_tokens_cut_from_random_places(tmp_path, options, side, places):
    ramp = (np.arange(16)[:, None] * 9 + np.arange(16) * 5).astype(np.uint8)
    for name, pixels in {"train/a": ramp, "train/b": 255 - ramp, "val/a": ramp + 9}.items():
        (tmp_path / name).mkdir(parents=True)
        for index in range(40):
            Image.fromarray(pixels).save(tmp_path / name / f"{index}.png")
    (batch,) = batches(1, tmp_path, batch_size=80, **STILL | options)
    windows = batch.inputs[batch.targets == 0, 0]
    assert windows.shape[1:] == (side, side)
    assert len(windows.unique(dim=0)) >= places
    slopes = windows - windows.mean((1, 2), keepdim=True)  # Every part of a ramp has the same.
    assert_close(slopes, slopes[:1].expand_as(slopes), rtol=0, atol=0.15)


def test_padding_keeps_the_shape():
    pixels = grey().load(Image.new("RGB", (64, 16), "white"))[0]
    assert pixels[:, 0].tolist() == [128] * 6 + [255] * 4 + [128] * 6
    assert_close(grey().normalise(pixels[None, None])[0, 0, 7], torch.full((16,), 2.0))


def test_default_augmentation_keeps_the_corners_and_their_sides():
    pixels = torch.full((200, 1, 40, 40), 50.0)
    pixels[..., :4, :4], pixels[..., -4:, -4:] = 250, 250
    changed = augment(pixels, Augment())
    assert len(changed.flatten(1).unique(dim=0)) == 200
    for corner in (changed[..., :12, :12], changed[..., -12:, -12:]):
        assert (corner.amax((1, 2, 3)) > 2 * changed[:, 0, 20, 20]).all()
    assert torch.equal(augment(pixels, Augment(shrink=0, jitter=0)), pixels)


def test_stretching_is_torchs_affine_resampling():
    size = 9, 14
    images, scale, shift = torch.rand(4, 3, 11, 7), 2 * torch.randn(4, 2), torch.randn(4, 2) / 2
    grid = F.affine_grid(torch.cat([scale.diag_embed(), shift[..., None]], 2), [4, 3, *size], align_corners=False)
    assert_close(stretched(images, scale, shift, size), F.grid_sample(images, grid, align_corners=False))


@pytest.mark.parametrize("channels", [1, 3])
def test_jitter_is_saturation_then_contrast_then_brightness(channels):
    pixels = 255 * torch.rand(6, channels, 5, 4)
    with torch.random.fork_rng():
        brightness, contrast, saturation = 1 + 0.5 * (2 * torch.rand(3, 6, 1, 1, 1) - 1)
    grey = v2.functional.rgb_to_grayscale(pixels)
    wanted = grey.mean((2, 3), keepdim=True).lerp(grey.lerp(pixels, saturation), contrast) * brightness
    assert_close(augment(pixels, Augment(shrink=0)), wanted.clamp(0, 255), rtol=0, atol=0.02)


def test_an_epoch_shows_every_image_in_a_new_order(tmp_path):
    found = batches(8, with_splits(tmp_path, {"a": 20, "b": 13}), **STILL)
    first, second = names(*found[:4]), names(*found[4:])
    assert len(set(first)) == len(set(second)) == len({*first, *second}) == 33
    assert first != second


def test_ten_to_one_is_drawn_evenly(tmp_path):
    found = batches(11, with_splits(tmp_path, {"a": 100, "b": 10}), **{"input.balance": True})
    assert Counter(torch.cat([batch.targets for batch in found]).tolist()) == {0: 55, 1: 55}


def test_a_batch_does_not_depend_on_the_workers(tmp_path):
    everything = {"flip": True, "crop": True, "three_augment": True, "mixup": 0.8, "cutmix": 1.0}
    data = with_splits(tmp_path, {"a": 20, "b": 13})
    alone, shared = (batches(7, data, augment=everything, **{"input.workers": n}) for n in (0, 2))
    assert_close(shared, alone, rtol=0, atol=1e-5)
    assert_close(alone[0].targets.sum(1), torch.ones(10))


def test_a_file_that_vanishes_is_named_without_a_workers_traceback(tmp_path):
    data, options = with_splits(tmp_path / "data", {"a": 5, "b": 5}), {"input.workers": 1, "input.cache_gb": 0}
    with (
        at_step(1, lambda _: (data / "train/a/0-1.png").unlink()),
        pytest.raises(DatasetError, match=r"^Cannot read .*0-1\.png"),
    ):
        foveal.train(data, out=tmp_path / "run", epochs=9, quiet=True, **TINY | options)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("setting", "share"), [({"rand_augment": 9}, 0.7), ({"erase": 0.25}, 0.25)])
def test_timms_changes_reach_their_share_and_leave_the_global_generators(setting, share, channels):
    pixels, before = torch.randint(40, 200, (200, channels, 16, 16)).float(), (random.getstate(), np.random.get_state())
    changed = augment(pixels, Augment(shrink=0, jitter=0, **setting))
    assert (changed - pixels).abs().amax((1, 2, 3)).gt(0.5).float().mean() == pytest.approx(share, abs=0.1)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)


def test_defocuss_batches_repeat_images_apart_and_only_some_are_mixed(tmp_path):
    options = STILL | {"augment.repeat": 3, "augment.mixup": 0.8, "augment.mix_share": 0.5}
    found = batches(6, with_splits(tmp_path, {"a": 20, "b": 13}), batch_size=9, **options)
    assert {batch.targets.ndim for batch in found} == {1, 2}
    plain = names(next(batch for batch in found if batch.targets.ndim == 1))
    assert list(Counter(plain).values()) == [3, 3, 3]
    assert all(plain[row] != plain[row - 1] for row in range(9))
