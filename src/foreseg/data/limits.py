"""The largest inputs that are read. Each limit is checked before the costly work starts."""

import threading
import warnings

from PIL import Image

from foreseg.data.resizing import Size, format_size
from foreseg.errors import ForesegError

MAX_PIXELS = 250_000_000
MAX_CLASSES = 10_000
MAX_SHAPES = 20_000
"""In one image."""
MAX_OUTLINE = 10_000_000
"""The length of one shape's outline in pixels."""
MAX_FILE_BYTES = 2 * 1024**3
MAX_TABLE_BYTES = 4 * 1024**2
"""For class lists and YAML files."""


def check_size(size: Size, where: object) -> None:
    if min(size) < 1:
        raise ForesegError(f"{where}: its size is {format_size(size)}, so it has no pixels.")
    if size[0] * size[1] > MAX_PIXELS:
        raise ForesegError(
            f"{where}: {format_size(size)} is over the limit of {MAX_PIXELS // 10**6} megapixels. "
            "Cut it into tiles."
        )


class _RaisedPillowLimit:
    """A context in which Pillow accepts `MAX_PIXELS`, which is above its default limit.

    Pillow has only a global limit, so the last thread to leave restores the program's own.
    """

    def __init__(self) -> None:
        self._lock, self._threads = threading.Lock(), 0
        self.original: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            if not self._threads:
                self.original = limit = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = limit and max(limit, 2 * MAX_PIXELS)  # AVIF gets half
                ours = f".* limit of {2 * MAX_PIXELS} pixels"  # `check_size` refuses these
                warnings.filterwarnings("ignore", ours, Image.DecompressionBombWarning)
            self._threads += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._threads -= 1
            if not self._threads:
                Image.MAX_IMAGE_PIXELS = self.original

    def is_needed_to_decode(self, image: Image.Image) -> bool:
        """Some decoders check the limit again after the file is opened."""
        return self.original is not None and 2 * image.width * image.height > self.original


raised_pillow_limit = _RaisedPillowLimit()
