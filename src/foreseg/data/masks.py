"""Decoding mask files and arrays to exactly the values that they store."""

import io
from dataclasses import dataclass, field, replace
from pathlib import Path
from tokenize import TokenError
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foreseg.data.conversion import Conversion
from foreseg.data.disk import read_bytes
from foreseg.data.edges import has_square
from foreseg.data.images import as_channels, open_image, upright
from foreseg.data.names import COLOUR
from foreseg.data.raster import Valid, both_valid, find_valid, strips
from foreseg.data.resizing import Size, format_size
from foreseg.data.tiff import TiffImage, is_tiff, open_tiff
from foreseg.errors import ForesegError

MaskKind = Literal["ids", "palette", "colours", "binary", "drawn"]
"""What the values are: ids, palette indices, colour codes, 0 and 1 for off and on, or ids that a
reader rasterised from shapes, which need no mapping."""

RESIZED = "An empty mask of another size is taken at its image's size"
NO_DATA = "Pixels without data are ignored"
ANTIALIASED = "A thin rim of blended edge pixels is ignored"

_LOSSY = {"JPEG", "MPO", "AVIF", "HEIF"}


@dataclass(frozen=True)
class RawMask:
    values: NDArray[np.integer]
    kind: MaskKind
    palette: list[int] = field(default_factory=list)
    """The colour code of each palette index."""
    notes: dict[str, float] = field(default_factory=dict)
    """Notes on how the values were obtained, each with the share of pixels affected, or 0."""
    valid: Valid | None = None
    """`None` unless the file declares that some pixels hold no data."""


def read_mask_file(path: Path, size: Size) -> RawMask:
    return match_size(decode_mask(path), size, path)


def decode_mask(path: Path) -> RawMask:
    if path.suffix.lower() == ".npy":
        return as_raw_mask(_load_array(path), path)
    if is_tiff(content := read_bytes(path)):
        with open_tiff(content, path) as tiff:
            if tiff.stores_labels:
                return _tiff_mask(tiff, path)
    with open_image(content, path) as image:
        if any(";16" in str(tile.args) for tile in image.tile) and image.mode.startswith("RGB"):
            raise ForesegError(
                f"{path}: has 16 bits in each of several channels, which cannot be read "
                "exactly. Save it with one channel."
            )
        if image.mode not in ("RGB", "RGBA") or image.format in _LOSSY:
            return as_raw_mask(image, path)
        colours = np.asarray(upright(image))
        image.close()  # a very large mask's codes need its memory
    return as_raw_mask(colours, path)


def _tiff_mask(tiff: TiffImage, path: Path) -> RawMask:
    if tiff.is_lossy:
        return _threshold(Conversion().apply(tiff.raster()), path)
    values, notes = tiff.values(), {}
    if values.shape[2] > 4:
        raise ForesegError(f"{path}: has {values.shape[2]} bands. Save the class ids in one.")
    valid = tiff.masked()
    if tiff.no_data == 0:  # what rasterising polygons leaves between them
        notes["A mask declares 0 as no-data, which is read as a label all the same"] = 0.0
    valid = both_valid(valid, find_valid(values, tiff.no_data or None))
    if valid is not None:
        values = np.where(valid[..., None], values, values.dtype.type(0))
    if (palette := tiff.palette) is not None:
        return RawMask(
            values[..., 0].astype(np.uint16), "palette", _pack(palette).tolist(), notes, valid
        )
    return replace(as_raw_mask(values, path), notes=notes, valid=valid)


def _load_array(path: Path) -> NDArray[Any]:
    try:
        array = np.lib.format.read_array(io.BytesIO(read_bytes(path)), allow_pickle=False)
    except (ValueError, MemoryError, OverflowError, TokenError, SyntaxError) as error:
        raise ForesegError(
            f"{path}: is damaged, or holds Python objects. Save the ids with `numpy.save`."
        ) from error
    is_colour = array.ndim == 3 and array.shape[2] == 3 and array.dtype == np.uint8
    if np.squeeze(array).ndim > 2 and not (is_colour and array.max(initial=0) > 1):
        raise ForesegError(
            f"{path}: has the shape {array.shape}. Save one id for each pixel; `argmax` gives "
            "those from one layer for each class."
        )
    return array


def match_size(raw: RawMask, size: Size, where: object) -> RawMask:
    """Refuse a mask that is not of the image's size, unless it is empty: that one is resized."""
    if raw.values.shape != size and np.isin(raw.values, (0, COLOUR)).all():
        values = np.full(size, raw.values[0, 0])
        return RawMask(values, raw.kind, raw.palette, {RESIZED: 0.0})
    check_same_size(raw.values.shape, size, where)
    return raw


def check_same_size(labelled: Size, size: Size, where: object) -> None:
    if labelled != size:
        advice = (
            "Width and height are swapped, so the labels probably disregard the photo's EXIF "
            "rotation, or the photo has lost it. Turn one to match the other."
            if labelled == size[::-1]
            else "Export them at the image's size, or resize masks by nearest neighbour."
        )
        raise ForesegError(
            f"{where}: the labels are {format_size(labelled)} but the image is "
            f"{format_size(size)}. {advice}"
        )


def as_raw_mask(mask: Any, where: object) -> RawMask:
    """The values in a Pillow image, an array or a tensor."""
    if isinstance(mask, Image.Image):
        if mask.format in _LOSSY:
            return _threshold(np.asarray(upright(mask).convert("RGB")), where)
        mask = upright(mask)
        if mask.mode == "P":
            levels = bytes(mask.getpalette() or ()).ljust(768, b"\0")
            palette = _pack(np.frombuffer(levels, np.uint8).reshape(256, 3))
            return RawMask(np.asarray(mask), "palette", palette.tolist())
    pixels = as_channels(mask, where)
    if pixels.dtype == bool and pixels.shape[2] == 1:
        return RawMask((pixels[..., 0] != 0).astype(np.uint8), "binary")
    pixels = _without_alpha(_as_integers(pixels, where))
    if pixels.shape[2] == 1:
        return RawMask(pixels[..., 0], "ids")
    if pixels.min() < 0 or pixels.max() > 255:
        raise ForesegError(f"{where}: has colours outside 0 to 255. Give ids in one channel.")
    return RawMask(_pack(pixels), "colours")


def _pack(colours: NDArray[np.integer]) -> NDArray[np.int64]:
    codes = np.full(colours.shape[:-1], COLOUR >> 24, np.int64)
    for channel in range(3):  # in place, for a very large mask
        codes <<= 8
        codes |= colours[..., channel]
    return codes


def _as_integers(pixels: NDArray[Any], where: object) -> NDArray[np.integer]:
    if pixels.dtype.kind in "ui" and pixels.itemsize <= 2:
        return pixels
    if not ((np.abs(pixels) < 2**31) & (pixels == np.rint(pixels))).all():
        raise ForesegError(
            f"{where}: holds values that are not whole numbers of a class id's size. Give the ids "
            "as they are, not scaled to 0..1, and resize masks by nearest neighbour."
        )
    return pixels.astype(np.int32)


def _without_alpha(pixels: NDArray[np.integer]) -> NDArray[np.integer]:
    """Drop alpha, making transparent pixels 0. A black mask on transparency is read from alpha."""
    if pixels.shape[2] in (1, 3):
        return pixels
    colour, alpha = pixels[..., :-1], pixels[..., -1:]
    if alpha.min() == alpha.max():
        return colour if alpha.any() or colour.min() < 255 else alpha
    paint = colour[alpha[..., 0] > 0]
    if not paint.any():
        return alpha
    is_soft_brush = alpha.min() == 0 and (paint == paint[0]).all()
    return colour * (alpha > (alpha.max() // 2 if is_soft_brush else 0))


def _threshold(colours: NDArray[np.uint8], where: object) -> RawMask:
    """Recover a mask of black and one other colour from lossy compression."""
    level = colours.max(axis=2)
    on = level > level.max() // 2
    paint = np.median(colours[on], axis=0) if on.any() else np.full(3, 255)
    error = np.empty_like(level)
    for rows in strips(error.shape):
        error[rows] = np.abs(colours[rows] - on[rows, :, None] * paint.astype(np.int16)).max(axis=2)
    # Compression only rings along edges. A whole square of wrong pixels was a third value.
    full = paint.max()
    if full < 32 or has_square(error > 0.06 * full, 7) or has_square(error > 0.3 * full, 4):
        raise ForesegError(
            f"{where}: is a JPEG or other lossy file, whose compression has mixed its class "
            f"values into {len(np.unique(_pack(colours))):,} different ones. Export the masks "
            "again as PNG; converting this file will not bring them back."
        )
    notes = {"A two-valued JPEG mask is thresholded halfway; PNG would be exact": 0.0}
    return RawMask(on.astype(np.uint8), "binary", notes=notes)
