"""Models of items, tables, queries and boxes as files. Conversion to ONNX is slow, so most are only traced here."""

import json
from functools import cache
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from conftest import assert_near, randomised
from interruptions import calls_of
from other_models import MODELS, THOROUGH, case, mask_of, query_model, some
from PIL import Image
from tiny_fields import ROLES, field
from tiny_items import SMALL, write_activity, write_table
from torch import nn
from torchvision.ops import nms
from untraced import without_tracing

import foveal
from foveal.errors import ConfigError
from foveal.exporters import items, queries
from foveal.exporters.checking import convert, difference, native
from foveal.exporters.export import export, graphs_of
from foveal.exporters.graph import Graph
from foveal.exporters.tracing import trace
from foveal.models.detector.backbones import PaddedImages
from foveal.models.items.grouping import interpolated
from foveal.models.items.neighbours import farthest, nearest, pool_neighbours
from foveal.nn import IndirectDecoder
from foveal.nn.heads import join_heads, split_heads
from foveal.ops.sorting import stable_order
from foveal.tasks.detect.overlaps import is_group
from foveal.tasks.detect.preprocessing import Framing
from foveal.types import Tokens

pytestmark = pytest.mark.usefixtures("no_charts")


TABLES = {
    "field": {"model": "retreever", "arch.branching": 4, "arch.aggregation": "mean"},
    "flat_field": {"model": "cross_attention"},
    "placed_field": {"model": "perceiver_io", "arch.depth": 1},  # It has no distances, so it reads the coordinates.
}


@cache
def table_predictor(name):
    quick = {"batch_size": 1, "epochs": 1, "table.trees": 2, "arch.embed_dim": 16, "device": "cpu", "quiet": True}
    with TemporaryDirectory() as out:
        run = foveal.train(field(40) | {"a": np.arange(40)}, out=out, features="a", **ROLES, **quick, **TABLES[name])
        predictor = foveal.load(run, device="cpu")
    randomised(predictor.model)
    return predictor


def decoder_graphs(decoder):
    def inputs(batch, keys, values):
        tokens = {"keys": torch.randn(batch, keys, 16), "values": torch.randn(batch, values, 16)}
        return tokens | {f"{name}_mask": torch.rand(x.shape[:2]) < 0.8 for name, x in tokens.items()}

    axes = {name: {0: "batch", 1: name.removesuffix("_mask")} for name in inputs(1, 1, 1)}
    return {"": Graph(module=decoder, inputs=inputs(2, 5, 7), checks=inputs(3, 11, 6), axes=axes, outputs=("out",))}


def small_graphs(name):
    if name in TABLES:
        return graphs_of(table_predictor(name))
    model = case(name)[0]
    if name in ("tree_head", "mamba_tree", "retreever"):
        return (queries if name == "retreever" else items).graphs_of_model(model, length=14)
    return (decoder_graphs if isinstance(model, IndirectDecoder) else graphs_of)(model)


def first_of(graph, **lengths):
    """The inputs for checking, with some axes cut short."""

    def cut(name, x):
        return x[tuple(slice(lengths.get(graph.axes[name].get(axis))) for axis in range(x.ndim))]

    return {name: cut(name, x).contiguous() for name, x in graph.checks.items()}


@pytest.mark.parametrize("name", some("hierarchy", "mamba_tree", "causal_pairs", "retreever", "indirect", "owl"))
@torch.no_grad()
def test_a_graph_agrees_with_its_model_at_other_sizes(name):
    if name == "hierarchy" and torch.__version__ < "2.14":
        pytest.skip("this torch cannot export farthest-point sampling")
    for graph in small_graphs(name).values():
        run = convert(graph, "onnx").run if THOROUGH else None
        program = None if run else trace(graph).module()
        for inputs in (graph.checks, first_of(graph, batch=1, length=1, tokens=1, queries=1)):
            found = run(inputs) if run else program(*inputs.values())
            for x, wanted in zip([found] if torch.is_tensor(found) else found, native(graph, inputs), strict=True):
                assert difference(x, wanted, graph.agreement) <= 1e-4 * wanted.double().abs().max()


class Geometry(nn.Module):
    def forward(self, points, mask):
        indices, distances = nearest(points, points, mask, 4, stable=True)
        coarse = Tokens(points.square(), mask, points)
        chosen = farthest(points, mask, (points.shape[1] + 1) // 2)
        order = stable_order(points[..., 0], descending=True)
        mixed = interpolated(coarse, coarse, stable=True)
        return indices, distances.clamp(max=99), chosen, order, mixed, pool_neighbours(points, indices, None)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="this torch cannot export farthest-point sampling")
def test_onnx_breaks_ties_between_points_as_the_model_does():
    """Points on a small grid, some of them in one place, and in the end fewer than a group."""
    traced, checked = ({"points": torch.randint(3, (2, n, 3)).float(), "mask": mask_of(n)} for n in (9, 60))
    axes, outputs = {name: {1: "length"} for name in traced}, tuple(f"out_{index}" for index in range(6))
    graph = Graph(module=Geometry(), inputs=traced, checks=checked, axes=axes, outputs=outputs)
    run, few = convert(graph, "onnx").run, first_of(graph, length=4)
    for found, wanted in zip(run(few), native(graph, few), strict=True):
        assert_near(found, wanted)


def test_a_tables_file_and_its_description_give_what_predict_does(tmp_path):
    def table(count, reach):
        days, x = random.uniform(0, reach, (2, count))
        depth = np.where(random.random(count) < 0.2, np.nan, random.normal(size=count))
        when = pd.Timestamp("2024-01-01") + pd.to_timedelta((days * 86400).round(), "s")
        soil = random.choice(["clay", "sand", "peat"][: 2 + (reach > 6)], count)
        return pd.DataFrame({"x": 5e6 + x, "when": when, "depth": depth, "soil": soil, "zinc": np.sin(x) + days})

    random, quick = np.random.default_rng(0), {"batch_size": 2, "epochs": 1, "table.trees": 2, "arch.embed_dim": 16}
    quick["arch.branching"] = 8
    roles = {"target": "zinc", "coords": "x,when", "features": "depth,soil"}
    run = foveal.train(table(60, 6), out=tmp_path / "run", device="cpu", quiet=True, **roles, **quick)
    predictor, asked = foveal.load(run, device="cpu"), table(2000, 8)
    randomised(predictor.model).calibration.fill_(1.3)
    asked.loc[3, "x"] = np.nan
    (written,) = export(predictor, out=tmp_path / "zinc.onnx", include_rows=True)
    facts = json.loads(written.description.read_bytes())

    def numbers(column):
        cells = asked[column["name"]]
        if column["kind"] == "text":
            return cells.map({text: code for code, text in enumerate(column["categories"])}).astype(float)
        return (cells - pd.Timestamp(0)).dt.total_seconds() if column["kind"] == "date" else cells

    inputs = {name: np.column_stack(list(map(numbers, facts[name]))) for name in ("coords", "features")}
    found = onnxruntime.InferenceSession(written.path).run(None, inputs)
    with pytest.warns(UserWarning, match="empty coordinate|does not know|outside"):
        wanted = pd.DataFrame(predictor.predict(asked))
    for name, x in zip(("mean", "std"), found, strict=True):
        assert np.flatnonzero(np.isnan(x)).tolist() == [3]
        assert np.nanquantile(np.abs(x - wanted[name]), 0.999) < 1e-4 * wanted[name].abs().max()


def test_a_tables_graph_gives_a_model_without_distances_its_coordinates():
    predictor, asked = table_predictor("placed_field"), pd.DataFrame(field(20, seed=1) | {"a": np.arange(20.0)})
    inputs = {"coords": torch.tensor(asked[["x", "y"]].to_numpy()), "features": torch.tensor(asked[["a"]].to_numpy())}
    wanted = pd.DataFrame(predictor.predict(asked))[["mean", "std"]].to_numpy(float)
    assert_near(torch.stack(native(graphs_of(predictor)[""], inputs), 1), torch.tensor(wanted))


@pytest.mark.parametrize("near", [False, True])
@pytest.mark.parametrize(
    ("name", "options"), [("retreever", {}), ("retreever", {"all_leaves": True}), ("cross_attention", {})]
)
@torch.no_grad()
def test_build_and_query_answer_a_padded_context_as_the_model_answers_it_unpadded(name, options, near):
    model = randomised(query_model(name, distance_bias=near, **options)[0]).eval()
    build, query = queries.graphs_of_model(model, length=40).values()
    context = {key: x[1:2] for key, x in build.checks.items()}
    asked, where, real = torch.randn(1, 50, 1), 9 * torch.rand(1, 50, 2), context["mask"][0]
    found = query.module(asked, *build.module(*context.values()), *[where] * near)
    coords = context["coords"][:, real] if "coords" in context else None
    assert_near(found, model(context["context"][:, real], asked, coords=coords, query_coords=where).out)
    assert build.facts.get("fixed_length") == (40 if name == "retreever" and not options else None)


def test_a_series_description_holds_its_coding(tmp_path):
    options = SMALL | {"epochs": 1, "series.span": 32, "features": "noise"}  # It has gaps, at uneven times.
    predictor = foveal.load(
        foveal.train(write_activity(tmp_path / "a.csv"), out=tmp_path / "run", **options), device="cpu"
    )
    with without_tracing(graphs := []):
        (file,) = foveal.export(predictor, format="pt2")
    facts = json.loads(file.description.read_bytes())
    assert ([x["name"] for x in facts["inputs"]], facts["fixed_length"]) == (["values", "mask", "times"], 32)
    assert (facts["classes"], len(facts["steps"])) == (predictor.classes, 6)
    assert graphs[0].checks["mask"].sum() >= 2000
    assert graphs_of(predictor.model)[""].facts == graphs[0].facts

    values, times, told = np.array([1, np.nan, 9.0]), np.array([7, 7.5, 9]), SimpleNamespace(**facts["preprocessing"])
    values, steps = (values - told.mean) / told.std, (times - times[0]) / told.step
    empty = np.isnan(values)
    rows = np.c_[np.interp(steps, steps[~empty], values[~empty]), empty, np.log((1 + np.diff(steps, prepend=-1)) / 2)]
    table = [("id", "time", "noise"), ("a", 7, 1), ("a", 7.5, ""), ("a", 9, 9)]
    with calls_of(predictor.model) as calls:
        predictor.predict(write_table(tmp_path / "b.csv", table))
    np.testing.assert_allclose(rows, calls[0][0][0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["untrained", "owl_alone", "owl", "iadetr", "double"])
@torch.no_grad()
def test_a_detectors_graph_and_its_description_give_what_find_does(name):
    model, box = case(name)[0].eval(), (10, 5, 40, 30)
    target, example = (Image.fromarray(torch.randint(256, (45, n, 3), dtype=torch.uint8).numpy()) for n in (70, 50))
    graph = graphs_of(model)[""]
    framing = Framing(**graph.facts["framing"])
    shown, *_ = framing.example(example, box)
    inputs = [*PaddedImages.of([framing.target(target)]), *PaddedImages.of([shown.pixels])]
    inputs += [torch.tensor([shown.box])] * ("box" in graph.inputs)
    threshold, pages = 1e-6, []
    for page in range(30 if "page" in graph.inputs else 1):
        pages.append(graph.module(*inputs, torch.tensor([page])))
        if not (pages[-1][1][0, 6 * 3 // 4 :] >= threshold).any():
            break
    boxes, scores, logits = (torch.cat(parts, 1)[0] for parts in zip(*pages, strict=True))
    kept = (scores >= threshold) & (boxes[:, 2:] > boxes[:, :2]).all(1)
    boxes, scores = boxes[kept] * torch.tensor(target.size).repeat(2), scores[kept]
    kept = nms(boxes, logits[kept], graph.facts["nms"])
    kept = kept[~is_group(boxes[kept].numpy())] if "three better" in graph.facts["steps"][-1] else kept
    (found,) = foveal.find(foveal.Example(example, box), [target], model, threshold, tile=0)
    assert len(found)
    assert_near(boxes[kept], found.boxes)
    assert_near(scores[kept], found.scores)


@pytest.mark.parametrize("name", MODELS)
def test_every_models_graph_runs_on_the_inputs_that_it_comes_with(name):
    for graph in small_graphs(name).values():
        json.dumps(graph.facts)
        assert [x.isfinite().all() for x in native(graph, graph.inputs)] == [True] * len(graph.outputs)
        assert all(
            graph.inputs[key].shape[axis] != graph.checks[key].shape[axis]
            for key, own in graph.axes.items()
            for axis in own
        )


def test_what_cannot_be_exported_says_why():
    with pytest.raises(ConfigError, match="Export its folder"):
        graphs_of(case("field")[0])
    with pytest.raises(ConfigError, match="length must be at least 2"):
        queries.graphs_of_model(case("retreever")[0], length=1)


def test_heads_that_fused_attention_gives_can_be_joined_in_onnx():
    class Attention(torch.nn.Linear):
        def forward(self, x):
            q, k, v = split_heads(x, 3, 4)
            learned = q @ k.mT * self.weight  # With such a bias, conversion takes another form of the op.
            return join_heads(torch.nn.functional.scaled_dot_product_attention(q, k, v, learned))

    given = {"inputs": {"x": torch.randn(2, 32, 192)}, "checks": {"x": torch.randn(3, 32, 192)}}
    assert (
        convert(Graph(module=Attention(1, 1), axes={"x": {0: "batch"}}, outputs=("out",), **given), "onnx").error < 1e-5
    )
