"""Samples and splits: labelled data in memory, whatever its format on disk."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from foreseg.data.conversion import Conversion, Declared
from foreseg.data.raster import StoredImage
from foreseg.runtime.cache import digest

BACKGROUND = 0
IGNORE = -1
"""The label of a pixel that is left out of losses and metrics. It cannot collide with a class."""

RgbImage = NDArray[np.uint8]
"""An upright RGB image, (height, width, 3)."""
Mask = NDArray[np.int16]
"""A class index or `IGNORE` for each pixel, (height, width)."""


@dataclass(frozen=True, slots=True)
class Sample:
    """One checked image and its labels, read on demand and from any thread."""

    name: str
    read_image: Callable[[], RgbImage]
    read_mask: Callable[[], Mask]
    present: frozenset[int]
    """The classes in the mask, without `BACKGROUND` and `IGNORE`."""
    image_digest: str
    """Changes when the image does, and not when it is renamed or moved."""
    mask_digest: str
    """Changes when the labels do."""
    stored: StoredImage | None = None
    """What `read_image` converts."""
    conversion: Conversion | None = None
    """The one that `read_image` applies, unless the image needs none."""

    @property
    def pixels_digest(self) -> str:
        """Changes when the result of `read_image` does. It is the key of what is cached."""
        return pixels_digest(self.image_digest, self.conversion)


def pixels_digest(image_digest: str, conversion: Conversion | None) -> str:
    return digest(image_digest, conversion.model_dump()) if conversion else image_digest


@dataclass(frozen=True, slots=True)
class Split:
    """Samples in name order, and the class that each index in their masks stands for."""

    classes: tuple[str, ...]
    """`classes[BACKGROUND]` is the background."""
    samples: tuple[Sample, ...]
    layout: str
    """The format that was read, such as "voc", "ade20k" or "folders"."""
    source: str
    """Where the samples came from, for messages."""
    is_hold_out: bool = False
    """Whether it was set aside from data that has no val split of its own."""
    conversion: Conversion = field(default_factory=Conversion)
    """How its images become 8-bit RGB."""
    declared: Declared = field(default_factory=Declared)
