"""`prepare`, and adding classes to a model that was trained elsewhere."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from foreign_models import CLASSES, Plain, normalised
from tiny import NEW, OLD, assert_same_model, cli, command, split_of, tensors_of, tiny

import foreseg
from foreseg import ForesegError, GateError
from foreseg.data import IGNORE, open_split
from foreseg.methods.parts import codebook, linear_probe
from foreseg.model.folder import write_model

GREY, RED, GREEN, BLUE = (120, 120, 120), (220, 40, 40), (40, 200, 40), (40, 40, 220)
YELLOW, PINK = (230, 220, 40), (230, 60, 230)


def squares(colours, labels, count=4):
    """Images with a square of each colour on grey, and their masks."""
    rng, pairs = np.random.default_rng([count, *labels]), []
    for _ in range(count):
        image, mask = np.full((48, 100, 3), GREY), np.zeros((48, 100))
        for place, (colour, label) in enumerate(zip(colours, labels, strict=True)):
            top, left = rng.integers(4, 24), 2 + 24 * place
            image[top : top + 20, left : left + 20] = colour
            mask[top : top + 20, left : left + 20] = label
        pairs.append(((image + rng.integers(-15, 15, image.shape)).astype(np.uint8), mask))
    return pairs


EVERYTHING = split_of([*CLASSES[1:], "sun"], squares([RED, GREEN, BLUE, YELLOW], [1, 2, 3, 4]))
SUNS = split_of(["sun"], squares([YELLOW], [1], 6))


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """It knows red, green and blue squares, and takes yellow and pink ones for the background."""
    torch.manual_seed(0)
    pairs = squares([RED, GREEN, BLUE, YELLOW], [1, 2, 3, 0]) + squares([PINK], [0], 2)
    pixels = torch.cat([normalised(image) for image, _ in pairs])
    masks = torch.tensor(np.stack([mask for _, mask in pairs])).long()
    model = Plain(width=16)
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(60):
        optimiser.zero_grad()
        F.cross_entropy(F.interpolate(model(pixels), (48, 100), mode="bilinear"), masks).backward()
        optimiser.step()
    return foreseg.import_model(model, tmp_path_factory.mktemp("imported") / "m", classes=CLASSES)


@pytest.fixture(scope="module")
def photos(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for path in scenes.glob("**/images/**/*.*"):
        shutil.copy(path, folder / "-".join(path.relative_to(scenes).parts))
    return folder


def masks(model, split):
    return np.stack(foreseg.load(model).predict([s.read_image() for s in split.samples]))


def ious(model):
    found, truth = masks(model, EVERYTHING), np.stack([s.read_mask() for s in EVERYTHING.samples])
    return np.array(
        [
            ((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum()
            for c in range(1, 5)
        ]
    )


def test_a_class_is_added_from_images_that_show_no_old_one(imported, tmp_path, capsys):
    out = foreseg.add(imported, SUNS, tmp_path / "new", test=EVERYTHING)
    before, after = ious(imported), ious(out)
    assert before[:3].min() > 0.8
    assert after[3] > 0.75
    assert after[:3] == pytest.approx(before[:3], abs=0.02)
    printed = capsys.readouterr()
    assert "`foreseg prepare`" in printed.err
    assert "house" in printed.out
    old, new = (foreseg.load(model).read_network() for model in (imported, out))
    assert new.rows[:4].equal(old.rows)
    torch.testing.assert_close(new.backbone.state_dict(), old.backbone.state_dict(), rtol=0, atol=0)


def test_preparing_changes_no_pixel_and_its_images_become_negatives(imported, tmp_path):
    others = split_of([], squares([RED, GREEN, BLUE, PINK], [0, 0, 0, 0], 8))
    prepared = foreseg.prepare(imported, others, tmp_path / "prepared", max_change=0)
    assert np.array_equal(masks(prepared, EVERYTHING), masks(imported, EVERYTHING))
    state = foreseg.load(prepared).read("state")
    # In 8 images, each class fills a square of 20 × 20 of the 48 × 100 pixels.
    assert state["labelled"].sum(0)[1:].tolist() == pytest.approx([8 / 12] * 3, rel=0.2)
    assert state["areas"].sum().item() == pytest.approx(8, rel=1e-3)
    out = foreseg.add(prepared, SUNS, tmp_path / "new")
    assert ious(out).min() > 0.75
    assert (masks(out, others) == 4).mean() < 0.002


def test_a_class_claims_what_lay_unlabelled_in_the_prepared_images(imported, tmp_path):
    """Replayed as negatives at this weight, the unlabelled suns would leave nothing of it."""
    unlabelled = split_of([], squares([YELLOW, GREEN, YELLOW, RED], [0, 0, 0, 0], 8))
    prepared = foreseg.prepare(imported, unlabelled, tmp_path / "prepared")
    one = replace(SUNS, samples=SUNS.samples[:1])
    out = foreseg.add(prepared, one, tmp_path / "new", replay_weight=500)
    assert ious(out).min() > 0.7


@pytest.mark.parametrize(("name", "colour"), [("sun", (230, 160, 40)), ("house", (220, 80, 40))])
def test_hard_negatives_remove_a_false_positive(name, colour, imported, tmp_path):
    """The model has entries of suns, and of houses nothing but its row."""
    before = foreseg.add(imported, SUNS, tmp_path / "before")
    index = foreseg.load(before).classes.index(name)
    look_alikes = split_of([name], squares([colour], [0]))
    after = foreseg.add(before, look_alikes, tmp_path / "after", classes=name)
    wrong = [(masks(model, look_alikes) == index).mean() for model in (before, after)]
    assert wrong[0] > 0.03
    assert wrong[1] < wrong[0] / 5
    assert all(tensor.isfinite().all() for tensor in tensors_of(after).values())
    assert ious(after)[1:].min() > 0.6


def test_the_codebook_is_bounded_and_keeps_all_the_area(imported, tmp_path, monkeypatch):
    monkeypatch.setattr(codebook.Codebook.compress, "__defaults__", (slice(None), 20))
    monkeypatch.setattr(linear_probe, "POINTS", 64)  # so every other image is segmented
    state = foreseg.load(foreseg.prepare(imported, EVERYTHING, tmp_path / "new")).read("state")
    assert {len(tensor) for tensor in state.values()} == {20}
    assert state["labelled"].sum(0).tolist() == pytest.approx([3, *[1 / 3] * 3], rel=0.2)


def test_version_1_s_gaussians_become_entries(imported, tmp_path, capsys):
    others = split_of([], squares([RED, GREEN, BLUE, PINK], [0, 0, 0, 0], 8))
    model = foreseg.load(foreseg.prepare(imported, others, tmp_path / "prepared"))
    entries = model.read("state")
    means, counts = entries["means"][:64], entries["areas"][:64]
    gaussians = {
        "classes": entries["labelled"][:64].argmax(1),
        "counts": counts,
        "means": means,
        "covariances": 1e-3 * torch.eye(means.shape[1]).repeat(len(means), 1, 1),
    }
    parts = {"weights": model.read("weights"), "state": gaussians}
    (old := tmp_path / "old").mkdir()
    write_model(old, description=model.description, parts=parts, images=model.read_image_list())
    out = foreseg.add(old, SUNS, tmp_path / "new")
    assert "`foreseg prepare` on its earlier images" in capsys.readouterr().err
    assert ious(out).min() > 0.75
    assert (masks(out, others) == 4).mean() < 0.002
    assert foreseg.load(out).read("state")["areas"].sum() == pytest.approx(2 + 6, rel=1e-3)


def test_a_class_is_carved_out_of_an_old_one_and_a_known_one_keeps_its_id(imported, tmp_path):
    data = split_of(["barn", "Tree"], squares([RED, (150, 0, 0), GREEN], [0, 1, 2]))
    out = foreseg.add(imported, data, tmp_path / "new", carved={"barn": "house"})
    assert foreseg.load(out).classes == [*CLASSES, "barn"]
    found, truth = masks(out, data), np.stack([s.read_mask() for s in data.samples])
    assert (found[truth == 1] == 4).mean() > 0.7
    assert (found[truth == 2] == 2).mean() > 0.8
    assert ious(out)[0] > 0.7


def test_a_large_image_is_read_in_parts_that_add_up(imported, tmp_path, monkeypatch):
    monkeypatch.setattr(linear_probe, "LONGEST_SIDE", 40)
    out = foreseg.add(imported, SUNS, tmp_path / "new")
    areas = foreseg.load(out).read("state")["labelled"].sum(0)
    assert (areas[-1].item(), areas.sum().item()) == pytest.approx((0.5, 6), rel=0.05)
    assert ious(out)[3] > 0.7


@pytest.mark.parametrize("rest", [IGNORE, 0, 1])
def test_degenerate_steps_stay_finite(rest, imported, tmp_path):
    mask = np.full((40, 56), rest)
    mask[0, 0] = 1
    flat = np.zeros((40, 56, 3), np.uint8)
    data = split_of(["thing"], [(flat, mask), (flat[:1, :1], np.full((1, 1), IGNORE))])
    first = foreseg.add(imported, data, tmp_path / "first")
    second = foreseg.add(first, SUNS, tmp_path / "second")
    assert all(t.isfinite().all() for model in (first, second) for t in tensors_of(model).values())


@pytest.mark.parametrize("method", ["baseline", "mib"])
def test_loop_methods_fine_tune_an_imported_model(method, imported, tmp_path):
    settings = {"method": method, "batch_size": 2, "iterations_per_class": 2}
    settings |= {"warm_up": 0, "ample_share": 0}  # or some moves would round to nothing
    tuned = foreseg.add(imported, SUNS, tmp_path / "tuned", **settings)
    before, after = (foreseg.load(model).read_network().backbone for model in (imported, tuned))
    assert not any(map(torch.equal, before.parameters(), after.parameters()))
    assert all(map(torch.equal, before.buffers(), after.buffers()))
    back = foreseg.add(tuned, SUNS, tmp_path / "back", method="prelearn-stats")
    assert ious(back).min() > 0.7


def test_methods_that_need_their_own_network_are_refused(imported, tmp_path):
    with pytest.raises(ForesegError, match="Choose a --method from: prelearn-stats, prelearn, b"):
        foreseg.add(imported, SUNS, tmp_path / "new", method="plop")


def test_a_fine_tuned_model_gets_the_statistics_that_it_lacks(
    first_model, scenes, photos, tmp_path
):
    first = first_model("finetune")
    with pytest.raises(ForesegError, match="`foreseg prepare MODEL IMAGES"):
        foreseg.add(first, scenes, tmp_path / "new", classes=NEW, method="prelearn-stats")
    result = cli("prepare", first, photos, "--out", tmp_path / "prepared", "--max-change", 0)
    assert result.returncode == 0, result.stderr
    assert "0.00% of the pixels changed class" in result.stderr
    again = foreseg.prepare(tmp_path / "prepared", photos, tmp_path / "again", max_change=0)
    once, twice = (tensors_of(m)["state.areas"].sum() for m in (tmp_path / "prepared", again))
    assert (once.item(), twice.item()) == pytest.approx((22, 44), rel=1e-3)  # in images
    lineage = foreseg.load(
        foreseg.add(again, scenes, tmp_path / "new", classes=NEW)
    ).description.lineage
    assert [(step.method, len(step.added)) for step in lineage] == [
        ("finetune", 3),
        *[("prelearn-stats", 0)] * 2,
        ("prelearn-stats", 2),
    ]


def test_the_paper_s_method_learns_its_auxiliary_classifier(scenes, photos, tmp_path):
    first = foreseg.train(scenes, tmp_path / "first", classes=OLD, **tiny("baseline", memory=3))
    settings = {"method": "prelearn", "epochs": 2, "min_confidence": 0, "auxiliary_classes": 4}
    prepared = foreseg.prepare(first, photos, tmp_path / "prepared", max_change=100, **settings)
    before, after = tensors_of(first), tensors_of(prepared)
    assert after["state.auxiliary.weight"].any()
    assert all(after[name].equal(before[name]) for name in before if name.startswith("memory."))
    model = foreseg.load(foreseg.add(prepared, scenes, tmp_path / "new", classes=NEW))
    assert (model.settings.iterations_per_class, model.settings.auxiliary_classes) == (3, 4)


def test_a_model_that_moved_too_far_is_rejected(imported, tmp_path):
    settings = {
        "method": "prelearn",
        "epochs": 2,
        "batch_size": 2,
        "later_lr": 0.05,
        "ample_share": 0,
    }
    with pytest.raises(GateError, match=r"more than 0\.001%") as caught:
        foreseg.prepare(imported, EVERYTHING, tmp_path / "new", max_change=0.001, **settings)
    assert list(tmp_path.iterdir()) == [tmp_path / "new.rejected"]
    changed = masks(tmp_path / "new.rejected", EVERYTHING) != masks(imported, EVERYTHING)
    assert caught.value.verdict.changed == pytest.approx(100 * changed.mean())


def test_a_loaded_model_s_own_statistics_take_in_more_images(first_model, photos, tmp_path):
    first = first_model("prelearn-stats")
    prepared = foreseg.prepare(foreseg.load(first), photos, tmp_path / "prepared", max_change=0)
    before, after = (tensors_of(model)["state.areas"].sum() for model in (first, prepared))
    assert (after - before).item() == pytest.approx(22, rel=0.01)  # in images


def test_closed_form_enters_each_image_once(first_model, scenes, photos, tmp_path):
    first = first_model("closed-form")
    prepared = foreseg.prepare(first, photos, tmp_path / "prepared", max_change=100)
    assert [tensors_of(model)["state.patch.images"][0] for model in (first, prepared)] == [16, 22]


def test_labels_have_no_effect(imported, scenes, tmp_path, capsys):
    whole = foreseg.prepare(imported, scenes, tmp_path / "whole")
    assert "Left out as labels" in capsys.readouterr().err
    assert foreseg.load(whole).description.lineage[-1].images == 22
    train = open_split(scenes, "train")
    blank = split_of([], [(s.read_image(), 0 * s.read_mask()) for s in train.samples])
    assert_same_model(
        *(
            foreseg.prepare(imported, data, tmp_path / str(len(data.classes)))
            for data in (train, blank)
        )
    )


def test_what_cannot_be_prepared_says_why(first_model, imported, photos, tmp_path):
    for name in "a.jpg", "b.jpg":
        (tmp_path / name).write_bytes(b"")
    for model, images, settings, message in [
        (first_model("ssul"), photos, {}, "Use `foreseg add` on it as it is"),
        (imported, photos, {"method": "mib"}, "from: prelearn-stats, prelearn"),
        (imported, photos, {"memory": 5}, "Leave out memory"),
        (imported, photos, {"max_change": -1}, "0 or more"),
        (imported, tmp_path, {}, r"(?s)2 problems.*a\.jpg.*b\.jpg"),
    ]:
        with pytest.raises(ForesegError, match=message):
            foreseg.prepare(model, images, tmp_path / "new", **settings)
    with pytest.raises(ForesegError, match="the input, which never changes"):
        foreseg.prepare(imported, photos, imported, overwrite=True)


def test_two_ranks_add_what_one_adds(imported, scenes, tmp_path):
    torchrun = sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"
    loopback = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    arguments = "add", imported, scenes, "--out", tmp_path / "two", "--classes", NEW
    result = command("-m", "foreseg", *arguments, launcher=(*torchrun, *loopback))
    assert result.returncode == 0, result.stderr
    one = foreseg.add(imported, scenes, tmp_path / "one", classes=NEW)
    val = open_split(scenes, "val")
    assert (masks(one, val) == masks(tmp_path / "two", val)).mean() > 0.999
    states = (foreseg.load(model).read("state") for model in (one, tmp_path / "two"))
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-3)
