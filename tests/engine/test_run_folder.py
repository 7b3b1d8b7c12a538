import json

import pytest

from foreseg.engine.run_folder import differences, running, weights_entry
from foreseg.errors import ForesegError

RECIPE = {"method": "mine", "classes": ["cat"]}


def write_model(folder):
    folder.mkdir()
    (folder / "model.json").write_text("new")


def test_a_setting_that_an_older_recipe_lacks_is_its_default():
    assert differences({}, {"tau": 1}, {"tau": 1}) == ""
    assert differences({}, {"tau": 2}, {"tau": 1}) == "tau was 1, now 2"
    assert differences({}, {"revision": 2}) == "revision was 1, now 2"


def test_a_weights_file_counts_by_its_content(tmp_path):
    (file := tmp_path / "weights.pt").write_bytes(b"one")
    before = weights_entry(str(file))
    file.write_bytes(b"other")
    assert "weights_digest was" in differences(before, weights_entry(str(file)))
    assert differences({}, before) == ""  # version 0.1.0 did not record it
    assert weights_entry("random") == {}


def test_a_run_of_version_0_1_continues_under_a_later_revision(tmp_path, capsys):
    (folder := tmp_path / "m.unfinished").mkdir()
    (folder / "recipe.json").write_text(json.dumps(RECIPE))
    (folder / "checkpoint-main.safetensors").write_text("hours")
    now = RECIPE | {"revision": 2, "tau": 0.5, "weights_digest": "0"}  # a preset's, not the default
    with pytest.raises(ForesegError, match="method was"):
        running(tmp_path / "m", now | {"method": "other"}, overwrite=False).__enter__()
    with running(tmp_path / "m", now, overwrite=False, defaults={"tau": 1}) as run:
        assert run.checkpoint("main").read_text() == "hours"
    assert "older revision" in capsys.readouterr().err


def test_a_file_that_was_put_into_a_run_s_folder_stays(tmp_path):
    with running(tmp_path / "m", RECIPE, overwrite=True) as run:
        (run.path / "notes.txt").write_text("mine")
        run.publish(write_model, tmp_path / "m")
    assert [path.name for path in run.path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("name", [".git/HEAD", "recipe.json", "model/model.json"])
def test_a_folder_that_is_no_run_is_not_touched(tmp_path, name):
    (file := tmp_path / "m.unfinished" / name).parent.mkdir(parents=True)
    file.write_text('{"method": "bake"}')
    before = set(tmp_path.rglob("*"))
    with pytest.raises(ForesegError, match="in the way"):
        running(tmp_path / "m", RECIPE, overwrite=True).__enter__()
    assert set(tmp_path.rglob("*")) == before


def test_the_old_model_outlives_a_failure_to_put_the_new_one_in_place(tmp_path):
    write_model(out := tmp_path / "m")
    with pytest.raises(ForesegError), running(out, RECIPE, overwrite=True) as run:
        run.publish(lambda folder: None, out)
    assert (run.path / "replaced/model.json").exists()


def test_the_working_folder_is_filled_and_not_replaced(tmp_path, monkeypatch):
    (out := tmp_path / "here").mkdir()
    monkeypatch.chdir(out)
    for _ in range(2):
        with running(out, RECIPE, overwrite=True) as run:
            run.publish(write_model, out)
    assert out.samefile(".")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["here", "model.json"]
