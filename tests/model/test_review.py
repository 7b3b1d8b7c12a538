import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from tiny import NEW, assert_same_model, cli, split_of, tiny

import foreseg
from foreseg import GateError
from foreseg.data import dataset, open_split
from foreseg.methods.registry import find_method
from foreseg.model.paired import predict_both
from foreseg.model.trials import in_folds, sample_for_review
from foreseg.networks.frozen_vit import FrozenViT

RED, GREEN, BLUE, GREY = (220, 30, 30), (30, 200, 30), (30, 30, 220), (128, 128, 128)


def stripes(colours, labels, seed):
    """Pairs of an image of four stripes, in a random order, and its mask."""
    rng = np.random.default_rng(seed)
    for _ in range(12):
        order = rng.permutation(4).repeat(16)[None].repeat(64, 0)
        yield (
            (np.array(colours)[order] + rng.integers(-20, 20, (64, 64, 3))).astype(np.uint8),
            np.array(labels)[order],
        )


METHODS = {
    "closed-form": tiny("closed-form", patches=64),
    "baseline": tiny(
        "baseline",
        output_stride=8,
        crop=64,
        image_size=64,
        batch_size=8,
        iterations=150,
        lr=0.05,
        later_lr=0.02,
        max_gradient_norm=1,
        alpha=2,
        iterations_per_class=120,
    ),
}


@pytest.fixture(scope="module", params=METHODS)
def lungs(request, tmp_path_factory):
    data = split_of(["lungs", "heart"], stripes([GREY, RED, GREEN, BLUE], [0, 1, 1, 2], seed=0))
    return foreseg.train(data, tmp_path_factory.mktemp("lungs") / "model", **METHODS[request.param])


def test_old_objects_may_lie_unlabelled_in_the_new_images(lungs, tmp_path):
    colours = [(240, 240, 0), RED, GREY, BLUE]
    data = split_of(["<b>rib</b>"], stripes(colours, [1, 0, 0, 0], seed=1))
    model = foreseg.add(lungs, data, tmp_path / "new")
    scores = foreseg.eval(
        model, split_of(["lungs", "heart", "<b>rib</b>"], stripes(colours, [3, 1, 0, 2], seed=2))
    )
    assert min(scores.iou.values()) > 50
    page = (tmp_path / "new-review.html").read_text()
    assert "&lt;b&gt;rib" in page
    assert "<b>rib" not in page
    assert "data:image/jpeg" in page
    assert str(tmp_path.parent) not in page


def test_a_carved_class_takes_its_pixels_and_passes_the_gate_once_declared(lungs, tmp_path):
    colours = [GREY, RED, GREEN, BLUE]
    data = split_of(["left"], stripes(colours, [0, 1, 0, 0], seed=1))
    model = foreseg.add(lungs, data, tmp_path / "new", carved={"left": "lungs"}, max_drop=30)
    scores = foreseg.eval(
        model, split_of(["lungs", "heart", "left"], stripes(colours, [0, 3, 1, 2], seed=2))
    )
    assert min(scores.iou.values()) > 60
    with pytest.raises(foreseg.ForesegError, match="Unknown old class 'liver'"):
        foreseg.add(lungs, data, tmp_path / "other", carved={"left": "liver"})


def test_the_gate_fails_a_model_that_forgets_and_trains_it_only_once(tmp_path, capsys):
    colours = [GREY, RED, GREEN, BLUE]
    old = split_of(["lungs"], stripes(colours, [0, 1, 0, 0], seed=0))
    first = foreseg.train(old, tmp_path / "first", **METHODS["baseline"])
    new = split_of(["heart"], stripes(colours, [0, 0, 0, 1], seed=1))
    for test in None, old:
        with pytest.raises(GateError, match=r"lungs dropped by .* more than 20"):
            foreseg.add(first, new, tmp_path / "new", method="finetune", max_drop=20, test=test)
    assert "Rejected" in (tmp_path / "new.rejected-review.html").read_text()
    capsys.readouterr()
    result = foreseg.add(first, new, tmp_path / "new", method="finetune")
    assert result.verdict.passed is None
    assert capsys.readouterr().err.splitlines()[1].startswith("lungs collapsed")
    assert_same_model(result, tmp_path / "new.rejected")
    assert not foreseg.load(result).description.rejected


@pytest.fixture(scope="module")
def organs(tmp_path_factory):
    data = split_of(["lungs", "heart"], stripes([GREY, RED, GREEN, BLUE], [0, 1, 1, 2], seed=0))
    return foreseg.train(data, tmp_path_factory.mktemp("organs") / "m", **METHODS["closed-form"])


def ribs(count):
    pairs = stripes([(240, 240, 0), RED, GREY, BLUE], [1, 0, 0, 0], seed=1)
    return split_of(["rib"], list(pairs)[:count])


def test_the_scores_of_few_images_are_those_of_models_that_lacked_each(organs, tmp_path):
    data, confusion = ribs(3), 0
    for left_out in data.samples:
        others = replace(data, samples=tuple(s for s in data.samples if s != left_out))
        alone = replace(data, samples=(left_out,))
        model = foreseg.add(organs, others, tmp_path / left_out.name, test=alone)
        confusion += foreseg.eval(model, alone).confusion
    right, true, predicted = confusion[3, 3], confusion[3].sum(), confusion[:, 3].sum()
    rib = foreseg.add(organs, data, tmp_path / "all").verdict.classes["rib"]
    expected = [100 * right / total for total in (true + predicted - right, predicted, true)]
    assert [rib.iou, rib.precision, rib.recall] == pytest.approx(expected, abs=0.1)


def test_one_image_gives_no_estimate(organs, tmp_path):
    result = foreseg.add(organs, ribs(1), tmp_path / "new")
    assert result.verdict.classes["rib"].iou is None
    assert "no estimate of the IoU of rib" in result.verdict.cautions[0]
    assert pickle.loads(pickle.dumps(result)).verdict == result.verdict
    assert (result, result / "model.json") == (tmp_path / "new", tmp_path / "new/model.json")
    with pytest.raises(GateError, match=r"(?s)no estimate.*where it stays"):
        foreseg.add(organs, ribs(1), result, min_iou=1)


def test_test_data_of_old_classes_leaves_the_new_one_its_estimate(organs, tmp_path):
    old = split_of(["lungs", "heart"], stripes([GREY, RED, GREEN, BLUE], [0, 1, 1, 2], seed=5))
    verdict = foreseg.add(organs, ribs(3), tmp_path / "new", test=old, min_iou=30).verdict
    assert (verdict.passed, verdict.images) == (True, 15)
    assert verdict.classes["heart"].iou_before == foreseg.eval(organs, old).iou["heart"]


def test_a_rejected_model_replaces_nothing_and_is_not_built_on(organs, tmp_path):
    out, report = foreseg.add(organs, ribs(2), tmp_path / "m"), tmp_path / "verdict.json"
    (tmp_path / "m.rejected").mkdir()
    (tmp_path / "m.rejected/notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*") if path.is_file()}
    left = split_of(["left"], stripes([GREY, RED, GREEN, BLUE], [0, 1, 0, 0], seed=0))
    with pytest.raises(GateError, match="lungs dropped") as caught:
        foreseg.add(organs, left, out, max_drop=5, overwrite=True, json=report)
    assert {path: path.read_bytes() for path in before} == before
    verdict, rejected = caught.value.verdict, tmp_path / "m.rejected-2"
    assert (verdict.passed, verdict.model) == (False, rejected)
    assert verdict.classes["lungs"].remembered_drop > 5
    assert json.loads(report.read_text()) == verdict.model_dump(mode="json")
    assert foreseg.load(rejected).description.rejected == verdict.problems
    assert "REJECTED: lungs dropped" in (rejected / "README.md").read_text()
    for command in foreseg.add, foreseg.prepare:
        with pytest.raises(foreseg.ForesegError, match=r"(?s)was rejected.*--allow-rejected"):
            command(rejected, ribs(1), tmp_path / "later")
    later = foreseg.add(rejected, ribs(1), tmp_path / "later", allow_rejected=True)
    assert not foreseg.load(later).description.rejected


def test_folds_keep_copies_and_neighbours_together_and_spread_each_class():
    def sample(key, *present):
        return SimpleNamespace(image_digest=key, present=frozenset(present))

    samples = [*(sample(n, 1) for n in range(10)), sample(0, 1), sample(10, 2), sample(11, 2)]
    folds = [[s.image_digest for s in fold] for fold in in_folds(samples)]
    assert folds == [[0, 0, 1, 10], [2, 3, 11], [4, 5], [6, 7], [8, 9]]


def test_add_writes_into_the_empty_folder_that_it_runs_in(organs, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    result = foreseg.add(organs, ribs(1), ".")
    assert (result, result.verdict.review) == (Path(), tmp_path / "here-review.html")
    assert foreseg.load(".").classes[-1] == "rib"


def test_a_folder_that_no_model_can_be_loaded_from_is_refused_at_once(organs, tmp_path):
    with pytest.raises(foreseg.ForesegError, match="not UTF-8"):
        foreseg.add(organs, ribs(1), tmp_path / "caf\udce9")
    assert not any(tmp_path.iterdir())


def test_a_model_whose_parts_were_emptied_is_not_already_trained(organs, tmp_path):
    model = foreseg.add(organs, ribs(1), tmp_path / "new")
    (model / "weights.safetensors").write_bytes(b"")
    with pytest.raises(foreseg.ForesegError, match=r"damaged.*--overwrite"):
        foreseg.add(organs, ribs(1), model)


def test_a_folder_with_no_splits_is_scored_whole(first_model, scenes, tmp_path):
    for kind in "images", "masks":
        (tmp_path / "data" / kind).mkdir(parents=True)
        for number, path in enumerate(sorted(scenes.glob(f"{kind}/*/*.png"))):
            shutil.copy(path, tmp_path / "data" / kind / f"{number}.png")
    shutil.copy(scenes / "classes.txt", tmp_path / "data")
    released = Path(__file__).parents[1] / "released/v1/closed-form"
    assert foreseg.eval(released, tmp_path / "data").images == 22
    result = cli("eval", first_model("closed-form"), tmp_path / "data")
    assert "trained on them: 16 images" in result.stderr
    assert result.stdout.startswith("6 images")


def test_train_ends_with_its_scores_on_val(scenes, tmp_path, capsys):
    model = foreseg.train(scenes, tmp_path / "m", **tiny("closed-form"))
    table = capsys.readouterr().out.splitlines()[1:]
    foreseg.eval(model, scenes)
    assert table == capsys.readouterr().out.splitlines()[1:] != []


@pytest.mark.parametrize(("train", "val"), [(16, 1), (16, 0), (1, 0)])
def test_add_ends_well_with_a_tiny_or_missing_val_split(first_model, scenes, tmp_path, train, val):
    data = shutil.copytree(scenes, tmp_path / "data")
    for split, kept in ("train", train), ("val", val):
        for path in data.glob(f"*/{split}/*.png"):
            if int(path.stem[-4:]) >= kept:
                path.unlink()
    foreseg.add(first_model("closed-form"), data, tmp_path / "new", max_drop=100, min_iou=0)
    page = (tmp_path / "new-review.html").read_text()
    assert "Passed" in page
    assert ("says little" if train == 1 else "left out in turn") in page


def test_a_review_of_no_images_passes_no_gate_unseen(first_model, scenes, tmp_path):
    nothing = replace(dataset.open_split(scenes, "val"), samples=())
    model, out = first_model("closed-form"), tmp_path / "new"
    with pytest.raises(GateError, match="No old class could be judged"):
        foreseg.add(model, scenes, out, classes="car", test=nothing, max_drop=100, ridge=0.1)
    page = (tmp_path / "new.rejected-review.html").read_text()
    assert "Passed" not in page
    assert "say nothing about house, tree, car" in page


def test_add_refuses_data_with_no_labelled_pixel(first_model, tmp_path):
    blank = split_of(["kite"], stripes([GREY] * 4, [0] * 4, seed=0))
    with pytest.raises(foreseg.ForesegError, match="has a pixel of any class"):
        foreseg.add(first_model("closed-form"), blank, tmp_path / "new")


def test_add_opens_its_data_and_the_old_weights_once(first_model, scenes, tmp_path):
    parent = first_model("closed-form")
    with (
        patch.object(dataset, "list_folder", wraps=dataset.list_folder) as listed,
        patch.object(foreseg.Model, "read", autospec=True, side_effect=foreseg.Model.read) as read,
    ):
        foreseg.add(
            parent, scenes, tmp_path / "new", classes=NEW, method=find_method("closed-form")
        )
    assert listed.call_count == 1
    parts = [call.args[1] for call in read.call_args_list if call.args[0].folder == parent]
    assert parts.count("weights") == 1


def test_add_takes_a_loaded_model_and_leaves_it_as_it_was(first_model, scenes, tmp_path):
    loaded, image = foreseg.load(first_model("baseline")), scenes / "images/val/val0000.png"
    before = loaded.predict(image, confidence=True)
    for name, model in {"loaded": loaded, "folder": loaded.folder}.items():
        foreseg.add(model, scenes, tmp_path / name, classes="kite")
    assert_same_model(tmp_path / "loaded", tmp_path / "folder")
    np.testing.assert_equal(loaded.predict(image, confidence=True), before)


def test_rare_labelled_images_are_all_reviewed():
    samples = [SimpleNamespace(name=str(n), present=n % 100 == 0) for n in range(3000)]
    chosen = sample_for_review(samples)
    assert sum(sample.present for sample in chosen) == 30
    assert 80 < len(chosen) < 120


def test_the_new_model_keeps_the_scores_that_eval_gives(first_model, scenes, tmp_path):
    model = foreseg.add(first_model("baseline"), scenes, tmp_path / "m", classes="kite")
    kept = foreseg.load(model).description.scores
    assert (kept.iou, kept.data) == (foreseg.eval(model, scenes).iou, scenes.name)


def test_no_score_is_kept_that_the_images_cannot_give(first_model, scenes, tmp_path):
    pairs = {
        name: [(s.read_image(), s.read_mask() == 5) for s in open_split(scenes, name).samples]
        for name in ("train", "val")
    }
    train, val = (split_of(["kite"], part) for part in pairs.values())
    seen = foreseg.add(first_model("baseline"), train, tmp_path / "a")
    assert foreseg.load(seen).description.scores is None
    unseen = foreseg.add(first_model("baseline"), train, tmp_path / "b", test=val)
    assert foreseg.load(unseen).description.scores.old is None
    assert "over 2 of 5 classes" in (unseen / "README.md").read_text()
    (unseen / "README.md").write_text("edited")
    foreseg.add(first_model("baseline"), train, unseen, test=val)
    assert (unseen / "README.md").read_text() == "edited"


def test_models_on_one_frozen_backbone_share_a_pass(first_model, scenes, tmp_path, monkeypatch):
    first = first_model("closed-form")
    models = [foreseg.load(m) for m in (first, foreseg.add(first, scenes, tmp_path / "m"))]
    samples, encoded, encode = open_split(scenes, "val").samples, [], FrozenViT.encode
    monkeypatch.setattr(FrozenViT, "encode", lambda n, x: encoded.append(len(x)) or encode(n, x))
    found = list(predict_both(*models, samples))
    assert sum(encoded) == len(found) == len(samples)
    for place, *masks in found:
        for model, mask in zip(models, masks, strict=True):
            assert np.mean(mask == model.predict(samples[place].read_image())) > 0.999
    assert any((old != new).any() for _, old, new in found)
