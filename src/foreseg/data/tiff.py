"""TIFF files: the values that they store, their pixels without data, and their place on a map."""

import io
import logging
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from foreseg.data.limits import MAX_FILE_BYTES, check_size
from foreseg.data.mask_files import palette
from foreseg.data.raster import Raster, Valid, both_valid, find_valid, usual_colours
from foreseg.data.sample import Mask
from foreseg.errors import ForesegError

GeoTags = list[tuple[int, int, int, Any, bool]]

_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"
_ORIENTATION, _GDAL_METADATA, _GDAL_NO_DATA, _DNG_VERSION = 274, 42112, 42113, 50706
_PLACING_TAGS = 33922, 34264, 50844  # tie points, a transformation, a satellite's polynomials
_GEO_TAGS = *_PLACING_TAGS, 33550, 34735, 34736, 34737  # the pixel size and the projection
_COLOUR_ITEM = re.compile(
    r'sample="(\d{1,5})" role="(?:colorinterp|description)">(red|green|blue)<', re.IGNORECASE
)
_GREY = PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE
_JPEG = COMPRESSION.JPEG, COMPRESSION.OJPEG
_MOST_PAGES = 1024

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # its faults become our errors


def is_tiff(content: bytes) -> bool:
    return content.startswith(_SIGNATURES)


class TiffImage:
    """The one image of a TIFF file, without its overviews."""

    def __init__(self, file: TiffFile, where: object) -> None:
        pages = [page.aspage() for page in islice(file.pages, _MOST_PAGES)]
        full = [page for page in pages if not (page.is_reduced or page.is_mask)]
        if _DNG_VERSION in pages[0].tags or (not full and pages[0].subifds):
            raise ForesegError(f"{where}: is camera raw. Save it as JPEG, PNG or TIFF.")
        self.page = page = (full or pages)[0]
        self.where, self.size = where, (page.imagelength, page.imagewidth)
        check_size(self.size, where)
        self._source: Any = file.series[0] if file.is_imagej or file.is_ome else page
        frames = [other for other in full[1:] if not _is_overview(other, page)]
        if set(self._source.axes) - set("YXSC") or (frames and "C" not in self._source.axes):
            raise ForesegError(f"{where}: holds several frames. Save each as its own file.")
        if page.dtype is None or page.dtype.kind not in "buif":
            raise ForesegError(f"{where}: holds complex or unknown numbers. Save it as floats.")
        tile = math.prod(page.chunks)
        if max(math.prod(self._source.shape), tile) * page.dtype.itemsize > MAX_FILE_BYTES:
            raise ForesegError(
                f"{where}: its bands are over the limit of {MAX_FILE_BYTES >> 30} GiB when "
                "decoded. Cut it into tiles."
            )
        self._masks = [p for p in pages if p.is_mask and p.shape == self.size]
        self._is_placed = _is_placed(page)
        # Maps are drawn as they are stored, whatever this tag says.
        self.orientation = 1 if self._is_placed else page.tags.valueof(_ORIENTATION, 1)
        self.is_lossy = page.compression in _JPEG

    @property
    def needs_rendering(self) -> bool:
        """Whether its values are not levels of grey or of RGB: a palette, CMYK, a bitmap."""
        page = self.page
        is_premultiplied = EXTRASAMPLE.ASSOCALPHA in page.extrasamples and page.dtype == np.uint8
        is_plain = page.photometric in (*_GREY, PHOTOMETRIC.RGB) and page.bitspersample >= 8
        is_jpeg = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
        return is_premultiplied or not (is_plain or is_jpeg)

    @property
    def stores_labels(self) -> bool:
        """Whether a mask means its stored values. Most writers of a bitmap mean what it shows."""
        if self.page.bitspersample == 1 and self.page.photometric in _GREY:
            return self.page.software.startswith("tifffile")
        return self.page.photometric in (*_GREY, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE)

    @property
    def palette(self) -> NDArray[np.uint8] | None:
        """(entries, 3)."""
        if self.page.photometric != PHOTOMETRIC.PALETTE or self.page.colormap is None:
            return None
        return (self.page.colormap.T >> 8).astype(np.uint8)

    @property
    def no_data(self) -> float | None:
        with suppress(ValueError):
            return float(str(self.page.tags.valueof(_GDAL_NO_DATA)).replace(",", "."))
        return None

    def values(self) -> NDArray[Any]:
        """Upright, (height, width, bands)."""
        axes, pixels = self._source.axes, self._source.asarray(maxworkers=1)
        pixels = np.moveaxis(pixels, [axes.index("Y"), axes.index("X")], [0, 1])
        return self._upright(pixels.reshape(*pixels.shape[:2], -1))

    def raster(self) -> Raster:
        pixels, page = self.values(), self.page
        valid = both_valid(find_valid(pixels, self.no_data), self.masked())
        has_alpha = EXTRASAMPLE.UNASSALPHA in page.extrasamples
        if has_alpha and self._is_placed and not pixels[..., -1].all():  # the edge of a mosaic
            valid = both_valid(valid, pixels[..., -1] != 0)
        white_is_zero = page.photometric == PHOTOMETRIC.MINISWHITE
        if white_is_zero and pixels.dtype == np.uint8:
            pixels, white_is_zero = ~pixels, False
        colours = self._colours(pixels.shape[2], has_alpha)
        return Raster(pixels, self.where, colours, valid, white_is_zero=white_is_zero)

    def masked(self) -> Valid | None:
        """By the file's transparency mask, which compressed maps have for want of exact values."""
        valid = self._upright(self._masks[0].asarray() != 0) if self._masks else None
        return None if valid is None or valid.all() else valid

    def _colours(self, count: int, has_alpha: bool) -> tuple[int, ...] | None:
        items = _COLOUR_ITEM.findall(str(self.page.tags.valueof(_GDAL_METADATA)))
        named = {name.lower(): int(band) + 1 for band, name in items if int(band) < count}
        if len(named) == 3:
            return named["red"], named["green"], named["blue"]
        if self.page.photometric not in _GREY:
            return 1, 2, 3
        return None if count == 2 and not has_alpha else usual_colours(count)

    def _upright(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if self.orientation in (5, 6, 7, 8):
            pixels = pixels.swapaxes(0, 1)
        down = -1 if self.orientation in (3, 4, 7, 8) else 1
        across = -1 if self.orientation in (2, 3, 6, 7) else 1
        return pixels[::down, ::across]


def _is_overview(other: TiffPage, page: TiffPage) -> bool:
    """Some pyramids do not mark their levels."""
    factor = other.imagewidth / page.imagewidth
    return factor < 0.75 and abs(other.imagelength - factor * page.imagelength) <= 2


def _is_placed(page: TiffPage) -> bool:
    return any(code in page.tags for code in _PLACING_TAGS)


@contextmanager
def open_tiff(content: bytes, where: object) -> Iterator[TiffImage]:
    """Open a TIFF file lazily. Decoding errors in the block become errors that name `where`."""
    try:
        with TiffFile(io.BytesIO(content), _multifile=False) as file:  # it opens no other file
            yield TiffImage(file, where)
    except (ForesegError, MemoryError):
        raise
    except Exception as error:  # the codecs' errors share no base but this
        raise ForesegError(
            f"{where}: is truncated or damaged ({error}). Copy or export it again."
        ) from error


class Place(NamedTuple):
    """Where an image lies on the map."""

    tags: GeoTags

    @classmethod
    def of(cls, path: Path) -> "Place | None":
        """`None` for any file but a GeoTIFF."""
        if path.suffix.lower() not in (".tif", ".tiff") or not path.is_file():
            return None
        with suppress(Exception), TiffFile(path) as file:  # reading its pixels reports any fault
            if _is_placed(page := file.pages.first):
                tags = (tag for tag in page.tags if tag.code in _GEO_TAGS)
                return cls([(t.code, t.dtype, t.count, _plain(t.value), True) for t in tags])
        return None

    def encode(self, mask: Mask, class_count: int, valid: Valid | None) -> bytes:
        """A GeoTIFF of class ids, in which the type's largest value stands for no data."""
        no_data = 255 if class_count <= 255 else 65535
        ids = mask.astype(np.min_scalar_type(no_data))
        if valid is not None:
            ids[~valid] = no_data
        file = io.BytesIO()
        tifffile.imwrite(
            file,
            ids,
            colormap=palette(256).T.astype(np.uint16) * 257 if class_count <= 255 else None,
            compression="zlib",
            tile=(256, 256),
            metadata=None,
            extratags=[*self.tags, (_GDAL_NO_DATA, "s", 0, str(no_data), True)],
        )
        return file.getvalue()


def _plain(value: Any) -> Any:
    return value.encode() if isinstance(value, str) else np.ravel(value).tolist()
