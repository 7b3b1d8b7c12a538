"""Telling the blends that anti-aliasing leaves along edges from values that mean something."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from foreseg.data.names import COLOUR

_REACH = 3
"""How many pixels a blend may lie from the labels on either side of it."""


def _over_squares(values: NDArray[Any], side: int, reduce: np.ufunc) -> NDArray[Any]:
    """`reduce` over each square of `side` pixels that fits in `values`."""
    for _ in range(side - 1):
        values = reduce(values[1:], values[:-1])
        values = reduce(values[:, 1:], values[:, :-1])
    return values


def has_patch(on: NDArray[np.bool_], side: int) -> bool:
    return bool(_over_squares(on, side, np.logical_and).any())


def solid_values(values: NDArray[np.integer]) -> list[int]:
    """The values that fill a square of three pixels somewhere."""
    low, high = (_over_squares(values, 3, reduce) for reduce in (np.minimum, np.maximum))
    return np.unique(low[low == high]).tolist()


def blend_values(runs: NDArray[np.int64], lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """The steps of the ramps in a run-length coded mask, if its edges are ramps, and else none.

    A step is a short run whose value lies between its neighbours'. Real labels jump.
    """
    before, here, after = runs[:-2], runs[1:-1], runs[2:]
    steps = here[((before < here) == (here < after)) & (lengths[1:-1] <= 2)]
    smooth = len(steps) >= max(16, 0.3 * len(runs)) and steps.min() < steps.max()
    return steps if smooth else steps[:0]


def is_rim(values: NDArray[np.integer], labels: Collection[int]) -> bool:
    """Whether the values other than `labels` are only blends of the labels next to them."""
    odd = ~np.isin(values, list(labels))
    if odd.mean() > 0.25 or has_patch(odd, 2 * _REACH + 1):
        return False
    planes = [values >> shift & 255 for shift in (16, 8, 0)] if values.max() >= COLOUR else [values]
    between, on_edge = odd.copy(), np.zeros_like(odd)
    for plane in (plane.astype(np.float32) for plane in planes):
        labelled = np.pad(np.where(odd, np.nan, plane), _REACH, constant_values=np.nan)
        low, high = (_over_squares(labelled, 2 * _REACH + 1, f) for f in (np.fmin, np.fmax))
        overshoot = (high - low) // 8  # bicubic and Lanczos filters ring
        between &= (low - overshoot <= plane) & (plane <= high + overshoot)
        on_edge |= low < high
    return bool((between & on_edge).sum() >= 0.9 * odd.sum())
