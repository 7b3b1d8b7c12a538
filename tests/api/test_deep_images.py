import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
from PIL import Image
from tiny import NEW, OLD, cli, tiny

import foreseg
from foreseg import ForesegError
from foreseg.data import read_image
from foreseg.data.conversion import BandChoice, Conversion, ValueRange
from foreseg.model.to_onnx.graph import OPSET
from foreseg.model.to_onnx.preprocessing import input_type, resize_nodes

PLACE = [
    (33550, "d", 3, (0.5, 0.5, 0), True),
    (33922, "d", 6, (0, 0, 0, 500000, 4100000, 0), True),
    (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633), True),
    (34737, "s", 0, "WGS 84 / UTM zone 33N|", True),
]


def five_bands(rgb, white=4095):
    """Red, green and blue are the bands 4, 3 and 2."""
    stack = np.dstack([255 - rgb[..., 0], rgb[..., ::-1], rgb[..., 1] // 2])
    return np.rint(stack * (white / 255)).astype(np.uint16)


def save(path, pixels, **options):
    tifffile.imwrite(path, pixels, photometric="minisblack", planarconfig="contig", **options)
    return path


@pytest.fixture(scope="module")
def deep(scenes, tmp_path_factory):
    """The scenes as 12-bit files of five bands, and a model of them. They name no bands."""
    folder = tmp_path_factory.mktemp("deep")
    data = shutil.copytree(scenes, folder / "data")
    for file in list(data.glob("images/*/*.png")):
        save(file.with_suffix(".tif"), five_bands(read_image(file)))
        file.unlink()
    (data / "foreseg.yaml").write_text("bands: [4, 3, 2]\nvalue_range: [0, 4095]")
    model = foreseg.train(data, folder / "model", classes=OLD, **tiny("closed-form"))
    (data / "foreseg.yaml").unlink()
    return data, foreseg.load(model)


@pytest.fixture(scope="module")
def photo(scenes):
    return read_image(scenes / "images/val/val0000.png")


def test_a_deep_model_learns_and_scores_as_the_8_bit_one(deep, scenes, first_model, tmp_path):
    data, model = deep
    plain = first_model("closed-form")
    np.testing.assert_array_equal(
        foreseg.eval(model, data).confusion, foreseg.eval(plain, scenes).confusion
    )
    later = foreseg.load(foreseg.add(model, data, tmp_path / "a", classes=NEW, test=data))
    twin = foreseg.add(plain, scenes, tmp_path / "b", classes=NEW)
    assert later.conversion == model.conversion
    votes = (each.read("weights")["votes"] for each in (later, foreseg.load(twin)))
    np.testing.assert_allclose(*votes, atol=1e-3)
    assert "4095 is white; bands 4, 3 and 2 of 5" in (later.folder / "README.md").read_text()


def test_every_other_command_reads_by_the_models_conversion(deep, tmp_path):
    data, model = deep
    images = data / "images/val"
    made = [foreseg.prepare(model, images, tmp_path / "prepared", max_change=100)]
    found = foreseg.discover(model, images, tmp_path / "found", clusters=3)
    made.append(foreseg.add(model, found, tmp_path / "named", from_clusters={"thing": 1}))
    made.append(foreseg.edit(model, tmp_path / "less", forget=data / "images/train/train0000.tif"))
    made.append(foreseg.export(model, share=tmp_path / "shared", data=data))
    assert {foreseg.load(folder).conversion for folder in made} == {model.conversion}
    assert foreseg.report(model.folder, out=tmp_path / "report.html", data=data).is_file()


def test_an_image_is_forgotten_only_as_it_was_learned(deep, tmp_path):
    file = shutil.copy(deep[0] / "images/train/train0000.tif", tmp_path)
    (tmp_path / "foreseg.yaml").write_text("value_range: [0, 3000]")
    with pytest.raises(ForesegError, match="another `value_range`"):
        foreseg.edit(deep[1], tmp_path / "less", forget=file)


def test_files_arrays_and_tiles_agree(deep, photo, first_model, tmp_path):
    model, plain = deep[1], foreseg.load(first_model("closed-form"))
    assert plain.predict(photo).any()
    for rgb in photo, photo // 3:  # a dim image stays dim
        expected, stack = plain.predict(rgb), five_bands(rgb)
        for form in save(tmp_path / "a.tif", stack), stack, stack.transpose(2, 0, 1), rgb:
            np.testing.assert_array_equal(model.predict(form), expected)
    np.testing.assert_array_equal(model.predict(stack, tile=64), plain.predict(rgb, tile=64))


@pytest.mark.parametrize(("dtype", "read"), [("uint16", (4, 3, 2)), ("float32", (2,))])
def test_the_exported_graph_converts_as_worked_by_hand(dtype, read):
    conversion = Conversion(
        bands=BandChoice(read=read, count=5, is_deep=True),
        value_range=ValueRange(ends=(7000, 7510), dtype=dtype),
    )
    counts = np.array([[[[0, 7100, 7400, 9000, 1], [0, 6000, 7002, 7510, 1]]]], dtype)
    expected = [[255, 255], [200, 1], [50, 0]] if len(read) == 3 else [[50, 0]] * 3
    if dtype == "float32":
        counts[0, 0, 1, 1] = np.nan
    assert input_type(conversion) == (counts.dtype, 5)
    kind = onnx.helper.np_dtype_to_tensor_dtype(counts.dtype)
    image = onnx.helper.make_tensor_value_info("image", kind, [1, "h", "w", 5])
    nodes = resize_nodes(lambda *size: size, "image", "small", conversion)
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(nodes, "start", [image], [onnx.ValueInfoProto(name="small")]),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
    )
    [small] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"image": counts})
    assert small[0, :, 0].tolist() == expected


def test_another_depth_is_refused_with_advice_that_works(deep, photo, tmp_path):
    model, file = deep[1], save(tmp_path / "a.tif", five_bands(photo, 65535))
    with pytest.raises(ForesegError, match=r"a\.tif: .* --value-range 0,65535"):
        model.predict(file)
    done = cli("predict", model.folder, file, "--out", tmp_path / "out", "--value-range", "0,65535")
    assert done.returncode == 0
    np.testing.assert_array_equal(Image.open(tmp_path / "out/a.png"), model.predict(photo))


def test_an_8_bit_model_finds_a_range_and_version_1_keeps_its_own(first_model, photo):
    counts = np.rint(photo * (4095 / 255)).astype(np.uint16)
    model = foreseg.load(first_model("closed-form"))
    np.testing.assert_array_equal(model.predict(counts), model.predict(photo))
    old = foreseg.load(Path(__file__).parents[1] / "released/v1/closed-form")
    dark = np.rint(counts / 257).astype(np.uint8)
    np.testing.assert_array_equal(
        old.predict(counts, confidence=True), old.predict(dark, confidence=True)
    )
    assert json.loads(old.description.model_dump_json())["conversion"]["version_1"]


def test_predict_obeys_the_bands_that_a_folder_declares(first_model, photo, tmp_path):
    model, file = foreseg.load(first_model("closed-form")), tmp_path / "a.tif"
    with pytest.raises(ForesegError, match=r"has 5 bands.*foreseg\.yaml"):
        model.predict(save(file, five_bands(photo)))
    (tmp_path / "foreseg.yaml").write_text("bands: [4, 3, 2]")
    np.testing.assert_array_equal(model.predict(file), model.predict(photo))
    with pytest.raises(ForesegError, match="such as 0,4095"):
        model.predict(file, value_range="9,3")


def test_a_geotiffs_mask_keeps_its_place_and_its_gaps(deep, photo, tmp_path):
    stack = five_bands(photo)
    stack[:40] = 9999
    file = save(tmp_path / "a.tif", stack, extratags=[*PLACE, (42113, "s", 0, "9999", True)])
    for _ in range(2):
        [png] = foreseg.predict(deep[1], file, tmp_path / "out", overlays=True)
    mask = np.asarray(Image.open(png))
    assert mask[40:].any()
    assert not mask[:40].any()
    with Image.open(tmp_path / "out/geotiff/a.tif") as placed:
        assert [placed.tag_v2[tag[0]] for tag in PLACE] == [tag[3] for tag in PLACE]
        assert (placed.tag_v2[42113], np.unique(np.asarray(placed)[:40])) == ("255", [255])
        np.testing.assert_array_equal(np.asarray(placed)[40:], mask[40:])
