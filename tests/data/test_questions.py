"""Data that can be read in two ways is refused, and each answer that is offered works."""

import numpy as np
import pytest
from data.making import (
    CLASSES,
    answers,
    assert_reads,
    indexed,
    masks_of,
    names_in,
    notes,
    photo,
    plain,
    refusal,
    scene,
    write,
)
from data.test_shapes import CAT, SQUARE, coco, labelme, line

from foreseg.data import IGNORE, open_split

PETS = ("cat", "dog")
FIRST, SECOND = scene(255), scene(0, 255)
CAT_ONLY = {"classes.txt": "background\ncat"}


def outcomes(root, read, names=None):
    """What `read` gives after each answer is saved as the refusal says."""
    return [read(write(root, {"foreseg.yaml": answer})) for answer in answers(root, names)]


def drawn(root):
    """The class in each block of the first training mask."""
    split = open_split(root, "train")
    return " ".join(split.classes[i] for i in split.samples[0].read_mask()[8, [8, 24]])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (
            {"mask/21_training_mask.gif": FIRST, "1st_manual/21_manual1.gif": SECOND} | CAT_ONLY,
            ["cat background", "background cat", "cat cat"],
        ),
        (
            {"images/21_training_a.png": FIRST, "images/21_training_b.png": SECOND} | CAT_ONLY,
            ["cat background", "background cat", "cat cat"],
        ),
        (
            {"gt/21.png": scene(1, 2), "gt/21_v2.png": scene(2, 2), "classes.txt": CLASSES},
            ["cat dog", "dog dog"],
        ),
        (
            {"masks/21.png": scene(1), "classes.txt": CLASSES, "labels.txt": "background\ndog"},
            ["cat background", "dog background"],
        ),
        (
            {"masks/21.png": scene(1, 2), "other/21.png": scene(2, 1), "classes.txt": CLASSES},
            ["cat dog", "dog cat"],
        ),
        ({"masks/21.png": scene(255, 128), "classes.txt": CLASSES}, ["dog cat"]),
        ({"masks/21.png": FIRST, "classes.txt": "0 cat"}, ["cat background", "background cat"]),
        (
            {"masks/21.png": SECOND, "21_training.json": labelme(SQUARE)} | CAT_ONLY,
            ["dog background", "background cat"],
        ),
        (
            {"masks/21.png": SECOND, "labels/21_training.txt": line(1, 0)} | CAT_ONLY,
            ["background cat", "cat background"],
        ),
        (
            {
                "a.json": coco(CAT, file_name="21_training.tif"),
                "b.json": coco(CAT | {"category_id": 255}, file_name="21_training.tif"),
            },
            ["cat background", "dog background"],
        ),
    ],
)
def test_each_answer_reads_one_set_of_labels(tmp_path, files, expected):
    write(tmp_path, files | {"images/21_training.tif": photo()})
    assert sorted(outcomes(tmp_path, drawn)) == sorted(expected)


def test_a_picture_beside_the_images_does_not_hide_the_masks_elsewhere(tmp_path):
    files = {"Data/1.jpg": photo(), "Data/1_superpixels.png": FIRST, "Part1/1_lesion.png": SECOND}
    found = outcomes(write(tmp_path, files | CAT_ONLY), drawn)
    assert sorted(found) == ["background cat", "cat background", "cat cat"]


def test_masks_side_by_side_may_be_classes(tmp_path):
    write(tmp_path, {"a/1.jpg": photo(), "b/1_cat.png": FIRST, "b/1_dog.png": SECOND})
    assert drawn(write(tmp_path, {"foreseg.yaml": answers(tmp_path)[-1]})) == "cat dog"


def test_an_answer_covers_every_split_and_subfolder(tmp_path):
    for seed, place in enumerate(["train_a/x 1", "train_a/x 2", "val_a/y"]):
        files = {"rgb/0.png": photo(seed), "fine/0.png": scene(1, 2), "coarse/0.png": scene(2, 2)}
        write(tmp_path / place, files)
    write(tmp_path, {"classes.txt": CLASSES})
    found = outcomes(
        tmp_path, lambda root: (drawn(root), len(masks_of(root)), names_in(root, "val"))
    )
    assert found == [(text, 2, ["val_a/y/rgb/0"]) for text in ("dog dog", "cat dog")]


@pytest.mark.parametrize("pattern", ["{}/1.png", "1_{}.png", "case/{}.png"])
def test_several_images_for_one_mask(tmp_path, pattern):
    images = {"left": photo(1), "right": photo(2)}
    files = {pattern.format(name): pixels for name, pixels in images.items()}
    write(tmp_path, files | {pattern.format("mask"): FIRST} | CAT_ONLY)
    found = outcomes(tmp_path, lambda root: open_split(root, "train").samples[0].read_image())
    np.testing.assert_array_equal(found, list(images.values()))


@pytest.mark.parametrize(
    "names", [("train", "dev"), ("train_day", "val_night"), ("a", "val_b"), ("x-TR", "x-TE")]
)
def test_a_folder_that_may_be_set_aside_is_not_pooled(tmp_path, names):
    for name in names:
        plain(tmp_path / name, scene(1))
    assert outcomes(tmp_path, lambda root: len(names_in(root, "train"))) == [1, 2]


def test_an_annotation_file_that_may_be_set_aside_is_not_pooled(tmp_path):
    for name in "train", "dev":
        write(
            tmp_path, {f"{name}.json": coco(CAT, file_name=f"{name}.jpg"), f"{name}.jpg": photo()}
        )
    assert outcomes(tmp_path, lambda root: names_in(root, "train")) == [["train"], ["dev", "train"]]


def test_one_set_s_class_list_is_not_lent_to_another(tmp_path):
    plain(tmp_path / "a", scene(1))
    plain(tmp_path / "b", scene(2), classes=None)
    assert outcomes(tmp_path, lambda root: len(masks_of(root))) == [2]


def test_images_in_a_subfolder_may_be_the_ones_meant(tmp_path):
    write(plain(tmp_path, scene(1)), {"images/raw/0.jpg": photo()})
    assert outcomes(tmp_path, lambda root: names_in(root, "train")) == [["0"], ["raw/0"]]


def test_several_folds(tmp_path):
    lists = {"train_0.txt": "0", "val_0.txt": "1", "train_1.txt": "1", "val_1.txt": "0"}
    write(plain(tmp_path, scene(1), scene(1)), lists)
    assert outcomes(tmp_path, lambda root: names_in(root, "val")) == [["1"], ["0"]]


def test_labelling_that_stopped_halfway(tmp_path):
    plain(tmp_path, *[scene(1)] * 7, *[scene()] * 5)
    assert outcomes(tmp_path, lambda root: len(names_in(root, "all"))) == [12, 7]


def test_empty_masks_are_doubted_only_if_they_are_nearly_all_or_all_at_the_end(tmp_path):
    assert len(names_in(plain(tmp_path / "a", *[scene(1), scene(), scene()] * 4), "all")) == 12
    assert len(answers(plain(tmp_path / "b", *[scene(1), *[scene()] * 10] * 2))) == 2


def test_a_few_empty_masks_are_background_and_named(tmp_path):
    plain(tmp_path, scene(1), scene(), scene(1))
    assert "1 of 3 masks are empty, and count as all background: 1." in notes(tmp_path)


@pytest.mark.parametrize(
    "name", ["foreseg.yml", "Foreseg.YAML", "foreseg.yaml.txt", ".foreseg.yaml"]
)
def test_the_config_is_read_however_its_name_ends(tmp_path, name):
    write(plain(tmp_path, scene(1, 2)), {name: "merge: {pet: [cat, dog]}"})
    assert drawn(tmp_path) == "pet pet"


def test_a_config_further_down_is_not_passed_over(tmp_path):
    plain(tmp_path / "inner", scene(1, 2), yaml="merge: {pet: [cat, dog]}")
    assert "Give that folder as the data" in refusal(tmp_path)
    assert drawn(tmp_path / "inner") == "pet pet"


@pytest.mark.parametrize("mask", [255 - FIRST, FIRST == 0])
@pytest.mark.parametrize("listed", ["0 cat\n1 background", "0 cat\n255 background"])
def test_a_numbered_list_may_give_black_to_the_class(tmp_path, mask, listed):
    assert drawn(plain(tmp_path, mask, classes=listed)) == "cat background"


def test_masks_that_are_mostly_white_may_be_inverted(tmp_path):
    advice = notes(plain(tmp_path, 255 - FIRST, classes="background\ncat")).split("`")[1]
    assert drawn(write(tmp_path, {"foreseg.yaml": advice})) == "cat background"


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("VOC2012/JPEGImages/2007_000032.jpg", "VOC2012/SegmentationClass/2007_000032.png"),
        ("leftImg8bit/a_leftImg8bit.png", "gtFine/a_gtFine_labelTrainIds.png"),
        ("images/a.jpg", "annotations/binary/a.png"),
    ],
)
@pytest.mark.parametrize("value", [1, 255])
def test_a_given_name_beats_a_benchmark_s_and_a_folder_s(tmp_path, image, mask, value):
    write(tmp_path, {image: photo(), mask: scene(value)})
    assert_reads(tmp_path, ["crack"], scene(1), names=["crack"])


def test_given_names_that_do_not_apply_are_not_dropped_in_silence(tmp_path):
    assert "which it calls cat, dog" in notes(plain(tmp_path, scene(1)), ["crack"])


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        ("background: 0\ndog: 2\ncat: 1", "cat dog"),
        ("background 0\ndog 2\ncat 1", "cat dog"),
        ("0 background 0 0 0\n1 cat 9 0 0\n2 dog 0 9 0", "cat dog"),
        ("background:::\ncat:::\ndog:::", "cat dog"),
        ("background\nzone 2\nzone 1", "zone 2 zone 1"),
    ],
)
def test_ids_and_colours_in_a_list_are_no_part_of_the_names(tmp_path, listed, expected):
    assert drawn(plain(tmp_path, scene(1, 2), classes=listed)) == expected


def test_a_png_with_an_inverting_lookup_table_gives_its_stored_values(tmp_path):
    mask = indexed(FIRST, [(255 - value,) * 3 for value in range(256)])
    assert drawn(plain(tmp_path, mask, classes="background\ncat")) == "cat background"


def test_a_pattern_without_quotes_is_told_to_have_them(tmp_path):
    assert "in quotes" in refusal(plain(tmp_path, scene(1), yaml="masks: {split}/{id}.png"))


def test_nan_in_a_mask_is_ignored(tmp_path):
    plain(tmp_path, scene(1, np.nan, dtype=np.float32), suffix=".tif")
    assert_reads(tmp_path, PETS, scene(1, IGNORE, dtype=int))


def test_own_masks_in_a_folder_called_voc_do_not_get_its_classes(tmp_path):
    write(tmp_path / "VOC2007", {"JPEGImages/a.jpg": photo(), "SegmentationClass/a.png": scene(1)})
    assert "nothing names them" in refusal(tmp_path)
    assert_reads(tmp_path, ["person"], scene(1), names=["person"])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.csv", "name,color\ncat,#fa3253\ndog,#32B7FA"),
        ("legend.csv", 'class;RGB\ncat;"(250, 50, 83)"\ndog;50 183 250'),
        ("label_colors.txt", "0 0 0 background\n250 50 83\tcat\n50 183 250\tdog"),
        ("classes.csv", "name,hex\ncat,FA3253\ndog,32b7fa"),
        ("classes.csv", "cat,250,50,83\ndog,50,183,250"),
        ("classes.txt", "1 cat #fa3253\n2 dog (50, 183, 250)"),
    ],
)
def test_colour_tables_of_any_name(tmp_path, name, text):
    colours = np.array([(0, 0, 0), (250, 50, 83), (50, 183, 250)], np.uint8)
    assert (
        drawn(write(plain(tmp_path, colours[scene(1, 2)], classes=None), {name: text})) == "cat dog"
    )
