"""`foveal find`: its examples, and its files of results."""

from __future__ import annotations

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import foveal
from foveal.cli import values
from foveal.cli.destinations import (
    LISTINGS,
    Names,
    check_file,
    check_folder,
    require_new,
    write_listing,
    write_picture,
)
from foveal.cli.inference import is_model, listing
from foveal.cli.output import print_json, to_stderr, to_stdout
from foveal.errors import ConfigError
from foveal.storage import provenance
from foveal.tasks.detect import results
from foveal.tasks.output import Result, picture_file
from foveal.text import counted, printable, stem_of

if TYPE_CHECKING:
    from foveal.tasks.detect.examples import Example


def example_from(text: str, *, negative: bool = False) -> Example:
    """[LABEL=]FILE[:X1,Y1,X2,Y2]. A file whose own name has = or : is taken as it is."""
    flag = "--not" if negative else "--example"

    def exists(path: str) -> bool:
        return os.path.lexists(os.path.expanduser(path))

    rest, box = text, None
    start, colon, end = text.rpartition(":")
    if colon and not exists(text) and (exists(start) or not re.search(r"[/\\]|\.[A-Za-z]", end)):
        rest, numbers = start, re.split(r"[,;\s]+", end.strip(" []()"))
        if len(numbers) != 4 or not all(re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)", number) for number in numbers):
            raise ConfigError(f"{flag} {text} needs four numbers after its colon: FILE:X1,Y1,X2,Y2, in pixels.")
        box = [float(number) for number in numbers]
    label, equals, path = rest.partition("=")
    try:
        if equals and label.strip() and not exists(rest):
            return foveal.Example(values.path(path), box, label=printable(label.strip()), negative=negative)
        return foveal.Example(values.path(rest), box, negative=negative)
    except ArgumentTypeError:
        raise ConfigError(f"{flag} {text} names no file. Give [LABEL=]FILE[:X1,Y1,X2,Y2].") from None


def find(
    images: list[str],
    example: list[str],
    as_json: bool = False,
    out: str | None = None,
    draw: str | None = None,
    overwrite: bool = False,
    **options: Any,
) -> None:
    if model := next(filter(is_model, images), None):
        raise ConfigError(f"{model} is a model, and find takes the images first. Give it as --model {model}.")
    if out is not None:
        check_file(out, LISTINGS, images)
        require_new(out, overwrite=overwrite)
    examples = [example_from(x) for x in example] + [example_from(x, negative=True) for x in options.pop("not", ())]
    names = None if draw is None else _picture_names(Path(draw), images, examples, overwrite)
    from foveal.tasks.detect.find import finds

    done: list[Result] = []
    try:
        for found in finds(examples, images, **options):
            done.append(results.as_record(found))
            print_json(done[-1]) if as_json else to_stdout(results.as_text(done[-1]))
            if names:
                folder, stem = stem_of(found.input)
                (path,) = names.take([stem, f"{folder}-{stem}"], "-found.jpg")
                write_picture(path, picture_file(found.draw(), "JPEG", subsampling=0))
    finally:  # An unreadable image, or Ctrl-C, does not cost the results so far.
        if done and out is not None:
            write_listing(Path(out), listing(results.as_predictions(done, found.category_ids), done, out))
        if done:
            saved = [f" Wrote {out}."] * (out is not None) + [f" The pictures are in {draw}."] * (draw is not None)
            holding = sum(x["count"] > 0 for x in done)
            saved += [" A lower --threshold finds more."] * ("threshold" not in options)
            to_stderr(
                f"Found {sum(x['count'] for x in done):,} in {holding:,} of "
                f"{counted(len(done), 'image')}.{''.join(saved)}"
            )


def _picture_names(folder: Path, images: Sequence[str], examples: Sequence[Example], overwrite: bool) -> Names:
    check_folder(folder, "--draw")
    real = folder.resolve()
    if any(real.is_relative_to(os.path.realpath(source)) for source in images):
        raise ConfigError(
            f"--draw {folder} lies among the images to search, where a later search would find it. Choose another."
        )
    read = {Path(os.path.realpath(source)) for source in (*images, *(str(example.image) for example in examples))}

    def keep(path: Path) -> bool:
        return not overwrite or not provenance.is_replaceable(path) or not read.isdisjoint((real, path.resolve()))

    return Names(folder, keep=keep)
