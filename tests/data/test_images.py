import io
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from data.making import assert_reads, notes, photo, plain, refusal, scene, write
from PIL import Image, ImageOps

from foreseg.data import as_rgb, find_images, open_split, read_image
from foreseg.errors import ForesegError

GREY = photo()[..., 0]


def encoded(pixels, kind, orientation=1, **options):
    image, file = Image.fromarray(pixels), io.BytesIO()
    tags = Image.Exif()
    tags[274] = orientation
    image.save(file, kind, **({"exif": tags} if orientation > 1 else {}), **options)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_tagged_photo_is_upright_in_training_and_prediction(tmp_path, kind, orientation):
    content = encoded(photo(), kind, orientation)
    shown = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    assert shown.shape[:2] == ((64, 48) if orientation > 4 else (48, 64))
    mask = scene(1).T.copy() if orientation > 4 else scene(1)
    write(plain(tmp_path, mask), {"images/0.jpg": content})
    assert_reads(tmp_path, ["cat", "dog"], mask)
    np.testing.assert_array_equal(open_split(tmp_path, "train").samples[0].read_image(), shown)
    np.testing.assert_array_equal(read_image(tmp_path / "images/0.jpg"), shown)
    np.testing.assert_array_equal(as_rgb(Image.open(io.BytesIO(content))), shown)
    assert "EXIF tag rotates the image" in notes(tmp_path)


@pytest.mark.parametrize(
    ("stored", "name"),
    [
        (GREY, "grey.png"),
        (np.dstack([GREY] * 3 + [np.full_like(GREY, 200)]), "rgba.png"),
        (np.dstack([GREY, GREY]), "grey_alpha.png"),
        (GREY.astype(np.uint16) * 257, "16.png"),
        ((GREY.astype(np.uint16) * 257).astype(">u2"), "big_endian.tif"),
        (GREY.astype(np.float32) / 255, "float.tif"),
        (Image.fromarray(GREY).convert("P"), "palette.png"),
        (Image.fromarray(GREY).convert("CMYK"), "print.tif"),
    ],
)
def test_every_kind_of_photo_becomes_the_same_rgb(tmp_path, stored, name):
    picture = read_image(write(tmp_path, {name: stored}) / name)
    np.testing.assert_array_equal(picture, np.dstack([GREY] * 3), strict=True)


def test_a_dark_16_bit_photo_is_scaled_like_a_bright_one(tmp_path):
    write(tmp_path, {"a.png": np.full((4, 4), 200, np.uint16)})
    assert read_image(tmp_path / "a.png").max() == 1


def test_an_iphone_photo_is_upright():
    picture = read_image(Path(__file__).with_name("turned.heic"))
    assert picture.shape == (96, 64, 3)
    assert picture[:40, 40:].min() > 240 > 15 > picture[56:].max()


def test_arrays_may_be_floats_or_have_channels_first():
    np.testing.assert_array_equal(as_rgb(photo().transpose(2, 0, 1) / 255), photo())
    np.testing.assert_array_equal(as_rgb(photo().astype(int)), photo())


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (photo() / 64 - 2, "without normalisation"),
        (np.full((4, 4), np.nan), "outside 0 to 1"),
        (np.zeros((2, 8, 8, 3)), "shape"),
        (np.zeros((0, 8, 3)), "no pixels"),
        (None, "NoneType"),
    ],
)
def test_what_is_not_a_picture_is_refused(image, cause):
    with pytest.raises(ForesegError, match=cause):
        as_rgb(image)


def claiming(width, height):
    png = bytearray(encoded(GREY, "PNG"))
    png[16:24] = struct.pack(">II", width, height)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return bytes(png)


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"<html>", "is damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS"),
        (encoded(photo(), "JPEG")[:1500], "truncated"),
        (encoded(photo(), "JPEG", progressive=True)[:1500], "truncated"),
        (encoded(photo(), "PNG")[:5000], "truncated"),
        (encoded(photo(), "TIFF", save_all=True, append_images=[Image.fromarray(GREY)]), "frames"),
        (claiming(20_000, 20_000), "limit of 250 megapixels"),
        (claiming(25_000, 25_000), "limit of 250 megapixels"),
        (claiming(10**6, 10**6), "limit of 250 megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    write(plain(tmp_path, scene(1), content), {"images/0.jpg": content})
    _, image, mask = refusal(tmp_path).splitlines()
    assert "0.jpg: " in image
    assert "1.png: " in mask
    assert cause in image
    assert cause in mask
    with pytest.raises(ForesegError, match=cause):
        read_image(tmp_path / "images/0.jpg")


@pytest.mark.filterwarnings("error::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP", "GIF", "AVIF"])
@pytest.mark.parametrize("limit", [None, 100, 2000, 4000])
def test_pillows_limit_neither_refuses_an_image_nor_changes(tmp_path, monkeypatch, kind, limit):
    write(tmp_path, {"a": encoded(photo(), kind), "damaged": b"<html>"})
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with ThreadPoolExecutor(4) as pool:
        shapes = {image.shape for image in pool.map(read_image, [tmp_path / "a"] * 8)}
    with pytest.raises(ForesegError, match="damaged"):
        read_image(tmp_path / "damaged")
    assert (shapes, Image.MAX_IMAGE_PIXELS) == ({(48, 64, 3)}, limit)


def test_images_are_found_in_order_without_system_files_or_loops(tmp_path):
    wanted = ["a.JPG", "b/c.png", "d.jpeg"]
    hidden = ["._a.JPG", "__MACOSX/a.jpg", "Thumbs.db", ".ipynb_checkpoints/a.png", "@eaDir/a.jpg"]
    write(tmp_path, dict.fromkeys(wanted + hidden, b""))
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in wanted]
    assert find_images(tmp_path / "a.JPG") == [tmp_path / "a.JPG"]
    with pytest.raises(ForesegError, match="does not exist"):
        find_images(tmp_path / "nowhere")


def test_importing_the_readers_loads_no_torch_and_leaves_pillows_limit():
    code = (
        "import sys; from PIL import Image; Image.MAX_IMAGE_PIXELS = 7;"
        "import foreseg.api.check, foreseg.api.download;"
        "assert 'torch' not in sys.modules and Image.MAX_IMAGE_PIXELS == 7"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
