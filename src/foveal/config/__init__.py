"""The settings of a training run, shared by Python, the command line and config files. Loads without torch."""

from foveal.config.checking import checked, from_dict, unknown_name
from foveal.config.learning import LEARNING_RATES, Adapt, Augment, Input, Optim, Policy
from foveal.config.tasks import Cloud, Complete, Detect, Match, Segment, Series, Shards, Tabular, Text
from foveal.config.training import TrainConfig, overlay

__all__ = [
    "LEARNING_RATES",
    "Adapt",
    "Augment",
    "Cloud",
    "Complete",
    "Detect",
    "Input",
    "Match",
    "Optim",
    "Policy",
    "Segment",
    "Series",
    "Shards",
    "Tabular",
    "Text",
    "TrainConfig",
    "checked",
    "from_dict",
    "overlay",
    "unknown_name",
]
