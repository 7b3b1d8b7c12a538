"""Visual segments: OWT-UCM regions of each image, computed once and cached on disk."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from foreseg.data.sample import RgbImage, Sample
from foreseg.errors import ForesegError
from foreseg.methods.parts.segments.contours import oriented_contours
from foreseg.methods.parts.segments.ucm import ContourHierarchy, contour_hierarchy
from foreseg.runtime import distributed
from foreseg.runtime.cache import Cache, digest
from foreseg.runtime.console import track
from foreseg.runtime.threads import map_ahead

_CACHE = Cache("visual-segments", max_bytes=2**30)
_ALGORITHM_VERSION = 2
"""Part of every cache key: raise it with any change that alters the segments."""


@dataclass(frozen=True)
class VisualSegments:
    """How images are cut into regions of similar brightness, colour and texture."""

    size: int
    """Images whose longest side exceeds this are shrunk to it first."""
    max_segments: int
    """The cut is raised until at most this many regions remain."""
    threshold: float = 0.28
    """Contours no stronger than this are dropped. The default slightly over-segments objects."""

    def __post_init__(self) -> None:
        if self.size < 1:
            raise ForesegError(f"Visual segments need a size of at least 1, not {self.size}.")
        if not 1 <= self.max_segments <= 255:
            raise ForesegError(
                f"Visual segments need max_segments from 1 to 255, not {self.max_segments}."
            )
        if not self.threshold >= 0:
            raise ForesegError(
                f"Visual segments need a threshold of at least 0, not {self.threshold}."
            )

    def compute(self, samples: Sequence[Sample]) -> None:
        """Fill the cache for those of `samples` that it lacks, on all threads and ranks."""
        mine = distributed.shard(samples)
        for _ in track(map_ahead(self._cached_png, mine), "Visual segments", len(mine)):
            pass
        distributed.gather(None)  # wait until the other ranks have cached theirs
        _CACHE.trim()

    def read(self, sample: Sample) -> NDArray[np.uint8]:
        """(h, w) ids 0..n-1 at the shrunk size, computed if not cached. Safe on any thread."""
        with Image.open(io.BytesIO(self._cached_png(sample)), formats=["PNG"]) as image:
            return np.array(image)

    def segment(self, pixels: RgbImage) -> NDArray[np.uint8]:
        """What `read` gives for an image, without the cache."""
        return self.hierarchy(pixels).cut(self.threshold, self.max_segments).astype(np.uint8)

    def hierarchy(self, pixels: RgbImage) -> ContourHierarchy:
        """The image's regions at every threshold, at the shrunk size."""
        return contour_hierarchy(oriented_contours(_shrink(pixels, self.size)))

    def _cached_png(self, sample: Sample) -> bytes:
        settings = self.size, self.max_segments, float(self.threshold)
        key = digest(_ALGORITHM_VERSION, sample.pixels_digest, *settings)
        content = _CACHE.get(key)
        if content is None:
            file = io.BytesIO()
            Image.fromarray(self.segment(sample.read_image())).save(file, "PNG")
            content = file.getvalue()
            _CACHE.put(key, content)
        return content


def _shrink(pixels: RgbImage, size: int) -> RgbImage:
    """`pixels` with a longest side of at most `size`.

    Unlike `resize_image` this is bicubic, and unlike `within` it rounds exact halves exactly.
    Either change would alter the segments.
    """
    longest = max(pixels.shape[:2])
    if longest <= size:
        return pixels
    h, w = (max(1, round(side * size / longest)) for side in pixels.shape[:2])
    return np.asarray(Image.fromarray(pixels).resize((w, h), Image.Resampling.BICUBIC))
