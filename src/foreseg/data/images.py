"""Decoding image files and arrays, in the same way for training and prediction."""

import io
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from foreseg.data.conversion import Conversion, is_picture
from foreseg.data.disk import existing, read_bytes, walk
from foreseg.data.limits import MAX_PIXELS, check_size, raised_pillow_limit
from foreseg.data.raster import (
    Raster,
    StoredImage,
    Valid,
    both_valid,
    find_valid,
    strips,
    usual_colours,
)
from foreseg.data.resizing import Size
from foreseg.data.sample import RgbImage
from foreseg.data.tiff import is_tiff, open_tiff
from foreseg.errors import ForesegError
from foreseg.runtime.cache import digest

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "AVIF", "JPEG2000")
_ANIMATED = ("PNG", "GIF", "WEBP", "AVIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix")
_READABLE = ".jpg .jpeg .jfif .mpo .png .tif .tiff .bmp .webp .gif .ppm .pgm .avif .jp2 .heic .heif"
# These are found too, so that the user gets an error and they are not silently skipped.
_UNREADABLE = ".jxl .dng .cr2 .cr3 .nef .arw .raf .orf .rw2 .dcm .exr"
IMAGE_SUFFIXES = frozenset(_READABLE.split() + _UNREADABLE.split())

_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SWAPS_AXES = {_EXIF_TRANSPOSES[orientation] for orientation in (5, 6, 7, 8)}
_PNG_EXIF_MARKERS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

Room = Callable[[Size], AbstractContextManager[object]]
"""Waits until there is memory for decoding an image of that size."""


def is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def find_images(path: Path) -> list[Path]:
    """`path` if it is a file, or else the images under it in name order."""
    if not existing(path).is_dir():
        return [path]
    if images := [file for file in walk(path) if is_image(file)]:
        return images
    raise ForesegError(f"{path} holds no images, such as .jpg or .png files.")


@contextmanager
def open_image(content: bytes, where: object) -> Iterator[ImageFile.ImageFile]:
    """Open an image file lazily. Decoding errors in the block become errors that name `where`."""
    try:
        formats = _formats(content, where)
        with raised_pillow_limit:
            image = Image.open(io.BytesIO(content), formats=formats)
        is_large = raised_pillow_limit.is_needed_to_decode(image)
        with image, raised_pillow_limit if is_large else nullcontext():
            check_size((image.height, image.width), where)
            # A photo's further frames are previews or depth maps. `open_tiff` judges a TIFF's.
            if image.format in _ANIMATED and getattr(image, "is_animated", False):
                raise ForesegError(f"{where}: holds several frames. Save each as its own file.")
            yield image
    except UnidentifiedImageError as error:
        raise ForesegError(f"{where}: {_why_unreadable(content)}") from error
    except Image.DecompressionBombError as error:
        raise ForesegError(
            f"{where}: is over the limit of {MAX_PIXELS // 10**6} megapixels. Cut it into tiles."
        ) from error
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError) as error:  # the decoders'
        raise ForesegError(
            f"{where}: is truncated or damaged ({error}). Copy or export it again."
        ) from error


def _formats(content: bytes, where: object) -> tuple[str, ...]:
    if content[4:12] not in _HEIC_BRANDS:
        return _FORMATS
    try:
        import_module("pi_heif").register_heif_opener()
    except ImportError as error:
        raise ForesegError(
            f"{where}: is HEIC. `pip install pi-heif`, or save it as JPEG."
        ) from error
    return ("HEIF",)


def _why_unreadable(content: bytes) -> str:
    if not content:
        return "is empty (0 bytes). Copy or export it again."
    if content.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the image. Run `git lfs pull`."
    return "is damaged, or in an unsupported format (camera raw, DICOM). Save it as JPEG or PNG."


def _exif_transpose(image: Image.Image) -> Image.Transpose | None:
    return _EXIF_TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))


def upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation."""
    # Pillow's `exif_transpose` also rewrites the other tags, and fails on some cameras' own.
    image.load()  # for a TIFF, this applies the orientation and drops the tag
    transpose = _exif_transpose(image)
    return image if transpose is None else image.transpose(transpose)


class ImageFacts(NamedTuple):
    size: Size
    """After EXIF orientation."""
    is_oriented: bool
    """Whether that rotates or flips it."""
    is_deep: bool = False
    band_count: int = 3
    valid: Valid | None = None

    @classmethod
    def of(cls, raster: Raster, is_oriented: bool = False) -> "ImageFacts":
        size = raster.pixels.shape[:2]
        return cls(size, is_oriented, raster.is_deep, raster.band_count, raster.valid)


def verify_image(content: bytes, where: object) -> ImageFacts:
    """Check that an image file is complete, without decoding it in full where possible."""
    if is_tiff(content):
        with open_tiff(content, where) as tiff:
            return ImageFacts.of(decode_image(content, where), tiff.orientation != 1)
    with open_image(content, where) as image:
        size = image.height, image.width
        is_plain_png = image.format == "PNG" and not _is_deep_png(content)
        if is_plain_png and not any(marker in content for marker in _PNG_EXIF_MARKERS):
            image.verify()
            return ImageFacts(size, False)
        transpose = _exif_transpose(image)
        if image.format in ("JPEG", "MPO"):
            image.draft("L", (1, 1))  # decode at the smallest scale
            image.load()
            size = size[::-1] if transpose in _SWAPS_AXES else size
            return ImageFacts(size, transpose is not None)
    return ImageFacts.of(decode_image(content, where), transpose is not None)


def inspect_image(image: Path | Callable[[], Raster]) -> tuple[ImageFacts, str]:
    """What `verify_image` finds in a file or in an image in memory, and its digest."""
    if isinstance(image, Path):
        content = read_bytes(image)
        return verify_image(content, image), digest(content)
    raster = image()
    is_photo = not raster.is_deep or is_picture(raster)
    pixels = Conversion().apply(raster) if is_photo and raster.colours else raster.pixels
    return ImageFacts.of(raster), digest(pixels.shape, pixels.tobytes())


def stored_image(image: Path | Callable[[], Raster], is_deep: bool, band_count: int) -> StoredImage:
    read = partial(read_raster, image) if isinstance(image, Path) else image
    return StoredImage(read, is_deep, band_count)


def read_image(path: Path, conversion: Conversion | None = None) -> RgbImage:
    """An image file as 8-bit RGB, (height, width, 3), after EXIF orientation."""
    return (conversion or Conversion()).apply(read_raster(path))


def as_rgb(image: Any, where: object = "The image") -> RgbImage:
    """A Pillow image, or an array or tensor with channels first, last or absent, as 8-bit RGB."""
    return Conversion().apply(as_raster(image, where))


def read_raster(path: Path, room: Room = nullcontext) -> Raster:
    return decode_image(read_bytes(path), path, room)


def decode_image(content: bytes, where: object, room: Room = nullcontext) -> Raster:
    valid = None
    if is_tiff(content):
        with open_tiff(content, where) as tiff, room(tiff.size):
            if not tiff.needs_rendering:
                return tiff.raster()
            if tiff.no_data is not None:
                valid = find_valid(tiff.values(), tiff.no_data)
    with open_image(content, where) as image, room(image.size):
        if _is_deep_png(content) and image.mode.startswith(("RGB", "LA")):  # Pillow would cut it
            from imagecodecs import png_decode  # large, and needed for nothing else here

            bands = np.moveaxis(png_decode(content), 2, 0)
            if (transpose := _exif_transpose(image)) is not None:
                bands = np.array([Image.fromarray(band).transpose(transpose) for band in bands])
            return Raster(np.moveaxis(bands, 0, 2), where, usual_colours(len(bands)))
        raster = as_raster(image, where)
        return replace(raster, is_file=True, valid=both_valid(valid, raster.valid))


def _is_deep_png(content: bytes) -> bool:
    return content.startswith(b"\x89PNG") and content[24:25] == b"\x10"


def as_raster(image: Any, where: object, band_count: int = 0) -> Raster:
    """An image in memory. It may have up to 4 bands, or `band_count`."""
    if isinstance(image, Image.Image):
        image = upright(image)
        check_size((image.height, image.width), where)
        if not image.mode.startswith(("I", "F")):
            return Raster(_rgb_pixels(image), where, (1, 2, 3), is_file=False)
    pixels = as_channels(image, where, band_count)
    if pixels.dtype == bool:
        pixels = pixels * np.uint8(255)
    native = np.float64 if pixels.itemsize > 8 else pixels.dtype.newbyteorder("=")
    pixels = pixels.astype(native, copy=False)
    return Raster(pixels, where, usual_colours(pixels.shape[2]), find_valid(pixels), is_file=False)


def _rgb_pixels(image: Image.Image) -> RgbImage:
    """Converted in strips, since each of Pillow's steps makes a copy."""
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    with raised_pillow_limit:
        for rows in strips(pixels.shape):
            strip = image.crop((0, rows.start, image.width, rows.stop))
            strip = strip.convert("RGBA") if strip.mode == "P" else strip
            pixels[rows] = np.asarray(strip.convert("RGB"))
    return pixels


def as_channels(image: Any, where: object, band_count: int = 0) -> NDArray[Any]:
    """An array or tensor of numbers as (height, width, 1 to 4 channels or `band_count`)."""
    pixels = np.asarray(image.detach().cpu() if hasattr(image, "detach") else image)
    shape, counts = pixels.shape, {1, 2, 3, 4, band_count or 1}
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and shape[0] in counts and shape[2] not in counts:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim != 3 or pixels.shape[2] not in counts or pixels.dtype.kind not in "buif":
        most = f"{band_count} bands or " if band_count > 4 else ""
        raise ForesegError(
            f"{where}: expected a Pillow image or numbers of shape (height, width), with {most}up "
            f"to 4 channels first or last, but got {type(image).__name__} of shape {shape}."
        )
    check_size(pixels.shape[:2], where)
    return pixels
