"""`foveal.optimize` beside ONNX Runtime and OpenVINO, in every precision that this processor has instructions for.

    python benchmarks/runtimes.py [--dinov2 DATA] [--bixt DATA] [--keep FOLDER] [--models NAME ...]

With DATA, which has {train,test}/CLASS/, the model first learns it. Each result below float32 is then compared with
float32 on the test images. It is accurate if 99% keep their top class, and the accuracy moves by at most 0.5 points.
DINOv2-S gets 10 deep prompts, which start as patches, and a linear probe. BiXT-Ti/16 trains from scratch for three
minutes, and BiXT-Ti/4 takes its weights under a new linear layer. Without DATA the weights are random, and only timed.

The runtimes get an export with fixed shapes. ONNX Runtime's int8 is dynamic and per channel, with 7-bit weights where
there is no VNNI, as its manual advises. OpenVINO's is NNCF's for transformers, calibrated on 64 training images.
The published figures are on the groceries for DINOv2, and on NEU's steel for BiXT. About 15 minutes.
"""

import argparse
import logging
import os
import tempfile
from functools import partial
from pathlib import Path

import torch
from common import start, table

import foveal
from foveal.bench.runtimes import Runner, as_onnx, in_onnxruntime, in_openvino, openvino_core
from foveal.bench.timing import median_seconds
from foveal.console import Console
from foveal.engine.predictor import task_of
from foveal.models.pretrained.probe import Features, fit_heads
from foveal.nn.frozen import has_fast_bfloat16

MODELS = {"BiXT-Ti/4": ("bixt_ti_l64_p16s4", 1), "BiXT-Ti/16": ("bixt_ti_l64_p16", 1), "DINOv2-S": ("vpt_deep", 8)}
SIDE, CALIBRATED = 224, 64


def read(task, folder: Path, most: int) -> tuple[torch.Tensor, torch.Tensor]:
    """At most so many, evenly spaced and in whole batches."""
    paths = sorted(folder.glob("*/*"))
    paths = [paths[int(i)] for i in torch.linspace(0, len(paths) - 1, min(most, len(paths)) // 8 * 8)]
    images = torch.cat([x for _, part in task.modality.read_inputs(paths, False, Console()) for x in part.inputs()])
    return images, torch.tensor([task.classes.index(path.parent.name) for path in paths])


@torch.no_grad()
def with_probe(model, images: torch.Tensor, targets: torch.Tensor, classes: int):
    model.reset_classifier(0)
    features = Features(torch.cat(list(map(foveal.optimize(model, "int16"), images.split(8)))), targets)
    model.reset_classifier(classes)
    fit_heads(features, classes, balance=False, penalties=(10.0,))[0].fold_into(model.head)
    return model.eval()


def trained(name: str, data: Path, root: Path):
    """Its predictor, whose folder is kept in `root`."""
    if (out := root / name).exists():
        return foveal.load(out, device="cpu")
    if name == "bixt_ti_l64_p16":
        settings = {"minutes": 3, "batch_size": 16, "adapt.fallback": False, "precision": "fp32"}
        return foveal.load(
            foveal.train(data, out=out, model=name, image_size=SIDE, device="cpu", quiet=True, **settings)
        )
    classes = sorted(path.name for path in (data / "train").iterdir())
    if name == "vpt_deep":
        model = foveal.create_model(name, num_classes=len(classes))
    else:
        source = trained("bixt_ti_l64_p16", data, root).model
        model = foveal.create_model(name, num_classes=len(classes), in_chans=source.in_chans)
        model.load_state_dict(source.state_dict())
        model.pretrained_cfg.update(source.pretrained_cfg)
    save = partial(foveal.save, model, out, classes=classes, image_size=SIDE, overwrite=True)
    images, targets = read(task_of(foveal.load(save())), data / "train", 640 if name == "vpt_deep" else 120)
    if name == "vpt_deep":
        model.calibrate(images[::40])
    with_probe(model.eval(), images, targets, len(classes))
    return foveal.load(save(), device="cpu")


def onnxruntime_int8(content: bytes) -> Runner:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    graph = onnx.load_from_string(content)
    del graph.graph.value_info[:]  # The quantiser rewrites Gemm, and would then find these shapes in its way.
    with tempfile.TemporaryDirectory() as scratch:
        options = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported()}
        quantize_dynamic(graph, out := Path(scratch, "int8.onnx"), ["MatMul"], **options)
        return in_onnxruntime(out.read_bytes())


def openvino_int8(content: bytes, batches: list[torch.Tensor]) -> Runner:
    model = openvino_core().read_model(content)
    os.environ["NNCF_CI"] = "1"  # No reports to its makers.
    import nncf

    nncf.set_log_level(logging.ERROR)
    data = nncf.Dataset([batch.numpy() for batch in batches])
    quantised = nncf.quantize(model, data, model_type=nncf.ModelType.TRANSFORMER, subset_size=len(batches))
    return in_openvino(quantised, "bf16" if has_fast_bfloat16() else "f32")


def contenders(model, calibration: list[torch.Tensor]) -> dict[tuple[str, str], Runner]:
    content, lower = as_onnx(model, calibration[0]), ["bf16"] * has_fast_bfloat16()
    return {
        **{("foveal", name): foveal.optimize(model, name) for name in ("fp32", *lower, "int16", "int8")},
        ("foveal, eager", "fp32"): torch.no_grad()(model),
        ("ONNX Runtime", "fp32"): in_onnxruntime(content),
        ("ONNX Runtime", "int8"): onnxruntime_int8(content),
        ("OpenVINO", "fp32"): in_openvino(content),
        **{("OpenVINO", name): in_openvino(content, name) for name in lower},
        ("OpenVINO", "int8"): openvino_int8(content, calibration),
    }


def compare(title: str, data: Path | None, root: Path, options: argparse.Namespace) -> None:
    name, batch = MODELS[title]
    if data:
        task = task_of(trained(name, data, root))
        model, calibration = task.model, read(task, data / "train", CALIBRATED)[0]
        images, targets = read(task, data / "test", options.images)
    else:
        model, calibration = foveal.create_model(name).eval(), torch.randn(batch, 3, SIDE, SIDE)
    runners = contenders(model, list(calibration.split(batch)))
    calls = {key: partial(run, calibration[:batch]) for key, run in runners.items()}
    seconds = median_seconds(calls, seconds=options.seconds, rounds=10)
    cells, accurate = {key: ["", ""] for key in runners}, {key for key in runners if key[1] == "fp32" or not data}
    for key in (x for x in runners if data and (x[1] != "fp32" or x[0] == "foveal")):
        top = torch.cat([runners[key](part).argmax(1) for part in images.split(batch)])
        if key == ("foveal", "fp32"):
            expected = top
        same, right, before = (
            float((a == b).float().mean()) for a, b in ((top, expected), (top, targets), (expected, targets))
        )
        cells[key] = [f"{same:.1%}", f"{right:.1%}"]
        accurate |= {key} if same >= 0.99 and abs(right - before) <= 0.005 else set()
    print(f"{title}, batch {batch}" + (f", {len(targets)} test images\n" if data else "\n"))
    rows = (
        [*key, f"{seconds[key] * 1e3:.1f}", *cells[key], "" if key in accurate else "inaccurate"] for key in runners
    )
    table(["Runtime", "Precision", "ms", "Same top class", "Accuracy", ""], rows)
    for words, keys in (("In float32", [x for x in runners if x[1] == "fp32"]), ("At their accurate best", accurate)):
        ours, theirs = (min(seconds[x] for x in keys if x[0].startswith("foveal") == own) for own in (True, False))
        print(f"{words}, foveal is {theirs / ours:.2f}× as fast as the faster runtime.")
    print(flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dinov2", type=Path, metavar="DATA")
    parser.add_argument("--bixt", type=Path, metavar="DATA")
    parser.add_argument("--keep", type=Path, help="A folder for the trained models.")
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--images", type=int, default=400, help="Of the test split.")
    parser.add_argument("--seconds", type=float, default=2.0, help="Of timing, for each.")
    arguments = parser.parse_args()
    start()
    with tempfile.TemporaryDirectory() as folder:
        for each in arguments.models:
            compare(
                each, arguments.bixt if "BiXT" in each else arguments.dinov2, arguments.keep or Path(folder), arguments
            )
