import json
import re
import shutil
from types import SimpleNamespace

import pytest
import timm
import yaml
from markdown_it import MarkdownIt
from safetensors.torch import save_file
from tiny import NEW, OLD, cli, tiny

import foreseg
from foreseg import ForesegError
from foreseg.model.card import card
from foreseg.model.description import ModelDescription
from foreseg.model.folder import write_description

COMMIT = "c" * 40


@pytest.fixture(scope="module")
def private(scenes, tmp_path_factory):
    """A model of two steps, with stored images and with paths in its settings."""
    home = tmp_path_factory.mktemp("secret-home")
    save_file(timm.create_model("test_resnet").state_dict(), home / "start.safetensors")
    for name in OLD.split(","):
        shutil.copytree(scenes / "images/val", home / "replay" / name)
    settings = tiny("recall", weights=home / "start.safetensors", memory=3)
    first = foreseg.train(scenes, home / "first", classes=OLD, **settings)
    return foreseg.add(first, scenes, home / "second", classes="balloon", replay=home / "replay")


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_a_shared_copy_has_no_image_and_no_path_and_still_learns(private, scenes, tmp_path):
    assert {"memory.safetensors", "images.json", "curves"} < names_in(private)
    assert "secret-home" in (private / "model.json").read_text()
    assert "secret-home" not in (private / "README.md").read_text()
    assert "holds 3 of its training images" in (private / "README.md").read_text()

    copy = foreseg.export(private, share=tmp_path / "copy")
    assert names_in(tmp_path) == {"copy"}
    parts = {f"{part}.safetensors" for part in ("backbone", "weights", "state")}
    assert names_in(copy) == {"README.md", "model.json", *parts}
    assert not any(b"secret-home" in file.read_bytes() for file in copy.iterdir())
    assert "holds no training images" in (copy / "README.md").read_text()
    for part in parts:
        assert (copy / part).read_bytes() == (private / part).read_bytes()
    later = foreseg.add(copy, scenes, tmp_path / "later", classes="kite", method="finetune")
    assert foreseg.load(later).classes[-2:] == NEW.split(",")


def test_a_shared_copy_names_no_data_and_confirms_no_file(private, scenes, tmp_path):
    text = (private / "model.json").read_text()
    traces = {scenes.name, "start.safetensors", *re.findall("[0-9a-f]{32}", text)}
    assert len(traces) > 5
    assert all(trace in text for trace in traces)
    copy = foreseg.export(private, share=tmp_path / "copy")
    for file in "model.json", "README.md":
        assert not [trace for trace in traces if trace in (copy / file).read_text()]


def test_a_licence_in_the_card_is_never_lost(private, tmp_path):
    copy = foreseg.export(private, share=tmp_path / "copy")
    (copy / "README.md").write_text(text := (copy / "README.md").read_text() + "CC BY 4.0")
    write_description(copy, ModelDescription.read(copy))
    with pytest.raises(ForesegError, match=r"would delete README\.md"):
        foreseg.export(private, share=copy, overwrite=True)
    assert (copy / "README.md").read_text() == text


def test_images_are_shared_when_asked_for_and_a_copy_replaces_only_a_model(private, tmp_path):
    copy = foreseg.export(private, share=tmp_path / "copy", with_memory=True)
    assert (copy / "memory.safetensors").read_bytes() == (
        private / "memory.safetensors"
    ).read_bytes()
    assert foreseg.load(copy).settings.memory == 3
    with pytest.raises(ForesegError, match="--overwrite"):
        foreseg.export(private, share=copy)
    with pytest.raises(ForesegError, match="is not a model"):
        foreseg.export(private, share=tmp_path, overwrite=True)
    foreseg.export(private, share=copy, overwrite=True)
    assert "memory.safetensors" not in names_in(copy)


def test_scores_go_into_the_copy_and_stay_with_their_step(first_model, scenes, tmp_path, capsys):
    model = first_model("closed-form")
    before, scores = (model / "model.json").read_bytes(), foreseg.eval(model, scenes)
    assert foreseg.info(model, data=scenes).scores.iou == scores.iou
    copy = foreseg.export(model, share=tmp_path / "copy", data=scenes)
    assert (model / "model.json").read_bytes() == before
    assert f"| house | 1 | 1 | {scores.iou['house']:.1f} |" in (copy / "README.md").read_text()
    assert str(scenes.parent) not in (copy / "model.json").read_text()

    later = foreseg.add(copy, scenes, tmp_path / "later", classes=NEW)
    capsys.readouterr()
    foreseg.info(later, json=tmp_path / "info.json")
    shown = capsys.readouterr().out
    assert re.search(rf"1\. closed-form.* {scores.miou:.1f} on", shown)
    assert re.search(r"kite\W+5\W+2", shown)
    assert json.loads((tmp_path / "info.json").read_text())["lineage"][0]["scores"]["images"] == 6


def test_info_warns_of_stored_images_even_when_quiet(private):
    result = cli("info", private, "--quiet")
    assert "2. recall" in result.stdout
    assert "holds 3 of its training images" in result.stderr


def test_the_card_has_front_matter_and_shows_names_as_text(private):
    names = ["a|b", "<img src=x>", "[x](y)", "*a* `b` &amp;", "two\n# lines", "道路"]
    text = card(ModelDescription.read(private).model_copy(update={"classes": names}))
    _, front, body = text.split("---\n", 2)
    assert yaml.safe_load(front)["pipeline_tag"] == "image-segmentation"
    tokens = MarkdownIt().enable("table").parse(body)
    plain = [t.children[0].content for t in tokens if t.children and len(t.children) == 1]
    assert {name.replace("\n", " ") for name in names} <= set(plain)


@pytest.mark.parametrize("use", [foreseg.load, foreseg.info])
def test_a_newer_format_is_refused_before_anything_else_is_read(tmp_path, use):
    (tmp_path / "model.json").write_text('{"format_version": 99, "labels": {}}')
    with pytest.raises(ForesegError, match=r"format version 99.*Upgrade foreseg"):
        use(tmp_path)


@pytest.fixture
def hub(private, tmp_path, monkeypatch):
    """A Hub that holds "ada/streets", and records what is asked of it."""
    asked, snapshot = [], tmp_path / "cache" / COMMIT

    def snapshot_download(repository, revision, allow_patterns):
        asked.append((revision, *allow_patterns))
        if repository == "ada/other":
            return str(tmp_path)
        if repository != "ada/streets":
            error = OSError("Repository Not Found")
            error.response = SimpleNamespace(status_code=404)
            raise error
        snapshot.mkdir(parents=True, exist_ok=True)
        shutil.copy(private / allow_patterns[0], snapshot)
        return str(snapshot)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return asked


def test_a_hub_model_gives_only_the_files_needed_all_of_one_commit(hub, private, scenes, tmp_path):
    foreseg.info("ada/streets@v1")
    assert hub == [("v1", "model.json")]
    image = scenes / "images/val/val0000.png"
    assert (foreseg.predict("ada/streets", image) == foreseg.predict(private, image)).all()
    weights = [(COMMIT, "weights.safetensors"), (COMMIT, "backbone.safetensors")]
    assert hub[1:] == [(None, "model.json"), *weights]
    later = foreseg.add("ada/streets", scenes, "later", classes="kite", method="finetune")
    assert hub[4:] == [
        (None, "model.json"),
        (COMMIT, "memory.safetensors"),
        (COMMIT, "images.json"),
    ]
    assert len(foreseg.info(later).lineage) == 3


def test_a_mistyped_path_is_not_sent_to_the_hub(hub, tmp_path):
    (tmp_path / "ada").mkdir()
    for path in "modle", "ada/streets", "./runs/model", "a/b/c", "../model", tmp_path / "x/y":
        with pytest.raises(ForesegError, match="is not a model folder: it does not exist"):
            foreseg.load(path)
    (tmp_path / "runs/first").mkdir(parents=True)
    for use in foreseg.load, lambda name: foreseg.import_model(name, "out"):
        with pytest.raises(ForesegError, match=r"Did you mean runs/first\?"):
            use("rnus/first")
    assert not hub
    assert foreseg.info("hf:ada/streets").method == "recall"
    with pytest.raises(ForesegError, match=r"rnus/model is no folder here.*no such model"):
        foreseg.load("rnus/model")
    with pytest.raises(ForesegError, match="not a foreseg model"):
        foreseg.load("hf:ada/other")


def test_offline_the_hub_s_own_cache_serves(private, tmp_path, monkeypatch):
    repository = tmp_path / "models--ada--streets"
    shutil.copytree(private, repository / "snapshots" / COMMIT)
    (repository / "snapshots" / COMMIT / "state.safetensors").unlink()
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    model = foreseg.load("ada/streets")
    assert model.classes[-1] == "balloon"
    with pytest.raises(ForesegError, match=r"state\.safetensors of ada/streets"):
        model.read("state")
    with pytest.raises(ForesegError, match="out of reach"):
        foreseg.load("ada/elsewhere")


def test_overwriting_deletes_nothing_but_a_model(private, scenes, tmp_path):
    copy = foreseg.export(private, share=tmp_path / "clone")
    (copy / "LICENSE").write_text("mine")
    with pytest.raises(ForesegError, match="would delete LICENSE"):
        foreseg.export(private, share=copy, overwrite=True)
    with pytest.raises(ForesegError, match="would delete LICENSE"):
        foreseg.train(scenes, copy, overwrite=True, **tiny("finetune"))
    assert (copy / "LICENSE").read_text() == "mine"
