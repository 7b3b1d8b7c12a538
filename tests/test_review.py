from types import SimpleNamespace

import numpy as np
import pytest
from tiny import split_of, tiny

import foreseg
from foreseg import GateError
from foreseg.review import Review

RED, GREEN, BLUE, GREY = (220, 30, 30), (30, 200, 30), (30, 30, 220), (128, 128, 128)


def fixed_model(classes, prediction):
    def map(items, read, finish):
        return (finish(item, np.array([prediction], np.int16)) for item in items)

    return SimpleNamespace(classes=["background", *classes], predictor=SimpleNamespace(map=map))


def review(carved):
    before = fixed_model(["cat", "cow", "owl"], [1, 1, 1, 1, 2, 2, 2, 2, 0, 0])
    after = fixed_model(["cat", "cow", "owl", "calf"], [1, 1, 1, 0, 2, 4, 4, 4, 4, 0])
    truth = [[2, 2, 2, 2, 0, 1, 1, 1, 0, 0]]
    return Review(
        before, after, split_of(["calf", "cat"], [(np.zeros((1, 10, 3), np.uint8), truth)]), carved
    )


def test_iou_where_there_are_labels_and_agreement_where_not():
    found = review({})
    assert found.rows == [
        ("cat", 100, 75, None, "background 25%"),
        ("cow", None, None, 25, "calf 75%"),
        ("calf", None, 75, None, ""),
    ]
    assert found.unjudged == ["owl"]
    assert [[row.name for row in found.failures(limit)] for limit in (10, 25, 80)] == [
        ["cat", "cow"],
        ["cow"],
        [],
    ]


def test_a_declared_carving_is_shown_but_costs_nothing():
    assert review({4: 2}).rows[1] == ("cow", None, None, 100, "calf 75% (intended)")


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


def test_the_gate_fails_a_model_that_forgets_and_keeps_it_for_inspection(tmp_path):
    colours = [GREY, RED, GREEN, BLUE]
    old = split_of(["lungs"], stripes(colours, [0, 1, 0, 0], seed=0))
    first = foreseg.train(old, tmp_path / "first", **METHODS["baseline"])
    new = split_of(["heart"], stripes(colours, [0, 0, 0, 1], seed=1))
    for test in None, old:
        with pytest.raises(GateError, match="more than 20 points: lungs by"):
            foreseg.add(first, new, tmp_path / "new", method="finetune", max_drop=20, test=test)
    assert foreseg.load(tmp_path / "new").classes[-1] == "heart"
    assert "Failed: lungs" in (tmp_path / "new-review.html").read_text()
