"""One long series takes memory in proportion to itself."""

import numpy as np
import pytest
import torch
from run_folders import history
from tiny_items import SMALL

import foveal
from foveal.data.dataset import Record
from foveal.data.items import Item, ItemMeta
from foveal.data.modalities.items import batches
from foveal.data.modalities.items.item_set import ItemSet
from foveal.data.modalities.series import SeriesCoding
from foveal.models.items.convolutions import MaskedBatchNorm
from foveal.tasks.classify import Classification


class Running(torch.nn.Linear):
    def forward(self, values, mask, times):
        return super().forward(values).cumsum(1)


def test_chosen_time_points_have_the_logits_that_they_have_among_all():
    coding = SeriesCoding(("a",), (0.0,), (1.0,), False, "linear", False, None, False, span=16)
    item = Item("long", np.random.default_rng(0).normal(size=(203, 1)))
    items, model = ItemSet([Record(item)], ItemMeta(["a"]), coding, None, each=True), Running(1, 3)
    places = torch.tensor([0, 15, 16, 100, 202])
    ((_, whole),), ((_, chosen),) = items.element_logits(model), items.element_logits(model, only={0: places})
    assert torch.equal(chosen, whole[places])


@pytest.mark.usefixtures("no_charts")
def test_a_long_series_pads_no_short_one_and_the_loss_is_the_same(tmp_path, monkeypatch):
    random, lengths = np.random.default_rng(0), {"TRAIN": [200, *[8] * 15], "VAL": [8] * 4}
    for split, own in lengths.items():
        lines = (",".join(map(str, random.normal(size=n).round(2))) + ":" + "ab"[at % 2] for at, n in enumerate(own))
        (tmp_path / f"A_{split}.ts").write_text("@classLabel true a b\n@data\n" + "\n".join(lines))
    # Each piece has its own batch statistics, as a micro-batch does.
    monkeypatch.setattr(MaskedBatchNorm, "train", lambda self, mode=True: torch.nn.Module.train(self, False))
    shapes, loss = [], Classification.loss
    monkeypatch.setattr(Classification, "loss", lambda *args: shapes.append(args[2].values.shape[:2]) or loss(*args))
    plain = {"augment.window": 1, "series.shift": 0, "series.gain": 0, "series.warp": 0, "epochs": 2}
    monkeypatch.setattr(batches, "_FREE_ELEMENTS", 0)
    pieces = history(foveal.train(tmp_path, out=tmp_path / "pieces", **SMALL | plain))
    assert set(shapes) == {(1, 200), (15, 8)}
    monkeypatch.setattr(batches, "_FREE_ELEMENTS", 2**20)
    whole = history(foveal.train(tmp_path, out=tmp_path / "whole", **SMALL | plain))
    assert shapes[-1] == (16, 200)
    assert pieces[-1]["train_loss"] == pytest.approx(whole[-1]["train_loss"], rel=1e-4)
