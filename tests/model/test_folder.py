"""Format version 2: the shared backbone file, the image list, and what a shared copy omits."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny import NEW, assert_same_model, cli

import foreseg
from foreseg import ForesegError
from foreseg.model.contents import foreign_files
from foreseg.model.folder import write_model
from foreseg.runtime.tensor_files import save_tensors

V1 = Path(__file__).parents[1] / "released/v1"
BACKBONE = "backbone.safetensors"


@pytest.mark.parametrize(
    ("method", "is_frozen"), [("closed-form", True), ("ssul", True), ("finetune", False)]
)
def test_an_unchanged_backbone_is_one_file(method, is_frozen, first_model, scenes, tmp_path):
    parent = shutil.copytree(first_model(method), tmp_path / "parent")
    later = foreseg.add(parent, scenes, tmp_path / "later", classes=NEW)
    assert (later / BACKBONE).samefile(parent / BACKBONE) == is_frozen
    assert_same_model(parent, first_model(method))
    copy = shutil.copytree(later, tmp_path / "copy")
    shutil.rmtree(parent)
    assert_same_model(copy, later)


def test_without_hard_links_the_backbone_is_copied(first_model, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", refuse)
    parent = first_model("closed-form")
    later = foreseg.edit(parent, tmp_path / "later", rename={"car": "van"})
    assert not (later / BACKBONE).samefile(parent / BACKBONE)
    assert_same_model(later, parent)


def test_a_version_1_model_on_the_hub_continues_as_version_2(scenes, tmp_path, monkeypatch):
    (snapshot := tmp_path / "snapshot").mkdir()

    def snapshot_download(repository, revision, allow_patterns):
        shutil.copy(V1 / "prelearn" / allow_patterns[0], snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    image, name = V1 / "image.png", "hf:ada/old"
    assert (foreseg.predict(name, image) == foreseg.predict(V1 / "prelearn", image)).all()
    assert "has no list of the images of steps 1, 2" in cli("info", name, "--images").stderr
    later = foreseg.info(foreseg.add(name, scenes, tmp_path / "later", classes="kite"), images=True)
    assert later.format_version == 2
    assert [step and len(step) for step in later.images][-2:] == [None, 16]


def test_the_images_of_each_step_are_listed_by_relative_name(first_model, scenes, tmp_path):
    prepared = foreseg.prepare(
        first_model("closed-form"), scenes / "images", tmp_path / "prepared", max_change=100
    )
    first, second = foreseg.info(prepared, images=True).images
    assert [image.name for image in first] == sorted(p.stem for p in scenes.glob("images/train/*"))
    files = sorted(path.relative_to(scenes / "images") for path in scenes.glob("images/*/*"))
    assert [image.name for image in second] == [path.as_posix() for path in files]
    assert {image.digest for image in first} < {image.digest for image in second}
    shown = cli("info", prepared, "--images").stdout
    assert "Step 2: 22 images" in shown
    assert "val/val0005.png" in shown
    (prepared / "images.json").write_text("[[3]]")
    with pytest.raises(ForesegError, match=r"images\.json is damaged.*delete it"):
        foreseg.info(prepared, images=True)


@pytest.mark.parametrize("part", ["backbone", "weights", "state"])
def test_another_model_s_file_is_refused(part, first_model, tmp_path):
    model = foreseg.load(shutil.copytree(first_model("closed-form"), tmp_path / "model"))
    for tensors in {}, {name: tensor + 1 for name, tensor in model.read(part).items()}:
        save_tensors(model.folder / f"{part}.safetensors", tensors)
        with pytest.raises(ForesegError, match=rf"{part}\.safetensors does not belong"):
            foreseg.load(model.folder).verify()


@pytest.mark.parametrize("network", ["deeplab", "sigmoid-deeplab", "imported"])
def test_a_network_that_does_not_fit_the_method_is_refused(network, first_model, tmp_path):
    values = json.loads((first_model("closed-form") / "model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(values | {"network": network}))
    with pytest.raises(ForesegError, match=f"closed-form has no {network} network"):
        foreseg.load(tmp_path)


def test_a_model_says_what_it_is(first_model):
    model = foreseg.load(first_model("closed-form"))
    assert model.description.foreseg_version == foreseg.__version__
    assert "4 classes (background, house, tree, car), closed-form, on cpu" in repr(model)


def test_a_rejected_model_says_so_and_its_copy_does_not_say_why(first_model, tmp_path, capsys):
    model = shutil.copytree(first_model("closed-form"), tmp_path / "model")
    values = json.loads((model / "model.json").read_text())
    (model / "model.json").write_text(json.dumps(values | {"rejected": ["a.png lost its car."]}))
    copy = foreseg.export(model, share=tmp_path / "copy")
    assert "is a rejected model. a.png lost its car." in capsys.readouterr().err
    assert foreseg.load(copy).description.rejected == ["A gate rejected it."]


def test_a_model_s_own_files_are_told_from_the_user_s(first_model, tmp_path):
    assert [foreign_files(path.parent) for path in V1.glob("*/model.json")] == [[]] * 3
    model = shutil.copytree(first_model("finetune"), tmp_path / "model")
    foreseg.info(model, json=model / "info.json")
    assert foreign_files(model) == []
    for name in (mine := ["README.md", "curves/plot.png", "model.onnx"]):
        (model / name).write_text("mine")
    assert foreign_files(model) == mine


def test_a_shared_copy_holds_no_ledger_and_no_list(first_model, tmp_path):
    model = foreseg.load(first_model("finetune"))
    state = {name: torch.ones(1) for name in ("ledger", "ledger.thumbnails", "sums")}
    parts = {"weights": model.read("weights"), "state": state}
    write_model(tmp_path / "model", model.description, parts, model.read_image_list())
    copy = foreseg.export(tmp_path / "model", share=tmp_path / "copy")
    assert list(foreseg.load(copy).read("state")) == ["sums"]
    assert foreseg.info(copy, images=True).images == [None]
