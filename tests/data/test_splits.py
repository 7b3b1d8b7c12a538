import logging
import os
import shutil

import pytest
from data.making import CLASSES, assert_reads, names_in, notes, photo, plain, refusal, scene, write
from hypothesis import given
from hypothesis import strategies as st

from foreseg.data import Sample, hold_out, labelling, open_for_testing, open_split
from foreseg.data.dataset import scan_dataset
from foreseg.errors import ForesegError

IDS = scene(1, 2)


def named(names):
    return [Sample(name, photo, scene, frozenset(), "", "") for name in names]


def held_names(names, share=0.2):
    return {sample.name for sample in hold_out(named(names), share)[1]}


@given(st.lists(st.text(), unique=True, min_size=2), st.floats(0.01, 0.99))
def test_hold_out_parts_the_samples_whatever_their_order(names, share):
    kept, held = hold_out(named(names), share)
    assert kept
    assert held
    assert sorted(sample.name for sample in kept + held) == sorted(names)
    assert held_names(names, share) == held_names(names[::-1], share)


def test_hold_out_takes_its_share_and_no_image_changes_sides_as_data_grows():
    names = [f"photo {index}" for index in range(2000)]
    assert len(held_names(names)) == pytest.approx(400, abs=40)
    assert held_names(names[:100]) == held_names(names) & set(names[:100])


def test_without_a_val_split_a_share_is_held_out_and_said_once(tmp_path, capsys):
    plain(tmp_path, *[IDS] * 20)
    train, val = names_in(tmp_path, "train"), names_in(tmp_path, "val")
    assert set(val) == held_names(map(str, range(20)))
    assert sorted(train + val, key=int) == [str(index) for index in range(20)]
    assert capsys.readouterr().err.count(f"{len(val)} of 20 images are held out") == 1


@pytest.mark.parametrize(
    ("counts", "scored"),
    [
        ({"": 25}, 25),
        ({"val": 25}, 25),
        ({"train": 1, "test": 3}, 3),
        ({"train": 1, "val": 2, "test": 3}, 2),
    ],
)
def test_data_for_testing_is_its_val_or_test_split_or_all_of_it(tmp_path, counts, scored):
    for split, count in counts.items():
        plain(tmp_path / split, *[IDS] * count)
    split = open_for_testing(tmp_path)
    assert (len(split.samples), split.is_hold_out) == (scored, False)
    if "test" in counts:
        assert len(names_in(tmp_path, "test")) == 3
    else:
        with pytest.raises(ForesegError, match="no labelled test split"):
            open_split(tmp_path, "test")


def test_the_only_image_of_a_class_is_not_held_out(tmp_path):
    rare = min(held_names(map(str, range(20))))
    plain(tmp_path, *(IDS if str(index) == rare else scene(1) for index in range(20)))
    assert rare in set(names_in(tmp_path, "train")) - set(names_in(tmp_path, "val"))


@pytest.mark.parametrize("count", [1, 3])
def test_a_tiny_set_trains_and_scores_on_everything_and_says_so(tmp_path, count):
    plain(tmp_path, *[IDS] * count)
    assert len(names_in(tmp_path, "train")) == len(names_in(tmp_path, "val")) == count
    assert "no image can be held out" in notes(tmp_path)


def test_a_lone_val_split_is_unsplit_data_unless_it_is_all_for_scoring(tmp_path):
    write(plain(tmp_path / "valid", *[IDS] * 20, classes=None).parent, {"classes.txt": CLASSES})
    assert len(names_in(tmp_path, "train") + names_in(tmp_path, "val")) == 20
    assert len(names_in(tmp_path, "all")) == 20
    assert "treated as unsplit" in notes(tmp_path)
    write(tmp_path, {"foreseg.yaml": "hold_out: 1"})
    assert len(names_in(tmp_path, "val")) == 20
    assert "no train split" in refusal(tmp_path)


def test_val_beside_test_is_not_trained_on(tmp_path):
    for split in ("val", "test"):
        plain(tmp_path / split, IDS)
    assert "no train split" in refusal(tmp_path)


def test_an_image_in_both_splits_gets_a_warning(tmp_path):
    for split in ("train", "val"):
        plain(tmp_path / split, IDS)
    [(level, text)] = scan_dataset(tmp_path, None).findings.messages()
    assert level == logging.WARNING
    assert "also in train inflate the scores: 0" in text


def test_a_split_passes_through(tmp_path):
    split = open_split(plain(tmp_path, IDS), "train")
    assert open_split(split, "val") is split


def test_only_changed_files_are_opened_again_even_if_their_times_are_restored(
    tmp_path, monkeypatch
):
    open_split(plain(tmp_path, IDS, IDS, suffix=".bmp"), "train")
    opened, measure = [], labelling.measure_mask
    monkeypatch.setattr(
        labelling, "measure_mask", lambda e, *rest: opened.append(e.name) or measure(e, *rest)
    )
    before = (tmp_path / "masks/1.bmp").stat()
    write(tmp_path, {"masks/1.bmp": scene(2, 2), "classes.txt": "background\nfox\nowl"})
    os.utime(tmp_path / "masks/1.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_reads(tmp_path, ["fox", "owl"], IDS, scene(2, 2))
    assert opened == ["1"]


def test_digests_are_those_that_earlier_runs_recorded(tmp_path):
    """Run folders hold them, and refuse to resume if they change."""
    image = b"P5 64 48 255\n" + IDS.tobytes()
    write(tmp_path, {"images/a.pgm": image, "masks/a.png": IDS, "classes.txt": CLASSES})
    for _ in "measured", "cached":
        [sample] = open_split(tmp_path, "train").samples
        assert sample.image_digest == "97652324601b9ec0d019ff6644487d44"
        assert sample.mask_digest == "50412af1406be3c4a9e9d652688f8d31"


def test_digests_follow_the_labels_and_not_the_place(tmp_path):
    def digests(root):
        [sample] = open_split(root, "train").samples
        return sample.image_digest, sample.mask_digest

    image, mask = digests(plain(tmp_path / "a", IDS))
    assert digests(shutil.copytree(tmp_path / "a", tmp_path / "b")) == (image, mask)
    same, other = digests(write(tmp_path / "b", {"foreseg.yaml": "ignore: [dog]"}))
    assert same == image
    assert other != mask
