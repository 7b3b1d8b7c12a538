"""Layouts of images and mask files."""

import numpy as np
import pytest
from data.making import (
    CLASSES,
    assert_reads,
    indexed,
    names_in,
    notes,
    photo,
    plain,
    refusal,
    scene,
    write,
)

from foreseg.data import IGNORE, open_split

PETS = ("cat", "dog")
IDS = scene(1, 2)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}/a.jpg", "masks/{}/a.png"),
        ("{}/images/a.jpg", "{}/labels/a.png"),
        ("My data/v2/Images/{}/a.JPG", "My data/v2/Masks/{}/A.PNG"),
        ("{}_images/a.jpeg", "{}_masks/a_mask.png"),
        ("{}/a.png", "{}annot/a.png"),
        ("{}/a.png", "{}_labels/a_L.png"),
        ("img_dir/{}/a.jpg", "ann_dir/{}/a.jpg.png"),
        ("{}/a.jpg", "{}/a_mask.png"),
    ],
)
def test_folders_of_images_and_masks(tmp_path, image, mask):
    files = {"classes.txt": CLASSES, "__MACOSX/images/._a.jpg": b"x", ".DS_Store": b"x"}
    for seed, (split, values) in enumerate({"train": IDS, "valid": scene(2), "test": IDS}.items()):
        files |= {image.format(split): photo(seed), mask.format(split): values}
    assert_reads(write(tmp_path, files), PETS, IDS)
    [sample] = open_split(tmp_path, "val").samples
    assert (sample.name, sample.present) == ("a", {2})
    assert notes(tmp_path) == "The test split (1 image) is not used."


def test_names_match_across_unicode_forms_and_keep_their_dots_and_folders(tmp_path):
    files = {
        "images/day 1/cafe\u0301 v1.2.jpg": photo(1),
        "masks/day 1/café v1.2.png": IDS,
        "images/day 2/café v1.2.jpg": photo(2),
        "masks/day 2/café v1.2.png": scene(2),
    }
    assert_reads(write(tmp_path, files | {"classes.txt": CLASSES}), PETS, IDS, scene(2))
    assert names_in(tmp_path, "train") == ["day 1/café v1.2", "day 2/café v1.2"]


def test_folders_of_any_name_can_be_declared(tmp_path):
    write(tmp_path, {"Fotos/a.jpg": photo(), "Masken/a.png": IDS, "classes.txt": CLASSES})
    write(tmp_path, {"Tiefe/a.png": photo(1), "masks/a.png": scene(2)})
    assert_reads(write(tmp_path, {"foreseg.yaml": "images: Fotos\nmasks: Masken"}), PETS, IDS)
    assert names_in(tmp_path, "train") == ["a"]


def test_every_problem_is_reported_at_once(tmp_path):
    plain(tmp_path, IDS, scene(9), IDS[:9], IDS)
    write(tmp_path, {"images/lone.jpg": photo(), "masks/lost.png": IDS, "images/3.png": photo()})
    message = refusal(tmp_path)
    assert "has 5 problems" in message
    for part in [
        "1.png: holds 9",
        "2.png: the labels",
        "lone.jpg: has no mask",
        "lost.png: has no image",
        "3.png: could belong",
    ]:
        assert part in message


def test_images_without_masks_can_be_skipped_or_background(tmp_path):
    write(plain(tmp_path, IDS, yaml="without_labels: skip"), {"images/1.jpg": photo(1)})
    assert_reads(tmp_path, PETS, IDS)
    assert "left out: images/1.jpg." in notes(tmp_path)
    assert_reads(
        write(tmp_path, {"foreseg.yaml": "without_labels: background"}), PETS, IDS, scene()
    )


def test_split_lists_hold_names_and_not_positions(tmp_path):
    plain(tmp_path, IDS, IDS, IDS)
    write(tmp_path, {"train.txt": "C:\\data\\images\\0.jpg\r\n2\r\n", "val.txt": "./images/1.jpg"})
    assert (names_in(tmp_path, "train"), names_in(tmp_path, "val")) == (["0", "2"], ["1"])
    assert "names, not positions" in refusal(write(tmp_path, {"val.txt": "17"}))


def test_images_numbered_each_on_its_own_are_matched_by_name(tmp_path):
    for name, classes in {"a_json": "cat\ndog", "b_json": "dog\ncat"}.items():
        files = {"img.png": photo(), "label.png": IDS, "label_viz.png": photo()}
        write(tmp_path / name, files | {"label_names.txt": f"_background_\n{classes}"})
    assert_reads(tmp_path, PETS, IDS, scene(2, 1))


def voc(root, **more):
    files = {
        "ImageSets/Segmentation/train.txt": "2007_000001",
        "ImageSets/Segmentation/val.txt": "2007_000002",
    }
    colours = np.zeros((256, 3), int)
    colours[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (255, 255, 255)
    for index in (1, 2, 3):
        files[f"JPEGImages/2007_00000{index}.jpg"] = photo(index)
    for index in (1, 2):
        files[f"SegmentationClass/2007_00000{index}.png"] = indexed(scene(index, 255), colours)
    return write(root / "VOCdevkit/VOC2012", files | more)


def test_voc(tmp_path):
    voc(tmp_path)
    split = open_split(tmp_path, "val")
    assert (split.layout, len(split.classes), split.classes[15]) == ("voc", 21, "person")
    np.testing.assert_array_equal(split.samples[0].read_mask(), scene(2, IGNORE, dtype=int))
    assert names_in(tmp_path, "train") == ["2007_000001"]


@pytest.mark.parametrize(
    "lists",
    [
        {"ImageSets/Segmentation/train_aug.txt": "2007_000001\n2007_000003\n"},
        {"splits/train_aug.txt": "2007_000001\n/JPEGImages/2007_000003.jpg /Aug/2007_000003.png"},
        {},
    ],
)
def test_voc_trains_on_sbd_masks_and_scores_on_its_own(tmp_path, lists):
    masks = {f"SegmentationClassAug/2007_00000{index}.png": scene(20) for index in (1, 2, 3)}
    voc(tmp_path, **masks, **lists)
    assert_reads(tmp_path, open_split(tmp_path, "val").classes[1:], scene(20), scene(20))
    assert open_split(tmp_path, "val").samples[0].present == {2}


def test_voc_with_the_sbd_list_but_not_its_masks_is_refused(tmp_path):
    voc(tmp_path, **{"ImageSets/Segmentation/train_aug.txt": "2007_000003"})
    assert "SegmentationClassAug is missing" in refusal(tmp_path)


def test_own_data_in_the_voc_layout_is_not_given_voc_names(tmp_path):
    write(tmp_path, {"JPEGImages/a.jpg": photo(), "SegmentationClass/a.png": IDS})
    assert "nothing names them" in refusal(tmp_path)
    assert_reads(write(tmp_path, {"class_names.txt": "_background_\ncat\ndog"}), PETS, IDS)
    write(tmp_path, {"JPEGImages/b.jpg": photo(), "foreseg.yaml": "without_labels: background"})
    assert_reads(tmp_path, PETS, IDS, scene())


def test_cvat_tasks_are_read_from_their_class_masks_by_their_own_colours(tmp_path):
    colours = np.array([(0, 0, 0), (250, 50, 83), (50, 183, 250)], np.uint8)
    for task, (first, second) in {"one": PETS, "two": PETS[::-1]}.items():
        files = {
            "labelmap.txt": f"background:0,0,0::\n{first}:250,50,83::\n{second}:50,183,250::",
            "ImageSets/Segmentation/default.txt": "my photo",
            "JPEGImages/my photo.PNG": photo(),
            "SegmentationClass/my photo.png": colours[IDS],
            "SegmentationObject/my photo.png": colours[scene(1, 1)],
        }
        write(tmp_path / task, files)
    assert_reads(tmp_path, PETS, IDS, scene(2, 1))
    assert names_in(tmp_path, "train") == ["one/my photo", "two/my photo"]


def test_ade20k_keeps_0_as_background_and_its_names_distinct(tmp_path):
    files = {
        "objectInfo150.txt": "Idx\tName\n1\twall \n2\tscreen, door\n3\tscreen, CRT",
        "images/training/a.jpg": photo(),
        "annotations/training/a.png": scene(1, 3),
    }
    write(tmp_path / "ADEChallengeData2016", files)
    assert_reads(tmp_path, ["wall", "screen, door", "screen, CRT"], scene(1, 3))


def test_cityscapes_maps_label_ids_to_its_19_classes(tmp_path):
    for split in ("train", "val"):
        files = {
            f"leftImg8bit/{split}/ulm/ulm_1_leftImg8bit.png": photo(),
            f"gtFine/{split}/ulm/ulm_1_gtFine_labelIds.png": scene(7, 33, 9),
            f"gtFine/{split}/ulm/ulm_1_gtFine_color.png": photo(),
        }
        files = {name.replace("ulm", split): content for name, content in files.items()}
        write(tmp_path, files)
    split = open_split(tmp_path, "val")
    assert (split.classes[1], split.classes[19], len(split.classes)) == ("road", "bicycle", 20)
    expected = np.where(scene(1, 1), scene(1, 19, dtype=int), IGNORE)
    np.testing.assert_array_equal(split.samples[0].read_mask(), expected)


class Pairs(list):
    classes = ("background", "cat", "dog")


def test_a_python_data_set_names_its_classes_by_attribute_or_argument():
    items = [(photo().transpose(2, 0, 1) / 255, scene(1, 2, -100, dtype=np.int64)[None])]
    expected = scene(1, 2, IGNORE, dtype=int)
    assert_reads(Pairs(items), PETS, expected)
    assert_reads(items, PETS, expected, names=PETS)
    np.testing.assert_array_equal(
        open_split(Pairs(items), "train").samples[0].read_image(), photo()
    )


def test_a_python_data_set_marked_val_is_scored_whole():
    pairs = Pairs((photo(seed), IDS) for seed in range(20))
    assert len(names_in(pairs, "val")) < 20
    pairs.split = "val"
    assert len(names_in(pairs, "val")) == 20


def test_a_faulty_python_data_set_is_refused():
    class Augmented(Pairs):
        seeds = iter(range(99))

        def __getitem__(self, index):
            return photo(next(self.seeds)), IDS

    assert "random transforms" in refusal(Augmented([None]))
    assert "not (image, mask)" in refusal([photo()])
    assert "not whole numbers" in refusal(Pairs([(photo(), IDS / 255)]))
    assert "must be a path" in refusal(None)
