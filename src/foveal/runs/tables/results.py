"""What a table's run leaves: calibrated weights, scores and a report."""

from collections.abc import Mapping
from os import PathLike

from foveal.config import TrainConfig
from foveal.data.point_survey import Measurements
from foveal.data.text import counted, figure
from foveal.models.field import Field
from foveal.report.regression import regression_report
from foveal.runs import files, folder
from foveal.runs.console import clock
from foveal.runs.data import data_name
from foveal.runs.job import Job
from foveal.runs.run import Run, headline_split
from foveal.runs.state import State
from foveal.runs.tables.neighbours import neighbour_errors
from foveal.runs.tables.views import survey_of
from foveal.tasks.regress import Estimator, calibration, score


def conclude(
    job: Job,
    model: Field,
    data: Measurements,
    config: TrainConfig,
    *,
    state: State,
    facts: Mapping[str, str],
    steps_per_epoch: int,
) -> Run:
    """Validation rows are answered from the training rows, and test rows from both. This is their only use."""
    out, progress, validation = job.out, state.progress, data.split("val")
    model.eval().load_own_state(state.best)
    from_training = Estimator(model, data.columns, data.split("train"))
    model.calibration.fill_(calibration(from_training(validation), validation.values))
    folder.write_weights(out, model.own_state())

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
    epochs = progress.step / steps_per_epoch
    length = f"{epochs:,.1f} epochs, {counted(progress.step, 'step')}, in {clock(progress.seconds)}"
    page = regression_report(
        title=f"{data.columns.target.name} in {name}",
        facts={
            **facts,
            "Trained for": length,
            "Deviations scaled by": f"{float(model.calibration):.2f}",
            "Seed": str(config.seed),
        },
        notes=data.notes,
        history=progress.history,
        best_step=progress.best_step,
        scores=scores,
        neighbours=neighbours,
        caution=caution,
        view=survey_of(whole, data.split(split), estimates[split], [data.table.lines[i] for i in data.splits[split]]),
    )
    files.write_bytes(out / folder.REPORT, page.encode(errors="backslashreplace"))
    record = {
        "data": {"name": name, "fingerprint": data.fingerprint("train", "val", "test", features=False)},
        "skipped": int((~data.rows.complete).sum()),
        "scores": scores,
        "neighbours": neighbours,
        "caution": caution,
    }
    folder.finish(out, progress, epochs, **record)
    return Run(out, scores, caution=caution, neighbours=neighbours)
