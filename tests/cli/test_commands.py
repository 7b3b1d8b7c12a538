import json
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import NEW, OLD, cli, command, flags, split_of, tiny

import foreseg
from foreseg import ForesegError
from foreseg.data import open_split
from foreseg.engine.metrics import count_pixels
from foreseg.methods.closed_form import ClosedForm
from foreseg.model.scoring import centre_crops


@pytest.fixture(scope="module")
def model(scenes, tmp_path_factory):
    """A model trained long enough to predict more than the background."""
    settings = tiny("baseline", crop=64, image_size=96, iterations=80, lr=0.1)
    return foreseg.train(scenes, tmp_path_factory.mktemp("model") / "m", classes=OLD, **settings)


def test_train_add_eval_and_predict(scenes, tmp_path):
    first, second, scores = tmp_path / "first", tmp_path / "second", tmp_path / "scores.json"
    results = [
        cli("train", scenes, "--out", first, "--classes", OLD, *flags(tiny("prelearn"))),
        cli("add", first, scenes, "--out", second, "--classes", NEW, "--epochs", 1),
        cli("predict", second, scenes / "images", "--out", tmp_path / "p", "--overlays"),
        cli("eval", second, scenes, "--json", scores),
    ]
    assert [result.returncode for result in results] == [0] * 4
    saved = json.loads(scores.read_text())
    assert list(saved["iou"]) == json.loads((second / "model.json").read_text())["classes"]
    assert f"{saved['miou']:.1f}" in results[-1].stdout
    assert Image.open(tmp_path / "p/val/val0000.png").size == (128, 128)
    assert Image.open(tmp_path / "p/overlays/val/val0000.jpg").mode == "RGB"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere", "nowhere"),
        ("train DATA --classes hose", "Did you mean 'house'"),
        ("train DATA --classes car,car", "'car' is listed twice"),
        ("train DATA --method prelean", "Did you mean 'prelearn'"),
        ("train DATA --set epochs", "name=value"),
        ("train DATA --set out=x", "out"),
        ("train DATA --set data=x", "data"),
        ("train DATA --epochs 1 --set epochs=2", "epochs is given twice"),
        ("train DATA --set quiet=true", "Unknown setting 'quiet'"),
        ("train DATA --config missing.yaml", "missing.yaml"),
        ("add nowhere DATA", "nowhere is not a model folder"),
        ("benchmark DATA --setup 2-2", "2-2 does not fit 5 classes"),
        ("benchmark DATA --setup 4-1 --method joint --set beta=1", "'beta'"),
        ("benchmark DATA --setup 4-1 --method joint,joint", "listed twice"),
    ],
)
def test_bad_input_ends_with_status_2_before_any_work(scenes, tmp_path, arguments, message):
    words = [scenes if word == "DATA" else word for word in arguments.split()]
    result = cli(*words, "--out", tmp_path / "out")
    assert result.returncode == 2
    assert message in result.stderr
    assert not list(tmp_path.iterdir())


def test_a_failed_gate_ends_with_status_1_and_keeps_the_model(model, scenes, tmp_path):
    forgetting = "--classes", "kite", "--method", "finetune", "--set", "later_lr=0.5"
    result = cli("add", model, scenes, "--out", tmp_path / "m", *forgetting, "--max-drop", 0)
    assert result.returncode == 1
    assert "points, more than 0." in result.stderr.partition("Failed:")[2]
    assert not (tmp_path / "m").exists()
    assert foreseg.load(tmp_path / "m.rejected").classes[-1] == "kite"


@pytest.mark.parametrize("words", [["--quiet", "eval"], ["eval", "--quiet"]])
def test_quiet_keeps_only_results_warnings_and_errors(model, scenes, monkeypatch, words):
    monkeypatch.setattr("foreseg.runtime.console.SECONDS_BETWEEN_PROGRESS_LINES", 0)
    quiet, usual = cli(*words, model, scenes), cli("eval", model, scenes)
    assert "Evaluating: 6/6" in usual.stderr
    assert quiet.stderr == "Not in the model, so scored as background: balloon, kite.\n"
    assert quiet.stdout == usual.stdout != ""
    assert cli(*words, "nowhere", scenes).stderr.startswith("Error: nowhere is not a model")


def test_a_fresh_process_predicts_what_the_trained_network_does(model, scenes, tmp_path):
    assert command("predict", model, scenes / "images/val", "--out", tmp_path).returncode == 0
    network = foreseg.load(model).read_network().eval()
    for path in (scenes / "images/val").iterdir():
        image = torch.tensor(
            np.asarray(Image.open(path).resize((64, 64), Image.Resampling.BILINEAR))
        )
        logits = F.interpolate(network(image.permute(2, 0, 1)[None]).logits, 128, mode="bilinear")
        assert (
            np.mean(np.asarray(Image.open(tmp_path / path.name)) == logits.argmax(1).numpy())
            > 0.999
        )


def test_eval_counts_what_predict_gives(model, scenes):
    loaded, samples = foreseg.load(model), open_split(scenes, "val").samples
    truths = [np.where(s.read_mask() > 3, 0, s.read_mask()) for s in samples]
    expected = sum(
        count_pixels(t, loaded.predict(s.read_image()), 4)
        for t, s in zip(truths, samples, strict=True)
    )
    scores = foreseg.eval(model, scenes)
    assert np.abs(scores.confusion - expected).sum() < 10
    assert np.count_nonzero(expected.sum(0)) > 1


def test_data_that_labels_one_class_is_no_evidence_on_the_others(model, scenes):
    pairs = [(s.read_image(), s.read_mask() == 3) for s in open_split(scenes, "val").samples]
    partial, full = foreseg.eval(model, split_of(["car"], pairs)), foreseg.eval(model, scenes)
    assert partial.iou["car"] == full.iou["car"]
    assert partial.iou["tree"] is None
    assert partial.false_positives["tree"] == full.confusion[3, 2]
    with pytest.raises(ForesegError, match="labels none of the model's classes"):
        foreseg.eval(model, split_of(["zebra"], pairs))


@pytest.mark.parametrize("shape", [(1, 1), (3, 2000), (97, 131)])
def test_a_mask_has_its_image_s_size(model, shape):
    assert foreseg.load(model).predict(np.zeros((*shape, 3), np.uint8)).shape == shape


def test_predict_never_replaces_an_input_or_writes_one_mask_twice(model, scenes, tmp_path):
    images = shutil.copytree(scenes / "images/val", tmp_path / "images")
    with pytest.raises(ForesegError, match="would replace the image"):
        foreseg.predict(model, images, images)
    assert len(foreseg.predict(model, images, images / "masks")) == 6
    assert len(foreseg.predict(model, images, images / "masks")) == 6
    Image.open(images / "val0001.png").save(images / "val0001.jpg")
    with pytest.raises(ForesegError, match=r"val0001\.jpg and .*val0001\.png"):
        foreseg.predict(model, images, tmp_path / "out")


def test_the_paper_s_test_view_drops_the_ends_of_the_long_side():
    mask = np.arange(8)[None].repeat(4, 0)
    (sample,) = centre_crops(
        split_of("abcdefg", [(np.zeros((4, 8, 3), np.uint8), mask)]).samples, 8
    )
    assert sample.read_image().shape == (8, 8, 3)
    assert sample.read_mask()[0].tolist() == [2, 2, 3, 3, 4, 4, 5, 5]


def test_the_demo_shows_forgetting_and_its_cure(tmp_path, monkeypatch):
    monkeypatch.setattr(ClosedForm, "defaults", lambda *_: tiny("closed-form"))
    monkeypatch.setattr("foreseg.studies.protocol.TEST_CROP", 64)
    page = foreseg.demo(tmp_path, iterations=150, crop=64, scored="last")
    runs = {
        r["method"]: r for r in json.loads((tmp_path / "study/results.json").read_text())["runs"]
    }
    assert runs["finetune"]["old"] < 35
    assert min(runs["baseline"]["old"], runs["prelearn"]["old"]) > 55
    assert runs["prelearn"]["new"] > runs["baseline"]["new"]
    html = page.read_text()
    assert f"{runs['prelearn']['new']:.1f}" in html
    assert html.count('alt="prelearn"') == html.count('alt="predicted"') == 6
    last = foreseg.load(tmp_path / "second").description.lineage[-1]
    assert (last.method, last.images, [*last.added]) == ("closed-form", 1, ["balloon"])


def test_the_demo_goes_on_without_the_default_backbone(tmp_path, monkeypatch, capsys):
    absent = tiny("closed-form", weights=str(tmp_path / "absent.safetensors"))
    monkeypatch.setattr(ClosedForm, "defaults", lambda *_: absent)
    monkeypatch.setattr("foreseg.api.demo.SCENES", {"train": 8, "val": 2})
    page = foreseg.demo(tmp_path, iterations=2, iterations_per_class=1, crop=32, scored="last")
    assert "The default method is left out" in capsys.readouterr().err
    assert "could not be downloaded" in page.read_text()


def test_a_model_of_one_class_has_a_report(scenes, tmp_path):
    model = foreseg.train(scenes, tmp_path / "m", classes="car", **tiny("finetune"))
    assert "Feature fitness" in foreseg.report(model, data=scenes, images=1).read_text()
