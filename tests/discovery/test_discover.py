import html
import json
import os
import re
import shlex
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import cli, split_of, tiny
from torch import nn

import foreseg
from foreseg import ForesegError
from foreseg.discovery.folder import Discovery, as_mask
from foreseg.methods.registry import METHODS

GREY, RED, GREEN, BLUE = range(4)
COLOURS = np.array([(128, 128, 128), (220, 30, 30), (30, 200, 30), (30, 30, 220)])


def quarters(count, seed):
    """Images of four squares, and the colour of each pixel. Every third has no blue."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        looks = rng.permutation([GREY, RED, GREEN, BLUE if number % 3 else GREY])
        looks = looks.reshape(2, 2).repeat(32, 0).repeat(32, 1)
        yield (COLOURS[looks] + rng.integers(-8, 8, (64, 64, 3))).astype(np.uint8), looks


def labelled(names, seed=0):
    ids = np.zeros(4, int)
    ids[list(names)] = range(1, len(names) + 1)
    return split_of(names.values(), ((image, ids[looks]) for image, looks in quarters(12, seed)))


def train(folder, names):
    return foreseg.train(labelled(names), folder, **tiny("closed-form", patches=64))


def write_images(folder):
    (folder / "more").mkdir(parents=True)
    truths = {}
    for number, (image, looks) in enumerate(quarters(12, seed=1)):
        name = f"{'more/' * (number % 2)}{number}.png"
        Image.fromarray(image).save(folder / name)
        truths[name] = looks
    return truths


def colours_of(folder, truths):
    """Pixel counts, with the clusters down, from 0 for none, and the colours across."""
    found = Discovery.read(folder)
    counts = np.zeros((len(found.clusters) + 1, 4))
    for name, _, cells in found.read_maps(folder):
        np.add.at(counts, (as_mask(cells, (64, 64)), truths[name]), 1)
    return counts


class Found:
    def __init__(self, model, root):
        self.model, self.images = model, root / "images"
        self.truths = write_images(self.images)
        self.folder = foreseg.discover(model, self.images, root / "found")

    def clusters(self, colour):
        return (
            np.flatnonzero(colours_of(self.folder, self.truths)[1:].argmax(1) == colour) + 1
        ).tolist()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train(tmp_path_factory.mktemp("knows red") / "model", {RED: "red"})


@pytest.fixture(scope="module")
def found(model, tmp_path_factory):
    return Found(model, tmp_path_factory.mktemp("found"))


def test_clusters_are_pure_and_leave_out_what_the_model_can_name(found):
    counts = colours_of(found.folder, found.truths)
    assert counts[0, RED] > 0.95 * counts[:, RED].sum()
    assert counts[1:].max(1).sum() > 0.95 * counts[1:].sum()
    listing = json.loads((found.folder / "clusters.json").read_text())["clusters"]
    assert [c["size"] for c in listing] == pytest.approx(counts[1:].sum(1) / counts.sum(), abs=0.01)
    for cluster in found.clusters(BLUE):
        assert all(BLUE in found.truths[name] for name in listing[cluster - 1]["to_label"])


def test_named_clusters_become_classes_with_no_mask_drawn(found, tmp_path, capsys):
    naming = {"blue": found.clusters(BLUE), "green": np.array(found.clusters(GREEN))}
    new = foreseg.add(
        found.model, found.folder, tmp_path / "new", from_clusters=naming, max_drop=20
    )
    for review in capsys.readouterr().out, (tmp_path / "new-review.html").read_text():
        assert "match with its clusters" in review
        assert not re.search("IoU (before|after)", review)
    assert "model-labelled" in (tmp_path / "new-review.html").read_text()
    assert foreseg.load(new).classes == ["background", "red", "blue", "green"]
    truth = labelled({RED: "red", GREEN: "green", BLUE: "blue"}, seed=2)
    assert min(foreseg.eval(new, truth).iou.values()) > 80

    foreseg.add(found.model, found.folder, new, from_clusters=naming, test=truth)
    assert "IoU after" in (tmp_path / "new-review.html").read_text()


def test_the_command_on_the_page_works_whatever_the_paths_hold(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(model, tmp_path / "model")
    images, out = tmp_path / "images", tmp_path / "it's <b>$HOME"
    write_images(images)
    (images / "0.png").rename(images / os.fsdecode(b"<i>caf\xe9.png"))
    (images / "empty.png").touch()
    assert cli("discover", model, images, "--out", out, "--clusters", 3).returncode == 0
    page = (out / "index.html").read_text()
    assert not re.search("<[bi]>", page)
    assert "images/empty.png" in page
    assert str(tmp_path.parent) not in page
    assert page.count("<img") == page.count('src="data:image/jpeg') == 3 * 8
    shown = re.search('class="command">(.*)</code>', page)[1]
    _, *words, _ = shlex.split(html.unescape(re.sub("</?span>", "", shown)))
    done = cli(*words, tmp_path / "new", "--from-clusters", "third=3")
    assert done.returncode == 0, done.stderr
    assert foreseg.load(tmp_path / "new").classes[2:] == ["NAME", "third"]


def test_the_same_seed_gives_the_same_files_and_leaves_the_callers_generator_alone(found, tmp_path):
    def files(seed):
        foreseg.discover(loaded, found.images, tmp_path, seed=seed)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    loaded = foreseg.load(found.model)
    state, first = torch.get_rng_state(), files(0)
    assert torch.equal(torch.get_rng_state(), state)
    assert first["clusters.json"] == (found.folder / "clusters.json").read_bytes()
    assert files(1)["maps.safetensors"] != first["maps.safetensors"]
    assert files(0) == first


ONE_FOR_EACH_NETWORK = {m.network_type: m.name for m in reversed(METHODS.values())}.values()


@pytest.mark.parametrize("method", ONE_FOR_EACH_NETWORK)
def test_every_kind_of_network_can_discover(method, first_model, scenes, tmp_path):
    model = foreseg.load(first_model(method))
    folder = foreseg.discover(model, scenes / "images" / "val", tmp_path / "found")
    for name, _, cells in Discovery.read(folder).read_maps(folder):
        unnamed = model.predict(scenes / "images" / "val" / name) == 0
        assert (cells > 0).mean() == pytest.approx(unnamed.mean(), abs=0.25)
    new = foreseg.add(model.folder, folder, tmp_path / "new", from_clusters="thing=1")
    assert foreseg.load(new).classes == [*model.classes, "thing"]


def import_detector(folder, bias):
    """A network whose one class is red. It is at full resolution, and takes images as they are."""
    network = nn.Sequential(nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Conv2d(6, 2, 1))
    with torch.no_grad():
        network[0].weight[..., 0, 0] = torch.cat([torch.eye(3), -torch.eye(3)])
        network[0].bias[:] = 0.2
        network[2].weight[..., 0, 0] = torch.tensor([[0.0] * 6, [1, 0, 0, 0, 0, 0]])
        network[2].bias[:] = torch.tensor([bias, 0])
    return foreseg.import_model(network, folder, classes="background,red", mean=0.5, std=0.5)


def test_an_imported_model_can_discover(found, tmp_path):
    model = import_detector(tmp_path / "model", bias=0.5)
    counts = colours_of(foreseg.discover(model, found.images, tmp_path / "found"), found.truths)
    assert counts[0, RED] > 0.9 * counts[0].sum()
    assert counts[1:].max(1).sum() > 0.9 * counts[1:].sum()


def test_a_model_that_names_everything_has_nothing_to_discover(found, tmp_path):
    with pytest.raises(ForesegError, match=r"calls nothing in .* background"):
        foreseg.discover(import_detector(tmp_path / "model", -5), found.images, tmp_path / "found")


def test_unreadable_and_odd_files_do_not_lose_the_rest(model, tmp_path, capsys):
    images = tmp_path / "images"
    write_images(images)
    (images / "cut.png").write_bytes((images / "0.png").read_bytes()[:900])
    (images / "empty.jpg").touch()
    (images / "link.jpg").symlink_to("nowhere")
    for size in (1, 1), (900, 2), (3, 5):
        Image.new("L", size, 128).save(images / f"{size}.png")
    folder = foreseg.discover(model, images, tmp_path / "found")
    listing = Discovery.read(folder)
    assert len(listing.read_maps(folder)) == 15
    for report in (
        capsys.readouterr().err,
        (folder / "index.html").read_text(),
        str(listing.unreadable),
    ):
        assert all(name in report for name in ("cut.png", "empty.jpg", "link.jpg"))
    everything = {"thing": [cluster.id for cluster in listing.clusters]}
    foreseg.add(model, folder, tmp_path / "new", from_clusters=everything)
    with pytest.raises(ForesegError, match=r"empty\.jpg: is empty"):
        foreseg.discover(model, images / "empty.jpg", tmp_path / "none")
    assert Discovery.read(foreseg.discover(model, images / "(1, 1).png", tmp_path / "one")).clusters


def test_it_writes_over_nothing_but_an_earlier_discovery(found, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    for out in tmp_path, tmp_path / "index.html", found.images, found.model, found.model / "found":
        with pytest.raises(ForesegError, match="Choose another --out"):
            foreseg.discover(found.model, found.images, out)
    assert (tmp_path / "index.html").read_text() == "mine"
    for options in {"clusters": 0}, {"clusters": 256}, {"seed": -1}:
        with pytest.raises(ForesegError, match="is a number from"):
            foreseg.discover(found.model, found.images, tmp_path / "found", **options)


@pytest.mark.parametrize(
    ("naming", "message"),
    [
        ({"a": [1, 0, 999]}, r"has no cluster 0, 999\. Its clusters are 1 to"),
        (["a=1,2", "b=2"], "Cluster 2 is given to both a and b"),
        ("a", "as in sheep=3,17"),
        ("a=1,b=2", "once for each class"),
        ("a=1 b=2", "once for each class"),
        ("a=", "by number"),
        ("a=1-3", "by number"),
        ({"a": [1.5]}, "by number"),
        ("=1", "cannot be a class's name"),
        ("Background=1", "cannot be a class's name"),
        ({}, "names no class"),
        (None, "holds clusters, not labels"),
    ],
)
def test_a_bad_naming_is_refused(found, tmp_path, naming, message):
    with pytest.raises(ForesegError, match=message):
        foreseg.add(found.model, found.folder, tmp_path / "new", from_clusters=naming)
    assert not any(tmp_path.iterdir())


def test_one_name_may_be_given_twice(found, tmp_path):
    foreseg.add(found.model, found.folder, tmp_path, from_clusters=["a=1", " A = 2, 1,"])
    foreseg.add(found.model, found.folder, tmp_path, from_clusters={"a": [2, 1]})  # the very same
    assert foreseg.load(tmp_path).classes[2:] == ["a"]


def test_the_verdict_replaces_no_discovered_image(found, tmp_path):
    options = {"from_clusters": "a=1", "json": found.images / "0.png", "overwrite": True}
    with pytest.raises(foreseg.ForesegError, match="part of an input"):
        foreseg.add(found.model, found.folder, tmp_path, **options)


def test_a_discovery_serves_any_model_but_an_unrelated_one_with_other_classes(found, tmp_path):
    def add(model, name, colour):
        naming = {name: found.clusters(colour)}
        return foreseg.add(model, found.folder, tmp_path / name, from_clusters=naming)

    descendant = add(add(found.model, "blue", BLUE), "green", GREEN)
    assert foreseg.load(descendant).classes == ["background", "red", "blue", "green"]
    similar = foreseg.train(labelled({RED: "red"}, 5), tmp_path / "similar", **tiny("closed-form"))
    assert foreseg.load(add(similar, "navy", BLUE)).classes[-1] == "navy"
    with pytest.raises(ForesegError, match=r"made by another model.*does not know sea"):
        add(train(tmp_path / "other", {RED: "red", BLUE: "sea"}), "sky", BLUE)


def test_images_that_moved_or_changed_are_refused(model, tmp_path):
    def add():
        return foreseg.add(model, found.folder, tmp_path / "new", from_clusters="thing=1")

    found = Found(model, tmp_path)
    moved = found.images.rename(tmp_path / "moved")
    with pytest.raises(ForesegError, match=r'no longer has 12 images.*set "images" in'):
        add()
    listing = found.folder / "clusters.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"images": "../moved"}))
    assert foreseg.load(add()).classes[-1] == "thing"
    shutil.copy(moved / "0.png", moved / "2.png")
    with pytest.raises(ForesegError, match=r"1 image in .* changed .*: 2\.png"):
        add()


def test_a_folder_that_is_damaged_or_no_discovery_is_refused(found, tmp_path):
    def refused(folder, message, **options):
        with pytest.raises(ForesegError, match=message):
            foreseg.add(found.model, folder, tmp_path / "new", from_clusters="a=1", **options)

    refused(found.images, r"has no clusters\.json")
    refused(found.folder, "leave --classes out", classes="a")
    other = foreseg.discover(found.model, found.images, tmp_path / "other", clusters=2)
    shutil.copy(found.folder / "maps.safetensors", other)
    refused(other, "from different runs")
    for text, message in ("{", "not valid JSON"), ("{}", "is damaged: images"), ("[]", "damaged"):
        (other / "clusters.json").write_text(text)
        refused(other, message)
