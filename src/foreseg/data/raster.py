"""An image's values as they are stored, at any depth and with any number of bands."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Valid = NDArray[np.bool_]
"""Whether each pixel holds data, (height, width)."""


@dataclass(frozen=True)
class Raster:
    pixels: NDArray[Any]
    """Upright, (height, width, bands)."""
    where: object
    """How messages refer to it."""
    colours: tuple[int, ...] | None
    """The one band that is grey, or the three that are RGB, counted from 1. `None` if unknown."""
    valid: Valid | None = None
    """`None` if every pixel holds data."""
    is_file: bool = True
    white_is_zero: bool = False

    @property
    def band_count(self) -> int:
        return self.pixels.shape[2]

    @property
    def is_deep(self) -> bool:
        return self.pixels.dtype != np.uint8


class StoredImage(NamedTuple):
    """A raster that is read on demand, and what is known of it before."""

    read: Callable[[], Raster]
    is_deep: bool
    band_count: int


def strips(shape: tuple[int, ...]) -> Iterator[slice]:
    """An image's rows, about a megapixel at a time, so that no work needs a second whole copy."""
    step = 1 + 2**20 // max(1, math.prod(shape[1:2]))
    return (slice(top, min(top + step, shape[0])) for top in range(0, shape[0], step))


def usual_colours(band_count: int) -> tuple[int, ...] | None:
    """The colour bands of grey or RGB, with or without one more band such as alpha."""
    return (1,) if band_count <= 2 else (1, 2, 3) if band_count <= 4 else None


def find_valid(pixels: NDArray[Any], no_data: float | None = None) -> Valid | None:
    """The pixels of which some band is finite and not `no_data`, or `None` if all are."""
    is_float = pixels.dtype.kind == "f"
    if no_data is None and not is_float:
        return None
    valid = np.zeros(pixels.shape[:2], bool)
    for band in np.moveaxis(pixels, 2, 0):
        has_data = np.isfinite(band)
        if no_data is not None and is_float and abs(no_data) > 1e38:
            has_data &= np.abs(band) < np.float64(1e38)  # the lowest float is often written rounded
        elif no_data is not None:
            has_data &= band != no_data
        valid |= has_data
    return None if valid.all() else valid


def both_valid(first: Valid | None, second: Valid | None) -> Valid | None:
    return second if first is None else first if second is None else first & second
