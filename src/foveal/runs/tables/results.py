"""What a table's run leaves: calibrated weights, scores and a report."""

from collections.abc import Mapping
from os import PathLike

from foveal.config import TrainConfig
from foveal.data.modalities.tables.measurements import Measurements
from foveal.engine.facts import page_facts
from foveal.engine.job import Job
from foveal.engine.run import Run, finish, headline_split
from foveal.engine.state import State
from foveal.models.regressor import SpatialRegressor
from foveal.report.regression import regression_report
from foveal.runs.images.data import data_name
from foveal.runs.tables.neighbours import neighbour_errors
from foveal.runs.tables.views import survey_of
from foveal.storage import publishing
from foveal.tasks.regress import Estimator, calibration, score
from foveal.text import counted, figure


def conclude(
    job: Job,
    model: SpatialRegressor,
    data: Measurements,
    config: TrainConfig,
    *,
    state: State,
    facts: Mapping[str, str],
) -> Run:
    """Validation rows are answered from the training rows, and test rows from both. This is their only use."""
    out, progress, validation = job.out, state.progress, data.split("val")
    model.eval().load_own_state(state.best)
    from_training = Estimator(model, data.columns, data.split("train"))
    model.calibration.fill_(calibration(from_training(validation), validation.values))
    publishing.write_weights(out, model.own_state())

    estimates, whole = {"val": from_training(validation)}, Estimator(model, data.columns, data.split("train", "val"))
    if "test" in data.splits:
        estimates["test"] = whole(data.split("test"))
    scores = {split: score(given, data.split(split).values) for split, given in estimates.items()}
    neighbours, caution = neighbour_errors(data), None
    if neighbours["val"] < scores["val"]["rmse"]:
        caution = (
            f"Tuned nearest neighbours win on validation data: RMSE {figure(neighbours['val'])} against "
            f"{figure(scores['val']['rmse'])}, on {counted(len(validation.values), 'row')}."
        )

    name, split = data_name(job.data) if isinstance(job.data, str | PathLike) else "table", headline_split(scores)
    facts = {**facts, "Deviations scaled by": f"{float(model.calibration):.2f}"}
    header = page_facts(config, name, progress, facts, data.notes)
    header["title"] = f"{data.columns.target.name} in {name}"
    page = regression_report(
        **header,
        scores=scores,
        neighbours=neighbours,
        caution=caution,
        view=survey_of(whole, data.split(split), estimates[split], [data.table.lines[i] for i in data.splits[split]]),
    )
    record = {
        "data": {"name": name, "fingerprint": data.fingerprint("train", "val", "test", features=False)},
        "skipped": int((~data.rows.complete).sum()),
        "scores": scores,
        "neighbours": neighbours,
        "caution": caution,
    }
    return finish(out, progress, page, **record)
