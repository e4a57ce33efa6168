import csv
import gzip
import json
import shutil

import numpy as np
import pytest
import stand_ins
import torch
from box_files import build
from interruptions import first_batches, prepare
from PIL import ExifTags, Image

import foveal
from foveal.cli import main
from foveal.data.modalities.images.preprocess import Preprocessing
from foveal.errors import ConfigError, DatasetError, ModelError
from foveal.models.retreever import QueryModel, QueryOutput
from foveal.tasks.complete.coding import PixelCoding
from foveal.tasks.complete.metrics import score
from foveal.tasks.complete.transparency import open_masked

pytestmark = pytest.mark.usefixtures("no_charts")

QUICK = {"task": "complete", "arch.embed_dim": 16, "batch_size": 8, "device": "cpu", "quiet": True}
QUICK |= {"adapt.fallback": False}
IMAGES = "train-images-idx3-ubyte"


def ramp(random, size=(12, 12)):
    corners = Image.fromarray(random.integers(0, 256, (2, 2, 3), np.uint8))
    return corners.resize(size, Image.Resampling.BILINEAR)


@pytest.fixture(scope="module")
def ramps(tmp_path_factory):
    root, random = tmp_path_factory.mktemp("data") / "<b>ramps", np.random.default_rng(0)
    for folder, count in {"train/a": 40, "train/b": 4, "test/a": 6, "test/b": 3}.items():
        (root / folder).mkdir(parents=True)
        for index in range(count):
            ramp(random).save(root / folder / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def trained(ramps, tmp_path_factory):
    return foveal.train(ramps, out=tmp_path_factory.mktemp("runs") / "a", unseen="B", epochs=16, lr=0.02, **QUICK)


def output(capsys, *words, status=0):
    assert main(list(map(str, words))) == status
    return capsys.readouterr()[bool(status)]


def test_a_run_learns_and_is_scored_as_it_was_saved(trained, ramps, capsys):
    scores, page = trained.scores["test"], trained.report.read_text()
    assert (scores["count"], scores["unseen_count"], trained.caution) == (6, 3, None)
    assert scores["log_likelihood"] > scores["baseline_log_likelihood"] + 0.5
    assert "&lt;b&gt;ramps" in page
    assert "Unseen classes" in page
    assert json.loads(output(capsys, "eval", trained.folder, ramps, "--json")).items() >= scores.items()
    assert "on unseen classes" in output(capsys, "eval", trained.folder, ramps)
    assert f"{scores['log_likelihood']:.3f}" in output(capsys, "compare", trained.folder)
    predictor = foveal.load(trained)
    assert isinstance(predictor.model, QueryModel)
    held = predictor.evaluate(ramps / "train", quiet=True)
    assert (held["split"], held["seen_in_training"], held["unseen_count"]) == ("val", 0, 4)
    assert held["log_likelihood"] == trained.scores["val"]["log_likelihood"]
    assert predictor.evaluate(ramps, split="train", quiet=True)["seen_in_training"] == 36


def test_pixels_are_drawn_as_in_the_paper():
    coding, images = PixelCoding(4, 5, 1, 8, 0.05, "columns", plain=True), torch.arange(20).byte().view(1, 1, 4, 5)
    batches = [coding.sample(images.expand(2, -1, -1, -1)) for _ in range(300)]
    sizes = {(batch.given.shape[1], batch.targets.shape[1]) for batch in batches}
    assert sizes == {(n, m) for n in range(3, 9) for m in range(3, 12 - n)}
    for batch in batches[:20]:
        places = ((torch.cat([batch.given, batch.targets], 1)[..., 0] + 0.5) * 255).round().long()
        assert len(places[0].unique()) == places.shape[1]
        assert not torch.equal(*places)
        wanted = torch.stack([places // 5 / 1.5 - 1, places % 5 / 2 - 1], 2)
        torch.testing.assert_close(torch.cat([batch.context[..., :2], batch.queries], 1), wanted)
        assert torch.equal(batch.coords[..., 0].argsort(stable=True), batch.context[..., 1].argsort(stable=True))


@pytest.mark.parametrize(("floor", "std"), [(0, 1), (0.05, 0.05 + 0.95 * np.log(2))])
def test_the_score_is_a_gaussians_log_density_summed_over_channels(floor, std):
    class Grey(torch.nn.Linear):
        def forward(self, context, queries, **_):
            return QueryOutput(torch.zeros(*queries.shape[:2], 6))

    scores = score(Grey(1, 1), PixelCoding(4, 4, 3, 8, floor, "kd", plain=True), torch.full((19, 3, 4, 4), 255).byte())
    assert scores["log_likelihood"] == pytest.approx(3 * (-0.125 / std**2 - np.log(std * np.sqrt(2 * np.pi))))
    assert (scores["count"], scores["rmse"], scores["coverage_90"]) == (19, 0.5, 1)


def test_a_hole_is_filled_from_the_visible_pixels_alone(trained):
    whole = np.array(ramp(np.random.default_rng(5), (50, 30)))
    torn = np.dstack([whole, np.full((30, 50), 255, np.uint8)])
    torn[10:20, 15:30, 3] = 0
    erased = torn * (torn[..., 3:] > 0)
    first, *others = foveal.load(trained).predict([torn, erased, Image.fromarray(erased)])
    filled, hole = np.array(first["image"]), torn[..., 3] == 0
    assert all(np.array_equal(other["image"], filled) for other in others)
    assert np.array_equal(filled[~hole], whole[~hole])
    assert np.abs(filled[hole] - whole[hole].astype(int)).mean() < 25
    assert np.array_equal(first["std"] == 0, first["given"])
    assert first["rmse"] is None


def test_a_hole_turns_upright_with_its_image(tmp_path):
    image, exif = Image.new("LA", (4, 2), (9, 255)), Image.Exif()
    image.putpixel((0, 0), (200, 0))
    exif[ExifTags.Base.Orientation] = 6
    image.save(tmp_path / "a.png", exif=exif)
    masked = open_masked(tmp_path / "a.png", Preprocessing(2, 2, "stretch", (0.5,), (1.0,)))
    assert np.argwhere(np.array(masked.visible) == 0).tolist() == np.argwhere(np.array(masked.image) == 200).tolist()
    assert np.argwhere(np.array(masked.visible) == 0).tolist() == [[0, 1]]


def test_predict_writes_images_and_names_what_it_cannot_read(trained, ramps, tmp_path, capsys):
    new = shutil.copytree(ramps / "test" / "b", tmp_path / "new")
    (new / "0.png").write_text("damaged")
    words = "predict", trained.folder, new, "--share", 0.25, "--out", tmp_path / "done.csv"
    assert "0.png" in output(capsys, *words, status=2)
    rows = list(csv.DictReader((tmp_path / "done.csv").read_text("utf-8-sig").splitlines()))
    assert [row["given"] for row in rows] == ["36", "36"]
    assert 0 < float(rows[0]["rmse"]) < 0.15
    with Image.open(rows[0]["image"]) as image, Image.open(rows[0]["overview"]) as overview:
        assert (image.size, overview.height) == ((12, 12), 252)
    assert "--overwrite" in output(capsys, *words, status=2)
    output(capsys, *words, "--overwrite", "--skip-unreadable")


def test_what_does_not_apply_says_so(trained, ramps, run, capsys):
    image = ramps / "test" / "a" / "0.png"
    assert "`foveal predict` draws" in output(capsys, "explain", trained.folder, image, status=2)
    assert "--top-k does not apply" in output(capsys, "predict", trained.folder, image, "--top-k", 2, status=2)
    assert "--share does not apply" in output(capsys, "predict", run.folder, image, "--share", 0.1, status=2)
    with pytest.raises(ConfigError, match="share must be above 0"):
        foveal.load(trained).predict(image, share=10)
    with pytest.raises(ModelError, match="does not complete images"):
        foveal.train(ramps, out=run.folder.parent / "none", init=run, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "bixt"}, "no model for completion"),
        ({"augment.flip": True}, "this run is on images to complete"),
        ({"arch.out_dim": 1}, "decided by the images"),
        ({"complete.pixels": 142}, "Lower --complete.pixels"),
        ({"unseen": "c"}, "no class named 'c'"),
        ({"input.cache_gb": 0}, "Raise --input.cache-gb"),
        ({"task": "classify", "complete.pixels": 9}, "a setting for images to complete"),
    ],
)
def test_bad_settings_leave_no_folder(options, message, ramps, tmp_path):
    with pytest.raises(ConfigError, match=message):
        foveal.train(ramps, out=tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


def test_the_test_split_steers_nothing(ramps, tmp_path):
    runs = [foveal.train(data, out=tmp_path / data.name, epochs=1, **QUICK) for data in (ramps, ramps / "train")]
    assert len({(run.folder / "model.safetensors").read_bytes() for run in runs}) == 1


def test_a_run_starts_from_another_at_a_new_size(trained, ramps, tmp_path):
    with pytest.raises(ConfigError, match="Leave out --model"):
        foveal.train(ramps, out=tmp_path, init=trained, model="perceiver_io", quiet=True)
    scores = foveal.train(ramps / "train", out=tmp_path, init=trained, image_size=10, epochs=1, quiet=True).scores[
        "val"
    ]
    assert scores["log_likelihood"] > scores["baseline_log_likelihood"]


@pytest.mark.parametrize("model", ["cross_attention", "perceiver_io"])
def test_a_baselines_name_chooses_the_task(model, ramps, tmp_path):
    run = foveal.train(ramps / "test", out=tmp_path, **QUICK | {"task": None, "model": model, "epochs": 1})
    assert foveal.load(run).predict(ramps / "test" / "a" / "0.png")[0]["given"].sum() == 72


def asked_pixels(data, **options):
    """The rows and columns, from -1 to 1, and the values from 0 to 255 that the first batch asks for."""
    (batch,) = first_batches(1, data, **QUICK | options)
    return batch.queries[..., :2].flatten(0, 1), ((batch.targets + 0.5) * 255).round().flatten()


def test_emnist_is_turned_upright_however_it_was_unpacked(tmp_path, capsys):
    stand_ins.emnist(tmp_path)
    places, values = asked_pixels(tmp_path, quiet=False)
    assert "images: 85 train, 9 val, 47 test" in capsys.readouterr().err
    assert torch.equal(values == 255, places[:, 0] == -1)
    assert (values == 255).any()
    prepare(tmp_path / "gzip" / "emnist-digits-test-images-idx3-ubyte.gz", **QUICK | {"quiet": False})
    assert "images: 18 train, 2 val, 10 test" in capsys.readouterr().err
    for index, path in enumerate(sorted(tmp_path.glob("gzip/*.gz"))):
        build(tmp_path / "raw", {path.stem if index % 2 else path.name: gzip.decompress(path.read_bytes())})
    assert torch.equal(asked_pixels(tmp_path / "raw")[1], values)
    prepare(tmp_path, unseen="10-46", **QUICK | {"quiet": False})
    assert "images: 18 train, 2 val, 10 test, 37 unseen" in capsys.readouterr().err
    with pytest.raises(ConfigError, match="Add --task complete"):
        foveal.train(tmp_path, out=tmp_path / "run")


def test_mnist_is_not_transposed_and_needs_no_labels(tmp_path, capsys):
    images = np.arange(48).reshape(2, 4, 6)
    build(tmp_path, {IMAGES: stand_ins.idx(images), "t10k-images.idx3-ubyte": stand_ins.idx(images[:1] + 99)})
    places, values = asked_pixels(tmp_path, quiet=False)
    assert "images: 1 train, 1 val, 1 test" in capsys.readouterr().err
    torch.testing.assert_close((places + 1) / 2 @ torch.tensor([3 * 6.0, 5]), values % 24)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({IMAGES: stand_ins.idx(np.ones((2, 4, 4)))[:-1]}, "shorter than it says"),
        ({f"{IMAGES}.gz": gzip.compress(stand_ins.idx(np.ones((2, 4, 4))))[:-12]}, "Cannot read"),
        ({IMAGES: "<html>Not found</html>"}, "not an IDX file of images"),
        ({IMAGES: b"\0\0\x08\x03" + b"\xff" * 12}, "2 GiB"),
        ({IMAGES: stand_ins.idx(np.ones((2, 4, 4))), "train-labels-idx1-ubyte": stand_ins.idx(np.ones(3))}, "3 labels"),
        ({"list_eval_partition.txt": "1.jpg 0\n2.jpg 3\n"}, "2.jpg, 3"),
        ({"list_eval_partition.txt": "1.jpg 0\n1.jpg 2\n"}, "second split"),
        ({"list_eval_partition.txt": "1.jpg 0\n"}, "Unpack img_align_celeba.zip"),
        ({"list_eval_partition.csv": "image_id,partition\n"}, "names no image"),
        ({"notes.txt": ""}, "has no images"),
        ({"a.png": None, "b.png": None}, "copies of one"),
    ],
)
def test_bad_data_gets_its_cause(files, message, tmp_path):
    with pytest.raises(DatasetError, match=message):
        prepare(build(tmp_path, files), **QUICK)


def test_celeba_as_kaggle_has_it_and_with_its_wild_images(tmp_path, capsys):
    rows = ",image_id,partition,Bald\r\n" + "".join(f"{n},{n + 1}.jpg,{x},1\r\n" for n, x in enumerate("00122"))
    aligned = dict.fromkeys(f"img_align_celeba/img_align_celeba/{n}.png" for n in (1, 2, 3, 4, 6))
    build(tmp_path, {"list_eval_partition.csv": rows, "img_celeba/5.jpg": None, **aligned})
    prepare(tmp_path, **QUICK | {"quiet": False})
    said = capsys.readouterr().err
    for words in ("CelebA; images: 2 train, 1 val, 1 test", "Could not find 1 image", "Left out 1 image"):
        assert words in said
