import struct
import zlib

import numpy as np
import pytest
from data.making import (
    assert_reads,
    disc,
    indexed,
    masks_of,
    notes,
    photo,
    plain,
    refusal,
    scene,
    write,
)
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from foreseg.data import IGNORE, open_split
from foreseg.data.mask_files import encode_mask
from foreseg.errors import ForesegError

PETS = ("cat", "dog")
IDS = scene(1, 2)
ZERO, FULL = np.zeros_like(IDS), np.full_like(IDS, 255)
COLOURS = np.array([(0, 0, 0), (250, 50, 83), (50, 183, 250)], np.uint8)
TABLE = 'colours:\n  "#fa3253": cat\n  "50,183,250": dog\n'
SWAPPED = scene(2, 1)


def signed(*values):
    return scene(*values, dtype=np.int16)


@pytest.mark.parametrize(
    ("mask", "suffix"),
    [
        pytest.param(indexed(IDS, [(0, 0, 0), (128, 0, 0), (0, 128, 0)]), ".png", id="palette"),
        pytest.param(indexed(IDS, [(0, 0, 0)] * 3), ".png", id="black palette"),
        pytest.param(indexed(IDS, [[0] * 3, [128] * 3, [255] * 3]), ".png", id="grey palette"),
        pytest.param(indexed(SWAPPED, [[0] * 3, [2] * 3, [1] * 3]), ".png", id="optimised"),
        pytest.param(np.dstack([IDS] * 3), ".png", id="three channels"),
        pytest.param(np.dstack([IDS, ZERO, ZERO]), ".png", id="red only"),
        pytest.param(np.dstack([IDS, IDS, IDS, FULL]), ".png", id="opaque RGBA"),
        pytest.param(np.dstack([IDS, IDS, IDS, IDS]), ".png", id="four channels"),
        pytest.param(np.dstack([IDS, FULL]), ".png", id="grey and alpha"),
        pytest.param(IDS.astype(np.uint16), ".png", id="16-bit"),
        pytest.param(IDS.astype(np.int32), ".tif", id="32-bit"),
        pytest.param(IDS.astype(np.float32), ".tiff", id="float"),
        pytest.param(IDS, ".BMP", id="bitmap"),
    ],
)
def test_every_way_of_storing_ids_gives_the_same_labels(tmp_path, mask, suffix):
    assert_reads(plain(tmp_path, mask, suffix=suffix), PETS, IDS)


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(COLOURS[IDS], id="RGB"),
        pytest.param(indexed(SWAPPED, COLOURS[[0, 2, 1]]), id="optimised"),
        pytest.param(
            np.dstack([COLOURS[IDS] | (IDS == 0)[..., None] * FULL[..., None], (IDS > 0) * FULL]),
            id="clear",
        ),
    ],
)
def test_colours_are_read_through_the_table(tmp_path, mask):
    assert_reads(plain(tmp_path, mask, classes=None, yaml=TABLE), PETS, IDS)


def test_colours_without_a_table_get_one_to_fill_in(tmp_path):
    message = refusal(plain(tmp_path, COLOURS[IDS]))
    form = message[message.index("colours:") :]
    filled = form.replace('3253":', '3253": cat').replace('b7fa":', 'b7fa": dog')
    assert "`colours.#fa3253` is empty" in refusal(write(tmp_path, {"foreseg.yaml": form}))
    write(tmp_path, {"foreseg.yaml": filled})
    assert_reads(tmp_path, ("dog", "cat"), SWAPPED)


def test_pure_red_and_pure_green_are_not_the_same_id(tmp_path):
    red, green = np.dstack([scene(255), ZERO, ZERO]), np.dstack([ZERO, scene(255), ZERO])
    assert '"#00ff00"' in refusal(plain(tmp_path, red, green), ["cat"])


@pytest.mark.parametrize(
    "mask",
    [
        pytest.param(scene(255), id="8-bit"),
        pytest.param(scene(1).astype(bool), id="1-bit"),
        pytest.param(scene(65535, dtype=np.uint16), id="16-bit"),
        pytest.param(np.dstack([scene(255)] * 3), id="RGB"),
        pytest.param(np.dstack([ZERO, ZERO, ZERO, scene(255)]), id="alpha"),
        pytest.param(indexed(1 - scene(1), [[255] * 3, [0] * 3]), id="optimised"),
    ],
)
@pytest.mark.parametrize("classes", [None, "crack", "background\ncrack"])
def test_white_is_the_class_of_a_binary_mask(tmp_path, mask, classes):
    names = None if classes else ["crack"]
    assert_reads(
        plain(tmp_path, mask, ZERO, classes=classes), ["crack"], scene(1), ZERO, names=names
    )
    assert "255 (white) is 'crack'" in notes(tmp_path, names)


def test_a_binary_mask_needs_to_be_told_which_of_several_classes_it_is(tmp_path):
    assert "any of cat, dog" in refusal(plain(tmp_path, scene(255)))
    assert_reads(tmp_path, PETS, scene(2), names=["Dog"])


def test_255_beside_a_class_is_void(tmp_path):
    plain(tmp_path, scene(1, 255), scene(255), classes="background\ncat")
    assert_reads(tmp_path, ["cat"], signed(1, IGNORE), signed(IGNORE))


def test_a_mix_of_1_and_255_for_one_class_is_refused_until_settled(tmp_path):
    plain(tmp_path, scene(1), scene(255), classes="background\ncat")
    assert "may be 'cat' too, or void" in refusal(tmp_path)
    write(tmp_path, {"foreseg.yaml": "ignore: [255]"})
    assert_reads(tmp_path, ["cat"], scene(1), signed(IGNORE))


def test_ids_over_255_stay_whole_and_255_can_be_a_class(tmp_path):
    names = [f"c{index}" for index in range(1, 301)]
    mask = scene(300, 255, 65535, dtype=np.uint16)
    plain(tmp_path, mask, classes="\n".join(["background", *names]))
    assert_reads(tmp_path, names, signed(300, 255, IGNORE))


def test_16_bit_colour_is_refused_rather_than_cut_to_its_high_byte(tmp_path):
    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    rows = b"".join(b"\0" + row.tobytes() for row in np.dstack([IDS] * 3).astype(">u2"))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 48, 16, 2, 0, 0, 0))
    png = b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    assert "16 bits in each" in refusal(plain(tmp_path, png))


@pytest.mark.parametrize("paint", [255, 128, (255, 255, 255), (250, 50, 83)])
def test_a_two_valued_jpeg_is_thresholded(tmp_path, paint):
    truth = disc(255) > 127
    mask = (truth[..., None] * np.array(paint, np.uint8)).squeeze()
    [read] = masks_of(plain(tmp_path, mask, classes="disc", suffix=".jpg"))
    assert (read != truth).mean() <= (0.01 if paint == (250, 50, 83) else 0)
    assert "JPEG mask is thresholded" in notes(tmp_path)


@pytest.mark.parametrize("mask", [IDS, scene(128, 255), scene(225, 255), COLOURS[IDS]])
def test_a_jpeg_of_several_classes_is_refused(tmp_path, mask):
    assert "0.jpg: is a JPEG" in refusal(plain(tmp_path, mask, suffix=".jpg"))


@pytest.mark.parametrize(
    ("inside", "setting"),
    [
        (255, {"classes": "cat"}),
        (5, {"classes": "background\na\nb\nc\nd\ncat"}),
        ((250, 50, 83), {"classes": None, "yaml": TABLE}),
    ],
)
def test_an_anti_aliased_rim_is_ignored_and_never_becomes_another_class(tmp_path, inside, setting):
    stored = disc(inside).reshape(48, 64, -1)
    on, off = (stored == inside).all(axis=2), (stored == 0).all(axis=2)
    [read] = masks_of(plain(tmp_path, stored.squeeze(), **setting))
    np.testing.assert_array_equal(read, np.select([on, off], [5 if inside == 5 else 1, 0], IGNORE))
    assert f"ignored: 0 ({100 * (~on & ~off).mean():.2g}% of pixels)" in notes(tmp_path)


def test_a_rim_of_one_grey_round_a_binary_mask_is_ignored(tmp_path):
    stored = np.select([disc(255) == 255, disc(255) > 0], [255, 128], 0).astype(np.uint8)
    expected = np.select([stored == 255, stored == 128], [1, IGNORE], 0)
    assert_reads(plain(tmp_path, stored, classes="cat"), ["cat"], expected)


def test_a_wide_blur_is_refused(tmp_path):
    mask = np.tile(np.linspace(-100, 355, 64).clip(0, 255).astype(np.uint8), (48, 1))
    assert "more than a thin rim" in refusal(plain(tmp_path, mask, classes="cat"))


def test_blends_that_equal_real_ids_are_refused_unless_declared_exact(tmp_path):
    mask = disc(3)
    mask[42:, :8], mask[42:, 56:] = 1, 2
    assert "edges look smoothed" in refusal(plain(tmp_path, mask, classes="background\na\nb\nc"))
    assert_reads(write(tmp_path, {"foreseg.yaml": "exact_edges: true"}), "abc", mask)


def test_a_band_that_may_be_a_blend_or_a_border_class_is_refused(tmp_path):
    assert "exact_edges: true" in refusal(plain(tmp_path, disc(2)))


def test_a_thin_class_beside_others_is_kept(tmp_path):
    mask = scene(1, 1)
    mask[30], mask[:, 60] = 2, 2
    assert_reads(plain(tmp_path, mask), PETS, mask)


@pytest.mark.parametrize("beside", [2, 255])
def test_a_value_outside_the_list_is_named_with_its_file_and_count(tmp_path, beside):
    mask = scene(1, beside)
    mask[8:11, 24] = 7
    assert "1.png: holds 7 (3 pixels)" in refusal(plain(tmp_path, IDS, mask))


def test_a_colour_outside_the_table_is_named(tmp_path):
    mask = COLOURS[IDS]
    mask[30:40, 30:40] = (1, 2, 3)
    assert "holds #010203 (100 pixels)" in refusal(plain(tmp_path, mask, yaml=TABLE))


def test_sizes_that_differ_are_both_given_and_a_swap_hints_at_exif(tmp_path):
    first, second = refusal(plain(tmp_path, IDS[:40], IDS.T.copy())).splitlines()[1:]
    assert "64×40 but the image is 64×48" in first
    assert "EXIF" not in first
    assert "EXIF" in second


def test_an_empty_mask_of_another_size_is_accepted(tmp_path):
    assert_reads(plain(tmp_path, IDS, np.zeros((9, 9), np.uint8)), PETS, IDS, ZERO)


def test_palettes_that_disagree_get_a_warning(tmp_path):
    plain(tmp_path, indexed(IDS, COLOURS), indexed(SWAPPED, COLOURS[[0, 2, 1]]))
    assert "palettes disagree on the colour of id 1, 2" in notes(tmp_path)
    assert_reads(write(tmp_path, {"foreseg.yaml": TABLE}), PETS, IDS, IDS)


def test_a_mask_for_each_class_needs_a_priority_where_they_overlap(tmp_path):
    files = {"masks/cat/a.png": scene(255, 255), "masks/dog/a.png": scene(0, 1, 1).astype(bool)}
    write(tmp_path, files | {"images/a.jpg": photo()})
    assert "overlap on 256 pixels" in refusal(tmp_path)
    assert_reads(write(tmp_path, {"foreseg.yaml": "priority: [cat, dog]"}), PETS, scene(1, 1, 2))
    assert_reads(write(tmp_path, {"foreseg.yaml": "priority: dog"}), PETS, scene(1, 2, 2))
    assert "overlap, the one on top is kept: a (8.3% of pixels)" in notes(tmp_path)


def test_a_class_folder_holding_several_ids_is_refused(tmp_path):
    write(tmp_path, {"images/a.jpg": photo(), "masks/cat/a.png": IDS, "masks/dog/a.png": ZERO})
    write(tmp_path, {"classes.txt": "cat\ndog"})
    assert "mask of one class but holds 3" in refusal(tmp_path)


def test_a_mask_that_changes_after_the_check_is_not_misread(tmp_path):
    [sample] = open_split(plain(tmp_path, IDS), "train").samples
    Image.fromarray(scene(9)).save(tmp_path / "masks/0.png")
    with pytest.raises(ForesegError, match="changed since"):
        sample.read_mask()


@given(
    count=st.sampled_from([3, 255, 256, 300]),
    blocks=arrays(np.int16, (3, 4), elements=st.integers(-1, 299)),
)
def test_a_written_mask_reads_back(tmp_path_factory, count, blocks):
    blocks = blocks.clip(max=count - 1)
    blocks[0, 0] = count - 1
    mask = blocks.repeat(16, axis=0).repeat(16, axis=1)
    names = [f"c{index}" for index in range(1, count)]
    root = tmp_path_factory.mktemp("written")
    plain(root, encode_mask(mask, count), classes="\n".join(["background", *names]))
    assert_reads(root, names, mask)
