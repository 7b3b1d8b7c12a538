"""Folders from version 0.1.0 hold settings that their methods no longer have.

`written_by_v1.json` has what that version wrote for the study below: each method's entry in
`study.json`, its saved settings, and its first two recipes without the digests of data and parent.
"""

import json
from pathlib import Path

import pytest

import foreseg
from foreseg.methods import find_method
from foreseg.model.step_trainer import StepTrainer
from foreseg.runtime.cache import digest

V1 = json.loads(Path(__file__).with_name("written_by_v1.json").read_text())


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("method", V1)
def test_a_study_from_version_1_continues(method, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr(find_method(method), "revision", 1)  # or it would rightly start again
    monkeypatch.setattr(find_method("prelearn"), "revision", 1)
    known = find_method(method).schema.model_fields
    as_then = V1[method]["settings"] | {"warm_up": 0, "max_prior_shift": 0, "other_images": True}

    def study():
        settings = {"method": method} | {k: v for k, v in as_then.items() if k in known}
        foreseg.benchmark(scenes, tmp_path, setup="3-1", scored="last", **settings)

    study()
    v1, step = V1[method], tmp_path / method / "3-1-seed0/step01"
    description = read(step / "model.json")
    first, later = (record["recipe"] for record in description["lineage"])
    # The digest of a first step's recipe names its folder, so even the order must be as it was.
    newer = "data", "parent", "segmenter", "other_images"  # the last two came with a revision
    assert [i for i in first.items() if i[0] not in newer] == [*v1["first"].items()]

    later |= v1["later"]
    (step / "model.json").write_text(json.dumps(description | {"settings": v1["settings"]}))
    record = read(tmp_path / "study.json") | {"methods": {method: v1["study"]}}
    (tmp_path / "study.json").write_text(json.dumps(record))
    recipe = read(step.with_name("step02") / "model.json")["lineage"][-1]["recipe"]
    unfinished = step.with_name("step02.unfinished")
    step.with_name("step02").rename(tmp_path / "aside")
    unfinished.mkdir()
    recipe |= v1["later"] | {"classes": recipe["classes"], "parent": digest(later)}
    (unfinished / "recipe.json").write_text(json.dumps(recipe))

    begun, begin = [], StepTrainer.begin
    monkeypatch.setattr(StepTrainer, "begin", lambda s, *a: begun.append(s.names) or begin(s, *a))
    study()
    assert begun == [["kite"]]
    added = foreseg.add(step, scenes, tmp_path / "added", classes="kite")
    assert foreseg.load(added).classes[-1] == "kite"


@pytest.mark.parametrize(
    ("method", "name", "value"),
    [("ssul", "freeze_norm", True), ("prelearn-stats", "later_lr", 1)],
)
def test_giving_one_is_a_warning(method, name, value, first_model, scenes, tmp_path, capsys):
    given = {name: value, "epochs": 1}
    model = foreseg.add(first_model(method), scenes, tmp_path / "m", classes="kite", **given)
    assert f"{method} does not use {name}" in capsys.readouterr().err
    assert name not in read(model / "model.json")["settings"]
