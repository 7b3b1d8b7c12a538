import json

import numpy as np
import pytest
from data.making import masks_of, refusal
from PIL import Image

from foreseg.data import class_key, open_split
from foreseg.data.dataset import scan_dataset


@pytest.mark.parametrize(
    ("export", "layout", "images", "name", "pixels"),
    [
        ("coco_polygons", "coco", 3, "bus", 117_890),
        ("coco_rle", "coco", 2, "horse", 31_728),
        ("cvat_mask", "cvat", 2, "tool", 61_620),
        ("labelme", "labelme", 3, "bus", 118_222),
        ("roboflow_mask", "roboflow", 25, "bin", 6_544),
    ],
)
def test_real_exports(real_data, export, layout, images, name, pixels):
    found = scan_dataset(real_data / "exports" / export, None)
    assert (found.layout, len(found.checked), found.findings.problems) == (layout, images, [])
    assert found.pixels()[found.classes.index(name)] == pixels


def test_labelme_agrees_with_its_own_conversion_to_coco(real_data):
    def by_name(export):
        data = real_data / "exports" / export
        names = np.array([*open_split(data, "train").classes, "background"])
        return np.concatenate([names[mask].ravel() for mask in masks_of(data)])

    assert (by_name("labelme") == by_name("coco_polygons")).mean() > 0.99


def test_coco_run_lengths_agree_with_the_panoptic_pictures(real_data):
    root = real_data / "exports/coco_rle"
    panoptic = json.loads((root / "panoptic_examples.json").read_text())
    split = open_split(root, "train")
    indices = {each["id"]: split.classes.index(each["name"]) for each in panoptic["categories"]}
    for sample, record in zip(split.samples, panoptic["annotations"], strict=True):
        colours = np.asarray(Image.open(root / "panoptic_examples" / record["file_name"]))
        ids = colours @ [1, 256, 65536]
        expected = sum(
            (ids == s["id"]) * indices[s["category_id"]] for s in record["segments_info"]
        )
        np.testing.assert_array_equal(sample.read_mask(), expected)


def test_coco_panoptic_agrees_with_its_own_conversion_to_run_lengths(real_data):
    root = real_data / "exports/coco_rle"
    for read, converted in zip(
        masks_of(root / "panoptic_examples.json"), masks_of(root), strict=True
    ):
        np.testing.assert_array_equal(read.clip(0), converted)


def test_ade20k_has_151_distinct_names_and_the_published_classes_in_each_image(real_data):
    split = open_split(real_data / "ade20k", "val")
    lines = (real_data / "splits/image_classes/ade_val.txt").read_text().splitlines()
    published = {name: set(map(int, ids)) for name, *ids in map(str.split, lines)}
    assert len(set(map(class_key, split.classes))) == 151
    assert (split.classes[1], split.classes[150]) == ("wall", "flag")
    assert [sample.present for sample in split.samples] == [
        published[s.name] for s in split.samples
    ]
    assert "no train split" in refusal(real_data / "ade20k")
