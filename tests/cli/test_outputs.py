"""Every output of every command, against a file that is the user's."""

import inspect
import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
import torch
from foreign_models import CLASSES, Plain
from tiny import NEW, cli, flags, tiny
from typer.main import get_command

import foreseg
from foreseg.cli import app
from foreseg.data import read_image
from foreseg.model.foreign import sources

MINE = '{"runs": [], "made by": "hand"}'
MODEL_FILES = "out", "out/model.json", "out/README.md", "out.unfinished/.git/HEAD"

INPUTS = {"model", "data", "images", "config", "test", "forget", "folders"}
"""The names of the paths that are only read. Any other path must be in `OUTPUTS`."""
OUTPUTS = {
    ("train DATA TINY --overwrite --out out", "out"): MODEL_FILES,
    (f"add MODEL DATA --classes {NEW} --overwrite --out out", "out"): MODEL_FILES,
    ("edit MODEL --rename car=van --overwrite --out out", "out"): MODEL_FILES,
    ("prepare MODEL IMAGES --overwrite --out out", "out"): MODEL_FILES,
    ("import MODULE --classes NAMES --overwrite --out out", "out"): ["out/model.json"],
    ("export MODEL --overwrite --share out", "share"): MODEL_FILES,
    ("export MODEL --onnx out.onnx", "onnx"): ["out.onnx"],
    (f"add MODEL DATA --classes {NEW} --out new --json out.json", "json"): ["out.json"],
    ("prepare MODEL IMAGES --out new --json out.json", "json"): ["out.json"],
    ("eval MODEL DATA --json out.json", "json"): ["out.json"],
    ("info MODEL --json out.json", "json"): ["out.json"],
    ("check DATA --json out.json", "json"): ["out.json"],
    ("check DATA --out out", "out"): ["out", "out/check.html"],
    ("predict MODEL IMAGES --overlays --confidence --out out", "out"): [
        "out",
        "out/val0001.png",
        "out/overlays/val0001.jpg",
        "out/confidence/val0001.png",
    ],
    ("discover MODEL IMAGES --out out", "out"): [
        "out/index.html",
        "out/clusters.json",
        "out/maps.safetensors",
    ],
    ("report MODEL --out out", "out"): [
        f"out/report.{end}" for end in ("html", "csv", "md", "tex")
    ],
    ("benchmark DATA TINY --setup 3-2 --out out", "out"): ["out/study.json", "out/results.json"],
    ("demo --out out", "out"): ["out/scenes/classes.txt", "out/scenes/images/train/train0000.png"],
    ("download ade20k out", "folder"): [
        "out/ADEChallengeData2016/notes.txt",
        "out/ADEChallengeData2016.zip",
    ],
}


@pytest.fixture
def run(first_model, scenes, tmp_path, monkeypatch):
    """Runs a command in an empty folder, with the words in capitals filled in."""
    values = {
        "MODEL": [first_model("closed-form")],
        "DATA": [scenes],
        "IMAGES": [scenes / "images/val"],
        "NAMES": [",".join(CLASSES)],
        "TINY": flags(tiny("closed-form")),
    }
    monkeypatch.setattr(
        "foreseg.api.import_model.open_source", lambda _, *more: sources.open_source(Plain(), *more)
    )
    monkeypatch.setattr("urllib.request.urlopen", None)
    monkeypatch.chdir(tmp_path)
    return lambda line: cli(*(part for word in line.split() for part in values.get(word, [word])))


def test_every_path_of_every_command_is_an_input_or_is_tested_here():
    paths = {
        (name, parameter.name)
        for name, command in get_command(app).commands.items()
        for parameter in inspect.signature(command.callback).parameters.values()
        if "Path" in repr(get_args(parameter.annotation)[:1]) and parameter.name not in INPUTS
    }
    assert paths == {(line.split()[0], option) for line, option in OUTPUTS}


@pytest.mark.parametrize(
    ("line", "name"), [(line, name) for (line, _), names in OUTPUTS.items() for name in names]
)
def test_a_file_of_the_user_s_is_never_replaced(run, line, name):
    (file := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    file.write_text(MINE)
    result = run(line)
    assert file.read_text() == MINE
    assert result.returncode == 2, result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: ")  # and not one of usage
    assert not Path("new").exists()


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("predict MODEL IMAGES --overlays --out .", "val0001.png"),
        ("eval MODEL DATA --json out.json", "out.json"),
        ("info MODEL --json out.json", "out.json"),
        ("check DATA --out out.html", "out.html"),
        ("discover MODEL IMAGES --clusters 2 --out .", "clusters.json"),
        ("report MODEL --images 0 --out out.html", "out.html"),
    ],
)
def test_a_command_repeats_until_its_output_is_corrected_by_hand(run, line, name):
    assert [run(line).returncode for _ in range(2)] == [0, 0]
    Path(name).write_bytes(corrected := Path(name).read_bytes() + b"\n")
    assert run(line).returncode == 2
    assert Path(name).read_bytes() == corrected
    assert run(f"{line} --overwrite").returncode == 0
    assert Path(name).read_bytes() != corrected


@pytest.mark.parametrize(
    "line", ["eval MODEL DATA", "info MODEL --data DATA", f"add MODEL DATA --classes {NEW} --out m"]
)
def test_overwrite_replaces_no_input(run, line, first_model, scenes):
    for file in first_model("closed-form") / "weights.safetensors", scenes / "classes.txt":
        before = file.read_bytes()
        assert "part of an input" in run(f"{line} --overwrite --json {file}").stderr
        assert file.read_bytes() == before


@pytest.mark.parametrize("data", ["set/coco.json", "named.yaml", "pointer"])
def test_overwrite_replaces_no_file_that_the_data_refers_to(run, scenes, data):
    for folder in "set", "pointer":
        Path(folder).mkdir()
    image = Path(shutil.copy(scenes / "images/val/val0001.png", "set/a.png"))
    height, width, _ = read_image(image).shape
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "width": width, "height": height}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": [[2, 2, 30, 2, 9, 30]]}],
    }
    (labels := Path("set/coco.json")).write_text(json.dumps(coco))
    Path("named.yaml").write_text("data: set/coco.json")
    Path("pointer/foreseg.yaml").write_text("data: ../set")
    before = image.read_bytes(), labels.read_bytes()
    for line in (
        f"check {data} --json",
        f"eval MODEL {data} --json",
        f"info MODEL --data {data} --json",
        f"add MODEL DATA --test {data} --out m --json",
        f"export MODEL --data {data} --share s --onnx",
    ):
        for file in image, labels:
            assert "an input" in run(f"{line} {file} --overwrite").stderr
    assert (image.read_bytes(), labels.read_bytes()) == before
    (other := Path("set/result.json")).write_text(MINE)  # beside the data, but none of it
    assert run(f"check {data} --json {other} --overwrite").returncode == 0
    assert other.read_text() != MINE


def test_a_page_that_the_user_did_not_name_steps_aside(run):
    for name in (mine := ["new-review.html", "new-report.html"]):
        Path(name).write_text(MINE)
    assert run(f"add MODEL DATA --classes {NEW} --out new --overwrite").returncode == 0
    assert run("report new --images 0").returncode == 0
    assert [Path(name).read_text() for name in mine] == [MINE] * 2
    assert {"new-review-2.html", "new-report-2.html"} < {path.name for path in Path().iterdir()}


def test_already_trained_is_true(run, scenes):
    start = foreseg.load(foreseg.train(scenes, "first", **tiny("closed-form")))
    weights = {k.removeprefix("backbone."): v for k, v in start.read("backbone").items()}
    torch.save(weights, "start.pt")
    line = "train DATA --backbone test_vit --set patches=30 --weights start.pt --out out"
    assert ["already trained" in run(line).stderr for _ in range(2)] == [False, True]
    Path("out/weights.safetensors").write_bytes(b"")
    assert "weights.safetensors is missing or damaged" in run(line).stderr
    torch.save({name: tensor / 2 for name, tensor in weights.items()}, "start.pt")
    assert "weights_digest was" in run(line).stderr
