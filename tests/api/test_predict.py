import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from tiny import cli

import foreseg
from foreseg import ForesegError
from foreseg.data import IGNORE, open_split, read_image
from foreseg.data.mask_files import palette
from foreseg.data.resizing import resize_image
from foreseg.drawing.legends import with_legend
from foreseg.drawing.overlays import overlay


@pytest.fixture(scope="module")
def model(first_model):
    return foreseg.load(first_model("closed-form"))


@pytest.fixture
def images(scenes, tmp_path):
    return shutil.copytree(scenes / "images/val", tmp_path / "images")


def pixels(path):
    return np.asarray(Image.open(path))


def test_every_form_of_input_gives_the_same_masks(model, images, tmp_path):
    files = sorted(images.iterdir())
    arrays = list(map(read_image, files))
    expected = np.stack([model.predict(file) for file in files])
    assert len(np.unique(expected)) > 2
    batch = np.stack(arrays)
    tensor = torch.tensor(batch).permute(0, 3, 1, 2) / 255
    for form in images, files, arrays, map(Image.open, files), batch, tensor:
        masks = foreseg.predict(model, form)
        assert isinstance(masks, np.ndarray if hasattr(form, "ndim") else list)
        assert np.mean(np.stack(masks) == expected) > 0.9999
    written = foreseg.predict(model, batch[:2], tmp_path / "out", overlays=True)
    assert [path.name for path in written] == ["0000.png", "0001.png"]
    assert np.mean(pixels(written[1]) == expected[1]) > 0.9999
    with pytest.raises(ForesegError, match="empty"):
        model.predict([])
    with pytest.raises(ForesegError, match="expected a Pillow image"):
        model.predict(None)


@pytest.mark.parametrize("method", ["finetune", "ssul"])
def test_confidence_is_the_probability_of_the_class(first_model, images, tmp_path, method):
    loaded, file = foreseg.load(first_model(method)), images / "val0000.png"
    small = torch.tensor(resize_image(read_image(file), (32, 32))).permute(2, 0, 1)[None]
    logits = loaded.read_network().eval()(small).logits.detach()
    logits = F.interpolate(logits, 128, mode="bilinear")[0]
    odds = logits.softmax(0)
    if method == "ssul":  # its last output, the unknown, counts as background
        *odds, unknown = logits.sigmoid()
        odds = torch.stack([(odds[0] + unknown).clamp(max=1), *odds[1:]])
    mask, confidence = loaded.predict(file, confidence=True)
    expected = odds.gather(0, torch.tensor(mask[None]).long())[0].numpy()
    assert np.abs(confidence - expected).max() < 0.51 / 255
    foreseg.predict(loaded, file, tmp_path / "out", confidence=True)
    assert (pixels(tmp_path / "out/confidence/val0000.png") == np.rint(255 * confidence)).all()


def test_closed_form_is_surer_where_it_is_right(model, scenes):
    samples = open_split(scenes, "val").samples
    masks, confidences = model.predict([s.read_image() for s in samples], confidence=True)
    truth = np.stack([s.read_mask() for s in samples])
    right, confidence = np.stack(masks) == np.where(truth > 3, 0, truth), np.stack(confidences)
    assert confidence[right].mean() > confidence[~right].mean() + 0.05
    assert abs(confidence.mean() - right.mean()) < 0.2


def test_a_mosaic_is_right_only_in_tiles(model, scenes):
    scenes = [s.read_image() for s in open_split(scenes, "val").samples]

    def joined(parts):
        return np.vstack([np.hstack(parts[:3]), np.hstack(parts[3:])] * 2)

    singly = joined(model.predict(scenes))
    whole, tiled = (model.predict(joined(scenes), tile=tile) for tile in (None, 128))
    found = singly > 0
    assert np.mean(tiled[found] == singly[found]) > np.mean(whole[found] == singly[found]) + 0.1
    assert (model.predict(scenes[0], tile=128) == model.predict(scenes[0])).all()


def test_eval_measures_a_view_and_names_it(model, scenes):
    plain, larger = foreseg.eval(model, scenes), foreseg.eval(model, scenes, scale=2)
    assert (plain.protocol, larger.protocol) == ("whole images", "whole images, at scale 2")
    assert plain.confusion.sum() == larger.confusion.sum()
    assert plain.miou != larger.miou


def test_a_panorama_gets_a_hint(model, tmp_path, capsys):
    panorama = np.zeros((200, 1600, 3), np.uint8)
    foreseg.predict(model, [panorama[:, :300]], tmp_path)
    foreseg.predict(model, [panorama], tmp_path, tile=200)
    assert "--tile" not in capsys.readouterr().err
    foreseg.predict(model, [panorama], tmp_path)
    assert "--tile" in capsys.readouterr().err


def test_unreadable_files_lose_no_other_and_show_in_the_status(model, images, tmp_path):
    (images / "a.jpg").write_bytes(b"")
    (images / "val0002.png").write_bytes((images / "val0002.png").read_bytes()[:900])
    result = cli("predict", model.folder, images, "--out", tmp_path / "out", "--overlays")
    assert result.returncode == 2
    for part in "2 of 7 images", "a.jpg: is empty", "val0002.png: is truncated":
        assert part in result.stderr
    assert result.stderr.count("Error: ") == 1
    assert len(list((tmp_path / "out").glob("*.png"))) == 5
    last = model.predict(images / "val0005.png")
    assert np.mean(pixels(tmp_path / "out/val0005.png") == last) > 0.9999


def test_no_two_results_share_a_file(model, images, tmp_path):
    (images / "Confidence").mkdir()
    shutil.copy(images / "val0001.png", images / "Confidence/val0000.png")
    with pytest.raises(ForesegError, match=r"Confidence.val0000.png and .*images.val0000.png"):
        foreseg.predict(model, images, tmp_path / "out", confidence=True)
    with pytest.raises(ForesegError, match="would share a file"):
        foreseg.predict(model, list(images.rglob("val0000.png")), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert len(foreseg.predict(model, images, tmp_path / "out")) == 7


def test_an_overlay_never_replaces_an_input(model, images, tmp_path):
    (tmp_path / "overlays").mkdir()
    Image.open(images / "val0000.png").save(tmp_path / "overlays/a.jpg")
    with pytest.raises(ForesegError, match=r"would replace the image .*a\.jpg"):
        foreseg.predict(model, tmp_path / "overlays", tmp_path, overlays=True)


def test_masks_beside_their_images_are_not_predicted(model, images, tmp_path):
    for name in "val0000_mask.png", "face_mask.png":
        shutil.copy(images / "val0000.png", images / name)
    names = {path.name for path in foreseg.predict(model, images, tmp_path / "out")}
    assert names == {"face_mask.png", *(f"val000{n}.png" for n in range(6))}


def test_the_legend_lies_below_and_lists_what_is_there():
    picture, mask = np.full((90, 200, 3), 9, np.uint8), np.zeros((90, 200), np.int16)
    mask[0, :3] = 1, 3, 4
    names = ["background", "дорога", "absent", "自転車", "long\n" * 99]
    sheet = np.asarray(with_legend(picture, mask, names))
    assert (sheet[:90] == picture).all()
    shown = [(sheet[90:] == colour).all(2).any() for colour in palette(5)[1:]]
    assert shown == [True, False, True, True]
    assert (sheet[90:, -2:] == 255).all()  # the long name is cut


def test_an_overlay_in_bands_equals_one_of_any_part():
    rng = np.random.default_rng(0)
    mask = rng.integers(IGNORE, 4, (12, 2**14), np.int16).repeat(3, 0).repeat(4, 1)
    image = rng.integers(0, 256, (*mask.shape, 3), np.uint8)
    assert (overlay(image, mask)[:, :40] == overlay(image[:, :41], mask[:, :41])[:, :40]).all()


def test_labels_are_neither_predicted_on_nor_replaced(model, scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    assert len(foreseg.predict(model, data, tmp_path / "out")) == 16 + 6
    with pytest.raises(ForesegError, match="foreseg did not write it"):
        foreseg.predict(model, data / "images", data / "masks")
    label = "masks/val/val0000.png"
    assert (data / label).read_bytes() == (scenes / label).read_bytes()
    for options in {"overwrite": True}, {}:
        foreseg.predict(model, data / "images/val", data / "masks/val", **options)
    assert (data / label).read_bytes() != (scenes / label).read_bytes()


def test_an_image_too_large_for_its_tiles_does_not_lose_the_rest(model, tmp_path):
    images = [np.zeros((side, side, 3), np.uint8) for side in (2000, 4)]
    with pytest.raises(ForesegError, match="Image 0: A 2000×2000 image would be run at"):
        foreseg.predict(model, images, tmp_path, tile=2)
    assert [path.name for path in tmp_path.iterdir()] == ["0001.png"]
