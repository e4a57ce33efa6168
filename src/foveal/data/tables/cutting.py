"""Cut text into rows of cells. Lists of images are cut in the same way."""

import csv
import io
import re
from collections.abc import Iterator

from foveal.errors import DatasetError

DELIMITERS = "\t;,| "


def stated_delimiter(text: str) -> tuple[str, str | None]:
    """The text with Excel's `sep=` line emptied, and the delimiter that this line states."""
    if stated := re.match(r'"?sep=(.)"?[,;\t ]*(?=\n)', text, re.IGNORECASE):
        return text[stated.end() :], stated[1]
    return text, None


def cut(name: str, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The line number and trimmed cells of each row that holds anything. A space stands for any run of blanks."""
    lines: Iterator[str] = io.StringIO(text)
    if delimiter == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := list(map(str.strip, cells))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DatasetError(f"{name}, line {line}: {error}. Look for a quote that is left open.") from error
