"""The commands' arguments. `train` takes its flags from the settings' dataclasses."""

import argparse
import inspect
import re
from collections.abc import Iterator, Sequence
from dataclasses import fields, is_dataclass
from importlib.metadata import version
from itertools import pairwise
from typing import Any, Literal, NoReturn, get_args, get_origin, get_type_hints

import yaml

from foveal.config import TrainConfig, unknown_name
from foveal.errors import ConfigError

_SKIP = "Leave out files that cannot be read, and count them."
_PLACEHOLDERS = {"init": "MODEL", "target": "COL", "coords": "COL,...", "features": "COL,...", "unseen": "CLASS,..."}
_PLACEHOLDERS |= {"segment.ignore": "VALUE,...", "text.columns": "COL,...", "series.id": "COL", "series.time": "COL"}
_PLACEHOLDERS |= {"series.group": "COL", "trackers": "NAME,..."}
_IMAGE_SIZE = "A side, or HEIGHTxWIDTH, in place of the trained size. A De-focus model follows its transfer rule."
_EXAMPLE = (
    "A picture of the thing, best with a box round it in pixels, or a folder of crops. Repeat the flag for more. "
    "Those with one label, or with none, are of one kind of thing."
)
_DAY_FIRST = "Whether 01/02/2024 is in February. Default: as the dates show, or else as in training."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}. See `{self.prog} --help`.")


class _Joined(argparse.Action):
    """A list with commas grows when its flag is given again."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest, None), values])))


def parse(argv: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The command's name, and the arguments that were given."""
    parser, commands = _build()
    if not argv:
        parser.print_help()
        parser.exit()
    if not argv[0].startswith("-") and argv[0] not in commands:
        raise ConfigError(unknown_name("command", argv[0], commands))
    if argv[0] not in commands:
        parser.parse_args(argv)  # Prints the help or the version, or fails.
    command = commands[argv[0]]
    # A model's options are its own, so their flags are made as they appear.
    for flag in {word.partition("=")[0] for word in argv if word.startswith("--arch.") and argv[0] == "train"}:
        command.add_argument(flag, type=_value, dest=flag[2:].replace("-", "_"), help=argparse.SUPPRESS)
    words = [_dashed(word) for word in argv[1:]]
    for index, (word, following) in enumerate(pairwise(words)):
        action = command._option_string_actions.get(word)
        if action and action.nargs == "?" and not isinstance(_value(following), bool):
            words[index] += "=true"  # Or the switch would swallow the path after it.
    arguments, unknown = command.parse_known_intermixed_args(words)
    if flags := [word.partition("=")[0] for word in unknown if word.startswith("-")]:
        problem = unknown_name("flag", flags[0], command._option_string_actions, listed=False)
        raise ConfigError(f"{problem} See `{command.prog} --help`.")
    if unknown:
        command.error(f"Too many arguments: {' '.join(unknown)}. Put quotes around a path that has spaces")
    return argv[0], vars(arguments)


def _dashed(word: str) -> str:
    """--image_size means --image-size, since config files spell it that way."""
    flag, equals, value = word.partition("=")
    is_flag = word.startswith("--") and not word.startswith("--arch.") and " " not in flag
    return flag.replace("_", "-") + equals + value if is_flag else word


def _value(text: str) -> Any:
    """A number, true, false, null or a word, as a config file would have it. 96x128 is [96, 128]."""
    if pair := re.fullmatch(r"\[?(\d+) *[x×,] *(\d+)\]?", text):
        return [int(pair[1]), int(pair[2])]
    return yaml.safe_load(text) if re.fullmatch(r"[\w.+-]+", text) and not re.match(r"0\d|\d+-", text) else text


def _switch(text: str) -> bool:
    if not isinstance(value := _value(text), bool):
        raise argparse.ArgumentTypeError("give true or false")
    return value


def _settings(kind: type, prefix: str = "") -> Iterator[tuple[str, Any, str]]:
    """Each setting's dotted name, its type, and its line of the docstring."""
    described = dict(re.findall(r"^    (\w+): (.+)$", inspect.getdoc(kind) or "", re.MULTILINE))
    hints = get_type_hints(kind)
    for field in fields(kind):
        hint = hints[field.name]
        if isinstance(hint, type) and is_dataclass(hint):
            yield from _settings(hint, f"{field.name}.")
        elif get_origin(hint) is not dict:
            shown = isinstance(field.default, int | float | str) and field.default is not False
            yield prefix + field.name, hint, described[field.name] + (f" Default: {field.default}." if shown else "")


def _add_settings(parser: argparse.ArgumentParser) -> None:
    groups: dict[str, Any] = {"": parser}
    for name, hint, text in _settings(TrainConfig):
        section = name.rpartition(".")[0]
        group = groups[section] = groups.get(section) or parser.add_argument_group(section)
        kinds = [hint, *get_args(hint)]
        choices = [str(value) for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
        options: dict[str, Any] = {"type": str if str in kinds else _value, "metavar": "NAME" if str in kinds else "N"}
        if name == "skip_unreadable":
            options = {"action": "store_true"}
        elif bool in kinds:
            options |= {"nargs": "?", "const": True, "metavar": "true|false"}
        elif name in _PLACEHOLDERS:
            options |= {"metavar": _PLACEHOLDERS[name], "action": _Joined if "..." in _PLACEHOLDERS[name] else "store"}
        elif choices:
            options["metavar"] = "|".join(choices)
        group.add_argument(f"--{name.replace('_', '-')}", dest=name, help=text.replace("%", "%%"), **options)
    parser.epilog = (
        "--arch.OPTION VALUE sets an option of the model, such as --arch.stride 2 or --arch.num_prompts 20. With a "
        "backbone, the defaults of optim and augment differ: see docs/methods/prompts.md. For a table, see "
        "docs/jobs/measurements.md."
    )


def _build() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser("foveal", description="Attention that stays cheap. Start with `foveal train photos/`.")
    parser.add_argument("--version", action="version", version=f"foveal {version('foveal')}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, summary: str, *, model: bool = False, json: bool = False) -> Any:
        sub = commands.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        if model:
            sub.add_argument("model", metavar="MODEL", help="A model folder, or its name on the Hugging Face hub.")
            sub.add_argument("--device", metavar="NAME", help="auto, cpu, cuda, cuda:1, mps ...")
            sub.add_argument("--backbone", metavar="NAME", help="An adapter's backbone, if it has moved.")
            sub.add_argument("--text-encoder", metavar="NAME", help="A matcher's text encoder, if it has moved.")
            sub.add_argument("--image-size", metavar="N", type=_value, help=_IMAGE_SIZE)
            sub.add_argument(
                "--context", metavar="FILE", help="Measurements to answer from, in place of the saved ones."
            )
            sub.add_argument("--table.day-first", dest="day_first", type=_switch, metavar="true|false", help=_DAY_FIRST)
            for flag in ("target", "series.id", "series.time", "text.columns"):
                words = "For series or texts: this file's column, if it has another name than in training."
                sub.add_argument(f"--{flag}", dest=flag.replace(".", "_"), metavar="COL", help=words)
        if json:
            sub.add_argument("--json", action="store_true", dest="as_json", help="Print JSON.")
        return sub.add_argument

    add = command("train", "Train a model on images, point clouds, series, texts or a table of measurements.")
    add(
        "data",
        metavar="DATA",
        help="Images by class or with masks, captions or boxes; shards; point clouds; series; texts; or a table.",
    )
    add("--out", metavar="DIR", help="The model folder. Default: runs/ and the data's name.")
    add(
        "--config",
        metavar="FILE",
        help="A YAML file of settings, or a recipe such as bixt_imagenet. Flags override it.",
    )
    add("--resume", action="store_true", help="Go on with the run in --out.")
    add("--overwrite", action="store_true", help="Replace the run in --out.")
    add("--quiet", action="store_true", help="Print the result alone.")
    _add_settings(commands.choices["train"])

    add = command("eval", "Score a model on labelled data.", model=True, json=True)
    add("data", metavar="DATA", help="As for train.")
    add("--split", metavar="train|val|test|all", help="Default: test, or else the data that it was not trained on.")
    add(
        "--unseen",
        metavar="CLASS,...",
        action=_Joined,
        help="For boxes: classes that the model must not have been trained on.",
    )
    add(
        "--detect.draws", dest="draws", metavar="N", type=int, help="Examples to try of each class. Default: the run's."
    )
    add("--detect.absent", dest="absent", metavar="N", type=int, help="Absent classes to ask of an image, likewise.")
    add("--detect.tile", dest="tile", metavar="N", type=int, help="The smallest tile of a large image, likewise.")
    add("--skip-unreadable", action="store_true", help=_SKIP)

    add = command(
        "predict",
        "Label, segment or complete inputs, match images with texts, or estimate each row of a table.",
        model=True,
        json=True,
    )
    add("inputs", metavar="INPUT", nargs="*", help="Files, folders of them, or for a table a query such as x=1.5,y=2.")
    add("--out", metavar="FILE", help="A .csv, .jsonl or .json file for the results, or a folder (masks/, completed/).")
    add("--overwrite", action="store_true", help="Replace the file in --out.")
    add("--top-k", metavar="N", type=int, help="Give this many answers for each. Default: 1 label, or 10 matches.")
    add(
        "--text",
        metavar="TEXT",
        action="append",
        help="A text to label, or to rank for each image. Give it once for each.",
    )
    add("--texts", metavar="FILE", help="The same, from a caption file or one with a text on each line.")
    add("--share", metavar="X", type=float, help="Complete each image from this random share of its pixels.")
    add("--query", metavar="TEXT", action="append", help="A text for which to rank the images.")
    add("--skip-unreadable", action="store_true", help=_SKIP)

    add = command("find", "Find things in images from an example of them. No training is needed.", json=True)
    add("images", metavar="IMAGE", nargs="+", help="Images to search, or folders of them.")
    add("--example", metavar="[LABEL=]FILE[:X1,Y1,X2,Y2]", action="append", required=True, help=_EXAMPLE)
    add("--model", metavar="DIR", help="A detector that `train` made. Default: OWL-ViT's image tower, untrained.")
    add("--threshold", metavar="X", type=float, help="The least score, from 0 to 1. Default: the model's own.")
    add("--draw", metavar="DIR", help="Write each image with its boxes into this folder.")
    add("--out", metavar="FILE", help="Write the results to a .csv, .jsonl, .json or .coco.json file.")
    add("--overwrite", action="store_true", help="Replace the file of --out, and pictures of the same names.")
    add(
        "--tile", metavar="N", type=int, help="The smallest tile of a large image, in pixels; 0 for none. Default: 640."
    )
    add("--backbone", metavar="NAME", help="Another OWL-ViT, or the model's backbone if it has moved.")
    add("--device", metavar="NAME", help="auto, cpu, cuda, cuda:1, mps ...")
    add("--skip-unreadable", action="store_true", help=_SKIP)

    add = command("explain", "Draw what a model looks at in an input, or the path that a query takes.", model=True)
    add(
        "image",
        metavar="INPUT",
        help="An image, a cloud, a file of series or texts, a table, or a query such as x=1.5,y=2.",
    )
    add("--row", metavar="N", type=int, help="Which series, text or row of the file, counted from 1. Default: 1.")
    add("--layer", metavar="N", type=int, help="Counts from 0, and -1 is the last. Default: every layer.")
    add("--out", metavar="DIR", help="Where the pictures go. Default: explain/.")

    add = command("compare", "Put runs side by side: scores over seeds, parameters, MACs and latency.", json=True)
    add("runs", metavar="RUN", nargs="+", help="Model folders, or a folder of them.")

    add = command("import", "Turn a published checkpoint into a model folder.")
    add("checkpoint", metavar="CHECKPOINT", help="A .pth, .pth.tar or .safetensors file in the authors' layout.")
    add("name", metavar="NAME", help="The paper's name for the model, or bixt or defocus_mamba with their flags below.")
    add("--out", metavar="DIR", required=True, help="The model folder.")
    add("--num-heads", metavar="N", type=int, help="BiXT's, which the checkpoint does not show.")
    add("--stride", metavar="N", type=int, help="Likewise, the stride of BiXT's patch tokenizer.")
    add("--group-size", metavar="N", type=int, help="Likewise, De-focus's group_norm_size.")
    add("--rope-scale", metavar="X", type=float, help="Likewise, its rope_scale_factor.")
    add("--delta-scale", metavar="X", type=float, help="Likewise, its delta_scale_factor.")
    add("--tile", metavar="ROWSxCOLUMNS", type=_value, help="In patches, if it reads tile by tile and not row by row.")
    add("--ema", action="store_true", help="Take the averaged weights of a file that has both.")
    add(
        "--image-size",
        metavar="N",
        type=int,
        help="The size that it was trained at. Default: by the name or the file, or 224.",
    )
    add("--classes", metavar="FILE", help="A class name on each line. Default: ImageNet's if 1,000, or else numbers.")
    add("--overwrite", action="store_true", help="Replace the model in --out.")

    add = command("export", "Write a model for ONNX Runtime or torch.export, and check the result.", model=True)
    add("--format", metavar="onnx|pt2", help="Default: by the ending of --out, or onnx.")
    add("--out", metavar="FILE", help="Default: model.onnx or model.pt2, in the model folder.")
    add("--overwrite", action="store_true", help="Replace the file in --out.")
    add("--length", metavar="N", type=int, help="For a model whose tree fixes it: the most elements of an input.")

    add = command("demo", "Train for about a minute, on digits or on your own images.")
    add("data", metavar="DATA", nargs="?", help="Default: scikit-learn's digits.")
    add("--out", metavar="DIR", help="Default: runs/demo.")

    add = command("listops", "Generate the ListOps task, in the files of the Long Range Arena.")
    add("out", metavar="DIR", help="The folder for them.")
    for flag, default in (("train", 96_000), ("val", 2000), ("test", 2000)):
        add(f"--{flag}", metavar="N", type=int, help=f"Expressions in this split. Default: {default}.")
    add("--min-length", metavar="N", type=int, help="Each has more symbols than this. Default: 500.")
    add("--max-length", metavar="N", type=int, help="Each has fewer symbols than this. Default: 2000.")
    add("--seed", metavar="N", type=int, help="Default: 0.")
    add("--overwrite", action="store_true", help="Replace the files in DIR.")

    command("models", "List the models.", json=True)
    command("info", "Show versions, the kernels in use and the device.", json=True)

    add = command("bench", "Time BiXT's op, or Mamba's scan, and a model, beside plain PyTorch.", json=True)
    add("--model", metavar="NAME", help="Default: bixt_ti_l64_p16s4.")
    add("--image-size", metavar="N", type=int, help="Default: 224.")
    add("--batch-size", metavar="N", type=int, help="Default: 1, or 64 on a GPU.")
    add("--device", metavar="NAME", help="cpu or cuda. Default: cpu.")
    return parser, dict(commands.choices)
