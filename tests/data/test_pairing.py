"""Finding each image's mask, in layouts shaped like those of public data sets."""

import numpy as np
import pytest
from data.making import (
    CLASSES,
    answers,
    assert_reads,
    names_in,
    notes,
    photo,
    plain,
    refusal,
    scene,
    write,
)

from foreseg.data import open_split
from foreseg.data.dataset import scan_dataset
from foreseg.data.inputs import find_input_images

PETS = ("cat", "dog")
MASKS = scene(1), scene(2), scene(1, 2)
FIRST, SECOND = scene(255), scene(0, 255)


def laid_out(root, image, mask, **more):
    files = {"classes.txt": CLASSES}
    for n, values in enumerate(MASKS, start=1):
        files |= {image.format(n=n): photo(n), mask.format(n=n): values}
    return write(root, files | more)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{n}_sat.jpg", "{n}_mask.png"),
        ("image_{n}.png", "gt_{n}.png"),
        ("img{n:03}.png", "seg{n}.png"),
        ("x/{n}.jpg", "x/{n}.png"),
        ("Imgs/exp1_num_{n}.jpg", "Imgs/exp1_num_{n}.png"),
        ("2_Ortho/top_2_1{n}_RGB.tif", "5_all/top_2_1{n}_label_noBoundary.tif"),
        ("Original/{n}.png", "Ground Truth/{n}.png"),
        ("segmentation/RGB/{n}.png", "segmentation/GT/{n}.png"),
        ("training/image_2/um_00{n}.png", "training/gt_image_2/um_road_00{n}.png"),
        ("ISIC_Task1-2_Input/ISIC_0{n}.jpg", "ISIC_Task1_GroundTruth/ISIC_0{n}_segmentation.png"),
        ("train/train-org-img/{n}.jpg", "train/train-label-img/{n}_lab.png"),
        ("IMD{n}/IMD{n}_Dermoscopic_Image/IMD{n}.bmp", "IMD{n}/IMD{n}_lesion/IMD{n}_lesion.bmp"),
        ("Tile {n}/images/part_1.jpg", "Tile {n}/masks/part_1.png"),
        ("seq{n}_rgb/0.png", "seq{n}_ids/0.png"),
        ("1/{n}/rgb/0.png", "1/{n}/ids/0.png"),
        ("case {n}/scan.png", "case {n}/outline.png"),
        ("case{n}/case{n}.png", "case{n}/mask.png"),
        ("benign ({n}).png", "benign ({n})_mask.png"),
        ("Image_0{n}L.jpg", "Image_0{n}L_1stHO.png"),
        ("red/red_patch_{n}_by_7.png", "truth/gt_patch_{n}_by_7.png"),
        ("images/case_{n}_0000.png", "labels/case_{n}.png"),
        ("images/with_mask/{n}.jpg", "masks/with_mask/{n}.png"),
        ("images/ground/{n}.jpg", "masks/ground/{n}.png"),
        ("images/{n}.jpg", "annotations/trimaps/{n}.png"),
        ("images/day{n}/a{n}.jpg", "masks/a{n}.png"),
        ("images/{n}.jpg", "masks/batch{n}/{n}.png"),
        ("images/{n}.jpg", "arrays/{n}.npy"),
    ],
)
def test_files_pair_by_what_their_names_share(tmp_path, image, mask):
    assert_reads(laid_out(tmp_path, image, mask), PETS, *MASKS)
    assert not scan_dataset(tmp_path, None).findings.passed_over


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/cat_5.jpg", "masks/dog_5.png"),
        ("images/x_p7_sat.jpg", "masks/x_p8_mask.png"),
        ("images/tile_1_5.jpg", "masks/tile_2_5.png"),
    ],
)
def test_two_strays_do_not_pair_by_chance(tmp_path, image, mask):
    laid_out(tmp_path, "images/a{n}.jpg", "masks/a{n}.png", **{image: photo(), mask: scene(1)})
    assert "has 2 problems" in refusal(tmp_path)


def test_a_mask_does_not_take_the_image_of_another_folder(tmp_path):
    laid_out(tmp_path, "day{n}/images/{n}.jpg", "day{n}/masks/{n}.png")
    write(tmp_path, {"day2/masks/1.png": scene(2)})
    assert "day2/masks/1.png: has no image" in refusal(tmp_path)
    assert_reads(write(tmp_path, {"foreseg.yaml": "without_labels: skip"}), PETS, *MASKS)


@pytest.mark.parametrize(
    ("image", "mask", "yaml"),
    [
        ("a/{n}-1.jpg", "b/{n}-2.png", "images: a/{id}-1.jpg\nmasks: b/{id}-2.png"),
        ("{n}/1.jpg", "{n}/2.png", "images: '{id}/1.jpg'\nmasks: '{id}/2.png'"),
        ("{n}.png", "{n}_2.png", "images: '{id}.png'\nmasks: '{id}_2.png'"),
    ],
)
def test_patterns_pair_what_names_alone_do_not(tmp_path, image, mask, yaml):
    laid_out(tmp_path, image, mask)
    assert_reads(write(tmp_path, {"foreseg.yaml": yaml}), PETS, *MASKS)


def test_a_pattern_gives_splits_and_classes(tmp_path):
    files = {"foreseg.yaml": "images: '{split}-{id}.jpg'\nmasks: 'drawn/{id}_{class}.png'"}
    files |= {"train-a_1.jpg": photo(1), "drawn/a_1_big_cat.png": FIRST}
    write(tmp_path, files | {"valid-b.jpg": photo(2), "drawn/b_dog.png": SECOND})
    assert_reads(tmp_path, ["big_cat", "dog"], scene(1))
    assert open_split(tmp_path, "val").samples[0].present == {2}


def test_a_pattern_joins_the_masks_of_single_objects(tmp_path):
    files = {"7f/images/7f.png": photo(), "7f/masks/c0.png": FIRST, "7f/masks/9e.png": SECOND}
    for yaml in *answers(write(tmp_path, files)), "masks: '{id}/masks/*.png'":
        write(tmp_path, {"foreseg.yaml": yaml})
        assert_reads(tmp_path, ["nucleus"], scene(1, 1), names=["nucleus"])


@pytest.mark.parametrize(
    ("masks", "classes", "listed"),
    [
        ("masks/{}/a.png", ("car", "train"), False),
        ("masks/{}/a.png", ("ground", "label"), False),
        ("masks/{}/a.png", ("image", "text"), False),
        ("{}_masks/a.png", PETS, True),
        ("drawn/a_{}.png", PETS, True),
        ("{}/a.png", PETS, True),
    ],
)
def test_a_mask_for_each_class(tmp_path, masks, classes, listed):
    files = {"images/a.jpg": photo(), masks.format(classes[0]): FIRST}
    files[masks.format(classes[1])] = SECOND
    write(tmp_path, files | ({"classes.txt": CLASSES} if listed else {}))
    assert_reads(tmp_path, classes, scene(1, 2))


def test_a_class_called_train_does_not_move_its_image_there(tmp_path):
    for seed, split in enumerate(["train", "val"]):
        files = {f"masks/{split}/car/{seed}.png": FIRST, f"masks/{split}/train/{seed}.png": SECOND}
        write(tmp_path, files | {f"images/{split}/{seed}.jpg": photo(seed)})
    assert_reads(tmp_path, ["car", "train"], scene(1, 2))
    assert open_split(tmp_path, "val").samples[0].present == {1, 2}


@pytest.mark.parametrize(
    ("image", "mask", "splits"),
    [
        ("{}_data/images/a.jpg", "{}_data/masks/a.png", "train val test"),
        ("{}Dataset/Imgs/a.jpg", "{}Dataset/GT/a.png", "Train Valid Test"),
        ("rgb_{}/a.jpg", "ids_{}/a.png", "training validation testing"),
        ("{}/rgb/a.jpg", "{}/ids/a.png", "train val_night test"),
        ("images/{}_1.jpg", "masks/{}_1.png", "train val test"),
    ],
)
def test_splits_among_other_words(tmp_path, image, mask, splits):
    for seed, (split, values) in enumerate(zip(splits.split(), MASKS, strict=True)):
        write(tmp_path, {image.format(split): photo(seed), mask.format(split): values})
    assert_reads(write(tmp_path, {"classes.txt": CLASSES}), PETS, MASKS[0])
    for split, present in ("val", {2}), ("test", {1, 2}):
        assert [sample.present for sample in open_split(tmp_path, split).samples] == [present]


@pytest.mark.parametrize(
    "lists",
    [
        {"lists/train_ids.txt": "1\n3", "lists/val_ids.txt": "2"},
        {"train.csv": "image,mask\nrgb/1.jpg,x\nrgb/3.jpg,y", "valid.csv": "image\nrgb/2.jpg"},
        {"a.txt": "2", "foreseg.yaml": "splits: {val: a.txt}"},
    ],
)
def test_lists_of_any_name_divide_the_images(tmp_path, lists):
    laid_out(tmp_path, "rgb/{n}.jpg", "ids/{n}.png", **lists)
    assert_reads(tmp_path, PETS, MASKS[0], MASKS[2])
    assert notes(tmp_path) == "ids/{id}.png is taken as the mask of rgb/{id}.jpg."


@pytest.mark.parametrize(
    "table",
    [
        {"metadata.csv": ',file,set\n1,2.jpg,valid\n2,"3.jpg",train\n3,1.jpg,train'},
        {"splits.json": {"train": [1, 3], "val": ["2.jpg"], "seed": 1}},
    ],
)
def test_a_table_divides_the_images(tmp_path, table):
    assert_reads(laid_out(tmp_path, "rgb/{n}.jpg", "ids/{n}.png", **table), PETS, *MASKS[::2])
    write(tmp_path, {"old.csv": "1,val\n2,train\n3,train"})
    assert "divide the images differently" in refusal(tmp_path)


def test_a_list_may_name_sequences(tmp_path):
    lists = {"sets/train.txt": "clip1\nclip3", "sets/val.txt": "clip2"}
    laid_out(tmp_path, "images/clip{n}/0.jpg", "masks/clip{n}/0.png", **lists)
    assert_reads(tmp_path, PETS, *MASKS[::2])


@pytest.mark.parametrize("lists", ["", "ImageSets/Main/{}.txt", "{}_list.txt"])
def test_voc_s_layout_without_its_lists_is_divided_as_any_other(tmp_path, lists):
    for n, split in enumerate(["train", "val"]):
        name = str(n) if lists else f"{split}/{n}"
        files = {f"JPEGImages/{name}.jpg": photo(n), f"SegmentationClass/{name}.png": MASKS[n]}
        write(tmp_path, files | ({lists.format(split): name} if lists else {}))
    assert_reads(write(tmp_path, {"classes.txt": CLASSES}), PETS, MASKS[0])


def test_every_file_is_used_or_named_and_a_folder_of_frames_is_one_line(tmp_path):
    spare = {f"frames/f{n + 10}.jpg": photo(n) for n in range(9)}
    spare |= {"README.md": "", "meta.json": {}, "old/z.png": scene(1), "masks/1_view.jpg": photo()}
    laid_out(tmp_path, "rgb/{n}.jpg", "masks/{n}.png", **spare)
    assert_reads(tmp_path, PETS, *MASKS)
    named = scan_dataset(tmp_path, None).findings.passed_over.values()
    assert sorted(name for names in named for name in names) == sorted(spare)
    assert "Images without labels are left out: frames/*.jpg (9 files)." in notes(tmp_path)
    assert "classes or settings are not used: meta.json, old/z.png." in notes(tmp_path)


def test_many_missing_masks_are_one_problem(tmp_path):
    write(plain(tmp_path, scene(1)), {f"images/x{n}.jpg": photo() for n in range(9)})
    assert len(refusal(tmp_path).splitlines()) == 1


def test_a_coloured_copy_of_the_masks_is_no_second_reading(tmp_path):
    colours = np.array([(0, 0, 0), (250, 50, 83), (50, 183, 250)], np.uint8)
    copies = {f"shown/{n}.png": colours[mask] for n, mask in enumerate(MASKS)}
    assert_reads(write(plain(tmp_path, *MASKS), copies), PETS, *MASKS)
    assert "same regions as masks/{id}.png are left out: shown/0.png" in notes(tmp_path)


def test_prediction_leaves_out_masks_and_no_photos(tmp_path):
    photos = ["extra/b.jpg", "ground/a.jpg", "images/a.jpg"]
    write(tmp_path, dict.fromkeys(photos, photo()) | {"drawn/a.png": scene(1)})
    assert find_input_images(tmp_path) == [tmp_path / name for name in photos]


def test_a_folder_whose_name_is_not_utf8(tmp_path):
    assert names_in(plain(tmp_path / "caf\udce9", scene(1)), "train") == ["0"]
