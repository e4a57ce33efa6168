"""The answers of `foveal predict` that are labels and numbers: each as a line, and all as CSV."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from foveal.cli.opening import item_sources, reads_items, table_queries
from foveal.cli.output import csv_file, tabbed
from foveal.errors import ConfigError

Result = Mapping[str, Any]


class Answers(NamedTuple):
    results: Iterable[Result]  # As they come, and as JSON has them.
    line: Callable[[Result], str]  # Safe to print.
    csv: Callable[[Sequence[Result]], bytes]
    noun: str = "prediction"


def of(predictor: Any, inputs: Sequence[str], **options: Any) -> Answers:
    answer: Any = {"classify": _labels, "match": _matches, "segment": _series, "regress": _estimates}[predictor.task]
    return answer(predictor, inputs, **options)


def _labels(
    predictor: Any, inputs: Sequence[str], top_k: int = 1, skip_unreadable: bool = False, text: Sequence[str] = ()
) -> Answers:
    sources = item_sources(predictor, inputs, text) if reads_items(predictor) else inputs
    return _ranked(predictor._task.predict(sources, top_k=top_k, skip_unreadable=skip_unreadable))


def _matches(
    predictor: Any,
    inputs: Sequence[str],
    top_k: int = 10,
    skip_unreadable: bool = False,
    text: Sequence[str] = (),
    texts: str | None = None,
    query: Sequence[str] = (),
) -> Answers:
    from foveal.data.layouts.captions import has_captions, read_captions, read_texts

    if query and (text or texts):
        raise ConfigError("--query ranks the images, and --text or --texts ranks texts. Give one or the other.")
    if texts and has_captions(texts):
        text = [*text, *(sample.label for samples in read_captions(texts).splits.values() for sample in samples)]
    elif texts:
        text = [*text, *read_texts(texts)]
    task, options = predictor._task, {"top_k": top_k, "skip_unreadable": skip_unreadable}
    return _ranked(task.search(query, inputs, **options) if query else task.predict(inputs, texts=text, **options))


def _ranked(results: Iterable[Result]) -> Answers:
    def line(result: Result) -> str:
        guesses = result.get("top", [result])
        return tabbed(result["input"], *(cell for x in guesses for cell in (x["label"], f"{x['score']:.3f}")))

    def row(result: Result) -> dict[str, Any]:
        others = enumerate(result.get("top", [])[1:], 2)
        cells = {key: result[key] for key in ("input", "label", "score")}
        cells |= {f"{key}_{rank}": guess[key] for rank, guess in others for key in ("label", "score")}
        return cells | ({"rank": result["rank"]} if "rank" in result else {})

    return Answers(results, line, lambda done: csv_file([row(done[0]), *(row(x).values() for x in done)]))


def _series(predictor: Any, inputs: Sequence[str]) -> Answers:
    """With a label for each time point."""

    def plain(result: Result) -> Result:
        times = result["times"].tolist() if "times" in result else range(len(result["mask"]))
        # A float's repr is exact, and a date has ISO's form.
        shown = [x.isoformat() if isinstance(x, datetime) else int(x) if x % 1 == 0 else x for x in times]
        return {**result, "mask": [predictor.classes[index] for index in result["mask"].tolist()], "times": shown}

    def lines(result: Result) -> str:
        """One for each stretch of one label, with its first and last times."""
        runs = (list(run) for _, run in groupby(zip(result["times"], result["mask"], strict=True), lambda x: x[1]))
        return "\n".join(tabbed(result["input"], run[0][0], *run[-1]) for run in runs)

    def csv(done: Sequence[Result]) -> bytes:
        rows = ((x["input"], *pair) for x in done for pair in zip(x["times"], x["mask"], strict=True))
        return csv_file([("input", "time", "label"), *rows])

    return Answers(map(plain, predictor._task.predict(inputs)), lines, csv, "series")


def _estimates(predictor: Any, inputs: Sequence[str], **options: Any) -> Answers:
    answered = predictor._task.by_table(table_queries(inputs), **options)
    results = (result for _, own in answered for result in own)
    return Answers(results, lambda x: tabbed(x["input"], *_mean_and_std(x)), lambda _: _table_csv(answered))


def _mean_and_std(result: Result) -> list[str]:
    """The mean has as many places as the deviation's six digits reach."""
    if result["mean"] is None:
        return ["", ""]
    std = float(f"{result['std']:.6g}")
    places = 5 - int(f"{std:e}".partition("e")[2] or 0)
    return [f"{round(result['mean'], places):.15g}", f"{std:.15g}"]


def _table_csv(answered: Sequence[tuple[Any, Sequence[Result]]]) -> bytes:
    """The query table as it came, in its own dialect, with two more columns."""
    first, names = answered[0][0], ("mean", "std")
    while any(map(first.has, names)):
        names = f"predicted_{names[0]}", f"predicted_{names[1]}"
    rows = [[*first.header, *names]]
    for table, results in answered:
        if (table.header, table.decimal_comma) != (first.header, first.decimal_comma):
            raise ConfigError(f"{table.name} is laid out unlike {first.name}. Give each its own --out, or use .jsonl.")
        for row, result in zip(table.rows, results, strict=True):
            rows.append([*row, *(x.replace(".", ",") if table.decimal_comma else x for x in _mean_and_std(result))])
    return csv_file(rows, first.delimiter.replace(" ", "\t"))
