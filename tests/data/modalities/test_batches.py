import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import write_stripes
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms import v2

from foveal.config import Augment
from foveal.data.batches import TrainingBatches
from foveal.data.layouts.labels.folders import read_labelled_images
from foveal.data.modalities.images.augment import augment, stretched
from foveal.data.modalities.images.image_set import ImageSet
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import DatasetError
from foveal.parallel.rows import MicroBatches


def grey(fit="pad", height=16, width=16):
    return Preprocessing(height, width, fit, (0.5,), (0.25,))


def batches(root, counts, settings=None, **options):
    samples = read_labelled_images(write_stripes(root, counts)).splits["train"]
    options = {"batch_size": 10, "balance": False, "seed": 0, **options}
    return TrainingBatches(ImageSet(samples, list(counts), grey()), settings or Augment(), **options)


@pytest.mark.parametrize(("fit", "kept"), [("pad", True), ("stretch", True), ("crop", False)])
def test_only_a_crop_loses_a_mark_in_the_corner(fit, kept):
    pixels = np.zeros((40, 160), np.uint8)
    pixels[:8, -8:] = 255
    assert (grey(fit, 32, 32).load(pixels).max() > 200) == kept


@pytest.mark.parametrize(
    ("settings", "stride", "side"),
    [({"window": 0.67}, 2, 10), ({"window": 0.67}, 8, 16), ({"offset_crop": True}, 1, 16)],
)
def test_windows_are_whole_tokens_cut_from_random_places(tmp_path, settings, stride, side):
    source = batches(tmp_path, {"a": 2, "b": 2}, Augment(shrink=0, jitter=0, **settings), stride=stride)
    first = torch.zeros(40, dtype=torch.long)
    whole = (source.images.uncropped if "offset_crop" in settings else source.images.pixels)(first[:1])[0][0]
    places = whole.unfold(0, side, 1).unfold(1, side, 1).flatten(0, 1)
    matches = (source.augmented(first) == places).all(3).all(2)
    assert matches.any(1).all()
    assert matches.any(0).sum() >= min(len(places), 6)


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
    source = batches(tmp_path, {"a": 20, "b": 13})
    first, second = (torch.cat([source.indices(step) for step in steps]).tolist() for steps in (range(4), range(4, 8)))
    assert set(first) == set(second) == set(range(33))
    assert first != second


def test_ten_to_one_is_drawn_evenly(tmp_path):
    source = batches(tmp_path, {"a": 100, "b": 10}, balance=True)
    assert Counter(torch.cat([source[step].targets for step in range(11)]).tolist()) == {0: 55, 1: 55}


def test_a_batch_depends_on_its_step_alone(tmp_path):
    everything = Augment(flip=True, crop=True, three_augment=True, mixup=0.8, cutmix=1.0)
    source, before = batches(tmp_path, {"a": 20, "b": 13}, everything), torch.get_rng_state()
    expected = list(islice(source.starting_at(0, workers=0), 7))
    assert torch.equal(torch.get_rng_state(), before)
    assert_close(list(islice(source.starting_at(3, workers=2), 4)), expected[3:], rtol=0, atol=1e-5)
    assert_close(expected[0].targets.sum(1), torch.ones(10))


def test_a_file_that_vanishes_is_named_without_a_workers_traceback(tmp_path):
    source = batches(tmp_path, {"a": 5, "b": 5})
    (tmp_path / "a" / "0-1.png").unlink()
    with pytest.raises(DatasetError, match=r"^Cannot read .*0-1\.png"):
        next(source.starting_at(0, workers=1))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(("setting", "share"), [({"rand_augment": 9}, 0.7), ({"erase": 0.25}, 0.25)])
def test_timms_changes_reach_their_share_and_leave_the_global_generators(setting, share, channels):
    pixels, before = torch.randint(40, 200, (200, channels, 16, 16)).float(), (random.getstate(), np.random.get_state())
    changed = augment(pixels, Augment(shrink=0, jitter=0, **setting))
    assert (changed - pixels).abs().amax((1, 2, 3)).gt(0.5).float().mean() == pytest.approx(share, abs=0.1)
    np.testing.assert_equal((random.getstate(), np.random.get_state()), before)


def test_defocuss_batches_repeat_images_and_are_the_same_in_any_number_of_processes(tmp_path):
    settings = Augment(crop=True, rand_augment=9, erase=0.5, repeat=3, mixup=0.8, mix_share=0.5)
    source = batches(tmp_path, {"a": 20, "b": 13}, settings, batch_size=9)
    indices, whole = source.indices(0), [source[step] for step in range(6)]
    assert list(Counter(indices.tolist()).values()) == [3, 3, 3]
    assert (indices != indices.roll(1)).all()
    assert {batch.targets.ndim for batch in whole} == {1, 2}
    source.micro_batches = MicroBatches(rank=1, size=2, parts=2)
    for step, batch in enumerate(whole):
        assert_close(tuple(source[step]), tuple(x[source.micro_batches.rows(9)] for x in batch))
