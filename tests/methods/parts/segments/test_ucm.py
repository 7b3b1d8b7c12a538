import inspect
import runpy
import sys
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label

from foreseg import ForesegError
from foreseg.methods.parts.segments.ucm import (
    ContourHierarchy,
    contour_hierarchy,
    merge_weakest_first,
    oriented_arcs,
    watershed,
    weaken_small_regions,
)


@st.composite
def contour_maps(draw, levels=(1, 3, 10**6), longest=24):
    """Random contours; few levels make plateaus and ties."""
    shape = 8, draw(st.integers(1, longest)), draw(st.integers(1, longest))
    rng, count = np.random.default_rng(draw(st.integers(0, 999))), draw(st.sampled_from(levels))
    relief = rng.integers(0, count, shape[1:]) / count
    return (relief * rng.integers(1, count + 1, shape) / count).astype(np.float32)


def is_nested(fine, coarse):
    return len(set(zip(fine.flat, coarse.flat, strict=True))) == len(np.unique(fine))


def stripes(widths, strengths):
    """One row of basins side by side, and the arcs between them."""
    basins = np.repeat(np.arange(len(widths)), widths)[None]
    contours = np.zeros((8, *basins.shape), np.float32)
    contours[0, 0, np.cumsum(widths)[:-1]] = strengths
    return basins, oriented_arcs(basins, contours)


def test_watershed_of_two_valleys():
    assert watershed(np.array([[1, 0, 2, 5, 3, 1, 4]], np.float32)).tolist() == [[0] * 4 + [1] * 3]


@given(contour_maps(levels=[10**6]))
def test_watershed_equals_rolling_downhill_from_each_pixel(contours):
    relief = contours.max(0)

    def bottom(y, x):
        around = [(y - 1, x), (y, x - 1), (y, x), (y, x + 1), (y + 1, x)]
        inside = [(v, u) for v, u in around if 0 <= v < len(relief) and 0 <= u < relief.shape[1]]
        lowest = min(inside, key=relief.__getitem__)
        return y * relief.shape[1] + x if lowest == (y, x) else bottom(*lowest)

    bottoms = [bottom(y, x) for y, x in np.ndindex(relief.shape)]
    assert watershed(relief).ravel().tolist() == np.unique(bottoms, return_inverse=True)[1].tolist()


@pytest.mark.parametrize("k", range(8))
def test_an_arc_takes_the_response_of_its_own_orientation(k):
    y, x = np.mgrid[-256:256, -256:256] + 0.5
    basins = (x * np.cos(k * np.pi / 8) + y * np.sin(k * np.pi / 8) > 0.1).astype(np.intp)
    contours = np.full((8, 512, 512), 5, np.float32)
    contours[k] = 1
    assert oriented_arcs(basins, contours).strength == pytest.approx([1], abs=0.25)


@given(contour_maps(levels=[10**6], longest=10))
def test_merging_equals_searching_every_pair_of_regions(contours):
    basins = watershed(contours.max(0))
    if basins.max() == 0:
        return
    arcs = oriented_arcs(basins, contours)
    region, heights = np.arange(basins.max() + 1), []
    while len(set(region)) > 1:
        ends = np.sort([region[arcs.first], region[arcs.second]], axis=0).T
        borders = {pair: (ends == pair).all(1) for pair in combinations(np.unique(region), 2)}
        height, (kept, absorbed) = min(
            (np.average(arcs.strength[border], weights=arcs.length[border]), pair)
            for pair, border in borders.items()
            if border.any()
        )
        region[region == absorbed] = kept
        heights.append(height)
    np.testing.assert_allclose(merge_weakest_first(basins, arcs).heights, heights)


def test_cuts_of_a_worked_tree():
    parents = np.array([4, 4, 5, 5, 6, 6, 6])
    hierarchy = ContourHierarchy(np.array([[0, 1, 2, 3]]), parents, np.array([0.2, 0.2, 0.7]))
    assert hierarchy.cut(0.1).tolist() == [[0, 1, 2, 3]]
    assert hierarchy.cut(0.2).tolist() == [[0, 0, 1, 1]]
    assert hierarchy.cut(0.1, max_regions=3).tolist() == [[0, 0, 1, 1]], (
        "equal contours go together"
    )
    assert hierarchy.cut(0.1, max_regions=1).tolist() == [[0, 0, 0, 0]]


def test_a_sliver_joins_its_weaker_side_early_and_the_strong_contour_stays():
    basins, arcs = stripes([1600, 2, 798, 800], [0.5, 0.75, 0.375])
    weakened = weaken_small_regions(merge_weakest_first(basins, arcs), arcs)
    np.testing.assert_allclose(weakened.heights, [0.25, 0.375, 0.75])  # 1/16 of small: halved
    assert np.bincount(weakened.cut(0.3).ravel()).tolist().count(1602) == 1


@given(contour_maps())
def test_cuts_are_nested_connected_and_numbered_from_zero(contours):
    hierarchy = contour_hierarchy(contours)
    cuts = [hierarchy.cut(threshold) for threshold in np.linspace(-0.1, 1, 12)]
    assert np.array_equal(cuts[0], hierarchy.basins)
    assert not cuts[-1].any()
    assert all(is_nested(fine, coarse) for fine, coarse in pairwise(cuts))
    for cut in cuts:
        assert label(cut + 1, connectivity=1).max() == len(np.unique(cut)) == cut.max() + 1


@given(contour_maps(), st.integers(1, 20))
def test_the_cap_gives_the_lowest_cut_that_fits(contours, cap):
    hierarchy = contour_hierarchy(contours)
    cuts = map(hierarchy.cut, [0, *hierarchy.heights])
    assert np.array_equal(hierarchy.cut(0, cap), next(cut for cut in cuts if cut.max() < cap))


def test_higra_is_needed_only_to_merge_regions(monkeypatch):
    monkeypatch.setitem(sys.modules, "higra", None)
    module = runpy.run_path(inspect.getfile(contour_hierarchy))
    with pytest.raises(ForesegError, match="need Higra"):
        module["contour_hierarchy"](np.random.default_rng(0).random((8, 9, 9), np.float32))
