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


def solid_values(values: NDArray[np.integer], side: int = 3) -> list[int]:
    """The values that fill a square of `side` pixels somewhere."""
    low, high = (_over_squares(values, side, reduce) for reduce in (np.minimum, np.maximum))
    return np.unique(low[low == high]).tolist()


def find_smoothing(
    values: NDArray[np.integer], runs: NDArray[np.int64], lengths: NDArray[np.int64]
) -> tuple[list[int], bool] | None:
    """If a mask's edges are ramps: its solid values, and whether blends often equal those.

    Real labels jump. A step of a ramp is a short run whose value lies between its neighbours'.
    """
    before, here, after = runs[:-2], runs[1:-1], runs[2:]
    is_step = ((before < here) == (here < after)) & (lengths[1:-1] <= 2)
    steps = here[is_step]
    if len(steps) < max(16, 0.1 * len(runs)) or len(solid := solid_values(values)) < 2:
        return None
    # Slivers make up to a quarter of the runs in real masks of rooms, but they are of classes that
    # are solid elsewhere. Blends make up values of their own, unless there is room for just one.
    made_up = steps[~np.isin(steps, solid)]
    has_room = (np.abs(before - after)[is_step] > 2).any()
    invents = len(made_up) > len(steps) / 2 and (len(np.unique(made_up)) > 2 or not has_room)
    if len(steps) < 0.3 * len(runs) and not invents:
        return None
    return solid, len(made_up) < 0.9 * len(steps)


def is_rim(values: NDArray[np.integer], labels: Collection[int]) -> bool:
    """Whether the values other than `labels` are only blends of the labels next to them."""
    odd = ~np.isin(values, list(labels))
    if odd.mean() > 0.25 or has_patch(odd, 16) or set(solid_values(values, 4)) - set(labels):
        return False
    planes = [values >> shift & 255 for shift in (16, 8, 0)] if values.max() >= COLOUR else [values]
    between, on_edge = odd.copy(), np.zeros_like(odd)
    for plane in (plane.astype(np.float32) for plane in planes):
        labelled = np.pad(np.where(odd, np.nan, plane), _REACH, constant_values=np.nan)
        low, high = (_over_squares(labelled, 2 * _REACH + 1, f) for f in (np.fmin, np.fmax))
        overshoot = (high - low) // 8  # bicubic and Lanczos filters ring
        between &= (low - overshoot <= plane) & (plane <= high + overshoot)
        on_edge |= low < high
    # The rest are lines and gaps so thin that nothing of them was left unblended.
    return bool((between & on_edge).sum() >= 0.5 * odd.sum())
