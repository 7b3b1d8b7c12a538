"""Formats that store outlines."""

import base64
import io
import json

import numpy as np
import pytest
from data.making import assert_reads, masks_of, names_in, notes, photo, refusal, scene, write
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco_mask

from foreseg.data import IGNORE, open_split

PETS = ("cat", "dog")


def outline(first, last=None):
    """The polygon round blocks of `scene`."""
    left, right = 8 + 16 * first, 24 + 16 * (last or first)
    return [left, 8, right, 8, right, 24, left, 24]


def packed(mask):
    code = coco_mask.encode(np.asfortranarray(mask))
    return {"size": code["size"], "counts": code["counts"].decode()}


def coco(*annotations, file_name="a.jpg", **changes):
    return {
        "images": [{"id": 1, "file_name": file_name, "width": 64, "height": 48}],
        "categories": [{"id": 255, "name": "dog"}, {"id": 0, "name": "cat"}],
        "annotations": [
            {"image_id": "1", "category_id": 0, "bbox": [40, 8, 16, 16]} | each
            for each in annotations
        ],
    } | changes


CAT = {"segmentation": [outline(0)]}


def test_coco_polygons_run_lengths_and_crowds(tmp_path):
    flat = np.concatenate([[0], scene(0, 0, 1).ravel("F"), [1]])
    counts = np.diff(np.flatnonzero(np.diff(flat)), prepend=0).tolist()
    document = coco(
        CAT,
        {"segmentation": packed(scene(0, 1)), "category_id": 255},
        {"segmentation": {"size": [48, 64], "counts": counts}, "iscrowd": 1},
    )
    write(tmp_path, {"images/a.jpg": photo(), "annotations/instances_default.json": document})
    assert_reads(tmp_path, PETS, scene(1, 2, 1))
    assert_reads(tmp_path / "annotations/instances_default.json", PETS, scene(1, 2, 1))


def test_the_smaller_shape_lies_on_top_unless_a_priority_is_given(tmp_path):
    document = coco(CAT, {"segmentation": [outline(0, 1)], "category_id": 255})
    assert_reads(write(tmp_path, {"a.jpg": photo(), "a.json": document}), PETS, scene(1, 2))
    assert_reads(write(tmp_path, {"foreseg.yaml": "priority: [dog]"}), PETS, scene(2, 2))


def test_a_box_without_an_outline_is_void_and_boxes_alone_are_refused(tmp_path):
    write(tmp_path, {"a.jpg": photo(), "a.json": coco(CAT, {"segmentation": []})})
    assert_reads(tmp_path, PETS, scene(1, 0, IGNORE, dtype=int))
    write(tmp_path, {"a.json": coco({"segmentation": []})})
    assert "no labels" in refusal(tmp_path)
    assert "without polygons or RLE" in refusal(tmp_path)


def test_roboflow_coco_has_a_file_for_each_split_and_a_dummy_category(tmp_path):
    categories = [
        {"id": 0, "name": "cat", "supercategory": "none"},
        {"id": 1, "name": "cat", "supercategory": "cat"},
    ]
    for block, split in enumerate(["train", "valid"]):
        annotation = {"segmentation": [outline(block)], "category_id": 1}
        files = {
            "a.jpg": photo(block),
            "_annotations.coco.json": coco(annotation, categories=categories),
        }
        write(tmp_path / split, files)
    assert_reads(tmp_path, ["cat"], scene(1))
    np.testing.assert_array_equal(open_split(tmp_path, "val").samples[0].read_mask(), scene(0, 1))


@pytest.mark.parametrize("written", ["C:\\Users\\me\\A.JPG", "../../a.jpg", "/srv/upload/a.jpg"])
def test_a_path_in_an_annotation_only_ever_picks_a_file_in_the_folder(tmp_path, written):
    root = tmp_path / "one/two"
    write(tmp_path, {"a.jpg": photo(), "one/two/labels.json": coco(CAT, file_name=written)})
    assert "is not in" in refusal(root)
    assert names_in(write(root, {"images/a.jpg": photo()}), "train") == ["a"]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (json.dumps(coco(CAT))[:-30], "truncated"),
        (json.dumps(coco(CAT)).encode("utf-16"), "UTF-8"),
        (coco(CAT | {"category_id": 5}), "category id 5"),
        (coco(CAT | {"image_id": 5}), "image id 5"),
        (coco(CAT, categories=[{"id": 0}]), "`categories.0.name` is missing"),
        (coco(CAT, categories=[{"id": 0, "name": "a"}, {"id": 1, "name": "A"}]), "listed twice"),
        (coco(CAT, images=[{"id": 1, "file_name": "a.jpg", "width": 48, "height": 64}]), "EXIF"),
        (coco({"segmentation": [[0, 0, 1e12, 0, 5, 5]]}), "far outside"),
        (coco({"segmentation": [[0, 0, float("nan"), 0, 5, 5]]}), "far outside"),
        (coco({"segmentation": [[0, 0, 9, 0, 5, 5, 1]]}), "odd number"),
        (coco({"segmentation": "a.png"}), "`segmentation` should be a valid list"),
        (coco({"segmentation": {"size": [48, 64], "counts": [5, 5]}}), "RLE is damaged"),
        (coco({"segmentation": {"size": [48, 64], "counts": "55"}}), "RLE is damaged"),
        (coco({"segmentation": {"size": [48, 64], "counts": "ooo4"}}), "RLE is damaged"),
        (coco({"segmentation": {"size": [10**6, 10**6], "counts": "0"}}), "the image is 64×48"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_faulty_coco_file_is_named_with_its_cause(tmp_path, document, cause):
    message = refusal(write(tmp_path, {"a.jpg": photo(), "labels.json": document}))
    assert "labels.json" in message
    assert cause in message


@given(arrays(np.uint8, (6, 8), elements=st.integers(0, 2)).filter(np.any))
def test_any_mask_survives_a_trip_through_coco(tmp_path_factory, blocks):
    mask = blocks.repeat(8, axis=0).repeat(8, axis=1)
    annotations = [
        {"segmentation": packed((mask == index).astype(np.uint8)), "category_id": category}
        for index, category in [(1, 0), (2, 255)]
    ]
    root = write(tmp_path_factory.mktemp("coco"), {"a.jpg": photo(), "a.json": coco(*annotations)})
    assert_reads(root, PETS, mask)


def embedded(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def labelme(*shapes, **changes):
    keys = ("label", "shape_type", "points", "mask")
    return {
        "shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes],
        "imagePath": "..\\images\\a.jpg",
    } | changes


SQUARE = ("dog", "polygon", [[8, 8], [23, 8], [23, 23], [8, 23]])


def test_labelme_shapes_are_drawn_in_order(tmp_path):
    document = labelme(
        ("Cat", "rectangle", [[55, 23], [8, 8]]),
        SQUARE,
        ("__ignore__", "mask", [[40, 8], [55, 23]], embedded(np.ones((16, 16), np.uint8))),
    )
    write(tmp_path, {"images/a.jpg": photo(), "json/a.json": document, "images/b.jpg": photo()})
    assert_reads(tmp_path, ["Cat", "dog"], scene(2, 1, IGNORE, dtype=int))
    assert "without labels are left out: images/b.jpg." in notes(tmp_path)


@pytest.mark.parametrize(
    ("kind", "points", "area"),
    [
        ("circle", [[30, 24], [30, 44]], np.pi * 20.5**2),
        ("line", [[10, 24], [49, 24]], 400),
        ("point", [[30, 24]], np.pi * 5.5**2),
    ],
)
def test_labelme_circles_lines_and_points(tmp_path, kind, points, area):
    [mask] = masks_of(write(tmp_path, {"a.jpg": photo(), "a.json": labelme(("cat", kind, points))}))
    assert mask[24, 30] == 1
    assert mask.sum() == pytest.approx(area, rel=0.05)


def test_labelme_finds_an_embedded_image_and_a_renamed_one(tmp_path):
    files = {"a.json": labelme(SQUARE, imageData=embedded(photo(1)))}
    write(tmp_path, files | {"b.json": labelme(SQUARE), "b.png": photo(2)})
    for seed, sample in zip([1, 2], open_split(tmp_path, "train").samples, strict=True):
        np.testing.assert_array_equal(sample.read_image(), photo(seed))


def test_every_faulty_labelme_file_is_named(tmp_path):
    files = {"a.json": labelme(SQUARE), "b.json": "", "c.json": labelme(("cat", "cuboid", []))}
    message = refusal(write(tmp_path, files | {"b.jpg": photo(), "c.jpg": photo()}))
    for part in ["3 problems", "a.json: its image", "b.json: is truncated", "shape_type"]:
        assert part in message


def yolo(root, text, names="names: {0: cat, 1: dog}"):
    files = {
        "images/train/a.jpg": photo(1),
        "images/train/b.jpg": photo(2),
        "labels/train/a.txt": text,
    }
    return write(root, files | {"data.yaml": f"train: ../train/images\n{names}"})


def line(index, block):
    return f"{index} " + " ".join(map(str, np.divide(outline(block), [64, 48] * 4)))


@pytest.mark.parametrize("names", ["names: {0: cat, 1: dog}", "nc: 2\nnames: ['cat', 'dog']"])
def test_yolo_class_0_is_a_class_and_an_image_without_a_file_is_background(tmp_path, names):
    yolo(tmp_path, f"{line(0, 0)}\r\n{line(1, 1)} \r\n\r\n0 0.75 {1 / 3} 0.25 {1 / 3}", names)
    for data in (tmp_path, tmp_path / "data.yaml"):
        assert_reads(data, PETS, scene(1, 2, IGNORE, dtype=int), scene())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (line(2, 0), "line 1: class 2 is not one of 0, 1"),
        (line(0, 0).replace(".", ","), "points for decimals"),
        (line(0, 0) + " 0.9", "9 numbers"),
        ("0 8 8 24 8 24 24", "0 to 1"),
        ("0 0.5 0.5 0.2 0.2", "only boxes"),
    ],
)
def test_a_faulty_yolo_line_is_refused_with_its_cause(tmp_path, text, cause):
    assert cause in refusal(yolo(tmp_path, text))
