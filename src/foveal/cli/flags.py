"""The commands, with their arguments and their help."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from foveal.cli import values
from foveal.config.task_flags import TASK_FLAGS
from foveal.errors import ConfigError

Add = Callable[..., object]

# An argument's placeholder says how it is read.
_PATHS = "FILE", "DIR", "PATH", "DATA", "MODEL", "INPUT", "CHECKPOINT", "BACKBONE", "ENCODER", "SHARDS"
_TYPES: dict[str, Any] = {"N": values.whole, "X": values.real, "SIZE": values.value, "TEXT": str}
_TYPES |= dict.fromkeys(_PATHS, values.path)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = message.replace("the following arguments are required:", f"`{self.prog}` also needs")
        message = message.replace("expected one argument", "give it a value")
        message = message.replace("ignored explicit argument", "it takes no value; got")
        raise ConfigError(f"{message.removeprefix('argument ')}. See `{self.prog} --help`.")

    def add(self, name: str, placeholder: str | None, text: str, **options: Any) -> None:
        """With no placeholder, it is a switch."""
        reading: dict[str, Any]
        if placeholder is None:
            reading = {"action": "store_true"}
        elif placeholder == "true|false":
            reading = {"type": values.switch, "nargs": "?", "const": True}
        elif placeholder.endswith(",..."):
            reading = {"action": _Joined}
        elif options.get("nargs") in ("*", "+"):
            reading = {"action": _Expanded}
        else:
            reading = {"type": _TYPES.get(placeholder, values.name)}
        if placeholder is not None:
            reading["metavar"] = placeholder
        self.add_argument(name, help=text.replace("%", "%%"), **reading | options)


class _Joined(argparse.Action):
    """A list with commas grows when its flag is given again. An empty one clears a config file's."""

    def __call__(self, parser: Any, namespace: Any, given: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, ",".join(filter(None, [getattr(namespace, self.dest, None), given])))


class _Expanded(argparse.Action):
    """A pattern stands for several paths."""

    def __call__(self, parser: Any, namespace: Any, given: Any, option_string: str | None = None) -> None:
        try:
            setattr(namespace, self.dest, [path for word in given for path in values.paths(word)])
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def overview() -> str:
    """The help of `foveal` itself."""
    parser = argparse.ArgumentParser(
        "foveal",
        description="Attention that stays cheap. Start with `foveal demo` or `foveal train photos/`.",
        epilog="`foveal COMMAND --help` lists a command's flags.",
    )
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, (_, summary, _) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser.format_help()


def build(name: str) -> _Parser:
    """One command's parser. It gives only the arguments that were typed."""
    usage, summary, fill = COMMANDS[name]
    command = _Parser(
        f"foveal {name}",
        usage=" ".join(filter(None, ["%(prog)s", usage, "[FLAGS]"])),
        description=summary,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    fill(command.add)
    for commands, flag, placeholder, text in TASK_FLAGS:
        if name in commands.split():
            command.add(flag, placeholder, text, **{"action": "append"} if placeholder == "TEXT" else {})
    return command


def _json(add: Add) -> None:
    add("--json", None, "Print JSON.", dest="as_json")


def _skip(add: Add) -> None:
    add("--skip-unreadable", None, "Skip and count the files that cannot be read.")


def _device(add: Add) -> None:
    add("--device", "NAME", "cpu, cuda, cuda:1, mps ... Default: CUDA if there is one, or else the CPU.")


def _precision(add: Add) -> None:
    add(
        "--precision",
        "NAME",
        "fp32, bf16, int16 or int8. Default: auto, the fastest that agreed with fp32 in training.",
    )


def _model(add: Add) -> None:
    add("model", "MODEL", "A model folder, or its name on the Hugging Face hub.")


def _loading(add: Add) -> None:
    add("--image-size", "SIZE", "A side, or HEIGHTxWIDTH. Default: the size that it was trained at.")
    add("--backbone", "BACKBONE", "The model's backbone, if it has moved.")
    add("--text-encoder", "ENCODER", "The model's text encoder, if it has moved.")


def _train(add: Add) -> None:
    from foveal.config.parser import setting_flags  # Only this command waits for jsonargparse.

    add("data", "DATA", "Images by class, or with masks, captions or boxes; shards; clouds; series; texts; a table.")
    add("--out", "DIR", "The model folder. Default: runs/ and the data's name.")
    add("--config", "FILE", "A YAML or JSON file of settings, or a recipe such as bixt_imagenet. Flags override it.")
    add("--resume", None, "Resume the run in --out.")
    add("--overwrite", None, "Replace the run in --out.")
    add("--quiet", None, "Print only the result.")
    for flag in setting_flags():
        if flag.dest == "arch":  # This one is for the help. The real flags are made as they appear.
            add("--arch.OPTION", flag.metavar, flag.help, dest="arch.OPTION")
        else:  # A number stays text here, and is then read and checked as a config file's is.
            as_text = {"type": values.name} if flag.metavar in ("N", "X") else {}
            add(flag.option_strings[0], flag.metavar, flag.help, dest=flag.dest, **as_text)


def _eval(add: Add) -> None:
    _model(add)
    add("data", "DATA", "Labelled data, as for train.")
    add("--split", "train|val|test|all", "Default: test, or else the data that it was not trained on.")
    _json(add)
    _skip(add)
    _precision(add)
    _device(add)
    _loading(add)


def _predict(add: Add) -> None:
    _model(add)
    add("inputs", "INPUT", "Files, folders, patterns such as new/*.jpg, or for a table a query: x=1.5,y=2.", nargs="*")
    add(
        "--out",
        "PATH",
        "A .csv, .jsonl or .json file; for boxes also .coco.json; for a table .parquet, or .tif with --grid. "
        "Masks and images go in a "
        "folder: masks/ or completed/.",
    )
    add("--overwrite", None, "Replace earlier results in --out. No other file is ever replaced.")
    _json(add)
    _skip(add)
    _precision(add)
    _device(add)
    _loading(add)


def _find(add: Add) -> None:
    add("images", "IMAGE", "Images to search, folders of them, or patterns such as new/*.jpg.", nargs="+")
    example = (
        "An image of the object, best with a box around it in pixels, or a folder of crops. Give the flag once for "
        "each. Those with one label, or with none, are one class."
    )
    add("--example", "[LABEL=]FILE[:X1,Y1,X2,Y2]", example, action="append", required=True)
    unwanted = (
        "Likewise of something that is not wanted: as any label, or as the one given. Give the flag once for each."
    )
    add("--not", "[LABEL=]FILE[:X1,Y1,X2,Y2]", unwanted, action="append")
    add("--model", "MODEL", "A trained detector. Default: OWL-ViT and SigLIP, with no training.")
    add("--threshold", "X", "The minimum score, from 0 to 1. Default: the model's own.")
    add("--draw", "DIR", "Write each image with its boxes into this folder.")
    add("--out", "FILE", "Write the results to a .csv, .jsonl, .json or .coco.json file.")
    add("--overwrite", None, "Replace earlier results in --out and --draw. No other file is ever replaced.")
    _json(add)
    _skip(add)
    add("--tile", "N", "The smallest tile of a large image, in pixels; 0 for none. Default: 640, or the run's.")
    add("--backbone", "BACKBONE", "An OWL-ViT alone, or OWL+SIGLIP; or the model's backbone if it has moved.")
    _precision(add)
    _device(add)


def _explain(add: Add) -> None:
    _model(add)
    source = "An image, a cloud, a file of series or texts, a table, or a query: x=1.5,y=2."
    add("inputs", "INPUT", source, nargs="*")
    add("--out", "DIR", "The folder for the pictures. Default: explain/.")
    add("--overwrite", None, "Replace earlier pictures of the same names, in place of numbering the new ones.")
    _device(add)
    _loading(add)


def _compare(add: Add) -> None:
    add("runs", "RUN", "Model folders, a folder of them, or patterns such as runs/seed*.", nargs="+")
    _json(add)


def _import(add: Add) -> None:
    add("checkpoint", "CHECKPOINT", "A .pth, .pth.tar or .safetensors file in the authors' layout.")
    add("name", "NAME", "The paper's name for the model, or bixt or defocus_mamba with the flags below.")
    add("--out", "DIR", "The model folder.", required=True)
    add("--overwrite", None, "Replace the model in --out.")
    add("--classes", "FILE", "A class name on each line. Default: ImageNet's if there are 1,000, or else numbers.")
    add("--image-size", "N", "The size that it was trained at. Default: by the name or the file, or 224.")
    add("--ema", None, "Take the EMA weights of a checkpoint that has both.")
    add("--num-heads", "N", "For BiXT: its number of attention heads, which the checkpoint does not show.")
    add("--stride", "N", "For BiXT: the stride of its patch tokenizer.")
    add("--group-size", "N", "For De-focus: its group_norm_size.")
    add("--rope-scale", "X", "For De-focus: its rope_scale_factor.")
    add("--delta-scale", "X", "For De-focus: its delta_scale_factor.")
    add("--tile", "SIZE", "For De-focus: ROWSxCOLUMNS of patches, if it reads tile by tile.")


def _export(add: Add) -> None:
    _model(add)
    add("--format", "onnx|pt2|folder", "A folder is for publishing. Default: by the extension of --out, or onnx.")
    add("--out", "PATH", "A file, or a folder. Default: model.onnx or model.pt2, in the model folder.")
    add("--overwrite", None, "Replace an earlier export in --out.")
    add("--include-rows", None, "For a table: let the export hold the training rows, without asking.")
    add("--length", "N", "For a tree whose data did not fix it: the maximum input length.")
    add("--device", "cpu", "Export runs on the CPU, and its file on any device.")
    _loading(add)


def _demo(add: Add) -> None:
    add("data", "DATA", "Images in a folder for each class. Default: scikit-learn's digits.", nargs="?")
    add("--out", "DIR", "The model folder. Default: runs/demo.")


def _listops(add: Add) -> None:
    add("out", "DIR", "The folder for the files.")
    for flag, default in (("train", 96_000), ("val", 2000), ("test", 2000)):
        add(f"--{flag}", "N", f"Expressions in this split. Default: {default}.")
    add("--min-length", "N", "Each has more symbols than this. Default: 500.")
    add("--max-length", "N", "Each has fewer symbols than this. Default: 2000.")
    add("--seed", "N", "Default: 0.")
    add("--overwrite", None, "Replace the files that this command wrote in DIR.")


def _bench(add: Add) -> None:
    add("--model", "NAME", "A model of images. Default: bixt_ti_l64_p16s4.")
    add("--image-size", "N", "Default: 224.")
    add("--batch-size", "N", "Default: 1, or 64 on a GPU.")
    add("--device", "NAME", "cpu or cuda. Default: cpu.")
    add("--no-runtimes", None, "Leave out ONNX Runtime and OpenVINO, for which the model is first exported.")
    _json(add)


COMMANDS: dict[str, tuple[str, str, Callable[[Add], None]]] = {
    "train": ("DATA", "Train a model on images, point clouds, series, texts or a table.", _train),
    "eval": ("MODEL DATA", "Evaluate a model on labelled data.", _eval),
    "predict": ("MODEL INPUT...", "Predict labels, masks, matches or values for new inputs.", _predict),
    "find": ("IMAGE... --example FILE", "Find objects in images from an example, with no training.", _find),
    "explain": ("MODEL INPUT", "Draw what a model attends to in an input.", _explain),
    "compare": ("RUN...", "Compare runs: scores, parameters, MACs and latency.", _compare),
    "import": ("CHECKPOINT NAME --out DIR", "Convert a published checkpoint to a model folder.", _import),
    "export": ("MODEL", "Write a model for ONNX Runtime, torch.export or publishing, and check it.", _export),
    "demo": ("[DATA]", "Train for about a minute, on digits or on your own images.", _demo),
    "listops": ("DIR", "Generate the ListOps task of the Long Range Arena.", _listops),
    "models": ("", "List the models, and what each is for.", _json),
    "info": ("", "Show versions, the kernels in use and the device.", _json),
    "bench": ("", "Time a kernel and a model against plain PyTorch.", _bench),
}
