"""From oriented contours to nested regions: the oriented watershed and the ultrametric map."""

from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from foreseg.errors import ForesegError

IntArray = NDArray[np.intp]
Float64Array = NDArray[np.float64]

_GRID_SQUARES = 32
"""How many squares of the grid that splits arcs span the longest side."""
_SMALL_REGION = 0.01
"""The share of the image below which a region's contour is weakened."""


@dataclass(frozen=True)
class Arcs:
    """The borders between neighbouring basins, one entry for each pair."""

    first: IntArray
    second: IntArray
    length: Float64Array
    """In pixel sides."""
    strength: Float64Array
    """The mean along the arc of the contour response in the arc's own orientation."""


@dataclass(frozen=True)
class ContourHierarchy:
    """An ultrametric contour map, kept as the tree in which its n finest regions merge."""

    basins: IntArray
    """(h, w), ids 0..n-1: the leaves."""
    parents: IntArray
    """(2n - 1,): node n + i is made by merge i, and the root is its own parent."""
    heights: Float64Array
    """(n - 1,), ascending: the strength of the contour that each merge removes."""

    def cut(self, threshold: float, max_regions: int | None = None) -> IntArray:
        """The regions between contours stronger than `threshold`: (h, w), ids from 0.

        The threshold is raised until at most `max_regions` remain.
        """
        leaves = len(self.heights) + 1
        if max_regions is not None and leaves > max_regions:
            threshold = max(threshold, self.heights[-max_regions])
        made = leaves + np.searchsorted(self.heights, threshold, side="right")
        roots = _roots(np.where(self.parents < made, self.parents, np.arange(len(self.parents))))
        return np.unique(roots[:leaves], return_inverse=True)[1][self.basins]


def contour_hierarchy(contours: NDArray[np.float32]) -> ContourHierarchy:
    """OWT-UCM of (orientations, h, w) contour strengths."""
    basins = watershed(contours.max(0))
    if basins.max() == 0:
        return ContourHierarchy(basins, np.zeros(1, np.intp), np.zeros(0))
    arcs = oriented_arcs(basins, contours)
    return weaken_small_regions(merge_weakest_first(basins, arcs), arcs)


def watershed(relief: NDArray[np.float32]) -> IntArray:
    """The 4-connected catchment basins of an (h, w) relief, by steepest descent; ids from 0."""
    h, w = relief.shape
    padded = np.pad(relief, 1, constant_values=np.inf)
    # The first of equals wins, so a plateau drains up and left instead of falling into pixels.
    around = [padded[:-2, 1:-1], padded[1:-1, :-2], relief, padded[1:-1, 2:], padded[2:, 1:-1]]
    step = np.array([-w, -1, 0, 1, w])[np.argmin(around, axis=0)].ravel()
    id_at_minimum = np.cumsum(step == 0) - 1
    return id_at_minimum[_roots(np.arange(h * w) + step)].reshape(h, w)


def oriented_arcs(basins: IntArray, contours: NDArray[np.float32]) -> Arcs:
    """Weigh each border by the contours that run along it, ignoring those that cross it."""
    orientations, h, w = contours.shape
    y, x, dy, dx = _border_sides(basins)
    near, far, count = basins[y, x], basins[y + dy, x + dx], basins.max() + 1
    pair = np.minimum(near, far) * count + np.maximum(near, far)
    pairs, arc = np.unique(pair, return_inverse=True)

    # A grid splits the arcs into nearly straight pieces. The unit normals of a piece's pixel
    # sides, all pointing out of the same basin, add up to the normal of its chord.
    square = y * _GRID_SQUARES // max(h, w) * _GRID_SQUARES + x * _GRID_SQUARES // max(h, w)
    piece = np.unique(arc * _GRID_SQUARES**2 + square, return_inverse=True)[1]
    outward = np.sign(far - near)
    normal = np.arctan2(np.bincount(piece, outward * dy), np.bincount(piece, outward * dx))
    k = (np.rint(normal / np.pi * orientations).astype(np.intp) % orientations)[piece]

    response = np.maximum(contours[k, y, x], contours[k, y + dy, x + dx])
    length = np.bincount(arc).astype(np.float64)
    return Arcs(pairs // count, pairs % count, length, np.bincount(arc, response) / length)


def merge_weakest_first(basins: IntArray, arcs: Arcs) -> ContourHierarchy:
    """Join the two regions whose whole border has the lowest mean strength, until one is left."""
    higra, leaves = _higra(), int(basins.max()) + 1
    graph = higra.UndirectedGraph(leaves)
    graph.add_edges(arcs.first, arcs.second)
    tree, heights = higra.binary_partition_tree_average_linkage(graph, arcs.strength, arcs.length)
    # A mean is never below its weakest part, except by rounding.
    ascending = np.maximum.accumulate(heights[leaves:])
    return ContourHierarchy(basins, np.array(tree.parents(), np.intp), ascending)


def weaken_small_regions(hierarchy: ContourHierarchy, arcs: Arcs) -> ContourHierarchy:
    """Lower the merges that absorb a small region, so that slivers do not use up a cut's regions.

    Each merge is carried by its weakest arc. Those arcs span the basins without a cycle, so they
    can be merged again in any order and every region stays connected.
    """
    higra = _higra()
    basins, tree = hierarchy.basins, higra.Tree(hierarchy.parents)
    leaves = tree.num_leaves()
    shares = np.bincount(basins.ravel()) / basins.size
    areas = higra.accumulate_sequential(tree, shares, higra.Accumulators.sum)
    smaller = higra.accumulate_parallel(tree, areas, higra.Accumulators.min)[leaves:]
    heights = hierarchy.heights * np.minimum(smaller / _SMALL_REGION, 1) ** 0.25

    weakest_first = np.argsort(arcs.strength, kind="stable")
    merges = tree.lowest_common_ancestor(arcs.first, arcs.second)[weakest_first]
    carriers = weakest_first[np.unique(merges, return_index=True)[1]]
    spanning = Arcs(arcs.first[carriers], arcs.second[carriers], arcs.length[carriers], heights)
    return merge_weakest_first(basins, spanning)


def _higra() -> ModuleType:
    try:
        import higra
    except ImportError as error:
        raise ForesegError(
            "Visual segments need Higra, which has no wheel for Linux on ARM. Build it from "
            "github.com/higra/Higra, or choose a --method other than prelearn, prelearn-stats "
            "and ssul."
        ) from error
    return higra


def _border_sides(basins: IntArray) -> tuple[IntArray, IntArray, IntArray, IntArray]:
    """Every y, x, dy, dx where the next pixel to the right or below is in another basin."""
    differs = np.zeros((2, *basins.shape), bool)
    differs[0, :, :-1] = basins[:, :-1] != basins[:, 1:]
    differs[1, :-1] = basins[:-1] != basins[1:]
    dy, y, x = np.nonzero(differs)
    return y, x, dy, 1 - dy


def _roots(parents: IntArray) -> IntArray:
    """The root of each node in a forest whose roots are their own parents."""
    while not np.array_equal(grandparents := parents[parents], parents):
        parents = grandparents
    return parents
