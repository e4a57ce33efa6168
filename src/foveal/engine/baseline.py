"""A task's cheap baseline, which is saved in place of the trained model whenever it validates better."""

from pathlib import Path

from foveal.engine.state import State, snapshot
from foveal.storage import folder, publishing
from foveal.tasks.base import Baseline, Scores, Task

_COLLAPSED = 0.75  # Of the baseline's score.


def enter(state: State, task: Task, baseline: Baseline) -> None:
    """The state has the trained model's description already. This keeps the entries in which the baseline's differs."""
    differing = {key: own for key, own in task.describe(baseline.model).items() if own != state.run[key]}
    state.run["baseline"] = {"scores": baseline.scores, "descriptions": differing, "takes_ties": baseline.takes_ties}
    state.baseline = snapshot(baseline.model)


def scores(state: State) -> Scores | None:
    return state.run["baseline"]["scores"] if "baseline" in state.run else None


def wins(state: State, task: Task, trained: Scores, baseline: Scores) -> bool:
    """Scores on data that both were trained on can show only a collapse."""
    ours, theirs = task.rank_against_baseline(trained), task.rank_against_baseline(baseline)
    if task.config.input.train_on_val:
        return ours[0] < theirs[0] - (1 - _COLLAPSED) * abs(theirs[0])
    return theirs[0] >= ours[0] if state.run["baseline"]["takes_ties"] else theirs > ours


def publish(out: Path, state: State, task: Task, trained: Scores) -> None:
    """During training: put the best weights so far, which have these scores, or else the baseline into the folder."""
    beaten = (theirs := scores(state)) is not None and wins(state, task, trained, theirs)
    if theirs is not None:
        described = {key: x if beaten else state.run[key] for key, x in state.run["baseline"]["descriptions"].items()}
        publishing.amend(out, described | {folder.BASELINE_OF: task.config.model if beaten else None})
    publishing.write_weights(out, state.baseline if beaten else state.best)


def caution(task: Task, baseline: Scores, trained: Scores) -> str:
    """What a user is told when the baseline was saved."""
    score, theirs, ours = task.metric.name, task.headline(baseline), task.headline(trained)
    if other := task.deciding:
        score, theirs, ours = other.name, other.show(baseline[other.key]), other.show(trained[other.key])
    found = f"its {score} is {theirs}, and that of the trained model's kept epoch {ours}"
    if theirs == ours:
        found = f"the {score} of both is {ours}, and nothing shows the trained model to be better"
    return (
        f"The saved model is {task.baseline_name}, since training did not improve on it: on validation data {found}. "
        "--adapt.fallback false saves the trained one regardless."
    )
