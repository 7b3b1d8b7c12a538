"""What must hold for any method."""

import copy
import hashlib

import numpy as np
import pytest
import torch
from tiny import NEW, OLD, assert_same_model, begun, split_of, tensors_of, tiny

import foreseg
from foreseg.checkpoint import Checkpoint
from foreseg.data import IGNORE, open_split
from foreseg.hardware import Hardware
from foreseg.loop import Update
from foreseg.methods import METHODS
from foreseg.methods.looping import LoopMethod

CONTINUAL = [name for name, method in METHODS.items() if method.continual]
LOOPING = [name for name in CONTINUAL if issubclass(METHODS[name], LoopMethod)]


def noise(seed=0):
    return np.random.default_rng(seed).integers(0, 256, (40, 56, 3), dtype=np.uint8)


def one_pixel(rest):
    mask = np.full((40, 56), rest)
    mask[0, 0] = 1
    return mask


DEGENERATE = {
    "all ignored": [(noise(), one_pixel(IGNORE))],
    "all of the new class": [(noise(i), np.ones((40, 56))) for i in range(3)],
    "flat": [(np.zeros((40, 56, 3), np.uint8), one_pixel(0))],
    "one pixel": [(noise()[:1, :1], np.ones((1, 1)))],
}


@pytest.mark.parametrize("method", CONTINUAL)
def test_a_step_appends_its_classes_and_leaves_its_input_alone(
    method, first_model, scenes, tmp_path
):
    parent = first_model(method)
    before = {path: hashlib.sha256(path.read_bytes()).digest() for path in parent.iterdir()}
    model = foreseg.load(foreseg.add(parent, scenes, tmp_path / "new", classes="kite,balloon"))
    assert model.classes == ["background", "house", "tree", "car", "kite", "balloon"]
    assert model.predict(noise()).shape == (40, 56)
    assert before == {path: hashlib.sha256(path.read_bytes()).digest() for path in parent.iterdir()}


@pytest.mark.parametrize("method", CONTINUAL)
def test_a_known_class_keeps_its_id_whatever_the_new_data_numbers_it(method, first_model, tmp_path):
    data = split_of(["Tree"], [(noise(i), one_pixel(1)) for i in range(2)])
    model = foreseg.load(foreseg.add(first_model(method), data, tmp_path / "new"))
    assert model.classes == ["background", "house", "tree", "car"]


@pytest.mark.parametrize("case", DEGENERATE)
@pytest.mark.parametrize("method", CONTINUAL)
def test_degenerate_steps_stay_finite(method, case, first_model, tmp_path, capsys):
    data = split_of(["thing"], DEGENERATE[case])
    first = foreseg.train(data, tmp_path / "first", **tiny(method))
    later = foreseg.add(first_model(method), data, tmp_path / "later")
    assert all(t.isfinite().all() for model in (first, later) for t in tensors_of(model).values())
    assert "non-finite" not in capsys.readouterr().err


@pytest.mark.parametrize("method", CONTINUAL)
def test_hidden_labels_have_no_effect(method, scenes, first_model, tmp_path):
    split = open_split(scenes, "train")
    pairs = [(sample.read_image(), sample.read_mask()) for sample in split.samples]
    for name, hidden in ("first", [4, 5]), ("later", [1, 2, 3]):
        erased = [(image, np.where(np.isin(mask, hidden), 0, mask)) for image, mask in pairs]
        models = []
        for number, data in enumerate(split_of(split.classes[1:], p) for p in (pairs, erased)):
            out = tmp_path / f"{name}{number}"
            if name == "first":
                models.append(foreseg.train(data, out, classes=OLD, **tiny(method)))
            else:
                models.append(foreseg.add(first_model(method), data, out, classes=NEW))
        assert_same_model(*models)


@pytest.mark.parametrize("method", LOOPING)
def test_a_resumed_step_equals_an_unbroken_one(
    method, first_model, scenes, tmp_path, monkeypatch, capsys
):
    def add(out):
        settings = {"iterations_per_class": 9, "checkpoint_seconds": 0}
        return foreseg.add(first_model(method), scenes, tmp_path / out, classes=NEW, **settings)

    def save_and_die(self, done, save=Checkpoint.save):
        save(self, done)
        raise KeyboardInterrupt

    monkeypatch.setattr("foreseg.loop.CHECK_EVERY", 10)  # in the middle of an epoch
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_die)
        with pytest.raises(KeyboardInterrupt):
            add("broken")
    assert_same_model(add("broken"), add("unbroken"))
    assert "Continuing from iteration 10 of 27" in capsys.readouterr().err


@pytest.mark.parametrize("method", LOOPING)
def test_the_teacher_and_frozen_statistics_never_change(method, first_model, scenes, tmp_path):
    learner, batches = begun(
        tiny(method), open_split(scenes, "train"), tmp_path, first_model(method), [4]
    )
    student = learner.network
    teachers = [network for network in learner.networks() if network is not student]

    def fixed():
        return [dict(student.named_buffers()), *(teacher.state_dict() for teacher in teachers)]

    before, parameters = copy.deepcopy((fixed(), list(learner.parameters())))
    update = Update(learner, batches)
    update.set_lr(0.1)
    for canvases in batches.training(range(2)):
        update(canvases)
    torch.testing.assert_close(fixed(), before, rtol=0, atol=0)
    assert not all(map(torch.equal, parameters, learner.parameters()))


@pytest.mark.parametrize("method", LOOPING)
def test_an_iteration_reads_no_value_on_the_host(method, first_model, scenes, tmp_path):
    """Tensors on the meta device have shapes but no values, as if in a graph being captured."""
    learner, batches = begun(
        tiny(method), open_split(scenes, "train"), tmp_path, first_model(method), [4]
    )
    meta = Hardware(torch.device("meta"), torch.float32)
    for module in learner, *learner.networks():
        meta.place(module)
    canvases = next(batches.training(range(1))).to(meta.device)
    sum(learner(batches.crop(canvases)).values()).backward()
    assert all(p.grad.is_meta for p in learner.parameters() if p.requires_grad)
