import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from data.making import assert_reads, notes, photo, plain, refusal, scene, write
from PIL import Image

from foreseg.data import IGNORE, open_split, read_image
from foreseg.data.conversion import Conversion
from foreseg.data.unlabelled import open_unlabelled
from foreseg.engine.metrics import count_pixels
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest

GREY = photo()[..., 0]
GREY_AS_RGB = np.dstack([GREY] * 3)
CAT = "background\ncat\n"


def tiff(pixels, *further, no_data=None, tags=(), byteorder=None, **options):
    """`further` are the pixels and the options of later pages."""
    file = io.BytesIO()
    tags = [*tags, *([] if no_data is None else [(42113, "s", 0, str(no_data), True)])]
    kind = {name: options.pop(name) for name in {"imagej", "ome", "bigtiff"} & options.keys()}
    with tifffile.TiffWriter(file, byteorder=byteorder, **kind) as writer:
        writer.write(pixels, extratags=tags, **options)
        for page, own in further:
            writer.write(page, **own)
    return file.getvalue()


def bands(pixels, **options):
    """As GDAL writes several bands by default."""
    return tiff(pixels, photometric="minisblack", planarconfig="contig", **options)


def at_depth(pixels, white):
    return np.rint(pixels * (white / 255)).astype(np.uint16)


def data_of(root, *images, yaml=""):
    files = {"classes.txt": CAT, "foreseg.yaml": yaml}
    for index, image in enumerate(images):
        files |= {f"images/{index}.tif": image, f"masks/{index}.png": scene(1)}
    return write(root, files)


def first_image(data, conversion=None):
    return open_split(data, "train", conversion=conversion).samples[0].read_image()


NAMED = "".join(
    f'<Item name="COLORINTERP" sample="{band}" role="colorinterp">{name}</Item>'
    for band, name in [(1, "Blue"), (2, "Green"), (3, "Red")]
)
FIVE = np.dstack([photo(1)[..., :1], photo()[..., ::-1], photo(2)[..., :1]])
APART = photo().transpose(2, 0, 1)
SAME_PHOTO = {
    "10 bits": tiff(at_depth(photo(), 1023)),
    "12 bits, big-endian": tiff(at_depth(photo(), 4095), byteorder=">"),
    "16 bits, LZW": tiff(at_depth(photo(), 65535), compression="lzw", predictor=True),
    "floats": tiff(photo() / np.float32(255), compression="zstd", photometric="rgb"),
    "bands apart": tiff(at_depth(APART, 4095), photometric="rgb", planarconfig="separate"),
    "grey-tagged bands": bands(photo()),
    "a fourth band": bands(np.dstack([photo(), GREY])),
    "named bands": bands(FIVE, tags=[(42112, "s", 0, f"<GDALMetadata>{NAMED}", True)]),
    "ImageJ channels": tiff(APART, imagej=True, metadata={"axes": "CYX"}),
    "OME channels": tiff(APART, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
    "overviews": tiff(photo(), (photo()[::2, ::2], {"subfiletype": 1}), tile=(16, 16)),
    "unmarked overviews": tiff(photo(), (photo()[::4, ::4], {}), bigtiff=True),
    "a 12-bit PNG": imagecodecs.png_encode(at_depth(photo(), 4095)),
}


@pytest.mark.parametrize("kind", SAME_PHOTO)
def test_however_a_photo_is_stored_it_is_the_same_photo(tmp_path, kind):
    data = data_of(tmp_path, SAME_PHOTO[kind])
    np.testing.assert_array_equal(first_image(data), photo(), strict=True)
    np.testing.assert_array_equal(read_image(data / "images/0.tif"), photo())


@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        *(("RGB", name) for name in ("tiff_lzw", "jpeg", "packbits", "tiff_adobe_deflate")),
        *((mode, "raw") for mode in ("L", "LA", "P", "RGBA", "CMYK")),
        ("YCbCr", "jpeg"),
        ("1", "group4"),
    ],
)
def test_an_8_bit_tiff_is_what_pillow_shows_and_keeps_its_digest(tmp_path, mode, compression):
    file = io.BytesIO()
    Image.fromarray(photo()).convert(mode).save(file, "TIFF", compression=compression)
    split = open_split(data_of(tmp_path, file.getvalue()), "train")
    [sample] = split.samples
    np.testing.assert_array_equal(sample.read_image(), Image.open(file).convert("RGB"))
    assert (sample.pixels_digest, split.conversion) == (digest(file.getvalue()), Conversion())


@pytest.mark.parametrize("stored", [255 - GREY, at_depth(255 - GREY, 4095)])
def test_white_is_zero_inverts_an_image_and_not_a_mask(tmp_path, stored):
    data = data_of(tmp_path, tiff(stored, photometric="miniswhite"))
    np.testing.assert_array_equal(first_image(data), GREY_AS_RGB)
    for mask in scene(255), scene(1) > 0:
        write(data, {"masks/0.png": tiff(mask, photometric="miniswhite")})
        assert_reads(data, ["cat"], scene(1))


@pytest.mark.parametrize("dtype", [np.uint16, np.int16, np.float32])
def test_thermal_counts_fill_the_levels_despite_hot_pixels_and_a_border(tmp_path, dtype):
    counts = (7500 + GREY.astype(int) // 2).astype(dtype)
    counts[0, :9], counts[1, :9], counts[:, -10:] = 30000, 3, 0
    image = first_image(data_of(tmp_path, tiff(counts)))[2:, :-10, 0]
    assert np.ptp(image) > 200
    assert np.corrcoef(image.ravel(), GREY[2:, :-10].ravel())[0, 1] > 0.999


def test_one_range_holds_for_all_images_and_val_has_no_say(tmp_path):
    dim, files = at_depth(photo() // 4, 4095), {"classes.txt": CAT}
    for name, image in [("train/0", dim), ("train/1", at_depth(photo(), 4095)), ("val/2", dim * 9)]:
        files |= {f"images/{name}.tif": tiff(image), f"masks/{name}.png": scene(1)}
    np.testing.assert_array_equal(first_image(write(tmp_path, files)), photo() // 4)
    assert open_split(tmp_path, "val").conversion.value_range.ends == (0, 4095)
    assert "0 is black and 4095 is white" in notes(tmp_path)


def test_the_cache_key_follows_the_conversion_and_the_identity_does_not(tmp_path):
    samples = [
        open_split(data_of(tmp_path, SAME_PHOTO["10 bits"], yaml=yaml), "train").samples[0]
        for yaml in ("", "value_range: [0, 2046]", "bands: [3, 2, 1]")
    ]
    assert len({sample.image_digest for sample in samples}) == 1
    assert len({sample.pixels_digest for sample in samples}) == 3
    assert np.abs(samples[1].read_image() - photo() / 2).max() < 1
    np.testing.assert_array_equal(samples[2].read_image(), photo()[..., ::-1])


def test_many_bands_need_a_choice_which_a_model_then_makes(tmp_path):
    data = data_of(tmp_path / "a", bands(at_depth(FIVE, 4095)))
    assert "has 5 bands" in refusal(data)
    assert "no band 6" in refusal(write(data, {"foreseg.yaml": "bands: [6]"}))
    assert "one band for grey" in refusal(write(data, {"foreseg.yaml": "bands: [1, 2]"}))
    kept = open_split(write(data, {"foreseg.yaml": "bands: [4, 3, 2]"}), "train").conversion
    np.testing.assert_array_equal(first_image(write(data, {"foreseg.yaml": ""}), kept), photo())
    with pytest.raises(ForesegError, match="number of bands is 3"):
        first_image(data_of(tmp_path / "b", tiff(at_depth(photo(), 4095))), kept)


@pytest.mark.parametrize(
    ("trained", "later"), [(1023, 4095), (4095, 65535), (65535, 4095), (4095, 1023)]
)
def test_data_of_another_depth_is_refused_with_advice_that_works(tmp_path, trained, later):
    old, new = (data_of(tmp_path / str(w), tiff(at_depth(photo(), w))) for w in (trained, later))
    kept = open_split(old, "train").conversion
    with pytest.raises(ForesegError, match="another camera") as caught:
        first_image(new, kept)
    write(new, {"foreseg.yaml": str(caught.value).split("`")[1]})
    np.testing.assert_array_equal(first_image(new, kept), photo())
    assert kept.after(open_split(new, "train", conversion=kept).conversion) == kept


@pytest.mark.parametrize(
    "image",
    [
        lambda gap: tiff(np.where(gap, np.nan, GREY / 255).astype(np.float32)),
        lambda gap: tiff(np.where(gap, -5, at_depth(GREY, 4095).astype("i2")), no_data=-5),
        lambda gap: tiff(GREY_AS_RGB, (~gap, {"subfiletype": 4, "photometric": "mask"})),
    ],
)
def test_pixels_without_data_have_no_label_and_no_part_in_the_range(tmp_path, image):
    gap = np.zeros(GREY.shape, bool)
    gap[:12] = True
    data = data_of(tmp_path, image(gap))
    assert_reads(data, ["cat"], np.where(gap, IGNORE, scene(1, dtype=int)))
    np.testing.assert_array_equal(first_image(data)[12:], GREY_AS_RGB[12:])
    [unlabelled] = open_unlabelled(data / "images").samples
    np.testing.assert_array_equal(unlabelled.read_mask() == IGNORE, gap)


@pytest.mark.parametrize(
    ("dtype", "no_data"), [("f4", "-3.40282e+38"), ("f4", "nan"), ("i2", "-9999"), ("u1", "2")]
)
def test_a_masks_no_data_is_ignored(tmp_path, dtype, no_data):
    stored = np.finfo(dtype).min if "e+" in no_data else float(no_data)
    plain(tmp_path, tiff(scene(1, stored, dtype=dtype), no_data=no_data), suffix=".tif")
    assert_reads(tmp_path, ["cat", "dog"], scene(1, IGNORE, dtype=int))


def test_a_mask_whose_no_data_is_0_keeps_its_background(tmp_path):
    plain(tmp_path, tiff(scene(1, 2), no_data=0, compression="lzw"), suffix=".tif")
    assert_reads(tmp_path, ["cat", "dog"], scene(1, 2))


def test_tensors_of_photos_are_the_same_data_and_deep_arrays_get_a_range():
    def opened(image):
        return open_split([(image, scene(255))], "train", names=["cat"])

    dim = photo() // 4
    as_bytes, as_floats, deep = map(opened, (dim, dim / 255, at_depth(photo(), 1023)))
    assert as_floats.conversion == Conversion()
    assert as_floats.samples[0].pixels_digest == as_bytes.samples[0].pixels_digest
    np.testing.assert_array_equal(as_floats.samples[0].read_image(), dim)
    np.testing.assert_array_equal(deep.samples[0].read_image(), photo())
    with pytest.raises(ForesegError, match="without normalisation"):
        opened(photo() / 64 - 2)


def test_version_1_divides_by_the_whole_range_as_pillow_did(tmp_path):
    colour, grey = at_depth(photo(), 4095), at_depth(GREY, 4095)
    write(tmp_path, {"a.tif": tiff(colour), "b.png": grey})
    old = Conversion(version_1=True)
    np.testing.assert_array_equal(
        read_image(tmp_path / "a.tif", old), Image.open(tmp_path / "a.tif")
    )
    np.testing.assert_array_equal(read_image(tmp_path / "b.png", old)[..., 0], np.rint(grey / 257))


def two_frames(kind):
    file, second = io.BytesIO(), [Image.fromarray(photo(1))]
    Image.fromarray(photo()).save(file, kind, save_all=True, append_images=second)
    return file.getvalue()


def claiming(side):
    file = io.BytesIO(tiff(at_depth(FIVE, 4095), photometric="minisblack", planarconfig="contig"))
    with tifffile.TiffFile(file) as opened:
        for name in "ImageWidth", "ImageLength":
            opened.pages.first.tags[name].overwrite(side)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (two_frames("PNG"), "several frames"),
        (two_frames("WEBP"), "several frames"),
        (tiff(APART, imagej=True, metadata={"axes": "TYX"}), "several frames"),
        (tiff(photo())[:3000], "truncated"),
        (tiff(photo(), compression="lzw")[:3000], "truncated"),
        (b"II*\0\xff\xff\0\0", "damaged"),
        (tiff(GREY.astype(np.complex64)), "complex"),
        (claiming(20_000), "250 megapixels"),
        (claiming(15_000), "2 GiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, content, cause):
    message = refusal(data_of(tmp_path, content))
    assert "0.tif: " in message
    assert cause in message


def test_an_image_of_several_strips_is_read_and_counted_whole(tmp_path):
    image, mask = np.tile(photo(), (24, 16, 1)), np.tile(scene(1, dtype=np.uint16), (24, 16))
    files = {"images/0.bmp": image, "images/1.tif": tiff(at_depth(image, 4095))}
    write(tmp_path, files | {"masks/0.png": mask, "masks/1.png": mask, "classes.txt": CAT})
    for sample in open_split(tmp_path, "train").samples:
        assert np.array_equal(sample.read_image(), image)
        counts = count_pixels(sample.read_mask(), mask, 2)
        assert counts.tolist() == [[2816 * 384, 0], [0, 256 * 384]]
