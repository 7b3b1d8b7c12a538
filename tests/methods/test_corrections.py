"""A corrected `closed-form` model against the one that never needed correcting."""

import base64
import io
import shutil
import zlib
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import NEW, OLD, split_of, tiny

import foreseg
from foreseg.data import IGNORE, open_split
from foreseg.data.resizing import resize_map
from foreseg.methods.parts.codebook import Codebook
from foreseg.methods.parts.ridge import features
from foreseg.methods.parts.ridge.copies import find_originals, thumbnail
from foreseg.methods.parts.ridge.ledger import ImageRecord, cell_counts
from foreseg.methods.parts.ridge.state import RidgeState
from foreseg.networks.base import FrozenCopy
from foreseg.runtime.cache import digest
from foreseg.runtime.tensor_files import pack_json, save_tensors

SETTINGS = tiny("closed-form", patches=64)
VERSION_1 = Path(__file__).parents[1] / "released/v1/closed-form"


@pytest.fixture(scope="module")
def split(scenes):
    return open_split(scenes, "train")


@pytest.fixture(scope="module")
def first(split, tmp_path_factory):
    out = tmp_path_factory.mktemp("first") / "model"
    return foreseg.train(part(split, 0, 10), out, classes=OLD, **SETTINGS)


def part(split, start, stop=None):
    return replace(split, samples=split.samples[start:stop])


def each(change, split):
    return replace(split, samples=tuple(map(change, split.samples)))


def flipped(sample):
    return replace(sample, read_mask=lambda: sample.read_mask()[::-1].copy(), mask_digest="flipped")


def resaved(sample, side=128, name=None):
    file = io.BytesIO()
    Image.fromarray(sample.read_image()).resize((side, side)).save(file, "JPEG", quality=90)
    return replace(
        sample,
        name=name or sample.name,
        read_image=lambda: np.array(Image.open(io.BytesIO(file.getvalue()))),
        read_mask=lambda: resize_map(sample.read_mask(), (side, side)),
        image_digest=digest(file.getvalue()),
    )


def state(model):
    return foreseg.Model(model).read("state")


def assert_same_classifier(one, other):
    votes = (foreseg.Model(model).read("weights")["votes"] for model in (one, other))
    torch.testing.assert_close(*votes, rtol=0, atol=1e-3)


def agreement(one, other, scenes):
    masks = (np.stack(foreseg.load(model).predict(scenes / "images/val")) for model in (one, other))
    return np.equal(*masks).mean()


@pytest.mark.parametrize("capacity", [4096, 60])
def test_a_corrected_mask_equals_the_right_one_at_once(split, tmp_path, monkeypatch, capacity):
    monkeypatch.setattr(Codebook, "compress", partialmethod(Codebook.compress, capacity=capacity))
    first = foreseg.train(part(split, 0, 10), tmp_path / "first", classes=OLD, **SETTINGS)
    data = part(split, 6)  # known images and new ones
    right = foreseg.add(first, data, tmp_path / "right", classes=NEW)
    wrong = foreseg.add(first, each(flipped, data), tmp_path / "wrong", classes=NEW)
    assert not torch.allclose(state(wrong)["patch.targets"], state(right)["patch.targets"])
    assert_same_classifier(foreseg.add(wrong, data, tmp_path / "corrected", classes=NEW), right)
    assert len(state(right)["codebook.areas"]) <= capacity


def test_labels_that_come_later_give_the_joint_model(first, split, tmp_path):
    second = foreseg.add(first, part(split, 10), tmp_path / "second", classes=NEW)
    joint = foreseg.train(split, tmp_path / "joint", **SETTINGS)
    assert_same_classifier(foreseg.add(second, split, tmp_path / "all"), joint)


def test_the_same_data_again_is_no_new_step(first, split, tmp_path):
    once = foreseg.add(first, part(split, 6), tmp_path / "once", classes=NEW)
    doubled = replace(split, samples=split.samples[6:] * 2)
    assert_same_classifier(foreseg.add(first, doubled, tmp_path / "doubled", classes=NEW), once)
    twice = foreseg.add(once, part(split, 8), tmp_path / "twice", classes=NEW)
    assert foreseg.info(twice).lineage == foreseg.info(once).lineage
    other = foreseg.add(once, part(split, 8), tmp_path / "other", classes=NEW, ridge=0.1)
    assert len(foreseg.info(other).lineage) == 3


@pytest.mark.parametrize(("side", "renamed"), [(128, False), (96, False), (256, True)])
def test_a_copy_is_the_image_that_it_was_made_from(first, split, scenes, tmp_path, side, renamed):
    known = part(split, 0, 10)
    copies = each(lambda s: resaved(s, side, f"{s.name}.rf.jpg" if renamed else None), known)
    copied = foreseg.add(first, copies, tmp_path / "copies", classes=NEW)
    assert state(copied)["patch.gram"].equal(state(first)["patch.gram"])
    original = foreseg.add(first, known, tmp_path / "originals", classes=NEW)
    assert agreement(copied, original, scenes) > 0.95


@pytest.mark.parametrize(
    ("names", "moves"),
    [
        (["frame_001", "frame_002"], False),
        (["a", "b"], True),
        (["a", "b", "c"], False),
        (["good/0", "bad/0"], True),
    ],
    ids=["numbered", "a small thing moves", "several alike", "the same name"],
)
def test_the_frames_of_a_still_camera_stay_apart(split, tmp_path, names, moves):
    image, mask, frames = split.samples[0].read_image(), split.samples[0].read_mask() > 0, []
    for number in range(len(names)):
        noise = np.random.default_rng(number).integers(-1, 2, image.shape)
        frames.append((image + noise).clip(0, 255).astype(np.uint8))
        frames[-1][60:64, 8 * number * moves :][:, :4] = 0
    video = split_of(["thing"], [(frame, mask) for frame in frames])
    video = each(lambda s: replace(s, name=names[int(s.name)]), video)
    first = foreseg.train(part(video, 0, 1), tmp_path / "first", **SETTINGS)
    later = foreseg.add(first, part(video, 1), tmp_path / "later")
    assert state(later)["patch.images"][0] == len(names)


def test_forgotten_images_are_as_never_seen_and_leave_the_cache(
    first, split, tmp_path, monkeypatch
):
    monkeypatch.setenv("FORESEG_CACHE", str(tmp_path / "cache"))
    second = foreseg.add(first, part(split, 6), tmp_path / "second", classes=NEW)
    cached = set(features.CACHE.folder.iterdir())
    forgot = foreseg.edit(second, tmp_path / "forgot", forget=part(split, 8, 12))
    assert len(cached - set(features.CACHE.folder.iterdir())) == 4
    fewer = foreseg.train(part(split, 0, 8), tmp_path / "fewer", classes=OLD, **SETTINGS)
    rest = replace(split, samples=split.samples[6:8] + split.samples[12:])
    assert_same_classifier(forgot, foreseg.add(fewer, rest, tmp_path / "never", classes=NEW))
    assert split.samples[8].image_digest.encode() not in state(forgot)["ledger"].numpy().tobytes()


@pytest.mark.parametrize(("span", "cause"), [((10, 12), "no record of"), ((0, 10), "all of the")])
def test_what_cannot_be_forgotten_is_refused(first, split, tmp_path, span, cause):
    with pytest.raises(foreseg.ForesegError, match=cause):
        foreseg.edit(first, tmp_path / "out", forget=part(split, *span))
    assert not list(tmp_path.iterdir())


def test_merged_classes_are_as_if_labelled_as_one(split, scenes, tmp_path):
    joint = foreseg.train(split, tmp_path / "joint", **SETTINGS)
    edited = foreseg.edit(joint, tmp_path / "edited", merge={"house": "house,car"}, remove="kite")
    table = np.array([0, 1, 2, 1, 4, 0])
    pairs = [(sample.read_image(), table[sample.read_mask()]) for sample in split.samples]
    at_once = foreseg.train(split_of(split.classes[1:], pairs), tmp_path / "at-once", **SETTINGS)
    for name in "patch.targets", "patch.images":
        torch.testing.assert_close(state(edited)[name], state(at_once)[name])
    assert agreement(edited, at_once, scenes) > 0.98
    forgot = (
        foreseg.edit(m, f"{m}-forgot", forget=d)
        for m, d in [(edited, part(split, 0, 4)), (at_once, part(split_of("abcde", pairs), 0, 4))]
    )
    torch.testing.assert_close(*(state(model)["patch.targets"] for model in forgot))


def test_a_hard_negative_removes_a_false_positive(tmp_path):
    def disc(colour, seed):
        rng, (y, x) = np.random.default_rng(seed), np.mgrid[:128, :128]
        inside = np.hypot(*(np.stack([y, x]) - rng.integers(40, 88, (2, 1, 1)))) < 24
        image = np.where(inside[..., None], colour, (90, 120, 150)) + rng.normal(
            0, 6, (128, 128, 3)
        )
        return image.clip(0, 255).astype(np.uint8), inside

    red, orange = (220, 40, 30), (220, 130, 30)
    first = foreseg.train(
        split_of(["red"], [disc(red, n) for n in range(12)]), tmp_path / "a", **SETTINGS
    )
    negative = split_of(["red"], [(disc(orange, 20)[0], np.zeros((128, 128)))])
    second = foreseg.add(first, negative, tmp_path / "b", classes="red")

    def found(model, colour):
        image, inside = disc(colour, 30)
        return foreseg.load(model).predict(image)[inside].mean()

    assert found(first, orange) > 0.8
    assert found(second, orange) < 0.2
    assert found(second, red) > 0.8


def test_a_version_1_model_gets_a_codebook_from_prepare(scenes, tmp_path, capsys):
    shutil.copytree(VERSION_1, old := tmp_path / "old")
    foreseg.add(old, scenes, tmp_path / "direct", classes="kite")
    assert "foreseg prepare" in capsys.readouterr().err
    prepared = foreseg.prepare(old, scenes / "images/train", tmp_path / "prepared", max_change=100)
    assert state(prepared)["codebook.segments"].sum() > 16
    foreseg.add(prepared, scenes, tmp_path / "later", classes="kite")
    assert "foreseg prepare" not in capsys.readouterr().err


def as_version_1(model, steps, pseudo_labelled, tmp_path):
    """`model` with the state that release 0.1.0 kept: no masks, and pseudo-labels in the sums."""
    loaded, saved = foreseg.Model(model), state(model)
    sums = RidgeState.load(saved, 256, len(loaded.classes), "cpu").sums
    ledger = {
        s.image_digest: [sorted(s.present & ids), ""] for data, ids in steps for s in data.samples
    }
    network = FrozenCopy(loaded.read_network(), loaded.hardware).network
    (item,) = features.encode_all(network, [pseudo_labelled], loaded.hardware)
    filled = torch.zeros(16, 16, dtype=torch.int16)
    filled[:2, :3] = 1
    sums.add_labels(item.features[0].flatten(1).T, {1: filled})
    sums.images[1] += 6 / 256 / 0.05 - 1
    packed = base64.b64encode(zlib.compress(filled.numpy().tobytes())).decode()
    ledger[pseudo_labelled.image_digest][1] = packed
    shutil.copytree(model, old := tmp_path / "version-1")
    tensors = vars(sums) | {"carved": saved["carved"], "ledger": pack_json(ledger)}
    save_tensors(old / "state.safetensors", tensors)
    (old / "model.json").write_text(loaded.description.model_dump_json(exclude={"files"}))
    return old


def test_a_version_1_class_is_corrected_when_all_its_images_come_again(
    first, split, tmp_path, capsys
):
    known, new = part(split, 0, 10), part(split, 10)
    wrong = foreseg.add(first, each(flipped, new), tmp_path / "wrong", classes="balloon")
    wrong = as_version_1(wrong, [(known, {1, 2, 3}), (new, {4})], new.samples[0], tmp_path)
    one = replace(new, samples=tuple(s for s in new.samples if 4 in s.present)[:1])
    some = foreseg.add(wrong, one, tmp_path / "some", classes="balloon")
    assert "give all its images at once" in capsys.readouterr().err
    assert state(some)["patch.targets"][4].equal(state(wrong)["targets"][4])
    corrected = foreseg.add(some, new, tmp_path / "corrected", classes="balloon")
    right = foreseg.add(first, new, tmp_path / "right", classes="balloon")
    for name in "patch.gram", "patch.targets", "patch.images":
        torch.testing.assert_close(state(corrected)[name], state(right)[name])


def test_a_known_image_is_never_held_out_of_a_correction(scenes, split, tmp_path):
    for kind in "images", "masks":
        shutil.copytree(scenes / kind / "train", tmp_path / "data" / kind)
    shutil.copy(scenes / "classes.txt", tmp_path / "data")
    assert len(open_split(tmp_path / "data", "train").samples) < len(split.samples)
    wrong = foreseg.train(each(flipped, split), tmp_path / "wrong", **SETTINGS)
    corrected = foreseg.add(wrong, tmp_path / "data", tmp_path / "corrected")
    assert_same_classifier(corrected, foreseg.train(split, tmp_path / "right", **SETTINGS))


def test_clusters_add_to_a_class_and_leave_its_true_masks(first, scenes, tmp_path):
    found = foreseg.discover(first, scenes / "images/train", tmp_path / "found", clusters=4)
    more = foreseg.add(first, found, tmp_path / "more", from_clusters={"car": [1]})
    before, after = (state(model)["codebook.labelled"][:, 3] for model in (first, more))
    assert (after[: len(before)] >= before - 1e-4).all()
    assert after.sum() > before.sum() + 1


def test_a_faint_scratch_makes_another_image(split):
    image = np.array(Image.fromarray(split.samples[0].read_image()).resize((480, 320)))
    scratched = image.copy()
    scratched[99:101, 200:260] -= np.minimum(image[99:101, 200:260], 45)
    known, same, other = (
        ImageRecord(digests=("",), thumbnail=thumbnail(pixels))
        for pixels in (image, image, scratched)
    )
    assert find_originals([same], [known]) == {0: 0}
    assert find_originals([other], [known]) == {}


def repainted(split, paint):
    """With each mask passed through `paint`."""
    return split_of(
        split.classes[1:], [(s.read_image(), paint(s.read_mask())) for s in split.samples]
    )


def test_a_class_that_comes_again_leaves_what_was_carved_out_of_it(split, tmp_path):
    data = repainted(part(split, 0, 6), np.copy)
    first = foreseg.train(data, tmp_path / "first", classes=OLD, **SETTINGS)
    tops = repainted(data, lambda mask: 4 * ((mask == 1) & (np.arange(128)[:, None] < 64)))
    carved = foreseg.add(
        first, tops, tmp_path / "carved", classes="balloon", carved={"balloon": "house"}
    )
    again = foreseg.add(carved, data, tmp_path / "again", classes="house")
    assert foreseg.info(again).lineage == foreseg.info(carved).lineage


def test_a_correction_may_turn_a_mask_into_ignored_pixels(split, tmp_path):
    data = repainted(part(split, 0, 6), np.copy)
    top = np.arange(128)[:, None] < 64
    unsure = repainted(data, lambda mask: np.where((mask == 1) & top, IGNORE, mask))
    first = foreseg.train(data, tmp_path / "first", classes=OLD, **SETTINGS)
    corrected = foreseg.add(first, unsure, tmp_path / "corrected", classes="house")
    assert_same_classifier(
        corrected, foreseg.train(unsure, tmp_path / "m", classes=OLD, **SETTINGS)
    )


def test_an_object_between_the_sampled_points_still_counts():
    mask = np.zeros((1200, 1600), np.int16)
    mask[601:604, 801:804] = 3
    assert 3 not in cell_counts(mask, (3, 4))
    assert cell_counts(mask, (3, 4), frozenset([3]))[3].nonzero().tolist() == [[3, 4]]
