"""Choose the columns of texts, labels and splits."""

from collections.abc import Sequence
from dataclasses import dataclass

from foveal.data.io.tables.grid import filled
from foveal.data.io.tables.header import Names, has_column, key, listed
from foveal.errors import ConfigError, DatasetError
from foveal.text import format_names

# Without case, spaces or underscores. "text" and "label" win over the others.
_TEXTS = (
    *("text", "texts", "sentence", "review", "reviewtext", "content", "document", "body", "article", "abstract"),
    *("message", "comment", "commenttext", "tweet", "sequence"),
)
_PAIRS = (
    *(("text1", "text2"), ("texta", "textb"), ("sentence1", "sentence2"), ("sentencea", "sentenceb")),
    *(("question1", "question2"), ("question", "sentence"), ("premise", "hypothesis")),
)
_LABELS = ("label", "labels", "goldlabel", "class", "classname", "category", "target", "sentiment", "topic")


@dataclass(frozen=True)
class Wanted:
    """Names of columns. None leaves one to be guessed."""

    target: str | None = None
    columns: Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.columns is None:
            return
        if not 1 <= len(self.columns) <= 2 or not all(isinstance(name, str) and name for name in self.columns):
            raise ConfigError(f"--text.columns takes one name, or two for pairs of texts, not {self.columns!r}.")
        if len(set(self.names)) < len(self.columns) + (self.target is not None):
            raise ConfigError(
                f"--text.columns and --target name a column twice: {format_names(self.names)}. Change one."
            )

    @property
    def names(self) -> list[str]:
        return [*(self.columns or ()), *([] if self.target is None else [self.target])]

    @property
    def likely(self) -> list[str]:
        """The names to look for in a header."""
        usual = [*_TEXTS, *(name for pair in _PAIRS for name in pair), "source"]
        return [*(self.columns or usual), *(_LABELS if self.target is None else [self.target])]


def likely_texts(header: Sequence[str], *, listops: bool = False) -> list[list[str]]:
    """Each column, or pair of columns, with a usual name. Outside ListOps, "Source" says where a row is from."""
    names = {key(cell): cell for cell in header}
    if listops and "source" in names:
        return [[names["source"]]]
    pairs = [[names[first], names[second]] for first, second in _PAIRS if first in names and second in names]
    singles = [names["text"]] if "text" in names else [cell for cell in header if key(cell) in _TEXTS]
    return pairs + [[cell] for cell in singles if not any(cell in pair for pair in pairs)]


def likely_labels(header: Sequence[str]) -> list[str]:
    return [cell for cell in header if key(cell) == "label"] or [cell for cell in header if key(cell) in _LABELS]


def text_columns(name: str, header: Sequence[str], wanted: Wanted, *, listops: bool) -> list[int]:
    if wanted.columns:
        return [Names(name, header).one(column, "--text.columns") for column in wanted.columns]
    others = [cell for cell in filled(header) if wanted.target is None or key(cell) != key(wanted.target)]
    found = likely_texts(others, listops=listops)
    if len(found) != 1:
        raise _unclear(name, header, "text", [" with ".join(names) for names in found], "--text.columns")
    return [Names(name, header).one(column) for column in found[0]]


def label_column(name: str, header: Sequence[str], wanted: Wanted, texts: list[int], *, needed: bool) -> int | None:
    if wanted.target is not None:
        present = needed or has_column(header, wanted.target)
        return Names(name, header).one(wanted.target, "--target") if present else None
    found = likely_labels([cell for column, cell in enumerate(header) if column not in texts])
    if len(found) == 1:
        return Names(name, header).one(found[0])
    if needed:
        raise _unclear(name, header, "label", found, "--target")
    return None


def _unclear(name: str, header: Sequence[str], what: str, found: list[str], flag: str) -> DatasetError:
    problem = (
        f"more than one column that may hold the {what} ({format_names(found)})" if found else f"no usual {what} column"
    )
    cure = "" if found else ", or add a header if those are data"
    return DatasetError(f"{name} has {problem}. Its columns are {listed(header)}. Name one with {flag}{cure}.")
