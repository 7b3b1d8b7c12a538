"""Hard negatives, steps that change nothing, and how classes are matched by name."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny import assert_same_model, cli, tensors_of

import foreseg
from foreseg import ForesegError
from foreseg.data import open_split
from foreseg.data.names import match_names
from foreseg.errors import NothingToLearnError
from foreseg.methods.closed_form import ClosedForm
from foreseg.methods.registry import BUILT_IN

V1 = Path(__file__).parents[1] / "released/v1"
EMPTY = np.zeros((48, 64), np.uint8)
BOX = "0 0.5 0.5 0.4 0.4"
LABELME = {"shapes": [], "imagePath": "a.png"}
COCO = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "car"}]}
COCO_BOX = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 9, 9]}


def folder_of(root, files):
    """Write `files`. Each is an array, text, JSON, `None` for a folder or `...` for a photo."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is ...:
            content = np.random.default_rng(list(name.encode())).integers(0, 255, (48, 64, 3), "u1")
        if content is None:
            path.mkdir()
        elif isinstance(content, np.ndarray):
            Image.fromarray(content).save(path)
        else:
            path.write_text(content if isinstance(content, str) else json.dumps(content))
    return root


@pytest.fixture
def steps(first_model, monkeypatch):
    """The later steps that closed-form is given. It then has nothing to learn."""
    first_model("closed-form")
    given = []

    def learn(self, state):
        given.append(self.step)
        raise NothingToLearnError

    monkeypatch.setattr(ClosedForm, "learn", learn)
    return given


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": ..., "README.md": "no cars"},
        {"images/a.png": ..., "masks/a.png": EMPTY},
        {"images/a.png": ..., "masks/a.png": EMPTY, "classes.txt": "background\ncar"},
        {"images/a.png": ..., "masks/a.png": EMPTY, "classes.txt": "background\nbus"},
        {"images/a.png": ..., "masks/a.png": np.tri(48, 64, dtype="u1"), "classes.txt": "bg\nbus"},
        {"images/a.png": ..., "labels/a.txt": "", "data.yaml": "names: [car]"},
        {"a.png": ..., "a.txt": ""},
        {"a.png": ..., "a.json": LABELME},
        {"a.png": ..., "coco.json": COCO | {"annotations": []}},
    ],
    ids=lambda files: " ".join(files),
)
def test_images_without_a_known_class_are_negatives(files, steps, first_model, tmp_path):
    data = folder_of(tmp_path / "data", files)
    words = "add", first_model("closed-form"), data, "--out", tmp_path / "new", "--classes", "Car"
    result = cli(*words, "--quiet")
    assert result.returncode == 0, result.stderr
    assert "hard negatives" in result.stderr
    [step] = steps
    assert (step.labelled, step.classes) == ((3,), 4)
    assert [np.unique(sample.read_mask()).tolist() for sample in step.samples] == [[0]]


@pytest.mark.parametrize(
    "files",
    [
        {"images/a.png": ..., "masks": None},
        {"images/a.png": ..., "classes.txt": "background\ncar"},
        {"images/a.png": ..., "images/b.png": ..., "masks/a.png": EMPTY},
        {"images/a.png": ..., "masks/a.png": "damaged"},
        {"photos/a.png": ..., "v2/other.png": np.tri(48, 64, dtype="u1")},
        {"a.jpg": ..., "painted/a.png": np.zeros((48, 64, 3), "u1")},
        {"a.png": ..., "a.xml": "<annotation/>"},
        {"a.png": ..., "labels.zip": "packed"},
        {"a.png": ..., "a.txt": BOX},
        {"images/a.png": ..., "labels/a.txt": BOX, "data.yaml": "names: [car]"},
        {"a.png": ..., "coco.json": COCO | {"annotations": [COCO_BOX]}},
        {"a.png": ..., "coco.json": '{"annotations": [{"'},
    ],
    ids=lambda files: " ".join(files),
)
def test_labels_that_were_not_read_never_make_negatives(files, steps, first_model, tmp_path):
    data = folder_of(tmp_path / "data", files)
    with pytest.raises(ForesegError, match=r"may hold labels"):
        foreseg.add(first_model("closed-form"), data, tmp_path / "new", classes="car")
    assert not steps


@pytest.mark.parametrize("classes", [None, "bus", "car,bus"])
@pytest.mark.parametrize(
    "labels", [{}, {"masks/a.png": EMPTY}, {"masks/a.png": EMPTY, "classes.txt": "background\ncar"}]
)
def test_negatives_need_a_class_of_the_model(classes, labels, first_model, tmp_path):
    data = folder_of(tmp_path / "data", {"images/a.png": ...} | labels)
    with pytest.raises(ForesegError, match=r"hard negatives.*--classes.*: house, tree, car"):
        foreseg.add(first_model("closed-form"), data, tmp_path / "new", classes=classes)


@pytest.mark.parametrize("method", [name for name, each in BUILT_IN.items() if each.continual])
def test_every_method_stays_finite_on_one_negative_image(method, first_model, replay, tmp_path):
    image = folder_of(tmp_path, {"a.png": ...}) / "a.png"
    more = {"replay": replay} if method == "recall" else {}
    later = foreseg.add(first_model(method), image, tmp_path / "new", classes="car", **more)
    assert all(tensor.isfinite().all() for tensor in tensors_of(later).values())
    assert foreseg.load(later).classes == foreseg.load(first_model(method)).classes
    assert [image.name for image in foreseg.info(later, images=True).images[1]] == ["a.png"]


def test_the_review_counts_false_positives_and_does_not_call_their_loss_a_drop(scenes, tmp_path):
    model, images = foreseg.load(V1 / "closed-form"), scenes / "images/val"
    before = np.stack(model.predict(images))
    common = 1 + np.bincount(before.ravel())[1:].argmax()
    later = foreseg.add(model, images, tmp_path / "new", classes=model.classes[common])
    after = np.stack(foreseg.predict(later, images))
    shares = [np.mean(masks == common) for masks in (before, after)]
    assert shares[1] < shares[0]
    page = (tmp_path / "new-review.html").read_text()
    assert "{:.2%} of the pixels before, {:.2%} after".format(*shares) in page
    assert f"</span>{model.classes[common]}</td>" not in page


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("command", ["add", "prepare"])
def test_a_step_that_changes_nothing_gives_the_parent_again(
    command, version, steps, scenes, tmp_path
):
    parent = V1 / "closed-form"
    if version == 2:
        parent = foreseg.edit(parent, tmp_path / "parent", rename={"house": "hut"})
    out = tmp_path / "work/new"
    words = [command, parent, scenes, "--out", out, "--quiet"]
    words += ["--classes", "car"] if command == "add" else []
    for _ in range(2):
        result = cli(*words)
        assert (result.returncode, result.stdout) == (0, "")
        assert "Nothing would change" in result.stderr
    assert list(out.parent.iterdir()) == [out]
    ours, theirs = (foreseg.info(model, images=True) for model in (out, parent))
    assert theirs.files.items() <= ours.files.items()  # version 1 had no checksum of the card
    assert ours.model_dump(exclude={"files"}) == theirs.model_dump(exclude={"files"})
    assert_same_model(out, parent)
    assert "already holds a different model" in " ".join(cli(*words, "--seed", 1).stderr.split())
    assert cli(*words, "--seed", 1, "--overwrite").returncode == 0
    assert [step.same_settings for step in steps] == [True, False]


def test_a_setting_for_one_step_s_data_is_no_other_setting(steps, scenes, tmp_path):
    foreseg.add(V1 / "closed-form", scenes, tmp_path / "new", classes="car", old_classes="absent")
    assert steps[0].same_settings


@pytest.mark.parametrize(
    ("names", "classes", "matches"),
    [
        (["x", "Traffic-Light"], ["traffic light"], {1: 0}),
        (["a_b", "a b"], ["a b"], {1: 0}),
        (["A-B", "a_b"], ["a_b", "a-b"], {0: 1, 1: 0}),
        (["a-b", "a b"], ["a b", "a_b"], {0: 1, 1: 0}),
        (["c-", "ab", "(removed 1)"], ["c", "a b", "(removed 1)"], {}),
    ],
)
def test_names_match_across_separators_and_an_exact_match_wins(names, classes, matches):
    assert match_names(names, classes) == matches


@pytest.mark.parametrize("sides", [(["a b"], ["a_b", "a-b"]), (["a_b", "a-b"], ["a b"])])
def test_a_name_that_fits_two_classes_is_refused(sides):
    with pytest.raises(ForesegError, match="'a_b' and 'a-b'"):
        match_names(*sides)


def test_another_spelling_is_the_model_s_class(first_model, scenes, tmp_path):
    model = foreseg.edit(first_model("closed-form"), tmp_path / "m", rename={"car": "toy car"})
    split = open_split(scenes, "train")
    names = {"car": "Toy_Car", "kite": "red-kite"}
    split = replace(split, classes=tuple(names.get(name, name) for name in split.classes))
    assert foreseg.eval(model, split).iou["toy car"] is not None
    later = foreseg.add(
        model, split, tmp_path / "new", classes="toy-car,red kite", carved={"red_kite": "toy_car"}
    )
    description = foreseg.load(later).description
    assert description.classes == ["background", "house", "tree", "toy car", "red-kite"]
    assert description.lineage[-1].recipe["carved"] == {"red-kite": "toy car"}
