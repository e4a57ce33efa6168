"""A run's cheap baseline, which is saved in place of the trained model whenever it validates better."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from foveal.config import TrainConfig
from foveal.engine.state import State, snapshot
from foveal.models.base import Model
from foveal.storage import publishing
from foveal.tasks.task import Task

REPLACES = "baseline_of"  # In the config.json of a saved baseline: the model that it beat.
_COLLAPSED = 0.75  # Of the baseline's score.


class Baseline(NamedTuple):
    model: Model
    scores: Mapping[str, float]  # As the task's `validate` gives them.
    descriptions: Mapping[str, Any]  # Its entries of config.json. The run's state has the trained model's.
    takes_ties: bool = False  # Otherwise the loss decides between equal scores.

    def enter(self, state: State) -> None:
        state.run["baseline"] = {
            "scores": self.scores,
            "descriptions": self.descriptions,
            "takes_ties": self.takes_ties,
        }
        state.baseline = snapshot(self.model)


def wins(state: State, task: Task, config: TrainConfig, scores: Mapping[str, float]) -> bool:
    """Over a trained model with these scores. Scores on data that both were trained on can show only a collapse."""
    if "baseline" not in state.run:
        return False
    theirs, ours = task.rank(state.run["baseline"]["scores"]), task.rank(scores)
    if config.input.train_on_val:
        return ours[0] < _COLLAPSED * theirs[0]
    return theirs[0] >= ours[0] if state.run["baseline"]["takes_ties"] else theirs > ours


def publish(out: Path, state: State, weights: Mapping[str, Tensor], *, baseline: bool) -> None:
    """Put the baseline into the model folder, or else the trained model with these weights."""
    if entered := state.run.get("baseline"):
        described = {key: own if baseline else state.run[key] for key, own in entered["descriptions"].items()}
        publishing.amend(out, described | {REPLACES: state.run["settings"]["model"] if baseline else None})
    publishing.write_weights(out, state.baseline if baseline else weights)


def caution(name: str, score: str, theirs: str, ours: str) -> str:
    """What a user is told when the baseline was saved. `theirs` and `ours` are the two values of `score`."""
    found = f"its {score} is {theirs}, and the best trained model's {ours}"
    if theirs == ours:
        found = f"the {score} of both is {ours}, and nothing shows the trained model to be better"
    return (
        f"The saved model is {name}, since training did not improve on it: on validation data {found}. "
        "--adapt.fallback false saves the trained one regardless."
    )
