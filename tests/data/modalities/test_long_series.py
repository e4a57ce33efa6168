"""What is asked of one long series takes memory for the answer alone."""

import numpy as np
import torch

from foveal.data.dataset import Record
from foveal.data.items import Item, ItemMeta
from foveal.data.modalities.items.item_set import ItemSet
from foveal.data.modalities.series import SeriesCoding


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
