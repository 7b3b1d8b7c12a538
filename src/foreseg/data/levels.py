"""The range of values that deep images use, and whether other images fit a range."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from foreseg.data.raster import Raster

Levels = NDArray[np.float64]
"""A sample of an image's values. Each image gives the same number, or none if it has no data."""
Misfit = Literal["outside", "clipped", "flat"]

_SAMPLED = 2**14
_CAMERA_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_FILL_VALUES = 0, -9999, -32768, -32767, 65535
_OUTLIER_SPANS = 3  # this far beyond the middle 98% lie hot and dead pixels
_HEADROOM = 0.1  # of the span, at each end, for scenes that are a little warmer or colder
_FLAT = 1 / 12  # of the range, which leaves about 20 levels


def levels_of(raster: Raster, bands: Sequence[int]) -> Levels:
    height, width, _ = raster.pixels.shape
    count, rng = height * width, np.random.default_rng(0)  # a grid could fall on a pattern
    places = np.arange(count) if count <= _SAMPLED else rng.integers(count, size=_SAMPLED)
    rows, columns = np.divmod(places, width)
    values = raster.pixels[rows, columns][:, [band - 1 for band in bands]].astype(np.float64)
    if raster.valid is not None:
        values = values[raster.valid[rows, columns]]
    values = np.sort(values[np.abs(values) < 1e30])
    return values[np.arange(_SAMPLED) * len(values) // _SAMPLED] if len(values) else values


def find_range(images: Sequence[Levels], dtype: np.dtype[Any]) -> tuple[float, float]:
    """A camera's whole range if the values fill half of it, or else just what they use."""
    whites = (1, *_CAMERA_WHITES) if dtype.kind == "f" else _CAMERA_WHITES
    low, high = _used(np.concatenate(images))
    if low == high:  # nothing to go by
        return min(low, 0), max(high, 1 if dtype.kind == "f" else 65535)
    white = next((white for white in whites if high <= white), np.inf)
    # A spread of over 14 bits can only be a 16-bit camera's.
    if low >= 0 and high - low > white / (4 if white == 65535 else 2):
        return 0, white
    room = _HEADROOM * (high - low)
    digits = 2 - int(np.floor(np.log10(high - low)))
    return round(max(low - room, 0) if low >= 0 else low - room, digits), round(high + room, digits)


def _used(values: Levels) -> tuple[float, float]:
    """The lowest and highest value, without outliers and the fill of undeclared borders."""
    for candidates in _without_fill(values), values:
        if len(candidates) and np.ptp(candidates) > 1e-20:
            low, high = np.quantile(candidates, [0.01, 0.99])
            reach = _OUTLIER_SPANS * (high - low) or np.inf
            kept = candidates[(low - reach <= candidates) & (candidates <= high + reach)]
            low, high = np.quantile(kept, [0.001, 0.999])
            return (float(low), float(high)) if low < high else (kept.min(), kept.max())
    return (float(values[0]),) * 2 if len(values) else (0, 0)


def _without_fill(values: Levels) -> Levels:
    return values[~np.isin(values, _FILL_VALUES)]


def find_misfit(levels: Levels, ends: tuple[float, float]) -> Misfit | None:
    """What a range does to an image: "outside" ruins it, and the others may harm it."""
    values, (low, high) = _without_fill(levels), ends
    if not len(values) or not np.ptp(values):
        return None

    def share_beyond(spans: float) -> float:
        margin = spans * (high - low)
        return float(np.mean((values < low - margin) | (values > high + margin)))

    is_camera = low == 0 and high in _CAMERA_WHITES  # which never exceeds its white
    if share_beyond(0.25) > (0.2 if is_camera else 0.5):
        return "outside"
    if share_beyond(0.01) > 0.2:
        return "clipped"
    darkest, brightest = _used(values)
    is_dim = is_camera and brightest <= high / 4  # as if it had two bits fewer
    return "flat" if is_dim or brightest - darkest < _FLAT * (high - low) else None
