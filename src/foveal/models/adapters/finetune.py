"""Full fine-tuning: every weight trains and is saved."""

from foveal.models.adapters.base import Adapter


class FineTuning(Adapter):
    trains_backbone, lr, sgd_lr = True, 2e-5, 1e-3
    baseline = "finetune"  # Its probe shares weights that go on to change, and so has to save them all too.
