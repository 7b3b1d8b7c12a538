"""Labelling tools' own formats. The encoded masks here are what the tools' SDKs wrote."""

import io

import numpy as np
import pytest
from data.making import (
    answers,
    assert_reads,
    masks_of,
    names_in,
    notes,
    photo,
    plain,
    refusal,
    scene,
    write,
)
from data.test_shapes import SQUARE, coco, labelme, line

from foreseg.data import IGNORE, open_split

PETS = ("cat", "dog")
STROKE = scene()
STROKE[8, 8:11] = STROKE[9, 9:11] = 1
BRUSH = [0, 0, 48, 0, 57, 27, 255, 8, 31, 0, 183, 255, 189, 192, 39, 255, 228, 218, 96, 0]
CVAT_MASK = '<mask label="cat" rle="0, 3, 1, 2" left="8" top="8" width="3" height="2"/>'


def cvat(root, shapes):
    labels = "".join(f"<label><name>{name}</name></label>" for name in PETS)
    xml = (
        f"<annotations><meta><job><labels>{labels}</labels></job></meta>"
        f'<image name="day/a.jpg" width="64" height="48">{shapes}</image></annotations>'
    )
    return write(root, {"annotations.xml": xml, "images/day/a.jpg": photo()})


def test_cvat_masks_polygons_and_boxes(tmp_path):
    polygon = '<polygon label="dog" points="24.00,8.00;40.00,8.00;40.00,24.00;24.00,24.00"/>'
    box = '<box label="cat" xtl="24" ytl="8" xbr="56" ybr="24" z_order="3"/><tag label="day"/>'
    cvat(tmp_path, CVAT_MASK + polygon + box)
    for data in tmp_path, tmp_path / "annotations.xml":
        assert_reads(data, PETS, STROKE + scene(0, 2, IGNORE, dtype=int))


def test_cvat_as_datumaro_writes_it(tmp_path):
    """Its masks have the whole image as their box."""
    runs = 'rle="520, 3, 62, 2, 2485" left="0" top="0" width="64" height="48" z_order="0"'
    assert_reads(cvat(tmp_path, f'<mask label="cat" occluded="0" {runs}></mask>'), PETS, STROKE)


def test_cvat_s_higher_layer_lies_on_top(tmp_path):
    cvat(tmp_path, CVAT_MASK + '<polygon label="dog" points="8,8;24,8;24,24;8,24" z_order="1"/>')
    assert_reads(tmp_path, PETS, scene(2))


def test_an_ellipse_turns_clockwise(tmp_path):
    [mask] = masks_of(
        cvat(tmp_path, '<ellipse label="cat" cx="32" cy="24" rx="20" ry="6" rotation="45"/>')
    )
    assert (mask[34, 42], mask[14, 42]) == (1, 0)
    assert mask.sum() == pytest.approx(np.pi * 20 * 6, rel=0.03)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        (CVAT_MASK.replace("0, 3", "0, 9"), "do not fill its box"),
        (CVAT_MASK.replace('width="3"', 'width="1e9"'), "far outside"),
        ('<polygon label="cat"/>', "'points'"),
        ("<polygon", "not valid XML"),
    ],
)
def test_a_faulty_cvat_file_is_named_with_its_cause(tmp_path, shapes, cause):
    message = refusal(cvat(tmp_path, shapes))
    assert "annotations.xml" in message
    assert cause in message


def task(image, *results, **more):
    size = {"original_width": 64, "original_height": 48}
    annotation = {"result": [size | {"type": kind, "value": v} | more for kind, v in results]}
    return {"data": {"image": image}, "annotations": [annotation]}


def test_label_studio_polygons_and_brush_strokes(tmp_path):
    points = (np.array([(24, 8), (40, 8), (40, 24), (24, 24)]) / (0.64, 0.48)).tolist()
    tasks = [
        task(
            "/data/upload/3/8f3a01bc-a_1.jpg",
            ("brushlabels", {"format": "rle", "rle": BRUSH, "brushlabels": ["cat"]}),
            ("polygonlabels", {"points": points, "polygonlabels": ["dog"]}),
            ("choices", {"choices": ["day"]}),
        ),
        task(
            "/data/local-files/?d=my%20photos/b.jpg",
            ("brush", {"rle": BRUSH}),
            ("labels", {"labels": ["dog"]}),
            id="one region",
        ),
        {"data": {"image": "s3://photos/not yet.jpg"}, "annotations": []},
    ]
    files = dict.fromkeys(["a (1).jpg", "b.jpg", "not yet.jpg"], photo())
    write(tmp_path, files | {"project-3.json": tasks})
    assert_reads(tmp_path, PETS, STROKE + scene(0, 2), 2 * STROKE)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({"rle": BRUSH[:-4], "brushlabels": ["cat"]}, "is damaged"),
        ({"rle": [255] * 9, "brushlabels": ["cat"]}, "another size"),
        ({"rle": BRUSH}, "has 0 labels"),
    ],
)
def test_a_faulty_brush_stroke_is_refused(tmp_path, value, cause):
    write(tmp_path, {"a.jpg": photo(), "p.json": [task("a.jpg", ("brushlabels", value))]})
    assert cause in refusal(tmp_path)


def nnunet(root, labels, *channels):
    files = {f"imagesTr/case_1_000{channel}.png": photo(channel) for channel in channels}
    files |= {"labelsTr/case_1.png": scene(1, 2, 3), "imagesTs/case_2_0000.png": photo()}
    return write(root, files | {"dataset.json": {"labels": labels, "file_ending": ".png"}})


NNUNET_LABELS = {"background": 0, "cat": 1, "dog": 2, "ignore": 3}


@pytest.mark.parametrize("labels", [NNUNET_LABELS, {str(v): k for k, v in NNUNET_LABELS.items()}])
def test_nnunet(tmp_path, labels):
    assert_reads(nnunet(tmp_path, labels, 0), PETS, scene(1, 2, IGNORE, dtype=int))


def test_nnunet_s_channels_are_a_question_and_its_regions_need_names(tmp_path):
    for channel, answer in enumerate(answers(nnunet(tmp_path / "a", NNUNET_LABELS, 0, 1))):
        [sample] = open_split(write(tmp_path / "a", {"foreseg.yaml": answer}), "train").samples
        np.testing.assert_array_equal(sample.read_image(), photo(channel))
    assert channel == 1
    assert "`classes: {1:" in refusal(nnunet(tmp_path / "b", {"pet": [1, 2]}, 0))
    write(tmp_path / "b", {"foreseg.yaml": "classes: {1: cat, 2: dog, 3: fox}"})
    assert_reads(tmp_path / "b", [*PETS, "fox"], scene(1, 2, 3))


def test_coco_panoptic(tmp_path):
    colours = np.array([(0, 0, 0), (1, 2, 3), (9, 0, 0), (0, 9, 0)], np.uint8)
    segments = [{"id": i, "category_id": c} for i, c in [(197121, 0), (9, 255), (2304, 0)]]
    annotation = {"image_id": 1, "file_name": "a.png", "segments_info": segments}
    files = {
        "annotations/panoptic_train.json": coco(file_name="a.png", annotations=[annotation]),
        "annotations/panoptic_train/a.png": colours[scene(1, 2, 3)],
        "train/a.png": photo(),
    }
    expected = scene(1, 2, 1, dtype=int)
    assert_reads(write(tmp_path, files), PETS, expected)
    write(tmp_path, {"foreseg.yaml": "ignore: [unlabelled]"})
    assert_reads(tmp_path, PETS, np.where(expected, expected, IGNORE))
    whole = np.where(expected == 1, 0, 2)
    write(tmp_path, {"annotations/panoptic_train/a.png": colours[whole], "foreseg.yaml": ""})
    assert_reads(tmp_path, PETS, np.where(whole, whole, IGNORE))
    write(tmp_path, {"foreseg.yaml": "rename: {unlabelled: background}"})
    assert_reads(tmp_path, PETS, whole)


def pickled():
    np.save(file := io.BytesIO(), np.array([{}]))
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [(pickled(), "Python objects"), (b"", "damaged"), (np.eye(3)[scene(1, 2)], "argmax")],
    ids=["pickle", "empty", "one-hot"],
)
def test_a_faulty_array_is_refused(tmp_path, content, cause):
    assert cause in refusal(plain(tmp_path, content, suffix=".npy"))


def test_each_yolo_export_is_read_by_its_own_file(tmp_path):
    for name in PETS:
        files = {"train/images/a.jpg": photo(), "train/labels/a.txt": line(0, 0)}
        write(tmp_path / name, files | {"data.yaml": f"train: ../train/images\nnames: [{name}]"})
    assert_reads(tmp_path, PETS, scene(1), scene(2))


@pytest.mark.parametrize("val", ["images/test", "/home/me/set/images/test", "[b.txt]"])
def test_yolo_s_file_says_which_images_are_in_which_split(tmp_path, val):
    for seed, name in enumerate(["site", "test", "old"]):
        write(
            tmp_path,
            {f"images/{name}/{seed}.jpg": photo(), f"labels/{name}/{seed}.txt": line(0, 0)},
        )
    yaml = f"train: images/site\nval: {val}\ntest:\nnames: [label, lid]"
    write(tmp_path, {"data.yaml": yaml, "b.txt": "./images/test/1.jpg"})
    for data in tmp_path, tmp_path / "data.yaml":
        assert (names_in(data, "train"), names_in(data, "val")) == (["site/0"], ["1"])


@pytest.mark.parametrize("text", ["A photo of 2 cats", "P0: 7.2 0 6 1 2", "# Compatible with VOC"])
def test_a_text_that_is_named_after_an_image_need_not_be_yolo_s(tmp_path, text):
    files = {"rgb/a.jpg": photo(), "drawn/a.png": scene(1), "notes/a.txt": text}
    assert_reads(write(tmp_path, files), ["cat"], scene(1), names=["cat"])


def test_a_split_that_yolo_s_file_names_in_vain_is_reported(tmp_path):
    yaml = "names: [cat]\ntrain: images\nval: elsewhere"
    write(tmp_path, {"images/a.jpg": photo(), "labels/a.txt": line(0, 0), "data.yaml": yaml})
    assert "has val in elsewhere, which is not here" in notes(tmp_path)


def test_yolo_without_a_list_counts_the_given_names_from_0(tmp_path):
    write(tmp_path, {"images/a.jpg": photo(), "labels/a.txt": line(1, 0)})
    assert_reads(tmp_path, PETS, scene(2), names=PETS)


def test_a_first_class_called_label_is_no_heading(tmp_path):
    files = {"a.jpg": photo(), "a.txt": line(0, 0), "classes.txt": "label\nlid"}
    assert_reads(write(tmp_path, files), ["label", "lid"], scene(1))


def test_labelme_pairs_that_were_renumbered(tmp_path):
    for n, name in enumerate(PETS):
        document = labelme((name, *SQUARE[1:]), imagePath=f"../images/{1 - n}.jpg")
        write(tmp_path, {f"images/{n}.jpg": photo(n), f"labels/{n}.json": document})
    assert_reads(tmp_path, PETS, scene(1), scene(2))


def test_the_cityscapes_layout_with_a_list_of_its_own(tmp_path):
    files = {
        "imgsFine/leftImg8bit/default/a_leftImg8bit.png": photo(),
        "gtFine/default/a_gtFine_labelIds.png": scene(1, 2),
        "gtFine/default/a_gtFine_instanceIds.png": scene(1, 1),
        "label_colors.txt": "0 0 0 background\n9 9 1 cat\n1 9 9 dog",
    }
    assert_reads(write(tmp_path, files), PETS, scene(1, 2))


@pytest.mark.parametrize(
    ("files", "advice"),
    [
        ({"via.json": {"a": {"regions": [{"shape_attributes": {}}]}}}, "via.json is from the VGG"),
        ({"train.csv": "ImageId,EncodedPixels\na.jpg,1 2"}, "train.csv holds run lengths"),
        ({"runs.csv": "img,rle_mask\na.jpg,1 2"}, "runs.csv holds run lengths"),
        ({"task-1-annotation-1-by-1-tag-cat-0.png": scene(255)}, "Export the project as JSON"),
        ({"v.xml": '<annotations><track id="0"/></annotations>'}, "CVAT for images"),
        ({"a.nii.gz": ""}, "a.nii.gz is a volume"),
        ({"a.txt": line(0, 0), "data.yaml": "names: [cat]\nkpt_shape: [2, 2]"}, "keypoints"),
        ({"a.json": '{"annotations":' + "[" * 100_000}, "not valid JSON"),
        ({"a.json": '{"shapes":' + "[" * 800 + "]" * 800 + "}"}, "`imagePath` is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_read_is_named_with_the_way_out(tmp_path, files, advice):
    assert advice in refusal(write(tmp_path, files | {"a.jpg": photo()}))
